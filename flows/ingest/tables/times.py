"""Converts a column of dates, epoch numbers or elapsed times to seconds."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike, NDArray

from flows.errors import format_option
from flows.ingest.tables.cells import CellError, NumberFormat, find_first_true
from flows.ingest.tables.zones import find_header_zone, replace_abbreviations
from flows.input_file import TimeZone

_MIN_EPOCH_S = 3e8  # 1979, or nine years of elapsed time
_MAX_ABS_EPOCH_S = 9e9  # nanosecond timestamps overflow slightly beyond this
_SERIAL_DAYS = (30_000, 60_000)  # 1982 to 2064 in a spreadsheet
_SERIAL_OF_1970 = 25_569
_SHORT_DATE = r"^(?P<first>\d{1,2})(?P<mark>[/.-])(?P<second>\d{1,2})[/.-](?P<year>\d{4}|\d{2})\b,?(?P<rest>.*)$"
COMPACT_DATE = (
    r"^((?:19|20)\d\d)(0[1-9]|1[0-2])([0-2]\d|3[01])([01]\d|2[0-3])?([0-5]\d)?([0-5]\d)?$"  # 20270131[14[05[00]]]
)
DATE = r"^(\d{1,4}[/.-]\w{1,3}[/.-]\d{2,4}|\d\d? \pL{3,9} \d{4}|\pL{3,9} \d\d?,? \d{4})([ T,]|$)"
_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")
_TICKS_PER_SECOND = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}
NAIVE, ZONED = pa.timestamp("ns"), pa.timestamp("ns", "UTC")
_HOUR_24 = r"([ T])24:00((?::00(?:\.0+)?)?(?:[^:.\d].*)?)$"
_OFFSET = r"\d:\d\d(?:[.,]\d+)? ?(?:[AP]M ?)?(?:Z|UTC|GMT|[+-]\d\d?(?::?\d\d)?)(?: \d{4})?$"


class TimeFormat(NumberFormat):
    """Options that resolve ambiguous times and numbers in a file."""

    day_first: bool | None = None
    time_unit: Literal["ns", "us", "ms", "s", "min", "h", "serial"] | None = None
    time_zone: TimeZone | None = None


class UniformDayFormat(TimeFormat):
    """For series that may have the same local times on every day, including those of a DST transition.

    A time that does not exist is read as NaN, and one that is listed once in a repeated hour as its first occurrence.
    """


@dataclass(frozen=True)
class TimeBase:
    """The time base of a file's times: elapsed seconds, or seconds since the Unix epoch.

    Attributes:
        is_dated: Whether times are seconds since the epoch.
        offset_s: The UTC offset of local time. None for naive dates, which are read as UTC.
    """

    is_dated: bool = False
    offset_s: float | None = None

    def format_times(self, seconds: ArrayLike) -> NDArray[Any]:
        """Format `seconds` for output tables: ISO 8601 strings, or elapsed seconds."""
        seconds = np.round(np.asarray(seconds, float), 6)
        is_integral = bool((seconds % 1 == 0).all())
        if not self.is_dated:
            return seconds.astype(np.int64) if is_integral else seconds
        local = ((seconds + (self.offset_s or 0)) * 1e6).round().astype("datetime64[us]")
        text = np.datetime_as_string(local, unit="s" if is_integral else "ms")
        if self.offset_s is None:
            return text
        hours, minutes = divmod(round(abs(self.offset_s) / 60), 60)
        return np.char.add(text, f"{'-' if self.offset_s < 0 else '+'}{hours:02}:{minutes:02}")

    def convert_to_seconds(self, time: datetime | float) -> float:
        """Convert a configured time to seconds in this time base. A naive datetime is in the file's local time.

        Raises:
            ValueError: `time` is a number where the file has dates, or the reverse, or only `time` has a time zone.
        """
        if isinstance(time, datetime) != self.is_dated:
            raise ValueError(
                "the file has dates, so give a date and time"
                if self.is_dated
                else "the file has elapsed times, so give seconds"
            )
        if not isinstance(time, datetime):
            return time
        if time.tzinfo and self.offset_s is None:
            raise ValueError("the file's times have no zone, so omit the UTC offset here too, or set time_zone")
        return time.timestamp() if time.tzinfo else time.replace(tzinfo=UTC).timestamp() - (self.offset_s or 0)


class Times(NamedTuple):
    """A column of times in seconds, with its time base."""

    seconds: NDArray[np.float64]  # NaN where missing
    clock: TimeBase


def is_utc_header(header: str) -> bool:
    """Return whether `header` names UTC or GMT without an offset."""
    return find_header_zone(header) == "UTC"


def infer_epoch_unit(values: NDArray[np.float64]) -> str:
    """Infer the unit of numeric times from their magnitude. Only epoch values can have a subsecond unit."""
    sample = values[:1000] if np.isfinite(values[:1000]).any() else values
    median = np.nanquantile(sample, 0.5, method="lower") if np.isfinite(sample).any() else 0
    return next((unit for unit in ("ns", "us", "ms") if median / _TICKS_PER_SECOND[unit] > _MIN_EPOCH_S), "s")


def convert_numeric_times(
    values: NDArray[np.float64], unit_s: float | None, format_options: TimeFormat, is_date_column: bool = False
) -> Times:
    """Convert numeric times whose unit is `unit_s` seconds long. If it is None, infer it from the magnitude."""
    valid_values = values[~missing] if (missing := np.isnan(values)).any() else values
    if format_options.time_unit == "serial":
        return _localize_timestamps(
            pd.Series(pd.to_datetime(np.round((values - _SERIAL_OF_1970) * 86400, 2), unit="s")), format_options
        )
    if not len(valid_values):
        return Times(values, TimeBase())
    min_value, max_value = valid_values.min(), valid_values.max()
    median = np.quantile(valid_values[:1000], 0.5, method="lower")
    if unit_s is None:
        if _SERIAL_DAYS[0] < min_value and max_value < _SERIAL_DAYS[1] and (is_date_column or (valid_values % 1).any()):
            row = int(missing.argmin())
            raise CellError(
                row, "could be elapsed seconds or a spreadsheet serial date. Set time_unit to s or serial", "time_unit"
            )
        unit_s = 1 / _TICKS_PER_SECOND[infer_epoch_unit(valid_values)]
    if max(-min_value, max_value) > _MAX_ABS_EPOCH_S / unit_s:
        row = int(np.nanargmax(abs(values)))
        raise CellError(row, "is too large for a time. Correct it, or set its unit", "time_unit")
    seconds = values if unit_s == 1 else values / round(1 / unit_s) if unit_s < 1 else values * unit_s
    if median * unit_s < _MIN_EPOCH_S:
        return Times(seconds, TimeBase())
    return Times(seconds, _make_time_base(min_value * unit_s, format_options.time_zone or "UTC"))


def infer_iso_type(text: Any) -> pa.DataType | None:
    """Return the timestamp type as which Arrow can parse `text` natively, which is much faster, or None."""
    for dtype in (NAIVE, ZONED):
        with suppress(pa.ArrowInvalid):
            pc.cast(text, dtype)
            return dtype
    return None


def convert_arrow_timestamps(
    timestamps: Any, format_options: TimeFormat, get_cell_text: Callable[[int], str] | None = None
) -> Times:
    """Convert Arrow timestamps. `get_cell_text` returns a row's source text, which has its UTC offset."""
    if timestamps.type.unit != "ns":
        out_of_range = pc.greater(
            pc.abs(timestamps.cast(pa.int64())), int(_MAX_ABS_EPOCH_S * _TICKS_PER_SECOND[timestamps.type.unit])
        )
        if (row := find_first_true(out_of_range)) is not None:
            raise CellError(row, "is centuries from now. Correct it, or remove the row")
    zone = format_options.time_zone or timestamps.type.tz
    if zone and not timestamps.type.tz:
        return _localize_timestamps(timestamps.to_pandas(), format_options)
    seconds, offset = np.empty(len(timestamps)), 0
    for chunk in timestamps.chunks:  # convert each chunk while it is in the CPU cache
        ticks = chunk.view(pa.int64()).to_numpy(zero_copy_only=False)
        np.divide(ticks, _TICKS_PER_SECOND[timestamps.type.unit], out=seconds[offset : (offset := offset + len(chunk))])
    if not zone or timestamps.null_count == len(timestamps):
        return Times(seconds, TimeBase(True))
    earliest_row = int(np.nanargmin(seconds) if timestamps.null_count else seconds.argmin())
    if get_cell_text and not format_options.time_zone:
        zone = pd.Timestamp(get_cell_text(earliest_row)).tzinfo
    return Times(seconds, _make_time_base(seconds[earliest_row], zone))


