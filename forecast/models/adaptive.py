"""A day-ahead model that is refitted as data arrives: a ridge quantile regression around a prior forecast."""

from dataclasses import dataclass

import numpy as np

from forecast.covariates import standardize_covariates
from forecast.grid import get_actuals
from forecast.models.adaptive_features import (
    DEVIATION_SPANS_DAYS,
    FEATURE_NAMES,
    PROFILE_DAYS,
    Features,
    compute_features,
)
from forecast.pinball import compute_normal_offsets
from forecast.profile import Profile
from forecast.series import Floats, Indexes, Series

LINEAR_RANGE = 0.1  # of `Profile.typical`; the arcsinh transform is linear below it and logarithmic above it
SIGNED_LINEAR_RANGE = 10.0  # the variation of a signed series is not proportional to its level
MAX_EXTRAPOLATION = 2.0  # beyond the range of the transformed history
ORIGINS_PER_DAY = 8
TRAINING_DAYS = 28
REFIT_DAYS = 2
KNOTS_DAYS = np.array([0, 1, 4, 12, 36, 96]) / 96  # the leads between which coefficients are interpolated
LEADS_PER_KNOT = 4  # training rows for each origin and knot
ITERATION_COUNT = 4
MIN_RESIDUAL = 0.2  # in scales; it smooths the pinball loss near 0
PRIOR_DAYS = 8  # the strength of the ridge penalty toward the prior, as days of data
MAX_LEVERAGE = 5.0  # in scales; an origin with larger recent deviations gets a smaller weight
BATCH_DAYS = 64  # the span of the origins that are forecast together, which bounds memory use
CHUNK_VALUES = 1_000_000
GOLDEN_RATIO = (5**0.5 - 1) / 2


