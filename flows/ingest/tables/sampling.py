"""Infers how a trace was sampled: its native step, each row's grid index, and whether it is a counter."""

import numpy as np

from simcore.arrays import Floats, Ints

_MIN_RUN_ROWS = 20  # this many consecutive rows at another spacing are a step change, not gaps
_YEAR_S = 365 * 86400
_RESOLUTIONS_S = (86400.0, 3600.0, 60.0, 1.0)


def infer_step_s(gaps_s: Floats) -> float:
    """Infer the sampling step from the positive gaps between rows of one series, tolerating jitter."""
    lower_quartile_s = np.quantile(gaps_s, 0.25, method="lower")
    if np.mean(abs(gaps_s - lower_quartile_s) < 1e-5) > 0.5:
        return float(np.round(lower_quartile_s, 6))
    return float(f"{gaps_s[abs(gaps_s / lower_quartile_s - 1) < 0.4].mean():.3g}")


def is_evenly_spaced(gaps_s: Floats, step_s: float) -> bool:
    """Return whether at least 90% of `gaps_s` are close to a multiple of `step_s`."""
    step_counts = gaps_s / step_s
    return bool(np.mean(abs(step_counts - step_counts.round()) > 0.25) <= 0.1)


def find_step_change(seconds: Floats, step_s: float) -> int | None:
    """Return the first row of a long run whose spacing is not `step_s`, or None."""
    rows = np.flatnonzero(np.diff(seconds) > 0)
    step_counts = np.round(np.diff(seconds)[rows] / step_s)
    run_starts = np.flatnonzero(np.diff(step_counts, prepend=-1))
    changed_runs = run_starts[
        (np.diff(run_starts, append=len(step_counts)) >= _MIN_RUN_ROWS) & (step_counts[run_starts] != 1)
    ]
    return int(rows[changed_runs[0]]) if len(changed_runs) else None


def compute_grid_indices(seconds: Floats, start_s: float, step_s: float) -> Ints:
    """Return the index of each time on a grid from `start_s`. Each series keeps its phase, like a scrape target."""
    elapsed = (seconds - seconds[0]) / step_s
    on_grid = np.mean(abs(elapsed - elapsed.round()) < 0.25) > 0.9  # if not, the sampler drifts
    indices = elapsed.round() if on_grid else np.r_[0, np.diff(elapsed).round().cumsum()]
    return (indices + np.floor((seconds[0] - start_s) / step_s + 0.25)).astype(np.int64)


def find_outlier_timestamp(seconds: Floats) -> tuple[int, float] | None:
    """Return the index of an outlier in sorted `seconds` and its distance from the others in seconds, or None."""
    if has_unset_clock(seconds):
        index = int(np.searchsorted(seconds, _YEAR_S))
        return index - 1, seconds[index] - seconds[index - 1]
    if len(seconds) <= 10:
        return None
    max_outliers = max(1, len(seconds) // 100)
    head_gaps_s, tail_gaps_s = np.diff(seconds[: max_outliers + 1]), np.diff(seconds[-max_outliers - 1 :])
    first, last = int(head_gaps_s.argmax()), len(seconds) - max_outliers + int(tail_gaps_s.argmax())
    for index, gap_s, inlier_span_s in [
        (first, head_gaps_s.max(), seconds[-1] - seconds[first + 1]),
        (last, tail_gaps_s.max(), seconds[last - 1] - seconds[0]),
        (first, min(head_gaps_s.max(), tail_gaps_s.max()), seconds[last - 1] - seconds[first + 1]),
    ]:
        if gap_s > 9 * inlier_span_s:
            return index, gap_s
    return None


def has_unset_clock(seconds: Floats) -> bool:
    """Return whether sorted `seconds` jump by decades from 1970, the time of an uninitialized clock."""
    index = int(np.searchsorted(seconds, _YEAR_S))
    return 0 < index < len(seconds) and seconds[index] - seconds[index - 1] > 20 * _YEAR_S


def is_counter_like(values: Floats) -> bool:
    """Return whether `values` resemble a counter, which decreases only on a reset."""
    changes = np.diff(values[~np.isnan(values)])
    return bool(len(changes) >= _MIN_RUN_ROWS and np.mean(changes > 0) > 0.5 and np.mean(changes < 0) <= 0.01)


def compute_increments(totals: Floats) -> Floats:
    """Return a counter's increment in each step, with NaN across a reset."""
    increments = np.diff(totals)
    return np.where(increments >= 0, increments, np.nan)


def infer_batch_period_s(seconds: Floats) -> float:
    """Return the period at which sorted request times are batched, as by a periodic collector, or 0."""
    unique_times_s = np.unique(sample := seconds[:100_000])
    if not _MIN_RUN_ROWS <= len(unique_times_s) <= len(sample) / 2:
        return 0.0
    period_s = float(f"{np.median(np.diff(unique_times_s)):.3g}")
    period_counts = (unique_times_s - unique_times_s[0]) / period_s
    return period_s if (abs(period_counts - period_counts.round()) < 0.05).all() else 0.0


def infer_resolution_s(seconds: Floats) -> float:
    """Return the day, hour, minute or second to which times were truncated, in seconds, or 0."""
    return next((resolution_s for resolution_s in _RESOLUTIONS_S if not (seconds[:100_000] % resolution_s).any()), 0.0)
