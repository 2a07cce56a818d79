"""Keeps the pending jobs in order of priority, and of the time at which they are overdue."""

import math

from optim.caps.runtimes import predict_runtime_s
from optim.control.problem import MAX_PRIORITY
from optim.control.ranked_list import insert_job, remove_job
from optim.control.state import ControlState, JobRecord
from simcore.events import cancel_event, peek_time_s, pop_event, schedule_event
from simcore.jit import INFINITE_TIME, jit_kernel

_PRIORITIES_PER_DOUBLING = 64
_OVERDUE_RUNTIME_FACTOR = 2.0


@jit_kernel
def add_pending_job(state: ControlState, jobs: list[JobRecord], index: int) -> None:
    """Rank a job by its nodes x expected runtime, and list it as pending.

    A priority that Slurm already has is kept, so that a new runtime estimate causes no call. With deferral the
    widest job is first, because narrow jobs would otherwise delay it beyond the hours for which it was planned.
    """
    job = jobs[index]
    expected_s = predict_runtime_s(state, job, job)
    job.overdue_s = job.submit_s + state.overdue_after_s + _OVERDUE_RUNTIME_FACTOR * expected_s
    job.size_priority = MAX_PRIORITY - 1 - int(_PRIORITIES_PER_DOUBLING * math.log2(1 + job.nodes * expected_s))
    if state.max_delay_s:
        job.size_priority = 1 + int(_PRIORITIES_PER_DOUBLING * math.log2(1 + job.nodes))
    if 0 < job.priority < MAX_PRIORITY:
        job.size_priority = job.priority
    insert_job(state.pending, index, max(0, job.size_priority), 0.0)
    schedule_event(state.not_overdue, index, get_overdue_s(job))
    _count_job(state, job, 1)


@jit_kernel
def remove_pending_job(state: ControlState, job: JobRecord, index: int) -> None:
    """Remove a job from every list, if it is pending."""
    if remove_job(state.pending, index):
        cancel_event(state.not_overdue, index)
        remove_job(state.overdue, index)
        _count_job(state, job, -1)


@jit_kernel
def set_pending_priority(state: ControlState, job: JobRecord, priority: int) -> None:
    """Set the priority of a pending job. Its position in `state.pending` depends only on `size_priority`."""
    _count_job(state, job, -1)
    job.priority = priority
    _count_job(state, job, 1)


@jit_kernel
def update_overdue_lists(state: ControlState, jobs: list[JobRecord]) -> None:
    """Move the jobs that have become overdue to `state.overdue`, and set `state.next_overdue_s`."""
    while peek_time_s(state.not_overdue) <= state.now_s:
        index = pop_event(state.not_overdue)
        insert_job(state.overdue, index, jobs[index].pool, get_overdue_s(jobs[index]))
    state.next_overdue_s = peek_time_s(state.not_overdue)


@jit_kernel
def get_overdue_s(job: JobRecord) -> float:
    """Return the time from which a job is overdue. One that has the top priority precedes all others."""
    return -INFINITE_TIME if job.priority == MAX_PRIORITY else job.overdue_s


@jit_kernel
def _count_job(state: ControlState, job: JobRecord, change: int) -> None:
    pool = state.pools[job.pool]
    pool.pending_count += change
    pool.top_count += change if job.priority == MAX_PRIORITY else 0
