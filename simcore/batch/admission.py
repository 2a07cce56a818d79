"""Read-only queries for a job's power requirements, and for when the nodes and the limit allow it to start."""

import numpy as np

from simcore.batch.headroom import find_first_shortfall, find_last_shortfall
from simcore.batch.state import BOOTING, POWER_QUANTUM_W, Engine, Job
from simcore.jit import INFINITE_TIME, jit_kernel


@jit_kernel
def get_speed(engine: Engine, job: Job, level: int) -> float:
    """Return the job's speed at `level`, relative to its speed at the highest cap."""
    return engine.curves[job.curve].levels[level].speed


@jit_kernel
def compute_dynamic_w(engine: Engine, job: Job, level: int) -> float:
    """Return the job's power above the floor while it runs at `level`. A busy node uses at least its idle power."""
    pool = engine.pools[job.pool]
    node_w = np.floor(job.scale * engine.curves[job.curve].levels[level].power_w / POWER_QUANTUM_W) * POWER_QUANTUM_W
    return job.nodes * (max(node_w, pool.idle_w) - pool.base_w)


@jit_kernel
def compute_allocated_w(engine: Engine, job: Job, level: int) -> float:
    """Return the watts of the limit allocated to a started job at `level`, including its boot power while it boots."""
    return max(compute_dynamic_w(engine, job, level), job.boot_w if job.phase == BOOTING else 0.0)


@jit_kernel
def compute_boot_w(engine: Engine, job: Job, awake_count: int) -> float:
    """Return the job's power above the floor while it boots, if `awake_count` nodes are already awake."""
    pool = engine.pools[job.pool]
    if awake_count >= job.nodes:
        return 0.0
    return (job.nodes - awake_count) * (pool.boot_w - pool.base_w) + awake_count * (pool.idle_w - pool.base_w)


@jit_kernel
def compute_requirements(engine: Engine, job: Job, level: int, awake_count: int) -> tuple[float, float]:
    """Return the watts and the seconds that a waiting job would reserve at `level` with `awake_count` nodes awake."""
    boot_s = engine.pools[job.pool].boot_s if awake_count < job.nodes else 0.0
    watts = max(compute_dynamic_w(engine, job, level), compute_boot_w(engine, job, awake_count))
    return watts, boot_s + job.limit_s / get_speed(engine, job, level)


@jit_kernel
def find_available_until_s(engine: Engine, watts: float) -> float:
    """Return the time until which `watts` are available in addition to all reservations."""
    if engine.reserved_w + watts > engine.capacity_w:
        return engine.now_s
    if engine.step + 1 == engine.step_count:
        return INFINITE_TIME
    return engine.step_s[find_first_shortfall(engine.headroom_tree, engine.step + 1, watts)]


@jit_kernel
def can_start(engine: Engine, job: Job, reserved_level: int) -> bool:
    """Return whether the job can start now at `reserved_level` and stay under the power limit until its time limit."""
    pool = engine.pools[job.pool]
    if job.nodes > pool.free:
        return False
    watts, duration_s = compute_requirements(engine, job, reserved_level, pool.awake)
    return engine.now_s + duration_s <= find_available_until_s(engine, watts)


@jit_kernel
def find_step_at(engine: Engine, time_s: float) -> int:
    """Return the index of the limit step that contains `time_s`, which must not be in the past."""
    low, high = engine.step, engine.step_count
    while high - low > 1:
        middle = (low + high) >> 1
        if engine.step_s[middle] <= time_s:
            low = middle
        else:
            high = middle
    return low


@jit_kernel
def find_step_before(engine: Engine, time_s: float) -> int:
    """Return the index of the last limit step that overlaps an interval ending at `time_s`."""
    step = find_step_at(engine, time_s)
    return step - 1 if step > engine.step and engine.step_s[step] == time_s else step


@jit_kernel
def find_earliest_start_s(engine: Engine, job: Job, level: int, until_s: float) -> float:
    """Return the job's earliest start at `level` on an empty machine, or INFINITE_TIME if it is after `until_s`."""
    if job.nodes > engine.pools[job.pool].nodes:
        return INFINITE_TIME
    watts, duration_s = compute_requirements(engine, job, level, 0)
    start_s = engine.now_s
    while start_s <= until_s and start_s < INFINITE_TIME:
        feasible_from_s = engine.step_s[
            find_last_shortfall(engine.limit_tree, find_step_before(engine, start_s + duration_s), watts) + 1
        ]
        if feasible_from_s <= start_s:
            return start_s
        start_s = feasible_from_s
    return INFINITE_TIME


@jit_kernel
def find_earliest_start_any_level_s(engine: Engine, job: Job) -> float:
    """Return the minimum of `find_earliest_start_s` over all levels of the job's curve."""
    earliest_s = INFINITE_TIME
    for level in range(engine.curves[job.curve].count):
        if earliest_s > engine.now_s:
            earliest_s = min(earliest_s, find_earliest_start_s(engine, job, level, earliest_s))
    return earliest_s
