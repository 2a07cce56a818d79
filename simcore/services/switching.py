"""Algorithm 1: ports, line cards and chassis wake for flows, and sleep on timers after their last flow ends.

While a server has work, the cards on its path to the core may use their light sleep states, but are never off.
"""

from simcore.jit import NONE, jit_kernel
from simcore.ledger import acquire_device, cancel_hold_off, limit_sleep, record_state_time, release_device
from simcore.services.state import Cable, Card, Engine
from simcore.sharing import Flow


@jit_kernel
def acquire_path(engine: Engine, flow: Flow) -> bool:
    """Wake the devices on a flow's path. Return whether this ended a hold-off that other flows may be waiting for."""
    ledger, now_s = engine.ledger, engine.now_s
    cancelled = False
    for position in range(flow.length):
        cable = engine.cables[flow.hops[position].link >> 1]
        ports = ledger.devices[cable.device]
        acquire_device(ledger, ports, now_s)
        cable.low_traffic_since_s = now_s
        if ports.users == 1:
            for end in range(2):
                if cable.cards[end] != NONE:
                    _acquire_card(engine, cable.cards[end])
        if ports.users == engine.wake_above_flows + 1 > 1:
            cancelled |= _cancel_hold_offs(engine, cable)
    return cancelled


@jit_kernel
def release_path(engine: Engine, flow: Flow) -> None:
    """Release the devices on a finished flow's path, and start the timers of those that become idle."""
    ledger, now_s = engine.ledger, engine.now_s
    for position in range(flow.length):
        cable = engine.cables[flow.hops[position].link >> 1]
        ports = ledger.devices[cable.device]
        if ports.users >= engine.quiet_below_flows:
            cable.low_traffic_since_s = now_s
        else:  # its timer starts in the past, while the last flows drained, but it has been active until now
            record_state_time(ledger, ports, now_s)
        release_device(ports, cable.low_traffic_since_s)
        if ports.users == 0:
            for end in range(2):
                if cable.cards[end] != NONE:
                    _release_card(engine, cable.cards[end])


@jit_kernel
def compute_path_ready_s(engine: Engine, flow: Flow) -> float:
    """Return the time at which all ports and cards on a flow's path are active, which is at least the current time."""
    devices = engine.ledger.devices
    ready_s = engine.now_s
    for position in range(flow.length):
        cable = engine.cables[flow.hops[position].link >> 1]
        ready_s = max(ready_s, devices[cable.device].ready_s)
        for end in range(2):
            if cable.cards[end] != NONE:
                ready_s = max(ready_s, devices[engine.cards[cable.cards[end]].device].ready_s)
    return ready_s


@jit_kernel
def acquire_server(engine: Engine, index: int) -> None:
    """Add a user to server `index`. The first user wakes it, and concurrently powers its path to the core."""
    server, device = engine.servers[index], engine.ledger.devices[index]
    acquire_device(engine.ledger, device, engine.now_s)
    if device.users > 1:
        return
    rack = engine.switch_states[server.rack]
    rack.working_servers += 1
    if rack.working_servers == 1:
        rack.path_ready_s, link = engine.now_s, rack.uplink
        while link != NONE:
            for end in range(2):
                powered_s = _add_path_user(engine, engine.cards[engine.cables[link >> 1].cards[end]])
                rack.path_ready_s = max(rack.path_ready_s, powered_s)
            link = get_next_uplink(engine, link)
    server.path_ready_s = max(rack.path_ready_s, _add_path_user(engine, engine.cards[engine.cables[index].cards[1]]))


@jit_kernel
def release_server(engine: Engine, index: int) -> None:
    """Remove a user from server `index`. Removing the last user releases its path to the core."""
    device = engine.ledger.devices[index]
    release_device(device, engine.now_s)
    if device.users:
        return
    _remove_path_user(engine, engine.cards[engine.cables[index].cards[1]])
    rack = engine.switch_states[engine.servers[index].rack]
    rack.working_servers -= 1
    if rack.working_servers == 0:
        link = rack.uplink
        while link != NONE:
            for end in range(2):
                _remove_path_user(engine, engine.cards[engine.cables[link >> 1].cards[end]])
            link = get_next_uplink(engine, link)


