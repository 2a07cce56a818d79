"""Plans consecutive periods from a forecast."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np

from joulery_values.arguments import convert_arguments, convert_fields
from joulery_values.display import format_record
from optim.formulation import Formulation
from optim.placement.checker import check, compute_power_w
from optim.placement.heuristic import generate_placements, place_greedily
from optim.placement.problem import Placement, Problem, Resources
from optim.result import ImpossibleError, Result, SolverOutput, solve_with_fallback
from simcore.arrays import Floats

if TYPE_CHECKING:
    from optim.placement.model import PlacementModel

_HEURISTIC_NAME = "cns"
_RATE_REDUCTION_FACTOR = 0.97
_MAX_UNPRODUCTIVE_SOLVES = 3
_MIN_JOBS_IN_FLIGHT = 1e-3  # planned for a service without demand, which must still be able to run a job


@dataclass(frozen=True)
class Period:
    """The plan for one time interval.

    Attributes:
        start_s: The start time.
        end_s: The end time.
        demand_per_s: The forecast demand in jobs per second, by service.
        problem: The solved problem. Its rates are lower than the demand if that exceeds the site's capacity.
        result: The placement, with its objective and bound.
        shortfall: A description of the saturated resource if the demand exceeds the capacity, otherwise None.
    """

    start_s: float
    end_s: float
    demand_per_s: tuple[float, ...]
    problem: Problem
    result: Result[Placement]
    shortfall: str | None

    @property
    def power_w(self) -> float:
        """The site's total power with all of the placement's hardware awake."""
        return self.problem.resources.cluster.floor_w + compute_power_w(self.problem, self.result.solution)


@dataclass
class Planner:
    """Solves the placement problems of one site, and reuses the MILP between them.

    Attributes:
        resources: The site's coefficients.
        time_limit_s: The solver's time limit for each period. With 0, only the heuristic runs.
        gap: The relative optimality gap at which the solver stops.
        seed: The solver's random seed.
    """

    resources: Resources
    time_limit_s: float = 5.0
    gap: float = 0.005
    seed: int = 0
    # The number of consecutive solves that terminated early without improving on the heuristic.
    _unproductive_solves: int = field(default=0, init=False)

    __repr__ = format_record

    def __post_init__(self) -> None:
        convert_fields(self)

    def solve(self, problem: Problem) -> Result[Placement]:
        """Run the heuristic and then the MILP, and return the cheaper placement that passes the checker.

        Args:
            problem: One period's problem, which must have this planner's `resources`.

        Returns:
            The placement. The objective and the bound are energies above the floor, in joules.

        Raises:
            ImpossibleError: Neither method found a placement that carries the demand.
        """
        result = solve_with_fallback(
            _HEURISTIC_NAME,
            partial(_run_heuristic, problem),
            partial(self._solve_milp, problem),
            partial(check, problem),
            self.seed,
        )
        self._unproductive_solves = self._unproductive_solves + 1 if result.fallback and result.method != "milp" else 0
        return result

    @convert_arguments
    def plan_periods(
        self,
        upper_per_s: Floats,
        step_s: float,
        period_steps: int,
        start_s: float = 0.0,
        previous: Placement | None = None,
    ) -> Iterator[Period]:
        """Plan the periods that cover one forecast.

        Each period also provisions for the hardware's wake latency after its end, so that the next period's hardware is
        awake before its demand arrives. A service without demand keeps the servers and the path that one job needs.

        Args:
            upper_per_s: The demand to provision for, in jobs per second, as [service, step].
            step_s: The length of a step.
            period_steps: The number of steps in a period.
            start_s: The time of the first step.
            previous: The placement that is awake at `start_s`, if any.

        Yields:
            The periods, in order.
        """
        step_count, lead_steps = upper_per_s.shape[1], int(np.ceil(self.resources.cluster.max_wake_s / step_s))
        system = self.resources.system
        idle_per_s = [_MIN_JOBS_IN_FLIGHT / system.compute_min_latency_s(index) for index in range(len(upper_per_s))]
        for first_step in range(0, step_count, period_steps):
            stop_step = min(first_step + period_steps, step_count)
            demand_per_s = tuple(upper_per_s[:, first_step : stop_step + lead_steps].max(axis=1).tolist())
            planned_per_s = tuple(map(max, demand_per_s, idle_per_s, strict=True))
            problem = Problem(self.resources, planned_per_s, (stop_step - first_step) * step_s, previous)
            period = Period(
                start_s + first_step * step_s,
                start_s + stop_step * step_s,
                demand_per_s,
                *self._solve_within_capacity(problem),
            )
            previous = period.result.solution
            yield period

    def _solve_within_capacity(self, problem: Problem) -> tuple[Problem, Result[Placement], str | None]:
        """Solve `problem`, at reduced rates if it exceeds the site's capacity. Also return the shortfall, if any."""
        try:
            return problem, self.solve(problem), None
        except ImpossibleError as error:
            shortfall = str(error)
        while not _is_feasible(problem):
            problem = replace(problem, jobs_per_s=tuple(rate * _RATE_REDUCTION_FACTOR for rate in problem.jobs_per_s))
        return problem, self.solve(problem), shortfall

    def _solve_milp(self, problem: Problem, start: Placement | None) -> SolverOutput[Placement]:
        from optim import solver
        from optim.placement.model import count_variables

        if skip_reason := solver.get_skip_reason(count_variables(self.resources), self.time_limit_s):
            return SolverOutput(None, termination_reason=skip_reason)
        # Successive periods are similar, so reduce a time limit that has repeatedly yielded no improvement.
        limit_s = self.time_limit_s / (10 if self._unproductive_solves >= _MAX_UNPRODUCTIVE_SOLVES and start else 1)
        return self._model.solve(problem, start, limit_s, self.gap, self.seed)

    @cached_property
    def _model(self) -> PlacementModel:
        from optim.placement.model import PlacementModel

        return PlacementModel(self.resources)


