"""Selects the begin time of each new job, at which its expected energy cost plus the cost of its delay is lowest.

The running, pending and deferred jobs are entered in a table of time slots as divisible work: each takes what is free,
up to its own size, until its expected runtime is used up. A new job that begins in a full slot thus pays the cost of
the later slots in which its work would be done.
"""

from typing import Any

import numpy as np

from joulery_values.units import DAY_S
from optim.caps.runtimes import predict_runtime_s, record_runtime
from optim.control.problem import MAX_PRIORITY
from optim.control.ranked_list import END, get_first_job
from optim.control.state import ControlState, CostStep, JobRecord
from optim.cost_signal import CostSignal
from simcore.batch.state import MAX_POOLS
from simcore.jit import INFINITE_TIME, build_dtype, jit_kernel

_WORK_DECAY = 0.999
# A delay of one hour costs this fraction of the mean job's energy at the mean cost.
_DELAY_COST_PER_HOUR = 0.001
_ARRIVAL_FRACTION = 0.15  # of the nodes of a future slot, left for jobs that have not been submitted yet
_LARGE_JOB_FACTOR = 3.0  # jobs above this multiple of the mean node-seconds are planned first
# Much of a short job's expected energy is in the rare case that it runs long, so half is costed over this duration.
_LONG_RUNTIME_S = 10800.0


def load_cost_signal(state: Any, signal: CostSignal | None) -> Any:
    """Write the shape of `signal` to `state`, and return its rows as one array of `CostStep`."""
    if signal is None:
        return np.zeros(0, build_dtype(CostStep))
    steps = np.zeros(signal.cost.shape, build_dtype(CostStep))
    steps["issued_s"], steps["cost"] = signal.issued_s[:, None], signal.cost
    steps["soft_limit_w"] = np.inf if signal.soft_limit_w is None else signal.soft_limit_w
    state["cost_step_s"], state["cost_step_count"] = signal.step_s, steps.shape[1]
    state["excess_cost"] = signal.excess_cost
    return steps.ravel()


@jit_kernel
def record_finished_job(state: ControlState, job: JobRecord) -> None:
    """Add a finished job to the runtime statistics, and to the mean node-seconds of a job."""
    record_runtime(state, job, job)
    state.work_stats.weight = _WORK_DECAY * state.work_stats.weight + 1
    state.work_stats.total = _WORK_DECAY * state.work_stats.total + job.nodes * job.done_s


@jit_kernel
def plan_begin_times(state: ControlState, jobs: list[JobRecord], costs: list[CostStep]) -> None:
    """Set `begin_s` of jobs in `state.deferred` to now, or to the start of a slot up to their `max_begin_s`.

    The first cycle in each slot plans all of them, large jobs first. Other cycles plan only the new ones.
    """
    is_replanning, has_new_jobs = state.now_s % state.slot_s < state.interval_s, False
    for position in range(state.deferred_count):
        job = jobs[state.deferred[position]]
        job.is_new |= is_replanning
        has_new_jobs |= job.is_new
    if not has_new_jobs:
        return
    _build_slots(state, costs)
    if state.slot_count:
        _enter_fixed_jobs(state, jobs)
    _plan_new_jobs(state, jobs, _LARGE_JOB_FACTOR * state.work_stats.total / max(1.0, state.work_stats.weight))
    _plan_new_jobs(state, jobs, 0.0)


@jit_kernel
def _plan_new_jobs(state: ControlState, jobs: list[JobRecord], min_work: float) -> None:
    """Plan the new jobs with at least `min_work` expected node-seconds, by submission."""
    for position in range(state.deferred_count):
        job = jobs[state.deferred[position]]
        runtime_s = _predict_capped_runtime_s(state, job) if job.is_new else 0.0
        if job.is_new and job.nodes * runtime_s >= min_work:
            job.is_new, job.begin_s = False, state.now_s
            if state.slot_count:
                first_slot = _select_first_slot(state, job, runtime_s)
                _fill_slots(state, job, runtime_s, first_slot, True)
                job.begin_s = state.slots[first_slot].start_s


