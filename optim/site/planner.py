"""Solves a site's problem once, or many of them with reused models."""

import time
from functools import lru_cache
from typing import Any

from joulery_values.arguments import convert_arguments
from optim.formulation import Formulation
from optim.result import Result, ViolationError
from optim.site.checker import check
from optim.site.heuristic import plan_greedily
from optim.site.problem import Problem, Solution

MAX_MODEL_SIZE = 250_000  # steps x (1 + flexible loads)
_MAX_CACHED_MODELS = 256


class Planner:
    """Solves a sequence of problems. It compiles one model for each step count and set of features, and reuses it.

    An instance is not thread-safe.

    Args:
        relative_gap: The optimality gap at which a solution is accepted without a further MILP.
        time_limit_s: The solver's time limit for each problem, in seconds.
        seed: The solver's random seed.
    """

    @convert_arguments
    def __init__(self, relative_gap: float = 1e-3, time_limit_s: float = 60.0, seed: int = 0) -> None:
        self.relative_gap, self.time_limit_s, self.seed = relative_gap, time_limit_s, seed
        self._get_solver = lru_cache(_MAX_CACHED_MODELS)(_compile_model)

    def solve(self, problem: Problem) -> Result[Solution]:
        """Return the model's checked solution, or the heuristic's with the reason in `Result.fallback`.

        The two are not compared by cost, because a plan that violates a soft constraint can be cheaper.
        """
        from optim.parametric_solver import SolverStoppedError
        from optim.site.model import Structure
        from optim.site.search import Search

        started_s = time.perf_counter()
        fallback: str | None
        if self.time_limit_s <= 0:
            fallback = "the solver was given no time"
        elif size_error := _find_size_error(problem):
            fallback = size_error
        else:
            solver = self._get_solver(Structure.from_problem(problem))
            search = Search(problem, solver, time.perf_counter() + self.time_limit_s, self.relative_gap, self.seed)
            try:
                solution, bound, fallback = search.find_solution()
                assert solution is not None
                cost = check(problem, solution)
                return Result(solution, cost, bound, "milp", fallback, self.seed, time.perf_counter() - started_s)
            except SolverStoppedError as error:
                fallback = str(error)
            except ViolationError as error:
                fallback = f"the solver's answer failed the check: {error}"
        greedy = plan_greedily(problem)
        cost = check(problem, greedy)
        return Result(greedy, cost, None, "greedy", fallback, self.seed, time.perf_counter() - started_s)


def _find_size_error(problem: Problem) -> str | None:
    if (size := len(problem.step_s) * (1 + len(problem.flexible))) > MAX_MODEL_SIZE:
        return f"steps x (1 + flexible loads) is {size:,}, over the limit of {MAX_MODEL_SIZE:,}"
    return None


def _compile_model(structure: Any) -> Any:
    from optim.parametric_solver import ParametricSolver
    from optim.site.model import build_parametric_model

    return ParametricSolver(build_parametric_model(structure))


@convert_arguments
def solve(problem: Problem, time_limit_s: float = 60.0, seed: int = 0, relative_gap: float = 1e-5) -> Result[Solution]:
    """Solve one problem of any horizon, such as a year with perfect foresight.

    Args:
        problem: The site's load, tariff, battery and flexible loads.
        time_limit_s: The solver's time limit, in seconds.
        seed: The solver's random seed.
        relative_gap: The optimality gap at which a solution is accepted.

    Returns:
        The model's checked solution, or the heuristic's with the reason in `Result.fallback`. The objective is the
        cost in the tariff's currency.
    """
    return Planner(relative_gap, time_limit_s, seed).solve(problem)


def build_model(problem: Problem) -> Formulation[Solution]:
    """Build the MILP of one horizon, for the caller to change and solve.

    Each soft constraint is limited to its least violation in the unchanged problem.

    Args:
        problem: The site's load, tariff, battery and flexible loads.

    Returns:
        The formulation. Its objective is the cost in the tariff's currency. `marginal_price_per_j` holds for the
        solution's integer values. It is NaN if the objective was changed, or if HiGHS cannot solve the remaining LP.

    Raises:
        ValueError: The step count times (1 + the number of flexible loads) exceeds `MAX_MODEL_SIZE`.
    """
    from optim.site.open_model import build_formulation

    if size_error := _find_size_error(problem):
        raise ValueError(size_error)
    return build_formulation(problem, relative_gap=1e-5)
