"""The run-time placer of `plan`: it keeps the minimum number of servers active, and those fully loaded.

Each pool lists its servers in the plan's order, and a prefix of that list is active. A server is activated when the
mean backlog exceeds the delay budget, `queue_delay_fraction` of the deadline. The last one is deactivated when the
backlog is well below that. A server is therefore either fully loaded or asleep. If the forecast is too low, the prefix
extends past the planned servers.

The active servers of a rack form a ring, and a task's children run on the next server in it. Data then crosses one
switch, and each direction of each cable carries one server's flows, with no contention from a third server.
"""

from optim.placement.policies.state import Dispatcher, Pool, draw_index
from simcore.jit import INFINITE_TIME, NONE, jit_kernel
from simcore.ledger import limit_sleep
from simcore.services.engine import assign_task, can_host, get_pending_service
from simcore.services.state import Engine
from simcore.services.switching import get_next_uplink, limit_card_sleep

_SCALE_DOWN_FRACTION = 0.7  # of the backlog at which a server is activated
_RESIZES_PER_BUDGET = 16  # evaluations of a pool's size per delay budget
_LONG_TASK_CORE_FRACTION = 0.8  # of a server's cores that long tasks may occupy
_SAMPLE_SIZE = 6  # servers compared for a root task


@jit_kernel
def place_by_plan(engine: Engine, dispatcher: Dispatcher) -> None:
    """Assign the due job's tasks to active servers, and resize their pools as needed."""
    service = get_pending_service(engine)
    for position in range(service.tasks):
        pool = dispatcher.pools[service.specs[position].pool]
        if engine.now_s >= pool.next_resize_s:
            _resize_pool(engine, dispatcher, pool)
        server = _place_long_task(engine, pool, position) if service.specs[position].run_s > pool.deadline_s else NONE
        if server == NONE and service.specs[position].inputs:
            server = _place_child_task(engine, dispatcher, pool, position)
        elif server == NONE:
            server = _place_root_task(engine, dispatcher, pool, position)
        while server == NONE:
            _set_active_count(engine, dispatcher, pool, _increment_count(pool, pool.active_count))
            server = _find_least_backlogged(engine, dispatcher, pool, position, NONE)
        assign_task(engine, position, server)


@jit_kernel
def apply_sleep_limits(engine: Engine, dispatcher: Dispatcher) -> None:
    """Keep the hardware that is ready, or was active since the last call, out of deep sleep. Release the rest."""
    ledger = engine.ledger
    for pool in dispatcher.pools[: dispatcher.pool_count]:
        _set_active_count(engine, dispatcher, pool, _increment_count(pool, pool.active_count - 1))
        for server in pool.servers[: pool.recent_max_count]:
            _wake_server(engine, dispatcher, server)
        pool.recent_max_count = pool.active_count
    for server in range(engine.server_count):
        device = ledger.devices[server]
        deepest_state = ledger.sequences[device.sequence].state_count - 1
        limit_sleep(
            ledger,
            device,
            dispatcher.server_sleep_limit[server] if dispatcher.server_ready[server] else deepest_state,
            engine.now_s,
        )
    for card in range(dispatcher.card_count):
        off_state = engine.cards[card].off_state
        limit_card_sleep(engine, card, dispatcher.card_sleep_limit[card] if dispatcher.card_ready[card] else off_state)


@jit_kernel
def _place_long_task(engine: Engine, pool: Pool, position: int) -> int:
    """Choose a server for a task that is longer than the pool's shortest deadline, or return NONE.

    Another service's jobs cannot queue behind such tasks. They fill the planned servers in reverse order and then the
    spare servers, and leave a few cores free on each.
    """
    for offset in range(pool.size):
        is_planned = offset < pool.planned_count - pool.active_count
        index = pool.servers[
            pool.planned_count - 1 - offset if is_planned else (offset + pool.active_count) % pool.size
        ]
        server = engine.servers[index]
        if server.tasks < _LONG_TASK_CORE_FRACTION * server.cores and can_host(engine, position, index):
            return index
    return NONE


