"""The array representation of a profile: its pools, links, paths and steps.

A pool has the index of its switch. Links 2i and 2i + 1 are the forward and reverse directions of cable i. A step is one
micro-service of one service. It has a queue in a memory pool, and workers that each use one compute resource and one
memory resource.
"""

from collections import deque
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from simcore.arrays import Floats
from simcore.ddc.profile import MicroService, Profile
from simcore.ddc.queues import mdc_response_s
from simcore.hardware import BYTES_PER_GBIT
from simcore.jit import NONE

Path = tuple[int, ...]  # link indices

MAX_PATHS = 4  # stored for each pair of switches
MAX_HOPS = 24


class Step(NamedTuple):
    """One micro-service in a service's chain."""

    service: int
    name: str
    work: MicroService
    next_step: int  # the step whose queue receives its output; the last step returns results to the first
    is_last: bool


class Route(NamedTuple):
    """The pools of a worker, and the paths of its data."""

    memory: int
    compute: int
    inbound: Path  # y1: from its step's queue to its memory
    paging: Path  # y2: from its memory to its compute
    outbound: Path  # y3: from its compute to the next queue


class LinkUsage(NamedTuple):
    """The traffic of one request on one link."""

    link: int
    packets: float
    crossings: float  # number of times that the request incurs the link's latency


class Packets(NamedTuple):
    """The packet counts of one request, by path."""

    inbound: float
    outbound: float
    read: Floats  # in the direction of the paging path
    written: Floats  # in the reverse direction


