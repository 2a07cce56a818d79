"""The calibration's section of the report."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from flows.analyses.calibration.result import FIT_FILE, CalibrationMetrics, CalibrationResult, JobPowerMetrics
from flows.errors import format_setting
from flows.formatting import format_count, format_duration, format_number, format_percent, format_power
from flows.report import charts
from flows.report.page import Chart, Metric, Section, Table
from flows.report.time_axis import build_time_axis
from forecast.site_power import SitePowerModel

_MAX_TABLE_ROWS = 15
_MAX_ERROR = 0.05  # a larger one is a warning
_MAX_EXCEEDANCE_RATIO = 2  # to the exceedance that the bound was fitted for
_SERIES = {"upper_w": "upper bound", "measured_w": "meter", "predicted_w": "model"}
_MAX_PERIODS = 720


def average_periods(fit: pd.DataFrame, is_gap: NDArray[np.bool_]) -> pd.DataFrame:
    """Average the rows of fit.csv that are no gap over equal periods. A period with none starts a new segment.

    peak_w and peak_upper_w are the meter and the bound at a period's highest reading.
    """
    fit = fit[~is_gap]
    time_s = fit["time_s"].to_numpy(float)
    period_s = max((time_s[-1] - time_s[0]) / _MAX_PERIODS, 2 * float(np.median(np.diff(time_s))))
    groups = fit[["time_s", *_SERIES]].groupby((time_s - time_s[0]) // period_s)
    peaks = fit.loc[groups["measured_w"].idxmax()]
    periods = groups.mean().assign(peak_w=peaks["measured_w"].to_numpy(), peak_upper_w=peaks["upper_w"].to_numpy())
    segment = np.cumsum(np.diff(periods.index, prepend=0) > 1)
    return periods.assign(segment=segment).reset_index(drop=True)


def build_section(result: CalibrationResult) -> Section:
    """Build the report's section."""
    metrics, model = result.metrics, result.calibration.model
    answer = (
        f"On the later half of the readings, which the fit did not see, the model's mean error is "
        f"{format_percent(metrics.error)}. The meter exceeded the upper bound in "
        f"{format_percent(metrics.exceedance)} of them."
    )
    offset = f"{format_number(metrics.clock_offset_s)} s"
    headline_metrics = [
        Metric("Error", format_percent(metrics.error), f"{format_percent(metrics.submission_error)} at submission"),
        Metric("Error in energy", f"{metrics.bias:+.1%}", "model less meter"),
        Metric(
            "Above the bound",
            format_percent(metrics.exceedance),
            f"{format_percent(metrics.submission_exceedance)} at submission; target {1 - model.coverage:.1%}",
        ),
        Metric("Bound's headroom", format_percent(metrics.headroom), "mean, above the meter"),
        Metric("Clock offset", offset, f"meter less log, {metrics.clock_offset_source}"),
        Metric("Gaps", format_duration(metrics.gap_s), format_count(metrics.dropouts, "dropout")),
    ]
    blocks: list[Chart | Table] = [*_build_charts(result), _build_model_table(model)]
    if model.notes:
        caption = "The errors above hold for the total. They do not test these parts of it."
        blocks.append(Table("What the data cannot identify", caption, ["Limit"], [[note] for note in model.notes]))
    if any(model.effects_w.values()):
        blocks.append(_build_effects_table(model))
    if metrics.job_power:
        blocks.append(_build_job_power_table(metrics.job_power))
    warnings = [*result.warnings, *_iter_warnings(metrics, model)]
    return Section("The model against the meter", answer, headline_metrics, blocks, warnings, result.notes)


def _iter_warnings(metrics: CalibrationMetrics, model: SitePowerModel) -> Iterator[str]:
    if metrics.error > _MAX_ERROR:
        yield (
            f"The error is {format_percent(metrics.error)}, so a smaller saving is not established. Check that the log "
            "has every job with its start time, and that the meter measures only these nodes."
        )
    if (exceedance := max(metrics.exceedance, metrics.submission_exceedance)) > _MAX_EXCEEDANCE_RATIO * (
        1 - model.coverage
    ):
        yield (
            f"The meter exceeded the bound in {format_percent(exceedance)} of the test readings, for a target "
            f"of {format_percent(1 - model.coverage)}. Raise {format_setting('coverage')}, or give a longer log."
        )


