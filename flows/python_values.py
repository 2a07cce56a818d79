"""Converts the pandas and NumPy values in a caller's settings to the types that validation knows."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flows.errors import InputError
from flows.input_file import InputFrame


def convert_values(value: Any, setting: str = "") -> Any:
    """Return a copy of `value`, and of the mappings and sequences nested in it, without pandas or NumPy types.

    A DataFrame or a Series becomes an `InputFrame`, an array or an index a list, and a scalar its Python equivalent.

    Args:
        value: Any setting, or a mapping of settings.
        setting: The dotted key of `value`, for messages and for the names of frames.

    Raises:
        InputError: If a frame is not a table, or a time or a duration is NaT or has no fixed length.
    """
    if value is None or type(value) in (str, int, float, bool) or isinstance(value, Path):
        return value
    prefix = f"{setting}." if setting else ""
    if isinstance(value, Mapping):
        return {
            key: convert_values(item, setting if key == "path" else f"{prefix}{key}") for key, item in value.items()
        }
    if type(value) in (list, tuple):
        return type(value)(convert_values(item, f"{prefix}{number}") for number, item in enumerate(value, 1))
    return _convert_library_value(value, setting)


def _convert_library_value(value: Any, setting: str) -> Any:
    import numpy as np  # slow to import, and a site file has no such values
    import pandas as pd

    try:
        if isinstance(value, pd.DataFrame | pd.Series):
            from flows.frames import serialize_frame

            return InputFrame(setting, serialize_frame(value))
        if value is pd.NaT or (isinstance(value, np.datetime64 | np.timedelta64) and np.isnat(value)):
            raise ValueError("NaT is neither a time nor a duration. Pass a value, or omit the setting.")
        if isinstance(value, np.timedelta64) and np.datetime_data(value.dtype)[0] in ("generic", "Y", "M"):
            raise ValueError(f"{value!r} has no fixed length. Use a unit from weeks to nanoseconds.")
        if isinstance(value, np.timedelta64 | pd.Timedelta):
            return pd.Timedelta(value).to_pytimedelta()
        if isinstance(value, np.datetime64 | pd.Timestamp):
            return pd.Timestamp(value).to_pydatetime(warn=False)
    except (ValueError, OverflowError) as error:
        raise InputError(str(error), setting=setting) from None
    if isinstance(value, np.ndarray | pd.Index):  # tolist() would turn nanosecond times into integers
        return convert_values(list(value) if value.ndim else value[()], setting)
    return value.item() if isinstance(value, np.generic) else value
