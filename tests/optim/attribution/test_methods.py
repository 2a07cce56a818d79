from dataclasses import replace
from typing import get_args

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from optim.attribution import CpuTime, Meter, Method, Problem, Processes, attribute, windows
from optim.attribution.accumulator import TIED_WITH_STATIC
from optim.attribution.ranges import NOT_TIED


def make_synthetic_problem(seed, process_count=25, reading_count=600, noise_w=0.5, has_idle_readings=True):
    """Make a problem with constant-power processes and 50 W of static power. Also return each true energy in joules."""
    rng = np.random.default_rng(seed)
    lifetime_s, watts = rng.uniform(20, 150, process_count), rng.uniform(4, 20, process_count)
    start_s = (
        rng.uniform(25, reading_count - 25 - lifetime_s)
        if has_idle_readings
        else np.linspace(-15, reading_count - 10, process_count)
    )
    times = np.arange(reading_count)[:, None]
    alive = (np.minimum(start_s + lifetime_s, times + 1) - np.maximum(start_s, times)).clip(0)
    meter = Meter.from_readings(times[:, 0], 50 + alive @ watts + rng.normal(0, noise_w, reading_count))
    return Problem(meter, Processes(range(process_count), start_s, start_s + lifetime_s)), watts * alive.sum(axis=0)


def compute_relative_error(result, expected_j):
    return abs(result.processes.energy_j - expected_j).sum() / expected_j.sum()


# a draws 10 W for 4 s on one core, and b 30 W for 4 s on two; they overlap for 2 s.
SMALL_PROBLEM = Problem(
    Meter.from_readings(range(8), [5, 15, 15, 45, 45, 35, 35, 5]),
    Processes(["a", "b"], [1, 3], [5, 7]),
    CpuTime([0, 1], [1, 3], [5, 7], [4, 8]),
    static_w=5,
    lag_s=0,
)


@pytest.mark.parametrize(
    ("method", "energy_j"),
    [
        ("bayes", [40, 120]),
        ("regression", [40, 120]),
        ("frontier", [40, 120]),
        ("catalogue", [40, 120]),
        ("equal-share", [60, 100]),
        ("cpu-share", [20 + 80 / 3, 60 + 160 / 3]),
    ],
)
def test_method_matches_manual_calculation(method, energy_j):
    assert attribute(SMALL_PROBLEM, method).processes.energy_j == pytest.approx(energy_j, rel=2e-3)


def test_catalogue_is_applied_and_missing_programs_are_listed():
    result = attribute(SMALL_PROBLEM, "catalogue", {"a": 7.0})
    assert result.processes.energy_j.tolist() == [28, 0]
    assert (result.uncatalogued, result.balance.unattributed_j) == (["b"], 132)


def test_balance_matches_manual_calculation():
    meter = Meter([0, 1, 2, 10], [1, 2, 4, 11], [8, 13, 30, 10])
    balance = attribute(Problem(meter, Processes(["a"], [2], [6]), None, 10, 0), "equal-share").balance
    assert balance._asdict() == {
        "measured_j": 91,
        "static_j": 48,
        "attributed_j": 40,
        "unattributed_j": 3,
        "clipped_j": 2,
        "gap_s": 6,
    }


@pytest.mark.parametrize("lag_s", [0, 2, -3.5, 17])
def test_static_power_and_lag_are_estimated(lag_s):
    problem, expected_j = make_synthetic_problem(1)
    meter = problem.meter
    result = attribute(replace(problem, meter=Meter(meter.start_s + lag_s, meter.end_s + lag_s, meter.watts)))
    assert result.lag_s == pytest.approx(lag_s, abs=0.13)
    assert result.static.watts == pytest.approx(50, abs=0.3)
    assert compute_relative_error(result, expected_j) < 0.02


def test_static_power_is_estimated_without_idle_readings():
    problem, expected_j = make_synthetic_problem(2, process_count=40, has_idle_readings=False)
    result = attribute(problem)
    assert result.static.source == "regression"
    assert abs(result.static.watts - 50) < 3 * result.static.sd_w < 15
    assert np.mean((result.processes.low_j <= expected_j) & (expected_j <= result.processes.high_j)) > 0.7


def test_intervals_have_90_percent_coverage():
    is_covered = []
    for seed in range(8):
        problem, expected_j = make_synthetic_problem(seed, noise_w=1)
        energies = attribute(replace(problem, static_w=50, lag_s=0)).processes
        is_covered += list((energies.low_j <= expected_j) & (expected_j <= energies.high_j))
    assert 0.82 < np.mean(is_covered) < 0.98


def test_collinear_processes_are_tied_with_full_intervals():
    times = np.arange(100)
    watts = 20 + 30 * ((times >= 10) & (times < 60)) + 8 * ((times >= 40) & (times < 90))
    processes = Processes(["a", "b", "c"], [10, 10, 40], [60, 60, 90])
    energies = attribute(Problem(Meter.from_readings(times, watts), processes)).processes
    assert energies.tied_with.tolist() == [1, 0, NOT_TIED]
    assert energies.low_j == pytest.approx([0, 0, 400], abs=5)
    assert (energies.high_j[:2] >= 1499).all()
    assert energies.high_j[2] == pytest.approx(400, abs=5)


