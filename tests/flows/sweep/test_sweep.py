"""Sweeps of a small batch queue, whose jobs the seed deals one of two curves."""

import re
import runpy
import sys
import threading
import time

import pandas as pd
import pytest

from flows import InputError, run_stage
from flows.outputs.run_directory import publish_run
from flows.python_values import convert_values
from flows.sweep.scenarios import Scenario, build_scenarios
from flows.sweep.sweep import SweepConfig, execute_sweep

SITE = '[batch]\njobs = "jobs.csv"\nsweep = "sweep.csv"\nnodes = 4\npolicy = "easy"\ncompare = false\nshed = false\n'
FILES = {
    "site.toml": SITE,
    "jobs.csv": "job,submit_s,runtime_s,limit_s,nodes\n" + "".join(f"{n},{10 * n},100,200,2\n" for n in range(20)),
    "sweep.csv": "application,cap_w,power_w,runtime_s\na,100,100,15\na,200,200,10\nb,100,90,11\nb,200,120,10\n",
    "policy.py": """import os

def first(queue):
    for job in queue.waiting:
        queue.start(job, job.curve.cap_w[-1])

def raises(queue):
    raise ValueError("<b>no</b>")

def dies(queue):
    os._exit(9)
""",
}
VARY = {"batch.nodes": [4, 8, 0, 1]}  # 0 is rejected at once, and with 1 no job can start
SCRIPT = """import cap_levels

def create_policy(position):
    def start_jobs(queue):
        for job in queue.waiting:
            queue.start(job, cap_levels.get_cap_w(job, position))
    return start_jobs
"""


@pytest.fixture(scope="module")
def overrides(tmp_path_factory):
    """A policy in a file, and closures from `__main__` that use a module which no worker can import."""
    directory = tmp_path_factory.mktemp("script")
    (directory / "cap_levels.py").write_text("def get_cap_w(job, position):\n    return job.curve.cap_w[position]\n")
    (directory / "script.py").write_text(SCRIPT)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(directory)
        create_policy = runpy.run_path(str(directory / "script.py"), run_name="__main__")["create_policy"]
    policies = {"file": "policy.py:first", "fast": create_policy(-1), "slow": create_policy(0)}
    yield {f"batch.user_policies.{name}": policy for name, policy in policies.items()}
    del sys.modules["cap_levels"]


def write_site(directory):
    directory.mkdir(exist_ok=True)
    for name, text in FILES.items():
        (directory / name).write_text(text)
    return directory / "site.toml"


@pytest.fixture(scope="module")
def local(tmp_path_factory, overrides):
    site = write_site(tmp_path_factory.mktemp("site"))
    return execute_sweep(SweepConfig(site, VARY, site.with_name("out"), range(5, 8), workers=2, overrides=overrides))


def test_sweep_run_equals_stage_run(local, tmp_path):
    directory = local.folder.parent
    keys = {"jobs": directory / "jobs.csv", "sweep": directory / "sweep.csv", "compare": False, "shed": False}
    alone = run_stage("batch", out=tmp_path, seed=6, nodes=8, policy="easy", **keys).summary
    runs = local.table("runs.csv").set_index(["batch.nodes", "seed"])
    assert runs.loc[(8, 6), ["batch_energy_j", "batch_mean_wait_s"]].tolist() == pytest.approx(
        [alone["energy_j"], alone["mean_wait_s"]]
    )
    energy = local.table("comparison.csv").query("measure == 'energy_j'").iloc[1]
    assert energy["low"] < energy["mean"] == pytest.approx(runs.loc[8, "batch_energy_j"].mean())


def test_failed_scenarios_do_not_affect_others(local):
    assert local.table("runs.csv")["status"].tolist() == ["ok"] * 6 + ["error"] * 6
    rejected, empty = local.sections[0].failures
    assert ("(nodes=0)" in rejected, "none of its jobs could start" in empty, local.passed) == (True, True, False)
    assert str(local.folder.parent / "jobs.csv") in empty  # and not the worker's copy
    assert "Mean wait is lowest in scenario 2 (nodes=8)" in (local.folder / "report.html").read_text()


