"""Infers the column roles of a demand trace, and whether its rows are counts or individual requests."""

import re
from datetime import datetime, timedelta
from typing import Annotated, ClassVar, Literal, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pydantic import BeforeValidator

from flows.errors import InputError, format_setting
from flows.ingest.prometheus.query import SeriesPath
from flows.ingest.tables import units
from flows.ingest.tables.containers import ACCESS_LOG
from flows.ingest.tables.table import Table
from flows.ingest.tables.times import TimeFormat
from flows.settings import PositiveDuration, ensure_list

TIME_NAMES = (
    "time",
    "timestamp",
    "datetime",
    "date_time",
    "period",
    "ts",
    "ds",
    "date",
    "arrival",
    "arrival_time",
    "t",
)
COUNT_NAMES = (
    "count",
    "counts",
    "requests",
    "request_count",
    "jobs",
    "arrivals",
    "hits",
    "demand",
    "value",
    "load",
    "y",
)
RATE_NAMES = ("rate", "rps", "qps", "requests_per_second", "requests_per_s", "jobs_per_s")
SERIES_NAMES = ("series", "service", "unique_id")
NAMES = TIME_NAMES + COUNT_NAMES + RATE_NAMES + SERIES_NAMES

_RATE_PERIOD = re.compile(r"(?:/|\bper )\s*([1-9]\d{0,3})? ?(ms|s|sec|second|m|min|minute|h|hr|hour|d|day)s?\b")
ROW_NUMBER_NAMES = ("index", "Unnamed: 0", "__index_level_0__")  # as pandas names them
_PERIODS_S = {"ms": 1e-3, "s": 1.0, "m": 60.0, "h": 3600.0, "d": 86400.0}
_COUNT_UNIT = re.compile(r"(%|req\w*|jobs?|hits?|calls?|quer\w+|ops|c|[rqt]ps|rpm)?( ?/ ?\w+)?")
_GAUGE_NAME = re.compile(r"\b(power|watts?|prices?|carbon|intensity|solar|temperature|util|utili[sz]ation)\b")

RowType = Literal["counts", "rates", "totals", "requests", "gauges"]


def _parse_time_setting(value: object) -> object:
    if isinstance(value, timedelta):
        return value.total_seconds()
    if not isinstance(value, str):
        return value
    try:
        return float(value)
    except ValueError:
        return datetime.fromisoformat(value)


class TraceFormat(TimeFormat):
    """How to read a demand trace."""

    accepts_gauges: ClassVar[bool] = False  # only a forecast does; a workload serves counts

    step: PositiveDuration | None = None
    until: Annotated[float | datetime | None, BeforeValidator(_parse_time_setting)] = None
    rows: RowType | None = None
    time_column: str | None = None
    value_column: Annotated[tuple[str, ...], BeforeValidator(ensure_list)] = ()
    series_column: str | None = None


class Trace(TraceFormat):
    """A demand trace and its format options."""

    demand: SeriesPath


class TraceColumns(NamedTuple):
    """The row type of a trace, its value columns and its series columns."""

    row_type: RowType
    values: list[str]
    series: list[str]
    is_inferred: bool = False  # the setting `rows` is unset
    is_summed: bool = False  # the value columns are added into one series


def find_time_column(table: Table, trace: Trace) -> str:
    """Return the configured or inferred time column."""
    if table.get_role_columns(*TIME_NAMES):
        return table.require_time_column(*TIME_NAMES)
    if trace.time_column:
        return table.require_column(trace.time_column)
    has_time_name = any(re.search("time|date", name.lower()) for name in table.columns)
    if "1" in table.columns[:1] and not has_time_name:
        return table.find_column(*TIME_NAMES) or "1"
    date_columns = [*filter(table.has_dates, table.columns)] if not table.find_column(*TIME_NAMES) else None
    if date_columns is not None and len(date_columns) != 1 and not has_time_name:
        raise _make_time_column_error(table, date_columns)
    time = table.require_time_column(*TIME_NAMES, setting="time_column")
    if (date := table.find_column("date")) not in (None, time) and table.is_numeric(time):
        raise InputError(
            f"Both '{date}' and '{time}' could be the time column. Specify one as time_column or the role 'time'.",
            file=table.path,
            setting="time_column",
            fix={"columns": {"time": date}},
        )
    return time


def _make_time_column_error(table: Table, date_columns: list[str]) -> InputError:
    numbers = (
        pd.to_numeric(table.head[name].to_pandas(), errors="coerce").rename(name)
        for name in filter(table.is_numeric, table.columns)
    )
    candidates = date_columns or [
        str(values.name) for values in numbers if values.is_monotonic_increasing and values.nunique() > 1
    ]
    return InputError(
        f"There is no column 'time' among {table.format_columns()}. Specify it as time_column or the role 'time'. If "
        "the rows are consecutive steps without times, set unit to their interval, such as 5min.",
        file=table.path,
        setting="time_column",
        fix={"columns": {"time": candidates[0]}} if candidates else {"unit": "INTERVAL"},
    )


