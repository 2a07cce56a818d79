"""A schedule file that is reread when it changes, and whose faults never allow more power."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from flows.control.state import ControlState, SavedSchedule
from flows.errors import InputError, wrap_input_errors
from flows.formatting import format_duration
from simcore.arrays import Floats
from simcore.steps import StepPower, combine_powers

type Rows = tuple[Floats, Floats]  # times in seconds since 1970, and values

SETTLE_S = 1.0  # a file that was modified more recently may still be incomplete


class WatchedSchedule:
    """A file of values over wall-clock time, of which a higher one allows more power.

    While the file is missing, invalid, truncated or stale, its last valid rows apply, without their increases.

    Args:
        key: The setting that names the file, and its key in `state`.
        path: The file.
        read_rows: Parses `path`, or raises `InputError`.
        state: Receives the last valid rows.
        max_age_s: The age of the file at which it is stale. None means never.
    """

    def __init__(
        self, key: str, path: Path, read_rows: Callable[[], Rows], state: ControlState, max_age_s: float | None = None
    ) -> None:
        self.key, self._path, self._read_rows, self._state, self._max_age_s = key, path, read_rows, state, max_age_s
        self._signature: tuple[int, ...] = ()
        self._rows: Rows = np.empty(0), np.empty(0)

    def read_steps(self, now_s: float) -> tuple[StepPower, str | None]:
        """Return the values from `now_s` on, and the file's fault, if any.

        Raises:
            InputError: If the file is invalid, and no valid content is known.
        """
        saved = self._state.schedules.get(self.key)
        try:
            age_s = now_s - self._refresh_rows()
        except InputError as error:
            if saved is None:
                raise
            return _freeze_schedule(saved, now_s, now_s), str(error)
        times_s, values = self._rows
        steps = _build_steps(times_s, values, now_s)
        content = SavedSchedule(times_s=times_s.tolist(), values=values.tolist())
        if saved and _is_truncated(self._rows, saved):
            saved.unconfirmed = content
            fault = (
                f"{self._path}: it lacks the last {len(saved.times_s) - len(times_s):,} of its earlier rows, and may "
                "be truncated. To confirm that, append a row with another time."
            )
            return _freeze_schedule(saved, now_s, now_s), fault
        if saved and abs(age_s) < SETTLE_S:
            saved.unconfirmed = content
            previous = _build_steps(np.array(saved.times_s), np.array(saved.values), now_s)
            if saved.fault_since_s is not None:
                previous = _freeze_schedule(saved, now_s, now_s)
            return combine_powers(np.minimum, steps, previous), None
        if self._max_age_s is not None and age_s > self._max_age_s:
            saved = self._state.schedules.setdefault(self.key, content)
            if (saved.times_s, saved.values) != (content.times_s, content.values):  # such as a restored backup
                saved.unconfirmed = content
            fault = f"{self._path}: it is older than cap_max_age, {format_duration(self._max_age_s)}. Update it."
            return _freeze_schedule(saved, round(now_s - age_s + self._max_age_s), now_s), fault
        self._state.schedules[self.key] = content
        return steps, None

    def _refresh_rows(self) -> float:
        """Parse the file if it has changed, and return its modification time."""
        with wrap_input_errors(self._path, OSError):
            status = self._path.stat()
        if (signature := (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)) != self._signature:
            self._rows = self._read_rows()
            self._signature = signature
        return status.st_mtime


def _build_steps(times_s: Floats, values: Floats, origin_s: float) -> StepPower:
    """The first row also applies before its time."""
    return StepPower(times_s - times_s[0], values).shift_origin(origin_s - times_s[0])


def _freeze_schedule(saved: SavedSchedule, fault_since_s: float, now_s: float) -> StepPower:
    """Record the start of a fault, and return the running minimum of `saved` since then, from `now_s` on."""
    if saved.fault_since_s is None:
        saved.fault_since_s = fault_since_s
    steps = _build_steps(np.array(saved.times_s), np.array(saved.values), saved.fault_since_s)
    if newer := saved.unconfirmed:
        newer_steps = _build_steps(np.array(newer.times_s), np.array(newer.values), saved.fault_since_s)
        steps = combine_powers(np.minimum, steps, newer_steps)
    return StepPower(steps.times_s, np.minimum.accumulate(steps.watts)).shift_origin(now_s - saved.fault_since_s)


def _is_truncated(rows: Rows, saved: SavedSchedule) -> bool:
    """Whether `rows` are a proper prefix of `saved`. The last value may have lost digits."""
    times_s, values = rows
    last = len(times_s) - 1
    return bool(
        len(times_s) < len(saved.times_s)
        and np.array_equal(times_s, saved.times_s[: last + 1])
        and np.array_equal(values[:last], saved.values[:last])
        and values[last] <= saved.values[last]
    )
