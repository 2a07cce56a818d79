from itertools import pairwise, permutations

import networkx as nx
import numpy as np
import pytest
from service_systems import SERVER, build_poisson_workload, build_simulation, build_system

from optim.placement.policies import state, tuning
from optim.placement.policies.catalogue import PolicySettings, create_dispatcher
from optim.placement.policies.cns import TIER_WEIGHT, place_by_cns
from optim.placement.policies.custom import create_user_policy
from optim.placement.policies.drive import launch_on_servers, read_sleep_states, run_engine
from optim.placement.policies.tuning import TUNABLE_PARAMETERS, create_initial_settings, tune_settings
from optim.result import PolicyError
from simcore.arrivals import Workload
from simcore.jit import NONE, jit_entry_point
from simcore.jobs import Job
from simcore.services.bound import compute_lower_bound_j
from simcore.services.engine import assign_task
from simcore.services.simulation import Simulation
from simcore.topology import build_fat_tree


@jit_entry_point
def _query_cns(memory, dispatchers, servers):
    place_by_cns(memory[0], dispatchers[0])
    for position in range(len(servers)):
        servers[position] = memory[0].choice[position]
        assign_task(memory[0], position, NONE)


class ExhaustiveSearch:
    """Computes Algorithm 3's weights for every pair of servers and every shortest path, without pruning."""

    def __init__(self, site, graph, settings: PolicySettings):
        self.cluster, self.settings, self.max_delay_s = (
            site.cluster,
            settings,
            settings.queue_delay_fraction * site.compute_slack_s(0),
        )
        names = [*self.cluster.switches]
        ends = [
            (self.cluster.servers[cable] if a < 0 else names[a], names[b])
            for cable, (a, b) in enumerate(self.cluster.cable_switches)
        ]
        link = {
            hop: 2 * cable + reverse for cable, end in enumerate(ends) for reverse, hop in enumerate([end, end[::-1]])
        }
        self.paths = {
            (a, b): [[link[hop] for hop in pairwise(path)] for path in nx.all_shortest_paths(graph, source, target)]
            for (a, source), (b, target) in permutations(enumerate(self.cluster.servers), 2)
        }

    def compute_weights(self, memory):
        states = np.zeros(len(self.cluster.servers), np.int64)
        read_sleep_states(memory, states)
        servers = [
            self._compute_server_weight(memory[0], index, sleep_state) for index, sleep_state in enumerate(states)
        ]
        links = [self._compute_link_weight(memory[0], index) for index in range(2 * len(self.cluster.cable_rate))]
        return {
            (a, b): servers[a] + servers[b] + min(sum(links[link] for link in path) for path in paths)
            for (a, b), paths in self.paths.items()
        }

    def _compute_server_weight(self, engine, index, sleep_state):
        server_type, tasks = self.cluster.server_types[index], engine["servers"][index]["tasks"]
        now_w, wake_s = (
            (server_type.sleep[sleep_state - 1].power_w, server_type.sleep[sleep_state - 1].wake_s)
            if sleep_state
            else (server_type.idle_w, 0)
        )
        tier = 3 if tasks >= self.settings.max_tasks_per_core * server_type.cores else int(sleep_state > 0)
        return (
            TIER_WEIGHT * tier
            + (server_type.peak_w - now_w) * (0.5 / server_type.speed + 0.08)
            + wake_s * server_type.idle_w
        )

    def _compute_link_weight(self, engine, index):
        now_s, count = engine["now_s"], engine["used_transfer_slots"]
        flows = engine["network"]["flows"][:count]
        crossing = ((flows["hops"]["link"] == index) & (np.arange(12) < flows["length"][:, None])).any(axis=1)
        flows = flows[crossing & (flows["due_s"] > now_s) & (engine["transfers"]["started"][:count] == 1)]
        capacity = self.cluster.cable_rate[index // 2]
        free_rate = max(capacity - flows["rate"].sum(), 0)
        has_capacity = free_rate * self.max_delay_s > 10e6
        busy_s = 10e6 / free_rate if has_capacity else max(self.max_delay_s, 10e6 / capacity)
        if len(flows):
            slowest = flows[flows["due_s"].argmax()]
            reduced_rate = max(
                slowest["rate"] - (10e6 / self.max_delay_s - free_rate) / len(flows), slowest["rate"] / 1000
            )
            busy_s = max(
                busy_s, (slowest["due_s"] - now_s) * (1 if has_capacity else slowest["rate"] / reduced_rate - 1)
            )
        near, far = self.cluster.cable_cards[index // 2][:: -1 if index % 2 else 1]
        card = engine["cards"][far if far >= 0 else near]
        device = engine["ledger"]["devices"][card["device"]]
        states = engine["ledger"]["sequences"][device["sequence"]]["states"][1 : 1 + device["deepest_state"]]
        entered = states[(states["start_s"] < now_s - device["idle_s"]) & (device["users"] == 0)]
        return card["active_w"] * (busy_s + (entered[-1]["wake_s"] if len(entered) else 0))


@pytest.mark.parametrize(("rate", "max_tasks_per_core", "mixed"), [(3, 1.0, False), (40, 0.35, False), (70, 0.7, True)])
def test_cns_matches_exhaustive_search(rate, max_tasks_per_core, mixed):
    graph, settings = (
        build_fat_tree(4),
        PolicySettings(create_initial_settings(build_system()).timers, max_tasks_per_core=max_tasks_per_core),
    )
    nx.set_node_attributes(graph, {f"server{index}": "fast" for index in (3, 4, 9) if mixed}, "type")
    site = build_system(graph=graph, servers={"server": SERVER, "fast": SERVER.model_copy(update={"speed": 2.0})})
    oracle, racks = ExhaustiveSearch(site, graph, settings), []

    def create_driver(memory):
        dispatchers = create_dispatcher(memory, site, state.CNS, state.LIGHTEST, settings, 0)
        dispatchers["placer"], assignment = state.USER, np.zeros(2, np.int64)

        def run_until(until_s):
            while run_engine(memory, dispatchers, until_s) != NONE:
                weights = oracle.compute_weights(memory) if memory[0]["admitted"] % 4 == 0 else None
                _query_cns(memory, dispatchers, assignment)
                if weights:
                    assert weights[*assignment] == pytest.approx(min(weights.values()), abs=1e-3, rel=0)
                    racks.append(len(set(assignment // 2)))
                launch_on_servers(memory, assignment)

        return run_until

    Simulation(site, build_poisson_workload(rate, 400 // rate), settings.timers, create_driver).run_to_completion()
    assert len(racks) > 60
    assert rate < 10 or set(racks) == {1, 2}


def tune_and_simulate(site, name, rate):
    trials = build_poisson_workload(rate, 20, 1, 10), build_poisson_workload(rate, 60, 2, 10)
    settings = tune_settings(
        site,
        lambda is_long, candidate: build_simulation(site, trials[is_long], name, candidate),
        TUNABLE_PARAMETERS.get(name, ()),
    )
    return settings, build_simulation(
        site, build_poisson_workload(rate, 200, 3, 10), name, settings
    ).run_to_completion()


def test_stopping_trials_early_does_not_change_tuned_settings(monkeypatch):
    site, score_simulation, scores = build_system(), tuning._score_simulation, []

    def record_score(simulation, cutoff, report_progress):
        scores.append(score_simulation(simulation, cutoff, report_progress))
        return scores[-1]

    monkeypatch.setattr(tuning, "_score_simulation", record_score)
    actual, _ = tune_and_simulate(site, "wasp-sp", 40)
    assert sum(not score.is_exact for score in scores) >= 5
    monkeypatch.setattr(
        tuning, "_score_simulation", lambda simulation, _, report: score_simulation(simulation, np.inf, report)
    )
    assert actual == tune_and_simulate(site, "wasp-sp", 40)[0]


def test_interim_result_is_lower_bound_and_counts_late_jobs_in_flight():
    site, interim_results = build_system(pins={"application": [0], "database": [1]}), []
    simulation = build_simulation(site, build_poisson_workload(40, 40), "random-sp")  # three times the cable's capacity
    outcome = simulation.run_to_completion(4, lambda _: interim_results.append(simulation.compute_interim_result()))
    final_result = outcome.energy_j - 40 * site.cluster.floor_w, outcome.latencies.missed
    assert (np.diff([*(result[:2] for result in interim_results), final_result], axis=0) >= 0).all()
    assert interim_results[-1].max_deadline_ratio <= outcome.latencies.max_deadline_ratio
    assert interim_results[-1].missed > 1000  # 1,200 jobs are past their deadline, and at most 500 have finished


def test_plan_halves_excess_energy_of_tuned_cns():
    site = build_system(graph=build_fat_tree(8))
    (_, plan), (settings, cns) = (tune_and_simulate(site, name, 80) for name in ("plan", "cns"))
    bound_j = compute_lower_bound_j(site, build_poisson_workload(80, 200, 3, 10), 0, [plan, cns])
    assert 0 < plan.energy_j - bound_j < (cns.energy_j - bound_j) / 2
    assert plan.latencies.missed == 0
    assert settings != create_initial_settings(site)
    assert (
        cns.energy_j
        < build_simulation(site, build_poisson_workload(80, 200, 3, 10), "cns").run_to_completion().energy_j
    )


def test_plan_activates_spare_servers_when_forecast_is_too_low():
    site, counts = build_system(graph=build_fat_tree(8)), np.r_[np.full(30, 10), np.full(30, 200), np.full(60, 10)]
    settings = PolicySettings(create_initial_settings(site).timers, queue_delay_fraction=0.2)
    outcome = build_simulation(
        site, Workload(counts[None], 1.0), "plan", settings, planned_per_s=(10.0,)
    ).run_to_completion()
    assert outcome.latencies.missed == 0
    assert outcome.awake_servers[45:60].mean() >= 200 * 0.08
    assert outcome.awake_servers[100:].mean() < 2.5


def test_plan_keeps_transfers_rack_local_and_respects_pins():
    unpinned = build_simulation(build_system(), build_poisson_workload(60, 60), "plan").run_to_completion()
    assert unpinned.card_awake[:8].any()
    assert unpinned.card_awake[8:].max() <= 1.001 / 60  # only the wake-up of the path to the core, which takes 1 s
    pins = {"application": [2, 3], "database": [12, 13]}
    pinned = build_simulation(
        build_system(pins=pins), build_poisson_workload(12, 60, warm_up=10), "plan"
    ).run_to_completion()
    assert np.flatnonzero(pinned.server_awake).tolist() == [2, 3, 12, 13]
    assert pinned.latencies.missed == 0


def test_plan_avoids_head_of_line_blocking_by_long_tasks():
    site = build_system(["web-search", Job(roles={"task": {"run_s": 120}}, jitter=0.2)])
    settings = PolicySettings(create_initial_settings(site).timers, queue_delay_fraction=0.2)
    outcome = build_simulation(
        site, build_poisson_workload([40, 0.5], 400, warm_up=10), "plan", settings
    ).run_to_completion()
    assert outcome.latencies.missed == 0
    assert outcome.awake_servers[200:].mean() < 8  # 84 busy cores need more than four servers


def test_elastic_tree_wakes_fewer_switches_than_shortest_path():
    spread, packed = (
        build_simulation(build_system(), build_poisson_workload(4, 100), name).run_to_completion()
        for name in ("random-sp", "random-et")
    )
    assert spread.card_awake[16:].all()
    assert np.count_nonzero(packed.card_awake[16:]) == 1


def test_user_policy_receives_read_only_site_view():
    site, observations = build_system(), []

    def place_job(job, view):
        observations.append((view.now_s, view.tasks.sum(), view.sleep_states()[5]))
        with pytest.raises(ValueError, match="read-only"):
            view.tasks[0] = 0
        assert [(task.role, task.parents) for task in job.tasks] == [("application", ()), ("database", (0,))]
        return np.array([5, 4])

    settings, workload = create_initial_settings(site), Workload(np.array([[2]]), 1.0, 0, [np.array([0.25, 0.5])])
    outcome = Simulation(
        site, workload, settings.timers, create_user_policy(place_job, site, settings, 0)
    ).run_to_completion()
    assert observations == [(0.25, 0, 3), (0.5, 2, 0)]
    assert np.flatnonzero(outcome.server_awake).tolist() == [4, 5]


@pytest.mark.parametrize("assignment", [None, [0], [0, 1, 2], [0, 0], [0, 16], [-1, 0], [0.5, 1], [0, 1 << 70], "01"])
def test_invalid_assignment_raises_policy_error(assignment):
    site = build_system()
    settings = PolicySettings(create_initial_settings(site).timers)
    with pytest.raises(PolicyError):
        Simulation(
            site,
            build_poisson_workload(5, 5),
            settings.timers,
            create_user_policy(lambda *_: assignment, site, settings, 0),
        ).run_to_completion()
