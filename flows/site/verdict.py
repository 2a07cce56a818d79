"""Decides whether a site's plan passes: the cap must hold in the backtest, and over the coming horizon."""

import operator
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from flows.formatting import format_duration, format_power
from flows.sections import Call, SectionResult
from flows.site.battery_operation import operate_site_battery, reserve_battery_for_cap
from flows.site.inputs import PowerInputs
from flows.site.load_bounds import bound_it_cap, bound_load, bound_solar
from flows.site.metering import TOLERANCE
from flows.site.power_profile import SitePowerProfile, Totals
from flows.site.savings import Savings, compute_savings
from flows.site.timeline import select_inflexible
from flows.site.workload_power import WorkloadPower, build_idle_power, extend_power
from flows.workloads.base import BudgetPair, LoadForecast, RunningWork, WorkloadResult
from flows.workloads.registry import load_workload_type
from joulery_values.units import DAY_S
from optim.cost_signal import CostSignal
from simcore.steps import StepPower, combine_powers

_FLEXIBLE = "flexible"
_MAX_NAMED_WORK = 10


@dataclass(frozen=True)
class Verdict:
    """The result of validating a site's plan.

    Attributes:
        inputs: The cap, the tariffs and the time axis.
        reserves: The IT power that is set aside for each workload.
        plan: The power in the validation window under the plan.
        baseline: The same under business as usual, for the same work.
        bound: `plan` with each calibrated workload at its model's upper bound. With none, it is `plan` itself.
        upper: Until now, the upper bound on `plan`: flexible work draws all that it was allowed.
        horizon: From now on, the most that the site draws at the upper forecast.
        failures: Why the plan must not be acted on. Empty if it passed.
        baseline_labels: The policy that stands for business as usual in each workload.
        model_errors: The mean absolute error of each calibrated workload's model against the meter, as a fraction.
        simulator_savings: The `simulator_saving` of each workload whose business as usual is a recorded schedule.
        savings: What the plan saves in money. None if nothing has a price.
        battery_plan: The battery's setpoints from now on, if the site has a battery.
        cost_signals: The signal by which each workload with a `max_delay` deferred work, on its own time axis.
        policy_totals: The totals of perfect foresight and of each user's battery policy, if there is such a policy.
    """

    inputs: PowerInputs
    reserves: Mapping[str, BudgetPair]
    plan: SitePowerProfile
    baseline: SitePowerProfile
    bound: SitePowerProfile
    upper: SitePowerProfile
    horizon: SitePowerProfile
    failures: list[str]
    baseline_labels: Mapping[str, str]
    model_errors: dict[str, float]
    simulator_savings: dict[str, float]
    savings: Savings | None = None
    battery_plan: pd.DataFrame | None = None
    cost_signals: Mapping[str, CostSignal] = field(default_factory=dict)
    policy_totals: Mapping[str, Totals] = field(default_factory=dict)


def validate_site(
    inputs: PowerInputs,
    forecasts: Mapping[str, LoadForecast],
    results: Mapping[str, SectionResult],
    infeasible: Mapping[str, str],
    call: Call = operator.call,
    cost_signals: Mapping[str, CostSignal] | None = None,
    seed: int = 0,
) -> Verdict:
    """Operate the battery against the sum of the workloads, and decide whether the plan passes.

    Args:
        inputs: The cap, the tariffs and the time axis.
        forecasts: The forecast of each workload.
        results: The results of the sections.
        infeasible: The workloads that could do no work within their budget, with the reason.
        call: Calls the step that operates the battery.
        cost_signals: The attribute of `Verdict`.
        seed: The seed of users' battery policies.

    Raises:
        InputError: If a plan that passes defers work beyond the end of a tariff.
    """
    powers, running_work, bounds, model_errors, simulator_savings = {}, [], {}, {}, {}
    baseline_labels = {name: load_workload_type(name).baseline_label for name in inputs.windows}
    work_failures = [f"The {name} cannot run in the headroom: {cause}" for name, cause in infeasible.items()]
    for name, window in inputs.windows.items():
        if isinstance(result := results.get(name), WorkloadResult) and result.reservation:
            powers[name] = extend_power(name, result, inputs)
            baseline_labels[name] = result.reservation.baseline_label or baseline_labels[name]
            if result.reservation.upper_power:
                bounds[name] = powers[name].upper
            if result.model_error is not None:
                model_errors[name] = result.model_error
            if result.simulator_saving is not None:
                simulator_savings[name] = result.simulator_saving
            running_work += result.reservation.running_work
            work_failures += filter(None, [result.reservation.unscheduled_work, *result.violations])
        else:
            powers[name] = build_idle_power(window.floor_w, forecasts[name].committed_power)
    now_s = inputs.timeline.now_s
    end_s = max([now_s, *(power.end_s for power in powers.values())])  # so that deferred work is no saving
    load, solar = (metered.extend_power(0, end_s) if metered else None for metered in (inputs.load, inputs.solar))
    plan = SitePowerProfile(inputs, {name: power.plan for name, power in powers.items()}, end_s, 0.0, load, solar)
    baseline = replace(plan, workloads={name: power.baseline for name, power in powers.items()})
    horizon, operation = _build_horizon(inputs, powers), None
    if inputs.settings.active_battery:
        operation = call(operate_site_battery, plan, horizon, seed)
        plan = plan.apply_setpoints(operation.backtest_setpoints)
        horizon = horizon.apply_setpoints(operation.horizon_setpoints, operation.stored_j)
    bound = _bound_profile(plan, {**plan.workloads, **bounds}, end_s) if bounds else plan
    upper = _bound_profile(plan, _build_upper_powers(inputs, powers), now_s) if powers else plan
    cap_failures = [*_check_backtest(plan, bound, upper), *_check_horizon(horizon, running_work)]
    shortfalls = _list_shortfalls(inputs, powers, results) if cap_failures else ()
    failures = [*cap_failures, *shortfalls, *work_failures]
    if not failures:
        inputs.check_tariffs(end_s)
    reserves = {name: power.reserve for name, power in powers.items()}
    return Verdict(
        inputs,
        reserves,
        plan,
        baseline,
        bound,
        upper,
        horizon,
        failures,
        baseline_labels,
        model_errors,
        simulator_savings,
        compute_savings(plan.totals, baseline.totals, operation.foresight_cost if operation else None),
        operation.coming if operation else None,
        cost_signals=cost_signals or {},
        policy_totals=operation.policy_totals if operation else dict.fromkeys(inputs.user_policies, plan.totals),
    )


