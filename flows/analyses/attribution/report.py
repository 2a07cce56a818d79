"""The attribution's section of the report."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from flows.analyses.attribution.result import AttributionMetrics, AttributionResult, FrontierMetrics, StackedPower
from flows.errors import format_setting
from flows.formatting import format_count, format_duration, format_energy, format_number, format_percent, format_power
from flows.report import charts
from flows.report.page import Chart, Metric, Section, Table
from flows.report.time_axis import build_time_axis

_MAX_TABLE_ROWS = 15
_WARNING_FRACTION = 0.05  # of the dynamic energy or the running time, above which a message is a warning
_OTHERS_LABEL, _METER_LABEL, _PEAK_LABEL = "(other programs)", "(meter)", "(meter's peak)"
_PEAK_COLOR = "#aab3c0"

type _Message = tuple[bool, str]  # whether it is a warning rather than a note, and its text


def build_section(result: AttributionResult) -> Section:
    """Build the report's section."""
    metrics, programs = result.metrics, result.tables["programs.csv"]
    answer = (
        f"Of {_format_energy(metrics.measured_j)} measured, {_format_energy(metrics.static_j)} was static and "
        f"{_format_energy(metrics.attributed_j)} went to {format_count(metrics.programs, 'program')}."
    )
    if metrics.attributed_j > 0:
        largest = programs.iloc[0]
        answer += f" '{largest.program}' used most: {format_percent(largest.energy_j / metrics.attributed_j)} of that."
    lag_source = metrics.lag_source if metrics.lag_source == "given" or metrics.lag_s else "none was found"
    static_source = "given" if metrics.static_source == "given" else f"from {metrics.static_source}"
    headline_metrics = [
        Metric("Attributed", _format_energy(metrics.attributed_j), f"by the method {metrics.method}"),
        Metric("Unattributed", _format_energy(metrics.unattributed_j), "above static power"),
        Metric("Static power", format_power(metrics.static_w), static_source),
        Metric("Meter's lag", f"{format_number(metrics.lag_s)} s", lag_source),
    ]
    blocks: list[Chart | Table] = [
        _build_power_chart(result.stacked_power, metrics, result.tables["power.csv"]["time"].iloc[0]),
        _build_ranking_table("Largest programs", programs, ["program"], metrics, "programs.csv"),
        _build_ranking_table(
            "Largest processes", result.tables["processes.csv"], ["process", "program"], metrics, "processes.csv"
        ),
        _build_balance_table(metrics, len(result.tables["gaps.csv"])),
    ]
    messages = [*_iter_data_messages(result), *_iter_method_messages(result)]
    warnings = [*result.warnings, *(text for is_warning, text in messages if is_warning)]
    notes = [*result.notes, *(text for is_warning, text in messages if not is_warning)]
    return Section("Who used the watts", answer, headline_metrics, blocks, warnings, notes)


def _format_energy(energy_j: float) -> str:
    """Round to millijoules, below which a value is floating-point error. Adding 0.0 removes a negative zero."""
    return format_energy(round(energy_j, 3) + 0.0)


def _build_power_chart(power: StackedPower, metrics: AttributionMetrics, start: str | float) -> Chart:
    """The y axis starts at static power, which may be much larger than the power of all programs."""
    start_s, end_s = power.start_s, power.end_s
    axis = build_time_axis(start, end_s[-1] - start_s[0], "the first reading")
    names, colors = [*power.programs], charts.PALETTE[: len(power.programs)]
    if metrics.programs > len(power.programs):
        names, colors = [*names, _OTHERS_LABEL], [*colors, charts.PALETTE[-1]]
    # Each period has a point at its start and at its end. A gap starts a new segment, so that no line crosses it.
    times = pd.DataFrame({"x": axis.convert_times(np.c_[start_s, end_s].ravel() - start_s[0])})
    times["segment"] = np.repeat(np.cumsum(np.r_[0, start_s[1:] - end_s[:-1] > power.period_s]), 2)
    edges_w = np.repeat(np.c_[np.zeros(len(start_s)), power.cumulative_w], 2, axis=0) + metrics.static_w
    bands = pd.concat(
        times.assign(name=name, y=edges_w[:, index + 1], base=edges_w[:, index]) for index, name in enumerate(names)
    )
    meter_w, meter_colors = {_METER_LABEL: power.measured_w}, [charts.TEXT_COLOR]
    if not np.allclose(power.peak_w, power.measured_w):
        meter_w, meter_colors = {_PEAK_LABEL: power.peak_w} | meter_w, [_PEAK_COLOR, *meter_colors]
    channels = {
        "x": axis.encode_x(),
        "y": charts.encode_number("y", "power (W)", zero=False),
        "color": charts.encode_category("name", [*names, *meter_w], range=[*colors, *meter_colors]),
        "detail": {"field": "segment", "type": "nominal"},
    }
    line = pd.concat(times.assign(name=name, y=np.repeat(watts, 2)) for name, watts in meter_w.items())
    spec = charts.build_chart(
        charts.build_layer(bands, "area", **channels, y2={"field": "base"}),
        charts.build_layer(line, {"type": "line", "strokeWidth": 0.8}, **channels),
        height=300,
    )
    period = format_duration(power.period_s)
    caption = f"Stacked on static power, in means over {period}. Blank stretches have no readings."
    return Chart("Power by program", caption, spec, "timeline.csv")


