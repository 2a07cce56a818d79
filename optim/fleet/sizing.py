"""The four linear terms of a scaling rule. The required capacity is their maximum.

0. Prediction: the predicted rate, plus a fitted fraction of it, plus the queueing headroom.
1. Trend: the extrapolated rate plus the headroom. It follows a ramp that the predictor's history did not contain.
2. Surge: an amplified recent increase. It exceeds the other terms only when demand accelerates, and drains the backlog.
3. Floor: the 30-minute mean, for demand that rebounds from dips, or a constant, for bursts that outpace a boot.
"""

from dataclasses import dataclass

import numpy as np

from optim.fleet.predictor import SIGNALS, Predictor
from optim.fleet.queueing import QueueModel
from simcore.arrays import Floats

SURGE_WINDOWS_S = (60.0, 300.0)
_TREND_WINDOWS_S = (120.0, 900.0)
_SIGNAL_WEIGHTS: dict[float, Floats] = {
    signal.window_s: weights for signal, weights in zip(SIGNALS, np.eye(len(SIGNALS)), strict=True)
}


def select_signal(window_s: float) -> Floats:
    """Return the weights that select the mean rate over `window_s` from `SIGNALS`."""
    return _SIGNAL_WEIGHTS[window_s].copy()


def _extrapolate_signals(windows_s: tuple[float, float], gain: float) -> Floats:
    return (1 + gain) * select_signal(windows_s[0]) - gain * select_signal(windows_s[1])


@dataclass(frozen=True)
class Sizing:
    """The parameters of the terms.

    Attributes:
        model: The queue, which determines the headroom.
        predictor: The rate one boot time ahead.
        lead_s: The time from a command until its servers are ready.
        spare_fraction: The spare capacity for prediction errors, as a fraction of the predicted rate.
        surge_gain: The multiplier of the difference between the rates over `SURGE_WINDOWS_S`.
        floor_weight: The floor as a multiple of the 30-minute mean rate.
        floor_per_s: The constant part of the floor, in jobs per second.
    """

    model: QueueModel
    predictor: Predictor
    lead_s: float
    spare_fraction: float = 0.0
    surge_gain: float = 0.0
    floor_weight: float = 0.0
    floor_per_s: float = 0.0

    def build_weights(self) -> Floats:
        """Return the terms' coefficients without spare capacity and headroom, with shape (terms, signals)."""
        short_s, long_s = _TREND_WINDOWS_S
        # On a linear ramp, a trailing mean lags by half of its window.
        trend_gain = (self.lead_s + short_s / 2) / ((long_s - short_s) / 2)
        return np.stack(
            [
                self.predictor.weights,
                _extrapolate_signals(_TREND_WINDOWS_S, trend_gain),
                _extrapolate_signals(SURGE_WINDOWS_S, self.surge_gain),
                self.floor_weight * select_signal(SIGNALS[-1].window_s),
            ]
        )

    def compute_required_per_s(self, signal_values: Floats, predicted_per_s: Floats, headroom_per_s: Floats) -> Floats:
        """Return the required capacity for each row of `signal_values`, given the predicted rate and its headroom."""
        trend_per_s, surge_per_s, floor_per_s = self.build_weights()[1:] @ signal_values.T
        required_per_s = np.maximum((1 + self.spare_fraction) * predicted_per_s, trend_per_s) + headroom_per_s
        return np.maximum(required_per_s, np.maximum(surge_per_s, floor_per_s + self.floor_per_s))

    def linearize_terms(self, rate_per_s: float, changes_per_s: Floats, margin: float) -> tuple[Floats, Floats]:
        """Replace the headroom by its tangent at `rate_per_s`, which is an upper bound because it is concave.

        Args:
            rate_per_s: The positive rate of the tangent point.
            changes_per_s: The forecast's change over the boot time, for each slot.
            margin: The multiplier of all spare capacity.

        Returns:
            The `weights` and `offsets_per_s` of a `ScalingRule`.
        """
        rates_per_s = rate_per_s * np.array([1, 1.001])
        headroom_per_s = margin * self.model.compute_headroom_per_s(rates_per_s)
        slope = (np.diff(headroom_per_s) / np.diff(rates_per_s)).item()
        intercept_per_s = headroom_per_s[0] - slope * rate_per_s
        gains = np.array([1 + slope + margin * self.spare_fraction, 1 + slope, 1, 1])
        floor_per_s = self.floor_per_s + (margin - 1) * max(self.floor_per_s - rate_per_s, 0)
        offsets_per_s = np.tile([intercept_per_s, intercept_per_s, 0, floor_per_s], (len(changes_per_s), 1))
        offsets_per_s[:, 0] += gains[0] * self.predictor.forecast_weight * changes_per_s
        return gains[:, None] * self.build_weights(), offsets_per_s
