"""A data frame in place of a file gives the same result, at every entry point. The tables are synthetic."""

import json
import pickle
import tempfile
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pydantic import BaseModel

from flows import InputError, inspect_file, run_stage, steps
from flows.analyses.caps.config import CapsSettings
from flows.analyses.registry import ANALYSES
from flows.orchestration.cache_keys import compute_cache_key
from flows.run_config import configure_section_run, configure_site_run
from flows.runner import ingest_inputs
from flows.site.config import PowerSettings
from flows.site.site_file import load_section_type
from flows.workloads.registry import WORKLOADS

TIMES = pd.date_range("2027-01-04", periods=240, freq="1min", tz="Europe/Berlin", name="time")
HOURS = pd.date_range("2026-12-25", periods=24 * 14, freq="h", tz="Europe/Berlin", name="time")
RNG = np.random.default_rng(0)
MINUTE = pd.Timedelta("1min")
DEMAND = pd.Series(RNG.poisson(60, len(TIMES)), TIMES, name="count")
METER = pd.Series(RNG.integers(900, 1100, len(TIMES)), TIMES, name="watts")
LOAD = pd.Series(RNG.integers(900, 1100, len(HOURS)), HOURS, name="watts")
CAP = pd.Series([9000, 7000], TIMES[[0, 100]], name="watts")
SWEEP = pd.DataFrame(
    {"application": "a", "cap_w": [100, 150, 200], "power_w": [95, 140, 180], "runtime_s": [150, 110, 100]}
)
CATALOGUE = pd.Series([30.0, 50.0], pd.Index(["a", "b"], name="program"), name="watts")
STARTS = TIMES[::6]
JOBS = pd.DataFrame(
    {
        "submit": STARTS,
        "start": STARTS + MINUTE,
        "runtime": pd.to_timedelta(RNG.integers(2, 9, 40), unit="min"),
        "limit": 10 * MINUTE,
        "nodes": pd.array(RNG.integers(1, 3, 40), "Int64"),
        "name": pd.Categorical(["a", "b"] * 20),
    },
    pd.RangeIndex(40, name="job"),
)
QUEUE = pd.DataFrame({"job": [99], "submit": TIMES[-1], "runtime": 0 * MINUTE, "nodes": 1, "state": "PENDING"})
PROCESSES = pd.DataFrame(
    {"process": range(4), "program": list("abab"), "start": TIMES[10:90:20], "duration": 9 * MINUTE}
)
TASKS = pd.DataFrame({"task": list("abc"), "runtime": [MINUTE, 2 * MINUTE, MINUTE], "parents": [None, "a", "a;b"]})
TOPOLOGY = pd.DataFrame({"from": [f"n{n}" for n in range(4)], "from_type": "server", "to": "tor", "to_type": "edge"})
COVARIATES = {
    "known": [(LOAD / 100).rename("temperature"), {"path": LOAD.rename("wind").to_frame().assign(rain=1.5)}],
    "observed": LOAD.rename("sessions"),
    "events": pd.DataFrame({"start": TIMES[[5]], "end": TIMES[[50]], "name": "sale"}),
    "holidays": pd.Series(pd.to_datetime(["2026-12-25", "2027-01-04"]), name="date"),
}
FORECAST = {"model": "linear", "context": 20, "horizon": 10, **COVARIATES}


def build_usage(column):
    return pd.DataFrame({"process": [0, 0, 1, 1], column: [20.0, 35.0, 9.0, 4.0]}, TIMES[[12, 13, 32, 33]])


SECTIONS = {
    "forecast": {"demand": DEMAND, **FORECAST},
    "caps": {"sweep": SWEEP},
    "calibration": {"jobs": JOBS, "meter": METER, "nodes": 8},
    "attribution": {
        "meter": METER,
        "processes": PROCESSES,
        "cpu": build_usage("cpu_seconds"),
        "gpu": build_usage("gpu_seconds"),
        "cpu_rows": "intervals",
        "gpu_rows": "intervals",
        "method": "catalogue",
        "catalogue": CATALOGUE,
    },
    "services": {
        "demand": DEMAND,
        "service": [{"name": "a"}, {"name": "b", "demand": DEMAND * 2}],
        "topology": TOPOLOGY,
        **FORECAST,
    },
    "ddc": {"demand": DEMAND, **FORECAST},
    "workflows": {"workflow": [TASKS, TASKS[:2]], "cap": CAP, "catalogue": CATALOGUE, "program": "a"},
    "batch": {
        "jobs": JOBS,
        "queue": QUEUE,
        "cap": CAP,
        "sweep": SWEEP,
        "catalogue": CATALOGUE,
        "node_type": [{"name": "x", "count": 4}, {"name": "y", "count": 4, "sweep": SWEEP.assign(runtime_s=[9, 8, 7])}],
    },
    "power": {
        "cap": LOAD * 9,
        "pue": (1 + LOAD / 5000).rename("pue"),
        "price": {"path": (LOAD / 10).rename("spot"), "columns": {"price": "spot"}, "unit": "EUR/MWh"},
        "carbon": (LOAD / 4).rename("carbon"),
        "load": LOAD[:-48],
        "solar": LOAD[:-48] // 3,
        "battery": {"capacity_kwh": 1, "power_w": 500},
        "forecast": {"model": "linear", **COVARIATES},
    },
}
# These name code, a model or settings. Only `joulery control` reads the keys of [batch.control].
NON_TABLE_KEYS = {"file", "model_file", "profile", "calibration", "control"}


