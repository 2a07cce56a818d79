"""The scripts that `joulery batch` exports, run against stub commands that log their arguments."""

import os
import re
import subprocess
import time

import pandas as pd
import pytest

from flows import InputError, run_stage

NOW_S = int(time.time())
DIP_S = NOW_S // 3600 * 3600 + 7200
SHELL_METACHARACTERS = "a'b) $(touch injected) \n`touch injected` \"*"
STUB_COMMANDS = {
    "scontrol": 'case $1 in --oneliner) cat reservations ;; *) echo "$*" >> calls ;; esac',
    "sinfo": 'cat states; echo "$3" > sinfo_nodes',
    "squeue": "cat running",
    "nvidia-smi": 'case $1 in --query*) echo 0; echo 1 ;; *) echo "$*" >> calls ;; esac',
    "date": 'case $1 in +%s) echo "$NOW" ;; *) exec /bin/date "$@" ;; esac',
}


def format_iso(seconds):
    return f"{pd.Timestamp(seconds, unit='s'):%Y-%m-%dT%H:%M:%S}"


def run_batch(directory, limit_minutes=3, **overrides):
    """Run ten nodes, each of 200 W at the cap of minimum energy. The dip allows four busy nodes."""
    jobs = "".join(
        f"{number}|COMPLETED|2|100|{format_iso(NOW_S - 900 + number)}|{limit_minutes}\n" for number in range(4)
    )
    (directory / "jobs.txt").write_text(f"JobID|State|NNodes|ElapsedRaw|Submit|TimelimitRaw\n{jobs}")
    caps = {NOW_S - 1000: 9000, DIP_S: 1100, DIP_S + 3600: 9000}
    (directory / "cap.csv").write_text(
        "time,watts\n" + "".join(f"{format_iso(time_s)},{watts}\n" for time_s, watts in caps.items())
    )
    sweep = "application,cap_w,power_w,runtime_s\nx,200,200,130\nx,300,300,110\nx,400,400,100\n"
    (directory / "sweep.csv").write_text(sweep)
    files = {key: directory / name for key, name in [("jobs", "jobs.txt"), ("cap", "cap.csv"), ("sweep", "sweep.csv")]}
    keys = {"node_names": "n[01-10]", "device": "gpu", "idle_w": 50, "time_zone": "UTC", "policy": "paper"}
    return run_stage("batch", out=directory / "out", compare=False, shed=False, **files | keys | overrides)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return run_batch(tmp_path_factory.mktemp("plan"))


@pytest.fixture
def run_script(tmp_path):
    """A function that runs an exported script, and returns the completed process and the logged calls."""
    for name, body in STUB_COMMANDS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    for name in ("reservations", "running"):
        (tmp_path / name).touch()

    def run_script(run, name, *arguments, now_s=NOW_S):
        (tmp_path / "calls").write_text("")
        env = {"PATH": f"{tmp_path}:{os.defpath}", "NOW": str(now_s), "TZ": "JST-9", "POWERCAP": str(tmp_path)}
        command = ["sh", run.folder / "exports" / name, *arguments]
        process = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        return process, (tmp_path / "calls").read_text().splitlines()

    return run_script


def test_reservation_covers_cap_dip_in_utc(run, run_script):
    process, (call,) = run_script(run, "slurm-reservations.sh")
    assert (process.returncode, process.stderr) == (0, "")
    assert call.startswith("create reservation ReservationName=joulery-")
    times = f"StartTime={format_iso(DIP_S)} EndTime={format_iso(DIP_S + 3600)}"
    assert call.endswith(f"{times} Users=root Flags=MAINT,IGNORE_JOBS Nodes=n[05-10]")


def test_script_deletes_own_previous_reservations_after_creating_new_ones(run, run_script, tmp_path):
    previous_name = run_script(run, "slurm-reservations.sh")[1][0].split()[2]
    others = "ReservationName=maintenance Nodes=n01\nReservationName=joulery-0a0a0a-1-2-3 Nodes=m1\n"
    (tmp_path / "reservations").write_text(f"{others}{previous_name} Nodes=n10\n")
    created, deleted = run_script(run, "slurm-reservations.sh")[1]
    assert (created.split()[0], deleted) == ("create", f"delete {previous_name}")


