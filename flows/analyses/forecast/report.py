"""The forecast's section of the report."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from flows.analyses.forecast.result import ForecastResult, SeriesChartData
from flows.formatting import format_duration, format_number, format_percent
from flows.report import charts
from flows.report.page import Chart, Metric, Section, Table
from flows.report.time_axis import build_time_axis

_MAX_TABLE_ROWS = 200


def build_section(result: ForecastResult) -> Section:
    """Build the report's section. Its answer and metrics describe the series with the largest demand."""
    metrics, predictions, scores = result.metrics, result.tables["forecast.csv"], result.tables["scores.csv"]
    series_count, name, notes = len(metrics.chosen_by_series), result.chart_data[0].name, [*result.notes]
    step, is_gauge = format_duration(metrics.step_s), metrics.aggregation == "mean"
    quantity = f"mean over {step}" if is_gauge else f"demand in {step}"
    per_step = f"as a mean over {step}" if is_gauge else f"in a step of {step}"
    blocks: list[Chart | Table] = [_build_score_table(scores)]
    for data in result.chart_data:
        title_suffix = f" of {data.name}" if series_count > 1 else ""
        blocks += [
            _build_fan_chart(data.fan, predictions["time"].iloc[0], metrics.step_s, quantity, title_suffix),
            *_iter_horizon_charts(data.horizon_scores, title_suffix),
            *_iter_attention_blocks(data, title_suffix),
        ]
    peak = format_number(predictions.loc[predictions["series"] == name, "p90"].max())
    peak_bound = format_number(metrics.peak_p90_by_series[name])
    answer = (
        f"Over the next {format_duration(result.horizon_s)}, the P90 of '{name}' peaks at {peak} {per_step}. "
        f"With a probability of 90%, no step exceeds {peak_bound}. "
        f"The forecast comes from {metrics.chosen_by_series[name]}."
    )
    if series_count > len(result.chart_data):
        notes.append(f"Charts show the {len(result.chart_data)} busiest series; the tables have all.")
    headline_metrics = [
        Metric("Peak P90", peak, per_step),
        Metric("Peak bound", peak_bound, "P90 of the horizon's largest step"),
        *_build_score_metrics(scores[scores["series"] == name].set_index("model")),
    ]
    return Section(
        "Forecast" if is_gauge else "Demand forecast", answer, headline_metrics, blocks, result.warnings, notes
    )


def _build_score_metrics(scores_by_model: pd.DataFrame) -> list[Metric]:
    if "chosen" not in scores_by_model.index:
        return []
    chosen, baseline_loss = scores_by_model.loc["chosen"], scores_by_model["pinball"].get("moving-average")
    detail = f"moving average: {format_number(baseline_loss)}" if baseline_loss is not None else ""
    return [
        Metric("P90 covered", format_percent(chosen["p90_coverage"]), "of the last fifth; 90% is right"),
        Metric("Pinball loss", format_number(chosen["pinball"]), detail),
    ]


def _build_score_table(scores: pd.DataFrame) -> Table:
    has_multiple_series = scores["series"].nunique() > 1
    rows = [
        [
            *([row.series] if has_multiple_series else []),
            row.model,
            *map(format_number, (row.pinball, row.mae)),
            *map(format_percent, (row.p10_coverage, row.p90_coverage)),
        ]
        for row in scores.head(_MAX_TABLE_ROWS).itertuples()
    ]
    header = ["Model", "Pinball loss", "MAE", "Below P10", "Below P90"]
    caption = "On the last fifth of the trace, which no model was trained or chosen on. Lower loss is better."
    return Table("Scores", caption, ["Series", *header] if has_multiple_series else header, rows, "scores.csv")


def _build_fan_chart(
    fan: pd.DataFrame, horizon_start: str | float, step_s: float, quantity: str, title_suffix: str
) -> Chart:
    axis = build_time_axis(horizon_start, len(fan) * step_s, "the end of the trace")
    spec = charts.build_fan_chart(
        fan.assign(x=axis.convert_times(fan["offset"] * step_s)), "", quantity, axis.encode_x()
    )
    caption = "The last backtests and, where the demand ends, the coming horizon. The band is P10 to P90."
    return Chart(f"Forecast{title_suffix}", caption, spec, "forecast.csv")


def _iter_horizon_charts(scores: pd.DataFrame, title_suffix: str) -> Iterator[Chart]:
    if scores.empty:
        return
    by_model = {str(model): rows.sort_values("lead") for model, rows in scores.groupby("model", sort=False)}
    losses = {model: (rows["lead"], rows["loss"]) for model, rows in by_model.items()}
    coverages = {name.upper(): (by_model["chosen"]["lead"], by_model["chosen"][name]) for name in ("p90", "p50", "p10")}
    nominal_rules = charts.build_layer(
        pd.DataFrame({"y": [10, 50, 90]}),
        {"type": "rule", "color": charts.TEXT_COLOR, "strokeDash": [3, 3]},
        y=charts.encode_number("y", "% of steps"),
    )
    yield Chart(
        f"Error by horizon{title_suffix}",
        "Mean pinball loss over P10, P50 and P90.",
        charts.build_chart(
            charts.build_line_layer(losses, "steps ahead", charts.encode_number("y", "pinball loss", zero=False))
        ),
    )
    yield Chart(
        f"Coverage{title_suffix}",
        "How often the actual value was at or below each quantile. Dashes mark what is right.",
        charts.build_chart(nominal_rules, charts.build_line_layer(coverages, "steps ahead", "% of steps"), height=180),
    )


def _iter_attention_blocks(data: SeriesChartData, title_suffix: str) -> Iterator[Chart | Table]:
    if data.attention_by_lag is None:
        return
    series = {"attention": (-1 - np.arange(len(data.attention_by_lag)), 100 * data.attention_by_lag)}
    yield Chart(
        f"What the TFT attends to{title_suffix}",
        "Its mean attention over the context.",
        charts.build_chart(charts.build_line_layer(series, "steps before the forecast", "% of attention"), height=150),
    )
    yield Table(
        f"The TFT's variable importance{title_suffix}",
        "Its mean variable selection weights in the backtest. They show what it reads, not what causes a change.",
        ["Input", "Weight"],
        [[name, format_percent(weight)] for name, weight in data.input_weights.items()],
    )
