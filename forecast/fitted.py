"""The trained models of one series."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from forecast.calibration import predict_calibrated
from forecast.daily import find_idle_phases
from forecast.grid import compute_floors
from forecast.models.rules import RULES, make_untrained_rules
from forecast.pinball import compute_normal_offsets
from forecast.profile import Profile
from forecast.series import Bools, Floats, Indexes, Series
from forecast.settings import Settings
from forecast.windows import Model, SeriesModel, Windows, make_windows

CHUNK_STEPS = 30_000  # forecast steps per chunk, which bounds memory use
# These models already follow recent data, so their calibration uses fewer forecasts and a stronger prior.
ADAPTING_MODELS = frozenset({"adaptive", "pretrained"})
ADAPTING_CALIBRATION = {"forecast_count": 8, "prior_count": 16}
OVERFITTING_MODELS = frozenset({"boosting", "tft"})  # their errors on the training set are smaller than later ones
ADAPTIVE_WARMUP_DAYS = 3
SHORT_HISTORY_STEPS = 48
SHORT_HISTORY_WIDTH = 0.5  # the minimum half-width after n values is this times their largest magnitude, over n


@dataclass(frozen=True)
class TrainingRecord:
    """The metadata from which a later run decides on retraining. The field names are keys of the saved model format.

    Attributes:
        steps: The length of the training history.
        clock_s: The `Series.clock_s` of the training history.
        tail: The last known values of the history, which locate its end in a trace without timestamps.
        loss: The pinball loss of the chosen blend on the validation set, or None without a validation set.
        validation_start: The first step of the training history that the shared models were not fitted to.
    """

    steps: int
    clock_s: float | None
    tail: tuple[float, ...]
    loss: float | None = None
    validation_start: int = 0

    def locate_validation_start(self, series: Series) -> int:
        """Return `validation_start` as a step of `series`. Without both clocks, they are assumed to start together."""
        if self.clock_s is None or series.clock_s is None:
            return self.validation_start
        return self.validation_start + round((self.clock_s - series.clock_s) / series.step_s)


@dataclass(frozen=True)
class FittedSeries:
    """The models of one series, and the blend of them that is used by default.

    Attributes:
        settings: The settings with which the models were trained.
        profile: The statistics that normalize the series.
        models: The available models, by name.
        weights: The chosen blend, by model name. The weights sum to 1.
        training: None if the series was not in the training data.
    """

    settings: Settings
    profile: Profile
    models: dict[str, Model | SeriesModel]
    weights: dict[str, float]
    training: TrainingRecord | None = None

    @classmethod
    def make_untrained(cls, settings: Settings) -> FittedSeries:
        """Make the fallback for a series that was not in the training data, which has only untrained rules."""
        name = settings.model if settings.model in RULES else "moving-average"
        return cls(
            settings,
            Profile(settings.context),
            {**make_untrained_rules(settings.horizon, settings.model_levels)},
            {name: 1.0},
        )

    def predict_uncalibrated(
        self, series: Series, origins: Indexes, weights: dict[str, float]
    ) -> tuple[Floats, Floats, Bools]:
        """Forecast with the blend `weights`, without calibration.

        Returns:
            The quantiles in units of demand, of shape (origins, horizon, quantiles), and the `Windows.scale` and
            `Windows.is_constant` of each origin.
        """
        (quantiles,), scales, is_constant = self.predict_blends(series, origins, [weights])
        return quantiles, scales, is_constant

    def predict_blends(
        self, series: Series, origins: Indexes, blends: Sequence[dict[str, float]]
    ) -> tuple[list[Floats], Floats, Bools]:
        """Like `predict_uncalibrated`, but return the quantiles of each of `blends`, which share their windows."""
        chunks = []
        chunk_size = 1 + CHUNK_STEPS // self.settings.horizon
        for start in range(0, len(origins), chunk_size):
            chunk = origins[start : start + chunk_size]
            windows = make_windows(series, chunk, self.profile, self.settings)
            quantiles = [self._run_blend(weights, series, chunk, windows) for weights in blends]
            chunks.append((*quantiles, windows.scale, windows.is_constant))
        *quantiles, scales, is_constant = map(np.concatenate, zip(*chunks, strict=True))
        return quantiles, scales, is_constant

    def predict(self, series: Series, origins: Indexes, weights: dict[str, float]) -> Floats:
        """Return the calibrated quantiles of the blend `weights`, of shape (origins, horizon, quantiles)."""
        levels = self.settings.model_levels
        quantiles = predict_calibrated(
            lambda all_origins: self.predict_uncalibrated(series, all_origins, weights),
            series.values,
            origins,
            self.settings.horizon,
            self.find_warmup_end(series, weights),
            self.profile.lead_groups,
            levels=levels,
            **({} if ADAPTING_MODELS.isdisjoint(weights) else ADAPTING_CALIBRATION),
        )
        quantiles = _widen_short_history(
            self._zero_idle_leads(quantiles, series, origins), series.values, origins, levels
        )
        if self.profile.counts:
            # Quantiles of counts are integers. P90 is not rounded, or it would cover well over 90% of small counts.
            stop = np.count_nonzero(levels <= 0.5)
            quantiles[..., :stop] = np.minimum(quantiles[..., :stop].round(), quantiles[..., [stop]])
        return quantiles

    def find_warmup_end(self, series: Series, weights: dict[str, float]) -> int:
        """Find the first origin from which the errors of the blend `weights` are representative.

        It needs enough history. With `OVERFITTING_MODELS` or a user's model it must also follow the training set,
        because in-sample errors would narrow the interval.
        """
        adaptive_steps = ADAPTIVE_WARMUP_DAYS * self.profile.day_steps if "adaptive" in weights else 0
        warmup_steps = np.flatnonzero(~np.isnan(series.values))[: max(2, self.settings.context // 4, adaptive_steps)]
        end = int(warmup_steps[-1]) + 1 if len(warmup_steps) else len(series.values)
        if self.training and weights.keys() & {*OVERFITTING_MODELS, *self.settings.user_models}:
            return max(end, self.training.locate_validation_start(series))
        return end

    def _run_blend(self, weights: dict[str, float], series: Series, origins: Indexes, windows: Windows) -> Floats:
        terms = [weight * _run_model(self.models[name], series, origins, windows) for name, weight in weights.items()]
        return self._zero_idle_leads(np.sum(terms, axis=0), series, origins)

    def _zero_idle_leads(self, quantiles: Floats, series: Series, origins: Indexes) -> Floats:
        if day_steps := self.profile.day_steps:
            phases = np.arange(self.settings.horizon) % day_steps
            quantiles[find_idle_phases(series.values, origins, day_steps)[:, phases]] = 0
        return quantiles


def _widen_short_history(quantiles: Floats, values: Floats, origins: Indexes, levels: Floats) -> Floats:
    """Impose a minimum interval on origins with few values, whose spread does not bound later variation."""
    first_steps = np.flatnonzero(~np.isnan(values))[:SHORT_HISTORY_STEPS]
    counts = np.searchsorted(first_steps, origins)
    is_short = counts < SHORT_HISTORY_STEPS
    magnitudes = np.append(0, np.maximum.accumulate(np.abs(values[first_steps])))[counts[is_short]]
    half_widths = (SHORT_HISTORY_WIDTH * magnitudes / np.maximum(counts[is_short], 1))[:, None]
    short = quantiles[is_short]
    bounds = short[..., levels == 0.5] + half_widths[..., None] * compute_normal_offsets(levels)
    lower = np.maximum(np.minimum(short, bounds), compute_floors(values, origins[is_short])[:, None, None])
    quantiles[is_short] = np.where(levels < 0.5, lower, np.maximum(short, bounds))
    return quantiles


def _run_model(model: Model | SeriesModel, series: Series, origins: Indexes, windows: Windows) -> Floats:
    if isinstance(model, SeriesModel):
        return np.maximum(np.sort(model.forecast(series, origins)), windows.floor[:, None, None])
    return windows.denormalize_quantiles(model.predict(windows))
