"""The power states of a pool's servers, and their transitions under commands.

A scale-up first resumes draining servers, and then takes the lowest indices. One that is shutting down completes the
shutdown before it boots. A scale-down first cancels servers that are not ready, and then drains ready ones, each from
the highest index. A cancelled boot is followed by a shutdown. Every state but OFF draws the idle power.
"""

import numpy as np

from simcore.arrays import Floats
from simcore.fleet.pool import Pool
from simcore.fleet.queue import PoolQueue
from simcore.jit import INFINITE_TIME

OFF, BOOTING, READY, DRAINING, SHUTTING_DOWN = STATES = range(5)


class ServerLifecycle:
    """The state machine of each server. All servers are off until `start_servers`.

    Attributes:
        states: The state of each server.
        commanded_count: The number of servers that the last command requested.
        next_transition_s: The earliest end of a boot, drain or shutdown.
        boot_count: The number of boots that started from time 0.
    """

    def __init__(self, pool: Pool, queue: PoolQueue, start_s: float) -> None:
        self._servers, self._queue = pool.servers, queue
        self.states = np.full(len(pool.servers), OFF)
        self.commanded_count = self.boot_count = 0
        self.next_transition_s = INFINITE_TIME
        self._is_commanded = np.zeros(len(pool.servers), bool)
        self._transition_s = np.full(len(pool.servers), INFINITE_TIME)
        # The seconds in each state are affine in the time: `_offsets_s + now_s * _is_in_state`.
        self._is_in_state = np.zeros((len(STATES), len(pool.servers)))
        self._is_in_state[OFF] = 1
        self._offsets_s = -start_s * self._is_in_state

    def start_servers(self, count: int, now_s: float) -> None:
        """Make the first `count` servers ready without a boot."""
        self._is_commanded[:count], self.commanded_count = True, count
        for index in range(count):
            self._enter_state(index, READY, now_s)

    def apply_command(self, count: int, now_s: float) -> None:
        """Start the transitions that lead to `count` ready servers."""
        if count > self.commanded_count:
            candidates = np.flatnonzero(~self._is_commanded)
            order = np.argsort(self.states[candidates] != DRAINING, kind="stable")
            next_states = {OFF: BOOTING, DRAINING: READY}
        else:
            candidates = np.flatnonzero(self._is_commanded)[::-1]
            order = np.argsort(self.states[candidates] == READY, kind="stable")
            next_states = {BOOTING: SHUTTING_DOWN, READY: DRAINING}
        for index in candidates[order[: abs(count - self.commanded_count)]].tolist():
            self._is_commanded[index] = count > self.commanded_count
            if self.states[index] in next_states:
                self._enter_state(index, next_states[self.states[index]], now_s)
        self.commanded_count = count
        self.complete_transitions(now_s)

    def complete_transitions(self, now_s: float) -> None:
        """Complete each boot, drain and shutdown that ends at `now_s`."""
        while due_indices := np.flatnonzero(self._transition_s <= now_s).tolist():
            for index in due_indices:
                stopped_state = BOOTING if self._is_commanded[index] else OFF
                next_states = {BOOTING: READY, DRAINING: SHUTTING_DOWN, SHUTTING_DOWN: stopped_state}
                self._enter_state(index, next_states[self.states[index]], now_s)
        self.next_transition_s = float(self._transition_s.min())

    def measure_state_s(self, now_s: float) -> Floats:
        """Return the seconds in each state since the start of the warm-up, with shape (states, servers)."""
        return self._offsets_s + now_s * self._is_in_state

    def _enter_state(self, index: int, state: int, now_s: float) -> None:
        server, previous_state = self._servers[index], self.states[index]
        self._offsets_s[previous_state, index] += now_s
        self._offsets_s[state, index] -= now_s
        self._is_in_state[previous_state, index], self._is_in_state[state, index] = 0, 1
        self.states[index] = state
        if OFF in (state, previous_state):
            self._queue.report_power_change((server.idle_w - server.floor_w) * (-1 if state == OFF else 1))
        transition_s = INFINITE_TIME
        if state == READY:
            self._queue.set_availability(index, True)
        elif state == DRAINING:
            transition_s = self._queue.set_availability(index, False)
        elif state == BOOTING:
            self.boot_count += now_s >= 0 and bool(server.sleep)
            transition_s = now_s + (server.sleep[-1].wake_s if server.sleep else 0.0)
        elif state == SHUTTING_DOWN:
            transition_s = now_s + (server.sleep[-1].enter_s if server.sleep else 0.0)
        self._transition_s[index] = transition_s
