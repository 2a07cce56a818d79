"""The weights of Algorithm 3: the energy in joules that a server or a link adds to a job."""

from optim.placement.policies.state import Dispatcher, SlowestFlow
from simcore.jit import INFINITE_TIME, NONE, jit_inline_kernel, jit_kernel
from simcore.ledger import get_power_state
from simcore.services.state import Engine
from simcore.sharing import Link, get_flow, get_hop

_MIN_RATE_FRACTION = 1e-3  # a throttled flow keeps this fraction of its rate, so that every weight is finite


@jit_kernel
def compute_server_weight(engine: Engine, index: int, state: int, run_s: float, size_bytes: float) -> float:
    """Return a server's weight by lines 1 to 3, plus the energy to wake it from `state`."""
    server = engine.servers[index]
    states = engine.ledger.sequences[server.type_index].states
    occupied_s = run_s / server.speed + size_bytes / server.nic_rate
    return (server.peak_w - states[state].power_w) * occupied_s + states[state].wake_s * states[0].power_w


@jit_inline_kernel
def compute_link_weight(
    engine: Engine, dispatcher: Dispatcher, index: int, size_bytes: float, max_delay_s: float, limit: float
) -> float:
    """Return a link's weight by lines 4 to 28, plus the energy to wake its line card.

    A result that is not below `limit` may be an underestimate.
    """
    active_w, wake_s = _get_card_cost(engine, index)
    return active_w * (
        wake_s + _compute_busy_s(engine, dispatcher, index, size_bytes, max_delay_s, limit / active_w - wake_s)
    )


@jit_inline_kernel
def is_delay_below(link: Link, size_bytes: float, max_delay_s: float, max_extra_s: float) -> bool:
    """Return False if a new flow would keep `link` active for at least `max_extra_s` longer than an idle link."""
    extra_bytes = max_extra_s * link.capacity
    is_below_at_free_rate = (link.capacity - link.load) * extra_bytes > size_bytes * link.load
    return is_below_at_free_rate | (max_delay_s * link.capacity < size_bytes + extra_bytes)


@jit_inline_kernel
def _get_card_cost(engine: Engine, link: int) -> tuple[float, float]:
    """Return the active power in watts of the switch that a link is charged to, and its card's wake latency."""
    cable = engine.cables[link >> 1]
    head_card = cable.cards[1 - (link & 1)]
    # A link that ends at a server is charged to the rack's switch.
    card = engine.cards[head_card if head_card != NONE else cable.cards[1]]
    device = engine.ledger.devices[card.device]
    state = get_power_state(engine.ledger, device, engine.now_s)
    return card.active_w, engine.ledger.sequences[device.sequence].states[state].wake_s


@jit_inline_kernel
def _compute_busy_s(
    engine: Engine, dispatcher: Dispatcher, index: int, size_bytes: float, max_delay_s: float, limit_s: float
) -> float:
    """Return the time for which a new flow would keep a link active.

    A result that is not below `limit_s` may be an underestimate.
    """
    link = engine.network.links[index]
    if not link.flows:
        return size_bytes / link.capacity
    free_rate = max(link.capacity - link.load, 0.0)
    has_capacity = free_rate * max_delay_s > size_bytes
    transfer_s = size_bytes / free_rate if has_capacity else max(max_delay_s, size_bytes / link.capacity)
    if transfer_s >= limit_s:
        return transfer_s
    slowest = dispatcher.slowest_flows[index]
    if slowest.revision != link.revision:
        _find_slowest_flow(engine, link, slowest)
    remaining_s = slowest.due_s - engine.now_s
    if not has_capacity:  # the existing flows share the new flow's rate deficit, which delays the slowest of them
        reduced_rate = max(
            slowest.rate - (size_bytes / max_delay_s - free_rate) / link.flows, slowest.rate * _MIN_RATE_FRACTION
        )
        remaining_s *= slowest.rate / reduced_rate - 1
    return max(transfer_s, remaining_s)


@jit_kernel
def _find_slowest_flow(engine: Engine, link: Link, slowest: SlowestFlow) -> None:
    slowest.revision, slowest.due_s, address = link.revision, -INFINITE_TIME, link.first
    while address != NONE:
        flow = get_flow(engine.network, address)
        if flow.due_s > slowest.due_s:
            slowest.due_s, slowest.rate = flow.due_s, flow.rate
        address = get_hop(engine.network, address).next
