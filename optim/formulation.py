"""An optimization model that a user can change, solve with any Pyomo solver, and export."""

import math
import os
import re
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from joulery_values.arguments import convert_arguments
from optim.result import ImpossibleError, Result, SolverError, ViolationError

if TYPE_CHECKING:
    from optim.model_state import ModelState

_MIN_COMPLETION_TIME_S = 5.0
_MAX_LABEL_LENGTH = 230  # LP readers allow 255 characters, and Pyomo adds a prefix to a constraint's label
_STOPPED_SOLVER_TOLERANCE = 1e-4  # some solvers print only a few digits of each value


class _Candidate[Solution](NamedTuple):
    method: str
    solution: Solution
    objective: float
    values: list[float | None]


class Formulation[Solution]:
    """The Pyomo model of one problem, as a package's `build_model` returns it.

    Change `model` as any Pyomo model, before or between calls of `solve`.

    Args:
        model: A Pyomo `ConcreteModel` with one active objective.
        read_solution: Returns the solution that the variables hold.
        assign_solution: Sets the values of the variables that a solution determines. The solver finds the others.
        check: Returns a solution's objective in the problem's unit, or raises `ViolationError`.
        heuristic_name: The value of `Result.method` if the heuristic's solution is returned.
        heuristic: Returns a solution of the unchanged problem, or raises `ImpossibleError`.
        objective_scale: The value of one unit of the model's objective, in the problem's unit.
        objective_offset: The constant that the model's objective omits, in the problem's unit.
        relative_gap: The default of `solve`'s argument.
        infeasibility_hint: A limit of the model, which is appended to the error for an infeasible model.

    Attributes:
        model: The Pyomo model.
        objective_scale: The value of one unit of the built-in objective, in the problem's unit.
    """

    def __init__(
        self,
        model: Any,
        *,
        read_solution: Callable[[], Solution],
        assign_solution: Callable[[Solution], None],
        check: Callable[[Solution], float],
        heuristic_name: str,
        heuristic: Callable[[], Solution],
        objective_scale: float = 1.0,
        objective_offset: float = 0.0,
        relative_gap: float = 1e-4,
        infeasibility_hint: str = "",
    ) -> None:
        from optim.model_state import ObjectiveSnapshot

        self.model, self.objective_scale = model, objective_scale
        self._read_solution, self._assign_solution, self._check = read_solution, assign_solution, check
        self._heuristic_name, self._heuristic = heuristic_name, heuristic
        self._objective_offset, self._relative_gap = objective_offset, relative_gap
        self._infeasibility_suffix = infeasibility_hint and f" ({infeasibility_hint})"
        self._built_in_objective = ObjectiveSnapshot(model)

    def __repr__(self) -> str:
        counts = f"{self.model.nvariables():,} variables, {self.model.nconstraints():,} constraints"
        return f"Formulation({self.model.name}: {counts})"

    @convert_arguments
    def solve(
        self,
        solver: Any = "highs",
        time_limit_s: float = 60.0,
        relative_gap: float | None = None,
        seed: int = 0,
        options: Mapping[str, Any] | None = None,
        check: bool = True,
    ) -> Result[Solution]:
        """Solve the model in its current state. Afterward, its variables hold the returned solution.

        The heuristic's solution is the warm start. It is returned only if the solver stops early without a better one,
        and it satisfies every active constraint, bound and fixed value of the model.

        Args:
            solver: The name of a Pyomo solver, or a solver from either of Pyomo's `SolverFactory` objects.
            time_limit_s: The solver's time limit, in seconds. With 0, only the heuristic's solution is tested.
            relative_gap: The relative MIP gap at which the solver stops. None means the formulation's default.
            seed: The solver's random seed.
            options: The solver's own options by name. They override the three arguments above.
            check: Whether the solution must pass the problem's checker. Pass False after relaxing a built-in
                constraint.

        Returns:
            The best solution. `objective` and `bound` are in the problem's unit. If the objective was changed, they are
            values of the new objective.

        Raises:
            ImpossibleError: The model is infeasible, or no feasible solution was found within `time_limit_s`.
            ViolationError: The model's solution violates the original problem, and `check` is True.
            SolverError: The solver is unknown or not installed, it cannot solve this model, or the model is unbounded.
            ValueError: `time_limit_s` or `relative_gap` is negative, or there is not exactly one active objective.
        """
        from optim.model_state import ModelState
        from optim.solver import SolverOutcome, create_solver, run_solver

        started_s, gap = time.perf_counter(), self._relative_gap if relative_gap is None else relative_gap
        if not (time_limit_s >= 0 and gap >= 0):
            raise ValueError(f"time_limit_s={time_limit_s} and relative_gap={gap} must not be negative")
        state, instance = ModelState(self.model), create_solver(solver)
        is_built_in = self._built_in_objective.is_current(state.objective)
        scale, offset = (self.objective_scale, self._objective_offset) if is_built_in else (1.0, 0.0)

        def evaluate_candidate(method: str, solution: Solution) -> _Candidate[Solution]:
            objective = state.compute_objective() * scale + offset
            if check:
                checked_objective = self._check_solution(solution)
                objective = checked_objective if is_built_in else objective
            return _Candidate(method, solution, objective, state.get_values())

        def accept_values(outcome: SolverOutcome) -> bool:
            if not outcome.has_solution:
                return False
            state.fill_unused_values()
            # A solver that stops early may return the solution of a relaxation.
            return outcome.termination_reason is None or state.find_violation(_STOPPED_SOLVER_TOLERANCE) is None

        def complete_values() -> bool:
            limit_s = max(time_limit_s, _MIN_COMPLETION_TIME_S)
            return accept_values(run_solver(create_solver(solver), self.model, limit_s, gap, seed, options))

        if violation := state.find_domain_violation():
            raise ImpossibleError(f"the model is infeasible: {violation}{self._infeasibility_suffix}")
        warm_start, rejection = self._assign_warm_start(state)
        warm_values, candidates, bound = state.get_values(), [], None
        fallback: str | None = "the solver was given no time"
        if time_limit_s > 0:
            outcome = run_solver(instance, self.model, time_limit_s, gap, seed, options, warm_start=rejection is None)
            if outcome.is_infeasible:
                state.clear_values()
                reason = f"; {rejection}" if rejection else ""
                raise ImpossibleError(f"{outcome.termination_reason}{self._infeasibility_suffix}{reason}")
            bound, fallback = outcome.bound, outcome.termination_reason
            if accept_values(outcome):
                candidates.append(evaluate_candidate("milp", self._read_solution()))
        if fallback is not None and warm_start is not None and rejection is None:
            state.set_values(warm_values)
            if state.complete_values(complete_values):
                candidates.insert(0, evaluate_candidate(self._heuristic_name, warm_start))
            else:
                rejection = "no values of the other variables make the heuristic's solution feasible"
        if not candidates:
            state.clear_values()
            raise ImpossibleError(f"no feasible solution was found: {fallback}, and {rejection}")
        best = (max if state.is_maximization else min)(candidates, key=lambda candidate: candidate.objective)
        state.set_values(best.values)
        bound = bound * scale + offset if bound is not None and math.isfinite(bound) else None
        time_s = time.perf_counter() - started_s
        return Result(best.solution, best.objective, bound, best.method, fallback, seed, time_s, state.is_maximization)

    def write(self, path: str | os.PathLike[str]) -> None:
        """Write the model in its current state, with its components' names.

        Args:
            path: The output file. Its suffix, `.lp` or `.mps`, selects the format.

        Raises:
            ValueError: The suffix is neither `.lp` nor `.mps`.
            SolverError: The format cannot represent the model.
        """
        file_format = Path(path).suffix.lower().removeprefix(".")
        if file_format not in ("lp", "mps"):
            raise ValueError(f"path {os.fspath(path)!r} must end in .lp or .mps")
        # Pyomo warns unless `format` is the one that it derives from the suffix, which it does only in lower case.
        explicit_format = None if Path(path).suffix.islower() else file_format
        try:
            self.model.write(os.fspath(path), format=explicit_format, io_options={"labeler": _create_labeler()})
        except (ValueError, RuntimeError) as error:
            raise SolverError(f"the model cannot be written as {file_format.upper()}: {error}") from error

    def _assign_warm_start(self, state: ModelState) -> tuple[Solution | None, str | None]:
        """Assign the heuristic's solution to the variables. Return it, and the reason if the model excludes it."""
        state.clear_values()
        try:
            solution = self._heuristic()
        except ImpossibleError as error:
            return None, f"the heuristic found no solution: {error}"
        violation = state.assign_values(lambda: self._assign_solution(solution)) or state.find_violation()
        if violation:
            state.clear_values()
        return solution, violation and f"the heuristic's solution violates {violation}"

    def _check_solution(self, solution: Solution) -> float:
        try:
            return self._check(solution)
        except ViolationError as error:
            raise ViolationError(
                f"the model's solution violates the original problem: {error}. If a built-in constraint was "
                "deactivated or relaxed on purpose, call solve(check=False)"
            ) from error


def _create_labeler() -> Callable[[Any], str]:
    """Return a function that gives each component a unique ASCII label. Names such as "a-1" and "a_1" would collide."""
    owners: dict[str, int] = {}

    def get_label(component: Any) -> str:
        name = component.name.replace("[", "(").replace("]", ")")
        label = re.sub(r"[^A-Za-z0-9()]", "_", name)[:_MAX_LABEL_LENGTH]
        while owners.setdefault(label, id(component)) != id(component):
            label = f"{label}_{len(owners)}"
        return label

    return get_label
