"""A run that is interrupted, or that finds damaged files, harms neither the previous run nor the next."""

import itertools

import pytest
from stage_inputs import QUICK, write_inputs

from flows import InputError
from flows.orchestration.cache import call_cached
from flows.run_config import configure_section_run
from flows.runner import execute_run


@pytest.fixture
def run_forecast(tmp_path, monkeypatch):
    monkeypatch.setenv("JOULERY_CACHE", str(tmp_path / "cache"))
    settings = write_inputs(tmp_path, ["ant", "bee"])["forecast"] | QUICK

    def run_forecast(call=call_cached, seed=0, **keys):
        return execute_run(configure_section_run("forecast", settings | keys, tmp_path / "run", seed, True), call)

    return run_forecast


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_ctrl_c_at_any_step_keeps_previous_run(run_forecast):
    directory = run_forecast().folder
    expected = read_files(directory)
    for stop_index in itertools.count():
        indices = itertools.count()

        def call_or_interrupt(step, *args, stop_index=stop_index, indices=indices):
            if next(indices) == stop_index:
                raise KeyboardInterrupt
            return step(*args)

        try:
            run = run_forecast(call_or_interrupt, seed=1)
            break
        except KeyboardInterrupt:
            assert read_files(directory) == expected
    assert stop_index > 2 and run.summary["seed"] == 1


def test_damaged_cache_and_model_are_rebuilt(run_forecast, tmp_path):
    directory = run_forecast().folder
    forecast = (directory / "forecast.csv").read_bytes()
    assert run_forecast().summary["cached"]
    for path in [directory / "forecast.model", *(tmp_path / "cache/results").iterdir()]:
        data = path.read_bytes()
        middle = len(data) * 3 // 4
        path.write_bytes(data[:middle] + b"damaged" + data[middle + 7 :])
    with pytest.raises(InputError, match=r"model: .*damaged"):
        run_forecast(model_file=directory / "forecast.model")

    summary = run_forecast().summary
    assert not summary["cached"] and any("damaged" in note for note in summary["notes"])
    assert (directory / "forecast.csv").read_bytes() == forecast
