"""Max-min fair bandwidth sharing among flows, updated incrementally, one link at a time.

Each link has a level (its fair-share rate), and a flow's rate is the minimum level on its path. The rates are max-min
fair if and only if no link is over capacity and every link whose level is below its capacity is saturated. An update
visits only the links that violate this condition, and propagates only as far as rates change. A level depends only on
lower levels, so the update visits the lowest first, and seldom visits a link twice.

On a link with many flows, adding or removing one barely changes the other rates, and rebalancing each time would
dominate the run time. Such a link counts as saturated within a slack of at most 1% below its capacity. Its load never
exceeds its capacity.
"""

from typing import Annotated

import numpy as np

from simcore.events import EventQueue, pop_event, schedule_event
from simcore.jit import INFINITE_TIME, NONE, jit_inline_kernel, jit_kernel

MAX_LINKS = 1 << 18
MAX_FLOWS = 1 << 19
MAX_HOPS = 12
_HOP_BITS = 4  # a hop's address is (flow index << _HOP_BITS) | position on the path
_TOLERANCE = 1e-11
MAX_EXACT_FLOWS = 32  # a link with more flows than this has slack
MAX_SLACK = 0.01
_SLACK_PER_FLOW = 1e-4


class Link:
    """A directed link, with a linked list of the hops that use it."""

    capacity: float  # bytes per second, like all rates in this module
    level: float
    load: float
    flows: int
    first: int  # address of the first hop in this link's list
    is_dirty: bool  # whether it is queued for rebalancing
    revision: np.int64  # incremented whenever one of its flows starts, ends or changes rate


class Hop:
    """One link of a flow's path, with the addresses of its neighbours in that link's list."""

    link: int
    next: int
    previous: int


class Flow:
    """A transfer in progress along a fixed path."""

    rate: float
    due_s: float  # completion time at the current rate
    queued_s: float  # time of its event; at most due_s, because a rate decrease does not reschedule it
    event: int
    length: int  # hop count
    hops: Annotated[list[Hop], MAX_HOPS]


class Network:
    """All links and flows."""

    dirty_links: EventQueue  # a priority queue, with an estimate of each link's level in place of a time
    links: Annotated[list[Link], MAX_LINKS]
    flows: Annotated[list[Flow], MAX_FLOWS]
    members: Annotated[list[int], MAX_FLOWS]  # scratch: the hop addresses of one link's flows
    limits: Annotated[list[float], MAX_FLOWS]  # scratch: the rate that each one's other links allow


@jit_kernel
def start_flow(network: Network, queue: EventQueue, index: int, size_bytes: float, now_s: float) -> None:
    """Start flow `index`, whose event and path are set. Call `rebalance_links` before time advances."""
    flow = network.flows[index]
    flow.rate = _find_min_level(network, flow, NONE)
    for position in range(flow.length):
        hop = flow.hops[position]
        link = network.links[hop.link]
        address = index << _HOP_BITS | position
        hop.next, hop.previous = link.first, NONE
        if link.first != NONE:
            get_hop(network, link.first).previous = address
        link.first = address
        link.flows += 1
        _add_load(network, hop.link, flow.rate)
    flow.queued_s = flow.due_s = now_s + size_bytes / flow.rate
    schedule_event(queue, flow.event, flow.due_s)


@jit_kernel
def handle_flow_event(network: Network, queue: EventQueue, index: int, now_s: float) -> bool:
    """End flow `index`, or reschedule its event if its rate has decreased. Return whether it ended."""
    flow = network.flows[index]
    if flow.due_s > now_s:
        flow.queued_s = flow.due_s
        schedule_event(queue, flow.event, flow.due_s)
        return False
    for position in range(flow.length):
        hop = flow.hops[position]
        link = network.links[hop.link]
        if hop.next != NONE:
            get_hop(network, hop.next).previous = hop.previous
        if hop.previous != NONE:
            get_hop(network, hop.previous).next = hop.next
        else:
            link.first = hop.next
        link.flows -= 1
        if link.flows:
            _add_load(network, hop.link, -flow.rate)
        else:
            link.load, link.level = 0.0, link.capacity
    return True


@jit_kernel
def rebalance_links(network: Network, queue: EventQueue, now_s: float) -> None:
    """Rebalance dirty links until all rates are max-min fair."""
    while network.dirty_links.size:
        index = pop_event(network.dirty_links)
        link = network.links[index]
        if _is_unfair(link):
            _rebalance_link(network, queue, index, now_s)
        link.is_dirty = False


