"""The batch queue's section of the report."""

import numpy as np
import pandas as pd

from flows.formatting import format_count, format_duration, format_energy, format_power, format_signed_duration
from flows.report.curve_charts import build_curve_charts
from flows.report.page import Chart, Metric, Section, Table
from flows.report.time_axis import format_time_label
from flows.workloads.batch.advice import list_setup_actions
from flows.workloads.batch.charts import build_energy_chart, build_power_chart, build_queue_chart, build_wait_chart
from flows.workloads.batch.labels import get_policy_label
from flows.workloads.batch.result import (
    CONTROLLER,
    ENERGY_SCOPE,
    RECORDED,
    RESERVATIONS,
    BatchResult,
)
from flows.workloads.batch.shed_report import build_shed_blocks, collect_shed_warnings, describe_shed_result
from simcore.arrays import Floats

TITLE = "Batch queue"
_MAX_QUEUE_ROWS = 12


def build_section(result: BatchResult) -> Section:
    """Build the section: the policies, power, the shed curve, the queue, energy and the cap curves."""
    metrics, shed = result.metrics, result.tables.get("shed.csv", pd.DataFrame())
    headline = (
        [
            Metric(
                "Mean wait", format_duration(metrics.mean_wait_s), f"longest: {format_duration(metrics.max_wait_s)}"
            ),
            Metric("Mean turnaround", format_duration(metrics.mean_turnaround_s), "from submission to end"),
            Metric("Peak IT power", format_power(metrics.peak_w), _describe_limit(result.cap.watts)),
            Metric(
                "Energy of the jobs",
                format_energy(result.tables["jobs.csv"]["energy_j"].sum()),
                "jobs only: idle nodes and PUE excluded",
            ),
            Metric(
                "Energy with idle nodes",
                format_energy(metrics.energy_j),
                f"PUE excluded, over the {format_duration(metrics.makespan_s)} from the first submission",
            ),
        ]
        if metrics.jobs
        else []
    )
    blocks = _build_replay_blocks(result, shed) if metrics.jobs else []
    if len(queue := result.tables["queue.csv"]):
        blocks.append(_build_current_queue_table(queue, metrics.policy))
    if result.curve_points is not None:
        blocks += build_curve_charts(result.curve_points, result.curve_count)
    if rows := [[reason, f"{count:,}"] for reason, count in metrics.left_out.items()]:
        blocks.append(Table("Rows left out", "Rows of the job log.", ["Reason", "Rows"], rows, "left_out.csv"))
    answer, warnings = _build_answer(result, shed), _collect_warnings(result, shed)
    actions = [] if result.reservation else list_setup_actions(result)
    return Section(TITLE, answer, headline, blocks, warnings, _collect_notes(result), actions)


def _build_replay_blocks(result: BatchResult, shed: pd.DataFrame) -> list[Chart | Table]:
    return [
        _build_policy_table(result),
        build_power_chart(result),
        *(build_shed_blocks(result, shed) if len(shed) else []),
        build_queue_chart(result),
        build_wait_chart(result),
        build_energy_chart(result),
    ]


def _build_answer(result: BatchResult, shed: pd.DataFrame) -> str:
    metrics, scores = result.metrics, result.tables["policies.csv"].set_index("policy")
    queue = f"Now {format_count(metrics.running_jobs, 'job')} may be running, with {metrics.pending_jobs:,} pending."
    if not metrics.jobs:
        return f"No job of the log ran in the replay. {queue}"
    label = get_policy_label(metrics.policy)
    answer = (
        f"Under {metrics.policy} ({label}), {format_count(metrics.jobs, 'job')} waited "
        f"{format_duration(metrics.mean_wait_s)} on average, and the machine used {format_energy(metrics.energy_j)} "
        f"({ENERGY_SCOPE})."
    )
    if metrics.baseline:
        answer += f" {_compare_with_recorded(result)}"
    elif metrics.policy != "easy" and "easy" in result.savings:
        turnaround_change = metrics.mean_turnaround_s / scores["mean_turnaround_s"]["easy"] - 1
        saving = result.savings[metrics.policy]
        answer += (
            f" Against easy under the same limit, turnaround is {turnaround_change:+z.0%} and energy {-saving:+z.1%}"
            f"{_describe_model_error(result, saving)}."
        )
    if shed_answer := describe_shed_result(result, shed):
        answer += f" {shed_answer}"
    return f"{answer} {queue}" if metrics.running_jobs or metrics.pending_jobs else answer


def _compare_with_recorded(result: BatchResult) -> str:
    """Split the difference from the recorded schedule into the simulator's error and the policy's effect."""
    metrics, baseline = result.metrics, result.metrics.baseline
    assert baseline
    waits = (
        f"The recorded mean wait is {format_duration(baseline.recorded_wait_s)}, and simulated EASY with no limit "
        f"gives {format_duration(baseline.simulated_wait_s)}: the simulator's error is "
        f"{format_signed_duration(baseline.simulated_wait_s - baseline.recorded_wait_s)}."
    )
    if metrics.policy == RECORDED:
        return waits
    net_saving = baseline.energy_saving - baseline.simulator_energy_saving
    return (
        f"{waits} Without that error, {metrics.policy} changes the mean wait by "
        f"{format_signed_duration(metrics.mean_wait_s - baseline.simulated_wait_s)}, and the recorded energy by "
        f"{-net_saving:+z.1%}{_describe_model_error(result, net_saving)}."
    )


