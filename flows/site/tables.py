"""The site's own tables and summary."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from flows.sections import SectionResult
from flows.site.inputs import PowerInputs
from flows.site.load_bounds import bound_load, bound_solar
from flows.site.policy_comparison import POLICIES_FILE, build_policy_table, measure_policies
from flows.site.verdict import Verdict
from flows.workloads.base import BudgetPair, WorkloadResult
from simcore.steps import StepPower, merge_step_times

POWER_FILE, PLAN_FILE, SOFT_LIMITS_FILE = "power.csv", "power/plan.csv", "power/soft_limits.csv"
BATTERY_CREDIT = "battery_credit"  # with "_w", the column of PLAN_FILE that raises the IT cap
OUTPUT_FILES = (
    POWER_FILE,
    "power/usual.csv",
    "power/totals.csv",
    PLAN_FILE,
    "power/allotted.csv",
    "power/upper.csv",
    "power/horizon.csv",
    "power/bill.csv",
    "power/battery.csv",
    SOFT_LIMITS_FILE,
    POLICIES_FILE,
)


def build_site_tables(verdict: Verdict) -> dict[str, pd.DataFrame]:
    """Build those of the tables in `OUTPUT_FILES` that the site has. Names are relative to the run directory."""
    inputs, plan, baseline = verdict.inputs, verdict.plan, verdict.baseline
    times_s = np.union1d(plan.table["time_s"], baseline.table["time_s"])
    extra_columns = {"usual_total_w": baseline}
    if verdict.bound is not plan:
        times_s, extra_columns["bound_total_w"] = np.union1d(times_s, verdict.bound.table["time_s"]), verdict.bound
    totals_w = {column: profile.build_table(times_s)["total_w"] for column, profile in extra_columns.items()}
    validation = {name: reserve.validation for name, reserve in verdict.reserves.items()}
    horizon = {name: reserve.horizon for name, reserve in verdict.reserves.items()}
    if inputs.load:
        load = _compute_load_reserve(inputs)
        validation["load"], horizon["load"] = load
    if inputs.battery_credit and not verdict.failures:  # a plan that failed exports no setpoints to deliver it
        credit = inputs.battery_credit.power.map_watts(np.divide, _get_pue_pair(inputs))
        validation[BATTERY_CREDIT], horizon[BATTERY_CREDIT] = credit
    bills = [plan.bill.assign(policy="plan"), baseline.bill.assign(policy="usual")]
    tables = (
        plan.build_table(times_s).assign(**totals_w),
        baseline.table,
        pd.DataFrame([{"policy": "plan", **plan.totals._asdict()}, {"policy": "usual", **baseline.totals._asdict()}]),
        _build_allocation_table(inputs, horizon, inputs.timeline.now_s, inputs.horizon_s),
        _build_allocation_table(inputs, validation, 0.0, plan.end_s),
        verdict.upper.table[["time_s", "cap_w", "total_w"]],
        verdict.horizon.table,
        pd.concat(bills, ignore_index=True)[["policy", *plan.bill]],
        verdict.battery_plan,
        _build_soft_limit_table(verdict),
        build_policy_table(verdict),
    )
    return {name: table for name, table in zip(OUTPUT_FILES, tables, strict=True) if table is not None}


def build_site_summary(verdict: Verdict) -> dict[str, Any]:
    """Build the entries under `power` in summary.json."""
    timeline, plan, baseline = verdict.inputs.timeline, verdict.plan.totals, verdict.baseline.totals
    energy_kwh, savings = plan.energy_kwh + verdict.plan.recharge_kwh, verdict.savings
    return {
        "passed": not verdict.failures,
        "failures": verdict.failures,
        **plan._asdict(),
        **{f"usual_{key}": value for key, value in baseline._asdict().items()},
        "saving": 1 - energy_kwh / baseline.energy_kwh if baseline.energy_kwh else 0.0,
        "savings": savings._asdict() if savings else None,
        "cost_saving": savings.total if savings else None,
        "perfect_foresight_saving": savings.perfect_foresight if savings else None,
        "policies": measure_policies(verdict),
        "model_errors": verdict.model_errors,
        "simulator_savings": verdict.simulator_savings,
        "time_0": timeline.label_times(np.array(0.0)).item(),
        "now_s": timeline.now_s,
        "end_s": verdict.plan.end_s,
        "horizon_s": verdict.inputs.horizon_s,
        "horizon_peak_w": verdict.horizon.reading.peak_w,
        "horizon_over_cap_s": verdict.horizon.reading.over_cap_s,
        "cap_window_s": verdict.inputs.settings.cap_window,
        "starts_s": timeline.starts_s,
    }


def build_unshared_power_table(results: Mapping[str, SectionResult]) -> pd.DataFrame:
    """Build power.csv for a site without `[power]`. Its cap is the sum of the workloads' own, if all have one.

    The last row closes the table, at 0 W.
    """
    workloads = {name: result for name, result in results.items() if isinstance(result, WorkloadResult)}
    if not workloads:
        return pd.DataFrame(columns=["time_s", "cap_w", "total_w"])
    powers = [result.power for result in workloads.values()]
    caps = [result.cap or StepPower.constant() for result in workloads.values()]
    times_s = merge_step_times([*powers, *caps])
    times_s = times_s[times_s <= max(power.times_s[-1] for power in powers)]
    columns = {f"{name}_w": result.power.sample_watts(times_s) for name, result in workloads.items()}
    cap_w = sum(cap.sample_watts(times_s) for cap in caps)
    return pd.DataFrame({"time_s": times_s, "cap_w": cap_w, "total_w": sum(columns.values()), **columns})


def _build_soft_limit_table(verdict: Verdict) -> pd.DataFrame | None:
    """The last row of each cost signal that has a soft limit. `joulery control` defers jobs by it."""
    timeline, tables = verdict.inputs.timeline, []
    for name, signal in verdict.cost_signals.items():
        if signal.soft_limit_w is not None:
            limit_w, start_s = signal.soft_limit_w[-1], timeline.starts_s[name] + signal.issued_s[-1]
            edges = timeline.label_times(start_s + signal.step_s * np.arange(len(limit_w) + 1))
            columns = {"workload": name, "start": edges[:-1], "end": edges[1:], "soft_limit_w": limit_w}
            tables.append(pd.DataFrame(columns))
    return pd.concat(tables, ignore_index=True) if tables else None


def _get_pue_pair(inputs: PowerInputs) -> BudgetPair:
    return BudgetPair(inputs.pue, inputs.pue.shift_origin(inputs.timeline.now_s))


def _compute_load_reserve(inputs: PowerInputs) -> BudgetPair:
    """The IT power that the workloads give up to the load, net of the solar power."""
    return _get_pue_pair(inputs).map_watts(
        lambda pue, load_w, solar_w: ((1 + inputs.settings.margin) * load_w - solar_w).clip(0) / pue,
        bound_load(inputs),
        bound_solar(inputs),
    )


def _build_allocation_table(
    inputs: PowerInputs, reserves: Mapping[str, StepPower], start_s: float, length_s: float
) -> pd.DataFrame:
    """The IT power that is set aside for each workload. `time_s` counts from `start_s`."""
    cap, it_cap = inputs.cap.shift_origin(start_s), inputs.it_cap.shift_origin(start_s)
    pue = inputs.pue.shift_origin(start_s)
    times_s = merge_step_times([cap, pue, *reserves.values()])
    times_s = times_s[(times_s < length_s) | (times_s == 0)]
    edges = inputs.timeline.label_times(start_s + np.r_[times_s, length_s])
    columns = {"cap_w": cap.sample_watts(times_s), "it_cap_w": it_cap.sample_watts(times_s)}
    columns |= {f"{name}_w": power.sample_watts(times_s) for name, power in reserves.items()}
    return pd.DataFrame({"time_s": times_s, "start": edges[:-1], "end": edges[1:], **columns})
