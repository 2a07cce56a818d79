"""Single cycles of `joulery control` on real Slurm daemons, configured with its `--setup` files."""

import os
import time

import pytest
from slurm_cluster import UNPRIVILEGED_ID, create_directory, start_cluster, wait_until

from benchmarks.control_dip import BUSY_W, DIP_CAP_W, FULL_CAP_W, IDLE_W, write_cap, write_site
from flows.cli import main
from flows.control.slurm.state import PRIORITY_BASE

NODE_LICENSE = f"watts:{BUSY_W - IDLE_W}"
ACTIVE_STATES = "pending,running,completing"


@pytest.fixture(scope="module")
def running_cluster(slurm_available):
    with create_directory() as directory:
        with pytest.raises(SystemExit, match=r"^0$"):
            main(["control", str(write_site(directory)), "--setup", str(directory / "setup")])
        with start_cluster(directory, directory / "setup") as cluster:
            yield cluster


@pytest.fixture
def cluster(running_cluster, monkeypatch):
    """The cluster with no job or reservation, and a cap that dips in an hour."""
    for name, value in running_cluster.environment.items():
        monkeypatch.setenv(name, value)
    write_cap(running_cluster.directory, {time.time() + 3600: DIP_CAP_W, time.time() + 7200: FULL_CAP_W})
    # A file that has just changed may be incomplete, so the controller would still apply the previous test's dip.
    os.utime(running_cluster.directory / "cap.csv", (time.time() - 10,) * 2)
    running_cluster.pop_updates()
    yield running_cluster
    running_cluster.run_client("scancel", "--partition=main")
    for line in running_cluster.list_reservations():
        running_cluster.run_client("scontrol", "delete", line.split()[0], check=False)
    wait_until(lambda: not running_cluster.query_jobs("State", ACTIVE_STATES), "an empty queue")


@pytest.fixture
def run_control(cluster, joulery):
    def run_command(*options):
        result = joulery("control", cluster.directory / "site.toml", "--out", cluster.directory / "out", *options)
        assert result.status == 0, result.out + result.err
        return result.out

    return run_command


def occupy_nodes(cluster, node_count=8):
    job_id = cluster.submit_job(f"--nodes={node_count}", command="exec sleep 60")
    wait_until(lambda: job_id in cluster.query_jobs("State", "running"), f"the start of job {job_id}")
    return job_id


def test_dry_run_and_second_cycle_update_nothing(cluster, run_control):
    occupy_nodes(cluster)
    job_id = cluster.submit_job("--ntasks=6")  # job_submit.lua charges six nodes
    assert "scontrol create ReservationName=" in run_control("--once")
    assert cluster.pop_updates() == cluster.list_reservations() == []
    run_control("--once", "--apply")
    assert any(job_id in update for update in cluster.pop_updates())
    assert cluster.query_jobs("Licenses")[job_id] == f"watts:{3 * (BUSY_W - IDLE_W)}"
    [reservation] = cluster.list_reservations()
    assert f"Licenses=watts:{FULL_CAP_W - DIP_CAP_W} " in reservation
    run_control("--once", "--apply")
    assert cluster.pop_updates() == []


@pytest.mark.parametrize(("option", "node_count"), [("--ntasks=4", 2), ("--nodes=1-3", 3)])
def test_pending_job_is_charged_for_all_nodes_that_it_gets(cluster, run_control, option, node_count):
    cluster.submit_job("--nodelist=n8", command="exec sleep 60")  # the only large node
    blocker_id = occupy_nodes(cluster, 7)
    job_id = cluster.submit_job(option, command="exec sleep 60")
    run_control("--once", "--apply")
    cluster.run_client("scancel", blocker_id)
    wait_until(lambda: job_id in cluster.query_jobs("State", "running"), f"the start of job {job_id}")
    assert int(cluster.query_jobs("NumNodes")[job_id]) == node_count
    assert cluster.query_jobs("Licenses")[job_id] == f"watts:{node_count * (BUSY_W - IDLE_W)}"


