"""The begin times that the controller selects, in one cycle and in the closed loop."""

import numpy as np
import pytest

from joulery_values.units import DAY_S
from optim.caps import Jobs, Levels, NodeType, Scenario
from optim.control import ControlSettings, Job, JobCurve, Snapshot, decide
from optim.control.simulation import simulate_deferral
from optim.cost_signal import CostSignal, forecast_costs
from simcore.steps import StepPower

HOUR_S = 3600.0


def build_signal(hourly_costs, **fields):
    return CostSignal(np.zeros(1), HOUR_S, np.array([[*hourly_costs, *[9.0] * 40]], float), **fields)


def select_begin_times_h(signal, job_count=1, max_delay_h=12, **fields):
    """Return the begin times of new jobs that each fill the machine for an hour."""
    curve = JobCurve((np.inf,), (400.0,), (1.0,))
    fields = {"is_eligible": False, "begin_s": 20.0, "max_begin_s": max_delay_h * HOUR_S, "is_new": True} | fields
    jobs = [Job(str(index), "pending", "node", 4, curve, 0.0, HOUR_S, **fields) for index in range(job_count)]
    snapshot = Snapshot(0.0, jobs, {"node": 4}, StepPower.constant(), 400, cost_signal=signal)
    decisions = decide(snapshot, ControlSettings(max_delay_s=max_delay_h * HOUR_S))
    return [begin_s / HOUR_S for begin_s in decisions.begin_times_s.values()]


def test_job_begins_at_lowest_cost_within_max_delay():
    signal = build_signal([9, 9, 5, 5, 5, 5, 9, 9, 1, 1, 1, 1])
    assert select_begin_times_h(signal) == [8]
    assert select_begin_times_h(signal, max_delay_h=3) == [2]


@pytest.mark.parametrize("signal", [None, build_signal([])])
def test_job_is_released_without_expected_saving(signal):
    assert select_begin_times_h(signal) == [0]


def test_jobs_do_not_share_full_slot():
    first_h, second_h = select_begin_times_h(build_signal([9, 1, 1, 1, 9, 9, 2, 2, 2, 2]), job_count=4)[::3]
    assert (first_h, second_h >= 6) == (1, True)


def test_soft_limit_outweighs_lower_price():
    soft_limit_w = np.array([[0.0] * 4 + [np.inf] * 44])
    signal = build_signal([1, 1, 1, 1, 2, 2, 2, 2], soft_limit_w=soft_limit_w, excess_cost=100.0)
    assert select_begin_times_h(signal) == [4]


def test_foreign_begin_time_is_unchanged():
    assert select_begin_times_h(build_signal([9, 1, 1, 1]), max_begin_s=0.0) == []


def simulate_random_jobs(seed, max_delay_s, changed_from_s=np.inf):
    """Return the outcome and the begin times, with prices that are inverted from `changed_from_s` on."""
    generator, times_s = np.random.default_rng(seed), HOUR_S * np.arange(8 * 24)
    runtime_s = generator.uniform(60, 7200, 80)
    jobs = Jobs(np.sort(generator.uniform(0, 4 * DAY_S, 80)), runtime_s, 2 * runtime_s, generator.integers(1, 9, 80))
    scenario = Scenario([NodeType(8, idle_w=20)], [Levels([200], [200], [1])], jobs, StepPower.constant())
    prices = np.sin(times_s / DAY_S * 2 * np.pi) + generator.normal(1, 0.5, len(times_s))
    price = StepPower(times_s, np.where(times_s < changed_from_s, prices, -prices))
    known_until_s = DAY_S * ((times_s + 11 * HOUR_S) // DAY_S + 1)
    signal = CostSignal(times_s, HOUR_S, forecast_costs(price, times_s, known_until_s, HOUR_S, 72))
    return simulate_deferral(scenario, signal, ControlSettings(interval_s=10, max_delay_s=max_delay_s))


@pytest.mark.parametrize("max_delay_s", [0, 7, 5000, 12 * HOUR_S, 40 * HOUR_S])
@pytest.mark.parametrize("seed", range(4))
def test_no_job_is_held_beyond_max_delay(seed, max_delay_s):
    outcome, begin_s = simulate_random_jobs(seed, max_delay_s)
    assert outcome.ran.all()
    assert ((outcome.submit_s <= begin_s) & (begin_s <= outcome.submit_s + max_delay_s)).all()
    assert (outcome.start_s >= begin_s).all()
    assert (begin_s - outcome.submit_s).max() >= max_delay_s / 4


def test_unpublished_prices_change_no_earlier_start():
    original_s, changed_s = (simulate_random_jobs(0, DAY_S, time_s).outcome.start_s for time_s in (np.inf, 3 * DAY_S))
    is_early = np.minimum(original_s, changed_s) < 2 * DAY_S + 13 * HOUR_S
    assert is_early.any()
    assert original_s[is_early].tolist() == changed_s[is_early].tolist()
    assert original_s.tolist() != changed_s.tolist()
