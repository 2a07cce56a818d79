"""The compiled event loop of Slurm and the controller.

Cycles and backfill passes fall on multiples of their intervals. Those that follow no event are skipped.
"""

import math

from joulery_values.units import DAY_S
from optim.control.cycle import run_cycle
from optim.control.deferral import plan_begin_times, record_finished_job
from optim.control.pending import add_pending_job
from optim.control.ranked_list import insert_job, remove_job
from optim.control.running_caps import compute_licence_w
from optim.control.slurm_model import (
    SAMPLE_CAPACITY,
    SlurmJob,
    SlurmState,
    dequeue_job,
    run_backfill,
    run_main_scheduler,
)
from optim.control.state import ControlState, CostStep, JobRecord
from simcore.jit import INFINITE_TIME, jit_entry_point, jit_kernel

# Even with no event, time limits move into reservations, which can change a pending job's cap or planned start.
_MAX_BUSY_SKIP_S = 900.0


@jit_entry_point
def run_closed_loop(
    memory: list[ControlState],
    slurm_memory: list[SlurmState],
    jobs: list[JobRecord],
    slurm_jobs: list[SlurmJob],
    costs: list[CostStep],
) -> bool:
    """Simulate until the sample buffer is full, and return whether events remain."""
    state, slurm = memory[0], slurm_memory[0]
    slurm.sample_count = 0
    while slurm.sample_count < SAMPLE_CAPACITY:
        event_s = INFINITE_TIME
        if slurm.queue.count or state.deferred_count or state.running_count or slurm.arrived_count < len(jobs):
            event_s = state.step_s[slurm.next_step]
        if slurm.arrived_count < len(jobs):
            event_s = min(event_s, jobs[slurm.arrived_count].submit_s)
        if state.deferred_count:
            event_s = min(event_s, slurm.next_begin_s)
        for slot in range(state.running_count):
            event_s = min(event_s, slurm_jobs[state.running[slot]].end_s)
        if event_s == INFINITE_TIME and slurm.next_backfill_s == INFINITE_TIME and _is_cycle_skipped(state, slurm):
            return False
        state.now_s = min(event_s, slurm.next_cycle_s, slurm.next_backfill_s)
        if event_s == state.now_s:
            _process_events(state, slurm, jobs, slurm_jobs)
            _request_passes(slurm, state.now_s)
        _run_passes(state, slurm, jobs, slurm_jobs, costs, event_s == state.now_s)
        sample = slurm.samples[slurm.sample_count]
        sample.time_s, sample.power_w = state.now_s, slurm.power_w
        slurm.sample_count += 1
    return True


@jit_kernel
def _is_cycle_skipped(state: ControlState, slurm: SlurmState) -> bool:
    return slurm.next_cycle_s > state.now_s + 1.5 * slurm.interval_s


