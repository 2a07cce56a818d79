"""Past and simulated arrivals on one time grid."""

import math
from dataclasses import dataclass

import numpy as np

from optim.fleet.rule import count_intervals
from simcore.arrays import Floats
from simcore.arrivals import Workload, whole_jobs


@dataclass(frozen=True)
class Observations:
    """Arrival counts, starting at a control instant.

    Attributes:
        counts: The number of arrivals in each bin, with shape (control intervals, bins per interval).
        first_interval: The start time divided by `interval_s`.
        interval_s: The control interval in seconds.
    """

    counts: Floats
    first_interval: int
    interval_s: float

    @property
    def times_s(self) -> Floats:
        """The control instants, including the end of the last interval."""
        return (self.first_interval + np.arange(len(self.counts) + 1.0)) * self.interval_s

    def find_index(self, time_s: float) -> int:
        """Return the index of the last control instant at or before `time_s`, clipped to the valid range."""
        return min(max(-count_intervals(-time_s, self.interval_s) - self.first_interval, 0), len(self.counts))


def bin_arrivals(workload: Workload, seed: int, history: Floats, interval_s: float) -> Observations:
    """Count the arrivals that the simulator generates for `workload` and `seed`, preceded by those of `history`.

    Args:
        workload: The arrivals of one service.
        seed: The simulation's seed.
        history: The number of jobs in each step before `workload.start_s`.
        interval_s: The control interval in seconds.

    Returns:
        The counts, in bins of about one step, but no shorter than 1 s and no longer than `interval_s`.
    """
    bins_per_interval = max(1, round(interval_s / max(workload.step_s, 1.0)))
    bin_s = interval_s / bins_per_interval
    history_edges_s = workload.start_s + np.arange(-len(history), 1.0) * workload.step_s
    first_interval = count_intervals(history_edges_s[0], interval_s)
    interval_count = max(count_intervals(workload.end_s, interval_s) - first_interval, 1)
    edges_s = first_interval * interval_s + np.arange(interval_count * bins_per_interval + 1) * bin_s
    counts = _resample_counts(history, history_edges_s, edges_s, seed)
    for times_s, _ in workload.iter_chunks(seed):
        if len(times_s):
            start = max(math.floor((times_s[0] - edges_s[0]) / bin_s) - 1, 0)
            stop = min(math.floor((times_s[-1] - edges_s[0]) / bin_s) + 2, len(counts))
            counts[start:stop] += np.diff(np.searchsorted(times_s, edges_s[start : stop + 1]))
    return Observations(counts.reshape(-1, bins_per_interval), first_interval, interval_s)


def _resample_counts(counts: Floats, edges_s: Floats, new_edges_s: Floats, seed: int) -> Floats:
    """Distribute each step's jobs over the new bins as uniform arrival times would, without sampling each job."""
    if not len(counts):
        return np.zeros(len(new_edges_s) - 1)
    totals = np.r_[0, whole_jobs(counts).cumsum()]
    cuts_s = np.union1d(edges_s, new_edges_s.clip(edges_s[0], edges_s[-1]))
    steps = np.searchsorted(edges_s, cuts_s[:-1], side="right") - 1
    ranks = np.arange(len(steps)) - np.searchsorted(steps, steps)
    probabilities = np.zeros((len(counts), ranks.max() + 1))
    probabilities[steps, ranks] = np.diff(cuts_s)
    probabilities /= probabilities.sum(axis=1, keepdims=True)
    pieces = np.random.default_rng(seed).multinomial(np.diff(totals), probabilities)[steps, ranks]
    return np.diff(np.interp(new_edges_s, cuts_s, np.r_[0, pieces.cumsum()]))
