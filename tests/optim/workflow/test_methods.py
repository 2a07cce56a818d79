import json

import networkx as nx
import numpy as np
import pytest
from workflow_cases import build_independent_problem, find_optimal_makespan_s, generate_problem

from flows.ingest.formats.workflow import read_workflow
from optim.result import ImpossibleError
from optim.workflow import Problem, StepPower, VmType, Workflow, schedule
from optim.workflow.bound import compute_lower_bound_s
from optim.workflow.checker import check
from optim.workflow.dispatch import Dispatcher, fcfs
from optim.workflow.heuristic import heft, upward_rank_s
from optim.workflow.model import ScheduleModel
from optim.workflow.relaxations import SlotRelaxation, TaskWindows
from optim.workflow.replay import replay_schedule
from optim.workflow.search import improve_schedule


def run_search(problem, work_budget):
    return improve_schedule(problem, heft(problem), 0.0, work_budget, np.inf, 0, lambda fraction: None).schedule


@pytest.fixture(scope="module")
def instances(shared):
    cases = json.loads((shared / "reference/workflow_makespans.json").read_text())["instances"]
    workflows = {file: read_workflow(shared / "data/workflows" / file)[0] for file in {case["file"] for case in cases}}
    caps = [StepPower(*np.transpose(case["cap_steps"])) for case in cases]
    return [
        (case, Problem(workflows[case["file"]], [VmType(watts=1)], cap)) for case, cap in zip(cases, caps, strict=True)
    ]


def test_heft_matches_published_example(shared):
    example = json.loads((shared / "reference/heft_example.json").read_text())
    workflow = Workflow("abcdefghij", 1, np.array(example["edges_from_to_cost"]) - [1, 1, 0])
    types = [VmType(name=name, watts=1, count=1) for name in "xyz"]
    problem = Problem(workflow, types, StepPower.constant(), 1.0, np.array(example["computation"]))
    solution = heft(problem)
    assert check(problem, solution) == 80
    assert upward_rank_s(problem) == pytest.approx(example["rank_u"], abs=1e-3)
    assert [*zip(solution.vm + 1, solution.start_s, strict=True)] == [
        (x["processor"], x["start"]) for x in example["schedule"]
    ]


def test_heft_matches_reference_makespans(instances):
    for case, problem in instances:
        assert check(problem, heft(problem)) == pytest.approx(case["heft"], rel=1e-4)  # ties may differ


def test_search_and_bound_are_close_to_reference(instances):
    """Uses 5% of the default work budget; the benchmark uses all of it. HEFT is 2.7% above the best known makespans."""
    ratios, gaps = [], []
    for case, problem in instances:
        bound_s = compute_lower_bound_s(problem, 4e6)
        makespan_s = check(problem, run_search(problem, 2e7))
        assert case["simple_bound"] - 1e-3 <= bound_s <= min(makespan_s, case["best_known"]) + 1e-3
        assert makespan_s <= case["heft"] + 1e-3
        ratios.append(makespan_s / case["best_known"])
        gaps.append(1 - bound_s / makespan_s)
    assert np.mean(ratios) <= 1.002
    assert np.mean(gaps) <= 0.04


def test_heft_inserts_task_before_cap_decrease():
    solution = heft(build_independent_problem([10, 6, 3], [0, 4, 8], [2, 1, 2]))
    assert (solution.vm.tolist(), solution.start_s.tolist()) == ([0, 1, 1], [0, 8, 0])


def test_heft_uses_vm_types_within_cap():
    types = [VmType(name="slow", watts=10), VmType(name="fast", watts=30, speed=2)]
    problem = Problem(Workflow("abc", [8, 6, 2]), types, StepPower.constant(40))
    solution = heft(problem)
    assert [problem.list_vm_names()[vm] for vm in solution.vm] == ["fast-1", "slow-1", "fast-1"]
    assert solution.end_s.tolist() == [4, 6, 5]


@pytest.mark.parametrize(
    ("victim", "expected_kill", "makespan_s"), [("youngest", (2, 2, 5), 14), ("oldest", (0, 0, 5), 16)]
)
def test_fcfs_restarts_killed_task(victim, expected_kill, makespan_s):
    solution = fcfs(build_independent_problem([10, 2, 4], [0, 5], [2, 1]), victim)
    assert [*zip(solution.killed.task, solution.killed.start_s, solution.killed.end_s, strict=True)] == [expected_kill]
    assert solution.makespan_s == makespan_s


@pytest.mark.parametrize("seed", range(40))
def test_schedules_pass_checker_and_replay_as_planned(seed):
    problem = generate_problem(seed, 8 + seed, max_vms=2 + seed % 5)
    initial, improved = heft(problem), run_search(problem, 1e6)
    assert (
        compute_lower_bound_s(problem, 1e5)
        <= check(problem, improved) * (1 + 1e-9)
        <= check(problem, initial) * (1 + 1e-9)
    )
    assert check(problem, fcfs(problem)) > 0
    for plan in (initial, improved):
        followed = Dispatcher(problem, plan).simulate_schedule()
        check(problem, followed)
        assert (followed.end_s <= plan.end_s).all() and not len(followed.killed.task)


@pytest.mark.parametrize("seed", range(20))
def test_noisy_simulation_is_valid_for_actual_runtimes(seed):
    problem = generate_problem(seed, 25, max_vms=4)
    planned, runtime_factors = problem.workflow, np.random.default_rng(seed).uniform(0.3, 3, 25)
    actual = Workflow(
        planned.names,
        planned.runtime_s * runtime_factors,
        np.c_[planned.parent, planned.child, planned.size_bytes],
        planned.cores,
    )
    for plan in (heft(problem), None):
        outcome = Dispatcher(problem, plan).simulate_schedule(runtime_factors)
        assert check(Problem(actual, problem.vm_types, problem.cap, problem.bytes_per_s), outcome) > 0