def _build_ranking_table(
    title: str, table: pd.DataFrame, name_columns: list[str], metrics: AttributionMetrics, csv_path: str
) -> Table:
    largest = table.nlargest(_MAX_TABLE_ROWS, "energy_j")
    has_ties = (largest["tied_with"] != "").any()
    rows = [
        [
            *(row[column] for column in name_columns),
            _format_energy(row["energy_j"]),
            f"{_format_energy(row['low_j'])} to {_format_energy(row['high_j'])}",
            format_percent(row["energy_j"] / (metrics.attributed_j or np.nan)),
            format_power(row["watts"]) if row["watts"] else "0 W",
            *([row["tied_with"]] if has_ties else []),
        ]
        for row in largest.to_dict("records")
    ]
    header = [*map(str.capitalize, name_columns), "Energy", "Range", "Share", "Mean power"]
    caption = "Above static power. Mean power is that of one running process."
    return Table(title, caption, [*header, "Tied with"] if has_ties else header, rows, csv_path)


def _build_balance_table(metrics: AttributionMetrics, gap_count: int) -> Table:
    energies_j = {
        "Static": metrics.static_j,
        "Attributed": metrics.attributed_j,
        "Unattributed": metrics.unattributed_j,
        "Measured": metrics.measured_j,
    }
    rows = [
        [name, _format_energy(energy_j), format_percent(energy_j / (metrics.measured_j or np.nan))]
        for name, energy_j in energies_j.items()
    ]
    caption = (
        f"Readings below static power fell short of it by {_format_energy(metrics.clipped_j)}, which is clipped from "
        f"the static part. The meter has {format_count(gap_count, 'gap')}"
    )
    caption += f", {format_duration(metrics.gap_s)} in all, for which nothing is counted." if gap_count else "."
    return Table("Where the energy went", caption, ["Part", "Energy", "Share"], rows, "power.csv")


def _iter_data_messages(result: AttributionResult) -> Iterator[_Message]:
    metrics, processes, meter = result.metrics, result.tables["processes.csv"], result.meter_statistics
    threshold_j = _WARNING_FRACTION * max(metrics.measured_j - metrics.static_j, 1e-3 * metrics.measured_j)
    if len(tied := processes[processes["tied_with"] != ""]):
        largest = tied.loc[tied["high_j"].idxmax()]
        yield (
            tied["high_j"].sum() > threshold_j,
            f"The meter cannot tell {len(tied):,} of the processes from something that ran alongside, such as "
            f"'{largest.process}' from '{largest.tied_with}'. Use their ranges; processes.csv marks them.",
        )
    if metrics.static_source == "regression":
        yield (
            metrics.static_sd_w * meter.metered_s > threshold_j,
            f"There were too few idle readings, so static power was fitted: {format_power(metrics.static_w)}, give or "
            f"take {format_power(metrics.static_sd_w)}. If you know it, set {format_setting('static_watts')}.",
        )
    if (unmetered_s := processes["unmetered_s"].sum()) > 0:
        unmetered_fraction = unmetered_s / (unmetered_s + processes["metered_s"].sum())
        yield (
            unmetered_fraction > _WARNING_FRACTION,
            f"The meter missed {format_percent(unmetered_fraction)} of the processes' running time, which has no "
            f"energy here. If it logs only when power changes, raise {format_setting('max_gap')}.",
        )
    if abs(metrics.unattributed_j) > 2 * threshold_j + metrics.clipped_j:
        energy = _format_energy(abs(metrics.unattributed_j))
        if metrics.unattributed_j > 0:
            yield True, f"{energy} above static power belongs to no listed process."
        else:
            yield True, f"The method gives out more energy than the meter saw, by {energy}."
    if metrics.clipped_j > 2 * threshold_j:
        yield (
            metrics.static_source == "given",
            f"Readings fell short of static power by {_format_energy(metrics.clipped_j)}. It may be set too high.",
        )
    if meter.outlier_count:
        yield (
            meter.outlier_energy_j > threshold_j,
            f"The meter has {format_count(meter.outlier_count, 'reading')} far above the rest, of up to "
            f"{format_power(meter.max_w)}. If that is a fault of the meter, leave such cells empty.",
        )


def _iter_method_messages(result: AttributionResult) -> Iterator[_Message]:
    metrics = result.metrics
    if (count := metrics.readings_merged) > 1:
        yield False, f"Approximation: the trace is long, so every {count:,} readings were merged into one."
    if metrics.windows > 1:
        yield False, f"Approximation: the trace was fitted in {metrics.windows:,} windows, one after another."
    if isinstance(metrics, FrontierMetrics) and metrics.lp_windows > 1:
        yield (
            True,
            f"Approximation: the LP is too large to build, so it was solved in {metrics.lp_windows:,} windows. The "
            "answer is optimal within each, but not across their seams.",
        )
    for fallback in result.fallbacks:
        yield True, f"The answer is not the LP's optimum but the regression, scaled to the meter: {fallback}."
    if missing := result.uncatalogued_programs:
        yield (
            True,
            f"The catalogue has no watts for {format_count(len(missing), 'program')}, such as '{missing[0]}', so they "
            "got no energy. Without a catalogue, it only knows programs that ran alone.",
        )
    if metrics.method != "bayes":
        yield False, "Ranges are those of the method bayes, widened to hold this method's answer."
