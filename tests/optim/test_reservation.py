import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flows.ingest.slurm import hostlist
from optim.caps import Jobs, Levels, NodeType, Scenario, Tuning, replay
from optim.reservation import (
    NodeRating,
    ReservationSchedule,
    compute_node_ratings,
    find_min_feasible_cap_w,
    mask_timed_out,
    plan_reservations,
)
from optim.reservation_replay import simulate_reservations
from simcore.steps import StepPower

CURVE = Levels(cap_w=[100, 200], power_w=[150, 250], runtime_s=[3, 2])
DIP = StepPower([0, 1000, 2000], [math.inf, 1300, math.inf])


def list_rows(reservations):
    return [
        (time_s, *nodes)
        for time_s, nodes in zip(reservations.times_s.tolist(), reservations.nodes.tolist(), strict=True)
    ]


def test_reservations_are_minimal_and_aligned_to_slots():
    # 4 busy and 6 reserved nodes draw 1,300 W. A node that is powered down needs five minutes more.
    assert list_rows(plan_reservations(DIP, [NodeRating(10, 250, 50, False)])) == [(0, 0), (900, 6), (2100, 0)]
    assert list_rows(plan_reservations(DIP, [NodeRating(10, 250, 50, True)], clock_s=100)) == [
        (0, 0),
        (500, 6),
        (2000, 0),
    ]


@pytest.mark.parametrize("seed", range(25))
def test_reservations_enforce_limit_at_peak_node_power(seed):
    rng = np.random.default_rng(seed)
    ratings = [NodeRating(*rng.integers([1, 200, 0, 0], [50, 900, 150, 2]).tolist()) for _ in range(1 + seed % 3)]
    nodes, busy_w, reserved_w, _ = np.transpose(ratings)
    times_s = np.unique([0, *rng.integers(9000, size=8)])
    limit = StepPower(times_s, rng.uniform(nodes @ reserved_w, 1.3 * nodes @ busy_w, len(times_s)))
    reservations, seconds = plan_reservations(limit, ratings, rng.integers(10**9)), np.arange(10_000)
    reserved_nodes = reservations.nodes[np.searchsorted(reservations.times_s, seconds, side="right") - 1]
    assert ((nodes - reserved_nodes) @ busy_w + reserved_nodes @ reserved_w <= limit.sample_watts(seconds)).all()


def test_node_rating_is_maximum_of_job_and_boot_power():
    node_types = [NodeType(2, idle_w=50), NodeType(3, idle_w=50, sleep_w=5, sleep_after_s=60, boot_w=400)]
    jobs = Jobs([0, 0, 0], 10, 20, 1, pool=[0, 0, 1], scale=[1, 1.5, 1])
    assert compute_node_ratings(Scenario(node_types, [CURVE], jobs), [150, math.inf]) == [
        (2, 300, 50, False),
        (3, 400, 5, True),
    ]


def test_min_feasible_cap_respects_tightest_time_limit():
    jobs = Jobs([0, 0, 0], runtime_s=100, limit_s=[130, 200, 100], nodes=1)  # the last timed out anyway
    scenario = Scenario([NodeType(1, idle_w=50)], [CURVE], jobs)
    assert [find_min_feasible_cap_w(scenario, 0, min_cap_w) for min_cap_w in (100, 170)] == [140, 170]


def test_job_overlapping_reservation_waits_while_shorter_job_backfills():
    jobs = Jobs(submit_s=[0, 10, 20], runtime_s=[100, 100, 100], limit_s=[1000, 120, 5000], nodes=[5, 6, 4])
    scenario = Scenario([NodeType(10, idle_w=50)], [CURVE], jobs, DIP)
    reservations = plan_reservations(DIP, [NodeRating(10, 250, 50, False)])  # leaves 4 nodes from 900 s to 2,100 s
    outcome = simulate_reservations(scenario, [150], reservations, Tuning()).outcome
    assert outcome.wait_s.tolist() == [2100, 0, 0]
    assert mask_timed_out(scenario, [150]).tolist() == [False, True, False]  # each takes 125 s at that cap
    assert outcome.job_energy_j.tolist() == [nodes * 200 * 125 for nodes in (5, 6, 4)]


def test_node_type_without_jobs_is_rated_by_own_curve():
    scenario = Scenario([NodeType(1, 50), NodeType(1, 50)], [CURVE, Levels.create_uncapped(900)], Jobs(0, 10, 20, 1))
    assert [rating.busy_w for rating in compute_node_ratings(scenario, [150, math.inf], [[0], [1]])] == [200, 900]


