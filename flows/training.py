"""Trains or reuses the demand model, for every section that needs a forecast."""

import math
import re
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self, cast

from pydantic import Field, TypeAdapter, ValidationInfo, field_validator, model_validator

import forecast
from flows import progress
from flows.covariates import CovariateSettings, Grid, load_covariates
from flows.errors import InputError, SettingError, wrap_input_errors, wrap_setting_errors
from flows.formatting import format_duration
from flows.ingest.files import read_bytes
from flows.ingest.formats.demand_grid import Demand
from flows.ingest.tables.times import TimeFormat
from flows.input_file import get_file_options
from flows.plugins import LoadedPlugin, UserPlugins, load_plugin, reserve_names
from flows.records import Record
from flows.sections import Context
from flows.settings import InputPath, PositiveDuration, parse_duration
from forecast import Forecaster, ForecastError, Series
from forecast.regressors import is_model_instance
from forecast.settings import RESERVED_MODEL_NAMES, TFT_SETTINGS
from forecast.storage import MAX_UNCOMPRESSED_BYTES

_parse_model = lru_cache(maxsize=2)(Forecaster.from_bytes)  # a model file is parsed when it is checked, and used later

_MAX_STEPS = 10_000
_MIN_STEPS = {"context": 2, "horizon": 1}

if TYPE_CHECKING:
    StepCount = int  # `TrainingSettings.resolve_durations` converts each duration before a planner gets the settings
else:
    StepCount = int | str


class _PluginModel:
    """The model that `factory` returns. An exception in one of its methods is converted like one in `factory`."""

    def __init__(self, factory: LoadedPlugin) -> None:
        self._factory, self._model = factory, deepcopy(factory())

    def __getattr__(self, name: str) -> LoadedPlugin:
        if name.startswith("_"):  # `copy` and `pickle` look up special methods before the attributes exist
            raise AttributeError(name)
        return replace(self._factory, function=getattr(self._model, name))

    def __deepcopy__(self, memo: object) -> Self:
        return self  # the constructor has copied the model

    def __repr__(self) -> str:
        return repr(self._model)


class ModelSettings(CovariateSettings):
    """The keys that select the models and their covariates. `pretrained` is a model hub's name or a directory."""

    # `pretrained` and `user_models` are before `model`, whose validator reads them.
    pretrained: str | None = Field(default=None, min_length=1)
    user_models: Annotated[UserPlugins, reserve_names(RESERVED_MODEL_NAMES)] = {}
    model: str = "auto"
    train_steps: int = Field(default=forecast.Settings.train_steps, ge=1)
    train_limit: PositiveDuration = forecast.Settings.train_limit_s
    warm_start: bool = True
    tft_hidden_size: int = Field(default=forecast.Settings.tft_hidden_size, ge=2)
    tft_hidden_continuous_size: int = Field(default=forecast.Settings.tft_hidden_continuous_size, ge=1)
    tft_attention_heads: int = Field(default=forecast.Settings.tft_attention_heads, ge=1)
    tft_batch_size: int = Field(default=forecast.Settings.tft_batch_size, ge=1)
    tft_learning_rate: float = Field(default=forecast.Settings.tft_learning_rate, gt=0)
    tft_max_epochs: int | None = Field(default=None, ge=1)
    tft_early_stopping_rounds: int = Field(default=forecast.Settings.tft_early_stopping_rounds, ge=1)

    @field_validator("user_models", mode="before")
    @classmethod
    def _convert_estimators(cls, models: object) -> object:
        """Convert each untrained model to a function that returns a copy of it."""
        if not isinstance(models, dict):
            return models
        return {name: partial(deepcopy, model) if is_model_instance(model) else model for name, model in models.items()}

    @field_validator("pretrained", mode="before")
    @classmethod
    def _resolve_pretrained(cls, source: object, info: ValidationInfo) -> object:
        if not source or not isinstance(source, str | Path):
            return source
        directory = (info.context or {}).get("base_directory", Path()) / Path(source).expanduser()
        if directory.is_dir():
            return str(directory.resolve())
        if isinstance(source, Path) or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source):
            raise ValueError(f"{str(source)!r} is neither a directory nor a model hub's name like amazon/chronos-2.")
        return source

    @field_validator("model")
    @classmethod
    def _check_model(cls, name: str, info: ValidationInfo) -> str:
        if "user_models" not in info.data:  # it is invalid, and has an error of its own
            return name
        return forecast.Settings(
            model=name, pretrained=info.data.get("pretrained"), user_models=info.data["user_models"]
        ).model

    @model_validator(mode="after")
    def _check_tft_settings(self) -> Self:
        forecast.Settings(**self._get_tft_settings())
        return self

    def _get_tft_settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in TFT_SETTINGS}

    def build_forecast_settings(self, context: int, horizon: int, seed: int) -> forecast.Settings:
        """Load `user_models`, and return the forecaster's settings for `context` and `horizon`, in steps."""
        user_models = {
            name: partial(_PluginModel, load_plugin(plugin, f"user_models.{name}"))
            for name, plugin in self.user_models.items()
        }
        return forecast.Settings(
            context,
            horizon,
            seed,
            self.model,
            self.train_steps,
            self.train_limit,
            pretrained=self.pretrained,
            user_models=user_models,
            **self._get_tft_settings(),
        )


