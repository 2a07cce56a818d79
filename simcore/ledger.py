"""The energy ledger, which records the time that each device type spends in each power state.

A device is active (state 0) while it has users. When idle, it moves through a sequence of sleep states on timers. A
busy interval and the idle one after it are recorded together, at the next wake-up or when the ledger is read, so timers
need no events.
"""

from typing import Annotated

from simcore.jit import jit_inline_kernel, jit_kernel
from simcore.meter import PowerMeter, flush_meter, is_flush_due, report_power_change

MAX_STATES = 8
MAX_SEQUENCES = 256
MAX_DEVICES = 1 << 18


class PowerState:
    """One state of a sleep sequence."""

    start_s: float  # idle time at which the device begins to enter this state
    reached_s: float  # idle time from which the device uses this state's power
    wake_s: float
    power_w: float
    spent_s: float  # total over all devices with this sequence


class SleepSequence:
    """The power states of one device type."""

    state_count: int
    hold_off_s: float  # delay from a sleeping device's first user to the start of its wake-up
    states: Annotated[list[PowerState], MAX_STATES]  # from active to deepest


class Device:
    """The reference count and transition times of one device."""

    sequence: int  # index of its sleep sequence
    users: int  # reference count
    deepest_state: int  # the deepest state that it may currently enter
    pre_wake_state: int  # its state until waking_s
    idle_s: float  # start time of its sleep timers
    asleep_s: float  # earliest possible start of its wake-up
    waking_s: float  # actual start of its wake-up
    ready_s: float  # end of its wake-up
    recorded_until_s: float
    awake_s: float  # total time in state 0
    reported_w: float  # the last power that the meter was given


class Ledger:
    """All devices of a simulation, and their sleep sequences. `meter` is used only while `is_metered`."""

    device_count: int
    is_metered: bool
    sequences: Annotated[list[SleepSequence], MAX_SEQUENCES]
    devices: Annotated[list[Device], MAX_DEVICES]
    meter: PowerMeter


@jit_inline_kernel
def get_power_state(ledger: Ledger, device: Device, now_s: float) -> int:
    """Return the index of the state that `device` is in or is entering at `now_s`."""
    if device.users:
        return 0
    states, state = ledger.sequences[device.sequence].states, 0
    for index in range(1, device.deepest_state + 1):
        state += now_s - device.idle_s > states[index].start_s
    return state


@jit_inline_kernel
def acquire_device(ledger: Ledger, device: Device, now_s: float) -> None:
    """Add a user to `device`, waking it if necessary. The user may start at `device.ready_s`."""
    if device.users == 0:
        state = record_state_time(ledger, device, now_s)
        if state:
            _wake_device(ledger, device, state, now_s)
    device.users += 1


@jit_inline_kernel
def release_device(device: Device, now_s: float) -> None:
    """Remove a user from `device`, and restart its sleep timers. They have no effect while a user remains."""
    device.idle_s = max(now_s, device.ready_s)
    device.users -= 1


@jit_kernel
def cancel_hold_off(device: Device, now_s: float) -> bool:
    """End the hold-off of a device that has users, and return whether any hold-off time remained."""
    waking_s = max(now_s, device.asleep_s)
    if device.waking_s <= waking_s:
        return False
    device.ready_s -= device.waking_s - waking_s
    device.waking_s = waking_s
    return True


@jit_kernel
def limit_sleep(ledger: Ledger, device: Device, deepest_state: int, now_s: float) -> None:
    """Restrict `device` to states up to `deepest_state` from `now_s`, and wake it if it is in a deeper state."""
    state = record_state_time(ledger, device, now_s)
    if state > deepest_state:
        _wake_device(ledger, device, state, now_s)
        device.idle_s = device.ready_s
    elif device.users == 0 and state == device.deepest_state < deepest_state:
        # Its timers were paused at the previous limit.
        device.idle_s = max(device.idle_s, now_s - ledger.sequences[device.sequence].states[state + 1].start_s)
    device.deepest_state = deepest_state


