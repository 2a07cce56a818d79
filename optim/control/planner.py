"""Converts a snapshot to records, runs the compiled cycle on them, and converts its output to decisions."""

import bisect
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from optim.control import state as records
from optim.control.cycle import run_cycle
from optim.control.deferral import load_cost_signal, plan_begin_times, record_finished_job
from optim.control.pending import add_pending_job
from optim.control.problem import (
    MAX_PRIORITY,
    ControlSettings,
    Decisions,
    FinishedJob,
    Job,
    JobDecision,
    Reservation,
    Snapshot,
)
from optim.control.state import ControlState, CostStep, JobRecord, create_job_records, create_state
from simcore.arrays import Floats
from simcore.batch.state import MAX_JOBS, MAX_LEVELS
from simcore.jit import jit_entry_point

_UNLIMITED_S = 365 * 86400.0  # Slurm schedules a job with no time limit as if it had this one
_REASONS = {
    records.UNCHANGED: "its predicted power at its current cap",
    records.PREFERRED: "the cap with the best balance of runtime and energy",
    records.OVER_LIMIT: "the running jobs exceed the present limit or a coming one",
    records.MAKES_ROOM: "a lower cap frees the watts for a pending job",
    records.HAS_HEADROOM: "the limit has headroom for a higher cap",
    records.FITS_NOW: "at this cap it fits the free watts until its time limit",
    records.FITS_LIMIT: "its preferred cap would exceed the limit before its time limit",
    records.CANNOT_FIT: "it cannot start under the present limit at any cap",
}


def decide(snapshot: Snapshot, settings: ControlSettings | None = None) -> Decisions:
    """Return the target state of Slurm. The function has no state and no side effects.

    Args:
        snapshot: The jobs, the nodes and the limit.
        settings: None selects the defaults.

    Raises:
        ValueError: If a job's curve, size, times or node type are invalid, or the snapshot is too large.
    """
    settings = settings or ControlSettings()
    started = sorted((job for job in snapshot.jobs if job.state != "pending"), key=lambda job: (job.start_s, job.id))
    jobs = [*started, *(job for job in snapshot.jobs if job.state == "pending" and job.is_eligible)]
    eligible_count = len(jobs)
    jobs += [job for job in snapshot.jobs if _is_deferrable(job, snapshot.now_s) and not job.is_eligible]
    deferrable = [index for index, job in enumerate(jobs) if _is_deferrable(job, snapshot.now_s)]
    deferrable.sort(key=lambda index: jobs[index].max_begin_s)
    # Rounding removes the jitter of the sum, which would move a reservation between cycles.
    step_s = np.r_[snapshot.now_s, (snapshot.now_s + snapshot.limit.times_s[1:]).round(3)]
    node_counts = list(snapshot.node_counts.values())
    memory = create_state(settings, node_counts, snapshot.licence_total_w, step_s, snapshot.limit.watts)
    state, table = memory[0], _build_job_records(snapshot, jobs, settings)
    state["now_s"], state["running_count"] = snapshot.now_s, len(started)
    state["running"][: len(started)] = np.arange(len(started))
    state["deferred_count"], state["deferred"][: len(deferrable)] = len(deferrable), deferrable
    _rank_jobs(memory, table, eligible_count, len(jobs))
    _run_cycle(memory, table, load_cost_signal(state, snapshot.cost_signal))
    begin_times_s = {
        jobs[index].id: begin_s
        for index, begin_s in zip(deferrable, table["begin_s"][deferrable].tolist(), strict=True)
        if max(begin_s, snapshot.now_s) != max(jobs[index].begin_s, snapshot.now_s) or jobs[index].is_new
    }
    # After `max_delay_s` has been lowered, a begin time may be later than it allows.
    begin_times_s |= {
        job.id: snapshot.now_s
        for job in snapshot.jobs
        if job.state == "pending" and 0 < job.max_begin_s <= snapshot.now_s < job.begin_s
    }

    licences_w = [_get_licence_w(record) for record in table[: len(started)]]
    limit_w = int(state["limit_w"][state["step"]])
    suspended = _select_suspended_jobs(started, licences_w, limit_w) if settings.suspend else set()
    planned_w = sum(watts for index, watts in enumerate(licences_w) if index not in suspended)
    indices = [*range(len(started)), *state["head"][: state["head_count"]].tolist()]
    decisions = {jobs[index].id: _build_decision(jobs[index], table[index], index in suspended) for index in indices}
    return Decisions(decisions, _build_reservations(state), planned_w, max(0, planned_w - limit_w), begin_times_s)


@jit_entry_point
def _rank_jobs(memory: list[ControlState], jobs: list[JobRecord], eligible_count: int, job_count: int) -> None:
    """Learn from the finished jobs, which follow the first `job_count` records, and rank the eligible ones."""
    state = memory[0]
    for index in range(job_count, len(jobs)):
        record_finished_job(state, jobs[index])
    for index in range(state.running_count, eligible_count):
        add_pending_job(state, jobs, index)


@jit_entry_point
def _run_cycle(memory: list[ControlState], jobs: list[JobRecord], costs: list[CostStep]) -> None:
    run_cycle(memory[0], jobs)
    plan_begin_times(memory[0], jobs, costs)