def parse_dates(text: Any, format_options: TimeFormat) -> Times:
    """Parse date strings. `text` is trimmed, and null where missing."""
    if has_time_ranges(text):
        raise CellError(find_first_true(pc.is_valid(text)) or 0, "is a range of times. Give only its start")
    with suppress(pa.ArrowInvalid):
        if dtype := infer_iso_type(text[:100]):
            return convert_arrow_timestamps(pc.cast(text, dtype), format_options, lambda row: text[row].as_py())
    # Logs repeat timestamps, so each distinct string is parsed once.
    encoded = pc.dictionary_encode(text, null_encoding="encode").combine_chunks()
    codes = encoded.indices.to_numpy()
    try:
        timestamps, is_naive = _parse_unique_dates(encoded.dictionary, format_options)
    except CellError as error:
        raise CellError(int((codes == error.row).argmax()), error.problem, error.setting) from None
    timestamps = timestamps.take(codes).reset_index(drop=True)
    if timestamps.dt.tz is not None and is_naive.any():  # an export may mark only the rows of a repeated hour
        local = _localize_timestamps(timestamps.dt.tz_localize(None).where(is_naive[codes]), format_options)
        seconds = np.where(is_naive[codes], local.seconds, _convert_to_epoch_s(timestamps.dt.tz_convert(None)))
        return Times(seconds, _make_time_base(np.nanmin(seconds), format_options.time_zone))
    return _convert_pandas_timestamps(timestamps, format_options)


