"""Reads the CPU time or the GPU time of processes, either per interval or cumulative."""

import re
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from flows.errors import InputError
from flows.ingest.formats import durations
from flows.ingest.formats.catalogue import read_names
from flows.ingest.formats.meter_columns import INTERVAL_NAMES, TIME_NAMES
from flows.ingest.formats.meter_times import read_intervals_s
from flows.ingest.formats.processes import ID_NAMES, ProcessList, check_time_bases
from flows.ingest.tables.containers import read_table
from flows.ingest.tables.option_check import check_file_options
from flows.ingest.tables.table import Table
from flows.ingest.tables.times import TimeFormat
from optim.attribution.problem import CpuTime, Floats, Ints, Processes

CpuRows = Literal["intervals", "totals"]
_MAX_ADJACENT_STEPS = 1.5  # a longer gap means that rows of zero were omitted
_NUMBER_MARKS = re.compile(r"(?<=\d)([.,]0$|[,.\s](?=\d{3}))")
_MAX_CORES = 1e9
_MAX_INTERVAL_S = 1e9


class _Resource(NamedTuple):
    """A type of processor: its label in messages, the key that sets the type of its rows, and its column names."""

    label: str
    rows_key: str
    names: tuple[str, ...]
    total_names: tuple[str, ...]


_CPU = _Resource("CPU", "cpu_rows", ("cpu_seconds", "cpu_time", "cputime", "cpu"), ("cpu_seconds_total", "cpu_total"))
# A column "gpu" usually contains a device index, so it is not among the names.
_GPU = _Resource("GPU", "gpu_rows", ("gpu_seconds", "gpu_time", "gputime"), ("gpu_seconds_total", "gpu_total"))


class CpuFormat(TimeFormat):
    """Options that resolve ambiguities in a CPU time log."""

    cpu_rows: CpuRows | None = None


def infer_process_list(path: Path, format_options: TimeFormat, *, is_gpu: bool = False) -> ProcessList:
    """Build a process list from a CPU or GPU time log alone: one process per id, alive throughout the log."""
    table, time_column, id_column, _ = _open_table(path, format_options, _GPU if is_gpu else _CPU)
    times_s, clock = table.read_times(time_column, format_options)
    ids = pd.unique(read_names(table, id_column))
    processes = Processes(ids, np.full(len(ids), times_s.min()), np.full(len(ids), times_s.max() + _MAX_INTERVAL_S))
    return ProcessList(ids, processes, clock, [], np.ones(len(ids), bool))


def _open_table(path: Path, format_options: TimeFormat, resource: _Resource) -> tuple[Table, str, str, str]:
    names = resource.names + resource.total_names
    table = read_table(path, TIME_NAMES + ID_NAMES + names, format_options)
    return table, table.require_column(*TIME_NAMES), table.require_column(*ID_NAMES), table.require_column(*names)


@check_file_options
def read_cpu(
    path: Path, format_options: TimeFormat, process_list: ProcessList, cpu_rows: CpuRows | None = None
) -> tuple[CpuTime, list[str]]:
    """Read the CPU time of the processes in `process_list`, and return it with notes.

    `cpu_rows` specifies whether values are per interval or cumulative. If it is None, that is inferred.
    """
    return _read_usage(path, format_options, process_list, cpu_rows, _CPU)


@check_file_options
def read_gpu(
    path: Path, format_options: TimeFormat, process_list: ProcessList, gpu_rows: CpuRows | None = None
) -> tuple[CpuTime, list[str]]:
    """Read the GPU time of the processes in `process_list`, as `read_cpu` reads their CPU time."""
    return _read_usage(path, format_options, process_list, gpu_rows, _GPU)


