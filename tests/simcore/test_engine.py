"""Tests of the services simulator against hand calculations, queueing theory and invariants."""

import math

import networkx as nx
import numpy as np
import pytest
from service_systems import SERVER, build_poisson_workload, build_simulation, build_system, build_timed_workload

from optim.placement.policies.catalogue import BUILT_IN_POLICIES, PolicySettings
from optim.placement.policies.custom import create_user_policy
from simcore.hardware import ALWAYS_ON, Timers
from simcore.jobs import Job
from simcore.queueing import compute_erlang_c
from simcore.services.bound import compute_lower_bound_j
from simcore.services.simulation import Simulation
from simcore.topology import build_fat_tree, build_leaf_spine

TWO_TASK_JOB = Job(roles={"app": {"run_s": 0.5}, "db": {"run_s": 0.5, "input_bytes": {"app": 10e6}}})
ZERO_TIMERS = Timers(server_s=(0, 0, 0), card_s=(0, 0, 0, 0), port_s=0)
DIAMOND_JOB = Job(
    jitter=0.3,
    roles={
        "split": {"run_s": 0.05},
        "map": {"run_s": 0.2, "copies": 2, "input_bytes": {"split": 2e6}},
        "merge": {"run_s": 0.1, "input_bytes": {"map": 1e6, "split": 0}},
    },
)


def build_rack(server_count):
    graph = nx.star_graph(server_count)
    nx.set_node_attributes(graph, {node: "server" if node else "edge" for node in graph}, "type")
    return graph


def simulate_on_servers(site, workload, timers, *servers):
    policy = create_user_policy(lambda job, view: servers, site, PolicySettings(timers), 0)
    return Simulation(site, workload, timers, policy).run_to_completion()


def test_single_job_on_active_hardware_matches_hand_calculation():
    outcome = simulate_on_servers(
        build_system(TWO_TASK_JOB, build_rack(2)), build_timed_workload(1.0, end_s=10), ALWAYS_ON, 0, 1
    )
    assert outcome.latencies.mean_s == pytest.approx(0.5 + 10e6 * 8 / 1e9 + 0.5)
    # Two idle servers; a chassis with one active card, 22 of whose ports have no cable; one core-second.
    watts = 2 * 308 + 211.5 + 170 + 310 - 22 * 1.2027
    assert outcome.energy_j == pytest.approx(10 * watts + (385 - 308) / 20)


def test_single_job_on_sleeping_hardware_matches_hand_calculation():
    outcome = simulate_on_servers(
        build_system(TWO_TASK_JOB, build_rack(2)), build_timed_workload(1.0, end_s=10), ZERO_TIMERS, 0, 1
    )
    # Both servers and the card wake from 1 s to 2 s. The first task ends at 2.5 s, the card has left LPS3 at 2.51 s,
    # the transfer ends at 2.59 s, and the second task ends at 3.09 s. The card is in LPS3 while either task runs.
    assert outcome.latencies.mean_s == pytest.approx(2.09)
    floor_j = 10 * (2 * 51 + 45 + 7)
    falling_asleep_j = (1e-5 + 1e-4) * (308 - 51) + 0.5 * (73 - 51)
    servers_j = (1.59 + 2.09) * (308 - 51) + 2 * falling_asleep_j + (385 - 308) / 20
    switch_j = 2.09 * (211.5 - 45) + 1.09 * (170 + 310 - 24 * 1.2027 - 7) + 0.09 * 2 * 1.2027 + 1.0 * (45 - 7)
    assert outcome.energy_j == pytest.approx(floor_j + servers_j + switch_j)


def test_card_enters_sleep_states_on_timers():
    timers = ZERO_TIMERS.model_copy(update={"card_s": (0.25, 0.5, 1.0, 2.0), "port_s": 0.125})
    outcome = simulate_on_servers(
        build_system(TWO_TASK_JOB, build_rack(2)), build_timed_workload(1.0, end_s=10), timers, 0, 1
    )
    # The card is also in LPS1 from 2.375 s, after its wake-up for the job, until the transfer at 2.5 s.
    for state, watts, seconds in [("LPS1", 250, 0.125 + 0.5), ("LPS2", 151, 1.0), ("LPS3", 45, 2.0)]:
        assert sum(item.energy_j for item in outcome.items if item.state == state) == pytest.approx(watts * seconds)


