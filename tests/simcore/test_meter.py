"""Tests of the exact power steps of both engines, against hand calculations and the ledger's own energy."""

import numpy as np
import pytest
from service_systems import build_poisson_workload, build_simulation, build_system, build_timed_workload

from flows.settings import profile
from optim.ddc import Outlook, Planner
from optim.placement.policies.catalogue import PolicySettings
from optim.placement.policies.custom import create_user_policy
from simcore.arrivals import Workload
from simcore.ddc.center import Center
from simcore.ddc.profile import Profile
from simcore.hardware import Timers
from simcore.jobs import Job
from simcore.meter import MAX_STEPS, build_metered_power
from simcore.services.layout import compute_max_power_w
from simcore.services.simulation import Simulation


def record_simulation(simulation, window_s=0.0):
    simulation.record_power(window_s)
    return simulation.run_to_completion()


def test_single_task_matches_hand_calculation():
    """The server and its path to the core wake from 1 s to 2 s. It runs until 2.5 s, and then enters G1 and G2."""
    system, timers = build_system(Job(roles={"task": {"run_s": 0.5}})), Timers(server_s=(0, 0, 0), card_s=(0,) * 4)
    timers = timers.model_copy(update={"port_s": 0.0})
    policy = create_user_policy(lambda job, view: [0], system, PolicySettings(timers), 0)
    power = record_simulation(Simulation(system, build_timed_workload(1.0, end_s=10), timers, policy)).power
    assert power.times_s == pytest.approx([0, 1, 2, 2.5, 2.50011, 3.00011, 10], abs=1e-9)
    chassis_w = 3 * (211.5 - 45)
    waking_w = chassis_w + 170 + 310 + 212.5 + 387.5 + 255 + 465 - 24 * (1.2027 + 1.5033 + 1.804) - 3 * 7
    standby_w = chassis_w + 45 + 56.25 + 67.5 - 3 * 7
    expected_w = [0, 257 + waking_w, 257 + 3.85 + standby_w, 257, 22, 0]
    assert power.watts[:-1] - system.cluster.floor_w == pytest.approx(expected_w, abs=1e-5)


@pytest.mark.parametrize("name", ["plan", "cns", "random-sp"])
@pytest.mark.parametrize("hold_off_s", [0, 0.1])
def test_steps_integrate_to_ledger_energy_in_every_sample(name, hold_off_s):
    timers = Timers(
        server_s=(0, 0.2, 1), card_s=(0, 0.01, 0, 1), port_s=0.01, card_hold_off_s=hold_off_s, wake_above_flows=3
    )
    system, workload = build_system(), build_poisson_workload(12, 300, warm_up=5)
    outcome = record_simulation(build_simulation(system, workload, name, PolicySettings(timers)))
    assert np.diff(outcome.power.integrate_energy_j(outcome.edges_s)) == pytest.approx(
        outcome.server_w + outcome.network_w, rel=1e-8
    )
    assert outcome.power.integrate_energy_j(300) == pytest.approx(outcome.window_energy_j, rel=1e-9)
    assert (outcome.server_w + outcome.network_w).max() < outcome.power.watts.max()
    assert outcome.power.watts.max() <= compute_max_power_w(system.cluster)
    unmetered = build_simulation(system, workload, name, PolicySettings(timers)).run_to_completion()
    assert (unmetered.power, unmetered.latencies.total_s) == (None, outcome.latencies.total_s)


def test_bins_keep_maximum_peak_time_and_energy():
    simulation = build_simulation(build_system(), build_poisson_workload(30, 600), "plan")
    exact, meter = record_simulation(simulation).power, simulation.engine["ledger"]["meter"]
    meter["step_count"] = MAX_STEPS + 1
    binned, edges_s = build_metered_power(meter), np.arange(meter["bin_count"] + 1) * meter["bin_s"]
    assert binned.integrate_energy_j(edges_s) == pytest.approx(exact.integrate_energy_j(edges_s), rel=1e-9)
    maxima = []
    for power in (exact, binned):
        times_s = np.union1d(power.times_s, edges_s)
        maxima.append(np.maximum.reduceat(power.sample_watts(times_s), np.searchsorted(times_s, edges_s)))
    assert maxima[1] == pytest.approx(maxima[0], abs=1e-5)
    assert binned.sample_watts(exact.times_s[exact.watts.argmax()]) == pytest.approx(exact.watts.max(), abs=1e-5)


@pytest.mark.parametrize(("window_s", "bin_s"), [(0, 1 / 16), (900, 1 / 16), (2, 1 / 64)])
def test_step_count_is_bounded(window_s, bin_s):
    simulation = build_simulation(build_system(), build_poisson_workload(40, 3000), "plan")
    outcome, meter = record_simulation(simulation, window_s), simulation.engine["ledger"]["meter"]
    assert (meter["step_count"], meter["bin_s"]) == (MAX_STEPS + 1, bin_s)
    assert len(outcome.power.times_s) <= 3 * 3000 / bin_s + 1
    assert outcome.power.integrate_energy_j(3000) == pytest.approx(outcome.window_energy_j, rel=1e-9)


def test_ddc_steps_integrate_to_each_second_and_exceed_its_mean():
    center = Center(Profile(**profile("edge-torus")))
    workload, outlook = Workload(np.full((3, 40), 30), 1.0, 10), Outlook.steady([30] * 3)
    outcome = Planner(center, time_limit_s=0).replay("plan", workload, outlook, meter_window_s=0).outcome
    mean_w = outcome.compute_w + outcome.memory_w + center.switches_w
    assert np.diff(outcome.power.integrate_energy_j(np.arange(31))) == pytest.approx(mean_w, rel=1e-9)
    assert outcome.power.watts.max() > mean_w.max() + 15  # one busy worker
