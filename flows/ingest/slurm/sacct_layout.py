"""Splits sacct's layouts and squeue's parsable one into cells. They have no quoting, so they are not CSV."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flows.ingest.job_rows import EmptyExportError
from flows.ingest.slurm.fixed_width_rows import split_fixed_width
from flows.ingest.slurm.parsable_rows import split_fields
from flows.ingest.tables.table import Table

# The fields of Open XDMoD's headerless sacct export. Other fields are named by their number.
_XDMOD = {1: "JobID", 4: "Partition", 9: "User", 11: "Submit", 13: "Start", 14: "End", 15: "Elapsed", 17: "State"}
_XDMOD |= {18: "NNodes", 24: "Timelimit", 26: "JobName"}
_XDMOD_ROW = re.compile(r"([^|]*\|){10}(\d{4}-\d\d-\d\dT[\d:]+\|)([^|]*\|){4}\d+:\d+\|([^|]*\|){9}")
_HEADER = re.compile(r"(^|\|) *(JobID|JobIDRaw|Submit|Elapsed|ElapsedRaw|NNodes) *(\||$)", re.IGNORECASE)
_DASH_LINE = re.compile(r"-+( -+)+")
_SACCT = "Slurm's sacct output"
SQUEUE_CONTAINER = "Slurm's squeue output"
_SLICE_LINES = 100_000


def is_squeue_columns(names: list[str]) -> bool:
    """Return whether the column `names` are squeue's, which are in upper case and differ from sacct's."""
    has_squeue_time = not {"TIME", "SUBMIT_TIME", "START_TIME"}.isdisjoint(names)
    return "JOBID" in names and has_squeue_time and not {"ST", "STATE"}.isdisjoint(names)


def parse_sacct_layout(path: Path, lines: Any, head: list[str]) -> Table | None:
    """Parse sacct's parsable or fixed-width layout, detected from the first lines `head`. Return None if neither."""
    for index, line in enumerate(head):
        if index and _DASH_LINE.fullmatch(line):
            return _parse_fixed_width(path, lines, head, index)
        if "|" in line and _HEADER.search(line):
            names = [*map(str.strip, line.split("|"))]
            container = SQUEUE_CONTAINER if is_squeue_columns(names) else _SACCT
            return build_table(path, lines, index + 1, partial(split_fields, path, names), container)
        if index == 0 and _XDMOD_ROW.match(line):
            names = [_XDMOD.get(field, str(field)) for field in range(1, max(_XDMOD) + 1)]
            table = build_table(path, lines, 0, partial(split_fields, path, names))
            table.notes.append(f"{path.name} has no header, and was read as the 26 fields that Open XDMoD exports.")
            return table
    return None


def build_table(
    path: Path,
    lines: Any,
    skipped_lines: int,
    split_columns: Callable[[Any, Any], dict[str, Any]],
    container: str = _SACCT,
) -> Table:
    """Build a table by calling `split_columns` on non-blank lines and their numbers, in slices to limit memory."""
    line_indices = skipped_lines + np.flatnonzero(pc.match_substring_regex(lines[skipped_lines:], r"[^|\s-]"))
    if not len(line_indices):
        raise EmptyExportError(path)
    slices = np.split(line_indices, range(_SLICE_LINES, len(line_indices), _SLICE_LINES))
    data = pa.concat_tables(pa.table(split_columns(lines.take(part).cast(pa.string()), part + 1)) for part in slices)
    return Table(path, data, lambda row: f"line {line_indices[row] + 1}", "|", container=container)


def _parse_fixed_width(path: Path, lines: Any, head: list[str], dash_index: int) -> Table:
    spans = [dashes.span() for dashes in re.finditer("-+", head[dash_index])]
    names = [head[dash_index - 1][slice(*span)].strip() for span in spans]

    def split_columns(body: Any, _: Any) -> dict[str, Any]:
        return dict(zip(names, split_fixed_width(body, spans), strict=True))

    return build_table(path, lines, dash_index + 1, split_columns)
