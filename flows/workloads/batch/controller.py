"""Simulates the controller of `[batch.control]` on the log, and on the queue over the horizon."""

from dataclasses import replace
from functools import partial

import numpy as np

from flows import progress
from flows.workloads.base import PowerBudget
from flows.workloads.batch.control_config import ControlConfig
from flows.workloads.batch.horizon import HorizonPlan, InitialState
from flows.workloads.batch.inputs import Inputs
from flows.workloads.batch.result import CONTROLLER
from flows.workloads.batch.scenario import ScenarioSetup, select_jobs
from flows.workloads.deferral import DeferralMetrics, compute_energy_cost
from optim.caps import Replay, Scenario
from optim.caps.admission_margin import search_margin
from optim.control import ControlSettings
from optim.control.simulation import simulate_controller, simulate_deferral
from optim.cost_signal import CostSignal
from simcore.arrays import Floats
from simcore.batch.simulation import Outcome
from simcore.steps import StepPower, combine_powers


def replay_controller(
    inputs: Inputs, scenario: Scenario, budget: PowerBudget | None
) -> tuple[Replay, float, DeferralMetrics | None]:
    """Return the log replayed under the controller, the admission margin, and the effect of deferral if there is any.

    The replay includes the base power.
    """
    settings, max_delay_s = _build_settings(inputs), inputs.settings.max_delay
    undeferred, margin, _ = _replay_within_limit(inputs, scenario, settings, None)
    if not (max_delay_s and budget and budget.cost_signal):
        return Replay(undeferred), margin, None
    signal = budget.cost_signal.subtract_base_power(inputs.bound.base_w)
    settings = settings.model_copy(update={"max_delay_s": max_delay_s})
    outcome, margin, begin_s = _replay_within_limit(inputs, scenario, settings, signal)
    cost, undeferred_cost = (
        compute_energy_cost(entry.start_s, entry.end_s, entry.job_energy_j, budget.price)
        for entry in (outcome, undeferred)
    )
    added_wait_s = (outcome.start_s - undeferred.start_s)[outcome.ran & undeferred.ran]
    metrics = DeferralMetrics(
        max_delay_s=max_delay_s,
        deferred_count=int((begin_s - outcome.submit_s > settings.interval_s).sum()),
        added_wait_s=added_wait_s.sum() / max(1, len(added_wait_s)),
        energy_cost=cost,
        undeferred_energy_cost=undeferred_cost,
    )
    return Replay(outcome), margin, metrics


def _replay_within_limit(
    inputs: Inputs, scenario: Scenario, settings: ControlSettings, signal: CostSignal | None
) -> tuple[Outcome, float, Floats]:
    """Return the outcome with the base power, its admission margin, and the begin times."""
    report_progress, begin_s = partial(progress.report_progress, f"Replaying {CONTROLLER}"), scenario.jobs.submit_s

    def replay_scenario(admitted: Scenario) -> Replay:
        nonlocal begin_s
        outcome, begin_s = simulate_deferral(admitted, signal, settings, lambda done: report_progress(min(done, 0.99)))
        return Replay(outcome)

    result, margin = search_margin(scenario, replay_scenario)
    report_progress(1)
    return inputs.bound.add_base_power(result.outcome), margin, begin_s


def plan_controller_horizon(
    inputs: Inputs, setup: ScenarioSetup, state: InitialState, limit: StepPower, horizon: HorizonPlan
) -> HorizonPlan:
    """Return `horizon` with the controller's worst power and expected starts, under `limit`, which counts from now."""
    worst_power = combine_powers(
        lambda limit_w, committed_w: np.maximum(committed_w, np.minimum(limit_w, state.max_power_w)),
        limit,
        state.committed_power,
    )
    queue, running = inputs.log.queue, state.running
    pending = inputs.log.pending_jobs
    start_s = np.full(len(queue), np.nan)
    if len(pending):
        indices = len(inputs.log.jobs) + np.r_[running.index, pending.index]
        submit_s = np.r_[np.zeros(len(running)), (pending["submit_s"].to_numpy() - state.now_s).clip(0)]
        scenario = select_jobs(setup.scenario, indices, submit_s)
        runtime_s = np.r_[running["end_s"], pending["limit_s"]]
        jobs = scenario.jobs.replace_columns(runtime_s=runtime_s)
        jobs.limit_s = runtime_s  # each job runs for exactly its time limit
        scenario = replace(scenario, jobs=jobs, limit=StepPower(limit.times_s, limit.watts.clip(scenario.floor_w)))
        outcome = simulate_controller(scenario, _build_settings(inputs), running_count=len(running))
        start_s[pending.index] = outcome.start_s[len(running) :]
    return replace(horizon, worst_power=worst_power, start_s=start_s)


def _build_settings(inputs: Inputs) -> ControlSettings:
    config = inputs.settings.control or ControlConfig()
    return ControlSettings(
        interval_s=config.interval,
        backfill_interval_s=config.backfill_interval,
        energy_weight=inputs.settings.energy_weight,
    )