def has_time_ranges(text: Any) -> bool:
    """Detect ranges like 17:00-19:00, whose end would parse as a UTC offset. A time zone has at most two offsets."""
    parts = pc.extract_regex(text[:200], r" (?P<start>\d\d?:\d\d) ?- ?(?P<end>\d\d?:\d\d)$").drop_null()
    starts, ends = (pc.struct_field(parts, name).to_pylist() for name in ("start", "end"))
    hours = [int(end.partition(":")[0]) for end in ends]
    is_contiguous = len(set(ends)) > 1 and starts[1:] == ends[:-1]
    return bool(hours) and (is_contiguous or max(hours) > 12 or max(hours) - min(hours) > 1)


def _parse_unique_dates(text: Any, format_options: TimeFormat) -> tuple[pd.Series, NDArray[np.bool_]]:
    """Return the timestamps, and a mask of those without a zone. If only some have one, all are read as UTC."""
    text = _reorder_short_dates(replace_abbreviations(_normalize_timestamps(text)), format_options)
    is_hour_24 = pc.match_substring_regex(text, _HOUR_24).fill_null(False).to_numpy(zero_copy_only=False)
    dates = (pc.replace_substring_regex(text, _HOUR_24, r"\100:00\2") if is_hour_24.any() else text).to_pandas()
    zoned = dates.str.contains(_OFFSET, na=False)
    mismatched_rows = np.flatnonzero(dates.notna() & (zoned != zoned[dates.first_valid_index()]))
    timestamps = pd.to_datetime(dates, format="ISO8601", errors="coerce", utc=True)
    # The lenient parser gets only strings with a year and without an ambiguous zone abbreviation.
    needs_fallback = (
        timestamps.isna()
        & dates.str.contains(r"\b\d{4}\b", na=False)
        & ~dates.str.contains(r"\d (?!UTC|GMT)[A-Z]{3,5}$", na=False)
    )
    if needs_fallback.any():
        timestamps = timestamps.dt.as_unit("us")
        timestamps[needs_fallback] = pd.to_datetime(
            dates[needs_fallback], format="mixed", errors="coerce", utc=True
        ).dt.as_unit("us")
    invalid = dates.notna() & ~(timestamps.dt.year.between(1900, 2200) & dates.str.contains(r"\D", na=False))
    if invalid.any():
        raise CellError(invalid.argmax(), "is not a time. Write it like 2027-01-31 14:05:00, or remove the row")
    timestamps[is_hour_24] += pd.Timedelta(days=1)
    is_naive = (dates.notna() & ~zoned).to_numpy()
    if mismatched_rows.size and not format_options.time_zone:
        raise CellError(
            mismatched_rows[0],
            "differs from the first row in having a time zone. Give all rows one, or none",
            "time_zone",
        )
    if not zoned.any():
        return timestamps.dt.tz_localize(None), is_naive
    if mismatched_rows.size:
        return timestamps, is_naive
    earliest = dates[timestamps.idxmin()]
    return timestamps.dt.tz_convert(pd.Timestamp(earliest).tzinfo), is_naive


