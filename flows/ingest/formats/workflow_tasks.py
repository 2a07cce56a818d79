"""The task records that all workflow readers produce, and their conversion to a graph."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from flows.errors import InputError, wrap_input_errors
from flows.formatting import format_count
from simcore.workflow.graph import MAX_EDGES, MAX_TASKS, Workflow


@dataclass(slots=True)
class Task:
    """A task as listed in a workflow file."""

    name: str
    runtime_s: float
    cores: float = 1
    parents: list[str] = field(default_factory=list)
    reads: dict[str, float] = field(default_factory=dict)  # bytes by file; NaN if the size is not given
    writes: dict[str, float] = field(default_factory=dict)


def parse_number(path: Path, value: object, description: str) -> float:
    """Convert `value` to a finite float. `description` names the field and its task in the error."""
    try:
        if not isinstance(value, bool) and isinstance(value, str | int | float) and math.isfinite(float(value)):
            return float(value)
    except ValueError, OverflowError:
        pass
    if value is None:
        raise InputError(f"{description} is missing. Add it.", file=path)
    raise InputError(f"{description} is {str(value)[:60]!r}, which is not a number. Correct it.", file=path)


def check_size(path: Path, task_count: int = 0, edge_count: int = 0, subject: str = "The workflow has") -> None:
    """Raise `InputError` if a count exceeds its limit. Call it early: parsed tasks need far more memory than text."""
    for dimension, count, limit in [("tasks", task_count, MAX_TASKS), ("edges", edge_count, MAX_EDGES)]:
        if count > limit:
            raise InputError(
                f"{subject} {count:,} {dimension}, over the limit of {limit:,}. Split the workflow.", file=path
            )


def add_dependencies(path: Path, tasks: Sequence[Task], pairs: Iterable[tuple[str, str]]) -> None:
    """Add each (parent, child) pair of names in `pairs` to the child's parents."""
    by_name = {task.name: task for task in tasks}
    for parent, child in pairs:
        if child not in by_name:
            raise InputError(
                f"{child!r}, a child of {parent!r}, is not a task. Add it, or correct the name.", file=path
            )
        by_name[child].parents.append(parent)


def assemble_workflow(path: Path, tasks: Sequence[Task]) -> tuple[Workflow, list[str]]:
    """Return the workflow and notes on repairs. An edge's size is that of the files that both of its tasks share."""
    indices = {task.name: index for index, task in enumerate(tasks)}
    edges = []
    for index, task in enumerate(tasks):
        for parent in dict.fromkeys(task.parents):
            if parent not in indices:
                raise InputError(
                    f"{parent!r}, a parent of {task.name!r}, is not a task. Add it, or correct the name.", file=path
                )
            edges.append((indices[parent], index, _sum_shared_bytes(tasks[indices[parent]].writes, task.reads)))
    runtime_s, cores = np.array([task.runtime_s for task in tasks]), np.array([task.cores for task in tasks])
    with wrap_input_errors(path):
        workflow = Workflow((task.name for task in tasks), np.maximum(runtime_s, 0), edges, np.maximum(cores, 1))
    return workflow, _build_repair_notes(path, tasks, runtime_s, cores)


def _sum_shared_bytes(writes: Mapping[str, float], reads: Mapping[str, float]) -> float:
    """Sum the files in both mappings, preferring the writer's size, since writers may reuse a file name."""
    smaller, larger = sorted((writes, reads), key=len)
    sizes = (reads[name] if math.isnan(writes[name]) else writes[name] for name in smaller if name in larger)
    return sum(size for size in sizes if size > 0)


def _build_repair_notes(path: Path, tasks: Sequence[Task], runtime_s: np.ndarray, cores: np.ndarray) -> list[str]:
    notes = []
    if (negative := runtime_s < 0).any():
        first = tasks[int(negative.argmax())].name
        notes.append(
            f"{format_count(int(negative.sum()), 'negative runtime')} counted as zero, first that of {first!r}"
        )
    if rounded_count := int(np.count_nonzero((cores < 1) | (cores % 1 > 0))):
        notes.append(f"{format_count(rounded_count, 'core count')} rounded up to a whole core")
    sizes = np.array([size for task in tasks for files in (task.reads, task.writes) for size in files.values()])
    if negative_count := int(np.count_nonzero(sizes < 0)):
        notes.append(f"{format_count(negative_count, 'negative file size')} counted as zero")
    if missing_count := int(np.count_nonzero(np.isnan(sizes))):
        notes.append(
            f"{format_count(missing_count, 'missing file size')} taken from the edge's other end, or counted as zero"
        )
    return [f"{path.name}: {note}." for note in notes]
