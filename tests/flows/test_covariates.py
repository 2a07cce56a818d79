"""Covariates on a grid, against values that were calculated by hand."""

from datetime import date

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from flows.covariates import CovariateSettings, Grid, load_covariates
from flows.errors import InputError
from flows.ingest.tables.times import TimeBase, TimeFormat
from flows.settings import parse_settings

ELAPSED = Grid(TimeBase(), 0.0, 10.0, 4, 2)
NAN = np.nan


@pytest.fixture
def load_files(tmp_path):
    def load_texts(grid=ELAPSED, time_zone=None, **keys):
        for key, text in keys.items():
            if isinstance(text, str):
                (tmp_path / f"{key}.csv").write_text(text)
                keys[key] = f"{key}.csv"
        settings = parse_settings(CovariateSettings, keys, base_directory=tmp_path)
        return load_covariates(settings, grid, TimeFormat(time_zone=time_zone))

    return load_texts


def test_known_covariate_is_time_weighted_mean(load_files):
    covariates = load_files(known="time,heat,site\n10,-2,a\n25,4,a\n40,,a\n45,8,a\n")
    assert list(covariates.known) == ["heat"]
    assert_allclose(covariates.known["heat"], [NAN, -2, 1, 4, 6, 8])
    assert "The covariate 'heat' is unknown in 1 step." in covariates.notes


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ("0,1\n10,2\n20,3\n30,4\n40,5", [1, 2, 3, 4]),
        ("0,1\n5,3\n10,5\n15,7\n20,9", [2, 6, 9, NAN]),
        ("0,1\n20,2\n40,3", [NAN, 1, 1, 2]),
        ("0,1\n2,3", [2, NAN, NAN, NAN]),
    ],
)
def test_observed_row_is_available_at_end_of_its_interval(load_files, rows, expected):
    assert_allclose(load_files(observed=f"time,users\n{rows}\n").observed["users"], expected)


def test_series_column_splits_covariates(load_files):
    covariates = load_files(known="time,series,value\n0,a,1\n0,b,2\n30,a,3\n30,b,4\n")
    assert {name: values[-1] for name, values in covariates.known.items()} == {"a": 3, "b": 4}


def test_overlapping_events_count_once(load_files):
    known = load_files(events="start,end,name\n5,20,sale\n15,22,sale\n50,90,\n").known
    assert_array_equal(known["sale"], [0.5, 1, 0.2, 0, 0, 0])
    assert_array_equal(known["event"], [0, 0, 0, 0, 0, 1])


@pytest.mark.parametrize(
    "holidays", [["2027-03-28"], date(2027, 3, 28), "2027-03-28\n2027-12-25\n", "date,name\n28.03.2027,Easter\n"]
)
def test_holiday_is_local_day_across_dst(load_files, holidays):
    grid = Grid(TimeBase(True, 3600), pd.Timestamp("2027-03-27T00:00Z").timestamp(), 3600, 48, 24)
    values = load_files(grid, "Europe/Berlin", holidays=holidays).known["holiday"]
    assert np.flatnonzero(values).tolist() == list(range(23, 46))  # 23 hours, from 23:00 UTC


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"known": "time,a\n0,1\n20,2\n"}, "must cover the horizon, which ends at 60"),
        ({"observed": "time,a\n100,1\n200,2\n"}, "the history is 0 to 40"),
        ({"known": "time,a\n2027-01-01,1\n2027-01-02,2\n"}, "has dates, and the trace has elapsed times"),
        ({"known": "time,a\n0,x\n60,y\n"}, "no numeric column"),
        ({"known": "time,a\n0,1\n0,2\n60,2\n"}, "duplicated with different values of 'a'"),
        ({"known": "time,a\n0,1\n60,2\n", "observed": "time,a\n0,1\n10,2\n"}, "two covariates are named 'a'"),
        ({"events": "start,end\n10,10\n"}, "not after the event's start"),
        ({"events": "start,name\n10,sale\n"}, "no column 'end'"),
        ({"events": "start,end,name\n" + "".join(f"0,5,e{i}\n" for i in range(33))}, "the limit is 32"),
        ({"holidays": ["2027-01-01"]}, "the trace has elapsed times"),
    ],
)
def test_invalid_covariate_names_cause(load_files, keys, expected):
    with pytest.raises(InputError, match=expected):
        load_files(**keys)


def test_column_that_starts_empty_is_named_in_a_note(load_files):
    covariates = load_files(known="time,heat,wind\n0,1,\n30,2,\n")
    assert list(covariates.known) == ["heat"]
    assert any("not covariates" in note and note.endswith("'wind'.") for note in covariates.notes)
