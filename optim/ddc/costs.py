"""The pool and link costs of each policy: Eqs. 9 to 14, and their alternatives.

The paper adds costs of different dimensions, so they are in the paper's units: GHz, and packets per millisecond.
"""

from typing import NamedTuple

import numpy as np

from simcore.arrays import Floats, Ints
from simcore.ddc.center import Center

_MIN_PACKETS_PER_MS = 1.0  # Eq. 13 divides by the traffic, which can be zero
_TIE_BREAK_COST_S = 1e-5  # much less than the page-fault latency that one hop adds


class ResourceState(NamedTuple):
    """The inputs of a cost function.

    Attributes:
        free: The number of free resources, by pool.
        allocated: The number of allocated resources, as [service, pool].
        packets_per_s: The monitored traffic, by link.
        peak_per_s: The forecast's highest median, in requests per second by service.
    """

    free: Ints
    allocated: Ints
    packets_per_s: Floats
    peak_per_s: Floats


class Costs(NamedTuple):
    """The cost coefficients of a placement.

    Attributes:
        pool: The cost of one resource, by pool.
        link: The cost of routing one path over a link, by link.
        run_s: The cost per second of the worker's run time for one request.
    """

    pool: Floats
    link: Floats
    run_s: float = 0.0


class Pricing:
    """The cost function of each policy, for one data center."""

    def __init__(self, center: Center) -> None:
        self.center = center
        self._theta = path_shares(center)

    def dra_cwc(self, state: ResourceState) -> Costs:
        """Compute the costs of Eq. 14, which are highest for the resources that growing services would use next."""
        center, (free, allocated, packets_per_s, peak_per_s) = self.center, state
        is_compute = center.ghz > 0
        free_compute, free_memory, allocated_memory = free * is_compute, free * ~is_compute, allocated * ~is_compute
        eta = peak_per_s / np.maximum(allocated @ is_compute, 1)  # Eq. 9
        proximity = 1 / np.maximum(allocated_memory @ center.hops, 1)
        gamma = proximity * center.ghz * free_compute  # Eq. 10
        zeta = (proximity + 1 / np.maximum(center.hops @ free_compute, 1)) * free_memory  # Eq. 11
        pairs = np.outer(eta @ allocated_memory, free) + eta.sum() * np.outer(free_compute, free_memory)
        pairs += (eta * allocated.T) @ allocated / 2  # count each pair of allocated resources once
        cable_packets_per_ms = packets_per_s.reshape(-1, 2).sum(axis=1) / 1000
        kappa = (
            pairs.ravel() @ self._theta / np.maximum(cable_packets_per_ms, _MIN_PACKETS_PER_MS)
        )  # Eq. 13, weighted by eta
        return Costs(eta @ (gamma + zeta), np.repeat(kappa, 2))  # Eq. 14

    def compute_ra_cnp_costs(self, state: ResourceState) -> Costs:
        """Compute costs that are highest for fast pools with many free resources and the shortest paths between them.

        The costs do not depend on demand.
        """
        free, is_compute = state.free, self.center.ghz > 0
        cable_cost = np.outer(free * is_compute, free * ~is_compute).ravel() @ self._theta
        return Costs(np.where(is_compute, self.center.ghz * free, free), np.repeat(cable_cost, 2))

    def compute_np_costs(self, state: ResourceState) -> Costs:
        """Compute the network performance policy's costs, which favor short paths with little traffic."""
        return Costs(np.zeros(len(state.free)), 1 + state.packets_per_s / self.center.capacity_per_s)

    def compute_plan_costs(self, state: ResourceState) -> Costs:
        """Compute costs that favor the fastest worker, which has the highest throughput per resource.

        Ties go to the pools and links with lower utilization.
        """
        occupancy = 1 - np.divide(state.free, self.center.size.clip(1), dtype=float)
        return Costs(
            _TIE_BREAK_COST_S * occupancy, _TIE_BREAK_COST_S * state.packets_per_s / self.center.capacity_per_s, 1.0
        )


def path_shares(center: Center) -> Floats:
    """Compute Eq. 12: the fraction of a switch pair's shortest paths that use a cable, divided by their length.

    Returns:
        The values as [ordered pair of switches, cable].
    """
    hops, switch_count = center.hops, len(center.names)
    adjacent = (hops == 1).astype(float)
    path_counts = np.eye(switch_count)
    for length in range(1, hops.max() + 1):
        path_counts += (path_counts * (hops == length - 1)) @ adjacent * (hops == length)
    theta = np.zeros((len(center.tail) // 2, switch_count, switch_count))
    for link, (tail, head) in enumerate(zip(center.tail, center.head, strict=True)):
        on_shortest_path = hops[:, tail, None] + 1 + hops[head] == hops
        theta[link // 2] += np.outer(path_counts[:, tail], path_counts[head]) * on_shortest_path
    theta /= path_counts * np.maximum(hops, 1)
    return theta.reshape(len(theta), -1).T
