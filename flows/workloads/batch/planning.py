"""Replays the job log under the exported controls, the selected policy, the other policies and the shed window."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from flows import progress
from flows.errors import InputError, InsufficientPowerError, SettingError, wrap_setting_errors
from flows.workloads.base import LoadForecast, PowerBudget
from flows.workloads.batch.baseline import estimate_uncapped_draw, replay_recorded_starts, replay_unlimited
from flows.workloads.batch.controller import plan_controller_horizon, replay_controller
from flows.workloads.batch.controls import Controls, mask_lost_jobs, plan_controls
from flows.workloads.batch.horizon import InitialState, build_initial_state
from flows.workloads.batch.inputs import Inputs, apply_site_analyses
from flows.workloads.batch.result import CONTROLLER, RECORDED, RESERVATIONS, USER
from flows.workloads.batch.scenario import ScenarioSetup, build_scenario, select_jobs
from flows.workloads.deferral import DeferralMetrics
from optim.caps import POLICIES, Replay, Scenario, Window, compute_shed_curve
from optim.caps.admission_margin import replay_within_limit
from optim.caps.shedding import ShedPoint, find_busiest_window
from simcore.batch.simulation import Outcome
from simcore.steps import StepPower, combine_powers

_MAX_DEFAULT_JOBS = 200_000  # above this, the other policies and the shed curve run only on request
_DEFAULT_POLICY = "plan"


@dataclass(frozen=True)
class Plan:
    """The exported controls, and the decisions of the selected policy.

    Attributes:
        inputs: The inputs, with the site's analyses applied.
        budget: The site's budget, if any.
        limit: The minimum of the section's own limit and the budget's. It applies to the upper bound.
        setup: The jobs of the log and the queue, with `limit` converted to a limit on the nodes' power.
        backtest: The scenario with only the log's jobs. None if it has none.
        state: The running jobs.
        horizon_limit: The limit from now on.
        controls: The device caps and the reservations. With a controller, the horizon is the controller's.
        headline_policy: The name of the policy whose figures are the section's.
        selected_policy: The name of the policy that `policy` or `user_policy` selects.
        replays: The log replayed under those two, the headline first. Their power includes the base power.
        admission_margins: By policy, the margin on predicted job power with which its replay held the limit.
        deferral: The effect of `max_delay` on the controller's replay.
    """

    inputs: Inputs
    budget: PowerBudget | None
    limit: StepPower
    setup: ScenarioSetup
    backtest: Scenario | None
    state: InitialState
    horizon_limit: StepPower
    controls: Controls
    headline_policy: str
    selected_policy: str
    replays: Mapping[str, Replay]
    admission_margins: Mapping[str, float]
    deferral: DeferralMetrics | None = None

    @property
    def admission_margin(self) -> float:
        """The margin of the controller if there is one, and otherwise that of the selected policy."""
        return self.admission_margins.get(CONTROLLER, self.admission_margins[self.selected_policy])

    @property
    def outcome(self) -> Outcome:
        """The outcome of the headline policy."""
        return self.replays[self.headline_policy].outcome


class ShedCurve(NamedTuple):
    """The cost of each lower limit in `window`. `points` is empty if no job runs in the window."""

    window: Window
    points: Sequence[ShedPoint]


@dataclass(frozen=True)
class Simulations:
    """The replays that the plan is compared with.

    Attributes:
        replays: By policy, the headline first.
        shed_curve: None if it is disabled.
        baseline: EASY under the section's own limit. None without a budget.
        unlimited: EASY with no limit, which simulates the recorded schedule. None if the log has no start times.
        notes: Which optional results were omitted and how to enable them, and the admission margins.
        warnings: What is doubtful in the recorded schedule.
    """

    replays: Mapping[str, Replay]
    shed_curve: ShedCurve | None
    baseline: Outcome | None
    unlimited: Outcome | None
    notes: Sequence[str]
    warnings: Sequence[str]


def optimize_plan(inputs: Inputs, forecast: LoadForecast, budget: PowerBudget | None, seed: int) -> Plan:
    """Fit the cap curves, replay the log under the selected policy, and derive the controls from that.

    Raises:
        InsufficientPowerError: If there is a `budget`, the queue is empty, and no job starts for lack of power.
        InputError: If the queue is empty, and no job starts otherwise.
    """
    site = budget.site if budget else None
    inputs = apply_site_analyses(inputs, site)
    settings, log = inputs.settings, inputs.log
    limit = combine_powers(np.minimum, inputs.limit, budget.limit.validation) if budget else inputs.limit
    nodes_limit = inputs.bound.convert_limit(limit, inputs.floor_w)
    setup = build_scenario(log.jobs, inputs.pools, nodes_limit, settings.applications, seed, log.queue)
    backtest = select_jobs(setup.scenario, slice(len(log.jobs))) if len(log.jobs) else None
    state = build_initial_state(inputs, setup, site)
    horizon_limit = inputs.limit.shift_origin(state.now_s)
    if budget:
        horizon_limit = combine_powers(np.minimum, horizon_limit, budget.limit.horizon)
    selected = USER if settings.user_policy else settings.policy or _DEFAULT_POLICY
    is_enforced = inputs.has_exports or (budget and not (settings.policy or settings.user_policy))
    headline = CONTROLLER if settings.has_controller else RESERVATIONS if is_enforced else selected
    selected_replay, margin = _replay_policy(inputs, backtest, selected, seed)
    replayed_log = backtest if headline == RESERVATIONS or _should_compare(inputs) else None
    nodes_horizon_limit = inputs.bound.convert_limit(horizon_limit, inputs.floor_w)
    controls = plan_controls(inputs, setup, state, nodes_horizon_limit, replayed_log, selected_replay.outcome)
    replays, margins = {selected: selected_replay}, {selected: margin}
    deferral = None
    if headline == CONTROLLER:
        controller_replay, margins[CONTROLLER], deferral = (
            replay_controller(inputs, backtest, budget) if backtest else (_create_empty_replay(), 0.0, None)
        )
        replays = {CONTROLLER: controller_replay, **replays}
        horizon = plan_controller_horizon(inputs, setup, state, nodes_horizon_limit, controls.horizon)
        controls = replace(controls, horizon=horizon)
    elif headline == RESERVATIONS:
        replays = {RESERVATIONS: controls.replay or _create_empty_replay(), **replays}
    plan = Plan(
        inputs,
        budget,
        limit,
        setup,
        backtest,
        state,
        horizon_limit,
        controls,
        headline,
        selected,
        replays,
        margins,
        deferral,
    )
    if log.queue.empty and not plan.outcome.ran.any():
        if budget and count_unscheduled_jobs(plan, _replay_baseline(plan)):
            raise InsufficientPowerError("no job could start. Raise the cap.")
        hint = "Check user_policy." if headline == USER else "Check nodes and the power limit."
        raise InputError(f"none of its jobs could start on these nodes under this limit. {hint}", file=settings.jobs)
    return plan


def simulate_policies(inputs: Inputs, plan: Plan, seed: int) -> Simulations:
    """Replay `user_policies` and, where enabled, the other policies, the shed curve and business as usual."""
    inputs, settings, is_small = plan.inputs, inputs.settings, len(inputs.log.jobs) <= _MAX_DEFAULT_JOBS
    replays, margins = dict(plan.replays), dict(plan.admission_margins)
    if plan.controls.replay and _should_compare(inputs):
        for name in POLICIES:
            if name not in replays:
                replays[name], margins[name] = _replay_policy(inputs, plan.backtest, name, seed)
        replays[RESERVATIONS] = plan.controls.replay
    for name in settings.user_policies:
        replays[name], margins[name] = _replay_policy(inputs, plan.backtest, name, seed)
    notes = [_describe_margin(name, margin) for name, margin in margins.items() if margin]
    if settings.max_delay and not (plan.budget and plan.budget.cost_signal):
        notes.append("max_delay deferred no job: it needs a site file with a price or carbon_price in [power].")
    recorded = unlimited = None
    warnings: list[str] = []
    if plan.backtest and inputs.has_recorded_starts:
        recorded, warnings = replay_recorded_starts(inputs, plan.backtest)
        replays[RECORDED] = Replay(recorded)
        is_replayed = "easy" in replays and np.isinf(plan.limit.watts).all()
        unlimited = replays["easy"].outcome if is_replayed else replay_unlimited(inputs, plan.backtest)
    # A policy in Python is too slow to replay eight more times by default.
    default_shed = bool(settings.shed_for) or (is_small and not settings.user_policy)
    shed = _compute_shed_curve(plan, recorded) if (default_shed if settings.shed is None else settings.shed) else None
    if not is_small and not (_should_compare(inputs) and shed):
        notes.append(
            f"With over {_MAX_DEFAULT_JOBS:,} jobs, other policies need compare, and the shed curve needs shed."
        )
    return Simulations(replays, shed, _replay_baseline(plan) if plan.budget else None, unlimited, notes, warnings)


def count_unscheduled_jobs(plan: Plan, baseline: Outcome) -> int:
    """Count the log's jobs that the headline policy never started for lack of power."""
    return int((mask_lost_jobs(plan.inputs, plan.outcome) & (plan.outcome.refused | baseline.ran)).sum())


