"""The cap curves' section of the report."""

from collections import Counter
from collections.abc import Iterator

import pandas as pd

from flows.analyses.caps.result import CapsMetrics, CapsResult
from flows.formatting import format_count, format_duration, format_percent, format_power
from flows.report.curve_charts import build_curve_charts
from flows.report.page import Chart, Metric, Section, Table
from forecast.curves import MODELS, QUANTITIES
from forecast.curves.models import NON_BINDING_FRACTION

_MAX_APPLICATION_ROWS = 300
_MAX_PREDICTION_ROWS = 12


def build_section(result: CapsResult) -> Section:
    """Build the report's section."""
    metrics, best_caps = result.metrics, result.tables["best.csv"]
    means = best_caps.groupby("goal")[["energy_saving", "slowdown"]].mean()
    min_energy, constrained = means.loc["energy"], means.loc["energy-within-slowdown"]
    answer = (
        f"Over {format_count(metrics.applications, 'application')}, the cap of least energy saves "
        f"{format_percent(min_energy.energy_saving)} on average and changes runtime by {min_energy.slowdown:+z.1%}. "
        f"Within a slowdown of {format_percent(metrics.max_slowdown)}, caps save "
        f"{format_percent(constrained.energy_saving)}."
    )
    headline_metrics = [
        Metric("Energy saved", format_percent(min_energy.energy_saving), "at the cap of least energy"),
        Metric(
            f"Within {metrics.max_slowdown:.0%} slowdown", format_percent(constrained.energy_saving), "energy saved"
        ),
        *_iter_error_metrics(metrics),
    ]
    blocks: list[Chart | Table] = [
        *([_build_prediction_table(result.tables["curves.csv"])] if result.has_requested_caps else []),
        _build_goal_table(best_caps),
        *build_curve_charts(result.curve_points, metrics.applications),
        _build_model_table(metrics),
        _build_application_table(best_caps),
    ]
    warnings = [*result.warnings, *_iter_warnings(result)]
    return Section("Power caps", answer, headline_metrics, blocks, warnings, result.notes)


def _iter_warnings(result: CapsResult) -> Iterator[str]:
    if count := result.untested_count:
        yield f"{format_count(count, 'application')} had fewer than three caps, too few to test a curve on."
    if unbound := result.unbound_applications:
        yield (
            f"{format_count(len(unbound), 'application')}, such as '{unbound[0]}', never drew "
            f"{NON_BINDING_FRACTION:.0%} of the "
            "lowest cap. No cap binds there, so the saving shown is likely to be the noise of the runs."
        )


def _iter_error_metrics(metrics: CapsMetrics) -> Iterator[Metric]:
    """Yield, for each quantity, the error of the model that was selected most often."""
    for quantity, label in zip(QUANTITIES, ("Power error", "Runtime error"), strict=True):
        errors = metrics.leave_one_out_error[quantity]
        model = Counter(models[quantity] for models in metrics.models.values()).most_common(1)[0][0]
        yield Metric(label, format_percent(errors[model]), f"{model}; cubic: {format_percent(errors['cubic'])}")


def _build_model_table(metrics: CapsMetrics) -> Table:
    errors = metrics.leave_one_out_error
    counts = Counter(selection for models in metrics.models.values() for selection in models.items())
    rows = [
        [
            model,
            *(cell for name in QUANTITIES for cell in (format_percent(errors[name][model]), str(counts[name, model]))),
        ]
        for model in MODELS
    ]
    caption = "Mean error at inner caps, each left out in turn. At a cap that no application has, peers is like shape."
    return Table("Models", caption, ["Model", "Power error", "Curves", "Runtime error", "Curves"], rows)


def _build_goal_table(best_caps: pd.DataFrame) -> Table:
    rows = [
        [
            str(goal),
            format_power(group["cap_w"].median()),
            *(format_percent(group[column].mean()) for column in ("energy_saving", "slowdown")),
        ]
        for goal, group in best_caps.groupby("goal", sort=False)
    ]
    header = ["Goal", "Median cap", "Mean energy saved", "Mean slowdown"]
    return Table("Best caps", "Against the highest measured cap.", header, rows, "best.csv")


def _build_application_table(best_caps: pd.DataFrame) -> Table:
    cells = best_caps.assign(
        cell=[
            f"{format_power(row.cap_w)}, saves {row.energy_saving:z.0%}, {row.slowdown:+z.0%} time"
            for row in best_caps.itertuples()
        ]
    )
    rows = [[str(name), *group["cell"]] for name, group in cells.groupby("application", sort=False)]
    header = ["Application", "Least energy", "Least energy-delay", "Within the slowdown"]
    return Table(
        "Each application's caps", "Against the highest measured cap.", header, rows[:_MAX_APPLICATION_ROWS], "best.csv"
    )


def _build_prediction_table(predictions: pd.DataFrame) -> Table:
    rows = [
        [row.application, format_power(row.cap_w), format_power(row.power_w), format_duration(row.runtime_s)]
        for row in predictions.head(_MAX_PREDICTION_ROWS).itertuples()
    ]
    return Table(
        "Predictions",
        "At the requested caps. The CSV has every row.",
        ["Application", "Cap", "Power", "Runtime"],
        rows,
        "curves.csv",
    )
