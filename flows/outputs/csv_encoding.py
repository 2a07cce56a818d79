"""Serializes a table as the CSV text that pandas writes, with Arrow's kernels, which take a fraction of the time."""

import io
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from joulery_values.memory import release_free_memory

_FORMULA_START = re.compile(r"(?=[=+\-@\t\r])(?![+-]?\d+\.?\d*$)")
_QUOTED_CHARACTER = re.compile(r'[,"\r\n]')
_CHUNK_ROWS = 1 << 13
_THREAD_COUNT = 2
_MIN_FIXED_POINT, _MAX_FIXED_POINT = 1e-4, 1e10  # neither Python nor Arrow writes an exponent in this range


def serialize_csv(table: pd.DataFrame) -> bytes:
    """Serialize `table`. Text that a spreadsheet would evaluate as a formula gets a leading apostrophe."""
    if table.columns.empty:
        return b"\n"
    header = _join_rows([pa.array([name]) for name in _format_texts(table.columns)])
    columns = [_prepare_column(column) for _, column in table.items()]
    with ThreadPoolExecutor(_THREAD_COUNT) as pool:  # Arrow releases the GIL
        chunks = pool.map(partial(_serialize_chunk, columns), range(0, len(table), _CHUNK_ROWS))
        output = io.BytesIO()  # unlike `bytes.join`, it does not hold the text twice
        for lines in chain([header], chunks):
            output.writelines([lines, b"\n"])
    if len(table) > _CHUNK_ROWS:
        release_free_memory()
    return output.getvalue()


def _prepare_column(column: pd.Series) -> Any:
    """Return the NumPy array of a column of float64 or integers, and the text of the cells of any other."""
    if isinstance(column.dtype, np.dtype) and (column.dtype == np.float64 or column.dtype.kind in "iu"):
        return column.to_numpy()
    codes, values = pd.factorize(column)
    is_text = column.dtype.kind == "O"  # includes strings and categories
    texts = _format_texts(values) if is_text else pd.Series(values).astype(str).tolist()
    return pa.DictionaryArray.from_arrays(np.where(codes < 0, len(texts), codes), pa.array([*texts, ""], pa.string()))


def _serialize_chunk(columns: list[Any], first_row: int) -> Any:
    return _join_rows([_format_cells(column[first_row : first_row + _CHUNK_ROWS]) for column in columns])


def _format_cells(values: Any) -> Any:
    is_float = isinstance(values, np.ndarray) and values.dtype == np.float64
    return _format_floats(values) if is_float else pc.cast(values, pa.string())


def _format_floats(values: np.ndarray) -> Any:
    """Format `values` as `repr` does, each distinct bit pattern only once. NaN is an empty cell."""
    encoded = pc.dictionary_encode(values.view(np.int64))
    distinct = encoded.dictionary.to_numpy().view(np.float64)
    is_fixed_point = (distinct == 0) | ((np.abs(distinct) >= _MIN_FIXED_POINT) & (np.abs(distinct) < _MAX_FIXED_POINT))
    texts = pc.cast(distinct, pa.string())
    texts = pc.binary_join_element_wise(texts, pc.if_else(distinct == np.trunc(distinct), ".0", ""), "")
    other_texts = ["" if text == "nan" else text for text in map(repr, distinct[~is_fixed_point].tolist())]
    return pc.replace_with_mask(texts, ~is_fixed_point, pa.array(other_texts, pa.string())).take(encoded.indices)


def _format_texts(values: Iterable[object]) -> list[str]:
    texts = (f"'{text}" if _FORMULA_START.match(text) else text for text in map(str, values))
    return ['"' + text.replace('"', '""') + '"' if _QUOTED_CHARACTER.search(text) else text for text in texts]


def _join_rows(columns: list[Any]) -> Any:
    """Return a buffer with the rows of the formatted `columns`, separated by newlines."""
    if len(columns) == 1:  # a reader would skip an empty line
        columns = [pc.if_else(pc.equal(columns[0], ""), '""', columns[0])]
    lines = pc.binary_join_element_wise(*columns, ",")
    return pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), "\n")[0].as_buffer()
