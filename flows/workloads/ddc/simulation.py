"""Simulates the validation window under every policy."""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from flows import progress
from flows.errors import wrap_setting_errors
from flows.workloads.base import PowerReservation
from flows.workloads.ddc.config import BASELINE_POLICY
from flows.workloads.ddc.inputs import Inputs
from flows.workloads.ddc.planning import DdcPlan
from flows.workloads.power_trials import PowerModel
from flows.workloads.reserve import SimulatedPower, build_reservation
from flows.workloads.upper_demand import compute_trailing_mean
from optim.ddc import Outlook, Planner, Replay
from optim.result import PolicyError
from simcore.arrivals import Workload
from simcore.steps import StepPower

_SPARE_WORKERS = 2  # that an alarm may start beyond those of a trial


class Simulations(NamedTuple):
    """The simulations of all policies on the same arrivals.

    Attributes:
        replays: The result of each policy.
        reservation: The reserve, if the plan has a budget.
    """

    replays: dict[str, Replay]
    reservation: PowerReservation | None


def simulate_policies(inputs: Inputs, plan: DdcPlan, seed: int) -> Simulations:
    """Simulate the validation window under each policy, including the baseline if `plan` has a budget."""
    metered_policies = ["plan", BASELINE_POLICY] if plan.budget else ["plan"]
    replays, window_s = {}, plan.budget.site.cap_window_s if plan.budget else 0.0
    for policy in dict.fromkeys([*inputs.settings.policies, *metered_policies, *inputs.user_policies]):
        report_progress = partial(progress.report_progress, f"Simulating {policy}")
        meter_window_s = window_s if policy in metered_policies else None
        name_or_function = inputs.user_policies.get(policy, policy)
        with wrap_setting_errors(f"user_policies.{policy}", PolicyError):
            replay = plan.planner.replay(
                name_or_function, inputs.workload, plan.outlook, inputs.mix, report_progress, meter_window_s
            )
        replays[policy] = replace(replay, policy=policy)
        report_progress(1)
    if not (plan.budget and plan.upper):
        return Simulations(replays, None)
    power = SimulatedPower(*(get_exact_power(replays[policy]) for policy in metered_policies))
    model = _build_power_model(inputs, replace(plan.planner, time_limit_s=0))
    return Simulations(replays, build_reservation(inputs, plan.upper, model, power, window_s, seed))


def get_exact_power(replay: Replay) -> StepPower:
    """Return the power of a replay that recorded it."""
    assert replay.outcome.power
    return replay.outcome.power


def _build_power_model(inputs: Inputs, planner: Planner) -> PowerModel:
    center = planner.center

    def simulate_trial(policy: str, trial: Workload) -> StepPower:
        averaging_steps = math.ceil(inputs.demand.step_s / trial.step_s)
        per_s = [compute_trailing_mean(counts / trial.step_s, averaging_steps) for counts in trial.counts]
        median_per_s, upper_per_s = np.quantile(np.transpose(per_s) @ inputs.mix, [0.5, 0.9], axis=0, keepdims=True)
        outlook = Outlook(np.zeros(1), median_per_s, upper_per_s)
        return get_exact_power(planner.replay(policy, trial, outlook, inputs.mix, meter_window_s=0.0))

    compute_w, memory_w = (center.dynamic_w[pools].max() for pools in (center.compute, center.memory))
    usable_w = len(center.steps) * memory_w + center.max_workers * (compute_w + memory_w)
    return PowerModel(
        partial(simulate_trial, "plan"),
        partial(simulate_trial, BASELINE_POLICY),
        center.floor_w + min(usable_w, center.size @ center.dynamic_w),
        activation_w=_SPARE_WORKERS * (compute_w + memory_w),
        activation_s=float(np.clip(planner.release_after_s, 1, 86_400)),
        scale=inputs.settings.scale,
    )
