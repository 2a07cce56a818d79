"""Reads numeric covariates, events and holidays."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from flows.errors import InputError
from flows.ingest.formats.demand_columns import ROW_NUMBER_NAMES, SERIES_NAMES, read_gauge_values, read_series_labels
from flows.ingest.formats.schedule import Schedule, build_schedule
from flows.ingest.formats.schedule_times import END_NAMES, TIME_NAMES, find_time_column, read_ends, read_starts
from flows.ingest.tables.containers import read_table
from flows.ingest.tables.option_check import check_file_options, reject_unit
from flows.ingest.tables.table import Table
from flows.ingest.tables.times import TimeFormat
from joulery_values.units import DAY_S
from simcore.arrays import Floats

MAX_COVARIATES = 32
_EVENT_NAMES = ("name", "event", "type")


class Events(NamedTuple):
    """The intervals of an events file.

    Attributes:
        schedule: The path, time base and notes. Its times are the rows' starts, and its values their ends, in seconds.
        names: The name of each row.
    """

    schedule: Schedule
    names: NDArray[np.object_]


@check_file_options
def read_covariates(path: Path, time_format: TimeFormat) -> dict[str, Schedule]:
    """Read each numeric column of a table as a covariate, or only the columns of the role `value`.

    Args:
        path: A table with a time column. A series column splits each value column by its labels.
        time_format: The defaults for ambiguous times and numbers.

    Returns:
        The rows that have a value, by covariate name.

    Raises:
        InputError: If the table is invalid, or has no covariate or more than `MAX_COVARIATES`.
    """
    reject_unit(path)
    table = read_table(path, [*TIME_NAMES, *SERIES_NAMES, "value"], time_format)
    time_column = find_time_column(table)
    table.roles[time_column] = "time"
    starts = read_starts(table, time_column, time_format)
    series_column = table.find_column(*SERIES_NAMES)
    codes, labels = read_series_labels(table, [series_column]) if series_column else (np.zeros(len(table), int), [""])
    columns = table.get_role_columns("value") or _find_numeric_columns(table)
    if not columns:
        raise InputError(f"There is no numeric column among {table.format_columns()}. Add one.", file=path)
    _check_count(table, len(columns) * len(labels), "Select some with the role 'value', as in a+b, or with where")
    covariates = {}
    for column in columns:
        table.roles[column] = "covariate"
        values = read_gauge_values(table, column)
        header = path.name.partition(".")[0] if column in ("value", "2") and len(columns) == 1 else column
        for code, label in enumerate(labels):
            name = label if label and len(columns) == 1 else f"{label} {header}".strip()
            selected = np.where(codes == code, values, np.nan)
            covariates[name] = build_schedule(table, time_column, starts, selected, f"values of '{name}'")
            if len(covariates[name].times_s) < 2:
                raise InputError(f"'{name}' has fewer than two values. Add rows, or remove it.", file=path)
    return covariates


@check_file_options
def read_events(path: Path, time_format: TimeFormat) -> Events:
    """Read `start,end[,name]`. The end is exclusive, and a row without a name is named "event".

    Raises:
        InputError: If the table is invalid, an event has no positive duration, or there are too many names.
    """
    reject_unit(path)
    table = read_table(path, [*TIME_NAMES, *END_NAMES, *_EVENT_NAMES], time_format)
    start_column = find_time_column(table)
    starts = read_starts(table, start_column, time_format)
    if not (ends := read_ends(table, start_column, starts.seconds, time_format)):
        raise InputError(f"There is no column 'end' among {table.format_columns()}. Add it.", file=path)
    end_column, ends_s = ends
    problem = "is not after the event's start. The end is exclusive, so a one-day event ends on the next day"
    table.raise_if_invalid(~(ends_s > starts.seconds), end_column, problem)
    name_column = table.find_column(*_EVENT_NAMES)
    names = table.read_text(name_column) if name_column else np.full(len(table), "", object)
    names = np.where(names == "", "event", names)
    _check_count(table, len(set(names)), "Give events of one type the same name")
    return Events(Schedule(path, starts.seconds, ends_s, starts.clock, table.notes), names)


@check_file_options
def read_holidays(path: Path, time_format: TimeFormat) -> Floats:
    """Read a column of dates, with or without a header, as days since 1970.

    Raises:
        InputError: If the table is invalid, or a cell is not a date.
    """
    reject_unit(path)
    table = read_table(path, ["date", *TIME_NAMES], time_format)
    column = "1" if table.columns[0] == "1" else table.require_time_column("date", *TIME_NAMES)
    seconds, clock = table.read_times(column, time_format.model_copy(update={"time_zone": None}))
    if clock.offset_s is not None:  # the offset is the first row's, and DST moves another row's midnight by an hour
        seconds = np.round((seconds + clock.offset_s) / DAY_S) * DAY_S
    table.raise_if_invalid(
        (seconds % DAY_S != 0) | (not clock.is_dated), column, "is not a date. Write it like 2027-12-25"
    )
    return seconds / DAY_S


def _find_numeric_columns(table: Table) -> list[str]:
    """Return the numeric columns without a role. A note names the others, whose numbers may only start later."""
    used_names = (*table.readings, *table.roles, *ROW_NUMBER_NAMES, *END_NAMES)
    candidates = [column for column in table.columns if column not in used_names]
    numeric = [column for column in candidates if table.is_numeric(column)]
    if names := ", ".join(repr(column) for column in candidates if column not in numeric):
        table.add_note(f"columns that do not start with numbers are not covariates, unless they have a role: {names}")
    return numeric


def _check_count(table: Table, count: int, hint: str) -> None:
    if count > MAX_COVARIATES:
        raise InputError(f"The file has {count:,} covariates; the limit is {MAX_COVARIATES}. {hint}.", file=table.path)