def test_late_script_creates_only_remaining_reservations(run, run_script):
    assert f"StartTime={format_iso(DIP_S + 77)}" in run_script(run, "slurm-reservations.sh", now_s=DIP_S + 77)[1][0]
    assert run_script(run, "slurm-reservations.sh", now_s=DIP_S + 3600)[1] == []
    process, calls = run_script(run, "slurm-reservations.sh", now_s=NOW_S + 86400)
    assert (process.returncode, calls) == (1, [])


def test_script_warns_of_job_overlapping_reservation(run, run_script, tmp_path):
    (tmp_path / "running").write_text(f"7 {DIP_S}\n8 {DIP_S + 1}\n")
    assert (
        run_script(run, "slurm-reservations.sh")[0].stderr == f"Warning: job 8 may still run at {format_iso(DIP_S)}\n"
    )


def test_gpu_script_caps_each_gpu_and_report_lists_exports(run, run_script):
    assert run_script(run, "gpu-limits.sh")[1] == ["-i 0 -pm 1", "-i 0 -pl 200", "-i 1 -pm 1", "-i 1 -pl 200"]
    page = (run.folder / "report.html").read_text()
    assert sorted(path.name for path in (run.folder / "exports").iterdir() if f"exports/{path.name}" in page) == [
        "gpu-limits.sh",
        "slurm-reservations.sh",
    ]


def test_exported_cap_avoids_job_timeouts_unless_overridden(tmp_path):
    default_run, explicit_run = (run_batch(tmp_path, limit_minutes=2, device_cap_w=watts) for watts in (None, 200))
    assert 200 < default_run.summary["controls"]["node_types"][0]["cap_w"] <= 260  # a job takes 2 minutes near 250 W
    assert [run.summary["controls"]["timed_out"] for run in (default_run, explicit_run)] == [0, 4]
    assert "4 jobs of the log would pass their time limits" in explicit_run.sections[-1].warnings[0]


def test_reservation_without_device_assumes_uncapped_jobs(run_script, tmp_path):
    run = run_batch(tmp_path, device=None)
    assert run_script(run, "slurm-reservations.sh")[1][0].endswith("Nodes=n[02-10]")
    assert not (run.folder / "exports/gpu-limits.sh").exists()


def test_sleeping_nodes_are_reserved_early_and_powered_down_unless_drained(run_script, tmp_path):
    run = run_batch(tmp_path, sleep_after="1h", sleep_w=10)
    assert f"StartTime={format_iso(DIP_S - 300)}" in run_script(run, "slurm-reservations.sh")[1][0]
    states = ["idle+maintenance", "idle+drain", "allocated", "idle+powered_down", "down+not_responding"]
    (tmp_path / "states").write_text("".join(f"n{index:02} {state}\n" for index, state in enumerate(states, 6)))
    calls = [run_script(run, "slurm-power-down.sh", now_s=DIP_S + since_s)[1] for since_s in (-301, -300, 3600)]
    assert calls == [[], ["update NodeName=n06,n08 State=POWER_DOWN_ASAP Reason=joulery"], []]
    assert (tmp_path / "sinfo_nodes").read_text() == "--nodes=n[06-10]\n"


def test_rapl_script_limits_only_packages_and_quotes_type_name(run_script, tmp_path):
    zones = {"intel-rapl:0": "package-0", "intel-rapl:0:0": "core", "intel-rapl:1": "psys", "intel-rapl:2": "package-1"}
    for zone, name in zones.items():
        (tmp_path / zone).mkdir()
        (tmp_path / zone / "name").write_text(f"{name}\n")
        (tmp_path / zone / "constraint_0_power_limit_uw").write_text("1")
    node_types = [{"name": SHELL_METACHARACTERS, "count": 5, "node_names": "c[1-5]", "device": "cpu"}]
    run = run_batch(
        tmp_path, node_names=None, node_type=[*node_types, {"name": "g", "count": 5, "node_names": "g[1-5]"}]
    )
    assert run_script(run, "rapl-limits.sh", "g")[0].returncode == 2
    assert run_script(run, "rapl-limits.sh", SHELL_METACHARACTERS)[0].returncode == 0
    limits = [int((tmp_path / zone / "constraint_0_power_limit_uw").read_text()) for zone in zones]
    assert limits == [200_000_000, 1, 1, 200_000_000]
    assert run_script(run, "slurm-reservations.sh")[1][0].endswith("Nodes=c[3-5],g[3-5]")
    assert not (tmp_path / "injected").exists()


