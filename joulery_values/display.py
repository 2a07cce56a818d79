"""Short reprs, so that an input or a result does not fill a notebook's page."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

_MAX_ITEMS = 4
_MAX_NESTED_LENGTH = 160  # in characters


def format_record(record: Any) -> str:
    """Return a one-line repr of a dataclass, a named tuple or a plain object, with its large values summarized.

    Use it as `__repr__ = format_record`.
    """
    if dataclasses.is_dataclass(record):
        names = [field.name for field in dataclasses.fields(record) if field.repr]
    else:
        names = list(getattr(record, "_fields", None) or vars(record))
    fields = (f"{name}={_format_value(getattr(record, name))}" for name in names if not name.startswith("_"))
    return f"{type(record).__name__}({', '.join(fields)})"


def _format_value(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.10g}"
    if shape := getattr(value, "shape", ()):
        if isinstance(value, np.ndarray) and value.ndim == 1 and len(value) <= _MAX_ITEMS:
            return f"[{', '.join(map(_format_value, value.tolist()))}]"
        kind = value.dtype.name if isinstance(value, np.ndarray) else type(value).__name__
        return f"<{' x '.join(f'{length:,}' for length in shape)} {kind}>"
    is_collection = isinstance(value, list | tuple | Mapping) and not hasattr(value, "_fields")
    if is_collection and len(value) > _MAX_ITEMS:
        return f"<{len(value):,} items>"
    text = repr(value.item() if isinstance(value, np.generic) else value)
    if len(text) <= _MAX_NESTED_LENGTH and "\n" not in text:
        return text
    return f"<{len(value):,} items>" if is_collection else f"<{type(value).__name__}>"
