"""The Gantt chart of a schedule, below a chart of its power and the cap."""

import numpy as np
import pandas as pd

from flows.report import charts
from flows.report.page import Chart
from flows.workloads.workflows.result import ScheduleTimeline, WorkflowsResult
from optim.workflow import Problem, Schedule, Workflow
from simcore.steps import StepPower, merge_step_times

_MAX_BARS, _MAX_ROWS = 2_500, 160  # above either, a heatmap shows the utilization of groups of VMs
_HEATMAP_ROWS, _HEATMAP_COLUMNS = 32, 96
_MAX_LABELLED_ROWS = 24
_MAX_GROUPS = 9  # the palette's last color, grey, is for killed attempts


def build_timeline(problem: Problem, schedule: Schedule) -> ScheduleTimeline:
    """Extract the data of a Gantt chart, with one row for each VM that `schedule` uses."""
    runs = schedule.attempts
    vms, rows = np.unique(runs.vm, return_inverse=True)
    attempts = pd.DataFrame({"start_s": runs.start_s, "end_s": runs.end_s, "row": rows})
    return ScheduleTimeline(
        attempts=attempts, vm_names=np.array(problem.list_vm_names())[vms], power=problem.compute_power(runs)
    )


def build_task_groups(workflow: Workflow, task_workflows: np.ndarray) -> pd.DataFrame | None:
    """Tabulate each task's workflow and level in the graph, from 1. Return None if there are too many for bars."""
    if len(workflow) > _MAX_BARS:
        return None
    height = workflow.compute_longest_paths(np.ones(len(workflow))).astype(int)
    return pd.DataFrame({"workflow": task_workflows, "level": 1 + height.max() - height})


def build_gantt_chart(result: WorkflowsResult, method: str, span_s: float) -> Chart:
    """Chart the schedule of `method`. `span_s` is the length of the time axis, which all methods share."""
    timeline, span_s = result.timelines[method], 1.02 * span_s or 1.0
    unit_s, unit = charts.select_time_unit(span_s)
    x, attempts = (
        charts.encode_number("x", f"{unit} from the start", domain=[0, span_s / unit_s], nice=False),
        timeline.attempts,
    )
    bars = pd.DataFrame({"x": attempts["start_s"] / unit_s, "x2": attempts["end_s"] / unit_s, "row": attempts["row"]})
    if result.task_groups is not None and len(bars) <= _MAX_BARS and len(timeline.vm_names) <= _MAX_ROWS:
        groups, legend, caption = _label_tasks(result.task_groups)
        bars["group"] = [*groups, *["killed"] * (len(bars) - len(groups))]
        vm_chart = _build_bar_chart(bars, timeline.vm_names, legend, x)
    else:
        vm_chart, caption = _build_heatmap(bars, span_s / unit_s, x), "A cell shows how busy a group of VMs is."
    power_chart = _build_power_chart(timeline.power, result.cap, span_s, unit_s, x)
    spec = {"vconcat": [power_chart, vm_chart], "spacing": 6, "resolve": {"scale": {"color": "independent"}}}
    return Chart(
        f"The {method} schedule",
        f"Above, the power drawn and the cap. {caption}",
        spec,
        "tasks.csv" if method == result.metrics.method else "",
    )


