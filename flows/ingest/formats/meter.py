"""Reads a meter's log: power, an energy counter or energy per interval, from one device or several, at any times."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from flows.errors import InputError, format_option, format_setting
from flows.formatting import format_count
from flows.ingest.formats.meter_columns import NAMES, Readings, find_readings
from flows.ingest.formats.meter_counters import compute_counter_steps, find_error_codes, infer_is_counter
from flows.ingest.formats.meter_series import split_series
from flows.ingest.formats.meter_times import RowTimes, compute_bounds, correct_clock_steps, read_row_times
from flows.ingest.prometheus.query import SeriesPath
from flows.ingest.tables.containers import read_table
from flows.ingest.tables.option_check import check_file_options
from flows.ingest.tables.table import DUPLICATE_ROW_REASON, Table
from flows.ingest.tables.times import TimeBase, TimeFormat
from flows.input_file import attach_options, get_file_options
from flows.settings import PositiveDuration
from optim.attribution.problem import MAX_WATTS, Meter, compute_max_gap_s
from simcore.arrays import Floats, Ints
from simcore.frozen import Positive

_MAX_ANOMALY_FRACTION = 0.1  # more duplicate times indicate several devices; more repeated values, a slow counter


class MeterLog(TimeFormat):
    """A meter's log, and how to read it."""

    meter: SeriesPath
    meter_column: str | None = None
    max_gap: PositiveDuration | None = None
    counter_range_j: Positive | None = None


class MeterData(NamedTuple):
    """A meter's intervals and their power, with the time base and notes of its log."""

    meter: Meter
    clock: TimeBase
    notes: list[str]


class PowerIntervals(NamedTuple):
    """Ordered intervals of constant power. Unlike in a `Meter`, power is negative while a site exports."""

    start_s: Floats
    end_s: Floats
    watts: Floats

    @property
    def seconds(self) -> Floats:
        """The duration of each interval."""
        return self.end_s - self.start_s


class _Samples(NamedTuple):
    """The readings of one series, one for each distinct time, in time order."""

    rows: Ints
    times_s: Floats
    values: Floats  # in W or J; NaN for an error code


def read_meter(log: MeterLog) -> MeterData:
    """Read the log of a meter that only consumes, raising `InputError` if it is invalid, ambiguous or negative."""
    intervals, clock, notes = read_power_intervals(log, allow_negative=False)
    return MeterData(Meter(*intervals), clock, notes)


@check_file_options
def read_power_intervals(log: MeterLog, allow_negative: bool = True) -> tuple[PowerIntervals, TimeBase, list[str]]:
    """Read a meter's log as the total power of its devices, with its time base and notes."""
    try:
        return _read_log(log, allow_negative)
    except InputError as error:
        if error.fix and "unit" in error.fix:
            _append_next_fix(error, log, error.fix["unit"])
        raise


def _append_next_fix(error: InputError, log: MeterLog, unit: str) -> None:
    """Extend `error` with the setting that the file still needs once it has `unit`, so that one retry suffices."""
    options = get_file_options(log.meter).model_copy(update={"unit": unit})
    try:
        _read_log(log.model_copy(update={"meter": attach_options(log.meter, options)}), allow_negative=True)
    except InputError as next_error:
        if next_error.fix:
            error.problem, error.fix = f"{error.problem} {next_error.problem}", {"unit": unit, **next_error.fix}


def _read_log(log: MeterLog, allow_negative: bool) -> tuple[PowerIntervals, TimeBase, list[str]]:
    table = read_table(log.meter, (*NAMES, *filter(None, [log.meter_column])), log)
    times = read_row_times(table, log)
    range_column = table.find_column("max_energy_range")
    columns = find_readings(table, log.meter_column)
    table.roles.update({readings.column: readings.role for readings in columns})
    is_known = np.logical_or.reduce([~np.isnan(readings.values) for readings in columns])
    _record_blank_rows(table, columns[0], int(is_known.sum()))
    ranges_j = table.read_numbers(range_column, "J", allow_missing=True) if range_column else None
    series, has_replicas = split_series(table, columns[0].column, is_known, times.seconds)
    meters = []
    for readings in columns:
        reader = _ColumnReader(log, table, times, readings, ranges_j, has_replicas, allow_negative)
        meters += reader.read_series([rows[~np.isnan(readings.values[rows])] for rows in series])
    return _sum_intervals(table, meters), times.clock, list(dict.fromkeys(table.notes))


def _record_blank_rows(table: Table, readings: Readings, known_count: int) -> None:
    table.record_dropped_rows(int((~readings.rows).sum()), "it is of another metric")
    if blank_count := int(readings.rows.sum()) - known_count:
        table.record_dropped_rows(blank_count, "it has no reading")
        table.add_note(f"rows with no reading in '{readings.column}' were left out: {blank_count:,}")
    if not known_count:
        raise InputError(
            f"Column '{readings.column}' has no readings. Select another.", file=table.path, setting="meter_column"
        )