def _read_usage(
    path: Path, format_options: TimeFormat, process_list: ProcessList, row_type: CpuRows | None, resource: _Resource
) -> tuple[CpuTime, list[str]]:
    table, time_column, id_column, usage_column = _open_table(path, format_options, resource)
    times_s, clock = table.read_times(time_column, format_options)
    check_time_bases(table, time_column, clock, process_list.clock)
    usage_s = _read_usage_s(table, usage_column, resource)
    table.raise_if_invalid(usage_s < 0, usage_column, "is below zero. Correct it, or remove the row")
    process_indices = _match_processes(table, id_column, times_s, process_list)
    order = _sort_and_deduplicate(table, time_column, process_indices, times_s, usage_s)
    process_indices, start_s, usage_s = process_indices[order], times_s[order], usage_s[order]
    is_same_process = np.diff(process_indices) == 0
    interval_column = table.find_column(*INTERVAL_NAMES)
    if (
        row_type is None
        and not interval_column
        and (table.find_column(*resource.total_names) == usage_column or _is_cumulative(usage_s, is_same_process))
    ):
        row_type = "totals"
        table.notes.append(
            f"{path.name}: '{usage_column}' was read as a running total. If it is not, set {resource.rows_key}."
        )
    if row_type == "totals":
        process_indices, start_s, end_s, usage_s = _convert_totals(
            table, usage_column, order, process_indices, start_s, usage_s, resource
        )
    elif interval_column:
        end_s = start_s + read_intervals_s(table, interval_column)[order]
    else:
        end_s = _infer_end_times_s(table, start_s, is_same_process)
    return _clip_to_lifetimes(table, process_list, process_indices, start_s, end_s, usage_s, resource), table.notes


def _read_usage_s(table: Table, column: str, resource: _Resource) -> Floats:
    if re.search("%|percent|pct", column.lower()):
        raise InputError(f"The unit of '{column}' is percent. Convert it to {resource.label} seconds.", file=table.path)
    values, has_unit = durations.read_durations_s(table, column)
    if not has_unit and values.any():
        raise durations.make_unit_error(table, column, "maximum", values.max(), "s")
    return values


def _match_processes(table: Table, column: str, times_s: Floats, process_list: ProcessList) -> Ints:
    """Return each row's process index, or -1. A reused id maps to the latest process started by the row's time."""
    encoded = pc.dictionary_encode(table.data[column].combine_chunks(), null_encoding="encode")
    table.readings[column] = "text"
    logged_ids = read_names(Table(table.path, pa.table({column: encoded.dictionary})), column)
    codes, ids = pd.factorize(process_list.ids)
    row_codes = _find_id_indices(ids, logged_ids)[encoded.indices.to_numpy()]
    if (row_codes < 0).all():
        raise table.make_cell_error(
            0, column, "is not in the list of processes, nor is any other. Use the same ids in both"
        )
    if (row_codes < 0).any():
        table.record_dropped_rows((row_codes < 0).sum(), "its process is not listed")
        example = table.data[column][int(row_codes.argmin())]
        table.notes.append(
            f"{table.path.name}: rows of unlisted processes, such as '{example}', were left out: "
            f"{(row_codes < 0).sum():,}."
        )
    order = np.lexsort((process_list.processes.start_s, codes))
    positions = np.searchsorted(codes[order], np.arange(len(ids)))[row_codes]
    if len(ids) < len(codes):  # complex numbers sort by their real part, then the imaginary
        keys = codes[order] + 1j * process_list.processes.start_s[order]
        positions = np.maximum(np.searchsorted(keys, row_codes + 1j * times_s, side="right") - 1, positions)
    return np.where(row_codes < 0, -1, order[positions])


def _find_id_indices(ids: np.ndarray, logged_ids: np.ndarray) -> Ints:
    """Return the index in `ids` of each logged id, or -1. A spreadsheet may have saved ids as 1,234 or 1234.0."""
    indices = pd.Index(ids).get_indexer(logged_ids)
    if (indices >= 0).any():
        return indices
    normalized_ids, normalized_logged_ids = (
        [_NUMBER_MARKS.sub("", name) for name in names] for names in (ids, logged_ids)
    )
    return (
        pd.Index(normalized_ids).get_indexer(normalized_logged_ids)
        if len(set(normalized_ids)) == len(normalized_ids)
        else indices
    )


