"""The interface of a user's allocation policy: what it observes each second, and what it returns."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from random import Random
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from joulery_values.display import format_record
from optim.ddc.allocator import Allocator
from optim.ddc.costs import Costs, ResourceState
from optim.ddc.sizing import PaperSizer, WorkerTarget
from optim.result import PolicyError
from simcore.arrays import Floats, Ints
from simcore.ddc.center import Center

MAX_DECISION_VALUE = 1e9


@dataclass(frozen=True, eq=False)
class AllocationView:
    """What an allocation policy knows at the start of a second. A step is one micro-service of one service.

    Nothing in it is shared with the simulator.

    Attributes:
        time_s: The time from the start of the scored window. It is negative during the warm-up.
        center: The pools, links and services, such as `center.ghz` by pool and `center.limit_s` by service.
        service: The service index, by step.
        workers: The current worker count, by step.
        waiting: The number of queued requests, by step.
        run_s: The mean time that a worker takes for a request, by step.
        per_s: The number of requests in the last second, by service.
        recent_per_s: The same for every past second, as [second, service]. It is read-only.
        peak_per_s: The forecast's highest median over its horizon, in requests per second by service.
        upper_per_s: The forecast's highest P90 until the next forecast takes effect, in the same unit.
        paper_workers: The worker count of the published policies (Eq. 17), by step.
        max_workers: The total worker count that the pools and the power cap allow.
        free: The number of free resources, by pool.
        packets_per_s: The traffic in the last second, by link.
        random: A seeded random number generator.
        state: A dictionary for the policy's own use, empty at the start of each simulation.
    """

    time_s: float
    center: Center
    service: Ints
    workers: Ints
    waiting: Ints
    run_s: Floats
    per_s: Floats
    recent_per_s: Floats
    peak_per_s: Floats
    upper_per_s: Floats
    paper_workers: Ints
    max_workers: int
    free: Ints
    packets_per_s: Floats
    random: Random
    state: dict[Any, Any]

    __repr__ = format_record


@dataclass(frozen=True, eq=False)
class WorkerDecision:
    """The worker counts to scale to, and optionally how to release and place workers.

    Attributes:
        workers: A whole number of at least 1, by step. Workers beyond `max_workers` count as a shortfall.
        release_now: Whether to release surplus workers at once, instead of after the planner's `release_after_s`.
        pool_costs: The cost of one resource, by pool. New workers get the cheapest placement within the latency
            thresholds. None keeps the costs of DRA-CWC.
        link_costs: The cost of routing one path over a link, by link. None keeps the costs of DRA-CWC.
    """

    workers: ArrayLike
    release_now: bool = False
    pool_costs: ArrayLike | None = None
    link_costs: ArrayLike | None = None


type AllocationPolicy = Callable[[AllocationView], WorkerDecision | ArrayLike]
"""Called each simulated second. An array is short for `WorkerDecision(workers=array)`."""


class UserSizer:
    """Sizes the steps by a user's policy, and makes `allocator` place workers by that policy's costs."""

    def __init__(self, allocator: Allocator, policy: AllocationPolicy, seed: int) -> None:
        self._simulation = simulation = allocator.simulation
        self._policy, self._paper_sizer, self._center = policy, PaperSizer(allocator), deepcopy(allocator.center)
        self._history_per_s = np.zeros((simulation.end_s - simulation.start_s + 1, len(simulation.services)))
        self._random = Random(seed)
        self._state: dict[Any, Any] = {}
        self._cost_overrides: dict[str, Floats] = {}
        self._default_cost_function, allocator.cost_function = allocator.cost_function, self._compute_costs

    def compute_target(self, peak_per_s: Floats, upper_per_s: Floats, max_workers: int) -> WorkerTarget:
        """Call the policy. The arguments are those of `PaperSizer.compute_target`.

        Raises:
            PolicyError: If the decision is invalid.
        """
        simulation, decision = self._simulation, self._policy(self._build_view(peak_per_s, upper_per_s, max_workers))
        if not isinstance(decision, WorkerDecision):
            decision = WorkerDecision(decision)
        workers = self._validate_array(decision.workers, "workers", "step", len(simulation.steps), 1)
        if (workers % 1).any():
            raise PolicyError(f"at {simulation.now_s:g} s, workers must be whole numbers, got {workers}. Round them up")
        self._cost_overrides = {
            unit: self._validate_array(costs, f"{unit}_costs", unit, size, 0)
            for unit, costs, size in [
                ("pool", decision.pool_costs, len(simulation.free)),
                ("link", decision.link_costs, len(simulation.links)),
            ]
            if costs is not None
        }
        counts = workers.astype(np.int64)
        return WorkerTarget(counts, counts, release_now=bool(decision.release_now))

    def _build_view(self, peak_per_s: Floats, upper_per_s: Floats, max_workers: int) -> AllocationView:
        simulation, steps = self._simulation, self._simulation.steps
        second = int(simulation.now_s - simulation.start_s)
        self._history_per_s[second] = simulation.services["per_s"]
        recent_per_s = self._history_per_s[1 : second + 1]  # a copy would make the replay quadratic
        recent_per_s.flags.writeable = False
        return AllocationView(
            time_s=simulation.now_s,
            center=self._center,
            service=steps["service"].astype(np.int64),
            workers=steps["workers"].astype(np.int64),
            waiting=steps["waiting"].astype(np.int64),
            run_s=steps["run_s"].copy(),
            per_s=simulation.services["per_s"].copy(),
            recent_per_s=recent_per_s,
            peak_per_s=peak_per_s.copy(),
            upper_per_s=upper_per_s.copy(),
            paper_workers=self._paper_sizer.compute_target(peak_per_s, upper_per_s, max_workers).desired.copy(),
            max_workers=max_workers,
            free=simulation.free.copy(),
            packets_per_s=simulation.links["packets_per_s"].copy(),
            random=self._random,
            state=self._state,
        )

    def _compute_costs(self, state: ResourceState) -> Costs:
        costs = self._default_cost_function(state)
        return Costs(self._cost_overrides.get("pool", costs.pool), self._cost_overrides.get("link", costs.link))

    def _validate_array(self, values: object, name: str, unit: str, size: int, minimum: int) -> Floats:
        try:
            array = np.array(values, float)
        except TypeError, ValueError:
            array = np.empty(0)
        if array.shape != (size,) or not minimum <= array.min() <= array.max() <= MAX_DECISION_VALUE:
            raise PolicyError(
                f"at {self._simulation.now_s:g} s, {name} must have a number from {minimum} to "
                f"{MAX_DECISION_VALUE:g} for each {unit} ({size}), got {values!r:.200}"
            )
        return array
