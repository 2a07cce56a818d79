"""Solves one allocation problem, and replays a policy over a workload."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np

from joulery_values.arguments import convert_arguments, convert_fields
from joulery_values.display import format_record
from optim.ddc.allocator import Allocator, Decision
from optim.ddc.checker import check
from optim.ddc.costs import Costs, Pricing, ResourceState
from optim.ddc.heuristic import run_ant_colony
from optim.ddc.loop import ControlLoop, Outlook
from optim.ddc.problem import Allocation, Problem
from optim.ddc.thresholds import Thresholds
from optim.ddc.user_policy import AllocationPolicy
from optim.formulation import Formulation
from optim.result import ImpossibleError, Result, SolverOutput, solve_with_fallback
from simcore.arrays import Floats, Ints
from simcore.arrivals import Workload
from simcore.ddc.center import Center, Route
from simcore.ddc.simulation import Outcome, Simulation
from simcore.steps import StepPower

POLICIES = ("plan", "dra-cwc", "ra-cnp", "np")
DEFAULT_GAP = 0.001
_HEURISTIC_NAME = "ant-colony"


@convert_arguments
def solve(problem: Problem, time_limit_s: float = 0.5, seed: int = 0, gap: float = DEFAULT_GAP) -> Result[Allocation]:
    """Solve one allocation problem with the ant colony, and then with the MILP from that warm start.

    The MILP is built only if the ant colony's cost is not within `gap` of `problem.bound`.

    Args:
        problem: The allocation problem.
        time_limit_s: The MILP's time limit. With 0, only the ant colony runs.
        seed: The random seed of both methods.
        gap: The relative optimality gap at which the search stops.

    Returns:
        The cheaper of the allocations that pass the checker.

    Raises:
        ImpossibleError: Neither method found a feasible allocation.
    """

    def solve_milp(start: Allocation | None) -> SolverOutput[Allocation]:
        if math.isinf(problem.bound) or (start is not None and (start @ problem.cost) * (1 - gap) <= problem.bound):
            return SolverOutput(None, problem.bound)
        from optim.ddc.model import solve_model

        return solve_model(problem, start, time_limit_s, gap, seed)

    return solve_with_fallback(
        _HEURISTIC_NAME, partial(run_ant_colony, problem, seed), solve_milp, partial(check, problem), seed
    )


def build_model(problem: Problem) -> Formulation[Allocation]:
    """Build the allocation MILP, to change, solve or export.

    It has every option of `problem`, because a user's constraint can make a dominated option part of the optimum.

    Args:
        problem: The allocation problem.

    Returns:
        The formulation. It minimizes the cost, and its solution is the number of selections of each option.

    Raises:
        ImpossibleError: A service exceeds its `budget_s` even with the fastest options.
        ValueError: The model would exceed the limit on the number of variables.
    """
    from optim.ddc.model import AllocationModel
    from optim.solver import get_skip_reason

    if reason := get_skip_reason(len(problem.cost), math.inf):
        raise ValueError(f"{reason}. Pass fewer options")
    if (is_over_budget := problem.slack_s[problem.service] < 0).any():
        service = problem.service[is_over_budget.argmax()]
        raise ImpossibleError(
            f"service {service} exceeds its budget_s of {problem.budget_s[service]:g} even with the fastest options"
        )
    # The solver's tolerances are absolute. The scale is that of the optimum, which prohibitive costs do not change.
    min_cost = np.minimum.reduceat(problem.cost, problem.option_offsets[:-1])
    cost_scale = float(min_cost.max() or min(problem.cost[problem.cost > 0], default=1.0))
    milp = AllocationModel(problem, np.arange(len(problem.cost)), cost_scale)
    milp.add_expressions()
    return Formulation(
        milp.model,
        read_solution=milp.read_allocation,
        assign_solution=milp.assign_allocation,
        check=partial(check, problem),
        heuristic_name=_HEURISTIC_NAME,
        heuristic=partial(run_ant_colony, problem),
        objective_scale=cost_scale,
    )


@dataclass(frozen=True)
class Replay:
    """The result of simulating one policy.

    Attributes:
        policy: The policy's name.
        outcome: The simulator's measurements for each scored second.
        worker_shortfall: The required workers that the pools or the cap did not allow, as [second, service].
        decisions: The allocator's actions, in order.
        workers: The worker counts by step, keyed by each time in seconds at which they changed.
        queues: The pool of each step's queue.
        routes: The routes of each step's workers at the end.
        cpu_s: The CPU time of the replay.
    """

    policy: str
    outcome: Outcome
    worker_shortfall: Ints
    decisions: list[Decision]
    workers: dict[float, Ints]
    queues: list[int]
    routes: list[list[Route]]
    cpu_s: float

    __repr__ = format_record


@dataclass(frozen=True)
class Planner:
    """Allocates the resources of a disaggregated data center under a policy, in simulation.

    Attributes:
        center: The pools, network and services.
        release_after_s: The time for which a surplus must last before workers are released. Infinite for never.
        allowance: The worker-seconds that `plan` aims to stay under, as a multiple of those of Eq. 17.
        time_limit_s: The time limit of each MILP.
        cap: The limit in watts on the pools and switches with every worker busy. Each step keeps one worker under any
            cap.
        seed: The random seed of the simulator and the solvers.
        thresholds: The latency and waiting thresholds, derived from `center`.

    Raises:
        ValueError: `cap` is negative at any time.
        ImpossibleError: The services cannot be deployed at their standard rates.
    """

    center: Center
    release_after_s: float = 300.0
    allowance: float = 1.05
    time_limit_s: float = 0.5
    cap: StepPower = field(default_factory=StepPower.constant)
    seed: int = 0
    thresholds: Thresholds = field(init=False, repr=False)

    __repr__ = format_record

    def __post_init__(self) -> None:
        convert_fields(self)
        if (min_cap_w := self.cap.watts.min()) < 0:
            raise ValueError(f"cap must not be negative, got {min_cap_w:g} W")
        object.__setattr__(self, "thresholds", Thresholds(self.center))

    @cached_property
    def _cost_functions(self) -> dict[str, Callable[[ResourceState], Costs]]:
        pricing = Pricing(self.center)
        functions = pricing.compute_plan_costs, pricing.dra_cwc, pricing.compute_ra_cnp_costs, pricing.compute_np_costs
        return dict(zip(POLICIES, functions, strict=True))

    def solve(self, problem: Problem) -> Result[Allocation]:
        """Solve one allocation problem with this planner's time limit and seed."""
        return solve(problem, self.time_limit_s, self.seed)

    @convert_arguments
    def replay(
        self,
        policy: str | AllocationPolicy,
        workload: Workload,
        outlook: Outlook,
        mix: Floats | None = None,
        progress: Callable[[float], None] | None = None,
        meter_window_s: float | None = None,
    ) -> Replay:
        """Simulate a workload under one policy.

        Args:
            policy: One of `POLICIES`, or a function of an `AllocationView`. That starts from DRA-CWC's deployment.
            workload: The request arrivals.
            outlook: The demand forecasts that the policy receives.
            mix: The fraction of each series that goes to each service, as [series, service]. With None, each series is
                one service.
            progress: A callback that receives the completed fraction.
            meter_window_s: If given, `outcome.power` has the exact power, for a meter that averages over this many
                seconds, or 0.

        Returns:
            The measurements and the decisions.

        Raises:
            ValueError: `policy` is unknown, or `workload`, `outlook` or `mix` does not match the services.
            PolicyError: The function returned an invalid decision.
        """
        if not callable(policy) and policy not in POLICIES:
            raise ValueError(f"policy must be one of {', '.join(POLICIES)}, got {policy!r}")
        start_cpu_s = time.thread_time()
        simulation = Simulation(self.center, workload, self.seed, mix)
        if meter_window_s is not None:
            simulation.record_power(meter_window_s)
        allocator = Allocator(
            simulation,
            self.thresholds,
            self._cost_functions[policy if isinstance(policy, str) else "dra-cwc"],
            enforce_thresholds=policy != "plan",
            solve=self.solve,
        )
        loop = ControlLoop(allocator, policy, outlook, self.cap, self.release_after_s, self.allowance, self.seed)
        shortfall = np.zeros((simulation.end_s - simulation.start_s + 1, len(self.center.services)), np.int64)
        while True:
            second = int(simulation.now_s - simulation.start_s)
            if (step_shortfall := loop.run_iteration(second)) is not None:
                shortfall[second] = np.bincount(self.center.service_of, step_shortfall)
            if progress and second % 256 == 0:
                progress(second / len(shortfall))
            if not simulation.advance():
                break
        scored_shortfall, cpu_s = shortfall[-simulation.start_s : -1], time.thread_time() - start_cpu_s
        routes = [[simulation.routes[worker] for worker in workers] for workers in simulation.workers_by_step]
        return Replay(
            policy if isinstance(policy, str) else getattr(policy, "__name__", "user"),
            simulation.build_outcome(),
            scored_shortfall,
            allocator.decisions,
            loop.worker_history,
            simulation.queues,
            routes,
            cpu_s,
        )
