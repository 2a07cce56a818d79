"""The input of an attribution: a meter's readings, the processes' lifetimes, and any CPU and GPU time."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from joulery_values.arguments import convert_arguments, convert_fields
from joulery_values.display import format_record
from joulery_values.frames import find_index
from joulery_values.times import (
    Calendar,
    Duration,
    Durations,
    Times,
    convert_duration,
    convert_durations,
    convert_numbers,
    convert_times,
    merge_calendars,
    restore_dates,
)
from simcore.arrays import Bools, Floats, Ints, Strings

MAX_WATTS = 1e12
_MAX_GAP_STEPS = 5  # in median spacings of the readings


def _set_columns(record: object, **columns: NDArray) -> None:
    """Validate `columns`, and assign them to the fields of the frozen dataclass `record`."""
    if len({values.shape for values in columns.values()}) > 1 or any(values.ndim != 1 for values in columns.values()):
        raise ValueError(
            f"{', '.join(columns)} must be one-dimensional and of equal length, but have the shapes "
            f"{', '.join(str(values.shape) for values in columns.values())}"
        )
    for name, values in columns.items():
        if values.dtype.kind == "f" and not np.isfinite(values).all():
            raise ValueError(f"{name} must be finite, but contains {values[~np.isfinite(values)][0]}")
        object.__setattr__(record, name, values)


class _Table:
    """What a table remembers of its arguments, for the frames of a result. Neither attribute is a dataclass field."""

    calendar: Calendar | None = None
    index: Any = None

    def _convert_times(self, **columns: Times) -> dict[str, Floats]:
        """Return `columns` in seconds, and set `calendar` to their common one."""
        converted = {name: convert_times(values, name) for name, values in columns.items()}
        vars(self)["calendar"] = merge_calendars({name: calendar for name, (_, calendar) in converted.items()})
        return {name: seconds for name, (seconds, _) in converted.items()}

    def restore_times(self, **columns: Floats) -> dict[str, Any]:
        """Return time columns unchanged or, if the table was given dates, as dates without the suffix `_s`."""
        if self.calendar is None:
            return columns
        return {name.removesuffix("_s"): restore_dates(seconds, self.calendar) for name, seconds in columns.items()}


def _check_rows(is_invalid: Bools, requirement: str, **columns: NDArray) -> None:
    """Raise `ValueError` with `requirement` and the values of `columns` in the first invalid row, if there is one."""
    if is_invalid.any():
        values = " and ".join(f"{name} {column[is_invalid][0]}" for name, column in columns.items())
        raise ValueError(f"{requirement}, but row {is_invalid.argmax()} has {values}")


@dataclass(frozen=True, init=False)
class Meter(_Table):
    """Power readings over ordered, non-overlapping intervals. Any time between two intervals is a gap.

    Times are seconds, durations since any origin, or dates, which are stored as Unix times. Naive dates count as UTC.
    All tables of one `Problem` must have seconds or durations, all naive dates, or all timezone-aware dates.

    Args:
        start_s: The start of each interval.
        end_s: The end of each interval.
        watts: The mean power in each interval, in watts.

    Attributes:
        calendar: The time zone of the dates, or None if the times were not dates.
        index: The pandas index of the arguments that were a `pd.Series`, or None.

    Raises:
        ValueError: The arrays are empty, differ in length or are not finite, an interval is empty or starts before
            the previous one ends, a power is outside 0 to `MAX_WATTS`, a time is NaT, the times differ in their form,
            or two indexes differ.
    """

    start_s: Floats
    end_s: Floats
    watts: Floats

    __repr__ = format_record

    def __init__(self, start_s: Times, end_s: Times, watts: ArrayLike) -> None:
        _set_columns(self, **self._convert_times(start_s=start_s, end_s=end_s), watts=convert_numbers(watts, "watts"))
        vars(self)["index"] = find_index(start_s=start_s, end_s=end_s, watts=watts)
        if not len(self):
            raise ValueError("a meter needs at least one reading, but watts is empty")
        _check_rows(
            (self.end_s <= self.start_s) | np.r_[False, self.start_s[1:] < self.end_s[:-1]],
            "a meter's intervals must be non-empty, non-overlapping and in ascending order",
            start_s=self.start_s,
            end_s=self.end_s,
        )
        _check_rows(
            (self.watts < 0) | (self.watts > MAX_WATTS),
            f"a meter's readings must be between 0 and {MAX_WATTS:g} W",
            watts=self.watts,
        )

    @classmethod
    def from_readings(cls, times_s: Times, watts: ArrayLike, max_gap_s: Duration | None = None) -> Meter:
        """Build a meter in which each reading holds until the next one.

        The last reading, and each reading before a gap, holds for the median spacing.

        Args:
            times_s: The time of each reading, in ascending order: seconds, durations or dates.
            watts: The power of each reading, in watts.
            max_gap_s: The longest spacing that is not a gap, in seconds or as a duration. By default it is derived
                from the spacings.

        Returns:
            The meter, with the pandas index of the arguments.

        Raises:
            ValueError: There are fewer than two readings, or the constructor rejects them.
        """
        index = find_index(times_s=times_s, watts=watts)
        times_s, calendar = convert_times(times_s, "times_s")
        max_gap_s = None if max_gap_s is None else convert_duration(max_gap_s, "max_gap_s")
        if times_s.size < 2:
            raise ValueError(f"a meter needs at least two readings, but times_s has {times_s.size}")
        spacing_s = np.diff(times_s)
        is_contiguous = np.r_[spacing_s <= (max_gap_s or compute_max_gap_s(spacing_s)), False]
        default_end_s = np.minimum(times_s + np.median(spacing_s), np.r_[times_s[1:], np.inf])
        meter = cls(times_s, np.where(is_contiguous, np.roll(times_s, -1), default_end_s), watts)
        vars(meter).update(calendar=calendar, index=index)
        return meter

    def __len__(self) -> int:
        return len(self.watts)

    @cached_property
    def seconds(self) -> Floats:
        """The duration of each reading."""
        return self.end_s - self.start_s

    @cached_property
    def step_s(self) -> float:
        """The median duration of a reading, in seconds."""
        return float(np.median(self.seconds))

    @property
    def before_gap(self) -> Bools:
        """Whether each reading is followed by a gap."""
        return np.r_[self.start_s[1:] > self.end_s[:-1], False]

    @convert_arguments
    def find_overlapping_readings(self, start_s: Floats, end_s: Floats) -> tuple[Ints, Ints]:
        """Find the start index and the exclusive stop index of the readings that overlap each interval, in seconds."""
        start = np.searchsorted(self.end_s, start_s, side="right")
        return start, np.where(end_s > start_s, np.maximum(np.searchsorted(self.start_s, end_s), start), start)

    def merge_readings(self, merge_factor: int) -> Meter:
        """Merge up to `merge_factor` consecutive readings into one, preserving the energy and every gap."""
        starts = np.flatnonzero((np.arange(len(self)) % merge_factor == 0) | np.roll(self.before_gap, 1))
        watts = np.add.reduceat(self.watts * self.seconds, starts) / np.add.reduceat(self.seconds, starts)
        meter = Meter(self.start_s[starts], self.end_s[np.r_[starts[1:], len(self)] - 1], watts)
        vars(meter).update(calendar=self.calendar, index=None if self.index is None else self.index[starts])
        return meter


def compute_max_gap_s(spacing_s: Floats) -> float:
    """Compute the longest spacing of two readings that is not a gap, from all spacings. Both are in seconds."""
    median_s, p90_s = np.quantile(spacing_s, [0.5, 0.9], method="lower")
    return float(max(_MAX_GAP_STEPS * median_s, 2 * p90_s))


@dataclass(frozen=True, init=False)
class Processes(_Table):
    """The lifetimes of the processes. A process is alive for start_s <= t < end_s.

    Args:
        program: The program name of each process. The processes of one program share parameters in the fit.
        start_s: The start time of each process: seconds, durations or dates, as in `Meter`.
        end_s: The end time of each process, in the same form.

    Attributes:
        calendar: The time zone of the dates, or None if the times were not dates.
        index: The pandas index of the arguments that were a `pd.Series`, or None. `Attribution.to_frame` has it.

    Raises:
        ValueError: The arrays are empty, differ in length or are not finite, a process ends before it starts, a time
            is NaT, the times differ in their form, or two indexes differ.
    """

    program: Strings
    start_s: Floats
    end_s: Floats

    __repr__ = format_record

    def __init__(self, program: ArrayLike, start_s: Times, end_s: Times) -> None:
        _set_columns(self, program=np.asarray(program, object), **self._convert_times(start_s=start_s, end_s=end_s))
        vars(self)["index"] = find_index(program=program, start_s=start_s, end_s=end_s)
        if not len(self):
            raise ValueError("there must be at least one process, but program is empty")
        _check_rows(
            self.end_s < self.start_s, "a process must not end before it starts", start_s=self.start_s, end_s=self.end_s
        )

    def __len__(self) -> int:
        return len(self.program)

    @cached_property
    def programs(self) -> list[str]:
        """The distinct program names, in order of first appearance."""
        return list(dict.fromkeys(self.program))

    @cached_property
    def program_index(self) -> Ints:
        """The index in `programs` of each process's program."""
        index_by_name = {name: index for index, name in enumerate(self.programs)}
        return np.array([index_by_name[name] for name in self.program])


