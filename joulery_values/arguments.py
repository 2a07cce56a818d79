"""Converts arguments and fields by their names, which carry their units: a name that ends in `_s` is in seconds."""

import inspect
from collections.abc import Callable, Sized
from functools import wraps
from typing import Any

from joulery_values.times import convert_durations, convert_numbers, is_temporal

_PLAIN_TYPES = frozenset({float, int, bool, str, type(None)})


def is_in_seconds(name: str) -> bool:
    """Return whether an argument's `name` has the unit of a time, and not of a rate."""
    return name.endswith("_s") and not name.endswith("per_s")


def convert_argument(value: Any, name: str) -> Any:
    """Return `value` with its durations in seconds, also in named tuples. A value without any is returned unchanged.

    Raises:
        ValueError: If `value` contains a date or NaT, or contains a duration although `name` is not in seconds.
    """
    if type(value) in _PLAIN_TYPES or not is_temporal(value):
        return value
    if hasattr(value, "_fields"):
        return value._make(map(convert_argument, value, value._fields, strict=True))
    if isinstance(value, list | tuple) and any(item is None or isinstance(item, Sized) for item in value):
        return [convert_argument(item, name) for item in value]
    seconds = convert_durations(value, name) if is_in_seconds(name) else convert_numbers(value, name)
    return seconds if seconds.ndim else float(seconds)


def convert_fields(record: Any) -> None:
    """Apply `convert_argument` to each field of the dataclass `record`, in place even if it is frozen."""
    for name in record.__dataclass_fields__:
        value = getattr(record, name, None)
        if type(value) not in _PLAIN_TYPES:
            object.__setattr__(record, name, convert_argument(value, name))


def convert_arguments[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Decorate a function without `*args`, so that `convert_argument` is applied to each of its arguments."""
    names = inspect.getargs(function.__code__).args

    @wraps(function)
    def call_converted(*args: P.args, **keywords: P.kwargs) -> R:
        untyped_function: Callable[..., R] = function
        return untyped_function(
            *map(convert_argument, args, names, strict=False),
            *args[len(names) :],
            **{name: convert_argument(value, name) for name, value in keywords.items()},
        )

    return call_converted