def write_frames(value, path):
    """Return `value` with each frame replaced by a CSV file, which is named after its key as the frame is."""
    if isinstance(value, pd.DataFrame | pd.Series):
        path.parent.mkdir(parents=True, exist_ok=True)
        value.to_csv(path.with_suffix(".csv"), index=value.index.name is not None)
        return path.with_suffix(".csv")
    if isinstance(value, dict):
        return {key: write_frames(item, path if key == "path" else path / key) for key, item in value.items()}
    if isinstance(value, list):
        return [write_frames(item, Path(f"{path}-{number}")) for number, item in enumerate(value, 1)]
    return value


def convert_to_plain(value):
    """Reduce loaded inputs to comparable built-in types, without paths, suffixes and modification times."""
    match value:
        case Path():
            return "path"
        case str():
            return value.replace(".csv", "")
        case pd.DataFrame() | pd.Series():
            return value.to_csv()
        case np.ndarray():
            return repr(value.tolist())
        case Mapping():
            return {key: convert_to_plain(item) for key, item in value.items() if key != "modified_s"}
        case list() | tuple():
            return [*map(convert_to_plain, value)]
        case BaseModel():
            return convert_to_plain(dict(value))
        case _ if is_dataclass(value):
            return convert_to_plain({field.name: getattr(value, field.name) for field in fields(value)})
    return convert_to_plain(vars(value)) if hasattr(value, "__dict__") and not callable(value) else repr(value)


def list_path_keys(schema, definitions, prefix):
    if "$ref" in schema:
        yield from list_path_keys(definitions[schema["$ref"].rpartition("/")[2]], definitions, prefix)
    if schema.get("format") == "path":
        yield prefix
    for key, member in schema.get("properties", {}).items():
        yield from () if key in NON_TABLE_KEYS else list_path_keys(member, definitions, f"{prefix}.{key}")
    for member in [*schema.get("anyOf", ()), *schema.get("oneOf", ()), schema.get("items")]:
        yield from list_path_keys(member, definitions, prefix) if member else ()


def list_frame_keys(value, prefix):
    if isinstance(value, pd.DataFrame | pd.Series):
        yield prefix
    for key, item in value.items() if isinstance(value, dict) else ():
        yield from list_frame_keys(item, prefix if key == "path" else f"{prefix}.{key}")
    for item in value if isinstance(value, list) else ():
        yield from list_frame_keys(item, prefix)


def load_inputs(name, settings, directory):
    if name != "power":
        return ingest_inputs(configure_section_run(name, settings, directory / "out", 0))[0][name].inputs
    (directory / "site.toml").write_text("[power]")
    overrides = {f"power.{key}": value for key, value in settings.items()}
    return ingest_inputs(configure_site_run(directory / "site.toml", directory / "out", overrides=overrides))[1]


@pytest.mark.parametrize("name", ["power", *WORKLOADS, *ANALYSES])
def test_every_table_setting_loads_frame_as_its_file(name, tmp_path):
    schema = (PowerSettings if name == "power" else load_section_type(name).config_type).model_json_schema()
    assert set(list_frame_keys(SECTIONS[name], name)) == set(list_path_keys(schema, schema.get("$defs"), name))
    expected = load_inputs(name, write_frames(SECTIONS[name], tmp_path), tmp_path)
    assert convert_to_plain(load_inputs(name, SECTIONS[name], tmp_path)) == convert_to_plain(expected)


def test_run_on_frame_equals_run_on_file_and_writes_no_temporary_file(tmp_path, monkeypatch):
    settings = {"demand": DEMAND, "model": "moving-average", "context": 20, "horizon": 10}
    expected = run_stage("forecast", tmp_path / "file", **write_frames(settings, tmp_path))
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    before = pickle.dumps(DEMAND)
    run = run_stage("forecast", tmp_path / "frame", **settings)
    for name in expected.tables:
        assert run.table(name).filter(regex="^(?!fit_s)").equals(expected.table(name).filter(regex="^(?!fit_s)")), name
    manifest = json.loads((run.folder / "run.json").read_text())
    assert [manifest["settings"]["forecast"]["demand"]] == list(manifest["inputs"]) == ["data frame 'demand'"]
    assert pickle.dumps(DEMAND) == before
    assert not [path for path in (tmp_path / "tmp").rglob("*") if path.is_file()]


