"""Selection of the blend weights, from forecasts on the validation set."""

from itertools import combinations_with_replacement

import numpy as np

from forecast.pinball import LEVELS, compute_pinball_loss
from forecast.series import Floats

WEIGHT_DIVISIONS = 4  # the weights of a candidate blend are multiples of 1 / WEIGHT_DIVISIONS
BLOCK_COUNT = 20
RESAMPLE_COUNT = 200
MAX_BLENDED_MODELS = 4


def choose_weights(forecasts: dict[str, Floats], actual: Floats, levels: Floats = LEVELS) -> dict[str, float]:
    """Average the best blends over a Bayesian block bootstrap of the validation set.

    A model that has the lowest loss only during one burst wins few resamples, so it gets a small weight.

    Args:
        forecasts: Quantiles by model name, each of shape (origins, horizon, quantiles).
        actual: The observed demand, of shape (origins, horizon), with NaN for a gap.
        levels: The quantile levels of `forecasts`.

    Returns:
        The nonzero weights by model name, in descending order. They are multiples of 0.1 and sum to 1.
    """
    block_starts = np.unique(np.arange(BLOCK_COUNT) * len(actual) // BLOCK_COUNT)

    def compute_block_losses(quantiles: Floats) -> Floats:
        return np.add.reduceat(np.nansum(compute_pinball_loss(actual, quantiles, levels), axis=1), block_starts)

    names = sorted(forecasts, key=lambda name: compute_block_losses(forecasts[name]).sum())[:MAX_BLENDED_MODELS]
    stacked = np.stack([forecasts[name] for name in names])
    multisets = combinations_with_replacement(range(len(names)), WEIGHT_DIVISIONS)
    candidates = np.array([np.bincount(multiset, minlength=len(names)) / WEIGHT_DIVISIONS for multiset in multisets])
    losses = np.array([compute_block_losses(np.tensordot(candidate, stacked, axes=1)) for candidate in candidates])
    block_weights = np.random.default_rng(0).dirichlet(np.ones(len(block_starts)), RESAMPLE_COUNT)
    weights = candidates[np.argmin(block_weights @ losses.T, axis=1)].mean(axis=0)
    return mix_blends((1, dict(zip(names, weights.tolist(), strict=True))))


def mix_blends(*terms: tuple[float, dict[str, float]]) -> dict[str, float]:
    """Compute the weighted mean of (weight, blend) pairs, in the format that `choose_weights` returns."""
    names = list(dict.fromkeys(name for _, blend in terms for name in blend))
    weights = np.array([sum(weight * blend.get(name, 0) for weight, blend in terms) for name in names])
    tenths = _round_to_tenths(weights / weights.sum())
    return {names[index]: int(tenths[index]) / 10 for index in np.argsort(-tenths, kind="stable") if tenths[index]}


def _round_to_tenths(weights: Floats) -> Floats:
    """Round `10 * weights` by the largest remainder method, so that the result sums to 10."""
    tenths = np.floor(10 * weights)
    tenths[np.argsort(tenths - 10 * weights)[: int(10 - tenths.sum())]] += 1
    return tenths


def format_blend(weights: dict[str, float]) -> str:
    """Format a blend like "0.6 tft + 0.4 boosting", or a single model as its name."""
    if len(weights) == 1:
        return next(iter(weights))
    return " + ".join(f"{weight:g} {name}" for name, weight in weights.items())
