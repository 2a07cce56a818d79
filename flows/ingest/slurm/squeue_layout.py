"""Splits squeue's space-aligned output into cells."""

import re
from pathlib import Path
from typing import Any

import pyarrow.compute as pc

from flows.errors import InputError
from flows.ingest.slurm.sacct_layout import SQUEUE_CONTAINER, build_table
from flows.ingest.tables.cells import find_first_true
from flows.ingest.tables.table import Table

_DURATION = r"(?:\d+-)?\d+(?::\d\d)*|[A-Z_/]+"
_CELL_PATTERNS = {  # names and reasons may contain spaces, so the typed cells between them delimit them
    "NAME": r".*?",
    "NODELIST(REASON)": r"\(.*\)|\S+",
    "REASON": r".+?",
    "ST": r"[A-Za-z]{1,3}",
    "STATE": r"[A-Za-z_]+",
    "TIME": _DURATION,
    "TIME_LIMIT": _DURATION,
    "NODES": r"[\d.]+[KM]?",
}
_TRUNCATED_NAMES = {"TIME_LIMI": "TIME_LIMIT"}  # of `squeue -l`


def is_squeue_header(line: str) -> bool:
    """Return whether `line` is a space-aligned header of squeue."""
    names = set(line.upper().split())
    return "JOBID" in names and bool(names & {"ST", "STATE"}) and "NODES" in names and not re.search(r"[|,;\t]", line)


def parse_squeue_layout(path: Path, lines: Any, head: list[str]) -> Table | None:
    """Parse squeue's space-aligned layout, detected from the first lines `head`. Return None for another layout."""
    header_index = next((index for index, line in enumerate(head) if is_squeue_header(line)), None)
    if header_index is None:
        return None
    header = head[header_index].strip()
    names = [_TRUNCATED_NAMES.get(name, name) for name in header.upper().split()]
    groups = [f"(?P<cell{index}>{_CELL_PATTERNS.get(name, r'\S+')})" for index, name in enumerate(names)]
    pattern = r"^\s*" + r"\s+".join(groups[:-1]) + rf"(?:\s+{groups[-1]})?$"

    def split_columns(body: Any, line_numbers: Any) -> dict[str, Any]:
        cells = pc.extract_regex(body, pattern)
        if (row := find_first_true(pc.is_null(cells))) is not None:
            raise InputError(
                f"The row does not match the columns {' '.join(names[:12])}. Correct the row, or use `squeue --json`.",
                file=path,
                location=f"line {line_numbers[row]}",
            )
        return dict(zip(names, cells.flatten(), strict=True))

    return build_table(path, lines, header_index + 1, split_columns, SQUEUE_CONTAINER)
