"""Reduces fitted curves to tables."""

import math

import numpy as np
import pandas as pd

from flows import progress
from flows.analyses.caps.config import CapsSettings
from forecast.curves import Curve, Fit, best_cap

OUTPUT_FILES = ("curves.csv", "best.csv", "errors.csv")
_GRID_POINT_COUNT = 25  # evenly spaced along each curve, in addition to the measured caps


def build_tables(fit: Fit, settings: CapsSettings) -> dict[str, pd.DataFrame]:
    """Build the tables in `OUTPUT_FILES`."""
    goals = {
        "energy": ("energy", math.inf),
        "energy-delay": ("energy-delay", math.inf),
        "energy-within-slowdown": ("energy", settings.max_slowdown),
    }
    rows = []
    for done_count, curve in enumerate(fit.curves, 1):
        rows += [_build_best_cap_row(curve, name, best_cap(curve, *goal)) for name, goal in goals.items()]
        progress.report_progress("Choosing caps", done_count, len(fit.curves))
    errors = fit.errors.groupby(["application", "quantity", "model"], sort=False, as_index=False)["error"].mean()
    predictions = pd.concat(_predict_curve(curve, settings.at) for curve in fit.curves)
    return dict(zip(OUTPUT_FILES, (predictions, pd.DataFrame(rows), pd.DataFrame(errors)), strict=True))


def _predict_curve(curve: Curve, requested_caps_w: tuple[float, ...]) -> pd.DataFrame:
    measured_caps_w = curve.sweep.cap_w
    grid_w = np.linspace(measured_caps_w[0], measured_caps_w[-1], _GRID_POINT_COUNT)[1:-1].round(9)
    caps_w = np.unique(requested_caps_w or np.r_[measured_caps_w, grid_w])
    caps_w = caps_w[curve.contains_cap(caps_w)]
    columns = {"cap_w": caps_w, "power_w": curve.power_w(caps_w), "runtime_s": curve.runtime_s(caps_w)}
    return pd.DataFrame({"application": curve.sweep.application, **columns})


def _build_best_cap_row(curve: Curve, goal: str, cap_w: float) -> dict[str, object]:
    """The baseline is the highest measured cap."""
    caps_w = [cap_w, curve.sweep.cap_w[-1]]
    (power_w, baseline_w), (runtime_s, baseline_s) = curve.power_w(caps_w), curve.runtime_s(caps_w)
    return {
        "application": curve.sweep.application,
        "goal": goal,
        "cap_w": cap_w,
        "power_w": power_w,
        "runtime_s": runtime_s,
        "energy_j": power_w * runtime_s,
        "energy_saving": 1 - power_w * runtime_s / (baseline_w * baseline_s),
        "slowdown": runtime_s / baseline_s - 1,
    }
