"""The closed loop on hand-calculated cases, and its invariants on seeded random scenarios."""

import numpy as np
import pytest

from optim.caps import Jobs, Levels, NodeType, Scenario
from optim.control import ControlSettings
from optim.control.simulation import simulate_controller
from simcore.steps import StepPower

UNCAPPED = Levels.create_uncapped(200)
CURVE = Levels([100, 150, 200], [100, 150, 200], [2, 1.25, 1])
SETTINGS = ControlSettings(interval_s=10, backfill_interval_s=30)


def test_job_that_reaches_a_dip_waits_until_its_end_while_a_short_job_runs():
    jobs = Jobs(submit_s=[1, 2], runtime_s=[100, 20], limit_s=[600, 60], nodes=[4, 1])
    limit = StepPower([0, 300, 405], [800, 400, 800])
    outcome = simulate_controller(Scenario([NodeType(4, 0)], [UNCAPPED], jobs, limit), SETTINGS)
    # The cycle at 10 s gives the short job priority. The reservation ends with the only dip.
    assert outcome.start_s.tolist() == [405, 10]
    assert outcome.energy_j == 100 * 800 + 20 * 200


def test_backfill_starts_a_job_that_ends_before_the_planned_start_of_a_blocked_one():
    jobs = Jobs(submit_s=[0, 1, 2, 3], runtime_s=[590, 50, 100, 100], limit_s=[600, 60, 300, 900], nodes=[2, 4, 1, 1])
    outcome = simulate_controller(Scenario([NodeType(4, 0)], [UNCAPPED], jobs), SETTINGS)
    assert outcome.start_s.tolist() == [0, 590, 30, 640]


def test_capped_job_runs_longer_and_speeds_up_after_the_dip():
    jobs = Jobs(submit_s=[1], runtime_s=100, limit_s=120, nodes=1)
    limit = StepPower([0, 110], [100, 200])
    outcome = simulate_controller(Scenario([NodeType(1, 20)], [CURVE], jobs, limit), SETTINGS)
    assert (outcome.start_s[0], outcome.end_s[0]) == (10, 10 + 100 + 50)
    assert outcome.job_energy_j[0] == 100 * 100 + 50 * 200
    assert outcome.cap_w[0] == pytest.approx((100 * 100 + 50 * 200) / 150)


def test_jobs_that_can_never_fit_are_refused():
    jobs = Jobs(submit_s=[0, 0, 0], runtime_s=10, limit_s=60, nodes=[5, 4, 1])
    outcome = simulate_controller(Scenario([NodeType(4, 0)], [UNCAPPED], jobs, StepPower.constant(400)), SETTINGS)
    assert outcome.refused.tolist() == [True, True, False]


def test_wide_job_does_not_starve_behind_a_stream_of_small_jobs():
    submit_s = np.r_[0, 1, 300 * np.arange(1, 100)]
    jobs = Jobs(submit_s, runtime_s=590, limit_s=600, nodes=np.r_[1, 4, np.ones(99)])
    settings = ControlSettings(interval_s=10, overdue_after_s=3600)
    outcome = simulate_controller(Scenario([NodeType(4, 0)], [UNCAPPED], jobs), settings)
    assert outcome.wait_s[1] <= 3600 + 3 * 600 + 10


@pytest.mark.parametrize("seed", range(40))
def test_random_scenario_holds_the_limit_and_conserves_energy(seed):
    rng, job_count = np.random.default_rng(seed), 120
    runtime_s, pool = rng.uniform(5, 3000, job_count), rng.integers(0, 2, job_count)
    jobs = Jobs(
        submit_s=np.sort(rng.uniform(0, 20_000, job_count)),
        runtime_s=runtime_s,
        limit_s=runtime_s * rng.uniform(1, 3, job_count),
        nodes=rng.integers(1, 7, job_count),
        pool=pool,
        curve=rng.integers(0, 2, job_count) * (seed % 2),
        scale=rng.integers(4, 9, job_count) / 8,
        share=rng.choice([0.25, 0.5, 1], job_count),
    )
    limit = StepPower(np.r_[0, np.sort(rng.uniform(1, 40_000, 30))], np.r_[rng.uniform(300, 2800, 30), 2800])
    scenario = Scenario([NodeType(8, 20), NodeType(6, 20)], [UNCAPPED, CURVE], jobs, limit)
    outcome = simulate_controller(scenario, ControlSettings(interval_s=[1, 30, 600][seed % 3]))
    assert outcome.ran.all()
    assert (outcome.start_s >= jobs.submit_s).all()
    slowdown = (outcome.end_s - outcome.start_s) / runtime_s
    assert ((slowdown > 1 - 1e-9) & (slowdown < 1 + jobs.curve + 1e-9)).all()
    times_s = np.unique(np.r_[outcome.power.times_s[:-1], limit.times_s[limit.times_s < outcome.makespan_s]])
    assert (outcome.power.sample_watts(times_s) <= limit.sample_watts(times_s)).all()
    is_running = (outcome.start_s <= times_s[:, None]) & (times_s[:, None] < outcome.end_s)
    job_nodes = jobs.nodes * jobs.share
    assert (is_running @ (job_nodes * (pool == 0)) <= 8).all()
    assert (is_running @ (job_nodes * (pool == 1)) <= 6).all()
    idle_j = 20 * (14 * outcome.makespan_s - job_nodes @ (outcome.end_s - outcome.start_s))
    assert outcome.energy_j == pytest.approx(outcome.job_energy_j.sum() + idle_j)
    if not jobs.curve.any():  # without caps, the start and end times alone give the power
        power_w = 14 * 20 + is_running @ (job_nodes * (200 * jobs.scale - 20))
        assert outcome.power.sample_watts(times_s) == pytest.approx(power_w)
