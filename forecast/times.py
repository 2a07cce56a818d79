"""Conversion of pandas, NumPy and standard library times to seconds and to the steps of a regular grid."""

import datetime
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from forecast.errors import ForecastError
from joulery_values.times import Duration as Duration
from joulery_values.times import convert_duration

type Date = datetime.date | np.datetime64 | str
type Position = int | np.integer | Date
type Positions = Position | Sequence[Position] | np.ndarray | pd.Index | pd.Series

_DAY = pd.Timedelta(days=1)


def convert_duration_s(value: Duration, name: str) -> float:
    """Convert the argument `name`, a number of seconds or a timedelta, to seconds. Raise `ForecastError` otherwise."""
    try:
        return convert_duration(value, name)
    except ValueError as error:
        raise ForecastError(str(error)) from error


def parse_dates(values: object, name: str) -> pd.DatetimeIndex:
    """Convert the argument `name`, dates or ISO 8601 strings, to an index. Raise `ForecastError` otherwise."""
    index = pd.Index(values)
    if index.inferred_type in ("datetime64", "datetime", "date", "string"):
        try:
            dates = pd.DatetimeIndex(pd.to_datetime(index, format="ISO8601"))
        except ValueError as error:
            raise ForecastError(f"{name} must have ISO 8601 dates in one time zone: {error}") from error
        if dates.hasnans:
            raise ForecastError(f"{name} has a missing date (NaT). Remove it.")
        return dates
    raise ForecastError(f"{name} has values of type {index.dtype}, but needs dates. Convert it with pd.to_datetime.")


@dataclass(frozen=True)
class TimeAxis:
    """The dates of the steps of a series.

    Attributes:
        start: The start of step 0, with its time zone if it has one.
        is_wall_clock: Whether steps are equal on the local clock, as local days are, and not in elapsed time.
    """

    start: pd.Timestamp
    is_wall_clock: bool = False

    @classmethod
    def infer(cls, dates: pd.DatetimeIndex, step_s: float | None, name: str) -> tuple[TimeAxis, float]:
        """Return the axis and the step in seconds of the sorted, unique `dates`. The step is the commonest interval.

        Raises:
            ForecastError: `step_s` is not that step, or is None although there is only one date.
        """
        if len(dates) < 2:
            if step_s is None:
                raise ForecastError(f"{name} has only one date, so its step is unknown. Give step_s.")
            return cls(dates[0]), step_s
        local_intervals = pd.Series(dates.tz_localize(None)).diff()[1:]
        is_wall_clock = dates.tz is not None and bool(
            ((local_intervals % _DAY == pd.Timedelta(0)) & (local_intervals >= _DAY)).all()
        )
        intervals = local_intervals if is_wall_clock else pd.Series(dates).diff()[1:]
        shortest_s, commonest_s = (convert_duration_s(step, name) for step in (intervals.min(), intervals.mode()[0]))
        if step_s is not None and not math.isclose(step_s, shortest_s):
            raise ForecastError(f"{name} has dates {shortest_s:g} s apart, but step_s is {step_s:g}. Resample it.")
        return cls(dates[0], is_wall_clock), step_s or commonest_s

    @property
    def clock_s(self) -> float:
        """The local wall-clock time of `start`, in seconds since 1970."""
        return float(self.start.tz_localize(None).timestamp())

    def compute_dates(self, indexes: NDArray[np.int64], step_s: float) -> pd.DatetimeIndex:
        """Compute the start of each of the steps `indexes`."""
        offsets = pd.to_timedelta(indexes * round(step_s * 1e9), unit="ns")
        if self.is_wall_clock:
            local_dates = self.start.tz_localize(None) + offsets
            is_dst = np.ones(len(indexes), bool)
            dates = local_dates.tz_localize(self.start.tz, ambiguous=is_dst, nonexistent="shift_forward")
        else:
            dates = self.start + offsets
        return dates.as_unit(self.start.unit) if step_s % 1 == 0 else dates

    def locate_dates(self, dates: pd.DatetimeIndex, step_s: float, name: str) -> NDArray[np.int64]:
        """Find the step that starts at each of `dates`, the argument `name`. A naive date is in the zone of `start`.

        Raises:
            ForecastError: A date is not the start of a step, is ambiguous, or has a zone although `start` has none.
        """
        zone = self.start.tz
        if dates.tz is not None and zone is None:
            raise ForecastError(f"{name} has the time zone {dates.tz}, but the series has none. Use one or neither.")
        if self.is_wall_clock:
            local_dates = dates if dates.tz is None else dates.tz_convert(zone).tz_localize(None)
            offsets = local_dates - self.start.tz_localize(None)
        else:
            try:
                offsets = (dates.tz_localize(zone) if dates.tz is None else dates) - self.start
            except ValueError as error:
                raise ForecastError(f"{name} has a date that needs a UTC offset in {zone}: {error}") from error
        indexes, remainders = np.divmod(offsets.to_numpy("timedelta64[ns]").astype(np.int64), round(step_s * 1e9))
        if remainders.any():
            raise ForecastError(
                f"{name} has the date {dates[remainders != 0][0]}, which is not a whole number of steps of "
                f"{step_s:g} s from {self.start}. Resample or round it to that step."
            )
        return indexes
