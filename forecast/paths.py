"""Sample paths and peak bounds over the horizon, from the errors of earlier forecasts."""

from collections.abc import Callable
from statistics import NormalDist

import numpy as np

from forecast.grid import compute_floors, get_actuals
from forecast.pinball import LEVELS
from forecast.series import Floats, Indexes

MAX_TRAJECTORIES = 48
MIN_TRAJECTORIES = 10  # with fewer, the errors are drawn from a Gaussian process
MAX_GAP_FRACTION = 0.25  # of the horizon of an earlier forecast
GAUSSIAN_PATH_COUNT = 200
MIN_WIDTH_FRACTION = 0.25  # of a forecast's mean width, so that a very narrow step does not inflate its error


class ErrorHistory:
    """The forecasts from a set of origins, and the earlier forecasts that had ended by each of them.

    Args:
        predict: Maps origins to calibrated quantiles.
        values: The value in each step.
        origins: The first step of each forecast. The methods take an index into it.
        horizon: The number of steps in a forecast.
        min_origin: The earliest origin whose errors are used.
    """

    def __init__(
        self, predict: Callable[[Indexes], Floats], values: Floats, origins: Indexes, horizon: int, min_origin: int
    ) -> None:
        stride = max(1, horizon // 2)
        past_origins = ((origins[:, None] - horizon) // stride - np.arange(MAX_TRAJECTORIES)) * stride
        all_origins = np.union1d(origins, past_origins[past_origins >= min_origin])
        self._quantiles, self._actual = predict(all_origins), get_actuals(values, all_origins, horizon)
        self._widths = np.diff(self._quantiles)  # below and above the median
        self._scales = self._widths.mean(axis=(1, 2))
        self._rows, self._floors = np.searchsorted(all_origins, origins), compute_floors(values, origins)
        is_usable = (np.isnan(self._actual).mean(axis=1) <= MAX_GAP_FRACTION) & (self._scales > 0)
        past_rows = (np.searchsorted(all_origins, row[row >= min_origin]) for row in past_origins)
        self._past_rows = [rows[is_usable[rows]] for rows in past_rows]

    def build_paths(self, index: int) -> Floats:
        """Return equally likely paths, (paths, horizon): earlier error trajectories, rescaled to these quantiles."""
        row, past_rows = self._rows[index], self._past_rows[index]
        if len(past_rows) < MIN_TRAJECTORIES:
            errors = _draw_gaussian_trajectories(self._actual.shape[1])
        else:
            errors = np.nan_to_num(self._actual[past_rows] - self._quantiles[past_rows, :, 1])
            widths = np.where(errors < 0, self._widths[past_rows, :, 0], self._widths[past_rows, :, 1])
            errors /= np.maximum(widths, MIN_WIDTH_FRACTION * self._scales[past_rows, None])
        paths = self._quantiles[row, :, 1] + errors * np.where(errors < 0, *self._widths[row].T)
        return np.maximum(paths, self._floors[index])

    def compute_peak_bound(self, index: int, level: float) -> float:
        """Compute a conformal bound on the peak, from the excess of earlier peaks over their forecast's largest P90."""
        row, past_rows = self._rows[index], self._past_rows[index]
        if len(past_rows) < MIN_TRAJECTORIES:
            peaks = self.build_paths(index).max(axis=1)
        else:
            excess = np.nanmax(self._actual[past_rows], axis=1) - self._quantiles[past_rows, :, -1].max(axis=1)
            peaks = self._quantiles[row, :, -1].max() + excess / self._scales[past_rows] * self._scales[row]
        step_bound = self._quantiles[row][:, level >= LEVELS].max(initial=self._floors[index])
        # The Weibull plotting position is the conformal rank, which a new peak exceeds with probability 1 - level.
        return float(max(step_bound, np.quantile(peaks, level, method="weibull")))


def _draw_gaussian_trajectories(horizon: int) -> Floats:
    """Draw errors whose P10 and P90 are -1 and 1, with half of the variance common to all leads."""
    noise = np.random.default_rng(0).standard_normal((GAUSSIAN_PATH_COUNT, horizon + 1))
    return (noise[:, :1] + noise[:, 1:]) / (np.sqrt(2) * NormalDist().inv_cdf(0.9))
