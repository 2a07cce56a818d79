"""Day-ahead forecasts of synthetic load, solar power and prices: covariates, signed values and peak bounds."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from forecast import Forecaster, ForecastError, Series, Settings, fit
from forecast.calibration import predict_calibrated
from forecast.grid import get_actuals

SETTINGS = Settings(context=24, horizon=24, model="adaptive")
HOURS = np.arange(24 * 40)
DAILY_WAVE = np.sin(2 * np.pi * HOURS / 24)
TEST_ORIGINS = np.arange(24 * 30, 24 * 39, 7)


def compute_median_error(forecaster, series):
    quantiles = forecaster.predict(series, TEST_ORIGINS)
    return np.abs(quantiles[..., 1] - get_actuals(series.values, TEST_ORIGINS, 24)).mean()


@pytest.fixture(scope="module")
def cooling_load():
    """A load that rises by 10 for each unit of an unpredictable temperature."""
    temperature, noise, unrelated = np.random.default_rng(0).normal(size=(3, len(HOURS)))
    values = 100 + 5 * DAILY_WAVE + 10 * temperature + noise
    return Series("cooling", values, 3600, 0, {"temperature": temperature}, {"fan speed": unrelated})


@pytest.mark.parametrize("model", ["adaptive", "linear", "boosting"])
def test_known_covariate_is_used_and_future_observed_values_are_not(cooling_load, model, monkeypatch):
    monkeypatch.setattr("forecast.models.boosting.MAX_TREES", 40)
    forecaster = Forecaster.from_bytes(fit([cooling_load.before(720)], replace(SETTINGS, model=model)).to_bytes())
    assert compute_median_error(forecaster, cooling_load) < 4  # it is at least 8 without the temperature
    assert_allclose(
        forecaster.predict(cooling_load, [800, 930])[0], forecaster.predict(cooling_load.before(800), [800])[0], 1e-5
    )


def test_observed_leading_indicator_improves_first_lead():
    indicator = np.random.default_rng(0).normal(size=len(HOURS))
    series = Series("load", 100 + 10 * np.roll(indicator, 1), 3600, observed={"queue": indicator})
    quantiles = fit([series.before(720)], replace(SETTINGS, model="linear")).predict(series, TEST_ORIGINS)
    assert np.abs(quantiles[:, 0, 1] - series.values[TEST_ORIGINS]).mean() < 4


def test_much_better_model_overrides_prior_on_adaptive_model():
    wind = np.random.default_rng(0).normal(size=490)
    series = Series("price", -10 * wind[:480], 3600, 0, {"wind": wind})
    forecaster = fit([series], Settings(context=120, horizon=10))  # too few windows for boosting and the TFT
    assert "adaptive" in forecaster.list_models("price")
    assert forecaster.chosen("price") == "linear"
    assert_allclose(forecaster.predict(series, [480])[0, :, 1], -10 * wind[480:], atol=2)


def test_changed_covariates_are_reported(cooling_load):
    forecaster = fit([cooling_load], SETTINGS)
    assert forecaster.retrain_reason([cooling_load], SETTINGS) is None
    for known in ({}, cooling_load.known | {"wind": DAILY_WAVE}):
        assert "covariates" in forecaster.retrain_reason([replace(cooling_load, known=known)], SETTINGS)
    with pytest.raises(ForecastError, match="no covariate 'temperature'"):
        forecaster.predict(replace(cooling_load, known={}), [800])


@pytest.mark.parametrize("model", ["adaptive", "linear"])
def test_solar_forecast_is_zero_at_night_only(model):
    clear_sky = np.tile(np.where(DAILY_WAVE > 0.01, DAILY_WAVE, 0), 3)
    series = Series("solar", 500 * clear_sky * np.random.default_rng(0).uniform(0.3, 1, 120).repeat(24), 3600)
    origins = np.arange(24 * 30, 24 * 119, 17)  # each day is one independent observation of the coverage
    quantiles = fit([series.before(720)], replace(SETTINGS, model=model)).predict(series, origins)
    actual = get_actuals(series.values, origins, 24)
    assert not quantiles[actual == 0].any()
    assert (quantiles[actual > 0, 1] > 0).all()
    assert 0.8 < (actual <= quantiles[..., 2])[actual > 0].mean() < 0.97


@pytest.mark.parametrize("model", ["adaptive", "linear"])
def test_negative_prices_are_forecast(model):
    series = Series("price", 30 * DAILY_WAVE - 10 + np.random.default_rng(0).normal(size=len(HOURS)), 3600)
    assert compute_median_error(fit([series.before(720)], replace(SETTINGS, model=model)), series) < 1.5


def test_adaptive_model_follows_new_profile_without_retraining():
    noise = np.random.default_rng(0).normal(size=len(HOURS))
    series = Series("load", np.where(HOURS < 240, 100 + 20 * DAILY_WAVE, 200 - 20 * DAILY_WAVE) + noise, 3600)
    assert compute_median_error(fit([series.before(240)], SETTINGS), series) < 3


@pytest.mark.parametrize(("value", "expected"), [(100, [50, 100, 150]), (-100, [-150, -100, -50])])
def test_single_reading_gives_wide_interval(value, expected):
    series = Series("new", [value], 900)
    forecaster = fit([series], Settings())
    assert_allclose(forecaster.predict(series, [1])[0], np.tile(expected, (60, 1)))
    assert forecaster.predict_peak(series, [1])[0] > expected[-1]


def test_calibration_widens_only_underdispersed_leads():
    def predict_constant(origins):
        quantiles = np.tile(100 + np.array([-1.28, 0, 1.28]), (len(origins), 40, 1))
        return quantiles, np.ones(len(origins)), np.zeros(len(origins), bool)

    values = 100 + (np.random.default_rng(0).normal(size=(100, 40)) * np.repeat([1, 3], 20)).ravel()
    quantiles = predict_calibrated(predict_constant, values, np.array([4000]), 40, 0, lead_groups=4)
    assert_allclose(quantiles[0, [0, -1], 2], [101.28, 103.84], atol=0.5)


def test_peak_bound_and_paths_match_white_noise_distribution():
    series = Series("noise", np.random.default_rng(0).normal(100, 5, 12_000), 60)
    forecaster = fit([series.before(2000)], Settings(context=48, horizon=24, model="moving-average"))
    origins = np.arange(2000, 11_900, 24)
    bounds = forecaster.predict_peak(series, origins)
    assert 0.86 < (get_actuals(series.values, origins, 24).max(axis=1) <= bounds).mean() < 0.94
    assert bounds.mean() == pytest.approx(100 + 5 * 2.62, abs=1.5)  # the normal quantile at 0.9 ** (1 / 24)
    assert_array_equal(forecaster.predict_peak(series.before(2024), [2024]).round(6), bounds[1].round(6))
    paths = forecaster.sample_paths(series, 5000, 500)
    assert paths.shape == (500, 24)
    assert_allclose(np.quantile(paths, [0.1, 0.5, 0.9]), [93.6, 100, 106.4], atol=1.5)
