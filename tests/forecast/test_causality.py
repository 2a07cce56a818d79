"""Values after the origin must not leak into the features, the normalization, the calibration or model selection."""

from dataclasses import fields, replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from forecast import MODELS, Series, backtest, fit
from forecast.history import History
from forecast.profile import Profile
from forecast.windows import Windows, make_windows


def replace_future_values(series, start):
    values = series.values.copy()
    values[start:] = np.random.default_rng(1).uniform(500, 5000, len(values) - start)
    values[start + 1 :: 5] = np.nan
    return replace(series, values=values)


def assert_windows_equal(actual, expected):
    for field in fields(Windows):
        assert_array_equal(getattr(actual, field.name), getattr(expected, field.name), err_msg=field.name)


@pytest.mark.parametrize("period", [0, 5, 31])  # none, shorter than the horizon, longer
@pytest.mark.parametrize("origin", [0, 1, 30, 1000, 1011, 2400])
def test_windows_are_independent_of_future_values(wave, settings, period, origin):
    values = wave.values.copy()
    values[990:1010] = np.nan
    series, profile = replace(wave, values=values), Profile(6, period, ("day", "week"), 100, 10)
    origins = np.array([origin, 2900])  # the later origin makes the same call read the future values
    windows = (
        make_windows(variant, origins, profile, settings)[:1]
        for variant in (series, replace_future_values(series, origin))
    )
    assert_windows_equal(*windows)


@pytest.mark.parametrize("model", [None, *MODELS])
@pytest.mark.parametrize("origin", [2400, 2411])  # on and off the grid of calibration origins
def test_calibrated_forecast_is_independent_of_future_values(trained_forecaster, wave, model, origin):
    first = trained_forecaster.predict(wave, [origin, 2900], model)
    second = trained_forecaster.predict(replace_future_values(wave, origin), [origin, 2900], model)
    assert_array_equal(first[0], second[0])
    assert (first[1] != second[1]).any()


def test_forecast_is_independent_of_other_requested_origins(trained_forecaster, wave):
    assert_allclose(
        trained_forecaster.predict(wave.before(2405), [2405])[0],
        trained_forecaster.predict(wave, [7, 2405, 2900])[1],
        rtol=1e-5,
    )


def test_training_examples_exclude_validation_set(wave, settings):
    history = History(wave, settings)
    other = History(
        replace(wave, values=np.where(np.arange(3000) < history.validation_start, wave.values, 9999)), settings
    )
    vars(other)["profile"] = history.profile  # tuned on the whole history, which ends before the test set
    examples, other_examples = history.make_training_examples(5000), other.make_training_examples(5000)
    assert_windows_equal(examples.windows, other_examples.windows)
    assert_array_equal(examples.target, other_examples.target)
    assert history.sample_training_origins(5000).max() < history.sample_validation_origins(5000).min()


def test_held_out_data_does_not_affect_serialized_model(trained_forecaster, wave, settings):
    """Equal bytes also show that training is deterministic for a fixed seed."""
    other = replace_future_values(wave, 2000)
    retrained = fit([other.before(2000)], settings)
    backtest(retrained, [other], [2000])
    assert retrained.to_bytes() == trained_forecaster.to_bytes()


def test_unknown_series_forecast_is_independent_of_future_values(trained_forecaster, wave):
    forecaster, unknown_series = replace(trained_forecaster, notes=[]), Series("new", wave.values, 3600)
    assert_array_equal(
        forecaster.predict(unknown_series, [500]), forecaster.predict(replace_future_values(unknown_series, 500), [500])
    )
