"""Size limits of tables, checked by streaming the file before it is parsed."""

import codecs
from pathlib import Path
from typing import NamedTuple

import numpy as np

from flows.errors import InputError
from flows.ingest.files import MAX_BYTES, check_byte_count, make_encoding_error, open_binary

MAX_ROWS = 100_000_000
MAX_COLUMNS = 10_000
MAX_CELLS = 500_000_000
MAX_LINE_BYTES = 1 << 20
MAX_STEPS = 20_000_000  # of all time series together
MAX_SERIES = 1000
_BLOCK_BYTES = 1 << 18  # fits in the CPU cache, and is below MAX_LINE_BYTES


class FileStats(NamedTuple):
    """The result of scanning a text file."""

    byte_count: int  # after decompression
    line_count: int
    quote_count: int
    has_final_newline: bool


def check_shape(path: Path, row_count: int = 0, column_count: int = 0, cell_count: int = 0) -> None:
    """Raise `InputError` if the row, column or cell count exceeds its limit."""
    for dimension, count, limit in [
        ("rows", row_count, MAX_ROWS),
        ("columns", column_count, MAX_COLUMNS),
        ("cells", max(cell_count, row_count * column_count), MAX_CELLS),
    ]:
        if count > limit:
            raise InputError(
                f"The table exceeds the limit of {limit:,} {dimension}. Export only the required part.", file=path
            )


def scan_file(path: Path) -> FileStats:
    """Validate a text file's encoding and size in one pass, stopping at the first exceeded limit."""
    byte_count = line_count = quote_count = pending_bytes = 0  # pending_bytes: length of the unterminated line
    decoder, is_blank = codecs.getincrementaldecoder("utf-8")(), True
    with open_binary(path) as file:
        while block := file.read(_BLOCK_BYTES):
            byte_count += len(block)
            check_byte_count(path, byte_count, MAX_BYTES)
            if not block.isascii() or decoder.getstate()[0]:
                try:
                    decoder.decode(block, final=len(block) < _BLOCK_BYTES)
                except UnicodeDecodeError as error:
                    raise make_encoding_error(path, error, line_count) from None
            terminator = b"\n" if b"\n" in block else b"\r"
            first_terminator = block.find(terminator)
            if pending_bytes + (len(block) if first_terminator < 0 else first_terminator) > MAX_LINE_BYTES:
                problem = f"The line exceeds the limit of {MAX_LINE_BYTES >> 20} MiB. Shorten it."
                raise InputError(problem, file=path, location=f"line {line_count + 1}")
            pending_bytes = len(block) + (pending_bytes if first_terminator < 0 else -block.rfind(terminator) - 1)
            line_count, quote_count = (
                line_count + _count_byte(block, terminator),
                quote_count + _count_byte(block, b'"'),
            )
            check_shape(path, line_count - 1)
            is_blank = is_blank and block.isspace()
    if is_blank:
        raise InputError("The file is empty. Export it again.", file=path)
    return FileStats(byte_count, line_count + (pending_bytes > 0), quote_count, not pending_bytes)


def _count_byte(block: bytes, byte: bytes) -> int:
    """Count occurrences of `byte`, several times faster than `bytes.count`."""
    return int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord(byte))) if byte in block else 0
