"""`decide` on hand-calculated cases, and its safety and stability on seeded random snapshots."""

import math
from dataclasses import replace

import numpy as np
import pytest

from optim.control import MAX_PRIORITY, MAX_RESERVATIONS, ControlSettings, FinishedJob, Job, JobCurve, Snapshot, decide
from simcore.steps import StepPower

NOW_S = 1_800_000_000.0
CURVE = JobCurve([100, 150, 200], [100, 150, 200], [2, 1.25, 1])


def create_pending_job(job_id, nodes=1, limit_s=600, waited_s=0, **fields):
    curve = CURVE._replace(watts=[nodes * watts for watts in CURVE.watts])
    return replace(Job(job_id, "pending", "node", nodes, curve, NOW_S - waited_s, limit_s), **fields)


def create_running_job(job_id, elapsed_s=120, **fields):
    return create_pending_job(job_id, **{"state": "running", "start_s": NOW_S - elapsed_s} | fields)


def create_snapshot(jobs, times_s=0, limit_w=800, **fields):
    return replace(Snapshot(NOW_S, jobs, {"node": 4}, StepPower(times_s, limit_w), 800), **fields)


def apply_decisions(snapshot, decisions):
    def update_job(job):
        decision = decisions.jobs.get(job.id)
        fields = ("licence_w", "cap_w", "time_limit_s", "priority")
        return replace(job, **{field: getattr(decision, field) for field in fields}) if decision else job

    return replace(snapshot, jobs=[update_job(job) for job in snapshot.jobs])


def list_targets(decisions):
    return [(key, entry.cap_w, entry.time_limit_s, entry.priority) for key, entry in decisions.jobs.items()]


def list_reservations(snapshot):
    return [(entry.start_s - NOW_S, entry.end_s - NOW_S, entry.watts) for entry in decide(snapshot).reservations]


def test_reservations_hold_the_decrement_of_each_new_minimum():
    snapshot = create_snapshot([], [0, 100, 200, 300, 400, 500], [700, 800, 400, 750, 500, 800])
    assert list_reservations(snapshot) == [(0, 500, 100), (200, 500, 300)]
    assert list_reservations(create_snapshot([], limit_w=math.inf)) == []


def test_reservation_for_a_constant_limit_expires_after_a_week():
    [(start_s, end_s, watts)] = list_reservations(create_snapshot([], limit_w=-5))
    assert (start_s, watts) == (0, 800)
    assert 7 * 86400 <= end_s <= 8 * 86400


def test_emergency_lowers_the_cap_and_extends_the_time_limit():
    decisions = decide(create_snapshot([create_running_job("1")], limit_w=120))
    decision = decisions.jobs["1"]
    assert (decision.cap_w, decision.licence_w, decision.time_limit_s) == (100, 100, 120 + 2 * 480)
    assert decisions.excess_w == 0


def test_headroom_raises_the_cap_and_restores_the_time_limit():
    decision = decide(create_snapshot([create_running_job("1", cap_w=100, time_limit_s=1080)])).jobs["1"]
    assert (decision.cap_w, decision.time_limit_s) == (200, 600)


def test_suspension_is_opt_in_selects_the_newest_job_and_ends_with_the_emergency():
    jobs, settings = [create_running_job("new", 60), create_running_job("old", 120)], ControlSettings(suspend=True)
    snapshot = create_snapshot(jobs, limit_w=150)
    decisions = decide(snapshot)
    assert decisions.excess_w == 50
    assert not any(decision.is_suspended for decision in decisions.jobs.values())
    decisions = decide(snapshot, settings)
    assert [job_id for job_id, decision in decisions.jobs.items() if decision.is_suspended] == ["new"]
    assert (decisions.planned_w, decisions.excess_w) == (100, 0)
    jobs[0] = replace(jobs[0], state="suspended", cap_w=100)
    assert decide(create_snapshot(jobs, limit_w=150), settings).jobs["new"].is_suspended
    assert not decide(create_snapshot(jobs, limit_w=200), settings).jobs["new"].is_suspended


