"""The quantile levels and the TFT's settings."""

from dataclasses import replace
from statistics import NormalDist
from unittest.mock import Mock

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from forecast import MODELS, Forecaster, ForecastError, Series, Settings, backtest, fit, scores
from forecast.fitting import _find_previous_tft
from forecast.history import History
from forecast.models.tft_training import Trainer

LEVELS = (0.025, 0.3, 0.975)
TFT_OPTIONS = {
    "tft_hidden_size": 6,
    "tft_hidden_continuous_size": 2,
    "tft_attention_heads": 3,
    "tft_batch_size": 32,
    "tft_learning_rate": 0.003,
    "tft_max_epochs": 1,
    "tft_early_stopping_rounds": 2,
}
SETTINGS = Settings(context=12, horizon=6, train_steps=10, train_limit_s=1e6, quantiles=LEVELS, **TFT_OPTIONS)
NOISE = Series("noise", np.random.default_rng(0).normal(100, 10, 1300), 3600)


@pytest.fixture(scope="module")
def trainer_spy():
    return Mock(wraps=Trainer)


@pytest.fixture(scope="module")
def forecaster(trainer_spy):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("forecast.models.boosting.MAX_TREES", 2)
        patch.setattr("forecast.models.tft_training.Trainer", trainer_spy)
        return fit(NOISE.before(800), SETTINGS)


def test_every_model_forecasts_the_chosen_quantiles(forecaster):
    table = backtest(forecaster, NOISE, 800)
    means = (
        table.groupby("model")[["p2.5", "p30", "p97.5"]].mean().loc[["chosen", "tft", "boosting", "linear", "adaptive"]]
    )
    assert_allclose(means, [[NormalDist(100, 10).inv_cdf(level) for level in LEVELS]] * len(means), atol=3)
    coverages = scores(table)[["p2.5_coverage", "p30_coverage", "p97.5_coverage"]]
    assert_allclose(coverages, [LEVELS] * (1 + len(MODELS)), atol=0.06)
    assert forecaster.sample_paths(NOISE, 1300).mean() == pytest.approx(100, abs=3)


def test_tft_uses_its_settings(forecaster, trainer_spy):
    network = forecaster.fitted["noise"].models["tft"].network
    embedding_sizes = {layer.out_features for layer in network.prescalers.values()}
    assert (network.lstm_encoder.hidden_size, embedding_sizes, network.multihead_attn.n_head) == (6, {2}, 3)
    assert (trainer_spy.call_args.args[4], trainer_spy.call_args.kwargs["batch_size"]) == (0.003, 32)


def test_settings_are_saved_and_decide_reuse(forecaster):
    loaded = Forecaster.from_bytes(forecaster.to_bytes())
    assert loaded.settings == SETTINGS
    assert_array_equal(loaded.predict(NOISE, 900, "tft"), forecaster.predict(NOISE, 900, "tft"))
    assert loaded.retrain_reason(NOISE.before(800), SETTINGS) is None
    for name, value in {**{name: 2 * value for name, value in TFT_OPTIONS.items()}, "quantiles": [0.5]}.items():
        assert f"{name} changed" in loaded.retrain_reason(NOISE.before(800), replace(SETTINGS, **{name: value}))


def test_warm_start_needs_the_same_size_and_quantiles(forecaster):
    assert _find_previous_tft(forecaster, History(NOISE, replace(SETTINGS, tft_batch_size=4))) is not None
    for options in ({"tft_hidden_size": 4}, {"quantiles": (0.05, 0.3, 0.975)}):
        assert _find_previous_tft(forecaster, History(NOISE, replace(SETTINGS, **options))) is None


@pytest.mark.parametrize(
    "options",
    [
        {"quantiles": ()},
        {"quantiles": (0.9, 0.1)},
        {"quantiles": (10, 90)},
        {"quantiles": (0.5, np.nan)},
        {"tft_hidden_size": 8},
        {"tft_attention_heads": 17},
        {"tft_batch_size": 1.5},
        {"tft_learning_rate": 2},
        {"tft_max_epochs": 0},
        {"user_models": {"tft": object}},
    ],
)
def test_invalid_setting_is_named(options):
    with pytest.raises(ForecastError, match=next(iter(options))):
        Settings(**options)
