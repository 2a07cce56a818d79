"""Users' regressors and quantile models."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import Ridge
from sklearn.tree import DecisionTreeRegressor

from forecast import Forecaster, ForecastError, QuantileRegressors, Settings, backtest, fit, scores

USER_MODELS = {
    "ridge": Ridge(alpha=10),
    "tree": lambda: DecisionTreeRegressor(max_features=3, random_state=0),
    "constant": QuantileRegressors(lambda level: DummyRegressor(strategy="quantile", quantile=level)),
}
SETTINGS = Settings(context=24, horizon=4, model="ridge", user_models=USER_MODELS)


@pytest.fixture(scope="module")
def forecaster(wave):
    return fit(wave.before(1000), SETTINGS)


def test_user_models_are_scored_beside_built_in_models(forecaster, wave):
    table = scores(backtest(forecaster, wave.before(1800), 1000)).set_index("model")
    assert table.loc["chosen"].equals(table.loc["ridge"])
    assert table.loc["ridge", "pinball"] < 0.9 * table.loc["seasonal-naive", "pinball"]
    assert_allclose(table.loc[list(USER_MODELS), ["p10_coverage", "p90_coverage"]], [[0.1, 0.9]] * 3, atol=0.05)
    assert not hasattr(USER_MODELS["ridge"], "coef_")


def test_overfitted_regressor_gets_an_interval_from_held_out_errors(forecaster, wave):
    origins = np.arange(1000, 1800)
    quantiles = forecaster.fitted["wave"].predict_uncalibrated(wave, origins, {"tree": 1.0})[0][:, 0]
    assert np.mean((quantiles[:, 0] <= wave.values[origins]) & (wave.values[origins] <= quantiles[:, 2])) > 0.7


@pytest.mark.parametrize("start", [0, 500])
def test_in_sample_errors_do_not_narrow_the_interval(wave, start):
    series = replace(wave, clock_s=0.0)
    forecaster = fit(series.before(1000), replace(SETTINGS, horizon=12, model="tree"))
    window = replace(series, values=wave.values[start:1240], clock_s=start * wave.step_s)
    table = scores(backtest(forecaster, window, 1000 - start)).set_index("model")
    assert table.loc["tree", "p90_coverage"] - table.loc["tree", "p10_coverage"] > 0.72
    for model in ("tree", "boosting", "tft"):
        assert forecaster.fitted["wave"].find_warmup_end(window, {model: 1.0}) == 850 - start


def test_user_model_sees_only_the_past(forecaster, wave):
    changed = replace(wave, values=np.where(np.arange(3000) < 1200, wave.values, 1e6))
    assert_allclose(forecaster.predict(changed, [1200, 1300])[0], forecaster.predict(wave.before(1200))[0])


def test_best_user_model_joins_the_blend(wave):
    forecaster = fit(wave.before(195), replace(SETTINGS, model="auto"))  # too short for boosting and the TFT
    assert "ridge" in forecaster.chosen("wave")
    assert "constant" not in forecaster.chosen("wave")


def test_saved_forecaster_omits_user_models_and_is_not_reused(forecaster, wave):
    loaded = Forecaster.from_bytes(Forecaster.from_bytes(forecaster.to_bytes()).to_bytes())
    assert loaded.list_models("wave") == ["last-value", "seasonal-naive", "moving-average"]
    assert_array_equal(loaded.predict(wave, 1200, "last-value"), forecaster.predict(wave, 1200, "last-value"))
    with pytest.raises(ForecastError, match=r"does not contain user_models\.ridge"):
        loaded.predict(wave)
    for settings in (SETTINGS, Settings(context=24, horizon=4)):
        assert "never reused" in loaded.retrain_reason(wave.before(1000), settings)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: 3, "neither the methods"),
        (SimpleNamespace(fit=lambda *_: None, predict=lambda rows: rows[:, :2]), "returned the shape"),
        (SimpleNamespace(fit=lambda *_: None, predict=lambda rows: rows[:, 0] * np.nan), "NaN"),
        (SimpleNamespace(fit_quantiles=lambda *_: None, predict_quantiles=lambda rows: rows[:, 0]), r", 3\)"),
    ],
)
def test_invalid_model_is_named(wave, model, message):
    with pytest.raises(ForecastError, match=rf"user_models\.ridge .*{message}"):
        fit(wave.before(200), replace(SETTINGS, user_models={"ridge": model}))


def test_exception_keeps_its_type_and_names_the_model(wave):
    with pytest.raises(ZeroDivisionError, match=r"Raised by user_models\.ridge"):
        fit(wave.before(200), replace(SETTINGS, user_models={"ridge": lambda: 1 / 0}))


def test_forced_model_needs_enough_history(wave):
    with pytest.raises(ForecastError, match="ridge cannot be trained"):
        fit(wave.before(60), SETTINGS)