@jit_kernel
def _build_slots(state: ControlState, costs: list[CostStep]) -> None:
    """Create empty slots from the latest row of `costs` that has been issued. There are none if no row covers now."""
    state.slot_count, width = 0, state.cost_step_count
    if not len(costs):
        return
    while state.cost_row + width < len(costs) and costs[state.cost_row + width].issued_s <= state.now_s:
        state.cost_row += width
    issued_s, span_s = costs[state.cost_row].issued_s, state.max_delay_s + DAY_S
    start_s, step, cost_sum, magnitude_sum = state.now_s, state.step, 0.0, 0.0
    while issued_s <= start_s < min(state.now_s + span_s, issued_s + width * state.cost_step_s):
        source = costs[state.cost_row + min(width - 1, int((start_s - issued_s) / state.cost_step_s))]
        slot, end_s = state.slots[state.slot_count], (start_s // state.slot_s + 1) * state.slot_s
        while state.step_s[step + 1] <= start_s:
            step += 1
        slot.start_s, slot.length_s, slot.cost = start_s, end_s - start_s, source.cost
        slot.limit_w, slot.soft_limit_w, slot.used_w = state.limit_w[step], source.soft_limit_w, 0.0
        for pool in range(MAX_POOLS):
            slot.free_nodes[pool] = state.pools[pool].nodes * (1 - _ARRIVAL_FRACTION if state.slot_count else 1.0)
        cost_sum += source.cost
        magnitude_sum += abs(source.cost)
        start_s = end_s
        state.slot_count += 1
    state.mean_cost = cost_sum / max(1, state.slot_count)
    state.mean_cost_magnitude = magnitude_sum / max(1, state.slot_count)


@jit_kernel
def _enter_fixed_jobs(state: ControlState, jobs: list[JobRecord]) -> None:
    for position in range(state.running_count):
        job = jobs[state.running[position]]
        elapsed_s = state.now_s - job.start_s
        remaining_s = max(_predict_capped_runtime_s(state, job) - elapsed_s, elapsed_s)
        _fill_slots(state, job, min(remaining_s, job.time_limit_s - elapsed_s), 0, True)
    index = get_first_job(state.pending, MAX_PRIORITY)
    while index != END:
        job, index = jobs[index], state.pending.entries[index].next
        if job.max_begin_s <= state.now_s:
            _fill_slots(state, job, _predict_capped_runtime_s(state, job), 0, True)
    for position in range(state.deferred_count):
        job = jobs[state.deferred[position]]
        if not job.is_new:
            first_slot = max(0, int(job.begin_s // state.slot_s - state.now_s // state.slot_s))
            _fill_slots(state, job, _predict_capped_runtime_s(state, job), first_slot, True)


@jit_kernel
def _predict_capped_runtime_s(state: ControlState, job: JobRecord) -> float:
    return max(1.0, predict_runtime_s(state, job, job)) * job.slowdown[job.tier_levels[0]]


@jit_kernel
def _select_first_slot(state: ControlState, job: JobRecord, runtime_s: float) -> int:
    """Return the slot with the lowest sum of energy cost and delay cost, and the earliest of equal ones."""
    mean_work = (state.work_stats.total + job.nodes * runtime_s) / (state.work_stats.weight + 1)
    power_w = _get_power_w(job)
    delay_cost = _DELAY_COST_PER_HOUR / 3600 * state.mean_cost_magnitude * mean_work * power_w / job.nodes
    tolerance = 1e-9 * power_w * runtime_s * (state.mean_cost_magnitude + state.excess_cost)
    best_slot, best_cost, long_runtime_s = 0, INFINITE_TIME, max(runtime_s, min(_LONG_RUNTIME_S, job.limit_s))
    for index in range(state.slot_count):
        start_s = state.slots[index].start_s
        if index and start_s > job.max_begin_s:
            break
        long_cost = _fill_slots(state, job, long_runtime_s, index, False) * runtime_s / long_runtime_s
        cost = (_fill_slots(state, job, runtime_s, index, False) + long_cost) / 2 + delay_cost * (start_s - state.now_s)
        if cost < best_cost - tolerance:
            best_slot, best_cost = index, cost
    return best_slot


@jit_kernel
def _get_power_w(job: JobRecord) -> float:
    return max(job.power_w[job.tier_levels[0]], 1e-3)


@jit_kernel
def _fill_slots(state: ControlState, job: JobRecord, runtime_s: float, first_slot: int, should_occupy: bool) -> float:
    """Return joules x cost of `runtime_s` of the job's work in the free capacity from `first_slot` on."""
    power_w, cost = _get_power_w(job), 0.0
    for index in range(first_slot, state.slot_count):
        if runtime_s <= 1e-6:
            return cost
        slot = state.slots[index]
        free_fraction = min(slot.free_nodes[job.pool] / job.nodes, (slot.limit_w - slot.used_w) / power_w)
        fraction = min(1.0, free_fraction, runtime_s / slot.length_s)
        if fraction > 0:
            # A short job raises the peak by its full power, not by its mean over the slot.
            excess_w = min(power_w, max(0.0, slot.used_w + power_w - slot.soft_limit_w))
            cost += fraction * slot.length_s * (power_w * slot.cost + excess_w * state.excess_cost)
            runtime_s -= fraction * slot.length_s
            if should_occupy:
                slot.free_nodes[job.pool] -= fraction * job.nodes
                slot.used_w += fraction * power_w
    return cost + runtime_s * power_w * (
        max(state.mean_cost, state.slots[state.slot_count - 1].cost) + state.excess_cost
    )
