"""A lower bound on the energy that any policy needs for a workload."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from simcore.arrays import Floats
from simcore.arrivals import Workload
from simcore.cluster import Cluster
from simcore.hardware import SwitchType
from simcore.services.outcome import Outcome
from simcore.system import System


def compute_lower_bound_j(system: System, workload: Workload, seed: int, outcomes: Sequence[Outcome]) -> float:
    """Return a lower bound in joules for any policy that meets the deadlines, or is no later than `outcomes`.

    Every device uses at least its floor power. Above that, a linear program distributes each role's work and bytes
    among classes of equivalent servers. A server is active for as long as its cores or either direction of its cable
    require. A rack's line card is active for as long as its servers' cables require when all transmit concurrently.
    Between transfers, some card must stay in standby or wake in time. While a job is in flight, one path to the core
    is at least in standby. Server wake-ups, queueing and transfers above the racks cost nothing.

    Args:
        system: The simulated system.
        workload: The simulated workload.
        seed: The seed of the simulations.
        outcomes: The results of one or more policies.
    """
    outcome, lateness = outcomes[0], max(1.0, *(simulated.latencies.max_deadline_ratio for simulated in outcomes))
    max_latency_s = [lateness * _compute_max_deadline_s(system, index) for index in range(len(system.services))]
    finished_s = max(workload.end_s + max(max_latency_s), *(simulated.finished_s for simulated in outcomes))
    standby_j, counted_fraction = max(
        _compute_standby_energy(system, workload, seed, *service) for service in enumerate(max_latency_s)
    )
    cluster = system.cluster
    in_flight_s = max(_compute_in_flight_s(system, workload, seed, index) for index in range(len(system.services)))
    rack_standby_w = min(map(_compute_standby_w, cluster.switch_types[: cluster.rack_count]))
    classes = _group_equivalent_servers(system)
    servers = [members[0] for members in classes]
    server_types = [cluster.server_types[server] for server in servers]
    speed, cores, core_w = (
        np.array([getattr(server_type, name) for server_type in server_types]) for name in ("speed", "cores", "core_w")
    )
    switch_w = _compute_switch_w(system)[servers]
    work_s = np.array([outcome.work_s[role] for role in system.roles])
    amounts = np.concatenate([work_s, *_compute_network_bytes(system, outcome)])

    # Variables: the fraction of each amount (work, bytes out, bytes in; by role) on each class; each class's active
    # seconds; the line cards' energy.
    role_count, class_count = len(system.roles), len(classes)
    seconds = amounts.reshape(3, role_count, 1) / np.array([speed * cores, *[cluster.nic_rate[servers]] * 2])[:, None]
    required_s = np.einsum("krc,kl,cd->kclrd", seconds, np.eye(3), np.eye(class_count)).reshape(3, class_count, -1)
    busy_j = (required_s[0] * (cores * core_w)[:, None]).sum(axis=0)
    awake_rows = np.c_[
        required_s.reshape(3 * class_count, -1), -np.tile(np.eye(class_count), (3, 1)), np.zeros(3 * class_count)
    ]
    card_rows = np.c_[switch_w @ required_s[1:], np.zeros((2, class_count)), -np.ones(2)]
    allowed = np.tile([system.get_allowed_servers(*role)[servers] for role in system.roles], (3, 1))
    from scipy.optimize import linprog  # slow to import, and a commodity fleet does not need it

    result = linprog(
        c=np.r_[busy_j, [server_type.idle_w - server_type.floor_w for server_type in server_types], 1.0],
        A_ub=np.r_[awake_rows, card_rows, np.c_[card_rows[:, :-1] * (1 - counted_fraction), card_rows[:, -1]]],
        b_ub=np.r_[np.zeros(3 * class_count + 2), -standby_j, -standby_j],
        A_eq=np.c_[np.kron(np.eye(3 * role_count), np.ones(class_count)), np.zeros((3 * role_count, class_count + 1))],
        b_eq=np.ones(3 * role_count),
        bounds=[
            *((0, float(is_allowed)) for is_allowed in allowed.ravel()),
            *((0, len(members) * finished_s) for members in classes),
            (rack_standby_w * in_flight_s, None),
        ],
    )
    return float(cluster.floor_w * outcome.edges_s[-1] + result.fun + _compute_uplink_standby_w(cluster) * in_flight_s)


def compute_window_lower_bound_j(system: System, workload: Workload, seed: int, outcomes: Sequence[Outcome]) -> float:
    """Return `compute_lower_bound_j` for the energy within the window.

    It holds for any policy that also leaves no more energy until after the window than one of `outcomes` does.
    """
    overrun_j = max(outcome.energy_j - outcome.window_energy_j for outcome in outcomes)
    return max(
        compute_lower_bound_j(system, workload, seed, outcomes) - overrun_j, system.cluster.floor_w * workload.end_s
    )


def _compute_max_deadline_s(system: System, index: int) -> float:
    job = system.services[index].job
    return math.inf if job.exponential else job.deadline_factor * system.compute_min_latency_s(index) * (1 + job.jitter)


def _compute_standby_energy(
    system: System, workload: Workload, seed: int, index: int, max_latency_s: float
) -> tuple[float, float]:
    """Return the rack cards' standby joules for service `index`, and the fraction of busy card energy they include.

    The cards must carry a transfer within `max_latency_s` of each arrival. Each gap between transfers costs at least
    the deepest state above off, or else one wake-up from off.
    """
    cluster, job = system.cluster, system.services[index].job
    if math.isinf(max_latency_s) or not any(
        system.compute_min_transfer_s(index, edge.source, edge.target) for edge in job.edges
    ):
        return 0.0, 0.0
    switch_types, has_single_card = (
        cluster.switch_types[: cluster.rack_count],
        len(cluster.card_switch) == len(cluster.switches),
    )
    busy_w = min(switch_type.card_wake_w + switch_type.chassis_wake_w for switch_type in switch_types)
    standby_w = min(map(_compute_standby_w, switch_types))
    wake_j = min(
        switch_type.sleep[-1].wake_s
        * (switch_type.card_wake_w + (switch_type.chassis_wake_w if has_single_card else 0.0))
        for switch_type in switch_types
    )
    max_gap_s = max_latency_s / 4  # a longer gap ends a burst of arrivals
    rate_w = min(standby_w, wake_j / (max_latency_s + max_gap_s))
    # The first transfer of a burst may be delayed by up to max_latency_s.
    covered_s = sum(
        np.where(gaps_s <= max_gap_s, gaps_s, -max_latency_s).sum()
        for gaps_s in _iter_arrival_gaps(workload, seed, index)
    )
    return rate_w * max(covered_s, 0.0), rate_w / busy_w if busy_w else 0.0


def _compute_in_flight_s(system: System, workload: Workload, seed: int, index: int) -> float:
    """Return a lower bound on the time for which service `index` has at least one scored job in flight."""
    job = system.services[index].job
    min_latency_s = 0.0 if job.exponential else system.compute_min_latency_s(index) * (1 - job.jitter)
    return float(sum(np.minimum(gaps_s, min_latency_s).sum() for gaps_s in _iter_arrival_gaps(workload, seed, index)))


def _iter_arrival_gaps(workload: Workload, seed: int, index: int) -> Iterator[Floats]:
    """Yield, in chunks, the time before each scored arrival of service `index`. The first gap is infinite."""
    last_s = -math.inf
    for times_s, services in workload.iter_chunks(seed):
        times_s = np.r_[last_s, times_s[(services == index) & (times_s >= 0)]]
        last_s = times_s[-1]
        yield np.diff(times_s)


def _compute_standby_w(switch_type: SwitchType) -> float:
    """Return a lower bound on the power above the floor of a switch that has a card that is not off."""
    return switch_type.chassis_wake_w + switch_type.card_standby_w


def _compute_uplink_standby_w(cluster: Cluster) -> float:
    """Return the minimum standby power of a path to the core, excluding the racks."""
    standby_w = [_compute_standby_w(switch_type) for switch_type in cluster.switch_types]
    paths = np.unique(cluster.card_switch[cluster.core_path_cards], axis=0).tolist()
    return min(sum(standby_w[switch] for switch in set(path) if switch >= cluster.rack_count) for path in paths)


def _group_equivalent_servers(system: System) -> list[list[int]]:
    """Group the server indices by type, bandwidth, switch power and pool membership."""
    cluster = system.cluster
    classes: dict[tuple[object, ...], list[int]] = {}
    keys = zip(
        cluster.server_type_names, cluster.nic_rate, _compute_switch_w(system), map(bytes, system.pools.T), strict=True
    )
    for server, key in enumerate(keys):
        classes.setdefault(key, []).append(server)
    return list(classes.values())


def _compute_switch_w(system: System) -> np.ndarray:
    """Return the rack power of each server's busy cable: its port, plus an equal share of its card and chassis."""
    cluster = system.cluster
    servers_per_card, servers_per_rack = Counter(cluster.server_card), Counter(cluster.rack_of)
    return np.array(
        [
            (switch_type := cluster.switch_types[rack]).port_w
            + switch_type.card_wake_w / servers_per_card[card]
            + switch_type.chassis_wake_w / servers_per_rack[rack]
            for rack, card in zip(cluster.rack_of, cluster.server_card, strict=True)
        ]
    )


def _compute_network_bytes(system: System, outcome: Outcome) -> np.ndarray:
    """Return the bytes that each role sends (row 0) and receives (row 1) between tasks that cannot share a server."""
    sizes = np.zeros((2, len(system.roles)))
    for index, service in enumerate(system.services):
        for edge in service.job.edges:
            if system.compute_min_transfer_s(index, edge.source, edge.target):
                size_bytes = outcome.services[index].jobs * edge.size_bytes * edge.transfer_count
                sizes[0, system.roles.index((index, edge.source))] += size_bytes
                sizes[1, system.roles.index((index, edge.target))] += size_bytes
    return sizes
