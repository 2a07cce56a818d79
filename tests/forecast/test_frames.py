"""pandas objects as the input and the output of forecasts."""

from datetime import date, timedelta

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from pandas.testing import assert_frame_equal, assert_index_equal, assert_series_equal

from forecast import Forecaster, ForecastError, Series, Settings, backtest, fit, scores

ZONE = "Europe/Berlin"
DATES = pd.date_range("2027-03-20", periods=300, freq="h", tz=ZONE)  # daylight saving time starts on 28 March
SETTINGS = Settings(context=12, horizon=4, model="seasonal-naive")
COLUMNS = ["p10", "p50", "p90"]


@pytest.fixture(scope="module")
def demand(wave):
    return pd.Series(wave.values[:300], DATES, name="web")


@pytest.fixture(scope="module")
def forecaster(demand):
    return fit(demand[:240], SETTINGS)


def test_pandas_series_gives_the_results_of_its_array(demand, forecaster):
    series = Series("web", demand.to_numpy(), 3600, pd.Timestamp("2027-03-20").timestamp())
    expected_table = backtest(fit([series.before(240)], SETTINGS), [series], [240])
    table = backtest(forecaster, demand, DATES[240])
    assert_frame_equal(scores(table), scores(expected_table))
    assert_array_equal(table[COLUMNS], expected_table[COLUMNS])
    for column in ("origin", "time"):
        assert_index_equal(pd.Index(table[column]), DATES[expected_table[column]].rename(column))
    assert_array_equal(forecaster.predict_peak(demand, DATES[250]), forecaster.predict_peak(series, [250]))
    assert_array_equal(forecaster.sample_paths(demand, DATES[250]), forecaster.sample_paths(series, 250))


def test_default_origin_follows_the_last_date(demand, forecaster):
    table = forecaster.predict(demand[:192])
    assert list(table) == ["series", "model", "origin", "time", *COLUMNS]
    assert table["time"].dt.strftime("%H%z").tolist() == ["00+0100", "01+0100", "03+0200", "04+0200"]


@pytest.mark.parametrize(
    "origin", ["2027-03-29", date(2027, 3, 29), np.datetime64("2027-03-29"), pd.Timestamp("2027-03-28 22:00Z"), 215]
)
def test_origin_types_are_equivalent(demand, forecaster, origin):
    assert_frame_equal(forecaster.predict(demand, origin), forecaster.predict(demand[:215]))


def test_shuffled_long_frame_keeps_its_identifiers(demand):
    frame = pd.concat(pd.DataFrame({"unique_id": key, "ds": DATES, "y": key * demand.to_numpy()}) for key in (1, 7))
    shuffled = frame.sample(frac=1, random_state=0)
    table = fit(shuffled, SETTINGS).predict(shuffled)
    expected = fit(7 * demand, SETTINGS).predict(7 * demand)
    assert_array_equal(table.loc[table["series"] == 7, COLUMNS], expected[COLUMNS])


def test_missing_dates_and_missing_values_are_gaps():
    values = pd.Series([1, None, 3, 5], DATES[[0, 1, 2, 4]], dtype="Int64")
    assert_array_equal(Series("web", values).values, [1, np.nan, 3, np.nan, 5])


@pytest.mark.parametrize("zone", [ZONE, "UTC"])
def test_daily_steps_span_a_clock_change(zone):
    values = pd.Series(np.arange(20.0), pd.date_range("2027-03-20", periods=20, tz=zone).tz_convert(ZONE), name="web")
    assert_series_equal(Series("web", values).to_pandas(), values, check_freq=False)


def test_covariates_are_aligned_by_date():
    series = Series("web", pd.Series([1, 2], DATES[1:3]), known={"price": pd.Series([7, 8, 9], DATES[[0, 2, 3]])})
    assert_array_equal(series.known["price"], [np.nan, 8, 9])
    frame = pd.DataFrame({"ds": DATES[:3], "y": [1, 2, None], "price": [4, 5, 6], "load": [7, 8, 9]})
    (series,) = Series.from_frame(frame, known=["price"], observed=["load"])
    assert [len(values) for values in (series.values, series.known["price"], series.observed["load"])] == [2, 3, 2]


