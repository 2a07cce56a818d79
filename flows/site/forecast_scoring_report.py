"""The report's section on how the previous run's forecast turned out."""

import pandas as pd

from flows.formatting import format_count, format_number, format_percent
from flows.report import charts
from flows.report.page import Chart, Metric, Section, Table
from flows.report.time_axis import build_time_axis
from flows.site.forecast_scoring import ForecastScores

_TITLE = "Previous forecast"
_MAX_ROWS = 50


def build_scoring_section(result: ForecastScores) -> Section:
    """Build the section "Previous forecast"."""
    steps = result.steps
    notes = [f"[{section}] was not scored: {reason}." for section, reason in result.unscored.items()]
    if steps.empty:
        return Section(_TITLE, f"There is nothing to score. {' '.join(notes)}", [], [])
    coverage = (steps["actual"] <= steps["p90"]).mean()
    total_demand = steps["actual"].sum()
    error = (steps["actual"] - steps["p50"]).abs().sum() / total_demand if total_demand else float("nan")
    answer = (
        f"Demand stayed at or below the previous run's P90 in {format_percent(coverage)} of the "
        f"{format_count(len(steps), 'step')} that have passed since."
    )
    metrics = [
        Metric("P90 covered", format_percent(coverage), "90% is right in the long run"),
        Metric("Error of P50", format_percent(error), "of the demand that came"),
    ]
    fan_charts = [_build_chart(str(section), rows) for section, rows in steps.groupby("section", sort=False)]
    return Section(_TITLE, answer, metrics, [_build_score_table(result.scores), *fan_charts], notes=notes)


def _build_score_table(scores: pd.DataFrame) -> Table:
    rows = [
        [
            f"[{row.section}] {row.service}",
            f"{row.steps:,}",
            *map(format_number, (row.pinball, row.mae)),
            *map(format_percent, (row.p10_coverage, row.p90_coverage)),
        ]
        for row in scores.head(_MAX_ROWS).itertuples()
    ]
    header = ["Service", "Steps", "Pinball loss", "MAE", "Below P10", "Below P90"]
    return Table("Scores", "Losses are in demand a second, and lower is better.", header, rows, "scores.csv")


def _build_chart(section: str, steps: pd.DataFrame) -> Chart:
    busiest = steps.groupby("service")["actual"].sum().idxmax()
    steps = steps[steps["service"] == busiest]
    ahead_s = steps["ahead_s"] - steps["ahead_s"].iloc[0]
    start = steps["time"].iloc[0]  # the text of a CSV cell: an ISO date, or elapsed seconds
    axis = build_time_axis(start if "T" in start else 0, ahead_s.max(), "the first scored step")
    spec = charts.build_fan_chart(steps.assign(x=axis.convert_times(ahead_s)), "", "demand a second", axis.encode_x())
    caption = f"The demand of '{busiest}'. The band was P10 to P90."
    return Chart(f"What happened in [{section}]", caption, spec, "steps.csv")
