"""Statistics of the measured jobs that had ended when each job was submitted. All causality rests on this module."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

type Floats = NDArray[np.float64]
type Ints = NDArray[np.int64]
type Bools = NDArray[np.bool_]


class GroupHistory(NamedTuple):
    """For each job, the range of `ordered_jobs` that holds the ended jobs of its group, oldest first."""

    ordered_jobs: Ints
    first: Ints
    stop: Ints

    @property
    def counts(self) -> Ints:
        """The number of ended jobs in each job's group."""
        return self.stop - self.first

    def compute_mean(self, values: Floats, window: int, prior: Floats | float, prior_weight: float) -> Floats:
        """Average the group's last `window` `values` with `prior`, which counts as `prior_weight` (> 0) values."""
        return next(self.iter_means(values, [window], prior, prior_weight))

    def iter_means(
        self, values: Floats, windows: Sequence[int], prior: Floats | float, prior_weight: float
    ) -> Iterator[Floats]:
        """Yield `compute_mean` for each of `windows`."""
        totals = np.r_[0.0, np.cumsum(values[self.ordered_jobs])]
        stop_totals = totals[self.stop] + prior_weight * prior
        for window in windows:
            first = np.maximum(self.first, self.stop - window)
            yield (stop_totals - totals[first]) / (self.stop - first + prior_weight)

    def select_rows(self, rows: Ints) -> GroupHistory:
        """Return the histories of the jobs at `rows`."""
        return GroupHistory(self.ordered_jobs, self.first[rows], self.stop[rows])


class History(NamedTuple):
    """The measured jobs in order of their end, and for each job how many of them had ended at its submission."""

    ended_jobs: Ints
    ended_counts: Ints

    @classmethod
    def from_times(cls, submit_s: Floats, end_s: Floats, is_measured: Bools) -> History:
        """Index the jobs. One with `end_s` <= `submit_s` is excluded, because it would be in its own history."""
        measured = np.flatnonzero(is_measured & np.isfinite(end_s) & (end_s > submit_s))
        ended_jobs = measured[np.argsort(end_s[measured], kind="stable")]
        return cls(ended_jobs, np.searchsorted(end_s[ended_jobs], np.nan_to_num(submit_s, nan=-np.inf), "right"))

    def group_by(self, codes: Ints) -> GroupHistory:
        """Restrict each job's history to the jobs with the same non-negative code."""
        stride = len(self.ended_jobs) + 1
        keys = np.sort(codes[self.ended_jobs] * stride + np.arange(stride - 1))
        offsets = np.r_[0, np.cumsum(np.bincount(codes[self.ended_jobs], minlength=codes.max(initial=0) + 1))]
        stop = np.searchsorted(keys, codes * stride + self.ended_counts)
        return GroupHistory(self.ended_jobs[keys % stride], offsets[codes], stop)

    def iter_epochs(self, first_count: int, growth: float, window: int) -> Iterator[tuple[Ints, Ints]]:
        """Yield the last `window` ended jobs at each checkpoint, and the jobs submitted from then until the next.

        The checkpoints are at `first_count` ended jobs, and then whenever that count has grown by the factor `growth`.
        """
        order = np.argsort(self.ended_counts, kind="stable")
        sorted_counts, count = self.ended_counts[order], first_count
        while count <= len(self.ended_jobs):
            next_count = max(count + 1, int(count * growth))
            first, stop = np.searchsorted(sorted_counts, [count, next_count])
            if stop > first:
                yield self.ended_jobs[max(0, count - window) : count], order[first:stop]
            count = next_count
