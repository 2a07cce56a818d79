"""The shed curve in the batch queue's section of the report."""

import math

import pandas as pd

from flows.formatting import (
    format_count,
    format_duration,
    format_power,
    format_signed_duration,
)
from flows.report import charts
from flows.report.page import Chart, Table
from flows.workloads.batch.labels import RESEARCH_LABEL
from flows.workloads.batch.result import (
    RECORDED,
    BatchResult,
)
from joulery_values.units import DAY_S

_HEADLINE_SHED_ROW = 2  # the row of shed.csv that the answer quotes


def describe_shed_result(result: BatchResult, shed: pd.DataFrame) -> str:
    """Describe one point of the table `shed` in a sentence. Return "" if the table is too short."""
    if len(shed) <= _HEADLINE_SHED_ROW:
        return ""
    point = list(shed.itertuples())[_HEADLINE_SHED_ROW]
    loss = f", and stop {format_count(point.jobs_lost, 'job')} from running" if point.jobs_lost else ""
    return (
        f"Under the research policy {_get_shed_policy(result)}, shedding {format_power(point.shed_w)} "
        f"{_describe_shed_window(result)} would change the mean wait by "
        f"{format_signed_duration(point.added_wait_s)}{loss}."
    )


def collect_shed_warnings(result: BatchResult, shed: pd.DataFrame) -> list[str]:
    """Warn if the table `shed` is empty although a window was set, or if a lower limit shortens the wait."""
    warnings = []
    if result.metrics.shed_window and shed.empty:
        warnings.append(f"There is nothing to shed {_describe_shed_window(result)}, as no job runs then.")
    if len(shed) and (shed["added_wait_s"] < 0).any():
        warnings.append(
            "Some lower limits shorten the mean wait, as jobs happen to fall in a better order. Do not count on that; "
            "a longer log or a repeated window gives a steadier shed curve."
        )
    return warnings


def _get_shed_policy(result: BatchResult) -> str:
    return "easy" if result.metrics.selected_policy == RECORDED else result.metrics.selected_policy


def _describe_shed_window(result: BatchResult) -> str:
    window = result.metrics.shed_window
    assert window
    length = f"for {format_duration(window.length_s)}"
    if window.every_s == DAY_S and result.time_of_day_s is not None:
        minutes = round((result.time_of_day_s + window.start_s) / 60) % 1440
        return f"{length} from {minutes // 60:02}:{minutes % 60:02} each day"
    period = f", every {format_duration(window.every_s)}," if math.isfinite(window.every_s) else ""
    offset = f"{format_duration(window.start_s)} after " if window.start_s else ""
    return f"{length} from {offset}the first submission{period}"


def build_shed_blocks(result: BatchResult, shed: pd.DataFrame) -> list[Chart | Table]:
    """Build the chart and the table of `shed`, which has at least one row."""
    unit_s, unit = charts.select_time_unit(shed["added_turnaround_s"].abs().max())
    lines = {
        name: (shed["shed_w"] / 1e3, shed[column] / unit_s)
        for name, column in [("added wait", "added_wait_s"), ("added turnaround", "added_turnaround_s")]
    }
    rows = [
        [
            *(format_power(max(0.0, watts)) for watts in (point.shed_w, point.limit_w, point.mean_shed_w)),
            *map(format_signed_duration, (point.added_wait_s, point.max_added_wait_s, point.added_turnaround_s)),
            f"{point.jobs_lost:,}",
        ]
        for point in shed.itertuples()
    ]
    source = "recorded mean power" if result.metrics.baseline else "mean power with no limit and no cap"
    caption = (
        f"Under {_get_shed_policy(result)}, {RESEARCH_LABEL}. "
        f"A lower limit {_describe_shed_window(result)} is announced in advance. "
        f"The shed counts from the {source} then, {format_power(shed['limit_w'].iloc[0])}, so a promise of 0 already "
        "cuts the peaks."
    )
    layer = charts.build_line_layer(lines, "power shed (kW)", f"added time per job ({unit})")
    header = ["Shed", "Limit", "Mean power falls by", "Added wait", "At most", "Added turnaround", "Jobs lost"]
    return [
        Chart("What shedding costs", caption, charts.build_chart(layer, {**layer, "mark": "circle"}), "shed.csv"),
        Table(
            f"What can be shed under {_get_shed_policy(result)}",
            "Added times are means over all jobs, in or out of the window.",
            header,
            rows,
            "shed.csv",
        ),
    ]