def test_running_job_is_slowed_so_that_a_pending_job_starts():
    decisions = decide(create_snapshot([create_running_job("1"), create_pending_job("2")], limit_w=300))
    assert [decision.licence_w for decision in decisions.jobs.values()] == [150, 150]


def test_order_is_by_size_after_one_overdue_job():
    jobs = [
        create_pending_job("oldest", 4, 3600, waited_s=200_000),
        create_pending_job("old", 4, 3600, waited_s=100_000),
        create_pending_job("narrow", 1, 3600),
        create_pending_job("short", 1, 60),
        create_pending_job("held", is_eligible=False),
    ]
    priorities = {job_id: decision.priority for job_id, decision in decide(create_snapshot(jobs)).jobs.items()}
    assert sorted(priorities, key=priorities.get, reverse=True) == ["oldest", "short", "narrow", "old"]
    assert priorities["oldest"] == MAX_PRIORITY > priorities["short"]


def test_finished_jobs_shorten_the_expected_runtime():
    jobs = [create_pending_job("a", user="a"), create_pending_job("b", user="b")]
    finished = [FinishedJob("a", "", 1, 600, 590), FinishedJob("b", "", 1, 600, 5)]
    decisions = decide(create_snapshot(jobs, finished=finished))
    assert decisions.jobs["b"].priority > decisions.jobs["a"].priority


def test_unlimited_job_keeps_its_time_limit():
    decision = decide(create_snapshot([create_running_job("1", limit_s=math.inf)], limit_w=100)).jobs["1"]
    assert (decision.cap_w, decision.time_limit_s) == (100, math.inf)


def test_only_the_head_of_a_long_queue_gets_decisions():
    jobs = [create_pending_job(str(index), limit_s=60 * (1 + index % 100)) for index in range(10_000)]
    assert set(decide(create_snapshot(jobs)).jobs) == {str(index) for index in range(0, 10_000, 100)}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"node_type": "other"}, "node_type of job 1"),
        ({"curve": JobCurve([1, 2], [1], [1])}, "curve of job 1"),
        ({"curve": JobCurve([1], [math.nan], [1])}, "slowdown of job 1"),
        ({"state": "running"}, "job 1 needs"),
    ],
)
def test_invalid_job_is_rejected(fields, message):
    with pytest.raises(ValueError, match=message):
        decide(create_snapshot([create_pending_job("1", **fields)]))


@pytest.mark.parametrize("seed", range(60))
def test_random_snapshot_is_safe_without_another_cycle_and_converges(seed):
    rng = np.random.default_rng(seed)
    times_s = np.r_[0, np.sort(rng.choice(np.arange(1, 100), 12, replace=False)) * 60.0]
    limit = StepPower(times_s, np.sort(rng.integers(600, 2000, 13))[::-1] if seed % 2 else rng.integers(600, 2000, 13))
    jobs = [create_running_job(f"r{index}", limit_s=60 * int(rng.integers(3, 60))) for index in range(6)]
    jobs += [
        create_pending_job(f"p{index}", int(rng.integers(1, 5)), 60 * int(rng.integers(1, 60))) for index in range(8)
    ]
    snapshot = Snapshot(NOW_S, jobs, {"node": 10}, limit, 2000)
    decisions = decide(snapshot)
    assert len(decisions.reservations) <= MAX_RESERVATIONS
    for time_s, limit_w in zip(NOW_S + times_s, limit.watts, strict=True):
        reserved_w = sum(entry.watts for entry in decisions.reservations if entry.start_s <= time_s < entry.end_s)
        assert 2000 - reserved_w <= limit_w
        running = [(job, decisions.jobs[job.id]) for job in jobs[:6]]
        assert sum(entry.licence_w for job, entry in running if job.start_s + entry.time_limit_s > time_s) <= limit_w
    snapshot = apply_decisions(snapshot, decisions)
    decisions = decide(snapshot)  # the greedy passes can improve on the first cycle once
    assert list_targets(decide(apply_decisions(snapshot, decisions))) == list_targets(decisions)
