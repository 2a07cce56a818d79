"""Online calibration, which shifts each quantile toward its nominal coverage of recent demand."""

from collections.abc import Callable
from functools import cache

import numpy as np

from forecast.grid import compute_floors, get_actuals
from forecast.pinball import LEVELS, find_standard_columns
from forecast.series import Bools, Floats, Indexes

CALIBRATION_FORECASTS = 64  # earlier forecasts whose errors are used, one per horizon
PRIOR_FORECASTS = 8  # weight of the uncalibrated quantiles, as a number of earlier forecasts
MAX_ERROR = 100  # in interval widths, which are almost zero where demand has been constant


def predict_calibrated(
    predict: Callable[[Indexes], tuple[Floats, Floats, Bools]],
    values: Floats,
    origins: Indexes,
    horizon: int,
    min_origin: int,
    lead_groups: int = 1,
    forecast_count: int = CALIBRATION_FORECASTS,
    prior_count: int = PRIOR_FORECASTS,
    levels: Floats = LEVELS,
) -> Floats:
    """Forecast from each origin, and correct the quantiles by the errors of earlier forecasts.

    An earlier forecast is used only if its horizon ended by the origin and it has the same `Windows.is_constant`.

    Args:
        predict: Maps origins to uncalibrated quantiles, `Windows.scale` and `Windows.is_constant`.
        values: The demand in each step.
        origins: The first step of each forecast.
        horizon: The number of steps in a forecast.
        min_origin: The earliest origin whose errors are used.
        lead_groups: The number of equal parts of the horizon that get a shift of their own.
        forecast_count: The number of earlier forecasts whose errors are used.
        prior_count: The weight of the uncalibrated quantiles, as a number of earlier forecasts.
        levels: The quantile levels of `predict`, which include 0.1 and 0.9.

    Returns:
        Sorted quantiles of shape (origins, horizon, quantiles), non-negative unless an earlier value is negative.
    """
    # Calibration origins lie on a fixed grid, so they are shared and do not depend on which origins are requested.
    grid_origins = np.unique(np.unique(origins // horizon)[:, None] - np.arange(1, forecast_count + 1)) * horizon
    grid_origins = grid_origins[grid_origins >= min_origin]
    all_origins = np.union1d(origins, grid_origins)
    quantiles, scales, is_constant = predict(all_origins)
    p10_column, _, p90_column = find_standard_columns(levels)
    widths = quantiles[..., [p90_column]] - quantiles[..., [p10_column]] + 0.1 * scales[:, None, None]

    grid_rows = np.searchsorted(all_origins, grid_origins)
    errors = (get_actuals(values, grid_origins, horizon)[..., None] - quantiles[grid_rows]) / widths[grid_rows]
    errors = errors.clip(-MAX_ERROR, MAX_ERROR)

    @cache
    def get_shift(stop: int, is_origin_constant: bool) -> Floats:
        recent = slice(max(0, stop - forecast_count), stop)
        return _compute_lead_shifts(
            errors[recent][is_constant[grid_rows[recent]] == is_origin_constant], lead_groups, prior_count, levels
        )

    rows = np.searchsorted(all_origins, origins)
    stops = np.searchsorted(grid_origins, origins // horizon * horizon)
    shifts = np.array(list(map(get_shift, stops.tolist(), is_constant[rows].tolist(), strict=True)))
    return np.maximum(np.sort(quantiles[rows] + shifts * widths[rows]), compute_floors(values, origins)[:, None, None])


def _compute_lead_shifts(errors: Floats, lead_groups: int, prior_count: int, levels: Floats) -> Floats:
    """Compute the shift at each lead, (horizon, quantiles): a common one, plus that of each group's remaining error."""
    common_shift, leads = _compute_shift(errors, prior_count, levels), np.arange(errors.shape[1])
    if lead_groups == 1:
        return np.tile(common_shift, (len(leads), 1))
    groups = np.array_split(leads, lead_groups)
    group_shifts = np.array([_compute_shift(errors[:, group] - common_shift, prior_count, levels) for group in groups])
    centers = [group.mean() for group in groups]
    return common_shift + np.column_stack([np.interp(leads, centers, shifts) for shifts in group_shifts.T])


def _compute_shift(errors: Floats, prior_count: int, levels: Floats) -> Floats:
    """Compute each quantile's shift, in interval widths, from `errors` of shape (forecasts, horizon, quantiles)."""
    is_known = np.isfinite(errors[..., 0])
    known_counts = is_known.sum(axis=1, keepdims=True)
    has_errors = known_counts[:, 0] > 0
    if has_errors.sum() < 2:
        return np.zeros(len(levels))
    shift = np.sort(errors[is_known].T)[np.arange(len(levels)), (levels * known_counts.sum()).astype(int)]
    forecast_count = known_counts.sum() / errors.shape[1]
    coverage = (errors[has_errors] <= 0).sum(axis=1) / known_counts[has_errors]
    return shift * _compute_shrinkage(coverage, levels) * forecast_count / (forecast_count + prior_count)


def _compute_shrinkage(coverage: Floats, levels: Floats) -> Floats:
    """Compute the fraction of the squared coverage error that sampling variance does not explain.

    Each forecast is one observation, because the errors within its horizon are correlated.
    """
    sampling_variance = coverage.var(axis=0, ddof=1) / len(coverage)
    return np.maximum(1 - sampling_variance / ((coverage.mean(axis=0) - levels) ** 2 + 1e-12), 0)
