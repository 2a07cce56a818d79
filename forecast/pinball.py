"""The pinball loss, by which every model is trained, selected and scored."""

from statistics import NormalDist

import numpy as np

from forecast.series import Floats, Indexes
from forecast.settings import QUANTILES

LEVELS = np.array(QUANTILES)


def find_standard_columns(levels: Floats) -> Indexes:
    """Find the indexes of P10, P50 and P90 in the sorted `levels`."""
    return np.searchsorted(levels, LEVELS)


def compute_normal_offsets(levels: Floats) -> Floats:
    """Compute the quantiles of the centered normal distribution whose P10 and P90 are -1 and 1."""
    return np.round([NormalDist().inv_cdf(level) / NormalDist().inv_cdf(0.9) for level in levels], 12)


def compute_pinball_loss(actual: Floats, quantiles: Floats, levels: Floats = LEVELS) -> Floats:
    """Compute the pinball loss of each forecast, averaged over the quantile levels.

    Args:
        actual: The observed demand, with NaN for a gap.
        quantiles: The forecasts, with the shape of `actual` plus a last axis for `levels`.
        levels: The quantile levels.

    Returns:
        The losses, with the shape and unit of `actual`, and NaN where it is NaN.
    """
    error = actual[..., None] - quantiles
    return (error @ levels - np.minimum(error, 0) @ np.ones(len(levels))) / len(levels)


def compute_mean_pinball_loss(actual: Floats, quantiles: Floats, levels: Floats = LEVELS) -> float:
    """Compute the mean pinball loss over the known values of `actual`. It is 0 if none is known."""
    return float(np.nansum(compute_pinball_loss(actual, quantiles, levels)) / max(1, np.isfinite(actual).sum()))
