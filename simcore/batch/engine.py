"""The batch engine. It runs until a decision is due, and enforces the power limit under any policy.

A job starts with a reservation: the watts of one level, reserved in every limit step that the job can reach before its
time limit. A policy may run the job faster while there is headroom. Returning all jobs to their reserved levels always
satisfies the limit.
"""

from simcore.batch import nodes
from simcore.batch.admission import compute_allocated_w, compute_boot_w, compute_dynamic_w, find_step_before, get_speed
from simcore.batch.headroom import reserve_watts
from simcore.batch.state import BOOTING, DONE, REJECTED, RUNNING, WAITING, Engine, Job
from simcore.events import cancel_event, peek_time_s, pop_event, schedule_event
from simcore.jit import INFINITE_TIME, jit_kernel
from simcore.linked_list import append_item, remove_item


@jit_kernel
def advance_time(engine: Engine) -> bool:
    """Advance to the next event time and apply its completions, then its arrivals. Return False if none remains."""
    while True:
        sleep_s = _finalize_instant(engine)
        due_s = peek_time_s(engine.events)
        if engine.arrived < engine.job_count:
            due_s = min(due_s, engine.jobs[engine.arrived].submit_s)
        if due_s < INFINITE_TIME or engine.waiting:
            due_s = min(due_s, engine.step_s[engine.step + 1])
        if due_s == INFINITE_TIME:
            return False
        engine.now_s = min(due_s, sleep_s)
        if due_s <= sleep_s:
            _apply_events(engine)
            return True


@jit_kernel
def start_job(engine: Engine, index: int, reserved_level: int) -> None:
    """Allocate nodes to job `index`, for which `can_start` is true, and run it at `reserved_level`."""
    job = engine.jobs[index]
    pool = engine.pools[job.pool]
    _dequeue_job(engine, job)
    job.phase = BOOTING if pool.awake < job.nodes else RUNNING
    job.boot_w = compute_boot_w(engine, job, pool.awake)
    job.start_s = job.since_s = engine.now_s + (pool.boot_s if job.phase == BOOTING else 0.0)
    job.level = job.reserved_level = reserved_level
    nodes.acquire_nodes(pool, job.nodes)
    job.slot = engine.running_count
    engine.running[job.slot] = index
    engine.running_count += 1
    _reserve_power(engine, job)
    _add_job_power(engine, job, 1.0)
    schedule_event(engine.events, index, _compute_event_time_s(engine, index))


@jit_kernel
def set_job_level(engine: Engine, index: int, level: int) -> None:
    """Set job `index` to `level`, which must not be slower than its reserved level."""
    job = engine.jobs[index]
    _record_progress(engine, job)
    _add_job_power(engine, job, -1.0)
    job.level = level
    _add_job_power(engine, job, 1.0)
    cancel_event(engine.events, index)
    schedule_event(engine.events, index, _compute_event_time_s(engine, index))


@jit_kernel
def update_reservation(engine: Engine, job: Job) -> None:
    """Shorten the job's reservation by the time that it has gained by running faster than its reserved level."""
    _record_progress(engine, job)
    _release_power(engine, job)
    _reserve_power(engine, job)


@jit_kernel
def reject_job(engine: Engine, job: Job) -> None:
    """Remove a job that can never start from the queue, and mark it as rejected."""
    _dequeue_job(engine, job)
    job.phase = REJECTED


@jit_kernel
def _apply_events(engine: Engine) -> None:
    engine.first_new, engine.ended_count = engine.arrived, 0
    engine.has_capacity_event = engine.step_s[engine.step + 1] <= engine.now_s
    if engine.has_capacity_event:
        engine.step += 1
        engine.capacity_w = engine.limit_tree.nodes[engine.limit_tree.leaf_count + engine.step].min_free_w
    while peek_time_s(engine.events) <= engine.now_s:
        engine.has_capacity_event = True
        index = pop_event(engine.events)
        if engine.jobs[index].phase == BOOTING:
            _finish_boot(engine, index)
        else:
            _finish_job(engine, index)
    while engine.arrived < engine.job_count and engine.jobs[engine.arrived].submit_s <= engine.now_s:
        _enqueue_job(engine, engine.arrived)
        engine.arrived += 1


@jit_kernel
def _finish_boot(engine: Engine, index: int) -> None:
    job = engine.jobs[index]
    _add_job_power(engine, job, -1.0)
    job.phase = RUNNING
    _add_job_power(engine, job, 1.0)
    update_reservation(engine, job)
    schedule_event(engine.events, index, _compute_event_time_s(engine, index))


