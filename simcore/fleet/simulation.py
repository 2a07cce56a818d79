"""The simulation of a pool under a series of commands or a closed-loop controller."""

import math
from collections.abc import Iterator
from dataclasses import replace
from heapq import merge

import numpy as np

from joulery_values.arguments import convert_arguments
from simcore.arrays import Floats
from simcore.arrivals import Workload
from simcore.fleet.control import Commands, Controller, Observation
from simcore.fleet.lifecycle import BOOTING, DRAINING, OFF, READY, SHUTTING_DOWN, STATES, ServerLifecycle
from simcore.fleet.outcome import PoolOutcome
from simcore.fleet.pool import Pool
from simcore.fleet.queue import PoolQueue
from simcore.jit import INFINITE_TIME

MAX_SAMPLE_INTERVALS = 360
MAX_PRESAMPLED_JOBS = 1 << 25


@convert_arguments
def simulate_pool(
    pool: Pool,
    workload: Workload,
    controller: Commands | Controller,
    seed: int,
    meter: bool = False,
    window_s: float = 0.0,
) -> PoolOutcome:
    """Simulate `pool` until every job of `workload` has completed. Several threads may call this at once.

    Args:
        pool: The servers and the job.
        workload: The arrivals of one service, with its warm-up.
        controller: The source of the commands, which are clipped to the range from `pool.min_servers` to the pool's
            size. The initial servers are ready at the start, and the last command also holds after the end.
        seed: The seed of the arrival times and run times, which do not depend on `controller`.
        meter: Whether to record `PoolOutcome.power`.
        window_s: The interval in seconds over which the power will be averaged, or 0; see `start_meter`.

    Returns:
        The results from time 0 to `workload.end_s`.

    Raises:
        ValueError: If `workload` has several services, or `controller.interval_s` is not positive.
    """
    if len(workload.counts) != 1:
        raise ValueError(f"workload must have one service, but has {len(workload.counts)}")
    if not isinstance(controller, Commands) and not controller.interval_s > 0:
        raise ValueError(f"controller.interval_s must be positive, but is {controller.interval_s}")
    queue = PoolQueue(pool, workload, seed)
    if meter:
        queue.start_meter(workload.end_s, window_s, sum(server.floor_w for server in pool.servers))
    return _Simulation(pool, workload, queue).run_controller(controller)


def presample_arrivals(workload: Workload, seed: int) -> Workload:
    """Return a one-service `workload` with the arrival times that `seed` gives, so that runs need not sample them.

    A workload with more than MAX_PRESAMPLED_JOBS jobs is returned unchanged, which bounds the memory.
    """
    if workload.counts.sum() > MAX_PRESAMPLED_JOBS or (workload.times_s and workload.times_s[0] is not None):
        return workload
    times_s = np.concatenate([times_s for times_s, _ in replace(workload, phase_in=False).iter_chunks(seed)])
    return replace(workload, times_s=[np.minimum(times_s, np.nextafter(workload.end_s, 0), out=times_s)])


