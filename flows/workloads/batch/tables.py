"""Reduces a batch plan and its simulations to tables and metrics."""

from collections import Counter
from typing import Any

import numpy as np
import pandas as pd

from flows.formatting import format_count, format_power
from flows.report.curve_charts import sample_curves
from flows.workloads.base import BudgetPair, LoadForecast, PowerReservation, build_power_table
from flows.workloads.batch.baseline import compute_energy_saving
from flows.workloads.batch.controls import mask_lost_pending_jobs, mask_unstarted_jobs
from flows.workloads.batch.horizon import list_violations
from flows.workloads.batch.inputs import Inputs, get_window
from flows.workloads.batch.planning import Plan, Simulations, count_unscheduled_jobs
from flows.workloads.batch.result import (
    CONTROLLER,
    ENFORCED_POLICIES,
    RECORDED,
    RESERVATIONS,
    TIME_BIN_COUNT,
    BaselineMetrics,
    BatchMetrics,
    BatchResult,
    BudgetComparison,
    ControlMetrics,
    HorizonSetpoints,
    NodeTypeControls,
    PolicyProfile,
    SolverMetrics,
)
from flows.workloads.batch.scenario import mask_fitting_jobs
from optim.caps import Replay
from optim.caps.admission_margin import find_first_excess_s
from optim.caps.shedding import ShedPoint
from optim.reservation import mask_timed_out
from simcore.arrays import Floats
from simcore.batch.simulation import Outcome
from simcore.steps import StepPower

OUTPUT_FILES = ("jobs.csv", "power.csv", "policies.csv", "left_out.csv", "queue.csv", "shed.csv")
_TOO_MANY_NODES = "it can never fit: it needs more nodes than there are"
_INSUFFICIENT_POWER = "it can never fit: the power limit has no room for it"
_NOT_STARTED = "the policy never started it"


