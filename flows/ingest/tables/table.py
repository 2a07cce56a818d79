"""A table's columns as text, numbers and times, with errors that name the line and the column."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from flows.errors import InputError, suggest_name, wrap_input_errors
from flows.ingest.tables import cells, split_dates, units, zones
from flows.ingest.tables.cells import NumberFormat
from flows.ingest.tables.delimited import HEAD_ROWS, DelimitedFile
from flows.ingest.tables.times import (
    COMPACT_DATE,
    DATE,
    TimeFormat,
    Times,
    UniformDayFormat,
    convert_arrow_timestamps,
    convert_numeric_times,
    has_time_ranges,
    infer_epoch_unit,
    infer_iso_type,
    parse_dates,
)
from flows.input_file import get_file_options

UnitConverter = Callable[[str], float]  # unit -> conversion factor; raises ValueError for an invalid unit

MIN_FILL_VALUE = 1e20  # above any 64-bit counter; weather exports mark a gap with 1e20, 9.999e20 or 9.97e36
ASSUMED = " (assumed)"
DUPLICATE_ROW_REASON = "it repeats another row"
_TITLE_UNIT = re.compile(r"(?:\bin |[(\[])([^\s\d()\[\]][^\s()\[\]]*)")
_collectors: ContextVar[tuple[list[Table], ...]] = ContextVar("table_collectors", default=())


@contextmanager
def collect_tables() -> Iterator[list[Table]]:
    """Collect every `Table` that is created in this context, for inspecting how it was read."""
    tables = list[Table]()
    token = _collectors.set((*_collectors.get(), tables))
    try:
        yield tables
    finally:
        _collectors.reset(token)


class Table:
    """A tabular file whose columns are identified by their literal headers.

    Attributes:
        head: The first rows, for type detection.
        format_options: The number options, if the reader's settings include decimal_mark.
        options: The user's settings for this file.
        titles: The lines above the header.
        container: A description of the file format.
        notes: Messages about dropped rows and assumptions.
        dropped_rows: The number of dropped rows by reason.
        roles: The role that the reader assigned to each column.
        readings: A description of how each column's cells were parsed.
        requested_roles: The roles that the reader looked up.
        used_roles: The keys of `options.columns` that matched one of them.
        is_filtered: Whether `options.where` was applied.
    """

    def __init__(
        self,
        path: Path,
        data: pa.Table | DelimitedFile,
        format_row_location: Callable[[int], str] = lambda row: f"row {row + 1}",
        separator: str = ",",
        row_units: dict[str, str] | None = None,
        container: str = "text",
    ) -> None:
        self.path, self.format_row_location, self.separator, self._source = path, format_row_location, separator, data
        self.head: pa.Table = data.head if isinstance(data, DelimitedFile) else data[:HEAD_ROWS]
        self.columns: list[str] = self.head.column_names
        self.format_options: NumberFormat | None = None
        self.container, self.options = container, get_file_options(path)
        self.titles: list[str] = data.layout.titles if isinstance(data, DelimitedFile) else []
        self.notes: list[str] = data.notes if isinstance(data, DelimitedFile) else []
        self.dropped_rows = Counter[str]()
        self.roles: dict[str, str] = {}
        self.readings: dict[str, str] = {}
        self._headers = {column: units.split_header(column) for column in self.columns}
        self._units = {column: header.unit for column, header in self._headers.items()} | (row_units or {})
        self._loaded: dict[str, pa.ChunkedArray] = {}
        self.requested_roles: list[str] = []
        self.used_roles: set[str] = set()
        self.is_filtered = False
        self._date_columns: dict[str, str] = {}  # by time-of-day column
        for tables in _collectors.get():
            tables.append(self)

    @cached_property
    def data(self) -> pa.Table:
        """All rows. Delimited text is parsed on first access."""
        with wrap_parser_errors(self.path):
            return self._source.read_all() if isinstance(self._source, DelimitedFile) else self._source

    def __len__(self) -> int:
        return len(next(iter(self._loaded.values())) if self._loaded else self.data)

    def preload_columns(self, time_column: str, label_column: str | None = None) -> None:
        """Parse only these columns, directly into their types. If a cell is invalid, the full parse is used later."""
        if not isinstance(self._source, DelimitedFile) or "data" in vars(self) or self.find_date_time_pair(time_column):
            return
        if has_time_ranges(self.head[time_column]):
            return
        is_unambiguous = self.separator != ";" or len(self.head[time_column][0].as_py()) > len("123.456")
        numeric = (
            self.is_numeric(time_column)
            and is_unambiguous
            and not self._has_compact_dates(time_column)
            and not self._decimal_mark
        )
        if dtype := pa.float64() if numeric else infer_iso_type(self.head[time_column]):
            labels = {label_column: pa.dictionary(pa.int32(), pa.string())} if label_column else {}
            with wrap_parser_errors(self.path):
                parsed = self._source.read_columns(labels | {time_column: dtype})
            if parsed is not None:
                self._source.check_row_count(len(parsed))
                self._loaded = dict(zip(parsed.column_names, parsed.columns, strict=True))

    def find_column(self, *names: str) -> str | None:
        """Return the column for the role `names[0]`, or None.

        That is the column that the user gave for any of `names`, or else the one that matches the earliest of them,
        ignoring case and unit. A column that the user gave for another role never matches. Of "Date+Start", it is the
        time-of-day column, which `read_times` joins with the date.
        """
        if columns := self.get_role_columns(*names):
            if len(columns) == 2 and (self.has_dates(columns[0]) or self._has_compact_dates(columns[0])):
                self.pair_time_columns(*columns)
                self.roles.setdefault(columns[0], names[0])
            elif len(columns) > 1:
                raise InputError(f"The role '{names[0]}' takes one column, not {len(columns)}.", file=self.path)
            column: str | None = columns[-1]
        else:
            assigned = {column for header in self.options.columns.values() for column in self._resolve_headers(header)}
            matches = filter(None, map(self._match_column, names))
            column = next((match for match in matches if match not in assigned or match == names[0]), None)
        if column:
            self.roles.setdefault(column, names[0])
        return column

    def get_role_columns(self, *role_names: str) -> list[str]:
        """Return the columns that the user gave for the role with any of these names; empty if none."""
        normalized = set(map(units.normalize_name, role_names))
        self.requested_roles += role_names[:1]
        for role, header in self.options.columns.items():
            if units.normalize_name(role) in normalized:
                self.used_roles.add(role)
                return self._resolve_headers(header)
        return []

    def pair_time_columns(self, date_column: str, time_column: str) -> None:
        """Make `read_times` join the times of day in `time_column` with the dates in `date_column`."""
        self._date_columns[time_column] = date_column

    def select_rows(self) -> None:
        """Keep only the rows that `options.where` selects. Text compares without case, and numbers by value."""
        for header, value in self.options.where.items():
            codes, labels = self.read_labels(column := self._resolve_header(header))
            cells_and_value = pd.Series([*labels, value.strip()], dtype=str)
            numbers = pd.to_numeric(cells_and_value, errors="coerce")
            is_match = (cells_and_value == value.strip())[:-1]
            if not is_match.any():
                is_match = (
                    (cells_and_value.str.casefold() == value.strip().casefold()) | (numbers == numbers.iloc[-1])
                )[:-1]
            if not len(rows := np.flatnonzero(is_match.to_numpy()[codes])):
                raise InputError(f"No row has {column} = '{value}'. {suggest_name(value, labels[:20])}", file=self.path)
            self.roles[column], self.is_filtered = "where", True
            self._source = self.data = self.data.take(rows)
            self.head = self.data[:HEAD_ROWS]
            self.format_row_location = partial(_locate_selected_row, self.format_row_location, rows)

    def _resolve_headers(self, header: str) -> list[str]:
        names = [header] if header in self._headers else header.split("+")
        return [self._resolve_header(name.strip()) for name in names]

    def _resolve_header(self, name: str) -> str:
        if not (column := self._match_column(name)):
            raise InputError(f"There is no column '{name}'. {suggest_name(name, self.columns[:40])}", file=self.path)
        return column

    def _match_column(self, name: str) -> str | None:
        if name in self._headers:
            return name
        normalized = units.normalize_name(name)
        for depth in (1, 2):
            matches = [column for column, header in self._headers.items() if normalized in header.names[:depth]]
            if len(matches) > 1:
                raise InputError(
                    f"Columns '{matches[0]}' and '{matches[1]}' both match '{name}'. Rename one.", file=self.path
                )
            if matches:
                return matches[0]
        return None

    def require_column(self, *names: str, setting: str | None = None) -> str:
        """Return a column like `find_column`, or raise `InputError`. `setting` is the key that names another one."""
        if (column := self.find_column(*names)) is None:
            unused = [name for name in self.columns if name not in self.roles]
            raise InputError(
                f"There is no column '{names[0]}' among {self.format_columns()}. Add it, or specify its name.",
                file=self.path,
                setting=setting,
                fix={"columns": {names[0]: unused[0] if len(unused) == 1 else "NAME"}},
            )
        return column

    def format_columns(self) -> str:
        """Format the first 12 column names for an error message."""
        return ", ".join(f"'{column}'" for column in self.columns[:12]) + (", ..." if len(self.columns) > 12 else "")

    def get_header_unit(self, column: str) -> str:
        """Return the unit in the column's header or in the unit row, or an empty string."""
        return self._units[column]

    def get_header_zone(self, column: str) -> str | None:
        """Return the time zone in the column's header or in the unit row, or None."""
        return zones.find_header_zone(f"{column} ({self.get_header_unit(column)})")

    def require_time_column(self, *names: str, setting: str | None = None) -> str:
        """Like `require_column`, but fall back to the only column named like a time, then the only date column."""
        if column := self.find_column(*names):
            return column
        candidates = [name for name in self.columns if re.search("time|date", name.lower())]
        candidates = [name for name in candidates if "time" in name.lower()] or candidates
        if len(candidates) != 1:
            candidates = [name for name in self.columns if self.has_dates(name)]
        if len(candidates) > 1:
            raise InputError(
                f"The time column is ambiguous among {', '.join(map(repr, candidates[:12]))}. Specify one.",
                file=self.path,
                setting=setting,
                fix={"columns": {names[0]: candidates[0]}},
            )
        return candidates[0] if candidates else self.require_column(*names, setting=setting)

    def collect_unit_hints(self, rows: NDArray[np.bool_] | slice = slice(None)) -> str:
        """Return the units in `rows` of a unit column, or else in a title like "Prices in EUR/MWh"."""
        column = self._match_column("unit") or self._match_column("units")
        hints = pd.unique(self.peek_text(column)[rows]) if column else _TITLE_UNIT.findall(" ".join(self.titles))
        return " ".join(filter(units.is_unit, (text.rstrip(".,:") for text in hints)))

    def infer_unit(self, column: str, si_unit: str, rows: NDArray[np.bool_] | slice = slice(None)) -> str:
        """Return a unit convertible to `si_unit` from within the name or the unit hints, or an empty string."""
        candidates = units.find_units(column, si_unit) or (
            units.find_units(self.collect_unit_hints(rows), si_unit) if si_unit != "s" else []
        )
        if len(candidates) > 1:
            raise InputError(
                f"'{column}' could be in {candidates[0]} or in {candidates[1]}. Write the unit in each cell, or at "
                "the end of the header.",
                file=self.path,
            )
        return "".join(candidates)

    def get_cell_unit(self, column: str) -> str:
        """Return the unit in the column's first cell, or an empty string."""
        return cells.extract_first_unit(self._get_strings(column, self.head))

    def read_text(self, column: str) -> NDArray[np.object_]:
        """Return a column as trimmed strings, empty where missing."""
        self.readings.setdefault(column, "text")
        return self.peek_text(column)

    def peek_text(self, column: str) -> NDArray[np.object_]:
        """Return a column like `read_text`, without recording it as used."""
        return pc.utf8_trim_whitespace(self._get_strings(column)).fill_null("").to_numpy()

    def read_labels(self, column: str) -> tuple[NDArray[np.int32], NDArray[np.object_]]:
        """Return a text column dictionary-encoded: a code for each row, and the distinct strings."""
        self.readings.setdefault(column, "text")
        stored = self._loaded[column] if column in self._loaded else self._get_strings(column).fill_null("")
        encoded = pc.dictionary_encode(stored).combine_chunks()
        codes, names = pd.factorize(pc.utf8_trim_whitespace(encoded.dictionary).to_numpy(zero_copy_only=False))
        indices = encoded.indices.to_numpy()
        return indices if len(names) == len(codes) else codes.astype(np.int32)[indices], names

    def is_numeric(self, column: str) -> bool:
        """Return whether most of the column's first values are numbers."""
        if pa.types.is_nested(self.head[column].type) or column in self._date_columns:
            return False
        sample = cells.nullify_missing(self._get_strings(column, self.head)).drop_null()
        numbers = pc.match_substring_regex(sample, cells.narrow_pattern(sample, cells.NUMBER_LIKE))
        return len(sample) > 0 and 2 * pc.sum(numbers).as_py() > len(sample)

    def has_dates(self, column: str) -> bool:
        """Return whether most of the column's first values are dates."""
        return column in self._date_columns or self._matches_head(column, DATE)

    def has_times_of_day(self, column: str) -> bool:
        """Return whether most of the column's first values are times without a date."""
        return self._matches_head(column, split_dates.TIME_OF_DAY)

    def _matches_head(self, column: str, pattern: str) -> bool:
        is_nested = pa.types.is_nested(self.head[column].type)
        return not is_nested and cells.matches_most_cells(self._get_strings(column, self.head), pattern)

    def read_numbers(
        self, column: str, unit: str | UnitConverter | None = None, allow_missing: bool = False
    ) -> NDArray[np.float64]:
        """Return a column as finite numbers.

        Args:
            column: The header.
            unit: The SI unit to convert to (W, J or s), a function from a cell's unit to its factor, or None for plain
                numbers.
            allow_missing: Return NaN for missing values, instead of raising `InputError`.
        """
        with self._locate_cell_errors(column):
            values = self._convert_units(column, unit)
        if not np.isfinite(values).all():
            self.raise_if_invalid(np.isinf(values), column, "is not a finite number. Correct it, or remove the row")
            self.raise_if_invalid(
                np.isnan(values) & (not allow_missing), column, "is not a number. Fill it in, or remove the row"
            )
        return values

    def read_times(self, column: str, format_options: TimeFormat | None = None, allow_missing: bool = False) -> Times:
        """Parse dates, epoch times from seconds to nanoseconds, or elapsed times. `allow_missing` permits NaN."""
        format_options = format_options or TimeFormat()
        source, name = self.join_time_columns(column)
        if source is not self:
            return source.read_times(name, format_options, allow_missing)
        zone = self._resolve_zone(column, format_options.time_zone)
        with self._locate_cell_errors(column):
            times = self._parse_times(column, format_options.model_copy(update={"time_zone": zone}))
        if not allow_missing:
            is_missing = np.isnan(times.seconds)
            if isinstance(format_options, UniformDayFormat) and is_missing.any():
                is_missing &= cells.nullify_missing(self._get_strings(column)).is_null().to_numpy()
            self.raise_if_invalid(is_missing, column, "is not a time. Fill it in, or remove the row")
        return times

    def record_dropped_rows(self, row_count: int, reason: str) -> None:
        """Count dropped rows under `reason`. The caller adds any note."""
        if row_count:
            self.dropped_rows[reason] += int(row_count)

    def record_duplicate_rows(self, row_count: int) -> None:
        """Count rows that were dropped as duplicates, and add a note."""
        if row_count:
            self.record_dropped_rows(row_count, DUPLICATE_ROW_REASON)
            self.add_note(f"rows that repeat another were left out: {row_count:,}")

    def derive_table(self, columns: dict[str, Any]) -> Table:
        """Return a table of other `columns` for the same rows, sharing this table's options, locations and notes."""
        table = Table(self.path, pa.table(columns), self.format_row_location, self.separator, self._units)
        table.format_options, table.notes, table.readings, table.dropped_rows = (
            self.format_options,
            self.notes,
            self.readings,
            self.dropped_rows,
        )
        return table

    def raise_if_invalid(
        self, invalid: NDArray[np.bool_], column: str, problem: str, setting: str | None = None
    ) -> None:
        """Raise the error of `make_cell_error` for the first row in the mask `invalid`, if any."""
        if invalid.any():
            raise self.make_cell_error(int(invalid.argmax()), column, problem, setting)

    def reject_fill_values(self, values: NDArray[np.float64], column: str) -> None:
        """Raise `InputError` if the magnitude of one of the `values` of `column` reaches `MIN_FILL_VALUE`."""
        problem = (
            f"reaches the limit of {MIN_FILL_VALUE:g}, like a code for a missing value. Correct it, or remove the row"
        )
        self.raise_if_invalid((values >= MIN_FILL_VALUE) | (values <= -MIN_FILL_VALUE), column, problem)

    def make_cell_error(self, row: int, column: str, problem: str, setting: str | None = None) -> InputError:
        """Build an error that locates and quotes a cell.

        Args:
            row: The index of the data row.
            column: The header.
            problem: The text that follows the cell's value, ending in advice without a final period.
            setting: The key that resolves the problem, if any.
        """
        stored = self.data[column][row]
        value = (stored.cast(pa.string()) if pa.types.is_timestamp(stored.type) else stored).as_py()
        text = "" if value is None else str(value).strip()
        cell = repr(text[:60]) if text else "The empty cell"
        location = f"{self.format_row_location(row)}, column '{column}'"
        return InputError(f"{cell} {problem}.", file=self.path, location=location, setting=setting)

    def _get_column(self, column: str) -> pa.ChunkedArray:
        return self._loaded[column] if column in self._loaded else self.data[column]

    def _get_strings(self, column: str, rows: pa.Table | None = None) -> Any:
        with wrap_input_errors(
            self.path, pa.ArrowException, location=f"column '{column}'", problem="The values are not scalars"
        ):
            stored = (self.data if rows is None else rows)[column]
            if pa.types.is_list(stored.type):  # such as a task's parents in Parquet and JSON
                return pc.binary_join(pc.cast(stored, pa.list_(pa.string())), ";")
            if pa.types.is_duration(stored.type):  # a cast would give its ticks, as a number without a unit
                return cells.format_durations(stored)
            return pc.cast(stored, pa.string())

    @property
    def _decimal_mark(self) -> cells.DecimalMark | None:
        return self.format_options.decimal_mark if self.format_options else None

    def _parse_values(self, column: str) -> tuple[NDArray[np.float64], Any]:
        """Return the unconverted numbers, and each cell's unit if any cell has one."""
        stored = self._get_column(column)
        if pa.types.is_integer(stored.type) or pa.types.is_floating(stored.type):
            return pc.cast(stored, pa.float64(), safe=False).to_numpy(), None
        # Locales that write 31.01.2027 use the point as a thousands separator, also in tab-separated files.
        first_row = (values[0].as_py() for values in self.head.columns)
        has_dotted_dates = self.separator == "\t" and any(
            re.match(r"\d\d?\.\d\d?\.\d{4}\b", str(cell)) for cell in first_row
        )
        try:
            return cells.parse_numbers(
                self._get_strings(column), ";" if has_dotted_dates else self.separator, self._decimal_mark
            )
        except cells.AmbiguousDecimalError as error:
            if mark := cells.infer_decimal_separator(self.head.columns):
                self.add_note(f"'{column}' was read with a decimal {mark}, as other columns have")
                return cells.parse_numbers(self._get_strings(column), self.separator, mark)
            if self.format_options:
                raise self.make_cell_error(
                    error.row, column, f"{error.problem}. Specify point or comma", "decimal_mark"
                ) from None
            hint = "Save the file comma-separated and without thousands separators"
            raise self.make_cell_error(error.row, column, f"{error.problem}. {hint}") from None

    def _convert_units(self, column: str, target: str | UnitConverter | None) -> NDArray[np.float64]:
        """Multiply each cell by the factor of its own unit, or else of its column's unit."""
        if target == "s" and pa.types.is_duration(self.head[column].type):
            self.readings[column] = "lengths of time"
            return self.data[column].to_pandas().dt.total_seconds().to_numpy(copy=True)
        if target == "s" and cells.is_duration(self._get_strings(column, self.head)):
            self.readings[column] = "lengths of time, as h:mm:ss"
            return cells.parse_durations_s(self._get_strings(column))
        values, cell_units = self._parse_values(column)
        multiplier, _ = units.split_multiplier(f"{column} ({self.get_header_unit(column)})")
        if multiplier != 1:
            self.add_note(f"the values of '{column}' were multiplied by {multiplier:,.0f}, as its header says")
        _, column_unit = units.split_multiplier(self.get_header_unit(column))
        if isinstance(target, str) and not column_unit and not self.get_cell_unit(column):
            column_unit = self.infer_unit(column, target)
        cell_units = pa.array([""]) if cell_units is None else cell_units.fill_null("")
        unique_units, factors = pc.unique(cell_units), []
        for unit in unique_units.to_pylist():
            try:
                factors.append(multiplier * _get_cell_factor(unit, column_unit, target))
            except ValueError as error:
                raise cells.CellError(pc.index(cell_units, unit).as_py(), str(error)) from None
        self.readings[column] = _describe_numbers(
            [unit or column_unit for unit in unique_units.to_pylist()], target, multiplier
        )
        if factors == [1] and column in self._loaded:
            return values
        unit_indices = pc.index_in(cell_units, unique_units).to_numpy()
        if isinstance(target, str) and not column_unit and len(set(factors)) > 1:
            lacks_unit = (unit_indices == pc.index(unique_units, "").as_py()) & (np.nan_to_num(values) != 0)
            self.raise_if_invalid(lacks_unit, column, "has no unit, where other cells have one. Add it")
        return values * np.array(factors)[unit_indices]

    def _parse_times(self, column: str, format_options: TimeFormat) -> Times:
        stored = self._get_column(column)
        if pa.types.is_timestamp(stored.type):
            times = convert_arrow_timestamps(
                stored, format_options, self._make_cell_getter(column) if column in self._loaded else None
            )
        elif pa.types.is_duration(stored.type):
            times = convert_numeric_times(self.read_numbers(column, "s", allow_missing=True), 1.0, format_options)
        elif self.is_numeric(column) and (format_options.time_unit or not self._has_compact_dates(column)):
            return self._parse_numeric_times(column, format_options)
        else:
            times = parse_dates(cells.nullify_missing(self._get_strings(column)), format_options)
        self.readings[column] = "dates" if times.clock.is_dated else "elapsed time"
        return times

    def _make_cell_getter(self, column: str) -> Callable[[int], str]:
        return lambda row: (self.head if row < len(self.head) else self.data)[column][row].as_py()

    def _parse_numeric_times(self, column: str, format_options: TimeFormat) -> Times:
        has_header_unit = units.get_si_unit(self.get_header_unit(column)) or self.get_header_unit(column).lower() in (
            "min",
            "mins",
        )
        unit = format_options.time_unit or (self.get_header_unit(column) if has_header_unit else None)
        if unit is None and self.get_cell_unit(column):
            return convert_numeric_times(self.read_numbers(column, "s", allow_missing=True), 1.0, format_options)
        with wrap_input_errors(self.path, location=f"column '{column}'", problem="The values are not times"):
            unit_s = None if unit in (None, "serial") else units.get_si_factor(str(unit), "s")
        values = self.read_numbers(column, allow_missing=True)
        times = convert_numeric_times(values, unit_s, format_options, "date" in column.lower())
        unit = unit or infer_epoch_unit(values)
        self.readings[column] = f"{'epoch' if times.clock.is_dated else 'elapsed'} time, in {unit}"
        return times

    def _has_compact_dates(self, column: str) -> bool:
        text = cells.nullify_missing(self._get_strings(column, self.head))
        return bool(pc.all(pc.match_substring_regex(text, COMPACT_DATE)).as_py())

    def _resolve_zone(self, column: str, default_zone: str | None) -> str | None:
        """Return the header's zone, or else the user's. A UTC header stays naive unless the user gave a zone."""
        zone = self.options.time_zone or default_zone
        if header_zone := self.get_header_zone(column):
            return header_zone if zone or header_zone != "UTC" else None
        if zone and not self.options.time_zone and (usual_zone := zones.find_conflicting_zone(column, zone)):
            raise InputError(
                f"The header '{column}' names another time zone than {zone}. Specify the file's own zone.",
                file=self.path,
                fix={"time_zone": usual_zone},
            )
        return zone

    def find_date_time_pair(self, column: str) -> tuple[str, str] | None:
        """Return the date and time-of-day columns if `column` is one of such a pair, or None."""
        if column in self._date_columns:
            return self._date_columns[column], column
        return split_dates.find_column_pair(column, self.columns, lambda name: self._get_strings(name, self.head))

    def join_time_columns(self, column: str) -> tuple[Table, str]:
        """Return a table and its column that hold the full times of `column`, which may be half of a pair."""
        if not (pair := self.find_date_time_pair(column)):
            return self, column
        date, hour = pair
        text, is_shifted = split_dates.join_columns(self._get_strings(date), self._get_strings(hour), hour)
        assumption = ", with hour 1 starting at midnight" if is_shifted else ""
        self.add_note(f"'{date}' and '{hour}' were read together as one time{assumption}")
        self.readings.update({date: "dates", hour: "times of day"})
        self.roles.update({name: self.roles.get(name, self.roles.get(column, "time")) for name in pair})
        joined = f"{date} + {hour}{' (start)' if is_shifted else ''}"
        return self.derive_table({joined: text}), joined

    def add_note(self, text: str) -> None:
        """Add a note that starts with the file name, unless it is already present."""
        if (note := f"{self.path.name}: {text}.") not in self.notes:
            self.notes.append(note)

    @contextmanager
    def _locate_cell_errors(self, column: str) -> Iterator[None]:
        try:
            yield
        except cells.CellError as error:
            raise self.make_cell_error(error.row, column, error.problem, error.setting) from None


