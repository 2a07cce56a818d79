"""Parses the Common and Combined Log Formats, which Apache and nginx write."""

import re
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from flows.errors import InputError
from flows.ingest.files import is_gzipped, read_prefix
from flows.ingest.tables import limits
from flows.ingest.tables.cells import find_first_true

_TIME = r"\[(?P<time>\d\d/[A-Za-z]{3}/\d{4}:\d\d:\d\d:\d\d(?:\.\d+)?(?: [+-]\d{4})?)\]"
_ENTRY = rf'^[^\["]* {_TIME} '
_BLOCK_BYTES = limits.MAX_LINE_BYTES + 2


def is_access_log(path: Path) -> bool:
    """Detect an access log by its first two lines, since log rotation may have truncated the first."""
    lines = read_prefix(path).decode(errors="replace").strip().splitlines()[:2]
    return any(re.match(_ENTRY + '[^,;|\t]*"[A-Z-]', line) for line in lines)


def read_access_log(path: Path) -> tuple[pa.Table, Callable[[int], str]]:
    """Return a table of request times, and a function that formats a row's location in the file."""
    limits.scan_file(path)
    batches = pyarrow.csv.open_csv(
        pa.input_stream(path, "gzip" if is_gzipped(path) else None),
        pyarrow.csv.ReadOptions(column_names=["line"], block_size=_BLOCK_BYTES),
        pyarrow.csv.ParseOptions(delimiter="\x01", quote_char=False, ignore_empty_lines=False),
        pyarrow.csv.ConvertOptions(column_types={"line": pa.string()}),
    )
    parts = [
        (pc.struct_field(pc.extract_regex(lines, _ENTRY), "time"), pc.not_equal(pc.utf8_trim_whitespace(lines), ""))
        for lines in (batch["line"] for batch in batches)
    ]
    times, non_blank = map(pa.chunked_array, zip(*parts, strict=True))
    if (index := find_first_true(pc.and_(non_blank, pc.is_null(times)))) is not None:
        raise InputError(
            "The line is not an access log entry. Correct it, or remove it.", file=path, location=f"line {index + 1}"
        )
    return pa.table({"time": times.drop_null()}), lambda row: f"line {np.flatnonzero(non_blank)[row] + 1}"
