"""Tracks the machine's processes from one snapshot to the next."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import psutil

_UNOBSERVED_ID = "unseen"
_MIN_CPU_S = 5e-4  # a smaller value rounds to zero in cpu.csv


class ProcessSample(NamedTuple):
    """A process in a snapshot, with its cumulative CPU time."""

    pid: int
    program: str
    cpu_s: float


class Snapshot(NamedTuple):
    """The running processes, whose keys stay unique when a PID is reused, and the machine's cumulative CPU time."""

    processes: Mapping[Hashable, ProcessSample]
    total_cpu_s: float


@dataclass
class ProcessLifetime:
    """The interval in which a process ran one program. `cpu_s` is its cumulative CPU time at the latest snapshot."""

    id: str
    pid: int | None
    program: str
    start_s: float
    cpu_s: float
    end_s: float | None = None


def take_snapshot() -> Snapshot:
    """Sample every accessible process that is not a zombie."""
    processes: dict[Hashable, ProcessSample] = {}
    for pid in psutil.pids():
        # New objects compare by PID and start time. psutil.process_iter returns a cached one when a PID is reused.
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            with process.oneshot():
                if process.status() != psutil.STATUS_ZOMBIE:
                    times, program = process.cpu_times(), parse_program_name(process.name())
                    processes[process] = ProcessSample(pid, program, times.user + times.system)
    machine_times = psutil.cpu_times()
    return Snapshot(processes, machine_times.user + machine_times.nice + machine_times.system)


def parse_program_name(process_name: str) -> str:
    """Return the first word, because some programs put arguments in their name, without a kernel thread's /N suffix."""
    return "".join(filter(str.isprintable, re.split(r"[\s/]", process_name.strip())[0])) or "?"


class ProcessTracker:
    """Derives process lifetimes from snapshots.

    A lifetime extends from the last snapshot before the process to the first one after it, so it contains the true one.
    """

    def __init__(self, snapshot: Snapshot, now_s: float) -> None:
        self._pid_counts: Counter[int] = Counter()
        self._previous_s, self._total_cpu_s = now_s, snapshot.total_cpu_s
        self._lifetimes = {
            key: self._start_lifetime(sample, sample.cpu_s) for key, sample in snapshot.processes.items()
        }
        # Accounts for the CPU time of processes that are inaccessible, or that ended between two snapshots.
        self._unobserved = ProcessLifetime(_UNOBSERVED_ID, None, f"({_UNOBSERVED_ID})", now_s, 0.0)

    @property
    def running(self) -> list[ProcessLifetime]:
        """The lifetimes that have not ended."""
        return [self._unobserved, *self._lifetimes.values()]

    def apply_snapshot(self, snapshot: Snapshot, now_s: float) -> tuple[dict[str, float], list[ProcessLifetime]]:
        """Return the CPU seconds that each process used since the previous snapshot, and the lifetimes that ended."""
        previous, self._lifetimes = self._lifetimes, {}
        cpu_times_s, ended = {}, []
        for key, sample in snapshot.processes.items():
            lifetime = previous.pop(key, None) or self._start_lifetime(sample, 0.0)
            if lifetime.program != sample.program:  # an exec starts a new lifetime
                ended.append(lifetime)
                lifetime = self._start_lifetime(sample, lifetime.cpu_s)
            cpu_times_s[lifetime.id], lifetime.cpu_s = sample.cpu_s - lifetime.cpu_s, sample.cpu_s
            self._lifetimes[key] = lifetime
        ended += previous.values()
        for lifetime in ended:
            lifetime.end_s = now_s
        cpu_times_s[_UNOBSERVED_ID] = snapshot.total_cpu_s - self._total_cpu_s - sum(cpu_times_s.values())
        self._previous_s, self._total_cpu_s = now_s, snapshot.total_cpu_s
        return {process: cpu_s for process, cpu_s in cpu_times_s.items() if cpu_s >= _MIN_CPU_S}, ended

    def resolve_pids(self, usage_s: Mapping[int, float], ended: Sequence[ProcessLifetime]) -> dict[str, float]:
        """Key `usage_s` by process id instead of PID. A PID that is neither running nor in `ended` is unobserved."""
        ids = {lifetime.pid: lifetime.id for lifetime in (*ended, *self.running)}
        resolved_s: defaultdict[str, float] = defaultdict(float)
        for pid, used_s in usage_s.items():
            resolved_s[ids.get(pid, _UNOBSERVED_ID)] += used_s
        return resolved_s

    def _start_lifetime(self, sample: ProcessSample, cpu_s: float) -> ProcessLifetime:
        self._pid_counts[sample.pid] += 1
        suffix = f"#{self._pid_counts[sample.pid]}" if self._pid_counts[sample.pid] > 1 else ""
        return ProcessLifetime(f"{sample.pid}{suffix}", sample.pid, sample.program, self._previous_s, cpu_s)
