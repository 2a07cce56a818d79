"""Meter readings, and the sampling of a step function as a meter would read it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from joulery_values.display import format_record
from joulery_values.frames import find_index
from joulery_values.times import (
    Calendar,
    Duration,
    Times,
    convert_duration,
    convert_numbers,
    convert_times,
    merge_calendars,
)

type Floats = NDArray[np.float64]
type Bools = NDArray[np.bool_]
type Indices = NDArray[np.intp]

DROPOUT_FRACTION = 0.5  # of the idle site's power


class _Source:
    """What readings remember of their arguments. Neither attribute is a dataclass field."""

    calendar: Calendar | None = None
    index: Any = None


@dataclass(frozen=True, init=False)
class MeterReadings(_Source):
    """Readings in time order, on the meter's clock.

    Times are seconds, durations since any origin, or dates, which are stored as Unix times. Naive dates count as UTC.
    The job log's times must have the same form.

    Args:
        start_s: Start of the interval that each reading averages. An overlap with the previous interval is trimmed.
        end_s: End of that interval; equal to `start_s` for an instantaneous reading.
        watts: Mean power in watts; NaN for a gap.

    Attributes:
        calendar: The time zone of the dates, or None if the times were not dates.
        index: The pandas index of the arguments that were a `pd.Series`, or None. `Evaluation.table` has it.

    Raises:
        ValueError: The arrays differ in shape, or the times are not finite and ascending, or differ in their form.
    """

    start_s: Floats
    end_s: Floats
    watts: Floats

    __repr__ = format_record

    def __init__(self, start_s: Times, end_s: Times, watts: ArrayLike) -> None:
        index = find_index(start_s=start_s, end_s=end_s, watts=watts)
        start_s, start_calendar = convert_times(start_s, "start_s")
        end_s, end_calendar = convert_times(end_s, "end_s")
        calendar = merge_calendars({"start_s": start_calendar, "end_s": end_calendar})
        start_s, end_s, watts = start_s.copy(), end_s.copy(), convert_numbers(watts, "watts").copy()
        if start_s.ndim != 1 or not start_s.shape == end_s.shape == watts.shape:
            raise ValueError("start_s, end_s and watts must be one-dimensional arrays of equal length")
        if not np.isfinite(start_s + end_s).all() or (end_s < start_s).any() or (np.diff(end_s) < 0).any():
            raise ValueError("reading times must be finite and ascending, with end_s >= start_s")
        start_s[1:] = np.maximum(start_s[1:], end_s[:-1])
        watts[np.isinf(watts)] = np.nan
        vars(self).update(start_s=start_s, end_s=end_s, watts=watts, calendar=calendar, index=index)

    def __len__(self) -> int:
        return len(self.watts)

    def select(self, selection: slice | Bools | Indices) -> MeterReadings:
        """Return the readings in `selection`: a slice, a mask or ascending indices."""
        readings = MeterReadings(self.start_s[selection], self.end_s[selection], self.watts[selection])
        vars(readings).update(calendar=self.calendar, index=None if self.index is None else self.index[selection])
        return readings

    def shift_times(self, offset_s: Duration) -> MeterReadings:
        """Return the readings with `offset_s` added to their times."""
        offset_s = convert_duration(offset_s, "offset_s")
        readings = MeterReadings(self.start_s + offset_s, self.end_s + offset_s, self.watts)
        vars(readings).update(calendar=self.calendar, index=self.index)
        return readings


def locate_steps(time_s: Floats, readings: MeterReadings) -> tuple[Indices, Floats]:
    """Return the first reading that a unit step at each `time_s` changes, and the step's mean over that reading.

    The index is `len(readings)` for a step after the last reading. An instant includes a step at its own time.
    """
    index = np.searchsorted(readings.end_s, time_s)
    clipped_index = np.minimum(index, len(readings) - 1)
    end_s, duration_s = readings.end_s[clipped_index], (readings.end_s - readings.start_s)[clipped_index]
    fraction = np.divide(end_s - time_s, duration_s, out=np.ones(len(time_s)), where=duration_s > 0)
    return index, np.clip(fraction, 0, 1)


def sample_load(start_s: Floats, end_s: Floats, weights: Floats, readings: MeterReadings) -> Floats:
    """Return each reading's mean of the summed `weights` of the active intervals [start_s, end_s)."""
    if not len(readings):
        return np.zeros(0)
    differences = np.zeros(len(readings) + 2)
    for time_s, step in ((start_s, weights), (end_s, -weights)):
        index, fraction = locate_steps(time_s, readings)
        differences += np.bincount(index, step * fraction, len(differences))
        differences += np.bincount(index + 1, step * (1 - fraction), len(differences))
    return differences[:-2].cumsum()


def find_dropouts(readings: MeterReadings, idle_site_w: float) -> Bools:
    """Mark the readings of at most `DROPOUT_FRACTION` of `idle_site_w`, which no running site draws."""
    return readings.watts <= DROPOUT_FRACTION * max(idle_site_w, 0.0)


def downsample_readings(readings: MeterReadings, max_count: int) -> MeterReadings:
    """Average consecutive readings, which hold no NaN, into at most about `max_count`. No average spans a gap."""
    group_size = -(-len(readings) // max_count)
    if group_size <= 1:
        return readings
    step_s = np.diff(readings.end_s, prepend=readings.end_s[0])
    follows_gap = step_s > 2.5 * np.median(step_s)
    first = np.flatnonzero((np.arange(len(readings)) % group_size == 0) | follows_gap)
    last = np.append(first[1:], len(readings)) - 1
    duration_s = readings.end_s - readings.start_s
    weights = duration_s if duration_s.all() else np.ones(len(readings))
    watts = np.add.reduceat(readings.watts * weights, first) / np.add.reduceat(weights, first)
    return MeterReadings(readings.start_s[first], readings.end_s[last], watts)
