"""The autoscaler against the Kubernetes documentation, and its tuning against a grid search."""

import numpy as np
import pytest

from optim.fleet.autoscaler import Autoscaler, AutoscalerSettings, recommend_servers, simulate_autoscaler
from optim.fleet.autoscaler_tuning import sweep_autoscaler
from simcore.arrivals import Workload
from simcore.fleet.control import Observation
from simcore.fleet.pool import Pool
from simcore.fleet.simulation import simulate_pool
from simcore.hardware import ServerType, SleepState
from simcore.jobs import Job, Role

SERVER = ServerType(
    cores=8, idle_w=100, peak_w=300, sleep=(SleepState(name="off", power_w=10, enter_s=30, wake_s=180),)
)
POOL = Pool(servers=(SERVER,) * 20, job=Job(roles={"web": Role(run_s=1)}, jitter=0.2))


@pytest.fixture(scope="module")
def workload():
    rates_per_s = 40 + 25 * np.sin(np.arange(40) / 5)
    return Workload(np.random.default_rng(0).poisson(60 * rates_per_s)[None], 60.0, warm_up=5)


@pytest.mark.parametrize(
    ("observation", "expected_count"),
    [
        pytest.param((10, 10, 1.0), 20, id="twice the target doubles"),
        pytest.param((10, 10, 0.25), 5, id="half the target halves"),
        pytest.param((10, 10, 0.55), 10, id="upper tolerance"),
        pytest.param((10, 10, 0.45), 10, id="lower tolerance"),
        pytest.param((10, 10, 0.56), 12, id="ceiling"),
        pytest.param((12, 10, 0.8), 16, id="unready servers count as idle"),
        pytest.param((15, 10, 0.8), 15, id="unready servers bring the ratio within tolerance"),
        pytest.param((20, 10, 0.8), 20, id="unready servers do not reverse a scale-up"),
        pytest.param((20, 10, 0.25), 5, id="scale-down ignores unready servers"),
        pytest.param((3, 0, 0.0), 3, id="no metrics"),
    ],
)
def test_recommendation_follows_the_hpa_algorithm(observation, expected_count):
    assert recommend_servers(AutoscalerSettings(target_utilization=0.5), Observation(*observation)) == expected_count


def test_scale_up_is_limited_to_four_servers_or_doubling():
    autoscaler, counts = Autoscaler(AutoscalerSettings(target_utilization=0.1), 1), [1]
    for tick in range(3):
        counts.append(autoscaler.decide(15.0 * tick, Observation(counts[-1], counts[-1], 1.0)))
    assert counts == [1, 5, 10, 20]


def test_scale_down_uses_the_highest_recommendation_in_the_window():
    autoscaler, count, changes = Autoscaler(AutoscalerSettings(target_utilization=0.5), 10), 10, {}
    for now_s in range(0, 900, 15):
        busy_servers = 3 if now_s == 150 else 1
        next_count = autoscaler.decide(now_s, Observation(count, count, busy_servers / count))
        if next_count != count:
            changes[now_s] = count = next_count
    assert changes == {300: 6, 450: 2}


def test_saturated_utilization_limits_each_scale_up_until_servers_boot():
    workload = Workload(np.array([[600] * 5 + [9000] * 10]), 60.0, warm_up=5)
    commands = simulate_autoscaler(POOL, workload, AutoscalerSettings(), 0).commands
    assert commands.servers[:4].tolist() == [2, 3, 5, 8]  # ceil(ready / 0.7)
    assert commands.times_s[1:4].tolist() == [15, 210, 405]


def test_replaying_the_commands_reproduces_the_outcome(workload):
    outcome = simulate_autoscaler(POOL, workload, AutoscalerSettings(), 0)
    replay = simulate_pool(POOL, workload, outcome.commands, 0)
    assert len(outcome.commands.servers) > 5
    assert (replay.energy_j, replay.latencies.total_s) == pytest.approx((outcome.energy_j, outcome.latencies.total_s))


def test_sweep_is_within_one_percent_of_a_grid_search(workload):
    sweep = sweep_autoscaler(POOL, workload, 1.44, 0)
    grid = [
        simulate_autoscaler(
            POOL, workload, AutoscalerSettings(target_utilization=target, scale_down_delay_s=delay_s), 0
        )
        for target in np.arange(0.3, 0.9, 0.04)
        for delay_s in (0, 120, 300, 600)
    ]
    assert sweep.best.p99_s <= 1.44
    assert sweep.best.energy_j <= 1.01 * min(outcome.energy_j for outcome in grid if outcome.p99_s <= 1.44)
    assert AutoscalerSettings() in [point.settings for point in sweep.points]
    assert sweep.best in sweep.frontier
    assert (np.diff([point.p99_s for point in sweep.frontier]) < 0).all()


def test_sweep_selects_the_lowest_p99_if_the_objective_is_infeasible(workload):
    sweep = sweep_autoscaler(POOL, workload, 0.5, 0)
    assert sweep.best.p99_s == min(point.p99_s for point in sweep.points) == pytest.approx(1.196, rel=2e-3)
