"""Reads, sets and validates the variable values of a Pyomo model that a user may have changed."""

import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

import pyomo.environ as pyo
from pyomo.core.expr import identify_mutable_parameters

_TOLERANCE = 1e-6
_RELATIVE_TOLERANCE = 1e-3  # of the absolute tolerance, for each unit of a bound
_ALGEBRAIC_TYPES = {
    *(pyo.Var, pyo.Constraint, pyo.Objective, pyo.Expression, pyo.Param),
    *(pyo.Set, pyo.SetOf, pyo.RangeSet, pyo.Block, pyo.Suffix),
}


def get_objective(model: Any) -> Any:
    """Return the active objective, or raise `ValueError` unless there is exactly one."""
    objectives = list(model.component_data_objects(pyo.Objective, active=True))
    if len(objectives) != 1:
        names = [objective.name for objective in objectives]
        raise ValueError(f"the model must have one active objective, but has {names}; deactivate() the others")
    return objectives[0]


class ObjectiveSnapshot:
    """The model's objective at one time, to detect a later change of its expression, sense or parameters."""

    def __init__(self, model: Any) -> None:
        objective = get_objective(model)
        self._objective, self._sense = objective, objective.sense
        self._expressions = [
            (named, named.expr) for named in (objective, *model.component_data_objects(pyo.Expression))
        ]
        self._parameters = [(parameter, parameter.value) for parameter in identify_mutable_parameters(objective.expr)]

    def is_current(self, objective: Any) -> bool:
        """Return whether `objective` is the recorded one, and is unchanged."""
        return (
            objective is self._objective
            and objective.sense == self._sense
            and all(named.expr is expression for named, expression in self._expressions)
            and all(parameter.value == value for parameter, value in self._parameters)
        )


class ModelState:
    """The variables, active constraints and objective of `model`. No method changes the value of a fixed variable."""

    def __init__(self, model: Any) -> None:
        variables = list(model.component_data_objects(pyo.Var))
        self._free = [variable for variable in variables if not variable.fixed]
        self._fixed = [(variable, variable.value) for variable in variables if variable.fixed]
        self._constraints = list(model.component_data_objects(pyo.Constraint, active=True))
        self._is_algebraic = model.collect_ctypes(active=True) <= _ALGEBRAIC_TYPES
        self.objective = get_objective(model)
        self.is_maximization: bool = self.objective.sense == pyo.maximize

    def get_values(self) -> list[float | None]:
        """Return the values of the free variables."""
        return [variable.value for variable in self._free]

    def set_values(self, values: Sequence[float | None]) -> None:
        """Restore a result of `get_values`."""
        for variable, value in zip(self._free, values, strict=True):
            variable.set_value(value, skip_validation=True)

    def clear_values(self) -> None:
        """Set the free variables to None."""
        self.set_values([None] * len(self._free))

    def assign_values(self, assign: Callable[[], None]) -> str | None:
        """Call `assign`, and restore the fixed variables. Describe the first fixed value that it contradicted."""
        logger = logging.getLogger("pyomo.core")
        logger.addFilter(_is_not_domain_warning)
        try:
            assign()
            conflicts = [
                f"the fixed value {value:g} of {variable.name}"
                for variable, value in self._fixed
                if _is_outside(variable.value, value, value, _TOLERANCE)
            ]
        finally:
            logger.removeFilter(_is_not_domain_warning)
            for variable, value in self._fixed:
                variable.set_value(value, skip_validation=True)
        return conflicts[0] if conflicts else None

    def fill_unused_values(self) -> None:
        """Move each free variable into its bounds, from 0 if it has no value. Solvers skip unused variables."""
        for variable in self._free:
            lower, upper = _get_range(variable)
            variable.set_value(min(max(variable.value or 0, lower), upper), skip_validation=True)

    def compute_objective(self) -> float:
        """Evaluate the objective at the current values."""
        return float(pyo.value(self.objective))

    def find_domain_violation(self) -> str | None:
        """Describe a variable that can have no value, or that is fixed outside its bounds or its domain."""
        for variable, value in self._fixed:
            if value is None:
                raise ValueError(f"{variable.name} is fixed, but has no value")
            if _violates_domain(variable, _TOLERANCE):
                return f"{variable.name} is fixed to {value:g}, outside {variable.domain} in {variable.bounds}"
        for variable in self._free:
            lower, upper = _get_range(variable)
            if lower > upper + _TOLERANCE:
                return f"{variable.name} has no value within its bounds {variable.bounds}"
        return None

    def find_violation(self, tolerance: float = _TOLERANCE) -> str | None:
        """Describe the first violated bound or constraint, among those whose variables all have values."""
        for variable in self._free:
            if variable.value is not None and _violates_domain(variable, tolerance):
                return f"the bounds or the domain of {variable.name}"
        for constraint in self._constraints:
            body = pyo.value(constraint.body, exception=False)
            if body is not None and _is_outside(body, constraint.lb, constraint.ub, tolerance):
                return f"the constraint {constraint.name}"
        return None

    def complete_values(self, solve: Callable[[], bool]) -> bool:
        """Find values for the variables that have none, after `find_violation` has passed the others.

        Args:
            solve: Solves the model, loads any solution and returns whether there is one. During the call, the variables
                that have values are fixed, and the constraints that they determine are inactive.

        Returns:
            Whether all variables now have feasible values.
        """
        determined = [row for row in self._constraints if pyo.value(row.body, exception=False) is not None]
        has_objective = pyo.value(self.objective.expr, exception=False) is not None
        if not (self._is_algebraic and has_objective and len(determined) == len(self._constraints)):
            assigned = [variable for variable in self._free if variable.value is not None]
            try:
                for variable in assigned:
                    variable.fix()
                for constraint in determined:
                    constraint.deactivate()
                if not solve():
                    return False
            finally:
                for variable in assigned:
                    variable.unfix()
                for constraint in determined:
                    constraint.activate()
        self.fill_unused_values()
        return True


def _is_not_domain_warning(record: logging.LogRecord) -> bool:
    """Filter out Pyomo's warnings about a value outside a variable's domain or bounds."""
    return getattr(record, "id", None) not in ("W1001", "W1002")


def _get_range(variable: Any) -> tuple[float, float]:
    """Return the least and the greatest value of `variable`."""
    lower, upper = variable.bounds
    if variable.is_integer():
        lower = None if lower is None else math.ceil(lower - _TOLERANCE)
        upper = None if upper is None else math.floor(upper + _TOLERANCE)
    return -math.inf if lower is None else lower, math.inf if upper is None else upper


def _violates_domain(variable: Any, tolerance: float) -> bool:
    is_fractional = variable.is_integer() and abs(variable.value - round(variable.value)) > tolerance
    return is_fractional or _is_outside(variable.value, variable.lb, variable.ub, tolerance)


def _is_outside(value: float, lower: float | None, upper: float | None, tolerance: float) -> bool:
    return any(
        bound is not None and not sign * (value - bound) <= tolerance * (1 + _RELATIVE_TOLERANCE * abs(bound))
        for sign, bound in ((-1, lower), (1, upper))
    )
