"""The charts of the site's own section."""

from collections.abc import Iterator, Mapping
from itertools import cycle

import numpy as np
import pandas as pd

from flows.report import charts
from flows.report.page import Chart
from flows.report.time_axis import TimeAxis
from flows.site.tables import PLAN_FILE, POWER_FILE
from flows.site.timeline import select_inflexible
from flows.site.verdict import Verdict
from flows.workloads.registry import WORKLOADS, load_workload_type
from simcore.steps import StepPower

_WORKLOAD_COLORS = [charts.PALETTE[index] for index in (0, 5, 4, 2, 1, 6, 7, 8)]  # in registry order
_OVERHEAD = "Overhead (PUE)"
_OTHER_COLORS = {
    "Cap": charts.PALETTE[3],
    "As usual": charts.TEXT_COLOR,
    "Meter": charts.PALETTE[1],
    "Solar": charts.PALETTE[8],
    "Load": "#9db8d9",
    _OVERHEAD: "#c3cad4",
}
DETAIL_SPAN_S = 7 * 86400.0  # the longest interval in which a chart shows a battery's daily cycle
_BIN_COUNT = 720


def build_validation_charts(verdict: Verdict) -> Iterator[Chart]:
    """Chart the whole simulation, and in detail the inflexible workloads' window or a battery's last week."""
    timeline, end_s = verdict.inputs.timeline, verdict.plan.end_s
    title = "Simulated power against the cap" if np.isfinite(verdict.inputs.cap.watts).any() else "Simulated power"
    yield _build_power_chart(verdict, title, 0.0, end_s)
    if verdict.battery_plan is not None and timeline.now_s > 2 * DETAIL_SPAN_S:
        yield _build_power_chart(verdict, "The last week", timeline.now_s - DETAIL_SPAN_S, timeline.now_s)
    if select_inflexible(verdict.plan.workloads) and timeline.now_s - timeline.elapsed_origin_s < end_s / 3:
        title = "The window in which the services were simulated"
        yield _build_power_chart(verdict, title, timeline.elapsed_origin_s, timeline.now_s)


def build_horizon_chart(verdict: Verdict, allocation: pd.DataFrame) -> Chart:
    """Chart `allocation`, the table power/plan.csv."""
    horizon_s = verdict.inputs.horizon_s
    if len(allocation) > _BIN_COUNT:
        edges_s = np.linspace(0, horizon_s, _BIN_COUNT + 1)
        total_w = allocation[[f"{name}_w" for name in verdict.reserves]].replace(np.inf, 0).sum(axis=1)
        rows = _downsample_to_peaks(allocation.assign(total_w=total_w), edges_s).assign(time_s=edges_s)
    else:
        rows = pd.concat([allocation, allocation.tail(1).assign(time_s=horizon_s)])
    areas = {name: rows[f"{name}_w"] for name in verdict.reserves if np.isfinite(rows[f"{name}_w"]).all()}
    areas[_OVERHEAD] = sum(areas.values(), 0 * rows["time_s"]) * (verdict.horizon.pue.sample_watts(rows["time_s"]) - 1)
    axis = verdict.inputs.timeline.build_axis(verdict.inputs.timeline.now_s, horizon_s)
    spec = _stack_areas(rows["time_s"].to_numpy(), areas, {"Cap": rows["cap_w"]}, axis)
    return Chart("The coming budget", "The most that each part may draw, not what it is expected to.", spec, PLAN_FILE)


def _build_power_chart(verdict: Verdict, title: str, start_s: float, end_s: float) -> Chart:
    edges_s = np.linspace(start_s, end_s, _BIN_COUNT + 1)
    plan, baseline = (_downsample_to_peaks(profile.table, edges_s) for profile in (verdict.plan, verdict.baseline))
    areas = {name: plan[f"{name}_w"] for name in verdict.plan.workloads} | {_OVERHEAD: plan["overhead_w"]}
    lines = {"Cap": plan["cap_w"], "As usual": baseline["total_w"]}
    caption = "The plan's parts, stacked. " if verdict.plan.workloads else ""
    if "load_w" in plan:
        areas = {"Load": plan["load_w"]} | areas
    if "battery_w" in plan or "solar_w" in plan:
        lines["Meter"] = plan["total_w"]
        caption += "Meter is what the plan draws from the grid. "
    if "solar_w" in plan:
        lines["Solar"] = plan["solar_w"]
    spec = _stack_areas(edges_s - start_s, areas, lines, verdict.inputs.timeline.build_axis(start_s, end_s - start_s))
    return Chart(
        title, f"{caption}Each step shows its moment closest to the cap, or with no cap its peak.", spec, POWER_FILE
    )


def _downsample_to_peaks(table: pd.DataFrame, edges_s: np.ndarray) -> pd.DataFrame:
    """Keep the row of least headroom in each bin, so that the chart neither hides nor invents a violation."""
    times_s = np.union1d(edges_s[:-1], table["time_s"][table["time_s"].between(edges_s[0], edges_s[-1], "left")])
    rows = StepPower(table["time_s"], table.index).sample_watts(times_s).astype(int)
    headroom_w = (table["cap_w"].replace(np.inf, 1e12) - table["total_w"]).iloc[rows].reset_index(drop=True)
    peak_rows = headroom_w.groupby(np.searchsorted(edges_s, times_s, "right")).idxmin().to_numpy()
    return table.iloc[rows[np.resize(peak_rows, len(edges_s) - 1)]].iloc[[*range(len(edges_s) - 1), -1]]


def _stack_areas(
    times_s: np.ndarray, areas: Mapping[str, pd.Series], lines: Mapping[str, pd.Series], axis: TimeAxis
) -> charts.Spec:
    x = axis.convert_times(times_s)
    areas = {name: watts for name, watts in areas.items() if watts.any()}
    lines = {name: watts.replace(np.inf, np.nan) for name, watts in lines.items() if np.isfinite(watts).any()}
    colors = dict(zip(WORKLOADS, cycle(_WORKLOAD_COLORS), strict=False)) | _OTHER_COLORS
    labels = {
        name: load_workload_type(name).label if name in WORKLOADS else name for name in (*lines, *reversed([*areas]))
    }
    channels = {
        "x": axis.encode_x(),
        "y": charts.encode_number("y", "power (kW)"),
        "color": charts.encode_category("name", [*labels.values()], range=[colors[name] for name in labels]),
    }
    layers = []
    for mark, series, stacking in [("area", areas, {"order": {"field": "order"}}), ("line", lines, {})]:
        frames = [
            pd.DataFrame({"name": labels[name], "order": order, "x": x, "y": watts.to_numpy() / 1e3})
            for order, (name, watts) in enumerate(series.items())
        ]
        if frames:
            style = {"type": mark, "interpolate": "step-after"}
            layers.append(charts.build_layer(pd.concat(frames), style, **channels, **stacking))
    return charts.build_chart(*layers, height=280)
