"""The cooperative network-server (CNS) algorithm: the servers and path of minimum weight for each linked task pair.

The paper enumerates every pair of servers and every path. This is a branch-and-bound search with the same minimum. A
server is weighed only if the load of its cable allows a pair that is better than the best so far. Servers in one rack
share their paths, so a source needs only the two best targets of its own rack, and the best of each other rack if a
lower bound on the path allows an improvement. Identical servers that have never been used have equal weights, so two of
them represent all.
"""

from optim.placement.policies.paths import bound_path_weight, find_min_weight_path
from optim.placement.policies.state import Dispatcher, RackCandidates
from optim.placement.policies.weights import compute_link_weight, compute_server_weight, is_delay_below
from simcore.jit import INFINITE_TIME, NONE, jit_inline_kernel, jit_kernel
from simcore.ledger import get_power_state
from simcore.services.engine import assign_task, can_host, get_pending_service
from simcore.services.state import Engine

# Awake servers with free capacity rank first, then sleeping ones, then full ones. One tier exceeds any energy weight.
TIER_WEIGHT = 2.0**34
_TIE_FACTOR = 1 + 1e-12  # raises a lower bound above its rounding error, so that it prunes equal weights


@jit_kernel
def place_by_cns(engine: Engine, dispatcher: Dispatcher) -> None:
    """Assign the due job's tasks to servers, one linked pair at a time."""
    service, pair = get_pending_service(engine), dispatcher.pair
    for position in range(service.tasks):
        if engine.choice[position] == NONE:
            edge = _find_leading_edge(engine, position)
            pair.parent, pair.child, pair.size_bytes = NONE, position, 0.0
            pair.max_delay_s = dispatcher.queue_delay_fraction * service.slack_s
            if edge != NONE:
                spec = service.edges[edge]
                pair.parent, pair.child, pair.size_bytes = spec.source, spec.target, spec.size_bytes
            _find_best_pair(engine, dispatcher, False)
            if pair.weight >= TIER_WEIGHT:
                _find_best_pair(engine, dispatcher, True)
            if pair.parent == position:
                _assign_server(engine, dispatcher, position, pair.source)
            _assign_server(engine, dispatcher, pair.child, pair.target)
    if dispatcher.has_sleeping_server:
        _remove_sleeping_servers(engine, dispatcher)


@jit_kernel
def _find_leading_edge(engine: Engine, position: int) -> int:
    """Return the edge that determines a task's server, or NONE.

    This is its largest input or, for a root task, an output to a task that has no other parent.
    """
    service = get_pending_service(engine)
    spec, leading = service.specs[position], NONE
    for edge in range(spec.first_input, spec.first_input + spec.inputs):
        if leading == NONE or service.edges[edge].size_bytes > service.edges[leading].size_bytes:
            leading = edge
    for index in range(spec.first_output, spec.first_output + spec.outputs):
        if leading == NONE and service.specs[service.edges[service.outputs[index]].target].inputs == 1:
            leading = service.outputs[index]
    return leading


@jit_kernel
def _find_best_pair(engine: Engine, dispatcher: Dispatcher, include_all: bool) -> None:
    """Store the minimum weight, and its source and target servers, in `dispatcher.pair`.

    Only awake servers with free capacity are searched, unless `include_all` is true.
    """
    service, pair = get_pending_service(engine), dispatcher.pair
    pair.include_all, pair.weight = include_all, INFINITE_TIME
    servers = dispatcher.searched[: _select_servers(engine, dispatcher)]
    if pair.parent == NONE or not service.spread:
        _search_single_servers(engine, dispatcher, servers)
    if pair.parent == NONE:
        return
    dispatcher.search_id += 1
    dispatcher.rack_count = 0
    pair.min_target_weight = _bound_endpoint_weight(engine, dispatcher, pair.child)
    min_source_weight = _search_within_racks(engine, dispatcher, servers)
    # From here on, this bounds everything except the target of a pair in different racks.
    pair.min_source_weight = min_source_weight + dispatcher.min_path_byte_j * pair.size_bytes
    if pair.min_source_weight + pair.min_target_weight < pair.weight:
        max_extra_s = _compute_max_extra_s(dispatcher)
        for server in servers:
            if _may_improve(engine, dispatcher, 2 * server + 1, max_extra_s):
                _add_rack(engine, dispatcher, engine.servers[server].rack)
        _search_across_racks(engine, dispatcher)