@convert_arguments
def solve(problem: Problem, time_limit_s: float = 5.0, seed: int = 0) -> Result[Placement]:
    """Solve one period. For several periods, use a `Planner`, which builds the model only once.

    Args:
        problem: The placement problem.
        time_limit_s: The solver's time limit. With 0, only the heuristic runs.
        seed: The solver's random seed.

    Returns:
        The cheaper of the placements that pass the checker, with its energy above the floor in joules.

    Raises:
        ImpossibleError: Neither method found a placement that carries the demand.
    """
    return Planner(problem.resources, time_limit_s, seed=seed).solve(problem)


def build_model(problem: Problem) -> Formulation[Placement]:
    """Build the placement MILP of one period, to change, solve or export.

    Args:
        problem: The placement problem.

    Returns:
        The formulation. It minimizes `model.energy_j`, the energy above the floor in joules.

    Raises:
        ValueError: The model would exceed the limit on the number of variables.
    """
    from optim.placement.model import PlacementModel, count_variables
    from optim.solver import get_skip_reason

    if reason := get_skip_reason(count_variables(problem.resources), np.inf):
        raise ValueError(f"{reason}. Use a smaller topology or fewer services")
    milp = PlacementModel(problem.resources)
    milp.set_period(problem)
    milp.add_expressions()
    return Formulation(
        milp.model,
        read_solution=milp.read_placement,
        assign_solution=milp.assign_placement,
        check=partial(check, problem),
        heuristic_name=_HEURISTIC_NAME,
        heuristic=partial(_run_heuristic, problem),
    )


def _run_heuristic(problem: Problem) -> Placement:
    return min(generate_placements(problem), key=partial(check, problem))


def _is_feasible(problem: Problem) -> bool:
    try:
        place_greedily(problem)
    except ImpossibleError:
        return False
    return True