@pytest.mark.parametrize("hour", [timedelta(hours=1), pd.Timedelta("1h"), np.timedelta64(3600 * 10**9, "ns")])
def test_durations_are_converted_or_rejected(hour):
    assert Series("web", [1], hour).step_s == Settings(train_limit_s=hour).train_limit_s == 3600
    with pytest.raises(ForecastError, match="count of steps"):
        Settings(horizon=hour)
    with pytest.raises(ForecastError, match="clock_s"):
        Series("web", [1], 60, hour)
    with pytest.raises(ForecastError, match="index"):
        Series("web", [1], 60).before(hour)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (pd.Series([1.0, 2.0]), "no step_s"),
        (pd.Series([1, 2, 3], DATES[[0, 1, 1]]), "twice"),
        (pd.Series(1, pd.date_range("2027", periods=9, freq="MS")), "whole number of steps"),
        (pd.Series(DATES, DATES), "numbers as values"),
        (pd.DataFrame({"ds": [1, 2], "y": 1}), "needs dates"),
        (pd.DataFrame({"ds": ["01/02/2027", "02/02/2027"], "y": 1}), "ISO 8601"),
        (pd.DataFrame({"ds": DATES, "value": 1}), "no column 'y'"),
        (pd.DataFrame({"ds": DATES, "y": 1, "price": 2}), "extra columns"),
        (np.arange(3), "series is a ndarray"),
    ],
)
def test_invalid_data_is_rejected(data, message):
    with pytest.raises(ForecastError, match=message):
        fit(data, SETTINGS)


def test_inconsistent_times_are_rejected(demand, forecaster):
    with pytest.raises(ForecastError, match="3600 s apart, but step_s is 60"):
        Series("web", demand, 60)
    with pytest.raises(ForecastError, match="has no dates"):
        forecaster.predict(Series("web", demand.to_numpy(), 3600), DATES.to_numpy("datetime64[ns]")[:1])
    with pytest.raises(ForecastError, match="origins contains 2028-01-01"):
        forecaster.predict(demand, "2028-01-01")


def test_unnamed_series_does_not_fall_back_to_an_untrained_rule(demand, forecaster):
    with pytest.raises(ForecastError, match="names such as 'web'"):
        forecaster.predict(demand.rename(None))


def test_results_print_briefly(demand, forecaster):
    assert repr(forecaster) == "Forecaster: p10, p50, p90 for 4 steps of 3600 s\n  web: seasonal-naive"
    assert (
        repr(Series("web", demand)) == "<Series 'web': 300 steps of 3600 s from 2027-03-20 00:00:00+01:00, 0 unknown>"
    )


def test_index_of_date_strings_is_aligned_by_date():
    values = pd.Series([3.0, 1.0, 2.0], ["2027-01-04", "2027-01-01", "2027-01-02"])
    series = Series("web", values, known={"offset": values[:1]})
    assert_array_equal(series.values, [1, 2, np.nan, 3])
    assert_array_equal(series.known["offset"], [np.nan, np.nan, np.nan, 3])


def test_numeric_name_finds_its_model_after_loading(demand):
    series = Series(7, demand)
    loaded = Forecaster.from_bytes(fit(series, SETTINGS).to_bytes())
    loaded.predict(series)
    assert (loaded.chosen(7), loaded.notes) == ("seasonal-naive", [])


def test_target_is_rejected_as_a_known_covariate():
    with pytest.raises(ForecastError, match="known contains y"):
        Series.from_frame(pd.DataFrame({"ds": DATES, "y": 1.0}), known=["y"])


def test_missing_forecast_makes_its_scores_unknown():
    table = pd.DataFrame({"series": "web", "model": "m", "actual": [1.0, 2.0], "p10": 1.0, "p90": [3, np.nan]})
    row = scores(table).iloc[0]
    assert row["p10_coverage"] == 0.5
    assert row[["pinball", "p90_coverage", "p90_strict_coverage"]].isna().all()
