"""The placement MILP. It is built once for a site, and each period only changes its parameters.

Variables, for unit u, group g, line card c, switch s, commodity e and fabric link l:

    servers[g]      n_g, awake servers                  jobs[u, g]    x_ug, jobs per second
    card[c]         y_c, 1 if in standby or active      routed[e, l]  f_el, jobs per second
    active_card[c]  a_c, 1 if active                    paired[g]     p_g, 1 if n_g >= 2
    chassis[s]      z_s, 1 if on                        woken[g]      w_g, servers that wake
"""

import math
from collections import defaultdict
from functools import cached_property
from typing import Any

import numpy as np
import pyomo.environ as pyo

from optim.placement.problem import Placement, Problem, Resources
from optim.result import SolverOutput
from optim.solver import Solver
from simcore.arrays import Bools, Ints


def count_variables(site: Resources) -> int:
    """Estimate the number of variables in the model without building it."""
    return (
        len(site.commodities) * len(site.link_limit)
        + site.allowed.size
        + 3 * len(site.group_size)
        + 2 * len(site.card_w)
    )


class PlacementModel:
    """The MILP of one site, which can be solved for any number of periods."""

    def __init__(self, site: Resources) -> None:
        self.site = site
        self.pools = np.unique([*site.allowed, site.allowed.any(axis=0)], axis=0)
        self.model = model = pyo.ConcreteModel("placement")
        _add_variables(model, site, len(self.pools))
        _add_demand(model)
        _add_server_limits(model, site)
        _add_traffic(model, site)
        _add_switch_limits(model, site)
        _add_spread(model, site)
        _add_rounding_cuts(model, site, self.pools)
        _add_objective(model, site)

    @cached_property
    def _solver(self) -> Solver:
        return Solver(self.model, parameters_only=True)

    def solve(
        self, problem: Problem, start: Placement | None, time_limit_s: float, gap: float, seed: int
    ) -> SolverOutput[Placement]:
        """Set the parameters of one period, and solve the model.

        Args:
            problem: The period's problem, which must have this model's resources.
            start: The warm start. With None, it is all hardware awake.
            time_limit_s: The solver's time limit.
            gap: The relative optimality gap at which the solver stops.
            seed: The solver's random seed.

        Returns:
            The best placement found, if any, a lower bound in joules, and the reason for an early termination.
        """
        self.set_period(problem)
        if start:
            self._assign_hardware(start.servers, start.cards, start.active_cards)
        else:
            self._assign_hardware(self.site.group_size, *np.ones((2, len(self.site.card_w)), bool))
        return self._solver.solve(self.read_placement, time_limit_s, gap, seed)

    def set_period(self, problem: Problem) -> None:
        """Set the parameters to the demand, the period's length and the previous placement of `problem`."""
        model = self.model
        model.period_s.value, model.min_total_servers.value = problem.period_s, problem.min_servers
        model.max_rate.value = max(1.0, *problem.jobs_per_s)
        for parameter, values in [
            (model.rate, problem.unit_rates),
            (model.previous_servers, problem.previous_servers),
            (model.card_was_off, ~problem.previous_cards),
            *zip((model.min_servers, model.min_cards), _compute_min_hardware(problem, self.pools), strict=True),
        ]:
            parameter.store_values(dict(enumerate(np.asarray(values, float).tolist())))

    def add_expressions(self) -> None:
        """Add the named sets and expressions for users' constraints and objectives."""
        model, site = self.model, self.site
        names = list(model.switches)
        model.racks = pyo.Set(initialize=names[: site.cluster.rack_count])
        model.rack_groups = pyo.Set(model.racks, initialize=_group_indices(names, site.rack))
        model.switch_cards = pyo.Set(model.switches, initialize=_group_indices(names, site.cluster.card_switch))
        model.rack_servers = pyo.Expression(
            model.racks, rule=lambda _, rack: pyo.quicksum(model.servers[group] for group in model.rack_groups[rack])
        )

    def assign_placement(self, placement: Placement) -> None:
        """Set the value of every variable to that in `placement`."""
        model, site = self.model, self.site
        has_awake_card = np.bincount(site.cluster.card_switch, placement.cards) > 0
        woken = np.maximum(placement.servers - _read_values(model.previous_servers, site.group_size.shape), 0)
        self._assign_hardware(placement.servers, placement.cards, placement.active_cards)
        _assign_values(model.chassis, has_awake_card)
        _assign_values(model.woken, woken)
        _assign_values(model.jobs, placement.jobs_per_s)
        _assign_values(model.routed, placement.routed_per_s)

    def _assign_hardware(self, servers: Ints, cards: Bools, active_cards: Bools) -> None:
        _assign_values(self.model.servers, servers)
        _assign_values(self.model.paired, servers >= 2)
        _assign_values(self.model.card, cards)
        _assign_values(self.model.active_card, active_cards)

    def read_placement(self) -> Placement:
        """Return the placement that the variables' values describe."""
        model, site = self.model, self.site
        return Placement(
            _read_values(model.servers, site.group_size.shape).round().astype(np.int64),
            _read_values(model.card, site.card_w.shape) > 0.5,
            _read_values(model.active_card, site.card_w.shape) > 0.5,
            _read_values(model.jobs, site.allowed.shape),
            _read_values(model.routed, (len(site.commodities), len(site.link_limit))),
        )


