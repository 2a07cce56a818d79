"""Overlays the simulated power and the caps of several runs."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from flows.comparison.stored_run import StoredRun, read_run_table
from flows.errors import wrap_input_errors
from flows.report import charts
from flows.report.page import Chart, Section
from flows.report.time_axis import TimeAxis, build_time_axis
from flows.site.site_file import POWER
from flows.site.tables import POWER_FILE

_COLUMNS = {"time_s", "cap_w", "total_w"}
_SOLID, _DASHED = [1, 0], [6, 4]

_Line = tuple[NDArray[np.float64], NDArray[np.float64]]


class _PowerTrace(NamedTuple):
    """A run's power.csv. Its last row only closes the table. `axis` has the date of time 0, if any."""

    times_s: NDArray[np.float64]
    total_w: NDArray[np.float64]
    cap_w: NDArray[np.float64]
    axis: TimeAxis


def build_power_section(runs: Mapping[str, StoredRun]) -> Section | None:
    """Chart the power of `runs`, which are keyed by label. Return None if none of them has a power.csv."""
    traces = {label: trace for label, run in runs.items() if (trace := _read_power_trace(run))}
    if not traces:
        return None
    axis, traces = _align_traces(traces)
    colors = dict(zip(runs, charts.PALETTE, strict=False))
    blocks = [_build_overlay_chart(traces, colors, axis)]
    if next(iter(runs)) in traces and len(traces) > 1:
        blocks.append(_build_difference_chart(traces, colors, axis))
    notes = [f"Run {label} has no simulated power in a {POWER_FILE}." for label in runs if label not in traces]
    return Section("Power", "The power that each plan draws in its simulation.", [], blocks, notes=notes)


def _read_power_trace(run: StoredRun) -> _PowerTrace | None:
    table = read_run_table(run.directory / POWER_FILE, _COLUMNS)
    if table is None or set(table) != _COLUMNS or len(table) < 2:
        return None
    with wrap_input_errors(run.directory / POWER_FILE):
        times_s, total_w, cap_w = table[["time_s", "total_w", "cap_w"]].to_numpy(float, copy=True).T
        if not (np.diff(times_s) >= 0).all():
            raise ValueError("time_s must be increasing")
        # Without [power], each section of a site has its own time 0.
        summary = run.summaries.get(POWER) or (next(iter(run.summaries.values())) if len(run.summaries) == 1 else {})
        zone = run.settings.get(POWER, {}).get("time_zone")
        axis = build_time_axis(summary.get("time_0"), times_s[-1], "the start", zone)
    total_w[-1], cap_w[-1] = total_w[-2], cap_w[-2]
    return _PowerTrace(times_s, total_w, np.where(np.isfinite(cap_w), cap_w, np.nan), axis)


def _align_traces(traces: dict[str, _PowerTrace]) -> tuple[TimeAxis, dict[str, _PowerTrace]]:
    """Use the first run's clock if the runs have a dated interval in common, and otherwise each run's start."""
    first_axis = next(iter(traces.values())).axis
    origins_s = [trace.axis.origin_s for trace in traces.values() if trace.axis.origin_s is not None]
    if len(origins_s) == len(traces) and len({trace.axis.zone is None for trace in traces.values()}) == 1:
        shifted = {
            label: trace._replace(times_s=trace.times_s + (origin_s - origins_s[0]))
            for (label, trace), origin_s in zip(traces.items(), origins_s, strict=True)
        }
        if max(trace.times_s[0] for trace in shifted.values()) < min(trace.times_s[-1] for trace in shifted.values()):
            return first_axis, shifted
    return build_time_axis(None, max(trace.times_s[-1] for trace in traces.values()), "each run's start"), traces


def _build_overlay_chart(traces: Mapping[str, _PowerTrace], colors: Mapping[str, str], axis: TimeAxis) -> Chart:
    lines = {label: _remove_repeats(trace.times_s, trace.total_w) for label, trace in traces.items()}
    caps = {
        label: _remove_repeats(trace.times_s, trace.cap_w)
        for label, trace in traces.items()
        if np.isfinite(trace.cap_w).any()
    }
    first_cap = next(iter(caps.values()), (np.empty(0), np.empty(0)))
    if len(caps) == len(traces) and all(np.array_equal(cap, first_cap, equal_nan=True) for cap in caps.values()):
        caps, colors = {"Cap": first_cap}, {**colors, "Cap": charts.TEXT_COLOR}
    else:
        colors = {**colors, **{f"Cap of {label}": colors[label] for label in caps}}
        caps = {f"Cap of {label}": cap for label, cap in caps.items()}
    layer = _build_step_layer(lines | caps, colors, axis, "kW")
    dashes = [_SOLID] * len(lines) + [_DASHED] * len(caps)
    layer["encoding"]["strokeDash"] = charts.encode_category("name", [*lines, *caps], range=dashes)
    title, caption = ("Power against the cap", "A cap is dashed.") if caps else ("Power", "No run has a cap.")
    if axis.origin_s is None and len(traces) > 1:
        caption += " The runs have no dated interval in common, so they are aligned at their starts."
    return Chart(title, caption, charts.build_chart(layer, height=280))


def _build_difference_chart(traces: Mapping[str, _PowerTrace], colors: Mapping[str, str], axis: TimeAxis) -> Chart:
    (reference_label, reference), *others = traces.items()
    lines = {}
    for label, trace in others:
        start_s, end_s = max(reference.times_s[0], trace.times_s[0]), min(reference.times_s[-1], trace.times_s[-1])
        times_s = np.unique(np.concatenate([reference.times_s, trace.times_s]).clip(start_s, end_s))
        lines[label] = _remove_repeats(times_s, _sample_total(trace, times_s) - _sample_total(reference, times_s))
    layer = _build_step_layer(lines, colors, axis, "difference (kW)")
    caption = f"Each run's power minus that of run {reference_label}, where both were simulated."
    return Chart("Difference in power", caption, charts.build_chart(layer))


def _sample_total(trace: _PowerTrace, times_s: NDArray[np.float64]) -> NDArray[np.float64]:
    return trace.total_w[np.searchsorted(trace.times_s, times_s, "right") - 1]


def _build_step_layer(lines: Mapping[str, _Line], colors: Mapping[str, str], axis: TimeAxis, title: str) -> charts.Spec:
    series = {name: (times_s, watts / 1e3) for name, (times_s, watts) in lines.items()}
    layer = axis.build_line_layer(series, title, steps=True)
    layer["encoding"]["color"] = charts.encode_category("name", [*lines], range=[colors[name] for name in lines])
    return layer


def _remove_repeats(times_s: NDArray[np.float64], watts: NDArray[np.float64]) -> _Line:
    """Keep both ends and the steps that change the value. NaN is a gap, so the step before one keeps its end."""
    changes = np.r_[True, (watts[1:] != watts[:-1]) & ~(np.isnan(watts[1:]) & np.isnan(watts[:-1]))]
    changes[-1] = True
    times_s, watts = times_s[changes], watts[changes]
    gap_starts = np.flatnonzero(np.isnan(watts[1:]) & ~np.isnan(watts[:-1])) + 1
    return np.insert(times_s, gap_starts, times_s[gap_starts]), np.insert(watts, gap_starts, watts[gap_starts - 1])