def _make_time_base(epoch_s: float, zone: Any) -> TimeBase:
    return TimeBase(True, pd.Timestamp(int(epoch_s), unit="s", tz=zone).utcoffset().total_seconds())


def _convert_pandas_timestamps(timestamps: pd.Series, format_options: TimeFormat) -> Times:
    if timestamps.dt.tz is None:
        return _localize_timestamps(timestamps, format_options)
    earliest = (timestamps.dt.tz_convert(format_options.time_zone) if format_options.time_zone else timestamps).min()
    offset_s = 0.0 if pd.isna(earliest) else earliest.utcoffset().total_seconds()
    return Times(_convert_to_epoch_s(timestamps.dt.tz_convert(None)), TimeBase(True, offset_s))


def _localize_timestamps(timestamps: pd.Series, format_options: TimeFormat) -> Times:
    if format_options.time_zone is None:
        return Times(_convert_to_epoch_s(timestamps), TimeBase(True))
    localized = timestamps.dt.tz_localize(format_options.time_zone, ambiguous="NaT", nonexistent="NaT")
    if (unresolved := localized.isna() & timestamps.notna()).any():
        problem = f"is ambiguous or nonexistent at a DST transition in {format_options.time_zone}"
        for _, transition_times in timestamps[unresolved].groupby(timestamps[unresolved].dt.date):
            is_dst = _infer_dst_flags(transition_times, timestamps)
            is_uniform = is_dst is None and isinstance(format_options, UniformDayFormat) and transition_times.is_unique
            if is_uniform:
                is_dst = np.ones(len(transition_times), bool)
            if is_dst is not None:
                localized[transition_times.index] = transition_times.dt.tz_localize(
                    format_options.time_zone, ambiguous=is_dst, nonexistent="NaT"
                )
            if localized[transition_times.index].isna().any() and not is_uniform:
                raise CellError(transition_times.index[0], f"{problem}. Export the times in UTC or with their offsets")
    return _convert_pandas_timestamps(localized, format_options)


def _infer_dst_flags(repeated: pd.Series, timestamps: pd.Series) -> NDArray[np.bool_] | None:
    """Mask the rows of `repeated` that are in the first occurrence of their hour; None if the order is inconclusive.

    `timestamps` is the whole column, which may hold several series, interleaved or in blocks.
    """
    seconds, rows = _convert_to_epoch_s(repeated), repeated.index.to_numpy()
    first_s, last_s = _convert_to_epoch_s(timestamps.iloc[[0, -1]])
    direction = -1 if last_s < first_s - 3600 else 1  # some exports put the newest row first
    if (flags := _split_repeated_hour(seconds, direction, 1)) is not None:
        return flags
    blocks = np.split(seconds, np.flatnonzero(np.diff(rows) > 1) + 1)
    neighbor = timestamps.iloc[rows[0] - 1 if rows[0] else min(rows[-1] + 1, len(timestamps) - 1)]
    series_count = int((timestamps == neighbor).sum()) if len(blocks) == 1 else 1
    block_flags = [_split_repeated_hour(block, direction, series_count) for block in blocks]
    conclusive = [flags for flags in block_flags if flags is not None]
    return np.concatenate(conclusive) if len(conclusive) == len(blocks) else None


