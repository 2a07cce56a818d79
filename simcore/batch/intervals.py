"""Sums values that each apply during a time interval."""

import numpy as np

from simcore.arrays import Floats
from simcore.steps import StepPower, merge_equal_steps


def sum_intervals(start_s: Floats, end_s: Floats, values: Floats) -> StepPower:
    """Return the sum of `values`, each of which applies from its non-negative `start_s` until its `end_s`."""
    times_s, indices = np.unique(np.r_[0.0, start_s, end_s], return_inverse=True)
    return merge_equal_steps(times_s, np.bincount(indices, np.r_[0.0, values, -values]).cumsum(dtype=float))
