"""`joulery forecast`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from flows.cli.common import DayFirst, DecimalMark, Out, Seed, TimeUnit, TimeZone, run_stage
from flows.cli.file_options import Columns, Unit, Where


def forecast(
    demand: Annotated[
        Path,
        Argument(
            metavar="TRACE", help="Counts for each step, one row for each request, or a gauge such as watts or a price."
        ),
    ],
    step: Annotated[str | None, Option(help="Such as 1s or 5min.  [default: the trace's own]")] = None,
    context: Annotated[str, Option(help="What the models see in detail: steps, or a duration such as 2h.")] = "120",
    horizon: Annotated[str, Option(help="How far to forecast: steps, or a duration such as 24h.")] = "60",
    model: Annotated[
        str,
        Option(help="auto, tft, boosting, linear, adaptive, pretrained, moving-average, seasonal-naive or last-value."),
    ] = "auto",
    pretrained: Annotated[
        str | None, Option(help="A pretrained model to add: a directory, or a hub name, which is downloaded.")
    ] = None,
    known: Annotated[
        list[Path] | None, Option(help="Covariates that cover the horizon, such as a weather forecast. Repeatable.")
    ] = None,
    observed: Annotated[
        list[Path] | None, Option(help="Covariates that are known only afterwards. Repeatable.")
    ] = None,
    events: Annotated[Path | None, Option(help="Past and planned events, as start,end,name.")] = None,
    holidays: Annotated[Path | None, Option(help="A list of dates, in the trace's time zone.")] = None,
    quantiles: Annotated[
        list[float] | None, Option("--quantile", help="A level to forecast besides 0.1, 0.5 and 0.9. Repeatable.")
    ] = None,
    warm_start: Annotated[bool, Option(help="Retrain a stale TFT from its saved weights.")] = True,
    train_steps: Annotated[int | None, Option(help="The TFT's budget of optimiser steps.")] = None,
    model_file: Annotated[Path | None, Option(help="A forecast.model to reuse.  [default: the one in --out]")] = None,
    until: Annotated[str | None, Option(help="Ignore the trace from this time on.")] = None,
    time_column: Annotated[str | None, Option()] = None,
    value_column: Annotated[list[str] | None, Option(help="Repeat it to forecast several columns.")] = None,
    series_column: Annotated[str | None, Option(help="The column that names each row's series.")] = None,
    rows: Annotated[
        str | None,
        Option(help="What a row holds: counts, rates, totals (of a counter), requests or gauges (averaged)."),
    ] = None,
    day_first: DayFirst = None,
    time_unit: TimeUnit = None,
    time_zone: TimeZone = None,
    decimal_mark: DecimalMark = None,
    column: Columns = None,
    where: Where = None,
    unit: Unit = None,
    out: Out = None,
    seed: Seed = 0,
) -> None:
    """Forecast demand, power or prices as P10, P50 and P90, and backtest the models."""
    options = locals()
    step_counts = {key: int(options[key]) for key in ("context", "horizon") if options[key].isdecimal()}
    run_stage("forecast", options | step_counts)
