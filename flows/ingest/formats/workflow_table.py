"""Reads a workflow from a table: `task,runtime_s,parents`, and perhaps `cores` and `output_bytes`."""

import math
import re
from collections.abc import Container
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from flows.ingest.formats.durations import read_durations_s
from flows.ingest.formats.workflow_tasks import Task, check_size
from flows.ingest.tables.cells import NumberFormat
from flows.ingest.tables.containers import read_table
from flows.ingest.tables.table import Table

_TASK = ("task", "task_id", "id", "job", "job_id", "name", "task_name")
_RUNTIME = ("runtime", "runtime_s", "run_time", "duration", "seconds")
_PARENTS = ("parents", "parent", "depends_on", "dependencies", "predecessors", "after")
_CORES = ("cores", "cpus", "core_count")
_OUTPUT = ("output_bytes", "size_bytes", "bytes")
_NO_PARENTS = {"", "-", "none", "null", "na", "n/a", "nan", "#n/a"}


def read_task_table(path: Path, format_options: NumberFormat | None = None) -> tuple[list[Task], list[str]]:
    """Return the tasks of a table with one row per task, and notes."""
    table = read_table(path, _TASK + _RUNTIME + _PARENTS, format_options)
    check_size(path, len(table))
    columns = [table.require_column(*names) for names in (_TASK, _RUNTIME, _PARENTS)]
    task_column, runtime_column, parent_column = columns
    names = table.read_text(task_column)
    table.raise_if_invalid(names == "", task_column, "names no task. Fill it in, or remove the row")
    is_duplicate = _find_duplicate_rows(table, names)
    table.raise_if_invalid(
        pd.Index(names).duplicated() & ~is_duplicate, task_column, "is duplicated. List a task's parents in one row"
    )
    known = set(names)
    parents = [_parse_parents(cell, known) for cell in table.read_text(parent_column)]
    check_size(path, edge_count=sum(map(len, parents)))
    for row, parent_names in enumerate(parents):
        if not known.issuperset(parent_names):
            unknown = next(name for name in parent_names if name not in known)
            raise table.make_cell_error(
                row, parent_column, f"names {unknown!r}, which is not a task. Add it, or correct the name"
            )
    durations_s, has_unit = read_durations_s(table, runtime_column)
    if not has_unit:
        table.add_note(f"'{runtime_column}' has no unit and was read in seconds; unit changes that")
    runtime_s = durations_s.tolist()
    cores, sizes = _read_optional_column(table, _CORES, 1), _read_optional_column(table, _OUTPUT, 0)
    tasks = [
        Task(name, runtime_s[row], cores[row], parents[row], dict.fromkeys(parents[row], 0.0), {name: sizes[row]})
        for row, name in enumerate(names)
        if not is_duplicate[row]
    ]
    if _has_total_row(tasks):
        table.record_dropped_rows(1, "it sums the others")
        table.notes.append(f"{path.name}: the last row, {tasks.pop().name!r}, sums the others and was left out.")
    if unused := [
        column
        for column in table.columns
        if column not in (*columns, table.find_column(*_CORES), table.find_column(*_OUTPUT))
    ]:
        table.notes.append(f"{path.name}: these columns were not used: {', '.join(map(repr, unused[:12]))}.")
    return tasks, table.notes


def _find_duplicate_rows(table: Table, names: NDArray[np.object_]) -> NDArray[np.bool_]:
    if pd.Index(names).is_unique:
        return np.zeros(len(names), bool)
    is_duplicate = table.data.to_pandas().astype("str").duplicated().to_numpy()
    table.record_duplicate_rows(is_duplicate.sum())
    return is_duplicate


def _has_total_row(tasks: list[Task]) -> bool:
    *others, last = tasks
    if not others or not re.fullmatch(r"(grand )?totals?:?|sum", last.name.lower()):
        return False
    linked = last.parents or any(last.name in task.parents for task in others)
    return not linked and math.isclose(last.runtime_s, sum(task.runtime_s for task in others), rel_tol=1e-3)


def _parse_parents(cell: str, known: Container[str]) -> list[str]:
    """Split a cell into task names. Names may contain spaces, so a known name is not split further."""
    if cell in known:
        return [cell]
    if cell.lower() in _NO_PARENTS:
        return []
    parts = (part.strip().strip("'\"") for part in re.split(r"[;,|\n]", cell.removeprefix("[").removesuffix("]")))
    names = [name for part in parts for name in ([part] if part in known else part.split())]
    return [
        name if name in known else name.removesuffix(".0") for name in names
    ]  # pandas writes nullable integers as floats


def _read_optional_column(table: Table, names: tuple[str, ...], default: float) -> list[float]:
    if (column := table.find_column(*names)) is None:
        return [default] * len(table)
    return np.nan_to_num(table.read_numbers(column, allow_missing=True), nan=default).tolist()
