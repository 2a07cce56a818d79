"""An upper forecast that extends beyond the model's horizon, for power that is reserved hours in advance."""

import math

import numpy as np

from forecast.series import Floats
from forecast.times import Duration, convert_duration_s
from joulery_values.units import DAY_S

_LOOKBACK_DAYS = 7  # includes the same weekday
_PEAK_TOLERANCE_S = 3600.0  # by which a daily peak may be early or late


def compute_upper_forecast(
    history: Floats, step_s: Duration, quantiles: Floats, slot_steps: int, slot_count: int
) -> Floats:
    """Compute the maximum demand to expect in each future slot.

    That is the maximum near the same time of day in the last week, plus any excess of the model's median over the
    mean of those days, and at least the model's P90. With less than one day of history, the maximum of the whole
    history is used for every slot.

    Args:
        history: The demand in each step before the origin.
        step_s: The duration of a step, as seconds or a timedelta.
        quantiles: The model's forecast, of shape (steps, 3), with the columns P10, P50 and P90.
        slot_steps: The number of steps in a slot.
        slot_count: The number of slots to forecast.

    Returns:
        One value for each slot, in the unit of `history`.
    """
    step_s = convert_duration_s(step_s, "step_s")
    origin, day_steps = len(history), max(round(DAY_S / step_s), 1)
    median, p90 = quantiles[:, 1], quantiles[:, -1]
    if origin < day_steps:
        upper = np.full(slot_count, max(history.max(), median.mean()))
    else:
        lagged_origins = origin - day_steps * np.arange(1, _LOOKBACK_DAYS + 1)
        lagged_means = [history[start : start + len(median)].mean() for start in lagged_origins if start >= 0]
        starts = origin + slot_steps * np.arange(slot_count) % day_steps
        margin = math.ceil(_PEAK_TOLERANCE_S / step_s)
        upper = np.array(
            [
                _find_daily_max(history, start - margin, start + slot_steps + margin, day_steps)
                for start in starts.tolist()
            ]
        )
        upper += max(median.mean() - np.mean(lagged_means), 0)
    slot_p90 = np.maximum.reduceat(p90, np.arange(0, len(p90), slot_steps))[:slot_count]
    upper[: len(slot_p90)] = np.maximum(upper[: len(slot_p90)], slot_p90)
    return upper


def _find_daily_max(history: Floats, start: int, stop: int, day_steps: int) -> float:
    """Find the maximum of `history[start:stop]` shifted back by 0 to `_LOOKBACK_DAYS` days."""
    lags = range(0, (_LOOKBACK_DAYS + 1) * day_steps, day_steps)
    return max(history[max(start - lag, 0) : max(stop - lag, 0)].max(initial=0.0) for lag in lags)
