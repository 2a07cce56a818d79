"""The results of a pool simulation."""

import math
from dataclasses import dataclass

import numpy as np

from joulery_values.arguments import convert_arguments
from joulery_values.display import format_record
from simcore.arrays import Floats
from simcore.fleet.control import Commands
from simcore.services.outcome import Latencies
from simcore.services.state import BINS_PER_E, MIN_LATENCY_S
from simcore.steps import StepPower


@dataclass(frozen=True)
class PoolOutcome:
    """The latency, energy and server counts of a pool, from time 0 to the end of the workload.

    Attributes:
        commands: Each change of the commanded count, from the start of the warm-up. Replaying them gives this outcome.
        latencies: The statistics of all jobs that arrive in the window, including those that complete after it.
        state_energy_j: The servers' energy by state. "busy" is the part above idle power.
        boot_count: The number of boots that start in the window.
        power: The servers' power, followed by 0 W. None unless the simulation was metered.
        edges_s: The boundaries of equal sample intervals.
        mean_w: The servers' mean power in each interval.
        powered_servers: The mean number of servers that are not off, in each interval.
        ready_servers: The mean number of servers that accept tasks, in each interval.
        busy_servers: The mean over each interval of the sum of each server's busy fraction of its cores.
    """

    commands: Commands
    latencies: Latencies
    state_energy_j: dict[str, float]
    boot_count: int
    power: StepPower | None
    edges_s: Floats
    mean_w: Floats
    powered_servers: Floats
    ready_servers: Floats
    busy_servers: Floats

    __repr__ = format_record

    @property
    def jobs(self) -> int:
        """The number of jobs that arrive in the window."""
        return self.latencies.jobs

    @property
    def missed(self) -> int:
        """The number of jobs that miss their deadline."""
        return self.latencies.missed

    @property
    def p99_s(self) -> float:
        """The 99th percentile of the latency."""
        return self.latencies.compute_quantile_s(0.99)

    @property
    def energy_j(self) -> float:
        """The energy of all servers."""
        return sum(self.state_energy_j.values())

    @property
    def mean_powered_servers(self) -> float:
        """The mean number of servers that are not off."""
        return float(np.mean(self.powered_servers))

    @property
    def mean_busy_servers(self) -> float:
        """The mean number of busy cores, in units of servers."""
        return float(np.mean(self.busy_servers))

    @property
    def mean_spare_servers(self) -> float:
        """The mean number of powered servers above the mean number of busy ones."""
        return self.mean_powered_servers - self.mean_busy_servers


@convert_arguments
def compute_late_fraction(latencies: Latencies, threshold_s: float) -> float:
    """Return the fraction of the jobs whose latency exceeds `threshold_s`, which is rounded up by at most 0.1%."""
    position = min(BINS_PER_E * math.log(max(threshold_s / MIN_LATENCY_S, 1.0)), len(latencies.bins))
    return float(latencies.bins[int(position) + 1 :].sum() / max(latencies.jobs, 1))