def _add_variables(model: Any, site: Resources, pool_count: int) -> None:
    model.units = units = pyo.Set(initialize=range(len(site.units)))
    model.groups = groups = pyo.Set(initialize=range(len(site.group_size)))
    model.cards = cards = pyo.Set(initialize=range(len(site.card_w)))
    model.switches = pyo.Set(initialize=list(map(str, site.cluster.switches)))
    model.commodities = pyo.Set(initialize=range(len(site.commodities)))
    model.links = pyo.Set(initialize=range(len(site.link_limit)))
    model.period_s = pyo.Param(mutable=True, initialize=1.0)
    model.min_total_servers = pyo.Param(mutable=True, initialize=0.0)
    model.max_rate = pyo.Param(mutable=True, initialize=1.0)  # never zero, at which HiGHS warns
    model.rate = pyo.Param(units, mutable=True, initialize=0.0)
    model.previous_servers = pyo.Param(groups, mutable=True, initialize=0.0)
    model.card_was_off = pyo.Param(cards, mutable=True, initialize=1.0)
    model.min_servers = pyo.Param(range(pool_count), mutable=True, initialize=0.0)
    model.min_cards = pyo.Param(range(pool_count * site.path_cards.shape[1]), mutable=True, initialize=0.0)
    model.servers = pyo.Var(groups, domain=pyo.Integers, bounds=lambda _, group: (0, int(site.group_size[group])))
    model.woken = pyo.Var(groups, domain=pyo.NonNegativeReals)
    model.paired = pyo.Var(groups, domain=pyo.Binary)
    model.card = pyo.Var(cards, domain=pyo.Binary)
    model.active_card = pyo.Var(cards, domain=pyo.Binary)
    model.chassis = pyo.Var(model.switches, bounds=(0, 1))
    model.jobs = pyo.Var(units, groups, bounds=lambda _, unit, group: (0, None if site.allowed[unit, group] else 0))
    model.routed = pyo.Var(model.commodities, model.links, domain=pyo.NonNegativeReals)


def _add_demand(model: Any) -> None:
    """Require that each unit's demand is assigned: sum_g x_ug = rate_u."""
    model.demand = pyo.Constraint(
        model.units, rule=lambda _, unit: pyo.quicksum(model.jobs[unit, :]) == model.rate[unit]
    )


def _add_server_limits(model: Any, site: Resources) -> None:
    """Keep the cores and both cable directions within their queueing limits: sum_u usage_rug x_ug <= n_g.

    Servers that were asleep must wake: w_g >= n_g - previous_g.
    """
    model.server_limits = pyo.ConstraintList()
    for group, servers in model.servers.items():
        for usage in site.usage[:, :, group].tolist():
            if any(usage):
                model.server_limits.add(
                    sum(coefficient * model.jobs[unit, group] for unit, coefficient in enumerate(usage)) <= servers
                )
        model.server_limits.add(model.woken[group] >= servers - model.previous_servers[group])


def _add_traffic(model: Any, site: Resources) -> None:
    """Conserve flow: a switch's outflow minus its inflow equals its rack's source rate minus its target rate."""
    model.traffic = pyo.ConstraintList()
    for index, commodity in enumerate(site.commodities):
        net_inflow: dict[int, list[Any]] = defaultdict(list)
        for group, rack in enumerate(site.rack.tolist()):
            net_inflow[rack].append(model.jobs[commodity.source, group] - model.jobs[commodity.target, group])
        for link, (tail, head) in enumerate(zip(site.link_tail.tolist(), site.link_head.tolist(), strict=True)):
            net_inflow[tail].append(-model.routed[index, link])
            net_inflow[head].append(model.routed[index, link])
        for terms in net_inflow.values():
            model.traffic.add(pyo.quicksum(terms) == 0)


def _add_switch_limits(model: Any, site: Resources) -> None:
    """Require that the hardware on which a link, a group or a card depends is awake.

    A link needs active cards at both ends: sum_e bytes_e f_el <= limit_l a_c.
    A group needs each card on its path to the core: n_g <= size_g y_c.
    With transfers, its own card must be active: n_g <= size_g a_c.
    A card needs its chassis: a_c <= y_c <= z_s.
    """
    model.switch_limits = pyo.ConstraintList()
    chassis = list(model.chassis.values())
    for card, switch in enumerate(site.cluster.card_switch.tolist()):
        model.switch_limits.add(model.active_card[card] <= model.card[card])
        model.switch_limits.add(model.card[card] <= chassis[switch])
    for group, (size, cards) in enumerate(zip(site.group_size.tolist(), site.path_cards.tolist(), strict=True)):
        for card in dict.fromkeys(cards):
            model.switch_limits.add(model.servers[group] <= size * model.card[card])
        if site.networked:
            model.switch_limits.add(model.servers[group] <= size * model.active_card[cards[0]])
    if site.networked:
        for link, (limit, cards) in enumerate(zip(site.link_limit.tolist(), site.link_cards.tolist(), strict=True)):
            load = sum(
                commodity.size_bytes / limit * model.routed[index, link]
                for index, commodity in enumerate(site.commodities)
            )
            for card in cards:
                model.switch_limits.add(load <= model.active_card[card])


