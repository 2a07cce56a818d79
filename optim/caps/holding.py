"""Keeps a soft reservation for the most urgent waiting job, with a weight that grows with its wait."""

import numpy as np

from optim.caps.plan_state import BUCKET_COUNT, JobState, PlanState
from optim.caps.runtimes import estimate_remaining_work_s
from optim.caps.wait_queues import append_job, remove_job
from simcore.batch.admission import (
    compute_dynamic_w,
    compute_requirements,
    find_earliest_start_any_level_s,
    find_step_at,
    find_step_before,
    get_speed,
)
from simcore.batch.engine import reject_job
from simcore.batch.headroom import find_min_headroom_w
from simcore.batch.state import Engine, Job
from simcore.events import schedule_event
from simcore.jit import INFINITE_TIME, NONE, jit_kernel

_REQUEUE_LEAD_S = 86400.0  # a deferred job is enqueued this long before its earliest start
_OVERDUE_FACTOR = 2.0  # a job's weight is 1 after a wait of this many times (expected runtime + mean turnaround)
_WAIT_OFFSET, _RUNTIME_OFFSET = 3.0, 0.1  # the terms of a job's urgency, in mean turnarounds
_AGEING_ONSET = 35.0  # after a wait of this many mean turnarounds, urgency grows with the wait's fourth power
_BUCKET_SHIFT, _BUCKET_OFFSET = 50, 4 * 1023  # select a float64's exponent and its first two fraction bits


@jit_kernel
def enqueue_job(engine: Engine, plan: PlanState, index: int) -> None:
    """Add a job to its wait queue, or reject it if it can never fit.

    A job that the power limit alone delays by over `_REQUEUE_LEAD_S` is deferred, so that it blocks no runnable job.
    """
    job, job_state = engine.jobs[index], plan.job_states[index]
    job_state.earliest_start_s = find_earliest_start_any_level_s(engine, job)
    if job_state.earliest_start_s == INFINITE_TIME:
        reject_job(engine, job)
    elif job_state.earliest_start_s - _REQUEUE_LEAD_S > engine.now_s:
        schedule_event(plan.deferred, index, job_state.earliest_start_s - _REQUEUE_LEAD_S)
    else:
        append_job(plan, job, index)
        queues, watts = plan.pools[job.pool], compute_dynamic_w(engine, job, plan.frontiers[job.curve].min_power_level)
        queues.min_node_w = min(queues.min_node_w, watts / job.nodes)


@jit_kernel
def update_soft_reservation(engine: Engine, plan: PlanState) -> None:
    """Assign the reservation to the most urgent job. `can_overtake` estimates its start when that is needed."""
    reservation = plan.reservation
    _select_urgent_job(engine, plan)
    while reservation.job != NONE:
        job, job_state = engine.jobs[reservation.job], plan.job_states[reservation.job]
        if job_state.earliest_start_s < engine.now_s:
            job_state.earliest_start_s = find_earliest_start_any_level_s(engine, job)
        if job_state.earliest_start_s - _REQUEUE_LEAD_S <= engine.now_s:
            reservation.is_estimated = False
            return
        remove_job(plan, job, job_state)
        enqueue_job(engine, plan, reservation.job)
        _select_urgent_job(engine, plan)


@jit_kernel
def can_overtake(engine: Engine, plan: PlanState, index: int) -> bool:
    """Return whether starting a job now saves at least the weighted delay that it causes the reserved job."""
    reservation = plan.reservation
    if reservation.job == NONE or reservation.job == index:
        return True
    if not reservation.is_estimated:
        _estimate_start(engine, plan)
    end_s = engine.now_s + plan.job_states[index].padded_runtime_s
    return reservation.weight * (end_s - reservation.start_s) <= reservation.end_s - engine.now_s


@jit_kernel
def consume_spare_capacity(engine: Engine, plan: PlanState, job: Job, watts: float) -> bool:
    """Deduct a job's nodes and `watts` from the reservation's spare capacity, and return whether they fit."""
    reservation = plan.reservation
    nodes = job.nodes if job.pool == engine.jobs[reservation.job].pool else 0
    if nodes > reservation.spare_nodes or watts > reservation.spare_w:
        return False
    reservation.spare_nodes -= nodes
    reservation.spare_w -= watts
    return True


