"""The site's MILP for one problem, with expressions in watts and joules for a user's constraints."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyomo.environ as pyo

from joulery_values.units import HOUR_S
from optim.formulation import Formulation
from optim.model_state import ObjectiveSnapshot, get_objective
from optim.parametric_solver import ParametricSolver
from optim.site.checker import check
from optim.site.heuristic import plan_greedily
from optim.site.model import (
    Structure,
    build_grid_power,
    build_parametric_model,
    compute_constant_cost,
    compute_costs,
    compute_marginal_prices,
    compute_parameters,
)
from optim.site.problem import Problem, Solution
from optim.site.search import Search
from optim.site.solution import build_solution, compute_power_scale_w
from optim.solver import compute_duals
from simcore.arrays import Floats

_MODES = ("is_charging", "is_importing")
_DUALS_TIME_LIMIT_S = 60.0


def build_formulation(problem: Problem, relative_gap: float) -> Formulation[Solution]:
    """Return the planner's model with binary modes, and with each soft constraint limited to its least violation."""
    model, scale_w = build_parametric_model(Structure.from_problem(problem)), compute_power_scale_w(problem)
    parameters, (costs, cost_unit) = compute_parameters(problem, scale_w), compute_costs(problem, scale_w)
    _, limits = Search(problem, ParametricSolver(model), math.inf, 0.0, 0).solve_relaxation(parameters, costs)
    values = parameters | costs | limits | {f"{mode}_max": 1 for mode in _MODES}
    for parameter in model.component_objects(pyo.Param):
        _set_values(parameter, values.get(parameter.name, 0))
    for mode in _MODES:
        if hasattr(model, mode):
            model.component(mode).domain = pyo.Binary
    _add_expressions(problem, model, scale_w)
    constant_cost = compute_constant_cost(problem)
    model.total_cost = pyo.Expression(expr=cost_unit * model.cost.expr + constant_cost)
    built_in_objective = ObjectiveSnapshot(model)

    def read_solution() -> Solution:
        is_cost = built_in_objective.is_current(get_objective(model))
        prices_per_j = _solve_marginal_prices(problem, model, cost_unit / scale_w) if is_cost else None
        return _read_solution(problem, model, prices_per_j)

    return Formulation(
        model,
        read_solution=read_solution,
        assign_solution=partial(_assign_solution, problem, model, scale_w),
        check=partial(check, problem),
        heuristic_name="greedy",
        heuristic=partial(plan_greedily, problem),
        objective_scale=cost_unit,
        objective_offset=constant_cost,
        relative_gap=relative_gap,
    )


def _set_values(component: Any, values: Any) -> None:
    """Set the members of a parameter or variable to a scalar, or to an array in the order of their index set."""
    flat_values = np.broadcast_to(np.ravel(values).astype(float), len(component)).tolist()
    for member, value in zip(component.values(), flat_values, strict=True):
        member.value = value


def _add_expressions(problem: Problem, model: Any, scale_w: float) -> None:
    """Add the fields of `Solution` that the plan decides, under their names and in their units."""
    m = model
    m.grid_w = pyo.Expression(m.steps, rule=lambda _, t: scale_w * build_grid_power(m, t))
    m.solar_w = pyo.Expression(m.steps, rule=lambda _, t: scale_w * m.solar[t])
    if hasattr(m, "stored"):
        m.battery_w = pyo.Expression(m.steps, rule=lambda _, t: scale_w * (m.charge[t] - m.discharge[t]))
        m.stored_j = pyo.Expression(m.steps, rule=lambda _, t: scale_w * HOUR_S * m.stored[t])
    m.budget_w = pyo.Expression(
        m.loads, m.steps, rule=lambda _, w, t: float(problem.min_budget_w[w, t]) + scale_w * m.flexible[w, t]
    )


def _assign_solution(problem: Problem, model: Any, scale_w: float, solution: Solution) -> None:
    values = {
        "imported": solution.grid_w.clip(0) / scale_w,
        "exported": (-solution.grid_w).clip(0) / scale_w,
        "is_importing": solution.grid_w >= 0,
        "solar": solution.solar_w / scale_w,
        "charge": solution.battery_w.clip(0) / scale_w,
        "discharge": (-solution.battery_w).clip(0) / scale_w,
        "is_charging": solution.battery_w >= 0,
        "stored": solution.stored_j / (scale_w * HOUR_S),
        "flexible": (solution.budget_w - problem.min_budget_w) / scale_w,
    }
    for name, value in values.items():
        if hasattr(model, name):
            _set_values(model.component(name), value)


def _solve_marginal_prices(problem: Problem, model: Any, cost_per_w: float) -> Floats | None:
    """Return the marginal prices with the integer variables at their values, or None if there are no duals."""
    if (duals := compute_duals(model, _DUALS_TIME_LIMIT_S)) is None:
        return None
    is_importing = None
    if hasattr(model, "is_importing"):
        is_importing = np.array([variable.value for variable in model.is_importing.values()])
    return compute_marginal_prices(problem, duals, is_importing, cost_per_w)


def _read_solution(problem: Problem, model: Any, prices_per_j: Floats | None) -> Solution:
    """Return the variables' values unclipped, so that the checker detects a relaxed constraint."""

    def evaluate_expression(name: str, default: float = 0.0) -> Floats:
        if not hasattr(model, name):
            return np.full(len(problem.step_s), default)
        return np.array([pyo.value(member) for member in model.component(name).values()], float)

    solution = build_solution(
        problem,
        evaluate_expression("battery_w"),
        evaluate_expression("solar_w"),
        evaluate_expression("budget_w").reshape(problem.min_budget_w.shape),
        np.full(len(problem.step_s), np.nan) if prices_per_j is None else prices_per_j,
    )
    return replace(
        solution, grid_w=evaluate_expression("grid_w"), stored_j=evaluate_expression("stored_j", problem.stored_j)
    )
