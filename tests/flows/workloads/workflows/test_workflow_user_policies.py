"""Users' schedulers in `[workflows]`, against hand calculations."""

import numpy as np
import pytest

from flows import InputError, run_stage
from optim.result import PolicyError
from optim.workflow import (
    ListDecision,
    Problem,
    Schedule,
    StepPower,
    VmType,
    Workflow,
    build_model,
    fcfs,
    run_policy,
    upward_rank_s,
)

TASKS = "task,runtime_s,parents\nsplit,2,\nlong,10,split\nshort,3,split\njoin,1,long short\n"
WORKFLOW = Workflow(["a", "b", "c"], [4, 2, 1], [(0, 2, 0)], cores=[1, 2, 1])
VM_TYPES = [VmType(name="small", watts=100), VmType(name="large", watts=200, speed=2, cores=2)]
PROBLEM = Problem(WORKFLOW, VM_TYPES, StepPower([0, 9], [200, 0]))


@pytest.fixture
def run_workflows(tmp_path):
    (tmp_path / "w.csv").write_text(TASKS)
    (tmp_path / "cap.csv").write_text("time,watts\n0,200\n4,100\n8,200\n")
    settings = {"workflow": tmp_path / "w.csv", "cap": tmp_path / "cap.csv", "vm_watts": 100, "method": "heft"}
    return lambda **policies: run_stage("workflows", tmp_path / "out", replays=5, user_policies=policies, **settings)


def test_policies_get_rows_beside_built_in_methods(run_workflows):
    def sort_by_rank(problem):
        order = np.argsort(-upward_rank_s(problem))
        problem.workflow.runtime_s[:] = problem.cap.watts[:] = 0  # must not reach the simulator
        return order

    run = run_workflows(rank=sort_by_rank, serial=lambda problem: ListDecision(vm=[0] * 4), greedy=fcfs)
    rows = run.summary["policies"]
    assert list(rows) == list(run.table("methods.csv")["method"]) == ["heft", "fcfs", "rank", "serial", "greedy"]
    assert rows["rank"] == rows["heft"]
    assert (rows["serial"]["makespan_s"], rows["serial"]["energy_j"]) == (16, 1600)
    assert (rows["greedy"]["killed"], rows["greedy"]["energy_j"]) == (1, 1800)  # "short" is killed after 2 s
    assert run.summary["makespan_s"] == run.table("tasks.csv")["end_s"].max() == 13


def test_constrained_model_is_policy(run_workflows):
    def delay_short_task(view):
        formulation = build_model(view, horizon_s=30)
        formulation.model.start_s["short"].setlb(14)
        return formulation.solve().solution

    assert run_workflows(model=delay_short_task).summary["policies"]["model"]["makespan_s"] == pytest.approx(14 + 3 + 1)


def test_random_order_follows_seed():
    problem = Problem(Workflow("abcdef", 1), [VmType(watts=1)], StepPower.constant(1))
    first, repeated, other = (
        run_policy(problem, lambda view: view.random.sample(range(6), 6), seed).start_s.tolist() for seed in (0, 0, 1)
    )
    assert first == repeated != other


def test_infeasible_schedule_names_policy(run_workflows):
    schedule = Schedule([0, 0, 1, 0], [0, 2, 2, 12], [2, 12, 5, 13])
    with pytest.raises(InputError, match=r"user_policies.mine: .* 200 W at 4 s, which exceeds the cap"):
        run_workflows(mine=lambda problem: schedule)


@pytest.mark.parametrize(
    ("decision", "expected_starts_s"),
    [
        (["c", "b", "a"], [1, 0, 3]),  # c follows its parent a, and every task is fastest on the large VM
        (ListDecision([0, 2, 1], vm_type=[0, 1, 0]), [0, 5, 4]),
    ],
)
def test_list_decision_gets_earliest_times(decision, expected_starts_s):
    assert run_policy(PROBLEM, lambda problem: decision).start_s.tolist() == expected_starts_s


@pytest.mark.parametrize(
    ("decision", "message"),
    [
        (None, "returned None"),
        ([0, 1], "order must have 3 finite"),
        ([0, 1, np.nan], "order must have 3 finite"),
        ([0, 1, 1], "lacks 'c'"),
        (["a", "b", "d"], "order has 'd'"),
        (ListDecision(vm=[0, 2, 3]), "vm must have integers from 0 to 2, got 3"),
        (ListDecision(vm_type=[0, 0, 0]), "task 'b' is assigned to the VM type 'small'"),
        (ListDecision(vm=[2] * 3, vm_type=[1] * 3), "both set"),
        (Schedule([2] * 3, [0, 2, np.nan], [2, 3, 3.5]), "start_s must have 3 finite"),
        (Schedule([2] * 3, [1, 3, 0], [3, 4, 0.5]), "task 'c' starts before its inputs arrive"),
    ],
)
def test_invalid_decision_is_rejected(decision, message):
    with pytest.raises(PolicyError, match=message):
        run_policy(PROBLEM, lambda problem: decision)
