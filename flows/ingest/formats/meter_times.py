"""Reads the times of a meter's log: instants, or the starts and ends of intervals."""

import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from flows.errors import InputError
from flows.ingest.formats.meter_columns import INTERVAL_NAMES, TIME_NAMES
from flows.ingest.tables import sampling, units
from flows.ingest.tables.split_dates import is_end_header, is_start_header
from flows.ingest.tables.table import Table
from flows.ingest.tables.times import TimeBase, TimeFormat
from joulery_values.units import HOUR_S
from optim.attribution.problem import Meter
from simcore.arrays import Floats, Ints

_NUMERIC_BOUND = re.compile(r"((interval|period)_)?(start|end|ending)(_?time)?")
_MAX_STEP_RATIO = 1.5  # a spacing up to this many median spacings is regular


class RowTimes(NamedTuple):
    """The time of each row of a meter's log, in seconds."""

    column: str
    seconds: Floats
    clock: TimeBase
    is_end: bool  # whether `seconds` are the ends of intervals
    durations_s: Floats | None  # of each row's interval, if the file states them

    @property
    def has_intervals(self) -> bool:
        """Whether the file's headers describe its rows as intervals."""
        return self.is_end or self.durations_s is not None or is_start_header(self.column)


def read_row_times(table: Table, format_options: TimeFormat) -> RowTimes:
    """Read the time column, with the durations that an `end` or `interval` column gives."""
    if _has_opendc_times(table) and not format_options.time_unit:
        format_options = format_options.model_copy(update={"time_unit": "ms"})
    column, end_column = _find_time_columns(table)
    seconds, clock = table.read_times(column, format_options)
    if sampling.has_unset_clock(np.sort(seconds)):
        raise table.make_cell_error(
            int(seconds.argmin()), column, "is decades before the rest. Correct it, or remove the row"
        )
    is_end, durations_s = column == end_column and not _has_ending_hours(table, column), None
    table.roles[column] = "end" if is_end else "time"
    interval_column = table.find_column(*INTERVAL_NAMES)
    if end_column and end_column != column:
        table.roles[end_column] = "end"
        durations_s = table.read_times(end_column, format_options).seconds - seconds
        table.raise_if_invalid(durations_s <= 0, end_column, f"is not after '{column}'. Correct it, or remove the row")
    elif interval_column and interval_column != column:
        durations_s = read_intervals_s(table, interval_column)
    return RowTimes(column, seconds, clock, is_end, durations_s)


def read_intervals_s(table: Table, column: str) -> Floats:
    """Read the duration of each row's interval."""
    seconds = table.read_numbers(column, "s")
    table.raise_if_invalid(seconds < 1e-6, column, "is not a positive duration. Correct it, or remove the row")
    return seconds


def _has_ending_hours(table: Table, column: str) -> bool:
    """Return whether `column` has hours 1 to 24 beside a date, which `read_times` has converted to their starts."""
    if table.readings.get(column) != "times of day" or "ending" not in column.lower():
        return False
    return all(re.fullmatch(r"(0?[1-9]|1\d|2[0-4])(:00)?", label) for label in set(table.peek_text(column)))


def _has_opendc_times(table: Table) -> bool:
    """OpenDC writes milliseconds from the start of the simulation."""
    columns = set(table.columns)
    return {"timestamp", "power_draw"} <= columns and bool(columns & {"timestamp_absolute", "energy_usage"})


def _find_time_columns(table: Table) -> tuple[str, str | None]:
    """Return the time column and the end column. They are the same if the file has only the ends of intervals."""
    if table.columns == ["1", "2"] and not table.options.columns:
        return "1", None
    end_column = table.find_column("end") if table.get_role_columns("end") else _find_bound_column(table, is_end_header)
    column = table.find_column(*TIME_NAMES) or _find_bound_column(table, is_start_header) or end_column
    column = column or ("1" if table.columns == ["1", "2"] else table.require_time_column(*TIME_NAMES))
    if not end_column and is_end_header(column):
        return column, column
    return column, end_column


