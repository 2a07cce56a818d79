"""The Python interface of the DDC engine, which validates all of the engine's inputs."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike, NDArray

from joulery_values.arguments import convert_arguments
from joulery_values.display import format_record
from simcore.arrays import Bools, Floats, Ints
from simcore.arrivals import Workload
from simcore.ddc import engine
from simcore.ddc.center import MAX_HOPS, Center, Path, Route
from simcore.ddc.state import Meter, RequestCounters, State
from simcore.jit import INFINITE_TIME, NONE, allocate_record, build_dtype
from simcore.linked_list import EMPTY_LIST
from simcore.meter import build_metered_power, start_meter
from simcore.sleep_sequences import SequenceSpec, StateSpec, fill_ledger
from simcore.steps import StepPower


@dataclass(frozen=True)
class Outcome:
    """The results for each scored second. The first four attributes are indexed [second, service].

    Attributes:
        requests: The number of requests that arrived.
        dropped: The number of those requests that were dropped.
        latency_s: The mean latency in seconds of those that completed, or NaN if none did.
        violated: Whether that mean exceeded the service's `limit_s`, or a request was dropped.
        resources: The mean number of allocated resources.
        compute_w: The mean power of the compute pools, in watts.
        memory_w: The mean power of the memory pools, in watts.
        power: The exact power of the pools and switches, followed by 0 W. None unless `Simulation.record_power` was
            called.
    """

    requests: Ints
    dropped: Ints
    latency_s: Floats
    violated: Bools
    resources: Floats
    compute_w: Floats
    memory_w: Floats
    power: StepPower | None = None

    __repr__ = format_record


class Simulation:
    """A DDC simulation that a policy drives.

    Call `place_queues`, and `add` a worker for each step. Then call `advance` repeatedly, and change the workers
    between calls.

    Args:
        center: The data center.
        workload: The request arrivals.
        seed: The random seed of arrivals and run times.
        mix: The probability that a request of each workload series goes to each service, indexed [series, service]. By
            default, each series is one service.

    Raises:
        ValueError: If `mix` has the wrong shape, or a row is not a probability distribution.
    """

    def __init__(self, center: Center, workload: Workload, seed: int = 0, mix: Floats | None = None) -> None:
        mix = np.eye(len(center.services)) if mix is None else mix
        shape = len(workload.counts), len(center.services)
        if mix.shape != shape or mix.min() < 0 or not np.allclose(mix.sum(axis=1), 1):
            raise ValueError(
                f"the workload must have a series for each service, or mix must have shape {shape} and non-negative "
                f"rows that sum to 1; got mix={mix.tolist()}"
            )
        self.center = center
        self.free = center.size.copy()  # free resource count by pool
        self.queues: list[int] = []  # the pool of each step's queue
        self.routes: dict[int, Route] = {}  # by worker
        self.workers_by_step: list[list[int]] = [[] for _ in center.steps]
        self.start_s, self.end_s = math.floor(workload.start_s), math.ceil(workload.end_s)
        self._counters = np.zeros((self.end_s - self.start_s, len(center.services)), build_dtype(RequestCounters))
        self._meters = np.zeros(len(self._counters) + 1, build_dtype(Meter))
        self._first_resource = np.r_[0, center.size.cumsum()].tolist()
        self._chunks = _assign_services(workload, mix, seed)
        self._chunk = np.empty(0), np.empty(0, np.int32)
        self._state = allocate_record(State)
        self._fill_state(seed)
        self._fill_resources()

    @property
    def now_s(self) -> float:
        """The current simulation time."""
        return float(self._now_s[0])

    @property
    def alarmed(self) -> int:
        """The index of the service whose alarm triggered this decision, or NONE at the end of a second."""
        return int(self._alarmed[0])

    @convert_arguments
    def record_power(self, window_s: float = 0.0) -> None:
        """Record the exact power steps in `Outcome.power`. Call this before the first `advance`.

        Args:
            window_s: The interval in seconds over which the power will be averaged, or 0; see `start_meter`.
        """
        start_meter(self._state[0]["ledger"], self.end_s, window_s, self.center.switches_w)

    def advance(self) -> bool:
        """Run until a decision is due: at the end of a second, or at an alarm.

        Returns:
            False once the workload has ended and every request has completed or been dropped, and otherwise True.

        Raises:
            ValueError: If a step has no worker, or the arrival times are not finite and sorted.
        """
        if not all(self.workers_by_step):
            raise ValueError(f"every step needs a worker, but step {self.workers_by_step.index([])} has none")
        while (
            status := engine.advance_time(self._state, *self._chunk, self._counters, self._meters)
        ) == engine.NEEDS_ARRIVALS:
            chunk = next(self._chunks, None)
            self._state["more_arrivals"] = chunk is not None
            if chunk is not None:
                if (np.diff(chunk[0], prepend=self.now_s) < 0).any() or not np.isfinite(chunk[0]).all():
                    raise ValueError(f"the workload's arrival times after {self.now_s:g} s must be finite and in order")
                self._chunk, self._state["cursor"] = chunk, 0
        return status == engine.DECISION_DUE

    def place_queues(self, pools: ArrayLike) -> None:
        """Allocate a resource for each step's queue. `pools` has the index of a memory pool for each step.

        Raises:
            ValueError: If the queues are already placed, `pools` is invalid, or a pool has no free resource.
        """
        queue_pools = np.asarray(pools).tolist()
        if (
            self.queues
            or len(queue_pools) != len(self.workers_by_step)
            or not set(queue_pools) <= set(self.center.memory)
        ):
            raise ValueError(
                f"place_queues must be called once, with a memory pool for each of the "
                f"{len(self.workers_by_step)} steps; got "
                f"pools={queue_pools}"
            )
        for pool in queue_pools:
            self._acquire_resource(pool)
        self.queues = queue_pools

    def add(self, step: int, route: Route) -> int:
        """Start a worker.

        Args:
            step: The index in `center.steps`.
            route: The worker's pools and paths.

        Returns:
            The worker's index.

        Raises:
            ValueError: If `step` or `route` is invalid, or one of the pools has no free resource.
        """
        self._check_route(step, route)
        if not (self.free[route.memory] and self.free[route.compute]):
            raise ValueError(f"memory pool {route.memory} or compute pool {route.compute} has no free resource")
        worker = int(np.flatnonzero(self.workers["live"][: self._state["worker_count"][0] + 1] == 0)[0])
        record = self.workers[worker]
        record["step"], record["memory"], record["compute"] = (
            step,
            self._acquire_resource(route.memory),
            self._acquire_resource(route.compute),
        )
        self._store_route(worker, route)
        engine.start_worker(self._state, worker)
        self.workers_by_step[step].append(worker)
        return worker

    def release(self, worker: int) -> None:
        """Release the worker with the index `worker`. It finishes its current request first.

        Raises:
            KeyError: If there is no such worker.
        """
        route = self.routes.pop(worker)
        self.free[[route.memory, route.compute]] += 1
        self.workers_by_step[self.workers[worker]["step"]].remove(worker)
        engine.release_worker(self._state, worker)

    def reroute(self, worker: int, route: Route) -> None:
        """Replace the paths of the worker with the index `worker` by those of `route`.

        Raises:
            ValueError: If `route` has different pools, or invalid paths.
        """
        if (route.memory, route.compute) != (self.routes[worker].memory, self.routes[worker].compute):
            raise ValueError(
                f"route must keep memory pool {self.routes[worker].memory} and compute pool "
                f"{self.routes[worker].compute} of worker {worker}, but has {route.memory} and {route.compute}"
            )
        self._check_route(self.workers[worker]["step"], route)
        self._store_route(worker, route)
        engine.update_run_times(self._state)

    def build_outcome(self) -> Outcome:
        """Return the results from time 0, excluding the warm-up."""
        counters, meters = self._counters[-self.start_s :], self._meters[-self.start_s :]
        requests, dropped = counters["requests"].astype(np.int64), counters["dropped"].astype(np.int64)
        completed = requests - dropped
        latency_s = np.divide(
            counters["latency_s"], completed, out=np.full(completed.shape, np.nan), where=completed > 0
        )
        violated = (latency_s > self.center.limit_s) | (dropped > 0)
        rates = (np.diff(meters[field]).clip(0) for field in ("resource_s", "compute_j", "memory_j"))
        resources, compute_w, memory_w = rates
        meter = self._state[0]["ledger"]["meter"]
        power = build_metered_power(meter) if meter["step_count"] else None
        return Outcome(requests, dropped, latency_s, violated, resources, compute_w, memory_w, power)

    def _acquire_resource(self, pool: int) -> int:
        if not self.free[pool]:
            raise ValueError(f"pool {pool} has no free resource")
        self.free[pool] -= 1
        return engine.acquire_resource(self._state, *self._first_resource[pool : pool + 2])

    def _check_route(self, step: int, route: Route) -> None:
        center = self.center
        if not 0 <= step < len(self.queues) or route.memory not in center.memory or route.compute not in center.compute:
            raise ValueError(
                f"a worker needs a step that has a queue, a memory pool and a compute pool; got step={step}, "
                f"memory={route.memory} and compute={route.compute}"
            )
        waypoints = self.queues[step], route.memory, route.compute, self.queues[center.steps[step].next_step]
        for path, (start, end) in zip((route.inbound, route.paging, route.outbound), pairwise(waypoints), strict=True):
            if not self._is_valid_path(path, start, end):
                raise ValueError(f"the links {path} do not lead from {center.names[start]} to {center.names[end]}")

    def _is_valid_path(self, path: Path, start: int, end: int) -> bool:
        for link in path:
            if not 0 <= link < len(self.links) or self.center.tail[link] != start:
                return False
            start = self.center.head[link]
        return start == end and len(path) <= MAX_HOPS

    def _store_route(self, worker: int, route: Route) -> None:
        record = self.workers[worker]
        usage = self.center.list_link_usage(record["step"], route)
        record["local_s"], record["usage_count"] = self.center.local_s(record["step"], route.compute), len(usage)
        record["usage"][: len(usage)] = usage
        self.routes[worker] = route

    def _fill_state(self, seed: int) -> None:
        center, profile, state = self.center, self.center.profile, self._state[0]
        state["seed"], state["start_s"], state["now_s"] = seed, self.start_s, self.start_s
        state["more_arrivals"], state["alarmed"], state["free_request"] = True, NONE, NONE
        state["packet_s"], state["start_up_s"] = profile.network.packet_s, profile.start_s
        state["timeout_s"], state["variation"] = profile.give_up_s, profile.variation
        state["link_count"], state["step_count"], state["service_count"] = (
            len(center.tail),
            len(center.steps),
            len(center.services),
        )
        self._now_s, self._alarmed = self._state["now_s"], self._state["alarmed"]
        # Views of the records that a policy monitors.
        self.workers, self.links = state["worker"], state["link"][: len(center.tail)]
        self.steps, self.services = state["step"][: len(center.steps)], state["service"][: len(center.services)]
        self.links["lanes"], self.links["propagation_s"] = center.lanes, center.propagation_s
        self.links["latency_s"] = center.link_latency_s(0.0)
        self.steps["service"], self.steps["queue"], self.steps["idle"] = center.service_of, EMPTY_LIST, EMPTY_LIST
        self.steps["next_step"] = [NONE if step.is_last else step.next_step for step in center.steps]
        self.services["first_step"], self.services["entry_s"] = center.first_step, center.entry_s
        self.services["alarm_depth"], self.services["bucket_updated_s"] = INFINITE_TIME, self.start_s

    def _fill_resources(self) -> None:
        """Initialize the resources and the ledger. Each pool has a sleep sequence, and a free resource sleeps."""
        center, state = self.center, self._state[0]
        pools = [*center.compute, *center.memory]
        watts = [pool_type.watts for pool in pools if (pool_type := center.types[pool])]
        specs = [
            SequenceSpec(
                center.names[pool],
                (StateSpec("held", (("pool", pool_watts.idle),)), StateSpec("free", (("pool", pool_watts.asleep),))),
            )
            for pool, pool_watts in zip(pools, watts, strict=True)
        ]
        sequence_indices = np.repeat([pools.index(pool) for pool in sorted(pools)], center.size[sorted(pools)])
        fill_ledger(state["ledger"], specs, sequence_indices, self.start_s)
        state["compute_pool_count"], state["pool_count"] = len(center.compute), len(pools)
        resources = state["resource"][: len(sequence_indices)]
        resources["busy_w"] = np.array([pool_watts.busy - pool_watts.idle for pool_watts in watts])[sequence_indices]
        resources["busy_until_s"] = self.start_s


def _assign_services(workload: Workload, mix: Floats, seed: int) -> Iterator[tuple[Floats, NDArray[np.int32]]]:
    # One increasing cumulative table for all series, so that a single search samples every request's service.
    edges = (mix.cumsum(axis=1) / mix.sum(axis=1, keepdims=True) + np.arange(len(mix))[:, None]).ravel()
    rng = np.random.default_rng([seed, len(mix)])
    for times_s, series in workload.iter_chunks(seed):
        indices = np.searchsorted(edges, series + rng.random(len(series)), side="right")
        yield times_s.astype(float), (indices % mix.shape[1]).astype(np.int32)
