"""Serializes a pandas DataFrame or Series as Parquet, so that the readers of files validate it too."""

from collections import Counter
from contextlib import suppress

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api.types import infer_dtype, is_integer_dtype, is_numeric_dtype
from pyarrow.parquet import write_table


def serialize_frame(frame: pd.DataFrame | pd.Series) -> bytes:
    """Return the index and the columns of `frame` as Parquet. Equal content gives equal bytes.

    Raises:
        ValueError: If `frame` has no rows or no columns, or two columns of one name.
    """
    if frame.empty:
        raise ValueError("It has no rows or no columns. Pass one with data.")
    if isinstance(frame, pd.Series):
        frame = frame.to_frame()
    columns = [column for _, column in frame.items()]
    levels = _select_index_levels(frame.index, columns)
    is_headerless = frame.columns.equals(pd.RangeIndex(len(columns)))
    if is_headerless and not levels and (len(columns) > 1 or not is_numeric_dtype(columns[0])):
        names = [str(number) for number in range(1, len(columns) + 1)]
    elif is_headerless and len(columns) == 1 and len(levels) == 1 and _is_name_redundant(levels[0]):
        names = ["1", "2"]  # as the readers name a time and a value that have no header
    else:
        column_names = ["value"] if is_headerless and len(columns) == 1 else [*map(_format_name, frame.columns)]
        names = [*_name_index_levels(levels, column_names), *column_names]
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise ValueError(f"Two columns or index levels are named '{name}'. Rename or remove one.")
    arrays = [_convert_column(pd.Series(values, copy=False)) for values in (*levels, *columns)]
    write_table(pa.table(arrays, names=names).combine_chunks(), sink := pa.BufferOutputStream())
    return sink.getvalue().to_pybytes()


def _select_index_levels(index: pd.Index, columns: list[pd.Series]) -> list[pd.Index]:
    """Return the levels of `index` that hold data: neither row numbers nor a copy of one of `columns`."""
    levels = [index.get_level_values(number) for number in range(index.nlevels)]
    return [
        level
        for level in levels
        if not (level.name is None and _is_row_numbers(level, columns))
        and not any(_is_copy(level, column) for column in columns)
    ]


def _is_copy(level: pd.Index, column: pd.Series) -> bool:
    may_be_copy = level.name == column.name or (level.name is None and not is_numeric_dtype(level))
    return may_be_copy and level.dtype == column.dtype and level.equals(pd.Index(column))


def _is_row_numbers(level: pd.Index, columns: list[pd.Series]) -> bool:
    """Integers are times only beside a single numeric column, if they increase by more than 1 at every row."""
    if not is_integer_dtype(level):
        return False
    is_series = len(columns) == 1 and is_numeric_dtype(columns[0]) and len(level) > 1
    return not (is_series and (np.diff(level.to_numpy(float, na_value=np.nan)) > 1).all())


def _has_time_dtype(level: pd.Index) -> bool:
    return infer_dtype(level) in ("datetime64", "datetime", "date", "period", "timedelta64", "timedelta")


def _is_name_redundant(level: pd.Index) -> bool:
    """Whether `level` holds times, and its name cannot state their unit or their zone."""
    if level.name is None:
        return _has_time_dtype(level) or is_numeric_dtype(level)
    return _has_time_dtype(level) and str(level.name).lower() in ("time", "timestamp", "date", "datetime", "ds")


def _name_index_levels(levels: list[pd.Index], column_names: list[str]) -> list[str]:
    names: list[str] = []
    for number, level in enumerate(levels):
        is_time = _has_time_dtype(level) or is_numeric_dtype(level)
        candidates = ["time" if is_time else "index", f"level_{number}"]
        default_name = next((name for name in candidates if name not in (*names, *column_names)), candidates[-1])
        names.append(default_name if level.name is None else _format_name(level.name))
    return names


def _format_name(name: object) -> str:
    """Join the levels of a MultiIndex label with spaces."""
    return " ".join(map(str, name)).strip() if isinstance(name, tuple) else str(name)


def _convert_column(column: pd.Series) -> pa.Array | pa.ChunkedArray:
    if isinstance(column.dtype, pd.CategoricalDtype):
        column = pd.Series(column.astype(object).to_numpy()).infer_objects()
    if isinstance(column.dtype, pd.SparseDtype):
        column = column.sparse.to_dense()
    if infer_dtype(column) == "period":
        column = pd.Series(pd.PeriodIndex(column).to_timestamp())
    if infer_dtype(column) not in (
        "datetime",
        "mixed-integer",
        "interval",
        "bytes",
    ):  # Arrow would unify zones or types
        with suppress(pa.ArrowException, OverflowError):
            array = pa.array(column, from_pandas=True)
            if not pa.types.is_struct(array.type):
                return array.cast(pa.string()) if pa.types.is_large_string(array.type) else array
    return pa.array(column.astype(object).map(str, na_action="ignore"), pa.string(), from_pandas=True)
