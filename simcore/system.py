"""A cluster together with the services that run on it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from simcore.cluster import Cluster
from simcore.jobs import Job

MAX_SERVICES = 16
MAX_POOLS = 16


@dataclass(frozen=True)
class Service:
    """A named job, with optional placement constraints."""

    name: str
    job: Job
    pins: Mapping[str, Sequence[int]] = field(default_factory=dict)  # role -> indices of its allowed servers


class System:
    """A cluster and its services. Methods identify a service by its index in `services`.

    Attributes:
        roles: Every (service index, role name) pair.
        pools: The distinct sets of allowed servers, as a boolean array with shape (pools, servers).
        pool_of: The row of `pools` for each of `roles`.

    Raises:
        ValueError: If the number of services or pools is out of range, or a role has too few allowed servers.
    """

    def __init__(self, cluster: Cluster, services: Sequence[Service]) -> None:
        if not 1 <= len(services) <= MAX_SERVICES:
            raise ValueError(f"a site must have 1 to {MAX_SERVICES} services, but has {len(services)}")
        self.cluster = cluster
        self.services = tuple(services)
        self.roles = [(index, role) for index, service in enumerate(services) for role in service.job.order]
        masks = np.array([self._build_server_mask(services[index], role) for index, role in self.roles])
        self.pools, pool_of = np.unique(masks, axis=0, return_inverse=True)
        self.pool_of = dict(zip(self.roles, pool_of.tolist(), strict=True))
        if len(self.pools) > MAX_POOLS:
            raise ValueError(
                f"roles are pinned to {len(self.pools)} different sets of servers; the limit is {MAX_POOLS}"
            )
        for index, role in self.roles:
            self._check_server_count(index, role)

    def get_allowed_servers(self, service: int, role: str) -> NDArray[np.bool_]:
        """Return the mask of the servers that may run `role`."""
        return self.pools[self.pool_of[service, role]]

    def compute_max_speed(self, service: int, role: str) -> float:
        """Return the highest speed among the servers that may run `role`."""
        return max(
            self.cluster.server_types[server].speed
            for server in np.flatnonzero(self.get_allowed_servers(service, role))
        )

    def compute_min_transfer_s(self, service: int, source: str, target: str) -> float:
        """Return the seconds of one transfer between two roles on an idle network, or 0 if they may share a server."""
        job = self.services[service].job
        masks = self.get_allowed_servers(service, source), self.get_allowed_servers(service, target)
        if not job.spread and (masks[0] & masks[1]).any():
            return 0.0
        return job.roles[target].input_bytes[source] / min(self.cluster.nic_rate[mask].max() for mask in masks)

    def compute_min_latency_s(self, service: int) -> float:
        """Return the minimum latency in seconds of a job whose tasks take their nominal run times."""
        job = self.services[service].job
        end_s: dict[str, float] = {}
        for role in job.order:
            input_times_s = [
                end_s[parent] + self.compute_min_transfer_s(service, parent, role)
                for parent in job.roles[role].input_bytes
            ]
            end_s[role] = max(input_times_s, default=0.0) + job.roles[role].run_s / self.compute_max_speed(
                service, role
            )
        return max(end_s.values())

    def compute_slack_s(self, service: int) -> float:
        """Return the total seconds that a job with nominal run times may wait without missing its deadline."""
        return self.compute_min_latency_s(service) * (self.services[service].job.deadline_factor - 1)

    def _build_server_mask(self, service: Service, role: str) -> NDArray[np.bool_]:
        servers = np.arange(len(self.cluster.servers))
        return np.isin(servers, service.pins[role]) if role in service.pins else np.ones(len(servers), bool)

    def _check_server_count(self, index: int, role: str) -> None:
        """Check that a task of `role` has an allowed server for every placement of its parents."""
        service, allowed = self.services[index], self.get_allowed_servers(index, role)
        job = service.job
        overlapping_parents = [
            parent
            for parent in job.roles[role].input_bytes
            if (allowed & self.get_allowed_servers(index, parent)).any()
        ]
        required_count = 1 + (sum(job.roles[parent].copies for parent in overlapping_parents) if job.spread else 0)
        if allowed.sum() < required_count:
            raise ValueError(
                f"role {role!r} of {service.name} may use {allowed.sum()} servers, and needs at least {required_count}"
                + (" because spread excludes the servers of its parents" if required_count > 1 else "")
            )
