"""Runs entry points as plain Python under `NUMBA_DISABLE_JIT=1`, so that a debugger can step through an engine.

Compiled code reads a record's fields as attributes, widens integers to 64 bits, and divides by zero without an
exception. The views here give interpreted code the same semantics, on the same memory.
"""

from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any

import numpy as np


class RecordView:
    """A NumPy record whose fields are attributes."""

    __slots__ = ("_data",)
    _data: Any

    def __init__(self, record: Any) -> None:
        object.__setattr__(self, "_data", record)

    def __getattr__(self, name: str) -> Any:
        if name not in self._data.dtype.fields:
            raise AttributeError(f"the record has no field {name!r}")
        return _wrap_value(self._data[name])

    def __setattr__(self, name: str, value: Any) -> None:
        self._data[name] = _unwrap_value(value)

    __getitem__, __setitem__ = __getattr__, __setattr__

    def __dir__(self) -> list[str]:
        return list(self._data.dtype.names)

    def __repr__(self) -> str:
        fields = ((name, self._data[name]) for name in self._data.dtype.names)
        scalars = (f"{name}={'...' if isinstance(value, np.ndarray | np.void) else value}" for name, value in fields)
        return f"RecordView({', '.join(scalars)})"


class RecordArrayView:
    """An array of NumPy records whose elements are `RecordView`s."""

    __slots__ = ("_data",)

    def __init__(self, records: Any) -> None:
        self._data = records

    def __getattr__(self, name: str) -> Any:
        return _wrap_value(self._data[name]) if name in self._data.dtype.fields else getattr(self._data, name)

    def __getitem__(self, index: Any) -> Any:
        return _wrap_value(self._data[index])

    def __setitem__(self, index: Any, value: Any) -> None:
        self._data[index] = _unwrap_value(value)

    def __len__(self) -> int:
        return len(self._data)

    def __iter__(self) -> Iterator[Any]:
        return map(_wrap_value, self._data)

    def __repr__(self) -> str:
        return f"RecordArrayView(shape={self._data.shape}, fields={self._data.dtype.names})"


def interpret_entry_point(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a wrapper that calls `function` with views of its record arguments, and with NumPy's error model."""

    @wraps(function)
    def call_interpreted(*args: Any, **keywords: Any) -> Any:
        with np.errstate(all="ignore"):
            result = function(*map(_wrap_value, args), **{name: _wrap_value(value) for name, value in keywords.items()})
        return result.item() if isinstance(result, np.number | np.bool_) else result

    return call_interpreted


def _wrap_value(value: Any) -> Any:
    """Return `value` in the form that behaves as it does in compiled code."""
    value_type = type(value)
    if value_type is np.void:
        return RecordView(value)
    if value_type is np.int32 or value_type is np.uint8:
        return np.int64(value)
    if value_type is float:
        return np.float64(value)
    if isinstance(value, np.ndarray):
        return RecordArrayView(value) if value.dtype.names else value
    if isinstance(value, tuple):
        return getattr(value_type, "_make", tuple)(map(_wrap_value, value))
    return value


def _unwrap_value(value: Any) -> Any:
    return value._data if isinstance(value, RecordView | RecordArrayView) else value
