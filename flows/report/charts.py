"""Builds the layers and channels of charts, in Vega-Lite's terms. `notebook` converts them to Altair charts.

Name a frame's columns yourself, and keep users' text in its cells: column names end up in Vega expressions.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

Spec = dict[str, Any]

HEIGHT = 240
MAX_POINTS = 2000  # along one line
PALETTE = ["#1f6fd0", "#e07b00", "#2a9d6f", "#c23b55", "#8a63c9", "#16a3b8", "#8c6d46", "#d667b5", "#a3a323", "#7b8694"]
TEXT_COLOR, BACKGROUND_COLOR = "#1c2430", "white"  # the page replaces both in dark mode


def build_layer(frame: pd.DataFrame, mark: str | Spec, **encoding: Spec | list[Spec]) -> Spec:
    """Build a layer with one `mark` for each row of `frame`. Keywords are Vega-Lite's encoding channels."""
    values = json.loads(frame.to_json(orient="records", double_precision=9))
    return {"data": {"values": values}, "mark": mark, "encoding": encoding}


def build_chart(*layers: Spec, height: int = HEIGHT) -> Spec:
    """Overlay `layers` in one chart of `height` pixels."""
    return {"layer": list(layers), "height": height}


def encode_number(field: str, title: str | None = None, **scale: Any) -> Spec:
    """Build a quantitative channel. Keywords are those of a Vega-Lite scale."""
    return {"field": field, "type": "quantitative", "title": title, "scale": scale}


def encode_time(field: str, zone: str | None, title: str | None = None, **scale: Any) -> Spec:
    """Build a channel that shows clock times.

    Args:
        field: The column, in seconds since 1970.
        zone: An IANA time zone or an offset such as "+02:00". None shows the times as in UTC, and names no zone.
        title: The axis title, to which the page appends the zone.
        scale: The properties of a Vega-Lite scale.
    """
    return encode_number(field, title, **{"nice": False, "zero": False} | scale) | {"zone": zone}


def encode_category(field: str, order: Sequence[str] | None = None, title: str | None = None, **scale: Any) -> Spec:
    """Build a nominal channel, sorted by `order` or by first appearance."""
    domain = {} if order is None else {"domain": list(order)}
    return {"field": field, "type": "nominal", "title": title, "sort": None, "scale": domain | scale}


def build_line_layer(
    series: Mapping[str, tuple[ArrayLike, ArrayLike]],
    x_title: str,
    y: Spec | str,
    steps: bool = False,
    x: Spec | None = None,
) -> Spec:
    """Build a layer with one line for each name. `y` is a title or a channel on the field "y", `x` a channel on "x"."""
    points = {name: downsample_peaks(xs, ys) for name, (xs, ys) in series.items()}
    frame = pd.concat(pd.DataFrame({"name": name, "x": xs, "y": ys}) for name, (xs, ys) in points.items())
    return build_layer(
        frame,
        {"type": "line", "interpolate": "step-after" if steps else "linear", "clip": True},
        x=x or encode_number("x", x_title, nice=False, zero=False),
        y=encode_number("y", y) if isinstance(y, str) else y,
        color=encode_category("name", list(series)),
    )


def select_time_unit(span_s: float) -> tuple[float, str]:
    """Return the seconds and the name of the most readable unit for an axis of length `span_s`."""
    units = [(86400.0, "days"), (3600.0, "hours"), (60.0, "minutes")]
    return next((unit for unit in units if span_s > 3 * unit[0]), (1.0, "seconds"))


def downsample_mean(values: ArrayLike, max_points: int = MAX_POINTS) -> NDArray[np.float64]:
    """Average equal runs of `values`, so that at most `max_points` remain."""
    series = pd.Series(np.asarray(values, float))
    return series.groupby(np.arange(len(series)) // max(1, -(-len(series) // max_points))).mean().to_numpy()


def select_peak_indices(values: ArrayLike, max_points: int = MAX_POINTS) -> NDArray[np.intp]:
    """Return at most `max_points` sorted indices: both ends of `values`, and each bin's minimum and maximum.

    A bin with NaN also keeps its first NaN, so that a gap remains one.
    """
    array = np.asarray(values, float)
    if len(array) <= max_points:
        return np.arange(len(array))
    has_gaps = bool(np.isnan(array).any())
    bin_size = -(-len(array) // max(1, (max_points - 2) // (2 + has_gaps)))
    bins = np.pad(array, (0, -len(array) % bin_size), "edge").reshape(-1, bin_size)
    is_gap = np.isnan(bins)
    offsets = [np.where(is_gap, np.inf, bins).argmin(axis=1), np.where(is_gap, -np.inf, bins).argmax(axis=1)]
    offsets.append(np.where(is_gap.any(axis=1), is_gap.argmax(axis=1), offsets[0]))
    return np.union1d(np.array(offsets) + bin_size * np.arange(len(bins)), [0, len(array) - 1])


def downsample_peaks(x: ArrayLike, y: ArrayLike, max_points: int = MAX_POINTS) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the points of the line (`x`, `y`) that `select_peak_indices` keeps."""
    x, y = np.broadcast_arrays(x, y)
    indices = select_peak_indices(y, max_points)
    return x[indices], y[indices]


def build_fan_chart(frame: pd.DataFrame, x_title: str, y_title: str, x: Spec | None = None) -> Spec:
    """Chart demand over the forecast's P10 to P90 band, from the columns x, actual, p10, p50 and p90."""
    indices = np.union1d(*(select_peak_indices(frame[column], MAX_POINTS // 2) for column in ("p10", "p90")))
    series = {"forecast (P50)": (frame["x"], frame["p50"]), "demand": (frame["x"], frame["actual"])}
    lines = build_line_layer(series, x_title, y_title, x=x)
    channels = {"x": lines["encoding"]["x"], "y": encode_number("p10", y_title), "y2": {"field": "p90"}}
    mark = {"type": "area", "opacity": 0.2, "description": "P10 to P90"}
    return build_chart(build_layer(frame.iloc[indices][["x", "p10", "p90"]], mark, **channels), lines)
