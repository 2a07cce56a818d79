"""The event loop of the services simulator. It runs until a decision is due, and is independent of the policy.

After PLACE, a policy calls `assign_task` for each task and then `launch_job`. After ROUTE, it calls `extend_path` for
each link between the two racks and then `send_transfer`. Task `t` has the event `2t`, and transfer `f` has `2f + 1`.
"""

import math

from simcore.events import peek_time_s, pop_event, schedule_event
from simcore.jit import INFINITE_TIME, NONE, draw_uniform, jit_kernel, prefetch_record
from simcore.jobs import MAX_TASKS
from simcore.ledger import flush_meter_if_due, record_all_state_times, report_load_change
from simcore.linked_list import append_item, pop_first
from simcore.services.state import (
    BINS_PER_E,
    LATENCY_BINS,
    MAX_LIVE_TASKS,
    MIN_LATENCY_S,
    Engine,
    Job,
    ServiceSpec,
    Task,
)
from simcore.services.switching import acquire_path, acquire_server, compute_path_ready_s, release_path, release_server
from simcore.sharing import MAX_FLOWS, handle_flow_event, rebalance_links, start_flow

PAUSED, PLACE, ROUTE = range(3)


@jit_kernel
def advance_time(engine: Engine, until_s: float) -> int:
    """Run to the next decision and return PLACE or ROUTE. Return PAUSED if there is none up to `until_s`."""
    while not engine.overflowed:
        flush_meter_if_due(engine.ledger, engine.now_s)
        if engine.sender != NONE:
            if _send_next_output(engine):
                return ROUTE
            continue
        pending = engine.next_arrival < engine.arrival_count
        arrival_s = engine.arrivals[engine.next_arrival].time_s if pending else INFINITE_TIME
        if engine.network.dirty_links.size and peek_time_s(engine.queue) > engine.now_s:
            rebalance_links(engine.network, engine.queue, engine.now_s)  # once per timestamp
        next_s = min(arrival_s, peek_time_s(engine.queue))
        if next_s > until_s or next_s == INFINITE_TIME:
            break
        engine.now_s = next_s
        if arrival_s == next_s:
            if _admit_job(engine):
                return PLACE
        else:
            event = pop_event(engine.queue)
            if event & 1:
                _handle_transfer_event(engine, event >> 1)
            else:
                _finish_task(engine, event >> 1)
    return PAUSED


@jit_kernel
def get_pending_service(engine: Engine) -> ServiceSpec:
    """Return the service of the job that is pending placement."""
    return engine.services[engine.jobs[engine.job].service]


@jit_kernel
def can_host(engine: Engine, position: int, server: int) -> bool:
    """Return whether `server` may run the pending job's task at `position`, given the servers of its parents."""
    service = get_pending_service(engine)
    spec = service.specs[position]
    if not engine.servers[server].pools >> spec.pool & 1:
        return False
    if service.spread:
        for edge in range(spec.first_input, spec.first_input + spec.inputs):
            if engine.choice[service.edges[edge].source] == server:
                return False
    return True


@jit_kernel
def assign_task(engine: Engine, position: int, server: int) -> None:
    """Assign the pending job's task at `position` to `server`, or unassign it if `server` is NONE."""
    run_s = get_pending_service(engine).specs[position].run_s
    if engine.choice[position] != NONE:
        engine.servers[engine.choice[position]].tasks -= 1
        engine.servers[engine.choice[position]].work_s -= run_s
    if server != NONE:
        prefetch_record(engine.ledger.devices[server])
        prefetch_record(engine.cables[server])
        engine.servers[server].tasks += 1
        engine.servers[server].work_s += run_s
    engine.choice[position] = server


@jit_kernel
def launch_job(engine: Engine) -> None:
    """Wake the pending job's servers and their paths to the core, and queue its tasks that have no inputs."""
    service, first = get_pending_service(engine), engine.job * engine.stride
    for position in range(service.tasks):
        spec, server = service.specs[position], engine.choice[position]
        engine.tasks[first + position].server = server
        acquire_server(engine, server)
        for index in range(spec.first_input, spec.first_input + spec.inputs):
            edge = service.edges[index]
            if engine.choice[edge.source] != server:
                engine.servers[engine.choice[edge.source]].sending_bytes += edge.size_bytes
                engine.servers[server].receiving_bytes += edge.size_bytes
        if spec.inputs == 0:
            _queue_task(engine, first + position)


@jit_kernel
def get_pending_racks(engine: Engine) -> tuple[int, int]:
    """Return the source and target racks of the transfer that is pending routing."""
    transfer = engine.transfers[engine.transfer]
    return engine.servers[transfer.source].rack, engine.servers[engine.tasks[transfer.target].server].rack


