import math
from collections import Counter

import numpy as np
import pytest

from optim.ddc import POLICIES, Outlook, Planner, Replay
from optim.ddc.checker import check
from optim.ddc.heuristic import run_ant_colony
from optim.ddc.model import solve_model
from optim.ddc.sizing import ScaleDownTimer
from simcore.arrivals import Workload
from simcore.ddc.queues import mmc_wait_s
from simcore.steps import StepPower

EQUAL_MIX = np.full((1, 3), 1 / 3)


def make_step_workload(*segments):
    """Generate Poisson demand from alternating durations in seconds and rates."""
    return Workload(np.random.default_rng(0).poisson(np.repeat(segments[1::2], segments[::2]))[None], 1.0)


def get_workers_at(replay, time_s):
    return [counts for since_s, counts in replay.workers.items() if since_s <= time_s][-1]


@pytest.fixture(scope="module")
def burst(torus):
    """The replays, by policy, of a burst that is not in the forecast, and every problem that they solved."""
    problems = []

    class RecordingPlanner(Planner):
        def solve(self, problem):
            problems.append(problem)
            return super().solve(problem)

    planner, workload = RecordingPlanner(torus, release_after_s=60), make_step_workload(200, 100, 200, 540, 300, 100)
    return {
        policy: planner.replay(policy, workload, Outlook.steady([35] * 3), EQUAL_MIX) for policy in POLICIES
    }, problems


def test_plan_halves_violations_of_published_policies_in_burst(burst):
    plan, *others = (replay.outcome for replay in burst[0].values())
    assert plan.resources.sum() <= 1.1 * others[0].resources.sum()
    for other in others:
        assert (other.requests == plan.requests).all()
        assert plan.violated.sum() <= other.violated.sum() / 2


@pytest.mark.parametrize("policy", POLICIES)
def test_burst_exhausts_pools_and_then_releases_resources(burst, torus, policy):
    replay: Replay = burst[0][policy]
    before, during, after = replay.outcome.resources[[190, 390, 690]]
    assert during == pytest.approx(148) and max(before, after) < 100
    assert (
        replay.worker_shortfall[200:400].any()
        and not replay.worker_shortfall[:200].any()
        and not replay.worker_shortfall[500:].any()
    )
    allocated = Counter(replay.queues + [pool for routes in replay.routes for route in routes for pool in route[:2]])
    assert all(count <= torus.size[pool] for pool, count in allocated.items())
    assert allocated.total() == 12 + 2 * get_workers_at(replay, math.inf).sum()


def test_ant_colony_is_within_two_percent_of_milp_on_torus(burst):
    multi_worker_problems = [
        problem for problem in burst[1] if problem.count.sum() > 1 and 0 < problem.bound < math.inf
    ]
    ratios = [
        check(problem, run_ant_colony(problem)) / check(problem, solve_model(problem, None, 30, 0, 0).solution)
        for problem in multi_worker_problems
    ]
    assert len(ratios) > 20 and min(ratios) > 1 - 1e-6 and np.mean(ratios) < 1.02


@pytest.mark.parametrize("policy", POLICIES[1:])
def test_published_policies_satisfy_equation_18(burst, torus, policy):
    """Each step's waiting threshold is at least that of one worker on its fastest pools."""
    replay, thresholds = burst[0][policy], Planner(torus).thresholds
    assert not any(decision.fallback for decision in replay.decisions)
    steps_s = [
        max(thresholds.run_s(step, route) for route in routes)
        + thresholds.wait_s(step, 1, float(torus.local_s(step, 0)))
        for step, routes in enumerate(replay.routes)
    ]
    assert (np.bincount(torus.service_of, steps_s) + torus.entry_s <= torus.limit_s).all()


def test_forecast_scales_up_under_fixed_waiting_threshold(make_center):
    outlook = Outlook(np.array([0.0, 10]), np.array([[5.0], [400]]), np.array([[5.0], [400]]))
    replay = Planner(make_center()).replay("dra-cwc", Workload(np.full((1, 20), 5), 1.0), outlook)
    min_workers = next(count for count in range(1, 9) if mmc_wait_s(400.0, count, 0.01) <= 0.01 * 0.1 / 0.9)
    assert (get_workers_at(replay, 9), get_workers_at(replay, 10)) == ([1], [min_workers])


def test_scale_down_timer_delays_release():
    timer, allocated, history = ScaleDownTimer(1, 5, 0.0), np.array([1]), []
    for second, target_count in enumerate([4, 2, 4, 2, 3, 2, 2, 2, 2, 2, 2, 2, 2]):
        timer.update_change(np.array([target_count]), allocated, float(second))
        allocated = allocated + timer.change
        history.append(allocated[0])
    assert history == [4] * 7 + [3] * 5 + [2]


