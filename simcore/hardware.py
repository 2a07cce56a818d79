"""The power of servers and switches in each power state, and the timers that trigger state transitions."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Annotated, Self

import numpy as np
from pydantic import Field, model_validator

from simcore.frozen import Frozen, NonNegative, Positive
from simcore.ledger import MAX_STATES

Delay = Annotated[float, Field(ge=0)]  # infinity disables the timer

BYTES_PER_GBIT = 125e6


class SleepState(Frozen):
    """A low-power state of a server or line card.

    Attributes:
        name: The state's name in the energy breakdown.
        power_w: The power in this state, in watts.
        enter_s: The time to enter this state, in seconds.
        wake_s: The time to become active from this state, in seconds.
        parts_w: The power by component, which the energy breakdown scales to sum to `power_w`.
    """

    name: str
    power_w: NonNegative
    enter_s: NonNegative = 0.0
    wake_s: NonNegative = 0.0
    parts_w: dict[str, NonNegative] = {}


SleepStates = Annotated[tuple[SleepState, ...], Field(max_length=MAX_STATES - 2)]


def _check_sleep_order(awake_w: float, states: Sequence[SleepState]) -> None:
    if any(deeper > lighter for lighter, deeper in pairwise([awake_w, *(state.power_w for state in states)])):
        raise ValueError(
            "sleep must be ordered from light to deep: power_w must not exceed that of the previous state, or "
            f"{awake_w:g} W for the first; got {[state.power_w for state in states]}"
        )


class ServerType(Frozen):
    """A server model whose active power is linear in its number of busy cores.

    Attributes:
        cores: The number of cores.
        idle_w: The active power with no busy core, in watts.
        peak_w: The power with all cores busy, in watts.
        speed: The relative speed. A task takes its `run_s` divided by this.
        gbps: The bandwidth of the network interface, in gigabits per second.
        sleep: The sleep states, from lightest to deepest.
    """

    cores: int = Field(ge=1, le=4096)
    idle_w: NonNegative
    peak_w: NonNegative
    speed: Positive = 1.0
    gbps: Positive = 1.0
    sleep: SleepStates = ()

    @model_validator(mode="after")
    def _check_power(self) -> Self:
        if self.peak_w < self.idle_w:
            raise ValueError(f"peak_w must be at least idle_w, {self.idle_w:g} W, but is {self.peak_w:g} W")
        _check_sleep_order(self.idle_w, self.sleep)
        return self

    @property
    def core_w(self) -> float:
        """The additional power of one busy core."""
        return (self.peak_w - self.idle_w) / self.cores

    @property
    def floor_w(self) -> float:
        """The power in the deepest sleep state, or `idle_w` if there is none."""
        return self.sleep[-1].power_w if self.sleep else self.idle_w

    def fit_load_curve(self, load_watts: Mapping[float, float]) -> ServerType:
        """Return a copy of this server type with its power fitted to a SPECpower-style load curve.

        A line is fitted to the points with nonzero load, because the power of real servers jumps between idle and the
        first load level. Sleep states keep their fraction of the idle power.

        Args:
            load_watts: The power in watts by load percentage, with 0 for idle.

        Raises:
            ValueError: If the idle point or all loaded points are missing, a load exceeds 100, or the slope is
                negative.
        """
        watts_by_load = {load / 100: watts for load, watts in load_watts.items() if load > 0}
        if 0 not in load_watts or not watts_by_load or max(watts_by_load) > 1:
            raise ValueError(
                "a load curve needs watts at load 0 and at one or more loads up to 100 (percent); got the loads "
                f"{list(load_watts)}"
            )
        idle_w = load_watts[0]
        load, watts = np.array(list(watts_by_load)), np.array(list(watts_by_load.values()))
        base_w = max(idle_w, np.polyfit(load, watts, 1)[1]) if len(watts_by_load) > 1 else idle_w
        slope_w = load @ (watts - base_w) / (load @ load)
        updates = {"idle_w": base_w, "peak_w": base_w + slope_w, "sleep": self.scale_sleep_states(idle_w)}
        if slope_w < 0:
            raise ValueError(f"a load curve must increase with the load, but its fitted slope is {slope_w:g} W")
        return ServerType(**dict(self) | updates)

    def scale_sleep_states(self, idle_w: float) -> tuple[SleepState, ...]:
        """Return the sleep states with their power scaled by `idle_w / self.idle_w`."""
        return tuple(
            state.model_copy(update={"power_w": idle_w * (state.power_w / self.idle_w)}) for state in self.sleep
        )


class SwitchType(Frozen):
    """A chassis with as many line cards as its cables need. It is off when all cards are in their deepest state.

    Attributes:
        gbps: The bandwidth of one port, in gigabits per second.
        ports: The number of ports on each card.
        card_w: The power of a card with every port active, in watts.
        port_w: The power that one port saves in low-power idle (LPI), in watts.
        port_wake_s: The time for a port to leave LPI, in seconds.
        parts_w: The power of an active card by component, which the energy breakdown scales to sum to `card_w`.
        sleep: The sleep states of a card, from lightest to deepest.
        chassis_w: The power of the chassis when it is on, in watts.
        chassis_card_w: The power supply losses and cooling for each active card, in watts.
        chassis_off_w: The power of the chassis when it is off, in watts.
    """

    gbps: Positive
    ports: int = Field(ge=1)
    card_w: NonNegative
    port_w: NonNegative
    port_wake_s: NonNegative = 0.0
    parts_w: dict[str, NonNegative] = {}
    sleep: SleepStates = Field(min_length=1)
    chassis_w: NonNegative
    chassis_card_w: NonNegative
    chassis_off_w: NonNegative

    @model_validator(mode="after")
    def _check_power(self) -> Self:
        if self.chassis_off_w > self.chassis_w:
            raise ValueError(
                f"chassis_off_w must be at most chassis_w, {self.chassis_w:g} W, but is {self.chassis_off_w:g} W"
            )
        _check_sleep_order(self.idle_card_w, self.sleep)
        return self

    @property
    def idle_card_w(self) -> float:
        """The power of an active card with all its ports in low-power idle."""
        return self.card_w - self.ports * self.port_w

    @property
    def card_wake_w(self) -> float:
        """The power difference between an active card and one that is off, excluding ports."""
        return self.idle_card_w + self.chassis_card_w - self.sleep[-1].power_w

    @property
    def card_standby_w(self) -> float:
        """The power difference between a card in standby, its deepest state other than off, and one that is off."""
        return self.sleep[-2].power_w - self.sleep[-1].power_w if self.sleep[1:] else self.card_wake_w

    @property
    def chassis_wake_w(self) -> float:
        """The power difference between a chassis that is on and one that is off."""
        return self.chassis_w - self.chassis_off_w


class Timers(Frozen):
    """The sleep timers and wake thresholds of Algorithm 1. Times are in seconds.

    Attributes:
        server_s: The time that an idle server spends in each state before the next. A missing entry is infinite.
        card_s: The same for a line card. The first timer starts when the card's last port enters low-power idle.
        port_s: The idle time after which a port enters low-power idle.
        card_hold_off_s: The time for which a sleeping card accumulates traffic before it wakes.
        port_hold_off_s: The same for a port.
        wake_above_flows: A hold-off ends early when more than this many flows wait at one port (T_s).
        quiet_below_flows: A port's timer runs while it has fewer than this many flows (T_a).
    """

    server_s: tuple[Delay, ...] = ()
    card_s: tuple[Delay, ...] = ()
    port_s: Delay = math.inf
    card_hold_off_s: NonNegative = 0.0
    port_hold_off_s: NonNegative = 0.0
    wake_above_flows: int = Field(default=0, ge=0, le=1 << 30)
    quiet_below_flows: int = Field(default=1, ge=1, le=1 << 30)


ALWAYS_ON = Timers()