def test_cpu_time_separates_processes_with_equal_lifetimes():
    cores = np.random.default_rng(0).uniform(0, 2, (2, 100))
    times = np.arange(100)
    cpu = CpuTime(np.repeat([0, 1], 100), np.tile(times, 2), np.tile(times + 1, 2), cores.ravel())
    meter = Meter.from_readings(times, 20 + [5, 12] @ cores)
    result = attribute(Problem(meter, Processes(["a", "b"], [0, 0], [100, 100]), cpu))
    assert result.processes.energy_j == pytest.approx([5, 12] * cores.sum(axis=1), rel=0.01)
    assert (result.processes.tied_with == NOT_TIED).all()


def test_process_without_cpu_time_receives_energy():
    times = np.arange(200)
    cores = np.random.default_rng(0).uniform(1, 2, 120)
    watts = 50.0 + 200 * ((times >= 80) & (times < 180))
    watts[20:140] += 10 * cores
    cpu = CpuTime([0] * 120, times[20:140], times[21:141], cores)
    result = attribute(Problem(Meter.from_readings(times, watts), Processes(["cpu", "gpu"], [20, 80], [140, 180]), cpu))
    assert result.processes.energy_j == pytest.approx([10 * cores.sum(), 20_000], rel=0.02)


def test_always_alive_process_is_tied_with_static_power():
    watts = np.r_[[60.0] * 20, [80.0] * 20, [60.0] * 20]
    processes = Processes(["daemon", "job"], [-100, 20], [200, 40])
    energies = attribute(Problem(Meter.from_readings(range(60), watts), processes)).processes
    assert (energies.tied_with[0], energies.low_j[0]) == (TIED_WITH_STATIC, 0)
    assert energies.high_j[0] >= 3590
    assert energies.energy_j[1] == pytest.approx(400, rel=0.02)


def test_merging_and_windowing_are_reported_and_conserve_energy(monkeypatch):
    problem, expected_j = make_synthetic_problem(3, process_count=60, reading_count=2000)
    monkeypatch.setattr(windows, "_WINDOW_CELLS", 1500)
    monkeypatch.setattr(windows, "_WINDOW_PROCESSES", 20)
    result = attribute(replace(problem, lag_s=0))
    assert result.merge_factor > 1
    assert result.window_count > 1
    assert result.balance.measured_j == pytest.approx(problem.meter.watts.sum())
    assert compute_relative_error(result, expected_j) < 0.04


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("seed", range(48))
def test_edge_case_traces_satisfy_energy_invariants(seed):
    rng = np.random.default_rng(seed)
    reading_count, process_count, method = rng.choice([2, 3, 9, 120]), rng.integers(1, 6), get_args(Method)[seed % 6]
    times = np.cumsum(rng.choice([0.3, 1, 1, 1, 40], reading_count))
    watts = [
        np.zeros(reading_count),
        np.full(reading_count, 7.0),
        rng.exponential(10.0 ** rng.integers(-3, 7), reading_count),
    ]
    meter = Meter.from_readings(times, watts[min(rng.integers(5), 2)])
    start_s = np.r_[times[0], rng.uniform(times[0] - 5, times[-1] + 5, process_count - 1)]
    end_s = start_s + np.r_[0.2, np.zeros(process_count - 1)] + rng.choice([0, 0.01, 5, 1000], process_count)
    cpu = CpuTime(range(process_count), start_s, end_s + 1e-3, rng.choice([0, 1, 50], process_count))
    with_cpu = method == "cpu-share" or rng.random() < 0.5
    result = attribute(
        Problem(meter, Processes(rng.choice(["a", "b"], process_count), start_s, end_s), cpu if with_cpu else None),
        method,
    )
    energies, balance = result.processes, result.balance
    assert (
        (energies.low_j >= 0) & (energies.low_j <= energies.energy_j) & (energies.energy_j <= energies.high_j)
    ).all()
    assert np.isfinite(energies.high_j).all()
    assert result.program_w.T @ meter.seconds == pytest.approx(result.programs.energy_j)
    assert result.programs.energy_j.sum() == pytest.approx(balance.attributed_j)
    if method not in ("regression", "catalogue"):
        assert balance.unattributed_j >= -1e-6 * (1 + balance.measured_j)


@pytest.mark.parametrize(
    "make_invalid_call",
    [
        lambda: Meter([0, 0.5], [1, 2], [1, 1]),
        lambda: Meter([0], [1], [np.nan]),
        lambda: Meter.from_readings([1, 0], [1, 1]),
        lambda: Processes(["a"], [2], [1]),
        lambda: replace(SMALL_PROBLEM, cpu=CpuTime([2], [0], [1], [1])),
        lambda: replace(SMALL_PROBLEM, lag_s=100),
        lambda: attribute(SMALL_PROBLEM, "unknown"),
        lambda: attribute(replace(SMALL_PROBLEM, processes=Processes(["a"] * 3001, [0] * 3001, [1] * 3001))),
    ],
)
def test_invalid_problem_raises_value_error(make_invalid_call):
    with pytest.raises(ValueError, match=r"meter|process|method|finite"):
        make_invalid_call()


def test_attribution_limits_blas_to_one_thread():
    pools = []
    problem = Problem(Meter.from_readings(range(4), [5, 15, 15, 5]), Processes(["a"], [1], [3]), static_w=5, lag_s=0)
    with threadpool_limits(2):  # conftest.py sets the default to 1
        attribute(problem, progress=lambda *_: pools.extend(threadpool_info()))
    assert {pool["num_threads"] for pool in pools if pool["user_api"] == "blas"} == {1}
