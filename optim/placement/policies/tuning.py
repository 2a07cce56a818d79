"""Tunes each policy's thresholds and timers by simulation on past demand."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from joulery_values.arguments import convert_arguments
from optim.placement.policies.catalogue import PolicySettings, compute_min_slack_s
from simcore.arrays import Floats, Ints
from simcore.arrivals import Workload, whole_jobs
from simcore.hardware import SleepState, Timers
from simcore.services.simulation import InterimResult, OverloadError, Simulation
from simcore.system import System

PARAMETER_VALUES = {
    "wake_latency_fraction": (0.1, 0.4),
    "max_tasks_per_core": (0.35, 0.5, 0.7, 1.0, 1.4, 2.0, 3.0, 4.5, 7.0, 10.0),
    "queue_delay_fraction": (0.03, 0.06, 0.1, 0.15, 0.2, 0.3, 0.37, 0.45),
}
TUNABLE_PARAMETERS = {
    "plan": ("queue_delay_fraction", "wake_latency_fraction"),
    "cns": ("max_tasks_per_core", "queue_delay_fraction"),
    "random-et": ("queue_delay_fraction",),
    "wasp-sp": ("max_tasks_per_core",),
    "wasp-et": ("max_tasks_per_core", "queue_delay_fraction"),
}
TIMER_FACTORS = (0.0, 0.5, 3.0, 30.0, math.inf)  # multiples of the time to enter and leave a state
PORT_TIMERS_S = (0.0, 0.003, 0.3, math.inf)
HOLD_OFF_FRACTIONS = (0.0, 0.01, 0.03, 0.06, 0.1)  # of the minimum slack
MISS_PENALTY = 1000  # one missed deadline in this many jobs doubles the score
# A trial is much shorter than the tuned run, so a latency above this fraction of the deadline is also penalized.
SAFE_DEADLINE_FRACTION = 0.7
SHORT_TRIAL_TASK_RANGE = (4_000, 30_000)  # a short trial has 1/50 of the run's tasks, clipped to this range
LONG_TRIAL_FACTOR = 6  # the long trial's task count, as a multiple of the short trial's
MAX_PEAK_FACTOR = 3  # multiple of the recent load
FIRST_PASS_STOP_RATIO = 1.25  # the first pass continues past scores below this multiple of the best
SECOND_PASS_STOP_RATIO = 0.997  # the second pass rejects improvements that are small enough to be noise
WARM_UP_S = 20
_MAX_SEGMENT_S = 600
_TRIAL_CHECK_COUNT = 16  # the number of times that a trial's score so far is compared with its cutoff


class Axis(NamedTuple):
    """One dimension of the coordinate search.

    Attributes:
        values: The candidate values, in ascending order.
        set_value: A function that returns a copy of the settings with one of the values.
        needs_long_trial: Whether the setting can cause rare deadline misses, which a short trial would not detect.
    """

    values: tuple[float, ...]
    set_value: Callable[[PolicySettings, float], PolicySettings]
    needs_long_trial: bool


class Trials(NamedTuple):
    """The short and the long workload on which settings are scored."""

    short: Workload
    long: Workload


class _Score(NamedTuple):
    """A trial's score, or a lower bound on it if the trial stopped early."""

    value: float
    is_exact: bool


class _CutoffError(Exception):
    """A trial's score has reached its cutoff before the end."""


@convert_arguments
def sample_trials(system: System, demand: Floats, step_s: float, run_s: float, seed: int) -> Trials:
    """Sample the tuning workloads from past demand.

    The short trial is at the recent load. The long trial descends to that load from the past peak, limited to
    `MAX_PEAK_FACTOR` times the recent load. A single load could fill its servers exactly by coincidence, and ascending
    loads would act as bursts.

    Args:
        system: The cluster and its services.
        demand: The past job counts, as [service, step].
        step_s: The length of a step.
        run_s: The length of the run that is being tuned.
        seed: The seed of the resampled arrival counts.
    """
    tasks_per_s = np.array([len(service.job.tasks) for service in system.services]) @ demand / step_s
    recent_load = tasks_per_s[-math.ceil(run_s / step_s) :].mean() or tasks_per_s.mean()
    task_count = np.clip(recent_load * run_s / 50, *SHORT_TRIAL_TASK_RANGE)
    peak_load = min(tasks_per_s.max(), MAX_PEAK_FACTOR * recent_load)
    loads = [
        [(recent_load, task_count)],
        [(load, task_count * LONG_TRIAL_FACTOR / 4) for load in np.linspace(peak_load, recent_load, 4)],
    ]
    return Trials(*(_sample_workload(system, demand, tasks_per_s, step_s, segments, seed) for segments in loads))


