"""The numerical helper functions, compared with analytically derived values."""

from statistics import NormalDist

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from forecast import QUANTILES, Settings, scores
from forecast.blend import choose_weights, format_blend
from forecast.calibration import predict_calibrated
from forecast.grid import PrefixSums, compute_nan_median
from forecast.pinball import compute_mean_pinball_loss
from forecast.profile import find_period
from forecast.seasons import estimate_season

NORMAL_QUANTILES = np.array([NormalDist().inv_cdf(level) for level in QUANTILES])


def test_pinball_loss_ignores_nan():
    quantiles = np.array([[8.0, 11, 14], [0, 0, 0]])
    assert compute_mean_pinball_loss(np.array([10, np.nan]), quantiles) == pytest.approx(
        (0.1 * 2 + 0.5 * 1 + 0.1 * 4) / 3
    )


def test_scores_match_manual_calculation():
    table = pd.DataFrame({"series": "a", "model": "m", "actual": [1, 4, 6, np.nan], "p10": 2.0, "p50": 3.0, "p90": 4.0})
    (row,) = scores(table).itertuples()
    assert row.pinball == pytest.approx(((0.9 + 1 + 0.3) + (0.2 + 0.5 + 0) + (0.4 + 1.5 + 1.8)) / 9)
    assert (row.mae, row.steps) == (2, 3)
    assert (row.p10_coverage, row.p90_coverage, row.p90_strict_coverage) == pytest.approx((1 / 3, 2 / 3, 1 / 3))


def test_mean_and_median_ignore_nan():
    values = np.array([1, np.nan, 5, 9])
    assert_allclose(PrefixSums(values).compute_means(np.array([-3, 1, 2]), np.array([3, 2, 99])), [3, np.nan, 7])
    assert compute_nan_median(values) == 5


@pytest.mark.parametrize("period", [7, 50, 333])
def test_find_period_detects_noisy_season(period):
    rng = np.random.default_rng(period)
    values = rng.poisson(20 + 10 * (np.arange(6000) % period < period / 3)).astype(float)
    assert find_period(values, 120) == period


@pytest.mark.parametrize("seed", range(5))
def test_find_period_returns_zero_for_white_noise(seed):
    assert find_period(np.random.default_rng(seed).poisson(20, 6000).astype(float), 120) == 0


def test_seasonal_estimate_ignores_outlier_cycle():
    values = np.tile([10.0, 10, 10, 10, 12, 14, 16, 10], 8)
    values[45] = 1000
    estimate = estimate_season(values, np.array([60]), 8, 7, 2, Settings(context=4, horizon=3))
    assert_allclose(estimate.change, [[2, 4, 6]], atol=0.01)


def test_seasonal_estimate_scales_with_demand():
    values = np.tile([1000.0, 1000, 1000, 1000, 1002, 1004, 1006, 1000], 8)
    values[56:] *= 2
    estimate = estimate_season(values, np.array([60]), 8, 7, 2, Settings(context=4, horizon=3))
    assert_allclose(estimate.change, [[4, 8, 12]], rtol=0.01)


def test_blend_gives_all_weight_to_unbiased_model():
    actual = np.random.default_rng(0).normal(size=(400, 10))
    unbiased = np.broadcast_to(NORMAL_QUANTILES, (400, 10, 3))
    assert choose_weights({"biased": unbiased + 3, "unbiased": unbiased}, actual) == {"unbiased": 1.0}


def test_blend_averages_opposite_biases():
    actual = np.random.default_rng(0).normal(size=(400, 10))
    unbiased = np.broadcast_to(NORMAL_QUANTILES, (400, 10, 3))
    assert choose_weights({"high": unbiased + 2, "low": unbiased - 2}, actual) == {"high": 0.5, "low": 0.5}
    assert format_blend({"high": 0.5, "low": 0.5}) == "0.5 high + 0.5 low"


@pytest.mark.parametrize(("bias", "width"), [(0, 1), (-5, 1), (5, 1), (0, 0.5), (0, 2)])
def test_calibration_recovers_normal_quantiles(bias, width):
    def predict_biased(origins):
        quantiles = np.tile(100 + bias + 10 * width * NORMAL_QUANTILES, (len(origins), 50, 1))
        return quantiles, np.full(len(origins), 10.0), np.zeros(len(origins), bool)

    values = np.random.default_rng(0).normal(100, 10, 10_000)
    quantiles = predict_calibrated(predict_biased, values, np.array([10_000]), 50, 0)
    assert_allclose(quantiles[0, 0], 100 + 10 * NORMAL_QUANTILES, atol=2)