def test_user_policies_have_confidence_intervals(local):
    table = local.table("policies.csv").query("scenario == 1 and measure == 'mean_turnaround_s'").set_index("policy")
    assert table.index.tolist() == ["easy", "file", "fast", "slow"]
    # Job n ends at 100 * (n // 2 + 1) + 10 * (n % 2) s at the highest cap, and was submitted at 10 * n s.
    assert table.loc[["file", "fast"], ["mean", "low", "high"]].to_numpy() == pytest.approx(460)
    assert table["low"]["slow"] < table["mean"]["slow"] < table["high"]["slow"]
    assert table["change"]["slow"] == pytest.approx(table["mean"]["slow"] - 460)
    assert re.search(r">1: nodes=4<[^\n]*?>slow<", (local.folder / "report.html").read_text().replace("\n", ""))


def test_varied_closures_get_distinct_labels(overrides, tmp_path):
    closures = [overrides[f"batch.user_policies.{name}"] for name in ("fast", "slow")]
    scenarios = build_scenarios(write_site(tmp_path), {"batch.user_policy": closures})
    assert [scenario.label for scenario in scenarios] == ["user_policy=start_jobs 1", "user_policy=start_jobs 2"]


def test_invalid_overrides_are_rejected(tmp_path):
    lock, site = threading.Lock(), write_site(tmp_path)
    with pytest.raises(InputError, match=r"batch\.nodes is in both vary and overrides"):
        build_scenarios(site, VARY, {"batch.nodes": 2})
    overrides = {"batch.user_policies.mine": lambda queue: lock.locked()}
    with pytest.raises(InputError, match="<lambda> cannot be sent to a worker"):
        execute_sweep(SweepConfig(site, {}, tmp_path / "out", range(1), overrides=overrides))


@pytest.fixture
def scheduler(tmp_path):
    pytest.importorskip("prefect_dask")
    from distributed import LocalCluster

    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
    with LocalCluster(n_workers=2, threads_per_worker=1, local_directory=tmp_path, **options) as cluster:
        yield cluster


def test_dask_matches_local_results_without_site_files(local, overrides, scheduler, tmp_path):
    from flows.orchestration.dask_pool import open_dask_pool

    def open_pool(jobs, inputs):
        for name in FILES.keys() - {"site.toml"}:
            (tmp_path / "site" / name).unlink()
        return open_dask_pool(scheduler.scheduler_address, False, jobs, inputs)

    site = write_site(tmp_path / "site")
    frames = convert_values({"batch.jobs": pd.read_csv(site.with_name("jobs.csv"))})  # a frame beside a file
    config = SweepConfig(site, VARY, tmp_path / "out", range(5, 8), overrides=overrides | frames)
    run = execute_sweep(config, open_pool=open_pool)
    for name in ("runs.csv", "comparison.csv", "policies.csv"):
        tables = [sweep.table(name).drop(columns="problem", errors="ignore") for sweep in (run, local)]
        pd.testing.assert_frame_equal(*tables, check_exact=True)
    with scheduler.get_client() as client:
        counts = client.run(lambda dask_worker: dask_worker.state.executed_count)
    assert [count > 1 for count in counts.values()] == [True, True]


