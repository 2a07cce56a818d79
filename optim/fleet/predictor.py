"""A robust linear regression of the request rate one boot time ahead."""

from dataclasses import dataclass

import numpy as np

from optim.fleet.rule import Signal, compute_trailing_mean
from simcore.arrays import Floats

SIGNALS = tuple(Signal(window_s) for window_s in (30.0, 60.0, 120.0, 300.0, 900.0, 1800.0))
_RIDGE_SAMPLES = 5.0  # the weight of the prior that the rate stays at its latest value
_HUBER_THRESHOLD = 2.0  # in units of `relative_error`
_REWEIGHTING_ITERATIONS = 3
_DEVIATION_PER_MEAN_ERROR = 1.25  # of a normal distribution


@dataclass(frozen=True)
class Predictor:
    """A linear predictor of the request rate.

    Attributes:
        weights: The coefficients of `SIGNALS`. They sum to 1, so the predictor also holds at rates it has not seen.
        forecast_weight: The coefficient of the forecast's change over the boot time.
        relative_error: A robust standard deviation of the past errors, as a fraction of the rate.
    """

    weights: Floats
    forecast_weight: float
    relative_error: float

    def predict_rates(self, signal_values: Floats, forecast_changes_per_s: Floats) -> Floats:
        """Return the predicted jobs per second for each row of `signal_values`."""
        return np.maximum(signal_values @ self.weights + self.forecast_weight * forecast_changes_per_s, 0)


def fit_predictor(
    signal_values: Floats,
    forecast_changes_per_s: Floats,
    scales_per_s: Floats,
    sample_weights: Floats,
    lead_intervals: int,
    mean_intervals: int,
) -> Predictor:
    """Fit a `Predictor` by ridge regression with the Huber loss. Each array has a row for each control instant.

    Args:
        signal_values: The values of `SIGNALS`.
        forecast_changes_per_s: The forecast's change over the boot time.
        scales_per_s: The positive rate to which errors are relative.
        sample_weights: The positive weight of each instant.
        lead_intervals: The number of control intervals to predict ahead. Less than the number of rows.
        mean_intervals: The number of control intervals over which the target averages the first signal.

    Returns:
        The predictor.
    """
    latest_per_s, past = signal_values[:, 0], slice(-lead_intervals)
    changes_per_s = np.c_[signal_values[:, 1:] - latest_per_s[:, None], forecast_changes_per_s]
    features = changes_per_s[past] / scales_per_s[past, None]
    future_per_s = compute_trailing_mean(latest_per_s, mean_intervals)[lead_intervals:]
    targets = (future_per_s - latest_per_s[past]) / scales_per_s[past]
    robust_weights = sample_weights = sample_weights[past] / sample_weights[past].mean()
    for _ in range(_REWEIGHTING_ITERATIONS):
        weighted_features = features.T * robust_weights
        penalty = (_RIDGE_SAMPLES * np.mean(targets**2 * robust_weights) + 1e-9) * np.eye(features.shape[1])
        coefficients = np.linalg.solve(weighted_features @ features + penalty, weighted_features @ targets)
        errors = np.abs(targets - features @ coefficients)
        relative_error = _DEVIATION_PER_MEAN_ERROR * float(np.mean(errors * robust_weights)) + 1e-9
        robust_weights = sample_weights / np.maximum(errors / (_HUBER_THRESHOLD * relative_error), 1)
    return Predictor(np.r_[1 - coefficients[:-1].sum(), coefficients[:-1]], float(coefficients[-1]), relative_error)
