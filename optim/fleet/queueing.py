"""Approximations of a pool's tail latency: a many-server queue for short time scales, a fluid queue for long ones."""

import math
from dataclasses import dataclass

import numpy as np

from optim.fleet.rule import compute_trailing_mean
from simcore.arrays import Floats
from simcore.fleet.pool import Pool

DEFAULT_P99_RATIO = 1.2
_LATE_FRACTION = 0.01
_HEADROOM_BUDGET_FRACTION = 0.3  # of `late_budget`, for Poisson noise at a known rate
# -ln(Erlang C) is within 3% of 1.2 b + 0.32 b^2 for b from 0.5 to 3, where b is the Halfin-Whitt staffing parameter.
_LINEAR_COEFFICIENT, _QUADRATIC_COEFFICIENT = 1.2, 0.32
_MIN_UNRESOLVED_RATIO = 4  # of the bin duration to the service time, above which bins average out Poisson noise
_UNRESOLVED_WEIGHT = 0.5  # of the steady-state probability, whose slow part the backlog already contains


@dataclass(frozen=True)
class QueueModel:
    """A pool as one first-come, first-served queue of jobs.

    Attributes:
        service_s: The latency of a job that does not wait.
        max_wait_s: The wait at one task above which a job misses the objective.
        late_budget: The fraction of jobs that may wait longer than `max_wait_s`.
        variability: The mean wait relative to that of exponential service times.
    """

    service_s: float
    max_wait_s: float
    late_budget: float
    variability: float

    @classmethod
    def from_pool(cls, pool: Pool, p99_latency_s: float | None) -> QueueModel:
        """Model `pool` for `p99_latency_s`, where None means `DEFAULT_P99_RATIO` times the P99 without waits."""
        job, service_s = pool.job, pool.min_latency_s
        unloaded_p99_s = service_s * (-math.log(_LATE_FRACTION) if job.exponential else 1 + job.jitter)
        slack_s = max((p99_latency_s or DEFAULT_P99_RATIO * unloaded_p99_s) - unloaded_p99_s, 0.0)
        # Exponential service times alone exceed the objective for a part of the permitted 1%.
        budget_fraction = max(-math.expm1(-slack_s / service_s), 0.05) if job.exponential else 1.0
        variability = 1.0 if job.exponential else 0.625 + job.jitter**2 / 8
        return cls(service_s, slack_s / ((job.stage_count + 1) // 2), _LATE_FRACTION * budget_fraction, variability)

    def compute_late_probability(self, rate_per_s: Floats, capacity_per_s: Floats) -> Floats:
        """Return the steady-state probability that a wait exceeds `max_wait_s`, for Poisson arrivals."""
        spare_per_s = np.maximum(capacity_per_s - rate_per_s, 0)
        staffing = spare_per_s * np.sqrt(2 * self.service_s / (rate_per_s + capacity_per_s))
        exponent = staffing * (_LINEAR_COEFFICIENT + _QUADRATIC_COEFFICIENT * staffing)
        return np.exp(-np.minimum(exponent + spare_per_s * self.max_wait_s / self.variability, 50))

    def compute_headroom_per_s(self, rate_per_s: Floats) -> Floats:
        """Return the spare capacity that Poisson arrivals at the known `rate_per_s` need, in jobs per second."""
        exponent = -math.log(_HEADROOM_BUDGET_FRACTION * self.late_budget)
        headroom_per_s = np.full_like(rate_per_s, 2 / self.service_s)
        for _ in range(3):  # fixed-point iterations, each of which solves the quadratic in `staffing`
            deviation_per_s = np.sqrt((rate_per_s + headroom_per_s / 2) / self.service_s)
            linear = _LINEAR_COEFFICIENT + deviation_per_s * self.max_wait_s / self.variability
            staffing = 2 * exponent / (linear + np.sqrt(linear**2 + 4 * _QUADRATIC_COEFFICIENT * exponent))
            headroom_per_s = staffing * deviation_per_s
        return headroom_per_s


class FluidQueue:
    """Replays recorded arrivals against a series of capacities.

    Args:
        model: The queue's parameters.
        counts: The number of arrivals, with shape (control intervals, bins per interval).
        interval_s: The control interval in seconds.
    """

    def __init__(self, model: QueueModel, counts: Floats, interval_s: float) -> None:
        self._model, self._counts, self._bin_s = model, counts, interval_s / counts.shape[1]
        # A job occupies its core for service_s, which spreads its work over that many bins.
        self._work = compute_trailing_mean(counts.ravel(), round(model.service_s / self._bin_s))

    def count_late_jobs(self, capacity_per_s: Floats) -> Floats:
        """Return the expected number of late jobs in each control interval, given each interval's `capacity_per_s`."""
        capacity_per_s = capacity_per_s.repeat(self._counts.shape[1])  # broadcasting over a few bins is slower
        net_work = np.cumsum(self._work - capacity_per_s * self._bin_s)
        backlog = net_work - np.minimum(np.minimum.accumulate(net_work), 0)  # Lindley's recursion
        probability = (backlog > capacity_per_s * self._model.max_wait_s + 1e-6).astype(float)
        if self._bin_s >= _MIN_UNRESOLVED_RATIO * self._model.service_s:
            steady_probability = self._model.compute_late_probability(self._work / self._bin_s, capacity_per_s)
            probability = np.maximum(probability, _UNRESOLVED_WEIGHT * steady_probability)
        late_jobs: Floats = np.einsum("ij,ij->i", probability.reshape(self._counts.shape), self._counts)
        return late_jobs
