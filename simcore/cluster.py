"""A topology and its hardware, indexed for the simulator and the planner."""

from collections.abc import Mapping
from functools import cached_property

import networkx as nx
import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra, shortest_path

from simcore.arrays import Floats, Ints
from simcore.hardware import BYTES_PER_GBIT, ServerType, SwitchType
from simcore.jit import NONE
from simcore.sharing import MAX_HOPS, MAX_LINKS

MAX_SERVERS = 1 << 15
MAX_SWITCHES = 3000
MAX_TYPES = 12  # applies separately to server types and switch types
MAX_CABLES = MAX_LINKS // 2 - 1
MAX_CARDS = 1 << 14
MAX_EXITS = 1 << 23  # entries in the routing table


class Cluster:
    """The servers, switches, line cards and cables of a topology.

    A rack is a switch that has servers; racks have the lowest switch indices. Cable `s` connects server `s` to its
    rack, and the fabric's cables follow. Cable `c` carries the directed links `2c` (from its first end) and `2c + 1`
    (reverse).

    Args:
        graph: The topology. Each node has a `type`, and an edge may have `gbps`.
        server_types: The server types by name.
        switch_types: The switch types by name.

    Raises:
        ValueError: If the graph is invalid or disconnected, or exceeds a size limit.
    """

    def __init__(
        self, graph: nx.Graph, server_types: Mapping[str, ServerType], switch_types: Mapping[str, SwitchType]
    ) -> None:
        types = dict(graph.nodes(data="type"))
        self.servers = [node for node in graph if types[node] in server_types]
        _check_graph(graph, self.servers, [*server_types, *switch_types], set(switch_types))
        racks = dict.fromkeys(next(iter(graph[server])) for server in self.servers)
        self.rack_count = len(racks)
        self.switches = [*racks, *(node for node in graph if types[node] in switch_types and node not in racks)]
        self.server_type_names = [types[node] for node in self.servers]
        self.switch_type_names = [types[node] for node in self.switches]
        self.server_types = [server_types[name] for name in self.server_type_names]
        self.switch_types = [switch_types[name] for name in self.switch_type_names]
        self._index_cables(graph)
        self._assign_cards()
        self._check_size()

    def _index_cables(self, graph: nx.Graph) -> None:
        switch_index = {node: index for index, node in enumerate(self.switches)}
        fabric = sorted(
            sorted((switch_index[a], switch_index[b]))
            for a, b in graph.edges
            if a in switch_index and b in switch_index
        )
        self.rack_of = np.array([switch_index[next(iter(graph[server]))] for server in self.servers])
        # The switch at each end of each cable; a server's end is NONE.
        self.cable_switches = np.array([*([NONE, rack] for rack in self.rack_of), *fabric])
        gbps = []
        for cable, (a, b) in enumerate(self.cable_switches):
            node = self.servers[cable] if a == NONE else self.switches[a]
            port_gbps = self.server_types[cable].gbps if a == NONE else self.switch_types[a].gbps
            gbps.append(graph.edges[node, self.switches[b]].get("gbps") or min(port_gbps, self.switch_types[b].gbps))
        self.cable_rate = np.array(gbps) * BYTES_PER_GBIT

    def _assign_cards(self) -> None:
        """Assign each switch's cables to its line cards, filling the cards in cable order."""
        cable_counts = np.bincount(self.cable_switches[self.cable_switches != NONE])
        ports_per_card = np.array([switch_type.ports for switch_type in self.switch_types])
        card_counts = -(-cable_counts // ports_per_card)
        first_card = np.cumsum(card_counts) - card_counts
        self.card_switch = np.repeat(np.arange(len(self.switches)), card_counts)
        self.cable_cards = np.full_like(self.cable_switches, NONE)
        assigned_ports = np.zeros_like(cable_counts)
        for cable_end, switch in np.ndenumerate(self.cable_switches):
            if switch != NONE:
                self.cable_cards[cable_end] = first_card[switch] + assigned_ports[switch] // ports_per_card[switch]
                assigned_ports[switch] += 1

    def _check_size(self) -> None:
        for label, count, limit in [
            ("servers", len(self.servers), MAX_SERVERS),
            ("switches", len(self.switches), MAX_SWITCHES),
            ("cables", len(self.cable_rate), MAX_CABLES),
            ("line cards", len(self.card_switch), MAX_CARDS),
            ("server types", len(set(self.server_type_names)), MAX_TYPES),
            ("switch types", len(set(self.switch_type_names)), MAX_TYPES),
        ]:
            if count > limit:
                raise ValueError(f"the topology has {count:,} {label}; the limit is {limit:,}")
        max_hops = self.distance[:, : self.rack_count].max() + 2
        if max_hops > MAX_HOPS:
            raise ValueError(f"the longest path between two servers has {max_hops:.0f} cables; the limit is {MAX_HOPS}")

    @property
    def nic_rate(self) -> Floats:
        """The bandwidth of each server's cable, in bytes per second."""
        return self.cable_rate[: len(self.servers)]

    @property
    def server_card(self) -> Ints:
        """The index of the line card that each server is connected to."""
        return self.cable_cards[: len(self.servers), 1]

    @property
    def fabric_links(self) -> Ints:
        """The indices of the links between switches."""
        return np.arange(2 * len(self.servers), 2 * len(self.cable_rate))

    @property
    def link_tail(self) -> Ints:
        """The source switch of each link, or NONE for a server. The target of link `l` is at index `l ^ 1`."""
        return self.cable_switches.ravel()

    def build_fabric_matrix(self, weights: Floats) -> csr_array:
        """Return a switch-to-switch sparse matrix of `weights`, which has a value for each of `fabric_links`."""
        links, size = self.fabric_links, len(self.switches)
        return csr_array((weights, (self.link_tail[links], self.link_tail[links ^ 1])), shape=(size, size))

    @cached_property
    def distance(self) -> Floats:
        """The hop count from each rack to each switch."""
        matrix = self.build_fabric_matrix(np.ones(len(self.fabric_links)))
        return shortest_path(matrix, unweighted=True, indices=np.arange(self.rack_count))

    @cached_property
    def routes(self) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        """The routing table of all shortest paths, as `(offsets, next_hops)`.

        `offsets[rack, switch]` is the index in `next_hops` of a count, which is followed by the switch's links that
        lead one hop closer to the rack, leftmost first. Racks with the same links share one entry.
        """
        offsets = np.zeros((self.rack_count, len(self.switches)), np.int32)
        next_hops: list[int] = []
        fabric = self.fabric_links
        for switch in range(len(self.switches)):
            links = fabric[self.link_tail[fabric] == switch]
            is_closer = self.distance[:, self.link_tail[links ^ 1]] < self.distance[:, [switch]]
            offset_by_mask: dict[bytes, int] = {}
            for rack, mask in enumerate(is_closer):
                offsets[rack, switch] = offset_by_mask.setdefault(mask.tobytes(), len(next_hops))
                if offsets[rack, switch] == len(next_hops):
                    next_hops += [mask.sum(), *links[mask]]
            if len(next_hops) > MAX_EXITS:
                raise ValueError(
                    f"the topology's table of routes has more than {MAX_EXITS:,} entries. Plan a part of the site"
                )
        return offsets, np.array(next_hops, np.int32)

    @cached_property
    def uplinks(self) -> Ints:
        """Each switch's leftmost link that leads one hop closer to the core, or NONE for a core switch.

        The core is the top tier: the switches that are farthest from their nearest rack.
        """
        tier, links = self.distance.min(axis=0), self.fabric_links
        matrix = self.build_fabric_matrix(np.ones(len(links)))
        hop_counts = dijkstra(matrix, unweighted=True, indices=np.flatnonzero(tier == tier.max()), min_only=True)
        links = links[hop_counts[self.link_tail[links ^ 1]] < hop_counts[self.link_tail[links]]]
        switches, first_indices = np.unique(self.link_tail[links], return_index=True)
        uplinks = np.full(len(self.switches), NONE)
        uplinks[switches] = links[first_indices]
        return uplinks

    @cached_property
    def core_path_cards(self) -> Ints:
        """The line cards on each server's path along `uplinks`, as [server, position].

        A row has the server's own card, and then the cards at both ends of each link. A card may occur more than once,
        and a shorter path is padded with its last card.
        """
        columns, links = [self.server_card], self.uplinks[self.rack_of]
        while (has_link := links != NONE).any():
            for link_ends in (links, links ^ 1):
                columns.append(np.where(has_link, self.cable_cards.ravel()[link_ends], columns[-1]))
            links = self.uplinks[self.card_switch[columns[-1]]]
        return np.column_stack(columns)

    @cached_property
    def port_w(self) -> Floats:
        """The additional power of each cable's ports when they are active."""
        switch_port_w = np.array(
            [*(switch_type.port_w for switch_type in self.switch_types), 0.0]
        )  # NONE indexes the final 0
        return switch_port_w[self.cable_switches].sum(axis=1)

    @cached_property
    def max_wake_s(self) -> float:
        """The longest time that any device takes to enter a sleep state and wake from it."""
        device_types: list[ServerType | SwitchType] = [*self.server_types, *self.switch_types]
        return max(
            state.enter_s + state.wake_s for device_type in device_types for state in device_type.sleep
        )  # switches always have one

    @cached_property
    def floor_w(self) -> float:
        """The total power with every device in its deepest sleep state."""
        cards_w = sum(self.switch_types[switch].sleep[-1].power_w for switch in self.card_switch)
        chassis_w = sum(device_type.chassis_off_w for device_type in self.switch_types)
        return sum(device_type.floor_w for device_type in self.server_types) + cards_w + chassis_w


def _check_graph(graph: nx.Graph, servers: list[str], known_types: list[str], switch_types: set[str]) -> None:
    for node, node_type in graph.nodes(data="type"):
        if node_type not in known_types:
            raise ValueError(
                f"node {node} has the unknown type {node_type!r}; the valid types are {', '.join(known_types)}"
            )
    if not servers:
        raise ValueError("the topology has no servers")
    for server in servers:
        if graph.degree[server] != 1 or graph.nodes[next(iter(graph[server]))]["type"] not in switch_types:
            raise ValueError(f"server {server} must have exactly one cable, to a switch")
    for node in nx.nodes_with_selfloops(graph):
        raise ValueError(f"node {node} has a cable to itself")
    reachable = nx.node_connected_component(graph, servers[0])
    for node in graph:
        if node not in reachable:
            raise ValueError(f"no path joins {node} to {servers[0]}; add the missing cable")