@jit_kernel
def get_hop(network: Network, address: int) -> Hop:
    """Return the hop at `address`."""
    return get_flow(network, address).hops[address & ((1 << _HOP_BITS) - 1)]


@jit_kernel
def get_flow(network: Network, address: int) -> Flow:
    """Return the flow that contains the hop at `address`."""
    return network.flows[address >> _HOP_BITS]


@jit_kernel
def _rebalance_link(network: Network, queue: EventQueue, index: int, now_s: float) -> None:
    link = network.links[index]
    address = link.first
    for member in range(link.flows):
        flow = get_flow(network, address)
        network.members[member] = address
        network.limits[member] = flow.rate if flow.rate < link.level else _find_min_level(network, flow, index)
        address = get_hop(network, address).next
    link.level = _compute_fair_level(network, link)
    load, changed_count = 0.0, 0
    for member in range(link.flows):  # moves the flows whose rate changes to the front, without a branch
        address, rate = network.members[member], min(link.level, network.limits[member])
        network.members[changed_count], network.limits[changed_count] = address, rate
        changed_count += rate != get_flow(network, address).rate
        load += rate
    for member in range(changed_count):
        _change_rate(network, queue, get_flow(network, network.members[member]), network.limits[member], now_s)
    link.load = load


@jit_kernel
def _compute_fair_level(network: Network, link: Link) -> float:
    """Return the level at which the link's rate-limited flows saturate it, or its capacity if they cannot.

    This is Newton's method on the link's load, a concave function of its level. It starts from the current level, and
    ends when no flow's limit lies between two iterates, which is usually after one step.
    """
    usable_capacity = link.capacity * (1 - _compute_slack(link) / 2)
    level, previous_count = link.level if link.level < link.capacity else usable_capacity / link.flows, NONE
    is_first_step = True
    while True:
        limited_count, limited_load, max_below, min_above = 0, 0.0, 0.0, INFINITE_TIME
        for member in range(link.flows):
            limit = network.limits[member]
            limited_rate = limit if limit < level else 0.0
            limited_count += limit < level
            limited_load += limited_rate
            max_below = max(max_below, limited_rate)
            min_above = min(min_above, INFINITE_TIME if limit < level else limit)
        if limited_count == link.flows:
            if limited_load <= usable_capacity or not is_first_step:
                return link.capacity
            level = usable_capacity / link.flows
        else:
            level = max((usable_capacity - limited_load) / (link.flows - limited_count), 0.0)
            if max_below < level <= min_above or limited_count <= previous_count:
                return level
        # Only the first step can start above the solution. After it, the count increases until convergence.
        previous_count, is_first_step = NONE if is_first_step else limited_count, False


@jit_kernel
def _change_rate(network: Network, queue: EventQueue, flow: Flow, rate: float, now_s: float) -> None:
    for position in range(flow.length):
        _add_load(network, flow.hops[position].link, rate - flow.rate)
    flow.due_s = now_s + (flow.due_s - now_s) * (flow.rate / rate)
    flow.rate = rate
    if flow.due_s < flow.queued_s:
        flow.queued_s = flow.due_s
        schedule_event(queue, flow.event, flow.due_s)


@jit_kernel
def _find_min_level(network: Network, flow: Flow, excluded_link: int) -> float:
    min_level = INFINITE_TIME
    for position in range(flow.length):
        index = flow.hops[position].link
        level = network.links[index].level
        min_level = min(min_level, INFINITE_TIME if index == excluded_link else level)
    return min_level


@jit_inline_kernel
def _add_load(network: Network, index: int, rate: float) -> None:
    link = network.links[index]
    link.load += rate
    link.revision += 1
    if (link.is_dirty == 0) & _is_unfair(link):
        _mark_dirty(network, index)


@jit_kernel
def _mark_dirty(network: Network, index: int) -> None:
    link = network.links[index]
    link.is_dirty = True
    schedule_event(network.dirty_links, index, link.level if link.level < link.capacity else link.capacity / link.flows)


@jit_inline_kernel
def _compute_slack(link: Link) -> float:
    return min(link.flows * _SLACK_PER_FLOW, MAX_SLACK) if link.flows > MAX_EXACT_FLOWS else 0.0


@jit_inline_kernel
def _is_unfair(link: Link) -> bool:
    excess, slack = link.load - link.capacity, _compute_slack(link) + _TOLERANCE
    # Bitwise operators, because the processor cannot predict these comparisons.
    return (excess > link.capacity * _TOLERANCE) | ((excess < -link.capacity * slack) & (link.level < link.capacity))
