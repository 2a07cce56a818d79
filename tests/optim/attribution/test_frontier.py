import numpy as np
import pytest
from scipy.optimize import linprog

from optim import solver
from optim.attribution import Meter, Problem, Processes, attribute, frontier
from optim.attribution.checker import check
from optim.attribution.windows import build_window
from optim.result import ViolationError


def solve_unreduced_lp(watts, starts, ends):
    """Return the optimum of the poster's LP, which has a variable for each process in each reading."""
    cells = [
        (process, reading)
        for process, lifetime in enumerate(zip(starts, ends, strict=True))
        for reading in range(*lifetime)
    ]
    steps = [index for index in range(len(cells) - 1) if cells[index][0] == cells[index + 1][0]]
    times = sorted({reading for _, reading in cells})
    change = np.zeros((len(steps), len(cells)))
    change[range(len(steps)), steps] = -1
    change[range(len(steps)), [index + 1 for index in steps]] = 1
    sums = np.array([[reading == time for _, reading in cells] for time in times])
    rows = np.block([[change, -np.eye(len(steps)), np.eye(len(steps))], [sums, np.zeros((len(times), 2 * len(steps)))]])
    cost = np.r_[np.zeros(len(cells)), np.ones(2 * len(steps))]
    return linprog(cost, A_eq=rows, b_eq=np.r_[np.zeros(len(steps)), watts[times]]).fun


def make_problem(watts, starts, ends, static_w=0.0):
    programs = [f"p{index}" for index in range(len(starts))]
    return Problem(
        Meter.from_readings(np.arange(len(watts)), watts), Processes(programs, starts, ends), None, static_w, 0
    )


@pytest.mark.parametrize("seed", range(90))
def test_reduced_lp_matches_unreduced_optimum_for_any_estimate(seed):
    rng = np.random.default_rng(seed)
    process_count, reading_count = rng.integers(1, 7), rng.integers(2, 36)
    starts = rng.integers(0, reading_count, process_count)
    ends = rng.integers(starts + 1, reading_count + 1)
    watts = [
        rng.integers(0, 12, reading_count),
        5 + abs(np.cumsum(rng.normal(0, 1, reading_count))),
        5 + np.repeat(rng.uniform(0, 30, reading_count), 5)[:reading_count],
    ][seed % 3].astype(float)
    window = build_window(make_problem(watts, starts, ends, 2.0), slice(0, reading_count))
    result = frontier.solve_window(window, rng.exponential(1, len(window.reading)))
    assert result.fallback is None
    assert check(window, result.solution) == pytest.approx(
        solve_unreduced_lp((watts - 2).clip(0), starts, ends), abs=1e-6
    )


def test_piecewise_constant_power_matches_poster_solution():
    result = attribute(make_problem([10, 10, 25, 25, 25, 15, 15], [0, 2], [5, 7]), "frontier")
    assert result.processes.energy_j == pytest.approx([50, 75])
    assert result.lp_results[0].objective == pytest.approx(0)


def test_ties_are_broken_toward_estimate():
    window = build_window(make_problem([10, 14, 10, 12], [0, 0], [4, 4]), slice(0, 4))
    result = frontier.solve_window(window, np.tile([1.0, 3.0], 4))
    assert window.compute_energy_j(result.solution) == pytest.approx([11.5, 34.5])


def test_checker_rejects_infeasible_allocations():
    window = build_window(make_problem([4, 6], [0, 0], [2, 2]), slice(0, 2))
    assert check(window, np.array([1.0, 3, 6, 0])) == 8
    for watts in ([1.0, 3, 6, 1], [-1.0, 5, 6, 0]):
        with pytest.raises(ViolationError):
            check(window, np.array(watts))


def test_oversized_lp_is_solved_in_windows(monkeypatch):
    monkeypatch.setattr(solver, "MAX_VARIABLES", 100)
    starts = np.arange(0, 60, 3)
    watts = np.array([5.0 * ((starts <= reading) & (reading < starts + 7)).sum() for reading in range(64)])
    result = attribute(make_problem(watts, starts, starts + 7), "frontier")
    assert len(result.lp_results) > 1
    assert not any(lp_result.fallback for lp_result in result.lp_results)
    assert result.processes.energy_j == pytest.approx(35)


def test_zero_time_limit_falls_back_to_regression():
    result = attribute(make_problem([10, 11, 25, 24, 25, 15, 15], [0, 2], [5, 7]), "frontier", time_limit_s=0)
    assert result.lp_results[0].method == "regression"
    assert "no time" in result.lp_results[0].fallback
    assert result.balance.attributed_j == pytest.approx(125)