@jit_kernel
def extend_path(engine: Engine, link: int) -> None:
    """Append `link` to the path of the pending transfer."""
    flow = engine.network.flows[engine.transfer]
    flow.hops[flow.length].link = link
    flow.length += 1
    _prefetch_link(engine, link)


@jit_kernel
def send_transfer(engine: Engine) -> None:
    """Complete the pending transfer's path, wake its devices, and start the flow once all of them are active."""
    index = engine.transfer
    transfer = engine.transfers[index]
    extend_path(engine, 2 * engine.tasks[transfer.target].server + 1)
    if acquire_path(engine, engine.network.flows[index]) and engine.wake_above_flows:
        for other in range(engine.used_transfer_slots):
            if other != index and not engine.transfers[other].started:
                _schedule_transfer_start(engine, other)
    if not _schedule_transfer_start(engine, index):
        _handle_transfer_event(engine, index)


@jit_kernel
def read_ledger(engine: Engine, now_s: float) -> None:
    """Advance the clock to `now_s` and record all energy up to it. No event may remain before `now_s`."""
    engine.now_s = now_s
    record_all_state_times(engine.ledger, now_s)
    for type_index in range(len(engine.done_core_s)):
        engine.done_core_s[type_index] = engine.started_core_s[type_index]
    for index in range(engine.job_slot_count * engine.stride):
        task = engine.tasks[index]
        if task.running:
            server = engine.servers[task.server]
            engine.done_core_s[server.type_index] -= min(task.end_s - now_s, task.run_s / server.speed)


@jit_kernel
def _admit_job(engine: Engine) -> bool:
    if engine.free_job != NONE:
        engine.job, engine.free_job = engine.free_job, engine.jobs[engine.free_job].next_free
    elif (engine.job_slot_count + 1) * engine.stride <= MAX_LIVE_TASKS:
        engine.job, engine.job_slot_count = engine.job_slot_count, engine.job_slot_count + 1
    else:
        engine.overflowed = True
        return False
    job = engine.jobs[engine.job]
    job.arrival_s, job.service = engine.now_s, engine.arrivals[engine.next_arrival].service
    service = engine.services[job.service]
    job.unfinished = service.tasks
    shortest_s = 0.0
    for position in range(service.tasks):
        shortest_s = max(shortest_s, _sample_task(engine, service, position).end_s)
    job.deadline_s = service.deadline_factor * shortest_s
    engine.next_arrival += 1
    engine.admitted += 1
    return True


@jit_kernel
def _sample_task(engine: Engine, service: ServiceSpec, position: int) -> Task:
    """Initialize a task. Its run time depends only on the seed and the job's sequence number, not on the policy."""
    first, spec = engine.job * engine.stride, service.specs[position]
    task = engine.tasks[first + position]
    sample = draw_uniform(engine.seed, engine.admitted * MAX_TASKS + position)
    task.run_s = spec.run_s * (-math.log1p(-sample) if service.exponential else 1 + service.jitter * (2 * sample - 1))
    task.job, task.position, task.pending_inputs = engine.job, position, spec.inputs
    engine.choice[position] = NONE
    if engine.now_s >= 0:
        spec.total_s += task.run_s
    start_s = 0.0
    for index in range(spec.first_input, spec.first_input + spec.inputs):
        edge = service.edges[index]
        start_s = max(start_s, engine.tasks[first + edge.source].end_s + edge.min_transfer_s)
    task.end_s = start_s + task.run_s / spec.max_speed
    return task


@jit_kernel
def _queue_task(engine: Engine, index: int) -> None:
    task = engine.tasks[index]
    server = engine.servers[task.server]
    if server.busy < server.cores:
        server.busy += 1
        _run_task(engine, index)
    else:
        append_item(server.queue, engine.tasks, index)


@jit_kernel
def _run_task(engine: Engine, index: int) -> None:
    """Run a task that has acquired a core. Execution starts when its server is active and its path is powered."""
    task = engine.tasks[index]
    server = engine.servers[task.server]
    run_s = task.run_s / server.speed
    start_s = max(engine.now_s, engine.ledger.devices[task.server].ready_s, server.path_ready_s)
    report_load_change(engine.ledger, start_s, server.core_w, engine.now_s)
    task.end_s = start_s + run_s
    task.running = True
    engine.started_core_s[server.type_index] += run_s
    schedule_event(engine.queue, 2 * index, task.end_s)


@jit_kernel
def _finish_task(engine: Engine, index: int) -> None:
    task = engine.tasks[index]
    server = engine.servers[task.server]
    task.running = False
    report_load_change(engine.ledger, engine.now_s, -server.core_w, engine.now_s)
    server.tasks -= 1
    server.work_s -= engine.services[engine.jobs[task.job].service].specs[task.position].run_s
    if server.queue.first == NONE:
        server.busy -= 1
    else:
        _run_task(engine, pop_first(server.queue, engine.tasks))
    engine.sender, engine.sent = index, 0


