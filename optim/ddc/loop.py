"""The control loop: monitor, predictor and allocator."""

import math
from dataclasses import dataclass

import numpy as np

from joulery_values.arguments import convert_fields
from joulery_values.display import format_record
from optim.ddc.allocator import Allocator
from optim.ddc.risk import RiskSizer
from optim.ddc.sizing import PaperSizer, ScaleDownTimer, WorkerTarget
from optim.ddc.user_policy import AllocationPolicy, UserSizer
from simcore.arrays import Floats, Ints
from simcore.ddc.center import Center
from simcore.jit import NONE
from simcore.steps import StepPower

REROUTE_COOLDOWN_S = 60.0  # between attempts for one worker


@dataclass(frozen=True)
class Outlook:
    """A sequence of demand forecasts. Each applies from its time until the next.

    Attributes:
        times_s: The time of each forecast, in seconds from the start of the workload.
        peak_per_s: The highest median over the horizon, in requests per second, as [forecast, service].
        upper_per_s: The highest P90 until the next forecast takes effect, with the same unit and shape.
    """

    times_s: Floats
    peak_per_s: Floats
    upper_per_s: Floats

    __repr__ = format_record

    def __post_init__(self) -> None:
        convert_fields(self)

    @classmethod
    def steady(cls, per_s: list[float]) -> Outlook:
        """Create a constant forecast.

        Args:
            per_s: The requests per second of each service, used as both the median and the P90.
        """
        return cls(np.zeros(1), np.array([per_s], float), np.array([per_s], float))


class ControlLoop:
    """Scales and reroutes the workers of one simulation. The constructor deploys the services.

    Attributes:
        worker_history: The worker counts by step, keyed by each time in seconds at which they changed.
    """

    def __init__(
        self,
        allocator: Allocator,
        policy: str | AllocationPolicy,
        outlook: Outlook,
        cap: StepPower,
        release_after_s: float,
        allowance: float,
        seed: int,
    ) -> None:
        simulation, center = allocator.simulation, allocator.center
        self._allocator, self._simulation, self._worker_counts = allocator, simulation, simulation.steps["workers"]
        seconds = np.arange(simulation.start_s, simulation.end_s + 1)
        self._peak_per_s, self._upper_per_s = _resample_outlook(outlook, seconds, len(center.services))
        self._max_workers = _compute_max_workers(center, cap, seconds)
        allocator.deploy_services()
        self.worker_history = {simulation.now_s: self._worker_counts.astype(np.int64)}
        self._sizer: UserSizer | RiskSizer | PaperSizer
        if not isinstance(policy, str):
            self._sizer = UserSizer(allocator, policy, seed)
        elif policy == "plan":
            self._sizer = RiskSizer(allocator, release_after_s, allowance)
        else:
            self._sizer = PaperSizer(allocator)
        self._timer = ScaleDownTimer(len(center.steps), release_after_s, simulation.start_s)
        self._reroute_above_per_s = min(service.standard_packets_per_s for service in center.services)
        self._last_reroute_s: dict[int, float] = {}

    def run_iteration(self, second: int) -> Ints | None:
        """Resize the steps and reroute at most one worker.

        Args:
            second: The index of the current second, counted from the start of the warm-up.

        Returns:
            The worker shortfall by step if the pools or the cap are exhausted, otherwise None.
        """
        simulation, max_workers = self._simulation, int(self._max_workers[second])
        self._allocator.peak_per_s = peak_per_s = self._peak_per_s[second]
        target = self._sizer.compute_target(peak_per_s, self._upper_per_s[second], max_workers)
        has_change = self._timer.update_change(
            target.desired, self._worker_counts, simulation.now_s, target.release_now
        )
        if has_change or len(simulation.routes) > max_workers:
            self._resize_steps(self._timer.change, target, max_workers)
        if simulation.alarmed == NONE and simulation.links["packets_per_s"].max() > self._reroute_above_per_s:
            self._reroute_congested_worker()
        return (target.required - self._worker_counts).clip(0) if len(simulation.routes) >= max_workers else None

    def _resize_steps(self, change: Ints, target: WorkerTarget, max_workers: int) -> None:
        if len(self._simulation.routes) == max_workers and not target.is_urgent and change.min() >= 0:
            return
        steps, current = self._simulation.steps, self._worker_counts.astype(np.int64)
        per_s = np.maximum(self._allocator.peak_per_s, self._simulation.services["per_s"])[steps["service"]]
        load = (per_s + 1) * steps["run_s"]
        counts = current + change
        if target.is_urgent:
            counts = _trim_workers(counts, target.desired, load, max_workers)
        for min_counts in (np.minimum(current, counts), np.ones_like(current)):
            counts = _trim_workers(counts, min_counts, load, max_workers)
        if (counts < current).any():
            self._allocator.release_workers((current - counts).clip(0))
        if (counts > current).any():
            self._allocator.add_workers((counts - current).clip(0))
        if (counts != current).any():
            self.worker_history[self._simulation.now_s] = counts

    def _reroute_congested_worker(self) -> None:
        """Reroute at most one worker per second, so that the monitor measures each change before the next."""
        now_s = self._simulation.now_s
        eligible = [
            worker
            for worker in self._simulation.routes
            if now_s - self._last_reroute_s.get(worker, -math.inf) >= REROUTE_COOLDOWN_S
        ]
        if (worker := self._allocator.congested(eligible)) is not None:
            self._last_reroute_s[worker] = now_s
            self._allocator.reroute_worker(worker)


def _trim_workers(counts: Ints, min_counts: Ints, load: Floats, max_workers: int) -> Ints:
    """Reduce `counts` to a total of `max_workers`, but no step below `min_counts`.

    Each worker is removed from the step whose utilization would then be lowest.
    """
    counts = np.minimum(counts, np.maximum(min_counts, max_workers))
    for _ in range(min(counts.sum() - max_workers, (counts - min_counts).clip(0).sum())):
        counts[np.where(counts > min_counts, load / np.maximum(counts - 1, 1), np.inf).argmin()] -= 1
    return counts


def _resample_outlook(outlook: Outlook, seconds: Ints, service_count: int) -> Floats:
    """Return the peak and the upper rates, stacked, each as [second, service]."""
    rates, expected_shape = (
        np.array([outlook.peak_per_s, outlook.upper_per_s], float),
        (len(outlook.times_s), service_count),
    )
    if rates.shape[1:] != expected_shape or not rates.size or not ((rates >= 0) & (rates < 1e12)).all():
        raise ValueError(
            "outlook.peak_per_s and outlook.upper_per_s must have a rate in [0, 1e12) for each time and service: "
            f"expected the non-empty shape {expected_shape}, got shape {rates.shape[1:]} with values from "
            f"{rates.min(initial=np.inf):g} to {rates.max(initial=-np.inf):g}"
        )
    return rates.take((np.searchsorted(outlook.times_s, seconds, side="right") - 1).clip(0), axis=1)


def _compute_max_workers(center: Center, cap: StepPower, seconds: Ints) -> Ints:
    """Return the worker count that the pools and `cap` allow in each second, and at least one for each step."""
    compute_w, memory_w = (center.dynamic_w[pools].max() for pools in (center.compute, center.memory))
    headroom_w = (
        np.minimum(cap.sample_watts(seconds), cap.sample_watts(seconds + 1))
        - center.floor_w
        - len(center.steps) * memory_w
    )
    return (headroom_w / max(compute_w + memory_w, 1e-9)).clip(len(center.steps), center.max_workers).astype(np.int64)