def _sort_and_deduplicate(
    table: Table, time_column: str, process_indices: Ints, times_s: Floats, usage_s: Floats
) -> Ints:
    """Return the rows to keep, sorted by process and then by time."""
    order = np.lexsort((times_s, process_indices))[np.count_nonzero(process_indices < 0) :]
    is_duplicate = np.r_[False, (np.diff(process_indices[order]) == 0) & (np.diff(times_s[order]) == 0)]
    if (conflicts := is_duplicate[1:] & (np.diff(usage_s[order]) != 0)).any():
        problem = "is duplicated for one process. Keep one row, or set the time zone if DST ended"
        raise table.make_cell_error(order[1:][conflicts][0], time_column, problem, "time_zone")
    table.record_duplicate_rows(is_duplicate.sum())
    return order[~is_duplicate]


def _is_cumulative(usage_s: Floats, is_same_process: np.ndarray) -> bool:
    """Return whether CPU time never decreases and often increases, unlike per-interval usage."""
    increments_s = np.diff(usage_s)[is_same_process]
    return bool((increments_s >= 0).all() and (increments_s > 0).sum() >= max(5, 0.02 * len(increments_s)))


def _convert_totals(
    table: Table, column: str, rows: Ints, process_indices: Ints, times_s: Floats, total_s: Floats, resource: _Resource
) -> tuple[Ints, Floats, Floats, Floats]:
    is_same_process, used_s = np.diff(process_indices) == 0, np.diff(total_s)
    if (decreased := is_same_process & (used_s < 0)).any():
        raise table.make_cell_error(
            rows[1:][decreased][0],
            column,
            f"is less than the process's previous total. Correct it, or set {resource.rows_key}",
        )
    return (
        process_indices[1:][is_same_process],
        times_s[:-1][is_same_process],
        times_s[1:][is_same_process],
        used_s[is_same_process],
    )


def _infer_end_times_s(table: Table, start_s: Floats, is_same_process: np.ndarray) -> Floats:
    """End each row at the next row of its process, or after the typical step."""
    if not is_same_process.any():
        raise InputError(
            "No process has two rows, so the interval is unknown. Add a column 'interval_s'.", file=table.path
        )
    spacing_s = np.r_[np.where(is_same_process, np.diff(start_s), np.inf), np.inf]
    step_s = np.quantile(spacing_s[:-1][is_same_process], 0.25, method="lower")
    return start_s + np.where(spacing_s <= _MAX_ADJACENT_STEPS * step_s, spacing_s, step_s)


def _clip_to_lifetimes(
    table: Table,
    process_list: ProcessList,
    process_indices: Ints,
    start_s: Floats,
    end_s: Floats,
    usage_s: Floats,
    resource: _Resource,
) -> CpuTime:
    start_s = np.maximum(start_s, process_list.processes.start_s[process_indices])
    end_s = np.minimum(end_s, process_list.processes.end_s[process_indices])
    inside = end_s > start_s
    if not usage_s[inside].any():
        raise InputError(
            f"No process uses {resource.label} time during its lifetime. Check the times, or omit the file.",
            file=table.path,
        )
    if (usage_s > _MAX_CORES * np.maximum(end_s - start_s, 1)).any():
        raise InputError(
            f"{usage_s.max():g} is too large for {resource.label} seconds. Give the unit in the header.",
            file=table.path,
        )
    if outside_s := usage_s[~inside].sum():
        table.notes.append(
            f"{table.path.name}: {outside_s:,.1f} {resource.label} seconds outside their process's life were left out."
        )
    kept = inside & (usage_s > 0)
    return CpuTime(process_indices[kept], start_s[kept], end_s[kept], usage_s[kept])