def _add_spread(model: Any, site: Resources) -> None:
    """Prevent a group's only awake server from being both endpoints of a transfer.

    Unless p_g, its targets must be elsewhere in the rack or across the fabric, and elsewhere in the site:
    x_source,g + x_target,g <= min(reachable, rate) + rate p_g, with 2 p_g <= n_g.
    """
    model.spread = pyo.ConstraintList()
    model.spread.add(pyo.quicksum(model.servers.values()) >= model.min_total_servers)
    for group, servers in model.servers.items():
        model.spread.add(2 * model.paired[group] <= servers)
    for index, (source, target, _, spread) in enumerate(site.commodities):
        for group in np.flatnonzero(spread & site.allowed[source] & site.allowed[target]).tolist():
            rack, rate = site.rack[group], model.rate[source]
            reachable_per_s = sum(model.jobs[target, other] for other in np.flatnonzero(site.rack == rack).tolist())
            reachable_per_s += sum(
                model.routed[index, link] for link in np.flatnonzero(site.link_tail == rack).tolist()
            )
            for limit in (reachable_per_s, rate):
                model.spread.add(
                    model.jobs[source, group] + model.jobs[target, group]
                    <= limit + model.max_rate * model.paired[group]
                )


def _add_rounding_cuts(model: Any, site: Resources, pools: np.ndarray) -> None:
    """Round up each pool's minimum server count, and its minimum card count at each position of the path to the core.

    These valid inequalities follow from the other constraints, and close most of the integrality gap.
    """
    model.rounding_cuts = pyo.ConstraintList()
    for pool, groups in enumerate(pools):
        model.rounding_cuts.add(
            sum(model.servers[group] for group in np.flatnonzero(groups).tolist()) >= model.min_servers[pool]
        )
        for position, cards in enumerate(site.path_cards[groups].T):
            variable = model.active_card if site.networked and position == 0 else model.card
            index = pool * site.path_cards.shape[1] + position
            model.rounding_cuts.add(sum(variable[card] for card in np.unique(cards).tolist()) >= model.min_cards[index])


def _compute_min_hardware(problem: Problem, pools: np.ndarray) -> tuple[list[int], list[int]]:
    """Return lower bounds on the server count by pool, and on the card count by pool and path position, flattened."""
    site = problem.resources
    min_usage = np.where(site.allowed, site.usage, np.inf).min(axis=2)
    servers, cards = [], []
    for groups in pools:
        confined = ~(site.allowed & ~groups).any(axis=1)
        servers.append(math.ceil((min_usage @ (problem.unit_rates * confined)).max() - 1e-6))
        for position_cards in site.path_cards[groups].T:
            max_servers_per_card = np.bincount(position_cards, site.group_size[groups]).max()
            cards.append(math.ceil(servers[-1] / max_servers_per_card))
    return servers, cards


def _add_objective(model: Any, site: Resources) -> None:
    """Minimize the energy above the floor: the period times the idle and dynamic power, plus the wake energy."""
    routed_j = np.outer([commodity.size_bytes for commodity in site.commodities], site.byte_j)
    power_terms = [
        (model.servers, site.server_w),
        (model.card, site.card_standby_w),
        (model.active_card, site.card_w - site.card_standby_w),
        (model.chassis, site.chassis_w),
        (model.jobs, site.job_j),
        (model.routed, routed_j),
    ]
    model.power_w = pyo.Expression(
        expr=pyo.quicksum(
            coefficient * item
            for variable, coefficients in power_terms
            for coefficient, item in zip(coefficients.ravel().tolist(), variable.values(), strict=True)
        )
    )
    wake_j = pyo.quicksum(float(site.server_wake_j[group]) * woken for group, woken in model.woken.items())
    wake_j += pyo.quicksum(
        float(site.card_wake_j[card]) * model.card_was_off[card] * is_awake for card, is_awake in model.card.items()
    )
    model.energy_j = pyo.Objective(expr=model.period_s * model.power_w + wake_j)


def _group_indices(switch_names: list[str], switches: Ints) -> dict[str, list[int]]:
    """Return the indices of `switches`, grouped by the name of the switch at each."""
    indices: dict[str, list[int]] = {}
    for index, switch in enumerate(switches.tolist()):
        indices.setdefault(switch_names[switch], []).append(index)
    return indices


def _assign_values(variable: Any, values: np.ndarray) -> None:
    for item, value in zip(variable.values(), values.astype(float).ravel().tolist(), strict=True):
        item.set_value(value, skip_validation=True)


def _read_values(variable: Any, shape: tuple[int, ...]) -> np.ndarray:
    return np.array([item.value or 0.0 for item in variable.values()]).reshape(shape)
