"""Reads a run's CSV files back with the types that CSV does not record: text and dates."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import pandas as pd

_ISO_TIME = r"\d{4}-\d\d-\d\dT\d\d:\d\d(?::\d\d(?:\.\d+)?)?(?:Z|[+-]\d\d:\d\d)?"
_FORMULA_ESCAPE = r"^'(?=[=+\-@\t\r])"


def list_text_columns(table: pd.DataFrame, excluded_names: Collection[str] = ()) -> list[int]:
    """Return the indices of the columns of `table` that hold only text, except `excluded_names`."""
    return [
        index
        for index, (name, column) in enumerate(table.items())
        if name not in excluded_names
        and pd.api.types.infer_dtype(getattr(column.dtype, "categories", column)) == "string"
    ]


def read_result_table(path: Path, text_columns: Collection[int]) -> pd.DataFrame:
    """Read a file of `serialize_csv`. Only an empty cell is missing, and `text_columns` never become numbers."""
    dtypes = dict.fromkeys(text_columns, "str")
    table = pd.read_csv(path, dtype=dtypes, keep_default_na=False, na_values=[""], float_precision="round_trip")
    for name in table.select_dtypes("str"):
        table[name] = _parse_text(table[name])
    return table.set_axis(table.columns.str.replace(_FORMULA_ESCAPE, "", regex=True), axis=1)


def _parse_text(column: pd.Series) -> pd.Series:
    cells = column.dropna()
    if len(cells) and cells.str.fullmatch(_ISO_TIME).all():
        has_several_offsets = cells.str[-6:].nunique() > 1 and cells.str[-6].isin(["+", "-"]).all()
        with suppress(ValueError):
            return pd.to_datetime(column, format="ISO8601", utc=bool(has_several_offsets))
    return column.str.replace(_FORMULA_ESCAPE, "", regex=True)
