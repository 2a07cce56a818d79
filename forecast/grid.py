"""Index arithmetic on a regular time grid, in which NaN marks a gap."""

import numpy as np

from forecast.series import Floats, Indexes


def take_or_nan(values: Floats, indexes: Indexes) -> Floats:
    """Return `values[indexes]`, with NaN for each index that is out of bounds."""
    if not len(values):
        return np.full(indexes.shape, np.nan)
    return np.where((indexes >= 0) & (indexes < len(values)), values.take(indexes, mode="clip"), np.nan)


def get_actuals(values: Floats, origins: Indexes, horizon: int) -> Floats:
    """Return the observed values in the horizon from each origin, of shape (origins, horizon)."""
    return take_or_nan(values, origins[:, None] + np.arange(horizon))


def compute_floors(values: Floats, origins: Indexes) -> Floats:
    """Compute the lower bound of each origin's forecast: 0, or -inf if a value before the origin is negative."""
    first_negative_step = np.flatnonzero(np.append(values < 0, True))[0]
    return np.where(origins > first_negative_step, -np.inf, 0.0)


def sample_stratified(indexes: Indexes, max_count: int) -> Indexes:
    """Sample at most `max_count` of `indexes` deterministically, one from each of that many equal strata.

    A fixed stride could alias with a seasonal period.
    """
    if len(indexes) <= max_count:
        return indexes
    edges = np.arange(max_count + 1) * len(indexes) // max_count
    return indexes[np.random.default_rng(0).integers(edges[:-1], edges[1:])]


def make_cubic_grid(max_value: int, max_count: int) -> Indexes:
    """Make at most `max_count` integers from 1 to `max_value`, which are consecutive at first and grow cubically."""
    count = min(max_count, max_value)
    offsets = np.round((max_value - count) * np.linspace(1, 0, count)[::-1] ** 3)
    return np.arange(1, count + 1) + offsets.astype(np.int64)


def compute_nan_quantiles(values: Floats, levels: Floats) -> Floats:
    """Compute quantiles along the last axis, ignoring NaN. On short rows it is much faster than `np.nanquantile`."""
    ranks = (levels * (~np.isnan(values)).sum(axis=-1, keepdims=True)).astype(np.int64)
    return np.take_along_axis(np.sort(values), ranks, axis=-1)


def compute_nan_mean(values: Floats, axis: int = -1) -> Floats:
    """Compute the mean along `axis`, ignoring NaN. Unlike `np.nanmean`, it does not warn if no value is known."""
    counts = (~np.isnan(values)).sum(axis=axis, dtype=values.dtype)
    return np.nansum(values, axis=axis) / np.where(counts > 0, counts, np.nan)


def compute_nan_median(values: Floats) -> Floats:
    """Compute the upper median along the last axis, ignoring NaN."""
    return compute_nan_quantiles(values, np.array([0.5]))[..., 0]


class PrefixSums:
    """Cumulative sums that give the mean of any slice of an array in constant time, ignoring NaN."""

    def __init__(self, values: Floats) -> None:
        is_known = ~np.isnan(values)
        self._sums = np.concatenate([[0], np.cumsum(np.where(is_known, values, 0))])
        self._counts = np.concatenate([[0], np.cumsum(is_known)])

    def compute_means(self, start: Indexes, stop: Indexes) -> Floats:
        """Compute the mean of each `values[start:stop]`, clipped to the array. It is NaN if no value is known."""
        counts = self._counts.take(stop, mode="clip") - self._counts.take(start, mode="clip")
        sums = self._sums.take(stop, mode="clip") - self._sums.take(start, mode="clip")
        return sums / np.where(counts > 0, counts, np.nan)
