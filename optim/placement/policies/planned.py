"""The `plan` policy: passes each period's placement to the compiled dispatcher at the period's start time."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from optim.placement.policies.catalogue import BUILT_IN_POLICIES, PolicySettings, compute_min_slack_s, create_dispatcher
from optim.placement.policies.drive import apply_schedule_event, run_engine
from optim.placement.problem import Placement, Resources
from simcore.hardware import SleepState
from simcore.jit import bind_signature, fill_fields
from simcore.services.simulation import Driver, Policy

SPARE_HOLD_FACTOR = 5  # unplanned hardware stays ready for at least this multiple of the wake latency

Schedule = Sequence[tuple[float, Placement]]  # each placement with its start time in seconds


def create_planned_policy(site: Resources, schedule: Schedule, settings: PolicySettings, seed: int) -> Policy:
    """Create the policy that follows a schedule of placements.

    Args:
        site: The system and its placement coefficients.
        schedule: The placements, in order of start time. It must not be empty.
        settings: The policy's thresholds.
        seed: The seed of its random choices.
    """

    def create_driver(memory: Any) -> Driver:
        dispatchers = create_dispatcher(memory, site.system, *BUILT_IN_POLICIES["plan"], settings, seed)
        _configure_dispatcher(dispatchers[0], site, settings.wake_latency_fraction)
        events = _iter_schedule_events(dispatchers[0], site, schedule)
        due_s, update_dispatcher = next(events)
        run, apply_event = (
            bind_signature(function, memory, dispatchers, 0.0) for function in (run_engine, apply_schedule_event)
        )

        def run_until(until_s: float) -> None:
            nonlocal due_s, update_dispatcher
            while due_s <= until_s < np.inf:  # nothing changes while the last jobs drain
                run(memory, dispatchers, np.nextafter(due_s, -np.inf))
                update_dispatcher()
                apply_event(memory, dispatchers, due_s)
                due_s, update_dispatcher = next(events)
            run(memory, dispatchers, until_s)

        return run_until

    return create_driver


def _iter_schedule_events(
    dispatcher: Any, site: Resources, schedule: Schedule
) -> Iterator[tuple[float, Callable[[], None]]]:
    """Yield the time of each dispatcher update, and a function that applies it.

    A period first wakes its hardware, and the load moves to that hardware once it is awake. After that, unused spare
    hardware is released at regular intervals. The last period has no end.
    """
    wake_s, ends_s = site.cluster.max_wake_s, [*(start_s for start_s, _ in schedule[1:]), np.inf]
    for index, ((now_s, placement), end_s) in enumerate(zip(schedule, ends_s, strict=True)):
        servers = np.isin(np.arange(len(site.group_of)), list_ready_servers(site, placement))
        if index:
            yield now_s, partial(_mark_ready, dispatcher, servers, placement.cards, keep_existing=True)
            now_s += min(wake_s, (end_s - now_s) / 2)
        yield now_s, partial(_apply_placement, dispatcher, site, placement, servers)
        while (now_s := now_s + max(SPARE_HOLD_FACTOR * wake_s, 1.0)) < end_s:
            yield now_s, partial(_mark_ready, dispatcher, servers, placement.cards, keep_existing=False)


def list_ready_servers(site: Resources, placement: Placement) -> list[int]:
    """Return the indices of the servers that `placement` keeps awake."""
    return [server for members, count in zip(site.groups, placement.servers, strict=True) for server in members[:count]]


def _configure_dispatcher(dispatcher: Any, site: Resources, wake_latency_fraction: float) -> None:
    system, cluster = site.system, site.cluster
    dispatcher["pool_count"], dispatcher["card_count"] = len(system.pools), len(cluster.card_switch)
    dispatcher["pools"]["deadline_s"], dispatcher["pools"]["next_resize_s"] = np.inf, -np.inf
    for (service, _), pool in system.pool_of.items():
        deadline_s = system.compute_min_latency_s(service) + system.compute_slack_s(service)
        dispatcher["pools"]["deadline_s"][pool] = min(dispatcher["pools"]["deadline_s"][pool], deadline_s)
    max_latency_s = wake_latency_fraction * compute_min_slack_s(system)
    server_limits = [_find_sleep_limit(hardware_type.sleep, max_latency_s) for hardware_type in cluster.server_types]
    # Only transfers wait for a card to leave a light sleep state.
    switch_limits = np.array(
        [
            max(
                _find_sleep_limit(hardware_type.sleep, max_latency_s),
                0 if site.networked else len(hardware_type.sleep) - 1,
            )
            for hardware_type in cluster.switch_types
        ]
    )
    fill_fields(dispatcher, server_sleep_limit=server_limits, card_sleep_limit=switch_limits[cluster.card_switch])


def _find_sleep_limit(states: Sequence[SleepState], limit_s: float) -> int:
    """Return the number of leading `states` that can each be entered and left within `limit_s`."""
    return next((depth for depth, state in enumerate(states) if state.enter_s + state.wake_s > limit_s), len(states))


def _mark_ready(dispatcher: Any, servers: np.ndarray, cards: np.ndarray, keep_existing: bool) -> None:
    for field, planned in [("server_ready", servers), ("card_ready", cards)]:
        is_ready = dispatcher[field][: len(planned)]
        is_ready[:] = is_ready | planned if keep_existing else planned


def _apply_placement(dispatcher: Any, site: Resources, placement: Placement, servers: np.ndarray) -> None:
    _mark_ready(dispatcher, servers, placement.cards, keep_existing=False)
    for index in range(len(site.system.pools)):
        _sort_pool(dispatcher, site, placement, index)


def _sort_pool(dispatcher: Any, site: Resources, placement: Placement, index: int) -> None:
    """Sort a pool's servers in order of activation.

    Its planned servers come first, by ascending cost and then by descending planned count of their rack. Next are the
    spare servers that are already active, then those with a ready line card, and then the rest.
    """
    pool, system = dispatcher["pools"][index], site.system
    servers = pool["servers"][: pool["size"]]
    units = [system.pool_of[unit.service, unit.roles[0]] == index for unit in site.units]
    groups, racks = site.group_of[servers], site.cluster.rack_of[servers]
    planned = dispatcher["server_ready"][servers] & (placement.jobs_per_s[units].sum(axis=0) > 1e-9)[groups]
    cost_w = (site.server_w * site.usage[:, units].sum(axis=1).max(axis=0) + site.job_j[units].sum(axis=0))[groups]
    inactive, card_not_ready = 1 - pool["is_active"][servers], 1 - dispatcher["card_ready"][site.card[groups]]
    sort_keys = [
        ~planned,
        ~planned * inactive,
        ~planned * card_not_ready,
        cost_w,
        -np.bincount(racks, planned)[racks],
        racks,
        inactive,
    ]
    order = np.lexsort([servers, *reversed(sort_keys)])
    servers[:], racks = servers[order], racks[order]
    pool["is_active"][servers], pool["period_max_count"], pool["recent_max_count"] = (
        False,
        pool["active_count"],
        pool["active_count"],
    )
    pool["planned_count"] = planned.sum()
    first_in_rack = np.isin(np.arange(len(racks)), np.unique(racks, return_index=True)[1])
    needs_spread = any(
        commodity.spread and units[commodity.source] and units[commodity.target] for commodity in site.commodities
    )
    pool["needs_next"][: len(racks)] = needs_spread & first_in_rack & np.r_[racks[1:] == racks[:-1], False]
