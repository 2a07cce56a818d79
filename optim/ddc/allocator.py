"""Chooses the pools and paths of queues and workers, and applies those choices to the simulation."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from optim.ddc.costs import Costs, ResourceState
from optim.ddc.options import CandidateGenerator, Options
from optim.ddc.problem import RELATIVE_TOLERANCE, Allocation, Problem
from optim.ddc.thresholds import Thresholds
from optim.result import ImpossibleError, Result
from simcore.arrays import Floats, Ints
from simcore.ddc.center import Route
from simcore.ddc.simulation import Simulation

MAX_LINK_UTILIZATION = 0.8  # new workers may load a link up to this fraction of its capacity
MIN_REROUTE_GAIN = 0.02  # the fraction of its run time that a reroute must save, if no threshold is enforced
BEST_EFFORT = "best-effort"


class Decision(NamedTuple):
    """One action of the allocator, which is a row of decisions.csv.

    Attributes:
        time_s: The simulation time.
        action: "queue", "add", "reroute" or "release".
        number: The number of workers or queues.
        method: The method that produced the placement. Empty for a release.
        cost: The objective value of the placement.
        gap: The relative optimality gap, if known.
        fallback: The reason that the MILP did not finish, or that no placement was feasible.
        cpu_s: The CPU time of the decision.
    """

    time_s: float
    action: str
    number: int
    method: str = ""
    cost: float = np.nan
    gap: float | None = None
    fallback: str | None = None
    cpu_s: float = 0.0


class Allocator:
    """Adds, releases and reroutes the workers of one simulation.

    With `enforce_thresholds`, it enforces Eqs. 16 and 18 at the standard values, as the paper's allocator does.

    Attributes:
        peak_per_s: The forecast's highest median, in requests per second by service. The control loop updates it.
        wait_s: The waiting threshold of Eq. 7, by step. `deploy_services` sets it.
        cost_function: Computes the costs of the next placement.
        decisions: The actions so far, in order.
    """

    def __init__(
        self,
        simulation: Simulation,
        thresholds: Thresholds,
        cost_function: Callable[[ResourceState], Costs],
        enforce_thresholds: bool,
        solve: Callable[[Problem], Result[Allocation]],
    ) -> None:
        self.simulation, self.center, self.thresholds = simulation, simulation.center, thresholds
        self.cost_function, self._enforce_thresholds, self._solve = cost_function, enforce_thresholds, solve
        self.peak_per_s = thresholds.standard_per_s[self.center.first_step]
        self.wait_s = np.zeros(len(self.center.steps))
        self.decisions: list[Decision] = []
        self._allocated = np.zeros((len(self.center.services), len(self.center.names)), np.int64)
        self._standard_s: dict[int, float] = {}  # by worker
        self._start_cpu_s = 0.0

    def deploy_services(self) -> None:
        """Place the queues, then the workers for the standard rates, and set the waiting thresholds."""
        self._place_queues()
        self.add_workers(self.thresholds.first_workers)
        for step in range(len(self.wait_s)):
            # The initial counts assume the fastest pools, so a step on slower ones can be overloaded.
            while np.isinf(wait_s := self._compute_standard_wait_s(step)) and self.free_worker_slots:
                self.add_workers((np.arange(len(self.wait_s)) == step).astype(np.int64))
            self.wait_s[step] = min(wait_s, self.center.limit_s[self.center.service_of[step]])

    @property
    def free_worker_slots(self) -> int:
        """The number of additional workers that the free resources allow."""
        free = self.simulation.free
        return int(min(free[self.center.memory].sum(), free[self.center.compute].sum()))

    def add_workers(self, counts: Ints) -> None:
        """Add `counts[step]` workers to each step. If no placement is feasible, use the fastest free pools."""
        self._start_cpu_s = time.thread_time()
        steps, generator = np.flatnonzero(counts).tolist(), self._create_generator()
        options_by_step = {step: self._generate_free_options(generator, step) for step in steps}
        try:
            result = self._solve(self._problem(generator, options_by_step, counts))
        except ImpossibleError as error:
            for step in np.repeat(steps, counts[steps]).tolist():
                options = self._generate_free_options(generator, step)
                self._start_worker(step, generator.build_route(step, options, int(options.current_s.argmin())))
            self._record_decision("add", int(counts.sum()), str(error))
            return
        for step, route in _decode_allocation(generator, options_by_step, result.solution):
            self._start_worker(step, route)
        self._record_decision("add", int(counts.sum()), result)

    def release_workers(self, counts: Ints) -> None:
        """Release the `counts[step]` slowest workers of each step."""
        simulation = self.simulation
        for step in np.repeat(np.arange(len(counts)), counts):
            workers = simulation.workers_by_step[step][::-1]
            worker = workers[simulation.workers["run_s"][workers].argmax()]
            route = simulation.routes[worker]
            self._allocated[self.center.service_of[step], [route.memory, route.compute]] -= 1
            simulation.release(worker)
        self.decisions.append(Decision(simulation.now_s, "release", int(counts.sum())))

    def congested(self, workers: Sequence[int]) -> int | None:
        """Return the first of `workers` that has a path over its latency threshold (Eq. 16), or None."""
        simulation = self.simulation
        excess_s = (
            simulation.links["latency_s"] - np.multiply(self.thresholds.link_s, 1 + RELATIVE_TOLERANCE)
        ).tolist()
        for worker in workers:
            route, link_excess_s = simulation.routes[worker], excess_s[self._get_service(worker)]
            if any(
                sum(link_excess_s[link] for link in path) > 0 for path in (route.paging, route.inbound, route.outbound)
            ):
                return worker
        return None

    def reroute_worker(self, worker: int) -> None:
        """Move `worker` to better paths between its current pools, if there are any."""
        self._start_cpu_s = time.thread_time()
        record, current_route = self.simulation.workers[worker], self.simulation.routes[worker]
        step, generator = int(record["step"]), self._create_generator()
        options = generator.generate_options(step, np.array([current_route.memory]), np.array([current_route.compute]))
        improves = [
            self._is_improvement(worker, generator.build_route(step, options, index), run_s)
            for index, run_s in enumerate(options.current_s)
        ]
        if not any(improves):
            return
        options_by_step = {step: options.select_rows(np.array(improves))}
        try:
            result = self._solve(self._problem(generator, options_by_step, np.ones(len(self.wait_s), np.int64), worker))
        except ImpossibleError:
            return
        ((_, route),) = _decode_allocation(generator, options_by_step, result.solution)
        self.simulation.reroute(worker, route)
        self._standard_s[worker] = self.thresholds.run_s(step, route)
        self._record_decision("reroute", 1, result)

    def _is_improvement(self, worker: int, route: Route, run_s: float) -> bool:
        """Return whether `route`, with run time `run_s`, is better than the worker's current route.

        It must be faster. If thresholds are enforced, it must also have fewer paths that violate Eq. 16. Otherwise it
        must save more than `MIN_REROUTE_GAIN`.
        """
        relative_gain = 1 - run_s / self.simulation.workers[worker]["run_s"]
        if relative_gain <= 0 or not self._enforce_thresholds:
            return relative_gain > MIN_REROUTE_GAIN
        excess_s = self.simulation.links["latency_s"] - self.thresholds.link_s[self._get_service(worker)] * (
            1 + RELATIVE_TOLERANCE
        )
        new_violations, old_violations = (
            sum(excess_s[list(path)].sum() > 0 for path in (candidate.inbound, candidate.paging, candidate.outbound))
            for candidate in (route, self.simulation.routes[worker])
        )
        return new_violations < old_violations

    def _place_queues(self) -> None:
        self._start_cpu_s = time.thread_time()
        center, step_count = self.center, len(self.center.steps)
        pools, zero_s = np.tile(center.memory, step_count), np.zeros(step_count)
        requirement, cost = np.repeat(np.arange(step_count), len(center.memory)), self._compute_costs().pool[pools]
        usage, no_limit_s = np.eye(len(center.names))[pools], np.full(len(center.services), np.inf)
        result = self._solve(
            Problem(
                count=np.ones(step_count, int),
                service=center.service_of,
                current_time_s=zero_s,
                budget_s=no_limit_s,
                requirement=requirement,
                cost=cost,
                time_s=np.zeros_like(cost),
                usage=usage,
                capacity=center.size,
            )
        )
        self.simulation.place_queues(pools[result.solution > 0])
        np.add.at(self._allocated, (center.service_of, np.array(self.simulation.queues)), 1)
        self._record_decision("queue", step_count, result)

    def _problem(
        self,
        generator: CandidateGenerator,
        options_by_step: Mapping[int, Options],
        counts: Ints,
        rerouted_worker: int | None = None,
    ) -> Problem:
        """Build the allocation problem. A `rerouted_worker` keeps its resources, and its run time is ignored."""
        center, steps = self.center, list(options_by_step)
        all_options = Options(*map(np.concatenate, zip(*options_by_step.values(), strict=True)))
        requirement = np.repeat(np.arange(len(steps)), [len(options.cost) for options in options_by_step.values()])
        pool_usage = np.zeros((len(requirement), len(center.names)))
        for pools in (all_options.memory, all_options.compute):
            pool_usage[np.arange(len(requirement)), pools] = rerouted_worker is None
        link_usage, headroom_per_s = self._compute_link_usage(generator, options_by_step, counts)
        max_run_s = np.array(
            [
                max((self._standard_s[worker] for worker in workers if worker != rerouted_worker), default=0.0)
                for workers in self.simulation.workers_by_step
            ]
        )
        fixed_s = self.wait_s + max_run_s
        fixed_s[steps] = self.wait_s[steps]
        budget_s = center.limit_s - center.entry_s - np.bincount(center.service_of, fixed_s)
        time_s = all_options.standard_s
        if not self._standard_s:  # at deployment, an option's time includes the waiting threshold that it implies
            step_of = np.array(steps)[requirement]
            time_s = time_s + np.minimum(
                list(map(self.thresholds.wait_s, step_of, counts[step_of], time_s, strict=True)), 1e6
            )
        return Problem(
            count=counts[steps],
            service=center.service_of[steps],
            current_time_s=max_run_s[steps],
            budget_s=budget_s if self._enforce_thresholds else np.full_like(budget_s, np.inf),
            requirement=requirement,
            cost=all_options.cost,
            time_s=time_s,
            usage=np.hstack([pool_usage, link_usage]),
            capacity=np.r_[self.simulation.free, headroom_per_s],
        )

    def _compute_link_usage(
        self, generator: CandidateGenerator, options_by_step: Mapping[int, Options], counts: Ints
    ) -> tuple[Floats, Floats]:
        """Return the traffic as [option, link] and the headroom by link, for the links that could saturate."""
        center, worker_counts = self.center, list(map(len, self.simulation.workers_by_step))
        headroom_per_s = (MAX_LINK_UTILIZATION * center.capacity_per_s - self.simulation.links["packets_per_s"]).clip(0)
        worker_per_s = self.peak_per_s[center.service_of] / (worker_counts + counts).clip(1)
        usage_by_step = {
            step: worker_per_s[step] * generator.count_packets(step, options)
            for step, options in options_by_step.items()
        }
        can_saturate = sum(counts[step] * usage.max(axis=0) for step, usage in usage_by_step.items()) > headroom_per_s
        return np.vstack([usage[:, can_saturate] for usage in usage_by_step.values()]), headroom_per_s[can_saturate]

    def _compute_costs(self) -> Costs:
        simulation = self.simulation
        return self.cost_function(
            ResourceState(simulation.free, self._allocated, simulation.links["packets_per_s"], self.peak_per_s)
        )

    def _create_generator(self) -> CandidateGenerator:
        return CandidateGenerator(self.simulation, self.thresholds, self._compute_costs(), self._enforce_thresholds)

    def _generate_free_options(self, generator: CandidateGenerator, step: int) -> Options:
        free = self.simulation.free
        return generator.generate_options(
            step, *(pools[free[pools] > 0] for pools in (self.center.memory, self.center.compute))
        )

    def _start_worker(self, step: int, route: Route) -> None:
        self._standard_s[self.simulation.add(step, route)] = self.thresholds.run_s(step, route)
        self._allocated[self.center.service_of[step], [route.memory, route.compute]] += 1

    def _get_service(self, worker: int) -> int:
        return self.center.steps[self.simulation.workers["step"][worker]].service

    def _compute_standard_wait_s(self, step: int) -> float:
        workers = self.simulation.workers_by_step[step]
        return self.thresholds.wait_s(
            step, len(workers), float(np.mean([self._standard_s[worker] for worker in workers]))
        )

    def _record_decision(self, action: str, count: int, result: Result[Allocation] | str) -> None:
        """Append a decision. `result` is the solver's result, or the reason for a best-effort placement."""
        decision = Decision(self.simulation.now_s, action, int(count), cpu_s=time.thread_time() - self._start_cpu_s)
        self.decisions.append(
            decision._replace(method=BEST_EFFORT, fallback=result)
            if isinstance(result, str)
            else decision._replace(
                method=result.method, cost=result.objective, gap=result.gap, fallback=result.fallback
            )
        )


def _decode_allocation(
    generator: CandidateGenerator, options_by_step: Mapping[int, Options], allocation: Allocation
) -> list[tuple[int, Route]]:
    counts_by_step = np.split(allocation, np.cumsum([len(options.cost) for options in options_by_step.values()])[:-1])
    return [
        (step, generator.build_route(step, options, index))
        for (step, options), counts in zip(options_by_step.items(), counts_by_step, strict=True)
        for index in np.repeat(np.arange(len(counts)), counts).tolist()
    ]