def _describe_model_error(result: BatchResult, saving: float) -> str:
    if (error := result.model_error) is None:
        return " (not calibrated against a meter)"
    return f", which is {'within' if abs(saving) <= error else 'beyond'} the model's error of {error:.1%}"


def _format_saving(result: BatchResult, policy: str) -> str:
    """Format a policy's energy saving without the simulator's error. The baseline's own is empty."""
    baseline = result.metrics.baseline
    if policy not in result.savings or policy == (RECORDED if baseline else "easy"):
        return ""
    saving = result.compute_net_saving(policy)
    is_within_error = result.model_error is not None and abs(saving) <= result.model_error
    return f"{saving:z.1%} (within error)" if is_within_error else f"{saving:z.1%}"


def _collect_warnings(result: BatchResult, shed: pd.DataFrame) -> list[str]:
    left_out, warnings = result.tables["left_out.csv"], [*result.warnings]
    dropped_count = len(left_out) - result.metrics.never_ran
    for reason, jobs in left_out.iloc[dropped_count:].groupby("reason")["job"]:
        warnings.append(f"{format_count(len(jobs), 'job')} did not run, such as {jobs.iloc[0]}; {reason}.")
    queue = result.tables["queue.csv"]
    if len(blocked := queue["job"][queue["state"] == "blocked"]):
        warnings.append(
            f"{format_count(len(blocked), 'pending job')} can never start, such as {blocked.iloc[0]}; the machine or "
            "the reservations leave too few nodes."
        )
    if dropped_count:
        reason_counts = left_out["reason"].iloc[:dropped_count].value_counts()
        reasons = ", ".join(f"{count:,} as {reason}" for reason, count in reason_counts.items())
        warnings.append(f"Left out {format_count(dropped_count, 'row')} of the log: {reasons}.")
    if result.tables["policies.csv"]["jobs"].nunique() > 1:
        warnings.append("The policies ran different numbers of jobs, so their figures do not compare exactly.")
    warnings += collect_shed_warnings(result, shed)
    fallbacks = result.metrics.model.fallbacks
    return warnings + [f"In {format_count(count, 'decision')}, {reason}." for reason, count in fallbacks.items()]


def _collect_notes(result: BatchResult) -> list[str]:
    notes, model = [*result.notes], result.metrics.model
    for name, recapped_count in result.recapped_counts.items():
        if recapped_count:
            jobs = format_count(recapped_count, "job")
            notes.append(f"{name} changed the cap of {jobs}, as the limit had no room for their own within a day.")
        if pass_count := result.truncated_pass_counts[name]:
            notes.append(f"{name} stopped {pass_count:,} passes over the queue at backfill_depth.")
    if model.solves:
        notes.append(
            f"Under {result.metrics.selected_policy}, the model took {format_count(model.solves, 'decision')}, "
            f"and beat the heuristic in {model.improved}, by {model.mean_improvement:.2%} on average. "
            "The heuristic took the rest."
        )
    return notes


def _describe_limit(limit_w: Floats) -> str:
    finite_w = np.unique(limit_w[np.isfinite(limit_w)])
    return f"limit: {' to '.join(map(format_power, np.unique(finite_w[[0, -1]])))}" if len(finite_w) else "no limit"


def _build_policy_table(result: BatchResult) -> Table:
    rows = [
        [
            row.policy,
            f"{row.jobs:,}",
            *map(format_duration, (row.mean_wait_s, row.max_wait_s, row.mean_turnaround_s)),
            format_energy(row.energy_j),
            _format_saving(result, str(row.policy)),
            format_power(row.peak_w),
            *("yes" if flag else "no" for flag in (row.caps_devices, row.holds_limit, row.is_exported)),
        ]
        for row in result.tables["policies.csv"].itertuples()
    ]
    header = [
        "Policy",
        "Jobs",
        "Mean wait",
        "Longest wait",
        "Mean turnaround",
        "Energy with idle nodes",
        "Saving",
        "Peak",
    ]
    baseline = "recorded, which obeys no limit, less the simulator's error" if result.metrics.baseline else "easy"
    error = "unknown without a calibration" if result.model_error is None else f"{result.model_error:.1%}"
    enforced = f"{CONTROLLER} and {RESERVATIONS}" if result.metrics.policy == CONTROLLER else RESERVATIONS
    caption = (
        f"The same jobs, nodes, curves and limit for each. Slurm can enforce only {enforced}; the other simulated "
        f"policies are research results. Energy is from the first submission to the last end, {ENERGY_SCOPE}. "
        f"The saving is over a common time span, against {baseline}. The model's error is {error}."
    )
    return Table("Policies", caption, [*header, "Caps devices", "Held to the limit", "Exported"], rows, "policies.csv")


def _build_current_queue_table(queue: pd.DataFrame, policy: str) -> Table:
    rows = [
        [
            str(row.job),
            str(row.name),
            row.state,
            f"{row.nodes:,}",
            "" if pd.isna(row.start) else format_time_label(row.start),
        ]
        for row in queue.sort_values("start_s", kind="stable").head(_MAX_QUEUE_ROWS).itertuples()
    ]
    enforced = CONTROLLER if policy == CONTROLLER else RESERVATIONS
    caption = f"Expected starts are under the {enforced}, with time limits as runtimes."
    return Table("The queue now", caption, ["Job", "Name", "State", "Nodes", "Start"], rows, "queue.csv")
