"""The offset between the clocks of a job log and a meter, from the cross-correlation of their changes."""

import numpy as np

from forecast.site_power.features import JobIntervals
from forecast.site_power.readings import Floats, MeterReadings, sample_load

MAX_OFFSET_S = 15 * 3600.0  # every time zone, and an hour of clock error
MAX_WINDOW_READINGS = 50_000
MIN_GRID_STEP_S = 5.0
MAX_GRID_POINTS = 500_000
DIFFERENCE_LAGS = (1, 4, 16)  # a longer lag averages out more meter noise, and resolves the offset less sharply
MIN_Z_SCORE = 6.0
MIN_CORRELATION_GAIN = 0.02  # relative to the correlation without an offset


def _compute_changes(values: Floats, lag: int) -> Floats:
    """Return the differences between adjacent means of `lag` values, winsorized so that no spike dominates."""
    changes = np.convolve(values, np.repeat([1.0, -1.0], lag), "valid")
    magnitudes = np.abs(changes[np.abs(changes) > 1e-9 * np.abs(values).max()])
    limit = np.quantile(magnitudes, 0.98) if len(magnitudes) else 0.0
    return np.clip(changes, -limit, limit)


def _cross_correlate(values: Floats, template: Floats) -> Floats:
    """Return the dot product of `template` with each window of `values`, by FFT."""
    size = 1 << len(values).bit_length()
    spectrum = np.fft.rfft(values, size) * np.fft.rfft(template, size).conj()
    return np.fft.irfft(spectrum, size)[: len(values) - len(template) + 1]


def _correlate_changes(load: Floats, watts: Floats, lag: int) -> float:
    """Return the cosine similarity of the changes in `load` and in `watts`."""
    load_changes, watt_changes = _compute_changes(load, lag), _compute_changes(watts, lag)
    norm = np.linalg.norm(load_changes) * np.linalg.norm(watt_changes)
    return float(load_changes @ watt_changes / norm) if norm > 0 else 0.0


def _refine_offset(intervals: JobIntervals, readings: MeterReadings, coarse_s: float, step_s: float, lag: int) -> float:
    """Return the best offset within `step_s` of `coarse_s`, to the second, or 0 if that correlates about as well."""

    def compute_correlation(offset_s: float) -> float:
        return _correlate_changes(intervals.sample_load(1.0, readings.shift_times(-offset_s)), readings.watts, lag)

    best_s, radius_s = coarse_s, step_s
    while True:
        candidates_s = np.unique(np.round(best_s + np.linspace(-radius_s, radius_s, 9)))
        scores = np.array([compute_correlation(offset_s) for offset_s in candidates_s])
        best_s = float(np.round(np.median(candidates_s[scores >= scores.max() - 1e-12])))
        if radius_s <= 4:
            return best_s if compute_correlation(0.0) < (1 - MIN_CORRELATION_GAIN) * scores.max() else 0.0
        radius_s /= 4


def estimate_clock_offset(intervals: JobIntervals, readings: MeterReadings) -> float | None:
    """Return meter time minus log time in seconds, or None if no offset gives a significant correlation.

    `readings` hold no gaps. Only the latest `MAX_WINDOW_READINGS` within reach of the log are used.
    """
    first_s, last_s = intervals.get_span()
    readings = readings.select((readings.end_s >= first_s - MAX_OFFSET_S) & (readings.end_s <= last_s + MAX_OFFSET_S))
    readings = readings.select(slice(-MAX_WINDOW_READINGS, None))
    time_s = (readings.start_s + readings.end_s) / 2
    if len(readings) < 16:
        return None
    step_s = max(float(np.median(np.diff(time_s))), MIN_GRID_STEP_S, np.ptp(time_s) / MAX_GRID_POINTS)
    max_shift = int(np.ceil(MAX_OFFSET_S / step_s))
    grid_s = time_s[0] + step_s * np.arange(-max_shift, int(np.ptp(time_s) / step_s) + 1 + max_shift)
    in_window = (intervals.end_s >= grid_s[0] - step_s) & (intervals.start_s <= grid_s[-1] + step_s)
    intervals = JobIntervals(intervals.start_s[in_window], intervals.end_s[in_window], intervals.nodes[in_window])
    grid = MeterReadings(grid_s - step_s / 2, grid_s + step_s / 2, np.zeros(len(grid_s)))
    load = sample_load(intervals.start_s, intervals.end_s, intervals.nodes, grid)
    watts = np.interp(grid_s[max_shift:-max_shift], time_s, readings.watts)
    for lag in DIFFERENCE_LAGS:
        if min(len(watts), len(readings)) < 8 * lag:
            break
        load_changes, watt_changes = _compute_changes(load, lag), _compute_changes(watts, lag)
        energy = _cross_correlate(load_changes**2, np.ones(len(watt_changes)))
        norm = np.sqrt(np.maximum(energy, 0.1 * energy.max())) * np.linalg.norm(watt_changes)
        if not norm.all():
            break
        scores = _cross_correlate(load_changes, watt_changes) / norm
        offsets_s = (max_shift - np.arange(len(scores))) * step_s
        # A periodic load has several equal peaks: take the one nearest to 0.
        peaks = np.flatnonzero(scores >= scores.max() - MIN_CORRELATION_GAIN * abs(scores.max()))
        peak = peaks[np.abs(offsets_s[peaks]).argmin()]
        noise = max(1.4826 * float(np.median(np.abs(scores))), np.sqrt(lag / len(watt_changes)))
        if scores[peak] > min(MIN_Z_SCORE * noise, 0.8):
            return _refine_offset(intervals, readings, offsets_s[peak], step_s * lag, lag)
    return None
