"""Piecewise-constant time series, such as caps, prices and carbon intensities."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from flows.errors import InputError
from flows.ingest.tables.alternatives import reject_alternatives
from flows.ingest.tables.dst import is_transition_time
from flows.ingest.tables.table import Table
from flows.ingest.tables.times import TimeBase, Times


class Schedule(NamedTuple):
    """A file's rows sorted by time, in the file's time base. Each value applies until the next row."""

    path: Path
    times_s: NDArray[np.float64]
    values: NDArray[np.float64]
    clock: TimeBase
    notes: list[str]

    def shift_origin(self, origin_s: float | None) -> Schedule:
        """Return the schedule from time 0 on. For dates, time 0 is the epoch time `origin_s`, or else the first row."""
        times_s, name = self.times_s, self.path.name
        if self.clock.is_dated:
            times_s = times_s - (times_s[0] if origin_s is None else origin_s)
        notes = [*self.notes]
        if times_s[0] > 0:
            notes.append(f"{name} starts {times_s[0]:,.0f} s after the work, so its first value also holds before.")
        if len(times_s) > 1 and times_s[-1] <= 0:
            notes.append(f"{name} ends before the work starts, so only its last value applies.")
        active_index = max(int(np.searchsorted(times_s, 0, side="right")) - 1, 0)
        return self._replace(
            times_s=np.r_[0, times_s[active_index + 1 :]], values=self.values[active_index:], notes=notes
        )

    def check_zone(self, other: TimeBase, other_name: str, assume_utc: bool = False) -> None:
        """Raise `InputError` if only one of two dated time bases has a time zone, as they could be hours apart.

        Args:
            other: The other time base.
            other_name: The name of its source, for the message.
            assume_utc: Accept naive times if the other time base is UTC.
        """
        offsets_s = [self.clock.offset_s, other.offset_s]
        if (
            self.clock.is_dated
            and other.is_dated
            and offsets_s.count(None) == 1
            and not (assume_utc and 0 in offsets_s)
        ):
            naive, zoned = (self.path.name, other_name)[:: 1 if self.clock.offset_s is None else -1]
            raise InputError(
                f"The times of {zoned} have a zone, and those of {naive} have none. Set time_zone for {naive}, such "
                "as Europe/Berlin or UTC.",
                file=self.path,
                setting="time_zone",
            )


def build_schedule(
    table: Table, time_column: str, starts: Times, values: NDArray[np.float64], quantity: str
) -> Schedule:
    """Sort and deduplicate `values` by `starts`. `quantity` names them in the error for conflicting rows.

    Rows whose start or value is NaN are skipped; the caller reports them.
    """
    is_known = ~(np.isnan(starts.seconds) | np.isnan(values))
    rows = slice(None) if is_known.all() else is_known  # a slice avoids two copies
    seconds, clock, all_values, values = starts.seconds[rows], starts.clock, values, values[rows]
    times_s, first_rows, time_indices = np.unique(seconds, return_index=True, return_inverse=True)
    is_conflict = values != values[first_rows][time_indices]
    setting = "time_zone" if clock == TimeBase(True) else None
    if is_conflict.any() and not (setting and is_transition_time(seconds[is_conflict]).all()):
        reject_alternatives(table, starts.seconds, all_values)
    hint = "Keep one row, or set the time zone if DST ended" if setting else "Keep one row"
    if is_conflict.any():
        problem = f"is duplicated with different {quantity}. {hint}"
        raise table.make_cell_error(int(np.flatnonzero(is_known)[is_conflict.argmax()]), time_column, problem, setting)
    table.record_duplicate_rows(len(seconds) - len(times_s))
    if (np.diff(first_rows) < 0).any():
        table.notes.append(f"{table.path.name}: the rows were put in order of time.")
    return Schedule(table.path, times_s, values[first_rows], clock, table.notes)
