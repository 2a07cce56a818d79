"""The workflows' section of the report, and their advice for the site's."""

import numpy as np

from flows.formatting import format_count, format_duration, format_energy, format_percent, format_power
from flows.report import charts
from flows.report.page import Chart, Metric, Section, Table
from flows.workloads.advice import Advice, EnergySaving, ServiceLevel
from flows.workloads.workflows.gantt import build_gantt_chart
from flows.workloads.workflows.result import MethodMetrics, WorkflowsResult

TITLE = "Workflows"


def build_section(result: WorkflowsResult) -> Section:
    """Build the section: the methods' makespans, Gantt charts, and the replays."""
    metrics, selected = result.metrics, result.metrics.methods[0]
    fcfs = next((row for row in metrics.methods if row.method == "fcfs"), None)
    gap = f"and none can be over {format_percent(metrics.gap)} shorter" if metrics.gap else "which is the best possible"
    answer = (
        f"The {metrics.method} schedule runs {format_count(metrics.tasks, 'task')} in "
        f"{format_duration(metrics.makespan_s)}, {gap}. {_describe_fcfs(fcfs, metrics.method)}"
    )
    headline = [
        Metric("Makespan", format_duration(metrics.makespan_s), f"found by {metrics.found_by}"),
        Metric("Lower bound", format_duration(metrics.lower_bound_s or 0), f"gap {format_percent(metrics.gap or 0)}"),
    ]
    notes = [*result.notes, "A VM runs one task at a time, and draws nothing between tasks."]
    if result.transfer_bytes_per_s:
        gbps = result.transfer_bytes_per_s * 8e-9
        notes.append(f"Data moves between VMs at an assumed {gbps:g} Gbit/s for each edge.")
    if len(result.tables["replays.csv"]):
        p90 = format_duration(selected.replay_p90_s)
        headline.append(Metric("P90 makespan", p90, f"with {result.noise:.0%} noise"))
        notes.append(f"Replayed runtimes are synthetic: lognormal, with an assumed spread of {result.noise:.0%}.")
    scope = f"of {format_count(metrics.vms, 'VM')} while busy, without PUE"
    headline.append(Metric("Energy of the tasks", format_energy(selected.energy_j), scope))
    span_s = max(row.makespan_s for row in metrics.methods if row.method in result.timelines)
    blocks: list[Chart | Table] = [
        _build_method_table(result, fcfs.makespan_s if fcfs else np.nan),
        *(build_gantt_chart(result, method, span_s) for method in result.timelines),
        *_build_replay_charts(result),
    ]
    return Section(TITLE, answer, headline, blocks, _collect_warnings(result), notes)


def build_advice(result: WorkflowsResult) -> Advice:
    """Say when the schedule that starts now ends, and compare the plan's makespan with business as usual."""
    metrics, makespans = result.metrics, result.makespans
    tasks, label = format_count(metrics.tasks, "task"), "Workflows: makespan"
    if not makespans:
        action = f"Workflows: start the {tasks} as in tasks.csv, to finish in {format_duration(metrics.makespan_s)}."
        if not (fcfs := next((row for row in metrics.methods if row.method == "fcfs"), None)):
            return Advice([action])
        saving = EnergySaving(1 - metrics.energy_j / fcfs.energy_j if fcfs.energy_j else 0.0, "FCFS")
        return Advice([action], [], [ServiceLevel(label, metrics.makespan_s, fcfs.makespan_s)], saving)
    action = (
        f"Workflows: start the {tasks} as in workflows/plan.csv, to finish in {format_duration(makespans.horizon_s)}."
    )
    risks = [f"Workflows: with noisy runtimes, they took up to {format_duration(makespans.slowest_replay_s)}."]
    if metrics.deferral:
        risks.append(f"Workflows: {metrics.deferral.describe_effect()}")
    return Advice([action], risks, [ServiceLevel(label, metrics.makespan_s, makespans.baseline_s)])


def _describe_fcfs(fcfs: MethodMetrics | None, selected_method: str) -> str:
    if not fcfs:
        return "FCFS does not finish under this cap."
    if selected_method == "fcfs":
        return f"The cap kills {format_count(fcfs.killed, 'task')}."
    return f"FCFS takes {format_duration(fcfs.makespan_s)}."


def _build_method_table(result: WorkflowsResult, fcfs_makespan_s: float) -> Table:
    rows = [
        [
            row.method,
            format_duration(row.makespan_s),
            format_percent(row.makespan_s / fcfs_makespan_s if fcfs_makespan_s else np.nan),
            format_energy(row.energy_j),
            f"{row.killed:,}",
            *map(format_duration, (row.replay_p10_s, row.replay_p50_s, row.replay_p90_s)),
        ]
        for row in result.metrics.methods
    ]
    caption = (
        f"FCFS cannot see the cap coming: when it falls, the {result.victim} tasks are killed and start again. "
        "P10 to P90 are makespans in the replays with noisy runtimes."
    )
    return Table(
        "Methods",
        caption,
        ["Method", "Makespan", "Of FCFS", "Energy", "Killed", "P10", "P50", "P90"],
        rows,
        "methods.csv",
    )


def _build_replay_charts(result: WorkflowsResult) -> list[Chart]:
    replays = result.tables["replays.csv"]
    finished = replays[np.isfinite(replays["makespan_s"].to_numpy(float))]
    if finished.empty:
        return []
    unit_s, unit = charts.select_time_unit(finished["makespan_s"].max())
    replay_count, series = int(replays["replay"].max()), {}
    for method, rows in finished.groupby("method", sort=False):
        times = np.sort(rows["makespan_s"]) / unit_s
        series[str(method)] = (np.r_[times[0], times], 100 * np.arange(len(times) + 1) / replay_count)
    excess_w = finished["over_cap_w"].max()
    caption = (
        f"{format_count(replay_count, 'replay')} of each method, on the same runtimes. A task that overruns into a "
        "fall of the cap may be killed. "
    )
    caption += f"The cap was passed by up to {format_power(excess_w)}." if excess_w else "The cap held in every replay."
    layer = charts.build_line_layer(series, f"makespan ({unit})", "% of replays done", steps=True)
    return [Chart("With noisy runtimes", caption, charts.build_chart(layer, height=180), "replays.csv")]


def _collect_warnings(result: WorkflowsResult) -> list[str]:
    metrics, replays, warnings = result.metrics, result.tables["replays.csv"], []
    if np.isinf(result.cap.watts).all():
        warnings.append("No cap was given, so every task starts as soon as it can.")
    if metrics.fallback:
        warnings.append(f"This is the best schedule found, by {metrics.found_by}: {metrics.fallback}.")
    makespans_s = replays.loc[replays["method"] == metrics.method, "makespan_s"].to_numpy(float)
    if unfinished_count := int(np.isinf(makespans_s).sum()):
        warnings.append(
            f"In {unfinished_count} of {len(makespans_s)} replays with noisy runtimes, the cap closed before the work "
            "was done."
        )
    return warnings
