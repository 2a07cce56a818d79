"""The actions for a difference between Slurm's state and the decisions, and their execution."""

from dataclasses import replace

import pytest

from flows.control.slurm.actions import apply_actions
from flows.control.slurm.commands import CommandResult
from flows.control.slurm.marker import Marker
from flows.control.slurm.reconcile import plan_actions, plan_removal
from flows.control.slurm.state import PRIORITY_BASE, ClusterState, SlurmJob, SlurmReservation
from optim.control.problem import MAX_PRIORITY, Decisions, Job, JobCurve, JobDecision, Reservation, Snapshot

NOW_S = 3600.0
CURVE = JobCurve((100, 200, 300), (200, 400, 500), (2, 1.2, 1))
PENDING = SlurmJob("1", "pending", "1", partition="main", time_limit_s=300, license_w=500, is_eligible=True)
RUNNING = replace(PENDING, id="2", raw_id="2", state="running", node_names=["n1"], is_eligible=False)
SLOWED = replace(RUNNING, time_limit_s=600, license_w=200, marker=Marker(cap=100, limit=300, extended=600))
FAST = JobDecision(500, 300, 300, 0, False, "full speed")
SLOW = JobDecision(200, 100, 600, 0, False, "dip")


def create_state(jobs=(), reservations=()):
    return ClusterState(NOW_S, jobs, {}, [SlurmReservation(*entry) for entry in reservations], 4000, {"main": 900})


def build_actions(jobs=(), decisions=None, reservations=(), targets=()):
    snapshot = Snapshot(NOW_S, [Job(job.id, job.state, "node", 1, CURVE, 0, 300) for job in jobs], {}, None, 4000)
    decided = Decisions(decisions or {}, [Reservation(*target, "dip") for target in targets], 0, 0)
    return plan_actions(create_state(jobs, reservations), snapshot, decided, "gpu")


def format_commands(actions):
    return ["srun" if action.kind == "device" else " ".join(action.arguments[1:]) for action in actions]


def test_no_action_if_nothing_differs():
    jobs = [replace(PENDING, slurm_priority=PRIORITY_BASE + 9), SLOWED]
    decisions = {"1": replace(FAST, priority=9), "2": SLOW}
    assert build_actions(jobs, decisions, [("joulery_0", 0, 7200, 900)], [(NOW_S, 7199.5, 900)]) == []


def test_equal_updates_share_one_call():
    job = replace(PENDING, other_licenses=["matlab:2"], admin_text="ticket 7")
    jobs = [replace(job, id=job_id) for job_id in ("7", "8_10", "8_1", "8_2", "9+1")]
    assert format_commands(build_actions(jobs, {job.id: replace(SLOW, priority=1) for job in jobs})) == [
        "update JobId=7,9+1,8_[1-2,10] TimeLimit=10 Licenses=matlab:2,watts:200 "
        f"AdminComment=ticket 7 joulery(cap=100,limit=300,extended=600) Priority={PRIORITY_BASE + 1}"
    ]


def test_tightening_precedes_loosening():
    jobs = [replace(SLOWED, id="3"), PENDING, RUNNING]
    decisions = {"1": replace(FAST, licence_w=450), "2": SLOW, "3": FAST}
    assert format_commands(build_actions(jobs, decisions, [("joulery_0", 0, 7200, 900)], [(0, 7260, 800)])) == [
        "update ReservationName=joulery_0 EndTime=1970-01-01T02:01:00",
        "update JobId=2 TimeLimit=10 AdminComment=joulery(cap=100,limit=300,extended=600,unconfirmed=1)",
        "srun",
        "update JobId=2 Licenses=watts:200 AdminComment=joulery(cap=100,limit=300,extended=600)",
        "update JobId=1 Licenses=watts:450",
        "update JobId=3 Licenses=watts:500 AdminComment=joulery(limit=300,extended=600,unconfirmed=1)",
        "srun",
        "update JobId=3 TimeLimit=5 AdminComment=",
        "update ReservationName=joulery_0 Licenses=watts:800",
    ]


def test_unconfirmed_cap_is_applied_again():
    job = replace(SLOWED, license_w=500, marker=SLOWED.marker._replace(unconfirmed=1))
    assert [action.kind for action in build_actions([job], {"2": SLOW})] == ["device", "job"]


def test_time_limit_bounds():
    assert "TimeLimit=15" in build_actions([PENDING], {"1": replace(SLOW, time_limit_s=1200)})[0].arguments
    assert "TimeLimit=8" in build_actions([replace(SLOWED, elapsed_s=400)], {"2": FAST})[-1].arguments
    assert replace(SLOWED, time_limit_s=1200).requested_limit_s == 1200  # an administrator changed it
    job = replace(SLOWED, state="pending", reason="QOSMaxWallDurationPerJobLimit")
    assert format_commands(build_actions([job])) == ["update JobId=2 TimeLimit=5 AdminComment=joulery(cap=100,fixed=1)"]


