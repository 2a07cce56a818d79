"""The pretrained candidate, with a fake pipeline and with a tiny, randomly initialized Chronos-2."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

from forecast import QUANTILES, Forecaster, ForecastError, Series, Settings, fit
from forecast.models import pretrained
from forecast.models.pretrained import Checkpoint, Pretrained, load_checkpoint

SETTINGS = Settings(context=8, horizon=4, pretrained="owner/model")
SERIES = Series("web", np.arange(60.0), step_s=60)


class FakePipeline:
    """Extrapolates a slope of 1 from the last value, and records its inputs."""

    model_context_length = 10

    def __init__(self):
        self.inputs = []

    def predict_quantiles(self, inputs, horizon, levels, batch_size):
        self.inputs += inputs
        offsets = np.arange(1, horizon + 1)[:, None] + 0.01 * (np.array(levels) - 0.5)
        return [single_input["target"][-1] + offsets[None] for single_input in inputs], None


@pytest.fixture(autouse=True)
def clear_loaded_checkpoint():
    load_checkpoint.cache_clear()


@pytest.fixture
def pipeline(monkeypatch):
    checkpoint = Checkpoint(FakePipeline())
    monkeypatch.setattr(pretrained, "load_checkpoint", lambda source: checkpoint)
    return checkpoint.pipeline


@pytest.fixture(scope="module")
def tiny_checkpoint(tmp_path_factory):
    """Return the directory of a random Chronos-2, and a pipeline of the network that was saved there."""
    chronos2 = pytest.importorskip("chronos.chronos2", reason="needs the extra `pretrained`")
    import torch

    torch.manual_seed(0)
    patch_sizes = dict.fromkeys(("input_patch_size", "input_patch_stride", "output_patch_size"), 4)
    deciles = [index / 10 for index in range(1, 10)]
    chronos_config = {"context_length": 32, "quantiles": deciles, "use_reg_token": True, **patch_sizes}
    config = chronos2.Chronos2CoreConfig(
        d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2, initializer_factor=1, chronos_config=chronos_config
    )
    network, directory = chronos2.Chronos2Model(config).eval(), tmp_path_factory.mktemp("checkpoint")
    network.save_pretrained(directory)
    return directory, network


def forecast_with_source(source, series=SERIES):
    return Pretrained(replace(SETTINGS, pretrained=str(source))).forecast(series, np.array([20, 40]))


def test_input_ends_at_the_origin_except_for_known_covariates(pipeline):
    series = replace(SERIES, known={"x": 100 + np.arange(32.0)}, observed={"x": 200 + np.arange(60.0)})
    Pretrained(SETTINGS).forecast(series, np.array([30]))
    [actual] = pipeline.inputs
    expected = {
        "target": np.arange(20, 30),
        "past_covariates": {"observed x": np.arange(220, 230), "known x": np.arange(120, 130)},
        "future_covariates": {"known x": np.array([130, 131, np.nan, np.nan])},
    }
    np.testing.assert_equal(actual, expected)


def test_origin_without_known_values_is_forecast_as_zero(pipeline):
    series = Series("web", np.array([np.nan, np.nan, 5.0]), step_s=60)
    medians = Pretrained(SETTINGS).forecast(series, np.array([0, 3, 2]))[..., 1]
    assert medians.tolist() == [[0, 0, 0, 0], [6, 7, 8, 9], [0, 0, 0, 0]]


def test_cache_is_keyed_by_context_covariates_and_horizon(pipeline):
    origins = np.array([20, 30, 20])
    Pretrained(SETTINGS).forecast(SERIES, origins)
    Pretrained(SETTINGS).forecast(SERIES.before(30), origins)
    assert len(pipeline.inputs) == 2
    Pretrained(SETTINGS).forecast(replace(SERIES, values=SERIES.values + 0.5), origins)
    Pretrained(SETTINGS).forecast(replace(SERIES, known={"x": np.zeros(60)}), origins)
    Pretrained(SETTINGS).forecast(replace(SERIES, known={"x": np.ones(60)}), origins)
    Pretrained(replace(SETTINGS, horizon=5)).forecast(SERIES, origins)
    assert len(pipeline.inputs) == 10


def test_cache_evicts_the_least_recently_used_forecast(pipeline, monkeypatch):
    monkeypatch.setattr(pretrained, "MAX_CACHED_VALUES", 2 * SETTINGS.horizon * len(QUANTILES))
    for origin in (10, 20, 10, 30, 10, 20):
        assert Pretrained(SETTINGS).forecast(SERIES, np.array([origin]))[0, 0, 1] == origin
    assert [single_input["target"][-1] for single_input in pipeline.inputs] == [9, 19, 29, 19]


def test_saved_forecaster_stores_the_name_and_opens_without_the_model(pipeline, monkeypatch):
    forecaster = fit([SERIES], replace(SETTINGS, model="pretrained"))
    expected = forecaster.predict(SERIES, [60])
    assert expected[0, :, 1] == pytest.approx([60, 61, 62, 63], abs=0.1)
    with monkeypatch.context() as patch:
        patch.setattr(pretrained, "load_checkpoint", lambda source: pytest.fail("from_bytes loaded the model"))
        restored = Forecaster.from_bytes(forecaster.to_bytes())
    assert restored.settings.pretrained == "owner/model"
    np.testing.assert_array_equal(restored.predict(SERIES, [60]), expected)


def test_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr(pretrained, "find_spec", lambda name: None)
    with pytest.raises(ForecastError, match=r"'owner/model'.*extra `pretrained`"):
        forecast_with_source("owner/model")


@pytest.mark.parametrize("source", ["/missing/directory", "../missing", "model", "a/b/c"])
def test_source_that_is_no_directory_or_hub_name_is_rejected(source, monkeypatch):
    monkeypatch.setattr(pretrained, "find_spec", lambda name: True)
    with pytest.raises(ForecastError, match="neither a directory nor a hub name"):
        forecast_with_source(source)


def test_directory_with_only_pickled_weights_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(pretrained, "find_spec", lambda name: True)
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "pytorch_model.bin").touch()
    with pytest.raises(ForecastError, match=r"has no model\.safetensors"):
        forecast_with_source(tmp_path)


def test_loaded_checkpoint_matches_the_saved_network(tiny_checkpoint):
    from chronos import Chronos2Pipeline

    directory, network = tiny_checkpoint
    contexts = [SERIES.values[:20], SERIES.values[:40]]
    expected, _ = Chronos2Pipeline(network).predict_quantiles(contexts, SETTINGS.horizon, list(QUANTILES))
    np.testing.assert_allclose(forecast_with_source(directory), np.sort(np.concatenate(expected)), rtol=1e-4)


def test_covariates_change_the_forecast(tiny_checkpoint):
    series = replace(SERIES, known={"holiday": np.arange(42) % 7 // 5}, observed={"empty": np.empty(0)})
    quantiles = forecast_with_source(tiny_checkpoint[0], series)
    assert np.isfinite(quantiles).all()
    assert not np.allclose(quantiles, forecast_with_source(tiny_checkpoint[0]))


def test_configuration_cannot_select_code(tiny_checkpoint, tmp_path):
    shutil.copytree(tiny_checkpoint[0], tmp_path, dirs_exist_ok=True)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "custom.py").write_text("raise SystemExit('custom.py was imported')")
    (tmp_path / "config.json").write_text(json.dumps(config | {"auto_map": {"AutoConfig": "custom.Config"}}))
    np.testing.assert_array_equal(forecast_with_source(tmp_path), forecast_with_source(tiny_checkpoint[0]))
    (tmp_path / "config.json").write_text(json.dumps(config | {"architectures": ["Custom"]}))
    with pytest.raises(ForecastError, match=r"not a valid Chronos-2 checkpoint.*Custom"):
        forecast_with_source(tmp_path)
