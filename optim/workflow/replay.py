"""Simulates a schedule with random deviations from the planned runtimes."""

from typing import NamedTuple

import numpy as np

from optim.result import ImpossibleError
from optim.workflow.checker import check
from optim.workflow.dispatch import Dispatcher, Victim
from optim.workflow.problem import Problem, Schedule
from simcore.workflow.setup import ROUNDING_FACTOR

MAX_NOISE = 2.0


class ReplayMetrics(NamedTuple):
    """The metrics of one simulation. If the workflow did not finish, all but `makespan_s` are NaN.

    Attributes:
        makespan_s: The makespan in seconds, or infinity if the cap kept the workflow from finishing.
        killed: The number of killed attempts.
        energy_j: The energy of all attempts, in joules.
        over_cap_w: The maximum power above the cap, in watts.
    """

    makespan_s: float
    killed: float = np.nan
    energy_j: float = np.nan
    over_cap_w: float = np.nan


def replay_schedule(
    problem: Problem, plan: Schedule | None, noise: float, replay_count: int, seed: int = 0, victim: Victim = "youngest"
) -> list[ReplayMetrics]:
    """Simulate a policy repeatedly, with lognormal runtimes whose means are the planned runtimes.

    Args:
        problem: The workflow, VM types and cap.
        plan: The schedule to follow, or None for FCFS.
        noise: The coefficient of variation of the runtimes, from 0 to `MAX_NOISE`.
        replay_count: The number of simulations.
        seed: The random seed. The same seed gives every policy the same runtimes.
        victim: Which running task is killed first when the cap decreases.

    Raises:
        ValueError: If `noise` is out of range.
        ViolationError: If `plan` is not a valid schedule.
    """
    if not 0 <= noise <= MAX_NOISE:
        raise ValueError(f"noise must be from 0 to {MAX_NOISE:g}, but is {noise}")
    if plan is not None:
        check(problem, plan)
    dispatcher, rng = Dispatcher(problem, plan, victim), np.random.default_rng(seed)
    sigma = np.sqrt(np.log1p(noise**2))
    outcomes = []
    for _ in range(replay_count):
        try:
            outcome = dispatcher.simulate_schedule(rng.lognormal(-(sigma**2) / 2, sigma, len(problem.workflow)))
            outcomes.append(measure_schedule(problem, outcome))
        except ImpossibleError:
            outcomes.append(ReplayMetrics(np.inf))
    return outcomes


def measure_schedule(problem: Problem, schedule: Schedule) -> ReplayMetrics:
    """Return the makespan, kill count, energy and cap excess of a schedule."""
    power, cap = problem.compute_power(schedule.attempts), problem.cap
    times_s = np.r_[power.times_s, cap.times_s[: np.searchsorted(cap.times_s, schedule.makespan_s)]]
    over_w = max(0.0, float((power.sample_watts(times_s) - cap.sample_watts(times_s) * ROUNDING_FACTOR**3).max()))
    return ReplayMetrics(
        schedule.makespan_s, len(schedule.killed.task), float(power.integrate_energy_j(schedule.makespan_s)), over_w
    )