def _should_compare(inputs: Inputs) -> bool:
    return len(inputs.log.jobs) <= _MAX_DEFAULT_JOBS if inputs.settings.compare is None else inputs.settings.compare


def _create_empty_replay() -> Replay:
    empty = np.zeros(0)
    return Replay(Outcome(empty, empty, empty, empty, empty, np.zeros(0, bool), StepPower.constant(0)))


def _describe_margin(policy: str, margin: float) -> str:
    admission = "the highest measured power" if math.isinf(margin) else f"{margin:.0%} above their predicted power"
    return f"{policy} admitted jobs at {admission}, as the predictions alone did not hold the limit."


def _replay_policy(inputs: Inputs, scenario: Scenario | None, name: str, seed: int) -> tuple[Replay, float]:
    """Return the replay, including the base power, and its admission margin."""
    if scenario is None:
        return _create_empty_replay(), 0.0
    if name == RECORDED:
        return Replay(replay_recorded_starts(inputs, scenario)[0]), 0.0
    report_progress = partial(progress.report_progress, f"Replaying {name}")
    policy = inputs.user_policies.get(name, name)
    result, margin = replay_within_limit(
        scenario, policy, inputs.settings, seed, lambda fraction: report_progress(min(fraction, 0.99))
    )
    report_progress(1)
    return replace(result, outcome=inputs.bound.add_base_power(result.outcome)), margin