@jit_kernel
def _select_servers(engine: Engine, dispatcher: Dispatcher) -> int:
    """Fill `dispatcher.searched`, and return its length."""
    include_all, count = bool(dispatcher.pair.include_all), 0
    servers = dispatcher.candidates if include_all else dispatcher.awake
    for index in range(dispatcher.candidate_count if include_all else dispatcher.awake_count):
        dispatcher.searched[count] = servers[index]
        count += include_all | (not _is_full(engine, dispatcher, servers[index]))
    return count


@jit_kernel
def _search_single_servers(engine: Engine, dispatcher: Dispatcher, servers: list[int]) -> None:
    """Find the best placement without a transfer: of a task without a parent, or on the parent's server."""
    pair = dispatcher.pair
    parent_server = NONE if pair.parent == NONE else engine.choice[pair.parent]
    if parent_server != NONE:
        pair.weight, pair.target = _weigh_server(engine, dispatcher, parent_server, pair.child), parent_server
        return
    for server in servers:
        weight = _weigh_server(engine, dispatcher, server, pair.child)
        if pair.parent != NONE:
            weight += _weigh_server(engine, dispatcher, server, pair.parent)
        if weight < pair.weight:
            pair.weight, pair.source, pair.target = weight, server, server


@jit_kernel
def _search_within_racks(engine: Engine, dispatcher: Dispatcher, servers: list[int]) -> float:
    """Pair each source with the best target in its rack. Return the minimum weight of a source that was not pruned."""
    pair = dispatcher.pair
    parent_server = engine.choice[pair.parent]
    if parent_server != NONE:
        pair.min_source_weight = _weigh_cable(engine, dispatcher, 2 * parent_server, INFINITE_TIME)
        _add_source(engine, dispatcher, parent_server, pair.min_source_weight)
        return pair.min_source_weight
    pair.min_source_weight = _bound_endpoint_weight(engine, dispatcher, pair.parent)
    min_weight, max_extra_s = INFINITE_TIME, _compute_max_extra_s(dispatcher)
    first_server = _find_idle_source(engine, servers)
    for index in range(0 if first_server == NONE else -1, len(servers)):
        server = servers[index] if index >= 0 else first_server
        if _may_improve(engine, dispatcher, 2 * server, max_extra_s):
            limit = pair.weight - pair.min_target_weight
            weight = _weigh_endpoint(engine, dispatcher, 2 * server, pair.parent, limit)
            if weight < limit:
                _add_source(engine, dispatcher, server, weight)
                min_weight, max_extra_s = min(min_weight, weight), _compute_max_extra_s(dispatcher)
                if max_extra_s <= 0:
                    break
    return min_weight


@jit_kernel
def _find_idle_source(engine: Engine, servers: list[int]) -> int:
    """Return the first of `servers` without an outgoing flow, or NONE. Its weight prunes most other sources."""
    for server in servers:
        if not engine.network.links[2 * server].flows:
            return server
    return NONE


@jit_kernel
def _add_source(engine: Engine, dispatcher: Dispatcher, server: int, weight: float) -> None:
    pair, rack = dispatcher.pair, engine.servers[server].rack
    _add_rack(engine, dispatcher, rack)
    sources, targets = dispatcher.sources[rack], dispatcher.targets[rack]
    # Of two equal pairs in a rack, the lighter source wins: a sleeping target can wake while the source's task runs.
    wins_tie = weight < sources.best_weight < INFINITE_TIME and sources.best == pair.source != pair.target
    _insert_candidate(sources, server, weight)
    pair_weight = weight + (targets.second_weight if targets.best == server else targets.best_weight)
    if pair_weight < pair.weight or (wins_tie and pair_weight == pair.weight):
        pair.weight, pair.source = pair_weight, server
        pair.target = targets.second if targets.best == server else targets.best