def _build_job_records(snapshot: Snapshot, jobs: Sequence[Job], settings: ControlSettings) -> Any:
    """Return a record for each of `jobs`, followed by one for each finished job."""
    pools = {name: index for index, name in enumerate(snapshot.node_counts)}
    finished = [job for job in snapshot.finished if job.requested_limit_s > 0 and 0 <= job.runtime_s < math.inf]
    all_jobs: list[Job | FinishedJob] = [*jobs, *finished]
    if len(all_jobs) > MAX_JOBS:
        raise ValueError(f"the snapshot has {len(all_jobs):,} jobs, but must have at most {MAX_JOBS:,}")
    for job in jobs:
        _check_job(job, pools)
    padding = [[1.0]] * len(finished)
    power_w = _stack_rows([job.curve.watts for job in jobs] + padding)
    slowdown = _stack_rows([job.curve.slowdown for job in jobs] + padding)
    if (is_invalid := ~(np.isfinite(power_w + slowdown) & (slowdown > 0)).all(axis=1)).any():
        job = jobs[int(is_invalid.argmax())]
        raise ValueError(f"watts and slowdown of job {job.id} must be finite, and slowdown above 0; got {job.curve}")
    table = create_job_records(power_w.clip(0), slowdown.clip(1), settings.energy_weight)
    table["limit_s"] = np.minimum([job.requested_limit_s for job in all_jobs], _UNLIMITED_S)
    table["user"] = _factorize_keys(job.user for job in all_jobs)
    table["runtime_group"] = _factorize_keys((job.user, job.name, job.nodes, job.requested_limit_s) for job in all_jobs)
    table["done_s"][len(jobs) :] = np.minimum([job.runtime_s for job in finished], table["limit_s"][len(jobs) :])
    active = table[: len(jobs)]
    table["nodes"] = [job.nodes for job in all_jobs]
    for field in ("submit_s", "start_s", "priority", "begin_s", "max_begin_s", "is_new"):
        active[field] = [getattr(job, field) for job in jobs]
    active["pool"], active["level"] = [pools[job.node_type] for job in jobs], [_find_level(job) for job in jobs]
    active["time_limit_s"] = np.minimum([job.time_limit_s or job.requested_limit_s for job in jobs], _UNLIMITED_S)
    return table


def _is_deferrable(job: Job, now_s: float) -> bool:
    return job.state == "pending" and job.max_begin_s > now_s


def _check_job(job: Job, pools: dict[str, int]) -> None:
    cap_w, watts, slowdown = job.curve
    if not (1 <= len(cap_w) == len(watts) == len(slowdown) <= MAX_LEVELS):
        raise ValueError(f"the curve of job {job.id} must have columns of one length, 1 to {MAX_LEVELS}: {job.curve}")
    if job.node_type not in pools:
        raise ValueError(f"node_type of job {job.id} is {job.node_type!r}, which is not among {list(pools)}")
    time_s = job.submit_s if job.state == "pending" else job.start_s
    if not (0 < job.nodes < math.inf and job.requested_limit_s > 0 and math.isfinite(time_s)):
        raise ValueError(
            f"job {job.id} needs nodes and requested_limit_s above 0, and a finite submit_s (start_s once started); "
            f"got {job.nodes:g}, {job.requested_limit_s:g} and {time_s:g}"
        )


def _stack_rows(rows: Sequence[Sequence[float]]) -> Floats:
    """Stack rows of different lengths, repeating the last value of the shorter ones."""
    width = max(map(len, rows), default=1)
    padded = [row if len(row) == width else [*row, *[row[-1]] * (width - len(row))] for row in rows]
    return np.array(padded, float).reshape(-1, width)


def _factorize_keys(keys: Iterable[Hashable]) -> list[int]:
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(key, len(numbers)) for key in keys]


def _find_level(job: Job) -> int:
    """Return the lowest level whose cap is at least the job's, allowing for its rounding to whole watts."""
    last_level = len(job.curve.cap_w) - 1
    return last_level if job.cap_w is None else min(bisect.bisect_right(job.curve.cap_w, job.cap_w - 1), last_level)


def _get_licence_w(record: Any) -> int:
    return max(1, math.ceil(record["power_w"][record["level"]]))


def _select_suspended_jobs(started: Sequence[Job], licences_w: Sequence[int], limit_w: int) -> set[int]:
    """Keep as many jobs as fit `limit_w`, running before suspended and oldest first. Return the others' indices."""
    suspended = set()
    for index in sorted(range(len(started)), key=lambda index: started[index].state == "suspended"):
        if licences_w[index] <= limit_w:
            limit_w -= licences_w[index]
        else:
            suspended.add(index)
    return suspended


def _build_decision(job: Job, record: Any, is_suspended: bool) -> JobDecision:
    priority, reason = int(record["priority"]) if job.state == "pending" else 0, _REASONS[record["reason"]]
    if is_suspended:
        reason = "the lowest caps still exceed the limit"
    elif job.state == "suspended":
        reason = "it no longer needs to be suspended"
    elif priority:
        reason = f"{'overdue' if priority == MAX_PRIORITY else 'ordered by nodes x expected runtime'}; {reason}"
    time_limit_s = job.time_limit_s or job.requested_limit_s
    return JobDecision(
        licence_w=_get_licence_w(record),
        cap_w=float(job.curve.cap_w[min(record["level"], len(job.curve.cap_w) - 1)]),
        time_limit_s=time_limit_s if time_limit_s >= _UNLIMITED_S else float(record["time_limit_s"]),
        priority=priority,
        is_suspended=is_suspended,
        reason=reason,
    )


def _build_reservations(state: Any) -> list[Reservation]:
    reservations, available_w = [], int(state["total_w"])
    for start_s, end_s, watts in state["reservations"][: state["reservation_count"]].tolist():
        available_w -= int(watts)
        period = "now" if start_s <= state["now_s"] else "in a coming dip"
        reservations.append(Reservation(start_s, end_s, int(watts), f"the limit leaves jobs {available_w} W {period}"))
    return reservations