def _replay_baseline(plan: Plan) -> Outcome:
    """Replay EASY under the section's own limit, without the budget."""
    if plan.backtest is None:
        return _create_empty_replay().outcome
    inputs = plan.inputs
    scenario = replace(plan.backtest, limit=inputs.bound.convert_limit(inputs.limit, inputs.floor_w))
    return inputs.bound.add_base_power(replay_within_limit(scenario, "easy", inputs.settings)[0].outcome)


def _compute_shed_curve(plan: Plan, recorded: Outcome | None) -> ShedCurve | None:
    """Shed from the recorded or the unlimited power, under the selected policy. Return None if that ran no job."""
    inputs, settings = plan.inputs, plan.inputs.settings
    if plan.backtest is None or not plan.replays[plan.selected_policy].outcome.ran.any():
        return None
    baseline = recorded or estimate_uncapped_draw(inputs, plan.backtest)
    report_progress = partial(progress.report_progress, "Shedding")
    with wrap_setting_errors("the shed curve"):
        window = inputs.shed_window or find_busiest_window(
            baseline.power, baseline.makespan_s, settings.shed_for, inputs.log.time_of_day_s
        )
        if window.start_s >= baseline.makespan_s:
            problem = (
                f"the window starts at {window.start_s:,.0f} s, after the makespan of {baseline.makespan_s:,.0f} s."
            )
            raise SettingError(f"{problem} Set an earlier start.", setting="shed_from")
        window.list_starts_s(baseline.makespan_s)  # waiting extends the makespan, and so the repeat count
    policy = inputs.user_policies.get(USER) or ("easy" if plan.selected_policy == RECORDED else plan.selected_policy)
    points = compute_shed_curve(plan.backtest, window, policy, settings, report_progress, baseline.power, inputs.bound)
    report_progress(1)
    return ShedCurve(window, points)
