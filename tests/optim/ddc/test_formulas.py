import heapq
import math
from fractions import Fraction
from itertools import combinations, pairwise

import networkx as nx
import numpy as np
import pytest

from optim.ddc.costs import Pricing, ResourceState, path_shares
from optim.ddc.risk import second_risk
from optim.ddc.thresholds import Thresholds
from optim.result import ImpossibleError
from simcore.ddc.center import Route
from simcore.ddc.queues import mdc_response_s, mmc_wait_s


def simulate_fcfs_queue(per_s, servers, run_times_s, rng):
    """Simulate a first-come, first-served queue, and return the arrival times and the waiting times."""
    arrivals_s, free_s, waits_s = rng.exponential(1 / per_s, len(run_times_s)).cumsum(), [0.0] * servers, []
    for arrival_s, run_s in zip(arrivals_s.tolist(), run_times_s.tolist(), strict=True):
        waits_s.append(max(free_s[0] - arrival_s, 0))
        heapq.heapreplace(free_s, arrival_s + waits_s[-1] + run_s)
    return arrivals_s, np.array(waits_s)


@pytest.mark.parametrize(("servers", "offered"), [(1, Fraction(1, 2)), (3, 2), (170, 160), (1000, 990)])
def test_mmc_wait_matches_equation_8_in_exact_arithmetic(servers, offered):
    offered = Fraction(offered)
    terms = sum(offered**k / math.factorial(k) for k in range(servers))
    exact = 1 / (servers - offered) / (1 + (1 - offered / servers) * math.factorial(servers) / offered**servers * terms)
    assert mmc_wait_s(float(offered), servers, 1.0) == pytest.approx(float(exact))


def test_queueing_formulas_are_finite_up_to_1000_servers():
    for servers in range(1, 1001):
        for utilisation in (0, 1e-300, 1e-9, 0.5, 0.999):
            wait_s = mmc_wait_s(utilisation * servers, servers, 1.0)
            assert wait_s / 2 - 1e-12 <= mdc_response_s(utilisation * servers, servers, 1.0) - 1 <= wait_s + 1e-12 < 1e4


def test_queueing_formulas_handle_single_server_and_overload():
    assert mdc_response_s(0.5, 1, 1.0) == 1.5  # Pollaczek-Khinchine
    assert mmc_wait_s(3.0, 3, 1.0) == mdc_response_s(4.0, 3, 1.0) == math.inf


@pytest.mark.parametrize(("servers", "utilisation"), [(3, 0.3), (3, 0.7), (12, 0.8)])
def test_kimura_formula_matches_simulated_queue(servers, utilisation):
    _, waits_s = simulate_fcfs_queue(utilisation * servers, servers, np.ones(150_000), np.random.default_rng(1))
    assert mdc_response_s(utilisation * servers, servers, 1.0) - 1 == pytest.approx(waits_s.mean(), rel=0.08)


@pytest.mark.parametrize(("per_s", "servers"), [(40, 3), (100, 7), (200, 12)])
def test_second_risk_is_within_factor_of_four_of_simulation(per_s, servers):
    rng = np.random.default_rng(2)
    arrivals_s, waits_s = simulate_fcfs_queue(per_s, servers, rng.exponential(0.05, 150_000), rng)
    seconds = arrivals_s.astype(int)
    violation_fraction = np.mean(np.bincount(seconds, waits_s) > 0.06 * np.bincount(seconds))
    assert violation_fraction / 4 < second_risk(float(per_s), servers, 0.05, 0.06, 1.0) < violation_fraction * 4


def test_torus_profile_matches_paper_topology(torus):
    assert (len(torus.compute), len(torus.memory), len(torus.tail), torus.hops.max()) == (5, 4, 36, 2)
    assert torus.max_workers == 80 - 12


def test_paths_and_path_shares_match_networkx(make_center):
    graph = nx.connected_watts_strogatz_graph(10, 4, 0.5, seed=3)
    switches = {str(node): ["cpu", "ram", "none"][node % 3] for node in range(10)}
    center = make_center(network={"switches": switches, "links": [[str(a), str(b)] for a, b in graph.edges]})
    theta = path_shares(center).reshape(10, 10, -1)
    for a, b in combinations(range(10), 2):
        shortest = [set(map(frozenset, pairwise(path))) for path in nx.all_shortest_paths(graph, a, b)]
        path_counts = [sum(frozenset(edge) in path for path in shortest) for edge in graph.edges]
        assert theta[a, b] == pytest.approx(np.array(path_counts) / len(shortest) / len(shortest[0]))
        assert len(center.paths[a][b][0]) == len(shortest[0])
        for path in center.paths[a][b]:
            assert nx.is_simple_path(graph, [a, *center.head[list(path)]]) and center.head[path[-1]] == b


def test_worker_run_time_matches_manual_calculation(torus):
    """The worker runs the segmentation service's first step, one hop from its memory."""
    route = Route(1, 0, (), torus.paths[1][0][0], torus.paths[0][1][0])
    hop_s, page_s = 0.025e-6 + mdc_response_s(150e3, 3, 3e-6), 4096 * 8 / 50e9
    expected_s = 68199102 / 3.4e9 + 1977.88 * (2.78 * page_s + hop_s) + 2 * 192 * page_s + hop_s
    assert Thresholds(torus).run_s(0, route) == pytest.approx(expected_s)
    assert expected_s == pytest.approx(0.0299, abs=1e-4)


def test_dra_cwc_costs_match_manual_calculation(make_center):
    """On the line m - c - d, the service has two memory resources at m and one compute resource at c."""
    center = make_center(network={"switches": {"m": "ram", "c": "cpu", "d": "cpu"}, "links": [["m", "c"], ["c", "d"]]})
    state = ResourceState(np.array([7, 7, 8]), np.array([[2, 1, 0]]), np.array([3e3, 1e3, 0, 0]), np.array([30.0]))
    costs = Pricing(center).dra_cwc(state)
    assert costs.pool == pytest.approx(30 * np.array([(1 + 1 / (7 + 2 * 8)) * 7, 7 / 2, 8 / 4]))
    pairs_m_c, pairs_m_d = 2 * 7 + 7 * 7 + 2 * 1, 2 * 8 + 7 * 8  # pairs of resources
    assert costs.link[::2] == pytest.approx(30 * np.array([(pairs_m_c + pairs_m_d / 2) / 4, pairs_m_d / 2]))


def test_deployment_uses_minimum_workers_that_meet_limit(make_center):
    """At 2.5 erlangs of 10 ms, three servers wait 14 ms and four wait 2.1 ms."""
    for limit_s, workers in [(0.025, 3), (0.02, 4)]:
        assert Thresholds(make_center(service={"standard_per_s": 250, "limit_s": limit_s})).first_workers == [workers]


@pytest.mark.parametrize(
    ("service", "hint"),
    [
        ({"limit_s": 0.009}, "Raise that limit"),
        ({"standard_per_s": 1e9}, "Enlarge the pools"),
        ({"standard_packets_per_s": 1e6}, "Lower standard_packets_per_s"),
    ],
)
def test_infeasible_profile_error_includes_hint(make_center, service, hint):
    with pytest.raises(ImpossibleError, match=hint):
        Thresholds(make_center(service=service))