def _sample_workload(
    system: System,
    demand: Floats,
    tasks_per_s: Floats,
    step_s: float,
    segments: list[tuple[float, float]],
    seed: int,
) -> Workload:
    """Concatenate, for each (tasks per second, task count) in `segments`, the past window of closest mean load."""
    min_length_s = min(2 * compute_min_slack_s(system), _MAX_SEGMENT_S)
    steps: list[Ints] = []
    for load, task_count in segments:
        length_s = math.ceil(np.clip(task_count / max(load, 1e-9), min_length_s, _MAX_SEGMENT_S))
        width = min(math.ceil(length_s / step_s), len(tasks_per_s))
        means = tasks_per_s[: len(tasks_per_s) // width * width].reshape(-1, width).mean(axis=1)
        offsets = np.arange(0 if steps else -WARM_UP_S, length_s) / step_s
        steps.append(width * abs(means - load).argmin() + offsets.astype(int).clip(0, width - 1))
    per_s = demand[:, np.concatenate(steps)] / step_s
    # Per-second counts already contain arrival noise. Longer steps average it out, so it is resampled.
    counts = whole_jobs(per_s) if step_s <= 1 else np.random.default_rng(seed).poisson(per_s)
    return Workload(counts, 1.0, WARM_UP_S, phase_in=True)


def create_initial_settings(system: System) -> PolicySettings:
    """Return default settings in which each timeout is three times the time to enter and leave the next state."""
    server_s, card_s = (
        tuple(3 * _compute_round_trip_s(state) for state in sleep) for sleep in _get_sleep_sequences(system).values()
    )
    return PolicySettings(Timers(server_s=server_s, card_s=card_s, port_s=0.0))


def tune_settings(
    system: System,
    create_trial: Callable[[bool, PolicySettings], Simulation],
    parameters: Iterable[str],
    timers: Timers | None = None,
    progress: Callable[[float], None] = lambda fraction: None,
) -> PolicySettings:
    """Minimize the energy above the floor, with a penalty for missed deadlines, by coordinate search.

    As in the paper, one value is searched at a time and then fixed. The deepest sleep states come first, because
    disabling a lighter state would also remove their misses, at a much higher energy cost. A second pass moves each
    value while the score improves, on the long trial if the axis needs it. A trial stops as soon as its settings can no
    longer be accepted, which does not change the result.

    Args:
        system: The cluster and its services.
        create_trial: A function that creates a simulation with the given settings: of the long trial if its first
            argument is true, and otherwise of the short trial.
        parameters: The keys of `PARAMETER_VALUES` to tune.
        timers: Fixed timers. With None, the timers are tuned too.
        progress: A callback that receives the completed fraction.

    Returns:
        The settings with the best score.
    """
    scores: dict[tuple[bool, PolicySettings], _Score] = {}

    def score_settings(is_long: bool, settings: PolicySettings, cutoff: float) -> float:
        score = scores.get((is_long, settings))
        if score is None or (not score.is_exact and score.value < cutoff):
            score = scores[is_long, settings] = _score_simulation(
                create_trial(is_long, settings), cutoff, lambda: progress(iteration / (2 * len(axes)))
            )
        return score.value

    best = PolicySettings(timers) if timers else create_initial_settings(system)
    axes = [*map(_build_parameter_axis, parameters), *([] if timers else _iter_timer_axes(system))]
    for iteration, axis in enumerate(axes * 2):
        is_second_pass = iteration >= len(axes)
        best = _search_axis(
            axis,
            best,
            partial(score_settings, is_second_pass and axis.needs_long_trial),
            SECOND_PASS_STOP_RATIO if is_second_pass else FIRST_PASS_STOP_RATIO,
        )
    return best


def _search_axis(
    axis: Axis, start: PolicySettings, score: Callable[[PolicySettings, float], float], stop_ratio: float
) -> PolicySettings:
    """Search in both directions from the value in `start`, each until a score reaches `stop_ratio` times the best.

    `score` takes settings and a cutoff. A result that is not below the cutoff may be an underestimate.
    """
    candidates, best = [axis.set_value(start, value) for value in axis.values], start
    start_index = candidates.index(start) if start in candidates else 0
    for direction in (candidates[:start_index][::-1], candidates[start_index + 1 :]):
        for candidate in direction:
            best_score = score(best, math.inf)
            candidate_score = score(candidate, stop_ratio * best_score)
            if candidate_score >= stop_ratio * best_score:
                break
            if candidate_score < best_score:
                best = candidate
    return best


def _score_simulation(simulation: Simulation, cutoff: float, report_progress: Callable[[], None]) -> _Score:
    """Run `simulation` to its end, or until a lower bound on its score reaches `cutoff`."""
    max_job_count, lower_bound = int(simulation.workload.counts.sum()), 0.0

    def check_cutoff(_: float) -> None:
        nonlocal lower_bound
        report_progress()
        lower_bound = _compute_score(simulation.compute_interim_result(), max_job_count)
        if lower_bound >= cutoff:
            raise _CutoffError

    try:
        outcome = simulation.run_to_completion(_TRIAL_CHECK_COUNT, check_cutoff)
    except _CutoffError:
        return _Score(lower_bound, is_exact=False)
    except OverloadError:
        return _Score(math.inf, is_exact=True)
    above_floor_j = outcome.energy_j - simulation.system.cluster.floor_w * outcome.edges_s[-1]
    latencies = outcome.latencies
    result = InterimResult(above_floor_j, latencies.missed, latencies.max_deadline_ratio)
    return _Score(_compute_score(result, latencies.jobs), is_exact=True)


def _compute_score(result: InterimResult, job_count: int) -> float:
    deadline_proximity = max(min(result.max_deadline_ratio, 1.0) - SAFE_DEADLINE_FRACTION, 0.0)
    penalty = 2 * deadline_proximity + MISS_PENALTY * result.missed / max(job_count, 1)
    return float(max(result.above_floor_j, 1e-9) * (1 + penalty))


def _build_parameter_axis(parameter: str) -> Axis:
    def set_value(settings: PolicySettings, value: Any) -> PolicySettings:
        return replace(settings, **{parameter: value})

    return Axis(PARAMETER_VALUES[parameter], set_value, needs_long_trial=True)


def _iter_timer_axes(system: System) -> Iterator[Axis]:
    for field, sleep in _get_sleep_sequences(system).items():
        for index, state in reversed(list(enumerate(sleep))):
            yield _build_timer_axis(
                field,
                (factor * _compute_round_trip_s(state) for factor in TIMER_FACTORS),
                index,
                index == len(sleep) - 1,
            )
    yield _build_timer_axis("port_s", PORT_TIMERS_S)
    yield _build_timer_axis(
        "card_hold_off_s",
        (fraction * compute_min_slack_s(system) for fraction in HOLD_OFF_FRACTIONS),
        needs_long_trial=True,
    )
    yield _build_timer_axis("wake_above_flows", (0, 16, 256))


def _build_timer_axis(
    field: str, values: Iterable[float], index: int | None = None, needs_long_trial: bool = False
) -> Axis:
    def set_value(settings: PolicySettings, value: Any) -> PolicySettings:
        if index is not None:
            current = getattr(settings.timers, field)
            value = (*current[:index], value, *current[index + 1 :])
        update = {field: value}
        if field == "card_hold_off_s":  # with a threshold of 0, the first flow would end every hold-off
            update["wake_above_flows"] = settings.timers.wake_above_flows or (256 if value else 0)
        return replace(settings, timers=settings.timers.model_copy(update=update))

    return Axis(tuple(values), set_value, needs_long_trial)


def _get_sleep_sequences(system: System) -> dict[str, tuple[SleepState, ...]]:
    return {
        "server_s": max((hardware_type.sleep for hardware_type in system.cluster.server_types), key=len),
        "card_s": max((hardware_type.sleep for hardware_type in system.cluster.switch_types), key=len),
    }


def _compute_round_trip_s(state: SleepState) -> float:
    return max(state.enter_s + state.wake_s, 1e-6)