@dataclass(frozen=True)
class Adaptive:
    """The adaptive model of one series. It has no trained state, so it does not become stale.

    Attributes:
        profile: Provides the steps in a day, the magnitude of the series and the statistics of its covariates.
        horizon: The number of steps to forecast.
        levels: The quantile levels, which include 0.5.
    """

    profile: Profile
    horizon: int
    levels: Floats

    def forecast(self, series: Series, origins: Indexes) -> Floats:
        """Return quantiles in the unit of `series`, (origins, horizon, quantiles), from the data before each origin."""
        unit = (SIGNED_LINEAR_RANGE if self.profile.signed else LINEAR_RANGE) * self.profile.typical
        values, covariates = np.arcsinh(series.values / unit), standardize_covariates(series, self.profile)
        quantiles = np.empty((len(origins), self.horizon, len(self.levels)))
        batches = (origins - origins.min()) // (BATCH_DAYS * self.profile.day_steps)
        for batch in np.unique(batches):
            quantiles[batches == batch] = self._forecast_batch(values, covariates, origins[batches == batch])
        return unit * np.sinh(quantiles)

    def export_arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays to save, of which there are none."""
        return {}

    def _forecast_batch(self, values: Floats, covariates: list[Floats], origins: Indexes) -> Floats:
        day_steps = self.profile.day_steps
        # Training origins lie on a fixed grid, so a forecast does not depend on which other origins are requested.
        grid = np.arange(2 * day_steps, origins.max(), day_steps // ORIGINS_PER_DAY)
        grid = grid[grid >= origins.min() - (REFIT_DAYS + TRAINING_DAYS) * day_steps]
        all_origins = np.union1d(grid, origins)
        features = self._compute_features(values, covariates, all_origins)
        actual = get_actuals(values, all_origins, self.horizon)
        return _Regression(features, actual, all_origins, grid, day_steps, self.levels).predict(origins)

    def _compute_features(self, values: Floats, covariates: list[Floats], origins: Indexes) -> Features:
        day_steps, known_count = self.profile.day_steps, len(self.profile.known_names)
        chunks = np.array_split(origins, 1 + len(origins) * PROFILE_DAYS * day_steps // CHUNK_VALUES)
        known, observed = covariates[:known_count], covariates[known_count:]
        parts = [
            compute_features(values, known, observed, chunk, day_steps, self.horizon, self.levels) for chunk in chunks
        ]
        return Features(*map(np.concatenate, zip(*parts, strict=True)))


class _Regression:
    """Ridge quantile regressions at each lead knot, refitted every `REFIT_DAYS` on the targets known by then."""

    def __init__(
        self, features: Features, actual: Floats, origins: Indexes, grid: Indexes, day_steps: int, levels: Floats
    ) -> None:
        self._levels = levels
        self._features, self._origins, self._grid, self._day_steps = features, origins, grid, day_steps
        horizon = actual.shape[1]
        knots = np.unique(np.round(KNOTS_DAYS * day_steps).clip(max=horizon - 1))
        self._interpolation = np.stack([np.interp(np.arange(horizon), knots, basis) for basis in np.eye(len(knots))], 1)
        # A low-discrepancy sequence samples each knot's leads in proportion to their interpolation weights.
        fractions = (grid[:, None] * GOLDEN_RATIO + np.arange(LEADS_PER_KNOT) / LEADS_PER_KNOT) % 1
        distributions = np.cumsum(self._interpolation / self._interpolation.sum(axis=0), axis=0).T
        self._leads = np.stack([np.searchsorted(cdf[:-1], fractions, "right") for cdf in distributions])
        rows = np.searchsorted(origins, grid)[:, None]
        scales = features.scale[rows, self._leads]  # (knots, grid, LEADS_PER_KNOT)
        self._targets = (actual[rows, self._leads] - features.level[rows]) / scales
        self._rows = np.nan_to_num(features.regressors[rows, self._leads] / scales[..., None, None])

    def predict(self, origins: Indexes) -> Floats:
        """Return the sorted quantiles of `origins`, a subset of the constructor's, as (origins, horizon, quantiles)."""
        indexes = np.searchsorted(self._origins, origins)
        level, regressors, _, limits = (array[indexes] for array in self._features)
        prior = _build_prior(regressors.shape[1:], self._day_steps, self._levels)
        residuals = self._targets[..., None] - np.einsum("kgsqf,kgsqf->kgsq", self._rows, prior[self._leads])
        refit_steps = REFIT_DAYS * self._day_steps
        cutoffs = origins // refit_steps * refit_steps
        quantiles = np.empty(regressors.shape[:-1])
        for cutoff in np.unique(cutoffs).tolist():
            coefficients = prior + np.tensordot(self._interpolation, self._fit(residuals, cutoff), axes=1)
            quantiles[cutoffs == cutoff] = np.einsum("olqf,lqf->olq", regressors[cutoffs == cutoff], coefficients)
        lower, upper = limits.T[..., None, None]
        return np.sort(level[:, None, None] + quantiles).clip(lower - MAX_EXTRAPOLATION, upper + MAX_EXTRAPOLATION)

    def _fit(self, residuals: Floats, cutoff: int) -> Floats:
        """Fit the correction of the prior, (knots, quantiles, features), by iteratively reweighted least squares."""
        window = slice(*np.searchsorted(self._grid, [cutoff - TRAINING_DAYS * self._day_steps, cutoff]))
        origins, leads = self._grid[window, None], self._leads[:, window]
        knot_count, row_count, feature_count = len(leads), leads[0].size, self._rows.shape[-1]
        rows = self._rows[:, window].reshape(knot_count, row_count, len(self._levels), feature_count).swapaxes(1, 2)
        is_known = (origins + leads < cutoff) & ~np.isnan(self._targets[:, window])
        targets = np.where(is_known[..., None], residuals[:, window], 0).reshape(
            knot_count, row_count, len(self._levels)
        )
        targets = targets.mT[..., None]
        deviations = rows[..., : len(DEVIATION_SPANS_DAYS)]
        leverage = np.sqrt(1 + (deviations**2).sum(axis=-1) / MAX_LEVERAGE**2)
        weights = (is_known.reshape(knot_count, 1, row_count) / leverage)[..., None]
        rows = np.ascontiguousarray(rows, np.float64)
        linear_term = rows.mT @ weights * (2 * self._levels - 1)[:, None, None]
        penalty = PRIOR_DAYS * ORIGINS_PER_DAY * LEADS_PER_KNOT * np.eye(feature_count)
        correction = np.zeros((knot_count, len(self._levels), feature_count, 1))
        for _ in range(ITERATION_COUNT):
            weighted = (rows * (weights / np.maximum(np.abs(targets - rows @ correction), MIN_RESIDUAL))).mT
            correction = np.linalg.solve(weighted @ rows + penalty, weighted @ targets + linear_term)
        return correction[..., 0]


def _build_prior(shape: tuple[int, ...], day_steps: int, levels: Floats) -> Floats:
    """Build the prior coefficients, of `shape` (horizon, quantiles, features). An omitted feature has 0."""
    lead_days = np.arange(1, shape[0] + 1)[:, None] / day_steps
    side, spread = compute_normal_offsets(levels), np.sqrt(-np.expm1(-lead_days / 0.06))
    coefficients: dict[str, float | Floats] = {
        "last step": 0.6 * np.exp(-lead_days / 0.02),
        "last hour": 0.15 * np.exp(-lead_days / 0.06),
        "last 4 hours": 0.1 * np.exp(-lead_days / 0.3),
        "last day": 0.27 * np.exp(-lead_days / 2),
        "last 3 days": 0.27 * np.exp(-lead_days / 10),
        "profile": 1,
        "yesterday's shape": 0.1,
        "recent shape": 0.05,
        "weekday shape": 0.1,
        "weekday level": 0.1,
        "scale": 0.9 * side * spread,
        "roughness": 0.2 * side,
        "level volatility": 0.2 * side * np.sqrt(lead_days),
        "quantile of last day": 0.22 * spread,
        "quantile of last week": 0.27 * spread,
        "quantile by time of day": 0.17 * spread,
    }
    prior = np.zeros(shape)
    for name, coefficient in coefficients.items():
        prior[..., FEATURE_NAMES.index(name)] = coefficient
    return prior
