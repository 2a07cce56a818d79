"""The compiled loop of the `plan` policy: smallest job first, backfilled under the future limit, with priced caps."""

from optim.caps import heuristic, holding, prices, runtimes, wait_queues
from optim.caps.plan_state import SIZE_CLASS_COUNT, PlanState
from simcore.batch.admission import can_start, compute_requirements, find_available_until_s
from simcore.batch.engine import advance_time, start_job, update_reservation
from simcore.batch.state import Engine, Job
from simcore.events import peek_time_s, pop_event
from simcore.jit import NONE, jit_entry_point, jit_kernel

FINISHED, PAUSED, CONTENDED = range(3)

_MAX_FAILURES_PER_QUEUE = 8  # failed starts after which a pass moves to the next wait queue
# An update visits every running job, so the number of event times between updates grows with the job count.
_JOBS_PER_RESERVATION_UPDATE = 32
_JOBS_PER_PRICE_UPDATE = 2


@jit_entry_point
def run_plan(memory: list[Engine], policy: list[PlanState], max_instants: int) -> int:
    """Simulate up to `max_instants` event times.

    Returns:
        FINISHED if no events remain; CONTENDED if the power limit throttles a running job and a solve is due;
        otherwise PAUSED.
    """
    engine, plan = memory[0], policy[0]
    for _ in range(max_instants):
        plan.active_job_count = engine.waiting - plan.deferred.size + engine.running_count
        power_w = engine.power_w
        if not advance_time(engine):
            return FINISHED
        _process_events(engine, plan, power_w)
        if plan.instant_count >= plan.next_price_update:
            _update_running_jobs(engine, plan)
        _dispatch_jobs(engine, plan)
        heuristic.balance_levels(engine, plan)
        if engine.arrived >= plan.next_solve and -peek_time_s(plan.step_ups) > 1:
            return CONTENDED
    return PAUSED


@jit_kernel
def _process_events(engine: Engine, plan: PlanState, power_w: float) -> None:
    plan.instant_count += 1
    plan.job_seconds += plan.active_job_count * (engine.now_s - plan.integrated_until_s)
    plan.extra_j += power_w * (engine.now_s - plan.integrated_until_s)
    plan.integrated_until_s = engine.now_s
    for position in range(engine.ended_count):
        index = engine.ended[position]
        runtimes.record_runtime(plan, engine.jobs[index], plan.job_states[index])
        prices.record_energy(engine, plan, engine.jobs[index])
        heuristic.remove_from_heaps(plan, index)
    for index in range(engine.first_new, engine.arrived):
        job, job_state = engine.jobs[index], plan.job_states[index]
        job_state.expected_runtime_s = runtimes.predict_runtime_s(plan, job, job_state)
        job_state.padded_runtime_s = runtimes.pad_runtime_s(job, job_state.expected_runtime_s)
        holding.enqueue_job(engine, plan, index)
    while peek_time_s(plan.deferred) <= engine.now_s:
        holding.enqueue_job(engine, plan, pop_event(plan.deferred))


@jit_kernel
def _update_running_jobs(engine: Engine, plan: PlanState) -> None:
    """Shorten the reservations that reach a later limit step, and revalue the jobs if the prices have changed."""
    plan.next_price_update = plan.instant_count + engine.running_count // _JOBS_PER_PRICE_UPDATE
    has_new_prices = prices.update_prices(engine, plan)
    for slot in range(engine.running_count):
        index = engine.running[slot]
        if engine.jobs[index].last_step > engine.step:
            update_reservation(engine, engine.jobs[index])
        if has_new_prices:
            heuristic.compute_job_value(engine, plan, index)
            heuristic.move_to_level(engine, plan, index, engine.jobs[index].level)


@jit_kernel
def _dispatch_jobs(engine: Engine, plan: PlanState) -> None:
    while True:
        if plan.instant_count >= plan.next_reservation_update or engine.running_count == 0:
            holding.update_soft_reservation(engine, plan)
            plan.next_reservation_update = plan.instant_count + engine.running_count // _JOBS_PER_RESERVATION_UPDATE
        if plan.reservation.job == NONE or not _try_start_job(engine, plan, plan.reservation.job):
            break
    reserved_job = plan.reservation.job
    _backfill_jobs(engine, plan)
    if reserved_job != plan.reservation.job:
        _backfill_jobs(engine, plan)  # for the jobs that its reservation blocked


@jit_kernel
def _backfill_jobs(engine: Engine, plan: PlanState) -> None:
    size_mask = 0
    for pool in range(engine.pool_count):
        size_mask |= int(plan.pools[pool].nonempty_mask) if _has_capacity(engine, plan, pool, 1) else 0
    for size_index in range(SIZE_CLASS_COUNT):
        if not size_mask >> size_index:
            return
        for pool in range(engine.pool_count if size_mask >> size_index & 1 else 0):
            size_class, width_index = plan.pools[pool].size_classes[size_index], 0
            while size_class.nonempty_mask >> width_index and _has_capacity(engine, plan, pool, 1 << width_index):
                index = size_class.queues[width_index].first
                failure_count = 0
                while index != NONE and failure_count < _MAX_FAILURES_PER_QUEUE:
                    failure_count += not _try_start_job(engine, plan, index)
                    index = plan.job_states[index].after
                width_index += 1


@jit_kernel
def _has_capacity(engine: Engine, plan: PlanState, pool: int, nodes: int) -> bool:
    """Return False if no job of `pool` with at least `nodes` nodes can start now."""
    min_w = nodes * plan.pools[pool].min_node_w
    return nodes <= engine.pools[pool].free and engine.reserved_w + min_w <= engine.capacity_w


@jit_kernel
def _try_start_job(engine: Engine, plan: PlanState, index: int) -> bool:
    job = engine.jobs[index]
    pool = engine.pools[job.pool]
    if job.nodes > pool.free:
        return False
    reserved_level = find_reserved_level(engine, plan, job)
    is_overdue = index == plan.reservation.job and plan.reservation.weight >= 1
    if reserved_level == NONE or not (is_overdue or heuristic.should_start_job(engine, plan, index)):
        return False
    watts = compute_requirements(engine, job, reserved_level, pool.awake)[0]
    if not (holding.can_overtake(engine, plan, index) or holding.consume_spare_capacity(engine, plan, job, watts)):
        return False
    launch_job(engine, plan, index, reserved_level)
    heuristic.assign_initial_level(engine, plan, index)
    heuristic.lower_levels(engine, plan)
    return True


@jit_kernel
def find_reserved_level(engine: Engine, plan: PlanState, job: Job) -> int:
    """Return the lowest-power level at which a job fits under the limit until its time limit, or NONE.

    A faster level can fit where a slower one does not, because it ends before the limit decreases.
    """
    frontier, awake = plan.frontiers[job.curve], engine.pools[job.pool].awake
    level = frontier.min_power_level
    until_s = find_available_until_s(engine, compute_requirements(engine, job, level, awake)[0])
    while level != NONE and until_s > engine.now_s:
        if engine.now_s + compute_requirements(engine, job, level, awake)[1] <= until_s and can_start(
            engine, job, level
        ):
            return level
        level = frontier.next_faster[level]
    return NONE


@jit_kernel
def launch_job(engine: Engine, plan: PlanState, index: int, reserved_level: int) -> None:
    """Dequeue a job, start it with its power at `reserved_level` reserved, and clear its soft reservation."""
    wait_queues.remove_job(plan, engine.jobs[index], plan.job_states[index])
    start_job(engine, index, reserved_level)
    if index == plan.reservation.job:
        plan.reservation.job = NONE