@jit_kernel
def _place_root_task(engine: Engine, dispatcher: Dispatcher, pool: Pool, position: int) -> int:
    """Return the sampled active server with the lowest load cost for a task, including its children's cost."""
    spec, spread = get_pending_service(engine).specs[position], get_pending_service(engine).spread
    best, min_cost = NONE, INFINITE_TIME
    for sample in range(min(pool.active_count, _SAMPLE_SIZE)):
        server = pool.servers[
            sample if pool.active_count <= _SAMPLE_SIZE else draw_index(dispatcher, pool.active_count)
        ]
        cost = _compute_load_cost(engine, dispatcher, server, spec.run_s, spec.sent_bytes, 0.0)
        next_server = pool.ring_next[server] if spread else server
        if next_server != NONE and spec.children_s:
            cost += _compute_load_cost(
                engine, dispatcher, next_server, spec.children_s, 0.0, spec.sent_bytes if spread else 0.0
            )
        if cost < min_cost:
            best, min_cost = server, cost
    return best


@jit_kernel
def _place_child_task(engine: Engine, dispatcher: Dispatcher, pool: Pool, position: int) -> int:
    """Return the successor of the parent's server if it has capacity, otherwise the least backlogged server."""
    service = get_pending_service(engine)
    parent = engine.choice[service.edges[service.specs[position].first_input].source]
    if pool.is_active[parent]:
        next_server = pool.ring_next[parent] if service.spread else parent
        if (
            next_server != NONE
            and _has_capacity(engine, dispatcher, pool, next_server)
            and can_host(engine, position, next_server)
        ):
            return next_server
    return _find_least_backlogged(engine, dispatcher, pool, position, engine.servers[parent].rack)


@jit_kernel
def _find_least_backlogged(engine: Engine, dispatcher: Dispatcher, pool: Pool, position: int, rack: int) -> int:
    """Return the active server with the smallest backlog, or NONE.

    A server outside `rack` wakes more switches, so it has a penalty of one delay budget.
    """
    spec, budget_s = get_pending_service(engine).specs[position], dispatcher.queue_delay_fraction * pool.deadline_s
    best, min_cost = NONE, INFINITE_TIME
    for index in pool.servers[: pool.active_count]:
        server = engine.servers[index]
        backlog_bytes = max(server.receiving_bytes, server.sending_bytes if spec.outputs > 0 else 0.0)
        backlog_s = max(server.work_s / (server.cores * server.speed), backlog_bytes / server.nic_rate)
        backlog_s += max(dispatcher.usable_s[index] - engine.now_s, 0.0) + (0.0 if server.rack == rack else budget_s)
        if backlog_s < min_cost and can_host(engine, position, index):
            best, min_cost = index, backlog_s
    return best


@jit_kernel
def _compute_load_cost(
    engine: Engine, dispatcher: Dispatcher, index: int, run_s: float, sent_bytes: float, received_bytes: float
) -> float:
    """Return the sum of the core time and cable times of some work, each weighted by that resource's backlog."""
    server = engine.servers[index]
    wake_s = max(dispatcher.usable_s[index] - engine.now_s, 0.0)
    core_s, byte_s = 1 / (server.cores * server.speed), 1 / server.nic_rate
    return (
        run_s * core_s * (wake_s + server.work_s * core_s)
        + sent_bytes * byte_s * (wake_s + server.sending_bytes * byte_s)
        + received_bytes * byte_s * (wake_s + server.receiving_bytes * byte_s)
    )


@jit_kernel
def _has_capacity(engine: Engine, dispatcher: Dispatcher, pool: Pool, server: int) -> bool:
    return _compute_backlog_s(engine, server) < 1.5 * dispatcher.queue_delay_fraction * pool.deadline_s


@jit_kernel
def _compute_backlog_s(engine: Engine, index: int) -> float:
    """Return the maximum backlog of a server's two cable directions and, if all are occupied, its cores."""
    server = engine.servers[index]
    cable_s = max(server.sending_bytes, server.receiving_bytes) / server.nic_rate
    return max(server.work_s / (server.cores * server.speed) if server.tasks >= server.cores else 0.0, cable_s)


