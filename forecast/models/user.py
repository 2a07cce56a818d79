"""Adapts a user's regressor or quantile model to `Windows`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from forecast.grid import sample_stratified
from forecast.models.rules import Rule
from forecast.regressors import is_model_instance
from forecast.series import Floats, ForecastError, Indexes
from forecast.settings import Settings
from forecast.windows import MAX_TARGET, Examples, Windows, concatenate_examples, sample_origin_leads

HOLDOUT_FRACTION = 0.2  # of each series' training set, on which the errors of a point forecast are measured
MAX_HOLDOUT_ROWS = 60_000


@dataclass(frozen=True)
class TrainedUserModel:
    """A user's trained model.

    Attributes:
        name: Its key in `Settings.user_models`.
        predict_rows: Its `predict` or `predict_quantiles` method.
        column_count: The number of values that `predict_rows` returns for each row.
        errors: The error quantiles that are added to a point forecast.
    """

    name: str
    predict_rows: Callable[[Floats], ArrayLike]
    column_count: int
    errors: Rule | None = None

    def predict(self, windows: Windows) -> Floats:
        """Return normalized quantiles of shape (origins, horizon, quantiles).

        Raises:
            ForecastError: The model returns the wrong shape, or a value that is not finite.
        """
        features = _build_features(windows, np.tile(np.arange(windows.horizon), (len(windows), 1)))
        with _annotate_errors(self.name):
            values = np.asarray(self.predict_rows(features), np.float64)
        expected_shape = (len(features), self.column_count)[: 1 if values.ndim == self.column_count == 1 else 2]
        if values.shape != expected_shape:
            raise ForecastError(
                f"user_models.{self.name} returned the shape {values.shape} for {len(features)} rows, "
                f"but must return {expected_shape}."
            )
        if not np.isfinite(values).all():
            raise ForecastError(f"user_models.{self.name} returned NaN or infinity. Its forecasts must be finite.")
        values = values.reshape(len(windows), windows.horizon, -1)
        return values + self.errors.predict(windows) if self.errors else values

    def export_arrays(self) -> dict[str, np.ndarray]:
        """Return no arrays, because only pickle could store a user's model."""
        return {}


@dataclass(frozen=True)
class UnsavedModel:
    """The placeholder of a user's model in a loaded forecaster. Any use of it raises `ForecastError`."""

    name: str

    def __call__(self) -> NoReturn:
        """Raise `ForecastError`."""
        raise ForecastError(
            f"A saved forecaster does not contain user_models.{self.name}, which this call needs. "
            "Call fit again with that model, or forecast with a built-in model by its name."
        )

    def predict(self, windows: Windows) -> Floats:
        """Raise `ForecastError`."""
        self()

    def export_arrays(self) -> dict[str, np.ndarray]:
        """Return no arrays."""
        return {}


def train_user_model(name: str, examples_by_series: Sequence[Examples], settings: Settings) -> TrainedUserModel:
    """Train `settings.user_models[name]` on the chronological examples of each series.

    A regressor is trained twice, first without the latest examples, because in-sample errors would give too narrow an
    interval to a model that overfits.

    Raises:
        ForecastError: The model is neither a `Regressor` nor a `QuantileModel`, or its forecast is invalid.
    """
    model, levels, examples = (
        _make_model(name, settings),
        settings.model_levels,
        concatenate_examples(examples_by_series),
    )
    if hasattr(model, "fit_quantiles"):
        with _annotate_errors(name):
            model.fit_quantiles(*_sample_rows(examples, settings.seed), levels.tolist())
        return TrainedUserModel(name, model.predict_quantiles, len(levels))
    is_holdout = np.concatenate([np.linspace(1, 0, len(part)) < HOLDOUT_FRACTION for part in examples_by_series])
    holdout = examples[sample_stratified(np.flatnonzero(is_holdout), max(32, MAX_HOLDOUT_ROWS // settings.horizon))]
    with _annotate_errors(name):
        model.fit(*_sample_rows(examples[np.flatnonzero(~is_holdout)], settings.seed))
    residuals = holdout.target - TrainedUserModel(name, model.predict, 1).predict(holdout.windows)[..., 0]
    errors = Rule.fit("moving-average", replace(holdout, target=residuals), levels)  # the rule whose forecast is 0
    model = _make_model(name, settings)
    with _annotate_errors(name):
        model.fit(*_sample_rows(examples, settings.seed))
    return TrainedUserModel(name, model.predict, 1, errors)


def _make_model(name: str, settings: Settings) -> Any:
    """Return an untrained model. An instance is copied, so that two forecasters never share one."""
    source: Any = settings.user_models[name]
    with _annotate_errors(name):
        model = source() if callable(source) and not is_model_instance(source) else source
    if not is_model_instance(model):
        raise ForecastError(
            f"user_models.{name} gives {model!r}, which has neither the methods fit and predict, nor fit_quantiles "
            "and predict_quantiles."
        )
    return deepcopy(model)


@contextmanager
def _annotate_errors(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if (note := f"Raised by user_models.{name}.") not in getattr(error, "__notes__", ()):
            error.add_note(note)
        raise


def _sample_rows(examples: Examples, seed: int) -> tuple[Floats, Floats]:
    """Sample (origin, lead) pairs, and return the features and the target of those with a known target."""
    origins, leads = sample_origin_leads(examples, np.random.default_rng(seed))
    target = examples.target[origins[:, None], leads].ravel()
    is_known = np.isfinite(target)
    return _build_features(examples.windows[origins], leads)[is_known], target[is_known]


def _build_features(windows: Windows, leads: Indexes) -> Floats:
    """Build one feature row for each element of `leads`, which has shape (origins, leads)."""
    by_origin = np.hstack([windows.past, windows.summary, windows.seasonal_level, windows.get_past_covariates()])
    by_lead = (windows.last_cycle[..., None], windows.shapes, windows.baselines, windows.known)
    columns = [
        (leads[..., None] + 1) / windows.horizon,
        by_origin[:, None].repeat(leads.shape[1], axis=1),
        *(np.take_along_axis(values, leads[..., None], axis=1) for values in by_lead),
        windows.encode_clock(leads),
    ]
    # Rounding prevents the floating-point error of a cumulative sum from changing the branch that a tree takes.
    return np.concatenate(columns, axis=-1).reshape(leads.size, -1).clip(-MAX_TARGET, MAX_TARGET).round(5)
