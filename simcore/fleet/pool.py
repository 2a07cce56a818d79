"""The servers of one service, and the job that they execute."""

from typing import Self, overload

import numpy as np
from pydantic import Field, model_validator

from simcore.arrays import Floats, Ints
from simcore.frozen import Frozen
from simcore.hardware import BYTES_PER_GBIT, ServerType
from simcore.jobs import Job

MAX_CORES = 1 << 24


class Pool(Frozen):
    """Servers that share one first-come, first-served queue over their cores.

    A server is off in its deepest sleep state. One without sleep states idles instead, and is ready without delay.

    Attributes:
        servers: The servers, in the order in which they are switched on.
        job: The task graph of each request. Its `spread` has no effect, because every transfer is a fixed delay.
        min_servers: The lower bound of every command.
    """

    servers: tuple[ServerType, ...] = Field(min_length=1)
    job: Job
    min_servers: int = Field(default=1, ge=1)

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        if self.min_servers > len(self.servers):
            raise ValueError(
                f"min_servers must be at most the pool's {len(self.servers):,} servers, but is {self.min_servers:,}"
            )
        if (core_count := sum(server.cores for server in self.servers)) > MAX_CORES:
            raise ValueError(f"a pool may have at most {MAX_CORES:,} cores, but has {core_count:,}")
        return self

    @property
    def boot_s(self) -> float:
        """The longest time that a server takes from off to ready, in seconds."""
        return max((server.sleep[-1].wake_s for server in self.servers if server.sleep), default=0.0)

    @property
    def max_speed(self) -> float:
        """The relative speed of the fastest server."""
        return max(server.speed for server in self.servers)

    @property
    def link_bytes_per_s(self) -> float:
        """The bandwidth of the slowest network interface."""
        return min(server.gbps for server in self.servers) * BYTES_PER_GBIT

    @property
    def work_s(self) -> float:
        """The mean work of a job, in core seconds at speed 1."""
        return sum(map(self.job.compute_work_s, self.job.roles))

    @property
    def min_latency_s(self) -> float:
        """The latency of a job with nominal run times on the fastest server, without queueing."""
        end_s: dict[str, float] = {}
        for name in self.job.order:
            role = self.job.roles[name]
            inputs_s = (end_s[parent] + self.compute_transfer_s(size) for parent, size in role.input_bytes.items())
            end_s[name] = max(inputs_s, default=0.0) + role.run_s / self.max_speed
        return max(end_s.values())

    def compute_transfer_s(self, size_bytes: float) -> float:
        """Return the delay of a transfer of `size_bytes`, in seconds."""
        return size_bytes / self.link_bytes_per_s

    @overload
    def capacity_per_s(self, count: int) -> float: ...
    @overload
    def capacity_per_s(self, count: Ints) -> Floats: ...
    def capacity_per_s(self, count: int | Ints) -> float | Floats:
        """Return the jobs per second that the first `count` servers complete at full utilization."""
        capacities: Floats = np.cumsum([0.0, *(server.cores * server.speed for server in self.servers)]) / self.work_s
        return capacities[count]