@jit_kernel
def _finish_job(engine: Engine, index: int) -> None:
    job = engine.jobs[index]
    _record_progress(engine, job)
    _release_power(engine, job)
    _add_job_power(engine, job, -1.0)
    job.phase = DONE
    nodes.release_nodes(engine.pools[job.pool], job.nodes, engine.now_s)
    engine.running_count -= 1
    moved_index = engine.running[engine.running_count]
    engine.running[job.slot] = moved_index
    engine.jobs[moved_index].slot = job.slot
    engine.ended[engine.ended_count] = index
    engine.ended_count += 1


@jit_kernel
def _finalize_instant(engine: Engine) -> float:
    """Enforce the limit and record the power at the current time. Return the time of the next node suspension."""
    for slot in range(engine.running_count if engine.load_w > engine.capacity_w else 0):
        job = engine.jobs[engine.running[slot]]
        if engine.load_w > engine.capacity_w and compute_allocated_w(engine, job, job.level) > job.reserved_w:
            set_job_level(engine, engine.running[slot], job.reserved_level)
    power_w, sleep_s = engine.power_w, INFINITE_TIME
    for index in range(engine.pool_count):
        pool = engine.pools[index]
        nodes.suspend_idle_nodes(pool, engine.now_s, engine.capacity_w - power_w)
        power_w += nodes.compute_idle_w(pool)
        sleep_s = min(sleep_s, nodes.get_next_sleep_s(pool))
    _record_power(engine, engine.floor_w + power_w)
    return sleep_s


@jit_kernel
def _record_power(engine: Engine, total_w: float) -> None:
    samples = engine.samples
    if engine.sample_count and samples[engine.sample_count - 1].time_s == engine.now_s:
        engine.sample_count -= 1
    if engine.sample_count == 0 or samples[engine.sample_count - 1].total_w != total_w:
        samples[engine.sample_count].time_s, samples[engine.sample_count].total_w = engine.now_s, total_w
        engine.sample_count += 1


@jit_kernel
def _record_progress(engine: Engine, job: Job) -> None:
    """Accumulate the job's completed work, cap integral and energy up to the current time."""
    elapsed_s = engine.now_s - job.since_s
    if elapsed_s > 0:
        level = engine.curves[job.curve].levels[job.level]
        job.since_s = engine.now_s
        job.done_s += elapsed_s * level.speed
        job.cap_ws += elapsed_s * level.cap_w
        job.energy_j += elapsed_s * (
            compute_dynamic_w(engine, job, job.level) + job.nodes * engine.pools[job.pool].base_w
        )


@jit_kernel
def _compute_event_time_s(engine: Engine, index: int) -> float:
    job = engine.jobs[index]
    if job.phase == BOOTING:
        return job.start_s
    return job.since_s + max(0.0, engine.runtime_s[index] - job.done_s) / get_speed(engine, job, job.level)


@jit_kernel
def _add_job_power(engine: Engine, job: Job, sign: float) -> None:
    watts = compute_allocated_w(engine, job, job.level)
    engine.load_w += sign * watts
    engine.power_w += sign * (job.boot_w if job.phase == BOOTING else watts)


@jit_kernel
def _reserve_power(engine: Engine, job: Job) -> None:
    due_s = job.since_s + (job.limit_s - job.done_s) / get_speed(engine, job, job.reserved_level)
    job.due_s = min(job.due_s, due_s)  # rounding must not extend the reservation into an unchecked step
    job.reserved_w, job.last_step = (
        compute_allocated_w(engine, job, job.reserved_level),
        find_step_before(engine, job.due_s),
    )
    engine.reserved_w += job.reserved_w
    reserve_watts(engine.headroom_tree, job.last_step, job.reserved_w)


@jit_kernel
def _release_power(engine: Engine, job: Job) -> None:
    engine.reserved_w -= job.reserved_w
    reserve_watts(engine.headroom_tree, job.last_step, -job.reserved_w)


@jit_kernel
def _enqueue_job(engine: Engine, index: int) -> None:
    job = engine.jobs[index]
    job.phase, job.due_s = WAITING, INFINITE_TIME
    append_item(engine.queue, engine.jobs, index)
    engine.waiting += 1


@jit_kernel
def _dequeue_job(engine: Engine, job: Job) -> None:
    remove_item(engine.queue, engine.jobs, job)
    engine.waiting -= 1
