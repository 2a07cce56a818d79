"""Bounds the site's `load` from above and its `solar` from below, from earlier readings alone."""

import math

import numpy as np

from flows.site.inputs import PowerInputs
from flows.site.metered_power import MeteredPower
from flows.workloads.base import BudgetPair
from simcore.arrays import Floats, Ints
from simcore.steps import StepPower, merge_equal_steps

_SLOT_S = 3600.0
_SLOTS_PER_DAY, _DAY_COUNT = 24, 7


def bound_load(inputs: PowerInputs) -> BudgetPair:
    """Return the highest load within an hour of each time of day, in the last week that was known in time."""
    return _bound_readings(inputs.load, inputs, 1)


def bound_solar(inputs: PowerInputs) -> BudgetPair:
    """Return the lowest solar power, like `bound_load`. It is 0 W with less than a day of readings."""
    return _bound_readings(inputs.solar, inputs, -1)


def bound_it_cap(inputs: PowerInputs, margin: float) -> BudgetPair:
    """Return the IT power that the cap and the battery's credit leave, with the load's bound raised by `margin`."""
    cap, pue = (BudgetPair(power, power.shift_origin(inputs.timeline.now_s)) for power in (inputs.cap, inputs.pue))
    if inputs.battery_credit:
        cap = cap.map_watts(np.add, inputs.battery_credit.power)

    def compute_it_cap_w(cap_w: Floats, pue: Floats, load_w: Floats, solar_w: Floats) -> Floats:
        return (cap_w - (1 + margin) * load_w + solar_w).clip(0) / pue

    return cap.map_watts(compute_it_cap_w, pue, bound_load(inputs), bound_solar(inputs))


def _bound_readings(metered: MeteredPower | None, inputs: PowerInputs, sign: int) -> BudgetPair:
    """A planner looks `horizon_s` ahead, so the validation's bound at a time uses readings at least that old."""
    if not metered:
        return BudgetPair(StepPower.constant(0), StepPower.constant(0))
    now_s, lead_count = inputs.timeline.now_s, math.ceil(inputs.horizon_s / _SLOT_S)
    parts = []
    for origin_s, slot_count in ((0.0, math.ceil(now_s / _SLOT_S) + lead_count), (now_s, lead_count)):
        # Slot 0 starts at `origin_s`. The readings end now, even if the file continues.
        history_count = max(math.ceil((origin_s - metered.start_s) / _SLOT_S), 0)
        first_s = origin_s - history_count * _SLOT_S
        readings = metered.extend_power(first_s, now_s, metered.power.watts[0] if sign > 0 else 0.0)
        maxima_w = _compute_slot_maxima(readings, now_s - first_s, sign)
        slots = history_count + np.arange(slot_count)
        known_counts = (slots - lead_count).clip(history_count, max(len(maxima_w), history_count))
        watts = sign * _compute_seasonal_maxima(maxima_w, slots, known_counts)
        if sign < 0:
            watts[known_counts < _SLOTS_PER_DAY] = 0
        parts.append(merge_equal_steps(_SLOT_S * np.arange(slot_count, dtype=np.float64), watts + 0.0))
    return BudgetPair(*parts)


def _compute_slot_maxima(power: StepPower, end_s: float, sign: int) -> Floats:
    """The maximum of `sign` times `power` in each slot before `end_s`, preceded by its first value."""
    edges_s = _SLOT_S * np.arange(max(math.ceil(end_s / _SLOT_S - 1e-9), 1))
    times_s = np.union1d(edges_s, power.times_s[power.times_s < end_s])
    maxima_w = np.maximum.reduceat(sign * power.sample_watts(times_s), np.searchsorted(times_s, edges_s))
    return np.r_[sign * power.watts[0], maxima_w]


def _compute_seasonal_maxima(maxima_w: Floats, slots: Ints, known_counts: Ints) -> Floats:
    """Bound each of `slots` from the first `known_counts` slots. With less than a day of them, by their maximum."""
    known_counts = known_counts.clip(max=len(maxima_w) - 1)
    days = (slots - known_counts)[:, None] // _SLOTS_PER_DAY + np.arange(_DAY_COUNT + 1)
    indices = ((slots[:, None] - _SLOTS_PER_DAY * days)[:, :, None] + np.arange(-1, 2)).reshape(len(slots), -1)
    is_known = (indices >= 0) & (indices < known_counts[:, None])
    seasonal_w = np.where(is_known, maxima_w[1 + np.where(is_known, indices, 0)], -np.inf).max(axis=1)
    return np.where(known_counts < _SLOTS_PER_DAY, np.maximum.accumulate(maxima_w)[known_counts], seasonal_w)
