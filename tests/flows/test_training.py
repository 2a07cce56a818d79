"""The training settings, and the reuse of saved models."""

from dataclasses import replace
from datetime import timedelta

import numpy as np
import pandas as pd
import pytest
import whole_site

from flows.errors import InputError
from flows.run_config import configure_site_run
from flows.runner import ingest_inputs
from flows.sections import Context
from flows.settings import parse_settings
from flows.training import SavedModel, TrainingSettings, load_or_train_model
from forecast import Series


@pytest.mark.parametrize(
    ("horizon", "step_s", "expected"),
    [(24, 300, 24), ("24", 300, 24), ("24h", 300, 288), ("90s", 60, 2), ("2.1s", 0.3, 7), (timedelta(hours=1), 60, 60)],
)
def test_horizon_resolves_to_steps(horizon, step_s, expected):
    assert TrainingSettings(horizon=horizon).resolve_durations(step_s).horizon == expected


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"horizon": "24h"}, "horizon: '24h' is 86,400 steps"),
        ({"context": "1s"}, "context: '1s' is 1 steps"),
        ({"horizon": "soon"}, "horizon: 'soon' is not a duration"),
        ({"horizon": "0h"}, "must be positive"),
        ({"horizon": 0}, "horizon is 0"),
        ({"context": "10001"}, "context is '10001'"),
        ({"horizon": 1.5}, "horizon is 1.5"),
    ],
)
def test_invalid_length_names_key(keys, expected):
    with pytest.raises(InputError, match=expected):
        parse_settings(TrainingSettings, keys).resolve_durations(1.0)


def test_sections_resolve_durations(tmp_path):
    keys = {"horizon": "3min", "context": "5min"}
    site = whole_site.write_site(tmp_path, attribution=None, workflows=None, batch=None, services=keys, ddc=keys)
    sections, _ = ingest_inputs(configure_site_run(site, tmp_path / "out"))
    assert [(item.inputs.settings.horizon, item.inputs.settings.context) for item in sections.values()] == [
        (18, 30)
    ] * 2


def test_forecast_command_accepts_durations(joulery, tmp_path):
    whole_site.write_site(tmp_path)
    options = ["--horizon", "2min", "--context", "5min", "--model", "last-value", "--out", tmp_path / "out"]
    assert joulery("forecast", tmp_path / "demand.csv", *options).status == 0
    assert len((tmp_path / "out" / "forecast.csv").read_text().splitlines()) == 1 + 12


@pytest.mark.parametrize("source", ["chronos", "./missing", "../a/b", "https://example.com/a"])
def test_pretrained_must_be_directory_or_hub_name(source):
    with pytest.raises(InputError, match="neither a directory nor a model hub's name"):
        parse_settings(TrainingSettings, {"pretrained": source})


def test_pretrained_directory_is_relative_to_site_file(tmp_path):
    (tmp_path / "weights").mkdir()
    settings = parse_settings(TrainingSettings, {"pretrained": "weights"}, base_directory=tmp_path)
    assert settings.pretrained == str(tmp_path.resolve() / "weights")


@pytest.mark.usefixtures("shorten_training")
def test_only_model_of_earlier_data_warm_starts(tmp_path):
    series = Series("a", np.random.default_rng(0).poisson(20, 900), 60.0, 0.0)
    config, path = TrainingSettings(context=12, horizon=6, model="tft", train_steps=8), tmp_path / "forecast.model"
    path.write_bytes(load_or_train_model([series.before(600)], config, Context()).forecaster.to_bytes())
    arguments = []

    def record_call(step, *args):
        arguments.append(args[-1])
        return SavedModel(content=path.read_bytes())

    for history, keys in [
        (series, {}),
        (series, {"warm_start": False}),
        (series.before(500), {}),
        (replace(series.before(600), observed={"users": np.arange(600.0)}), {}),
    ]:
        assert not load_or_train_model(
            [history], config.model_copy(update=keys), Context(0, path, record_call)
        ).is_reused
    assert arguments == [path.read_bytes(), None, None, None]


def test_sections_attach_covariates_to_each_series(tmp_path):
    keys = {"observed": "demand.csv", "horizon": 6}
    site = whole_site.write_site(tmp_path, attribution=None, workflows=None, batch=None, services=keys, ddc=keys)
    sections, _ = ingest_inputs(configure_site_run(site, tmp_path / "out"))
    for section in sections.values():
        demand = section.inputs.demand
        (observed,) = demand.build_series()[0].observed.values()
        np.testing.assert_array_equal(observed, pd.read_csv(tmp_path / "demand.csv").iloc[:, 1])