def test_foreign_hold_suspension_and_reservation_are_unchanged():
    jobs = [replace(PENDING, is_eligible=False, slurm_priority=0, license_w=0), replace(RUNNING, state="suspended")]
    reservations = [("joulery_test", 0, 7200, 900)]
    assert build_actions(jobs, {"1": replace(SLOW, priority=1), "2": SLOW}, reservations) == []
    assert plan_removal(create_state(jobs, reservations), "gpu") == []


@pytest.mark.parametrize(("priority", "action_count"), [(MAX_PRIORITY, 1), (MAX_PRIORITY + 1, 0)])
def test_pending_job_above_the_priority_range_is_unchanged(priority, action_count):
    job = replace(PENDING, slurm_priority=PRIORITY_BASE + priority)
    assert len(build_actions([job], {"1": replace(SLOW, priority=1)})) == action_count


def test_suspension_and_resumption():
    marking, reservation, suspension = format_commands(
        build_actions([RUNNING], {"2": replace(SLOW, is_suspended=True)})
    )
    assert (marking, suspension) == ("update JobId=2 AdminComment=joulery(suspended=1)", "suspend 2")
    assert "Nodes=n1" in reservation
    job = replace(RUNNING, state="suspended", marker=Marker(suspended=1))
    reservations = [("joulery_suspend_2", 0, 1e9)]
    assert format_commands(build_actions([job], {"2": FAST}, reservations)) == [
        "resume 2",
        "update JobId=2 AdminComment=",
        "delete ReservationName=joulery_suspend_2",
    ]
    assert [action.kind for action in build_actions([job], {"2": SLOW}, reservations)] == ["job", "device", "job"]


def test_active_reservation_is_replaced_to_postpone_it():
    actions = build_actions(reservations=[("joulery_0", 0, 7200, 900)], targets=[(5400, 7200, 900)])
    assert [action.arguments[1:3] for action in actions] == [
        ("create", "ReservationName=joulery_1"),
        ("delete", "ReservationName=joulery_0"),
    ]


def test_barrier_prevents_starts_if_reservations_would_exceed_total():
    reservations = [("joulery_0", 0, 7200, 1000), ("joulery_1", 3590, 7200, 2500)]
    first, *changes, last = format_commands(build_actions(reservations=reservations, targets=[(0, 7200, 3500)]))
    assert first.startswith("create ReservationName=joulery_barrier")
    assert changes == ["delete ReservationName=joulery_0", "update ReservationName=joulery_1 Licenses=watts:3500"]
    assert last == "delete ReservationName=joulery_barrier"


def test_removal():
    pending = replace(SLOWED, id="1", state="pending", slurm_priority=PRIORITY_BASE + 1, admin_text="ticket 7")
    commands = format_commands(plan_removal(create_state([pending, SLOWED], [("joulery_0", 0, 7200, 9)]), "gpu"))
    assert commands[1:] == [
        "srun",
        "update JobId=2 Licenses= AdminComment=",
        "release 1",
        "update JobId=1 TimeLimit=5 Licenses= AdminComment=ticket 7",
        "delete ReservationName=joulery_0",
    ]


def test_failed_node_script_keeps_licenses_and_reservation():
    actions = build_actions([RUNNING], {"2": SLOW}, [("joulery_0", 0, 7200, 900)])
    results = apply_actions(actions, lambda arguments, _: CommandResult(arguments[0] == "srun", stderr="no route"))
    assert [result[1:] for result in results] == [(None, False), ("no route", False), (None, True), (None, True)]


@pytest.mark.parametrize(("used_w", "is_skipped"), [(3100, False), (3101, True)])
def test_cap_is_raised_only_within_budget(used_w, is_skipped):
    actions = build_actions([SLOWED], {"2": FAST}, [("joulery_0", 0, 7200, 900)], [(0, 7200, 900)])
    results = apply_actions(actions, lambda *_: CommandResult(0, f"LicenseName=watts Total=4000 Used={used_w}"))
    assert [result.is_skipped for result in results] == [False, is_skipped, is_skipped]


@pytest.mark.parametrize(
    ("stderr", "is_error"),
    [
        ("Invalid job id specified for job 1", False),
        ("1_1-2: Job has already finished\n1_3: No error", False),
        ("Invalid job id specified for job 1\nAccess/permission denied for job 2", True),
        ("", True),
    ],
)
def test_job_that_ended_is_no_error(stderr, is_error):
    (result,) = apply_actions(build_actions([PENDING], {"1": SLOW}), lambda *_: CommandResult(1, stderr=stderr))
    assert bool(result.error) == is_error


def test_action_prints_on_one_line():
    actions = build_actions([replace(RUNNING, admin_text="a\n\x1b[2J")], {"2": SLOW})
    assert all(str(action).isprintable() and str(action).endswith("# dip") for action in actions)
