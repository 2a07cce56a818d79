"""Forecasts of demand with a known distribution, and of edge cases."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import poisson

from forecast import MODELS, QUANTILES, Forecaster, ForecastError, Series, Settings, backtest, fit, scores
from forecast.pinball import compute_mean_pinball_loss

LINEAR_SETTINGS = Settings(context=24, horizon=12, model="linear")


@pytest.fixture(scope="module")
def table(trained_forecaster, wave):
    return backtest(trained_forecaster, [wave], [2000])


def test_chosen_blend_is_near_optimal_and_calibrated(table, wave, true_rate):
    optimal_loss = compute_mean_pinball_loss(wave.values[2000:], poisson.ppf(QUANTILES, true_rate[2000:, None]))
    results = scores(table).set_index("model")
    assert results.pinball["chosen"] < 1.1 * optimal_loss
    assert 0.88 <= results.p90_coverage["chosen"] <= 0.92


@pytest.mark.parametrize("model", ["tft", "boosting", "linear", "adaptive", "seasonal-naive"])
def test_seasonal_model_halves_moving_average_loss(table, model):
    loss = scores(table).set_index("model").pinball
    assert loss[model] < 0.5 * loss["moving-average"]


def test_backtest_covers_each_step_once_per_model(table, wave):
    assert set(table.model) == {"chosen", *MODELS}
    for _, rows in table.groupby("model"):
        assert_array_equal(rows.time, np.arange(2000, 3000))
        assert_array_equal(rows.origin, 2000 + np.arange(1000) // 12 * 12)
        assert_array_equal(rows.actual, wave.values[2000:])


def generate_edge_case_values(seed):
    rng = np.random.default_rng(seed)
    step_count = int(rng.choice([1, 2, 9, 60, 150, 700]))
    patterns = [
        rng.poisson(0.05, step_count),
        rng.pareto(0.7, step_count),
        np.maximum(rng.normal(size=step_count).cumsum(), 0),
        np.arange(step_count) > step_count * 0.9,
        np.arange(step_count)[::-1],
    ]
    values = patterns[seed % len(patterns)] * 10.0 ** rng.choice([-9, 0, 0, 12])
    values[1:][rng.random(step_count - 1) < rng.choice([0, 0.1, 0.8])] = np.nan
    return values


def assert_valid_quantiles(forecaster: Forecaster, series: Series):
    origins = np.linspace(0, len(series.values), 9).astype(int)
    for model in (None, *forecaster.list_models(series.name)):
        quantiles = forecaster.predict(series, origins, model)
        assert np.isfinite(quantiles).all()
        assert (quantiles >= 0).all()
        assert (np.diff(quantiles) >= 0).all()


@pytest.mark.parametrize("seed", range(40))
def test_quantiles_are_sorted_and_non_negative(seed):
    rng = np.random.default_rng(seed)
    series = Series("edge-case", generate_edge_case_values(seed), float(rng.choice([1, 7, 90, 3600])))
    context, horizon = rng.choice([1, 2, 24, 50], 2).tolist()
    model = "linear" if np.isfinite(series.values).sum() > 200 and np.nanstd(series.values) else "moving-average"
    assert_valid_quantiles(fit([series], Settings(context, horizon, model=model)), series)


@pytest.mark.parametrize("seed", range(10))
def test_quantiles_are_valid_on_out_of_distribution_demand(trained_forecaster, wave, seed):
    assert_valid_quantiles(
        replace(trained_forecaster, notes=[]),
        replace(wave, values=np.append(wave.values[:200], generate_edge_case_values(seed))),
    )


def test_all_models_train_with_context_and_horizon_of_one():
    series = Series("short", np.random.default_rng(0).poisson(0.3, 450), 1)
    forecaster = fit([series], Settings(context=1, horizon=1, train_steps=2))
    assert forecaster.list_models("short") == [model for model in MODELS if model != "adaptive"]
    assert_valid_quantiles(forecaster, series)


def test_gaps_are_not_treated_as_zero_demand():
    values = np.random.default_rng(0).normal(100, 5, 2000)
    values[::7] = values[500:900] = values[1900:] = np.nan
    series = Series("gaps", values, 60)
    assert_allclose(fit([series], LINEAR_SETTINGS).predict(series, [2000])[0].mean(axis=0), [93.6, 100, 106.4], atol=3)


@pytest.mark.parametrize("level", [0, 7.5])
def test_constant_series_gives_constant_forecast_and_note(level):
    series = Series("flat", np.full(3000, level), 60)
    forecaster = fit([series], Settings())
    assert_allclose(forecaster.predict(series, [3000]), level, atol=1e-4)
    assert "Series 'flat' has no tft model: its demand is flat." in forecaster.notes


@pytest.mark.parametrize(
    ("initial_busy_steps", "idle_steps", "training_steps", "mean"),
    [(0, 1000, 1000, 50), (0, 1000, 1000, 0.3), (0, 1000, 1060, 50), (0, 40, 36, 50), (300, 700, 1000, 50)],
)
def test_quantiles_are_calibrated_after_idle_period(initial_busy_steps, idle_steps, training_steps, mean):
    busy = np.random.default_rng(0).gamma(25, mean / 25, initial_busy_steps + 600)
    series = Series("delayed", np.insert(busy, initial_busy_steps, np.zeros(idle_steps)), 1)
    forecaster = fit([series.before(training_steps)], replace(LINEAR_SETTINGS, model="moving-average"))
    forecaster = Forecaster.from_bytes(forecaster.to_bytes())
    table = backtest(forecaster, [series], [initial_busy_steps + idle_steps + LINEAR_SETTINGS.horizon]).query(
        "model == 'chosen'"
    )
    first_rows = table.head(240)
    assert 0.82 < (first_rows.actual <= first_rows.p90).mean() < 0.98
    assert (first_rows.actual < first_rows.p10).mean() < 0.18
    assert table.p90.max() < 3 * mean


def test_constant_training_set_skips_learned_models():
    values = np.r_[np.zeros(900), np.random.default_rng(0).poisson(50, 100)]
    forecaster = fit([Series("delayed", values, 1)], replace(LINEAR_SETTINGS, model="auto"))
    assert forecaster.list_models("delayed") == ["last-value", "seasonal-naive", "moving-average"]
    assert "is flat before the last 15%" in forecaster.notes[0]


def test_short_history_falls_back_to_moving_average_with_note():
    series = Series("short", [4, 6, 5, 5], 60)
    forecaster = fit([series], Settings())
    assert forecaster.chosen("short") == "moving-average"
    assert "Series 'short' has no tft model: it has 4 known steps and needs 720." in forecaster.notes
    low, median, high = forecaster.predict(series, [4])[0, 0]
    assert low < median == pytest.approx(5) and median < high


def test_unknown_series_falls_back_to_moving_average_with_note(trained_forecaster):
    forecaster = replace(trained_forecaster, notes=[])
    series = Series("new", np.random.default_rng(0).normal(50, 2, 1000), 3600)
    assert_allclose(forecaster.predict(series, [1000])[0, 0], [47.4, 50, 52.6], atol=1.2)
    assert forecaster.notes == ["Series 'new' was not in the training data, so it uses an untuned moving-average."]


def test_count_series_gets_integer_poisson_quantiles():
    series = Series("counts", np.random.default_rng(0).poisson(5, 5000), 7)
    quantiles = fit([series], Settings(model="linear")).predict(series, [5000])
    assert_array_equal(np.median(quantiles[0, :, :2], axis=0), poisson.ppf([0.1, 0.5], 5))


def test_forced_tft_is_scale_invariant_and_reports_fallback(wave, settings):
    small, large = wave.before(600), Series("large", 1000 * wave.values[:600], 3600, 0)
    forecaster = fit([small, large, Series("short", [1, 2, 3], 3600)], replace(settings, model="tft", train_steps=5))
    assert [forecaster.chosen(name) for name in ("wave", "large", "short")] == ["tft", "tft", "moving-average"]
    assert "Series 'short' uses moving-average in place of tft." in forecaster.notes
    assert_allclose(forecaster.predict(large, [600]) / 1000, forecaster.predict(small, [600]), atol=0.51)


def test_training_timeout_adds_notes(wave, settings):
    forecaster = fit([wave.before(600)], replace(settings, train_limit_s=1e-9))
    assert "The time limit of 1e-09 s left no time to train boosting." in forecaster.notes
    assert any("cut the TFT's training at step 1," in note for note in forecaster.notes)
    assert_valid_quantiles(forecaster, wave)


@pytest.mark.parametrize(
    ("make_invalid_call", "message"),
    [
        (lambda: Series("a", [1], 1, known={"rain": [1, np.inf]}), "covariate 'rain'.* at step 1"),
        (lambda: fit([Series("a", np.arange(999), 1)], Settings(model="adaptive")), "horizon from 6 hours"),
        (lambda: Series("a", [np.inf], 1), "must be finite"),
        (lambda: Series("a", [1], 0), "step_s must be positive"),
        (lambda: Settings(model="arima"), "no model 'arima'"),
        (lambda: Settings(horizon=0), "horizon is 0"),
        (lambda: fit([Series("a", [np.nan], 1)], LINEAR_SETTINGS), "no known value"),
        (lambda: fit([Series("a", [1], 1)] * 2, LINEAR_SETTINGS), "same name"),
        (lambda: fit([Series("a", [1], 1), Series("b", [1], 2)], LINEAR_SETTINGS), "different steps"),
        (lambda: fit([Series("a", [1, 2], 1)], Settings(model="tft")), "2 known steps and needs 720"),
    ],
)
def test_invalid_input_raises_forecast_error(make_invalid_call, message):
    with pytest.raises(ForecastError, match=message):
        make_invalid_call()


def test_invalid_predict_arguments_raise_forecast_error(trained_forecaster, wave):
    with pytest.raises(ForecastError, match="between steps 0 and 3000"):
        trained_forecaster.predict(wave, [3001])
    with pytest.raises(ForecastError, match="no model 'arima'"):
        trained_forecaster.predict(wave, [10], "arima")
    with pytest.raises(ForecastError, match="trained on 3600 s"):
        trained_forecaster.predict(replace(wave, step_s=60), [10])


def test_linear_model_outperforms_reference_moving_average_on_twitter(shared):
    series = Series("twitter", pd.read_csv(shared / "data/demand/twitter_2021_per_second.csv")["count"], 1)
    forecaster = fit([series.before(67_680)], Settings(model="linear"))
    chosen = scores(backtest(forecaster, [series], [67_680])).set_index("model").loc["chosen"]
    assert chosen.pinball < 2.599
    assert 0.88 <= chosen.p90_coverage <= 0.92
