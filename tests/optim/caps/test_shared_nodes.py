"""Shared nodes, mean watts and recorded starts, against hand calculations and a packing model."""

from dataclasses import replace

import numpy as np
import pytest

from optim.caps import POLICIES, Jobs, Levels, NodeType, Scenario, Tuning, replay
from optim.caps.recorded import replay_recorded
from optim.reservation import compute_node_ratings, plan_reservations
from optim.reservation_replay import simulate_reservations
from simcore.steps import StepPower, combine_powers

TUNING = Tuning(solves=0)
UNCAPPED = [Levels.create_uncapped(500.0)]
CURVE = [Levels([200, 300, 400], [300, 400, 500], [1.5, 1.1, 1.0])]
SLEEP = {"sleep_w": 10.0, "sleep_after_s": 300.0}


def make_jobs(seed, shares, job_count=200, interarrival_s=100.0, **columns):
    rng = np.random.default_rng(seed)
    runtime_s = rng.integers(100, 2000, job_count)
    submit_s = rng.exponential(interarrival_s, job_count).cumsum().round()
    return Jobs(submit_s, runtime_s, 2 * runtime_s, 1, share=rng.choice(shares, job_count), **columns)


def simulate_packing(jobs, node_count):
    """Return the starts and nodes of single-node jobs under FCFS with best-fit placement."""
    starts_s, nodes, running, now_s = [], [], [], 0.0
    for submit_s, runtime_s, share in zip(jobs.submit_s, jobs.runtime_s, jobs.share, strict=True):
        now_s = max(now_s, submit_s)
        while True:
            running, loads = [entry for entry in running if entry[0] > now_s], [0.0] * node_count
            for _, node, used_share in running:
                loads[node] += used_share
            if candidates := [node for node in range(node_count) if loads[node] + share <= 1 + 1e-9]:
                break
            now_s = min(running)[0]
        starts_s.append(now_s)
        nodes.append(max(candidates, key=loads.__getitem__))
        running.append((now_s + runtime_s, nodes[-1], share))
    return np.array(starts_s), np.array(nodes)


def run_policy(scenario, policy):
    if policy != "reservations":
        return replay(scenario, policy, TUNING).outcome
    reservations = plan_reservations(scenario.limit, compute_node_ratings(scenario, [np.inf]))
    return simulate_reservations(scenario, [np.inf], reservations, TUNING).outcome


@pytest.mark.parametrize("policy", [*POLICIES, "reservations"])
def test_idle_power_counts_once(policy):
    outcome = run_policy(Scenario([NodeType(1, 100)], UNCAPPED, Jobs([0] * 5, 100, 200, 1, share=0.25)), policy)
    assert sorted(outcome.start_s) == [0, 0, 0, 0, 100]
    assert outcome.power.sample_watts([50, 150]).tolist() == [500, 200]
    assert outcome.job_energy_j.tolist() == [12_500] * 5


@pytest.mark.parametrize("policy", [*POLICIES, "reservations"])
def test_partly_used_node_stays_awake(policy):
    scenario = Scenario([NodeType(2, 100, **SLEEP)], UNCAPPED, Jobs([0], 1000, 2000, 1, share=0.25))
    assert run_policy(scenario, policy).power.sample_watts(500) == 10 + 100 + 100


@pytest.mark.parametrize("sleep", [{}, SLEEP | {"boot_s": 60.0, "boot_w": 150.0}])
@pytest.mark.parametrize("policy", [*POLICIES, "reservations"])
def test_limit_holds_on_upper_power(policy, sleep):
    limit = StepPower([0, 5000, 12_000], [2600, 1400, 2600])
    jobs = make_jobs(1, [1 / 7, 1 / 3, 0.5, 0.618, 1], scale=1.2, mean_scale=1.0)
    outcome = run_policy(Scenario([NodeType(6, 100, **sleep)], CURVE, jobs, limit), policy)
    assert outcome.ran.all()
    assert combine_powers(np.subtract, outcome.upper_power, limit).watts.max() <= 0
    assert combine_powers(np.subtract, outcome.power, outcome.upper_power).watts.max() <= 0
    upper_j = outcome.upper_power.integrate_energy_j(outcome.makespan_s)
    assert upper_j - outcome.energy_j == pytest.approx(0.2 * outcome.job_energy_j.sum())


