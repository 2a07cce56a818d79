"""The x axis of a time series: clock times if its input has dates, and elapsed time otherwise."""

import re
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from flows.report import charts


class TimeAxis(NamedTuple):
    """Maps seconds from a series' time 0 to the x values of a chart.

    Attributes:
        origin_s: Time 0 in seconds since 1970. None if the axis shows elapsed time.
        zone: The argument `zone` of `charts.encode_time`.
        unit_s: The unit of elapsed time.
        title: The title of an axis of elapsed time.
    """

    origin_s: float | None = None
    zone: str | None = None
    unit_s: float = 1.0
    title: str = ""

    def convert_times(self, times_s: ArrayLike) -> NDArray[np.float64]:
        """Convert `times_s`, in seconds from time 0, to x values."""
        return np.asarray(times_s, float) / self.unit_s + (self.origin_s or 0.0)

    def encode_x(self, **scale: Any) -> charts.Spec:
        """Build the channel of the field "x". Keywords are those of a Vega-Lite scale."""
        if self.origin_s is None:
            return charts.encode_number("x", self.title, nice=False, zero=False, **scale)
        return charts.encode_time("x", self.zone, **scale)

    def build_line_layer(
        self, series: Mapping[str, tuple[ArrayLike, ArrayLike]], y: charts.Spec | str, steps: bool = False
    ) -> charts.Spec:
        """Build a layer with one line for each of `series`, whose times are in seconds from time 0."""
        lines = {name: (self.convert_times(times_s), values) for name, (times_s, values) in series.items()}
        return charts.build_line_layer(lines, "", y, steps=steps, x=self.encode_x())


def build_time_axis(start: object, span_s: float, start_name: str, zone: str | None = None) -> TimeAxis:
    """Build the axis of a series.

    Args:
        start: Its time 0 as the tables label it: an ISO 8601 string, or elapsed seconds.
        span_s: Its length, which selects the unit of elapsed time.
        start_name: What time 0 is, such as "the first reading", for the title of elapsed time.
        zone: The IANA zone to show instead of the UTC offset of `start`. It is ignored if `start` has no offset.

    Returns:
        An axis of clock times if `start` is a string, and of elapsed time otherwise.
    """
    if not isinstance(start, str):
        unit_s, unit = charts.select_time_unit(span_s)
        return TimeAxis(unit_s=unit_s, title=f"{unit} from {start_name}")
    timestamp = datetime.fromisoformat(start)
    if timestamp.tzinfo is None:
        return TimeAxis(timestamp.replace(tzinfo=UTC).timestamp())
    return TimeAxis(timestamp.timestamp(), zone or (f"{timestamp:%:z}" if timestamp.utcoffset() else "UTC"))


def format_time_label(label: object) -> str:
    """Format a time as the tables label it, an ISO 8601 string or elapsed seconds, for a reader."""
    if not isinstance(label, str):
        return f"{label:,} s"
    return re.sub(r"(T\d\d:\d\d):00(?!\.)", r"\1", label).replace("T", " ").replace("+00:00", " UTC")
