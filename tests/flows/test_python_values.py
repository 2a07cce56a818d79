"""Settings take pandas' and NumPy's times, durations and numbers at their value, or reject them."""

from datetime import UTC, date, datetime

import numpy as np
import pandas as pd
import pytest

from flows import InputError, run_stage
from flows.analyses.caps.config import CapsSettings
from flows.analyses.forecast.config import ForecastSettings
from flows.settings import parse_settings

NOON = datetime(2027, 1, 1, 12)


def parse_forecast(**keys):
    return parse_settings(ForecastSettings, {"demand": "trace.csv", **keys})


@pytest.mark.parametrize(
    "duration", [pd.Timedelta("2min"), np.timedelta64(2, "m"), np.timedelta64(120 * 10**9, "ns"), np.array(2, "m8[m]")]
)
def test_duration_keeps_its_unit(duration):
    settings = parse_forecast(step=duration, horizon=duration, until=duration)
    assert (settings.step, settings.resolve_durations(30).horizon, settings.until) == (120, 4, 120)


@pytest.mark.parametrize(
    ("time", "expected"),
    [
        (pd.Timestamp(NOON), NOON),
        (np.datetime64(NOON, "ns"), NOON),
        (pd.Timestamp("2027-01-01 13:00", tz="Europe/Berlin"), NOON.replace(tzinfo=UTC)),
    ],
)
def test_time_keeps_its_instant(time, expected):
    assert parse_forecast(until=time).until == expected


def test_arrays_and_scalars_become_python_values():
    for days in np.array(["2027-12-25"], "M8[ns]"), pd.to_datetime(["2027-12-25"]):
        assert parse_forecast(holidays=days).holidays == (date(2027, 12, 25),)
    assert parse_forecast(horizon=np.int64(5)).horizon == 5
    assert list(parse_settings(CapsSettings, {"sweep": "sweep.csv", "at": np.array([175, 225])}).at) == [175, 225]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("step", pd.NaT),
        ("step", np.timedelta64(1, "M")),
        ("step", np.datetime64(NOON, "ns")),
        ("step", -pd.Timedelta("1s")),
        ("step", np.True_),
        ("until", np.datetime64("NaT", "s")),
        ("train_steps", np.timedelta64(5, "ns")),
    ],
)
def test_value_of_another_kind_is_rejected(key, value):
    with pytest.raises(InputError, match=f"^{key}"):
        parse_forecast(**{key: value})


def test_array_for_a_file_gives_a_short_message():
    with pytest.raises(InputError, match=r"^demand is \[0, 1, .*, 9, \.\.\.\]\. It should be the path of a file\.$"):
        parse_forecast(demand=np.arange(10_000))


@pytest.mark.parametrize("seed", [None, "1", 1.5, -1])
def test_invalid_seed_is_an_input_error(seed):
    with pytest.raises(InputError, match=f"seed is {seed!r}. Use an integer"):
        run_stage("forecast", demand="trace.csv", seed=seed)
