"""The compiled queue of a pool.

A task starts on the core that has been available longest, and its end is known from then on, so there are no completion
events. A job is admitted only when a core is available and no task of an admitted job is ready. The backlog of an
overload therefore stays in the arrival stream, and uses no memory.
"""

import math
from typing import Any

import numpy as np

from simcore.events import MAX_EVENTS, peek_time_s, pop_event, schedule_event
from simcore.fleet.core_queue import UNAVAILABLE_KEY, encode_key, find_first_core, set_core_key
from simcore.fleet.state import LATENCY_BUFFER_SIZE, Engine
from simcore.jit import INFINITE_TIME, NONE, draw_uniform, jit_entry_point, jit_inline_kernel, jit_kernel
from simcore.jobs import MAX_TASKS
from simcore.meter import flush_meter, is_flush_due, report_power_change
from simcore.services.state import BINS_PER_E, LATENCY_BINS, MIN_LATENCY_S

_MIN_MEASURED_S = 1e-6


@jit_entry_point
def advance_time(engines: Any, servers: Any, cores: Any, tree: Any, batch: Any, arrivals_s: Any, until_s: float) -> int:
    """Start every task that can start before `until_s`.

    Args:
        engines: The `Engine` record.
        servers: The `Server` records.
        cores: The `Core` records.
        tree: The `TreeNode` records. The root has index 1, and the second half are the leaves.
        batch: The `BatchEntry` records.
        arrivals_s: The arrival times of the next jobs. The time INFINITE_TIME marks the end of the workload.
        until_s: The time of the next command or measurement.

    Returns:
        The number of admitted jobs. If that is all of `arrivals_s`, the caller must continue with the next chunk.
    """
    engine = engines[0]
    if engine.task_count == 1:
        count = _run_tasks(engine, servers, cores, tree, batch, arrivals_s, until_s)
    else:
        count = _run_graphs(engine, servers, cores, tree, batch, arrivals_s, until_s)
    _flush_latencies(engine)
    if count < len(arrivals_s):
        engine.now_s = until_s
    return count


@jit_entry_point
def set_availability(engines: Any, servers: Any, cores: Any, tree: Any, index: int, is_available: bool) -> float:
    """Add server `index` to the queue or remove it, and return the time at which its running tasks have ended."""
    engine, server = engines[0], servers[index]
    drained_s = engine.now_s
    for core in range(server.first_core, server.first_core + server.cores):
        available_s = max(cores[core].busy_until_s, engine.now_s)
        drained_s = max(drained_s, available_s)
        set_core_key(engine, cores, tree, core, encode_key(engine, available_s) if is_available else UNAVAILABLE_KEY)
    engine.core_limit = max(engine.core_limit, server.first_core + server.cores)
    return drained_s


@jit_entry_point
def measure_busy_time(engines: Any, servers: Any, cores: Any) -> None:
    """Update each server's `busy_s` to the current time."""
    now_s = engines[0].now_s
    for index in range(len(servers)):
        server = servers[index]
        if server.busy_s != server.assigned_s:
            remaining_s = 0.0
            for core in range(server.first_core, server.first_core + server.cores):
                remaining_s += _clip_negative(cores[core].busy_until_s - now_s)
            server.busy_s = server.assigned_s - remaining_s


@jit_entry_point
def measure_busy_fractions(servers: Any, serving_s: Any, is_ready: Any, fractions: Any) -> int:
    """Measure each ready server's busy fraction since the last call. Each server's `busy_s` must be up to date.

    Args:
        servers: The `Server` records.
        serving_s: The time for which each server has been ready or draining.
        is_ready: Whether each server is ready.
        fractions: Receives the fractions. A server that has not served since the last call has none.

    Returns:
        The number of fractions.
    """
    count = 0
    for index in range(len(servers)):
        server = servers[index]
        elapsed_s = serving_s[index] - server.observed_serving_s
        if is_ready[index] and elapsed_s > _MIN_MEASURED_S:
            fractions[count] = (server.busy_s - server.observed_busy_s) / (elapsed_s * server.cores)
            count += 1
        server.observed_busy_s, server.observed_serving_s = server.busy_s, serving_s[index]
    return count


