"""A plain-Python, event-driven model of a pool with single-task jobs. It shares no simulation code with the engine."""

import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from heapq import heapify, heappop, heappush
from itertools import count

import numpy as np

from simcore.fleet.control import Commands
from simcore.fleet.pool import Pool
from simcore.hardware import ServerType
from simcore.jobs import MAX_TASKS

_MASK = (1 << 64) - 1


def draw_run_time_s(pool: Pool, stream_seed: int, job_index: int) -> float:
    """Return a job's run time from the SplitMix64 stream that the engine uses, so that results are comparable."""
    bits = (stream_seed + (job_index * MAX_TASKS + 1) * 0x9E3779B97F4A7C15) & _MASK
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB & _MASK
    sample = ((bits ^ bits >> 31) >> 11) / 2**53
    job = pool.job
    return pool.work_s * (-math.log(1 - sample) if job.exponential else 1 + job.jitter * (2 * sample - 1))


@dataclass
class _Server:
    spec: ServerType
    state: str = "off"
    is_commanded: bool = False
    running_count: int = 0
    timer_version: int = 0

    @property
    def power_w(self) -> float:
        spec = self.spec
        if self.state == "off":
            return spec.sleep[-1].power_w if spec.sleep else spec.idle_w
        return spec.idle_w + (spec.peak_w - spec.idle_w) * self.running_count / spec.cores


class _Model:
    def __init__(self, pool: Pool, start_s: float, seed: int) -> None:
        self.pool, self.now_s = pool, start_s
        self.stream_seed = int(np.random.default_rng(seed).integers(1 << 62))
        self.servers = [_Server(spec) for spec in pool.servers]
        self.events: list[tuple] = []
        self.sequence, self.job_indices = count(), count()
        self.idle_cores: list[tuple[float, int]] = []  # a heap of (idle since, server index)
        self.waiting_s: deque[float] = deque()
        self.latencies_s: list[float] = []
        self.power_w = sum(server.power_w for server in self.servers)

    def schedule_event(self, time_s: float, priority: int, handler, *args) -> None:
        heappush(self.events, (time_s, priority, next(self.sequence), handler, args))

    def update_server(self, index: int, state: str | None = None, running_delta: int = 0) -> None:
        server = self.servers[index]
        self.power_w -= server.power_w
        server.state, server.running_count = state or server.state, server.running_count + running_delta
        self.power_w += server.power_w

    def set_state(self, index: int, state: str) -> None:
        server = self.servers[index]
        if state == "draining":
            self.idle_cores = [core for core in self.idle_cores if core[1] != index]
            heapify(self.idle_cores)
            state = "draining" if server.running_count else "stopping"
        self.update_server(index, state)
        server.timer_version += 1
        if state == "ready":
            for _ in range(server.spec.cores - server.running_count):
                heappush(self.idle_cores, (self.now_s, index))
        elif state in ("booting", "stopping"):
            sleep = server.spec.sleep
            delay_s = (sleep[-1].wake_s if state == "booting" else sleep[-1].enter_s) if sleep else 0
            self.schedule_event(self.now_s + delay_s, 0, self.handle_timer, index, server.timer_version)

    def handle_timer(self, index: int, version: int) -> None:
        server = self.servers[index]
        if version == server.timer_version:
            self.set_state(index, "ready" if server.state == "booting" else "booting" if server.is_commanded else "off")

    def handle_command(self, target: int) -> None:
        servers = self.servers
        while sum(server.is_commanded for server in servers) < target:
            _, index = min((s.state != "draining", i) for i, s in enumerate(servers) if not s.is_commanded)
            servers[index].is_commanded = True
            if servers[index].state != "stopping":
                self.set_state(index, "ready" if servers[index].state == "draining" else "booting")
        while sum(server.is_commanded for server in servers) > target:
            _, index = max((s.state != "ready", i) for i, s in enumerate(servers) if s.is_commanded)
            servers[index].is_commanded = False
            if servers[index].state != "stopping":
                self.set_state(index, "draining" if servers[index].state == "ready" else "stopping")

    def handle_completion(self, index: int) -> None:
        self.update_server(index, running_delta=-1)
        if self.servers[index].state == "ready":
            heappush(self.idle_cores, (self.now_s, index))
        elif not self.servers[index].running_count:
            self.set_state(index, "stopping")

    def dispatch_jobs(self) -> None:
        while self.waiting_s and self.idle_cores:
            arrival_s, (_, index) = self.waiting_s.popleft(), heappop(self.idle_cores)
            run_s = draw_run_time_s(self.pool, self.stream_seed, next(self.job_indices))
            end_s = self.now_s + run_s / self.servers[index].spec.speed
            self.update_server(index, running_delta=1)
            self.schedule_event(end_s, 0, self.handle_completion, index)
            if arrival_s >= 0:
                self.latencies_s.append(end_s - arrival_s)


def replay_commands(
    pool: Pool, arrivals_s: Iterable[float], commands: Commands, start_s: float, end_s: float, seed: int
) -> tuple[float, list[float]]:
    """Return the servers' energy from time 0 to `end_s`, and the latencies of the jobs that arrive from time 0."""
    assert len(pool.job.tasks) == 1
    model = _Model(pool, start_s, seed)
    rows = list(zip(commands.times_s.tolist(), commands.servers.tolist(), strict=True))
    initial_count = [rows[0][1], *(target for time_s, target in rows if time_s <= start_s)][-1]
    for index in range(initial_count):
        model.servers[index].is_commanded = True
        model.set_state(index, "ready")
    for time_s, target in rows:
        if start_s < time_s < end_s:
            model.schedule_event(time_s, 1, model.handle_command, target)
    for arrival_s in map(float, arrivals_s):
        model.schedule_event(arrival_s, 2, model.waiting_s.append, arrival_s)
    model.schedule_event(end_s, 2, lambda: None)
    energy_j = 0.0
    while model.events:
        time_s, _, _, handler, args = heappop(model.events)
        energy_j += model.power_w * max(min(time_s, end_s) - max(model.now_s, 0), 0)
        model.now_s = time_s
        handler(*args)
        if not model.events or model.events[0][0] > time_s:
            model.dispatch_jobs()
    return energy_j, model.latencies_s