class _Simulation:
    def __init__(self, pool: Pool, workload: Workload, queue: PoolQueue) -> None:
        self.pool, self.workload, self.queue = pool, workload, queue
        self.lifecycle = ServerLifecycle(pool, queue, workload.start_s)
        self.total_weights = _build_total_weights(pool)

    def run_controller(self, controller: Commands | Controller) -> PoolOutcome:
        start_s, end_s = self.workload.start_s, self.workload.end_s
        initial_count = (
            controller.sample_servers(start_s) if isinstance(controller, Commands) else controller.initial_servers
        )
        command_times_s, counts = [start_s], [self._clip_count(int(initial_count))]
        self.lifecycle.start_servers(counts[0], start_s)
        edges_s = np.linspace(0, end_s, min(round(end_s / self.workload.step_s), MAX_SAMPLE_INTERVALS) + 1)
        samples = []
        sample_events = ((time_s, False) for time_s in edges_s.tolist())
        control_events = ((time_s, True) for time_s in self._iter_control_times(controller))
        for now_s, is_control in merge(sample_events, control_events):
            self._advance_time(now_s)
            if not is_control:
                samples.append(self._measure_totals(now_s))
                continue
            if isinstance(controller, Commands):
                count = self._clip_count(int(controller.sample_servers(now_s)))
            else:
                count = self._clip_count(controller.decide(now_s, self._observe_pool(now_s)))
            if count != counts[-1]:
                self.lifecycle.apply_command(count, now_s)
                command_times_s.append(now_s)
                counts.append(count)
        power, boot_count = self.queue.stop_meter(), self.lifecycle.boot_count
        self._advance_time(INFINITE_TIME)
        increments = np.diff(samples, axis=0).T
        powered_servers, ready_servers, busy_servers, *state_w = increments / np.diff(edges_s)
        state_names = ("busy", "idle", "booting", "shutting down", "off")
        return PoolOutcome(
            commands=Commands(command_times_s, counts),
            latencies=self.queue.read_latencies(),
            state_energy_j=dict(zip(state_names, increments[3:].sum(axis=1).tolist(), strict=True)),
            boot_count=boot_count,
            power=power,
            edges_s=edges_s,
            mean_w=np.sum(state_w, axis=0),
            powered_servers=powered_servers,
            ready_servers=ready_servers,
            busy_servers=busy_servers,
        )

    def _clip_count(self, count: int) -> int:
        return min(max(count, self.pool.min_servers), len(self.pool.servers))

    def _iter_control_times(self, controller: Commands | Controller) -> Iterator[float]:
        start_s, end_s = self.workload.start_s, self.workload.end_s
        if isinstance(controller, Commands):
            times_s = iter(controller.times_s[1:][np.diff(controller.servers) != 0].tolist())
        else:
            interval_s = controller.interval_s
            ticks = range(math.floor(start_s / interval_s), math.ceil(end_s / interval_s))
            times_s = (float(tick * interval_s) for tick in ticks)
        return (time_s for time_s in times_s if start_s < time_s < end_s)

    def _advance_time(self, until_s: float) -> None:
        while (transition_s := self.lifecycle.next_transition_s) <= until_s and transition_s < INFINITE_TIME:
            self.queue.advance_time(transition_s)
            self.lifecycle.complete_transitions(transition_s)
        self.queue.advance_time(until_s)

    def _observe_pool(self, now_s: float) -> Observation:
        """Return the metrics since the last call. A server that has just booted is measured from its boot's end."""
        state_s = self.lifecycle.measure_state_s(now_s)
        fractions = self.queue.measure_busy_fractions(
            state_s[READY] + state_s[DRAINING], self.lifecycle.states == READY
        )
        utilization = min(max(float(fractions.sum()) / max(len(fractions), 1), 0.0), 1.0)
        return Observation(self.lifecycle.commanded_count, len(fractions), utilization)

    def _measure_totals(self, now_s: float) -> Floats:
        """Return the cumulative powered, ready and busy server seconds, followed by the energy of each state."""
        busy_s, state_s = self.queue.measure_busy_s(), self.lifecycle.measure_state_s(now_s)
        return self.total_weights @ np.concatenate([state_s.ravel(), busy_s])


def _build_total_weights(pool: Pool) -> Floats:
    """Return the matrix that maps each server's seconds in each state, and then its busy seconds, to the totals."""
    core_counts, core_w, idle_w, floor_w = (
        np.array([getattr(server, field) for server in pool.servers], float)
        for field in ("cores", "core_w", "idle_w", "floor_w")
    )
    is_always_powered, busy_row = np.array([not server.sleep for server in pool.servers]), len(STATES)
    weights = np.zeros((8, busy_row + 1, len(pool.servers)))
    powered_s, ready_s, busy_s, busy_j, idle_j, booting_j, shutting_down_j, off_j = weights
    powered_s[:busy_row], powered_s[OFF] = 1, is_always_powered
    ready_s[READY] = 1
    busy_s[busy_row], busy_j[busy_row] = 1 / core_counts, core_w
    idle_j[READY] = idle_j[DRAINING] = booting_j[BOOTING] = shutting_down_j[SHUTTING_DOWN] = idle_w
    idle_j[OFF], off_j[OFF] = idle_w * is_always_powered, floor_w * ~is_always_powered
    return weights.reshape(len(weights), -1)
