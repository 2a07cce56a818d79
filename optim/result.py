"""The result type of every optimizer, and the rule that selects between a heuristic and a model."""

import html
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from simcore.steps import CapError

__all__ = ["ImpossibleError", "PolicyError", "Result", "SolverError", "ViolationError"]

_TOLERANCE = 1e-9


class ImpossibleError(ValueError):
    """No feasible solution was found. The message names the binding limit."""


class ImpossibleCapError(ImpossibleError, CapError):
    """No feasible solution was found within the power cap."""


class ViolationError(ValueError):
    """A checker found that a solution violates a constraint."""


class SolverError(ValueError):
    """The requested solver is unknown or not installed, or it cannot solve the model."""


class SolverOutput[Solution](NamedTuple):
    """The output of one solver call, before it is checked.

    Attributes:
        solution: The best solution found, or None.
        bound: A lower bound on the objective, or None.
        termination_reason: Why the solver was skipped or stopped early. None if it converged.
    """

    solution: Solution | None
    bound: float | None = None
    termination_reason: str | None = None


@dataclass(frozen=True, repr=False)
class Result[Solution]:
    """A checked solution of an optimization problem.

    Attributes:
        solution: The best feasible solution found.
        objective: Its cost as the checker computes it, in the problem's unit.
        bound: A lower bound on the objective of any solution, or None if there is none.
        method: The name of the method that produced the solution.
        fallback: Why the model did not run to completion, or None if it did.
        seed: The random seed.
        time_s: The wall-clock time of the solve, in seconds.
        is_maximization: Whether a user's objective was maximized. If so, `bound` is an upper bound.
    """

    solution: Solution
    objective: float
    bound: float | None
    method: str
    fallback: str | None
    seed: int
    time_s: float
    is_maximization: bool = False

    @property
    def gap(self) -> float | None:
        """The relative optimality gap, (objective - bound) / |objective|, which is never negative.

        It is None if there is no bound, and infinite if the objective is zero and the bound is negative.
        """
        if self.bound is None:
            return None
        objective, bound = (-self.objective, -self.bound) if self.is_maximization else (self.objective, self.bound)
        if objective == 0:
            return 0.0 if bound >= -_TOLERANCE else math.inf
        return max(0.0, math.copysign(1, objective) - bound / abs(objective))

    def __repr__(self) -> str:
        return f"Result({', '.join(f'{name}={text}' for name, text in self._format_fields().items())})"

    def _repr_html_(self) -> str:
        rows = (f"<tr><th>{name}</th><td>{html.escape(text)}</td></tr>" for name, text in self._format_fields().items())
        return f"<table><caption>Result</caption>{''.join(rows)}</table>"

    def _format_fields(self) -> dict[str, str]:
        """Format the fields that are not None. The solution, which can be large, is represented by its type."""
        fields = {
            "objective": f"{self.objective:.6g}",
            "bound": None if self.bound is None else f"{self.bound:.6g}",
            "gap": None if self.gap is None else f"{self.gap:.2%}",
            "method": repr(self.method),
            "fallback": self.fallback and repr(self.fallback),
            "time_s": f"{self.time_s:.3g}",
            "solution": f"<{type(self.solution).__name__}>",
        }
        return {name: text for name, text in fields.items() if text}


def solve_with_fallback[Solution](
    heuristic_name: str,
    heuristic: Callable[[], Solution],
    model: Callable[[Solution | None], SolverOutput[Solution]],
    check: Callable[[Solution], float],
    seed: int,
) -> Result[Solution]:
    """Run a heuristic, warm-start a model from it, and return the best solution that passes the checker.

    The model wins a tie only if it converged. If it raises or its solution is invalid, the heuristic's solution is
    returned and `Result.fallback` has the reason.

    Args:
        heuristic_name: The value of `Result.method` if the heuristic's solution is returned.
        heuristic: Returns a solution, or raises `ImpossibleError`.
        model: Solves the model from a warm start, which is None if the heuristic found no solution.
        check: Returns a solution's objective, or raises `ViolationError`.
        seed: The value of `Result.seed`.

    Raises:
        ImpossibleError: The heuristic's error, if the model found no valid solution either.
        ViolationError: If the heuristic's solution fails the check.
    """
    started_s = time.perf_counter()
    candidates: list[tuple[float, str, Solution]] = []
    try:
        warm_start = heuristic()
        candidates.append((check(warm_start), heuristic_name, warm_start))
    except ImpossibleError as error:
        warm_start, heuristic_error = None, error
    try:
        solution, bound, fallback = model(warm_start)
        if solution is not None:
            objective = check(solution)
            # A solver that stopped early must strictly improve on its warm start.
            tolerance = -_TOLERANCE if fallback else _TOLERANCE
            if not candidates or objective < candidates[0][0] + abs(candidates[0][0]) * tolerance:
                candidates.append((objective, "milp", solution))
    except ViolationError as error:
        bound, fallback = None, f"the solver's answer failed the check: {error}"
    except Exception as error:  # any solver failure falls back to the heuristic's solution
        bound, fallback = None, f"the solver failed: {type(error).__name__}: {error}"
    if not candidates:
        raise heuristic_error
    objective, method, solution = candidates[-1]
    return Result(solution, objective, bound, method, fallback, seed, time.perf_counter() - started_s)


class PolicyError(ValueError):
    """A user's policy returned an invalid decision."""
