"""Linear quantile regression on moving averages of many lengths. It needs less history than boosting or the TFT."""

from dataclasses import dataclass

import numpy as np

from forecast.series import Floats, Indexes
from forecast.windows import SUMMARY_NAMES, Examples, Windows, build_lead_interpolation

ROWS_PER_KNOT = 6000
ITERATION_COUNT = 15
PRIOR_HORIZONS = 3.0  # strength of the ridge penalty toward the moving average, as a number of horizons of data


@dataclass(frozen=True)
class Linear:
    """A ridge quantile regression for each lead. The field name is an array name of the saved model format.

    Attributes:
        weights: The coefficients, of shape (horizon, features, quantiles).
    """

    weights: Floats

    @classmethod
    def fit(cls, examples: Examples, rng: np.random.Generator, horizon_count: float, levels: Floats) -> Linear:
        """Fit a regression at each lead knot, and interpolate the coefficients between the knots.

        Args:
            examples: The training set.
            rng: Samples the rows of each regression.
            horizon_count: The length of the history in horizons, which is the number of independent examples.
            levels: The quantile levels.
        """
        interpolation = build_lead_interpolation(examples.windows.horizon)
        level_features = _build_level_features(examples.windows)
        lead_features = _build_lead_features(examples.windows)
        knot_weights = []
        for lead_weights in interpolation.T:
            rows, leads = _sample_rows(examples, lead_weights, rng)
            features = np.hstack([level_features[rows], lead_features[rows, leads]])
            knot_weights.append(
                _fit_quantiles(features, examples.target[rows, leads], PRIOR_HORIZONS / horizon_count, levels)
            )
        return cls(np.tensordot(interpolation, knot_weights, axes=1))

    def predict(self, windows: Windows) -> Floats:
        """Return normalized quantiles of shape (origins, horizon, quantiles)."""
        features = _build_level_features(windows)
        level_weights, shape_weights = np.split(self.weights, [features.shape[1]], axis=1)
        return (features @ level_weights + _build_lead_features(windows).swapaxes(0, 1) @ shape_weights).swapaxes(0, 1)

    def export_arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays to save, by field name."""
        return {"weights": self.weights}


def _build_level_features(windows: Windows) -> Floats:
    long_term = np.hstack([windows.summary[:, : SUMMARY_NAMES.index("scale")], windows.seasonal_level])
    constant = np.ones((len(windows), 1))
    return np.hstack([constant, windows.compute_recent_means(), np.arcsinh(long_term), windows.get_past_covariates()])


def _build_lead_features(windows: Windows) -> Floats:
    return np.concatenate([windows.shapes, windows.known], axis=-1)


def _sample_rows(examples: Examples, lead_weights: Floats, rng: np.random.Generator) -> tuple[Indexes, Indexes]:
    """Sample (example index, lead) pairs, and return those with a known target."""
    rows = rng.choice(len(examples), ROWS_PER_KNOT, p=examples.weight / examples.weight.sum())
    leads = rng.choice(len(lead_weights), ROWS_PER_KNOT, p=lead_weights / lead_weights.sum())
    is_known = np.isfinite(examples.target[rows, leads])
    return rows[is_known], leads[is_known]


def _fit_quantiles(features: Floats, target: Floats, ridge: float, levels: Floats) -> Floats:
    """Minimize pinball loss plus a ridge penalty, by majorizing |error| with a quadratic in each iteration."""
    weights = np.zeros((features.shape[1], len(levels)))
    is_used = np.r_[True, features[:, 1:].any(axis=0)]  # the penalty gives a feature that is always 0 no weight
    variables = np.vstack([features.T[is_used], target])
    regressors, buffer = variables[:-1], np.empty_like(variables)
    penalty = np.diag([1e-6] + [ridge] * (len(regressors) - 1)) * max(1, len(target))
    for column, level in enumerate(levels):
        coefficients = np.zeros(len(regressors))
        coefficients[0] = np.quantile(target, level) if len(target) else 0
        linear_term = (2 * level - 1) * regressors.sum(axis=1)
        for _ in range(ITERATION_COUNT):
            row_scales = 1 / np.sqrt(np.maximum(np.abs(target - coefficients @ regressors), 0.03))
            scaled = np.multiply(variables, row_scales, out=buffer)
            gram = scaled @ scaled.T
            coefficients = np.linalg.solve(gram[:-1, :-1] + penalty, gram[:-1, -1] + linear_term)
        weights[is_used, column] = coefficients
    return weights
