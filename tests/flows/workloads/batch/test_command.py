import json
import re

import pandas as pd
import pytest

from flows import InputError, run_stage
from flows.run_config import configure_site_run
from flows.runner import execute_run

JOBS = """JobIDRaw|JobName|Partition|Submit|ElapsedRaw|TimelimitRaw|NNodes|ConsumedEnergyRaw
1|Solver|gpu|2027-01-01T16:00:00|1800|40|2|0
2|md_7|gpu|2027-01-01T16:00:00|1800|40|1|540000
3|huge|gpu|2027-01-01T16:10:00|100|40|99|0
4|other|cpu|2027-01-01T16:50:00|1800|40|1|0
"""
SWEEP = "application,cap_w,power_w,runtime_s\nsolver,100,100,15\nsolver,200,200,10\nmd,100,90,30\nmd,200,150,20\n"
SINGLE_POLICY_OPTIONS = ("--no-compare", "--no-shed")


@pytest.fixture(autouse=True)
def input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "jobs.txt").write_text(JOBS)
    (tmp_path / "sweep.csv").write_text(SWEEP)
    (tmp_path / "cap.csv").write_text("time,kW\n2027-01-01 00:00,2\n2027-01-01 17:00,0.1\n2027-01-01 18:00,2\n")


def read_summary(directory):
    return json.loads((directory / "out" / "summary.json").read_text())


@pytest.mark.parametrize("policy", ["fcfs", "easy"])
def test_kth_start_times_match_reference(joulery, shared, policy):
    log = shared / "data" / "jobs" / "KTH-SP2-1996-2.1-cln.swf"
    options = ["--column", "nodes=requested processors", *SINGLE_POLICY_OPTIONS]  # as in the reference
    assert joulery("batch", log, "--nodes", 100, "--policy", policy, "--out", "out", *options).status == 0
    reference = pd.read_csv(shared / "reference" / f"kth_{policy}_starts.csv", index_col="job")["start_s"]
    assert pd.read_csv("out/jobs.csv", index_col="job")["start_s"].to_dict() == reference.to_dict()


def test_replay_applies_job_names_measured_energy_and_dated_limit(joulery, tmp_path):
    options = ["--sweep", "sweep.csv", "--cap", "cap.csv", "--applications", "md_*=md,*=solver", "--idle-w", 10]
    shed = ["--shed-from", "16:15", "--shed-for", "30min"]
    process = joulery("batch", "jobs.txt", "--nodes", 4, "--policy", "easy", "--out", "out", *options, *shed)
    assert "1 job did not run, such as 3" in process.out
    jobs = pd.read_csv("out/jobs.csv")
    assert jobs[["job", "application", "start_s", "cap_w", "power_w", "energy_j"]].to_numpy().tolist() == [
        [1, "solver", 0, 200, 200, 720_000],
        [2, "md", 0, 200, 300, 540_000],
        [4, "solver", 7200, 200, 200, 360_000],
    ]
    assert pd.read_csv("out/power.csv").to_numpy().tolist() == [
        [0, 2000, 710],
        [1800, 2000, 40],
        [3600, 100, 40],
        [7200, 2000, 230],
        [9000, 2000, 0],
    ]
    assert read_summary(tmp_path)["shed_window"] == {"start_s": 900, "length_s": 1800, "every_s": 86400}
    assert read_summary(tmp_path)["left_out"] == {"it can never fit: it needs more nodes than there are": 1}
    assert pd.read_csv("out/shed.csv")["limit_w"][0] == (710 + 40) / 2
    policies = pd.read_csv("out/policies.csv", index_col="policy")
    assert policies.index.tolist() == ["easy", "fcfs", "paper", "plan", "reservations"]
    assert policies["caps_devices"][["easy", "paper", "reservations"]].tolist() == [False, True, False]
    assert (policies["holds_limit"].all(), policies["is_exported"].any()) == (True, False)
    output = " ".join(process.out.split())
    assert "Under easy (a research result that nothing enforces)" in output
    assert "set node_names to export" in output


