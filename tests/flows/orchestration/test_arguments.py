"""A flow validates its arguments before it connects to a server."""

import pandas as pd
import pytest

import flows
from flows.orchestration.arguments import bind_arguments

SWEEP = {"sweep": "sweep.csv"}


@pytest.mark.parametrize(
    ("name", "args", "kwargs", "message"),
    [
        ("fit_caps", [SWEEP | {"max_slowdwn": 1}], {}, "'settings.max_slowdwn'. Did you mean 'max_slowdown'"),
        ("fit_caps", [SWEEP | {"max_slowdown": 10}], {}, "^fit_caps: settings.max_slowdown is 10"),
        ("fit_caps", [SWEEP], {"sed": 1}, "unknown key 'sed'. Did you mean 'seed'"),
        ("fit_caps", [SWEEP], {"seed": -1}, "^seed is -1"),
        ("fit_caps", [SWEEP], {"out": 5}, "^fit_caps: out is 5"),
        ("fit_caps", [SWEEP], {"settings": SWEEP}, "two values for 'settings'"),
        ("fit_caps", [SWEEP, "out", 0, 0], {}, "too many positional arguments"),
        ("fit_caps", [], {}, "'settings' is missing"),
        ("plan_site", ["site.toml"], {"overides": {}}, "Did you mean 'overrides'"),
        ("plan_site", ["site.toml"], {"overrides": {"batch.node": 4}}, "^With override batch.node: .*mean 'nodes'"),
        ("replan_site", ["missing.toml", "out"], {}, "no such file"),
        ("sweep_site", ["site.toml", {"batch.node": [4, 8]}], {}, "Did you mean 'nodes'"),
        ("sweep_site", ["site.toml", {"batch.nodes": 4}], {}, "vary.batch.nodes is 4"),
        ("sweep_site", ["site.toml", {"nodes": [4]}], {}, "^vary nodes: name a section"),
        ("sweep_site", ["site.toml"], {"seeds": 0}, "^Give seeds of 1 or more"),
    ],
)
def test_invalid_argument_is_an_input_error(name, args, kwargs, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("flows.orchestration.flow_run.connect_to_server", lambda: pytest.fail("it connected"))
    (tmp_path / "site.toml").write_text('[batch]\njobs = "jobs.csv"')
    for flow in getattr(flows, name), getattr(flows, name).with_options(name="renamed"):
        with pytest.raises(flows.InputError, match=message):
            flow(*args, **kwargs)


def test_frame_is_no_prefect_parameter():
    arguments = bind_arguments(flows.forecast_demand.fn, [{"demand": pd.Series(range(100_000))}], {})
    assert flows.forecast_demand.serialize_parameters(arguments) == {"settings": {"demand": "data frame 'demand'"}}
