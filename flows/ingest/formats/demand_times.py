"""Reads the times of a demand trace, and determines their unit."""

import re

import numpy as np
from pydantic import TypeAdapter

from flows.errors import InputError, wrap_input_errors
from flows.ingest.formats import durations
from flows.ingest.formats.demand_columns import TIME_NAMES, Trace, parse_rate_period_s
from flows.ingest.tables.table import Table
from flows.ingest.tables.times import TimeBase, Times
from flows.settings import PositiveDuration
from simcore.arrays import Floats

_LLM_FIELDS = frozenset({"timestamp", "input_length", "output_length", "hash_ids"})
_UNITS_BY_HEADER = {
    _LLM_FIELDS: "ms",  # Mooncake
    _LLM_FIELDS | {"chat_id", "parent_chat_id", "type", "turn"}: "s",  # Qwen-Bailian
}
_SAMPLE_ROWS = 100_000
# A request log with integer times above both limits is as plausible in milliseconds as in seconds.
_SPARSE_GAP_S, _SPARSE_SPAN_S = 10, 86_400


def parse_row_interval_s(table: Table) -> float | None:
    """Return the row interval in seconds if the `unit` option is a duration, such as "5min", and otherwise None."""
    if not re.match(r"\d[\d.]* ?[a-z]", unit := table.options.unit or ""):
        return None
    with wrap_input_errors(table.path, problem=f"unit='{unit}' is not a row interval like 5min"):
        return float(TypeAdapter(PositiveDuration).validate_python(unit))


def generate_times(table: Table, interval_s: float) -> Times:
    """Return elapsed times for a trace without a time column, whose rows are `interval_s` seconds apart."""
    if column := table.find_column(*TIME_NAMES) or next(filter(table.has_dates, table.columns), None):
        problem = f"unit='{table.options.unit}' is a row interval, but '{column}' has the times. Remove unit."
        raise InputError(problem, file=table.path)
    return Times(np.arange(len(table), dtype=np.float64) * interval_s, TimeBase())


def read_trace_times(table: Table, column: str, trace: Trace) -> Times:
    """Read `column` in the unit from the `unit` option, `time_unit`, the file itself or a known header."""
    if (unit := table.options.unit) and not parse_rate_period_s(unit):
        return table.read_times(column, durations.apply_time_unit(table, column, trace, unit))
    times = table.read_times(column, trace)
    if not _is_unit_assumed(table, column, trace, times.clock) or len(_LLM_FIELDS.intersection(table.columns)) < 3:
        return times
    # LLM serving traces share their field names, but not their time unit.
    is_integral = durations.is_integral(times.seconds[:_SAMPLE_ROWS])
    unit = _UNITS_BY_HEADER.get(frozenset(table.columns))
    if unit is None or (unit == "ms" and not is_integral):
        raise durations.make_unit_error(table, column, "span", np.ptp(times.seconds), "ms" if is_integral else "s")
    return table.read_times(column, trace.model_copy(update={"time_unit": unit}))


def check_request_time_unit(table: Table, column: str, trace: Trace, sorted_s: Floats, clock: TimeBase) -> None:
    """Raise `InputError` if a request log's unitless times are implausibly sparse in seconds."""
    sample_s, span_s = sorted_s[:_SAMPLE_ROWS], sorted_s[-1] - sorted_s[0]
    if (
        span_s > _SPARSE_SPAN_S
        and not table.options.unit
        and _is_unit_assumed(table, column, trace, clock)
        and frozenset(table.columns) not in _UNITS_BY_HEADER
        and durations.is_integral(sample_s)
        and np.median(np.diff(sample_s)) >= _SPARSE_GAP_S
    ):
        raise durations.make_unit_error(table, column, "span", span_s, "ms")


def _is_unit_assumed(table: Table, column: str, trace: Trace, clock: TimeBase) -> bool:
    return not clock.is_dated and not trace.time_unit and durations.has_unitless_numbers(table, column)
