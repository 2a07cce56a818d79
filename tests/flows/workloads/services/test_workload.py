import json
import operator
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from round_trip import call_with_round_trip, copy_via_json

from flows import run_stage
from flows.run_config import configure_site_run
from flows.runner import compute_results, execute_run, ingest_inputs
from flows.sections import MODEL_FILE
from flows.workloads.exports import ExportContext
from flows.workloads.services.workload import ServicesWorkload
from optim import solver

DOCS = Path(__file__).parents[4] / "docs"
COUNTS = np.random.default_rng(0).poisson(25 + 15 * np.sin(np.arange(900) / 40))
TIMERS = {"server_s": [0, 0, 3], "card_s": [0, 0, 0, 3], "port_s": 0}
FAST_SETTINGS = {
    "hardware": "popcorns",
    "fat_tree_k": 4,
    "model": "moving-average",
    "horizon": 30,
    "validate_last": "2min",
    "policies": ["cns"],
}
SITE = '[services]\nhardware = "popcorns"\ndemand = "trace.csv"\nfat_tree_k = 4\n'


def write_trace(directory, counts=COUNTS, name="trace.csv"):
    pd.DataFrame({"time": np.arange(len(counts)), "count": counts}).to_csv(directory / name, index=False)
    return directory / name


def run_services(directory, counts=COUNTS, **settings):
    directory.mkdir(exist_ok=True)
    return run_stage(
        "services", directory / "out", **{"demand": write_trace(directory, counts), **FAST_SETTINGS, **settings}
    )


def read_example(page, prefix):
    """Return the code block of the docs page `page` that starts with `prefix`."""
    return re.search(rf"```\w+\n({re.escape(prefix)}.*?)```", (DOCS / page).read_text(), re.DOTALL)[1]


@pytest.fixture(scope="module")
def default_run(tmp_path_factory):
    return run_services(tmp_path_factory.mktemp("default_run"), policies=None)


def test_every_policy_runs_all_jobs_above_lower_bound(default_run):
    table = default_run.table("policies.csv").set_index("policy")
    assert list(table.index) == ["plan", "cns", "random-sp", "random-et", "wasp-sp", "wasp-et", "always-on"]
    assert (table["jobs"] == COUNTS[-120:].sum()).all()
    assert (table["energy_j"] > table["lower_bound_j"]).all()
    assert (table["energy_j"].idxmin(), table["energy_j"].idxmax(), table["missed"]["plan"]) == ("plan", "always-on", 0)
    component_totals_j = default_run.table("energy.csv").groupby("policy")["energy_j"].sum()
    assert component_totals_j[table.index].tolist() == pytest.approx(table["energy_j"].tolist())


def test_awake_table_matches_plan_counts(default_run):
    (period,), awake = default_run.table("plan.csv").itertuples(), default_run.table("awake.csv")
    assert (period.start, period.end, period.method) == (900, 930, "milp")
    assert period.jobs_per_s == pytest.approx(default_run.table("forecast.csv")["p90"][-30:].max())
    assert awake["kind"].value_counts().to_dict() == {"server": period.servers, "line card": period.line_cards}


def test_report_starts_with_answer(default_run):
    page = (default_run.folder / "report.html").read_text()
    order = [
        "than always-on",
        "Missed deadlines",
        "Forecast and demand",
        "Power over time",
        "Latency<",
        "Sleeping",
        "by component",
    ]
    assert sorted(order, key=page[page.index("<main>") :].index) == order
    assert page.index("against always-on") < page.index("<main>")
    assert not re.search(r"\ssrc=\"|href=\"(?!data:|#|[\w/]+\.csv\")", page)


@pytest.mark.usefixtures("shorten_training")
def test_decisions_do_not_depend_on_future_demand(tmp_path):
    changed = np.r_[COUNTS[:845], 2 * COUNTS[845:]]
    original_run, changed_run = (
        run_services(tmp_path / name, counts, model="auto", train_steps=10)
        for name, counts in [("a", COUNTS), ("b", changed)]
    )
    assert original_run.summary["tuned"] == changed_run.summary["tuned"]
    for name, time_column, last_time, ignored_columns in [
        ("forecast.csv", "time", 869, ["actual"]),
        ("validation.csv", "start", 869, ["solve_s"]),
        ("power_by_policy.csv", "time_s", 844 - 780, []),
    ]:
        tables = [run.table(name).drop(columns=ignored_columns) for run in (original_run, changed_run)]
        pd.testing.assert_frame_equal(*(table[table[time_column] <= last_time] for table in tables))
        assert not tables[0].equals(tables[1])


