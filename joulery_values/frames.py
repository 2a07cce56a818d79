"""Carries a pandas index from an input to its result, and converts the time columns of a data frame."""

import sys
from collections.abc import Collection
from typing import Any

from joulery_values.arguments import convert_argument
from joulery_values.times import Calendar, convert_times, is_temporal, merge_calendars


def find_index(**columns: object) -> Any:
    """Return the index of the `columns` that are a `pd.Series`, or None if there is none.

    Raises:
        ValueError: If two indexes of equal length differ. Columns are matched by position, not by label.
    """
    if (pandas := sys.modules.get("pandas")) is None:
        return None
    indexes = {name: values.index for name, values in columns.items() if isinstance(values, pandas.Series)}
    first_name, first = next(iter(indexes.items()), ("", None))
    for name, index in indexes.items():
        if first is not None and len(index) == len(first) and not index.equals(first):
            raise ValueError(
                f"{first_name} and {name} have different indexes. Align them, or pass arrays to match rows by position"
            )
    return first


def convert_columns(
    frame: Any, frame_name: str, time_columns: Collection[str], number_columns: Collection[str]
) -> tuple[Any, Calendar | None]:
    """Convert the dates and durations of a `pd.DataFrame` to seconds. Absent columns are skipped, and NaT becomes NaN.

    Args:
        frame: The frame, which is not changed.
        frame_name: The argument's name, for error messages.
        time_columns: The columns of points in time, which may be dates.
        number_columns: The other numeric columns. Those whose names end in `_s` may be durations.

    Returns:
        The converted frame, and the calendar of `time_columns`.

    Raises:
        ValueError: If `time_columns` differ in their form, or one of `number_columns` has an invalid type.
    """
    converted, calendars = {}, {}
    for column in (column for column in time_columns if column in frame):
        values, name, calendar = frame[column], f"{frame_name}.{column}", None
        if is_temporal(values):
            converted[column], calendar = convert_times(values, name, allows_missing=True)
        if values.notna().any():
            calendars[name] = calendar
    for column in number_columns:
        if column in frame and is_temporal(values := frame[column]):
            name = f"{frame_name}.{column}"
            convert_argument(values.dropna(), name)  # raises unless the column may have these values
            converted[column], _ = convert_times(values, name, allows_missing=True)
    return frame.assign(**converted) if converted else frame, merge_calendars(calendars) if calendars else None
