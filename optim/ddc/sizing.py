"""The number of workers for each step by the paper's rule, and the delay before surplus workers are released."""

from typing import Any, NamedTuple

import numpy as np

from optim.ddc.allocator import Allocator
from simcore.arrays import Floats, Ints
from simcore.ddc.queues import mmc_wait_s
from simcore.jit import build_dtype, jit_entry_point


class WorkerTarget(NamedTuple):
    """The worker counts that a sizer requests.

    Attributes:
        desired: The count to scale to, by step.
        required: The count below which the service has a shortfall, by step.
        is_urgent: Whether to take workers from steps above their desired count without the scale-down delay.
        release_now: Whether to release every surplus worker without that delay.
    """

    desired: Ints
    required: Ints
    is_urgent: bool = False
    release_now: bool = False


class PaperSizer:
    """Sizes each step by Eq. 17, at the greater of the monitored rate and the forecast's peak."""

    def __init__(self, allocator: Allocator) -> None:
        self._simulation, self._wait_s = allocator.simulation, allocator.wait_s
        self._desired = np.zeros(len(self._wait_s), np.int64)

    def compute_target(self, peak_per_s: Floats, upper_per_s: Floats, max_workers: int) -> WorkerTarget:
        """Compute the minimum worker counts that meet the waiting thresholds.

        Args:
            peak_per_s: The forecast's highest median, in requests per second by service.
            upper_per_s: Unused; accepted so that the signature matches `RiskSizer.compute_target`.
            max_workers: The total that the pools and the power cap allow.

        Returns:
            The target. The next call overwrites its arrays.
        """
        simulation = self._simulation
        _compute_min_workers(
            simulation.steps, simulation.services, peak_per_s, self._wait_s, max_workers, self._desired
        )
        return WorkerTarget(self._desired, self._desired)


@jit_entry_point
def _compute_min_workers(
    steps: Any, services: Any, peak_per_s: Floats, wait_s: Floats, max_workers: int, desired: Ints
) -> None:
    for index in range(len(steps)):
        step = steps[index]
        per_s = max(peak_per_s[step.service], services[step.service].per_s)
        worker_count = int(min(per_s * step.run_s, 1e9)) + 1
        while worker_count <= max_workers and mmc_wait_s(per_s, worker_count, step.run_s) > wait_s[index]:
            worker_count += 1
        desired[index] = worker_count


class _Surplus:
    since_s: float
    max_desired: int  # since `since_s`


class ScaleDownTimer:
    """Delays the release of workers until a step's surplus has lasted `release_after_s` seconds.

    The step then scales down to the maximum count that it desired during that interval.

    Attributes:
        change: The workers to add (positive) or release (negative) by step, as of the last `update_change`.
    """

    def __init__(self, step_count: int, release_after_s: float, start_s: float) -> None:
        self._surpluses = np.zeros(step_count, build_dtype(_Surplus))
        self._surpluses["since_s"] = start_s
        self._release_after_s = float(release_after_s)
        self.change = np.zeros(step_count, np.int64)

    def update_change(self, desired: Ints, current: Ints, now_s: float, release_now: bool = False) -> bool:
        """Set `change` from the desired and current worker counts, and return whether any entry is nonzero.

        With `release_now`, every surplus is released without a delay.

        Raises:
            ValueError: `desired` or `current` does not have one entry for each step.
        """
        if not desired.shape == current.shape == self.change.shape:
            raise ValueError(
                f"desired and current must have shape {self.change.shape}, got {desired.shape} and {current.shape}"
            )
        if release_now:
            self._surpluses["since_s"], self._surpluses["max_desired"] = -np.inf, 0
        return _update_surpluses(self._surpluses, desired, current, now_s, self._release_after_s, self.change)


@jit_entry_point
def _update_surpluses(
    surpluses: Any, desired: Ints, current: Ints, now_s: float, release_after_s: float, change: Ints
) -> bool:
    has_changed = False
    for step in range(len(desired)):
        surplus = surpluses[step]
        surplus.max_desired = max(surplus.max_desired, desired[step])
        change[step] = 0
        if desired[step] >= current[step] or now_s - surplus.since_s >= release_after_s:
            change[step] = max(desired[step], min(surplus.max_desired, current[step])) - current[step]
            surplus.since_s, surplus.max_desired = now_s, 0
        has_changed |= change[step] != 0
    return has_changed
