"""Schedules the workflows, and simulates the schedule and its baselines with noisy runtimes."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

from flows import progress
from flows.errors import wrap_setting_errors
from flows.sections import Context
from flows.workloads.base import (
    BudgetPair,
    FlexibleLoad,
    LoadForecast,
    PowerBudget,
    PowerReservation,
    SiteContext,
    get_site_catalogue,
)
from flows.workloads.deferral import DeferralMetrics, compute_energy_cost
from flows.workloads.workflows.deferral import delay_cap, estimate_cost, select_delay_s
from flows.workloads.workflows.inputs import Inputs, convert_scheduler_errors
from flows.workloads.workflows.result import BudgetMakespans
from optim.cost_signal import CostSignal
from optim.result import ImpossibleError, PolicyError, Result
from optim.workflow import Problem, Schedule, run_policy, schedule
from optim.workflow.dispatch import fcfs
from optim.workflow.heuristic import heft
from optim.workflow.replay import replay_schedule
from simcore.steps import StepPower, combine_powers

# The default replay count is the event budget divided by the events of one replay, within these bounds.
_MIN_REPLAYS, _MAX_REPLAYS, _EVENT_BUDGET = 5, 100, 500_000


@dataclass(frozen=True)
class Plan:
    """The schedules of the validation and of the coming horizon, which are the same without a budget.

    Attributes:
        inputs: The inputs, with the site's catalogue applied.
        budget: The site's budget, if any.
        problem: The problem of the validation, whose window the other workloads share.
        result: Its solution.
        horizon_problem: The problem that starts now, under the coming budget.
        horizon_schedule: Its solution.
        deferral: The effect of `max_delay` on the validation.
    """

    inputs: Inputs
    budget: PowerBudget | None
    problem: Problem
    result: Result[Schedule]
    horizon_problem: Problem
    horizon_schedule: Schedule
    deferral: DeferralMetrics | None = None


@dataclass(frozen=True)
class Simulations:
    """The plan, its baselines and their replays.

    Attributes:
        schedules: By method or user's policy, the selected one first. A baseline that cannot finish is absent.
        replays: The content of replays.csv.
        reservation: The answer to the budget, if there is one.
        makespans: The makespans behind `reservation`.
    """

    schedules: Mapping[str, Schedule]
    replays: pd.DataFrame
    reservation: PowerReservation | None = None
    makespans: BudgetMakespans | None = None


def forecast_load(inputs: Inputs, site: SiteContext | None, context: Context) -> LoadForecast:
    """Return the power of all tasks, which are known in advance, under FCFS and the section's highest cap."""
    if not site:
        return LoadForecast(max_delay_s=inputs.settings.max_delay)
    inputs, zero = _apply_site(inputs, site), StepPower.constant(0.0)
    with convert_scheduler_errors(inputs.settings, ValueError):
        problem = inputs.build_problem(StepPower.constant(inputs.cap.watts.max()))
        power = problem.compute_power(fcfs(problem, inputs.settings.victim).attempts)
    upper = StepPower.constant(inputs.compute_max_power_w()).truncate_at(power.times_s[-1])
    series = zero, power, upper, power if inputs.settings.max_delay else zero
    load = FlexibleLoad(*(BudgetPair(entry, entry) for entry in series))
    return LoadForecast(flexible_load=load, max_delay_s=inputs.settings.max_delay)


def optimize_plan(inputs: Inputs, forecast: LoadForecast, budget: PowerBudget | None, seed: int) -> Plan:
    """Schedule the workflows for the validation, and again from now if that is later than time 0."""
    inputs = _apply_site(inputs, budget.site if budget else None)
    with convert_scheduler_errors(inputs.settings, ValueError, budget):
        if budget:
            problem, horizon_problem = map(inputs.build_problem, _compute_caps(inputs, budget))
        else:
            problem = horizon_problem = inputs.build_problem(inputs.cap)
    with convert_scheduler_errors(inputs.settings, ImpossibleError, budget):
        result = _solve_problem(inputs, problem, seed)
        horizon_result = _solve_problem(inputs, horizon_problem, seed) if budget and budget.site.now_s else result
    deferral = None
    if inputs.settings.max_delay and budget and (signal := budget.cost_signal):
        undeferred_cost = _compute_task_cost(problem, result.solution, budget.price)
        problem, result, delay_s = _defer_start(inputs, problem, result, signal, seed)
        horizon_problem, horizon_result, _ = (
            _defer_start(inputs, horizon_problem, horizon_result, signal.shift_origin(budget.site.now_s), seed)
            if budget.site.now_s
            else (problem, result, delay_s)
        )
        deferral = DeferralMetrics(
            max_delay_s=inputs.settings.max_delay,
            deferred_count=len(inputs.task_counts) if delay_s else 0,
            added_wait_s=delay_s,
            energy_cost=_compute_task_cost(problem, result.solution, budget.price),
            undeferred_energy_cost=undeferred_cost,
        )
    return Plan(inputs, budget, problem, result, horizon_problem, horizon_result.solution, deferral)


def simulate_policies(inputs: Inputs, plan: Plan, seed: int) -> Simulations:
    """Run the baselines and users' policies, replay each schedule with noise, and derive the power reservation."""
    settings = inputs.settings
    schedules: dict[str, Schedule] = {settings.method: plan.result.solution}
    with suppress(ImpossibleError):
        schedules["heft"] = schedules.get("heft") or heft(plan.problem)
    with suppress(ImpossibleError):
        schedules["fcfs"] = schedules.get("fcfs") or fcfs(plan.problem, settings.victim)
    for name, policy in inputs.user_policies.items():
        with wrap_setting_errors(f"user_policies.{name}", PolicyError):
            schedules[name] = run_policy(plan.problem, policy, seed)
    with convert_scheduler_errors(settings, ImpossibleError, plan.budget):
        replays = _replay_schedules(plan, schedules, seed)
        if plan.budget:
            return Simulations(schedules, replays, *_reserve_power(plan, replays))
    return Simulations(schedules, replays)