NAIVE = pd.date_range("2027-01-01", periods=4, freq="h")
COUNTS = [3, 5, 2, 7]
DATED, ELAPSED = ("2027-01-01T00:00:00", "2027-01-01T04:00:00"), (0, 14400)
LONG = pd.DataFrame({"unique_id": pd.Categorical(["a"] * 4), "ds": NAIVE, "y": pd.array(COUNTS, "Int64")})


@pytest.mark.parametrize(
    ("frame", "options", "expected_span"),
    [
        (pd.Series(COUNTS, NAIVE), {}, DATED),
        (pd.Series(COUNTS, NAIVE.as_unit("s").rename("when"), name=7), {}, DATED),
        (pd.Series(COUNTS, NAIVE.as_unit("ns").tz_localize("Asia/Tokyo")), {}, tuple(f"{t}+09:00" for t in DATED)),
        (pd.Series(COUNTS, NAIVE.to_period("h")), {}, DATED),
        (pd.Series(COUNTS, NAIVE.astype(str)), {}, DATED),
        (pd.Series(COUNTS, (NAIVE - NAIVE[0]).as_unit("ms")), {}, ELAPSED),
        (pd.Series(COUNTS, [0, 3600, 7200, 10800]), {}, ELAPSED),
        (pd.Series(COUNTS), {"unit": "1h"}, ELAPSED),
        (pd.Series(COUNTS, [4, 5, 8, 9]), {"unit": "1h"}, ELAPSED),
        (LONG, {}, DATED),
        (LONG.set_index("ds", drop=False), {}, DATED),
        (LONG.set_index(["unique_id", "ds"])["y"].rename(None), {}, DATED),
        (LONG.pivot(index="ds", columns="unique_id"), {"value_column": "y a"}, DATED),
        (LONG.convert_dtypes(dtype_backend="pyarrow").assign(extra=[{}, 1j, b"\xff", None]), {}, DATED),
        (pd.DataFrame({0: NAIVE, 1: COUNTS}), {}, DATED),
        (
            pd.DataFrame({"count": COUNTS * 2, "ok": [True] * 4 + [False] * 4}, [*NAIVE] * 2),
            {"where": {"ok": True}},
            DATED,
        ),
    ],
)
def test_index_and_column_types_give_the_same_demand(frame, options, expected_span):
    inspection = inspect_file(frame, "demand", **options)
    assert (inspection.span.start, inspection.span.end) == expected_span
    assert (inspection.step_s, inspection.figures["total"]) == (3600, 17)


def test_timedelta_has_its_own_unit_whatever_its_header_implies():
    frame = JOBS.reset_index().rename(columns={"job": "JobID", "runtime": "ElapsedRaw", "limit": "TimelimitRaw"})
    assert inspect_file(frame).figures["median_runtime_s"] == JOBS["runtime"].median().total_seconds()
    with pytest.raises(InputError, match="'0:01:00' is not a number"):
        inspect_file(pd.Series(MINUTE, NAIVE, name="watts"), "cap")


def test_parents_may_be_lists():
    assert inspect_file(TASKS.assign(parents=[[], ["a"], ("a", "b")]).set_index("task")).figures["edges"] == 3


@pytest.mark.parametrize(
    ("sweep", "message"),
    [
        (
            SWEEP.assign(power_w=[95, "x", 180]),
            r"^data frame 'sweep', row 2 \(iloc\[1\]\), column 'power_w': 'x' is not",
        ),
        (SWEEP.set_axis(list("aabc"), axis=1), "^sweep: Two columns or index levels are named 'a'"),
        (SWEEP[:0], "^sweep: It has no rows"),
        (SWEEP.drop(columns="cap_w"), r"""^data frame 'sweep': .* Pass `\{"path": frame, "columns": """),
    ],
)
def test_error_names_setting_and_row(sweep, message, tmp_path):
    with pytest.raises(InputError, match=message):
        run_stage("caps", tmp_path, sweep=sweep)


def test_frame_is_rejected_where_no_table_is_read(tmp_path):
    with pytest.raises(InputError, match="data frame 'profile'"):
        load_inputs("ddc", {"demand": DEMAND, "profile": SWEEP}, tmp_path)


def test_cache_key_follows_content():
    def compute_key(settings):
        source = steps.fetch_sources(configure_section_run("caps", settings, "unused", 0).sections[0])
        return compute_cache_key(steps.read_traces, [source])

    key = compute_key({"sweep": SWEEP})
    assert key is not None
    assert compute_key(CapsSettings(sweep=SWEEP.copy())) == key
    assert compute_key({"sweep": SWEEP.assign(power_w=[95, 140, 181])}) not in (key, None)
    assert compute_key({"sweep": {"path": SWEEP, "where": {"application": "a"}}}) not in (key, None)