@dataclass(frozen=True)
class _ColumnReader:
    log: MeterLog
    table: Table
    times: RowTimes
    readings: Readings
    ranges_j: Floats | None
    has_replicas: bool
    allow_negative: bool

    def read_series(self, series: list[Ints]) -> list[PowerIntervals]:
        """Convert the rows of each series to intervals of constant power."""
        samples = [self._collect_samples(rows) for rows in series]
        if self.readings.role != "power" and self._is_counter(samples):
            self.table.roles[self.readings.column] = "counter"
            return [self._convert_counter(item) for item in samples]
        if self.readings.role != "power":
            self.table.roles[self.readings.column] = "interval_energy"
        return [self._convert_readings(item) for item in samples]

    def _collect_samples(self, rows: Ints) -> _Samples:
        if not len(rows):
            raise InputError(f"Column '{self.readings.column}' has no readings for a device.", file=self.table.path)
        values = self.readings.values[rows]
        is_code = find_error_codes(values)
        if not self.allow_negative and (is_negative := (values < 0) & ~is_code).any():
            raise self.table.make_cell_error(
                rows[is_negative.argmax()], self.readings.column, "is below zero. Correct it, or leave the cell empty"
            )
        samples = _Samples(rows, correct_clock_steps(self.table, self.times, rows, values), values)
        if is_code.any():
            self.table.record_dropped_rows(int(is_code.sum()), "its reading is an error code")
            location = self.table.format_row_location(int(rows[is_code.argmax()]))
            self.table.add_note(f"error codes were taken as gaps: {is_code.sum():,}, the first at {location}")
            values[is_code] = np.nan
        if (np.diff(samples.times_s) <= 0).any():
            samples = self._sort_and_deduplicate(samples)
        if len(samples.rows) < 2:
            raise self.table.make_cell_error(
                rows[0], self.times.column, "is the only time with a reading. Give at least two"
            )
        return samples

    def _sort_and_deduplicate(self, samples: _Samples) -> _Samples:
        """Return one row and the mean value for each distinct time, in time order."""
        rows, times_s, values = samples
        times_s, first_rows, time_indices = np.unique(times_s, return_index=True, return_inverse=True)
        deviations = values - values[first_rows][time_indices]
        conflicts = abs(deviations) > 0
        # At one-second resolution, adjacent rows occasionally share a time. Other conflicts indicate two devices.
        if not self.has_replicas and (
            conflicts.mean() > _MAX_ANOMALY_FRACTION or (conflicts[1:] & (np.diff(time_indices) != 0)).any()
        ):
            raise self.table.make_cell_error(
                rows[conflicts.argmax()],
                self.times.column,
                "is duplicated with different readings. If they are from two devices, add a column 'device'; if DST "
                "ended, set the time zone; otherwise keep one row",
                "time_zone",
            )
        if (np.diff(first_rows) < 0).any():
            self.table.add_note("the rows were put in order of time")
        if (duplicate_count := len(rows) - len(first_rows)) and not self.has_replicas:
            self.table.record_dropped_rows(int(duplicate_count - conflicts.sum()), DUPLICATE_ROW_REASON)
            self.table.add_note(f"rows that repeat a time were averaged with it: {duplicate_count:,}")
        means = values[first_rows] + np.bincount(time_indices, deviations) / np.bincount(time_indices)
        return _Samples(rows[first_rows], times_s, means)

    def _is_counter(self, samples: list[_Samples]) -> bool:
        """Decide for the whole column, from the role, a wrap range, or the series that are not ambiguous."""
        column, has_durations = self.readings.column, self.times.durations_s is not None
        if self.readings.role != "energy":
            return self.readings.role == "counter"
        if not has_durations and (self.log.counter_range_j or self.ranges_j is not None):
            return True
        series = [item.values[~np.isnan(item.values)] for item in samples]
        verdicts = {infer_is_counter(values, column, self.times.has_intervals, has_durations) for values in series}
        if len(verdicts := verdicts - {None}) == 1:
            if not (is_counter := bool(verdicts.pop())) and not has_durations:
                self.table.add_note(f"'{column}' is no counter, so each row was taken as the energy of its interval")
            return is_counter
        is_rising = np.mean(np.diff(series[0]) > 0) > 0.6 and (len(series[0]) > 24 or not self.times.has_intervals)
        role, other = ("counter", "interval_energy") if is_rising else ("interval_energy", "counter")
        columns = "+".join(self.table.get_role_columns("energy")) or column
        raise InputError(
            f"Column '{column}' could be a cumulative counter, or the energy of each row's interval (interval_s or "
            f"an end column gives its length). Give it the role '{role}' or '{other}'.",
            file=self.table.path,
            fix={"columns": {role: columns}},
        )

    def _convert_readings(self, samples: _Samples) -> PowerIntervals:
        rows, times_s, values = samples
        max_gap_s = self.log.max_gap
        if self.times.durations_s is None and (self.readings.role != "power" or self.times.is_end):
            # A row that describes an interval does not cover a missing row's interval.
            max_gap_s = max_gap_s or 1.5 * float(np.quantile(np.diff(times_s), 0.5, method="lower"))
        start_s, end_s = compute_bounds(self.times, rows, times_s, max_gap_s)
        if self.readings.role != "power":
            values = values / (end_s - start_s if self.times.durations_s is None else self.times.durations_s[rows])
        return self._drop_gaps(rows, PowerIntervals(start_s, end_s, values))

    def _convert_counter(self, samples: _Samples) -> PowerIntervals:
        rows, times_s, counter_j = samples
        if self.times.durations_s is not None and not self.times.is_end:
            times_s = times_s + self.times.durations_s[rows]  # a counter is read at the end of its interval
        max_gap_s = self.log.max_gap or compute_max_gap_s(np.diff(times_s))
        is_changed = np.r_[True, np.diff(counter_j) != 0]
        if is_slow := is_changed.mean() < 1 - _MAX_ANOMALY_FRACTION:
            is_changed[-1] = True
            rows, times_s, counter_j = rows[is_changed], times_s[is_changed], counter_j[is_changed]
            self.table.add_note(
                "the counter moves less often than it was read, so each move was spread over the wait for it"
            )
        range_j = self.log.counter_range_j or (None if self.ranges_j is None else np.fmax.reduce(self.ranges_j[rows]))
        energy_j, wrap_count, reset_count, glitch_count = compute_counter_steps(times_s, counter_j, range_j)
        if (wrap_count or reset_count) and not is_slow:  # the counter may have wrapped or reset in a long interval
            energy_j[np.diff(times_s) > max_gap_s] = np.nan
        hint = "" if range_j else f"; if it wraps, set {format_setting('counter_range_j')}"
        for count, text in [
            (wrap_count, "the counter wrapped {}"),
            (reset_count, "the counter was reset {}. Each reset was taken as a gap" + hint),
            (glitch_count, "the counter dropped or jumped implausibly {}. Each such reading was taken as a gap"),
        ]:
            if count:
                self.table.add_note(text.format(format_count(count, "time")))
        return self._drop_gaps(rows[1:], PowerIntervals(times_s[:-1], times_s[1:], energy_j / np.diff(times_s)))

    def _drop_gaps(self, rows: Ints, intervals: PowerIntervals) -> PowerIntervals:
        """Drop the intervals whose power is NaN, and validate the others."""
        column, is_gap = self.readings.column, np.isnan(intervals.watts)
        if is_gap.all():
            raise self.table.make_cell_error(rows[0], column, "starts a series that has only gaps. Increase max_gap")
        if (is_excessive := abs(intervals.watts) > MAX_WATTS).any():
            raise self.table.make_cell_error(
                rows[is_excessive.argmax()], column, "exceeds the maximum plausible power. Correct it"
            )
        return PowerIntervals(*(values[~is_gap] for values in intervals)) if is_gap.any() else intervals


