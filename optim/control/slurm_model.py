"""What Slurm does between cycles: its main scheduler, and its backfill scheduler with `bf_licenses`."""

from typing import Annotated

import numpy as np

from joulery_values.units import DAY_S
from optim.control.pending import remove_pending_job
from optim.control.ranked_list import END, RankedList, remove_job
from optim.control.reservations import compute_allowed_w
from optim.control.state import NODE_TOLERANCE, ControlState, JobRecord
from simcore.batch.state import MAX_JOBS, MAX_LEVELS, MAX_POOLS
from simcore.jit import INFINITE_TIME, NONE, jit_kernel

BACKFILL_DEPTH = 500  # Slurm's default `bf_max_job_test`
SAMPLE_CAPACITY = 1 << 14
_BACKFILL_WINDOW_S = 7 * DAY_S  # the `bf_window` of the controller's setup


class SlurmJob:
    """What Slurm and the hardware know of a job, beyond its `JobRecord`."""

    runtime_s: float  # at the highest cap
    licence_w: float
    priority: int
    level: int  # the level that is in effect
    is_eligible: bool
    is_started: bool
    updated_s: float  # `JobRecord.done_s` and the integrals below are up to date at this time
    end_s: float
    energy_j: float  # above idle
    level_s: Annotated[list[float], MAX_LEVELS]  # the time at each level


class Segment:
    """The capacity that is free from `start_s` until the next segment, in the backfill scheduler's plan."""

    start_s: float
    free_w: float
    free_nodes: Annotated[list[float], MAX_POOLS]


class PowerSample:
    """The jobs' power above idle from `time_s` on."""

    time_s: float
    power_w: float


class SlurmState:
    """The scheduler's state, and the event times of the closed loop."""

    interval_s: float
    backfill_interval_s: float
    next_cycle_s: float
    next_backfill_s: float
    next_begin_s: float  # the earliest begin time of a deferred job
    next_step: int
    used_w: float
    power_w: float
    arrived_count: int
    eligible_count: int
    segment_count: int
    sample_count: int
    cycle_count: np.int64
    free_nodes: Annotated[list[float], MAX_POOLS]
    samples: Annotated[list[PowerSample], SAMPLE_CAPACITY]
    eligible: Annotated[list[int], MAX_JOBS]  # the jobs that have become eligible since the last cycle
    queue: RankedList  # the pending jobs, by descending priority and then by submission
    segments: Annotated[list[Segment], MAX_JOBS + 4 * BACKFILL_DEPTH]


@jit_kernel
def run_main_scheduler(
    state: ControlState, slurm: SlurmState, jobs: list[JobRecord], slurm_jobs: list[SlurmJob]
) -> bool:
    """Start jobs in order, and return whether any did. A lack of nodes blocks a pool, and one of licences all pools."""
    blocked_mask, has_started, index = 0, False, END
    for _ in range(min(slurm.queue.count, BACKFILL_DEPTH)):
        index = slurm.queue.entries[index].next
        job = jobs[index]
        if blocked_mask >> job.pool & 1:
            continue
        if not _has_licences(state, slurm, job, slurm_jobs[index]):
            break
        if _has_nodes(slurm, job):
            _start_job(state, slurm, job, slurm_jobs[index], index)
            has_started = True
        else:
            blocked_mask |= 1 << job.pool
    return has_started


@jit_kernel
def run_backfill(state: ControlState, slurm: SlurmState, jobs: list[JobRecord], slurm_jobs: list[SlurmJob]) -> bool:
    """Plan each job at its earliest start by time limits, start those planned for now, and return whether any did.

    A start must also pass the licence test, which counts every running job, even one that ends before a reservation.
    """
    entries, last, index = slurm.queue.entries, END, END
    for _ in range(min(slurm.queue.count, BACKFILL_DEPTH)):
        index = entries[index].next
        if _can_start(state, slurm, jobs[index], slurm_jobs[index]):
            last = index
    if last != END:
        _build_segments(state, slurm, jobs, slurm_jobs)
    index, has_started = END, False
    while index != last:
        index = entries[index].next
        job, slurm_job = jobs[index], slurm_jobs[index]
        segment = _find_earliest_segment(slurm, job, slurm_job.licence_w, state.now_s + _BACKFILL_WINDOW_S)
        if segment != NONE:
            start_s = slurm.segments[segment].start_s
            _occupy_segments(slurm, start_s, start_s + job.time_limit_s, job.pool, job.nodes, slurm_job.licence_w)
            # The plan only fills up, so the jobs behind the last one that still fits now need not be planned.
            while last != index and not _fits_now(state, slurm, jobs[last], slurm_jobs[last]):
                last = entries[last].previous
        if segment == 0 and _can_start(state, slurm, job, slurm_job):
            _start_job(state, slurm, job, slurm_job, index)
            has_started = True
    return has_started


