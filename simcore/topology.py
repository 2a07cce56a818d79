"""Topologies as networkx graphs. Each node has a `type`; an edge may have `gbps`."""

from itertools import product

import networkx as nx


def build_fat_tree(k: int, server: str = "server") -> nx.Graph:
    """Return the k-ary fat tree: k pods of k/2 racks, each with k/2 servers of the type `server`.

    Raises:
        ValueError: If `k` is odd or less than 2.
    """
    if k < 2 or k % 2:
        raise ValueError(f"k of a fat tree must be even and at least 2, but is {k}")
    half = k // 2
    graph = _build_racks("edge", k * half, half, server)
    graph.add_nodes_from((f"agg{index}" for index in range(k * half)), type="aggregation")
    graph.add_nodes_from((f"core{index}" for index in range(half * half)), type="core")
    for pod, agg, other in product(range(k), range(half), range(half)):
        graph.add_edge(f"edge{pod * half + other}", f"agg{pod * half + agg}")
        graph.add_edge(f"agg{pod * half + agg}", f"core{agg * half + other}")
    return graph


def build_leaf_spine(
    leaves: int, spines: int, servers_per_leaf: int, uplink_gbps: float | None = None, server: str = "server"
) -> nx.Graph:
    """Return a topology in which every leaf switch is connected to every spine switch.

    Args:
        leaves: The number of leaf switches.
        spines: The number of spine switches.
        servers_per_leaf: The number of servers on each leaf.
        uplink_gbps: The bandwidth of a leaf-to-spine cable in gigabits per second. None uses the slower port's.
        server: The name of the server type.
    """
    graph = _build_racks("leaf", leaves, servers_per_leaf, server)
    graph.add_nodes_from((f"spine{index}" for index in range(spines)), type="aggregation")
    for leaf, spine in product(range(leaves), range(spines)):
        graph.add_edge(f"leaf{leaf}", f"spine{spine}", gbps=uplink_gbps)
    return graph


def _build_racks(prefix: str, rack_count: int, rack_size: int, server: str) -> nx.Graph:
    graph = nx.Graph()
    graph.add_nodes_from((f"{prefix}{rack}" for rack in range(rack_count)), type="edge")
    for index in range(rack_count * rack_size):
        graph.add_node(f"server{index}", type=server)
        graph.add_edge(f"server{index}", f"{prefix}{index // rack_size}")
    return graph