@jit_kernel
def _add_rack(engine: Engine, dispatcher: Dispatcher, rack: int) -> None:
    """On the first call for `rack` in a search, reset its sources and find its two best targets."""
    if dispatcher.rack_search_id[rack] == dispatcher.search_id:
        return
    dispatcher.rack_search_id[rack] = dispatcher.search_id
    dispatcher.rack_count = _insert_sorted(dispatcher.racks, dispatcher.rack_count, rack)
    pair, sources, targets = dispatcher.pair, dispatcher.sources[rack], dispatcher.targets[rack]
    sources.best_weight = sources.second_weight = targets.best_weight = targets.second_weight = INFINITE_TIME
    sources.exit_offset = targets.exit_offset = NONE
    max_extra_s = _compute_max_extra_s(dispatcher)
    for index in range(dispatcher.rack_starts[rack], dispatcher.rack_starts[rack + 1]):
        server = dispatcher.rack_servers[index]
        is_searched = dispatcher.is_candidate[server] if pair.include_all else dispatcher.is_awake[server]
        has_capacity = bool(pair.include_all) | (not _is_full(engine, dispatcher, server))
        if bool(is_searched) & has_capacity & _may_improve(engine, dispatcher, 2 * server + 1, max_extra_s):
            limit = min(targets.second_weight, pair.weight - pair.min_source_weight)
            weight = _weigh_endpoint(engine, dispatcher, 2 * server + 1, pair.child, limit)
            if weight < limit:
                _insert_candidate(targets, server, weight)
                if targets.second_weight <= pair.min_target_weight:
                    break


@jit_kernel
def _bound_endpoint_weight(engine: Engine, dispatcher: Dispatcher, position: int) -> float:
    """Return a lower bound on the weight of any server and its cable for the task at `position`."""
    run_j = dispatcher.min_run_w * get_pending_service(engine).specs[position].run_s
    return (run_j + dispatcher.min_endpoint_byte_j * dispatcher.pair.size_bytes) * _TIE_FACTOR


@jit_inline_kernel
def _compute_max_extra_s(dispatcher: Dispatcher) -> float:
    """Return the delay on a server's cable, beyond the transfer time on an idle one, that rules out an improvement."""
    pair = dispatcher.pair
    excess_j = min(pair.weight - pair.min_source_weight - pair.min_target_weight, TIER_WEIGHT**2)  # finite
    return excess_j / dispatcher.min_rack_w


@jit_inline_kernel
def _may_improve(engine: Engine, dispatcher: Dispatcher, link: int, max_extra_s: float) -> bool:
    pair = dispatcher.pair
    return is_delay_below(engine.network.links[link], pair.size_bytes, pair.max_delay_s, max_extra_s)


@jit_kernel
def _weigh_endpoint(engine: Engine, dispatcher: Dispatcher, link: int, position: int, limit: float) -> float:
    """Return the weight of a server and one `link` of its cable, which is exact only if it is below `limit`."""
    weight = _weigh_server(engine, dispatcher, link >> 1, position)
    return weight + _weigh_cable(engine, dispatcher, link, limit - weight) if weight < limit else INFINITE_TIME


@jit_inline_kernel
def _weigh_cable(engine: Engine, dispatcher: Dispatcher, link: int, limit: float) -> float:
    pair = dispatcher.pair
    return compute_link_weight(engine, dispatcher, link, pair.size_bytes, pair.max_delay_s, limit * _TIE_FACTOR)


@jit_inline_kernel
def _weigh_server(engine: Engine, dispatcher: Dispatcher, server: int, position: int) -> float:
    """Return the weight of `server` for the task at `position`, or infinity if the search excludes it."""
    state, tier = get_power_state(engine.ledger, engine.ledger.devices[server], engine.now_s), 0
    if _is_full(engine, dispatcher, server):
        tier = 3  # exceeds the sum for two sleeping servers
    elif state and not engine.servers[server].tasks:
        tier, dispatcher.has_sleeping_server = 1, True
    if (tier and not dispatcher.pair.include_all) or not can_host(engine, position, server):
        return INFINITE_TIME
    run_s = get_pending_service(engine).specs[position].run_s
    return TIER_WEIGHT * tier + compute_server_weight(engine, server, state, run_s, dispatcher.pair.size_bytes)