class TrainingSettings(ModelSettings):
    """The keys of a section that forecasts demand. `context` and `horizon` are step counts or durations."""

    context: StepCount = 120
    horizon: StepCount = 60
    model_file: InputPath | None = None

    @field_validator(*_MIN_STEPS, mode="before")
    @classmethod
    def _parse_step_count(cls, value: object, info: ValidationInfo) -> object:
        if isinstance(value, timedelta):
            value = f"{value.total_seconds():f}s"
        if isinstance(value, str) and any(map(str.isalpha, value)):
            if not 0 < cast(float, parse_duration(value)) < math.inf:
                raise ValueError(f"the duration {value!r} must be positive and finite")
            return value
        limits = Field(ge=_MIN_STEPS[str(info.field_name)], le=_MAX_STEPS)
        return TypeAdapter(Annotated[int, limits]).validate_python(value)

    def resolve_durations(self, step_s: float) -> Self:
        """Return the settings with `context` and `horizon` in steps of `step_s` seconds. A duration is rounded up.

        Raises:
            SettingError: If a duration spans too few or too many steps.
        """
        step_counts = {}
        for key, min_steps in _MIN_STEPS.items():
            if isinstance(duration := getattr(self, key), str):
                step_counts[key] = math.ceil(round(cast(float, parse_duration(duration)) / step_s, 6))
                if not min_steps <= step_counts[key] <= _MAX_STEPS:
                    raise SettingError(
                        f"{duration!r} is {step_counts[key]:,} steps of {format_duration(step_s)}, and must be "
                        f"{min_steps} to {_MAX_STEPS:,}. Change {key} or step.",
                        setting=key,
                    )
        return self.model_copy(update=step_counts)

    def attach_covariates(self, demand: Demand, time_format: TimeFormat, trace_path: Path | None) -> Demand:
        """Return `demand` with its covariates, which default to `time_format` and the time zone of `trace_path`.

        Raises:
            InputError: If a covariate is invalid, or a known one does not cover the horizon.
        """
        if trace_path and (time_zone := get_file_options(trace_path).time_zone):
            time_format = time_format.model_copy(update={"time_zone": time_zone})
        horizon = self.resolve_durations(demand.step_s).horizon
        grid = Grid(demand.clock, demand.start_s, demand.step_s, demand.step_count, horizon)
        known, observed, notes = load_covariates(self, grid, time_format)
        return replace(demand, known=known, observed=observed, notes=[*demand.notes, *notes])

    def check_model_file(self) -> None:
        """Raise `InputError` if `model_file` is set and is not a saved model."""
        if self.model_file:
            with wrap_input_errors(self.model_file, ForecastError):
                _parse_model(read_bytes(self.model_file, MAX_UNCOMPRESSED_BYTES))


class SavedModel(Record):
    """A forecaster in the saved model format."""

    content: bytes


@dataclass(frozen=True)
class TrainedModel:
    """A forecaster and where it came from.

    Attributes:
        forecaster: The model.
        is_reused: Whether it is a saved model.
        retrain_reason: Why a saved model was not reused.
        is_warm_started: Whether the training started from the saved model's TFT.
    """

    forecaster: Forecaster
    is_reused: bool
    retrain_reason: str | None = None
    is_warm_started: bool = False

    @property
    def notes(self) -> list[str]:
        """The notes on training, and on every forecast so far."""
        if self.is_reused:
            return ["The saved model still fits the data, and was reused.", *self.forecaster.notes]
        if self.retrain_reason:
            origin = ", from the saved TFT's weights" if self.is_warm_started else ""
            return [f"The model was trained again{origin}. {self.retrain_reason}", *self.forecaster.notes]
        return [*self.forecaster.notes]


def load_or_train_model(history: Sequence[Series], config: TrainingSettings, context: Context) -> TrainedModel:
    """Reuse the saved model if it fits `history` and has seen no later data, and train one otherwise.

    Training warm starts only from a model that is stale or has drifted, so that later data never leaks into a backtest.
    """
    settings = config.build_forecast_settings(config.context, config.horizon, context.seed)
    path, retrain_reason, previous = config.model_file or context.saved_model_path, None, None
    if path and path.is_file():
        try:
            saved = _load_model(content := read_bytes(path, MAX_UNCOMPRESSED_BYTES))
            if not (retrain_reason := saved.retrain_reason(history, settings)):
                return TrainedModel(saved, is_reused=True)
            if (
                config.warm_start
                and any("tft" in saved.list_models(name) for name in saved.fitted)
                and not saved.retrain_reason(history, replace(settings, stale_after=math.inf, drift_ratio=math.inf))
            ):
                previous = content
        except (ForecastError, InputError) as error:
            retrain_reason = str(error)
    if settings.user_models:  # the saved model format, which `train_model` returns, omits them
        return TrainedModel(_fit_forecaster(history, settings, None), False, retrain_reason)
    forecaster = _load_model(context.call(train_model, tuple(history), settings, previous).content)
    return TrainedModel(forecaster, False, retrain_reason, is_warm_started=previous is not None)


def train_model(history: Sequence[Series], settings: forecast.Settings, previous: bytes | None = None) -> SavedModel:
    """Train a model, warm started from the saved model `previous`.

    This step is cached by itself, because most keys of a section do not affect it.
    """
    return SavedModel(content=_fit_forecaster(history, settings, previous).to_bytes())


def _fit_forecaster(history: Sequence[Series], settings: forecast.Settings, previous: bytes | None) -> Forecaster:
    progress.report_progress("Forecasting")
    with wrap_setting_errors("model", ForecastError):
        forecaster = forecast.fit(
            history, settings, progress.report_progress, _load_model(previous) if previous else None
        )
    progress.report_progress("Forecasting", 1)
    return forecaster


def _load_model(content: bytes) -> Forecaster:
    """Copy the notes, because forecasting appends to them."""
    forecaster = _parse_model(content)
    return replace(forecaster, notes=[*forecaster.notes])
