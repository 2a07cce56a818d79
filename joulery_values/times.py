"""Converts dates and durations of Python, NumPy and pandas to seconds, without importing pandas.

`np.asarray(dates, float)` returns a count of the dtype's unit, which may be anything from days to nanoseconds. Every
public argument therefore goes through a function of this module, whose errors name the argument.
"""

from collections.abc import Mapping, Sequence
from datetime import UTC, date, datetime, timedelta, tzinfo
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

type Duration = float | timedelta | np.timedelta64
type Durations = ArrayLike | timedelta | Sequence[Duration]
type Date = date | np.datetime64
type Times = Durations | date | Sequence[Date]
type _Floats = NDArray[np.float64]

_TEMPORAL_TYPES = (date, timedelta, np.datetime64, np.timedelta64)
_EPOCH, _SECOND = np.datetime64(0, "s"), np.timedelta64(1, "s")


class Calendar(NamedTuple):
    """Marks seconds as Unix times that were given as dates. Naive dates have no `time_zone`, and count as UTC."""

    time_zone: tzinfo | None = None


def is_temporal(values: object) -> bool:
    """Return whether `values` is or contains a date, a duration or NaT."""
    if isinstance(values, _TEMPORAL_TYPES):
        return True
    if (dtype := getattr(values, "dtype", None)) is not None:
        if (kind := getattr(dtype, "kind", "O")) != "O":
            return kind in "mM"
        array = np.asarray(values)
        return array.dtype.kind in "mM" or (array.dtype.kind == "O" and is_temporal(array.ravel().tolist()))
    if isinstance(values, list | tuple) and not {float, int, str}.issuperset(map(type, values)):
        return any(map(is_temporal, values))
    return type(values).__name__ == "DataFrame" and is_temporal(np.asarray(values))


def convert_numbers(values: Any, name: str, dtype: type = float) -> NDArray[Any]:
    """Return the argument `name`, which is not a time, as an array of `dtype`.

    Raises:
        ValueError: If `values` contains a date, a duration or anything else that is not a number.
    """
    if is_temporal(values):
        raise ValueError(f"{name} must be numeric, but contains a date or a duration")
    try:
        return np.asarray(values, dtype)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be numeric: {error}") from None


def convert_durations(values: Durations, name: str) -> _Floats:
    """Return the durations or elapsed times of the argument `name` in seconds. Numbers are seconds already.

    Raises:
        ValueError: If `values` contains a date, NaT, or a duration in months or years.
    """
    seconds, calendar = convert_times(values, name)
    if calendar:
        raise ValueError(
            f"{name} must be seconds or durations, but contains a date. For an elapsed time, subtract the date of "
            "time 0"
        )
    return seconds


def convert_duration(value: Duration, name: str) -> float:
    """Return the scalar argument `name` in seconds, as `convert_durations` does."""
    return float(convert_durations(value, name))


def convert_times(values: Times, name: str, allows_missing: bool = False) -> tuple[_Floats, Calendar | None]:
    """Convert the argument `name` to seconds: dates to Unix times, and durations to their length.

    Args:
        values: A scalar or an array of dates, of durations, or of numbers, which are seconds already.
        name: The argument's name, for error messages.
        allows_missing: Whether NaT becomes NaN. Otherwise it is rejected.

    Returns:
        The seconds, and the calendar if `values` are dates. Pass the calendars of related arguments to
        `merge_calendars`.

    Raises:
        ValueError: If `values` contains NaT or a duration in months or years, or mixes dates with other values or
            naive with timezone-aware dates.
    """
    if not is_temporal(values):
        return convert_numbers(values, name), None
    dtype = getattr(values, "dtype", None)
    if getattr(dtype, "kind", "O") in "mM":
        time_zone = getattr(dtype, "tz", None)
        array = np.asarray(values, f"M8[{getattr(dtype, 'unit', 'us')}]" if time_zone else None)
    else:
        time_zone, array = None, np.empty(0, object)
    if array.dtype.kind in "mM":
        seconds, calendar = _convert_array(array, name), Calendar(time_zone) if array.dtype.kind == "M" else None
    else:
        seconds, calendar = _convert_objects(values, name)
    if not allows_missing and np.isnan(seconds).any():
        raise ValueError(f"{name} must not contain NaT, but does at position {np.isnan(seconds).argmax()}")
    return seconds, calendar


def merge_calendars(calendars: Mapping[str, Calendar | None]) -> Calendar | None:
    """Return the first of the `calendars` of related arguments, whose names are the keys.

    Raises:
        ValueError: Unless the arguments are all seconds, all naive dates, or all timezone-aware dates.
    """
    (first_name, first), *others = calendars.items()
    for name, calendar in others:
        if _describe_calendar(calendar) != _describe_calendar(first):
            raise ValueError(
                f"{first_name} has {_describe_calendar(first)}, but {name} has {_describe_calendar(calendar)}. "
                "Give both in the same form"
            )
    return first


def restore_dates(seconds: ArrayLike, calendar: Calendar | None) -> Any:
    """Invert `convert_times`: return a `pd.DatetimeIndex` in microseconds, or `seconds` if `calendar` is None."""
    if calendar is None:
        return seconds
    import pandas as pd

    dates = pd.DatetimeIndex(np.round(np.asarray(seconds, float) * 1e6).astype("M8[us]"))
    return dates.tz_localize(UTC).tz_convert(calendar.time_zone) if calendar.time_zone else dates


def _describe_calendar(calendar: Calendar | None) -> str:
    if calendar is None:
        return "seconds or durations"
    return "timezone-aware dates" if calendar.time_zone else "naive dates"


def _convert_array(array: NDArray[Any], name: str) -> _Floats:
    if array.dtype.kind == "M":
        return np.asarray((array - _EPOCH) / _SECOND)
    if (unit := np.datetime_data(array.dtype)[0]) in ("Y", "M", "generic") and not np.isnat(array).all():
        raise ValueError(f"{name} has the timedelta64 unit {unit!r}, which has no fixed length in seconds")
    return np.full(array.shape, np.nan) if unit in ("Y", "M", "generic") else np.asarray(array / _SECOND)


def _convert_objects(values: Any, name: str) -> tuple[_Floats, Calendar | None]:
    """Convert each element alone, because NumPy gives a number among timedelta64 values the unit of those."""
    if isinstance(values, _TEMPORAL_TYPES):
        return _convert_scalar(values, name)
    items = values if isinstance(values, list | tuple) else list(np.atleast_1d(np.asarray(values)))
    pairs = [convert_times(item, name, allows_missing=True) for item in items]
    calendars = {
        f"{name}[{position}]": calendar
        for position, (seconds, calendar) in enumerate(pairs)
        if not np.isnan(seconds).all()
    }
    return np.array([seconds for seconds, _ in pairs]), merge_calendars(calendars) if calendars else None


def _convert_scalar(value: Any, name: str) -> tuple[_Floats, Calendar | None]:
    if value != value:  # pd.NaT
        return np.array(np.nan), None
    if isinstance(value, timedelta):
        # Unlike `pd.Timedelta.total_seconds`, `asm8` keeps nanoseconds.
        return _convert_array(np.asarray(getattr(value, "asm8", value), "m8"), name), None
    time_zone = value.tzinfo if isinstance(value, datetime) else None
    utc_value = value.astimezone(UTC).replace(tzinfo=None) if time_zone else value
    return _convert_array(np.asarray(np.datetime64(utc_value, "us")), name), Calendar(time_zone)