@dataclass(frozen=True, init=False)
class CpuTime(_Table):
    """The CPU time that processes used in intervals. The rows are sorted by `start_s`.

    GPU time has the same representation, with GPU seconds in `cpu_s`.

    Args:
        process: The position in `Processes` of each row's process, from 0. It is not a label of a pandas index.
        start_s: The start of each interval: seconds, durations or dates, as in `Meter`.
        end_s: The end of each interval, in the same form.
        cpu_s: The CPU time used in each interval, in seconds or as durations.

    Raises:
        ValueError: The arrays differ in length or are not finite, an interval is empty, a CPU time is negative or a
            date, a time is NaT, or the times differ in their form.
    """

    process: Ints
    start_s: Floats
    end_s: Floats
    cpu_s: Floats

    __repr__ = format_record

    def __init__(self, process: ArrayLike, start_s: Times, end_s: Times, cpu_s: Durations) -> None:
        columns: dict[str, NDArray[Any]] = {
            "process": convert_numbers(process, "process", np.int64),
            **self._convert_times(start_s=start_s, end_s=end_s),
            "cpu_s": convert_durations(cpu_s, "cpu_s"),
        }
        _set_columns(self, **columns)
        _check_rows(
            (self.end_s <= self.start_s) | (self.cpu_s < 0),
            "CPU time must be non-negative, in intervals that end after they start",
            **columns,
        )
        order = np.argsort(self.start_s, kind="stable")
        _set_columns(self, **{name: values[order] for name, values in columns.items()})

    @cached_property
    def _cumulative_max_end_s(self) -> Floats:
        return np.maximum.accumulate(self.end_s)

    @convert_arguments
    def find_rows(self, start_s: float, end_s: float) -> slice:
        """Find a slice that contains every row that overlaps the interval from `start_s` to `end_s`, in seconds."""
        return slice(np.searchsorted(self._cumulative_max_end_s, start_s), np.searchsorted(self.start_s, end_s))