def test_power_includes_idle_sleeping_and_booting_nodes():
    sleeping_type = NodeType(4, idle_w=50, sleep_w=5, sleep_after_s=1000, boot_s=60, boot_w=80)
    jobs = Jobs([0, 400, 3000], runtime_s=100, limit_s=200, nodes=[1, 3, 1], pool=[0, 0, 1])
    scenario = Scenario([sleeping_type, NodeType(1, idle_w=7)], [CURVE], jobs)
    schedule = ReservationSchedule(np.array([0.0, 300, 600]), np.array([[0, 0], [3, 0], [0, 0]]))
    power = simulate_reservations(scenario, [math.inf] * 2, schedule, Tuning()).outcome.power
    assert dict(zip(power.times_s, power.watts, strict=True)) == {
        0: 250 + 3 * 50 + 7,
        100: 4 * 50 + 7,
        300: 50 + 3 * 5 + 7,  # the reserved nodes are powered down
        600: 50 + 2 * 80 + 5 + 7,  # the second job boots two of them
        660: 3 * 250 + 5 + 7,
        760: 3 * 50 + 5 + 7,
        1760: 4 * 5 + 7,
        3000: 4 * 5 + 250,
        3100: 0,
    }


def build_random_scenario(rng, pool_count):
    node_types = [
        NodeType(8, 50, 5, rng.choice([0, 200, math.inf]), rng.choice([0, 90]), rng.choice([20, 400]))
        for _ in range(pool_count)
    ]
    runtime_s, nodes, pool = (rng.integers(*bounds, 40) for bounds in [(1, 900), (1, 9), (0, pool_count)])
    submit_s = np.sort(rng.integers(300, size=40)) * 100
    return Scenario(
        node_types, [CURVE], Jobs(submit_s, runtime_s, 2 * runtime_s, nodes, pool, 0, rng.uniform(0.1, 1, 40))
    )


@pytest.mark.parametrize("seed", range(20))
def test_power_without_reservations_equals_engine_power(seed):
    scenario = build_random_scenario(np.random.default_rng(seed), 1)
    schedule = plan_reservations(scenario.limit, compute_node_ratings(scenario, [math.inf]))
    actual, expected = simulate_reservations(scenario, [math.inf], schedule, Tuning()), replay(scenario, "easy")
    assert actual.outcome.power.times_s.tolist() == expected.outcome.power.times_s.tolist()
    assert actual.outcome.power.watts.tolist() == expected.outcome.power.watts.tolist()


@pytest.mark.parametrize("seed", range(20))
def test_simulated_power_never_exceeds_limit(seed):
    rng = np.random.default_rng(seed)
    scenario, caps_w = build_random_scenario(rng, 2), [150, math.inf]
    times_s = np.unique([0, *rng.integers(30_000, size=12)])
    limit = StepPower(times_s, rng.uniform(scenario.floor_w, 6000, len(times_s)))
    schedule = plan_reservations(limit, compute_node_ratings(scenario, caps_w))
    outcome = simulate_reservations(scenario, caps_w, schedule, Tuning()).outcome
    times_s = np.union1d(times_s, outcome.power.times_s)
    assert outcome.ran.any()
    assert (outcome.power.sample_watts(times_s) <= limit.sample_watts(times_s)).all()


def test_hostlist_expansion_matches_scontrol():
    names = ["n08", "n09", "n10", "n3", "login", "r1n9", "r1n10", "r2n9", "r2n10"]
    assert hostlist.expand_hostlist("n[08-10,3],login,r[1-2]n[9-10]") == names
    assert hostlist.compress_hostlist(names) == "n[08-10,3],login,r1n[9,10],r2n[9,10]"


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.lists(st.sampled_from(["a", "a0", "a1", "a01", "a02", "a9", "a10", "a-1", "b1", "b1b", "7", "8"]), min_size=1)
)
def test_hostlist_round_trip_preserves_names(names):
    assert hostlist.expand_hostlist(hostlist.compress_hostlist(names)) == names


@pytest.mark.parametrize("text", ["", "ALL", "n[1-", "n[3-1]", "n1 n2", "n$(id)", "-n1", "/nodes", "n[1-9999][1-9999]"])
def test_invalid_hostlist_is_rejected(text):
    with pytest.raises(ValueError, match=r"list of nodes|backwards|more than"):
        hostlist.expand_hostlist(text)
