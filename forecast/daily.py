"""The daily cycle of a series whose horizon spans a large part of a day."""

import numpy as np

from forecast.grid import take_or_nan
from forecast.series import Bools, Floats, Indexes
from joulery_values.units import DAY_S

MIN_HORIZON_S = 6 * 3600
MIN_DAY_STEPS = 8
MAX_STEPS = 1440  # in a day and in the horizon, which bounds time and memory
MIN_IDLE_DAYS, MAX_IDLE_DAYS = 3, 7


def find_day_steps(step_s: float, horizon: int) -> int:
    """Return the number of steps in a day if `step_s` and `horizon` are those of a day-ahead forecast, or else 0."""
    day_steps = DAY_S / step_s
    is_day_ahead = horizon * step_s >= MIN_HORIZON_S and day_steps.is_integer()
    return int(day_steps) if is_day_ahead and MIN_DAY_STEPS <= day_steps <= MAX_STEPS >= horizon else 0


def get_past_days(values: Floats, origins: Indexes, day_steps: int, day_count: int) -> Floats:
    """Return the days before each origin, newest first, as (origins, days, day_steps). Phase 0 is the origin's."""
    offsets = np.arange(day_steps) - day_steps * np.arange(1, day_count + 1)[:, None]
    return take_or_nan(values, origins[:, None, None] + offsets)


def find_idle_phases(values: Floats, origins: Indexes, day_steps: int) -> Bools:
    """Find the times of day at which the series is always 0, as solar power is at night.

    Returns:
        A mask of shape (origins, day_steps). It is False throughout if the whole of the last day was 0.
    """
    days = get_past_days(values, origins, day_steps, MAX_IDLE_DAYS)
    is_nonzero = np.abs(days) > 0
    is_idle = ((days == 0).sum(axis=1) >= MIN_IDLE_DAYS) & ~is_nonzero.any(axis=1)
    return is_idle & is_nonzero[:, 0].any(axis=1, keepdims=True)
