"""Reads the lifetimes of processes or jobs."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from flows.errors import InputError
from flows.ingest.files import read_bytes, read_prefix
from flows.ingest.formats import durations, processes_nextflow
from flows.ingest.formats.catalogue import PROGRAM_NAMES, read_names
from flows.ingest.job_rows import split_lines
from flows.ingest.slurm.sacct_layout import parse_sacct_layout
from flows.ingest.tables.containers import read_table
from flows.ingest.tables.option_check import check_file_options
from flows.ingest.tables.table import Table
from flows.ingest.tables.times import TimeBase, TimeFormat, Times, infer_epoch_unit
from optim.attribution.problem import Processes
from simcore.arrays import Bools, Floats, Strings

ID_NAMES = ("process", "pid", "process_id", "job", "job_id", "jobid", "jobidraw", "task", "container", "id", "task_id")
_START_NAMES = ("start", "start_time", "starttime", "started", "begin")
_END_NAMES = ("end", "end_time", "endtime", "ended", "stop", "finish", "finished", "complete")
_DURATION_NAMES = ("duration", "runtime", "elapsedraw", "elapsed")
_MAX_UNITLESS_DURATION_S = 3600  # a longer median needs a unit, unless the starts span as long
_SACCT = re.compile(rb"[^\n,;\t]*\bJobID")


class ProcessList(NamedTuple):
    """The processes of a file.

    Attributes:
        ids: The id of each process. An id may be reused after its process ends.
        running: The mask of processes without a recorded end, whose `end_s` is a placeholder.
    """

    ids: Strings
    processes: Processes
    clock: TimeBase
    notes: list[str]
    running: Bools


@check_file_options
def read_processes(path: Path, format_options: TimeFormat, clock: TimeBase | None, until_s: float) -> ProcessList:
    """Read process lifetimes from a table, sacct output or a Nextflow trace.

    Args:
        path: The file.
        format_options: Options for ambiguous times and numbers.
        clock: The meter's time base, if there is a meter.
        until_s: The end time of processes without a recorded end.
    """
    table = _try_parse_sacct(path) or read_table(
        path, ID_NAMES + PROGRAM_NAMES + _START_NAMES + _END_NAMES, format_options
    )
    id_column, ids, programs = _read_identities(table)
    start_column, (start_s, file_clock), end_s = _read_lifetimes(table, format_options)
    check_time_bases(table, start_column, file_clock, clock or file_clock)
    rows = pd.DataFrame({"id": ids, "program": programs, "start_s": start_s, "end_s": end_s})
    rows = _drop_rows(table, rows, rows["start_s"].isna(), "rows with no start")
    rows = _drop_rows(table, rows, _is_step(rows["id"]) & id_column.lower().startswith("job"), "steps of listed jobs")
    rows = _drop_rows(table, rows, rows.duplicated(), "rows that repeat another")
    if (running := rows["end_s"].isna().to_numpy()).any():
        table.notes.append(f"{path.name}: processes with no end were taken to outlast the meter: {running.sum():,}.")
    rows["end_s"] = rows["end_s"].fillna(rows["start_s"].clip(lower=until_s))
    if id_column != table.find_column(*PROGRAM_NAMES):
        _reject_overlaps(table, id_column, rows)
    processes = Processes(rows["program"].to_numpy(object), rows["start_s"], rows["end_s"])
    return ProcessList(rows["id"].to_numpy(object), processes, file_clock, table.notes, running)


def _read_identities(table: Table) -> tuple[str, Strings, Strings]:
    """Return the id column, and each row's id and program."""
    is_nextflow = processes_nextflow.is_nextflow_trace(table.columns)
    program_column = table.find_column(*PROGRAM_NAMES)
    if is_nextflow and not table.get_role_columns(*ID_NAMES):
        id_column = "task_id"
        table.roles[id_column] = "process"
    elif not (id_column := table.find_column(*ID_NAMES) or program_column or ""):
        candidates = [name for name in table.columns if not table.is_numeric(name) and not table.has_dates(name)]
        raise InputError(
            f"There is no column 'process' among {table.format_columns()}. Add it, or specify its name.",
            file=table.path,
            fix={"columns": {"process": candidates[0] if candidates else "NAME"}},
        )
    ids = read_names(table, id_column)
    table.raise_if_invalid(ids == "", id_column, "names no process. Fill it in, or remove the row")
    if is_nextflow and not table.get_role_columns(*PROGRAM_NAMES):
        programs = processes_nextflow.read_programs(table)
    else:
        programs = read_names(table, program_column) if program_column else np.full(len(ids), "", object)
    if (programs == "").any():
        table.add_note("each process that names no program counts as a program of its own")
    return id_column, ids, np.where(programs == "", ids, programs)