@pytest.mark.parametrize(("limit", "reason"), [(0, "the solver was given no time"), (5, "no such library")])
def test_solver_failure_falls_back_and_is_reported(tmp_path, monkeypatch, limit, reason):
    def raise_import_error(_):
        raise ImportError("no such library")

    monkeypatch.setattr(solver, "SolverFactory", raise_import_error)
    run = run_services(tmp_path, solver_time_limit=limit, policies=[], timers=TIMERS)
    assert (run.summary["methods"], run.summary["missed"]) == ({"cns": 5}, 0)
    for name in ("summary.json", "report.html"):
        assert re.search(f"fell back.*{reason}", (run.folder / name).read_text())


def test_request_rows_replay_as_one_job_each(tmp_path):
    times_s = np.sort(np.random.default_rng(0).uniform(0, 600, 6000)).round(3)
    pd.DataFrame({"timestamp": times_s, "bytes": 1}).to_csv(tmp_path / "log.csv", index=False)
    run = run_services(tmp_path, demand=tmp_path / "log.csv", timers=TIMERS)
    assert run.summary["jobs"] == np.count_nonzero((times_s >= 479) & (times_s < 599))


def test_long_jobs_are_planned_for_mean_rate(tmp_path):
    """0.2 jobs a second of 600 s each fill 120 cores, which is six servers."""
    counts, job = np.random.default_rng(0).poisson(0.2, 9000), {"roles": {"task": {"run_s": 600}}}
    run = run_services(
        tmp_path,
        counts,
        job=job,
        validate_last="10min",
        horizon=300,
        period="5min",
        policies=[],
        timers={"server_s": ["0s"] * 3},
    )
    assert 6 <= run.table("plan.csv")["servers"][0] <= 9
    # The jobs that end after the window add nothing to its energy.
    power_w = run.table("power_by_policy.csv").query("policy == 'always-on'")[["server_w", "network_w"]].sum(axis=1)
    assert run.table("policies.csv")["energy_j"].max() == pytest.approx(600 * power_w.mean())
    assert (run.table("policies.csv").eval("energy_j - lower_bound_j") > 0).all()


def test_documented_site_and_policy_run(tmp_path):
    write_trace(tmp_path, name="shop.csv")
    (tmp_path / "policy.py").write_text(read_example("plugins.md", "# policy.py"))
    fast_settings = (
        '[services]\nhardware = "popcorns"\nmodel = "moving-average"\nsolver_time_limit = 0\npolicies = []\n'
    )
    fast_settings += "timers = { server_s = [0, 0, 3], card_s = [0, 0, 0, 3], port_s = 0 }\n"
    fast_settings += 'user_policies.mine = "policy.py:first_fit"'
    (tmp_path / "site.toml").write_text(
        read_example("services.md", "[services]\nleaf_spine").replace("[services]", fast_settings)
    )
    run = execute_run(configure_site_run(tmp_path / "site.toml", tmp_path / "out"))
    table = run.table("services/services.csv").set_index(["policy", "service"])
    assert table["jobs"]["mine"].tolist() == table["jobs"]["plan"].tolist()
    assert (table["jobs"]["plan", "shop"], table["missed"]["plan"].sum()) == (COUNTS[-180:].sum(), 0)
    power = run.table("power.csv")
    assert list(power) == ["time_s", "cap_w", "total_w", "services_w"]
    assert power["total_w"] @ np.diff(power["time_s"], append=180) == pytest.approx(
        run.summary["services"]["energy_j"], rel=1e-5
    )


def test_topology_is_read_from_file(tmp_path):
    cables = [f"node{index},server,tor{index // 2},edge," for index in range(6)] + [
        "tor0,edge,tor1,edge,10",
        "tor1,edge,tor2,Edge,10",
    ]
    (tmp_path / "net.csv").write_text("\n".join(["from,from_type,to,to_type,gbps", *cables]))
    pins = {"database": {"racks": ["tor2"]}, "application": {"racks": [0]}}
    run = run_services(tmp_path, fat_tree_k=None, topology=tmp_path / "net.csv", pins=pins, scale=0.3, timers=TIMERS)
    assert set(run.table("awake.csv")["switch"]) == {"tor0", "tor1", "tor2"}
    assert run.summary["missed"] == 0