def test_equal_shares_match_packing_model():
    jobs = make_jobs(2, [0.25])
    outcome = replay(Scenario([NodeType(3, 100)], UNCAPPED, jobs), "fcfs").outcome
    assert outcome.wait_s.max() > 0
    assert outcome.start_s.tolist() == simulate_packing(jobs, 3)[0].tolist()


def test_mixed_shares_start_no_later_than_in_packing_model():
    jobs = make_jobs(3, [0.125, 0.25, 0.5, 1])
    outcome = replay(Scenario([NodeType(6, 100)], UNCAPPED, jobs), "fcfs").outcome
    assert (outcome.start_s <= simulate_packing(jobs, 6)[0]).all()
    dynamic_j = 400 * (jobs.share * jobs.runtime_s).sum()
    assert outcome.energy_j == pytest.approx(600 * outcome.makespan_s + dynamic_j)


def test_job_that_spans_too_many_nodes_is_rejected():
    scenario = Scenario([NodeType(2, 100)], UNCAPPED, Jobs([0, 0], 100, 200, [3, 2], share=0.25))
    assert replay(scenario, "easy").outcome.refused.tolist() == [True, False]


def test_user_policy_sees_nodes_and_shares():
    observations = []

    def start_all(queue):
        for job in queue.waiting:
            queue.start(job)
            observations.append((job.nodes, job.share, queue.free_nodes["node"]))

    replay(Scenario([NodeType(2, 100)], UNCAPPED, Jobs([0], 100, 200, 1, share=0.25)), start_all)
    assert observations == [(1, 0.25, 1.75)]


def test_admission_uses_upper_watts():
    jobs = Jobs([0, 0], 100, 200, 1, mean_scale=0.6)
    outcome = replay(Scenario([NodeType(2, 100)], UNCAPPED, jobs, StepPower.constant(700)), "easy").outcome
    assert outcome.start_s.tolist() == [0, 100]
    assert (outcome.upper_power.sample_watts(50), outcome.power.sample_watts(50)) == (600, 400)


@pytest.mark.parametrize("columns", [{"share": 0}, {"share": 1.5}, {"share": np.nan}, {"mean_scale": -1}])
def test_invalid_share_or_mean_scale(columns):
    with pytest.raises(ValueError, match="share must be"):
        Jobs([0], 1, 2, 1, **columns)


@pytest.mark.parametrize("sleep", [{}, SLEEP])
def test_recorded_starts_reproduce_engine_power(sleep):
    scenario = Scenario([NodeType(12, 100, **sleep)], CURVE, make_jobs(4, [1], mean_scale=0.8))
    expected = replay(scenario, "easy").outcome
    result = replay_recorded(replace(scenario, limit=StepPower.constant(1300)), expected.start_s)
    assert (result.excess_nodes, result.excess_s) == (0, 0)
    assert np.abs(combine_powers(np.subtract, result.outcome.power, expected.power).watts).max() < 1e-5


def test_recorded_boot_and_excess_nodes():
    node_type = NodeType(1, 100, **SLEEP, boot_s=60, boot_w=150)
    scenario = Scenario([node_type], UNCAPPED, Jobs([0, 1050], 100, 200, 1))
    result = replay_recorded(scenario, [1000, np.nan])
    assert (result.excess_nodes, result.excess_s) == (1, 50)
    assert result.outcome.power.sample_watts([0, 500, 950, 1010, 1060]).tolist() == [100, 10, 150, 500, 1000]
    with pytest.raises(ValueError, match="start_s must have 2 values"):
        replay_recorded(scenario, [0])


def test_fragmentation_error_against_packing_model():
    jobs = make_jobs(0, [0.125, 0.25, 0.5, 1], 2000, 35)
    starts_s, nodes = simulate_packing(jobs, 16)
    outcome = replay(Scenario([NodeType(16, 100, sleep_w=10, sleep_after_s=0)], UNCAPPED, jobs), "fcfs").outcome
    ends_s = starts_s + jobs.runtime_s
    is_awake = np.zeros((16, int(ends_s.max())), bool)
    for node, start_s, end_s in zip(nodes, starts_s, ends_s, strict=True):
        is_awake[node, int(start_s) : int(end_s)] = True
    energy_j = 10 * is_awake.size + 90 * is_awake.sum() + 400 * (jobs.share * jobs.runtime_s).sum()
    print(outcome.wait_s.mean(), (starts_s - jobs.submit_s).mean(), outcome.energy_j / energy_j - 1)
    assert outcome.energy_j == pytest.approx(energy_j, rel=0.01)
