"""The parts of the fit that bound its time when many processes are alive at once."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import sparse

from optim.attribution import Meter, Problem, Processes, calibration, windows
from optim.attribution.linear import BLOCK_ROWS, DesignMatrix
from optim.attribution.pooling import pool_processes
from optim.attribution.posterior import Observations, compute_posterior


def make_problem(start_s, end_s, reading_count, lag_s=0.0):
    """Make a synthetic problem of three programs of 4, 8 and 12 W, with 50 W of static power."""
    program, times_s = np.arange(len(start_s)) % 3, np.arange(reading_count)[:, None]
    alive = (np.minimum(end_s, times_s + 1) - np.maximum(start_s, times_s)).clip(0)
    watts = 50 + alive @ (4.0 + 4 * program) + np.random.default_rng(0).normal(0, 0.5, reading_count)
    return Problem(Meter.from_readings(times_s[:, 0] + lag_s, watts), Processes(program, start_s, end_s))


@pytest.mark.parametrize(("row_count", "column_count"), [(430, 140), (50, 140), (1, 20)])
@pytest.mark.parametrize("extra_count", [0, 7])
def test_posterior_matches_dense_inverse(row_count, column_count, extra_count):
    rng, total_count = np.random.default_rng(0), row_count + extra_count
    dense = rng.normal(size=(total_count, column_count)) * (rng.random((total_count, column_count)) < 0.1)
    dense[:200, 5:9] = 0  # the chunks have different columns
    observed, noise, prior = (
        rng.normal(size=total_count),
        rng.uniform(1, 3, total_count),
        rng.uniform(1, 9, column_count),
    )
    covariance = np.linalg.inv(dense.T / noise @ dense + np.diag(1 / prior))
    design, matrix = DesignMatrix(sparse.csr_array(dense[:row_count])), dense[:row_count]
    extra = Observations(sparse.csr_array(dense[row_count:]), observed[row_count:], noise[row_count:])
    posterior = compute_posterior(design, observed[:row_count], noise[:row_count], prior, extra)
    rows = rng.normal(size=(3, column_count))
    assert posterior.mean == pytest.approx(covariance @ dense.T @ (observed / noise))
    assert posterior.variances == pytest.approx(covariance.diagonal())
    assert posterior.multiply_covariance(rows[0]) == pytest.approx(covariance @ rows[0])
    assert posterior.compute_row_variances(rows) == pytest.approx((rows @ covariance @ rows.T).diagonal())
    expected = np.pad(matrix @ covariance @ matrix.T, (0, -row_count % BLOCK_ROWS))
    for start, block in zip(range(0, row_count, BLOCK_ROWS), posterior.compute_block_covariances(), strict=True):
        span = slice(start, start + BLOCK_ROWS)
        assert (block + block.T) / 2 == pytest.approx(expected[span, span], abs=1e-9)
    assert design.compute_cross_product(sparse.csr_array(matrix[:, :12])) == pytest.approx(matrix[:, :12].T @ matrix)


def test_pooling_preserves_load_and_keeps_distinct_lifetimes():
    problem = make_problem(np.r_[np.zeros(36), 3, 5], np.r_[np.full(36, 20), 9, 20], 20)
    window = windows.build_window(problem, slice(0, 20))
    pooled = pool_processes(window, 9)
    assert sorted(pooled.sum_by_process(pooled.load)) == [6, 15, *[80] * 9]
    assert pooled.sum_by_reading(pooled.load) == pytest.approx(window.sum_by_reading(window.load))
    assert pooled.sum_by_program(pooled.load) == pytest.approx(window.sum_by_program(window.load))
    assert pool_processes(window, 20) is window


def test_lag_is_estimated_from_pooled_processes(monkeypatch):
    monkeypatch.setattr(calibration, "_LAG_PROCESSES", 20)
    start_s, end_s = np.sort(np.random.default_rng(1).uniform(0, 600, (2, 60)), axis=0)
    problem = make_problem(np.r_[start_s, np.full(90, -50)], np.r_[end_s, np.full(90, 700)], 600, lag_s=2.5)
    assert calibration.estimate_lag_s(problem) == pytest.approx(2.5, abs=0.13)


def test_windows_are_joined_only_if_they_share_most_processes(monkeypatch):
    monkeypatch.setattr(windows, "_WINDOW_PROCESSES", 10)
    start_s = np.arange(1.0, 61.0)
    overlapping = make_problem(start_s, start_s + 100, 200)
    sequential = replace(overlapping, processes=Processes(["a"] * 60, start_s, start_s + 1))
    assert windows.partition_for_regression(overlapping) == [slice(0, 200)]
    assert len(windows.partition_for_regression(sequential)) >= 6