@pytest.mark.parametrize(("threshold", "start_s"), [(5, 2.5 + 2 + 0.01), (1, 3.0 + 0.01)])
def test_card_hold_off_ends_at_flow_threshold(threshold, start_s):
    timers = ZERO_TIMERS.model_copy(update={"card_hold_off_s": 2.0, "wake_above_flows": threshold})
    outcome = simulate_on_servers(
        build_system(TWO_TASK_JOB, build_rack(2)), build_timed_workload(1.0, 2.5, end_s=10), timers, 0, 1
    )
    assert outcome.latencies.total_s == pytest.approx(2 * (start_s + 0.16 + 0.5) - 1.0 - 2.5)


@pytest.mark.parametrize(("cores", "load"), [(1, 0.6), (4, 0.8), (20, 0.9)])
def test_mean_wait_matches_mmc_formula(cores, load):
    job = Job(roles={"task": {"run_s": 0.01}}, exponential=True)
    site = build_system(job, build_rack(1), servers={"server": SERVER.model_copy(update={"cores": cores})})
    rate, offered = load * cores / 0.01, load * cores
    outcome = build_simulation(
        site, build_poisson_workload(rate, int(1.2e6 / rate)), "always-on", PolicySettings(ALWAYS_ON)
    ).run_to_completion()
    queue = offered**cores / math.factorial(cores) / (1 - load)
    wait_probability = queue / (queue + sum(offered**count / math.factorial(count) for count in range(cores)))
    assert compute_erlang_c(cores, offered) == pytest.approx(wait_probability)
    wait_s = outcome.latencies.mean_s - outcome.work_s[0, "task"] / outcome.latencies.jobs
    assert wait_s == pytest.approx(wait_probability * 0.01 / (cores - offered), rel=0.06)


