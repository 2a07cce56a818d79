"""The pool simulator against hand calculations, queueing theory and an independent model."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from fleet_reference import replay_commands

from simcore.arrivals import Workload, synthetic_counts
from simcore.fleet.control import Commands, Observation
from simcore.fleet.outcome import compute_late_fraction
from simcore.fleet.pool import Pool
from simcore.fleet.simulation import presample_arrivals, simulate_pool
from simcore.hardware import ServerType, SleepState
from simcore.jobs import Job, Role

OFF_STATE = SleepState(name="off", power_w=10, enter_s=30, wake_s=180)
SERVER = ServerType(cores=2, idle_w=100, peak_w=300, sleep=(OFF_STATE,))


def build_pool(server_count=2, run_s=10.0, server=SERVER, **job_options):
    return Pool(servers=(server,) * server_count, job=Job(roles={"web": Role(run_s=run_s)}, **job_options))


def build_workload(arrivals_s, end_s=1000.0):
    return Workload(np.array([[len(arrivals_s)]]), end_s, times_s=[np.array(arrivals_s, float)])


def test_energy_by_state_matches_hand_calculation():
    # Server 1 boots from 100 to 280 s, runs a task from 495 to 505 s, drains from 500 s and is off from 535 s.
    commands = Commands([0, 100, 500], [1, 2, 1])
    outcome = simulate_pool(build_pool(), build_workload([495] * 3), commands, 0, meter=True)
    assert outcome.state_energy_j == pytest.approx(
        {"busy": 3000, "idle": 122_500, "booting": 18_000, "shutting down": 3000, "off": 5650}
    )
    assert outcome.power.times_s.tolist() == [0, 100, 495, 505, 535, 1000]
    assert outcome.power.watts.tolist() == [110, 200, 500, 200, 110, 0]
    assert (outcome.mean_powered_servers, outcome.mean_busy_servers) == pytest.approx((1.435, 0.015))
    assert outcome.boot_count == 1


@pytest.mark.parametrize(
    ("times_s", "servers", "expected_ready_s", "expected_powered_s"),
    [
        pytest.param([0, 100, 150], [1, 2, 1], 0, 80, id="cancelled boot"),
        pytest.param([0, 100, 110], [2, 1, 2], 100 + 690, 1000, id="boot after shutdown completes"),
        pytest.param([0, 100, 110, 120], [2, 1, 2, 1], 100, 130, id="cancelled restart"),
    ],
)
def test_command_during_transition(times_s, servers, expected_ready_s, expected_powered_s):
    outcome = simulate_pool(build_pool(), build_workload([]), Commands(times_s, servers), 0)
    assert outcome.ready_servers.mean() * 1000 - 1000 == pytest.approx(expected_ready_s)
    assert outcome.mean_powered_servers * 1000 - 1000 == pytest.approx(expected_powered_s)


def test_draining_server_resumes_without_boot():
    outcome = simulate_pool(build_pool(), build_workload([0] * 4), Commands([0, 2, 4], [2, 1, 2]), 0)
    assert (outcome.boot_count, outcome.ready_servers.mean()) == (0, pytest.approx(1.998))


def test_server_without_sleep_state_is_always_powered_and_ready_immediately():
    pool = build_pool(server=ServerType(cores=1, idle_w=100, peak_w=300))
    outcome = simulate_pool(pool, build_workload([50, 50]), Commands([0, 52], [1, 2]), 0)
    assert outcome.latencies.total_s == pytest.approx(10 + 12)
    assert (outcome.energy_j, outcome.mean_powered_servers) == pytest.approx((204_000, 2))


def test_jobs_queued_at_the_end_are_counted():
    outcome = simulate_pool(build_pool(1), build_workload([0] * 100, end_s=20), Commands.constant(1), 0)
    assert (outcome.jobs, outcome.missed) == (100, 80)
    assert outcome.latencies.mean_s == pytest.approx(255)
    assert compute_late_fraction(outcome.latencies, 250) == 0.5
    assert outcome.energy_j == pytest.approx(20 * 300)


def test_commands_are_clipped_to_the_pool_bounds():
    pool = build_pool(4).model_copy(update={"min_servers": 2})
    outcome = simulate_pool(pool, build_workload([]), Commands([0, 5, 9], [0, 1, 7]), 0)
    assert (outcome.commands.times_s.tolist(), outcome.commands.servers.tolist()) == ([0, 9], [2, 4])


@pytest.mark.parametrize(("cores", "expected_latency_s"), [(4, 8.0), (2, 10.0), (1, 12.0)])
def test_task_graph_latency_matches_hand_calculation(cores, expected_latency_s):
    roles = {
        "split": Role(run_s=1),
        "map": Role(run_s=2, copies=3, input_bytes={"split": 125e6}),
        "merge": Role(run_s=2, input_bytes={"map": 250e6, "split": 0}),
    }
    pool = Pool(servers=(ServerType(cores=cores, idle_w=0, peak_w=cores),), job=Job(roles=roles, deadline_factor=1.3))
    outcome = simulate_pool(pool, build_workload([5, 100, 999]), Commands.constant(1), 0)
    assert (pool.min_latency_s, pool.work_s) == (8, 9)
    assert outcome.latencies.mean_s == pytest.approx(expected_latency_s)
    assert outcome.missed == (3 if cores == 1 else 0)
    assert outcome.energy_j == pytest.approx(9 + 9 + 1)


def test_overloaded_task_graph_completes_at_the_pool_capacity():
    roles = {"web": Role(run_s=0.5), "database": Role(run_s=0.25, copies=2, input_bytes={"web": 0})}
    pool = Pool(servers=(SERVER,), job=Job(roles=roles))
    outcome = simulate_pool(pool, Workload(np.array([[100_000]]), 1.0), Commands.constant(1), 0)
    assert outcome.jobs == 100_000
    assert outcome.p99_s == pytest.approx(99_000 / pool.capacity_per_s(1), rel=2e-3)


def test_mean_latency_matches_erlang_c():
    core_count, load = 6, 4.5
    queued_term = load**core_count / math.factorial(core_count) / (1 - load / core_count)
    wait_probability = queued_term / (queued_term + sum(load**k / math.factorial(k) for k in range(core_count)))
    workload = Workload(synthetic_counts(load, 3000, 100.0, 1)[None], 100.0, warm_up=2)
    outcome = simulate_pool(build_pool(3, 1.0, exponential=True), workload, Commands.constant(3), 1)
    assert outcome.latencies.mean_s == pytest.approx(1 + wait_probability / (core_count - load), rel=0.01)
    assert outcome.mean_busy_servers == pytest.approx(load / 2, rel=0.01)


@pytest.mark.parametrize("seed", range(20))
def test_random_commands_agree_with_the_reference_model(seed):
    rng = np.random.default_rng(seed)
    sleep = (SleepState(name="off", power_w=5, enter_s=rng.uniform(0, 10), wake_s=rng.uniform(0, 20)),)
    servers = tuple(
        ServerType(
            cores=rng.integers(1, 6),
            idle_w=rng.uniform(50, 100),
            peak_w=rng.uniform(100, 400),
            speed=rng.uniform(0.5, 2),
            sleep=sleep if rng.random() < 0.8 else (),
        )
        for _ in range(5)
    )
    pool = Pool(servers=servers, job=Job(roles={"web": Role(run_s=3)}, jitter=0.5, exponential=seed % 2 == 1))
    counts = rng.poisson(rng.uniform(0.1, 0.7) * 10 * pool.capacity_per_s(5), (1, 40))
    workload = Workload(counts, 10.0, warm_up=4)
    commands = Commands(np.sort(rng.uniform(-50, 370, 60)), rng.integers(1, 6, 60))
    outcome = simulate_pool(pool, workload, commands, seed, meter=True)
    arrivals_s = presample_arrivals(workload, seed).times_s[0]
    energy_j, latencies_s = replay_commands(pool, arrivals_s, commands, workload.start_s, workload.end_s, seed)
    assert outcome.energy_j == pytest.approx(energy_j, rel=1e-9)
    assert outcome.power.integrate_energy_j(workload.end_s) == pytest.approx(energy_j, rel=1e-7)
    assert outcome.jobs == len(latencies_s)
    assert outcome.latencies.total_s == pytest.approx(sum(latencies_s), rel=1e-9)
    assert outcome.p99_s == pytest.approx(np.quantile(latencies_s, 0.99, method="inverted_cdf"), rel=1e-3)
    assert compute_late_fraction(outcome.latencies, 5) == pytest.approx(np.mean(np.array(latencies_s) > 5), abs=4e-3)


@pytest.mark.parametrize("phase_in", [False, True])
def test_results_are_equal_across_threads_and_with_presampled_arrivals(phase_in):
    pool, commands = build_pool(3, 0.02, jitter=0.3), Commands([0, 100], [2, 3])
    workload = Workload(np.full((1, 100), 1000), 10.0, warm_up=5, phase_in=phase_in)
    with ThreadPoolExecutor(4) as executor:
        workloads = [workload, presample_arrivals(workload, 3)] * 2
        outcomes = list(executor.map(lambda arrivals: simulate_pool(pool, arrivals, commands, 3), workloads))
    assert len({(outcome.energy_j, outcome.latencies.total_s) for outcome in outcomes}) == 1


def test_controller_observes_only_ready_servers():
    class RecordingController:
        interval_s, initial_servers = 100.0, 1

        def decide(self, now_s, observation):
            observations[now_s] = observation
            return 2

    observations = {}
    simulate_pool(build_pool(run_s=150), build_workload([50, 290, 290], 400), RecordingController(), 0)
    assert observations == {
        100: Observation(1, 1, 0.25),
        200: Observation(2, 1, 0.5),
        300: Observation(2, 2, pytest.approx(0.05)),
    }


@pytest.mark.parametrize(
    ("times_s", "servers", "message"),
    [([], [], "non-empty"), ([0, 0], [1, 1], "increase strictly"), ([0], [1.5], "integers"), ([0], [-1], "integers")],
)
def test_invalid_commands_are_rejected(times_s, servers, message):
    with pytest.raises(ValueError, match=message):
        Commands(times_s, servers)


def test_invalid_pool_and_workload_are_rejected():
    with pytest.raises(ValueError, match="min_servers must be at most"):
        Pool(servers=(SERVER,), job=build_pool().job, min_servers=2)
    workload = replace(build_workload([]), counts=np.zeros((2, 1), int), times_s=())
    with pytest.raises(ValueError, match="one service"):
        simulate_pool(build_pool(), workload, Commands.constant(1), 0)
