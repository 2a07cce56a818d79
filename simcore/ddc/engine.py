"""The compiled DDC engine. It simulates each request through its chain, and returns when a decision is due.

Packets are too numerous to simulate individually. They are counted per link, and each second's count determines the
link's latency in the next second.
"""

import math
from typing import Any

from simcore import ledger
from simcore.ddc.profile import MAX_CHAIN
from simcore.ddc.queues import mdc_response_s
from simcore.ddc.state import MAX_REQUESTS, Service, State, Worker
from simcore.events import peek_time_s, pop_event, schedule_event
from simcore.jit import INFINITE_TIME, NONE, draw_uniform, jit_entry_point, jit_kernel
from simcore.linked_list import append_item, pop_first, remove_item

NEEDS_ARRIVALS, DECISION_DUE, ENDED = range(3)

# Page faults block, so senders slow down before a link's queue can grow without bound.
_MAX_LINK_UTILIZATION = 0.99


@jit_entry_point
def advance_time(states: Any, times_s: Any, services: Any, counters: Any, meters: Any) -> int:
    """Run to the end of a second or to an alarm. After the last second, finish the requests in flight.

    Args:
        states: The `State` record, in an array of length one.
        times_s: The arrival times of the current chunk, in seconds.
        services: The service index of each arrival.
        counters: The `RequestCounters` records, indexed [second, service].
        meters: A `Meter` record for each second boundary.

    Returns:
        NEEDS_ARRIVALS, DECISION_DUE or ENDED.
    """
    state = states[0]
    while True:
        ledger.flush_meter_if_due(state.ledger, state.now_s)
        if state.cursor == len(times_s) and state.more_arrivals:
            return NEEDS_ARRIVALS
        arrival_s = times_s[state.cursor] if state.cursor < len(times_s) else INFINITE_TIME
        event_s = peek_time_s(state.events)
        second_s = state.start_s + state.second + 1 if state.second < len(counters) else INFINITE_TIME
        now_s = min(arrival_s, event_s, second_s)
        if now_s == INFINITE_TIME:
            return ENDED
        state.compute_j += state.compute_w * (now_s - state.now_s)
        state.memory_j += state.memory_w * (now_s - state.now_s)
        state.now_s = now_s
        if now_s == second_s:
            _finalize_second(state, counters, meters)
            return DECISION_DUE
        if now_s == event_s:
            _handle_worker_event(state, pop_event(state.events), counters)
        else:
            service = services[state.cursor]
            state.cursor += 1
            _handle_arrival(state, service, counters)
            if _detect_rate_jump(state.service[service], now_s):
                state.alarmed = service
                return DECISION_DUE


@jit_entry_point
def acquire_resource(states: Any, first: int, stop: int) -> int:
    """Allocate and return the free resource in `range(first, stop)` that becomes idle first. One must be free."""
    state = states[0]
    best = NONE
    for index in range(first, stop):
        resource = state.resource[index]
        if not resource.held and (best == NONE or resource.busy_until_s < state.resource[best].busy_until_s):
            best = index
    state.resource[best].held = True
    ledger.acquire_device(state.ledger, state.ledger.devices[best], state.now_s)
    return best


@jit_entry_point
def start_worker(states: Any, index: int) -> None:
    """Start worker `index`, whose step, resources and link usage are set."""
    state = states[0]
    worker = state.worker[index]
    worker.live, worker.released, worker.request, worker.served = True, False, NONE, 0
    state.worker_count = max(state.worker_count, index + 1)
    free_s = max(state.resource[worker.memory].busy_until_s, state.resource[worker.compute].busy_until_s)
    schedule_event(state.events, index, max(state.now_s, free_s) + state.start_up_s)
    _update_run_times(state)


@jit_entry_point
def release_worker(states: Any, index: int) -> None:
    """Release worker `index`. Its resources can be reallocated at once, but it finishes its current request first."""
    state = states[0]
    worker = state.worker[index]
    worker.released = True
    state.resource[worker.memory].held = state.resource[worker.compute].held = False
    if state.events.position[index] == 0:
        remove_item(state.step[worker.step].idle, state.worker, worker)
        _stop_worker(state, worker)
    _update_run_times(state)


@jit_entry_point
def update_run_times(states: Any) -> None:
    """Recompute the mean run time of every worker and step, after a route has changed."""
    _update_run_times(states[0])


@jit_kernel
def _handle_arrival(state: State, service: int, counters: Any) -> None:
    service_counters = _get_counters(state, state.now_s, service, counters)
    service_counters.requests += 1
    state.arrived += 1
    index = state.free_request
    if index != NONE:
        state.free_request = state.request[index].after
    elif state.request_count < MAX_REQUESTS:
        index = state.request_count
        state.request_count += 1
    else:
        service_counters.dropped += 1
        return
    state.request[index].arrival_s, state.request[index].number = state.now_s, state.arrived
    _submit_request(state, state.service[service].first_step, index)


@jit_kernel
def _detect_rate_jump(service: Service, now_s: float) -> bool:
    """Add an arrival to the service's leaky bucket and return whether it overflows: a CUSUM test for a rate jump."""
    service.bucket -= service.alarm_per_s * (now_s - service.bucket_updated_s)
    service.bucket_updated_s = now_s
    service.fill_count += 1
    if service.bucket <= 0:
        service.bucket, service.fill_count, service.fill_start_s = 0.0, 0, now_s
    service.bucket += 1
    if service.bucket <= service.alarm_depth or now_s == service.fill_start_s:
        return False
    service.per_s = service.fill_count / (now_s - service.fill_start_s)
    service.bucket, service.alarm_depth = 0.0, INFINITE_TIME
    return True