def _find_bound_column(table: Table, is_bound_header: Callable[[str], bool]) -> str | None:
    for column in table.columns:
        if is_bound_header(column):
            is_numeric = _NUMERIC_BOUND.fullmatch(units.split_header(column).names[-1]) and table.is_numeric(column)
            if table.has_dates(column) or (is_numeric and ":" not in str(table.head[column][0])):
                return column
    return None


def correct_clock_steps(table: Table, times: RowTimes, rows: Ints, values: Floats) -> Floats:
    """Return the times of one series' `rows`, with those before each backward clock step moved back by that step.

    Rows that are merely unsorted or duplicated keep their times.
    """
    seconds = times.seconds[rows]
    spacing_s = np.diff(seconds)
    backward = np.flatnonzero(spacing_s < 0)
    if not 0 < len(backward) <= max(1, len(rows) // 20) or (step_s := float(np.median(spacing_s))) <= 0:
        return seconds
    offsets_s, bounds = np.zeros(len(rows)), np.r_[0, backward + 1, len(rows)]
    for first, split, last in zip(bounds[:-2], bounds[1:-1], bounds[2:], strict=True):
        before, after = slice(first, split), slice(split, last)
        if not _has_conflicting_overlap(seconds[before], seconds[after], values[before], values[after], step_s):
            continue
        jump_s = step_s - spacing_s[split - 1]
        location = table.format_row_location(int(rows[split]))
        if times.clock.is_dated and times.clock.offset_s is None and abs(jump_s - HOUR_S) <= max(step_s / 2, 5):
            raise table.make_cell_error(
                rows[split], times.column, "repeats an hour, as when DST ends. Set the time zone", "time_zone"
            )
        if jump_s > (seconds[split - 1] - seconds[first] + step_s) / 2:
            raise InputError(
                "The times restart with different readings. If they are from two devices, add a column 'device'; if "
                "DST ended, set time_zone; otherwise keep one block of rows.",
                file=table.path,
                location=location,
            )
        offsets_s[split - 1] = jump_s
        table.add_note(f"the clock stepped back by {jump_s:.3g} s at {location}, so earlier rows were moved back too")
    return seconds - np.cumsum(offsets_s[::-1])[::-1]


def _has_conflicting_overlap(before_s: Floats, after_s: Floats, before: Floats, after: Floats, step_s: float) -> bool:
    """Return whether two consecutive sorted runs of rows cover the same time at the full rate, and are no copies."""
    limit_s = _MAX_STEP_RATIO * step_s
    if min(len(before_s), len(after_s)) < 2 or max(before_s[-1] - before_s[-2], after_s[1] - after_s[0]) > limit_s:
        return False
    earlier, later = (before_s >= after_s[0]) & (before_s <= after_s[-1]), after_s >= before_s[0]
    later &= after_s <= before_s[-1]
    is_copy = np.array_equal(before_s[earlier], after_s[later]) and np.array_equal(before[earlier], after[later])
    return bool(earlier.any() and later.any()) and not is_copy


def compute_bounds(times: RowTimes, rows: Ints, seconds: Floats, max_gap_s: float | None) -> tuple[Floats, Floats]:
    """Return the start and the end of the interval of each of `rows`, whose sorted times are `seconds`."""
    if times.is_end:  # negating the times turns ends into starts
        mirrored = times._replace(is_end=False)
        start_s, end_s = compute_bounds(mirrored, rows[::-1], -seconds[::-1], max_gap_s)
        return 0 - end_s[::-1], 0 - start_s[::-1]
    if times.durations_s is None:
        return seconds, Meter.from_readings(seconds, np.zeros(len(rows)), max_gap_s).end_s
    end_s, next_s = seconds + times.durations_s[rows], np.r_[seconds[1:], np.inf]
    return seconds, np.where(next_s - end_s < 0.01 * (end_s - seconds), next_s, end_s)  # tolerates rounding
