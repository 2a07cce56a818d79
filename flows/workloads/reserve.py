"""The power to reserve for inflexible demand. The services and the DDC share this calculation."""

import math
from typing import NamedTuple, Protocol

import numpy as np

from flows.workloads.base import BudgetPair, PowerHistory, PowerReservation
from flows.workloads.power_trials import PowerModel, PowerTrials, compute_metered_peaks_w, find_max_at_lower_demand
from flows.workloads.upper_demand import UpperDemand, UpperRates, compute_trailing_mean
from flows.workloads.validation_window import DemandInputs
from simcore.arrays import Floats
from simcore.steps import StepPower, merge_equal_steps

_MAX_SLOTS = 300
_MIN_SLOT_S = 60.0


class SimulatedPower(NamedTuple):
    """The exact IT power in the validation window, under the plan and under business as usual."""

    plan: StepPower
    baseline: StepPower


class PowerEstimator(Protocol):
    """Estimates IT power from demand. Rates are slots x series, and each method returns the power of each slot."""

    @property
    def max_power_w(self) -> float:
        """The power with all hardware busy."""

    def estimate_upper_w(self, rates_per_s: Floats) -> Floats:
        """Return a bound on the plan's metered power."""

    def estimate_mean_w(self, rates_per_s: Floats, is_baseline: bool) -> Floats:
        """Return the mean power under the plan, or under business as usual."""


class _ObservedSlots(NamedTuple):
    """The demand in consecutive time slots. Rates are slots x series; `peak_per_s` is of the averaged demand."""

    starts_s: Floats
    end_s: float
    mean_per_s: Floats
    peak_per_s: Floats


def build_reservation(
    inputs: DemandInputs, upper: UpperDemand, model: PowerModel, simulated: SimulatedPower, window_s: float, seed: int
) -> PowerReservation:
    """Call `assemble_reservation` with estimates from short simulations of `model`.

    Args:
        inputs: The observed demand.
        upper: Its upper forecast.
        model: The workload's policies and hardware.
        simulated: Their power in the validation window.
        window_s: The interval over which the meter averages power, or 0.
        seed: The random seed of the trials.
    """
    history_per_s = inputs.demand.filled[:, : inputs.start_step] / inputs.demand.step_s
    trials = PowerTrials(model, history_per_s, inputs.demand.step_s, upper.averaging_steps, window_s, seed)
    return assemble_reservation(inputs, upper, trials, simulated, window_s)


def assemble_reservation(
    inputs: DemandInputs, upper: UpperDemand, estimator: PowerEstimator, simulated: SimulatedPower, window_s: float
) -> PowerReservation:
    """Convert the upper forecast to a bound on the metered power, and estimate the power before the window.

    The validation's reserve depends only on demand before the window. The horizon's is also at least the metered peak
    that the window showed at the same or a lower demand. The arguments are those of `build_reservation`.
    """
    demand, start_step = inputs.demand, inputs.start_step
    past = _summarize_slots(inputs, upper, 0, start_step)
    window = _summarize_slots(inputs, upper, start_step, demand.step_count)
    observed_w = compute_metered_peaks_w(simulated.plan, window.starts_s, window.end_s, window_s)

    def estimate_upper_w(rates_per_s: Floats) -> Floats:
        return np.maximum(
            estimator.estimate_upper_w(rates_per_s),
            find_max_at_lower_demand(rates_per_s, window.peak_per_s, observed_w),
        )

    reserve = BudgetPair(
        _build_reserve(upper.validation, estimator.estimate_upper_w(upper.validation.rates_per_s)),
        _build_reserve(upper.horizon, estimate_upper_w(upper.horizon.rates_per_s)),
    )
    plan_w, baseline_w = (
        _estimate_past_mean_w(estimator, past, window, power, inputs.floor_w, is_baseline)
        for power, is_baseline in [(simulated.plan, False), (simulated.baseline, True)]
    )
    history = PowerHistory(
        duration_s=past.end_s,
        plan=merge_equal_steps(past.starts_s, plan_w),
        baseline=merge_equal_steps(past.starts_s, baseline_w),
        upper=merge_equal_steps(past.starts_s, np.maximum(estimate_upper_w(past.peak_per_s), plan_w)),
    )
    return PowerReservation(reserve=reserve, baseline_power=simulated.baseline, history=history)


def _build_reserve(slots: UpperRates, watts: Floats) -> StepPower:
    """Return the reserve of each slot, followed by their maximum for deferred work that outlasts the forecast."""
    return merge_equal_steps(np.r_[slots.times_s, slots.end_s], np.r_[watts, watts.max()])


def _summarize_slots(inputs: DemandInputs, upper: UpperDemand, first_step: int, stop_step: int) -> _ObservedSlots:
    step_s, step_count = inputs.demand.step_s, stop_step - first_step
    rates_per_s = inputs.demand.filled[:, :stop_step] / step_s
    averaged = np.array([*map(compute_trailing_mean, rates_per_s, upper.averaging_steps, strict=True)])
    starts = np.arange(0, step_count, math.ceil(max(_MIN_SLOT_S / step_s, step_count / _MAX_SLOTS)))
    mean_per_s = np.add.reduceat(rates_per_s[:, first_step:], starts, axis=1) / np.diff(starts, append=step_count)
    peak_per_s = np.maximum.reduceat(averaged[:, first_step:], starts, axis=1)
    return _ObservedSlots(starts.astype(np.float64) * step_s, step_count * step_s, mean_per_s.T, peak_per_s.T)


def _estimate_past_mean_w(
    estimator: PowerEstimator,
    past: _ObservedSlots,
    window: _ObservedSlots,
    simulated: StepPower,
    floor_w: float,
    is_baseline: bool,
) -> Floats:
    """Estimate each past slot's power, scaled above `floor_w` so that the estimate of the window is exact."""
    above_floor_w = estimator.estimate_mean_w(np.r_[past.mean_per_s, window.mean_per_s], is_baseline) - floor_w
    past_w, window_w = np.split(above_floor_w, [len(past.starts_s)])
    estimated_j = window_w @ np.diff(window.starts_s, append=window.end_s)
    simulated_j = float(simulated.integrate_energy_j(window.end_s)) - floor_w * window.end_s
    # Near the floor the ratio is rounding error.
    scale = simulated_j / estimated_j if estimated_j > 1e-3 * floor_w * window.end_s else 1.0
    return (floor_w + scale * past_w).clip(floor_w, estimator.max_power_w)