def collect_failures(results: Mapping[str, SectionResult], verdict: Verdict | None) -> list[str]:
    """Return why a run failed: by its `verdict` or, without `[power]`, by the workloads' own caps."""
    workloads = (result for result in results.values() if isinstance(result, WorkloadResult))
    return verdict.failures if verdict else [violation for result in workloads for violation in result.violations]


def _build_horizon(inputs: PowerInputs, powers: Mapping[str, WorkloadPower]) -> SitePowerProfile:
    load = bound_load(inputs).horizon if inputs.load else None
    solar = bound_solar(inputs).horizon if inputs.solar else None
    workloads = {name: power.horizon for name, power in powers.items()}
    return SitePowerProfile(inputs, workloads, inputs.horizon_s, inputs.timeline.now_s, load, solar)


def _bound_profile(plan: SitePowerProfile, workloads: Mapping[str, StepPower], end_s: float) -> SitePowerProfile:
    """The setpoints of `plan` were decided for another power, so here the battery does nothing but hold the cap."""
    profile = replace(plan, workloads=workloads, end_s=end_s, replay=None)
    return reserve_battery_for_cap(profile) if plan.replay else profile


def _list_shortfalls(
    inputs: PowerInputs, powers: Mapping[str, WorkloadPower], results: Mapping[str, SectionResult]
) -> Iterator[str]:
    """Ask each inflexible workload what it cannot serve within the cap, with all flexible work stopped."""
    inflexible, timeline = select_inflexible(powers), inputs.timeline
    floor_w = sum(window.floor_w for name, window in inputs.windows.items() if name not in inflexible)
    cap = bound_it_cap(inputs, 0.0)

    def compute_available_w(cap_w: np.ndarray, *others_w: np.ndarray) -> np.ndarray:
        return (cap_w - floor_w - sum(others_w)).clip(0)

    for name in inflexible:
        others = [BudgetPair(powers[other].plan, powers[other].horizon) for other in inflexible if other != name]
        validation, horizon = cap.map_watts(compute_available_w, *others)
        available = BudgetPair(validation.shift_origin(timeline.starts_s[name], np.inf), horizon)
        yield from load_workload_type(name).describe_shortfalls(results[name], available)


def _build_upper_powers(inputs: PowerInputs, powers: Mapping[str, WorkloadPower]) -> dict[str, StepPower]:
    """Flexible work rarely fills its budget exactly. A cap that held only through that slack did not hold by design.

    This bound also makes the verdict monotone: its excess over the cap never shrinks when the cap is lowered.
    """
    inflexible = select_inflexible(powers)
    floor_w = sum(window.floor_w for name, window in inputs.windows.items() if name not in inflexible)
    max_power_w = sum(power.max_power_w for name, power in powers.items() if name not in inflexible)

    def compute_allowance_w(cap_w: np.ndarray, *reserves_w: np.ndarray) -> np.ndarray:
        return (cap_w - sum(reserves_w)).clip(floor_w, max_power_w)

    it_cap = bound_it_cap(inputs, inputs.settings.margin).validation
    allowance = combine_powers(compute_allowance_w, it_cap, *(powers[name].reserve.validation for name in inflexible))
    return {name: powers[name].upper for name in inflexible} | {_FLEXIBLE: allowance}