def test_site_file_configures_node_types(tmp_path):
    (tmp_path / "site.toml").write_text(
        '[batch]\njobs = "jobs.txt"\npolicy = "fcfs"\nidle_w = 5\ncompare = false\nshed = false\n'
        '[[batch.node_type]]\nname = "g"\ncount = 2\npartitions = ["gpu"]\nsweep = "sweep.csv"\ndevices = 4\n'
        'base_w = 50\n[[batch.node_type]]\nname = "c"\ncount = 1\nbusy_w = 77\nsleep_after = "1min"\nboot = 20\n'
    )
    run = execute_run(configure_site_run(tmp_path / "site.toml", "out", 0))
    jobs = run.table("batch/jobs.csv")[["node_type", "start_s", "power_w"]]
    assert jobs.to_numpy().tolist() == [["g", 0, 850], ["g", 1800, 300], ["c", 3020, 77]]
    assert run.table("power.csv")["batch_w"][0] == 2 * 850 + 5


@pytest.mark.parametrize(
    ("options", "warning"),
    [
        (["--sweep", "sweep.csv", "--busy-w", 900, "--no-shed"], "busy_w is not used"),
        (["--devices", 4, "--shed-from", "16:35", "--shed-for", "5min"], "are not used.*nothing to shed"),
    ],
)
def test_unused_options_produce_warning(joulery, tmp_path, options, warning):
    joulery("batch", "jobs.txt", "--nodes", 4, "--policy", "easy", "--no-compare", "--out", "out", *options)
    assert re.search(warning, " ".join(read_summary(tmp_path)["warnings"]))


def test_user_policies_are_compared_without_changing_the_headline():
    def start_newest(queue):
        for job in reversed(list(queue.waiting)):
            queue.start(job)

    settings = {"jobs": "jobs.txt", "nodes": 2, "compare": False, "shed": False}
    policies = {"newest": start_newest, "idle": lambda queue: None}
    run = run_stage("batch", out="several", policy="fcfs", user_policies=policies, **settings)
    selected = run_stage("batch", out="selected", user_policy=start_newest, **settings)
    table = run.table("policies.csv").set_index("policy")
    assert (run.summary["policy"], selected.summary["policy"], table["jobs"]["idle"]) == ("fcfs", "user", 0)
    assert table["mean_wait_s"]["newest"] == selected.summary["mean_wait_s"]
    assert table["mean_wait_s"]["fcfs"] == run.summary["mean_wait_s"]
    with pytest.raises(InputError, match="'easy' is a built-in name"):
        run_stage("batch", user_policies={"easy": start_newest}, **settings)


def test_user_policy_runs_and_reports_error_location(joulery, tmp_path):
    (tmp_path / "policy.py").write_text(
        "def start_newest(queue):\n    for job in reversed(list(queue.waiting)):\n        queue.start(job)\n"
        "def read_runtime(queue):\n    next(queue.waiting).runtime_s\n"
    )
    command = ["batch", "jobs.txt", "--nodes", 2, "--out", "out", *SINGLE_POLICY_OPTIONS, "--user-policy"]
    assert joulery(*command, "policy.py:start_newest").status == 0
    assert pd.read_csv("out/jobs.csv")["start_s"].tolist() == [1800, 0, 3600]
    process = joulery(*command, "policy.py:read_runtime")
    assert process.status == 2
    assert "policy.py, line 5: AttributeError" in process.err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "nodes (--nodes) is missing"),
        (["--nodes", 0], "--nodes is 0"),
        (["--nodes", 4, "--policy", "best"], "--policy is 'best'"),
        (["--nodes", 4, "--cap", "cap.csv", "--cap-w", 5], "Keep one"),
        (["--nodes", 4, "--cap", "cap.csv", "--idle-w", 50], "cap.csv: the limit is 100 W at 3,600 s, below the 200 W"),
        (["--nodes", 4, "--cap-w", 50, "--idle-w", 10], "none of its jobs could start"),
        (["--nodes", 4, "--sweep", "sweep.csv", "--applications", "a=solvr"], "Did you mean 'solver'"),
        (["--nodes", 4, "--shed-from", "9d", "--shed-for", "1h"], "after the work ends"),
        (["--node-type", "name=a,count=2,idle=3"], "Did you mean 'idle_w'"),
        (["--nodes", 4, "--sleep-after", "1min", "--sleep-w", 900], "sleep_w is 900 W"),
    ],
)
def test_invalid_settings_exit_with_status_2(joulery, tmp_path, options, message):
    process = joulery("batch", "jobs.txt", "--out", "out", *options)
    assert process.status == 2
    assert message in process.err
    assert not (tmp_path / "out").exists()
