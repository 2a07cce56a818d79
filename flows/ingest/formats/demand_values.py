"""Resamples a trace's counts, rates, counter totals or gauges to a regular grid."""

import numpy as np

from flows.errors import InputError, format_setting
from flows.formatting import format_count, format_duration, format_number
from flows.ingest.formats.demand_columns import (
    infer_rate_period_s,
    read_gauge_values,
    read_values,
)
from flows.ingest.formats.demand_grid import Demand
from flows.ingest.formats.demand_rows import TraceRows
from flows.ingest.formats.demand_series import reject_mixed_series
from flows.ingest.tables import sampling
from flows.ingest.tables.table import DUPLICATE_ROW_REASON
from simcore.arrays import Floats, Ints

_MAX_DUPLICATES = 3
_SERIES_SAMPLE_ROWS = 20_000


class ValueRows(TraceRows):
    """Rows that hold one value for each step and series."""

    def resample_values(self, step_s: float | None) -> Demand:
        """Convert counts, rates or totals to counts per step, and gauges to means. None keeps the native step."""
        self._reject_mixed_series(0)
        groups = dict(zip(self._series[1], self._split_by_series(np.arange(len(self.seconds))), strict=True))
        is_gauge = self.columns.row_type == "gauges"
        try:
            native_step_s = self._infer_native_step_s(groups)
        except InputError as error:
            if not is_gauge or error.setting == "time_column":
                raise
            return self._average_uneven_gauges(groups, step_s)
        if is_gauge and step_s and any(self._has_close_rows(members, native_step_s) for members in groups.values()):
            return self._average_uneven_gauges(groups, step_s)
        step_s = step_s or native_step_s
        if step_s < native_step_s * 0.99:
            raise InputError(
                f"step is {step_s:g} s, but the trace has one row every {format_duration(native_step_s)}. Use at "
                f"least that interval.",
                file=self.table.path,
                setting="step",
            )
        grid_indices = {
            name: sampling.compute_grid_indices(self.seconds[members], self.seconds[0], native_step_s)
            for name, members in groups.items()
        }
        self.table.record_dropped_rows(
            sum(len(indices) - len(np.unique(indices)) for indices in grid_indices.values()), DUPLICATE_ROW_REASON
        )
        step_count = int(max(indices[-1] for indices in grid_indices.values())) + 1
        self._check_size(step_count, native_step_s, len(groups) * len(self.columns.values))
        self._check_size(
            int((step_count - (self.columns.row_type == "totals")) * native_step_s / step_s + 1e-6), step_s, 1
        )
        values: dict[str, Floats] = {}
        for column in self.columns.values:
            numbers = (read_gauge_values if is_gauge else read_values)(self.table, column)
            for name, members in groups.items():
                label = self._format_label(name, column)
                grid = self._fill_grid(label, step_count, grid_indices[name], self.row_indices[members], numbers)
                grid = grid if is_gauge else self._convert_to_counts(column, grid, native_step_s)
                counts = _resample_counts(grid, step_s / native_step_s) / (step_s / native_step_s if is_gauge else 1)
                label = "demand" if label == "2" else label
                values[label] = values[label] + counts if self.columns.is_summed and label in values else counts
        mean = format_number(sum(np.nanmean(counts) for counts in values.values()) / (1 if is_gauge else step_s))
        self.table.add_note(
            f"its rows were read as {self.columns.row_type}, one every {format_duration(native_step_s)}: on average "
            f"{mean}{'' if is_gauge else ' a second'}"
        )
        return Demand(values, float(self.seconds[0]), step_s, self.clock, self.table.notes, is_gauge=is_gauge)

    def _reject_mixed_series(self, center_index: int) -> None:
        """Check a sample of the sorted rows around `center_index` for series that no series column separates."""
        sample = slice(max(center_index - _SERIES_SAMPLE_ROWS, 0), center_index + _SERIES_SAMPLE_ROWS)
        used_columns = [*self.table.readings, self.time_column, *self.columns.values]
        reject_mixed_series(
            self.table, self.row_indices[sample], self.seconds[sample], self.columns.series, used_columns
        )

    def _has_close_rows(self, members: Ints, native_step_s: float) -> bool:
        gaps_s = np.diff(self.seconds[members])
        return bool(((gaps_s > 0) & (gaps_s < native_step_s / 2)).any())

    def _format_label(self, series_name: str, column: str) -> str:
        header = " + ".join(self.columns.values) if self.columns.is_summed else column
        has_one_header = self.columns.is_summed or len(self.columns.values) == 1
        return series_name if series_name and has_one_header else f"{series_name} {header}".strip()

    def _average_uneven_gauges(self, groups: dict[str, Ints], step_s: float | None) -> Demand:
        """Return the mean of the rows in each step. A step without a row is unknown."""
        if not step_s:
            raise InputError(
                "The rows are not evenly spaced. Set step to an interval that holds a row throughout, such as 1h.",
                file=self.table.path,
                setting="step",
            )
        offsets_s = self.seconds - self.seconds[0]
        last_interval_s = np.median(np.diff(np.unique(offsets_s)[-10:]))
        step_count = int((offsets_s[-1] + last_interval_s) / step_s + 1e-6)
        self._check_size(step_count, step_s, len(groups) * len(self.columns.values))
        values: dict[str, Floats] = {}
        for column in self.columns.values:
            numbers = read_gauge_values(self.table, column)[self.row_indices]
            for name, members in groups.items():
                rows, label = members[~np.isnan(numbers[members])], self._format_label(name, column)
                steps = (offsets_s[rows] / step_s + 1e-6).astype(int)
                counts, sums = (np.bincount(steps, part, step_count)[:step_count] for part in (None, numbers[rows]))
                means = np.divide(sums, counts, out=np.full(step_count, np.nan), where=counts > 0)
                values[label] = values.get(label, 0) + means
                if gap_count := int((counts == 0).sum()):
                    self.table.add_note(f"'{label}' has no value for {format_count(gap_count, 'step')}")
        self.table.add_note(
            f"its unevenly spaced rows were read as gauges, and averaged over {format_duration(step_s)}"
        )
        return Demand(values, float(self.seconds[0]), step_s, self.clock, self.table.notes, is_gauge=True)

    def _infer_native_step_s(self, groups: dict[str, Ints]) -> float:
        gaps_s = np.concatenate([np.diff(self.seconds[members]) for members in groups.values()])
        if not (gaps_s := gaps_s[gaps_s > 0]).size:
            raise InputError(
                f"All rows of a series have the same time in '{self.time_column}'. Check the column.",
                file=self.table.path,
                setting="time_column",
            )
        step_s = sampling.infer_step_s(gaps_s)
        for members in groups.values():
            if (index := sampling.find_step_change(self.seconds[members], step_s)) is not None:
                self._reject_mixed_series(members[index])
                problem = f"starts a run of rows whose spacing differs from the step of {format_duration(step_s)}"
                raise self.table.make_cell_error(
                    self.row_indices[members[index]], self.time_column, f"{problem}. Export the trace at one step"
                )
        if not sampling.is_evenly_spaced(gaps_s, step_s):
            raise InputError(
                f"The counts in '{self.columns.values[0]}' are not evenly spaced. Export them at one step or, if each "
                "row is one request, set rows to requests.",
                file=self.table.path,
                setting="rows",
            )
        return step_s

    def _convert_to_counts(self, column: str, grid: Floats, native_step_s: float) -> Floats:
        if self.columns.row_type == "rates":
            return grid * native_step_s / (infer_rate_period_s(self.table, column) or 1.0)
        if self.columns.row_type == "totals":
            return sampling.compute_increments(grid)
        if self.columns.is_inferred and sampling.is_counter_like(grid):
            raise InputError(
                f"'{column}' almost never decreases, like a counter. If it is one, set rows to totals; if not, to "
                "counts.",
                file=self.table.path,
                setting="rows",
            )
        return grid

    def _fill_grid(self, name: str, step_count: int, indices: Ints, rows: Ints, column: Floats) -> Floats:
        grid, numbers = np.full(step_count, np.nan), column[rows]
        known = ~np.isnan(numbers)
        grid[indices[known][::-1]] = numbers[known][::-1]
        if (conflicts := known & (grid[indices] != numbers)).any():
            self._reject_mixed_series(int((self.row_indices == rows[conflicts.argmax()]).argmax()))
            hint = f"Keep one row, name the series column, or set {format_setting('time_zone')} if DST ended"
            raise self.table.make_cell_error(
                rows[conflicts.argmax()],
                self.time_column,
                f"is duplicated with different values. {hint}",
                "series_column",
            )
        if not known.any():
            raise InputError(
                f"'{name}' has no values. Fill it in, or select another column.",
                file=self.table.path,
                setting="value_column",
            )
        if (duplicates := np.flatnonzero(np.diff(indices) == 0)).size:
            self._check_duplicates(rows[duplicates], rows[duplicates + 1], np.bincount(indices))
            self.table.add_note(f"{len(duplicates):,} repeated rows of '{name}' were counted once")
        if missing := int(np.isnan(grid).sum()):
            gaps = format_count(missing, "step")
            self.table.add_note(f"'{name}' has no value for {gaps}, where demand counts as unknown, not zero")
        return grid

    def _check_duplicates(self, first_rows: Ints, duplicate_rows: Ints, rows_per_step: Ints) -> None:
        """Reject rows with equal times that differ in other columns, or are too many to be export duplicates."""
        others = [
            column for column in self.table.columns if column not in (self.time_column, *self.columns.values, "1")
        ]
        differ = [
            self.table.data[column].take(first_rows) != self.table.data[column].take(duplicate_rows)
            for column in others
        ]
        if any(differ) or rows_per_step.max() > _MAX_DUPLICATES:
            self._reject_mixed_series(int((self.row_indices == duplicate_rows[0]).argmax()))
            hint = f"Name the series column or, if each row is one request, set {format_setting('rows')} to requests"
            raise self.table.make_cell_error(
                duplicate_rows[0], self.time_column, f"has several rows. {hint}", "series_column"
            )


def _resample_counts(counts: Floats, ratio: float) -> Floats:
    """Resample to steps `ratio` times as long, at the mean rate of the known values. Drop a partial last step."""
    if ratio == 1:
        return counts
    edges, known = np.arange(int(len(counts) / ratio + 1e-6) + 1) * ratio, ~np.isnan(counts)
    total, covered = (
        np.diff(np.interp(edges, np.arange(len(counts) + 1), np.r_[0, np.cumsum(part)]))
        for part in (np.where(known, counts, 0), known)
    )
    return np.divide(total * ratio, covered, out=np.full(len(total), np.nan), where=covered > 1e-6)