def create_rapl_zones(directory, names):
    paths = [directory / f"intel-rapl:{index}" / "constraint_0_power_limit_uw" for index in range(len(names))]
    for path, name in zip(paths, names, strict=True):
        path.parent.mkdir()
        path.with_name("name").write_text(f"{name}\n")
        path.write_text("1")
    return paths


def test_rapl_script_shares_package_limit_between_dies(run_script, tmp_path):
    names = ["package-1-die-0", "package-1-die-1", "psys", *(f"package-10-die-{die}" for die in range(4))]
    paths = create_rapl_zones(tmp_path, names)
    assert run_script(run_batch(tmp_path, device="cpu"), "rapl-limits.sh")[0].returncode == 0
    assert [int(path.read_text()) for path in paths] == [100_000_000] * 2 + [1] + [50_000_000] * 4


def test_every_script_expires_one_horizon_after_end_of_log(run_script, tmp_path):
    node_types = [{"name": name, "count": 5, "node_names": f"{name}[1-5]", "device": name} for name in ("cpu", "gpu")]
    run = run_batch(tmp_path, node_names=None, node_type=node_types, sleep_after="1h")
    expiry_s, (limit_path,) = NOW_S - 900 + 3 + 100 + 86400, create_rapl_zones(tmp_path, ["package-0"])
    (tmp_path / "reservations").write_text(run_script(run, "slurm-reservations.sh")[1][0].split()[2] + " Nodes=cpu5\n")
    scripts = sorted((run.folder / "exports").iterdir())
    assert len(scripts) == 4
    for path in scripts:
        node_type = "gpu" if "gpu" in path.name else "cpu"
        process, calls = run_script(run, path.name, node_type, now_s=expiry_s)
        assert (process.returncode, calls) == (1, [])
        assert f"expired at {format_iso(expiry_s)} UTC" in process.stderr
        assert f"expires at {format_iso(expiry_s)} UTC" in path.read_text()
    assert limit_path.read_text() == "1"
    for path in scripts:
        node_type = "gpu" if "gpu" in path.name else "cpu"
        assert run_script(run, path.name, node_type, now_s=expiry_s - 1)[0].returncode == 0
    assert "as a Slurm administrator" in " ".join(run.sections[-1].actions)


def test_headline_is_exported_policy(run):
    summary, policies, jobs = run.summary, run.table("policies.csv"), run.table("jobs.csv")
    assert policies[["policy", "is_exported"]].to_numpy().tolist() == [["reservations", True], ["paper", False]]
    assert (summary["policy"], summary["selected_policy"]) == ("reservations", "paper")
    assert (jobs["end_s"] - jobs["start_s"]).tolist() == pytest.approx([130] * 4)
    assert summary["controls"]["job_energy_j"] == pytest.approx(jobs["energy_j"].sum()) == pytest.approx(8 * 130 * 200)
    assert summary["energy_j"] == policies["energy_j"][0] == pytest.approx(8 * 130 * 150 + 10 * 133 * 50)


def test_constant_limit_is_reserved_without_time_zone(tmp_path):
    run = run_batch(tmp_path, time_zone=None, cap=None, cap_w=1100)
    script = (run.folder / "exports/slurm-reservations.sh").read_text()
    assert re.findall(r"^reserve \S+ \S+ (\S+)", script, re.MULTILINE) == ["'n[05-10]'"]


def test_missing_time_zone_skips_reservations(tmp_path):
    run = run_batch(tmp_path, time_zone=None)
    assert not (run.folder / "exports/slurm-reservations.sh").exists()
    assert any("set time_zone" in warning for warning in run.sections[-1].warnings)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"nodes": 12}, "is 10 nodes, but there are 12"),
        ({"node_names": "n[1-9],n3"}, "n3 is named twice"),
        ({"node_names": "n1; reboot"}, "not a list of nodes"),
        ({"node_type": [{"name": "a", "count": 10}]}, "set in each node type"),
        ({"device_cap_w": 150}, "within the sweep's 200 to 400 W"),
        ({"sweep": None}, "no power limit to export"),
    ],
)
def test_invalid_export_settings_raise_input_error(tmp_path, overrides, message):
    with pytest.raises(InputError, match=message):
        run_batch(tmp_path, **overrides)