def build_result(inputs: Inputs, forecast: LoadForecast, plan: Plan, simulations: Simulations) -> BatchResult:
    """Build the tables, the metrics and the data of the charts."""
    log, setup, outcome, state = plan.inputs.log, plan.setup, plan.outcome, plan.state
    replays, shed, reservation, comparison = simulations.replays, simulations.shed_curve, None, None
    upper_power = plan.inputs.bound.compute_outcome_bound(outcome) if plan.inputs.calibration else None
    power_table = build_power_table(outcome.power, plan.limit, outcome.makespan_s)
    if upper_power:
        power_table["upper_w"] = upper_power.sample_watts(power_table["time_s"])
    policy_rows = [
        {"policy": name, **_score_outcome(replay.outcome), **_label_policy(plan, name, replay.outcome)}
        for name, replay in replays.items()
    ]
    running_ids = log.queue["job"][log.queue["start_s"].notna()].astype(str)
    dropped_rows = log.dropped_rows[~log.dropped_rows["job"].astype(str).isin(running_ids)]
    left_out = pd.concat([dropped_rows, _list_unstarted_jobs(plan)], ignore_index=True)
    tables = {
        "jobs.csv": _build_job_table(plan),
        "power.csv": power_table,
        "policies.csv": pd.DataFrame(policy_rows),
        "left_out.csv": left_out,
        "queue.csv": _build_queue_table(plan),
    }
    if shed:
        tables["shed.csv"] = pd.DataFrame(shed.points, columns=ShedPoint._fields)
    horizon = HorizonSetpoints(
        horizon_s=state.horizon_s,
        max_duration_s=get_window(plan.inputs).max_duration_s,
        reservations=plan.controls.horizon.reservations,
    )
    if simulations.baseline:
        reservation, comparison = _reserve_power(plan, simulations, upper_power)
    scores, never_ran = _score_outcome(outcome), len(left_out) - len(dropped_rows)
    is_enforced = plan.headline_policy == RESERVATIONS
    metrics = BatchMetrics(
        policy=plan.headline_policy,
        selected_policy=plan.selected_policy,
        **scores,
        rows=log.row_count,
        left_out=left_out["reason"].value_counts().to_dict(),
        never_ran=never_ran,
        running_jobs=len(state.running),
        pending_jobs=int(log.queue["start_s"].isna().sum()),
        time_limits=log.limits,
        job_power=setup.job_counts,
        time_0=log.clock.format_times(log.origin_s).item(),
        node_types=list(setup.scenario.node_types),
        model=_summarize_decisions(replays[plan.selected_policy]),
        shed_window=shed.window if shed else None,
        baseline=_summarize_baseline(plan, simulations),
        model_error=plan.inputs.model_error,
        admission_margin=plan.admission_margin if np.isfinite(plan.admission_margin) else None,
        controls=_summarize_controls(plan, scores["mean_wait_s"], never_ran) if is_enforced else None,
        deferral=plan.deferral,
    )
    has_limit = any(np.isfinite(limit.watts).any() for limit in (plan.limit, plan.horizon_limit))
    edges_s = np.linspace(0, outcome.makespan_s, TIME_BIN_COUNT + 1)
    return BatchResult(
        metrics=metrics,
        tables=tables,
        notes=[*log.notes, *simulations.notes, *setup.notes],
        warnings=[*log.warnings, *simulations.warnings],
        power=outcome.power,
        cap=plan.limit,
        upper_power=upper_power,
        model_error=metrics.model_error,
        simulator_saving=metrics.baseline.simulator_energy_saving if metrics.baseline else None,
        deferral=plan.deferral,
        savings=_compute_savings(plan, simulations),
        reservation=reservation,
        violations=[*list_violations(plan.inputs, state), *_check_backtest(plan)],
        profiles={
            name: _build_profile(replay.outcome, edges_s)
            for name, replay in replays.items()
            if replay.outcome.ran.any() and outcome.ran.any()
        },
        recapped_counts={name: replay.recapped_count for name, replay in replays.items()},
        truncated_pass_counts={name: replay.truncated_pass_count for name, replay in replays.items()},
        curve_points=sample_curves(setup.fitted_curves) if setup.fitted_curves else None,
        curve_count=len(setup.fitted_curves),
        time_of_day_s=log.time_of_day_s if log.clock.is_dated else None,
        horizon=horizon,
        needs_node_names=has_limit
        and not (plan.inputs.pools[0].settings.node_names or plan.inputs.settings.has_controller),
        comparison=comparison,
    )


def _check_backtest(plan: Plan) -> list[str]:
    """Describe the first time at which the headline policy exceeds the section's own limit, as `recorded` can."""
    power, limit = plan.inputs.bound.compute_outcome_bound(plan.outcome), plan.inputs.limit
    if (time_s := find_first_excess_s(power, limit)) is None:
        return []
    power_w, limit_w = (float(series.sample_watts(time_s)) for series in (power, limit))
    return [
        f"Under {plan.headline_policy}, the machine reaches {format_power(power_w)} at {time_s:,.0f} s from the first "
        f"submission, above the batch limit of {format_power(limit_w)}. Select another policy."
    ]


def _get_rest_w(plan: Plan) -> float:
    return plan.inputs.floor_w + plan.inputs.bound.base_w


def _compute_savings(plan: Plan, simulations: Simulations) -> dict[str, float]:
    outcomes = {name: replay.outcome for name, replay in simulations.replays.items() if replay.outcome.ran.any()}
    if not (baseline := outcomes.get(RECORDED) or outcomes.get("easy")):
        return {}
    return {name: compute_energy_saving(baseline, outcome, _get_rest_w(plan)) for name, outcome in outcomes.items()}


def _summarize_baseline(plan: Plan, simulations: Simulations) -> BaselineMetrics | None:
    if not simulations.unlimited:
        return None
    recorded, rest_w = simulations.replays[RECORDED].outcome, _get_rest_w(plan)
    return BaselineMetrics(
        recorded_wait_s=recorded.wait_s.mean(),
        simulated_wait_s=simulations.unlimited.wait_s.mean(),
        energy_saving=compute_energy_saving(recorded, plan.outcome, rest_w),
        simulator_energy_saving=compute_energy_saving(recorded, simulations.unlimited, rest_w),
    )


