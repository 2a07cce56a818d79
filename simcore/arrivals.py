"""Job arrivals, generated in chunks so that memory use does not grow with the trace length."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from joulery_values.arguments import convert_arguments, convert_fields
from joulery_values.display import format_record
from simcore.arrays import Floats, Ints

_JOBS_PER_CHUNK = 1 << 15
_PHASE_IN_FRACTION = 0.75  # of the warm-up duration
_TIME_TOLERANCE_S = 1e-6
# Its multiples modulo 1 are a low-discrepancy sequence, so thinning by them needs no random numbers.
_GOLDEN_RATIO_CONJUGATE = 0.6180339887498949


@dataclass(frozen=True)
class Workload:
    """The number of job arrivals for each service in each time step.

    Attributes:
        counts: Non-negative integer job counts, with shape (services, steps).
        step_s: The step duration in seconds.
        warm_up: The number of initial steps that lie before time 0 and are not scored.
        times_s: For each service, its sorted arrival times in seconds, or None to sample them. May be empty.
        phase_in: Whether the load ramps up from zero during the warm-up. A step change in load would leave a reactive
            policy with far more active hardware than it ever needs.

    Raises:
        ValueError: If an attribute is out of range, or `times_s` does not match `counts`.
    """

    counts: Ints
    step_s: float
    warm_up: int = 0
    times_s: Sequence[Floats | None] = ()
    phase_in: bool = False

    __repr__ = format_record

    def __post_init__(self) -> None:
        convert_fields(self)
        counts = self.counts
        if counts.ndim != 2 or not counts.size or counts.dtype.kind not in "iu" or counts.min() < 0:
            raise ValueError(
                "counts must be a non-empty (services, steps) array of non-negative integers, but has shape "
                f"{counts.shape}, dtype {counts.dtype} and minimum {counts.min() if counts.size else None}"
            )
        if not (0 < self.step_s < np.inf and 0 <= self.warm_up < counts.shape[1]):
            raise ValueError(
                f"step_s must be positive and finite, and warm_up must be from 0 to {counts.shape[1] - 1}; got "
                f"step_s={self.step_s} and warm_up={self.warm_up}"
            )
        for times_s, job_count in zip(self.times_s, counts.sum(axis=1), strict=bool(self.times_s)):
            if times_s is not None and not (
                len(times_s) >= job_count and self._is_sorted_in_window(times_s[:job_count])
            ):
                raise ValueError(
                    f"times_s must have a time for each of a service's {job_count:,} jobs, in order and from "
                    f"{self.start_s:g} s to before {self.end_s:g} s; got {len(times_s):,} times"
                )

    def _is_sorted_in_window(self, times_s: Floats) -> bool:
        is_sorted = np.diff(times_s, prepend=self.start_s - _TIME_TOLERANCE_S) >= 0
        return bool((is_sorted & (times_s < self.end_s)).all())

    @property
    def start_s(self) -> float:
        """The start time of the warm-up, which is zero or negative."""
        return -self.warm_up * self.step_s

    @property
    def end_s(self) -> float:
        """The end time of the last step."""
        return (self.counts.shape[1] - self.warm_up) * self.step_s

    def iter_chunks(self, seed: int) -> Iterator[tuple[Floats, NDArray[np.int32]]]:
        """Yield consecutive chunks of sorted arrival times in seconds, each with the arrivals' service indices.

        Sampled times are uniform within their step. They depend on `seed`, and not on the counts of later steps.
        """
        rngs = [np.random.default_rng([seed, service]) for service in range(len(self.counts))]
        cumulative_counts = np.pad(self.counts.cumsum(axis=1), ((0, 0), (1, 0)))
        chunk_starts = np.flatnonzero(
            np.diff(cumulative_counts.sum(axis=0)[:-1] // _JOBS_PER_CHUNK, prepend=-1)
        ).tolist()
        for start, stop in zip(chunk_starts, [*chunk_starts[1:], self.counts.shape[1]], strict=True):
            service_times_s = []
            for service, rng in enumerate(rngs):
                recorded_s = self.times_s[service] if self.times_s else None
                if recorded_s is None:
                    steps = np.repeat(np.arange(start, stop) - self.warm_up, self.counts[service, start:stop])
                    service_times_s.append(np.sort((steps + rng.random(len(steps))) * self.step_s))
                else:
                    service_times_s.append(
                        recorded_s[cumulative_counts[service, start] : cumulative_counts[service, stop]]
                    )
            times_s = np.concatenate(service_times_s)
            order = np.argsort(times_s, kind="stable")
            if self.phase_in and start < self.warm_up:
                keep_fraction = (1 - times_s[order] / self.start_s) / _PHASE_IN_FRACTION
                order = order[np.arange(len(order)) * _GOLDEN_RATIO_CONJUGATE % 1 < keep_fraction]
            yield (
                times_s[order],
                np.repeat(np.arange(len(service_times_s), dtype=np.int32), list(map(len, service_times_s)))[order],
            )


def whole_jobs(demand: Floats) -> Ints:
    """Round `demand` to integer counts along its last axis, carrying remainders forward to preserve the total."""
    return np.diff(np.floor(np.cumsum(demand, axis=-1) + 1e-6), prepend=0).astype(np.int64)


@convert_arguments
def synthetic_counts(
    rate_per_s: float,
    steps: int,
    step_s: float,
    seed: int | Sequence[int],
    burst_factor: float = 1.0,
    burst_s: float = 10.0,
    calm_s: float = 20.0,
) -> Ints:
    """Sample arrival counts from a Poisson process or a two-state Markov-modulated Poisson process (MMPP).

    The MMPP alternates between a base state and a burst state, with exponential sojourn times.

    Args:
        rate_per_s: The arrival rate in the base state, per second.
        steps: The number of time steps.
        step_s: The step duration in seconds.
        seed: The random seed.
        burst_factor: The burst rate divided by `rate_per_s`. A value of 1 gives a Poisson process.
        burst_s: The mean sojourn time in the burst state, in seconds.
        calm_s: The mean sojourn time in the base state, in seconds.

    Returns:
        The number of arrivals in each step.
    """
    sojourn_rng, arrival_rng = np.random.default_rng(seed).spawn(2)
    edges_s = np.arange(steps + 1) * step_s
    expected_counts = np.full(steps, rate_per_s * step_s)
    if burst_factor != 1:
        sojourns_s = np.empty((0, 2))
        while sojourns_s.sum() <= edges_s[-1]:
            extra_sojourns_s = sojourn_rng.exponential(
                [calm_s, burst_s], (1 + int(edges_s[-1] / (calm_s + burst_s)), 2)
            )
            sojourns_s = np.concatenate([sojourns_s, extra_sojourns_s])
        weighted_s = np.interp(
            edges_s, np.r_[0, sojourns_s.cumsum()], np.r_[0, (sojourns_s * [1, burst_factor]).cumsum()]
        )
        expected_counts = rate_per_s * np.diff(weighted_s)
    return arrival_rng.poisson(expected_counts)