@jit_kernel
def _select_urgent_job(engine: Engine, plan: PlanState) -> None:
    """Select the most urgent job, and set its weight. Only queue heads are compared, as they are the oldest."""
    reservation = plan.reservation
    reservation.job, reservation.weight, max_urgency = NONE, 0.0, 0.0
    turnaround_s = 1 + plan.job_seconds / max(1, engine.arrived)
    for pool in range(engine.pool_count):
        size_index = 0
        while plan.pools[pool].nonempty_mask >> size_index:
            size_class, width_index = plan.pools[pool].size_classes[size_index], 0
            while size_class.nonempty_mask >> width_index:
                if size_class.nonempty_mask >> width_index & 1:
                    index = size_class.queues[width_index].first
                    job_state, waited_s = plan.job_states[index], engine.now_s - engine.jobs[index].submit_s
                    urgency = _compute_urgency(job_state, waited_s, turnaround_s)
                    if urgency > max_urgency:
                        reservation.job, max_urgency = index, urgency
                        reservation.weight = waited_s / (
                            _OVERDUE_FACTOR * (turnaround_s + job_state.expected_runtime_s)
                        )
                width_index += 1
            size_index += 1


@jit_kernel
def _compute_urgency(job_state: JobState, waited_s: float, turnaround_s: float) -> float:
    """Return a job's wait over its runtime, scaled by its width, because narrow jobs start without a reservation.

    A second term is the same for all jobs and dominates after a long wait, so that the oldest job is then selected.
    """
    slowdown = (waited_s + _WAIT_OFFSET * turnaround_s) / (
        job_state.expected_runtime_s + _RUNTIME_OFFSET * turnaround_s
    )
    return slowdown * job_state.width_share + (waited_s / (_AGEING_ONSET * turnaround_s)) ** 4


@jit_kernel
def _estimate_start(engine: Engine, plan: PlanState) -> None:
    reservation = plan.reservation
    head, reservation.is_estimated = engine.jobs[reservation.job], True
    earliest_start_s = max(engine.now_s, plan.job_states[reservation.job].earliest_start_s)
    watts, duration_s = compute_requirements(engine, head, plan.frontiers[head.curve].min_power_level, 0)
    headroom_w = find_min_headroom_w(
        engine.limit_tree,
        find_step_at(engine, earliest_start_s),
        find_step_before(engine, earliest_start_s + duration_s),
    )
    reservation.spare_nodes = engine.pools[head.pool].free - head.nodes
    reservation.spare_w = headroom_w - engine.reserved_w - watts
    reservation.start_s = earliest_start_s
    _fill_end_time_buckets(engine, plan, head.pool)
    for position in range(BUCKET_COUNT):
        bucket = plan.buckets[position]
        if bucket.until_s and (
            reservation.spare_nodes < 0 or reservation.spare_w < 0 or bucket.until_s <= reservation.start_s
        ):
            reservation.spare_nodes += bucket.nodes
            reservation.spare_w += bucket.watts
            reservation.start_s = max(reservation.start_s, bucket.until_s)
        bucket.nodes, bucket.watts, bucket.until_s = 0, 0.0, 0.0
    reservation.end_s = reservation.start_s + plan.job_states[reservation.job].expected_runtime_s


@jit_kernel
def _fill_end_time_buckets(engine: Engine, plan: PlanState, pool: int) -> None:
    """Bucket the running jobs' nodes and power by expected remaining time, with a resolution of about 20%."""
    for slot in range(engine.running_count):
        job, job_state = engine.jobs[engine.running[slot]], plan.job_states[engine.running[slot]]
        rate = get_speed(engine, job, job.level)
        done_s = job.done_s + max(0.0, engine.now_s - job.since_s) * rate
        time_left_s = max(0.0, estimate_remaining_work_s(job, job_state, done_s)) / rate
        position = int(np.float64(1 + time_left_s).view(np.int64) >> _BUCKET_SHIFT) - _BUCKET_OFFSET
        bucket = plan.buckets[min(position, BUCKET_COUNT - 1)]
        bucket.nodes += job.nodes if job.pool == pool else 0
        bucket.watts += job.reserved_w
        bucket.until_s = max(bucket.until_s, engine.now_s + time_left_s)
