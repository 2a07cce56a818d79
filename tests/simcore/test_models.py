"""Tests of the topology, hardware, job, queueing and arrival models."""

import networkx as nx
import numpy as np
import pytest
from service_systems import SERVER, SWITCHES, build_system

from simcore.arrivals import Workload, synthetic_counts, whole_jobs
from simcore.cluster import Cluster
from simcore.jobs import Job
from simcore.queueing import compute_erlang_c
from simcore.topology import build_fat_tree


def test_fat_tree_size_and_floor_match_paper():
    cluster = build_system(graph=build_fat_tree(16)).cluster
    assert (len(cluster.servers), len(cluster.switches), len(cluster.cable_rate)) == (1024, 320, 3072)
    assert cluster.floor_w == 1024 * 51 + 320 * (45 + 7)


def test_disconnected_topology_error_names_node():
    graph = build_fat_tree(4)
    graph.remove_edges_from(list(nx.edge_boundary(graph, ["edge7"], ["agg6", "agg7"])))
    with pytest.raises(ValueError, match="no path joins edge7"):
        Cluster(graph, {"server": SERVER}, SWITCHES)


def test_role_cycle_error_lists_roles():
    with pytest.raises(ValueError, match="form a cycle: a -> b"):
        Job(roles={"a": {"run_s": 1, "input_bytes": {"b": 1}}, "b": {"run_s": 1, "input_bytes": {"a": 1}}})


def test_load_curve_fit_sets_idle_peak_and_sleep_power():
    server = SERVER.fit_load_curve({0: 50, 10: 110, 50: 150, 100: 200})
    assert (server.idle_w, server.peak_w) == pytest.approx((100, 200))
    assert server.floor_w == pytest.approx(50 * 51 / 308)


def test_erlang_c_does_not_overflow():
    assert compute_erlang_c(2, 1.0) == pytest.approx(1 / 3)
    assert 0 < compute_erlang_c(1000, 990.0) < 1


def test_demand_rounding_preserves_total():
    assert whole_jobs(np.full(10, 0.3)).tolist() == [0, 0, 0, 1, 0, 0, 1, 0, 0, 1]


def test_poisson_and_mmpp_counts_match_mean_and_variance():
    poisson_counts, mmpp_counts = (synthetic_counts(30, 60_000, 1.0, 0, factor) for factor in (1.0, 1.5))
    assert (poisson_counts.mean(), poisson_counts.var()) == pytest.approx((30, 30), rel=0.03)
    assert mmpp_counts.mean() == pytest.approx(30 * (2 + 1.5) / 3, rel=0.02)
    assert mmpp_counts.var() == pytest.approx(35 + 15**2 * 2 / 9, rel=0.1)


def test_arrivals_match_step_counts_across_chunks():
    counts = np.random.default_rng(0).poisson(900, (2, 100))
    times_s, services = map(np.concatenate, zip(*Workload(counts, 2.0, 5, phase_in=True).iter_chunks(0), strict=True))
    assert (np.diff(times_s) >= 0).all()
    actual_counts = np.bincount((times_s[services == 1] // 2 + 5).astype(int))
    assert actual_counts[4:].tolist() == counts[1, 4:].tolist()
    assert actual_counts[:3] / counts[1, :3] == pytest.approx(np.array([0.1, 0.3, 0.5]) / 0.75, abs=0.06)  # the warm-up
