"""Compiles a linear Pyomo model into arrays, so that HiGHS solves it for many parameter values without Pyomo."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import highspy
import numpy as np
from numpy.typing import ArrayLike
from pyomo.core import Constraint, Objective, Param, Var
from pyomo.core.expr import NegationExpression, ProductExpression, SumExpression
from pyomo.repn import generate_standard_repn

from optim.solver import create_highs, isolate_highs_scheduler
from simcore.arrays import Bools, Floats

# On a parametric model's few binaries, these take most of the time and rarely find a better solution.
_MILP_OPTIONS = {
    "mip_heuristic_run_feasibility_jump": False,
    "mip_heuristic_run_rins": False,
    "mip_heuristic_run_rens": False,
    "mip_heuristic_run_root_reduced_cost": False,
    "mip_allow_restart": False,
    "mip_detect_symmetry": False,
    "mip_pscost_minreliable": 0,
}


class SolverStoppedError(RuntimeError):
    """The solver stopped without a solution or a proof of infeasibility."""


class Optimum(NamedTuple):
    """The result of `ParametricSolver.solve`.

    Attributes:
        objective: The objective value.
        bound: A lower bound on the objective, which equals it for an LP.
        values: The values of each variable component by its name, flattened in the order of its index set.
        duals: The same for the duals of each constraint component. They are meaningful only for an LP.
    """

    objective: float
    bound: float
    values: dict[str, Floats]
    duals: dict[str, Floats]


class ParametricSolver:
    """A linear Pyomo minimization, compiled once into arrays that are affine functions of its mutable parameters.

    A solve takes parameter values as arrays and evaluates no Pyomo expression. It starts from the previous basis.

    Args:
        model: A model with continuous variables, whose bounds and coefficients are affine in its mutable parameters.

    Raises:
        ValueError: If a constraint is not linear, or a coefficient is not affine.
    """

    def __init__(self, model: Any) -> None:
        parameters, self._parameter_slices = _flatten_components(model, Param)
        variables, self._variable_slices = _flatten_components(model, Var)
        constraints, self._constraint_slices = _flatten_components(model, Constraint)
        columns = {id(variable): index for index, variable in enumerate(variables)}
        (objective,) = model.component_data_objects(Objective)
        costs: list[Any] = [0.0] * len(variables)
        for variable, coefficient in _list_linear_terms(objective.expr):
            costs[columns[id(variable)]] = coefficient
        indices: list[int] = []
        row_lower, row_upper, coefficients, starts = [], [], [], []
        for constraint in constraints:
            lower, body, upper = constraint.to_bounded_expression()
            row_lower.append(-math.inf if lower is None else lower)
            row_upper.append(math.inf if upper is None else upper)
            starts.append(len(indices))
            for variable, coefficient in _list_linear_terms(body):
                indices.append(columns[id(variable)])
                coefficients.append(coefficient)
        column_lower = [-math.inf if variable.lower is None else variable.lower for variable in variables]
        column_upper = [math.inf if variable.upper is None else variable.upper for variable in variables]
        sections = [costs, column_lower, column_upper, row_lower, row_upper, coefficients]
        self._section_ends = np.cumsum([len(section) for section in sections])
        self._starts, self._indices = np.array(starts, np.int32), np.array(indices, np.int32)
        # Each entry of the sections is a sum of terms factor * parameter. The last parameter is the constant 1.
        parameter_indices = {id(parameter): index for index, parameter in enumerate(parameters)}
        terms = np.array(
            [
                (entry, parameter_indices.get(id(parameter), -1), factor)
                for entry, expression in enumerate(expression for section in sections for expression in section)
                for parameter, factor in _iter_affine_terms(expression)
            ]
        )
        self._term_entries, self._term_parameters = terms[:, 0].astype(int), terms[:, 1].astype(int)
        self._term_factors = terms[:, 2].copy()
        self._parameters = np.append(np.zeros(len(parameters)), 1.0)
        self._highs = create_highs(simplex_dual_edge_weight_strategy=1)  # Devex weights need no initialization
        self._basis: Any = None

    def set_parameters(self, values: Mapping[str, ArrayLike]) -> None:
        """Set parameter components by name, each to a scalar or a flat array. Names not in the model are ignored."""
        for name, value in values.items():
            if name in self._parameter_slices:
                self._parameters[self._parameter_slices[name]] = value

    def solve(
        self, time_limit_s: float, integers: Mapping[str, Bools] | None = None, relative_gap: float = 0.0, seed: int = 0
    ) -> Optimum | None:
        """Return the optimum, or None if the model is infeasible. A MILP returns its incumbent at the time limit.

        Args:
            time_limit_s: The solver's time limit, in seconds.
            integers: For each variable component by name, the mask of the variables that must be integer.
            relative_gap: The relative MIP gap at which the solver stops.
            seed: The random seed of a MILP.

        Raises:
            SolverStoppedError: If the solver stops without a solution for any other reason.
        """
        entries = np.bincount(self._term_entries, self._term_factors * self._parameters[self._term_parameters])
        sections = np.split(entries, self._section_ends[:-1])
        integrality = np.zeros(len(sections[0]), np.int32)
        for name, mask in (integers or {}).items():
            integrality[self._variable_slices[name]] = mask
        highs = self._highs
        if integers:
            highs = create_highs(mip_rel_gap=relative_gap, random_seed=seed % (1 << 31), **_MILP_OPTIONS)
        shape = len(integrality), len(self._starts), len(self._indices)
        row_format, sense = int(highspy.MatrixFormat.kRowwise), int(highspy.ObjSense.kMinimize)
        arrays = *sections[:5], self._starts, self._indices, sections[5], integrality
        if highs.passModel(*shape, row_format, sense, 0.0, *arrays) == highspy.HighsStatus.kError:
            raise SolverStoppedError("the solver rejected the model's coefficients")
        if self._basis is not None and not integers:
            highs.setBasis(self._basis)
        highs.setOptionValue("time_limit", highs.getRunTime() + max(time_limit_s, 0.0))  # its clock is cumulative
        with isolate_highs_scheduler():
            highs.run()
        status, info = highs.getModelStatus(), highs.getInfo()
        if status in (highspy.HighsModelStatus.kInfeasible, highspy.HighsModelStatus.kUnboundedOrInfeasible):
            return None
        has_incumbent = integers and info.primal_solution_status == highspy.kSolutionStatusFeasible
        if status != highspy.HighsModelStatus.kOptimal and not has_incumbent:
            self._basis = None
            raise SolverStoppedError(f"the solver stopped with the status {highs.modelStatusToString(status)}")
        if not integers:
            self._basis = highs.getBasis()
        solution = highs.getSolution()
        values, duals = np.array(solution.col_value), np.array(solution.row_dual)
        return Optimum(
            info.objective_function_value,
            info.mip_dual_bound if integers else info.objective_function_value,
            {name: values[span] for name, span in self._variable_slices.items()},
            {name: duals[span] for name, span in self._constraint_slices.items()},
        )


def _flatten_components(model: Any, component_type: Any) -> tuple[list[Any], dict[str, slice]]:
    """Return the members of all components of a type, and each component's slice of that list by its name."""
    members: list[Any] = []
    slices = {}
    for component in model.component_objects(component_type):
        start = len(members)
        members.extend(component.values())
        slices[component.name] = slice(start, len(members))
    return members, slices