@jit_entry_point
def meter_power_change(engines: Any, delta_w: float) -> None:
    """Report a change of `delta_w` at the current time, and apply all changes until then."""
    engine = engines[0]
    report_power_change(engine.meter, engine.now_s, delta_w, engine.now_s)
    flush_meter(engine.meter, engine.now_s)


@jit_inline_kernel
def _clip_negative(value: float) -> float:
    return max(value, 0.0)


@jit_inline_kernel
def _run_tasks(engine: Engine, servers: Any, cores: Any, tree: Any, batch: Any, arrivals_s: Any, until_s: float) -> int:
    """Run jobs that have a single task."""
    for index in range(len(arrivals_s)):
        arrival_s = arrivals_s[index]
        core = find_first_core(engine, cores, tree, batch)
        start_s = max(arrival_s, _get_available_s(engine, cores, core))
        if start_s >= until_s:
            return index
        run_s = _draw_run_s(engine, engine.roles[0].run_s, engine.admitted_count * MAX_TASKS)
        engine.admitted_count += 1
        end_s = _start_task(engine, servers, cores, tree, core, start_s, run_s)
        _record_latency(engine, arrival_s, end_s, run_s * engine.min_slowdown)
    return len(arrivals_s)


@jit_kernel
def _run_graphs(
    engine: Engine, servers: Any, cores: Any, tree: Any, batch: Any, arrivals_s: Any, until_s: float
) -> int:
    """Run jobs that have several tasks."""
    index = 0
    while index < len(arrivals_s):
        core = find_first_core(engine, cores, tree, batch)
        available_s = _get_available_s(engine, cores, core)
        has_slot = engine.free_slot != NONE or (engine.used_slot_count + 1) * engine.role_count <= MAX_EVENTS
        admission_s = max(arrivals_s[index], available_s) if has_slot else INFINITE_TIME
        start_s = max(peek_time_s(engine.ready_stages), available_s)
        if min(start_s, admission_s) >= until_s:
            break
        if start_s <= admission_s:
            _start_ready_task(engine, servers, cores, tree, core, start_s)
        else:
            _admit_job(engine, arrivals_s[index])
            index += 1
    return index


@jit_kernel
def _admit_job(engine: Engine, arrival_s: float) -> None:
    slot = engine.free_slot
    if slot == NONE:
        slot = engine.used_slot_count
        engine.used_slot_count += 1
    else:
        engine.free_slot = engine.jobs[slot].next_free
    job = engine.jobs[slot]
    job.index, job.arrival_s, job.end_s = engine.admitted_count, arrival_s, arrival_s
    job.min_latency_s, job.pending_roles = 0.0, engine.role_count
    engine.admitted_count += 1
    for role in range(engine.role_count):
        stage = engine.stages[slot * engine.role_count + role]
        stage.ready_s, stage.end_s, stage.min_ready_s, stage.min_end_s = arrival_s, arrival_s, 0.0, 0.0
        stage.pending_parents, stage.started_copies = engine.roles[role].parent_count, 0
        if not stage.pending_parents:
            schedule_event(engine.ready_stages, slot * engine.role_count + role, arrival_s)


