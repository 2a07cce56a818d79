"""Parsing of synthetic output in the format of Slurm 22.05."""

import math
import sys

import pytest

from flows.control.slurm.commands import CommandResult, SlurmError, run_command
from flows.control.slurm.marker import Marker, format_admin_comment, parse_admin_comment
from flows.control.slurm.queries import read_cluster_state, read_configuration
from flows.control.slurm.state import PRIORITY_BASE

DEFAULT_ROW = {
    **dict.fromkeys(("ArrayTaskID", "HetJobID", "HetJobOffset", "StartTime"), "N/A"),
    **dict.fromkeys(("Dependency", "Account", "QOS", "Licenses", "admin_comment"), "(null)"),
    **dict.fromkeys(("JobID", "ArrayJobID", "NumNodes", "MaxNodes", "NumCPUs", "PriorityLong", "cpus-per-task"), "1"),
    **{"State": "PENDING", "Reason": "None", "Name": "wrap", "UserName": "ada", "Partition": "main", "NodeList": ""},
    **{"SubmitTime": "100", "EligibleTime": "100", "TimeUsed": "0:00", "TimeLimit": "5:00", "tres-alloc": "cpu=1"},
}
NODE_STATES = ("idle", "allocated+drain", "down", "idle+powered_down", "idle+maintenance", "idle+maintenance")
OUTPUTS = {
    "licenses": "LicenseName=watts2 Total=1 Used=0\nLicenseName=watts Total=4000 Used=100 Free=3900 Remote=no\n",
    "reservations": (
        "ReservationName=joulery_0 StartTime=10 EndTime=20 Duration=00:00:10 Nodes=(null) Licenses=watts:300\n"
        "ReservationName=joulery_suspend_4 StartTime=10 EndTime=30 Duration=00:00:20 Nodes=n5 Licenses=(null)\n"
        "ReservationName=joulery_test StartTime=10 EndTime=30 Duration=00:00:20 Nodes=n[3-4] Licenses=(null)\n"
    ),
    "1": "JobId=1 ArrayJobId=1 ArrayTaskId=2-3%2 ArrayTaskThrottle=2 JobName=wrap\n",
    "config": "Configuration data as of 100\nClusterName             = test\nProlog[0]               = /a b\n",
}


def create_runner(rows, array_rows=()):
    def run(arguments, environment=None):
        if arguments[0] == "squeue":
            fields = [field.split(":") for field in environment["SQUEUE_FORMAT2"].split(",")]
            selected_rows = [DEFAULT_ROW | row for row in (rows if "--array" in arguments else array_rows)]
            lines = ("".join(row[name] + suffix for name, suffix in fields) + "\n" for row in selected_rows)
            return CommandResult(0, "".join(lines))
        if arguments[0] == "sinfo":
            return CommandResult(
                0,
                "".join(
                    f"n{i}|{state}|main|1-00:00:00|{8 + i}|gpu:a100:2(S:0),gpu:2|\n"
                    for i, state in enumerate(NODE_STATES)
                ),
            )
        return CommandResult(0, OUTPUTS[arguments[-1]])

    return run


def test_cluster_without_jobs():
    state = read_cluster_state(create_runner([]))
    assert (state.jobs, state.license_total_w, state.partition_limits_s) == ([], 4000, {"main": 86400})
    assert [name for name, is_usable in state.nodes.items() if is_usable] == ["n0", "n3", "n5"]
    assert [(entry.watts, entry.is_own) for entry in state.reservations] == [(300, True), (0, True), (0, False)]
    assert read_configuration(create_runner([])) == {"ClusterName": "test", "Prolog[0]": "/a b"}


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"NumCPUs": "17"}, 3),
        ({"NumCPUs": "15", "cpus-per-task": "5"}, 3),
        ({"NumCPUs": "800"}, 6),
        ({"tres-alloc": "cpu=1,node=1,gres/gpu=9"}, 3),
        ({"NumCPUs": "26", "NumNodes": "2", "tres-alloc": "cpu=26,node=2"}, 2),
    ],
)
def test_pending_job_without_node_count_fills_smallest_nodes(row, expected):
    (job,) = read_cluster_state(create_runner([{"tres-alloc": "cpu=1,node=1"} | row])).jobs
    assert job.node_count == expected


def test_jobs_are_in_submission_order():
    rows = [{"JobID": "10"}, {"JobID": "9"}, {"JobID": "11", "SubmitTime": "99"}]
    assert [job.id for job in read_cluster_state(create_runner(rows)).jobs] == ["11", "9", "10"]


