import operator
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from round_trip import call_with_round_trip, copy_via_json

from flows import InputError, run_stage
from flows.run_config import configure_site_run
from flows.runner import compute_results, execute_run, ingest_inputs
from flows.sections import MODEL_FILE, Context
from flows.workloads.ddc.config import DdcSettings
from flows.workloads.ddc.inputs import load_inputs, read_profile, read_traces
from flows.workloads.ddc.planning import forecast_load
from flows.workloads.ddc.workload import DdcWorkload
from flows.workloads.exports import ExportContext

DOCS = (Path(__file__).parents[4] / "docs" / "ddc.md").read_text()
FAST_SETTINGS = {"model": "moving-average", "context": 20, "horizon": 10}


def write_trace(directory, **series):
    """Write synthetic counts to demand.csv, and return its path."""
    path = directory / "demand.csv"
    pd.DataFrame(series or {"count": np.full(300, 60)}).rename_axis("time").to_csv(path)
    return path


def write_site(directory, keys=""):
    path = directory / "site.toml"
    path.write_text(f'[ddc]\ndemand = "demand.csv"\nmodel = "moving-average"\ncontext = 20\nhorizon = 10\n{keys}\n')
    return path


def read_inputs(settings):
    return load_inputs(settings, read_traces(settings))


def test_exhausted_pools_are_reported_consistently(tmp_path):
    counts = np.r_[np.full(320, 60), np.full(30, 450), np.full(50, 60)]
    write_trace(tmp_path, count=counts)
    run = execute_run(configure_site_run(write_site(tmp_path, 'scale = 2\nvalidate_last = "100s"'), tmp_path / "out"))
    policies, latency, services = (run.table(f"ddc/{name}.csv") for name in ("policies", "latency", "services"))
    assert policies["policy"].tolist() == ["plan", "dra-cwc", "ra-cnp", "np"]
    assert (policies["requests"] == 2 * counts[-100:].sum()).all()
    limits_s = latency["service"].map({"segmentation": 0.1, "detection": 0.125, "birds-eye": 0.22})
    totals, shortages = run.table("ddc/held.csv").groupby("policy").sum(), run.table("ddc/shortages.csv")
    for row in policies.itertuples():
        assert row.violation_s == (latency[f"{row.policy}_s"].fillna(np.inf) > limits_s).sum() > 0
        assert row.resource_s == pytest.approx(totals["resources"][row.policy], rel=1e-4)
        intervals = shortages[shortages["policy"] == row.policy]
        assert (intervals["end_s"] - intervals["start_s"]).sum() == row.short_s > 0 and intervals["start_s"].min() >= 20
    assert services["violation_s"].sum() == policies["violation_s"].sum()
    last = run.table("ddc/plan.csv").tail(12)
    assert last["workers"].sum() == len(run.table("ddc/allocation.csv"))
    power = run.table("power.csv").query("time_s < 100")
    assert power["ddc_w"].between(1510, 4230).all()
    assert power["ddc_w"] @ np.diff(power["time_s"], append=100) == pytest.approx(policies["energy_j"][0], rel=1e-5)
    assert "The pools ran out" in run.summary["ddc"]["warnings"][0]
    page = (run.folder / "report.html").read_text()
    assert all(title in page for title in ("Latency of birds-eye", "Resources held", "Power of the pools"))


def test_documented_profile_runs_with_one_series_per_service(tmp_path):
    (tmp_path / "mine.toml").write_text(re.findall(r"```toml\n(.*?)```", DOCS, re.S)[1].replace("search", '"<i>"'))
    demand = write_trace(
        tmp_path, **{"thumbnails": np.full(200, 7), "<i>": np.r_[np.full(190, 20), np.full(10, np.nan)]}
    )
    keys = {
        "profile": tmp_path / "mine.toml",
        "value_column": ["thumbnails", "<i>"],
        "policies": ["np"],
        **FAST_SETTINGS,
    }
    first, second = (run_stage("ddc", tmp_path / name, 7, demand=demand, **keys) for name in "ab")
    services = first.table("services.csv").query("policy == 'plan'").set_index("service")
    assert services["requests"].to_dict() == {"<i>": 800, "thumbnails": 280}
    assert any("10 steps of unknown demand" in note for note in first.summary["notes"])
    assert "<i>" not in (first.folder / "report.html").read_text()
    for table in first.folder.glob("*.csv"):
        assert table.read_bytes() == (second.folder / table.name).read_bytes()


def test_documented_python_example_runs(capsys):
    exec(re.findall(r"```python\n(.*?)```", DOCS, re.S)[0], {})
    assert int(capsys.readouterr().out) < 5


def test_forecast_uses_only_past_demand(tmp_path):
    counts, outlooks = np.random.default_rng(0).poisson(60, 400), []
    for factor in (1, 5):
        demand = write_trace(tmp_path, count=counts * np.where(np.arange(400) >= 350, factor, 1))
        outlooks.append(
            forecast_load(
                read_inputs(DdcSettings(demand=demand, validate_last=100, **FAST_SETTINGS)), None, Context()
            ).outlook
        )
    steady, surge = outlooks
    assert ((steady.peak_per_s == surge.peak_per_s).all(axis=1) == (steady.times_s <= 50)).all()
    assert steady.peak_per_s == pytest.approx(20, rel=0.15) and (steady.upper_per_s > steady.peak_per_s).all()


