"""A cache key changes with everything that a step's result depends on."""

import tomllib
from pathlib import Path

import pytest

import forecast
from flows.orchestration import cache_keys
from flows.training import TrainingSettings, train_model

PROJECT = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())


@pytest.mark.parametrize("package", PROJECT["tool"]["importlinter"]["root_packages"])
def test_code_version_covers_every_package(tmp_path, monkeypatch, package):
    monkeypatch.setattr(cache_keys, "_get_root", lambda name: tmp_path / name)
    before = cache_keys.compute_code_version.__wrapped__()
    (tmp_path / package).mkdir()
    (tmp_path / package / "module.py").write_text("1")
    assert cache_keys.compute_code_version.__wrapped__() != before


@pytest.mark.parametrize("settings_type", [TrainingSettings, forecast.Settings])
def test_key_changes_with_pretrained_weights(tmp_path, settings_type):
    (tmp_path / "model.safetensors").write_text("original")
    arguments = [settings_type(pretrained=str(tmp_path))]
    before = cache_keys.compute_cache_key(train_model, arguments)
    assert before and cache_keys.compute_cache_key(train_model, arguments) == before
    (tmp_path / "model.safetensors").write_text("fine-tuned")
    assert cache_keys.compute_cache_key(train_model, arguments) != before