@jit_kernel
def _fits_now(state: ControlState, slurm: SlurmState, job: JobRecord, slurm_job: SlurmJob) -> bool:
    return (
        _can_start(state, slurm, job, slurm_job)
        and _find_earliest_segment(slurm, job, slurm_job.licence_w, state.now_s) == 0
    )


@jit_kernel
def _has_nodes(slurm: SlurmState, job: JobRecord) -> bool:
    return job.nodes <= slurm.free_nodes[job.pool] + NODE_TOLERANCE


@jit_kernel
def _has_licences(state: ControlState, slurm: SlurmState, job: JobRecord, slurm_job: SlurmJob) -> bool:
    return slurm.used_w + slurm_job.licence_w <= compute_allowed_w(state, job.time_limit_s)


@jit_kernel
def _can_start(state: ControlState, slurm: SlurmState, job: JobRecord, slurm_job: SlurmJob) -> bool:
    return _has_nodes(slurm, job) and _has_licences(state, slurm, job, slurm_job)


@jit_kernel
def _start_job(state: ControlState, slurm: SlurmState, job: JobRecord, slurm_job: SlurmJob, index: int) -> None:
    dequeue_job(state, slurm, job, index)
    job.start_s = slurm_job.updated_s = state.now_s
    slurm_job.is_started, slurm_job.end_s = True, state.now_s + slurm_job.runtime_s * job.slowdown[job.level]
    slurm.free_nodes[job.pool] -= job.nodes
    slurm.used_w += slurm_job.licence_w
    slurm.power_w += job.power_w[job.level]
    state.running[state.running_count] = index
    state.running_count += 1


@jit_kernel
def dequeue_job(state: ControlState, slurm: SlurmState, job: JobRecord, index: int) -> None:
    """Remove a job that starts or is deferred from Slurm's queue and from the controller's lists."""
    remove_job(slurm.queue, index)
    remove_pending_job(state, job, index)


@jit_kernel
def _build_segments(state: ControlState, slurm: SlurmState, jobs: list[JobRecord], slurm_jobs: list[SlurmJob]) -> None:
    first = slurm.segments[0]
    first.start_s, first.free_w = state.now_s, state.total_w
    for pool in range(MAX_POOLS):
        first.free_nodes[pool] = state.pools[pool].nodes
    slurm.segments[1].start_s, slurm.segment_count = INFINITE_TIME, 1
    for slot in range(state.running_count):
        job, licence_w = jobs[state.running[slot]], slurm_jobs[state.running[slot]].licence_w
        _occupy_segments(slurm, state.now_s, job.start_s + job.time_limit_s, job.pool, job.nodes, licence_w)
    for index in range(state.reservation_count):
        reservation = state.reservations[index]
        _occupy_segments(slurm, reservation.start_s, reservation.end_s, 0, 0.0, reservation.watts)


@jit_kernel
def _find_earliest_segment(slurm: SlurmState, job: JobRecord, licence_w: float, until_s: float) -> int:
    """Return the first segment up to `until_s` from which the job fits until its time limit, or NONE."""
    first = 0
    for index in range(slurm.segment_count):
        segment = slurm.segments[index]
        if segment.free_w < licence_w or segment.free_nodes[job.pool] + NODE_TOLERANCE < job.nodes:
            first = index + 1
            if slurm.segments[first].start_s > until_s:
                break
        elif slurm.segments[index + 1].start_s >= slurm.segments[first].start_s + job.time_limit_s:
            return first
    return NONE


@jit_kernel
def _occupy_segments(slurm: SlurmState, start_s: float, end_s: float, pool: int, nodes: float, watts: float) -> None:
    first = _split_segment(slurm, start_s)
    for index in range(first, _split_segment(slurm, end_s)):
        slurm.segments[index].free_w -= watts
        slurm.segments[index].free_nodes[pool] -= nodes


@jit_kernel
def _split_segment(slurm: SlurmState, time_s: float) -> int:
    """Return the index of the segment that starts at `time_s`, inserting it if needed. A past time means now."""
    index = 0
    while slurm.segments[index].start_s < time_s:
        index += 1
    if index and slurm.segments[index].start_s > time_s:
        slurm.segment_count += 1
        for position in range(slurm.segment_count, index - 1, -1):
            slurm.segments[position] = slurm.segments[position - 1]
        slurm.segments[index].start_s = time_s
    return index
