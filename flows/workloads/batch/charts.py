"""The charts of the batch queue's replay."""

import math

import numpy as np
import pandas as pd

from flows.formatting import format_duration
from flows.report import charts
from flows.report.page import Chart
from flows.report.time_axis import TimeAxis, build_time_axis
from flows.workloads.batch.result import (
    ENERGY_SCOPE,
    TIME_BIN_COUNT,
    BatchResult,
)
from joulery_values.units import DAY_S, J_PER_KWH
from simcore.arrays import Floats
from simcore.steps import StepPower


def _build_time_axis(result: BatchResult) -> tuple[Floats, TimeAxis]:
    """Return the bin edges in seconds, and the axis."""
    span_s = result.metrics.makespan_s
    axis = build_time_axis(result.metrics.time_0, span_s, "the first submission")
    return np.linspace(0, span_s, TIME_BIN_COUNT + 1), axis


def _reduce_bins(power: StepPower, edges_s: Floats, reducer: np.ufunc) -> Floats:
    times_s = np.union1d(power.times_s[power.times_s < edges_s[-1]], edges_s[:-1])
    return reducer.reduceat(power.sample_watts(times_s), np.searchsorted(times_s, edges_s[:-1]))


def build_power_chart(result: BatchResult) -> Chart:
    """Chart the plan's mean and highest IT power, and the limit."""
    edges_s, axis = _build_time_axis(result)
    series = {
        "mean power": np.diff(result.power.integrate_energy_j(edges_s)) / np.diff(edges_s),
        "highest power": _reduce_bins(result.power, edges_s, np.maximum),
    }
    if result.upper_power:
        series["upper bound"] = _reduce_bins(result.upper_power, edges_s, np.maximum)
    max_limit_w, min_limit_w = (_reduce_bins(result.cap, edges_s, reducer) for reducer in (np.maximum, np.minimum))
    varies_in_bins = (max_limit_w != min_limit_w).mean() > 0.1
    if np.isfinite(min_limit_w).any():
        bounds = {"highest limit": max_limit_w, "lowest limit": min_limit_w}
        series |= bounds if varies_in_bins else {"limit": max_limit_w}
    unit_w, unit = (1e3, "kW") if series["highest power"].max() >= 1e3 else (1.0, "W")
    lines = {name: (edges_s, np.r_[watts, watts[-1]] / unit_w) for name, watts in series.items()}
    caption = f"Under {result.metrics.policy}, in bins of {format_duration(edges_s[1])}."
    if varies_in_bins:
        caption += " The limit varies within a bin, so power passes its lowest line only while the limit is higher."
    layer = axis.build_line_layer(lines, f"IT power ({unit})", steps=True)
    return Chart("Power against the limit", caption, charts.build_chart(layer), "power.csv")


def build_queue_chart(result: BatchResult) -> Chart:
    """Chart the number of waiting jobs under each policy."""
    edges_s, axis = _build_time_axis(result)
    lines = {name: (edges_s[:-1], profile.queue_lengths) for name, profile in result.profiles.items()}
    y = _encode_wide_range("jobs waiting", max(lengths.max() for _, lengths in lines.values()))
    return Chart("Queue length", "The mean in each bin.", charts.build_chart(axis.build_line_layer(lines, y)))


def build_wait_chart(result: BatchResult) -> Chart:
    """Chart the percentiles of the wait under each policy."""
    scores = result.tables["policies.csv"]
    unit_s, unit = charts.select_time_unit(min(scores["mean_wait_s"].min() * 3, DAY_S))
    lines = {name: (np.arange(101), profile.wait_percentiles_s / unit_s) for name, profile in result.profiles.items()}
    y = _encode_wide_range(f"wait ({unit})", scores["max_wait_s"].max() / unit_s)
    caption = "This share of jobs waited no longer than this."
    return Chart("Waits", caption, charts.build_chart(charts.build_line_layer(lines, "% of jobs", y)))


def _encode_wide_range(title: str, max_value: float) -> charts.Spec:
    """Use a symmetric log scale for large values, because policies can differ by a factor of 1,000."""
    if max_value <= 30:
        return charts.encode_number("y", title)
    ticks = [0, *(10**exponent for exponent in range(int(math.log10(max_value)) + 1))]
    return charts.encode_number("y", title, type="symlog") | {"axis": {"values": ticks}}


def build_energy_chart(result: BatchResult) -> Chart:
    """Chart each policy's energy, split into that of the jobs and the rest."""
    rows = [
        (name, part, energy_j / J_PER_KWH)
        for name, profile in result.profiles.items()
        for part, energy_j in [
            ("jobs only", profile.job_energy_j),
            ("base, idle, asleep, booting", profile.other_energy_j),
        ]
    ]
    frame = pd.DataFrame(rows, columns=["policy", "part", "energy"])
    color = charts.encode_category("part", list(frame["part"].unique()))
    bars = charts.build_layer(
        frame, "bar", x=charts.encode_number("energy", "energy (kWh)"), y=charts.encode_category("policy"), color=color
    )
    caption = f"From the first submission to the last end, {ENERGY_SCOPE}."
    return Chart("Energy of the jobs and of idle nodes", caption, charts.build_chart(bars, height=12 * len(rows)))