@jit_inline_kernel
def record_state_time(ledger: Ledger, device: Device, now_s: float) -> int:
    """Add the device's time since its last update to the totals of its power states, and return its current state."""
    if ledger.is_metered:
        _report_transitions(ledger, device, now_s)
    states = ledger.sequences[device.sequence].states
    from_s, to_s = device.recorded_until_s, now_s
    device.recorded_until_s = now_s
    if from_s < device.waking_s:
        pre_wake_s = min(to_s, device.waking_s) - from_s
        states[device.pre_wake_state].spent_s += pre_wake_s
        from_s += pre_wake_s
    # No branch here depends on the idle time, which the processor cannot predict.
    state, index = 0, 0 if device.users else device.deepest_state
    while index:
        state += now_s - device.idle_s > states[index].start_s
        reached_s = min(to_s, max(from_s, device.idle_s + states[index].reached_s))
        states[index].spent_s += to_s - reached_s
        to_s, index = reached_s, index - 1
    states[0].spent_s += to_s - from_s
    device.awake_s += to_s - from_s
    return state


@jit_kernel
def record_all_state_times(ledger: Ledger, now_s: float) -> None:
    """Record the state times of all devices up to `now_s`, and flush the meter."""
    for index in range(ledger.device_count):
        record_state_time(ledger, ledger.devices[index], now_s)
    if ledger.is_metered:
        flush_meter(ledger.meter, now_s)
        ledger.is_metered = now_s < ledger.meter.end_s


@jit_inline_kernel
def flush_meter_if_due(ledger: Ledger, now_s: float) -> None:
    """Keep the meter's buffers within their capacity. An engine calls this before each event."""
    if ledger.is_metered and is_flush_due(ledger.meter):
        record_all_state_times(ledger, now_s)


@jit_inline_kernel
def report_load_change(ledger: Ledger, time_s: float, delta_w: float, now_s: float) -> None:
    """Report a change of the power that work adds to the power states, at a `time_s` of `now_s` or later."""
    if ledger.is_metered:
        report_power_change(ledger.meter, time_s, delta_w, now_s)


@jit_inline_kernel
def _wake_device(ledger: Ledger, device: Device, state: int, now_s: float) -> None:
    """Schedule the wake-up from the sleep state `state`. The device's time must be recorded up to `now_s`."""
    sequence = ledger.sequences[device.sequence]
    power_state = sequence.states[state]
    device.asleep_s = max(now_s, device.idle_s + power_state.reached_s)  # sleep entry must finish first
    device.pre_wake_state = state - (device.asleep_s > now_s)
    device.waking_s = max(device.asleep_s, now_s + sequence.hold_off_s)
    device.ready_s = device.waking_s + power_state.wake_s


@jit_kernel
def _report_transitions(ledger: Ledger, device: Device, now_s: float) -> None:
    """Report the device's power in each interval that `record_state_time` is about to record."""
    states, from_s = ledger.sequences[device.sequence].states, device.recorded_until_s
    if from_s < min(device.waking_s, now_s):
        _report_device_power(ledger, device, from_s, states[device.pre_wake_state].power_w, now_s)
    from_s = max(from_s, device.waking_s)
    deepest_state = 0 if device.users else device.deepest_state
    for state in range(deepest_state + 1):
        to_s = now_s if state == deepest_state else min(now_s, device.idle_s + states[state + 1].reached_s)
        if from_s < to_s:
            _report_device_power(ledger, device, from_s, states[state].power_w, now_s)
            from_s = to_s


@jit_inline_kernel
def _report_device_power(ledger: Ledger, device: Device, time_s: float, power_w: float, now_s: float) -> None:
    if power_w != device.reported_w:
        report_power_change(ledger.meter, time_s, power_w - device.reported_w, now_s)
        device.reported_w = power_w