@jit_kernel
def get_next_uplink(engine: Engine, link: int) -> int:
    """Return the link that follows `link` on the path to the core, or NONE if `link` ends at the core."""
    return engine.switch_states[engine.cables[link >> 1].switches[1 - (link & 1)]].uplink


@jit_kernel
def limit_card_sleep(engine: Engine, index: int, deepest_state: int) -> None:
    """Restrict card `index` to states up to `deepest_state`. Its chassis stays on while this excludes the off state."""
    engine.cards[index].sleep_limit = deepest_state
    _update_deepest_state(engine, engine.cards[index])


@jit_kernel
def _update_deepest_state(engine: Engine, card: Card) -> None:
    """Apply the policy's sleep limit to `card`, and exclude the off state while it has path users."""
    ledger = engine.ledger
    device, chassis = ledger.devices[card.device], ledger.devices[card.chassis]
    deepest_state = min(card.sleep_limit, card.off_state - 1) if card.path_users else card.sleep_limit
    if deepest_state == device.deepest_state:
        return
    was_limited = device.deepest_state < card.off_state
    limit_sleep(ledger, device, deepest_state, engine.now_s)
    if not was_limited:
        acquire_device(ledger, chassis, engine.now_s)
    elif deepest_state == card.off_state:
        release_device(chassis, engine.now_s)


@jit_kernel
def _add_path_user(engine: Engine, card: Card) -> float:
    """Keep `card` and its chassis powered, and return the time at which they are. From off, there is no hold-off."""
    card.path_users += 1
    if card.path_users == 1:
        device, chassis = engine.ledger.devices[card.device], engine.ledger.devices[card.chassis]
        _update_deepest_state(engine, card)
        if device.pre_wake_state == card.off_state and cancel_hold_off(device, engine.now_s):
            device.idle_s = device.ready_s
        cancel_hold_off(chassis, engine.now_s)
        card.powered_s = max(device.ready_s, chassis.ready_s)
    return card.powered_s


@jit_kernel
def _remove_path_user(engine: Engine, card: Card) -> None:
    """Remove a path user from `card`. Removing the last one restarts the timer of its off state."""
    card.path_users -= 1
    if card.path_users == 0 and card.sleep_limit == card.off_state:
        device = engine.ledger.devices[card.device]
        _update_deepest_state(engine, card)
        standby_state = engine.ledger.sequences[device.sequence].states[card.off_state - 1]
        device.idle_s = max(device.idle_s, engine.now_s - standby_state.reached_s)


@jit_kernel
def _acquire_card(engine: Engine, index: int) -> None:
    ledger, card = engine.ledger, engine.cards[index]
    acquire_device(ledger, ledger.devices[card.device], engine.now_s)
    if ledger.devices[card.device].users == 1:
        acquire_device(ledger, ledger.devices[card.chassis], engine.now_s)


@jit_kernel
def _release_card(engine: Engine, index: int) -> None:
    ledger, card = engine.ledger, engine.cards[index]
    release_device(ledger.devices[card.device], engine.now_s)
    if ledger.devices[card.device].users == 0:
        release_device(ledger.devices[card.chassis], engine.now_s)


@jit_kernel
def _cancel_hold_offs(engine: Engine, cable: Cable) -> bool:
    ledger = engine.ledger
    cancelled = cancel_hold_off(ledger.devices[cable.device], engine.now_s)
    for end in range(2):
        if cable.cards[end] != NONE:
            card = engine.cards[cable.cards[end]]
            cancelled |= cancel_hold_off(ledger.devices[card.device], engine.now_s)
            cancel_hold_off(ledger.devices[card.chassis], engine.now_s)
    return cancelled
