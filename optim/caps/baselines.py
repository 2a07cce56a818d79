"""The policies that scan the queue in arrival order and never change a running job's cap: fcfs, easy and paper."""

from typing import Annotated

from optim.caps.backfill_tree import ROOT, BackfillTree, Request, insert_request, remove_request
from simcore.batch.admission import (
    can_start,
    compute_dynamic_w,
    compute_requirements,
    find_available_until_s,
    find_earliest_start_any_level_s,
    find_earliest_start_s,
    find_step_at,
    find_step_before,
    get_speed,
)
from simcore.batch.engine import advance_time, reject_job, start_job
from simcore.batch.headroom import find_first_shortfall, find_min_headroom_w, reserve_watts
from simcore.batch.state import MAX_JOBS, MAX_NODES, WAITING, Engine, Job
from simcore.jit import INFINITE_TIME, NONE, jit_entry_point, jit_kernel

# Backfill modes: a job may overtake the queue head never, if that does not delay the head, or whenever it fits.
NO_BACKFILL, EASY_BACKFILL, GREEDY_BACKFILL = range(3)

MAX_LIMIT_DELAY_S = 86400.0  # a job uses another cap if the power limit alone delays it this much more at its own
_MAX_SCANNED_JOBS = 64  # a longer queue is searched in the tree


class LevelChoice:
    """The cap level at which a waiting job will start."""

    level: int
    recapped: bool  # whether `level` differs from the policy's preferred level
    earliest_start_s: float  # under the power limit, on an otherwise empty cluster


class Reservation:
    """The reserved start of the queue head, and the capacity left for jobs that run past that time."""

    is_set: bool
    start_s: float
    spare_nodes: int
    spare_w: float
    watts: float
    first_step: int
    last_step: int


class BaselineState:
    """The settings and state of a baseline policy."""

    backfill_mode: int
    minimizes_energy: bool  # otherwise jobs run at their highest cap
    backfill_depth: int  # the maximum number of waiting jobs that a pass scans
    truncated_pass_count: int
    reservation: Reservation
    running_count: int
    by_due: Annotated[list[int], MAX_NODES]  # running jobs, by descending due time
    choices: Annotated[list[LevelChoice], MAX_JOBS]
    indexed_until: int  # the tree has the waiting jobs with a lower index
    indexed_count: int
    tree: BackfillTree


@jit_entry_point
def run_baseline(memory: list[Engine], policy: list[BaselineState], max_instants: int) -> bool:
    """Simulate up to `max_instants` event times, and return whether events remain."""
    engine, state = memory[0], policy[0]
    for _ in range(max_instants):
        if not advance_time(engine):
            return False
        for position in range(engine.ended_count if state.backfill_mode == EASY_BACKFILL else 0):
            _remove_ended_job(state, engine.ended[position])
        _choose_levels(engine, state)
        head = engine.queue.first
        _start_in_order(engine, state)
        if state.backfill_mode != NO_BACKFILL and engine.waiting > 1:
            _backfill_jobs(engine, state, engine.has_capacity_event or head != engine.queue.first)
    return True


@jit_kernel
def _choose_levels(engine: Engine, state: BaselineState) -> None:
    for index in range(engine.first_new, engine.arrived):
        _choose_level(engine, state, index)
    # At the limit's last step, a job that can no longer start at its level may still fit at another.
    index = engine.queue.first if engine.step_s[engine.step_count - 1] == engine.now_s else NONE
    while index != NONE:
        _refresh_earliest_start(engine, state, index)
        index = engine.jobs[index].after


@jit_kernel
def _choose_level(engine: Engine, state: BaselineState, index: int) -> None:
    """Choose the preferred level, or else the next lower one (cyclically) that starts in time, or reject the job."""
    job, choice = engine.jobs[index], state.choices[index]
    level_count = engine.curves[job.curve].count
    choice.level = preferred_level = _find_min_energy_level(engine, job) if state.minimizes_energy else level_count - 1
    choice.recapped = False
    choice.earliest_start_s = find_earliest_start_s(engine, job, preferred_level, engine.now_s + MAX_LIMIT_DELAY_S)
    if choice.earliest_start_s < INFINITE_TIME:
        return
    first_s = find_earliest_start_any_level_s(engine, job)
    if first_s == INFINITE_TIME:
        reject_job(engine, job)
        return
    for offset in range(level_count):
        if choice.earliest_start_s == INFINITE_TIME:
            choice.level = (preferred_level + level_count - offset) % level_count
            choice.earliest_start_s = find_earliest_start_s(engine, job, choice.level, first_s + MAX_LIMIT_DELAY_S)
    choice.recapped = choice.level != preferred_level


@jit_kernel
def _find_min_energy_level(engine: Engine, job: Job) -> int:
    best_level, min_energy = 0, INFINITE_TIME
    rest_w = job.nodes * engine.pools[job.pool].base_w
    for level in range(engine.curves[job.curve].count):
        energy = (compute_dynamic_w(engine, job, level) + rest_w) / get_speed(engine, job, level)
        if energy <= min_energy:
            best_level, min_energy = level, energy
    return best_level


