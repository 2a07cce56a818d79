from dataclasses import replace
from datetime import timedelta

import numpy as np
import pyomo.environ as pyo
import pytest
from model_files import solve_model_file
from workflow_cases import build_independent_problem, find_optimal_makespan_s, generate_problem

from optim.result import ImpossibleError
from optim.workflow import Problem, StepPower, VmType, Workflow, build_model


@pytest.fixture
def problem():
    """The optimum takes 7 s: "split" and "left" on the fast VM, and "right" on a slow one."""
    workflow = Workflow(["split", "left", "right"], [2, 12, 6], [(0, 1, 0), (0, 2, 0)])
    vm_types = [VmType(name="slow", watts=100), VmType(name="fast", watts=300, speed=2)]
    return Problem(workflow, vm_types, StepPower.constant(400))


@pytest.mark.parametrize("seed", range(10))
def test_unchanged_model_matches_brute_force(seed):
    problem = generate_problem(seed, 4)
    result = build_model(problem).solve(relative_gap=0)
    assert (result.objective, result.bound) == pytest.approx([find_optimal_makespan_s(problem)] * 2, rel=1e-5)


@pytest.mark.parametrize("seed", range(6))
def test_excluded_vm_type_matches_brute_force_without_it(seed):
    base = generate_problem(seed, 4, type_count=1)
    formulation = build_model(replace(base, vm_types=[*base.vm_types, VmType(name="fast", watts=10, speed=4, count=1)]))
    model = formulation.model
    model.no_fast = pyo.Constraint(model.tasks, rule=lambda _, task: model.on_type[task, "fast"] == 0)
    assert formulation.solve(relative_gap=0).objective == pytest.approx(find_optimal_makespan_s(base), rel=1e-5)


def test_constraint_rejects_heuristic_and_exceeds_its_makespan(problem):
    formulation = build_model(problem)
    model, heuristic_result = formulation.model, formulation.solve(time_limit_s=0)
    assert (heuristic_result.method, heuristic_result.objective) == ("heft", 7)
    model.left_not_fast = pyo.Constraint(expr=model.on_type["left", "fast"] == 0)
    with pytest.raises(ImpossibleError, match="violates the constraint left_not_fast"):
        formulation.solve(time_limit_s=0)
    assert formulation.solve().objective == pytest.approx(13)


def test_solution_keeps_release_time_and_order(problem):
    formulation = build_model(problem)
    formulation.model.start_s["split"].setlb(3)
    formulation.model.before["right", "left"].fix(1)
    assert formulation.solve().solution.start_s == pytest.approx([3, 7, 4])


def test_solver_tolerance_is_removed_at_cap_decrease():
    formulation = build_model(build_independent_problem([0.3, 0.7, 5], [0, 1.1, 2], [1, 0, 1]))
    model = formulation.model
    model.deadlines = pyo.Constraint(["a", "b"], rule=lambda _, task: model.end_s[task] <= 1.5)
    model.objective.expr = -model.start_s["a"] - model.start_s["b"] + model.start_s["c"]
    schedule = formulation.solve().solution
    assert schedule.start_s == pytest.approx([0.8, 0.1, 2]) and schedule.end_s[0] <= 1.1


def test_energy_objective_selects_efficient_vms(problem):
    formulation = build_model(problem)
    formulation.model.objective.expr = formulation.model.energy_j
    assert formulation.solve().objective == pytest.approx(100 * (2 + 12 + 6))


def test_release_time_after_horizon_names_horizon(problem):
    default, extended = build_model(problem), build_model(problem, horizon_s=timedelta(minutes=2))
    for model in (default.model, extended.model):
        model.release = pyo.Constraint(expr=model.start_s["split"] >= 100)
    with pytest.raises(ImpossibleError, match="horizon_s=20"):
        default.solve()
    assert extended.solve().objective == pytest.approx(107)


def test_default_horizon_excludes_later_cap_steps():
    problem = build_independent_problem([3, 4], np.arange(10_000) * 60.0, np.arange(10_000) % 2)
    assert build_model(problem).solve().objective == pytest.approx(67)
    with pytest.raises(ValueError, match="fewer cap steps before horizon_s=600000"):
        build_model(problem, horizon_s=6e5)


@pytest.mark.parametrize(("horizon_s", "message"), [(5, "exceeds horizon_s=5"), (0, "must be positive")])
def test_invalid_horizon_is_rejected(problem, horizon_s, message):
    with pytest.raises(ValueError, match=message):
        build_model(problem, horizon_s)


@pytest.mark.parametrize("name", ["workflow.lp", "workflow.mps"])
def test_exported_model_has_constrained_optimum(problem, tmp_path, name):
    formulation = build_model(problem)
    formulation.model.left_not_fast = pyo.Constraint(expr=formulation.model.on_type["left", "fast"] == 0)
    formulation.write(tmp_path / name)
    assert solve_model_file(tmp_path / name) == pytest.approx(13)


@pytest.mark.parametrize("name", ["workflow.lp", "workflow.mps"])
def test_export_distinguishes_similar_task_names(tmp_path, caplog, name):
    workflow = Workflow(["a-1", "a_1", "a 1", "任务"], [1, 2, 3, 4])
    build_model(Problem(workflow, [VmType(watts=1)], StepPower.constant(2))).write(tmp_path / name)
    assert solve_model_file(tmp_path / name) == pytest.approx(5)
    assert not caplog.records


def test_tasks_may_exactly_fill_the_time_until_the_cap_falls():
    workflow, cap = Workflow("abc", [0.1, 0.2, 1.0], [(0, 1, 0), (1, 2, 0)]), StepPower([0, 0.3, 1], [50, 0, 50])
    result = build_model(Problem(workflow, [VmType(watts=50)], cap)).solve()  # in floats, 0.1 + 0.2 exceeds 0.3
    assert result.solution.end_s == pytest.approx([0.1, 0.3, 2])
