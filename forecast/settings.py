"""The settings of a forecast."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from numbers import Integral, Real

import numpy as np

from forecast.regressors import UserModel
from forecast.series import Floats, ForecastError
from forecast.times import convert_duration_s

QUANTILES = (0.1, 0.5, 0.9)
"""The default quantile levels, which every model forecasts in addition to `Settings.quantiles`."""
MODELS = ("tft", "last-value", "seasonal-naive", "moving-average", "boosting", "linear", "adaptive")
"""The names of the built-in models."""
OPTIONAL_MODELS = ("pretrained",)
"""The names of the models that are available only if the setting of the same name is set."""
RESERVED_MODEL_NAMES = ("auto", "chosen", *MODELS, *OPTIONAL_MODELS)

MIN_LEVEL, MAX_LEVEL, MAX_LEVEL_COUNT = 0.001, 0.999, 25
MAX_BY_SETTING = {
    "tft_hidden_size": 512,
    "tft_batch_size": 8192,
    "tft_learning_rate": 1,
    "tft_max_epochs": 1000,
}
TFT_SIZE_SETTINGS = ("tft_hidden_size", "tft_hidden_continuous_size", "tft_attention_heads")
TFT_SETTINGS = (
    *TFT_SIZE_SETTINGS,
    "tft_batch_size",
    "tft_learning_rate",
    "tft_max_epochs",
    "tft_early_stopping_rounds",
)
_FLOAT_SETTINGS = ("train_limit_s", "stale_after", "drift_ratio", "tft_learning_rate")

Progress = Callable[[str, int, int], None]
"""A callback that receives a description, the completed count and the total count."""


@dataclass(frozen=True)
class Settings:
    """The settings for training and reusing models. The field names are keys of the saved model format.

    Attributes:
        context: The number of recent steps that the models receive at high resolution.
        horizon: The number of steps to forecast.
        seed: The seed of the training. On a CPU it determines the result, unless `train_limit_s` is reached.
        model: "auto" to choose or blend the models, or a name in `MODELS` or `user_models` to force that model.
        train_steps: The maximum number of optimizer steps of the TFT. Unlike a time budget, it makes the model
            independent of the machine's speed.
        train_limit_s: The wall-clock timeout for training the boosting model and the TFT, in seconds. A timedelta is
            converted.
        stale_after: The amount of new data above which to retrain, as a fraction of the training history.
        drift_ratio: The ratio of the loss on new data to the validation loss above which to retrain.
        pretrained: The model hub name or the directory of a pretrained model to add as a candidate, or None.
        quantiles: The levels to forecast, ascending from 0.001 to 0.999, at most 25. Every model is trained and
            calibrated for each of them.
        user_models: Further candidates, by name. Each is a `Regressor` or a `QuantileModel`, which is copied before
            it is trained, or a function without arguments that returns one. They are not saved.
        tft_hidden_size: The width of the TFT's layers, up to 512.
        tft_hidden_continuous_size: The width of each input's embedding. It must be below `tft_hidden_size`.
        tft_attention_heads: The number of attention heads, up to `tft_hidden_size`.
        tft_batch_size: The number of windows in an optimizer step, up to 8,192.
        tft_learning_rate: Adam's peak learning rate, up to 1. A warm start uses a fifth of it.
        tft_max_epochs: The maximum number of passes over the training set, up to 1,000. None is 30, or 10 for a
            day-ahead forecast. It never cuts the training below 75 steps.
        tft_early_stopping_rounds: Training stops after this many evaluations of the validation loss without
            improvement. They are 75 optimizer steps apart.

    Raises:
        ForecastError: `model` is unknown, a name in `user_models` is reserved, or a number has the wrong type or is
            out of range.
    """

    context: int = 120
    horizon: int = 60
    seed: int = 0
    model: str = "auto"
    train_steps: int = 1100
    train_limit_s: float = 110
    stale_after: float = 0.25
    drift_ratio: float = 1.5
    pretrained: str | None = None
    _: KW_ONLY
    quantiles: Sequence[float] = QUANTILES
    user_models: Mapping[str, UserModel] = field(default_factory=dict, hash=False)
    tft_hidden_size: int = 16
    tft_hidden_continuous_size: int = 8
    tft_attention_heads: int = 2
    tft_batch_size: int = 128
    tft_learning_rate: float = 0.01
    tft_max_epochs: int | None = None
    tft_early_stopping_rounds: int = 8

    def __post_init__(self) -> None:
        if not isinstance(self.user_models, Mapping):
            raise ForecastError(f"user_models is {self.user_models!r}. It must be a dict of models by name.")
        vars(self).update(
            train_limit_s=convert_duration_s(self.train_limit_s, "train_limit_s"),
            quantiles=_validate_levels(self.quantiles),
            user_models=dict(self.user_models),
        )
        for name in ("context", "horizon", "seed", "train_steps", *_FLOAT_SETTINGS, *TFT_SETTINGS):
            if not (name == "tft_max_epochs" and self.tft_max_epochs is None):
                _check_number(name, getattr(self, name))
        if not self.tft_hidden_continuous_size < self.tft_hidden_size >= self.tft_attention_heads:
            raise ForecastError(
                f"tft_hidden_size is {self.tft_hidden_size}. It must be above tft_hidden_continuous_size "
                f"({self.tft_hidden_continuous_size}), and at least tft_attention_heads ({self.tft_attention_heads})."
            )
        self._check_model_names()

    @property
    def model_levels(self) -> Floats:
        """The ascending levels that the models forecast: `quantiles`, and `QUANTILES`, on which calibration relies."""
        return np.union1d(self.quantiles, QUANTILES)

    def _check_model_names(self) -> None:
        for name in self.user_models:
            if not isinstance(name, str) or name in ("", *RESERVED_MODEL_NAMES):
                raise ForecastError(f"user_models has the name {name!r}, which is reserved or invalid. Choose another.")
        if self.model == "pretrained" and not self.pretrained:
            raise ForecastError(
                "model is 'pretrained', but pretrained is not set. Set it to a model name or directory."
            )
        if self.model not in ("auto", *MODELS, *OPTIONAL_MODELS, *self.user_models):
            names = ", ".join([*MODELS, *self.user_models])
            raise ForecastError(f"There is no model '{self.model}'. Set model to auto or one of {names}.")


def _check_number(name: str, value: float) -> None:
    expected_type, description = (Real, "a number") if name in _FLOAT_SETTINGS else (Integral, "an integer")
    if not isinstance(value, expected_type) or isinstance(value, bool | np.timedelta64):
        hint = " count of steps. Divide a duration by the step" if name in ("context", "horizon") else ""
        raise ForecastError(f"The forecast setting {name} is {value!r}. It must be {description}{hint}.")
    if not (value >= 0 if name == "seed" else value > 0):
        requirement = "non-negative" if name == "seed" else "positive"
        raise ForecastError(f"The forecast setting {name} is {value}. It must be {requirement}.")
    if value > MAX_BY_SETTING.get(name, np.inf):
        raise ForecastError(f"The forecast setting {name} is {value}. It must be at most {MAX_BY_SETTING[name]}.")


def _validate_levels(quantiles: Sequence[float]) -> tuple[float, ...]:
    """Round the levels, so that those of `np.arange` equal `QUANTILES`."""
    levels = np.asarray(quantiles)
    if levels.dtype.kind == "f" and levels.ndim == 1 and 1 <= len(levels) <= MAX_LEVEL_COUNT:
        levels = levels.astype(np.float64).round(6)
        if levels[0] >= MIN_LEVEL and levels[-1] <= MAX_LEVEL and (np.diff(levels) > 0).all():
            return tuple(levels.tolist())
    raise ForecastError(
        f"quantiles is {quantiles!r}. It must be 1 to {MAX_LEVEL_COUNT} ascending levels from {MIN_LEVEL} to "
        f"{MAX_LEVEL}, such as {list(QUANTILES)}."
    )
