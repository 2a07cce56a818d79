"""Encodes a chart for the page's script: a Vega-Lite specification for each panel, with its data in columns."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from flows.report.charts import BACKGROUND_COLOR, HEIGHT, PALETTE, TEXT_COLOR, Spec

_X_DIGITS, _TIME_DIGITS, _VALUE_DIGITS = 8, 13, 6  # significant digits
_GRID_COLOR = "#eceff3"  # report.css replaces this color, TEXT_COLOR and BACKGROUND_COLOR in dark mode
_PALE_COLORS = (BACKGROUND_COLOR, "#eef1f5")
_TRANSLUCENT_COLOR = "rgba(31, 111, 208, 0.08)"
# Vega looks categories up in plain objects, where it finds the properties of Object.prototype.
_INHERITED = re.compile(
    r"constructor|to(Locale)?String|valueOf|hasOwnProperty|isPrototypeOf|propertyIsEnumerable|__\w+__"
)
_CONFIG = {
    "font": "system-ui, sans-serif",
    "background": "transparent",
    "aria": False,
    "view": {"stroke": None},
    "range": {"category": PALETTE},
    "mark": {"color": PALETTE[0]},
    "line": {"strokeWidth": 1.5, "strokeJoin": "round"},
    "legend": {"disable": True},  # legends and axis titles are HTML, which wraps on a narrow screen
    "axis": {
        "gridColor": _GRID_COLOR,
        "domainColor": PALETTE[-1],
        "tickColor": PALETTE[-1],
        "labelColor": TEXT_COLOR,
        "labelFontSize": 12,
    },
    "axisX": {"labelSeparation": 8},
}
_TIME_AXIS = {"values": {"expr": "tick_values"}, "labelExpr": "tick_labels[indexof(tick_values, datum.value)]"}
# The script sets these.
_SIGNALS: dict[str, Any] = {"zoom_domain": None, "tick_values": [], "tick_labels": [], "label_limit": 180}


def encode_panels(spec: Spec) -> list[dict[str, Any]]:
    """Return each panel of `spec`, from the top, as its Vega-Lite `spec` and the `channels` and `columns` by layer.

    They are plain dictionaries, because importing Altair and validating them takes longer than a small run.
    """
    return [_encode_panel(panel) for panel in spec.get("vconcat", [spec])]


def _encode_panel(panel: Spec) -> dict[str, Any]:
    layers, height = panel.get("layer", [panel]), panel.get("height", HEIGHT)
    channels = [_escape_names(layer["encoding"]) for layer in layers]
    spec = {
        "layer": [
            {
                "data": {"name": f"data{index}"},
                "name": f"layer{index}",
                "mark": ({"type": mark} if isinstance(mark := layer["mark"], str) else mark) | {"clip": True},
                "encoding": _build_encoding(channels[index], height),
            }
            for index, layer in enumerate(layers)
        ],
        "height": height,
        "params": [{"name": name, "value": value} for name, value in _SIGNALS.items()],
        "config": _CONFIG,
    }
    return {
        "spec": spec,
        "layers": [
            {"channels": encoding, "columns": _encode_columns(layer["data"]["values"], encoding)}
            for layer, encoding in zip(layers, channels, strict=True)
        ],
    }


def _build_encoding(channels: Spec, height: int) -> Spec:
    """Bind the axes of `channels` to the script's signals, and drop what the script shows itself."""
    encoding = {
        name: {key: value for key, value in channel.items() if key != "zone"}
        for name, channel in channels.items()
        if name != "tooltip"
    }
    x, y, color = (encoding.get(name, {}) for name in ("x", "y", "color"))
    x["axis"] = (x.get("axis") or {}) | {"title": None}
    y["axis"] = (y.get("axis") or {}) | {"title": None, "labelLimit": {"expr": "label_limit"}}
    if y.get("type") == "quantitative":
        y["scale"] = y.get("scale", {}) | {"range": [height, 2]}  # pixels, so that a line at the maximum is not clipped
    if x.get("type") == "quantitative":
        x["scale"] = x.get("scale", {}) | {"domainRaw": {"expr": "zoom_domain"}}
        x["axis"] |= _TIME_AXIS if "zone" in channels["x"] else {"tickCount": {"expr": "ceil(width / 90)"}}
    if color.get("type") == "quantitative" and (colors := color.get("scale", {}).get("range")):
        color["scale"] = color["scale"] | {"range": [_TRANSLUCENT_COLOR if c in _PALE_COLORS else c for c in colors]}
    return encoding


def _encode_columns(rows: list[dict[str, Any]], channels: Spec) -> dict[str, list[Any]]:
    """Return the columns of `rows` that `channels` use, with numbers rounded and missing values as None."""
    x_digits = _TIME_DIGITS if "zone" in channels.get("x", {}) else _X_DIGITS
    digits: dict[str, int] = {}
    for name, value in channels.items():
        for channel in value if isinstance(value, list) else [value]:
            if field := channel.get("field"):
                count = x_digits if name in ("x", "x2") else _TIME_DIGITS if "zone" in channel else _VALUE_DIGITS
                digits[field] = max(count, digits.get(field, 0))
    return {field: _encode_column([row.get(field) for row in rows], count) for field, count in digits.items()}


def _encode_column(values: list[Any], digit_count: int) -> list[Any]:
    if pd.api.types.infer_dtype(values) not in ("floating", "mixed-integer-float"):
        return _escape_names(values)
    numbers = np.array(values, float)
    exponents = np.floor(np.log10(np.abs(numbers), where=np.abs(numbers) > 0, out=np.zeros(len(numbers))))
    scale = 10.0 ** np.clip(digit_count - 1 - exponents, 0, 22)
    return np.where(np.isfinite(numbers), np.round(numbers * scale) / scale, np.array(None)).tolist()


def _escape_names(value: Any) -> Any:
    """Append a space to each string in `value` that names a property of Object.prototype."""
    if isinstance(value, str):
        return f"{value} " if _INHERITED.fullmatch(value) else value
    if isinstance(value, Mapping):
        return {key: _escape_names(item) for key, item in value.items()}
    return [_escape_names(item) for item in value] if isinstance(value, list | tuple) else value