@pytest.mark.parametrize("policy", ["plan", "dra-cwc"])
def test_steady_demand_does_not_oscillate(torus, policy):
    replay = Planner(torus).replay(policy, make_step_workload(1200, 120), Outlook.steady([40] * 3), EQUAL_MIX)
    times_s, changes = np.array(list(replay.workers))[1:], np.diff(list(replay.workers.values()), axis=0)
    assert (changes < 0).any()
    for step_changes in changes.T:
        assert (np.diff(times_s[step_changes != 0], prepend=0)[step_changes[step_changes != 0] < 0] >= 300).all()


def test_infinite_release_delay_keeps_all_workers(make_center):
    planner = Planner(make_center(), release_after_s=math.inf)
    replay = planner.replay("dra-cwc", make_step_workload(10, 300, 400, 1), Outlook.steady([1]))
    assert replay.outcome.resources[-1] == pytest.approx(replay.outcome.resources.max()) and len(replay.routes[0]) > 3


def test_plan_respects_allowance(torus):
    workload, outlook = make_step_workload(1500, 60), Outlook.steady([20] * 3)
    baseline_resource_s = Planner(torus, 60).replay("np", workload, outlook, EQUAL_MIX).outcome.resources.sum()
    plan_resource_s = (
        Planner(torus, 60, allowance=0.8).replay("plan", workload, outlook, EQUAL_MIX).outcome.resources.sum()
    )
    assert 0.75 < plan_resource_s / baseline_resource_s < 0.88


@pytest.mark.parametrize("policy", ["plan", "np"])
def test_congested_worker_is_rerouted(make_center, policy):
    """Two paths of two hops join the pools, and the workers start on the same one."""
    switches = {"c": "cpu", "m": "ram", "x": "none", "y": "none"}
    network = {"switches": switches, "links": [["m", "x"], ["x", "c"], ["m", "y"], ["y", "c"]]}
    work = {"faults": 2000, "pages_per_fault": 0, "reads_per_s": 2e5}
    center = make_center(work, {"standard_per_s": 200, "limit_s": 0.2, "standard_packets_per_s": 4e5}, network, size=4)
    replay = Planner(center).replay(policy, Workload(np.full((1, 30), 200), 1.0), Outlook.steady([200]))
    assert len({route.paging for route in replay.routes[0]}) == 2
    assert 1 <= sum(decision.action == "reroute" for decision in replay.decisions) <= 3


def test_infeasible_placement_falls_back_to_best_effort(make_center):
    """After the near compute pool is exhausted, the only one left is too distant to satisfy Eq. 18."""
    switches = {"m": "ram", "n": "ram", "c": "cpu", "x": "none", "y": "none", "far": "cpu"}
    links = [["n", "m"], ["m", "c"], ["c", "x"], ["x", "y"], ["y", "far"]]
    center = make_center(
        {"faults": 5000, "pages_per_fault": 0}, {"limit_s": 0.025}, {"switches": switches, "links": links}, 2
    )
    replay = Planner(center).replay("dra-cwc", make_step_workload(10, 200), Outlook.steady([200]))
    assert len(replay.routes[0]) == 4 and replay.decisions[-1].method == "best-effort"


@pytest.mark.parametrize("policy", ["plan", "dra-cwc"])
def test_power_cap_limits_worker_count(make_center, policy):
    planner = Planner(make_center(), cap=StepPower([0, 20, 40], [1000, 50, 1000]))
    replay = planner.replay(policy, make_step_workload(60, 400), Outlook.steady([400]))
    watts = replay.outcome.compute_w + replay.outcome.memory_w
    assert watts[20:40].max() <= 50 < min(watts[1:19].min(), watts[41:].min())
    assert replay.worker_shortfall[20:40].all()


@pytest.mark.parametrize("cap", [StepPower.constant(-5), StepPower([0, 20, 40], [1000, -5, np.inf])])
def test_planner_rejects_negative_cap(make_center, cap):
    with pytest.raises(ValueError, match="cap must not be negative, got -5 W"):
        Planner(make_center(), cap=cap)


def test_zero_cap_keeps_one_worker_per_step(make_center):
    planner = Planner(make_center(), cap=StepPower.constant(0))
    replay = planner.replay("plan", make_step_workload(10, 400), Outlook.steady([400]))
    assert get_workers_at(replay, math.inf).tolist() == [1]


@pytest.mark.parametrize(
    ("policy", "per_s", "message"),
    [
        ("dra", [1], "policy must be one of plan, dra-cwc, ra-cnp, np, got 'dra'"),
        ("plan", [1, 1], r"shape \(1, 1\), got shape \(1, 2\)"),
        ("plan", [], r"got shape \(1, 0\)"),
        ("plan", [-1], "values from -1 to -1"),
    ],
)
def test_replay_rejects_invalid_policy_or_outlook(make_center, policy, per_s, message):
    with pytest.raises(ValueError, match=message):
        Planner(make_center()).replay(policy, make_step_workload(10, 1), Outlook.steady(per_s))


def test_zero_demand_keeps_initial_allocation(torus):
    replay = Planner(torus).replay("plan", make_step_workload(30, 0), Outlook.steady([0] * 3), EQUAL_MIX)
    assert replay.outcome.resources == pytest.approx(36) and not replay.outcome.violated.any()
