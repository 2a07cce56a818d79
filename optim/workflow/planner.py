"""Runs one of the four scheduling methods, and returns its checked schedule with a lower bound."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, get_args

import numpy as np

from joulery_values.arguments import convert_arguments
from optim.formulation import Formulation
from optim.result import ImpossibleCapError, ImpossibleError, Result, SolverOutput, ViolationError, solve_with_fallback
from optim.workflow.bound import compute_lower_bound_s
from optim.workflow.checker import check
from optim.workflow.dispatch import Victim, fcfs
from optim.workflow.heuristic import heft
from optim.workflow.problem import Problem, Schedule
from optim.workflow.search import OPTIMALITY_FACTOR, improve_schedule
from simcore.steps import StepPower

Method = Literal["heft", "fcfs", "milp", "plan"]

DEFAULT_TIME_LIMIT_S = 2.0
_DEFAULT_MILP_TIME_LIMIT_S = 10.0
# Budgets are in counted work units, so results depend only on the seed. Together these take most of a core-second.
_SEARCH_WORK_PER_S = 2.2e8
_BOUND_WORK_PER_S = 4e7
_PLAN_MILP_MAX_TASKS = 16  # with more tasks, the search uses the time better
_PLAN_MILP_TIME_FRACTION = 0.7
_MAX_MODEL_SIZE = 60_000  # variables and constraints, which take a few seconds to build


@convert_arguments
def solve(
    problem: Problem,
    method: Method = "plan",
    time_limit_s: float | None = None,
    seed: int = 0,
    victim: Victim = "youngest",
    progress: Callable[[float], None] = lambda fraction: None,
) -> Result[Schedule]:
    """Schedule a workflow under its power cap, minimizing the makespan.

    Args:
        problem: The workflow, VM types and cap.
        method: "plan" (search, and the MILP for small workflows), "heft", "fcfs" or "milp".
        time_limit_s: The time limit of the search and the solver, in seconds. With None, "milp" gets 10 s, and the
            search does the work of `DEFAULT_TIME_LIMIT_S` with no wall-clock timeout.
        seed: The random seed of the search and the solver.
        victim: Which running task FCFS kills first when the cap decreases: "youngest" or "oldest".
        progress: Called with the fraction of the search that is done.

    Returns:
        The checked schedule. The objective is its makespan, and the bound is a lower bound on that, both in seconds.

    Raises:
        ValueError: If `method`, `victim` or `time_limit_s` is invalid.
        ImpossibleCapError: If no schedule was found within the cap.
    """
    if method not in get_args(Method) or victim not in get_args(Victim):
        raise ValueError(
            f"method must be one of {get_args(Method)} and victim one of {get_args(Victim)}, "
            f"but they are {method!r} and {victim!r}"
        )
    if time_limit_s is not None and not 0 <= time_limit_s < np.inf:
        raise ValueError(f"time_limit_s must be finite and not negative, but is {time_limit_s}")
    started_s = time.perf_counter()
    default_limit_s = _DEFAULT_MILP_TIME_LIMIT_S if method == "milp" else DEFAULT_TIME_LIMIT_S
    limit_s = default_limit_s if time_limit_s is None else time_limit_s
    bound_s = compute_lower_bound_s(
        problem, _BOUND_WORK_PER_S * (limit_s if method == "plan" else min(limit_s, DEFAULT_TIME_LIMIT_S))
    )
    spent_s = min(time.perf_counter() - started_s, limit_s / 4)  # any excess was import or compile time
    planner = _Planner(problem, bound_s, limit_s, np.inf if time_limit_s is None else limit_s - spent_s, seed, progress)
    if method == "plan":
        result = planner.run_plan(victim)
    elif method == "milp":
        result = planner.run_milp("heft", lambda: heft(problem), limit_s)
    else:
        result = planner.build_result(method, heft(problem) if method == "heft" else fcfs(problem, victim))
    bound_s = max(bound_s, result.bound or 0.0)
    # Summation order and solver tolerances can put a tight bound slightly above or below the objective.
    bound_s = result.objective if abs(bound_s - result.objective) <= 1e-6 * result.objective else bound_s
    return replace(result, bound=bound_s, time_s=time.perf_counter() - started_s)


@convert_arguments
def build_model(problem: Problem, horizon_s: float | None = None) -> Formulation[Schedule]:
    """Build the scheduling MILP, to change, solve or export. It is exact, and practical up to about 16 tasks.

    Args:
        problem: The workflow, VM types and cap.
        horizon_s: The latest end of a schedule in the model, in seconds. The default allows every assignment and
            every order of the tasks. Pass a larger value if your constraints delay tasks to given times.

    Returns:
        The formulation. It minimizes `model.makespan_s`, and its solution has the solver's own start times.

    Raises:
        ImpossibleError: No schedule can end by `horizon_s`.
        ValueError: `horizon_s` is not positive and finite, or the model would exceed the limit on its size.
    """
    from optim.solver import get_skip_reason
    from optim.workflow.model import ScheduleModel

    horizon_s = _compute_default_horizon_s(problem) if horizon_s is None else horizon_s
    if not 0 < horizon_s < np.inf:
        raise ValueError(f"horizon_s must be positive and finite, but is {horizon_s}")
    if reason := get_skip_reason(_estimate_model_size(problem, horizon_s), np.inf):
        raise ValueError(f"{reason}. Use fewer tasks or VMs, or fewer cap steps before horizon_s={horizon_s:g}")
    bound_s = compute_lower_bound_s(problem, _BOUND_WORK_PER_S)
    if bound_s == np.inf:
        raise ImpossibleCapError("the cap falls permanently before any schedule can end. Raise its last step")
    if bound_s > horizon_s * OPTIMALITY_FACTOR:
        raise ImpossibleError(f"every schedule takes at least {bound_s:g} s, which exceeds horizon_s={horizon_s:g}")
    milp = ScheduleModel(problem, bound_s, horizon_s, normalize_time=False)
    milp.add_expressions()
    return Formulation(
        milp.model,
        read_solution=milp.read_schedule,
        assign_solution=milp.assign_schedule,
        check=partial(check, problem),
        heuristic_name="heft",
        heuristic=partial(heft, problem),
        infeasibility_hint=f"every task must end by horizon_s={horizon_s:g}, an argument of build_model",
    )


def _compute_serial_duration_s(problem: Problem) -> float:
    """Return the time that the tasks take one at a time on their slowest VM types, with every transfer."""
    slowest_s = np.where(np.isfinite(problem.duration_s), problem.duration_s, 0).max(axis=1)
    return float(slowest_s.sum() + problem.transfer_s.sum())


def _compute_default_horizon_s(problem: Problem) -> float:
    """Return the earliest end of an interval of the serial duration in which the cap allows a VM of any type.

    If there is none, the interval starts at the cap's last step.
    """
    cap, duration_s = problem.effective_cap, _compute_serial_duration_s(problem) or 1.0
    low_times_s = np.r_[cap.times_s[cap.watts < problem.watts[problem.vm_counts > 0].max(initial=0)], np.inf]
    is_long_enough = low_times_s[np.searchsorted(low_times_s, cap.times_s)] >= cap.times_s + duration_s
    return float(cap.times_s[is_long_enough.argmax() if is_long_enough.any() else -1] + duration_s)


def _estimate_model_size(problem: Problem, horizon_s: float) -> int:
    """Estimate the number of variables and constraints without building the model."""
    node_count = len(problem.workflow) + int(np.searchsorted(problem.effective_cap.times_s, horizon_s))
    host_count = len(problem.vm_type_indices) if problem.distinguishes_vms else 0
    return 4 * node_count**2 + len(problem.workflow) ** 2 * host_count // 2


@dataclass(frozen=True)
class _Planner:
    problem: Problem
    bound_s: float
    limit_s: float
    search_timeout_s: float  # the remaining wall-clock time
    seed: int
    progress: Callable[[float], None]

    def build_result(self, method: str, schedule: Schedule, fallback: str | None = None) -> Result[Schedule]:
        """Check a schedule and wrap it in a result with no bound."""
        return Result(schedule, check(self.problem, schedule), None, method, fallback, self.seed, 0.0)

    def run_plan(self, victim: Victim) -> Result[Schedule]:
        """Run the search, and then the MILP if the workflow is small and a gap remains."""
        milp_s = self.limit_s * _PLAN_MILP_TIME_FRACTION if len(self.problem.workflow) <= _PLAN_MILP_MAX_TASKS else 0.0
        try:
            search_result = self._run_search(victim, self.limit_s - milp_s)
        except ImpossibleError:
            if not milp_s:
                raise
            return self.run_milp("heft", lambda: heft(self.problem), milp_s)
        if not milp_s or search_result.objective <= self.bound_s * OPTIMALITY_FACTOR:
            return search_result
        milp_result = self.run_milp(search_result.method, lambda: search_result.solution, milp_s)
        return replace(milp_result, fallback=search_result.fallback or milp_result.fallback)

    def run_milp(self, heuristic_name: str, heuristic: Callable[[], Schedule], limit_s: float) -> Result[Schedule]:
        """Solve the MILP with the schedule of `heuristic` as its warm start and fallback."""
        return solve_with_fallback(
            heuristic_name,
            heuristic,
            lambda initial: self._solve_model(initial, limit_s),
            partial(check, self.problem),
            self.seed,
        )

    def _run_search(self, victim: Victim, limit_s: float) -> Result[Schedule]:
        problem = self.problem
        try:
            method, initial = "heft", heft(problem)
        except ImpossibleError as error:
            return self._search_with_relaxed_cap(error, victim, limit_s)
        with suppress(ImpossibleError):
            if (fcfs_schedule := fcfs(problem, victim)).makespan_s < initial.makespan_s:
                method, initial = "fcfs", Schedule(fcfs_schedule.vm, fcfs_schedule.start_s, fcfs_schedule.end_s)
        work_budget = _SEARCH_WORK_PER_S * limit_s
        schedule, timed_out = improve_schedule(
            problem, initial, self.bound_s, work_budget, self.search_timeout_s, self.seed, self.progress
        )
        fallback = f"the search reached its time limit of {self.limit_s:g} s" if timed_out else None
        return self.build_result(method if schedule is initial else "search", schedule, fallback)

    def _search_with_relaxed_cap(self, heft_error: ImpossibleError, victim: Victim, limit_s: float) -> Result[Schedule]:
        """Search with the cap's last step raised to its peak, and check the result against the real cap.

        This is for a cap that falls permanently before HEFT finishes. If the check fails, `heft_error` is raised.
        """
        cap = self.problem.cap
        if self.bound_s < np.inf:
            relaxed = replace(self.problem, cap=StepPower(cap.times_s, np.r_[cap.watts[:-1], cap.watts.max()]))
            result = replace(self, problem=relaxed)._run_search(victim, limit_s)
            with suppress(ViolationError):
                return self.build_result(result.method, result.solution, result.fallback)
        raise heft_error

    def _solve_model(self, initial: Schedule | None, limit_s: float) -> SolverOutput[Schedule]:
        problem = self.problem
        if self.bound_s == np.inf or self.bound_s == 0:
            return SolverOutput(None)
        horizon_s = initial.makespan_s if initial else self._compute_serial_makespan_s()
        if (size := _estimate_model_size(problem, horizon_s)) > _MAX_MODEL_SIZE:
            return SolverOutput(
                None,
                termination_reason=f"the model would have about {size:,} variables and constraints, "
                f"over the limit of {_MAX_MODEL_SIZE:,}",
            )
        from optim.solver import get_skip_reason
        from optim.workflow.model import ScheduleModel

        if reason := get_skip_reason(size, limit_s):
            return SolverOutput(None, termination_reason=reason)
        return ScheduleModel(problem, self.bound_s, horizon_s).solve(initial, limit_s, self.seed)

    def _compute_serial_makespan_s(self) -> float:
        """Return a horizon within which some schedule ends, if any schedule exists."""
        return float(self.problem.effective_cap.times_s[-1] + _compute_serial_duration_s(self.problem))
