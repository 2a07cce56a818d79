"""Reads a demand trace, of counts or of single requests, onto a regular grid."""

import numpy as np

from flows.errors import InputError
from flows.ingest.formats import demand_times
from flows.ingest.formats.demand_columns import (
    NAMES,
    Trace,
    find_series_columns,
    find_time_column,
    find_value_columns,
)
from flows.ingest.formats.demand_grid import Demand
from flows.ingest.formats.demand_requests import RequestRows
from flows.ingest.formats.demand_values import ValueRows
from flows.ingest.tables.containers import read_table
from flows.ingest.tables.option_check import check_file_options


@check_file_options
def read_demand(trace: Trace) -> Demand:
    """Read a trace of counts, rates, counter totals or individual requests onto a regular grid.

    Raises:
        InputError: The trace is invalid or ambiguous, or exceeds `MAX_SERIES` or `MAX_STEPS`.
    """
    configured_names = [*trace.value_column, *filter(None, [trace.time_column, trace.series_column])]
    table = read_table(trace.demand, [*NAMES, *configured_names], trace)
    if interval_s := demand_times.parse_row_interval_s(table):
        time_column, series_columns = "", find_series_columns(table, trace, "")
        if series_columns:
            raise InputError(
                f"A trace with the series column '{series_columns[0]}' needs a time column.", file=trace.demand
            )
        seconds, clock = demand_times.generate_times(table, interval_s)
    else:
        time_column = find_time_column(table, trace)
        table.roles[time_column] = "time"
        series_columns = find_series_columns(table, trace, time_column)
        table.preload_columns(time_column, *series_columns[:1])
        seconds, clock = demand_times.read_trace_times(table, time_column, trace)
    columns = find_value_columns(table, trace, series_columns, seconds)
    try:
        until_s = np.inf if trace.until is None else clock.convert_to_seconds(trace.until)
    except ValueError as error:
        raise InputError(f"until={trace.until} is invalid: {error}.", file=trace.demand, setting="until") from error
    sorted_s = np.sort(seconds) if (seconds[1:] < seconds[:-1]).any() else seconds
    if sorted_s is not seconds and not columns.series:
        table.add_note("the rows were put in order of time")
    kept_count = int(np.searchsorted(sorted_s, until_s))
    if kept_count < 2:
        hint = "Set until to a later time" if trace.until is not None and len(seconds) > 1 else "Export a longer period"
        raise InputError(f"At least two rows are required, but {kept_count} can be used. {hint}.", file=trace.demand)
    table.record_dropped_rows(len(seconds) - kept_count, "it is not before until")
    row_class: type[RequestRows | ValueRows] = RequestRows if columns.row_type == "requests" else ValueRows
    rows = row_class(
        table, time_column, columns, None if sorted_s is seconds else seconds, sorted_s[:kept_count], clock
    )
    if time_column:
        rows.reject_outliers()
    if isinstance(rows, ValueRows):
        return rows.resample_values(trace.step)
    if time_column:
        demand_times.check_request_time_unit(table, time_column, trace, sorted_s, clock)
    return rows.bin_requests(trace.step, until_s)
