"""Reads the `load` and `solar` files, and converts them to step functions on the site's time axis."""

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from flows.errors import InputError
from flows.formatting import format_duration
from flows.ingest.formats.schedule import Schedule
from flows.ingest.tables.times import TimeBase, TimeFormat
from flows.site.timeline import Timeline
from joulery_values.units import DAY_S
from simcore.steps import StepPower

if TYPE_CHECKING:
    from flows.ingest.formats.meter import PowerIntervals

_MAX_REPEAT_COUNT = 366  # after which the last value holds


class MeteredPower(NamedTuple):
    """The readings of a `load` or `solar` file.

    Attributes:
        power: The watts from the first reading on, which is time 0 here.
        start_s: The first reading on the site's time axis. It is negative if the file has history.
        end_s: The end of the last reading, likewise.
        period_s: The length of the interval that repeats after the readings. Its part before them is 0 W.
    """

    power: StepPower
    start_s: float
    end_s: float
    period_s: float

    def extend_power(self, origin_s: float, end_s: float, before_w: float = 0.0) -> StepPower:
        """Return the watts from the site's time `origin_s` to `end_s`.

        Before the readings they are `before_w`. After them, their last day repeats.
        """
        length_s, period_s = self.end_s - self.start_s, self.period_s
        last_day = self.power.shift_origin(length_s - period_s, 0.0)
        is_in_day = last_day.times_s < period_s
        repeat_count = int(np.clip(np.ceil((end_s - self.end_s) / period_s), 0, _MAX_REPEAT_COUNT))
        starts_s = length_s + period_s * np.arange(repeat_count)
        times_s = np.r_[self.power.times_s, (starts_s[:, None] + last_day.times_s[is_in_day]).ravel()]
        watts = np.r_[self.power.watts, np.tile(last_day.watts[is_in_day], repeat_count)]
        times_s, indices = np.unique(times_s, return_index=True)
        return StepPower(times_s, watts[indices]).shift_origin(origin_s - self.start_s, before_w)


def read_load(path: Path, time_format: TimeFormat) -> Schedule:
    """Read a load meter. A gap holds the last reading. The last row closes the series, at 0 W.

    Raises:
        InputError: If the file is invalid or has a negative reading.
    """
    intervals, clock, notes = _read_intervals(path, time_format, allow_negative=False)
    if gap_s := _measure_gap_s(intervals):
        notes.append(f"gaps of {format_duration(gap_s)} in total hold the last reading before them")
    times_s, watts = np.r_[intervals.start_s, intervals.end_s[-1]], np.r_[intervals.watts, 0]
    return Schedule(path, times_s, watts, clock, _prefix_notes(path, notes))


def read_solar(path: Path, time_format: TimeFormat) -> Schedule:
    """Read solar generation. Gaps, such as omitted nights, and an inverter's standby consumption are 0 W.

    Raises:
        InputError: If the file is invalid, or its net energy is negative.
    """
    intervals, clock, notes = _read_intervals(path, time_format, allow_negative=True)
    if intervals.watts @ intervals.seconds < 0:
        raise InputError("its net energy is negative. Give solar generation as positive watts.", file=path)
    if gap_s := _measure_gap_s(intervals):
        notes.append(f"gaps of {format_duration(gap_s)} in total were taken as 0 W")
    times_s, indices = np.unique(np.r_[intervals.start_s, intervals.end_s], return_index=True)
    watts = np.r_[intervals.watts.clip(0), np.zeros(len(intervals.watts))][indices]
    return Schedule(path, times_s, watts, clock, _prefix_notes(path, notes))


def build_metered_power(schedule: Schedule, timeline: Timeline, omits_nights: bool) -> tuple[MeteredPower, list[str]]:
    """Check that `schedule`, on the site's time axis, covers the validation window.

    Args:
        schedule: The result of `read_load` or `read_solar`.
        timeline: The site's time axis.
        omits_nights: Whether the power may be 0 W for up to a day before the first reading.

    Returns:
        The readings, and a warning if they end before now.

    Raises:
        InputError: If the readings start too late, or end more than a day before now.
    """
    start_s, end_s = float(schedule.times_s[0]), float(schedule.times_s[-1])
    if start_s > (DAY_S if omits_nights else 0) or end_s <= 0 or end_s < timeline.now_s - DAY_S:
        raise InputError(
            f"it covers {timeline.format_time(start_s)} to {timeline.format_time(end_s)}, and the validation window "
            f"is {timeline.format_time(0)} to {timeline.format_time(timeline.now_s)}. Add readings for the window, or "
            "shorten it with validate_last in [power].",
            file=schedule.path,
        )
    times_s, indices = np.unique(schedule.times_s[:-1] - start_s, return_index=True)
    warning = f"{schedule.path.name} ends at {timeline.format_time(end_s)}. From then on, its last day repeats."
    period_s = DAY_S if omits_nights else min(DAY_S, end_s - start_s)
    metered = MeteredPower(StepPower(times_s, schedule.values[indices]), start_s, end_s, period_s)
    return metered, [warning] if end_s < timeline.now_s else []


def _read_intervals(
    path: Path, time_format: TimeFormat, allow_negative: bool
) -> tuple[PowerIntervals, TimeBase, list[str]]:
    from flows.ingest.formats.meter import MeterLog, read_power_intervals  # imports SciPy

    log = MeterLog(meter=path, **{key: getattr(time_format, key) for key in TimeFormat.model_fields})
    return read_power_intervals(log, allow_negative=allow_negative)


def _measure_gap_s(intervals: PowerIntervals) -> float:
    return float((intervals.start_s[1:] - intervals.end_s[:-1]).clip(0).sum())


def _prefix_notes(path: Path, notes: list[str]) -> list[str]:
    return [note if path.name in note else f"{path.name}: {note}." for note in notes]