@jit_kernel
def _resize_pool(engine: Engine, dispatcher: Dispatcher, pool: Pool) -> None:
    """Adjust the active count to the backlog.

    Inactive servers that are still draining count too. Otherwise, one deactivation would trigger the next.
    """
    budget_s = dispatcher.queue_delay_fraction * pool.deadline_s
    pool.next_resize_s = engine.now_s + budget_s / _RESIZES_PER_BUDGET
    total_s, count = 0.0, pool.active_count
    for server in pool.servers[: pool.period_max_count]:
        # The clamp prevents a few long tasks from activating the whole pool.
        total_s += min(_compute_backlog_s(engine, server), 2 * budget_s)
    while total_s > budget_s * count and count < pool.size:
        count = _increment_count(pool, count)
    while (
        total_s < _SCALE_DOWN_FRACTION * budget_s * _decrement_count(pool, count) and _decrement_count(pool, count) > 0
    ):
        count = _decrement_count(pool, count)
    if count != pool.active_count:
        _set_active_count(engine, dispatcher, pool, count)


@jit_kernel
def _increment_count(pool: Pool, count: int) -> int:
    """Return the next larger active count that leaves no server alone in a rack that needs two."""
    return count + 1 + pool.needs_next[count]


@jit_kernel
def _decrement_count(pool: Pool, count: int) -> int:
    """Return the next smaller active count that leaves no server alone in a rack that needs two."""
    return count - 1 - (count > 1 and pool.needs_next[count - 2])


@jit_kernel
def _set_active_count(engine: Engine, dispatcher: Dispatcher, pool: Pool, count: int) -> None:
    """Activate the first `count` servers, wake those that are not ready, and rebuild each rack's ring."""
    for server in pool.servers[: pool.period_max_count]:
        pool.is_active[server] = False
    pool.active_count, pool.period_max_count, pool.recent_max_count = (
        count,
        max(pool.period_max_count, count),
        max(pool.recent_max_count, count),
    )
    for server in pool.servers[:count]:
        dispatcher.ring_tail[engine.servers[server].rack] = NONE
    for server in pool.servers[:count]:
        pool.is_active[server] = True
        _wake_server(engine, dispatcher, server)
        tail = dispatcher.ring_tail[engine.servers[server].rack]
        pool.ring_next[server] = (
            NONE if tail == NONE else tail if pool.ring_next[tail] == NONE else pool.ring_next[tail]
        )
        if tail != NONE:
            pool.ring_next[tail] = server
        dispatcher.ring_tail[engine.servers[server].rack] = server


@jit_kernel
def _wake_server(engine: Engine, dispatcher: Dispatcher, server: int) -> None:
    """Wake a server and the line cards on its path to the core, before a task needs them."""
    device = engine.ledger.devices[server]
    dispatcher.server_ready[server] = True
    if device.deepest_state > dispatcher.server_sleep_limit[server]:
        limit_sleep(engine.ledger, device, dispatcher.server_sleep_limit[server], engine.now_s)
        dispatcher.usable_s[server] = device.ready_s
    _wake_card(engine, dispatcher, engine.cables[server].cards[1], server)
    link = engine.switch_states[engine.servers[server].rack].uplink
    while link != NONE:
        for end in range(2):
            _wake_card(engine, dispatcher, engine.cables[link >> 1].cards[end], server)
        link = get_next_uplink(engine, link)


@jit_kernel
def _wake_card(engine: Engine, dispatcher: Dispatcher, card: int, server: int) -> None:
    """Apply the sleep limit of a ready card to `card`, and include its wake-up in the `usable_s` of `server`."""
    dispatcher.card_ready[card] = True
    if engine.cards[card].sleep_limit > dispatcher.card_sleep_limit[card]:
        limit_card_sleep(engine, card, dispatcher.card_sleep_limit[card])
        ready_s = engine.ledger.devices[engine.cards[card].device].ready_s
        dispatcher.usable_s[server] = max(dispatcher.usable_s[server], ready_s)
