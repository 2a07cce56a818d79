import numpy as np
import pytest

from forecast.ceiling import compute_upper_forecast

DAILY_DEMAND = np.r_[np.full(12, 10.0), 50, np.full(11, 10.0)]  # hourly, with a peak at noon


def make_quantiles(median, upper):
    return np.array([[0, median, upper]])


def test_daily_peak_extends_one_hour_in_both_directions():
    assert compute_upper_forecast(np.tile(DAILY_DEMAND, 2), 3600, make_quantiles(10, 12), 1, 24).tolist() == [
        12,
        *[10] * 10,
        50,
        50,
        50,
        *[10] * 10,
    ]


def test_higher_median_raises_every_slot():
    assert compute_upper_forecast(np.tile(DAILY_DEMAND, 2), 3600, make_quantiles(25, 26), 6, 4).tolist() == [
        26,
        65,
        65,
        25,
    ]


def test_peak_older_than_one_week_is_ignored():
    assert compute_upper_forecast(
        np.r_[DAILY_DEMAND, np.full(7 * 24, 10.0)], 3600, make_quantiles(10, 10), 24, 1
    ).tolist() == [10]


def test_history_under_one_day_uses_overall_maximum():
    assert compute_upper_forecast(DAILY_DEMAND[:20], 3600, make_quantiles(10, 12), 2, 3).tolist() == [50, 50, 50]


@pytest.mark.parametrize("seed", range(5))
def test_upper_forecast_covers_next_day_of_synthetic_demand(seed):
    hours = np.arange(8 * 1440) / 60
    demand = np.random.default_rng(seed).poisson(100 + 60 * np.sin(2 * np.pi * hours / 24)).astype(float)
    upper = compute_upper_forecast(demand[:-1440], 60, make_quantiles(100, 113), 15, 96).repeat(15)
    assert (demand[-1440:] <= upper).mean() > 0.99
    assert upper.mean() < 1.5 * demand.mean() < demand.max()
