"""The regressors of the adaptive model: a robust daily profile, and the recent deviations from it."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forecast.daily import find_idle_phases, get_past_days
from forecast.grid import compute_nan_mean, compute_nan_median, compute_nan_quantiles, get_actuals
from forecast.series import Floats, Indexes

PROFILE_DAYS = 28
PROFILE_HALF_LIFE_DAYS = 10.0
SCALE_HALF_LIFE_DAYS = 0.5
RECENT_SCALE_EXPONENT = 0.7  # the weight of the recent scale against the long-term one, in a geometric mean
PHASE_SCALE_EXPONENT = 0.8
MIN_SCALE = 1e-4
MAX_PROFILE_DEVIATION = 3.0  # in mean absolute deviations from the median day; a day beyond it is winsorized
SMOOTHING_RADIUS_DAYS = 1 / 48
COVARIATE_GAIN = 5.0  # in scales per z-score; a larger gain weakens the ridge penalty on covariates
DEVIATION_SPANS_DAYS = {"last step": 0, "last hour": 1 / 24, "last 4 hours": 1 / 6, "last day": 1, "last 3 days": 3}
FEATURE_NAMES = (
    *DEVIATION_SPANS_DAYS,
    "profile",
    "profile amplitude change",
    "yesterday's shape",
    "recent shape",
    "weekday shape",
    "weekday level",
    "trend",
    "scale",
    "roughness",
    "level volatility",
    "quantile of last day",
    "quantile of last week",
    "quantile by time of day",
)


class Features(NamedTuple):
    """The regressors of a set of origins, in the unit of the transformed series."""

    level: Floats  # (origins,): the median level of the last week
    regressors: NDArray[np.float32]  # (origins, horizon, quantiles, features): `FEATURE_NAMES`, then the covariates'
    scale: Floats  # (origins, horizon): the expected absolute deviation from the profile, NaN at an idle time of day
    limits: Floats  # (origins, 2): the minimum and the maximum of the last `PROFILE_DAYS` days


def compute_features(
    values: Floats,
    known: list[Floats],
    observed: list[Floats],
    origins: Indexes,
    day_steps: int,
    horizon: int,
    quantile_levels: Floats,
) -> Features:
    """Compute the features of each origin from the steps before it, and from the future of the known covariates.

    Args:
        values: The transformed series.
        known: The z-scores of each known covariate.
        observed: The z-scores of each observed covariate.
        origins: The first step of each forecast.
        day_steps: The number of steps in a day.
        horizon: The number of steps in a forecast.
        quantile_levels: The levels of the forecast, which include 0.5.
    """
    is_idle = find_idle_phases(values, origins, day_steps)
    days = np.where(is_idle[:, None], np.nan, get_past_days(values, origins, day_steps, PROFILE_DAYS))
    limits = np.column_stack([np.fmin.reduce(days, axis=(1, 2)), np.fmax.reduce(days, axis=(1, 2))])
    days = days.astype(np.float32)
    shapes = days - compute_nan_median(days)[..., None]
    profile = _estimate_profile(shapes)
    residuals = days - profile[:, None]
    day_levels = compute_nan_median(residuals)
    anomalies = residuals - day_levels[..., None]
    level = np.nan_to_num(compute_nan_median(day_levels[:, :7]))
    day_levels -= level[:, None]
    last_week = residuals[:, :7, ::-1].reshape(len(origins), -1) - level[:, None]  # newest first
    long_scale, scale = _estimate_scales(np.abs(anomalies))
    deviations = [
        compute_nan_median(last_week[:, : max(1, round(span_days * day_steps))])[:, None]
        for span_days in DEVIATION_SPANS_DAYS.values()
    ]
    ridge = 0.3 * day_steps * long_scale**2
    amplitude = (np.nansum(shapes[:, 0] * profile, axis=1) + ridge) / ((profile**2).sum(axis=1) + ridge)

    lead_days, phases = np.divmod(np.arange(horizon), day_steps)
    same_weekdays = 6 - np.arange(min(7, lead_days[-1] + 1))[:, None] + 7 * np.arange(3)  # (lead days, weeks)
    weekday_shapes = _smooth(compute_nan_mean(anomalies[:, same_weekdays], axis=2))
    weekday_levels = compute_nan_mean(day_levels[:, same_weekdays] - day_levels[:, None, 7::7])
    columns = [
        *deviations,
        profile[:, phases],
        profile[:, phases] * (amplitude.clip(0, 2)[:, None] - 1),
        _smooth(anomalies[:, 0])[:, phases],
        _smooth(compute_nan_mean(anomalies[:, :4], axis=1))[:, phases],
        weekday_shapes[:, lead_days % 7, phases],
        weekday_levels[:, lead_days % 7],
        day_levels[:, :1] - day_levels[:, 1:2],
        scale[:, phases],
        compute_nan_mean(np.abs(np.diff(last_week[:, : day_steps // 4 + 1])))[:, None],
        compute_nan_mean(np.abs(np.diff(day_levels[:, :5])))[:, None],
    ]
    last_day_quantiles = compute_nan_quantiles(last_week[:, :day_steps], quantile_levels)
    quantile_columns = [
        (last_day_quantiles - last_day_quantiles[:, quantile_levels == 0.5])[:, None],
        compute_nan_quantiles(last_week, quantile_levels)[:, None],
        _smooth(compute_nan_quantiles(anomalies[:, :14].mT, quantile_levels).mT).mT[:, phases],
    ]
    covariate_columns = _compute_covariate_columns(known, observed, origins, day_steps, horizon)
    all_columns = [
        *(column[..., None] for column in columns),
        *quantile_columns,
        *((COVARIATE_GAIN * long_scale[:, None] * column)[..., None] for column in covariate_columns),
    ]
    regressors = np.empty((len(origins), horizon, len(quantile_levels), len(all_columns)), np.float32)
    for index, column in enumerate(all_columns):
        regressors[..., index] = np.nan_to_num(column)
    return Features(level, regressors, np.where(is_idle, np.nan, scale)[:, phases], np.nan_to_num(limits))


def _compute_day_weights(is_known: np.ndarray, half_life_days: float) -> Floats:
    """Compute weights that decay with age and sum to 1 over axis 1 of `is_known`, (origins, days, phases)."""
    weights = is_known * (0.5 ** (np.arange(is_known.shape[1]) / half_life_days)).astype(np.float32)[:, None]
    return weights / (weights.sum(axis=1, keepdims=True) + 1e-30)


def _smooth(values: Floats) -> Floats:
    """Apply a circular moving average along the last axis, which spans one day. NaN counts as 0."""
    radius = round(values.shape[-1] * SMOOTHING_RADIUS_DAYS)
    padded = np.nan_to_num(values.take(np.arange(-radius - 1, values.shape[-1] + radius), axis=-1, mode="wrap"))
    sums = padded.cumsum(axis=-1)
    return (sums[..., 2 * radius + 1 :] - sums[..., : values.shape[-1]]) / (2 * radius + 1)


def _estimate_profile(shapes: Floats) -> Floats:
    """Estimate the daily profile, (origins, phases), from the centered days `shapes`, (origins, days, phases).

    The smooth part and the detail are shrunk separately, each by the fraction that sampling variance explains.
    """
    weights = _compute_day_weights(~np.isnan(shapes), PROFILE_HALF_LIFE_DAYS)
    median = compute_nan_median(shapes.mT)[:, None]
    limit = MAX_PROFILE_DEVIATION * compute_nan_mean(np.abs(shapes - median).reshape(len(shapes), -1))[:, None, None]
    winsorized = np.nan_to_num(np.clip(shapes, median - limit, median + limit))
    concentration = (weights**2).sum(axis=1).mean(axis=1)

    def compute_shrunk_mean(component: Floats) -> Floats:
        mean = (weights * component).sum(axis=1)
        variance = (weights * (component - mean[:, None]) ** 2).sum(axis=1).mean(axis=1)
        sampling_variance = variance * concentration / (1.0001 - concentration)
        return mean * np.maximum(1 - sampling_variance / ((mean**2).mean(axis=1) + 1e-30), 0)[:, None]

    smoothed = _smooth(winsorized)
    return compute_shrunk_mean(smoothed) + compute_shrunk_mean(winsorized - smoothed)


def _estimate_scales(deviations: Floats) -> tuple[Floats, Floats]:
    """Return the long-term mean of `deviations`, (origins, days, phases), and the expected one at each phase."""
    by_day = compute_nan_mean(deviations)[..., None]
    long_scale, recent_scale = (
        np.nansum(_compute_day_weights(~np.isnan(by_day), half_life_days) * by_day, axis=1) + MIN_SCALE
        for half_life_days in (PROFILE_HALF_LIFE_DAYS, SCALE_HALF_LIFE_DAYS)
    )
    weights = _compute_day_weights(~np.isnan(deviations), PROFILE_HALF_LIFE_DAYS)
    phase_ratio = (_smooth(np.nansum(weights * deviations, axis=1)).clip(0) + MIN_SCALE) / long_scale
    scale = recent_scale**RECENT_SCALE_EXPONENT * long_scale ** (1 - RECENT_SCALE_EXPONENT)
    return long_scale[:, 0], scale * np.maximum(phase_ratio, 0.05) ** PHASE_SCALE_EXPONENT


def _compute_covariate_columns(
    known: list[Floats], observed: list[Floats], origins: Indexes, day_steps: int, horizon: int
) -> list[Floats]:
    """Compute each covariate's deviation from its daily profile: in the last day, and by lead or in the last step."""
    columns = []
    for index, values in enumerate([*known, *observed]):
        days = get_past_days(values, origins, day_steps, PROFILE_DAYS)
        profile = np.nansum(_compute_day_weights(~np.isnan(days), PROFILE_HALF_LIFE_DAYS) * days, axis=1)
        last_day = days[:, 0] - profile
        columns.append(compute_nan_mean(last_day)[:, None])
        if index < len(known):
            columns.append(get_actuals(values, origins, horizon) - profile[:, np.arange(horizon) % day_steps])
        else:
            columns.append(last_day[:, -1:])
    return columns