def _reserve_power(
    plan: Plan, simulations: Simulations, upper_power: StepPower | None
) -> tuple[PowerReservation, BudgetComparison]:
    """Reserve the whole limit, in the validation and in the horizon."""
    baseline, recorded, bound = simulations.baseline, simulations.replays.get(RECORDED), plan.inputs.bound
    assert baseline
    lost_count = count_unscheduled_jobs(plan, baseline)
    if plan.headline_policy in ENFORCED_POLICIES:
        lost_count += int(mask_lost_pending_jobs(plan.inputs, plan.controls.horizon).sum())
    reason = f"{format_count(lost_count, 'batch job')} could never start in the headroom. Raise the cap."
    reservation = PowerReservation(
        reserve=BudgetPair(plan.limit, plan.horizon_limit),
        baseline_power=(recorded.outcome if recorded else baseline).power,
        baseline_label="Recorded schedule" if recorded else "",
        upper_power=upper_power,
        rest_w=_get_rest_w(plan) if upper_power else None,
        unscheduled_work=reason if lost_count else "",
        horizon_power=bound.compute_upper_power(plan.controls.horizon.worst_power),
        running_work=plan.state.list_running_work(),
        max_power_w=bound.compute_upper_w(plan.state.max_power_w),
    )
    scores = _score_outcome(recorded.outcome if recorded else baseline)
    return reservation, BudgetComparison(
        baseline_wait_s=scores["mean_wait_s"], baseline_turnaround_s=scores["mean_turnaround_s"]
    )


def _list_unstarted_jobs(plan: Plan) -> pd.DataFrame:
    is_unstarted = mask_unstarted_jobs(plan.inputs, plan.outcome)
    jobs, is_rejected = plan.inputs.log.jobs[is_unstarted], plan.outcome.refused[is_unstarted]
    is_too_wide = ~mask_fitting_jobs(jobs, plan.inputs.pools)
    reasons = np.select([is_too_wide, is_rejected], [_TOO_MANY_NODES, _INSUFFICIENT_POWER], _NOT_STARTED)
    return pd.DataFrame({"job": jobs["job"], "reason": reasons})


def _label_policy(plan: Plan, name: str, outcome: Outcome) -> dict[str, bool]:
    scenario = plan.setup.scenario
    max_cap_w = np.array([curve.cap_w[-1] for curve in scenario.curves])[scenario.jobs.curve[: len(outcome.cap_w)]]
    return {
        "caps_devices": bool((outcome.cap_w < max_cap_w * (1 - 1e-9)).any()),
        "holds_limit": name != RECORDED and bool(np.isfinite(scenario.limit.watts).any()),
        "is_exported": name == plan.headline_policy and (name == CONTROLLER or plan.inputs.has_exports),
    }


def _summarize_controls(plan: Plan, mean_wait_s: float, never_ran: int) -> ControlMetrics:
    log, controls = plan.inputs.log, plan.controls
    columns = zip(plan.inputs.pools, controls.caps_w, controls.policy_caps_w, controls.ratings, strict=True)
    timed_out = mask_timed_out(plan.setup.scenario, controls.caps_w)[: len(log.jobs)] & plan.outcome.ran
    return ControlMetrics(
        node_types=[
            NodeTypeControls(
                **pool.settings.model_dump(include={"name", "node_names", "device", "device_cap_w"}),
                cap_w=cap_w,
                policy_cap_w=policy_cap_w,
                **rating._asdict(),
            )
            for pool, cap_w, policy_cap_w, rating in columns
        ],
        log_end_s=log.end_s,
        log_end=log.clock.format_times(log.origin_s + log.end_s).item(),
        mean_wait_s=mean_wait_s,
        never_ran=never_ran,
        timed_out=int(timed_out.sum()),
        job_energy_j=np.nansum(plan.outcome.job_energy_j),
        policy_job_energy_j=np.nansum(plan.replays[plan.selected_policy].outcome.job_energy_j),
    )


