"""Expands the row of a pending job array, such as 34_[1-9:2%4], to one row for each task."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from flows.errors import InputError
from flows.formatting import format_count
from flows.ingest.job_rows import JobRows, is_pending

MAX_ARRAY_TASKS = 1_000_000  # of all pending arrays in a file
_TERM = re.compile(r"([0-9]{1,10})(?:-([0-9]{1,10})(?::([1-9][0-9]{0,9}))?)?")
_BITMAP = re.compile(r"0x[0-9a-f]+", re.IGNORECASE)


def expand_pending_arrays(path: Path, rows: JobRows) -> JobRows:
    """Return `rows` with each pending array replaced by its tasks, whose ids are like 34_1.

    Raises:
        InputError: A task expression is invalid, or the arrays have more than `MAX_ARRAY_TASKS` tasks.
    """
    pending_ids = rows.frame["job"][is_pending(rows.frame["state"]) & ~rows.is_dropped].astype("str")
    array_ids = pending_ids[pending_ids.str.contains("_[", regex=False)]
    if array_ids.empty:
        return rows
    repeat_counts, task_ids, raw_ids, truncated_ids = np.ones(len(rows.frame), int), list[str](), list[str](), []
    for index, job_id in array_ids.items():
        array_id, _, expression = job_id.partition("_[")
        try:
            tasks, is_truncated = _parse_tasks(expression, MAX_ARRAY_TASKS - len(task_ids))
        except ValueError as error:
            raise InputError(str(error), file=path, location=f"job {job_id[:60]}") from None
        repeat_counts[index] = len(tasks)
        task_ids += (f"{array_id}_{task}" for task in tasks)
        # Slurm gives each task a new raw id as it starts, and the last task keeps the array's.
        raw_ids += [""] * (len(tasks) - 1) + [rows.frame["raw_id"][index] or array_id]
        if is_truncated:
            truncated_ids.append(job_id[:60])
    if truncated_ids:
        rows.warnings.append(
            f"{path.name} truncates the task list of {format_count(len(truncated_ids), 'pending array')}, such as "
            f"{truncated_ids[0]}, so some tasks are missing. Export it with `squeue --json` or `squeue -r`."
        )
    indices = np.repeat(np.arange(len(rows.frame)), repeat_counts)
    frame, is_task = rows.frame.take(indices).reset_index(drop=True), np.isin(indices, array_ids.index)
    frame.loc[is_task, "job"], frame.loc[is_task, "raw_id"] = task_ids, raw_ids
    return replace(rows, frame=frame, drop_reasons=rows.drop_reasons[indices])


def _parse_tasks(expression: str, max_count: int) -> tuple[list[int], bool]:
    """Parse the text after the opening bracket. Return the task indices, and whether the text was truncated."""
    text = re.split(r"[%\]]", expression)[0]
    is_truncated = text == expression or text.endswith("...")
    if _BITMAP.fullmatch(text):  # as accounting stores it
        bits = f"{int(text, 16):b}"[::-1]
        ranges = [range(*match.span()) for match in re.finditer("1+", bits)]
    else:
        if is_truncated:  # the last number may lack digits
            text = re.sub(r"[,:-]?[0-9]*[.+]*$", "", text) or "0"
        ranges = [_parse_range(term) for term in text.split(",")]
    if not ranges:
        raise ValueError("The array has no tasks. Export it again.")
    if sum(map(len, ranges)) > max_count:
        raise ValueError(f"The pending arrays exceed the limit of {MAX_ARRAY_TASKS:,} tasks. Export fewer of them.")
    return list(dict.fromkeys(task for tasks in ranges for task in tasks)), is_truncated


def _parse_range(term: str) -> range:
    match = _TERM.fullmatch(term)
    if not match or not (tasks := range(int(match[1]), int(match[2] or match[1]) + 1, int(match[3] or 1))):
        raise ValueError(f"{term[:60]!r} is not a range of array tasks like 1-9 or 1-9:2. Correct it.")
    return tasks
