"""Decorators and record types for compiled code.

All state is stored in NumPy records with fixed capacities. Numba passes a record as one pointer, so a kernel does no
reference counting or allocation, and Python reads the same memory. The operating system commits only the pages that a
run accesses, so memory use depends on the work in flight, not on the capacities.

With `NUMBA_DISABLE_JIT=1`, the same functions run as plain Python (see `simcore.interpreter`).
"""

import typing
from collections.abc import Callable
from functools import cache
from typing import Any, cast

import numba
import numpy as np
from numba.extending import intrinsic

from simcore.code_cache import CodeCache
from simcore.compiler import EntryCompiler, KernelCompiler
from simcore.interpreter import interpret_entry_point
from simcore.lowering import define_prefetch

NONE = -1  # the null index
INFINITE_TIME = np.inf  # the time of an event that does not occur

_IS_JIT_DISABLED = bool(vars(numba.config)["DISABLE_JIT"])
_SCALAR_DTYPES = {float: "f8", int: "i4", bool: "u1", np.int64: "i8"}
_ARRAY_TYPES: dict[tuple[np.dtype, int, int], Any] = {}  # Numba's type by dtype, dimension count and flags
_JIT_OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}


@cache
def build_dtype(hint: Any) -> np.dtype:
    """Return the dtype of a scalar, an `Annotated[list[item], capacity]`, or a class with fields of such types."""
    if hint in _SCALAR_DTYPES:
        return np.dtype(_SCALAR_DTYPES[hint])
    if typing.get_origin(hint) is typing.Annotated:
        container, capacity = typing.get_args(hint)
        return np.dtype((build_dtype(typing.get_args(container)[0]), (capacity,)))
    fields = typing.get_type_hints(hint, include_extras=True)
    return np.dtype([(name, build_dtype(field)) for name, field in fields.items()], align=True)


def allocate_record(record_type: type) -> Any:
    """Return one zeroed record in an array of length one, which is the form that entry points accept."""
    return np.zeros(1, build_dtype(record_type))


def fill_fields(record: Any, **fields: Any) -> None:
    """Copy each keyword's values to the start of the array field of `record` that has the keyword's name."""
    for name, values in fields.items():
        record[name][: len(values)] = values


def jit_kernel[Function: Callable[..., Any]](function: Function, **extra_options: Any) -> Function:
    """Compile a function that only compiled code calls. `extra_options` are passed to `numba.njit`."""
    if _IS_JIT_DISABLED:
        return function
    options: dict[str, Any] = {
        **_JIT_OPTIONS,
        "no_cpython_wrapper": True,
        "pipeline_class": KernelCompiler,
        **extra_options,
    }
    dispatcher: Any = numba.njit(**options)(function)
    get_call_template = dispatcher.get_call_template
    # By default, Numba compiles a specialization for each integer width and each literal argument.
    dispatcher.get_call_template = lambda args, keywords: get_call_template(tuple(map(_widen_type, args)), keywords)
    return cast(Function, dispatcher)


def jit_inline_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile an inlined kernel for an inner loop.

    Its values must never be NaN, which lets `min` and `max` compile to one instruction each.
    """
    return jit_kernel(function, forceinline=True, fastmath={"nnan", "nsz"})


# Starts to load a record into the processor's cache, so that the misses of several records overlap.
prefetch_record: Any = (lambda record: None) if _IS_JIT_DISABLED else intrinsic(define_prefetch)


def _widen_type(numba_type: Any) -> Any:
    return numba.int64 if isinstance(numba_type, numba.types.Integer) else numba.types.unliteral(numba_type)


def jit_entry_point[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that Python calls. It releases the GIL, and its machine code is cached on disk."""
    if _IS_JIT_DISABLED:
        return cast(Function, interpret_entry_point(function))
    dispatcher = numba.njit(nogil=True, pipeline_class=EntryCompiler, **_JIT_OPTIONS)(function)
    dispatcher._cache = CodeCache(function)
    return cast(Function, dispatcher)


def bind_signature(function: Any, *args: Any) -> Callable[..., Any]:
    """Return the specialization of an entry point for exactly the types of `args`.

    Calling it skips type dispatch. Inferring a record's type takes far longer than a short call.
    """
    return cast(Callable[..., Any], function if _IS_JIT_DISABLED else function.compile(tuple(map(_infer_type, args))))


def _infer_type(value: Any) -> Any:
    """Return `numba.typeof(value)`, memoized for arrays because it traverses every nested field of a record dtype."""
    if type(value) is not np.ndarray:
        return numba.typeof(value)
    if (key := (value.dtype, value.ndim, value.flags.num)) not in _ARRAY_TYPES:
        _ARRAY_TYPES[key] = numba.typeof(value)
    return _ARRAY_TYPES[key]


@jit_kernel
def draw_uniform(seed: int | np.int64, index: int | np.int64) -> float:
    """Return element `index` of a seeded SplitMix64 stream in [0, 1). Draws are independent of the call order."""
    bits = np.uint64(seed) + np.uint64(index + 1) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return float(np.int64((bits ^ (bits >> np.uint64(31))) >> np.uint64(11))) * 2.0**-53