def _split_repeated_hour(seconds: NDArray[np.float64], direction: int, series_count: int) -> NDArray[np.bool_] | None:
    deltas_s = np.diff(seconds[::direction])
    is_hourly = len(seconds) == 2 * series_count and not deltas_s.any()
    backward_jumps = [series_count - 1] if is_hourly else np.flatnonzero(deltas_s < -60).tolist()
    return (np.arange(len(seconds)) <= backward_jumps[0])[::direction] if len(backward_jumps) == 1 else None


def _convert_to_epoch_s(timestamps: pd.Series) -> NDArray[np.float64]:
    return (timestamps.to_numpy() - np.datetime64(0, "s")) / np.timedelta64(1, "s")


def _normalize_timestamps(text: Any) -> Any:
    """Rewrite compact dates and those of web servers, Excel, JavaScript, Go and Kibana in parsable formats."""
    text = pc.replace_substring_regex(text, COMPACT_DATE, r"\1-\2-\3 \4:\5:\6")
    text = pc.replace_substring_regex(pc.replace_substring_regex(text, " ::$", ""), "::$", ":00")
    if pc.any(pc.match_substring_regex(text, r"^\[?\d\d/[A-Za-z]{3}/")).as_py():
        for number, month in enumerate(_MONTHS, 1):
            log_pattern = rf"(?i)^\[?(\d\d)/{month}/(\d{{4}}):([^\]]*)\]?$"
            text = pc.replace_substring_regex(text, log_pattern, rf"\2-{number:02}-\1 \3")
    text = pc.replace_substring_regex(text, r"^(\d\d?-[A-Za-z]{3}-)([0-6]\d)\b", r"\120\2")
    # The lenient parser inverts the sign of GMT+0100, as POSIX does.
    text = pc.replace_substring_regex(text, r" ?(?:UTC|GMT) ?([+-]\d[\d:]*)(?: \(.*\))?$", r" \1")
    text = pc.replace_substring_regex(text, r"( [+-]\d{4}) [A-Z]{3,5}$", r"\1")
    text = pc.replace_substring_regex(text, r"(:\d\d:\d\d),(\d)", r"\1.\2")
    return pc.replace_substring(pc.utf8_rtrim(text, ":"), " @ ", " ")


def _reorder_short_dates(text: Any, format_options: TimeFormat) -> Any:
    """Rewrite 31/01/2027 or 1/31/27 as 2027-01-31, with one order for the whole column."""
    parts = pc.extract_regex(text, _SHORT_DATE)
    row = find_first_true(pc.is_valid(parts))
    if row is None:
        return text
    first, separator, second, year, rest = (pc.struct_field(parts, name) for name in re.compile(_SHORT_DATE).groupindex)
    day_first = format_options.day_first
    if day_first is None:
        numbers = [pc.cast(part, pa.int8()) for part in (first, second)]
        exceeds_12 = [pc.max(number).as_py() > 12 for number in numbers]
        if not any(exceeds_12) and separator[row].as_py() != "." and pc.any(pc.not_equal(*numbers)).as_py():
            setting = format_option("day_first", "day_first (--day-first or --month-first)")
            raise CellError(row, f"could have its day or its month first. Set {setting}")
        day_first = not exceeds_12[1]
    day, month = (pc.utf8_lpad(part, 2, "0") for part in ((first, second) if day_first else (second, first)))
    if (row := find_first_true(pc.greater(month, "12"))) is not None:
        raise CellError(
            row, f"is not a valid date with the {'day' if day_first else 'month'} first. Correct it, or check day_first"
        )
    year = pc.replace_substring_regex(pc.replace_substring_regex(year, r"^([7-9]\d)$", r"19\1"), r"^(\d\d)$", r"20\1")
    return pc.coalesce(pc.binary_join_element_wise(year, "-", month, "-", day, rest, ""), text)
