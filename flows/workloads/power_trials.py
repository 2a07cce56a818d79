"""Measures the power that a demand rate causes, by short simulations of a workload's own policies."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from flows.workloads.upper_demand import compute_trailing_mean
from simcore.arrays import Floats
from simcore.arrivals import Workload, whole_jobs
from simcore.steps import StepPower

_JOBS_PER_TRIAL = 20_000
_MIN_TRIAL_S, _MAX_TRIAL_S = 30, 300
_MIN_WARM_UP_S = 30
_JOB_DURATIONS = 3  # the minimum length of both a trial and its warm-up
_RATE_SAFETY_FACTOR = 1.05
_LEVEL_COUNT = 6  # slots are grouped into this many levels of demand, each with one trial
# A trial is minutes long. The maximum of Gaussian noise over a day lies about this much further from the mean.
_TAIL_FRACTION = 0.35
_LARGE_ACTIVATION_FRACTION = 0.1  # of the peak; a second trial checks whether a larger scale-up can occur
_STRESS_FACTOR = 1.5  # the rate of that trial
_MIN_STRESS_JOBS = 100  # with fewer, it may not even wake the planned hardware


class PowerModel(NamedTuple):
    """How a workload turns demand into IT power.

    Attributes:
        simulate_plan: Returns the exact power of the plan on a trial, or None if it overloads the hardware.
        simulate_baseline: The same under business as usual.
        max_power_w: The power with all hardware busy.
        activation_w: The power that the smallest scale-up adds.
        activation_s: How long a scale-up that noise has caused lasts.
        job_duration_s: The longest duration of a job.
        scale: The jobs for each unit of demand.
    """

    simulate_plan: Callable[[Workload], StepPower | None]
    simulate_baseline: Callable[[Workload], StepPower | None]
    max_power_w: float
    activation_w: float
    activation_s: float
    job_duration_s: float = 0.0
    scale: float = 1.0


@dataclass
class PowerTrials:
    """Estimates power from trials that know only the demand before the validation window.

    Attributes:
        model: The workload.
        history_per_s: That demand, as series x steps.
        step_s: The length of a step.
        averaging_steps: The number of steps over which the upper forecast averages each series.
        window_s: The interval over which the meter averages power, or 0.
        seed: The random seed of the trials' arrivals.
    """

    model: PowerModel
    history_per_s: Floats
    step_s: float
    averaging_steps: list[int]
    window_s: float
    seed: int
    _upper_w_by_rates: dict[tuple[float, ...], float] = field(default_factory=dict, init=False)

    @property
    def max_power_w(self) -> float:
        """The power with all hardware busy."""
        return self.model.max_power_w

    def estimate_upper_w(self, rates_per_s: Floats) -> Floats:
        """Return a bound on the plan's metered power at each row of `rates_per_s`, which is slots x series."""
        peak_per_s = rates_per_s.max(axis=0)
        fractions = (rates_per_s / np.where(peak_per_s > 0, peak_per_s, np.inf)).mean(axis=1)
        levels, indices = np.unique(np.ceil(_LEVEL_COUNT * fractions / (fractions.max() or 1)), return_inverse=True)
        trial_rates = np.array([rates_per_s[indices == index].max(axis=0) for index in range(len(levels))])
        upper_w = np.array([self._measure_upper_w(rates) for rates in trial_rates])
        return find_max_at_lower_demand(trial_rates, trial_rates, upper_w)[indices]

    def estimate_mean_w(self, rates_per_s: Floats, is_baseline: bool) -> Floats:
        """Return the mean power at each row of `rates_per_s`, interpolated between trials at up to three of them."""
        simulate = self.model.simulate_baseline if is_baseline else self.model.simulate_plan
        totals = rates_per_s.sum(axis=1)
        # Within a tenth of the peak, the range is too narrow to need a trial in its middle.
        targets = np.linspace(totals.min(), totals.max(), 3 if totals.min() < 0.9 * totals.max() else 2)
        indices = list(dict.fromkeys(int(abs(totals - target).argmin()) for target in targets))
        mean_w = []
        for index in indices:
            trial = self._build_trial(rates_per_s[index], is_peak=False)
            power = simulate(trial)
            mean_w.append(power.integrate_energy_j(trial.end_s) / trial.end_s if power else self.model.max_power_w)
        return np.interp(totals, totals[indices], np.maximum.accumulate(np.array(mean_w)))

    def _measure_upper_w(self, rates_per_s: Floats) -> float:
        """Return a trial's metered peak, plus headroom for the excursions that are too rare to occur in it."""
        key, model = tuple(rates_per_s), self.model
        if key not in self._upper_w_by_rates:
            activation_w = model.activation_w * model.activation_s / max(self.window_s, model.activation_s)
            peak_w, tail_w = self._measure_peak_w(self._build_trial(_RATE_SAFETY_FACTOR * rates_per_s, is_peak=True))
            upper_w = peak_w + max(tail_w, activation_w)
            if activation_w > max(tail_w, _LARGE_ACTIVATION_FRACTION * peak_w):
                # Noise does not cause a scale-up that a much higher rate does not cause.
                stress_trial = self._build_trial(_STRESS_FACTOR * rates_per_s, is_peak=True)
                if stress_trial.counts.sum() >= _MIN_STRESS_JOBS:
                    upper_w = np.clip(sum(self._measure_peak_w(stress_trial)), peak_w + tail_w, upper_w)
            self._upper_w_by_rates[key] = min(upper_w, model.max_power_w)
        return self._upper_w_by_rates[key]

    def _measure_peak_w(self, trial: Workload) -> tuple[float, float]:
        """Return the plan's metered peak in `trial`, and by how much a longer run's would be higher."""
        if not (power := self.model.simulate_plan(trial)):
            return self.model.max_power_w, 0.0
        peak_w = compute_metered_peaks_w(power, np.zeros(1), trial.end_s, self.window_s)[0]
        return peak_w, _TAIL_FRACTION * (peak_w - float(power.integrate_energy_j(trial.end_s)) / trial.end_s)

    def _build_trial(self, rates_per_s: Floats, is_peak: bool) -> Workload:
        """Return arrivals whose mean is `rates_per_s` or, with `is_peak`, whose highest averaged rate is."""
        rates_per_s, min_length_s = self.model.scale * rates_per_s, _JOB_DURATIONS * self.model.job_duration_s
        length_s = max(np.clip(_JOBS_PER_TRIAL / max(rates_per_s.sum(), 1), _MIN_TRIAL_S, _MAX_TRIAL_S), min_length_s)
        step_s = float(math.ceil(length_s / _MAX_TRIAL_S))
        warm_up = math.ceil(max(_MIN_WARM_UP_S, min_length_s) / step_s)
        shape = self._select_shape(length_s, is_peak)
        indices = np.floor(np.arange(-warm_up, math.ceil(length_s / step_s)) * step_s / self.step_s).astype(int)
        expected = shape[:, indices % shape.shape[1]] * rates_per_s[:, None] * step_s
        # Counts in steps as short as the trial's already contain the arrival noise.
        counts = whole_jobs(expected) if self.step_s <= 1 else np.random.default_rng(self.seed).poisson(expected)
        return Workload(counts, step_s, warm_up, phase_in=True)

    def _select_shape(self, length_s: float, is_peak: bool) -> Floats:
        """Return the busiest `length_s` of past demand, divided by its mean or its highest averaged rate.

        A short burst draws less power than steady demand at its peak, and more than steady demand at its mean.
        """
        totals = np.r_[0, self.history_per_s.sum(axis=0).cumsum()]
        width = int(np.clip(length_s / self.step_s, 1, len(totals) - 1))
        start = int((totals[width:] - totals[:-width]).argmax())
        shape = self.history_per_s[:, start : start + width]
        divisors = np.array(
            [
                [compute_trailing_mean(series, step_count if is_peak else width).max()]
                for series, step_count in zip(shape, self.averaging_steps, strict=True)
            ]
        )
        return np.divide(shape, divisors, out=np.ones_like(shape), where=divisors > 0)


def find_max_at_lower_demand(rates_per_s: Floats, known_per_s: Floats, known_w: Floats) -> Floats:
    """For each row of `rates_per_s`, find the maximum `known_w` of the rows of `known_per_s` that do not exceed it."""
    is_lower = (known_per_s <= rates_per_s[:, None] * (1 + 1e-9)).all(axis=2)
    return np.where(is_lower, known_w, 0.0).max(axis=1)


def compute_metered_peaks_w(power: StepPower, starts_s: Floats, end_s: float, window_s: float) -> Floats:
    """Return the maximum of `power`, or of its trailing mean over `window_s`, in each slot up to `end_s`.

    The slots start at `starts_s`. Before the end of the first window, the mean is that of the first window.
    """
    window_s = min(window_s, end_s)
    times_s = np.unique(np.r_[starts_s, power.times_s, power.times_s + window_s])
    times_s = times_s[times_s < end_s]
    if window_s:
        ends_s = np.r_[times_s, end_s].clip(window_s)
        watts = (power.integrate_energy_j(ends_s) - power.integrate_energy_j(ends_s - window_s)) / window_s
    else:
        watts = power.sample_watts(times_s)
    return np.maximum.reduceat(watts, np.searchsorted(times_s, starts_s))
