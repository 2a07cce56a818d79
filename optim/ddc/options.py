"""Generates the candidate placements of a worker, each with its cost, run time and resource usage."""

from typing import NamedTuple

import numpy as np

from optim.ddc.costs import Costs
from optim.ddc.problem import RELATIVE_TOLERANCE
from optim.ddc.thresholds import Thresholds
from simcore.arrays import Floats, Ints
from simcore.ddc.center import MAX_PATHS, Route
from simcore.ddc.simulation import Simulation

MAX_OPTIONS = 96  # a requirement with more keeps only its cheapest options and the best of each pool


class Options(NamedTuple):
    """The candidate placements for one step, with one array entry for each.

    Attributes:
        memory: The memory pool.
        compute: The compute pool.
        inbound: The path from the step's queue to the memory pool, as an index into `Center.paths`.
        paging: The index of the path from the memory pool to the compute pool.
        outbound: The index of the path from the compute pool to the next queue.
        cost: The cost under the policy's cost function.
        standard_s: The run time at the standard traffic.
        current_s: The run time at the monitored traffic.
    """

    memory: Ints
    compute: Ints
    inbound: Ints
    paging: Ints
    outbound: Ints
    cost: Floats
    standard_s: Floats
    current_s: Floats

    def select_rows(self, selection: np.ndarray) -> Options:
        """Return the options that `selection`, a mask or an index array, selects."""
        return Options(*(column[selection] for column in self))


class CandidateGenerator:
    """Generates options from a snapshot of the link latencies and costs.

    With `enforce_thresholds`, it excludes the paths that violate Eq. 16, unless all alternatives do.
    """

    def __init__(self, simulation: Simulation, thresholds: Thresholds, costs: Costs, enforce_thresholds: bool) -> None:
        self._center, self._queues = simulation.center, simulation.queues
        self._thresholds, self._costs, self._enforce_thresholds = thresholds, costs, enforce_thresholds
        self._current_s = self._center.sum_along_paths(simulation.links["latency_s"])
        self._path_exists = np.isfinite(self._current_s)
        self._current_s[~self._path_exists] = 0
        self._path_cost = np.where(self._path_exists, self._center.sum_along_paths(costs.link), 0)

    def generate_options(self, step: int, memory: Ints, compute: Ints) -> Options:
        """Generate each pair of a `memory` and a `compute` pool on each paging path.

        The inbound and outbound paths are the cheapest for that pair.
        """
        center, costs = self._center, self._costs
        service, _, work, next_step, _ = center.steps[step]
        standard_s = self._thresholds.path_s[service]
        allowed = (
            self._path_exists & (self._current_s <= standard_s * (1 + RELATIVE_TOLERANCE))
            if self._enforce_thresholds
            else self._path_exists
        )
        source, target = self._queues[step], self._queues[next_step]
        inbound, outbound = (
            self._select_cheapest_paths(allowed, (source, memory)),
            self._select_cheapest_paths(allowed, (compute, target)),
        )
        pairs = allowed[memory][:, compute]
        row, column, paging = (pairs if pairs.any() else self._path_exists[memory][:, compute]).nonzero()
        memory, compute, inbound, outbound = memory[row], compute[column], inbound[row], outbound[column]

        def sum_over_paths(table: Floats, paging_traversals: float) -> Floats:
            transfers = table[source, memory, inbound] + table[compute, target, outbound]
            return transfers + paging_traversals * table[memory, compute, paging]

        local_s = center.local_s(step, compute)
        current_s = local_s + sum_over_paths(self._current_s, work.faults)
        cost = costs.pool[memory] + costs.pool[compute] + sum_over_paths(self._path_cost, 1) + costs.run_s * current_s
        options = Options(
            memory,
            compute,
            inbound,
            paging,
            outbound,
            cost,
            local_s + sum_over_paths(standard_s, work.faults),
            current_s,
        )
        return options if len(cost) <= MAX_OPTIONS else options.select_rows(_prune_options(options))

    def build_route(self, step: int, options: Options, index: int) -> Route:
        """Convert the option at `index` to a route for the simulator."""
        paths, memory, compute = self._center.paths, int(options.memory[index]), int(options.compute[index])
        return Route(
            memory,
            compute,
            paths[self._queues[step]][memory][options.inbound[index]],
            paths[memory][compute][options.paging[index]],
            paths[compute][self._queues[self._center.steps[step].next_step]][options.outbound[index]],
        )

    def count_packets(self, step: int, options: Options) -> Floats:
        """Return the number of packets that one request causes, as [option, link]."""
        center, links = self._center, self._center.path_links
        paging = links[options.memory, options.compute, options.paging]
        packets = center.count_packets(step, options.compute, np.append(center.empty_s, 0)[paging].sum(axis=1))
        rows = np.arange(len(paging))[:, None]
        # The last two columns absorb the padding index of short paths, in both directions.
        by_link = np.zeros((len(paging), len(center.tail) + 2))
        by_link[rows, links[self._queues[step], options.memory, options.inbound]] += packets.inbound
        by_link[rows, paging] += packets.read[:, None]
        by_link[rows, paging ^ 1] += packets.written[:, None]
        target = self._queues[center.steps[step].next_step]
        by_link[rows, links[options.compute, target, options.outbound]] += packets.outbound
        return by_link[:, :-2]

    def _select_cheapest_paths(self, allowed: np.ndarray, endpoints: tuple) -> Ints:
        current_s = np.where(self._path_exists[endpoints], self._current_s[endpoints], np.inf)
        cost = self._path_cost[endpoints] + self._costs.run_s * self._current_s[endpoints]
        cost = np.where(allowed[endpoints], cost, np.inf).reshape(-1, MAX_PATHS)
        return np.where(allowed[endpoints].any(axis=1), cost.argmin(axis=1), current_s.argmin(axis=1))


def _prune_options(options: Options) -> Ints:
    by_cost, by_time = np.argsort(options.cost, kind="stable"), np.lexsort((options.cost, options.standard_s.round(4)))
    indices = [by_cost[: MAX_OPTIONS // 3]]
    for order in (by_cost, by_time):
        indices += [order[np.unique(pools[order], return_index=True)[1]] for pools in (options.memory, options.compute)]
    return np.unique(np.concatenate(indices))
