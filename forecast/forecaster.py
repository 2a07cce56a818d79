"""The public interface to the trained models of a set of series."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast, overload

import numpy as np
import pandas as pd

from forecast import reuse, storage
from forecast.blend import format_blend
from forecast.covariates import check_covariates
from forecast.fitted import FittedSeries
from forecast.frames import (
    SeriesData,
    build_forecast_table,
    concatenate_tables,
    convert_to_series,
    convert_to_single_series,
    format_quantile_column,
)
from forecast.grid import sample_stratified
from forecast.models.user import UnsavedModel
from forecast.paths import ErrorHistory
from forecast.profile import Profile
from forecast.series import DEFAULT_NAME, Floats, ForecastError, Indexes, Series
from forecast.settings import MODELS, OPTIONAL_MODELS, QUANTILES, Settings
from forecast.times import Position, Positions
from forecast.windows import make_windows

if TYPE_CHECKING:
    from forecast.models.tft import Tft

_MAX_PRINTED_SERIES = 5


@dataclass(frozen=True)
class Attention:
    """The TFT's attention and variable importance, averaged over origins.

    Attributes:
        by_lag: The attention on each step of the context. Element 0 is lag 1. It sums to 1.
        inputs: The importance of each input variable, in descending order. The values sum to 1.
    """

    by_lag: Floats
    inputs: dict[str, float]

    def __repr__(self) -> str:
        inputs = ", ".join(f"{name} {weight:.0%}" for name, weight in list(self.inputs.items())[:3])
        return f"<Attention: highest at lag {self.by_lag.argmax() + 1} of {len(self.by_lag)}; top inputs: {inputs}>"


@dataclass(frozen=True)
class Forecaster:
    """Trained models for a set of series, as returned by `fit` and `from_bytes`.

    A series that was not in the training data is forecast by an untrained rule, and a note is added. Wherever
    a method takes a series, it also takes a pandas Series with a `DatetimeIndex`, or a long frame as `fit` does. An
    origin is a step index, or a date if the series has dates.

    Attributes:
        settings: The settings with which the models were trained.
        step_s: The step of the training data, in seconds.
        fitted: The models of each series, by series name.
        notes: Each skipped model and fallback, with its reason. Forecasting can append to it.
    """

    settings: Settings
    step_s: float
    fitted: dict[str, FittedSeries]
    notes: list[str]

    def __repr__(self) -> str:
        columns = ", ".join(map(format_quantile_column, self.settings.quantiles))
        lines = [f"Forecaster: {columns} for {self.settings.horizon} steps of {self.step_s:g} s"]
        lines += [f"  {name}: {self.chosen(name)}" for name in list(self.fitted)[:_MAX_PRINTED_SERIES]]
        if len(self.fitted) > _MAX_PRINTED_SERIES:
            lines.append(f"  and {len(self.fitted) - _MAX_PRINTED_SERIES:,} more series")
        if self.notes:
            lines.append(f"  notes[0] of {len(self.notes):,}: {self.notes[0]}")
        return "\n".join(lines)

    def chosen(self, name: str) -> str:
        """Return the model or blend that forecasts the series `name`, such as "0.6 tft + 0.4 boosting"."""
        return format_blend(self._get_fitted(name).weights)

    def list_models(self, name: str) -> list[str]:
        """List the models that can forecast the series `name`: those of `MODELS` in their order, then the user's."""
        models = self._get_fitted(name).models
        names = (*MODELS, *OPTIONAL_MODELS, *self.settings.user_models)
        return [model for model in names if model in models and not isinstance(models[model], UnsavedModel)]

    @overload
    def predict(self, series: Series, origins: Positions | None = None, model: str | None = None) -> Floats: ...

    @overload
    def predict(
        self,
        series: pd.Series | pd.DataFrame | Sequence[Series | pd.Series],
        origins: Positions | None = None,
        model: str | None = None,
    ) -> pd.DataFrame: ...

    def predict(
        self, series: SeriesData, origins: Positions | None = None, model: str | None = None
    ) -> Floats | pd.DataFrame:
        """Forecast calibrated quantiles from each origin.

        Args:
            series: The demand. The forecast from origin `o` depends only on the values before `o`.
            origins: The first step of each forecast, from the first step to the one after the last. None is the step
                after the last.
            model: The name of a single model, or None for the chosen blend.

        Returns:
            `Settings.quantiles` in the unit of the values. For one `Series`, they are an array of shape
            (origins, horizon, quantiles). For a list or a pandas object, they are a frame with the columns `series`,
            `model`, `origin`, `time`, and one for each quantile, such as `p90`. `origin` and `time` are dates in the
            zone of the series, or step indexes if it has no dates.

        Raises:
            ForecastError: An origin is out of range, `model` is not available for the series, the step differs from
                that of the training data, or the forecast needs a user's model that was not saved.
        """
        if isinstance(series, Series):
            return self._predict_levels(series, self._validate_origins(series, origins), model, self.settings.quantiles)
        tables = []
        for single_series in convert_to_series(series):
            indexes = self._validate_origins(single_series, origins)
            quantiles, model_name = (
                self.predict(single_series, indexes, model),
                model or self.chosen(single_series.name),
            )
            tables.append(build_forecast_table(single_series, model_name, indexes, quantiles, self.settings.quantiles))
        return concatenate_tables(tables, series)

    def sample_paths(
        self, series: Series | pd.Series | pd.DataFrame, origin: Position, path_count: int = 200
    ) -> Floats:
        """Sample trajectories over the horizon, by bootstrapping the errors of up to 48 earlier forecasts.

        Args:
            series: The demand. The paths depend only on the data before `origin`.
            origin: The first step of the paths.
            path_count: The number of paths. They are drawn with replacement, from `Settings.seed`.

        Returns:
            The paths in the unit of `series.values`, of shape (path_count, horizon).

        Raises:
            ForecastError: `path_count` is not positive, or `predict` rejects the arguments.
        """
        if path_count < 1:
            raise ForecastError(f"path_count is {path_count}. It must be positive.")
        paths = self._collect_errors(series, [origin]).build_paths(0)
        return np.random.default_rng(self.settings.seed).choice(paths, path_count)

    def predict_peak(self, series: Series | pd.Series | pd.DataFrame, origins: Positions, level: float = 0.9) -> Floats:
        """Compute an upper bound on the maximum over each origin's whole horizon.

        Args:
            series: The demand. The bound from origin `o` depends only on the data before `o`.
            origins: The first step of each forecast.
            level: The probability that the bound holds. Above about 0.98, it rests on the largest past error.

        Returns:
            One bound for each origin, in the unit of `series.values`.

        Raises:
            ForecastError: `level` is not between 0 and 1, or `predict` rejects the arguments.
        """
        if not 0 < level < 1:
            raise ForecastError(f"level is {level}. It must be between 0 and 1.")
        errors = self._collect_errors(series, origins)
        return np.array([errors.compute_peak_bound(index, level) for index in range(np.asarray(origins).size)])

    def attention(self, series: Series | pd.Series | pd.DataFrame, origins: Positions) -> Attention | None:
        """Compute the TFT's attention on each lag and the importance of each input variable.

        Args:
            series: The demand.
            origins: The origins to average over. At most 1,000 of them are sampled.

        Returns:
            The mean weights, or None if the series has no TFT or `origins` is empty.

        Raises:
            ForecastError: An origin is out of range, or `series.step_s` differs from that of the training data.
        """
        series = convert_to_single_series(series)
        fitted, indexes = self._get_fitted(series.name), self._validate_origins(series, origins)
        if "tft" not in fitted.models or not len(indexes):
            return None
        windows = make_windows(series, sample_stratified(indexes, 1000), fitted.profile, self.settings)
        by_lag, inputs = cast("Tft", fitted.models["tft"]).compute_attention(windows)
        inputs = {_name_covariate(variable, fitted.profile): weight for variable, weight in inputs.items()}
        return Attention(by_lag, dict(sorted(inputs.items(), key=lambda item: -item[1])))

    def retrain_reason(self, series: SeriesData, settings: Settings) -> str | None:
        """Decide whether the models can be reused.

        Args:
            series: The data on which new models would be trained.
            settings: The settings with which they would be trained.

        Returns:
            None if the models can be reused. Otherwise the cause, as a sentence: user models, a changed setting or
            step, a new series, data that does not continue the training history, staleness, or drift.
        """
        reasons = (
            reuse.find_series_change(self.fitted.get(single_series.name), single_series, self.step_s, settings)
            for single_series in convert_to_series(series)
        )
        return reuse.find_settings_change(self.settings, settings) or next(filter(None, reasons), None)

    def to_bytes(self) -> bytes:
        """Serialize the forecaster as a NumPy .npz archive without pickle.

        Of `Settings.user_models` only the names are saved. After loading, a forecast that needs one of them raises
        `ForecastError`, the built-in models still work by name, and `retrain_reason` always gives a cause.
        """
        return storage.serialize_models(self.settings, self.step_s, self.fitted, self.notes)

    @classmethod
    def from_bytes(cls, data: bytes) -> Forecaster:
        """Deserialize the output of `to_bytes`, and validate each model with a test forecast.

        Raises:
            ForecastError: `data` is corrupt, has another format version, or decompresses to more than 1 GiB.
        """
        return cls(*storage.deserialize_models(data))

    def _predict_levels(self, series: Series, origins: Indexes, model: str | None, levels: Sequence[float]) -> Floats:
        fitted = self._get_fitted(series.name)
        if model is not None and model not in fitted.models:
            available = ", ".join(self.list_models(series.name))
            raise ForecastError(f"Series '{series.name}' has no model '{model}'. Set model to one of {available}.")
        if not len(origins):
            return np.empty((0, self.settings.horizon, len(levels)))
        if np.isnan(series.values[: origins.min()]).all():
            self._add_note(f"Series '{series.name}' is forecast as zero until its first value is known.")
        quantiles = fitted.predict(series, origins, fitted.weights if model is None else {model: 1.0})
        return quantiles.take(np.searchsorted(self.settings.model_levels, levels), axis=-1)

    def _collect_errors(self, data: SeriesData, origins: Positions) -> ErrorHistory:
        series = convert_to_single_series(data)
        fitted, indexes = self._get_fitted(series.name), self._validate_origins(series, origins)
        return ErrorHistory(
            lambda all_origins: self._predict_levels(series, all_origins, None, QUANTILES),
            series.values,
            indexes,
            self.settings.horizon,
            fitted.find_warmup_end(series, fitted.weights),
        )

    def _get_fitted(self, name: str) -> FittedSeries:
        if fitted := self.fitted.get(str(name)):  # a frame's unique_id may be a number
            return fitted
        fitted = FittedSeries.make_untrained(self.settings)
        self._add_note(
            f"Series '{name}' was not in the training data, so it uses an untuned {format_blend(fitted.weights)}."
        )
        return fitted

    def _add_note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)

    def _validate_origins(self, series: Series, origins: Positions | None) -> Indexes:
        if series.name == DEFAULT_NAME and series.time_axis and series.name not in self.fitted:
            raise ForecastError(
                f"The series has the default name '{DEFAULT_NAME}', but the models were trained on names such as "
                f"'{next(iter(self.fitted))}'. Set the name of the pandas Series, or add the column unique_id."
            )
        if series.name in self.fitted and series.step_s != self.step_s:
            raise ForecastError(
                f"Series '{series.name}' has a step_s of {series.step_s:g} s, but the model was trained on "
                f"{self.step_s:g} s. Use that step, or retrain the model."
            )
        if series.name in self.fitted:
            check_covariates(series, self.fitted[series.name].profile)
        indexes = series.locate_steps(len(series.values) if origins is None else origins, "origins")
        if len(invalid := indexes[(indexes < 0) | (indexes > len(series.values))]):
            origin, first, last = series.label_steps(np.array([invalid[0], 0, len(series.values)]))
            raise ForecastError(
                f"origins contains {origin}, but a forecast of series '{series.name}' must start between "
                f"{'' if series.time_axis else 'steps '}{first} and {last}."
            )
        return indexes


def _name_covariate(variable: str, profile: Profile) -> str:
    """Replace the column number in a TFT variable such as "known covariate 0" with the covariate's name."""
    names = {"known": profile.known_names, "observed": profile.observed_names}
    return re.sub(r"^(known|observed) covariate (\d+)", lambda match: names[match[1]][int(match[2])], variable)
