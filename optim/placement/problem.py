"""The placement problem: which hardware is awake for one period, at given job rates."""

from dataclasses import dataclass
from typing import NamedTuple

import networkx as nx
import numpy as np
from numpy.typing import NDArray

from joulery_values.arguments import convert_fields
from joulery_values.display import format_record
from simcore.arrays import Floats, Ints
from simcore.queueing import find_max_utilization
from simcore.system import System

MAX_DELAY_PROBABILITY = 0.01  # that a job waits at one queue for longer than that queue's fraction of its slack
RESOURCE_NAMES = ("cores", "server links (outward)", "server links (inward)")


class Unit(NamedTuple):
    """Roles of one service that are placed together, because their tasks may share a server.

    Attributes:
        service: The index of the service in `System.services`.
        roles: The names of the roles.
    """

    service: int
    roles: tuple[str, ...]


class Commodity(NamedTuple):
    """One edge of a job's graph, between two units.

    Attributes:
        source: The index of the sending unit.
        target: The index of the receiving unit.
        size_bytes: The data transferred for each job.
        spread: Whether the two tasks must run on different servers.
    """

    source: int
    target: int
    size_bytes: float
    spread: bool


class Resources:
    """The coefficients of a system that are constant across periods.

    A group is a set of identical servers on one line card. Power coefficients are above the floor.

    Args:
        system: The cluster and its services.

    Attributes:
        system: The cluster and its services.
        cluster: The system's cluster.
        units: The sets of roles that are placed together.
        commodities: The transfers between units.
        clique_sizes: The size of the largest set of roles that must be on different servers, by service.
        groups: The server indices of each group.
        representatives: The first server of each group.
        group_size: The server count, by group.
        group_of: The group, by server.
        rack: The rack, by group.
        card: The line card, by group.
        path_cards: The line cards on the path to the core, as [group, position]; see `Cluster.core_path_cards`.
        networked: Whether any data is transferred between units.
        usage: The number of servers that one job per second loads to their queueing limit, as [resource, unit, group].
        allowed: Whether a unit may run on a group, as [unit, group].
        link_tail: The source switch, by fabric link.
        link_head: The target switch, by fabric link.
        link_limit: The queueing limit in bytes per second, by fabric link.
        job_j: The energy of one job, as [unit, group].
        byte_j: The energy of one byte, by fabric link.
        server_w: The power of an awake, idle server, by group.
        card_w: The power of an active line card, by card.
        card_standby_w: The power of a line card that is awake but carries no transfers, by card.
        chassis_w: The power of an active chassis, by switch.
    """

    def __init__(self, system: System) -> None:
        self.system, self.cluster = system, system.cluster
        self.clique_sizes = [
            max(map(len, nx.find_cliques(service.job.graph.to_undirected()))) if service.job.spread else 1
            for service in system.services
        ]
        self._group_servers()
        self._build_units()
        self._compute_group_coefficients()
        self._compute_switch_coefficients()

    def _group_servers(self) -> None:
        cluster = self.cluster
        groups: dict[tuple[object, ...], list[int]] = {}
        pools = map(bytes, self.system.pools.T)
        keys = zip(cluster.server_card, cluster.server_type_names, cluster.nic_rate, pools, strict=True)
        for server, key in enumerate(keys):
            groups.setdefault(key, []).append(server)
        self.groups = list(groups.values())
        self.representatives = [members[0] for members in self.groups]
        self.group_size = np.array([len(members) for members in self.groups])
        self.group_of = np.arange(len(self.groups)).repeat(self.group_size)[np.concatenate(self.groups).argsort()]
        self.rack, self.card = cluster.rack_of[self.representatives], cluster.server_card[self.representatives]
        self.path_cards = cluster.core_path_cards[self.representatives]

    def _build_units(self) -> None:
        self.units: list[Unit] = []
        self.commodities: list[Commodity] = []
        for index, service in enumerate(self.system.services):
            job, pool_of = service.job, self.system.pool_of
            colocation_graph = nx.empty_graph(job.order)
            colocation_graph.add_edges_from(
                (edge.source, edge.target)
                for edge in job.edges
                if not job.spread and pool_of[index, edge.source] == pool_of[index, edge.target]
            )
            unit_of: dict[str, int] = {}
            for roles in nx.connected_components(colocation_graph):
                unit_of |= dict.fromkeys(roles, len(self.units))
                self.units.append(Unit(index, tuple(role for role in job.order if role in roles)))
            self.commodities += [
                Commodity(unit_of[edge.source], unit_of[edge.target], edge.size_bytes * edge.transfer_count, job.spread)
                for edge in job.edges
                if unit_of[edge.source] != unit_of[edge.target]
            ]
        self.networked = any(commodity.size_bytes for commodity in self.commodities)

    def _compute_group_coefficients(self) -> None:
        cluster, services = self.cluster, self.system.services
        server_types = [cluster.server_types[server] for server in self.representatives]
        core_configs = {(server_type.cores, server_type.speed) for server_type in server_types}
        core_limits = {config: self._compute_max_core_utilization(*config) for config in core_configs}
        link_limits = {rate: rate * self._compute_max_link_utilization(rate) for rate in set(cluster.cable_rate)}
        core_rate = np.array(
            [
                server_type.cores * server_type.speed * core_limits[server_type.cores, server_type.speed]
                for server_type in server_types
            ]
        )
        cable_limit = np.array([link_limits[rate] for rate in cluster.cable_rate])
        work_s = np.array([sum(map(services[unit.service].job.compute_work_s, unit.roles)) for unit in self.units])
        sent_bytes, received_bytes = np.zeros((2, len(self.units)))
        for commodity in self.commodities:
            sent_bytes[commodity.source] += commodity.size_bytes
            received_bytes[commodity.target] += commodity.size_bytes
        self.usage = np.array(
            [
                np.outer(work_s, 1 / core_rate),
                *(np.outer(size, 1 / cable_limit[self.representatives]) for size in (sent_bytes, received_bytes)),
            ]
        )
        self.allowed = np.array(
            [self.system.get_allowed_servers(unit.service, unit.roles[0])[self.representatives] for unit in self.units]
        )
        self.link_limit = cable_limit[cluster.fabric_links // 2]  # bytes per second
        self.job_j = np.outer(work_s, [server_type.core_w / server_type.speed for server_type in server_types])
        self.server_w = np.array([server_type.idle_w - server_type.floor_w for server_type in server_types]) + (
            cluster.port_w[self.representatives] if self.networked else 0.0
        )
        self.server_wake_j = np.array(
            [
                server_type.idle_w * server_type.sleep[-1].wake_s if server_type.sleep else 0.0
                for server_type in server_types
            ]
        )

    def _compute_switch_coefficients(self) -> None:
        cluster = self.cluster
        switch_types = [cluster.switch_types[switch] for switch in cluster.card_switch]
        self.card_w = np.array([switch_type.card_wake_w for switch_type in switch_types])
        self.card_standby_w = np.array([switch_type.card_standby_w for switch_type in switch_types])
        self.card_wake_j = np.array(
            [
                switch_type.sleep[-1].wake_s * (switch_type.card_wake_w + switch_type.chassis_wake_w)
                for switch_type in switch_types
            ]
        )
        self.chassis_w = np.array([switch_type.chassis_wake_w for switch_type in cluster.switch_types])
        links = cluster.fabric_links
        self.link_tail, self.link_head = cluster.link_tail[links], cluster.link_tail[links ^ 1]
        self.link_cards = cluster.cable_cards[links // 2]
        self.byte_j = (cluster.port_w / cluster.cable_rate)[links // 2]  # ports are active while they carry data

    def _compute_wait_budgets_s(self) -> list[float]:
        """Return the time that a job may wait at one queue, by service."""
        return [
            self.system.compute_slack_s(index) / service.job.stage_count
            for index, service in enumerate(self.system.services)
        ]

    def _compute_max_core_utilization(self, cores: int, speed: float) -> float:
        return min(
            find_max_utilization(cores, role.run_s / speed, wait_s, MAX_DELAY_PROBABILITY)
            for service, wait_s in zip(self.system.services, self._compute_wait_budgets_s(), strict=True)
            for role in service.job.roles.values()
        )

    def _compute_max_link_utilization(self, rate: float) -> float:
        limits = [
            find_max_utilization(1, edge.size_bytes / rate, wait_s, MAX_DELAY_PROBABILITY)
            for service, wait_s in zip(self.system.services, self._compute_wait_budgets_s(), strict=True)
            for edge in service.job.edges
            if edge.size_bytes
        ]
        return min(limits, default=1.0)


@dataclass(frozen=True)
class Placement:
    """The awake hardware and the job rates of one period.

    Attributes:
        servers: The number of awake servers by group, counted from the group's first server.
        cards: Whether each line card is awake: active, or in standby on a server's path to the core.
        active_cards: Whether each line card is active, as it must be to carry transfers.
        jobs_per_s: The job rate, as [unit, group].
        routed_per_s: The job rate, as [commodity, fabric link].
    """

    servers: Ints
    cards: NDArray[np.bool_]
    active_cards: NDArray[np.bool_]
    jobs_per_s: Floats
    routed_per_s: Floats

    __repr__ = format_record


@dataclass(frozen=True)
class Problem:
    """Minimize one period's energy above the floor, in joules.

    Attributes:
        resources: The system's coefficients.
        jobs_per_s: The demand, by service.
        period_s: The period's length, in seconds or as a duration.
        previous: The placement that is awake at the start. With None, all hardware is asleep.

    Raises:
        ValueError: `jobs_per_s` does not have one valid rate for each service, or `period_s` is not positive.
    """

    resources: Resources
    jobs_per_s: tuple[float, ...]
    period_s: float
    previous: Placement | None = None

    __repr__ = format_record

    def __post_init__(self) -> None:
        convert_fields(self)
        rates, service_count = np.asarray(self.jobs_per_s, float), len(self.resources.system.services)
        if rates.shape != (service_count,) or not (np.isfinite(rates) & (rates >= 0)).all():
            raise ValueError(
                f"jobs_per_s must have a finite, non-negative rate for each of {service_count} services, got {rates}"
            )
        if not 0 < self.period_s < np.inf:
            raise ValueError(f"period_s must be positive and finite, got {self.period_s}")
        object.__setattr__(self, "jobs_per_s", tuple(rates.tolist()))

    @property
    def unit_rates(self) -> Floats:
        """The demand in jobs per second, by unit."""
        return np.array([self.jobs_per_s[unit.service] for unit in self.resources.units])

    @property
    def min_servers(self) -> int:
        """The minimum server count at any positive load: roles that are pairwise linked need one server each."""
        return max(
            clique_size if rate > 0 else 0
            for clique_size, rate in zip(self.resources.clique_sizes, self.jobs_per_s, strict=True)
        )

    @property
    def previous_servers(self) -> Ints:
        """The number of servers that are awake at the start, by group."""
        return self.previous.servers if self.previous else np.zeros_like(self.resources.group_size)

    @property
    def previous_cards(self) -> NDArray[np.bool_]:
        """Whether each line card is awake at the start."""
        return self.previous.cards if self.previous else np.zeros(len(self.resources.card_w), bool)