@jit_kernel
def _send_next_output(engine: Engine) -> bool:
    """Send the sender's next output, and return whether it needs a route. A path within a rack is unique."""
    task = engine.tasks[engine.sender]
    service = engine.services[engine.jobs[task.job].service]
    spec = service.specs[task.position]
    if engine.sent == spec.outputs:
        engine.sender = NONE
        _retire_task(engine, task)
        return False
    edge = service.edges[service.outputs[spec.first_output + engine.sent]]
    engine.sent += 1
    target = task.job * engine.stride + edge.target
    if engine.tasks[target].server == task.server or edge.size_bytes == 0:
        _deliver_input(engine, target)
    elif _open_transfer(engine, task.server, target, edge.size_bytes):
        source_rack, target_rack = get_pending_racks(engine)
        if source_rack != target_rack:
            return True
        send_transfer(engine)
    return False


@jit_kernel
def _open_transfer(engine: Engine, source: int, target: int, size_bytes: float) -> bool:
    if engine.free_transfer != NONE:
        engine.transfer = engine.free_transfer
        engine.free_transfer = engine.transfers[engine.transfer].next_free
    elif engine.used_transfer_slots < MAX_FLOWS:
        engine.transfer, engine.used_transfer_slots = engine.used_transfer_slots, engine.used_transfer_slots + 1
    else:
        engine.overflowed = True
        return False
    transfer, flow = engine.transfers[engine.transfer], engine.network.flows[engine.transfer]
    transfer.source, transfer.target, transfer.size_bytes = source, target, size_bytes
    transfer.started, transfer.start_s = False, INFINITE_TIME
    flow.event, flow.length = 2 * engine.transfer + 1, 0
    extend_path(engine, 2 * source)
    _prefetch_link(engine, 2 * engine.tasks[target].server + 1)
    acquire_server(engine, source)  # active until the transfer ends
    return True


@jit_kernel
def _prefetch_link(engine: Engine, link: int) -> None:
    prefetch_record(engine.network.links[link])
    prefetch_record(engine.cables[link >> 1])
    prefetch_record(engine.ledger.devices[engine.server_count + (link >> 1)])


@jit_kernel
def _schedule_transfer_start(engine: Engine, index: int) -> bool:
    """Schedule a transfer to start when its path and target are active. Return False if it can start immediately."""
    transfer, flow = engine.transfers[index], engine.network.flows[index]
    target = engine.ledger.devices[engine.tasks[transfer.target].server]
    start_s = max(compute_path_ready_s(engine, flow), target.ready_s)
    if transfer.start_s == INFINITE_TIME and start_s == engine.now_s:
        return False
    if start_s < transfer.start_s:
        transfer.start_s = start_s
        schedule_event(engine.queue, flow.event, start_s)
    return True


@jit_kernel
def _handle_transfer_event(engine: Engine, index: int) -> None:
    transfer = engine.transfers[index]
    if not transfer.started:
        transfer.started = True
        start_flow(engine.network, engine.queue, index, transfer.size_bytes, engine.now_s)
    elif handle_flow_event(engine.network, engine.queue, index, engine.now_s):
        release_path(engine, engine.network.flows[index])
        release_server(engine, transfer.source)
        engine.servers[transfer.source].sending_bytes -= transfer.size_bytes
        engine.servers[engine.tasks[transfer.target].server].receiving_bytes -= transfer.size_bytes
        transfer.next_free, engine.free_transfer = engine.free_transfer, index
        _deliver_input(engine, transfer.target)


@jit_kernel
def _deliver_input(engine: Engine, index: int) -> None:
    engine.tasks[index].pending_inputs -= 1
    if engine.tasks[index].pending_inputs == 0:
        _queue_task(engine, index)


@jit_kernel
def _retire_task(engine: Engine, task: Task) -> None:
    release_server(engine, task.server)
    job = engine.jobs[task.job]
    job.unfinished -= 1
    if job.unfinished == 0:
        job.next_free, engine.free_job = engine.free_job, task.job
        if job.arrival_s >= 0:
            _record_latency(engine, job)


@jit_kernel
def _record_latency(engine: Engine, job: Job) -> None:
    stats, latency_s = engine.latency_stats[job.service], engine.now_s - job.arrival_s
    stats.jobs += 1
    stats.missed += latency_s > job.deadline_s
    stats.total_latency_s += latency_s
    stats.max_deadline_ratio = max(stats.max_deadline_ratio, latency_s / job.deadline_s)
    bin_position = BINS_PER_E * math.log(max(latency_s / MIN_LATENCY_S, 1.0))
    stats.bins[min(int(bin_position), LATENCY_BINS - 1)] += 1
