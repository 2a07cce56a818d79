import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from flows import InputError
from flows.run_config import configure_site_run
from flows.runner import execute_run, run_stage

TASKS = "task,runtime_s,parents,output_bytes\nsplit,2,,1.25e8\n<b>,10,split,\nshort,3,split,\njoin,1,<b> short,\n"
CAP = "time,watts\n0,200\n4,100\n8,200\n"


@pytest.fixture(autouse=True)
def input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in [("w.csv", TASKS), ("cap.csv", CAP), ("closed.csv", "time,watts\n0,200\n9,99\n")]:
        Path(name).write_text(text)


@pytest.mark.parametrize(("method", "energy_j"), [("plan", 1600), ("heft", 1600), ("milp", 1600), ("fcfs", 1700)])
def test_method_reaches_lower_bound_under_cap(joulery, method, energy_j):
    process = joulery("schedule", "w.csv", "--cap", "cap.csv", "--vm-watts", 100, "--method", method, "--out", "out")
    assert process.status == 0
    summary, tasks = json.loads(Path("out/summary.json").read_text()), pd.read_csv("out/tasks.csv")
    assert (summary["makespan_s"], summary["lower_bound_s"], summary["energy_j"]) == (13, 13, energy_j)
    assert list(tasks.columns[:4]) == ["task", "vm", "start_s", "end_s"] and len(tasks) == 4
    assert pd.read_csv("out/power.csv").eval("total_w <= cap_w").all()
    assert (pd.read_csv("out/replays.csv")["over_cap_w"] == 0).all()


def test_transfer_options_set_child_start_time(joulery):
    for flags, start_s in [(["--no-transfers"], 2), ([], 3), (["--bandwidth-gbps", 0.5], 4)]:
        joulery("schedule", "w.csv", "--cap-w", 200, "--vm-watts", 100, "--method", "heft", "--out", "out", *flags)
        assert pd.read_csv("out/tasks.csv", index_col="task").loc["short", "start_s"] == start_s


def test_multicore_task_gets_larger_vm():
    Path("wide.csv").write_text("task,runtime,parents,cores\na,5,,3\nb,5,,1\nc,5,,1\n")
    run = run_stage("workflows", workflow="wide.csv", cap_w=400, vm_watts=100, replays=0)
    assert run.summary["makespan_s"] == 10
    assert run.table("tasks.csv").set_index("task")["power_w"].to_dict() == {"a": 300, "b": 100, "c": 100}


def test_site_file_schedules_two_workflows_on_two_vm_types():
    Path("site.toml").write_text(
        '[workflows]\nworkflow = ["w.csv", "w.csv"]\ncap_w = 500\ntransfers = false\nmethod = "heft"\n'
        'vm_type = [{name = "<i>", watts = 100}, {name = "fast", watts = 200, speed = 2, count = 2}]\n'
    )
    run = execute_run(configure_site_run(Path("site.toml"), "out", 0))
    assert run.summary["workflows"]["finish_s_by_workflow"] == {"w": 6.5, "w#2": 7.5}
    assert run.table("power.csv")["workflows_w"].max() == 500
    assert "<i>" not in Path("out/report.html").read_text()


def test_large_schedule_report_stays_below_1_mb():
    runtime_s = np.random.default_rng(0).uniform(1, 9, 6000)
    pd.DataFrame({"runtime": runtime_s, "parents": ""}).to_csv("many.csv", index_label="task")
    run = run_stage("workflows", workflow="many.csv", cap_w=50, vm_watts=1, method="fcfs", replays=2)
    assert run.summary["energy_j"] == pytest.approx(runtime_s.sum())
    assert (run.folder / "report.html").stat().st_size < 1e6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--cap closed.csv --vm-watts 100", "closed.csv: from 9 s on, the cap never again allows a VM of 100 W.*'<b>'"),
        ("--cap cap.csv --vm-watts 300", "cap.csv: the cap never allows a VM.*peaks at 200 W"),
        ("--cap cap.csv", "Give vm_watts .--vm-watts."),
        ("--cap cap.csv --cap-w 5 --vm-watts 1", "Keep one"),
        ("--vm-watts 0", "--vm-watts is 0"),
        ("--vm-watts 1 --method best", "--method is 'best'"),
        ("--vm-type 100", "write it like key=value"),
        ("--vm-type watts=1,sped=2", "Did you mean 'speed'"),
        ("--vm-type watts=1 --vm-type watts=2", "same name"),
    ],
)
def test_invalid_input_exits_with_status_2(joulery, options, message):
    process = joulery("schedule", "w.csv", "--out", "out", *options.split())
    assert process.status == 2 and re.search(message, process.err)
    assert not Path("out").exists()


@pytest.mark.parametrize("keys", [{"vm_watts": 1, "vm_count": 50_001}, {"vm_type": "name=a,watts=1,count=50001"}])
def test_vm_count_over_limit_is_rejected(tmp_path, keys):
    with pytest.raises(InputError, match=r"count is .?50001.*50000"):
        run_stage("workflows", tmp_path / "out", workflow=tmp_path / "tasks.csv", **keys)
