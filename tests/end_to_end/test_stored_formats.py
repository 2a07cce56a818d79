"""What each release stored still opens whole.

The code of commits a811502 (0.1.0) and df7e13f (0.2.0) wrote the archives, and later code must never write them again.
All inputs are synthetic.
- run/ is from `joulery plan site.toml --out run --seed 3`. The inputs are those of `stage_inputs` and `whole_site`.
- every-model.model is `fit([wave.before(1500)], Settings(24, 6, 0, "auto", 20)).to_bytes()`, with `MAX_TREES` set to 3
  to keep it small. every-model.json has the wave's hourly values, and each model's forecasts from steps 1500 and 1594.
"""

import json
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from flows.outputs.run_directory import convert_to_jsonable, hash_file, read_manifest
from flows.run_config import configure_site_run
from flows.runner import execute_run
from forecast import Forecaster, Series

FILE_COUNTS = {"0.1.0": 37, "0.2.0": 44}


@pytest.fixture(autouse=True, params=FILE_COUNTS)
def release(request, tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name(f"release-{request.param}.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return request.param


def select_old_keys(old, new):
    """`new` without the keys that `old` does not have."""
    if isinstance(old, dict):
        return {key: select_old_keys(value, new[key]) for key, value in old.items()}
    return [select_old_keys(*pair) for pair in zip(old, new, strict=True)] if isinstance(old, list) else new


def test_stored_site_file_keeps_its_meaning():
    config = configure_site_run(Path("site.toml"), "run", 3)
    old = read_manifest(Path("run"))["settings"]
    assert config.site.title == "A small site" and len(old) >= 5
    new = convert_to_jsonable({name: keys.model_dump() for name, keys in config.settings.items()})
    if "batch" in new and old["batch"]["policy"] == "plan":  # which an unset policy selects
        new["batch"]["policy"] = new["batch"]["policy"] or "plan"
    assert select_old_keys(old, new) == old


def test_stored_run_directory_is_replaced_and_its_models_reused(release):
    directory = Path("run")
    files, summary = read_manifest(directory)["files"], json.loads((directory / "summary.json").read_text())
    assert len(files) == FILE_COUNTS[release] and all(
        hash_file(directory / name) in hashes for name, hashes in files.items()
    )
    columns = {name: set(pd.read_csv(directory / name)) for name in files if name.endswith(".csv")}
    (directory / "batch/jobs.csv").write_text("edited")

    run = execute_run(configure_site_run(Path("site.toml"), directory, 3))
    assert [path.read_text() for path in directory.rglob("*.edited-*")] == ["edited"]
    assert {name: old & set(run.table(name)) for name, old in columns.items()} == columns
    for section in ("attribution", "services", "ddc", "workflows", "batch"):
        assert summary[section].keys() <= run.summary[section].keys()
    for section in ("services", "ddc"):
        assert any("was reused" in note for note in run.summary[section]["notes"])


def test_stored_model_gives_same_forecasts():
    old, loaded = (
        json.loads(Path("every-model.json").read_text()),
        Forecaster.from_bytes(Path("every-model.model").read_bytes()),
    )
    wave = Series("wave", np.array(old["values"], float), 3600, 0)
    assert (loaded.chosen("wave"), set(loaded.list_models("wave"))) == (
        old["chosen"],
        set(old["forecasts"]) - {"chosen"},
    )
    assert loaded.retrain_reason([wave], loaded.settings) is None
    for model in (None, *loaded.list_models("wave")):
        forecast = loaded.predict(wave, [1500, 1594], model)
        np.testing.assert_allclose(forecast, old["forecasts"][model or "chosen"], atol=2e-3)