@jit_kernel
def _run_passes(
    state: ControlState,
    slurm: SlurmState,
    jobs: list[JobRecord],
    slurm_jobs: list[SlurmJob],
    costs: list[CostStep],
    has_event: bool,
) -> None:
    has_changed = False
    if slurm.next_cycle_s <= state.now_s:
        has_changed = _run_controller(state, slurm, jobs, slurm_jobs)
        _apply_begin_times(state, slurm, jobs, slurm_jobs)  # removes the jobs that have started
        plan_begin_times(state, jobs, costs)
        has_changed |= _apply_begin_times(state, slurm, jobs, slurm_jobs)
        max_skip_s = _MAX_BUSY_SKIP_S if state.running_count and slurm.queue.count else DAY_S
        wake_s = min(state.next_overdue_s, state.now_s + max(max_skip_s, 2 * slurm.interval_s))
        if state.deferred_count:
            wake_s = min(wake_s, (state.now_s // state.slot_s + 1) * state.slot_s - 1e-3)
        slurm.next_cycle_s = _round_up_time(wake_s + 1e-3, slurm.interval_s)
        slurm.next_backfill_s = min(slurm.next_backfill_s, _round_up_time(state.now_s, slurm.backfill_interval_s))
        has_event = True
    if has_event and run_main_scheduler(state, slurm, jobs, slurm_jobs):
        has_changed = True
    if slurm.next_backfill_s <= state.now_s:
        slurm.next_backfill_s = INFINITE_TIME
        if run_backfill(state, slurm, jobs, slurm_jobs):
            has_changed = True
    if has_changed:
        _request_passes(slurm, state.now_s + 1e-3)


@jit_kernel
def _round_up_time(time_s: float, interval_s: float) -> float:
    return max(time_s, math.ceil(time_s / interval_s) * interval_s)


@jit_kernel
def _request_passes(slurm: SlurmState, time_s: float) -> None:
    slurm.next_cycle_s = min(slurm.next_cycle_s, _round_up_time(time_s, slurm.interval_s))
    slurm.next_backfill_s = min(slurm.next_backfill_s, _round_up_time(time_s, slurm.backfill_interval_s))


@jit_kernel
def _process_events(state: ControlState, slurm: SlurmState, jobs: list[JobRecord], slurm_jobs: list[SlurmJob]) -> None:
    while state.step_s[slurm.next_step] <= state.now_s:
        slurm.next_step += 1
    running_count = 0
    for slot in range(state.running_count):
        index = state.running[slot]
        job, slurm_job = jobs[index], slurm_jobs[index]
        if slurm_job.end_s > state.now_s:
            state.running[running_count] = index
            running_count += 1
        else:
            _integrate_job(job, slurm_job, state.now_s)
            record_finished_job(state, job)
            slurm.free_nodes[job.pool] += job.nodes
            slurm.used_w -= slurm_job.licence_w
            slurm.power_w -= job.power_w[slurm_job.level]
    state.running_count = running_count
    while slurm.arrived_count < len(jobs) and jobs[slurm.arrived_count].submit_s <= state.now_s:
        job = jobs[slurm.arrived_count]
        job.is_new, job.begin_s = True, job.submit_s + min(state.max_delay_s, 2 * slurm.interval_s)
        job.max_begin_s = job.submit_s + state.max_delay_s
        state.deferred[state.deferred_count] = slurm.arrived_count
        state.deferred_count += 1
        slurm.next_begin_s = min(slurm.next_begin_s, job.begin_s)
        slurm.arrived_count += 1
    if slurm.next_begin_s <= state.now_s:
        _apply_begin_times(state, slurm, jobs, slurm_jobs)


@jit_kernel
def _apply_begin_times(
    state: ControlState, slurm: SlurmState, jobs: list[JobRecord], slurm_jobs: list[SlurmJob]
) -> bool:
    """Queue the jobs whose begin time has come, dequeue those deferred again, and return whether there were any."""
    count, slurm.next_begin_s = 0, INFINITE_TIME
    has_released = has_deferred = False
    for slot in range(state.deferred_count):
        index = state.deferred[slot]
        job, slurm_job = jobs[index], slurm_jobs[index]
        if job.begin_s > state.now_s:
            slurm.next_begin_s = min(slurm.next_begin_s, job.begin_s)
            has_deferred |= slurm_job.is_eligible
            slurm_job.is_eligible = False
            dequeue_job(state, slurm, job, index)
        elif not slurm_job.is_eligible:
            job.submit_s, slurm_job.is_eligible, has_released = job.begin_s, True, True
            insert_job(slurm.queue, index, max(0, slurm_job.priority), float(index))
            slurm.eligible[slurm.eligible_count] = index
            slurm.eligible_count += 1
        state.deferred[count] = index
        count += job.max_begin_s > state.now_s and not slurm_job.is_started
    state.deferred_count = count
    return has_released or has_deferred


@jit_kernel
def _run_controller(state: ControlState, slurm: SlurmState, jobs: list[JobRecord], slurm_jobs: list[SlurmJob]) -> bool:
    """Run a cycle and apply its decisions. Return whether a job changed."""
    _update_pending_list(state, slurm, jobs)
    run_cycle(state, jobs)
    slurm.cycle_count += 1
    has_changed = False
    for slot in range(state.running_count):
        job, slurm_job = jobs[state.running[slot]], slurm_jobs[state.running[slot]]
        if job.level != slurm_job.level:
            _integrate_job(job, slurm_job, state.now_s)
            slurm.power_w += job.power_w[job.level] - job.power_w[slurm_job.level]
            slurm_job.end_s = state.now_s + max(1e-6, slurm_job.runtime_s - job.done_s) * job.slowdown[job.level]
        slurm.used_w += compute_licence_w(job, job.level) - slurm_job.licence_w
        has_changed |= _apply_decision(job, slurm_job)
    for slot in range(state.head_count):
        index = state.head[slot]
        job, slurm_job = jobs[index], slurm_jobs[index]
        if job.priority != slurm_job.priority and remove_job(slurm.queue, index):
            insert_job(slurm.queue, index, max(0, job.priority), float(index))
        has_changed |= _apply_decision(job, slurm_job)
    return has_changed


@jit_kernel
def _apply_decision(job: JobRecord, slurm_job: SlurmJob) -> bool:
    previous = slurm_job.level, slurm_job.licence_w, slurm_job.priority
    slurm_job.level, slurm_job.priority = job.level, job.priority
    slurm_job.licence_w = compute_licence_w(job, job.level)
    return previous != (slurm_job.level, slurm_job.licence_w, slurm_job.priority)


@jit_kernel
def _update_pending_list(state: ControlState, slurm: SlurmState, jobs: list[JobRecord]) -> None:
    """Add the jobs that have become eligible to `state.pending`, if they are still queued."""
    for slot in range(slurm.eligible_count):
        index = slurm.eligible[slot]
        if slurm.queue.entries[index].is_listed and not state.pending.entries[index].is_listed:
            add_pending_job(state, jobs, index)
    slurm.eligible_count = 0


@jit_kernel
def _integrate_job(job: JobRecord, slurm_job: SlurmJob, now_s: float) -> None:
    elapsed_s, slurm_job.updated_s = now_s - slurm_job.updated_s, now_s
    job.done_s += elapsed_s / job.slowdown[slurm_job.level]
    slurm_job.energy_j += elapsed_s * job.power_w[slurm_job.level]
    slurm_job.level_s[slurm_job.level] += elapsed_s