@jit_inline_kernel
def _is_full(engine: Engine, dispatcher: Dispatcher, server: int) -> bool:
    return engine.servers[server].tasks >= dispatcher.max_tasks_per_core * engine.servers[server].cores


@jit_kernel
def _search_across_racks(engine: Engine, dispatcher: Dispatcher) -> None:
    """Improve on `dispatcher.pair` with servers in different racks.

    The best source and target racks are tried first, because their weight prunes most other pairs.
    """
    pair = dispatcher.pair
    size_bytes, max_delay_s, best_weight = pair.size_bytes, pair.max_delay_s, pair.weight
    racks, min_path_j = dispatcher.racks[: dispatcher.rack_count], dispatcher.min_path_byte_j * size_bytes
    best_target_rack = racks[0]
    for index, rack in enumerate(racks):
        if dispatcher.targets[rack].best_weight < dispatcher.targets[best_target_rack].best_weight:
            best_target_rack = rack
        if dispatcher.sources[rack].best_weight < dispatcher.sources[racks[0]].best_weight:
            racks[0], racks[index] = rack, racks[0]
    for source_rack in racks:
        sources = dispatcher.sources[source_rack]
        if sources.best_weight + dispatcher.targets[best_target_rack].best_weight + min_path_j < best_weight:
            for index in range(-1, len(racks)):
                target_rack = racks[index] if index >= 0 else best_target_rack
                endpoint_weight = sources.best_weight + dispatcher.targets[target_rack].best_weight
                if (
                    target_rack == source_rack
                    or (index >= 0 and target_rack == best_target_rack)
                    or endpoint_weight + min_path_j >= best_weight
                ):
                    continue
                if (
                    endpoint_weight
                    + bound_path_weight(engine, dispatcher, source_rack, target_rack, size_bytes, max_delay_s)
                    < best_weight
                ):
                    weight = endpoint_weight + find_min_weight_path(
                        engine,
                        dispatcher,
                        source_rack,
                        target_rack,
                        size_bytes,
                        max_delay_s,
                        best_weight - endpoint_weight,
                    )
                    if weight < best_weight:
                        best_weight = pair.weight = weight
                        pair.source, pair.target = sources.best, dispatcher.targets[target_rack].best


@jit_kernel
def _insert_candidate(candidates: RackCandidates, server: int, weight: float) -> None:
    if weight < candidates.best_weight:
        candidates.second, candidates.second_weight = candidates.best, candidates.best_weight
        candidates.best, candidates.best_weight = server, weight
    elif weight < candidates.second_weight:
        candidates.second, candidates.second_weight = server, weight


@jit_kernel
def _assign_server(engine: Engine, dispatcher: Dispatcher, position: int, server: int) -> None:
    assign_task(engine, position, server)
    if not dispatcher.is_awake[server]:
        dispatcher.is_awake[server] = True
        dispatcher.awake_count = _insert_sorted(dispatcher.awake, dispatcher.awake_count, server)
        for other in range(server + 1, min(server + 3, dispatcher.identical_end[server])):
            if not dispatcher.is_candidate[other]:
                dispatcher.is_candidate[other] = True
                dispatcher.candidate_count = _insert_sorted(dispatcher.candidates, dispatcher.candidate_count, other)


@jit_kernel
def _insert_sorted(items: list[int], count: int, item: int) -> int:
    """Insert `item` into the first `count` entries of `items`, and return the new count.

    The list stays sorted, so that ties go to the lowest index and the load stays consolidated.
    """
    index = count
    while index and items[index - 1] > item:
        items[index] = items[index - 1]
        index -= 1
    items[index] = item
    return count + 1


@jit_kernel
def _remove_sleeping_servers(engine: Engine, dispatcher: Dispatcher) -> None:
    kept_count = 0
    for server in dispatcher.awake[: dispatcher.awake_count]:
        state = get_power_state(engine.ledger, engine.ledger.devices[server], engine.now_s)
        dispatcher.is_awake[server] = state == 0 or engine.servers[server].tasks > 0
        dispatcher.awake[kept_count] = server
        kept_count += dispatcher.is_awake[server]
    dispatcher.awake_count, dispatcher.has_sleeping_server = kept_count, False
