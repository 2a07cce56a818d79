"""Finds the columns that distinguish alternative series in one table, such as bidding zones or market products."""

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from flows.errors import InputError
from flows.ingest.tables.table import Table

_MAX_LISTED_LABELS = 8


def reject_alternatives(table: Table, seconds: NDArray[np.float64], values: NDArray[np.float64]) -> None:
    """Raise `InputError` with a `where` setting if label columns explain different `values` at equal `seconds`."""
    labels = {
        column: table.read_labels(column)
        for column in table.columns
        if column not in table.roles and not pa.types.is_nested(table.head[column].type) and not table.has_dates(column)
    }
    labels = {column: pair for column, pair in labels.items() if 1 < len(pair[1]) <= max(2, len(values) // 2)}
    frame, selected = pd.DataFrame({"time": seconds, "value": values}), list[str]()

    def count_conflicts(columns: list[str]) -> int:
        keys = frame.assign(**{f"label_{index}": labels[column][0] for index, column in enumerate(columns)})
        return int(keys.drop_duplicates().drop(columns="value").duplicated().sum())

    # A numeric column may be a second measurement, so text columns are tried first.
    conflict_count = count_conflicts([])
    for column in sorted(labels, key=lambda name: (table.is_numeric(name), count_conflicts([name]))):
        if conflict_count and (remaining_count := count_conflicts([*selected, column])) < conflict_count:
            selected.append(column)
            conflict_count = remaining_count
    if selected:
        choices = "; ".join(
            f"'{column}' is {', '.join(map(repr, labels[column][1][:_MAX_LISTED_LABELS]))}" for column in selected
        )
        first_series = {column: str(labels[column][1][labels[column][0][0]]) for column in selected}
        raise InputError(
            f"The file has several series for the same times: {choices}. Select one, such as the first.",
            file=table.path,
            fix={"where": table.options.where | first_series},
        )
