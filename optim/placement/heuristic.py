"""CNS over job rates: find the servers and paths that add the least power, load them to capacity, and repeat."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray
from scipy.sparse.csgraph import dijkstra

from optim.placement.problem import RESOURCE_NAMES, Placement, Problem
from optim.result import ImpossibleError
from simcore.arrays import Floats, Ints
from simcore.jit import NONE

_EPSILON = 1e-9


def generate_placements(problem: Problem) -> Iterator[Placement]:
    """Yield the greedy placement, and then variants that limit the number of servers in each group.

    With one server fewer in each group, the last rack can avoid a second server that it needs only to separate linked
    tasks. If traffic leaves the racks, racks with fewer servers need fewer uplinks each, and can share upper-level
    switches.

    Raises:
        ImpossibleError: The greedy placement cannot carry the demand.
    """
    yield (unrestricted := place_greedily(problem))
    size = problem.resources.group_size
    if np.count_nonzero(unrestricted.servers) > 1:
        for server_limits in [
            size - 1,
            *(-(-size // divisor) for divisor in (2, 3, 4, 8) if unrestricted.routed_per_s.any()),
        ]:
            with suppress(ImpossibleError):
                yield place_greedily(problem, np.maximum(server_limits, np.minimum(size, 2)))


def place_greedily(problem: Problem, server_limits: Ints | None = None) -> Placement:
    """Build a placement greedily, starting with the services that have the fewest eligible servers.

    Args:
        problem: The placement problem.
        server_limits: The maximum number of servers, by group. The default is the group's size.

    Returns:
        A feasible placement.

    Raises:
        ImpossibleError: The demand does not fit. The message names the service and the saturated resource.
    """
    site = problem.resources
    packer = _GreedyPacker(problem, site.group_size if server_limits is None else server_limits)
    eligible_counts = site.allowed @ site.group_size
    for service in dict.fromkeys(site.units[unit].service for unit in np.argsort(eligible_counts, kind="stable")):
        remaining_per_s = problem.jobs_per_s[service]
        while remaining_per_s > _EPSILON * problem.jobs_per_s[service]:
            remaining_per_s -= packer.assign_load(*packer.choose_assignment(service, remaining_per_s), remaining_per_s)
    return packer.build_placement()


class _GreedyPacker:
    """A partial placement, to which load is added incrementally."""

    def __init__(self, problem: Problem, server_limits: Ints) -> None:
        self.site = site = problem.resources
        self.problem, self.server_limits = problem, server_limits
        self.jobs_per_s = np.zeros(site.allowed.shape)
        self.routed_per_s = np.zeros((len(site.commodities), len(site.link_limit)))
        self.load = np.zeros((len(RESOURCE_NAMES), len(site.group_size)))  # in servers
        self.link_bytes = np.zeros(len(site.link_limit))
        self.min_servers = np.zeros(len(site.group_size))  # by group, to keep linked tasks on different servers
        self.cards, self.active_cards = np.zeros((2, len(site.card_w)), bool)
        self.is_new_path_card = np.diff(site.path_cards, prepend=NONE) != 0  # repeats of a card are adjacent

    def choose_assignment(self, service: int, remaining_per_s: float) -> tuple[dict[int, int], dict[int, list[int]]]:
        """Return the cheapest group for each unit of `service`, and the links for each of its commodities."""
        site = self.site
        units = [index for index, unit in enumerate(site.units) if unit.service == service]
        standby_w, activation_w = self._compute_card_costs()
        path_w = (standby_w[site.path_cards] * self.is_new_path_card).sum(axis=1)
        path_w += site.networked * activation_w[site.card]
        link_w = (standby_w + activation_w)[site.link_cards].sum(axis=1) / 2 + site.byte_j * site.link_limit + _EPSILON
        link_w[self.link_bytes >= site.link_limit * (1 - _EPSILON)] = np.inf
        costs = {unit: self._compute_group_costs(unit, remaining_per_s, path_w) for unit in units}
        # Prefer a rack with capacity for the whole job, which needs no upper-level switches.
        fits_job = np.all([np.bincount(site.rack, np.isfinite(cost)) > 0 for cost in costs.values()], axis=0)
        costs[units[0]] += ~fits_job[site.rack] * (site.card_w.max() + site.chassis_w.max())
        groups: dict[int, int] = {}
        paths: dict[int, list[int]] = {}
        for unit in units:
            trees = self._add_path_costs(unit, groups, link_w, costs[unit])
            groups[unit] = group = int(np.argmin(costs[unit]))
            if costs[unit][group] == np.inf:
                raise self._build_capacity_error(unit, remaining_per_s)
            paths |= {
                index: self._trace_path(tree, site.rack[group], outward) for index, (tree, outward) in trees.items()
            }
        return groups, paths

    def assign_load(self, groups: dict[int, int], paths: dict[int, list[int]], remaining_per_s: float) -> float:
        """Assign as much of `remaining_per_s` to `groups` and `paths` as fits, and return the assigned rate."""
        site = self.site
        usage, link_usage = np.zeros_like(self.load), np.zeros_like(self.link_bytes)
        for unit, group in groups.items():
            usage[:, group] += site.usage[:, unit, group]
        for index, links in paths.items():
            link_usage[links] += site.commodities[index].size_bytes
        rate = min(
            remaining_per_s,
            _compute_max_rate(self.server_limits - self.load, usage).min(),
            _compute_max_rate(site.link_limit - self.link_bytes, link_usage).min(initial=np.inf),
        )
        self.load += rate * usage
        self.link_bytes += rate * link_usage
        self.jobs_per_s[list(groups), list(groups.values())] += rate
        self.min_servers[list(groups.values())] = np.maximum(self.min_servers[list(groups.values())], 1)
        for index, links in paths.items():
            self.routed_per_s[index, links] += rate
            source, target, _, spread = site.commodities[index]
            if spread and groups[source] == groups[target]:
                self.min_servers[groups[source]] = 2
        self._wake_paths(list(groups.values()))
        link_cards = site.link_cards[link_usage > 0]
        self.cards[link_cards] = self.active_cards[link_cards] = True
        return float(rate)

    def build_placement(self) -> Placement:
        """Round the load up to whole servers, and add servers until there are `Problem.min_servers`."""
        servers = np.maximum(np.ceil(self.load.max(axis=0) - 1e-7), self.min_servers).astype(np.int64)
        site = self.site
        while servers.sum() < self.problem.min_servers:
            sort_keys = servers == 0, ~self.cards[site.card], ~site.allowed.any(axis=0), servers == site.group_size
            group = np.lexsort(sort_keys)[0]
            servers[group] += 1
            self._wake_paths([group])
        return Placement(servers, self.cards, self.active_cards, self.jobs_per_s, self.routed_per_s)

    def _wake_paths(self, groups: list[int]) -> None:
        """Wake the paths from `groups` to the core, and activate their own line cards if there are transfers."""
        self.cards[self.site.path_cards[groups]] = True
        self.active_cards[self.site.card[groups]] |= self.site.networked

    def _compute_card_costs(self) -> tuple[Floats, Floats]:
        """Return the marginal power in watts of each line card's standby, and of activating it from standby."""
        site, switch = self.site, self.site.cluster.card_switch
        chassis_off = np.bincount(switch, self.cards)[switch] == 0
        wake_w = site.card_wake_j * ~self.problem.previous_cards / self.problem.period_s
        standby_w = ~self.cards * (site.card_standby_w + chassis_off * site.chassis_w[switch] + wake_w)
        return standby_w, ~self.active_cards * (site.card_w - site.card_standby_w)

    def _compute_group_costs(self, unit: int, remaining_per_s: float, path_w: Floats) -> Floats:
        """Return the marginal power in watts of each group, extrapolated to all of `remaining_per_s`."""
        site, usage = self.site, self.site.usage[:, unit]
        headroom = np.where(self.load < self.server_limits * (1 - _EPSILON), self.server_limits - self.load, 0.0)
        rate = np.minimum(_compute_max_rate(headroom, usage).min(axis=0), remaining_per_s)
        servers = np.maximum((self.load + usage * rate).max(axis=0), self.min_servers)
        added = servers - np.maximum(self.load.max(axis=0), self.min_servers)
        woken = np.clip(servers - self.problem.previous_servers, 0, added)
        added_w = added * site.server_w + woken * site.server_wake_j / self.problem.period_s
        added_w += rate * site.job_j[unit] + path_w
        usable = site.allowed[unit] & (rate > 0)
        return np.divide(added_w * remaining_per_s, rate, out=np.full(len(rate), np.inf), where=usable)

    def _add_path_costs(
        self, unit: int, groups: dict[int, int], link_w: Floats, costs: Floats
    ) -> dict[int, tuple[NDArray[np.int32], bool]]:
        """Add to `costs` the cost of the paths between each group and the units in `groups`.

        Returns:
            By commodity: the shortest-path tree as a predecessor array, and whether traffic flows away from its root.
        """
        site, trees = self.site, {}
        for index, (source, target, size_bytes, spread) in enumerate(site.commodities):
            other = {source: target, target: source}.get(unit)
            if other in groups:
                outward = other == source
                matrix = site.cluster.build_fabric_matrix(link_w if size_bytes else np.full_like(link_w, _EPSILON))
                path_w, tree = dijkstra(
                    matrix if outward else matrix.T, indices=site.rack[groups[other]], return_predecessors=True
                )
                costs += path_w[site.rack]
                if spread and site.group_size[groups[other]] == 1:
                    costs[groups[other]] = np.inf
                trees[index] = tree, outward
        return trees

    def _trace_path(self, tree: NDArray[np.int32], switch: int, outward: bool) -> list[int]:
        site, links = self.site, []
        while tree[switch] >= 0:
            tail, head = (tree[switch], switch) if outward else (switch, tree[switch])
            links.append(int(np.flatnonzero((site.link_tail == tail) & (site.link_head == head))[0]))
            switch = tree[switch]
        return links

    def _build_capacity_error(self, unit: int, remaining_per_s: float) -> ImpossibleError:
        """Describe the resource that `unit` saturates. The message is also the `shortfall` column of the plan."""
        site = self.site
        service, roles = site.units[unit]
        saturated = (self.load >= self.server_limits * (1 - _EPSILON)) & (site.usage[:, unit] > 0)
        bottlenecks = Counter(
            RESOURCE_NAMES[np.argmax(saturated[:, group])] if saturated[:, group].any() else "links between switches"
            for group in np.flatnonzero(site.allowed[unit])
        )
        bottleneck = (
            "links between switches" if "links between switches" in bottlenecks else bottlenecks.most_common(1)[0][0]
        )
        demand_per_s = self.problem.jobs_per_s[service]
        return ImpossibleError(
            f"{site.system.services[service].name} asks for {demand_per_s:,.4g} jobs a second, and the site "
            f"carries about {demand_per_s - remaining_per_s:,.4g}: {' and '.join(roles)} runs out of {bottleneck}"
        )


def _compute_max_rate(headroom: Floats, usage: Floats) -> Floats:
    """Return the job rate that would saturate each resource."""
    return np.divide(headroom, usage, out=np.full(usage.shape, np.inf), where=usage > 0)