def test_dask_runs_are_prefect_tasks(local, scheduler, joulery, tmp_path, migrated_prefect_home):
    from prefect import get_client
    from prefect.settings import PREFECT_API_AUTH_STRING, PREFECT_API_URL, temporary_settings

    from flows.orchestration.connection import connect_to_server

    with connect_to_server():  # under another URL it counts as the user's server
        api_url = PREFECT_API_URL.value().replace("127.0.0.1", "localhost")
        user_server = {PREFECT_API_URL: api_url, PREFECT_API_AUTH_STRING: PREFECT_API_AUTH_STRING.value()}
    options = ["--vary", "batch.nodes=8,1", "--seeds", 1, "--seed", 6, "--dask", scheduler.scheduler_address]
    with temporary_settings(user_server), get_client(sync_client=True) as client:
        assert joulery("sweep", write_site(tmp_path), *options, "--out", tmp_path / "out").status == 3
        expected = [("scenario 1, seed 6", "Completed"), ("scenario 2, seed 6", "Failed")]
        for _ in range(100):  # the workers report in their own time
            task_runs = sorted((run.name, run.state_name) for run in client.read_task_runs() if "seed 6" in run.name)
            if task_runs == expected:
                break
            time.sleep(0.3)
    runs, alone = pd.read_csv(tmp_path / "out/runs.csv"), local.table("runs.csv").set_index(["batch.nodes", "seed"])
    assert task_runs == expected
    with scheduler.get_client() as client:
        assert any(client.run(lambda: "prefect.task_engine" in sys.modules).values())
    assert runs["batch_energy_j"][0] == alone.loc[(8, 6), "batch_energy_j"]
    assert "none of its jobs could start" in runs["problem"][1]


def test_inputs_of_valid_and_invalid_scenarios_in_output_directory_are_kept(tmp_path):
    site, out = write_site(tmp_path), tmp_path / "out"
    publish_run(out, dict.fromkeys(["a.csv", "b.csv", "unused.csv", "runs.csv"], FILES["jobs.csv"].encode()), {})
    with pytest.raises(InputError, match=r"runs\.csv: this input would be overwritten"):
        SweepConfig(site, {"batch.jobs": ["out/runs.csv"]}, out, range(1)).check_options()
    valid = {"jobs": "out/a.csv", "sweep": "sweep.csv", "nodes": 4, "policy": "easy", "compare": False, "shed": False}
    config = SweepConfig(site, {}, out, range(1), workers=1)
    vars(config)["scenarios"] = [
        Scenario(number, {"batch.jobs": keys["jobs"]}, {"batch": keys})
        for number, keys in enumerate([valid, valid | {"jobs": "out/b.csv", "nodes": 0}], 1)
    ]
    assert execute_sweep(config).table("runs.csv")["status"].tolist() == ["ok", "error"]
    assert [(out / name).read_text() for name in ("a.csv", "b.csv")] == [FILES["jobs.csv"]] * 2
    assert not (out / "unused.csv").exists()


def test_command_survives_failing_policy(joulery, tmp_path):
    vary = "batch.user_policy=policy.py:dies,policy.py:raises,policy.py:first"
    result = joulery(
        "sweep", write_site(tmp_path), "--vary", vary, "--seeds", 1, "--workers", 1, "--out", tmp_path / "out"
    )
    runs = pd.read_csv(tmp_path / "out/runs.csv")
    assert (result.status, runs["status"].tolist()) == (3, ["error", "error", "ok"])
    assert "exit status 9" in runs["problem"][0]
    assert "policy.py, line 8: ValueError" in runs["problem"][1]
    assert "&lt;b&gt;no" in (tmp_path / "out/report.html").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--vary", "batch.node=4,8"], "unknown key 'node'. Did you mean 'nodes'"),
        (["--vary", "batch.jobs=a.csv,b.csv"], "a.csv"),
        (["--seeds", 0], "--seeds of 1 or more"),
        (["--seeds", 10_001], "the limit is 10,000"),
        (["--workers", 0], "1 or more"),
    ],
)
def test_error_in_every_scenario_is_input_error(joulery, tmp_path, options, message):
    result = joulery("sweep", write_site(tmp_path), *options, "--out", tmp_path / "out")
    assert (result.status, message in result.err, (tmp_path / "out").exists()) == (2, True, False)
