"""Changes the caps of running jobs.

No change relies on a later cycle: at their new caps and until their new time limits, the jobs fit every coming limit.
"""

import math

from optim.control.state import (
    HAS_HEADROOM,
    MIN_ENERGY_TIER,
    OVER_LIMIT,
    PREFERRED,
    TIER_COUNT,
    UNCHANGED,
    ControlState,
    JobRecord,
)
from simcore.jit import jit_kernel


@jit_kernel
def compute_licence_w(job: JobRecord, level: int) -> float:
    """Return a job's licences at `level`: whole watts, and at least 1."""
    return max(1.0, float(math.ceil(job.power_w[level])))


@jit_kernel
def round_up_to_minute(duration_s: float) -> float:
    """Round up to Slurm's resolution of time limits."""
    return 60.0 * max(1, math.ceil(duration_s / 60 - 1e-9))


@jit_kernel
def count_running_jobs(state: ControlState, jobs: list[JobRecord]) -> None:
    """Charge the running jobs to the free nodes and to each minimum of the limit."""
    for pool in range(len(state.pools)):
        state.pools[pool].free_nodes = state.pools[pool].nodes
    for slot in range(state.running_count):
        job = jobs[state.running[slot]]
        job.initial_level, job.initial_limit_s, job.reason = job.level, job.time_limit_s, UNCHANGED
        state.pools[job.pool].free_nodes -= job.nodes
        _charge_job(state, job, 1.0)


@jit_kernel
def enforce_limit(state: ControlState, jobs: list[JobRecord]) -> None:
    """Lower jobs to their preferred caps, and further wherever they exceed the present limit or a coming one."""
    for slot in range(state.running_count):
        job = jobs[state.running[slot]]
        if _saves_power(job, job.tier_levels[0]) and _can_set_level(state, job, job.tier_levels[0]):
            _set_level(state, job, job.tier_levels[0], PREFERRED)
    for index in range(state.minimum_count):
        lower_caps(state, jobs, index, state.minima[index].limit_w, TIER_COUNT - 1, OVER_LIMIT)


@jit_kernel
def lower_caps(
    state: ControlState, jobs: list[JobRecord], minimum_index: int, target_w: float, last_tier: int, reason: int
) -> None:
    """Lower jobs tier by tier, until those that reach one of `state.minima` hold at most `target_w`."""
    minimum = state.minima[minimum_index]
    is_emergency = minimum_index == 0 and reason == OVER_LIMIT  # the present limit precedes the coming ones
    for tier in range(last_tier + 1):
        for slot in range(state.running_count):
            if minimum.used_w <= target_w:
                return
            job = jobs[state.running[slot]]
            level = job.tier_levels[tier]
            if (
                _saves_power(job, level)
                and _runs_at(job, job.time_limit_s, minimum_index, minimum.start_s)
                and (is_emergency or _can_set_level(state, job, level))
            ):
                _set_level(state, job, level, reason)


@jit_kernel
def estimate_releasable_power(state: ControlState, jobs: list[JobRecord]) -> None:
    """Fill `releasable_w`. No job is counted below its least-energy cap, at which a watt does the most work."""
    for tier in range(TIER_COUNT):
        state.releasable_w[tier] = 0.0
        for slot in range(state.running_count):
            job = jobs[state.running[slot]]
            level = job.tier_levels[min(tier, MIN_ENERGY_TIER)]
            if _saves_power(job, level) and _can_set_level(state, job, level):
                state.releasable_w[tier] += compute_licence_w(job, job.level) - compute_licence_w(job, level)


@jit_kernel
def raise_caps(state: ControlState, jobs: list[JobRecord]) -> None:
    """Raise jobs tier by tier towards their preferred caps, within the limits and `state.spare_w`."""
    for tier in range(MIN_ENERGY_TIER, -1, -1):
        for slot in range(state.running_count):
            job = jobs[state.running[slot]]
            level = job.tier_levels[tier]
            if job.slowdown[level] < job.slowdown[job.level]:
                added_w = compute_licence_w(job, level) - compute_licence_w(job, job.level)
                if added_w <= state.spare_w and _can_set_level(state, job, level):
                    state.spare_w -= added_w
                    _set_level(state, job, level, HAS_HEADROOM)


@jit_kernel
def _saves_power(job: JobRecord, level: int) -> bool:
    return compute_licence_w(job, level) < compute_licence_w(job, job.level)


@jit_kernel
def _runs_at(job: JobRecord, time_limit_s: float, minimum_index: int, time_s: float) -> bool:
    """Return whether a job may run at a minimum. One that is past its time limit still counts now."""
    return minimum_index == 0 or job.start_s + time_limit_s > time_s


@jit_kernel
def _compute_time_limit_s(state: ControlState, job: JobRecord, level: int) -> float:
    """Return the time limit that allows the job's remaining work at `level`. It is never below the owner's."""
    elapsed_s = state.now_s - job.start_s
    if level == job.initial_level or elapsed_s >= job.initial_limit_s:
        return job.initial_limit_s
    remaining_s = (job.initial_limit_s - elapsed_s) * job.slowdown[level] / job.slowdown[job.initial_level]
    return round_up_to_minute(max(job.limit_s, elapsed_s + remaining_s))


@jit_kernel
def _can_set_level(state: ControlState, job: JobRecord, level: int) -> bool:
    """Return whether the change neither causes nor increases an excess at any minimum of the limit."""
    time_limit_s = _compute_time_limit_s(state, job, level)
    for index in range(state.minimum_count):
        minimum = state.minima[index]
        if not _runs_at(job, time_limit_s, index, minimum.start_s):
            break
        added_w = compute_licence_w(job, level)
        if _runs_at(job, job.time_limit_s, index, minimum.start_s):
            added_w -= compute_licence_w(job, job.level)
        if added_w > 0 and minimum.used_w + added_w > minimum.limit_w:
            return False
    return True


@jit_kernel
def _set_level(state: ControlState, job: JobRecord, level: int, reason: int) -> None:
    _charge_job(state, job, -1.0)
    job.level, job.time_limit_s = level, _compute_time_limit_s(state, job, level)
    if level == job.initial_level:
        job.reason = UNCHANGED
    elif reason != HAS_HEADROOM or job.slowdown[level] < job.slowdown[job.initial_level]:
        job.reason = reason
    _charge_job(state, job, 1.0)


@jit_kernel
def _charge_job(state: ControlState, job: JobRecord, sign: float) -> None:
    for index in range(state.minimum_count):
        if not _runs_at(job, job.time_limit_s, index, state.minima[index].start_s):
            break
        state.minima[index].used_w += sign * compute_licence_w(job, job.level)
