"""Seasonal estimates for the horizon of each origin, from the same phase of earlier cycles."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from forecast.grid import PrefixSums, compute_floors, compute_nan_median
from forecast.series import Bools, Floats, Indexes
from forecast.settings import Settings

CHUNK_STEPS = 20_000  # forecast steps per chunk, which bounds memory use
THREAD_COUNT = 2
MAX_GROWTH = 10
EPSILON = 1e-30


class SeasonalEstimate(NamedTuple):
    """A robust average of earlier cycles, each rescaled to the demand of the current context."""

    level: Floats  # (origins,): the expected moving average at this phase; NaN if no cycle is known
    change: Floats  # (origins, horizon): the expected difference between demand and the moving average
    spread: Floats  # (origins, horizon): the mean absolute deviation of the cycles from `change`


def estimate_season(
    values: Floats, origins: Indexes, period: int, cycle_count: int, window: int, settings: Settings
) -> SeasonalEstimate:
    """Estimate the seasonal pattern at each origin from the cycles before it.

    Args:
        values: The demand in each step.
        origins: The first step of each forecast.
        period: The length of a cycle, in steps.
        cycle_count: The number of earlier cycles to average.
        window: The length of the moving average, in steps.
        settings: Provides the context and the horizon.
    """
    floors = compute_floors(values, np.arange(origins.max() + 1))
    offset = max(0, int(origins.min()) - cycle_count * period - max(window, settings.context))
    values = values[offset : origins.max() + 1]
    is_signed = floors[offset:] < 0  # the changes of a signed series are not proportional to its level
    sums, lags = PrefixSums(values), period * np.arange(1, cycle_count + 1)
    lead_count = min(period, settings.horizon)
    cycles = sliding_window_view(np.pad(values, (0, lead_count), constant_values=np.nan), lead_count)

    def estimate_chunk(chunk: Indexes) -> SeasonalEstimate:
        starts = chunk[:, None] - lags
        levels = sums.compute_means(starts - window, starts)
        changes = cycles[starts.clip(0)]  # a cycle that starts before step 0 has no level, and becomes NaN
        changes -= levels[..., None]
        if period < settings.horizon:  # wrapped, so that the latest cycle also ends before the origin
            changes = changes.take(np.arange(settings.horizon) % period, axis=-1)
        is_known = ~np.isnan(changes)
        np.copyto(changes, 0, where=~is_known)
        current_mean = sums.compute_means(chunk - settings.context, chunk)[:, None]
        lagged_means = sums.compute_means(starts - settings.context, starts)
        # Changes are proportional to demand. Additive smoothing keeps the ratio of two near-zero means close to 1.
        smoothing = np.abs(changes).mean(axis=-1) + EPSILON
        growth = np.nan_to_num((np.abs(current_mean) + smoothing) / (np.abs(lagged_means) + smoothing), nan=1)
        growth = np.where(is_signed[chunk, None], 1, np.minimum(growth, MAX_GROWTH))
        level = current_mean[:, 0] + compute_nan_median(growth * (levels - lagged_means))
        changes *= growth[..., None]
        return SeasonalEstimate(level, *_average_cycles(changes, is_known))

    chunks = np.array_split(origins - offset, min(len(origins), 1 + len(origins) * settings.horizon // CHUNK_STEPS))
    with ThreadPoolExecutor(THREAD_COUNT) as pool:  # NumPy releases the GIL
        estimates = pool.map(estimate_chunk, chunks) if len(chunks) > 1 else map(estimate_chunk, chunks)
        return SeasonalEstimate(*map(np.concatenate, zip(*estimates, strict=True)))


def _average_cycles(changes: Floats, is_known: Bools) -> tuple[Floats, Floats]:
    """Compute the weighted mean and mean absolute deviation of `changes`, (origins, cycles, horizon), over cycles."""
    weights = _compute_cycle_weights(changes, is_known.any(axis=-1))
    total_weight = (weights[:, None] @ is_known)[:, 0] + EPSILON
    mean = (weights[:, None] @ changes)[:, 0] / total_weight
    deviations = changes - mean[:, None]
    deviations *= is_known
    spread = (weights[:, None] @ np.abs(deviations, out=deviations))[:, 0] / total_weight
    # Shrink the mean by the fraction that sampling variance explains, so that a spurious season contributes nothing.
    concentration = (weights**2).sum(axis=1) / (weights.sum(axis=1) ** 2 + EPSILON)
    sampling_variance = np.pi / 2 * (spread**2).mean(axis=1) * concentration / (1.0001 - concentration)
    return mean * np.maximum(1 - sampling_variance / ((mean**2).mean(axis=1) + EPSILON), 0)[:, None], spread


def _compute_cycle_weights(changes: Floats, is_known: Bools) -> Floats:
    """Compute a weight for each cycle, which is 1 if it resembles the others and near 0 if it is an outlier."""
    gram = changes @ changes.mT
    squared_norms = np.einsum("okk->ok", gram)
    distances = np.where(
        is_known[:, None] & is_known[..., None], squared_norms[:, None] + squared_norms[..., None] - 2 * gram, np.nan
    )
    outlier_scores = compute_nan_median(distances) + 1e-6 * squared_norms.mean(axis=1, keepdims=True) + EPSILON
    return np.nan_to_num(np.minimum(1, compute_nan_median(outlier_scores)[:, None] / outlier_scores))