def test_request_log_keeps_arrival_times(tmp_path):
    times_s = np.sort(np.random.default_rng(0).uniform(0, 100, 900))
    pd.DataFrame({"time": times_s}).to_csv(tmp_path / "log.csv", index=False)
    workload = read_inputs(
        DdcSettings(demand=tmp_path / "log.csv", rows="requests", validate_last=20, **FAST_SETTINGS)
    ).workload
    assert next(workload.iter_chunks(0))[0] == pytest.approx(times_s[(times_s >= 19) & (times_s < 99)] - 79)


def test_shared_site_loads(shared, tmp_path):
    sections, _ = ingest_inputs(configure_site_run(shared / "sites" / "ddc-twitter.toml", tmp_path))
    inputs = sections["ddc"].inputs
    assert (inputs.workload.end_s, inputs.planner.center.max_workers) == (15 * 3600, 68)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ('profile = "edge_torus"', "there is no profile 'edge_torus'"),
        ('policies = ["dra"]', "there is no policy 'dra'"),
        ('validate_last = "1h"', "validate_last: a window of 1 h leaves no training data"),
        ('release_after = "soon"', 'or "never"'),
        ("scale = 1e9", "Lower scale"),
        ("scal = 2", "Did you mean 'scale'"),
    ],
)
def test_invalid_section_exits_with_status_2(joulery, tmp_path, keys, message):
    write_trace(tmp_path)
    status, _, error = joulery("plan", write_site(tmp_path, keys), "--out", tmp_path / "out")
    assert status == 2 and "site.toml, [ddc]" in error and message in error


def test_series_name_must_match_service(tmp_path):
    demand = write_trace(tmp_path, detection=np.ones(50), segmentaton=np.ones(50))
    with pytest.raises(InputError, match="Did you mean 'segmentation'"):
        read_inputs(DdcSettings(demand=demand, value_column=["detection", "segmentaton"]))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("network.torus = [100000, 100000]", "over the limit of 144"),
        ("network.torus = [1, 1]", "both a compute pool and a memory pool"),
        ("network.torus = [1, 100]", "50 hops apart"),
        ('network.pools = ["cpu", "gpu"]', "Add it to pool_types"),
        ("network.gbs = 1", "Did you mean 'gbps'"),
        ('network = { switches = { a = "cpu", b = "memory", c = "cpu" }, links = [["a", "b"]] }', "no path joins"),
        ('network = { switches = { a = "cpu", b = "memory" }, links = [["a", "z"]] }', "unknown switch 'z'"),
        ('network = { switches = { a = "cpu", b = "memory" }, links = [["a", "b"], ["b", "a"]] }', "comes twice"),
        ("pool_types.memory.size = 5", "Enlarge the pools"),
        ("pool_types.memory.size = 5000", "over the limit of 16,384"),
        ("pool_types.cpu.watts.idle = 99", "must not fall"),
        ("pool_types.cpu.ghz = 0.1", "Raise that limit"),
        (
            'services.x = { chain = ["y"], limit_s = 1, standard_per_s = 1, standard_packets_per_s = 1 }',
            "unknown step 'y'",
        ),
        ("give_up_s = 0.1", "Set give_up_s above"),
        ("start_s = nan", "start_s"),
    ],
)
def test_invalid_profile_error_names_cause(tmp_path, text, message):
    path = tmp_path / "mine.toml"
    path.write_text(f'base = "edge-torus"\n{text}')
    with pytest.raises(InputError, match=rf"mine\.toml.*{message}"):
        read_inputs(DdcSettings(demand=write_trace(tmp_path), profile=path))


def test_profile_inherits_unchanged_keys(tmp_path):
    (tmp_path / "mine.toml").write_text('base = "edge-torus"\nnetwork.torus = [4, 2]')
    network = read_profile(tmp_path / "mine.toml").network
    assert (network.lanes, len(network.expand_topology()[1])) == (3, 12)


def test_policies_accepts_single_name():
    assert DdcSettings(demand="demand.csv", policies="np").policies == ("plan", "np")


def test_default_validation_is_at_most_one_day(tmp_path):
    (tmp_path / "demand.csv").write_text("time,count\n" + "".join(f"{3600 * hour},9\n" for hour in range(2400)))
    assert read_inputs(DdcSettings(demand=tmp_path / "demand.csv", **FAST_SETTINGS)).start_step == 2400 - 24


@pytest.mark.parametrize("is_dated", [False, True])
def test_records_survive_json_round_trip(tmp_path, is_dated):
    times = pd.date_range("2026-03-03", periods=300, freq="s", tz="UTC") if is_dated else np.arange(300)
    pd.DataFrame({"time": times, "count": 60}).to_csv(tmp_path / "demand.csv", index=False)
    site = write_site(tmp_path, 'policies = "dra-cwc"\nsolver_time_limit = 0\n[power]\ncap_w = 1e5')
    config = configure_site_run(site, tmp_path / "out")
    result, cached = (compute_results(config, call).results["ddc"] for call in (operator.call, call_with_round_trip))
    workload, context = DdcWorkload(), ExportContext(now_s=1e9, modified_s=1e9)
    assert cached.metrics.model_dump() == result.metrics.model_dump() and cached.model == result.model
    assert sorted([*result.tables, MODEL_FILE]) == sorted(workload.output_files)
    for name, table in result.tables.items():
        assert copy_via_json(result).tables[name].to_csv() == table.to_csv()
        columns = table.columns.difference(["solve_s", "simulate_cpu_s"])
        assert cached.tables[name][columns].to_csv() == table[columns].to_csv()
    assert repr(cached.reservation) == repr(result.reservation) != "None"
    assert workload.build_section(cached) == workload.build_section(result)
    assert workload.build_advice(cached) == workload.build_advice(result)
    assert workload.build_exports(cached, context) == workload.build_exports(result, context)
