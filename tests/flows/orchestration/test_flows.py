"""The command and the flows, against a temporary Prefect server."""

import os
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

SITE = """
[services]
arrivals = { rate_per_s = 20, length = "10min", burst_factor = 1.5 }
hardware = "popcorns"
fat_tree_k = 4
model = "moving-average"
policies = ["cns", "random-sp"]
validate_last = "30s"
timers = { server_s = [0, 0, 3], card_s = [0, 0, 0, 3], port_s = 0 }
"""
STEPS = [f"{verb} services" for verb in ("fetch", "ingest", "check", "forecast")] + ["train model"]
STEPS += [f"{verb} services" for verb in ("plan", "optimize", "simulate", "tabulate")]
STEPS += ["export", "write run directory", "publish artifacts"]
SCRIPT = """
import os
import flows
import pandas as pd

run = flows.plan_site("site.toml", "by-flow", policies={"mine": lambda job, site: site.random.sample(range(16), 2)})
assert "mine" in run.table("services/policies.csv")["policy"].tolist()
open("trace.csv", "w").write("time,count\\n" + "".join(f"{second},7\\n" for second in range(99)))
assert (flows.forecast_demand({"demand": "trace.csv"}, "forecast").table("forecast.csv")["p50"] == 7).all()
sweep = "application,cap_w,power_w,runtime_s\\n" + "".join(f"a,{cap},{cap},{1e4 / cap}\\n" for cap in (100, 150, 200))
open("sweep.csv", "w").write(sweep)
by_file = flows.fit_caps({"sweep": "sweep.csv"}, "caps").table("best.csv")
assert by_file["application"][0] == "a"
large_frame = pd.read_csv("sweep.csv").assign(comment="x" * 300_000)  # over Prefect's limit for parameters
assert flows.fit_caps({"sweep": large_frame}, "caps").table("best.csv").equals(by_file)
open("load.toml", "w").write('[power]\\nload = "load.csv"\\nprice = 0.1')
load = pd.Series(range(100, 148), pd.date_range("2027-01-01", periods=48, freq="h"), name="watts")
load.rename_axis("time").to_csv("load.csv")
by_file = flows.plan_site("load.toml", "load").table("power/plan.csv")
os.remove("load.csv")
assert flows.plan_site("load.toml", "load", overrides={"power.load": load}).table("power/plan.csv").equals(by_file)
try:
    flows.plan_site("missing.toml")
except flows.InputError as error:
    print(error)

import flows.steps
from flows.errors import TransientError
from flows.orchestration.tasks import TASKS

def fetch_after_failures(settings, directory, fetch=flows.steps.fetch_queries, errors=[TransientError("busy")] * 2):
    if errors:
        raise errors.pop()
    return fetch(settings, directory)

flows.steps.fetch_queries, TASKS[flows.steps.fetch_sources].retry_delay_seconds = fetch_after_failures, 0
open("tight.toml", "w").write(open("site.toml").read() + "[power]\\ncap_w = 10")
try:
    flows.plan_site("tight.toml", "tight")
except flows.FailedPlanError as failed:
    print("passed:", failed.run.passed, failed.run.table("power.csv")["cap_w"].max())
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory, migrated_database):
    return Path(shutil.copy(migrated_database, tmp_path_factory.mktemp("prefect") / "prefect.db")).parent


def run_command(home, directory, *command):
    (directory / "site.toml").write_text(SITE)
    environment = {key: value for key, value in os.environ.items() if not key.startswith(("PREFECT", "DO_NOT"))}
    environment |= {"PREFECT_HOME": str(home), "PREFECT_SERVER_EPHEMERAL_ENABLED": "true"}
    process = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    environments = [other.info["environ"] or {} for other in psutil.process_iter(["environ"])]
    assert not any(environment.get("PREFECT_HOME") == str(home) for environment in environments), (
        "a process was left behind"
    )
    return process


def test_command_records_tasks_and_leaves_no_process(home, tmp_path):
    process = run_command(
        home, tmp_path, Path(sys.executable).with_name("joulery"), "plan", "site.toml", "--out", "out"
    )
    assert "always-on" in process.stdout
    assert "Planning: 100%" in process.stderr
    assert not [word for word in ("Traceback", "Warning", "Flow run") if word in process.stderr]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "site.toml"]
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == [
        "exports",
        "power.csv",
        "report.html",
        "run.json",
        "services",
        "summary.json",
    ]
    query = "select name, state_type from task_run order by start_time"
    names, states = zip(*sqlite3.connect(home / "prefect.db").execute(query), strict=True)
    assert (list(names), set(states)) == (STEPS, {"COMPLETED"})
    assert ("Planning: 100%",) in sqlite3.connect(home / "prefect.db").execute("select message from log")


def test_flows_run_from_python(home, tmp_path):
    output = run_command(home, tmp_path, sys.executable, "-c", SCRIPT).stdout
    assert "missing.toml: there is no such file" in output and "passed: False 10" in output
    database = sqlite3.connect(home / "prefect.db")
    failed, state = database.execute("select id, state_type from flow_run order by start_time desc").fetchone()
    run_counts = dict(database.execute("select name, run_count from task_run where flow_run_id = ?", [failed]))
    assert (state, run_counts["fetch services"], run_counts["publish artifacts"]) == ("FAILED", 3, 1)


def test_analytics_are_off_and_imports_are_lazy(home, tmp_path):
    script = """
import sys, flows.cli
assert not {"numpy", "pandas", "prefect", "torch"} & set(sys.modules)
import flows.workloads.services.workload, flows.runner
assert not {"prefect", "torch"} & set(sys.modules)
from prefect.settings import get_current_settings
print(get_current_settings().server.analytics_enabled, __import__("os").environ["DO_NOT_TRACK"])
"""
    assert run_command(home, tmp_path, sys.executable, "-c", script).stdout.split() == ["False", "1"]
