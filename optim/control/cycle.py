"""One compiled control cycle: the reservations, the order and caps of pending jobs, and the caps of running ones."""

from optim.control.pending import get_overdue_s, set_pending_priority, update_overdue_lists
from optim.control.problem import MAX_PRIORITY
from optim.control.ranked_list import END, get_first_job
from optim.control.reservations import compute_allowed_w, plan_reservations
from optim.control.running_caps import (
    compute_licence_w,
    count_running_jobs,
    enforce_limit,
    estimate_releasable_power,
    lower_caps,
    raise_caps,
    round_up_to_minute,
)
from optim.control.state import (
    CANNOT_FIT,
    FITS_LIMIT,
    FITS_NOW,
    MAKES_ROOM,
    MIN_ENERGY_TIER,
    NODE_TOLERANCE,
    PREFERRED,
    TIER_COUNT,
    ControlState,
    JobRecord,
    PoolState,
)
from simcore.jit import INFINITE_TIME, NONE, jit_kernel


@jit_kernel
def run_cycle(state: ControlState, jobs: list[JobRecord]) -> None:
    """Decide on the reservations, every running job, and the pending jobs that it lists in `state.head`."""
    plan_reservations(state)
    count_running_jobs(state, jobs)
    enforce_limit(state, jobs)
    _select_head(state, jobs)
    _fit_head_jobs(state, jobs)
    raise_caps(state, jobs)


@jit_kernel
def _select_head(state: ControlState, jobs: list[JobRecord]) -> None:
    """List each pool's overdue job, then its first jobs by rank. Jobs that the limit alone blocks now are skipped."""
    update_overdue_lists(state, jobs)
    state.head_count = demoted_count = open_pool_count = 0
    for index in range(len(state.pools)):
        pool = state.pools[index]
        pool.head_count, pool.overdue_job = 0, _select_overdue_job(state, jobs, index)
        if pool.overdue_job != NONE:
            _append_to_head(state, jobs, pool.overdue_job, MAX_PRIORITY)
        demoted_count += pool.top_count - pool.head_count
        pool.unvisited_count = pool.pending_count
        open_pool_count += _needs_jobs(state, pool)
    index = get_first_job(state.pending, MAX_PRIORITY)
    while demoted_count or open_pool_count:
        job = jobs[index]
        pool = state.pools[job.pool]
        open_pool_count -= _needs_jobs(state, pool)
        if index != pool.overdue_job and (
            job.priority == MAX_PRIORITY
            or (pool.head_count < state.queue_depth and _find_feasible_level(state, job) != NONE)
        ):
            demoted_count -= job.priority == MAX_PRIORITY
            _append_to_head(state, jobs, index, job.size_priority)
        pool.unvisited_count -= 1
        open_pool_count += _needs_jobs(state, pool)
        index = state.pending.entries[index].next


@jit_kernel
def _needs_jobs(state: ControlState, pool: PoolState) -> bool:
    return pool.unvisited_count > 0 and pool.head_count < state.queue_depth


@jit_kernel
def _select_overdue_job(state: ControlState, jobs: list[JobRecord], pool: int) -> int:
    """Return the job that has the top priority already, or else the first to become overdue, or NONE."""
    overdue, top_count = state.overdue, state.pools[pool].top_count
    index, selected = get_first_job(overdue, pool), NONE
    while index != END and jobs[index].pool == pool:
        job = jobs[index]
        if selected != NONE and top_count == 0 and get_overdue_s(job) > get_overdue_s(jobs[selected]):
            break
        top_count -= job.priority == MAX_PRIORITY
        if (
            selected == NONE
            or (get_overdue_s(job), jobs[selected].size_priority, index)
            < (get_overdue_s(jobs[selected]), job.size_priority, selected)
        ) and _find_feasible_level(state, job) != NONE:
            selected = index
        index = overdue.entries[index].next
    return selected


@jit_kernel
def _append_to_head(state: ControlState, jobs: list[JobRecord], index: int, priority: int) -> None:
    job = jobs[index]
    set_pending_priority(state, job, priority)
    job.reason, level = CANNOT_FIT, _find_feasible_level(state, job)
    if level != NONE:
        _set_pending_level(job, level, FITS_LIMIT)
    state.head[state.head_count] = index
    state.head_count += 1
    state.pools[job.pool].head_count += 1


@jit_kernel
def _find_feasible_level(state: ControlState, job: JobRecord) -> int:
    """Return the first candidate level at which Slurm would start the job now on an empty cluster, or NONE."""
    if job.nodes <= state.pools[job.pool].nodes + NODE_TOLERANCE:
        for candidate in range(TIER_COUNT + job.level_count):
            level = _get_candidate_level(job, candidate)
            if _compute_spare_w(state, job, level) >= 0:
                return level
    return NONE


@jit_kernel
def _fit_head_jobs(state: ControlState, jobs: list[JobRecord]) -> None:
    """Give the jobs whose nodes are free a cap at which their watts are free too.

    Running jobs are slowed only for a job with no blocked job before it, as backfill may decline to start any other.
    """
    state.starting_w, state.spare_w = 0.0, INFINITE_TIME
    is_queue_blocked = False
    for slot in range(state.head_count):
        job = jobs[state.head[slot]]
        pool = state.pools[job.pool]
        if job.nodes > pool.free_nodes + NODE_TOLERANCE:
            is_queue_blocked = True
        elif _fit_job(state, jobs, job, not is_queue_blocked):
            pool.free_nodes -= job.nodes
        else:
            is_queue_blocked = True


@jit_kernel
def _fit_job(state: ControlState, jobs: list[JobRecord], job: JobRecord, may_slow_others: bool) -> bool:
    """Find the first candidate level that fits with the running jobs at the same tier. Return whether there is one."""
    present = state.minima[0]
    has_estimate = False
    for candidate in range(TIER_COUNT + job.level_count):
        level = _get_candidate_level(job, candidate)
        target_w = _compute_spare_w(state, job, level) - state.starting_w
        if may_slow_others and present.used_w > target_w >= 0:
            if not has_estimate:
                estimate_releasable_power(state, jobs)
                has_estimate = True
            tier = min(candidate, MIN_ENERGY_TIER)
            if present.used_w - state.releasable_w[tier] <= target_w:
                lower_caps(state, jobs, 0, target_w, tier, MAKES_ROOM)
                has_estimate = False
        if present.used_w <= target_w:
            _set_pending_level(job, level, FITS_NOW)
            state.starting_w += compute_licence_w(job, level)
            state.spare_w = min(state.spare_w, target_w - present.used_w)
            return True
    return False


@jit_kernel
def _get_candidate_level(job: JobRecord, candidate: int) -> int:
    """Index the tiers, and then all levels: a faster one can fit because it ends before a dip."""
    return job.tier_levels[candidate] if candidate < TIER_COUNT else candidate - TIER_COUNT


@jit_kernel
def _compute_spare_w(state: ControlState, job: JobRecord, level: int) -> float:
    """Return the licences that other jobs may hold if this one is to start now at `level`."""
    time_limit_s = round_up_to_minute(job.limit_s * job.slowdown[level])
    return compute_allowed_w(state, time_limit_s) - compute_licence_w(job, level)


@jit_kernel
def _set_pending_level(job: JobRecord, level: int, reason: int) -> None:
    job.level, job.time_limit_s = level, round_up_to_minute(job.limit_s * job.slowdown[level])
    job.reason = PREFERRED if level == job.tier_levels[0] else reason