def find_series_columns(table: Table, trace: Trace, time_column: str) -> list[str]:
    """Return the configured or inferred columns that together name each row's series; empty if there are none."""
    if not (columns := table.get_role_columns(*SERIES_NAMES)):
        column = table.require_column(trace.series_column) if trace.series_column else table.find_column(*SERIES_NAMES)
        columns = [column] if column else []
    if time_column in columns:
        raise InputError(
            f"'{time_column}' cannot be both the time column and the series column. Select another.",
            file=table.path,
            setting="series_column",
        )
    return columns


def read_series_labels(table: Table, columns: list[str]) -> tuple[NDArray[np.integer], NDArray[np.object_]]:
    """Return each row's series code, and the series names, in which slashes join the labels of several `columns`."""
    codes: NDArray[np.integer]
    codes, names = _read_label_column(table, columns[0])
    for column in columns[1:]:
        label_codes, labels = _read_label_column(table, column)
        codes, pairs = pd.factorize(codes.astype(np.int64) * len(labels) + label_codes)
        names = names[pairs // len(labels)] + "/" + labels[pairs % len(labels)]
    if len(set(names)) < len(names):
        raise InputError(
            f"The labels of {columns} join to duplicate series names. Remove their slashes.", file=table.path
        )
    return codes, names


def _read_label_column(table: Table, column: str) -> tuple[NDArray[np.int32], NDArray[np.object_]]:
    table.roles[column] = "series"
    codes, labels = table.read_labels(column)
    if "" in labels:
        table.raise_if_invalid((labels == "")[codes], column, "names no series. Fill it in, or remove the row")
    return codes, labels


def find_value_columns(table: Table, trace: Trace, series: list[str], seconds: NDArray[np.float64]) -> TraceColumns:
    """Determine the value columns and the row type from the settings, the headers and the spacing of `seconds`."""
    role_columns = table.get_role_columns("value", *COUNT_NAMES) or table.get_role_columns(*RATE_NAMES)
    if trace.rows == "gauges" and not trace.accepts_gauges:
        raise InputError(
            "rows is gauges, which only `joulery forecast` reads. Set it to counts, rates, totals or requests.",
            file=table.path,
            setting="rows",
        )
    if trace.rows == "requests" or table.container == ACCESS_LOG:
        return TraceColumns("requests", [], series)
    configured = role_columns or [table.require_column(name) for name in trace.value_column]
    values = configured or [*filter(None, [table.find_column(*COUNT_NAMES, *RATE_NAMES)])]
    # A first column with no name is a row number, unless it holds the time.
    numeric = [
        column for column in table.columns if column not in (*table.readings, *series, "1") and table.is_numeric(column)
    ]
    numeric = [column for column in numeric if column not in ROW_NUMBER_NAMES] or numeric
    if values and not configured and (unused := [column for column in numeric if column not in values]):
        table.add_note(f"the demand is '{values[0]}', not '{unused[0]}'; value_column changes that")
    if not values:
        values = numeric
        series_count = len(read_series_labels(table, series)[1]) if series else 1
        is_row_type_known = (
            trace.rows or parse_rate_period_s(table.options.unit or "") or _are_gauges(table, trace, values)
        )
        if not is_row_type_known and _are_requests(table, seconds, values, series_count):
            return TraceColumns("requests", [], series)
        if len(values) != 1:
            raise InputError(
                f"The demand column is ambiguous among {table.format_columns()}. Specify it as the role 'value', or "
                "list one column for each series in value_column.",
                file=table.path,
                setting="value_column",
                fix={"columns": {"value": values[0] if values else "NAME"}},
            )
    are_rates = all(infer_rate_period_s(table, column) for column in values)
    if not trace.rows and not are_rates and any(infer_rate_period_s(table, column) for column in values):
        raise InputError(
            f"The columns {values} mix rates and counts. Select columns of one type.",
            file=table.path,
            setting="value_column",
        )
    row_type = trace.rows or ("rates" if are_rates else "gauges" if _are_gauges(table, trace, values) else "counts")
    table.roles.update(dict.fromkeys(values, row_type))
    return TraceColumns(row_type, values, series, is_inferred=not trace.rows, is_summed=len(role_columns) > 1)


def _are_gauges(table: Table, trace: Trace, columns: list[str]) -> bool:
    """Return whether each column's unit or name is that of a power, price, intensity or other instantaneous value."""

    def is_gauge(column: str) -> bool:
        if si_unit := units.get_si_unit(table.get_header_unit(column) or table.get_cell_unit(column)):
            return si_unit == "W"
        words = units.separate_words(column).lower()
        return bool(_GAUGE_NAME.search(words)) and not re.search(r"\b(count|requests|jobs|hits)\b", words)

    return trace.accepts_gauges and bool(columns) and all(map(is_gauge, columns))


def read_gauge_values(table: Table, column: str) -> NDArray[np.float64]:
    """Read a column of signed values in its header's unit, or else in its first cell's. An empty cell is NaN."""
    expected_unit = table.get_header_unit(column) or table.get_cell_unit(column)

    def get_factor(cell_unit: str) -> float:
        if cell_unit in ("", expected_unit):
            return 1.0
        if not (si_unit := units.get_si_unit(expected_unit)):
            raise ValueError(f"its unit is '{cell_unit}'. Write a plain number")
        return units.get_si_factor(cell_unit, si_unit) / units.get_si_factor(expected_unit, si_unit)

    values = table.read_numbers(column, get_factor, allow_missing=True)
    table.reject_fill_values(values, column)
    return values


def read_values(table: Table, column: str) -> NDArray[np.float64]:
    """Read a demand column. A cell may have a count unit, as in "1.2k req/s", if it equals the first cell's."""
    _, first_unit = units.split_multiplier(table.get_cell_unit(column))

    def get_multiplier(cell_unit: str) -> float:
        multiplier, unit = units.split_multiplier(cell_unit)
        if unit not in ("", "%", table.get_header_unit(column)) and not (
            unit == first_unit and _COUNT_UNIT.fullmatch(unit.lower())
        ):
            raise ValueError(f"its unit is '{cell_unit}'. Write a plain number")
        return multiplier

    values = table.read_numbers(column, get_multiplier, allow_missing=True)
    table.reject_fill_values(values, column)
    problem = "is below zero. Correct it, or leave it empty; to forecast a signed series, set rows to gauges"
    table.raise_if_invalid(values < 0, column, problem)
    return values


def infer_rate_period_s(table: Table, column: str) -> float | None:
    """Return the period of a rate column in seconds, or None if the options, header and cells indicate no rate."""
    name = re.sub(r"\{.*\}|\b(GET|POST|PUT|DELETE) /\S*", "", column)  # labels and paths, in which /day is no unit
    return (
        parse_rate_period_s(table.options.unit or "")
        or parse_rate_period_s(f"{name} {table.get_header_unit(column)} {table.get_cell_unit(column)}")
        or (1.0 if column in table.get_role_columns(*RATE_NAMES) else None)
    )


def parse_rate_period_s(text: str) -> float | None:
    """Return the period in seconds of a rate like "req/min" in `text`, or None if there is none."""
    header = text.lower().replace("_", " ")
    if match := _RATE_PERIOD.search(header):
        return int(match[1] or 1) * _PERIODS_S.get(match[2], _PERIODS_S[match[2][0]])
    if re.search(r"\brpm\b|rate\(.*\) ?\* ?60\b", header):
        return 60.0
    return 1.0 if re.search(r"\b(i?rate(\d+[smh])?|k?[rqt]ps)\b", header) else None


def _are_requests(table: Table, seconds: NDArray[np.float64], numeric: list[str], series_count: int) -> bool:
    """Classify rows by their spacing: counts are evenly spaced, and individual requests are not."""
    unique_times_s, rows_per_time = np.unique(seconds[:100_000], return_counts=True)
    gaps = np.diff(unique_times_s)
    is_regular = not len(gaps) or np.mean(abs(gaps / np.median(gaps) - 1) < 0.2) > 0.6
    has_constant_count = np.mean(rows_per_time == np.median(rows_per_time)) > 0.6
    # Few rows on a coarse grid may be counts with zeros omitted, or split by a label.
    is_sparse = (
        bool(numeric)
        and len(gaps) > 0
        and gaps.min() >= 5
        and np.median(rows_per_time) <= 10 * series_count
        and not (gaps % gaps.min()).any()
    )
    if len(gaps) >= 10 and not (is_regular and has_constant_count) and not is_sparse:
        return True
    if (
        numeric
        and is_regular
        and has_constant_count
        and (np.median(rows_per_time) <= series_count or len(numeric) == 1)
    ):
        return False
    raise InputError(
        f"A row could be one request or a count. For counts, add their column or set {format_setting('value_column')}; "
        f"for requests, set {format_setting('rows')} to requests.",
        file=table.path,
        setting="rows",
        fix={"columns": {"value": numeric[0]}} if numeric else None,
    )