def test_array_dependency_and_heterogeneous_job_finish(cluster, run_control):
    blocker_id = occupy_nodes(cluster)
    array_id = cluster.submit_job("--array=1-4%2")
    dependent_id = cluster.submit_job(f"--dependency=afterok:{array_id}")
    heterogeneous_id = cluster.submit_job("--nodes=1", ":", "--nodes=2", "--time=1")
    run_control("--once", "--apply")
    cluster.pop_updates()
    run_control("--once", "--apply")
    assert cluster.pop_updates() == []
    assert cluster.query_jobs("Dependency")[dependent_id].startswith(f"afterok:{array_id}")
    cluster.run_client("scancel", blocker_id)

    def is_queue_empty_after_cycle():
        run_control("--once", "--apply")
        return not cluster.query_jobs("State", ACTIVE_STATES)

    wait_until(is_queue_empty_after_cycle, "an empty queue")
    expected = {dependent_id, *(f"{array_id}_{task}" for task in range(1, 5))}
    expected |= {f"{heterogeneous_id}+0", f"{heterogeneous_id}+1"}
    assert expected <= cluster.query_jobs("State", "completed").keys()


def test_job_names_and_comments_stay_text(cluster, run_control, monkeypatch):
    monkeypatch.chdir(cluster.directory)
    names = ["$(touch marker)", "`touch marker`; a|b", "' \" \\ %j", "x Licenses=watts:1", "two\n1|lines", "naïve 作业"]
    blocker_id = occupy_nodes(cluster)
    job_ids = [cluster.submit_job(f"--job-name={name}", f"--comment={name}") for name in names]
    run_control("--once", "--apply")
    priorities = cluster.query_jobs("PriorityLong")
    assert all(int(priorities[job_id]) > PRIORITY_BASE for job_id in job_ids)
    assert {cluster.query_jobs("Licenses")[job_id] for job_id in job_ids} == {NODE_LICENSE}
    cluster.run_client("scancel", blocker_id)
    wait_until(lambda: set(job_ids) <= cluster.query_jobs("State", "completed").keys(), "the named jobs")
    assert not (cluster.directory / "marker").exists()


def test_owner_cannot_lower_watts(cluster):
    job_id = cluster.submit_job("--hold", "--licenses=watts:1", user_id=UNPRIVILEGED_ID)
    assert cluster.query_jobs("Licenses")[job_id] == NODE_LICENSE
    for update in ("Licenses=watts:1", "Licenses=", "NumNodes=4"):
        cluster.run_client("scontrol", "update", f"JobId={job_id}", update, user_id=UNPRIVILEGED_ID, check=False)
        node_count = int(cluster.query_jobs("NumNodes")[job_id])
        assert cluster.query_jobs("Licenses")[job_id] == f"watts:{node_count * (BUSY_W - IDLE_W)}", update
    cluster.run_client("scontrol", "update", f"JobId={job_id}", "Name=renamed", user_id=UNPRIVILEGED_ID)


def test_removal_restores_jobs_and_keeps_holds_drains_and_reservations(cluster, run_control):
    cluster.run_client("scontrol", "update", "NodeName=n8", "State=drain", "Reason=repair")
    reservation = ["ReservationName=repair", "StartTime=now+1days", "Duration=60", "Users=root", "Nodes=n1"]
    cluster.run_client("scontrol", "create", *reservation)
    occupy_nodes(cluster, 7)
    owner_held_id, admin_held_id, pending_id = (cluster.submit_job(user_id=UNPRIVILEGED_ID) for _ in range(3))
    original_priority = int(cluster.query_jobs("PriorityLong")[pending_id])
    run_control("--once", "--apply")
    assert len(cluster.list_reservations()) == 2
    assert int(cluster.query_jobs("PriorityLong")[pending_id]) > PRIORITY_BASE
    cluster.run_client("scontrol", "hold", owner_held_id, user_id=UNPRIVILEGED_ID)
    cluster.run_client("scontrol", "hold", admin_held_id)
    run_control("--once", "--apply")
    run_control("--remove", "--apply")
    reasons = cluster.query_jobs("Reason")
    assert (reasons[owner_held_id], reasons[admin_held_id]) == ("JobHeldUser", "JobHeldAdmin")
    assert 0 < int(cluster.query_jobs("PriorityLong")[pending_id]) <= original_priority + 1
    assert [line.split()[0] for line in cluster.list_reservations()] == ["ReservationName=repair"]
    assert not any("joulery" in text for text in cluster.query_jobs("admin_comment", ACTIVE_STATES).values())
    assert cluster.run_client("sinfo", "--noheader", "--list-reasons", "--format=%N %E").stdout == "n8 repair\n"
    cluster.pop_updates()
    run_control("--remove", "--apply")
    assert cluster.pop_updates() == []
    cluster.run_client("scontrol", "update", "NodeName=n8", "State=resume")
