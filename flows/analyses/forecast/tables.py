"""Builds the tables and chart data of a forecast. Their time columns hold step indices."""

import pandas as pd

import forecast
from flows import progress
from flows.analyses.forecast.result import SeriesChartData
from forecast import Forecaster, Series
from forecast.pinball import compute_pinball_loss

_QUANTILES = ["p10", "p50", "p90"]
_CHARTED_HORIZON_COUNT = 5  # of the backtest


def run_backtest(forecaster: Forecaster, all_series: list[Series], test_start: int) -> pd.DataFrame:
    """Backtest every model on each series, from the step `test_start`."""
    tables: list[pd.DataFrame] = []
    for series in all_series:
        progress.report_progress("Backtesting", len(tables), len(all_series))
        tables.append(forecast.backtest(forecaster, [series], [test_start]))
    progress.report_progress("Backtesting", 1)
    return pd.concat(tables, ignore_index=True)


def predict_horizon(forecaster: Forecaster, series: Series) -> pd.DataFrame:
    """Forecast the quantiles of the horizon that follows the end of `series`."""
    return forecaster.predict([series]).drop(columns="origin")


def build_chart_data(
    forecaster: Forecaster, series: Series, backtest: pd.DataFrame, predictions: pd.DataFrame
) -> SeriesChartData:
    """Reduce the rows of `series` in `backtest` and `predictions` to the data of its charts."""
    backtest, predictions = (table[table["series"] == series.name] for table in (backtest, predictions))
    recent = backtest[backtest["model"] == "chosen"].tail(_CHARTED_HORIZON_COUNT * len(predictions))
    fan = pd.concat([recent, predictions], ignore_index=True)
    attention = forecaster.attention(series, backtest["origin"].unique())
    return SeriesChartData(
        name=series.name,
        fan=fan[["actual", *_QUANTILES]].assign(offset=fan["time"] - len(series.values)),
        horizon_scores=_score_by_lead(backtest.dropna(subset="actual")),
        attention_by_lag=attention.by_lag if attention else None,
        input_weights=attention.inputs if attention else {},
    )


def _score_by_lead(backtest: pd.DataFrame) -> pd.DataFrame:
    steps = backtest[["model"]].assign(
        lead=backtest["time"] - backtest["origin"] + 1,
        loss=compute_pinball_loss(backtest["actual"].to_numpy(), backtest[_QUANTILES].to_numpy()),
        **{quantile: 100.0 * (backtest["actual"] <= backtest[quantile]) for quantile in _QUANTILES},
    )
    return steps.groupby(["model", "lead"], sort=False, as_index=False).mean()