def test_running_job():
    row = {"State": "RUNNING", "NodeList": "n[1-2]", "NumNodes": "2", "MaxNodes": "4", "StartTime": "150"}
    row |= {"TimeUsed": "1:02:03", "TimeLimit": "1-00:00:00", "Licenses": "matlab@db:2,watts:700"}
    row |= {"admin_comment": "ticket 7 joulery(cap=250,limit=7200,extended=86400)", "tres-alloc": "cpu=4,gres/gpu=8"}
    (job,) = read_cluster_state(create_runner([row])).jobs
    assert (job.node_names, job.node_count, job.gpu_count, job.start_s, job.elapsed_s) == (
        ["n1", "n2"],
        2,
        8,
        150,
        3723,
    )
    assert (job.license_w, job.other_licenses, job.admin_text) == (700, ("matlab@db:2",), "ticket 7")
    assert (job.cap_w, job.time_limit_s, job.requested_limit_s) == (250, 86400, 7200)


def test_pending_job_counts_its_maximum_nodes():
    row = {"MaxNodes": "3", "TimeLimit": "UNLIMITED", "PriorityLong": str(PRIORITY_BASE + 7)}
    (job,) = read_cluster_state(create_runner([row])).jobs
    assert (job.node_count, job.requested_limit_s, job.priority, job.is_eligible) == (3, math.inf, 7, True)


@pytest.mark.parametrize(
    "row",
    [
        {"PriorityLong": "0"},
        {"Dependency": "afterok:2(unfulfilled)"},
        {"EligibleTime": "99999999999"},
        {"Reason": "QOSMaxJobsPerUserLimit"},
    ],
)
def test_blocked_component_makes_heterogeneous_job_ineligible(row):
    rows = [{"HetJobID": "1", "HetJobOffset": "0"} | row, {"JobID": "2", "HetJobID": "1", "HetJobOffset": "1"}]
    jobs = read_cluster_state(create_runner(rows)).jobs
    assert [(job.id, job.is_eligible) for job in jobs] == [("1+0", False), ("1+1", False)]


def test_array_throttle_counts_running_tasks():
    rows = [{"ArrayTaskID": task} for task in ("10", "2", "3")] + [{"ArrayTaskID": "1", "State": "RUNNING"}]
    jobs = read_cluster_state(create_runner(rows, [{"ArrayTaskID": "2-3,10%3"}])).jobs
    assert [job.id for job in jobs if job.is_eligible] == ["1_2", "1_3"]


def test_throttle_of_split_array():
    rows = [{"ArrayTaskID": "1", "JobID": "5"}, {"ArrayTaskID": "2"}, {"ArrayTaskID": "3"}]
    jobs = read_cluster_state(create_runner(rows, [{"ArrayTaskID": "1-3"}])).jobs
    assert [job.id for job in jobs if job.is_eligible] == ["1_1", "1_2"]


@pytest.mark.parametrize("name", ["a|b\n2|2|N/A|RUNNING|", "\n", "$(touch x);'\"", "joulery(cap=1)", "\r\u2028"])
def test_job_name_stays_text(name):
    jobs = read_cluster_state(create_runner([{"Name": name}, {"JobID": "2"}])).jobs
    assert [(job.id, job.name, job.cap_w) for job in jobs] == [("1", name, None), ("2", "wrap", None)]


def test_failure_and_invalid_output_raise():
    with pytest.raises(SlurmError, match="Unable to contact"):
        read_cluster_state(lambda *_: CommandResult(1, stderr="Unable to contact slurm controller"))
    with pytest.raises(SlurmError, match="Cannot parse"):
        read_cluster_state(create_runner([{"JobID": "1;x"}]))


@pytest.mark.parametrize("text", ["", "ticket 7", "a\nb ", '{"cap": 1}'])
def test_marker_preserves_text(text):
    marker = Marker(cap=187.5, limit=31536000, extended=63072000)
    assert parse_admin_comment(format_admin_comment(text, marker)) == (text, marker)
    assert format_admin_comment(text, Marker()) == text


def test_run_command_drops_filter_variables(monkeypatch, tmp_path):
    monkeypatch.setenv("SQUEUE_USERS", "ada")
    monkeypatch.setenv("SLURM_CONF", "/x")
    program = "import os; print(os.getenv('SQUEUE_USERS'), os.getenv('SLURM_CONF'))"
    assert run_command([sys.executable, "-c", program]).stdout == "None /x\n"
    assert run_command([str(tmp_path / "missing")]).exit_status == 127
