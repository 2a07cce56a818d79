"""Computes the shed curve: the added wait for each amount of power that is shed in a time window."""

import math
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from joulery_values.arguments import convert_arguments, convert_fields
from joulery_values.units import DAY_S
from optim.caps.admission_margin import replay_within_limit
from optim.caps.meter_bound import MeterBound
from optim.caps.policies import Policy, Progress, Tuning, replay
from simcore.arrays import Floats
from simcore.batch.scenario import Scenario
from simcore.batch.simulation import Outcome
from simcore.steps import StepPower

MAX_REPEATS = 100_000
_SHED_FRACTIONS = (0.0, 0.1, 0.2, 0.3, 0.45, 0.6, 0.8)  # of the window's baseline power above the floor
_DEFAULT_WINDOW_HOURS = 4
_MAX_THREADS = 4  # each has its own engine in memory


@dataclass(frozen=True)
class Window:
    """A time window in which power is shed.

    Attributes:
        start_s: The first start, in seconds or as a duration from the jobs' time 0.
        length_s: The length, in seconds or as a duration.
        every_s: The period, in seconds or as a duration, or infinity for a single window.

    Raises:
        ValueError: Unless 0 <= `start_s` and 0 < `length_s` < `every_s`.
    """

    start_s: float
    length_s: float
    every_s: float = math.inf

    def __post_init__(self) -> None:
        convert_fields(self)
        if not (0 <= self.start_s < math.inf and 0 < self.length_s < self.every_s):
            raise ValueError(
                "the window must start at or after the first submission, and end before it repeats, but "
                f"start_s={self.start_s:.10g}, length_s={self.length_s:.10g} and every_s={self.every_s:.10g}"
            )

    @convert_arguments
    def list_starts_s(self, until_s: float) -> Floats:
        """Return the start of each repetition before `until_s`, in seconds.

        Raises:
            ValueError: If there is none, or there are more than `MAX_REPEATS`.
        """
        if self.start_s >= until_s:
            raise ValueError(f"the window starts at {self.start_s:,.0f} s, after the work ends at {until_s:,.0f} s")
        if (until_s - self.start_s) / self.every_s > MAX_REPEATS:
            raise ValueError(f"the window repeats more than {MAX_REPEATS:,} times with every_s={self.every_s:.10g}")
        return np.arange(self.start_s, until_s, min(self.every_s, until_s))


class ShedPoint(NamedTuple):
    """One row of the shed curve. The field names are the columns of shed.csv.

    The added times compare the same policy with and without the window, over the jobs that ran in both.

    Attributes:
        limit_w: The power limit in the window.
        shed_w: The guaranteed reduction: the baseline mean power in the window minus `limit_w`.
        mean_shed_w: The actual reduction of that mean, which is at least `shed_w`.
        added_wait_s: The mean increase of the wait.
        added_turnaround_s: The mean increase of the turnaround.
        max_added_wait_s: The largest increase of the wait.
        added_energy_j: The increase of the cluster's energy.
        jobs_lost: The number of jobs that ran only without the window.
    """

    limit_w: float
    shed_w: float
    mean_shed_w: float
    added_wait_s: float
    added_turnaround_s: float
    max_added_wait_s: float
    added_energy_j: float
    jobs_lost: int


@convert_arguments
def find_busiest_window(
    power: StepPower, until_s: float, length_s: float | None = None, time_of_day_s: float = 0.0
) -> Window:
    """Return the window with the highest mean power: daily if the workload lasts three days, otherwise single.

    Args:
        power: The cluster's power.
        until_s: The end of the workload, in seconds.
        length_s: The window's duration in seconds. The default is 4 hours, but at most `until_s` / 4.
        time_of_day_s: The seconds since midnight at time 0. Daily windows start on the hour.
    """
    if until_s >= 3 * DAY_S and (length_s or 0) < DAY_S:
        hours_s = (3600.0 * np.arange(24) - time_of_day_s) % DAY_S
        windows = [Window(start_s, length_s or _DEFAULT_WINDOW_HOURS * 3600.0, DAY_S) for start_s in hours_s.tolist()]
    else:
        length_s = length_s or min(_DEFAULT_WINDOW_HOURS * 3600.0, until_s / 4)
        windows = [Window(start_s, length_s) for start_s in np.linspace(0, max(0.0, until_s - length_s), 25).tolist()]
    return max(
        windows,
        key=lambda window: _compute_mean_power_w(power, window.list_starts_s(until_s), window.length_s, until_s),
    )


