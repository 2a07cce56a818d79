"""The intervals of jobs on named nodes, for sums over the jobs that occupy one node at the same time."""

import numpy as np
import pandas as pd

from flows.ingest.slurm.hostlist import expand_hostlist
from simcore.arrays import Floats, Ints

_MAX_FIT_ITERATIONS = 500
_MIN_FIT_ITERATIONS = 20
_FIT_WORK_LIMIT = 20_000_000  # iterations times intervals
_FIT_TOLERANCE = 1e-7


def expand_node_lists(jobs: pd.DataFrame) -> tuple[Ints, Ints]:
    """Return the job position and node ID of each pair, omitting jobs whose node_list does not have `nodes` names."""
    codes, node_lists = pd.factorize(jobs["node_list"])
    ids: dict[str, int] = {}
    expanded = [[ids.setdefault(name, len(ids)) for name in _expand_or_empty(text)] for text in node_lists]
    lengths = np.array([len(node_ids) for node_ids in expanded], np.int64)
    counts = np.where(lengths[codes] == jobs["nodes"].to_numpy(), lengths[codes], 0)
    job_indices = np.repeat(np.arange(len(jobs)), counts)
    offsets = ((lengths.cumsum() - lengths)[codes] - (counts.cumsum() - counts))[job_indices]
    flat_ids = np.array([node_id for node_ids in expanded for node_id in node_ids], np.int64)
    return job_indices, flat_ids[offsets + np.arange(len(job_indices))]


class NodeTimeline:
    """The time of every node, split into segments at each start and end. Job values are indexed like `start_s`.

    Args:
        job_indices: The job of each interval.
        node_ids: The node of each interval.
        start_s: The start of each job.
        end_s: The end of each job, which is after its start.
    """

    def __init__(self, job_indices: Ints, node_ids: Ints, start_s: Floats, end_s: Floats) -> None:
        times_s, ranks = np.unique(np.r_[start_s, end_s], return_inverse=True)
        keys = node_ids * len(times_s) + ranks.reshape(2, -1)[:, job_indices]
        keys, bounds = np.unique(keys.ravel(), return_inverse=True)
        first, stop = bounds.reshape(2, -1)
        order = np.argsort(first, kind="stable")
        self._jobs, self._first, self._stop = job_indices[order], first[order], stop[order]
        self._job_count, self._segment_count = len(start_s), len(keys)
        self._is_occupied = self._sum_by_segment(np.ones(len(start_s))) > 0
        self._duration_s = np.diff(times_s[keys % len(times_s)], append=0.0) * self._is_occupied

    def compute_peaks(self, values: Floats) -> Floats:
        """Return for each job the highest sum of `values` on any of its nodes while it runs; 0 if it has no node."""
        peaks = np.zeros(self._job_count)
        if len(self._jobs):
            bounds = np.c_[self._first, self._stop].ravel()
            np.maximum.at(peaks, self._jobs, np.maximum.reduceat(self._sum_by_segment(values), bounds)[::2])
        return peaks.round(7)

    def apportion_integral(self, shares: Floats, segment_values: Floats | float = 1.0) -> Floats:
        """Split the time integral of `segment_values` among the jobs of each segment in proportion to `shares`."""
        total_shares = np.where(self._is_occupied, self._sum_by_segment(shares), 1.0)
        return shares * self._integrate_by_job(segment_values / total_shares)

    def fit_power_w(self, energy_j: Floats, shares: Floats) -> Floats:
        """Return segment watts whose integral over each job's nodes is its `energy_j`, where that is not NaN.

        This is iterative proportional fitting: each step multiplies a segment by the geometric mean of the ratios of
        measured to fitted energy of its jobs. The readings do not determine every segment, so it starts from a linear
        function of the segment's total of `shares`.
        """
        is_measured = ~np.isnan(energy_j)
        measured_counts = np.maximum(self._sum_by_segment(is_measured.astype(float)), 1)
        power_w = self._estimate_power_w(energy_j, self._sum_by_segment(shares).clip(0))
        iteration_count = np.clip(_FIT_WORK_LIMIT // len(self._jobs), _MIN_FIT_ITERATIONS, _MAX_FIT_ITERATIONS)
        for _ in range(iteration_count):
            fitted_j = np.maximum(self._integrate_by_job(power_w), 1e-6)
            log_steps = self._sum_by_segment(np.log(np.where(is_measured, energy_j / fitted_j, 1))) / measured_counts
            power_w *= np.exp(log_steps)
            if np.abs(log_steps).max() < _FIT_TOLERANCE:
                break
        return power_w

    def _estimate_power_w(self, energy_j: Floats, loads: Floats) -> Floats:
        """Return positive segment watts from a regression of the jobs' mean node power on their mean `loads`."""
        if not (is_measured := ~np.isnan(energy_j)).any():
            return np.ones(self._segment_count)
        node_s, load_s = (self._integrate_by_job(values)[is_measured] for values in (np.ones(len(loads)), loads))
        mean_w, mean_load = energy_j[is_measured].sum() / node_s.sum(), load_s.sum() / node_s.sum()
        deviations = load_s / node_s - mean_load
        slope_w = (deviations * energy_j[is_measured]).sum() / max((deviations**2 * node_s).sum(), 1e-3)
        return np.asarray(mean_w + np.clip(slope_w, 0, 0.99 * mean_w / mean_load) * (loads - mean_load), float)

    def _sum_by_segment(self, values: Floats) -> Floats:
        added, removed = (
            np.bincount(bound, values[self._jobs], self._segment_count) for bound in (self._first, self._stop)
        )
        return (added - removed).cumsum(dtype=float)

    def _integrate_by_job(self, segment_values: Floats) -> Floats:
        integral = np.r_[0.0, (segment_values * self._duration_s).cumsum()]
        return np.asarray(np.bincount(self._jobs, integral[self._stop] - integral[self._first], self._job_count), float)


def _expand_or_empty(node_list: str) -> list[str]:
    """Return no names for a truncated list or a placeholder such as "None assigned"."""
    try:
        return expand_hostlist(node_list)
    except ValueError:
        return []
