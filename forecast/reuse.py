"""The checks that decide whether saved models can be reused on the data of a later run."""

import numpy as np

from forecast.covariates import find_missing_covariate
from forecast.fitted import FittedSeries, TrainingRecord
from forecast.grid import get_actuals
from forecast.pinball import compute_mean_pinball_loss
from forecast.series import Floats, Series
from forecast.settings import TFT_SETTINGS, Settings

TAIL_LENGTH = 32
MIN_DRIFT_FORECASTS, MAX_DRIFT_FORECASTS = 4, 32  # the number of recent forecasts on which drift is measured


def get_tail(values: Floats) -> tuple[float, ...]:
    """Return the last `TAIL_LENGTH` known values."""
    return tuple(values[~np.isnan(values)][-TAIL_LENGTH:].tolist())


def find_settings_change(saved: Settings, requested: Settings) -> str | None:
    """Describe the first changed setting that requires retraining, or return None if there is none."""
    if user_model_names := ", ".join({**saved.user_models, **requested.user_models}):
        return f"A forecaster with user_models ({user_model_names}) is never reused, because their code may change."
    for name in ("context", "horizon", "seed", "model", "train_steps", "pretrained", "quantiles", *TFT_SETTINGS):
        if getattr(saved, name) != getattr(requested, name):
            return f"The setting {name} changed from {getattr(saved, name)} to {getattr(requested, name)}."
    return None


def find_series_change(fitted: FittedSeries | None, series: Series, step_s: float, settings: Settings) -> str | None:
    """Describe the first change of `series` that requires retraining, or return None if there is none.

    Args:
        fitted: The saved models of the series, or None if it has none.
        series: The current data.
        step_s: The step of the training data, in seconds.
        settings: The current thresholds for staleness and drift.
    """
    if series.step_s != step_s:
        return f"The step changed from {step_s:g} s to {series.step_s:g} s."
    if fitted is None or fitted.training is None:
        return f"Series '{series.name}' is new."
    profile = fitted.profile
    has_new_covariate = series.known.keys() - profile.known_names or series.observed.keys() - profile.observed_names
    if has_new_covariate or find_missing_covariate(series, profile) is not None:
        return f"The covariates of series '{series.name}' changed."
    end = _find_training_end(fitted.training, series)
    if end is None:
        return f"Series '{series.name}' does not continue the data that the model was trained on."
    new_steps = len(series.values) - end
    if new_steps < 0:
        return f"The model was trained on data later than the end of series '{series.name}'."
    if new_steps > settings.stale_after * fitted.training.steps:
        return (
            f"The model is stale: '{series.name}' has {new_steps} new steps since {fitted.training.steps} were learnt."
        )
    uses_clock = fitted.profile.cycles and {"tft", "boosting"} & fitted.weights.keys()
    if uses_clock and series.clock_s is None and end != fitted.training.steps:
        return f"Series '{series.name}' has no timestamps and its start moved, so the model's clock is wrong."
    return _detect_drift(fitted, fitted.training.loss, series, new_steps, settings)


def _find_training_end(record: TrainingRecord, series: Series) -> int | None:
    """Find the index in `series` of the first step after the training history, or None if they do not match."""
    if record.clock_s is not None and series.clock_s is not None:
        end = record.steps + round((record.clock_s - series.clock_s) / series.step_s)
        # Another trace, or a rescaled copy of this one, can have the same timestamps, so the values are compared.
        tail = get_tail(series.values[: max(end, 0)])
        overlap = min(len(tail), len(record.tail))
        is_same_trace = tail[len(tail) - overlap :] == record.tail[len(record.tail) - overlap :]
        return end if is_same_trace or end > len(series.values) else None
    if record.clock_s != series.clock_s:
        return None
    if get_tail(series.values[: record.steps]) == record.tail:
        return record.steps
    known_steps = np.flatnonzero(~np.isnan(series.values))
    candidates = np.arange(len(record.tail) - 1, len(known_steps))
    for lag, value in enumerate(reversed(record.tail)):
        candidates = candidates[series.values[known_steps[candidates - lag]] == value]
    return int(known_steps[candidates[0]]) + 1 if len(candidates) and record.tail else None


def _detect_drift(
    fitted: FittedSeries, validation_loss: float | None, series: Series, new_steps: int, settings: Settings
) -> str | None:
    forecast_count = min(MAX_DRIFT_FORECASTS, min(new_steps, len(series.values)) // settings.horizon)
    if forecast_count < MIN_DRIFT_FORECASTS or validation_loss is None:
        return None
    origins = len(series.values) - settings.horizon * np.arange(forecast_count, 0, -1)
    actual = get_actuals(series.values, origins, settings.horizon)
    loss = compute_mean_pinball_loss(
        actual, fitted.predict(series, origins, fitted.weights), fitted.settings.model_levels
    )
    if loss > settings.drift_ratio * validation_loss + 1e-6 * fitted.profile.typical:
        return f"The error drifted: the pinball loss of '{series.name}' rose from {validation_loss:.3g} to {loss:.3g}."
    return None