def _build_charts(result: CalibrationResult) -> list[Chart]:
    periods, fit = result.chart_periods, result.tables[FIT_FILE]
    first_s = fit["time_s"].iloc[0]
    axis = build_time_axis(result.first_reading, fit["time_s"].iloc[-1] - first_s, "the first reading")
    times = pd.DataFrame({"x": axis.convert_times(periods["time_s"] - first_s), "segment": periods["segment"]})
    x = axis.encode_x()
    split = pd.DataFrame({"x": axis.convert_times([fit["time_s"][fit["is_test"]].iloc[0] - first_s])})
    rule = charts.build_layer(split, {"type": "rule", "strokeDash": [4, 4], "color": charts.TEXT_COLOR}, x=x)
    labels = {"peak_upper_w": "bound at the peak", "peak_w": "meter's peak"} | _SERIES
    palette = [charts.PALETTE[1], charts.PALETTE[-1], charts.PALETTE[1], charts.TEXT_COLOR, charts.PALETTE[0]]
    colors = dict(zip(labels, palette, strict=True))

    def build_chart(values: pd.DataFrame, y_title: str) -> charts.Spec:
        lines = charts.build_layer(
            pd.concat(times.assign(name=labels[str(column)], y=line) for column, line in values.items()),
            {"type": "line", "strokeWidth": 1},
            x=x,
            y=charts.encode_number("y", y_title, zero=False),
            color=charts.encode_category(
                "name",
                [labels[column] for column in values.columns],
                range=[colors[column] for column in values.columns],
            ),
            detail={"field": "segment", "type": "nominal"},
        )
        return charts.build_chart(lines, rule)

    watts = periods[list(_SERIES)]
    percent = 100 * (watts.div(watts["measured_w"].where(watts["measured_w"] > 0), axis=0) - 1)
    caption = "Fitted left of the dashed line, and tested right of it. Lines are means over short periods."
    return [
        Chart(
            "The meter beside the model",
            f"{caption} The peak is a period's highest reading. Blank stretches are gaps.",
            build_chart(periods[list(labels)].drop(columns="upper_w") / 1e3, "power (kW)"),
            FIT_FILE,
        ),
        Chart("Difference from the meter", caption, build_chart(percent, "% above the meter"), FIT_FILE),
    ]


def _build_model_table(model: SitePowerModel) -> Table:
    def format_bound(at_submission: bool) -> str:
        scale, margin_w = model.get_bound(at_submission=at_submission)
        return f"{scale:.3f} x mean + {format_power(margin_w)}"

    rows = [
        ["Base power, beside the nodes", format_power(model.base_w)],
        [f"An idle node, of {model.node_count:,}", format_power(model.idle_w)],
        ["A busy node, with an average job", format_power(model.busy_w)],
        ["Upper bound for planning, if the job log has measured energy", format_bound(at_submission=False)],
        ["Upper bound for planning otherwise", format_bound(at_submission=True)],
        ["Columns used", ", ".join(model.features) or "nodes"],
    ]
    caption = "Refitted on both halves. Give calibration.json to joulery batch as --calibration."
    return Table("The model for planning", caption, ["Quantity", "Value"], rows)


def _build_effects_table(model: SitePowerModel) -> Table:
    effects = [(column, *item) for column, labels in model.effects_w.items() for item in labels.items()]
    largest = sorted(effects, key=lambda effect: -abs(effect[2]))[:_MAX_TABLE_ROWS]
    rows = [[column, label, f"{watts:+,.1f} W"] for column, label, watts in largest]
    caption = f"The largest {len(rows)} of {len(effects):,}. A job's effects add up. calibration.json lists them all."
    return Table("Watts by partition, user and name", caption, ["Column", "Value", "Effect on a busy node"], rows)


def _build_job_power_table(score: JobPowerMetrics) -> Table:
    rows = [["All", f"{score.job_count:,}", format_percent(score.error)]]
    if score.new_name_error is not None:
        rows.append(["With a new name", f"{score.new_name_count:,}", format_percent(score.new_name_error)])
    caption = (
        "The later half of the jobs with measured energy, each predicted from those that had ended at its submission. "
        f"{format_percent(score.p90_coverage)} were at or below their predicted P90."
    )
    return Table("A job's watts, predicted at submission", caption, ["Jobs", "Count", "Error"], rows)
