"""Builds the ledger's sleep sequences from hardware types, and converts its recorded times to energy."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, repeat
from typing import Any, NamedTuple

from simcore.arrays import Floats, Ints
from simcore.hardware import ServerType, SleepState, SwitchType, Timers

_DISTANT_PAST_S = -1e18


class StateSpec(NamedTuple):
    """One power state, with its power in watts by component."""

    name: str
    parts_w: tuple[tuple[str, float], ...]
    timer_s: float = 0.0  # time spent in the previous state before this one is entered
    enter_s: float = 0.0
    wake_s: float = 0.0


@dataclass(frozen=True)
class SequenceSpec:
    """The power states of one device type, from active to deepest."""

    hardware: str
    states: tuple[StateSpec, ...]
    hold_off_s: float = 0.0


class EnergyItem(NamedTuple):
    """The energy that one component of one hardware type used in one power state."""

    hardware: str
    component: str
    state: str
    energy_j: float


def build_server_sequence(name: str, server_type: ServerType, timers: Timers) -> SequenceSpec:
    """Return the sleep sequence of a server. The power of busy cores is accounted for separately."""
    sleep = [
        StateSpec(state.name, (("platform", state.power_w),), timer_s, state.enter_s, state.wake_s)
        for state, timer_s in _attach_timers(server_type.sleep, timers.server_s)
    ]
    return SequenceSpec(name, (StateSpec("active", (("platform", server_type.idle_w),)), *sleep))


def build_card_sequence(name: str, switch_type: SwitchType, timers: Timers) -> SequenceSpec:
    """Return the sleep sequence of a line card, excluding the power of active ports."""
    parts_w = _scale_components(switch_type.parts_w, switch_type.card_w)
    if parts_w.get("ports", 0.0) >= switch_type.ports * switch_type.port_w:
        parts_w["ports"] = (
            parts_w.get("ports", 0.0) - switch_type.ports * switch_type.port_w
        )  # ports are recorded per cable
    else:
        parts_w = _scale_components(parts_w, switch_type.idle_card_w)
    awake = StateSpec("active", (*parts_w.items(), ("supply and cooling", switch_type.chassis_card_w)))
    sleep = [
        StateSpec(
            state.name,
            tuple(_scale_components(state.parts_w, state.power_w).items()),
            timer_s,
            state.enter_s,
            state.wake_s,
        )
        for state, timer_s in _attach_timers(switch_type.sleep, timers.card_s)
    ]
    sleep[0] = sleep[0]._replace(timer_s=sleep[0].timer_s + timers.port_s)
    return SequenceSpec(name, (awake, *sleep), timers.card_hold_off_s)


def build_chassis_sequence(name: str, switch_type: SwitchType, timers: Timers) -> SequenceSpec:
    """Return the sleep sequence of a chassis, which turns off with its last card and wakes with its first."""
    *lighter, last = build_card_sequence(name, switch_type, timers).states
    timer_s = sum(state.timer_s + state.enter_s for state in lighter) + last.timer_s
    off = last._replace(parts_w=(("chassis", switch_type.chassis_off_w),), timer_s=timer_s)
    return SequenceSpec(name, (StateSpec("active", (("chassis", switch_type.chassis_w),)), off), timers.card_hold_off_s)


def build_port_sequence(name: str, active_w: float, wake_s: float, timers: Timers) -> SequenceSpec:
    """Return the sleep sequence of the ports at both ends of a cable. Their cards include their LPI power."""
    idle = StateSpec("LPI", (), timers.port_s, 0.0, wake_s)
    return SequenceSpec(name, (StateSpec("active", (("ports", active_w),)), idle), timers.port_hold_off_s)


def fill_ledger(ledger: Any, specs: Sequence[SequenceSpec], sequence_indices: Ints, start_s: float) -> None:
    """Initialize a ledger whose devices have been idle indefinitely.

    Args:
        ledger: A zeroed `Ledger` record.
        specs: The sleep sequences.
        sequence_indices: The index in `specs` of each device's sequence.
        start_s: The time at which recording starts, in seconds.
    """
    for sequence, spec in zip(ledger["sequences"], specs, strict=False):
        sequence["state_count"], sequence["hold_off_s"] = len(spec.states), spec.hold_off_s
        reached_s = 0.0
        for record, state in zip(sequence["states"], spec.states, strict=False):
            record["start_s"] = reached_s + state.timer_s
            record["reached_s"] = reached_s = record["start_s"] + state.enter_s
            record["wake_s"], record["power_w"] = state.wake_s, sum(watts for _, watts in state.parts_w)
    ledger["device_count"] = len(sequence_indices)
    devices = ledger["devices"][: len(sequence_indices)]
    devices["sequence"], devices["recorded_until_s"] = sequence_indices, start_s
    devices["deepest_state"] = ledger["sequences"]["state_count"][sequence_indices] - 1
    for field in ("idle_s", "asleep_s", "waking_s", "ready_s"):
        devices[field] = _DISTANT_PAST_S


def itemize_energy(specs: Sequence[SequenceSpec], spent_s: Floats) -> list[EnergyItem]:
    """Convert `spent_s`, the seconds by sequence and state, to energy by hardware, component and state."""
    return [
        EnergyItem(spec.hardware, component, state.name, watts * seconds)
        for spec, row in zip(specs, spent_s, strict=True)
        for state, seconds in zip(spec.states, row, strict=False)
        for component, watts in state.parts_w
    ]


def _attach_timers(states: Sequence[SleepState], timers_s: Sequence[float]) -> Iterator[tuple[SleepState, float]]:
    return zip(states, chain(timers_s, repeat(math.inf)), strict=False)


def _scale_components(parts_w: Mapping[str, float], total_w: float) -> dict[str, float]:
    if not sum(parts_w.values()):
        return {"line card": total_w}
    return {part: watts * total_w / sum(parts_w.values()) for part, watts in parts_w.items()}