@jit_kernel
def _start_ready_task(engine: Engine, servers: Any, cores: Any, tree: Any, core: int, start_s: float) -> None:
    stage_index = engine.ready_stages.heap[1].event
    slot = stage_index // engine.role_count
    job, stage, role = engine.jobs[slot], engine.stages[stage_index], engine.roles[stage_index % engine.role_count]
    run_s = _draw_run_s(engine, role.run_s, job.index * MAX_TASKS + role.first_task + stage.started_copies)
    stage.end_s = max(stage.end_s, _start_task(engine, servers, cores, tree, core, start_s, run_s))
    stage.min_end_s = max(stage.min_end_s, stage.min_ready_s + run_s * engine.min_slowdown)
    stage.started_copies += 1
    if stage.started_copies < role.copies:
        return
    pop_event(engine.ready_stages)
    for index in range(role.first_output, role.first_output + role.output_count):
        output = engine.outputs[index]
        child_index = slot * engine.role_count + output.target
        child = engine.stages[child_index]
        child.ready_s = max(child.ready_s, stage.end_s + output.transfer_s)
        child.min_ready_s = max(child.min_ready_s, stage.min_end_s + output.transfer_s)
        child.pending_parents -= 1
        if not child.pending_parents:
            schedule_event(engine.ready_stages, child_index, child.ready_s)
    job.end_s, job.min_latency_s = max(job.end_s, stage.end_s), max(job.min_latency_s, stage.min_end_s)
    job.pending_roles -= 1
    if not job.pending_roles:
        _record_latency(engine, job.arrival_s, job.end_s, job.min_latency_s)
        job.next_free, engine.free_slot = engine.free_slot, slot


@jit_inline_kernel
def _get_available_s(engine: Engine, cores: Any, core: int) -> float:
    """Return the earliest time at which a task can start on `core`, which may be NONE."""
    if core == NONE:
        return INFINITE_TIME
    return max(float(cores[core].busy_until_s), engine.now_s)


@jit_inline_kernel
def _draw_run_s(engine: Engine, nominal_s: float, task_index: int | np.int64) -> float:
    sample = draw_uniform(engine.seed, task_index)
    return nominal_s * (-math.log(1 - sample) if engine.exponential else 1 + engine.jitter * (2 * sample - 1))


@jit_inline_kernel
def _start_task(engine: Engine, servers: Any, cores: Any, tree: Any, core: int, start_s: float, run_s: float) -> float:
    """Start a task on `core`, and return its end time."""
    server = servers[cores[core].server]
    duration_s: float = run_s * server.slowdown
    end_s = start_s + duration_s
    engine.now_s, cores[core].busy_until_s = start_s, end_s
    server.assigned_s += duration_s
    set_core_key(engine, cores, tree, core, encode_key(engine, end_s))
    if engine.is_metered and start_s < engine.meter.end_s:
        report_power_change(engine.meter, start_s, server.core_w, start_s)
        report_power_change(engine.meter, end_s, -server.core_w, start_s)
        if is_flush_due(engine.meter):
            flush_meter(engine.meter, start_s)
    return end_s


@jit_inline_kernel
def _record_latency(engine: Engine, arrival_s: float, end_s: float, min_latency_s: float) -> None:
    if arrival_s < 0:
        return
    stats, latency_s = engine.stats, end_s - arrival_s
    deadline_ratio = latency_s / max(engine.deadline_factor * min_latency_s, MIN_LATENCY_S)
    stats.jobs += 1
    stats.missed += deadline_ratio > 1
    stats.total_latency_s += latency_s
    stats.max_deadline_ratio = max(stats.max_deadline_ratio, deadline_ratio)
    engine.latency_buffer[engine.buffered_count] = latency_s
    engine.buffered_count += 1
    if engine.buffered_count == LATENCY_BUFFER_SIZE:
        _flush_latencies(engine)


@jit_kernel
def _flush_latencies(engine: Engine) -> None:
    """Add the buffered latencies to the histogram. In a loop of their own, no load waits for a logarithm."""
    buffer = engine.latency_buffer
    for index in range(engine.buffered_count):
        buffer[index] = BINS_PER_E * math.log(max(buffer[index] * (1 / MIN_LATENCY_S), 1.0))
    for index in range(engine.buffered_count):
        engine.stats.bins[min(int(buffer[index]), LATENCY_BINS - 1)] += 1
    engine.buffered_count = 0