def assert_invariants(run, now_s):
    """Assert capacity limits and that devices in use are active. Return whether tasks and flows are both running."""
    engine = run.engine
    servers, devices = engine["servers"][: engine["server_count"]], engine["ledger"]["devices"]
    tasks = engine["tasks"][: engine["job_slot_count"] * engine["stride"]]
    tasks = tasks[tasks["running"] == 1]
    assert (np.bincount(tasks["server"], minlength=len(servers)) <= servers["cores"]).all()
    started_s = tasks["end_s"] - tasks["run_s"] / servers["speed"][tasks["server"]]
    assert (devices["users"][tasks["server"]] > 0).all()
    assert (started_s >= devices["ready_s"][tasks["server"]] - 1e-9).all()
    loads = np.zeros(2 * len(run.system.cluster.cable_rate))
    for flow in engine["network"]["flows"][: engine["used_transfer_slots"]][
        engine["transfers"]["started"][: engine["used_transfer_slots"]] == 1
    ]:
        if flow["due_s"] > now_s:
            links = flow["hops"]["link"][: flow["length"]]
            loads[links] += flow["rate"]
            cables = engine["cables"][links // 2]
            cards = engine["cards"][cables["cards"][cables["cards"] >= 0]]
            used = devices[np.r_[cables["device"], cards["device"], cards["chassis"]]]
            assert (used["users"] > 0).all()
            assert (used["ready_s"] <= now_s + 1e-9).all()
    assert (loads <= run.system.cluster.cable_rate.repeat(2) * (1 + 1e-9)).all()
    return len(tasks) > 0 and loads.any()


def build_random_case(seed):
    rng = np.random.default_rng(seed)
    graph = [build_fat_tree(4), build_leaf_spine(3, 2, 4)][seed % 2]
    for node in [node for node, node_type in graph.nodes(data="type") if node_type == "server"][:4]:
        graph.nodes[node]["type"] = "small"
    server_types = {"server": SERVER, "small": SERVER.model_copy(update={"cores": 2, "speed": 1.5})}
    jobs = [["web-service"], [DIAMOND_JOB, "web-service"], [DIAMOND_JOB.model_copy(update={"spread": False})]][seed % 3]
    site = build_system(
        jobs, graph, {"database": range(8, 12), "map": range(2, 9)} if seed % 4 > 1 else {}, server_types
    )
    timers = Timers(
        server_s=tuple(rng.choice([0, 0.2, 3], 3)),
        card_s=tuple(rng.choice([0, 0.01, 1], 4)),
        port_s=rng.choice([0, 0.05]),
        card_hold_off_s=rng.choice([0, 0.1]),
        port_hold_off_s=rng.choice([0, 0.01]),
        wake_above_flows=int(rng.choice([0, 3])),
        quiet_below_flows=int(rng.choice([1, 3])),
    )
    return site, build_poisson_workload(rng.uniform(4, 9, len(jobs)), 20, seed), PolicySettings(timers)


@pytest.mark.parametrize("name", [name for name in BUILT_IN_POLICIES if name != "always-on"])
@pytest.mark.parametrize("seed", range(6))
def test_capacity_and_power_state_invariants_hold(name, seed):
    site, workload, settings = build_random_case(seed)
    run, busy_instants = build_simulation(site, workload, name, settings, seed), 0
    for now_s in np.arange(0.1, 20, 0.23):
        run.run_until(now_s)
        busy_instants += assert_invariants(run, now_s)
    assert busy_instants or not run.system.services[0].job.spread


@pytest.mark.parametrize("name", [name for name in BUILT_IN_POLICIES if name != "always-on"])
@pytest.mark.parametrize("seed", range(12))
def test_job_count_and_energy_are_conserved(name, seed):
    site, workload, settings = build_random_case(seed)
    run = build_simulation(site, workload, name, settings, seed)
    outcome = run.run_to_completion()
    assert [service.jobs for service in outcome.services] == workload.counts.sum(axis=1).tolist()
    assert not run.engine["servers"]["tasks"].any()
    # Every device was in exactly one state at all times.
    ledger = run.engine["ledger"]
    assert ledger["sequences"]["states"]["spent_s"].sum() == pytest.approx(ledger["device_count"] * outcome.finished_s)
    # The breakdown must match the power samples plus the last jobs' energy above the floor.
    state_energy_j = (ledger["sequences"]["states"]["spent_s"] * ledger["sequences"]["states"]["power_w"]).sum()
    cores_j = sum(item.energy_j for item in outcome.items if item.component == "busy cores")
    overrun_j = site.cluster.floor_w * (outcome.finished_s - workload.end_s)
    assert sum(item.energy_j for item in outcome.items) == pytest.approx(state_energy_j + cores_j - overrun_j)
    metered_j = (outcome.server_w + outcome.network_w) @ np.diff(outcome.edges_s)
    assert site.cluster.floor_w * workload.end_s < metered_j <= outcome.energy_j * (1 + 1e-9)
    assert compute_lower_bound_j(site, workload, seed, [outcome]) < outcome.energy_j


def test_lower_bound_matches_hand_calculation():
    site, workload = build_system(TWO_TASK_JOB), build_timed_workload(*np.arange(0, 100, 0.05), end_s=100)
    outcome = build_simulation(site, workload, "plan").run_to_completion()
    # 2,000 jobs: one core-second each, and 80 ms of transfer in each direction, which one active server can overlap.
    # A rack's card serves two servers concurrently. Each gap of up to 1.25 deadlines costs one wake-up; busy seconds
    # already include that cost.
    card_w = 211.5 - 45 + 170 + 310 - 24 * 1.2027 - 7
    standby_w, cards_j = card_w / (1.25 * 10.8), 160 * (card_w / 2 + 1.2027)
    servers_j = 2000 * (385 - 308) / 20 + 160 * (308 - 51)
    # A job is in flight from 0 s to 99.95 + 1.08 s, so a switch of each tier has its chassis on and a card in LPS3.
    rack_j, *upper_tiers_j = (101.03 * (211.5 - 45 + lps3_w - 7) for lps3_w in (45, 56.25, 67.5))
    rack_j = max(rack_j, cards_j * (1 - standby_w / card_w) + standby_w * (99.95 - 10.8))
    above_j = servers_j + rack_j + sum(upper_tiers_j)
    assert compute_lower_bound_j(site, workload, 0, [outcome]) == pytest.approx(100 * site.cluster.floor_w + above_j)


def test_sampled_work_is_independent_of_policy():
    site, workload = build_system(DIAMOND_JOB), build_poisson_workload(5, 20)
    first, *others = (
        build_simulation(site, workload, name, seed=3).run_to_completion().work_s for name in BUILT_IN_POLICIES
    )
    assert all(work_s == first for work_s in others)
    assert build_simulation(site, workload, "cns", seed=4).run_to_completion().work_s != first
