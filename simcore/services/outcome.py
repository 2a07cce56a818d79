"""The results of a services simulation."""

from dataclasses import dataclass

import numpy as np

from joulery_values.display import format_record
from simcore.arrays import Floats, Ints
from simcore.services.state import BINS_PER_E, MIN_LATENCY_S
from simcore.sleep_sequences import EnergyItem
from simcore.steps import StepPower


@dataclass(frozen=True)
class Latencies:
    """The latency statistics of a set of jobs.

    Attributes:
        jobs: The number of jobs.
        missed: The number of jobs that missed their deadline.
        total_s: The sum of the latencies, in seconds.
        max_deadline_ratio: The maximum of latency / deadline over all jobs.
        bins: The histogram of the latencies, on a logarithmic scale.
    """

    jobs: int
    missed: int
    total_s: float
    max_deadline_ratio: float
    bins: Ints

    __repr__ = format_record

    @property
    def mean_s(self) -> float:
        """The mean latency, or 0 if there were no jobs."""
        return self.total_s / max(self.jobs, 1)

    def compute_quantile_s(self, probability: float) -> float:
        """Return the latency quantile at `probability` in seconds, accurate to 0.05%, or 0 if there were no jobs."""
        if not self.jobs:
            return 0.0
        bin_index = np.searchsorted(self.bins.cumsum(), max(probability * self.jobs, 1))
        return float(MIN_LATENCY_S * np.exp((bin_index + 0.5) / BINS_PER_E))

    def __add__(self, other: Latencies) -> Latencies:
        return Latencies(
            self.jobs + other.jobs,
            self.missed + other.missed,
            self.total_s + other.total_s,
            max(self.max_deadline_ratio, other.max_deadline_ratio),
            self.bins + other.bins,
        )


@dataclass(frozen=True)
class Outcome:
    """The latency, energy and power of one simulation.

    Attributes:
        services: The latency statistics of each service.
        energy_j: The energy of the scored window, plus the energy above the floor that its last jobs use after it.
            Tuning scores this, so that no setting gains by delaying work.
        items: The breakdown of `energy_j`.
        window_items: The breakdown of `window_energy_j`.
        power: The exact power in the window, followed by 0 W. None unless `Simulation.record_power` was called.
        edges_s: The boundaries of the sample intervals, from 0 to the end of the window.
        server_w: The mean power of all servers in each interval.
        network_w: The mean power of the network in each interval.
        awake_servers: The mean number of active servers in each interval.
        server_awake: The fraction of the window in which each server was active.
        card_awake: The fraction of the window in which each line card was active.
        work_s: The total run time at speed 1, by service index and role.
        finished_s: The completion time of the last job, or the end of the window if that is later.
        cpu_s: The CPU time of the simulation.
    """

    services: list[Latencies]
    energy_j: float
    items: list[EnergyItem]
    window_items: list[EnergyItem]
    power: StepPower | None
    edges_s: Floats
    server_w: Floats
    network_w: Floats
    awake_servers: Floats
    server_awake: Floats
    card_awake: Floats
    work_s: dict[tuple[int, str], float]
    finished_s: float
    cpu_s: float

    __repr__ = format_record

    @property
    def window_energy_j(self) -> float:
        """The energy within the scored window, which is the integral of its power."""
        return float(sum(item.energy_j for item in self.window_items))

    @property
    def latencies(self) -> Latencies:
        """The latency statistics of all services together."""
        return sum(self.services[1:], self.services[0])
