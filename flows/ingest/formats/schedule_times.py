"""Reads when each row of a schedule starts and ends, from start times, end times or ranges."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from flows.errors import InputError
from flows.ingest.tables.split_dates import is_end_header, is_start_header
from flows.ingest.tables.table import Table
from flows.ingest.tables.times import TimeFormat, Times, has_time_ranges
from joulery_values.units import DAY_S

TIME_NAMES = (
    *("time", "timestamp", "datetime_utc", "datetime", "date_time", "date", "start", "from", "valid_from"),
    *("start_time", "start_date", "period_from", "hourutc", "mtu"),
)
END_NAMES = ("end", "to", "until", "valid_to", "end_time", "end_date", "period_to")
_RANGE = r"^(?P<start>.+?)(?: [-\x{2013}] | to |\x{2013})(?P<end>\d.*)$"
_ISO_RANGE = r"^(?P<start>\d{4}-[^/]+)/(?P<end>\d{4}-.+)$"
_COMPACT_RANGE = r"^(?P<start>.+ \d\d?:\d\d) ?- ?(?P<end>\d\d?:\d\d)$"


def find_time_column(table: Table) -> str:
    """Return the column of the rows' starts, or else of their ends. Without a header, it is the first of two."""
    ends = table.get_role_columns(*END_NAMES)
    if (column := table.find_column(*TIME_NAMES)) and (column not in ends or table.get_role_columns(*TIME_NAMES)):
        return column
    if table.columns == ["1", "2"]:
        return "1"
    dated = [name for name in table.columns if table.has_dates(name)]
    starts = [name for name in dated if not is_end_header(name)]
    starts = [name for name in starts if is_start_header(name)] or starts
    starts = [name for name in starts if table.get_header_zone(name) == "UTC"] or starts
    if len(starts) == 1 and not ends:
        table.roles[starts[0]] = "time"
        return starts[0]
    if not [name for name in starts if is_start_header(name)] and ends:
        return table.require_column(*END_NAMES)
    return table.require_time_column(*TIME_NAMES)


def read_starts(table: Table, column: str, format_options: TimeFormat, marks_end: bool = False) -> Times:
    """Return the time at which each row starts. `marks_end` is for formats whose header does not say so."""
    source, name = table.join_time_columns(column)
    if bounds := _split_ranges(source, name):
        times = _read_cells(source, name, bounds[0], format_options)
        table.readings[column] = "ranges of time"
        return times
    times = _read_zoned_times(source, name, format_options)
    is_declared_start = column in table.get_role_columns(*TIME_NAMES)
    if marks_end or is_end_header(name) or (_is_end(table, column) and not is_start_header(name)):
        table.add_note(f"'{column}' marks the end of each row's interval")
        return times._replace(seconds=_convert_ends_to_starts(table, column, times.seconds))
    if not (is_declared_start or is_start_header(name)) and _has_end_of_day_times(source, name):
        header = "+".join(table.find_date_time_pair(column) or [column])
        raise InputError(
            f"The days in '{header}' start after 00:00 and end at 24:00, so its times probably mark the ends of "
            "intervals. If they mark the starts, give it the role 'time' instead.",
            file=table.path,
            fix={"columns": {"end": header}},
        )
    return times


def read_ends(
    table: Table, time_column: str, starts_s: NDArray[np.float64], format_options: TimeFormat
) -> tuple[str, NDArray[np.float64]] | None:
    """Return the column that states when rows end, with those times in seconds (NaN where missing); or None."""
    source, name = table.join_time_columns(time_column)
    if bounds := _split_ranges(source, name):
        column, ends = time_column, bounds[1]
        if is_time_of_day := bool(re.match(r"\d\d?:", ends[0].as_py() or "")):
            dates = pc.replace_substring_regex(bounds[0], r"[ T]\d\d?:.*$", "")
            ends = pc.binary_join_element_wise(dates, ends, " ")
        ends_s = _read_cells(source, name, ends, format_options, allow_missing=True).seconds
    else:
        end_columns = (other for other in table.columns if is_end_header(other) and table.has_dates(other))
        column = table.find_column(*END_NAMES) or next(end_columns, time_column)
        if column == time_column:
            return None
        pair = table.find_date_time_pair(time_column)
        if is_time_of_day := bool(pair and table.has_times_of_day(column)):
            assert pair
            if not table.find_date_time_pair(column):
                table.pair_time_columns(pair[0], column)
        elif not (table.has_dates(column) or table.is_numeric(column)):
            return None
        zone = table.get_header_zone(time_column) or table.options.time_zone or format_options.time_zone
        end_options = format_options.model_copy(update={"time_zone": zone})
        ends_s = table.read_times(column, end_options, allow_missing=True).seconds
    return column, ends_s + DAY_S * (is_time_of_day & (ends_s <= starts_s))


def _is_end(table: Table, column: str) -> bool:
    return column in table.get_role_columns(*END_NAMES)[-1:]


def _read_zoned_times(table: Table, column: str, format_options: TimeFormat, allow_missing: bool = False) -> Times:
    """Read times like `Table.read_times`, but a header that says UTC gives them a zone even if none is set."""
    if table.get_header_zone(column) == "UTC":
        format_options = format_options.model_copy(update={"time_zone": "UTC"})
    return table.read_times(column, format_options, allow_missing)


def _read_cells(
    table: Table, column: str, text: pa.Array, format_options: TimeFormat, allow_missing: bool = False
) -> Times:
    return _read_zoned_times(table.derive_table({column: text}), column, format_options, allow_missing)


def _split_ranges(table: Table, column: str) -> tuple[pa.Array, pa.Array] | None:
    """Return the starts and ends as text if the cells are ranges. A cell that is not a range is a start."""
    if not pa.types.is_string((head := table.head[column]).type) and not pa.types.is_large_string(head.type):
        return None
    head = pc.utf8_trim_whitespace(head)
    for pattern in (_RANGE, _ISO_RANGE, *([_COMPACT_RANGE] if has_time_ranges(head) else [])):
        if pc.any(pc.match_substring_regex(head, pattern)).as_py():
            text = pa.array(table.peek_text(column), pa.string())
            parts = pc.extract_regex(text, pattern)
            return pc.coalesce(pc.struct_field(parts, "start"), text), pc.struct_field(parts, "end")
    return None


def _has_end_of_day_times(table: Table, column: str) -> bool:
    """Return whether the first row is just after midnight and a later one is at 24:00."""
    cells = [str(cell) for cell in table.head[column].to_pylist()]
    starts_after_midnight = re.search(r"[ T](0?0:(?!00)\d\d|0?1:00)", cells[0])
    return bool(starts_after_midnight and any(re.search("[ T]24:00", cell) for cell in cells))


def _convert_ends_to_starts(table: Table, column: str, ends_s: NDArray[np.float64]) -> NDArray[np.float64]:
    """Each interval starts at the preceding end. The first is as long as the second."""
    unique_ends_s, indices = np.unique(ends_s, return_inverse=True)
    if len(unique_ends_s) < 2:
        raise table.make_cell_error(0, column, "is the only end time, so its start is unknown. Add a start column")
    starts_s = np.r_[2 * unique_ends_s[0] - unique_ends_s[1], unique_ends_s[:-1]]
    return np.where(np.isnan(ends_s), np.nan, starts_s[indices])
