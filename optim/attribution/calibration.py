"""Estimation of the meter's lag and of static power."""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from optim.attribution.bayes import ITERATION_COUNT, WindowFit, fit_window
from optim.attribution.noise import estimate_noise_sd_w
from optim.attribution.pooling import pool_processes
from optim.attribution.problem import Problem
from optim.attribution.terms import OFFSET_COLUMN
from optim.attribution.windows import Window, build_window, partition_for_calibration
from simcore.arrays import Floats

MAX_LAG_S = 30.0
_MIN_SEARCH_SAMPLES = 3  # the search radius if `MAX_LAG_S` is fewer readings
_MIN_CORRELATION_Z = 3.0  # of a significant cross-correlation peak, in standard deviations
_LAG_ITERATION_COUNT = 4
_MIN_DEVIANCE_REDUCTION = 20.0  # for a nonzero lag to be accepted
_MIN_IDLE_READINGS = 5
_INTERCEPT_WINDOW_COUNT = 3
# The approximate sizes of the windows. The lag's is fitted about 12 times.
_LAG_PROCESSES, _LAG_CELLS = 200, 200_000
_INTERCEPT_PROCESSES, _INTERCEPT_CELLS = 500, 1_000_000


class StaticPower(NamedTuple):
    """The power of the idle machine.

    Attributes:
        watts: The given or estimated value.
        sd_w: Its standard error, in watts.
        source: "given", "idle readings" or "regression".
    """

    watts: float
    sd_w: float
    source: str


def estimate_lag_s(problem: Problem) -> float:
    """Estimate the meter's delay in seconds, by aligning its power changes with those of the processes.

    The result is 0 unless another lag has a significantly lower deviance.
    """
    problem, step_s = replace(problem, lag_s=0.0, static_w=_compute_floor_w(problem)), problem.meter.step_s
    readings = _select_lag_window(problem)

    @cache
    def compute_deviance(lag_samples: float) -> float:
        if not problem.has_overlap(lag_samples * step_s):
            return np.inf
        window = build_window(replace(problem, lag_s=lag_samples * step_s), readings)
        fit = _fit_with_intercept(problem, pool_processes(window, _LAG_PROCESSES), _LAG_ITERATION_COUNT)
        return fit.noise.compute_deviance(fit.residual_w)

    initial_lag = _estimate_lag_samples(
        build_window(problem, readings), max(_MIN_SEARCH_SAMPLES, round(MAX_LAG_S / step_s))
    )
    best_lag = min(0.0, initial_lag, key=compute_deviance)
    for stride in (2, 1, 0.5, 0.25, 0.125):
        best_lag = min(best_lag, best_lag - stride, best_lag + stride, key=compute_deviance)
    return best_lag * step_s if compute_deviance(0.0) - compute_deviance(best_lag) > _MIN_DEVIANCE_REDUCTION else 0.0


def _select_lag_window(problem: Problem) -> slice:
    """Select the window with the most process starts and ends, and among those the one with the most cells."""
    events, alive_counts = np.sort(np.concatenate(problem.find_reading_spans())), problem.count_alive_processes()
    events = events[(events > 0) & (events < len(alive_counts))]
    return max(
        partition_for_calibration(problem, _LAG_PROCESSES, _LAG_CELLS),
        key=lambda span: (np.ptp(np.searchsorted(events, [span.start, span.stop])), alive_counts[span].sum()),
    )


def _estimate_lag_samples(window: Window, max_lag: int) -> float:
    """Estimate the lag in readings by cross-correlating first differences. It is 0 without a significant peak."""
    load_diff, meter_diff = np.diff(window.sum_by_reading(window.load)), np.diff(window.dynamic_w)
    if not load_diff.any() or not meter_diff.any():
        return 0.0
    # tanh bounds both signals, so that a few large changes do not dominate the correlation.
    load_diff = np.tanh(load_diff / np.quantile(abs(load_diff[load_diff != 0]), 0.9))
    meter_diff = np.tanh(meter_diff / (3 * estimate_noise_sd_w(window)))
    fft_size, max_lag = 2 * len(load_diff), min(max_lag, len(load_diff) - 1)
    lags = np.arange(-max_lag, max_lag + 1)
    correlation = np.fft.irfft(np.fft.rfft(meter_diff, fft_size) * np.fft.rfft(load_diff, fft_size).conj(), fft_size)[
        lags
    ]
    is_significant = correlation.max() > _MIN_CORRELATION_Z * np.sqrt(load_diff @ load_diff * np.mean(meter_diff**2))
    return float(lags[correlation.argmax()]) if is_significant else 0.0


def estimate_static_power(problem: Problem) -> StaticPower:
    """Estimate static power from the idle readings or, if there are too few, as the regression's intercept."""
    watts, is_idle = problem.meter.watts, problem.count_alive_processes() == 0
    if is_idle.sum() >= _MIN_IDLE_READINGS:
        static = _average_idle_readings(watts[is_idle])
        # Unlisted processes can make the idle readings higher than the busy ones, which invalidates the estimate.
        if static.watts <= np.quantile(watts[~is_idle], 0.25) + 3 * static.sd_w * np.sqrt(is_idle.sum()):
            return static
    return _estimate_intercept(replace(problem, static_w=_compute_floor_w(problem)))


def _average_idle_readings(watts: Floats) -> StaticPower:
    """Average the readings near the median, which excludes ramps and unlisted processes."""
    deviation_w = abs(watts - np.quantile(watts, 0.5, method="lower"))
    inliers_w = watts[deviation_w <= max(5 * np.median(deviation_w), np.quantile(deviation_w, 0.6))]
    # Idle power drifts, so the effective sample size is limited to 16.
    return StaticPower(
        float(inliers_w.mean()), float(inliers_w.std() / np.sqrt(min(len(inliers_w), 16))), "idle readings"
    )


def _estimate_intercept(problem: Problem) -> StaticPower:
    """Average the intercepts of the windows with the lowest power, weighted by their precision."""
    spans = partition_for_calibration(problem, _INTERCEPT_PROCESSES, _INTERCEPT_CELLS)
    spans.sort(key=lambda span: np.quantile(problem.meter.watts[span], 0.02))
    fits = [
        _fit_with_intercept(problem, pool_processes(build_window(problem, span), _INTERCEPT_PROCESSES))
        for span in spans[:_INTERCEPT_WINDOW_COUNT]
    ]
    offsets_w = np.array([fit.posterior.mean[OFFSET_COLUMN] for fit in fits])
    precisions = 1 / np.array([fit.posterior.variances[OFFSET_COLUMN] + 1e-12 for fit in fits])
    offset_w = min(np.average(offsets_w, weights=precisions), 2 * np.sqrt(fits[0].noise.meter_variance))
    return StaticPower(
        max(_compute_floor_w(problem) + float(offset_w), 0.0), float(precisions.max() ** -0.5), "regression"
    )


def _compute_floor_w(problem: Problem) -> float:
    return float(np.quantile(problem.meter.watts, 0.02))


def _fit_with_intercept(problem: Problem, window: Window, iteration_count: int = ITERATION_COUNT) -> WindowFit:
    return fit_window(window.drop_idle_cells()[0], _compute_floor_w(problem) / 2 + window.scale_w, iteration_count)