def _check_backtest(plan: SitePowerProfile, bound: SitePowerProfile, upper: SitePowerProfile) -> Iterator[str]:
    profile = next((candidate for candidate in (plan, bound) if candidate.reading.over_cap_s), upper)
    if not profile.reading.over_cap_s:
        return
    inputs, inflexible = profile.inputs, select_inflexible(profile.workloads)
    min_power_w = _compute_worst_mean(profile, profile.pue) * sum(
        _get_worst_power_w(profile, name) if name in inflexible else window.floor_w
        for name, window in inputs.windows.items()
    )
    min_power_w += _compute_worst_net_load_w(profile)
    if not inputs.windows:
        cause = "Raise the cap."
        if profile.replay and inputs.load and profile.reading.worst_time_s < inputs.load.start_s + DAY_S:
            cause += " Or set validate_last shorter than the load file: the battery had under a day of history then."
    elif min_power_w > profile.reading.worst_cap_w:
        cause = f"With all flexible work stopped the site would still draw {format_power(min_power_w)}. Raise the cap."
    elif profile is bound and bound is not plan:
        cause = "Its mean power is within the cap, but its calibrated upper bound is not. Raise the cap or margin."
    else:
        labels = [load_workload_type(name).label for name in inflexible] + (["The load"] if profile.load else [])
        cause = f"{' and '.join(labels) or 'The workloads'} drew more than was set aside. Raise margin in [power]."
        if inputs.load and inputs.load.start_s > -DAY_S:
            cause += " Or give load readings from at least a day before the validation window."
    subject = "The site exceeds" if profile is plan else "At its upper bound, the site exceeds"
    yield f"{subject} its cap for {_describe_excess(profile)}. " + " ".join([*_describe_battery(profile), cause])


def _check_horizon(horizon: SitePowerProfile, running_work: list[RunningWork]) -> Iterator[str]:
    inputs, reading = horizon.inputs, horizon.reading
    if not reading.over_cap_s:
        return
    inflexible = select_inflexible(horizon.workloads)
    floor_w = _compute_worst_mean(horizon, horizon.pue) * sum(window.floor_w for window in inputs.windows.values())
    causes = [*_describe_battery(horizon)]
    if horizon.load:
        causes.append(
            f"The upper forecast of the load, less solar, is {format_power(_compute_worst_net_load_w(horizon))}."
        )
    if floor_w > reading.worst_cap_w:
        causes.append(f"It draws {format_power(floor_w)} with no work at all.")
    elif inflexible:
        powers = (
            f"{load_workload_type(name).label} {format_power(_get_worst_power_w(horizon, name))}" for name in inflexible
        )
        causes.append(f"The upper forecast of IT power is: {', '.join(powers)}.")
    first_excess_s = horizon.table["time_s"][horizon.table["total_w"] > horizon.table["cap_w"]].min()
    blocking = sorted((work for work in running_work if work.end_s > first_excess_s), key=lambda work: -work.power_w)
    if blocking:
        names = [
            f"{work.label} holds {format_power(work.power_w)} until "
            f"{inputs.timeline.format_time(horizon.start_s + work.end_s)}"
            for work in blocking[:_MAX_NAMED_WORK]
        ]
        others = f"; and {len(blocking) - _MAX_NAMED_WORK:,} more" if len(blocking) > _MAX_NAMED_WORK else ""
        causes.append(f"Of the work that is running, {'; '.join(names)}{others}.")
    hint = "Stop that work, shorten its time limit, or raise the cap." if blocking else "Raise the cap."
    excess = _describe_excess(horizon)
    yield " ".join([f"In the coming horizon the site will exceed its cap for {excess}.", *causes, hint])


def _describe_battery(profile: SitePowerProfile) -> Iterator[str]:
    """Name the limit of the battery that lets the site exceed its cap."""
    if profile.replay:
        power_w = profile.site.battery.power_w
        is_at_limit = _compute_worst_mean(profile, profile.replay.to_power("battery_w")) <= -power_w * (1 - TOLERANCE)
        yield (
            f"The battery is at its power_w, {format_power(power_w)}."
            if is_at_limit
            else "The battery is empty by then."
        )


def _compute_worst_net_load_w(profile: SitePowerProfile) -> float:
    """The load less the solar power when the site has the least headroom."""
    load_w, solar_w = (_compute_worst_mean(profile, power) if power else 0.0 for power in (profile.load, profile.solar))
    return load_w - solar_w


def _describe_excess(profile: SitePowerProfile) -> str:
    reading = profile.reading
    return (
        f"{format_duration(reading.over_cap_s)}, and by most at "
        f"{profile.inputs.timeline.format_time(profile.start_s + reading.worst_time_s)}: "
        f"{format_power(reading.worst_power_w)} against {format_power(reading.worst_cap_w)}"
    )


def _get_worst_power_w(profile: SitePowerProfile, name: str) -> float:
    """The metered IT power of one workload when the site has the least headroom."""
    return _compute_worst_mean(profile, profile.workloads[name])


def _compute_worst_mean(profile: SitePowerProfile, power: StepPower) -> float:
    """The value of a step function, averaged like the meter, when the site has the least headroom."""
    start_s = profile.reading.worst_time_s
    if window_s := min(profile.inputs.settings.cap_window, profile.end_s):
        return float(np.diff(power.integrate_energy_j([start_s, start_s + window_s]))[0]) / window_s
    return float(power.sample_watts(start_s))
