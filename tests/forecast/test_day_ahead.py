"""The causal day-ahead forecaster, on synthetic series."""

import numpy as np
import pytest

from forecast.day_ahead import forecast_day_ahead


@pytest.mark.parametrize("history_count", [1, 2, 23, 24, 25, 400])
def test_constant_history_gives_constant_forecast(history_count):
    expected, upper = forecast_day_ahead(np.full(history_count, 7.0), 3600, 48)
    assert expected == pytest.approx(7.0)
    assert (upper > expected).all()


def test_empty_history_gives_zeros():
    assert not np.any(forecast_day_ahead(np.empty(0), 3600, 5))


@pytest.mark.parametrize("history_count", [24, 77, 500])
def test_solar_profile_is_continued_in_phase_and_zero_at_night(history_count):
    solar_w = np.tile(np.r_[np.zeros(8), 1, 3, 6, 9, 9, 6, 3, 1, np.zeros(8)], 30)
    expected, upper = forecast_day_ahead(solar_w[:history_count], 3600, 48)
    actual = solar_w[history_count : history_count + 48]
    assert expected == pytest.approx(actual, abs=1e-9)
    assert not upper[actual == 0].any()


def test_weekend_is_forecast_from_earlier_weeks():
    load_w = np.tile(np.repeat([100.0] * 5 + [60.0] * 2, 24), 5)
    expected, _ = forecast_day_ahead(load_w[: 33 * 24], 3600, 48)
    assert expected == pytest.approx(60, abs=3)


def test_upper_quantile_covers_autoregressive_noise():
    noise = np.convolve(np.random.default_rng(0).standard_normal(4000), 0.8 ** np.arange(50))[:4000]
    load_w = 100 + 10 * np.sin(np.arange(4000) * np.pi / 12) + 2 * noise
    exceedances = [
        load_w[origin : origin + 24] > forecast_day_ahead(load_w[:origin], 3600, 24)[1]
        for origin in range(300, 3900, 11)
    ]
    assert np.mean(exceedances) == pytest.approx(0.05, abs=0.025)