def _read_lifetimes(table: Table, format_options: TimeFormat) -> tuple[str, Times, Floats]:
    """Return the start column, the starts, and the ends in seconds, which are NaN for running processes."""
    is_nextflow, unit = processes_nextflow.is_nextflow_trace(table.columns), table.options.unit
    has_start = table.find_column(*_START_NAMES) is not None
    if is_nextflow and not has_start and (lifetimes := processes_nextflow.derive_lifetimes(table, format_options)):
        return lifetimes
    start_column, duration_column = table.require_column(*_START_NAMES), _find_duration_column(table, is_nextflow)
    starts = _read_start_times(table, start_column, format_options, has_durations=duration_column is not None)
    column = duration_column or _require_end_column(table, starts)
    if duration_column is None:
        end_s = _read_end_times_s(table, column, format_options, starts.clock)
    elif is_nextflow and not unit:
        end_s = starts.seconds + processes_nextflow.read_durations_s(table, column)
    else:
        end_s = starts.seconds + _read_durations_s(table, column, start_column, starts, format_options)
    problem = "ends the process before its start. Correct it, or remove the row"
    table.raise_if_invalid(end_s < starts.seconds, column, problem)
    return start_column, starts, end_s


def _find_duration_column(table: Table, is_nextflow: bool) -> str | None:
    """Return the duration column if the user named it, or if there is no end column."""
    if not table.get_role_columns(*_DURATION_NAMES):
        if table.find_column(*_END_NAMES):
            return None
        if is_nextflow and "realtime" in table.columns:
            return "realtime"  # Nextflow's `duration` includes the queue wait
    return table.find_column(*_DURATION_NAMES)


def _require_end_column(table: Table, starts: Times) -> str:
    """Return the end column. The error suggests a role only if dated starts tell ends from durations."""
    if column := table.find_column(*_END_NAMES):
        return column
    unused = [name for name in table.columns if name not in (*table.roles, *table.readings)]
    suggestion = {"end": "NAME"}
    if dated := [*filter(table.has_dates, unused)]:
        suggestion = {"end": dated[0]}
    elif starts.clock.is_dated and len(numeric := [*filter(table.is_numeric, unused)]) == 1:
        are_epoch_times = table.read_times(numeric[0], allow_missing=True).clock.is_dated
        suggestion = {"end" if are_epoch_times else "duration": numeric[0]}
    raise InputError(
        f"There is no column 'end' or 'duration' among {table.format_columns()}. Add one, or specify its name.",
        file=table.path,
        fix={"columns": suggestion},
    )


def _read_start_times(table: Table, column: str, format_options: TimeFormat, has_durations: bool) -> Times:
    """Read the starts. If `has_durations`, the `unit` option applies only to elapsed times that have no unit."""
    unit = table.options.unit
    if (
        unit
        and has_durations
        and (
            format_options.time_unit
            or not durations.has_unitless_numbers(table, column)
            or table.read_times(column, format_options, allow_missing=True).clock.is_dated
        )
    ):
        unit = None
    if unit:
        format_options = durations.apply_time_unit(table, column, format_options, unit)
    starts = table.read_times(column, format_options, allow_missing=True)
    if np.isnan(starts.seconds).all():
        raise table.make_cell_error(0, column, "is not a time, and no other row has a start. Fill them in")
    return starts


