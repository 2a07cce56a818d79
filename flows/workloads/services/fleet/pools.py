"""Partitions the cluster's servers into one pool for each service."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from flows.errors import SettingError
from simcore.arrays import Floats, Ints
from simcore.cluster import Cluster
from simcore.fleet.pool import MAX_CORES, Pool
from simcore.hardware import BYTES_PER_GBIT, ServerType
from simcore.system import System

UNASSIGNED = -1


def assign_servers(system: System, peak_per_s: Floats, min_servers: Sequence[int]) -> Ints:
    """Return the index of the service that owns each server, or `UNASSIGNED` if no service's pins allow it.

    Each service first gets its `min_servers`. Each further server goes to the eligible service with the highest ratio
    of work at `peak_per_s` to assigned capacity.

    Raises:
        SettingError: If a service cannot get its `min_servers`.
    """
    masks = np.array([build_eligibility_mask(system, service) for service in range(len(system.services))])
    capacities = np.array([server.cores * server.speed for server in system.cluster.server_types])
    work_s = [sum(map(service.job.compute_work_s, service.job.roles)) for service in system.services]
    peak_cores = np.maximum(peak_per_s * work_s, 1e-9)
    order = np.argsort(masks.sum(axis=0), kind="stable")  # the least contended servers first
    owners = np.full(len(order), UNASSIGNED)
    for service in np.argsort(masks.sum(axis=1), kind="stable"):
        available = order[masks[service, order] & (owners[order] == UNASSIGNED)]
        if len(available) < min_servers[service]:
            raise SettingError(
                f"{system.services[service].name} needs {min_servers[service]:,} servers of its own, but "
                f"{len(available):,} are available. Lower min_servers, change pins, or add hardware.",
                setting="min_servers",
            )
        owners[available[: min_servers[service]]] = service
    assigned = np.array([capacities[owners == service].sum() for service in range(len(masks))])
    for server in order[(owners[order] == UNASSIGNED) & masks.any(axis=0)[order]]:
        owners[server] = np.argmax(masks[:, server] * peak_cores / assigned)
        assigned[owners[server]] += capacities[server]
    return owners


def build_eligibility_mask(system: System, service: int) -> NDArray[np.bool_]:
    """Return the servers that every role of `service` may use or, if there are none, those that any role may use."""
    masks = np.array([system.get_allowed_servers(service, role) for role in system.services[service].job.roles])
    return masks.all(axis=0) if masks.all(axis=0).any() else masks.any(axis=0)


def build_pool(system: System, service: int, owners: Ints, min_servers: int) -> Pool:
    """Build the pool of `service`. Servers are switched on in the order of their energy per unit of work."""
    cluster, server_types = system.cluster, dict[tuple[str, float], ServerType]()
    servers = []
    for server in np.flatnonzero(owners == service):
        gbps = float(cluster.nic_rate[server]) / BYTES_PER_GBIT  # a cable runs at the speed of its slower end
        if (key := (cluster.server_type_names[server], gbps)) not in server_types:
            server_types[key] = ServerType.model_validate(dict(cluster.server_types[server]) | {"gbps": gbps})
        servers.append(server_types[key])
    if (core_count := sum(server.cores for server in servers)) > MAX_CORES:
        raise SettingError(
            f"the pool of {system.services[service].name} would have {core_count:,} cores; the limit is {MAX_CORES:,}. "
            "Lower cores, or use fewer servers.",
            setting="server_types",
        )
    servers.sort(key=lambda server: (server.peak_w - server.floor_w) / (server.cores * server.speed))
    return Pool(servers=tuple(servers), job=system.services[service].job, min_servers=min_servers)


def compute_network_power_w(cluster: Cluster) -> float:
    """Return the constant power of all switches, with every line card and port active."""
    card_types = [cluster.switch_types[switch] for switch in cluster.card_switch]
    chassis_w = sum(switch.chassis_w for switch in cluster.switch_types)
    return chassis_w + sum(card.card_w + card.chassis_card_w for card in card_types)


def tabulate_power_w(pool: Pool, is_busy: bool) -> Floats:
    """Return the pool's power by its number of powered servers, from 0, with all their cores busy or idle."""
    powered_w = [(server.peak_w if is_busy else server.idle_w) - server.floor_w for server in pool.servers]
    return sum(server.floor_w for server in pool.servers) + np.r_[0, np.cumsum(powered_w)]


def tabulate_capacity_per_s(pool: Pool) -> Floats:
    """Return the jobs per second that the pool's cores can serve, by its number of ready servers, from 0."""
    return pool.capacity_per_s(np.arange(len(pool.servers) + 1))


def tabulate_link_capacity_per_s(pool: Pool) -> Floats:
    """Return the jobs per second that the pool's links can carry, by its number of ready servers, from 1."""
    job_bytes = sum(edge.size_bytes * edge.transfer_count for edge in pool.job.edges)
    bytes_per_s = np.cumsum([server.gbps for server in pool.servers]) * BYTES_PER_GBIT
    return bytes_per_s / job_bytes if job_bytes else np.full(len(bytes_per_s), np.inf)


def estimate_power_w(pool: Pool, server_counts: Ints, rates_per_s: Floats) -> Floats:
    """Return the pool's mean power with `server_counts` ready servers that serve `rates_per_s` jobs per second."""
    idle_w, peak_w = (tabulate_power_w(pool, is_busy)[server_counts] for is_busy in (False, True))
    return idle_w + (peak_w - idle_w) * np.clip(rates_per_s / tabulate_capacity_per_s(pool)[server_counts], 0, 1)
