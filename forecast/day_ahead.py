"""A causal day-ahead forecast of load, solar power, carbon intensity or price, refitted at every origin."""

import numpy as np

from forecast.series import Floats
from forecast.times import Duration, convert_duration_s
from joulery_values.units import DAY_S

MAX_HISTORY_DAYS = 28
PROFILE_HALF_LIFE_DAYS = 10.0
LEVEL_TIME_CONSTANT_S = 3 * DAY_S
UPPER_Z_SCORE = 1.645  # the 95% quantile of the normal distribution
# The prior of the error model dominates while the history is shorter than its weight.
PRIOR_RELATIVE_ERROR = 0.04
PRIOR_TIME_CONSTANT_S = 6 * 3600.0
PRIOR_WEIGHT_S = 6 * 3600.0


def forecast_day_ahead(history: Floats, step_s: Duration, step_count: int) -> tuple[Floats, Floats]:
    """Forecast the steps that follow `history`, as a seasonal profile plus the decaying recent residual.

    Args:
        history: The finite mean of each past step, oldest first. Only the last 28 days are used.
        step_s: The length of a step, as seconds or a timedelta.
        step_count: The number of steps to forecast.

    Returns:
        The expected value and the 95% quantile of each step. Both are 0 if `history` is empty.
    """
    history, step_s = np.asarray(history), convert_duration_s(step_s, "step_s")
    if not len(history):
        return np.zeros(step_count), np.zeros(step_count)
    period = max(round(DAY_S / step_s), 1)
    history = history[-MAX_HISTORY_DAYS * period :]
    offsets = np.arange(-len(history), step_count)
    profile, is_active = _fit_daily_profile(history, period)
    seasonal = profile[offsets % period]
    seasonal += _fit_weekly_profile(history - seasonal[: len(history)], 7 * period)[offsets % (7 * period)]
    correction, deviation = _forecast_residual(
        history - seasonal[: len(history)], float(np.abs(history).mean()), step_s, step_count
    )
    is_active = is_active[np.arange(step_count) % period]
    expected = (seasonal[len(history) :] + correction) * is_active
    if history.min() >= 0:
        expected = np.maximum(expected, 0)
    return expected, expected + UPPER_Z_SCORE * deviation * is_active


def _fit_daily_profile(history: Floats, period: int) -> tuple[Floats, Floats]:
    """Return the daily profile from the origin's time of day, and a mask that is 0 where it is always 0 (no sun)."""
    day_count = len(history) // period
    if not day_count:
        return np.full(period, history.mean()), np.ones(period)
    days = history[-day_count * period :].reshape(day_count, period)
    weights = 0.5 ** (np.arange(day_count)[::-1] / PROFILE_HALF_LIFE_DAYS)
    weights /= weights.sum()
    levels = days.mean(axis=1)
    shapes = days - levels[:, None]
    level, shape = weights @ levels, weights @ shapes
    is_active = days.any(axis=0)
    if day_count == 1:
        shrinkage = 0.5 if is_active.all() else 1.0
    else:  # James-Stein: subtract the variance that noise alone would give the profile
        noise_variance = np.square(shapes - shape).mean() / (day_count - 1)
        shrinkage = max(1 - noise_variance / max(np.square(shape).mean(), 1e-300), 0.0)
    return level + shrinkage * shape, (is_active | (history[-1] != 0 and not is_active[-1])).astype(float)


def _fit_weekly_profile(residuals: Floats, period: int) -> Floats:
    """Return the mean weekly residual, shrunk by its reliability. It is 0 with less than two weeks of history."""
    week_count = len(residuals) // period
    if week_count < 2:
        return np.zeros(period)
    weeks = residuals[-week_count * period :].reshape(week_count, period)
    correlation = max(float(np.mean(weeks[1:] * weeks[:-1]) / max(np.square(weeks).mean(), 1e-300)), 0.0)
    profile: Floats = weeks.mean(axis=0)
    return profile * min(week_count * correlation / (1 + (week_count - 1) * correlation), 1.0)


def _forecast_residual(residuals: Floats, magnitude: float, step_s: float, step_count: int) -> tuple[Floats, Floats]:
    """Return the mean and standard deviation of future residuals: an AR(1) process around a slowly decaying level."""
    leads = np.arange(1, step_count + 1)
    period = max(round(DAY_S / step_s), 1)
    prior_count, prior_variance = PRIOR_WEIGHT_S / step_s, (PRIOR_RELATIVE_ERROR * magnitude) ** 2
    sum_of_squares = residuals @ residuals + prior_count * prior_variance
    if not sum_of_squares:
        return np.zeros(step_count), np.zeros(step_count)
    # The mean squared difference estimates the lag-1 autocorrelation without the bias of a short sample.
    differences = np.diff(residuals)
    prior_differences = 2 * prior_count * prior_variance * -np.expm1(-step_s / PRIOR_TIME_CONSTANT_S)
    autocorrelation = np.clip(1 - (differences @ differences + prior_differences) / (2 * sum_of_squares), 0, 0.9999)
    decay = autocorrelation**leads
    level = residuals[-period:].mean() * np.exp(-leads * step_s / LEVEL_TIME_CONSTANT_S)
    # In-sample residuals understate the error, because the profile was fitted to the same days.
    inflation = 1 + 1 / max(len(residuals) / period, 1.0)
    variance = inflation * sum_of_squares / (len(residuals) + prior_count)
    return decay * residuals[-1] + (1 - decay) * level, np.sqrt(variance * (1 - decay**2))