def _sum_intervals(table: Table, meters: list[PowerIntervals]) -> PowerIntervals:
    """Sum power on the intervals of the meter that has the most. A gap in any meter is a gap in the sum."""
    if len(meters) == 1:
        return meters[0]
    grid = max(meters, key=lambda meter: len(meter.watts))
    watts, is_covered = np.zeros(len(grid.watts)), np.ones(len(grid.watts), bool)
    for meter in meters:
        if np.array_equal(meter.start_s, grid.start_s) and np.array_equal(meter.end_s, grid.end_s):
            watts += meter.watts
            continue
        covered_s, energy_j = (
            _resample_amounts(grid, meter, amounts) for amounts in (meter.seconds, meter.watts * meter.seconds)
        )
        is_covered &= covered_s > grid.seconds / 4
        watts += np.clip(energy_j / np.maximum(covered_s, 1e-12), meter.watts.min(), meter.watts.max())
    if not is_covered.any():
        raise InputError(
            f"The readings of the {len(meters)} devices never overlap in time. "
            f"Select one with {format_option('where')}.",
            file=table.path,
        )
    table.add_note(f"the readings of {len(meters)} devices were added up")
    return PowerIntervals(grid.start_s[is_covered], grid.end_s[is_covered], np.minimum(watts[is_covered], MAX_WATTS))


def _resample_amounts(grid: PowerIntervals, meter: PowerIntervals, amounts: Floats) -> Floats:
    """Redistribute `amounts` from the intervals of `meter` to those of `grid`."""
    totals = np.cumsum(amounts)
    curve = np.c_[meter.start_s, meter.end_s].ravel(), np.c_[totals - amounts, totals].ravel()
    return np.interp(grid.end_s, *curve) - np.interp(grid.start_s, *curve)