def _summarize_decisions(replay: Replay) -> SolverMetrics:
    improvements = [decision.improvement for decision in replay.decisions]
    return SolverMetrics(
        solves=len(improvements),
        improved=sum(1 for improvement in improvements if improvement > 0),
        mean_improvement=float(np.mean(improvements)) if improvements else None,
        fallbacks=Counter(filter(None, (decision.result.fallback for decision in replay.decisions))),
    )


def _score_outcome(outcome: Outcome) -> dict[str, Any]:
    wait_s = pd.Series(outcome.wait_s)
    return {
        "jobs": len(wait_s),
        "mean_wait_s": wait_s.mean(),
        "p95_wait_s": wait_s.quantile(0.95),
        "max_wait_s": wait_s.max(),
        "mean_turnaround_s": pd.Series(outcome.turnaround_s).mean(),
        "makespan_s": outcome.makespan_s,
        "energy_j": outcome.energy_j,
        "peak_w": outcome.power.watts.max(),
    }


def _build_profile(outcome: Outcome, edges_s: Floats) -> PolicyProfile:
    def integrate_count(times_s: Floats) -> Floats:
        """Integrate the cumulative count of `times_s` from 0 to each edge."""
        counts = np.searchsorted(times_s := np.sort(times_s), edges_s)
        return counts * edges_s - np.r_[0, times_s.cumsum()][counts]

    total_wait_s = integrate_count(outcome.submit_s[outcome.ran]) - integrate_count(outcome.start_s[outcome.ran])
    job_energy_j = np.nansum(outcome.job_energy_j)
    return PolicyProfile(
        queue_lengths=np.maximum(0, np.diff(total_wait_s) / np.diff(edges_s)),
        wait_percentiles_s=np.percentile(outcome.wait_s, np.arange(101)),
        job_energy_j=job_energy_j,
        other_energy_j=outcome.energy_j - job_energy_j,
    )


def _build_job_table(plan: Plan) -> pd.DataFrame:
    jobs, outcome, scenario = plan.inputs.log.jobs, plan.outcome, plan.setup.scenario
    columns = {
        "job": jobs["job"],
        "submit_s": jobs["submit_s"],
        "start_s": outcome.start_s,
        "end_s": outcome.end_s,
        "nodes": jobs["nodes"],
        "cap_w": outcome.cap_w.round(6),
        "power_w": (
            outcome.job_energy_j / (outcome.end_s - outcome.start_s) / (jobs["nodes"] * jobs["node_share"])
        ).round(7),
        "energy_j": outcome.job_energy_j.round(6),
        "application": np.array(plan.setup.applications, object)[scenario.jobs.curve[: len(jobs)]],
        "node_type": np.array([node_type.name for node_type in scenario.node_types], object)[jobs["pool"]],
    }
    if (jobs["node_share"] < 1).any():
        columns["node_share"] = jobs["node_share"]
    return pd.DataFrame(columns)[outcome.ran]


def _build_queue_table(plan: Plan) -> pd.DataFrame:
    """List the queue with times from the log's time 0. end_s is the latest end."""
    log, state, queue = plan.inputs.log, plan.state, plan.inputs.log.queue
    start_s = queue["start_s"].fillna(pd.Series(state.now_s + plan.controls.horizon.start_s))
    end_s = start_s + queue["limit_s"]
    end_s[state.running.index] = state.now_s + state.running["end_s"]
    states = {
        "running": queue.index.isin(state.running.index),
        "ended": queue["start_s"].notna(),
        "held": np.isinf(queue["submit_s"]),
        "blocked": start_s.isna(),
    }
    start = pd.Series(pd.array(log.clock.format_times(log.origin_s + start_s.fillna(0)))).mask(start_s.isna())
    columns = {
        "job": queue["job"],
        "name": queue["name"],
        "state": np.select(list(states.values()), list(states), "pending"),
        "nodes": queue["nodes"],
        "node_type": np.array([pool.node_type.name for pool in plan.inputs.pools], object)[queue["pool"]],
        "start": start,
        "start_s": start_s,
        "end_s": end_s,
    }
    return pd.DataFrame(columns)
