"""Forecasts the machine's power without deferral from its power on earlier days."""

import numpy as np

from flows.workloads.base import BudgetPair, FlexibleLoad
from joulery_values.units import DAY_S
from optim.reservation_replay import sum_intervals
from simcore.arrays import Floats
from simcore.steps import StepPower, combine_powers

_STEP_S, _STEPS_PER_DAY, _HISTORY_DAYS = 3600.0, 24, 14
_UPPER_DEVIATIONS = 1.645  # the 95th percentile of a normal distribution


def forecast_flexible_load(
    start_s: Floats,
    end_s: Floats,
    job_w: Floats,
    *,
    floor_w: float,
    committed_power: StepPower,
    max_power_w: float,
    now_s: float,
    horizon_s: float,
    is_deferrable: bool,
) -> FlexibleLoad:
    """Predict each hour from the same hour of the previous 14 days. The first day has `floor_w` to `max_power_w`.

    Args:
        start_s: The start of each job of the log, from its time 0.
        end_s: The end of each.
        job_w: The power of each above idle.
        floor_w: The power with no jobs.
        committed_power: The power from now on if no job starts.
        max_power_w: The power with every node busy.
        now_s: Now, from the log's time 0.
        horizon_s: The length of the horizon.
        is_deferrable: Whether `max_delay` is positive.
    """
    data_s = min(now_s, end_s.max(initial=0.0))
    day_count = int(data_s // DAY_S) + 2
    edges_s = _STEP_S * np.arange(day_count * _STEPS_PER_DAY + 1)
    hourly_w = np.diff(sum_intervals(start_s, end_s, job_w).integrate_energy_j(edges_s)) / _STEP_S
    is_known = edges_s[1:] <= data_s
    counts, sums_w, squares = (_sum_previous_days(np.where(is_known, hourly_w**exponent, 0.0)) for exponent in range(3))
    mean_w = sums_w / counts.clip(1)
    deviation_w = np.sqrt((squares / counts.clip(1) - mean_w**2).clip(0))
    upper_w = np.where(counts > 1, mean_w + _UPPER_DEVIATIONS * deviation_w, np.inf)
    horizon_steps = int(now_s // _STEP_S) + np.arange(int(horizon_s // _STEP_S) + 2)

    def build_pair(above_floor_w: Floats) -> BudgetPair:
        watts = (floor_w + above_floor_w).clip(floor_w, max(floor_w, max_power_w))
        last_day_w = watts[-_STEPS_PER_DAY:][horizon_steps % _STEPS_PER_DAY]
        horizon = StepPower(_STEP_S * np.arange(len(last_day_w)), last_day_w).shift_origin(now_s % _STEP_S)
        return BudgetPair(StepPower(edges_s[:-1], watts), combine_powers(np.maximum, horizon, committed_power))

    minimum, expected = BudgetPair(StepPower.constant(floor_w), committed_power), build_pair(mean_w)
    deferrable = expected.map_watts(np.subtract, minimum if is_deferrable else expected)
    return FlexibleLoad(minimum, expected, build_pair(upper_w), deferrable)


def _sum_previous_days(hourly: Floats) -> Floats:
    """Sum, for each hour, the same hour of the previous `_HISTORY_DAYS` days."""
    days = hourly.reshape(-1, _STEPS_PER_DAY)
    padded = np.pad(days, [(_HISTORY_DAYS, 0), (0, 0)])
    return np.sum([padded[offset : offset + len(days)] for offset in range(_HISTORY_DAYS)], axis=0).ravel()
