"""The routers, which each select one of the shortest paths between two racks."""

from optim.placement.policies.state import ELASTIC, LIGHTEST, PLANNED, Dispatcher, RackCandidates, draw_index
from optim.placement.policies.weights import compute_link_weight
from simcore.jit import INFINITE_TIME, NONE, jit_kernel
from simcore.services.engine import extend_path, get_pending_racks
from simcore.services.state import ROUTE_BLOCK_BITS, Engine


@jit_kernel
def route_transfer(engine: Engine, dispatcher: Dispatcher) -> None:
    """Build the due transfer's path. If the router finds no path with capacity, use a random shortest path."""
    source, target = get_pending_racks(engine)
    transfer = engine.transfers[engine.transfer]
    max_delay_s = (
        dispatcher.queue_delay_fraction
        * engine.services[engine.jobs[engine.tasks[transfer.target].job].service].slack_s
    )
    has_path = (
        dispatcher.router == LIGHTEST
        and find_min_weight_path(engine, dispatcher, source, target, transfer.size_bytes, max_delay_s, INFINITE_TIME)
        < INFINITE_TIME
    )
    if dispatcher.router == PLANNED:
        has_path = _find_leftmost_path(engine, dispatcher, source, target, transfer.size_bytes / max_delay_s, True)
    if dispatcher.router in (ELASTIC, PLANNED) and not has_path:
        has_path = _find_leftmost_path(engine, dispatcher, source, target, transfer.size_bytes / max_delay_s, False)
    if has_path:
        _trace_path(engine, dispatcher, source, target)
    else:
        _build_random_path(engine, dispatcher, source, target)


@jit_kernel
def find_min_weight_path(
    engine: Engine,
    dispatcher: Dispatcher,
    source: int,
    target: int,
    size_bytes: float,
    max_delay_s: float,
    limit: float,
) -> float:
    """Return the minimum sum of Algorithm 3's weights between two racks, or infinity if it is not below `limit`.

    Every link leads closer to the target, so a switch's weight is final when the breadth-first search dequeues it.
    """
    _start_search(dispatcher, source)
    min_ingress_j = dispatcher.min_ingress_byte_j * size_bytes
    head, tail = 0, 1
    while head < tail:
        switch = dispatcher.frontier[head]
        head += 1
        switch_weight = dispatcher.nodes[switch].weight
        exit_offset = _get_exit_offset(engine, switch, target)
        for exit_index in range(exit_offset + 1, exit_offset + 1 + engine.exits[exit_offset]):
            link = engine.exits[exit_index]
            node = dispatcher.nodes[_get_link_head(engine, link)]
            is_visited = node.search_id == dispatcher.search_id
            remaining_j = 0.0 if _get_link_head(engine, link) == target else min_ingress_j
            bound = node.weight if is_visited else limit - remaining_j
            if switch_weight < bound:
                weight = switch_weight + compute_link_weight(
                    engine, dispatcher, link, size_bytes, max_delay_s, bound - switch_weight
                )
                if weight < bound:
                    node.search_id, node.weight, node.link = dispatcher.search_id, weight, link
                    if not is_visited:
                        dispatcher.frontier[tail] = _get_link_head(engine, link)
                        tail += 1
    target_node = dispatcher.nodes[target]
    return target_node.weight if target_node.search_id == dispatcher.search_id else INFINITE_TIME


@jit_kernel
def bound_path_weight(
    engine: Engine, dispatcher: Dispatcher, source: int, target: int, size_bytes: float, max_delay_s: float
) -> float:
    """Return a lower bound on `find_min_weight_path`, from the path's first and last link."""
    egress_weight = _compute_min_exit_weight(
        engine,
        dispatcher,
        dispatcher.sources[source],
        _get_exit_offset(engine, source, target),
        0,
        size_bytes,
        max_delay_s,
    )
    ingress_weight = _compute_min_exit_weight(
        engine,
        dispatcher,
        dispatcher.targets[target],
        _get_exit_offset(engine, target, source),
        1,
        size_bytes,
        max_delay_s,
    )
    # Between directly connected racks, the first and the last link can be the same.
    racks_adjacent = dispatcher.min_path_byte_j <= dispatcher.min_ingress_byte_j
    return max(egress_weight, ingress_weight) if racks_adjacent else egress_weight + ingress_weight