@jit_kernel
def _refresh_earliest_start(engine: Engine, state: BaselineState, index: int) -> None:
    choice = state.choices[index]
    if choice.earliest_start_s < engine.now_s:
        choice.earliest_start_s = find_earliest_start_s(
            engine, engine.jobs[index], choice.level, engine.now_s + MAX_LIMIT_DELAY_S
        )
        if choice.earliest_start_s == INFINITE_TIME:
            _choose_level(engine, state, index)
            _unindex_job(state, index)
            if index < state.indexed_until:
                _index_job(engine, state, index)


@jit_kernel
def _start_in_order(engine: Engine, state: BaselineState) -> None:
    while engine.queue.first != NONE:
        index = engine.queue.first
        _refresh_earliest_start(engine, state, index)
        if engine.jobs[index].phase == WAITING:
            if not can_start(engine, engine.jobs[index], state.choices[index].level):
                return
            _start_waiting_job(engine, state, index)


@jit_kernel
def _backfill_jobs(engine: Engine, state: BaselineState, scan_all: bool) -> None:
    """Start the jobs behind the queue head that the backfill mode allows.

    Without `scan_all`, only new arrivals are scanned: no capacity was freed, so the other jobs still cannot start.
    """
    if not scan_all or engine.waiting <= _MAX_SCANNED_JOBS:
        _scan_queue(engine, state, scan_all)
    elif _count_free_nodes(engine):
        _search_queue(engine, state)
    if state.reservation.is_set:
        _adjust_reserved_power(engine, state.reservation, -1.0)
        state.reservation.is_set = False


@jit_kernel
def _scan_queue(engine: Engine, state: BaselineState, scan_all: bool) -> None:
    index = engine.jobs[engine.queue.first].after if scan_all else engine.first_new
    free_nodes = _count_free_nodes(engine)
    for _ in range(state.backfill_depth):
        if index == NONE or index == engine.arrived or free_nodes == 0:
            return
        job = engine.jobs[index]
        if job.nodes <= free_nodes and job.phase == WAITING and _can_backfill(engine, state, index):
            _backfill_job(engine, state, index)
            free_nodes -= job.nodes
        index = job.after if scan_all else index + 1
    state.truncated_pass_count += index != NONE and index != engine.arrived


@jit_kernel
def _search_queue(engine: Engine, state: BaselineState) -> None:
    """Start the same jobs as `_scan_queue`. Capacity only falls in a pass, so a job that was skipped stays unfit."""
    while state.indexed_count <= state.backfill_depth and state.indexed_until < engine.arrived:
        _index_job(engine, state, state.indexed_until)
        state.indexed_until += 1
    is_truncated = engine.waiting > state.indexed_count
    index = _find_oldest_fitting_job(engine, state)
    while index != NONE:
        _backfill_job(engine, state, index)
        index = _find_oldest_fitting_job(engine, state)
    state.truncated_pass_count += is_truncated and _count_free_nodes(engine) > 0


@jit_kernel
def _find_oldest_fitting_job(engine: Engine, state: BaselineState) -> int:
    """Return the oldest indexed job that can be backfilled, or NONE, by depth-first branch and bound."""
    requests, position, best_seniority = state.tree.requests, ROOT, 0
    while True:
        request = requests[position]
        if request.seniority > best_seniority and _may_fit(engine, state, request):
            if _can_backfill(engine, state, MAX_JOBS - request.seniority):
                best_seniority = request.seniority
            elif position < state.tree.leaf_count:
                position = 2 * position + (requests[2 * position + 1].seniority > requests[2 * position].seniority)
                continue
        while position > ROOT and requests[position].seniority <= requests[position ^ 1].seniority:
            position >>= 1  # its sibling is older, and was searched first
        if position == ROOT:
            return MAX_JOBS - best_seniority if best_seniority else NONE
        position ^= 1


@jit_kernel
def _may_fit(engine: Engine, state: BaselineState, request: Request) -> bool:
    """Return False if no job that needs at least `request` can be backfilled."""
    if request.pool == NONE:
        return True
    return (
        request.nodes <= engine.pools[request.pool].free
        and _spares_head(engine, state.reservation, request.pool, request.nodes, request.watts, request.duration_s)
        and engine.now_s + request.duration_s <= find_available_until_s(engine, request.watts)
    )


@jit_kernel
def _index_job(engine: Engine, state: BaselineState, index: int) -> None:
    """Add a job to the tree if it is waiting, with its request if no node must boot."""
    job = engine.jobs[index]
    if job.phase == WAITING:
        watts, duration_s = compute_requirements(engine, job, state.choices[index].level, job.nodes)
        insert_request(state.tree, index, job.pool, job.nodes, watts, duration_s)
        state.indexed_count += 1


@jit_kernel
def _unindex_job(state: BaselineState, index: int) -> None:
    if index < state.indexed_until:
        state.indexed_count -= remove_request(state.tree, index)


@jit_kernel
def _count_free_nodes(engine: Engine) -> int:
    free_nodes = 0
    for index in range(engine.pool_count):
        free_nodes += engine.pools[index].free
    return free_nodes


