"""Tests that a server with a running task has a powered path to the core."""

import networkx as nx
import numpy as np
import pytest
from service_systems import (
    SERVER,
    SWITCHES,
    build_poisson_workload,
    build_simulation,
    build_system,
    build_timed_workload,
)

from optim.placement.policies.catalogue import BUILT_IN_POLICIES, PolicySettings
from optim.placement.policies.custom import create_user_policy
from simcore.cluster import Cluster
from simcore.hardware import Timers
from simcore.jobs import Job
from simcore.services.bound import compute_lower_bound_j
from simcore.services.simulation import Simulation
from simcore.topology import build_fat_tree, build_leaf_spine

SINGLE_TASK_JOB = Job(roles={"web": {"run_s": 2.0}})
ZERO_CARD_TIMERS = Timers(card_s=(0, 0, 0, 0), port_s=0)  # servers never sleep


def simulate_on_first_server(timers, *arrivals_s):
    site = build_system(SINGLE_TASK_JOB)
    policy = create_user_policy(lambda job, view: [0], site, PolicySettings(timers), 0)
    return Simulation(site, build_timed_workload(*arrivals_s, end_s=20), timers, policy).run_to_completion()


def sum_energy_j(outcome, hardware, state, component=None):
    return sum(
        item.energy_j
        for item in outcome.items
        if (item.hardware, item.state) == (hardware, state) and component in (None, item.component)
    )


@pytest.mark.parametrize("hold_off_s", [0.0, 5.0])
def test_request_waits_for_path_and_keeps_it_in_standby(hold_off_s):
    timers = ZERO_CARD_TIMERS.model_copy(update={"card_hold_off_s": hold_off_s, "wake_above_flows": 9})
    outcome = simulate_on_first_server(timers, 1.0, 1.5)
    # One switch of each tier wakes from 1 s to 2 s. Both tasks then run until 4 s, with the cards in LPS3.
    assert outcome.latencies.total_s == pytest.approx(3.0 + 2.5)
    for hardware, lps3_w in [("edge", 45), ("aggregation", 56.25), ("core", 67.5)]:
        assert sum_energy_j(outcome, hardware, "LPS3") == pytest.approx(2 * lps3_w)
        assert sum_energy_j(outcome, hardware, "active", "chassis") == pytest.approx(3 * 211.5)


def test_off_timer_restarts_after_last_request():
    outcome = simulate_on_first_server(ZERO_CARD_TIMERS.model_copy(update={"card_s": (0, 0, 0, 3)}), 1.0, 6.5)
    # The first task ends at 4 s, so the second does not wait. It ends at 8.5 s, and the cards are off from 11.5 s.
    assert outcome.latencies.total_s == pytest.approx(3.0 + 2.0)
    assert sum_energy_j(outcome, "core", "LPS3") == pytest.approx((11.5 - 2) * 67.5)


def find_powered_devices(ledger, now_s):
    """Return whether each device is neither in its deepest state nor waking from it."""
    devices = ledger["devices"][: ledger["device_count"]]
    off_states = ledger["sequences"]["state_count"][devices["sequence"]] - 1
    off_start_s = ledger["sequences"]["states"]["start_s"][devices["sequence"], off_states]
    is_off = (
        (devices["users"] == 0) & (devices["deepest_state"] == off_states) & (now_s - devices["idle_s"] > off_start_s)
    )
    return ~is_off & ~((devices["pre_wake_state"] == off_states) & (devices["ready_s"] > now_s))


@pytest.mark.parametrize("name", [name for name in BUILT_IN_POLICIES if name != "always-on"])
@pytest.mark.parametrize("job", [SINGLE_TASK_JOB, "web-service"], ids=["no-transfers", "transfers"])
@pytest.mark.parametrize("graph", [build_fat_tree(4), build_leaf_spine(3, 2, 30)], ids=["fat-tree", "two-card-leaves"])
def test_running_task_has_powered_path_to_core(name, job, graph):
    site, workload = build_system(job, graph), build_poisson_workload(0.7, 40)
    simulation = build_simulation(site, workload, name, PolicySettings(ZERO_CARD_TIMERS, wake_latency_fraction=0.4))
    cluster, engine, checked_count = site.cluster, simulation.engine, 0
    cards = engine["cards"][: len(cluster.card_switch)]
    core = {index for index, switch in enumerate(cluster.switches) if switch.startswith(("core", "spine"))}
    for now_s in np.arange(0.1, 40, 0.37):
        simulation.run_until(now_s)
        is_powered = find_powered_devices(engine["ledger"], now_s)
        is_card_powered = is_powered[cards["device"]] & is_powered[cards["chassis"]]
        powered_graph = nx.empty_graph(len(cluster.switches))
        is_usable = is_card_powered[cluster.cable_cards].all(axis=1) & (cluster.cable_switches[:, 0] >= 0)
        powered_graph.add_edges_from(cluster.cable_switches[is_usable].tolist())
        tasks = engine["tasks"][: engine["job_slot_count"] * engine["stride"]]
        for server in tasks["server"][(tasks["running"] == 1) & (tasks["end_s"] - tasks["run_s"] < now_s)]:
            assert is_card_powered[cluster.server_card[server]]
            assert core & nx.node_connected_component(powered_graph, cluster.rack_of[server])
            checked_count += 1
    assert checked_count > 20
    outcome = build_simulation(site, workload, name, PolicySettings(ZERO_CARD_TIMERS)).run_to_completion()
    assert compute_lower_bound_j(site, workload, 0, [outcome]) < outcome.energy_j


def test_custom_topology_uses_shortest_path_to_top_tier():
    graph = nx.Graph([("a", "near"), ("b", "far"), ("far", "near"), ("near", "top")])
    nx.set_node_attributes(graph, {node: "server" if node in ("a", "b") else "edge" for node in graph}, "type")
    cluster = Cluster(graph, {"server": SERVER}, SWITCHES)
    paths = [dict.fromkeys(switches) for switches in cluster.card_switch[cluster.core_path_cards].tolist()]
    assert [[cluster.switches[switch] for switch in path] for path in paths] == [
        ["near", "top"],
        ["far", "near", "top"],
    ]