def _locate_selected_row(format_row_location: Callable[[int], str], rows: NDArray[np.int64], row: int) -> str:
    return format_row_location(int(rows[row]))


def _get_cell_factor(unit: str, column_unit: str, target: str | UnitConverter | None) -> float:
    """Return the conversion factor for a cell with `unit`."""
    if not target:
        if unit not in ("", "%", column_unit):
            raise ValueError("is not a plain number. Correct it, or remove the row")
        return 1.0
    try:
        return target(unit) if callable(target) else units.get_si_factor(unit or column_unit, target)
    except ValueError as error:
        raise ValueError(f"cannot be used: {error}") from None


def _describe_numbers(source_units: list[str], target: str | UnitConverter | None, multiplier: float) -> str:
    unique_units = dict.fromkeys(filter(None, source_units))
    unit = " and ".join(unique_units) or (target + ASSUMED if isinstance(target, str) else "")
    scale = f" times {multiplier:,.0f}" if multiplier != 1 else ""
    return f"numbers{scale}, in {unit}" if unit else f"numbers{scale}"


def wrap_parser_errors(path: Path) -> AbstractContextManager[None]:
    """Convert Arrow, `csv` and I/O errors to an `InputError` about `path`."""
    return wrap_input_errors(path, pa.ArrowException, csv.Error, OSError, problem="The file is not a readable table")
