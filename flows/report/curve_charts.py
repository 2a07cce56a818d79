"""Charts of power and runtime against the cap."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from flows.report import charts
from flows.report.page import Chart
from forecast.curves import Curve

_MAX_CURVES = 5
_POINTS_PER_CURVE = 50


def sample_curves(curves: Sequence[Curve]) -> pd.DataFrame:
    """Sample a few of `curves`, evenly spaced in the ranking by slowdown at the lowest cap.

    Returns:
        The columns name, is_measured, cap_w, power_w and relative_runtime, which is 1 at the highest cap.
    """
    ranked = sorted(curves, key=lambda curve: curve.sweep.runtime_s[-1] / curve.sweep.runtime_s[0])
    frames = []
    for index in np.linspace(0, len(ranked) - 1, min(_MAX_CURVES, len(ranked))).astype(int):
        curve, sweep = ranked[index], ranked[index].sweep
        caps_w = np.linspace(sweep.cap_w[0], sweep.cap_w[-1], _POINTS_PER_CURVE)
        columns = {
            "name": sweep.application,
            "is_measured": np.arange(len(caps_w) + len(sweep.cap_w)) >= len(caps_w),
            "cap_w": np.r_[caps_w, sweep.cap_w],
            "power_w": np.r_[curve.power_w(caps_w), sweep.power_w],
            "relative_runtime": np.r_[curve.runtime_s(caps_w), sweep.runtime_s] / curve.runtime_s(caps_w[-1]),
        }
        frames.append(pd.DataFrame(columns))
    return pd.concat(frames, ignore_index=True)


def build_curve_charts(points: pd.DataFrame, curve_count: int) -> list[Chart]:
    """Chart the `points` that `sample_curves` took from `curve_count` curves."""
    shown_count = points["name"].nunique()
    caption = "Dots are measurements and lines the fitted curves"
    caption += f", for {shown_count} of {curve_count} applications." if shown_count < curve_count else "."
    runtime_title = "runtime over that at the highest cap"
    return [
        Chart("Power at each cap", caption, _build_curve_spec(points, "power_w", "power (W)")),
        Chart("Runtime at each cap", caption, _build_curve_spec(points, "relative_runtime", runtime_title)),
    ]


def _build_curve_spec(points: pd.DataFrame, column: str, y_title: str) -> charts.Spec:
    frame, is_measured = points[["name"]].assign(x=points["cap_w"], y=points[column]), points["is_measured"]
    series = {str(name): (rows["x"], rows["y"]) for name, rows in frame[~is_measured].groupby("name", sort=False)}
    lines = charts.build_line_layer(series, "cap (W)", charts.encode_number("y", y_title, zero=False))
    dots = charts.build_layer(frame[is_measured], {"type": "circle", "size": 40}, **lines["encoding"])
    return charts.build_chart(lines, dots)