@jit_kernel
def _reserve_for_head(engine: Engine, state: BaselineState) -> None:
    """Reserve the earliest start at which the queue head has its nodes, and its power until its time limit."""
    head, choice, reservation = engine.jobs[engine.queue.first], state.choices[engine.queue.first], state.reservation
    watts, duration_s = compute_requirements(engine, head, choice.level, 0)
    free_nodes, reserved_w, unfinished_count = engine.pools[head.pool].free, engine.reserved_w, state.running_count
    start_s = choice.earliest_start_s
    while start_s < INFINITE_TIME:
        while unfinished_count and engine.jobs[state.by_due[unfinished_count - 1]].due_s <= start_s:
            unfinished_count -= 1
            job = engine.jobs[state.by_due[unfinished_count]]
            free_nodes += job.nodes if job.pool == head.pool else 0
            reserved_w -= job.reserved_w
        next_end_s = engine.jobs[state.by_due[unfinished_count - 1]].due_s if unfinished_count else INFINITE_TIME
        if free_nodes < head.nodes:
            start_s = next_end_s
            continue
        step = find_step_at(engine, start_s)
        reservation.spare_nodes, reservation.spare_w = (
            free_nodes - head.nodes,
            find_min_headroom_w(engine.limit_tree, step, step) - reserved_w - watts,
        )
        if reservation.spare_w < 0:
            start_s = min(next_end_s, engine.step_s[step + 1])
            continue
        shortfall_s = engine.step_s[find_first_shortfall(engine.headroom_tree, step + 1, watts)]
        if start_s + duration_s <= shortfall_s:
            break
        start_s = shortfall_s
    reservation.is_set, reservation.start_s, reservation.watts = True, start_s, watts
    reservation.first_step, reservation.last_step = (
        find_step_at(engine, start_s),
        find_step_before(engine, start_s + duration_s),
    )
    _adjust_reserved_power(engine, reservation, 1.0)


@jit_kernel
def _adjust_reserved_power(engine: Engine, reservation: Reservation, sign: float) -> None:
    """Reserve (`sign` 1) or release (`sign` -1) the head's power in the limit steps that begin during its run."""
    if reservation.last_step > reservation.first_step:
        reserve_watts(engine.headroom_tree, reservation.last_step, sign * reservation.watts)
        reserve_watts(engine.headroom_tree, reservation.first_step, -sign * reservation.watts)


@jit_kernel
def _can_backfill(engine: Engine, state: BaselineState, index: int) -> bool:
    """Return whether a job can start now. Under EASY, the first job that fits causes the head's reservation."""
    job, level = engine.jobs[index], state.choices[index].level
    if not can_start(engine, job, level):
        return False
    if state.backfill_mode == EASY_BACKFILL and not state.reservation.is_set:
        _reserve_for_head(engine, state)
        if not can_start(engine, job, level):
            return False
    watts, duration_s = compute_requirements(engine, job, level, engine.pools[job.pool].awake)
    return _spares_head(engine, state.reservation, job.pool, job.nodes, watts, duration_s)


@jit_kernel
def _spares_head(
    engine: Engine, reservation: Reservation, pool: int, nodes: int, watts: float, duration_s: float
) -> bool:
    """Return whether a job that starts now ends before the reservation, if there is one, or fits beside it."""
    if not reservation.is_set or engine.now_s + duration_s <= reservation.start_s:
        return True
    return (
        watts <= reservation.spare_w
        and (nodes if pool == engine.jobs[engine.queue.first].pool else 0) <= reservation.spare_nodes
    )


@jit_kernel
def _backfill_job(engine: Engine, state: BaselineState, index: int) -> None:
    """Start a job for which `_can_backfill` is true, and deduct the spare capacity that it uses."""
    job, reservation = engine.jobs[index], state.reservation
    watts, duration_s = compute_requirements(engine, job, state.choices[index].level, engine.pools[job.pool].awake)
    if reservation.is_set and engine.now_s + duration_s > reservation.start_s:
        reservation.spare_nodes -= job.nodes if job.pool == engine.jobs[engine.queue.first].pool else 0
        reservation.spare_w -= watts
    _start_waiting_job(engine, state, index)


@jit_kernel
def _start_waiting_job(engine: Engine, state: BaselineState, index: int) -> None:
    start_job(engine, index, state.choices[index].level)
    _unindex_job(state, index)
    if state.backfill_mode == EASY_BACKFILL:
        position = state.running_count
        while position and engine.jobs[state.by_due[position - 1]].due_s < engine.jobs[index].due_s:
            state.by_due[position] = state.by_due[position - 1]
            position -= 1
        state.by_due[position] = index
        state.running_count += 1


@jit_kernel
def _remove_ended_job(state: BaselineState, index: int) -> None:
    """Remove a job from `by_due`. The scan starts at the tail, which holds the earliest due times."""
    state.running_count -= 1
    position, displaced = state.running_count, state.by_due[state.running_count]
    while displaced != index:
        position -= 1
        state.by_due[position], displaced = displaced, state.by_due[position]