def test_replay_runtimes_have_requested_mean_and_deviation():
    problem = build_independent_problem([100], [0], [1])
    makespans_s = [metrics.makespan_s for metrics in replay_schedule(problem, heft(problem), 0.3, 1500)]
    assert (np.mean(makespans_s), np.std(makespans_s)) == pytest.approx((100, 30), rel=0.06)


def test_replay_past_cap_end_has_infinite_makespan():
    problem = build_independent_problem([100], [0, 100], [1, 0])
    makespans_s = np.array([metrics.makespan_s for metrics in replay_schedule(problem, heft(problem), 0.1, 50)])
    assert 10 < np.isinf(makespans_s).sum() < 40 and makespans_s[np.isfinite(makespans_s)].max() <= 100


@pytest.mark.parametrize("seed", range(120))
def test_brute_force_optimum_lies_between_bound_and_search(seed):
    problem = generate_problem(seed, 5) if seed % 2 else generate_problem(seed, 6, type_count=1, transfers=False)
    best_s, bound_s = find_optimal_makespan_s(problem), compute_lower_bound_s(problem)
    assert bound_s <= best_s * (1 + 1e-12)
    assert check(problem, run_search(problem, 1e6)) == pytest.approx(best_s)
    if not seed % 2:
        assert bound_s == pytest.approx(best_s)


@pytest.mark.parametrize("seed", range(16))
def test_model_matches_brute_force(seed):
    problem = generate_problem(seed, 4)
    solution = ScheduleModel(problem, 0.0, 2 * heft(problem).makespan_s).solve(None, 60, 0)
    assert (check(problem, solution.solution), solution.bound) == pytest.approx(
        [find_optimal_makespan_s(problem)] * 2, rel=1e-5
    )


@pytest.mark.parametrize("method", ["plan", "milp"])
def test_method_finds_schedule_when_heft_exceeds_cap_end(method):
    problem = build_independent_problem([3, 3, 2, 2, 2], [0, 6], [2, 0])
    with pytest.raises(ImpossibleError, match="from 6 s on, the cap never again allows a VM"):
        heft(problem)
    result = schedule(problem, method)
    assert (result.objective, result.bound, result.gap) == (6, 6, 0)


@pytest.mark.parametrize("method", ["plan", "milp", "heft", "fcfs"])
def test_infeasible_cap_raises_for_every_method(method):
    with pytest.raises(ImpossibleError, match="never again allows a VM"):
        schedule(build_independent_problem([4, 4, 4], [0, 7], [2, 0]), method)


def test_plan_closes_gap_with_model():
    """Running both parents on one VM is faster than a transfer, which the bound cannot prove for two such joins."""
    workflow = Workflow("abcd", [2, 2, 2, 2], [(0, 2, 9), (1, 2, 9), (0, 3, 9), (1, 3, 9)])
    problem = Problem(workflow, [VmType(watts=1)], StepPower.constant(2), bytes_per_s=1)
    result = schedule(problem, time_limit_s=60)
    assert compute_lower_bound_s(problem) < 8 < heft(problem).makespan_s
    assert (result.objective, result.gap, result.fallback) == (8, 0, None)


def test_fallback_reasons_are_recorded():
    problem = generate_problem(1, 200, type_count=2, transfers=True)
    too_large, no_time = schedule(problem, "milp"), schedule(problem, time_limit_s=0)
    assert too_large.method == "heft" and "over the limit" in too_large.fallback
    assert no_time.objective <= too_large.objective and "time limit" in no_time.fallback


def test_search_is_deterministic_for_seed():
    problem = generate_problem(3, 40)
    assert run_search(problem, 3e6).start_s.tolist() == run_search(problem, 3e6).start_s.tolist()


def test_cap_rounding_preserves_vm_count():
    assert schedule(Problem(Workflow("abc", 5), [VmType(watts=0.1)], StepPower.constant(0.3))).objective == 5


def test_workflow_loads_from_networkx():
    graph = nx.DiGraph([("a", "b", {"size_bytes": 3}), ("a", "c", {"size_bytes": 1})])
    with pytest.raises(ValueError, match="'a' has no attribute 'runtime_s'"):
        Workflow.from_networkx(graph)
    nx.set_node_attributes(graph, {"a": 1, "b": 4, "c": 4}, "runtime_s")
    assert schedule(Problem(Workflow.from_networkx(graph), [VmType(watts=1)], StepPower.constant(), 1)).objective == 6


def test_long_cap_is_loaded_until_tasks_fit():
    """Only the last two of the cap's 3,000 nonzero intervals are long enough."""
    times_s = np.r_[np.arange(5996), 5996, 6000, 6001]
    problem = build_independent_problem([4, 4], times_s, 1 - np.arange(len(times_s)) % 2)
    result = schedule(problem, "heft")
    assert (result.objective, result.bound) == (6005, 6005)


@pytest.mark.parametrize("seed", range(30))
def test_counting_bound_is_exact_for_equal_tasks(seed):
    rng = np.random.default_rng(seed)
    slots = StepPower(np.r_[0, np.cumsum(rng.integers(1, 5, 12))], np.r_[rng.integers(0, 4, 12), 2])
    windows = TaskWindows(np.zeros(6), np.full(6, 3.0), np.zeros(6))
    list_schedule = run_search(build_independent_problem([3] * 6, slots.times_s, slots.watts), 1e5)
    assert SlotRelaxation(slots).counting_bound_s(windows, 3.0) == list_schedule.makespan_s