def _apply_site(inputs: Inputs, site: SiteContext | None) -> Inputs:
    inputs = inputs.align_cap(site) if site else inputs
    if inputs.vm_types:
        return inputs
    return inputs.apply_catalogue({name: power.process_w for name, power in get_site_catalogue(site).items()})


def _defer_start(
    inputs: Inputs, problem: Problem, result: Result[Schedule], signal: CostSignal, seed: int
) -> tuple[Problem, Result[Schedule], float]:
    """Schedule again from the start with the lowest cost, and return that and its delay unless it costs more."""
    power = problem.compute_power(result.solution.attempts)
    if delay_s := select_delay_s(power, signal, inputs.settings.max_delay):
        with suppress(ImpossibleError):
            delayed_problem = inputs.build_problem(delay_cap(problem.cap, delay_s))
            delayed_result = _solve_problem(inputs, delayed_problem, seed)
            delayed_power = delayed_problem.compute_power(delayed_result.solution.attempts)
            if estimate_cost(delayed_power, signal) < estimate_cost(power, signal):
                return delayed_problem, delayed_result, delay_s
    return problem, result, 0.0


def _compute_task_cost(problem: Problem, solution: Schedule, price: StepPower | None) -> float | None:
    power = problem.compute_power(solution.attempts)
    return compute_energy_cost(power.times_s[:-1], power.times_s[1:], power.watts[:-1] * np.diff(power.times_s), price)


def _compute_caps(inputs: Inputs, budget: PowerBudget) -> BudgetPair:
    """Limit the section's own cap to its `share` of the headroom, or to one VM if the headroom allows that."""
    vm_w = max(vm_type.watts for vm_type in inputs.vm_types)

    def compute_cap_w(own_cap_w: np.ndarray, headroom_w: np.ndarray, share_w: np.ndarray) -> np.ndarray:
        return np.minimum(own_cap_w, np.minimum(headroom_w, np.maximum(share_w, vm_w)))

    own_cap = BudgetPair(inputs.cap, inputs.cap.shift_origin(budget.site.now_s))
    return own_cap.map_watts(compute_cap_w, budget.limit, budget.share or budget.limit)


def _solve_problem(inputs: Inputs, problem: Problem, seed: int) -> Result[Schedule]:
    settings, report_progress = inputs.settings, partial(progress.report_progress, "Scheduling")
    report_progress(0)
    result = schedule(problem, settings.method, settings.time_limit, seed, settings.victim, report_progress)
    report_progress(1)
    return result


def _replay_schedules(plan: Plan, schedules: Mapping[str, Schedule], seed: int) -> pd.DataFrame:
    settings, problem, rows = plan.inputs.settings, plan.problem, []
    event_count = len(problem.workflow) + np.searchsorted(
        problem.effective_cap.times_s, plan.result.solution.makespan_s
    )
    default_count = int(np.clip(_EVENT_BUDGET // event_count, _MIN_REPLAYS, _MAX_REPLAYS))
    count = default_count if settings.replays is None else settings.replays
    for index, (method, solution) in enumerate(schedules.items()):
        progress.report_progress("Replaying", index, len(schedules))
        outcomes = replay_schedule(
            problem, None if method == "fcfs" else solution, settings.noise, count, seed, settings.victim
        )
        rows += [(method, number, *outcome) for number, outcome in enumerate(outcomes, 1)]
    progress.report_progress("Replaying", 1)
    return pd.DataFrame(rows, columns=["method", "replay", "makespan_s", "killed", "energy_j", "over_cap_w"])


def _reserve_power(plan: Plan, replays: pd.DataFrame) -> tuple[PowerReservation, BudgetMakespans]:
    """Reserve the cap until the slowest replay ends, so that a late task cannot exceed the site's cap."""
    inputs, solution, horizon_makespan_s = plan.inputs, plan.result.solution, plan.horizon_schedule.makespan_s
    # Business as usual has the plan's maximum VM count, and ignores dips of the site's cap.
    max_cap_w = plan.problem.cap.watts.max()
    baseline_problem = inputs.build_problem(combine_powers(lambda cap_w: cap_w.clip(max=max_cap_w), inputs.cap))
    baseline = fcfs(baseline_problem, inputs.settings.victim)
    makespans_s = replays.loc[replays["method"] == inputs.settings.method, "makespan_s"].to_numpy(float)
    slowest_s = makespans_s[np.isfinite(makespans_s)].max(initial=solution.makespan_s)
    slowdown = slowest_s / solution.makespan_s if solution.makespan_s else 1.0
    reserve = BudgetPair(
        _compute_reserve(plan.problem, solution, slowest_s),
        _compute_reserve(plan.horizon_problem, plan.horizon_schedule, slowdown * horizon_makespan_s),
    )
    return (
        PowerReservation(
            reserve=reserve,
            baseline_power=baseline_problem.compute_power(baseline.attempts),
            max_power_w=inputs.compute_max_power_w(),
        ),
        BudgetMakespans(horizon_s=horizon_makespan_s, baseline_s=baseline.makespan_s, slowest_replay_s=slowest_s),
    )


def _compute_reserve(problem: Problem, solution: Schedule, until_s: float) -> StepPower:
    """Late tasks stay on their VMs, so the power never exceeds the sum over the VMs of `solution`."""
    max_w = problem.watts[problem.vm_type_indices[np.unique(solution.attempts.vm)]].sum()
    return combine_powers(lambda allowed_w: allowed_w.clip(max=max_w), problem.effective_cap).truncate_at(until_s)
