"""Validates a placement and computes its objective, sharing no code with the model or the heuristic."""

import numpy as np

from optim.placement.problem import RESOURCE_NAMES, Placement, Problem
from optim.result import ViolationError

_TOLERANCE = 1e-5


def check(problem: Problem, placement: Placement) -> float:
    """Validate `placement` against every constraint of `problem`, and return its energy above the floor in joules.

    Raises:
        ViolationError: A constraint is violated.
    """
    rate_tolerance = _TOLERANCE * max(1.0, *problem.jobs_per_s)
    _check_servers(problem, placement, rate_tolerance)
    _check_network(problem, placement, rate_tolerance)
    _check_spread(problem, placement, rate_tolerance)
    site = problem.resources
    wake_j = site.server_wake_j @ np.maximum(placement.servers - problem.previous_servers, 0)
    wake_j += site.card_wake_j @ (placement.cards & ~problem.previous_cards)
    return float(compute_power_w(problem, placement) * problem.period_s + wake_j)


def compute_power_w(problem: Problem, placement: Placement) -> float:
    """Return the power above the floor with all of the placement's hardware awake."""
    site = problem.resources
    switches = np.unique(site.cluster.card_switch[placement.cards])
    card_w = np.where(placement.active_cards, site.card_w, site.card_standby_w)
    hardware_w = site.server_w @ placement.servers + card_w @ placement.cards + site.chassis_w[switches].sum()
    return float(
        hardware_w + (site.job_j * placement.jobs_per_s).sum() + site.byte_j @ _compute_link_load(problem, placement)
    )


def _check_servers(problem: Problem, placement: Placement, rate_tolerance: float) -> None:
    site, rates = problem.resources, placement.jobs_per_s
    if placement.servers.sum() < problem.min_servers:
        raise ViolationError(
            f"{placement.servers.sum()} servers are awake, but a job's linked tasks need {problem.min_servers}"
        )
    _require_all(placement.servers % 1 == 0, "group {} has a non-integer server count")
    _require_all(
        (placement.servers >= 0) & (placement.servers <= site.group_size),
        "group {} has a server count outside [0, group_size]",
    )
    _require_all(rates >= -rate_tolerance, "unit {} has a negative rate")
    _require_all(site.allowed | (rates <= rate_tolerance), "unit {} runs on servers that it is not pinned to")
    _require_all(
        abs(rates.sum(axis=1) - problem.unit_rates) <= rate_tolerance,
        "unit {} has a total rate that differs from its demand",
    )
    for name, usage in zip(RESOURCE_NAMES, site.usage, strict=True):
        _require_all(
            (usage * rates).sum(axis=0) <= placement.servers + _TOLERANCE * site.group_size,
            f"group {{}} overloads its {name}",
        )


def _check_network(problem: Problem, placement: Placement, rate_tolerance: float) -> None:
    site = problem.resources
    is_active = placement.cards & placement.active_cards
    if site.networked:
        _require_all(is_active[site.card] | (placement.servers == 0), "group {} is awake, but its line card is asleep")
    _require_all(placement.routed_per_s >= -rate_tolerance, "commodity {} has a negative flow")
    usable = is_active[site.link_cards].all(axis=1)
    _require_all(
        _compute_link_load(problem, placement) <= site.link_limit * (usable + _TOLERANCE),
        "link {} is overloaded or asleep",
    )
    _require_all(
        placement.cards[site.path_cards].all(axis=1) | (placement.servers == 0),
        "group {} is awake, but a line card on its path to the core is asleep",
    )
    for commodity, routed in zip(site.commodities, placement.routed_per_s, strict=True):
        net_inflow = np.zeros(len(site.chassis_w))
        np.add.at(
            net_inflow, site.rack, placement.jobs_per_s[commodity.source] - placement.jobs_per_s[commodity.target]
        )
        np.add.at(net_inflow, site.link_head, routed)
        np.subtract.at(net_inflow, site.link_tail, routed)
        _require_all(abs(net_inflow) <= rate_tolerance, "switch {} violates flow conservation")


def _check_spread(problem: Problem, placement: Placement, rate_tolerance: float) -> None:
    """Check that a group with one awake server has the other endpoint of each spread transfer in another group."""
    site = problem.resources
    for commodity, routed in zip(site.commodities, placement.routed_per_s, strict=True):
        sources, targets = placement.jobs_per_s[[commodity.source, commodity.target]]
        for group in np.flatnonzero(placement.servers == 1) if commodity.spread else ():
            reachable_per_s = (
                targets[site.rack == site.rack[group]].sum() + routed[site.link_tail == site.rack[group]].sum()
            )
            if sources[group] > min(reachable_per_s, targets.sum()) - targets[group] + 2 * rate_tolerance:
                raise ViolationError(f"the only awake server of group {group} would be both endpoints of a transfer")


def _compute_link_load(problem: Problem, placement: Placement) -> np.ndarray:
    return np.array([commodity.size_bytes for commodity in problem.resources.commodities]) @ placement.routed_per_s


def _require_all(condition: np.ndarray, message: str) -> None:
    """Raise `ViolationError` unless `condition` is all true. `message` is formatted with the first failing row."""
    if not condition.all():
        raise ViolationError(message.format(np.argwhere(~condition)[0, 0]))
