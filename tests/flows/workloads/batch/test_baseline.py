"""The recorded schedule, the shed baseline and shared nodes, on nodes of 100 W idle and 500 W busy."""

import numpy as np
import pandas as pd
import pytest

from flows.errors import SettingError
from flows.run_config import configure_site_run
from flows.runner import execute_run, run_stage

# The second job waited 2 h in the log, although a node was free.
JOBS = """JobIDRaw|Submit|Start|ElapsedRaw|TimelimitRaw|NNodes
1|2027-01-01T00:00:00|2027-01-01T00:00:00|3600|90|1
2|2027-01-01T00:00:00|2027-01-01T02:00:00|3600|90|1
"""
KEYS = {"nodes": 2, "idle_w": 100, "busy_w": 500, "policy": "easy", "compare": False, "shed": False}


@pytest.fixture(autouse=True)
def input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "jobs.txt").write_text(JOBS)


def run_batch(jobs="jobs.txt", **overrides):
    return run_stage("batch", "out", jobs=jobs, **KEYS | overrides)


def test_simulator_error_is_not_credited_to_policy(tmp_path):
    """The limit serializes the jobs: the mean wait is 0.5 h, which is below the recorded 1 h but above EASY's 0."""
    run = run_batch(cap_w=600, shed=True, shed_from="2h", shed_for="1h")
    assert run.summary["baseline"] == pytest.approx(
        {"recorded_wait_s": 3600, "simulated_wait_s": 0, "energy_saving": 0, "simulator_energy_saving": 0}
    )
    policies = run.table("policies.csv")[["policy", "mean_wait_s", "holds_limit"]]
    assert policies.to_numpy().tolist() == [["easy", 1800, True], ["recorded", 3600, False]]
    assert "easy changes the mean wait by +30 min" in (tmp_path / "out" / "report.html").read_text()
    assert run.table("shed.csv")["limit_w"][0] == 600  # every simulated policy is idle in that hour


def test_recorded_policy_replays_starts_and_fails_above_limit():
    assert run_batch(policy="recorded").table("jobs.csv")["start_s"].tolist() == [0, 7200]
    assert "reaches 600 W at 0 s" in run_batch(policy="recorded", cap_w=550).failures[0]


def test_recorded_policy_requires_start_times(tmp_path):
    (tmp_path / "jobs.csv").write_text("job,submit_s,runtime_s,nodes\n1,0,10,1\n")
    with pytest.raises(SettingError, match="recorded needs start times"):
        run_batch("jobs.csv", policy="recorded")


def test_site_baseline_is_recorded_schedule(tmp_path):
    (tmp_path / "site.toml").write_text(
        '[power]\ncap_w = 5000\n[batch]\njobs = "jobs.txt"\nnodes = 2\nidle_w = 100\nbusy_w = 500\n'
        "compare = false\nshed = false\n"
    )
    run = execute_run(configure_site_run(tmp_path / "site.toml", "out", 0))
    assert run.table("batch/policies.csv")["peak_w"].tolist()[0] == 1000
    assert "Recorded schedule" in (tmp_path / "out" / "report.html").read_text()


@pytest.mark.parametrize("default_limit", ["2h", "30d"])
def test_shed_baseline_ignores_caps_and_assumed_limits(tmp_path, default_limit):
    """Job 3 backfills beside job 1, so both nodes are busy in the first hour."""
    (tmp_path / "jobs.csv").write_text("job,submit_s,runtime_s,nodes\n1,0,7000,1\n2,0,100,2\n3,0,3600,1\n")
    (tmp_path / "sweep.csv").write_text("application,cap_w,power_w,runtime_s\na,200,200,110\na,500,500,100\n")
    (tmp_path / "cap.csv").write_text("time,watts\n0,1000\n20000,400\n21000,1000\n")
    keys = {"sweep": "sweep.csv", "cap": "cap.csv", "policy": "paper", "busy_w": None, "default_limit": default_limit}
    run = run_batch("jobs.csv", **keys, shed=True, shed_from="0s", shed_for="1h")
    assert run.table("shed.csv")["limit_w"][0] == pytest.approx(1000)


def test_surf_shed_baseline_matches_meter(shared):
    jobs, keys = shared / "data" / "jobs" / "surf_2022_jobs.csv.gz", {"nodes": 277, "idle_w": 35.5, "busy_w": 139.5}
    meter = pd.read_csv(shared / "data" / "meter" / "surf_2022_power.csv.gz")
    expected_w = meter["watts"][np.isin(meter["time"] // 3600 % 24, range(17, 21))].mean()
    run = run_batch(jobs, **keys, cap_w=20_000, shed=True, shed_from="17:00", shed_for="4h")
    assert run.table("shed.csv")["limit_w"][0] == pytest.approx(expected_w, rel=0.04)


def test_jobs_share_one_node(tmp_path):
    (tmp_path / "jobs.csv").write_text("job,submit_s,runtime_s,nodes,cores\n1,0,100,1,4\n2,0,100,1,8\n")
    run = run_batch("jobs.csv", nodes=1, cores_per_node=16, shared_nodes=True)
    assert run.table("jobs.csv")[["start_s", "node_share", "power_w"]].to_numpy().tolist() == [
        [0, 0.25, 500],
        [0, 0.5, 500],
    ]
    assert run.table("power.csv")["total_w"][0] == 100 + 0.75 * 400