class Center:
    """A disaggregated data center, with its pools, links and steps indexed and its paths precomputed.

    Args:
        profile: The network, pools and services.

    Raises:
        ValueError: If the network is disconnected, or its diameter exceeds MAX_HOPS.
    """

    def __init__(self, profile: Profile) -> None:
        self.profile = profile
        self.services = list(profile.services.values())
        self.bytes_per_s = profile.network.gbps * BYTES_PER_GBIT
        self._index_network()
        self._find_paths()
        self.steps: list[Step] = []
        for index, service in enumerate(self.services):
            first, length = len(self.steps), len(service.chain)
            self.steps += [
                Step(index, name, profile.micro_services[name], first + (position + 1) % length, position + 1 == length)
                for position, name in enumerate(service.chain)
            ]
        self.service_of = np.array([step.service for step in self.steps])
        self.first_step = np.searchsorted(self.service_of, np.arange(len(self.services)))
        self.limit_s = np.array([service.limit_s for service in self.services])
        self.entry_s = np.array([self.steps[first].work.input_bytes for first in self.first_step]) / self.bytes_per_s

    def _index_network(self) -> None:
        network = self.profile.network
        switches, cables = network.expand_topology()
        self.names = list(switches)
        self.types = [self.profile.pool_types.get(name) for name in switches.values()]
        self.size = np.array([pool_type.size if pool_type else 0 for pool_type in self.types])
        self.ghz = np.array([(pool_type and pool_type.ghz) or 0.0 for pool_type in self.types])
        self.compute, self.memory = np.flatnonzero(self.ghz), np.flatnonzero((self.ghz == 0) & (self.size > 0))
        self.dynamic_w = np.array(
            [pool_type.watts.busy - pool_type.watts.asleep if pool_type else 0.0 for pool_type in self.types]
        )
        self.switches_w = network.switch_w * len(self.names)
        self.floor_w = self.switches_w + sum(
            pool_type.size * pool_type.watts.asleep for pool_type in self.types if pool_type
        )
        ends = np.array([[self.names.index(end) for end in cable.ends] for cable in cables])
        self.tail, self.head = ends.ravel(), ends[:, ::-1].ravel()
        self.lanes = np.repeat([cable.lanes or network.lanes for cable in cables], 2)
        delays_s = [network.propagation_s if cable.propagation_s is None else cable.propagation_s for cable in cables]
        self.propagation_s = np.repeat(delays_s, 2)
        self.capacity_per_s = self.lanes / network.packet_s
        self.empty_s = self.propagation_s + network.packet_s

    def _find_paths(self) -> None:
        self.paths = [self._find_paths_from(source) for source in range(len(self.names))]  # [from][to], shortest first
        if [] in self.paths[0]:
            raise ValueError(f"no path joins '{self.names[0]}' to '{self.names[self.paths[0].index([])]}'. Add a link.")
        self.hops = np.array([[len(paths[0]) for paths in row] for row in self.paths])
        if self.hops.max() > MAX_HOPS:
            raise ValueError(f"switches are up to {self.hops.max()} hops apart; the limit is {MAX_HOPS}. Add links.")
        max_length = min(self.hops.max() + 2, MAX_HOPS)
        self.path_links = np.full((*self.hops.shape, MAX_PATHS, max_length), NONE)  # padded with NONE
        self._missing_path_penalty = np.full((*self.hops.shape, MAX_PATHS), np.inf)
        for source, target in np.ndindex(self.hops.shape):
            short_paths = self.paths[source][target] = [
                path for path in self.paths[source][target] if len(path) <= max_length
            ]
            self._missing_path_penalty[source, target, : len(short_paths)] = 0
            for choice, path in enumerate(short_paths):
                self.path_links[source, target, choice, : len(path)] = path

    def _find_paths_from(self, source: int) -> list[list[Path]]:
        """Return up to MAX_PATHS loop-free paths from `source` to each switch, by breadth-first search."""
        outgoing: list[list[tuple[int, int]]] = [[] for _ in self.names]
        for link, (tail, head) in enumerate(zip(self.tail.tolist(), self.head.tolist(), strict=True)):
            outgoing[tail].append((link, head))
        paths: list[list[Path]] = [[()] if switch == source else [] for switch in range(len(self.names))]
        frontier: deque[tuple[Path, Path]] = deque([((source,), ())])
        while frontier:
            visited, path = frontier.popleft()
            for link, head in outgoing[visited[-1]]:
                if len(paths[head]) < MAX_PATHS and head not in visited:
                    paths[head].append((*path, link))
                    frontier.append(((*visited, head), (*path, link)))
        return paths

    @property
    def max_workers(self) -> int:
        """The maximum number of workers that fit in the pools in addition to the queues."""
        return int(min(self.size[self.compute].sum(), self.size[self.memory].sum() - len(self.steps)))

    def sum_along_paths(self, link_values: Floats) -> Floats:
        """Sum `link_values` over each path. The result is indexed [source, target, path], and infinite for no path."""
        return np.append(link_values, 0.0)[self.path_links].sum(axis=-1) + self._missing_path_penalty

    def link_latency_s(self, packets_per_s: float) -> Floats:
        """Return the latency in seconds of each link if each carries `packets_per_s` (Eq. 4)."""
        packet_s = self.profile.network.packet_s
        return self.propagation_s + [mdc_response_s(packets_per_s, lanes, packet_s) for lanes in self.lanes.tolist()]

    def local_s(self, step: int, compute: ArrayLike) -> Floats:
        """Return the seconds of a request to `step` in each `compute` pool that do not depend on its paths.

        These are the terms of Eqs. 1, 2 and 6 for clocks / frequency and size / bandwidth.
        """
        work = self.steps[step].work
        paged_bytes = work.faults * work.pages_per_fault * self.profile.page_bytes
        transfer_s = (work.input_bytes + paged_bytes + work.output_bytes) / self.bytes_per_s
        return work.clocks / (self.ghz[np.asarray(compute)] * 1e9) + transfer_s

    def count_packets(self, step: int, compute: ArrayLike, empty_s: ArrayLike) -> Packets:
        """Return the packet counts of one request to `step` in each `compute` pool.

        `empty_s` is the paging path's latency in seconds on an idle network. Congestion does not add packets.
        """
        work, page_bytes = self.steps[step].work, self.profile.page_bytes
        run_s = self.local_s(step, compute) + work.faults * np.asarray(empty_s)
        transfer_packets = work.input_bytes / page_bytes, work.output_bytes / page_bytes
        return Packets(*transfer_packets, work.reads_per_s * run_s, work.writes_per_s * run_s)

    def list_link_usage(self, step: int, route: Route) -> list[LinkUsage]:
        """Return the traffic that one request to `step` puts on each link of `route`."""
        packets = self.count_packets(step, route.compute, self.empty_s[list(route.paging)].sum())
        return [
            *(LinkUsage(link, packets.inbound, 1.0) for link in route.inbound),
            *(LinkUsage(link, float(packets.read), self.steps[step].work.faults) for link in route.paging),
            *(LinkUsage(link ^ 1, float(packets.written), 0.0) for link in route.paging),
            *(LinkUsage(link, packets.outbound, 1.0) for link in route.outbound),
        ]

    def format_path(self, start: int, path: Path) -> str:
        """Return the switch names along `path` from the switch `start`, separated by " > "."""
        return " > ".join(self.names[switch] for switch in (start, *self.head[list(path)]))