@jit_kernel
def _submit_request(state: State, step_index: int, request: int) -> None:
    step = state.step[step_index]
    if step.idle.first != NONE:
        _start_request(state, pop_first(step.idle, state.worker), request)
    else:
        append_item(step.queue, state.request, request)
        step.waiting += 1


@jit_kernel
def _start_request(state: State, index: int, request: int) -> None:
    worker = state.worker[index]
    worker.request = request
    worker.served += 1
    # The sample depends only on the request and its position in the chain, so every policy gets the same work.
    exponential_sample = -math.log(
        1 - draw_uniform(state.seed, state.request[request].number * MAX_CHAIN + worker.step % MAX_CHAIN)
    )
    end_s = state.now_s + worker.run_s * (1 + state.variation * (exponential_sample - 1))
    memory, compute = state.resource[worker.memory], state.resource[worker.compute]
    memory.busy_until_s = compute.busy_until_s = end_s
    state.memory_w += memory.busy_w
    state.compute_w += compute.busy_w
    ledger.report_load_change(state.ledger, state.now_s, memory.busy_w + compute.busy_w, state.now_s)
    schedule_event(state.events, index, end_s)


@jit_kernel
def _handle_worker_event(state: State, index: int, counters: Any) -> None:
    worker = state.worker[index]
    step, request = state.step[worker.step], worker.request
    if request != NONE:
        worker.request = NONE
        memory, compute = state.resource[worker.memory], state.resource[worker.compute]
        state.memory_w -= memory.busy_w
        state.compute_w -= compute.busy_w
        ledger.report_load_change(state.ledger, state.now_s, -(memory.busy_w + compute.busy_w), state.now_s)
        if step.next_step != NONE:
            _submit_request(state, step.next_step, request)
        else:
            arrival_s = state.request[request].arrival_s
            latency_s = state.now_s - arrival_s + state.service[step.service].entry_s
            _get_counters(state, arrival_s, step.service, counters).latency_s += latency_s
            _free_request(state, request)
    if worker.released:
        _stop_worker(state, worker)
    else:
        _dispatch_next_request(state, index, counters)


@jit_kernel
def _dispatch_next_request(state: State, index: int, counters: Any) -> None:
    step = state.step[state.worker[index].step]
    while step.waiting:
        request = pop_first(step.queue, state.request)
        step.waiting -= 1
        arrival_s = state.request[request].arrival_s
        if state.now_s - arrival_s <= state.timeout_s:
            _start_request(state, index, request)
            return
        _get_counters(state, arrival_s, step.service, counters).dropped += 1
        _free_request(state, request)
    append_item(step.idle, state.worker, index)


@jit_kernel
def _stop_worker(state: State, worker: Worker) -> None:
    worker.live = False
    ledger.release_device(state.ledger.devices[worker.memory], state.now_s)
    ledger.release_device(state.ledger.devices[worker.compute], state.now_s)


@jit_kernel
def _free_request(state: State, request: int) -> None:
    state.request[request].after = state.free_request
    state.free_request = request


@jit_kernel
def _get_counters(state: State, arrival_s: float, service: int, counters: Any) -> Any:
    return counters[min(int(arrival_s - state.start_s), len(counters) - 1), service]


@jit_kernel
def _finalize_second(state: State, counters: Any, meters: Any) -> None:
    for service in range(state.service_count):
        state.service[service].per_s = counters[state.second, service].requests
    state.second += 1
    state.alarmed = NONE
    _read_meter(state, meters[state.second])
    _update_link_latencies(state)
    _update_run_times(state)


@jit_kernel
def _read_meter(state: State, meter: Any) -> None:
    ledger.record_all_state_times(state.ledger, state.now_s)
    meter.compute_j, meter.memory_j = state.compute_j, state.memory_j
    for index in range(state.pool_count):
        power_states = state.ledger.sequences[index].states
        meter.resource_s += power_states[0].spent_s
        energy_j = power_states[0].spent_s * power_states[0].power_w + power_states[1].spent_s * power_states[1].power_w
        if index < state.compute_pool_count:
            meter.compute_j += energy_j
        else:
            meter.memory_j += energy_j


@jit_kernel
def _update_link_latencies(state: State) -> None:
    for index in range(state.link_count):
        state.link[index].packets_per_s = 0.0
    for index in range(state.worker_count):
        worker = state.worker[index]
        for usage_index in range(worker.usage_count):
            state.link[worker.usage[usage_index].link].packets_per_s += (
                worker.served * worker.usage[usage_index].packets
            )
        worker.served = 0
    for index in range(state.link_count):
        link = state.link[index]
        carried_per_s = min(link.packets_per_s, _MAX_LINK_UTILIZATION * link.lanes / state.packet_s)
        link.latency_s = link.propagation_s + mdc_response_s(carried_per_s, link.lanes, state.packet_s)


@jit_kernel
def _update_run_times(state: State) -> None:
    for index in range(state.step_count):
        state.step[index].workers, state.step[index].run_s = 0, 0.0
    for index in range(state.worker_count):
        worker = state.worker[index]
        if worker.live and not worker.released:
            worker.run_s = worker.local_s
            for usage_index in range(worker.usage_count):
                worker.run_s += (
                    worker.usage[usage_index].crossings * state.link[worker.usage[usage_index].link].latency_s
                )
            step = state.step[worker.step]
            step.workers += 1
            step.run_s += (worker.run_s - step.run_s) / step.workers