def _label_tasks(tasks: pd.DataFrame) -> tuple[list[str], list[str], str]:
    """Return each task's color group, all groups in the legend's order, and the caption."""
    labels = tasks["workflow"].unique().tolist()
    if 1 < len(labels) <= _MAX_GROUPS:
        return tasks["workflow"].tolist(), labels, "A bar is a task, coloured by its workflow."
    max_level = int(tasks["level"].max())
    width = -(-max_level // _MAX_GROUPS)
    ranges = [(first, min(first + width - 1, max_level)) for first in range(1, max_level + 1, width)]
    labels = [f"level {first}" if first == last else f"levels {first} to {last}" for first, last in ranges]
    groups = [labels[index] for index in (tasks["level"] - 1) // width]
    return groups, labels, "A bar is a task, coloured by its level in the graph."


def _build_bar_chart(bars: pd.DataFrame, vm_names: np.ndarray, legend: list[str], x: charts.Spec) -> charts.Spec:
    colors = charts.PALETTE[: len(legend)]
    if (bars["group"] == "killed").any():
        legend, colors = [*legend, "killed"], [*colors, charts.PALETTE[-1]]
    has_labels = len(vm_names) <= _MAX_LABELLED_ROWS
    y = charts.encode_category("vm", vm_names.tolist(), None if has_labels else f"{len(vm_names)} VMs")
    layer = charts.build_layer(
        bars.assign(vm=vm_names[bars["row"]])[bars["x2"] > bars["x"]],
        {"type": "rect", "stroke": "white", "strokeWidth": 0.6 if has_labels else 0.3},
        x=x,
        x2={"field": "x2"},
        y=y | {"axis": {"labels": has_labels, "ticks": False}},
        color=charts.encode_category("group", legend, range=colors),
    )
    return charts.build_chart(layer, height=int(np.clip(18 * len(vm_names), 36, max(400, 4 * len(vm_names)))))


def _build_heatmap(bars: pd.DataFrame, span: float, x: charts.Spec) -> charts.Spec:
    vm_count, edges = int(bars["row"].max()) + 1, np.linspace(0, span, _HEATMAP_COLUMNS + 1)
    group_size, cells = -(-vm_count // _HEATMAP_ROWS), []
    for first, rows in bars.groupby(bars["row"] // group_size * group_size):
        stop = min(first + group_size, vm_count)
        busy_time = np.diff(_integrate_count(rows["x"], edges) - _integrate_count(rows["x2"], edges))
        busy_percent = 100 * busy_time / edges[1] / (stop - first)
        cells.append(pd.DataFrame({"x": edges[:-1], "x2": edges[1:], "y": first, "y2": stop, "busy": busy_percent}))
    layer = charts.build_layer(
        pd.concat(cells).query("busy > 0.01"),
        "rect",
        x=x,
        x2={"field": "x2"},
        y=charts.encode_number("y", "VM", reverse=True, nice=False),
        y2={"field": "y2"},
        color=charts.encode_number(
            "busy", "% busy", domain=[0, 100], range=["white", charts.PALETTE[0]], interpolate="rgb"
        ),
    )
    return charts.build_chart(layer, height=320)


def _integrate_count(event_times: pd.Series, edges: np.ndarray) -> np.ndarray:
    """Integrate the cumulative count of `event_times` from 0 to each of `edges`."""
    counts = np.searchsorted(sorted_times := np.sort(event_times), edges)
    return counts * edges - np.r_[0, np.cumsum(sorted_times)][counts]


def _build_power_chart(power: StepPower, cap: StepPower, span_s: float, unit_s: float, x: charts.Spec) -> charts.Spec:
    curves = {"power": power, "cap": cap} if np.isfinite(cap.watts).all() else {"power": power}
    times_s = merge_step_times([power, cap])
    times_s = np.r_[times_s[times_s < span_s], span_s]
    watts = {name: curve.sample_watts(times_s) for name, curve in curves.items()}
    if len(times_s) > charts.MAX_POINTS:  # the power and the cap of each bin's step with the least headroom
        bins = (times_s / span_s * charts.MAX_POINTS).astype(int)
        headroom_w = pd.Series(watts.get("cap", 0.0) - watts["power"])
        rows = headroom_w.groupby(bins).idxmin().to_numpy()
        times_s = times_s[np.unique(bins, return_index=True)[1]]
        watts = {name: values_w[rows] for name, values_w in watts.items()}
    marks: dict[str, charts.Spec] = {
        "power": {"type": "area", "opacity": 0.35},
        "cap": {"type": "line", "color": charts.TEXT_COLOR},
    }
    layers = [
        charts.build_layer(
            pd.DataFrame({"x": times_s / unit_s, name: values_w}),
            marks[name] | {"interpolate": "step-after"},
            x=x,
            y=charts.encode_number(name, "power (W)") | {"stack": None},
        )
        for name, values_w in watts.items()
    ]
    return charts.build_chart(*layers, height=110)