@jit_kernel
def _compute_min_exit_weight(
    engine: Engine,
    dispatcher: Dispatcher,
    candidates: RackCandidates,
    exit_offset: int,
    reverse: int,
    size_bytes: float,
    max_delay_s: float,
) -> float:
    if candidates.exit_offset != exit_offset:
        candidates.exit_offset, candidates.min_exit_weight = exit_offset, INFINITE_TIME
        for link in engine.exits[exit_offset + 1 : exit_offset + 1 + engine.exits[exit_offset]]:
            weight = compute_link_weight(
                engine, dispatcher, link ^ reverse, size_bytes, max_delay_s, candidates.min_exit_weight
            )
            candidates.min_exit_weight = min(candidates.min_exit_weight, weight)
    return candidates.min_exit_weight


@jit_kernel
def _find_leftmost_path(
    engine: Engine, dispatcher: Dispatcher, source: int, target: int, min_rate: float, ready_only: bool
) -> bool:
    """Search depth-first for the leftmost path on which a new flow gets `min_rate`, as ElasticTree does."""
    _start_search(dispatcher, source)
    switch = source
    while switch != target:
        link = _find_leftmost_exit(engine, dispatcher, _get_exit_offset(engine, switch, target), min_rate, ready_only)
        if link != NONE:
            switch = _get_link_head(engine, link)
            dispatcher.nodes[switch].search_id, dispatcher.nodes[switch].link = dispatcher.search_id, link
        elif switch == source:
            return False
        else:
            switch = _get_link_head(engine, dispatcher.nodes[switch].link ^ 1)
    return True


@jit_kernel
def _find_leftmost_exit(
    engine: Engine, dispatcher: Dispatcher, exit_offset: int, min_rate: float, ready_only: bool
) -> int:
    for exit_index in range(exit_offset + 1, exit_offset + 1 + engine.exits[exit_offset]):
        index = engine.exits[exit_index]
        link, cards = engine.network.links[index], engine.cables[index >> 1].cards
        if (
            dispatcher.nodes[_get_link_head(engine, index)].search_id != dispatcher.search_id
            and link.capacity >= min_rate * (link.flows + 1)
            and (not ready_only or (dispatcher.card_ready[cards[0]] and dispatcher.card_ready[cards[1]]))
        ):
            return index
    return NONE


@jit_kernel
def _build_random_path(engine: Engine, dispatcher: Dispatcher, source: int, target: int) -> None:
    """Build a path by equal-cost multipath routing: a random shortest-path link at each switch."""
    switch = source
    while switch != target:
        exit_offset = _get_exit_offset(engine, switch, target)
        exit_index = (
            exit_offset
            + 1
            + (draw_index(dispatcher, engine.exits[exit_offset]) if engine.exits[exit_offset] > 1 else 0)
        )
        extend_path(engine, engine.exits[exit_index])
        switch = engine.exit_heads[exit_index]


@jit_kernel
def _trace_path(engine: Engine, dispatcher: Dispatcher, source: int, target: int) -> None:
    """Build the path that the last search found, from the predecessor links of its nodes."""
    count, switch = 0, target
    while switch != source:
        dispatcher.frontier[count] = dispatcher.nodes[switch].link
        switch = _get_link_head(engine, dispatcher.frontier[count] ^ 1)
        count += 1
    for index in range(count - 1, -1, -1):
        extend_path(engine, dispatcher.frontier[index])


@jit_kernel
def _start_search(dispatcher: Dispatcher, source: int) -> None:
    dispatcher.search_id += 1
    dispatcher.frontier[0] = source
    dispatcher.nodes[source].search_id, dispatcher.nodes[source].weight = dispatcher.search_id, 0.0


@jit_kernel
def _get_exit_offset(engine: Engine, switch: int, rack: int) -> int:
    """Return the offset in `engine.exits` of the number of links from `switch` towards `rack`. The links follow it."""
    block_start = engine.route_blocks[rack * engine.blocks_per_rack + (switch >> ROUTE_BLOCK_BITS)]
    return engine.route_offsets[block_start + (switch & ((1 << ROUTE_BLOCK_BITS) - 1))]


@jit_kernel
def _get_link_head(engine: Engine, link: int) -> int:
    """Return the switch at which a directed link ends."""
    return engine.cables[link >> 1].switches[1 - (link & 1)]
