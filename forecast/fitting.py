"""Training of every model that the data supports, and model selection for each series."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, cast

import numpy as np
from threadpoolctl import threadpool_limits

from forecast.blend import choose_weights, format_blend, mix_blends
from forecast.fitted import FittedSeries, TrainingRecord
from forecast.forecaster import Forecaster
from forecast.frames import SeriesData, convert_to_series
from forecast.grid import get_actuals
from forecast.history import MIN_WINDOWS_BY_MODEL, History
from forecast.models.adaptive import Adaptive
from forecast.models.linear import Linear
from forecast.models.rules import RULES, Rule, make_untrained_rules
from forecast.models.user import train_user_model
from forecast.pinball import compute_mean_pinball_loss
from forecast.reuse import get_tail
from forecast.series import Floats, ForecastError, Indexes, Series
from forecast.settings import TFT_SIZE_SETTINGS, Progress, Settings
from forecast.windows import Model, SeriesModel, concatenate_examples
from joulery_values.memory import release_free_memory

if TYPE_CHECKING:
    from forecast.models.tft import Tft

# Budgets in forecast steps (origins times horizon). All series share them, which bounds time and memory.
TRAINING_STEPS = 2_000_000
VALIDATION_STEPS = 120_000
RULE_STEPS = 400_000
MIN_ORIGINS = 32  # per series, regardless of the number of series
MAX_ORIGINS = 50_000
MAX_PRETRAINED_ORIGINS = 16
# The strength of the priors on the blend weights, in units of validation data.
ADAPTIVE_PRIOR_DAYS = 12
PRETRAINED_PRIOR_ORIGINS = 8
MAX_CHANCE_LOSS_RATIO = 1.3  # between two equally good models, on a few days of data
TRAINING_TIME_FRACTION = 0.9  # of `Settings.train_limit_s`; the remainder is for model selection


def fit(
    series: SeriesData,
    settings: Settings | None = None,
    progress: Progress | None = None,
    previous: Forecaster | None = None,
) -> Forecaster:
    """Train the models, and choose a blend of them for each series.

    All of the data is used, so remove any test set first. The last 15% of each series is the validation set, for
    early stopping and model selection.

    Args:
        series: The training data: one or more `Series`, a pandas Series with a `DatetimeIndex`, or a long frame with
            the columns `ds`, `y` and optionally `unique_id`. The series must have unique names and the same step.
        settings: The context, horizon, quantiles, models and training limits. None is `Settings()`.
        progress: Called with a description, the completed count and the total count.
        previous: An earlier forecaster. If its inputs are the same, the TFT starts from its weights.

    Returns:
        The trained forecaster. Its `notes` give the reason for each skipped model.

    Raises:
        ForecastError: No value is known, a name is duplicated, the steps differ, no series supports
            `settings.model`, or one of `settings.user_models` fails.
    """
    series, settings = convert_to_series(series), settings or Settings()
    _check_series(series)
    progress = progress or (lambda description, completed, total: None)
    with threadpool_limits(1, "blas"):  # on shared cores, busy-waiting threads take 12 times as long
        deadline_s = time.monotonic() + TRAINING_TIME_FRACTION * settings.train_limit_s
        known_names = tuple(sorted({name for single_series in series for name in single_series.known}))
        observed_names = tuple(sorted({name for single_series in series for name in single_series.observed}))
        histories = [History(single_series, settings, known_names, observed_names) for single_series in series]
        _check_forced_model(histories, settings.model)
        notes = [
            f"Series '{history.series.name}' has no {model} model: {reason}."
            for history in histories
            for model in (*MIN_WINDOWS_BY_MODEL, *settings.user_models)
            if _should_train(model, settings) and (reason := history.get_skip_reason(model))
        ]
        shared_models = _train_shared_models(histories, settings, deadline_s, progress, notes, previous)
        shared_models |= _train_user_models(histories, settings, progress)
        release_free_memory()
        pretrained_models = _make_pretrained_models(settings)
        fitted_by_name = {}
        for completed, history in enumerate(histories, start=1):
            models = _train_series_models(history, len(histories))
            models |= {name: model for name, model in shared_models.items() if not history.get_skip_reason(name)}
            models |= pretrained_models
            fitted = fitted_by_name[history.series.name] = _choose_blend(history, models, len(histories))
            if settings.model not in ("auto", *fitted.weights):
                notes.append(
                    f"Series '{history.series.name}' uses {format_blend(fitted.weights)} in place of {settings.model}."
                )
            progress("Choosing models", completed, len(histories))
    return Forecaster(settings, series[0].step_s, fitted_by_name, notes)


def _check_series(series: Sequence[Series]) -> None:
    if all(np.isnan(single_series.values).all() for single_series in series):
        raise ForecastError(
            "series has no known value before the held-out interval. Provide a trace with earlier values."
        )
    name, name_count = Counter(single_series.name for single_series in series).most_common(1)[0]
    if name_count > 1:
        raise ForecastError(f"{name_count} series have the same name, '{name}'. Use a unique name for each series.")
    if len(steps_s := {single_series.step_s for single_series in series}) > 1:
        raise ForecastError(
            f"The series have different steps: step_s is {', '.join(f'{step_s:g}' for step_s in sorted(steps_s))}. "
            "Resample them to one step, or forecast them separately."
        )


def _check_forced_model(histories: list[History], model: str) -> None:
    if model in (*MIN_WINDOWS_BY_MODEL, "adaptive", *histories[0].settings.user_models) and all(
        history.get_invalid_model_reason(model) for history in histories
    ):
        raise ForecastError(
            f"The model {model} cannot be trained on series '{histories[0].series.name}': "
            f"{histories[0].get_invalid_model_reason(model)}. "
            "Provide a longer history, reduce context or horizon, or set model to auto."
        )


def _should_train(model: str, settings: Settings) -> bool:
    """Forcing a model skips the more expensive models. The cheaper ones are still trained, for comparison."""
    if model in settings.user_models:
        return True
    models_by_cost = list(MIN_WINDOWS_BY_MODEL)
    return settings.model == "auto" or settings.model in models_by_cost[models_by_cost.index(model) :]


def _count_origins_per_series(budget_steps: int, series_count: int, settings: Settings) -> int:
    return max(MIN_ORIGINS, min(MAX_ORIGINS, budget_steps // max(30, settings.horizon)) // series_count)


def _train_shared_models(
    histories: list[History],
    settings: Settings,
    deadline_s: float,
    progress: Progress,
    notes: list[str],
    previous: Forecaster | None,
) -> dict[str, Model]:
    """Train one boosting model and one TFT for all series, concurrently, and append any timeout to `notes`.

    Normalized windows are similar across series, and sharing makes the cost independent of the number of series.
    """
    models: dict[str, Model] = {}
    eligible = [history for history in histories if not history.get_skip_reason("boosting")]
    if not eligible or not _should_train("boosting", settings):
        return models
    training_count, validation_count = (
        _count_origins_per_series(steps, len(eligible), settings) for steps in (TRAINING_STEPS, VALIDATION_STEPS)
    )
    training = concatenate_examples([history.make_training_examples(training_count) for history in eligible])
    validation = concatenate_examples([history.make_validation_examples(validation_count) for history in eligible])
    release_free_memory()
    note_prefix, timeout_step = f"The time limit of {settings.train_limit_s:g} s", None
    has_tft = _should_train("tft", settings) and any(not history.get_skip_reason("tft") for history in eligible)
    progress("Training boosted trees", 0, 1)
    from forecast.models.boosting import Boosting

    if has_tft:  # before the thread starts, because an import holds the GIL
        from forecast.models.tft_training import train_tft
    boosting = Boosting.start_training(
        training, validation, np.random.default_rng(settings.seed), deadline_s, settings.model_levels
    )
    if has_tft:
        previous_tft = _find_previous_tft(previous, eligible[0])
        is_day_ahead = any(history.profile.day_steps for history in eligible)
        models["tft"], timeout_step = train_tft(
            training, validation, settings, deadline_s, progress, previous_tft, is_day_ahead=is_day_ahead
        )
    try:
        models = {"boosting": boosting.result(), **models}
    except TimeoutError:
        notes.append(f"{note_prefix} left no time to train boosting.")
    progress("Training boosted trees", 1, 1)
    if timeout_step:
        notes.append(
            f"{note_prefix} cut the TFT's training at step {timeout_step}, so another run may give another model."
        )
    return models


def _train_user_models(histories: list[History], settings: Settings, progress: Progress) -> dict[str, Model]:
    """Train each user model once for all series, on the windows of the other shared models. No timeout applies."""
    models: dict[str, Model] = {}
    for name in settings.user_models:
        if eligible := [history for history in histories if not history.get_skip_reason(name)]:
            progress(f"Training {name}", 0, 1)
            origin_count = _count_origins_per_series(TRAINING_STEPS, len(eligible), settings)
            examples_by_series = [history.make_training_examples(origin_count) for history in eligible]
            models[name] = train_user_model(name, examples_by_series, settings)
            progress(f"Training {name}", 1, 1)
    return models


def _find_previous_tft(previous: Forecaster | None, history: History) -> Tft | None:
    """Return the TFT of `previous` if its step, inputs, outputs and size are those that `history` needs."""
    if previous is None or previous.step_s != history.series.step_s:
        return None
    names = ("context", "horizon", "quantiles", *TFT_SIZE_SETTINGS)
    if any(getattr(previous.settings, name) != getattr(history.settings, name) for name in names):
        return None
    expected = (history.known_names, history.observed_names)
    for fitted in previous.fitted.values():
        actual = (fitted.profile.known_names, fitted.profile.observed_names)
        if actual == expected and "tft" in fitted.models:
            return cast("Tft", fitted.models["tft"])
    return None


def _train_series_models(history: History, series_count: int) -> dict[str, Model | SeriesModel]:
    """Train the models that each series has its own instance of: the rules, the linear and the adaptive model."""
    settings, levels = history.settings, history.settings.model_levels
    origin_count = _count_origins_per_series(RULE_STEPS, min(series_count, 8), settings)
    if not len(history.sample_training_origins(origin_count)):
        return {**make_untrained_rules(settings.horizon, levels)}
    examples = history.make_training_examples(origin_count)
    models: dict[str, Model | SeriesModel] = {name: Rule.fit(name, examples, levels) for name in RULES}
    if settings.model in ("auto", "adaptive") and not history.get_invalid_model_reason("adaptive"):
        models["adaptive"] = Adaptive(history.profile, settings.horizon, levels)
    if _should_train("linear", settings) and not history.get_skip_reason("linear"):
        horizon_count = len(history.known_steps) / settings.horizon
        models["linear"] = Linear.fit(examples, np.random.default_rng(settings.seed), horizon_count, levels)
    return models


def _make_pretrained_models(settings: Settings) -> dict[str, SeriesModel]:
    if not settings.pretrained or settings.model not in ("auto", "pretrained"):
        return {}
    from forecast.models.pretrained import Pretrained

    return {"pretrained": Pretrained(settings)}


def _choose_blend(history: History, models: dict[str, Model | SeriesModel], series_count: int) -> FittedSeries:
    series, settings = history.series, history.settings
    record = TrainingRecord(
        len(series.values), series.clock_s, get_tail(series.values), validation_start=history.validation_start
    )
    is_forced = settings.model in models
    fitted = FittedSeries(
        settings, history.profile, models, {settings.model if is_forced else "moving-average": 1.0}, record
    )
    origins = history.sample_validation_origins(_count_origins_per_series(VALIDATION_STEPS, series_count, settings))
    if not len(origins):
        return fitted
    weights, forecasts = fitted.weights, {}
    if not is_forced:
        forecasts = _predict_each_model(fitted, series, origins, [name for name in models if name != "pretrained"])
        weights = _choose_local_weights(history, forecasts, get_actuals(series.values, origins, settings.horizon))
    if "pretrained" in models:  # it is too slow for more origins
        origins = np.unique(origins // settings.horizon * settings.horizon)[-MAX_PRETRAINED_ORIGINS:]
        forecasts = _predict_each_model(fitted, series, origins, list(dict.fromkeys([*weights, "pretrained"])))
    elif is_forced:
        forecasts = _predict_each_model(fitted, series, origins, list(weights))
    actual = get_actuals(series.values, origins, settings.horizon)
    if "pretrained" in models and not is_forced:
        weights = _add_pretrained_weight(weights, forecasts, actual, settings.model_levels)
    loss = compute_mean_pinball_loss(actual, _blend_forecasts(weights, forecasts), settings.model_levels)
    return replace(fitted, weights=weights, training=replace(record, loss=loss))


def _predict_each_model(fitted: FittedSeries, series: Series, origins: Indexes, names: list[str]) -> dict[str, Floats]:
    return dict(zip(names, fitted.predict_blends(series, origins, [{name: 1.0} for name in names])[0], strict=True))


def _blend_forecasts(weights: dict[str, float], forecasts: dict[str, Floats]) -> Floats:
    quantiles: Floats = np.sum([weight * forecasts[name] for name, weight in weights.items()], axis=0)
    return quantiles


def _choose_local_weights(history: History, forecasts: dict[str, Floats], actual: Floats) -> dict[str, float]:
    """Choose a blend of `forecasts`, which are those of the models other than the pretrained one.

    A validation set of a few days cannot rank day-ahead models, so the blend is shrunk toward the adaptive model,
    unless another model outperforms it by more than chance.
    """
    levels = history.settings.model_levels
    weights = choose_weights(forecasts, actual, levels)
    if "adaptive" not in forecasts:
        return weights
    validation_days = (len(history.known_steps) - len(history.training_steps)) / history.profile.day_steps
    losses = {name: compute_mean_pinball_loss(actual, quantiles, levels) for name, quantiles in forecasts.items()}
    plausible_loss = MAX_CHANCE_LOSS_RATIO * min(losses.values())
    plausibility = (plausible_loss / losses["adaptive"]) ** 8 if losses["adaptive"] > plausible_loss else 1
    return mix_blends((validation_days, weights), (plausibility * ADAPTIVE_PRIOR_DAYS, {"adaptive": 1.0}))


def _add_pretrained_weight(
    weights: dict[str, float], forecasts: dict[str, Floats], actual: Floats, levels: Floats
) -> dict[str, float]:
    """Blend the pretrained model with the blend `weights`, by backtest, shrunk toward equal shares."""
    blends = {"local": weights, "pretrained": {"pretrained": 1.0}}
    shares = choose_weights(
        {name: _blend_forecasts(blend, forecasts) for name, blend in blends.items()}, actual, levels
    )
    prior = PRETRAINED_PRIOR_ORIGINS / len(blends)
    return mix_blends(*((len(actual) * shares.get(name, 0) + prior, blend) for name, blend in blends.items()))
