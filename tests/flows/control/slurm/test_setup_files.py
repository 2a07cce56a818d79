"""The setup files, run by lua and sh against mocks."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from flows.control.slurm.setup_files import SetupSettings, build_setup_files, render_node_script
from flows.control.slurm.state import PRIORITY_BASE
from flows.errors import InputError

requires_lua = pytest.mark.skipif(not shutil.which("lua"), reason="lua is not installed")
requires_flock = pytest.mark.skipif(not shutil.which("flock"), reason="flock is not installed")


def build_files(directory="/etc/joulery"):
    return build_setup_files(SetupSettings(4000, 500, 8, Path(directory), "cpu"))


def run_hook(fields, call):
    program = f"slurm = {{SUCCESS = 0, ERROR = -1, log_user = function() end}}\n{build_files()['job_submit.lua']}"
    program += f"job = {{{fields}}}\nprint({call}, job.licenses)"
    return subprocess.run(["lua", "-"], input=program, capture_output=True, text=True, check=True).stdout.split()


@requires_lua
@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ("max_nodes = 4294967294, num_tasks = 4294967294", "watts:500"),
        ("min_nodes = 1, max_nodes = 3", "watts:1500"),
        ("num_tasks = 4", "watts:2000"),
        ("num_tasks = 1000", "watts:4000"),
        ("min_cpus = 16, cpus_per_task = 16", "watts:500"),
        ("tres_per_job = 'gres/gpu:a100:3'", "watts:1500"),
        ("req_nodes = 'n[1-3,7],gpu1'", "watts:2500"),
        ("licenses = 'watts:1;matlab:2,watts=1,watts,watts2:3'", "matlab:2,watts2:3,watts:500"),
    ],
)
def test_submission_charges_maximum_node_count(fields, expected):
    assert run_hook(fields, "slurm_job_submit(job, {}, 1000)") == ["0", expected]


@requires_lua
@pytest.mark.parametrize(
    ("fields", "record", "uid", "expected"),
    [
        ("licenses = 'watts:1'", "", 1000, ["2002", "watts:1"]),
        ("licenses = 'matlab:1'", "", 1000, ["0", "matlab:1,watts:700"]),
        ("min_nodes = 4", "", 1000, ["2002", "nil"]),
        ("partition = 'gpu'", "", 1000, ["0", "watts:1000"]),
        ("min_nodes = 4294967294", "", 1000, ["0", "nil"]),
        (f"priority = {PRIORITY_BASE + 1}, licenses = 'watts:1'", "", 0, ["0", "watts:1"]),
        (f"priority = {PRIORITY_BASE + 1}", "priority = 0", 0, ["2073", "nil"]),
        (f"priority = {PRIORITY_BASE + 1}", "job_state = 1", 0, ["2073", "nil"]),
    ],
)
def test_modification(fields, record, uid, expected):
    record = f"{{job_state = 0, priority = 1, max_nodes = 2, licenses = 'watts:700', {record}}}"
    assert run_hook(fields, f"slurm_job_modify(job, {record}, {{}}, {uid})") == expected


def run_node_script(directory, squeue_body, *, is_hook=True):
    (directory / "squeue").write_text(f"#!/bin/sh\n{squeue_body}\n")
    (directory / "squeue").chmod(0o755)
    environment = {"PATH": f"{directory}:{os.defpath}", "SLURMD_NODENAME": "n1"}
    environment |= {"POWERCAP": str(directory), "JOULERY_RUN_DIRECTORY": str(directory)}
    arguments = ["sh", "-c", render_node_script("cpu", is_hook=is_hook)]
    return subprocess.run(arguments, env=environment, capture_output=True, check=False).returncode


@requires_flock
def test_node_script_sets_lowest_cap_and_restores_limit(tmp_path):
    zone = tmp_path / "intel-rapl:0"
    zone.mkdir()
    limit = zone / "constraint_0_power_limit_uw"
    for name, text in (("name", "package-0"), ("enabled", "0"), (limit.name, "280000000")):
        (zone / name).write_text(f"{text}\n")
    for comments, expected_w in (
        ("x joulery(cap=200)\n(null)\njoulery(cap=90.5,limit=60)", 90),
        ("joulery(cap=200)", 200),
        ("(null)", 280),
    ):
        assert run_node_script(tmp_path, f"echo '{comments}'", is_hook=False) == 0
        assert int(limit.read_text()) == expected_w * 10**6
    limit.unlink()
    limit.mkdir()
    assert run_node_script(tmp_path, "echo 'joulery(cap=200)'", is_hook=False) != 0
    assert run_node_script(tmp_path, "echo 'joulery(cap=200)'") == 0


def test_node_script_succeeds_without_device(tmp_path):
    assert run_node_script(tmp_path, "echo 'joulery(cap=200)'", is_hook=False) == 0


def test_slurm_conf():
    lines = build_files("/a b")["slurm.conf"].splitlines()
    assert {"Licenses=watts:4000", 'Prolog="/a b/prolog"', "PrologFlags=Alloc"} <= set(lines)
    with pytest.raises(InputError, match="cannot name"):
        build_files("/a\nSlurmUser=ada")
