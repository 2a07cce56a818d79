"""Detects demand rows that belong to several series, although no series column separates them."""

from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa

from flows.errors import InputError
from flows.ingest.tables.table import Table
from simcore.arrays import Floats, Ints

_CALENDAR_PERIODS_S = (86_400, 604_800)  # a label with such a period is an hour or a weekday
_MIN_REGULAR_FRACTION = 0.8
_MIN_SHARED_FRACTION = 0.1  # fewer shared times may be a DST overlap, which a label such as CEST also separates


def reject_mixed_series(
    table: Table, rows: Ints, seconds: Floats, series_columns: Sequence[str], used_columns: Collection[str]
) -> None:
    """Raise `InputError` if other columns split `rows` into series that share times or are interleaved.

    Args:
        table: The trace.
        rows: Row indices, sorted by time.
        seconds: The times of `rows`.
        series_columns: The columns that already identify a series.
        used_columns: The columns of times and values.
    """
    candidates = [
        column
        for column in table.columns
        if column not in (*used_columns, *series_columns) and not pa.types.is_nested(table.head[column].type)
    ]
    if not candidates:
        return
    codes = {
        column: pd.factorize(table.data[column].take(rows).to_pandas(), use_na_sentinel=False)[0]
        for column in (*series_columns, *candidates)
    }
    candidates = [column for column in candidates if 1 < codes[column].max() + 1 <= len(rows) / 2]
    text_columns = [column for column in candidates if not table.is_numeric(column) and not table.has_dates(column)]

    def compute_gaps_s(labels: Sequence[str]) -> Floats:
        keys = [codes[column] for column in (*series_columns, *labels)] or [np.zeros(len(rows))]
        return pd.Series(seconds).groupby(keys).diff().dropna().to_numpy()

    gaps_s, labels = compute_gaps_s([]), list[str]()
    remaining_gaps_s = gaps_s
    for column in dict.fromkeys([*text_columns, *candidates]):
        if np.count_nonzero(remaining_gaps_s == 0) <= _MIN_SHARED_FRACTION * len(gaps_s):
            break
        split_gaps_s = compute_gaps_s([*labels, column])
        if np.count_nonzero(split_gaps_s == 0) < np.count_nonzero(remaining_gaps_s == 0) and (
            column in text_columns or _is_regular(split_gaps_s)
        ):
            labels, remaining_gaps_s = [*labels, column], split_gaps_s
    if not labels:
        labels = [column for column in text_columns if _is_interleaved(gaps_s, compute_gaps_s([column]))][:1]
    elif not _is_regular(remaining_gaps_s) and not remaining_gaps_s.all():
        return  # such as a request log; the duplicate times are reported later
    if labels:
        example = f"{labels[0]}={table.data[labels[0]][int(rows[0])]}"
        raise InputError(
            f"The rows belong to several series, which differ in {' and '.join(map(repr, labels))}. Select one with "
            f"where, such as {example}, or read each as a series with series_column or the role 'series'.",
            file=table.path,
            setting="series_column",
            fix={"columns": {"series": "+".join([*series_columns, *labels])}},
        )


def _is_regular(gaps_s: Floats) -> bool:
    if not len(gaps_s) or not (step_s := np.median(gaps_s)):
        return False
    return bool(np.mean(abs(gaps_s / step_s - 1) < 0.2) > _MIN_REGULAR_FRACTION)


def _is_interleaved(gaps_s: Floats, split_gaps_s: Floats) -> bool:
    """Return whether the split series are regular at a longer step than the unsplit rows."""
    if not _is_regular(split_gaps_s):
        return False
    step_s = np.median(split_gaps_s)
    is_calendar_label = step_s in _CALENDAR_PERIODS_S and _is_regular(gaps_s) and np.median(gaps_s) * 7 <= step_s
    return bool(step_s > 1.5 * np.quantile(gaps_s, 0.4, method="lower")) and not is_calendar_label