INVALID_SITES = {
    "missing trace": (SITE.replace("trace.csv", "gone.csv"), r"gone\.csv: there is no such file"),
    "unreadable row": (SITE.replace("trace.csv", "bad.csv"), r"bad\.csv, line 3, column 'count': 'x' is not a number"),
    "unknown key": (SITE + "horizen = 5", r"site\.toml, \[services\]: unknown key 'horizen'\. Did you mean 'horizon'"),
    "unknown inner key": (SITE + "pins.database.rack = [1]", r"'pins\.database\.rack'\. Did you mean 'racks'"),
    "unknown section": (SITE.replace("services", "service"), r"unknown section \[service\]\. Did you mean"),
    "no section": ("scale = 2", "not a section"),
    "not toml": (SITE + "step = 1s", r"site\.toml.*line 5"),
    "no network": (SITE.replace("fat_tree_k = 4", ""), "one of fat_tree_k"),
    "odd tree": (SITE.replace("4", "5"), "fat_tree_k is 5"),
    "huge tree": (SITE.replace("4", "4000"), "less than or equal to 48"),
    "bad duration": (SITE + 'step = "soon"', "step: 'soon' is not a duration"),
    "true for a number": (SITE + "scale = true", "scale"),
    "unknown job": (SITE + 'job = "websearch"', "Did you mean 'web-search'"),
    "unknown rack": (SITE + "pins.database.racks = [8]", r"site\.toml.*no rack '8'"),
    "too long a validation": (SITE + 'validate_last = "1h"', r"site\.toml.*validate_last.*15 min"),
    "too much demand": (SITE + "scale = 100", "runs out of server links"),
    "too many jobs": (SITE + "scale = 1e9", "the limit is"),
    "broken policy": (SITE + 'user_policies.mine = "policy.py:place"', r"policy\.py, line 2: NameError"),
}


@pytest.mark.parametrize(("site", "message"), INVALID_SITES.values(), ids=INVALID_SITES)
def test_invalid_input_fails_early_with_one_message(tmp_path, joulery, site, message):
    write_trace(tmp_path)
    (tmp_path / "bad.csv").write_text("time,count\n0,1\n1,x\n2,1\n")
    (tmp_path / "policy.py").write_text("\nplace = missing\n")
    (tmp_path / "site.toml").write_text(site)
    result = joulery("plan", tmp_path / "site.toml", "--out", tmp_path / "out")
    assert (result.status, result.out, len(result.err.splitlines())) == (2, "", 1)
    assert re.search(message, result.err)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["services-twitter.toml", "services-worldcup.toml"])
def test_shared_site_loads(shared, tmp_path, name):
    config = configure_site_run(shared / "sites" / name, tmp_path, overrides={"services.hardware": "popcorns"})
    sections, _ = ingest_inputs(config)
    inputs = sections["services"].inputs
    jobs = inputs.workload.counts[:, inputs.workload.warm_up :].sum()
    if "twitter" in name:
        assert jobs == 10 * pd.read_csv(inputs.settings.demand)["count"][-3600:].sum()
    else:
        counts = pd.read_csv(inputs.settings.demand, index_col="period")["count"]
        assert jobs == pytest.approx(0.1 * counts["1998-06-30 19:00:00":"1998-06-30 22:59:00"].sum(), abs=1)


def test_init_writes_valid_site_and_does_not_overwrite(tmp_path, joulery):
    assert joulery("init", tmp_path / "mine").status == 0
    site = tmp_path / "mine" / "site.toml"
    assert "synthetic" in site.read_text()
    assert ingest_inputs(configure_site_run(site, tmp_path / "out"))
    site.write_text("edited")
    assert (joulery("init", tmp_path / "mine").status, site.read_text()) == (2, "edited")


def test_run_record_lists_inputs(default_run):
    record = json.loads((default_run.folder / "run.json").read_text())
    assert (record["joulery_run_format"], record["settings"]["services"]["validate_last"]) == (1, 120)
    assert [Path(path).name for path in record["inputs"]] == ["trace.csv"]


@pytest.mark.parametrize("is_dated", [False, True])
def test_records_survive_json_round_trip(tmp_path, is_dated):
    times = pd.date_range("2026-03-03", periods=300, freq="s", tz="UTC") if is_dated else np.arange(300)
    pd.DataFrame({"time": times, "count": COUNTS[:300]}).to_csv(tmp_path / "trace.csv", index=False)
    site = tmp_path / "site.toml"
    site.write_text(
        f'{SITE}model = "moving-average"\npolicies = []\nsolver_time_limit = 0\ntimers.server_s = [0, 0, 3]\n'
        "[power]\ncap_w = 1e5"
    )
    config = configure_site_run(site, tmp_path / "out")
    result, cached = (
        compute_results(config, call).results["services"] for call in (operator.call, call_with_round_trip)
    )
    workload, context = ServicesWorkload(), ExportContext(now_s=1e9, modified_s=1e9)
    assert cached.metrics.model_dump() == result.metrics.model_dump() and cached.model == result.model
    assert {*result.tables, MODEL_FILE} == set(workload.output_files) - {"targets.csv", "tradeoff.csv"}
    for name, table in result.tables.items():
        assert copy_via_json(result).tables[name].to_csv() == table.to_csv()
        columns = table.columns.difference(["solve_s", "simulate_cpu_s"])
        assert cached.tables[name][columns].to_csv() == table[columns].to_csv()
    assert repr(cached.reservation) == repr(result.reservation) != "None"
    assert workload.build_section(cached) == workload.build_section(result)
    assert workload.build_advice(cached) == workload.build_advice(result)
    assert workload.build_exports(cached, context) == workload.build_exports(result, context)
