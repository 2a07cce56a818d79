"""Splits the rows of `sacct -P` into cells. Slurm does not escape a | in a free-text field."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flows.errors import InputError
from flows.input_file import get_file_options

_JOB_NAME = "jobname|name"
_FREE_TEXT = (
    rf"{_JOB_NAME}|\w*comment|submitline|command|constraints|features|licenses|work_?dir|std(in|out|err)|extra|wckey"
    "|container"
)
_LABELS = "user|uid|account|partition|nodelist|reason"  # fields that are read, and have no fixed syntax
_CELL_PATTERNS = {  # by field name
    "jobid(raw)?": r"\d[^|]*",
    "state|st": r"[A-Z_]+(?: by \d+)?\+?",
    "(submit|eligible|start|end)(_time)?": r"\d[^|]*|Unknown|None|NONE|N/A|",
    "(elapsed|time_?limit|suspended|cputime)(raw)?|time": r"[\d:.-]*|UNLIMITED|INVALID|Partition_Limit|NOT_SET|N/A",
    "(n|alloc|req)?(nodes|cpus)|consumedenergy(raw)?": r"(?:[\d.]+[KMGTPE]?)?",
    r"\w*tres\w*": r"(?:[^|=\s]+=[^|]*)?",
    "(derived)?exitcode": r"(?:\d+:\d+)?",
}


def split_fields(path: Path, names: list[str], body: Any, line_numbers: Any) -> dict[str, Any]:
    """Split the lines `body` into a column for each of `names`. Extra separators belong to free-text fields."""
    cells = pc.split_pattern(body, "|")
    extra_counts = pc.list_value_length(cells).to_numpy() - len(names)
    text_indices = [index for index, name in enumerate(names) if re.fullmatch(_FREE_TEXT, name.lower())]
    if (invalid := (extra_counts < 0) | ((extra_counts > 0) & (not text_indices))).any():
        row = invalid.argmax()
        problem = f"{extra_counts[row] + len(names)} values where the header has {len(names)}"
        raise InputError(f"{problem}. Correct the row, or remove it.", file=path, location=f"line {line_numbers[row]}")
    flat, row_offsets = cells.flatten(), cells.offsets.to_numpy()[:-1]
    columns = [flat.take(row_offsets + index) for index in range(len(names))]
    if (has_extra := extra_counts > 0).any():
        known_values = [column.filter(~has_extra) for column in columns]
        resolved = _resolve_rows(
            path, names, text_indices, body.filter(has_extra), line_numbers[has_extra], known_values
        )
        columns = [
            pc.replace_with_mask(column, pa.array(has_extra), values)
            for column, values in zip(columns, resolved, strict=True)
        ]
    return {name: column for name, column in zip(names, columns, strict=True) if name}


def _resolve_rows(
    path: Path, names: list[str], text_indices: list[int], body: Any, line_numbers: Any, known_values: list[Any]
) -> list[Any]:
    """Split rows with extra separators by the syntax of the other fields, and then by their `known_values`.

    There is one candidate split for each of `text_indices`, in which that field is greedy. The job name is last, so
    it loses a tie.
    """
    greedy_indices = sorted(text_indices, key=lambda index: bool(re.fullmatch(_JOB_NAME, names[index].lower())))
    matches = [pc.extract_regex(body, _build_row_pattern(names, text_indices, index)) for index in greedy_indices]
    candidates = [match.flatten() for match in matches]
    options = get_file_options(path)
    configured = {name.lower() for name in (*options.where, *options.columns.values())}
    checked_indices = [
        index
        for index, name in enumerate(map(str.lower, names))
        if index not in text_indices
        and (name in configured or re.fullmatch("|".join([_LABELS, *_CELL_PATTERNS]), name))
    ]
    scores = np.zeros((len(candidates), len(body)), int)
    for score, candidate in zip(scores, candidates, strict=True):
        for index in checked_indices:
            score += np.asarray(pc.is_in(candidate[index], known_values[index]))
    best_indices = pa.array(scores.argmax(axis=0))
    columns = [pc.choose(best_indices, *values) for values in zip(*candidates, strict=True)]
    is_unresolved = np.array(pc.is_null(matches[0]))
    for is_best, candidate in zip(scores == scores.max(axis=0), candidates, strict=True):
        for index in checked_indices:
            is_unresolved |= is_best & np.asarray(pc.not_equal(candidate[index], columns[index]).fill_null(True))
    if is_unresolved.any():
        raise InputError(
            f"The row has an extra |, which could belong to {' or '.join(names[index] for index in text_indices)}. "
            "Export only one of these fields, or use `sacct --json`.",
            file=path,
            location=f"line {line_numbers[is_unresolved.argmax()]}",
        )
    return columns


def _build_row_pattern(names: list[str], text_indices: list[int], greedy_index: int) -> str:
    def get_cell_pattern(index: int, name: str) -> str:
        if index in text_indices:
            return ".*" if index == greedy_index else ".*?"
        patterns = (pattern for key, pattern in _CELL_PATTERNS.items() if re.fullmatch(key, name.lower()))
        return rf" *(?:{next(patterns, '[^|]*')}) *" if len(text_indices) > 1 else "[^|]*"

    groups = (f"(?P<cell{index}>{get_cell_pattern(index, name)})" for index, name in enumerate(names))
    return "^" + r"\|".join(groups) + "$"