def compute_shed_curve(
    scenario: Scenario,
    window: Window,
    policy: Policy = "plan",
    tuning: Tuning | None = None,
    progress: Progress = lambda fraction: None,
    baseline_power: StepPower | None = None,
    bound: MeterBound | None = None,
) -> list[ShedPoint]:
    """Replay a scenario with successively lower power limits in a window, each known to the policy in advance.

    Args:
        scenario: The scenario without the window.
        window: When the lower limit applies.
        policy: As for `replay`. `plan` uses only its heuristic.
        tuning: As for `replay`, except that `solves` is ignored.
        progress: Called with the fraction of the limits that are done.
        baseline_power: What the site drew or would draw, including `bound.base_w` and ending with 0 W. The default is
            the power under `easy` with no limit. The shed counts from it, whatever `policy` and `scenario.limit` are.
        bound: The calibrated upper bound, to which each point's `limit_w` applies.

    Returns:
        One point for each limit, or none if the baseline power in the window is at the floor.

    Raises:
        ValueError: If the window starts after the workload ends, or repeats more than `MAX_REPEATS` times.
    """
    tuning = (tuning or Tuning()).model_copy(update={"solves": 0})
    bound = bound or MeterBound()
    scenario = replace(scenario, jobs=scenario.jobs.replace_columns())  # no dates, as the limits have elapsed seconds
    if baseline_power is None:
        unlimited = replay(replace(scenario, limit=StepPower.constant()), "easy", tuning).outcome
        baseline_power = bound.add_base_power(unlimited).power
    end_s, floor_w = float(baseline_power.times_s[-1]), bound.compute_upper_w(scenario.floor_w)
    starts_s = window.list_starts_s(end_s)
    baseline_w = _compute_mean_power_w(baseline_power, starts_s, window.length_s, end_s)
    if baseline_w <= floor_w * (1 + 1e-12):
        return []

    def replay_under(limit: StepPower) -> Outcome:
        return bound.add_base_power(replay_within_limit(replace(scenario, limit=limit), policy, tuning)[0].outcome)

    edges_s = np.c_[starts_s, starts_s + window.length_s].ravel()
    limits_w = [baseline_w - fraction * (baseline_w - floor_w) for fraction in _SHED_FRACTIONS]
    limits = [
        _clamp_limit(scenario.limit, edges_s, bound.convert_limit(StepPower.constant(watts), scenario.floor_w).watts[0])
        for watts in limits_w
    ]
    points: list[ShedPoint] = []
    executor = ThreadPoolExecutor(min(os.process_cpu_count() or 1, _MAX_THREADS))
    try:
        # The compiled policies release the GIL. A user's policy may have state, so it runs on the calling thread.
        outcomes = (map if callable(policy) else executor.map)(replay_under, [scenario.limit, *limits])
        reference = next(outcomes)
        for limit_w in limits_w:
            progress(len(points) / len(limits_w))
            outcome = next(outcomes)
            power = outcome.power.truncate_at(outcome.makespan_s, scenario.floor_w + bound.base_w)
            mean_shed_w = baseline_w - _compute_mean_power_w(power, starts_s, window.length_s, end_s)
            points.append(ShedPoint(limit_w, baseline_w - limit_w, mean_shed_w, *_compute_costs(reference, outcome)))
    finally:
        executor.shutdown(cancel_futures=True)
    return points


def _clamp_limit(limit: StepPower, edges_s: Floats, limit_w: float) -> StepPower:
    times_s = np.union1d(limit.times_s, edges_s)
    inside = np.searchsorted(edges_s, times_s, side="right") % 2 == 1
    return StepPower(times_s, np.minimum(limit.sample_watts(times_s), np.where(inside, limit_w, np.inf)))


def _compute_mean_power_w(power: StepPower, starts_s: Floats, length_s: float, until_s: float) -> float:
    """Return the mean power in the windows up to `until_s`. The 0 W after it only marks the end of the workload."""
    ends_s = np.minimum(starts_s + length_s, until_s)
    return float(
        (power.integrate_energy_j(ends_s) - power.integrate_energy_j(starts_s)).sum() / (ends_s - starts_s).sum()
    )


def _compute_costs(baseline: Outcome, outcome: Outcome) -> tuple[float, float, float, float, int]:
    ran_in_both = baseline.ran & outcome.ran
    lost_count = int((baseline.ran & ~ran_in_both).sum())
    if not ran_in_both.any():
        return math.nan, math.nan, math.nan, math.nan, lost_count
    wait_s, turnaround_s = (
        (outcome.start_s - baseline.start_s)[ran_in_both],
        (outcome.end_s - baseline.end_s)[ran_in_both],
    )
    return wait_s.mean(), turnaround_s.mean(), wait_s.max(), outcome.energy_j - baseline.energy_j, lost_count
