"""The allocation MILP, for option o, requirement n, service s, resource r and time level l.

selected[o]           x_o, the number of times that the option is selected
reaches_level[n, l]   u_nl, 1 if requirement n selects an option of time t_nl or more

minimize   sum of cost_o x_o                                             Eq. 19
each n:    sum of its x_o = count_n                                      Eq. 15
each r:    sum of usage_or x_o <= capacity_r                             Eq. 15, and link headroom
each n, l: sum of its x_o with time_o >= t_nl <= count_n u_nl            the max in Eq. 1
each s:    sum over its n and l of (t_nl - t_n,l-1) u_nl <= slack_s      Eq. 18
"""

from typing import Any

import numpy as np
import pyomo.environ as pyo

from optim import solver
from optim.ddc.problem import Allocation, Problem
from optim.result import SolverOutput
from simcore.arrays import Ints


class AllocationModel:
    """The MILP of one problem, over a subset of its options. Constraints that cannot be binding are omitted.

    Args:
        problem: The allocation problem.
        options: The indices of the options that may be selected, in ascending order.
        cost_scale: The cost of one unit of the objective.
    """

    def __init__(self, problem: Problem, options: Ints, cost_scale: float) -> None:
        self.problem, self.options = problem, options
        self.options_of = [options[problem.requirement[options] == index] for index in range(len(problem.count))]
        self.level_options: dict[tuple[int, int], Ints] = {}
        self.model = model = pyo.ConcreteModel("ddc")
        model.options = pyo.Set(initialize=options.tolist())
        model.requirements = pyo.Set(initialize=range(len(problem.count)))
        model.resources = pyo.Set(initialize=range(len(problem.capacity)))
        model.selected = pyo.Var(
            model.options,
            domain=pyo.NonNegativeIntegers,
            bounds=lambda _, option: (0, int(problem.count[problem.requirement[option]])),
            initialize=0,
        )
        model.reaches_level = pyo.Var(pyo.Any, domain=pyo.Binary, dense=False, initialize=0)
        model.demand = pyo.Constraint(
            model.requirements,
            rule=lambda _, index: self._sum_counts(self.options_of[index]) == int(problem.count[index]),
        )
        self._add_capacities()
        model.time_budgets = pyo.ConstraintList()
        for service in np.unique(problem.service):
            self._add_time_budget(service)
        model.objective = pyo.Objective(expr=self._sum_weighted_counts(options, problem.cost[options] / cost_scale))

    def add_expressions(self) -> None:
        """Add the named sets and expressions for users' constraints and objectives."""
        model = self.model
        model.requirement_options = pyo.Set(
            model.requirements, initialize=lambda _, index: self.options_of[index].tolist()
        )
        model.cost = pyo.Expression(expr=self._sum_weighted_counts(self.options, self.problem.cost[self.options]))
        model.usage = pyo.Expression(model.resources, rule=lambda _, resource: self._sum_usage(resource))

    def assign_allocation(self, allocation: Allocation) -> None:
        """Set the value of every variable to that in `allocation`."""
        for option in self.options.tolist():
            self.model.selected[option].value = int(allocation[option])
        for level, options in self.level_options.items():
            self.model.reaches_level[level].value = int(allocation[options].any())

    def read_allocation(self) -> Allocation:
        """Return the allocation that the variables' values describe."""
        allocation = np.zeros(len(self.problem.cost), np.int64)
        allocation[self.options] = [round(variable.value) for variable in self.model.selected.values()]
        return allocation

    def _add_capacities(self) -> None:
        problem, model = self.problem, self.model
        model.capacities = pyo.Constraint(model.resources)
        max_usage = problem.usage[self.options].max(axis=0) * problem.count.sum()
        for resource in np.flatnonzero(max_usage > problem.capacity).tolist():
            model.capacities[resource] = self._sum_usage(resource) <= float(problem.capacity[resource])

    def _add_time_budget(self, service: int) -> None:
        problem, model = self.problem, self.model
        times_s = {
            requirement: problem.time_s[self.options_of[requirement]]
            for requirement in np.flatnonzero(problem.service == service).tolist()
        }
        levels_s = {
            requirement: np.unique(np.r_[option_times_s, 0].clip(problem.min_time_s[requirement]))
            for requirement, option_times_s in times_s.items()
        }
        if sum(np.ptp(levels) for levels in levels_s.values()) <= problem.slack_s[service]:
            return
        added_us = 0
        for requirement, levels in levels_s.items():
            for level, increment_s in enumerate(np.diff(levels).tolist(), 1):
                options = self.options_of[requirement][times_s[requirement] >= levels[level]]
                self.level_options[requirement, level] = options
                reaches_level = model.reaches_level[requirement, level]
                model.time_budgets.add(self._sum_counts(options) <= int(problem.count[requirement]) * reaches_level)
                added_us += 1e6 * increment_s * reaches_level
        model.time_budgets.add(added_us <= 1e6 * float(problem.slack_s[service]))

    def _sum_usage(self, resource: int) -> Any:
        usage = self.problem.usage[self.options, resource]
        return self._sum_weighted_counts(self.options[usage > 0], usage[usage > 0])

    def _sum_counts(self, options: Ints) -> Any:
        return pyo.quicksum(self.model.selected[option] for option in options.tolist())

    def _sum_weighted_counts(self, options: Ints, weights: np.ndarray) -> Any:
        selected = self.model.selected
        return pyo.quicksum(
            weight * selected[option] for option, weight in zip(options.tolist(), weights.tolist(), strict=True)
        )


def solve_model(
    problem: Problem, start: Allocation | None, time_limit_s: float, gap: float, seed: int
) -> SolverOutput[Allocation]:
    """Build and solve the MILP of the options that can be part of an optimum.

    Args:
        problem: The allocation problem.
        start: A feasible warm start, or None.
        time_limit_s: The solver's time limit. With 0, the model is not built.
        gap: The relative optimality gap at which the solver stops.
        seed: The solver's random seed.

    Returns:
        The best allocation found, if any, a lower bound on the cost, and the reason for an early termination.
    """
    options = _select_candidates(problem, start)
    if skip_reason := solver.get_skip_reason(len(options), time_limit_s):
        return SolverOutput(None, problem.bound, skip_reason)
    # The solver's tolerances are absolute, and costs have an arbitrary scale.
    cost_scale = problem.cost[options].max() or 1.0
    milp = AllocationModel(problem, options, cost_scale)
    if start is not None:
        milp.assign_allocation(start)
    solution, bound, termination_reason = solver.Solver(milp.model).solve(milp.read_allocation, time_limit_s, gap, seed)
    return SolverOutput(solution, max(problem.bound, (bound or 0.0) * cost_scale), termination_reason)


def _select_candidates(problem: Problem, start: Allocation | None) -> Ints:
    """Return the usable options, except those whose reduced cost exceeds the absolute gap of `start`.

    No allocation that is cheaper than `start` contains such an option.
    """
    if start is None:
        return np.flatnonzero(problem.is_usable)
    return np.flatnonzero(
        (problem.is_usable & (problem.reduced_cost <= start @ problem.cost - problem.bound)) | (start > 0)
    )
