from dataclasses import replace
from itertools import combinations_with_replacement, product

import numpy as np
import pyomo.environ as pyo
import pytest
from model_files import solve_model_file

from optim.ddc.checker import check
from optim.ddc.heuristic import run_ant_colony
from optim.ddc.model import solve_model
from optim.ddc.planner import build_model, solve
from optim.ddc.problem import Problem
from optim.result import ImpossibleError, ViolationError


def make_random_problem(seed):
    """Generate three requirements of two services, over two memory pools, two compute pools and a link."""
    rng = np.random.default_rng(seed)
    usage = np.zeros((12, 5))
    usage[range(12), rng.integers(0, 2, 12)] = usage[range(12), rng.integers(2, 4, 12)] = 1
    usage[:, 4] = rng.random(12) * (seed % 2)
    return Problem(
        count=rng.integers(1, 3, 3),
        service=np.array([0, 0, 1]),
        current_time_s=rng.uniform(0, 0.02, 3),
        budget_s=rng.uniform([0.04, 0.02], [0.08, 0.05]),
        requirement=np.repeat(range(3), 4),
        cost=rng.uniform(1, 10, 12) * 10.0 ** rng.integers(-7, 7),
        time_s=rng.uniform(0.01, 0.04, 12),
        usage=usage,
        capacity=np.r_[rng.integers(2, 5, 4), 2.5],
    )


def solve_by_brute_force(problem, excluded_options=()):
    optimum = np.inf
    combinations = [
        combinations_with_replacement(range(4 * n, 4 * n + 4), count) for n, count in enumerate(problem.count)
    ]
    for selection in product(*combinations):
        a, b, c = (
            max(current_time_s, *problem.time_s[list(options)])
            for current_time_s, options in zip(problem.current_time_s, selection, strict=True)
        )
        selected = [option for options in selection for option in options]
        if (
            a + b <= problem.budget_s[0]
            and c <= problem.budget_s[1]
            and set(selected).isdisjoint(excluded_options)
            and all(problem.usage[selected].sum(0) <= problem.capacity)
        ):
            optimum = min(optimum, problem.cost[selected].sum())
    return optimum


@pytest.fixture
def contended_problem():
    """Both requirements prefer the single resource of pool 0, and the second has the costlier alternative."""
    ones, zeros = np.ones(2, int), np.zeros(2, int)
    cost, time_s, usage = np.array([1.0, 2, 1, 5]), np.array([0.01, 0.02, 0.01, 0.03]), np.eye(2)[[0, 1, 0, 1]]
    return Problem(ones, zeros, np.zeros(2), np.array([0.035]), np.array([0, 0, 1, 1]), cost, time_s, usage, ones * 1.0)


def test_milp_matches_brute_force_and_ant_colony_is_within_two_percent():
    excess, infeasible_count, contended_count = [], 0, 0
    for problem in map(make_random_problem, range(60)):
        optimum = solve_by_brute_force(problem)
        if np.isinf(optimum):
            infeasible_count += 1
            with pytest.raises(ImpossibleError):
                solve(problem)
            continue
        contended_count += optimum > problem.bound * 1.001
        start = run_ant_colony(problem)
        for output in (solve_model(problem, None, 10, 0, 0), solve_model(problem, start, 10, 0, 0)):
            assert (check(problem, output.solution), output.bound) == pytest.approx((optimum, optimum), rel=1e-5, abs=0)
        excess.append(check(problem, start) / optimum - 1)
    assert infeasible_count > 3 and contended_count > 15 and np.mean(excess) < 0.02


def test_open_model_without_heuristic_option_matches_brute_force():
    feasible_count = 0
    for problem in map(make_random_problem, range(30)):
        if np.isinf(solve_by_brute_force(problem)):
            continue
        formulation, option = build_model(problem), int(run_ant_colony(problem).argmax())
        formulation.model.excluded = pyo.Constraint(expr=formulation.model.selected[option] == 0)
        with pytest.raises(ImpossibleError, match="violates the constraint excluded"):
            formulation.solve(time_limit_s=0)
        if np.isinf(optimum := solve_by_brute_force(problem, [option])):
            with pytest.raises(ImpossibleError, match="infeasible"):
                formulation.solve()
            continue
        feasible_count += 1
        result = formulation.solve(relative_gap=0)
        assert (result.objective, result.bound) == pytest.approx((optimum, optimum), rel=1e-5, abs=0)
    assert feasible_count > 10


def test_open_model_keeps_dominated_option(contended_problem):
    problem = replace(contended_problem, usage=np.zeros((4, 2)), cost=np.array([1, 2, 1, 1e9]))
    assert not problem.is_usable[1]
    formulation = build_model(problem)
    formulation.model.selected[0].fix(0)
    assert formulation.solve().solution.tolist() == [0, 1, 1, 0]


@pytest.mark.parametrize("name", ["ddc.lp", "ddc.mps"])
def test_open_model_limits_usage_and_exports(contended_problem, tmp_path, name):
    formulation = build_model(replace(contended_problem, capacity=np.full(2, 2.0), cost=contended_problem.cost * 10))
    assert formulation.solve().objective == 20
    formulation.model.pool_limit = pyo.Constraint(expr=formulation.model.usage[0] <= 1)
    assert formulation.solve().objective == pyo.value(formulation.model.cost) == 30
    formulation.write(tmp_path / name)
    assert solve_model_file(tmp_path / name) * formulation.objective_scale == pytest.approx(30)


def test_open_model_rejects_infeasible_budget(contended_problem):
    with pytest.raises(ImpossibleError, match=r"service 0 exceeds its budget_s of 0\.015"):
        build_model(replace(contended_problem, budget_s=np.array([0.015])))


def test_result_reports_method_fallback_and_gap(contended_problem):
    result = solve(contended_problem)
    assert (result.solution.tolist(), result.objective, result.method) == ([0, 1, 1, 0], 3, "milp")
    assert result.gap == pytest.approx(0)
    without_milp = solve(contended_problem, time_limit_s=0)
    assert (without_milp.method, without_milp.bound) == ("ant-colony", 2)
    assert without_milp.fallback == "the solver was given no time"
    uncontended = solve(replace(contended_problem, capacity=np.full(2, 2.0)))
    assert (uncontended.method, uncontended.fallback, uncontended.gap) == ("ant-colony", None, 0)


def test_solver_error_falls_back_to_ant_colony(contended_problem, monkeypatch):
    monkeypatch.setattr("optim.solver.Solver.solve", lambda *_: 1 / 0)
    result = solve(contended_problem)
    assert (result.objective, result.method) == (3, "ant-colony") and "ZeroDivisionError" in result.fallback


@pytest.mark.parametrize(
    ("allocation", "message"),
    [
        ([1, 0, 1, 0], "exceeds its capacity"),
        ([1, 0, 0, 1], "over its budget_s"),
        ([0, 1, 0, 0], "requirement 1 has 0 placements"),
        ([0.5, 0.5, 0.5, 0.5], "non-negative integer"),
    ],
)
def test_checker_rejects_constraint_violations(contended_problem, allocation, message):
    with pytest.raises(ViolationError, match=message):
        check(contended_problem, np.array(allocation))


@pytest.mark.parametrize(
    "overrides",
    [
        {"requirement": np.array([0, 1, 0, 1])},
        {"service": np.array([0, 1])},
        {"cost": np.full(4, np.nan)},
        {"capacity": np.ones(3)},
    ],
)
def test_problem_rejects_malformed_arrays(contended_problem, overrides):
    with pytest.raises(ValueError, match="must"):
        replace(contended_problem, **overrides)