def _read_durations_s(
    table: Table, column: str, start_column: str, starts: Times, format_options: TimeFormat
) -> Floats:
    """Read durations. Without a unit, they are seconds only if the starts are numbers of seconds too."""
    values, has_unit = durations.read_durations_s(table, column, allow_missing=True)
    if has_unit or column.lower() == "elapsedraw" or not np.nan_to_num(values).any():
        return values
    median, start_unit = float(np.nanmedian(values)), None
    if table.is_numeric(start_column):
        stated_unit = (
            format_options.time_unit or table.get_header_unit(start_column) or table.get_cell_unit(start_column)
        )
        start_unit = stated_unit or infer_epoch_unit(table.read_numbers(start_column, allow_missing=True))
    span_s = np.nanmax(starts.seconds) - np.nanmin(starts.seconds)
    is_plausible = not starts.clock.is_dated or median <= max(_MAX_UNITLESS_DURATION_S, span_s)
    if start_unit == "s" and is_plausible:
        return values
    suggested_unit = start_unit if start_unit in ("ns", "us", "ms", "min", "h") else "s" if is_plausible else "ms"
    raise durations.make_unit_error(table, column, "median", median, suggested_unit)


def _try_parse_sacct(path: Path) -> Table | None:
    """Parse sacct's layouts, in which a job name may contain a pipe or a quote. Return None for other files."""
    if not _SACCT.match(read_prefix(path)):
        return None
    lines = split_lines(path, read_bytes(path))
    if (table := parse_sacct_layout(path, lines, lines[:2].to_pylist())) is not None:
        table.select_rows()
    return table


def check_time_bases(table: Table, column: str, actual: TimeBase, expected: TimeBase) -> None:
    """Raise `InputError` if one time base has dates and the other has elapsed times."""
    if actual.is_dated != expected.is_dated:
        actual_type, expected_type = ("dates", "elapsed time") if actual.is_dated else ("elapsed time", "dates")
        raise InputError(
            f"The column contains {actual_type}, but the other times are {expected_type}. Use one type.",
            file=table.path,
            location=f"column '{column}'",
        )


def _read_end_times_s(table: Table, column: str, format_options: TimeFormat, clock: TimeBase) -> Floats:
    if not (table.read_text(column) != "").any():
        return np.full(len(table), np.nan)
    if table.options.unit:
        format_options = durations.apply_time_unit(table, column, format_options, table.options.unit)
    end_s, end_clock = table.read_times(column, format_options, allow_missing=True)
    if not np.isnan(end_s).all():
        check_time_bases(table, column, end_clock, clock)
    return end_s


def _is_step(ids: pd.Series) -> pd.Series:
    """Mask Slurm steps like 123.batch and 123.0 whose job 123 is listed. Slurm truncates a long id with a +."""
    job = ids.str.extract(r"^(\d+(?:[_+]\d+)?)\.(?:batch|extern|interactive|\d+|\w*\+)$", expand=False)
    return job.isin(ids)


def _drop_rows(table: Table, rows: pd.DataFrame, mask: pd.Series, description: str) -> pd.DataFrame:
    if mask.any():
        table.record_dropped_rows(mask.sum(), description)
        table.notes.append(f"{table.path.name}: {description} were left out: {mask.sum():,}.")
    return rows[~mask]


def _reject_overlaps(table: Table, column: str, rows: pd.DataFrame) -> None:
    rows = rows.sort_values(["start_s", "end_s"])
    overlaps = rows["start_s"] < rows.groupby("id", sort=False)["end_s"].shift()
    if overlaps.any():
        problem = "has overlapping lifetimes. Give each process a unique id, or remove the row"
        raise table.make_cell_error(int(overlaps.idxmax()), column, problem)
