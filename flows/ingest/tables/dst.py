"""Detects a daylight saving time (DST) transition in naive request times, which would appear as a dip or a peak."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from joulery_values.units import HOUR_S
from simcore.arrays import Floats

_TOLERANCE_S = 600
_MIN_HOURLY_REQUESTS = 30  # an empty hour between two hours with this many is not due to chance
_TRANSITION_MONTHS = (3, 4, 9, 10, 11)


def find_dst_overlap(seconds: Floats) -> int | None:
    """Return the row, in file order, at which an otherwise ordered log repeats an hour, or None."""
    deltas_s = np.diff(seconds) * (1 if seconds[-1] >= seconds[0] else -1)
    backward_jumps = np.flatnonzero(deltas_s < -_TOLERANCE_S)
    is_transition = (abs(deltas_s[backward_jumps] + HOUR_S) < _TOLERANCE_S) & is_transition_time(
        seconds[backward_jumps + 1]
    )
    return int(backward_jumps[0]) + 1 if len(backward_jumps) and is_transition.all() else None


def find_dst_gap(seconds: Floats) -> int | None:
    """Return the first index of sorted `seconds` after an empty hour between two busy hours, or None."""
    edges_s = np.arange(seconds[0] // HOUR_S, seconds[-1] // HOUR_S + 2) * HOUR_S
    first_indices = np.searchsorted(seconds, edges_s)
    counts = np.diff(first_indices)
    empty_hours = 1 + np.flatnonzero(
        (counts[1:-1] == 0) & (counts[:-2] >= _MIN_HOURLY_REQUESTS) & (counts[2:] >= _MIN_HOURLY_REQUESTS)
    )
    gap_hours = empty_hours[is_transition_time(edges_s[empty_hours])]
    return int(first_indices[gap_hours[0]]) if len(gap_hours) else None


def is_transition_time(seconds: Floats) -> NDArray[np.bool_]:
    """Mask the times early on a Sunday in spring or autumn, when most DST transitions occur."""
    timestamps = pd.to_datetime(seconds, unit="s")
    return np.asarray((timestamps.dayofweek == 6) & (timestamps.hour < 4) & timestamps.month.isin(_TRANSITION_MONTHS))
