"""The rows of a demand trace, in order of time and by series."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from flows.errors import InputError, format_setting
from flows.formatting import format_duration
from flows.ingest.formats.demand_columns import (
    TraceColumns,
    read_series_labels,
)
from flows.ingest.tables import sampling
from flows.ingest.tables.limits import MAX_SERIES, MAX_STEPS
from flows.ingest.tables.table import Table
from flows.ingest.tables.times import TimeBase
from simcore.arrays import Floats, Ints

_MAX_MASKED_SERIES = 8  # up to this count, one mask per series is faster than sorting


@dataclass(frozen=True)
class TraceRows:
    """The rows of a trace that are in use.

    Attributes:
        table: The file.
        time_column: Its time column. Empty if the times were generated.
        columns: Its value and series columns.
        unsorted_s: The file's times, if they are out of order.
        seconds: The sorted times of the rows in use.
        clock: The time base of `seconds`.
    """

    table: Table
    time_column: str
    columns: TraceColumns
    unsorted_s: Floats | None
    seconds: Floats
    clock: TimeBase

    @cached_property
    def row_indices(self) -> Ints:
        """The row index in the file of each element of `seconds`."""
        if self.unsorted_s is None:
            return np.arange(len(self.seconds))
        return np.argsort(self.unsorted_s, kind="stable")[: len(self.seconds)]

    def reject_outliers(self) -> None:
        """Reject isolated distant timestamps, which are invalid dates and would extend the grid over years."""
        if outlier := sampling.find_outlier_timestamp(self.seconds):
            problem = f"is {format_duration(outlier[1])} away from the rest of the trace. Correct it, or remove the row"
            raise self.table.make_cell_error(self.row_indices[outlier[0]], self.time_column, problem)

    @cached_property
    def _series(self) -> tuple[NDArray[np.integer] | None, list[str]]:
        """The series code of each row, and the series names in order of first appearance."""
        if not self.columns.series:
            return None, [""]
        codes, names = read_series_labels(self.table, self.columns.series)
        if self.unsorted_s is not None or len(self.seconds) < len(codes):
            codes, used = pd.factorize(codes[self.row_indices])
            names = names[used]
        if len(names) > MAX_SERIES:
            raise InputError(
                f"'{'+'.join(self.columns.series)}' has {len(names):,} series; the limit is {MAX_SERIES:,}. "
                "Reduce the trace, or check the column.",
                file=self.table.path,
                setting="series_column",
            )
        return codes, list(names)

    def _split_by_series(self, values: NDArray) -> list[NDArray]:
        """Split `values`, which is aligned with `seconds`, into one array per series."""
        codes, names = self._series
        if codes is None:
            return [values]
        if len(names) <= _MAX_MASKED_SERIES:
            return [values.compress(codes == code) for code in range(len(names))]
        order = np.argsort(codes.astype(np.int16), kind="stable")  # short integers get a radix sort
        return np.split(values[order], np.bincount(codes).cumsum()[:-1])

    def _check_size(self, step_count: int, step_s: float, series_count: int) -> None:
        span = f"The trace spans {step_count:,} complete steps of {format_duration(step_s)}"
        if step_count < 2:
            raise InputError(
                f"{span}. Set a shorter step, or check {format_setting('time_unit')}.",
                file=self.table.path,
                setting="step",
            )
        if series_count > MAX_SERIES or step_count * series_count > MAX_STEPS:
            limits = f"the limits are {MAX_SERIES:,} series and {MAX_STEPS:,} steps in all"
            raise InputError(
                f"{span} in {series_count:,} series; {limits}. Reduce the trace, or set a longer step.",
                file=self.table.path,
                setting="step",
            )
