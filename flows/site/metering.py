"""Compares power with a cap as the site's meter does: instantaneously, or as a mean over `cap_window`."""

from typing import NamedTuple

import numpy as np

from simcore.arrays import Floats
from simcore.steps import StepPower, merge_step_times

TOLERANCE = 1e-9  # relative; workloads that fill the cap exactly may exceed it in the last digits of their sum


class MeterReading(NamedTuple):
    """How the metered power compares with the cap over an interval.

    Attributes:
        peak_w: The highest metered power.
        over_cap_s: How long the metered power exceeded the cap.
        worst_time_s: The start of the step, or of the window, with the least headroom.
        worst_power_w: The metered power then.
        worst_cap_w: The cap then, averaged like the power.
    """

    peak_w: float
    over_cap_s: float
    worst_time_s: float
    worst_power_w: float
    worst_cap_w: float

    @property
    def max_excess_w(self) -> float:
        """The most by which the metered power exceeded the cap; 0 if it never did."""
        return self.worst_power_w - self.worst_cap_w if self.over_cap_s else 0.0


def measure_power(power: StepPower, cap: StepPower, end_s: float, window_s: float) -> MeterReading:
    """Compare `power` with `cap` from time 0 to `end_s`.

    With `window_s`, both are averaged over every interval of that length, so that the result holds wherever the
    meter's own intervals start.
    """
    times_s = merge_step_times([power, cap])
    times_s = times_s[(times_s < end_s) | (times_s == 0)]
    if not (window_s := min(window_s, end_s)):
        power_w, cap_w = power.sample_watts(times_s), cap.sample_watts(times_s)
        over_cap_s = np.diff(times_s, append=end_s)[power_w > cap_w * (1 + TOLERANCE)].sum()
    else:
        # A sliding mean is linear between the times at which either end of the window crosses a step.
        times_s = np.unique(np.r_[times_s, times_s - window_s, end_s].clip(0, end_s - window_s))
        power_w = _compute_sliding_mean(power, times_s, window_s)
        has_cap = np.isfinite(cap.watts).all()
        cap_w = _compute_sliding_mean(cap, times_s, window_s) if has_cap else np.full(len(times_s), np.inf)
        excess_w = power_w - cap_w * (1 + TOLERANCE)
        over_cap_s = _measure_positive_time(times_s, excess_w, window_s) if excess_w.max() > 0 else 0.0
    worst = int((power_w - cap_w).argmax())
    return MeterReading(power_w.max(), over_cap_s, times_s[worst], power_w[worst], cap_w[worst])


def _compute_sliding_mean(power: StepPower, starts_s: Floats, window_s: float) -> Floats:
    return (power.integrate_energy_j(starts_s + window_s) - power.integrate_energy_j(starts_s)) / window_s


def _measure_positive_time(times_s: Floats, values: Floats, window_s: float) -> float:
    """How long a piecewise linear function is positive. The first value also stands for the first window."""
    low, high = np.minimum(values[:-1], values[1:]), np.maximum(values[:-1], values[1:])
    fractions = np.divide(high, high - low, out=(high > 0).astype(float), where=high > low).clip(0, 1)
    return float(fractions @ np.diff(times_s)) + (window_s if values[0] > 0 else 0.0)