@dataclass(frozen=True)
class Problem:
    """The input of `attribute`.

    Attributes:
        meter: The power readings.
        processes: The lifetimes of the processes.
        cpu: The CPU time of the processes, if it is known.
        static_w: The power of the idle machine in watts, or None to estimate it.
        lag_s: The delay of the meter's clock, in seconds or as a duration, or None to estimate it. It is negative if
            the meter is early.
        gpu: The GPU time of the processes, if it is known.

    Raises:
        ValueError: `static_w` is outside 0 to `MAX_WATTS`, `lag_s` is not finite, `cpu` or `gpu` has an invalid
            process index, the tables mix seconds, naive dates and timezone-aware dates, or no process is alive in any
            reading.
    """

    meter: Meter
    processes: Processes
    cpu: CpuTime | None = None
    static_w: float | None = None
    lag_s: float | None = None
    gpu: CpuTime | None = None

    __repr__ = format_record

    def __post_init__(self) -> None:
        convert_fields(self)
        tables = {"meter": self.meter, "processes": self.processes, "cpu": self.cpu, "gpu": self.gpu}
        merge_calendars({name: table.calendar for name, table in tables.items() if table is not None})
        if not 0 <= (self.static_w or 0) <= MAX_WATTS or not np.isfinite(self.lag_s or 0):
            raise ValueError(
                f"static_w is {self.static_w} and lag_s is {self.lag_s}; static_w must be between 0 and "
                f"{MAX_WATTS:g} W, and lag_s must be finite"
            )
        for name, usage in [("cpu", self.cpu), ("gpu", self.gpu)]:
            if usage:
                _check_rows(
                    (usage.process < 0) | (usage.process >= len(self.processes)),
                    f"each process index in {name} must be from 0 to {len(self.processes) - 1}",
                    process=usage.process,
                )
        if not self.has_overlap(self.lag_s or 0.0):
            raise ValueError(f"no process is alive in any of the meter's readings, with lag_s {self.lag_s or 0:g}")

    @convert_arguments
    def has_overlap(self, lag_s: float) -> bool:
        """Return whether any process is alive in any reading, if the meter's delay is `lag_s` seconds."""
        return bool(np.less(*self.find_reading_spans(lag_s)).any())

    @convert_arguments
    def find_reading_spans(self, lag_s: float | None = None) -> tuple[Ints, Ints]:
        """Find the start index and the exclusive stop index of the readings in each process's lifetime.

        Args:
            lag_s: The meter's delay in seconds. The default is the problem's, or 0 if that is None.
        """
        lag_s = (self.lag_s or 0.0) if lag_s is None else lag_s
        return self.meter.find_overlapping_readings(self.processes.start_s + lag_s, self.processes.end_s + lag_s)

    def count_alive_processes(self) -> Ints:
        """Count the processes that are alive in each reading."""
        starts, stops = (np.bincount(indexes, minlength=len(self.meter) + 1) for indexes in self.find_reading_spans())
        return np.cumsum(starts - stops)[:-1]
