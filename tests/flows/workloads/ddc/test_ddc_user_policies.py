"""Users' allocation policies in `[ddc]`, on a synthetic trace."""

import numpy as np
import pandas as pd
import pytest

from flows import InputError, run_stage
from optim.ddc import WorkerDecision

COUNTS = np.r_[np.full(100, 60), np.full(10, 120), np.full(20, 30)]


@pytest.fixture
def run_ddc(tmp_path):
    pd.DataFrame({"count": COUNTS}).rename_axis("time").to_csv(tmp_path / "demand.csv")
    settings = {"model": "moving-average", "context": 20, "horizon": 10, "validate_last": 40, "solver_time_limit": 0}

    def run_policies(**policies):
        demand = tmp_path / "demand.csv"
        return run_stage("ddc", tmp_path / "out", demand=demand, policies="dra-cwc", user_policies=policies, **settings)

    return run_policies


def test_policy_reproduces_built_in_and_sees_only_past(run_ddc):
    past_counts = {}

    def scale_by_paper_rule(view):
        workers = view.paper_workers.copy()
        past_counts[view.time_s] = view.recent_per_s.sum(axis=1).tolist()
        for value in (*vars(view).values(), view.center.limit_s, view.center.ghz):
            if isinstance(value, np.ndarray) and value.flags.writeable:
                value[:] = 0  # must not reach the simulator or later policies
        return workers

    def release_to_one_worker(view):
        scored_count = view.state["scored_count"] = view.state.get("scored_count", 0) + (view.time_s > 0)
        return WorkerDecision(np.full(len(view.workers), 3 if scored_count < 20 else 1), release_now=True)

    run = run_ddc(paper=scale_by_paper_rule, fixed=release_to_one_worker)
    rows = run.summary["policies"]
    assert list(rows) == list(run.table("policies.csv")["policy"]) == ["plan", "dra-cwc", "paper", "fixed"]
    assert rows["paper"] == rows["dra-cwc"] and rows["paper"]["added"] > 0
    assert past_counts[15][-15:] == COUNTS[-40:-25].tolist()
    assert rows["fixed"]["released"] == 2 * 12 and rows["fixed"]["requests"] == COUNTS[-40:].sum()
    resources = run.table("held.csv").query("policy == 'fixed'")["resources"].to_numpy()
    assert resources[[19, 22]].tolist() == [12 * (1 + 2 * 3), 12 * (1 + 2)]  # a queue, and two resources per worker


def test_pool_costs_place_new_workers(run_ddc):
    used_counts = {}

    def build_policy(pool_rank):
        def add_worker(view):
            pool = view.center.compute[np.argsort(-view.center.ghz[view.center.compute], kind="stable")[pool_rank]]
            used_counts.setdefault(pool_rank, []).append(view.free[pool])
            workers = view.workers + (np.arange(len(view.workers)) == 0) * (view.time_s == 5)
            link_costs = np.zeros(len(view.packets_per_s))
            return WorkerDecision(workers, pool_costs=np.arange(len(view.free)) != pool, link_costs=link_costs)

        return add_worker

    run_ddc(first=build_policy(0), second=build_policy(1))
    assert [free[0] - free[-1] for free in used_counts.values()] == [1, 1]


@pytest.mark.parametrize(
    ("decide", "message"),
    [
        (lambda view: view.workers[1:], r"workers must have a number from 1 to 1e\+09 for each step \(12\)"),
        (lambda view: view.workers * np.nan, "workers must have a number"),
        (lambda view: view.workers + 0.5, "whole numbers"),
        (lambda view: WorkerDecision(view.workers, pool_costs=-view.free), "pool_costs must have a number from 0"),
    ],
)
def test_invalid_decision_names_policy(run_ddc, decide, message):
    with pytest.raises(InputError, match=f"user_policies.mine: .*{message}"):
        run_ddc(mine=decide)