def _list_linear_terms(expression: Any) -> list[tuple[Any, Any]]:
    """Return the variables of `expression`, each with its coefficient as an expression of parameters."""
    form = generate_standard_repn(expression, compute_values=False, quadratic=False)
    if not form.is_linear() or not isinstance(form.constant, int | float) or form.constant:
        raise ValueError(f"{expression} must be linear in the variables and have no constant term")
    return list(zip(form.linear_vars, form.linear_coefs, strict=True))


def _iter_affine_terms(expression: Any, factor: float = 1.0) -> Iterator[tuple[Any, float]]:
    """Yield the terms of `factor * expression` as a parameter, or None for a constant, and its factor."""
    if isinstance(expression, int | float):
        yield None, factor * expression
    elif expression.is_parameter_type():
        yield expression, factor
    elif expression.is_constant():
        yield None, factor * expression()
    elif isinstance(expression, NegationExpression):
        yield from _iter_affine_terms(expression.args[0], -factor)
    elif isinstance(expression, SumExpression):
        for term in expression.args:
            yield from _iter_affine_terms(term, factor)
    elif isinstance(expression, ProductExpression) and isinstance(expression.args[0], int | float):
        yield from _iter_affine_terms(expression.args[1], factor * expression.args[0])
    elif isinstance(expression, ProductExpression) and isinstance(expression.args[1], int | float):
        yield from _iter_affine_terms(expression.args[0], factor * expression.args[1])
    else:
        raise ValueError(f"{expression} must be affine in the mutable parameters")
