"""Splits the rows of sacct's fixed-width layout into cells.

Slurm truncates a long string, but lets a long duration or number overflow its column, which shifts the later cells.
"""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

Span = tuple[int, int]

_FILLER = "\x1f"
_MULTIBYTE_RANGES = (r"[\x{80}-\x{7ff}]", r"[\x{800}-\x{fffc}]", r"[\x{10000}-\x{10ffff}]")  # 2, 3 and 4 bytes


def split_fixed_width(body: Any, spans: list[Span]) -> list[Any]:
    """Split the lines `body` into a column for each of `spans`, which one space separates."""
    if pc.all(pc.string_is_ascii(body)).as_py():  # slicing bytes does not scan each line from its start
        columns = [pc.binary_slice(body.view(pa.binary()), *span).view(pa.string()) for span in spans]
    else:
        columns = [pc.utf8_slice_codeunits(body, *span) for span in spans]
    separator_indices = np.array([end for _, end in spans])
    widths = np.diff(separator_indices, prepend=-1) - 1
    is_shifted = np.asarray(pc.match_substring_regex(body, _build_overflow_pattern(widths.tolist())))
    if not is_shifted.any():
        return columns
    shifted = _split_shifted_rows(body.filter(is_shifted), spans)
    return [
        pc.replace_with_mask(cells, pa.array(is_shifted), values)
        for cells, values in zip(columns, shifted, strict=True)
    ]


def _build_overflow_pattern(widths: list[int]) -> str:
    """Match a line in which the character after any cell is not a space. RE2 limits a repeat count to 1,000."""
    return (
        "^"
        + "(?: ".join(".{1000}" * (width // 1000) + f".{{{width % 1000}}}" for width in widths)
        + (")?" * (len(widths) - 1) + "[^ ]")
    )


def _split_shifted_rows(body: Any, spans: list[Span]) -> list[Any]:
    """Consume one cell at a time: its width in bytes, by which Slurm pads, and any overflow up to the next space."""
    if not pc.all(pc.string_is_ascii(body)).as_py():
        for filler_count, pattern in enumerate(_MULTIBYTE_RANGES, 1):
            body = pc.replace_substring_regex(body, pattern, r"\0" + _FILLER * filler_count)
    columns = []
    for start, end in spans:
        remainder = pc.binary_join_element_wise(pc.utf8_slice_codeunits(body, end - start), " ", "")
        parts = pc.split_pattern(remainder, " ", max_splits=1)
        cells = pc.binary_join_element_wise(
            pc.utf8_slice_codeunits(body, 0, end - start), pc.list_element(parts, 0), ""
        )
        columns.append(pc.replace_substring(cells, _FILLER, ""))
        body = pc.list_element(parts, 1)
    return columns
