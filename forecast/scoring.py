"""Rolling-origin backtests and their scores."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from forecast.forecaster import Forecaster
from forecast.frames import SeriesData, build_forecast_table, concatenate_tables, convert_to_series
from forecast.grid import get_actuals
from forecast.pinball import compute_pinball_loss
from forecast.series import Floats, ForecastError, Indexes, Series
from forecast.settings import QUANTILES
from forecast.times import Positions


def backtest(forecaster: Forecaster, series: SeriesData, starts: Positions) -> pd.DataFrame:
    """Forecast each series with the chosen blend and with every model, from one origin per horizon.

    Args:
        forecaster: The trained models, including the user's.
        series: The demand including the test set, in any form that `fit` takes.
        starts: The first origin as a step index or a date: one for all series, or one for each. The forecasts
            continue to the end of the series.

    Returns:
        The columns `series`, `model`, `origin`, `time`, `actual`, and one for each of `Settings.quantiles`, such as
        `p90`. `origin` and `time` are dates in the zone of the series, or step indexes if it has no dates. The blend
        has the model name "chosen".

    Raises:
        ForecastError: A start is before its series, the number of starts is wrong, or `Forecaster.predict` fails.
    """
    all_series, settings, tables = convert_to_series(series), forecaster.settings, []
    start_list = list(starts) if np.ndim(starts) else [starts] * len(all_series)  # type: ignore[arg-type]
    if len(start_list) != len(all_series):
        raise ForecastError(f"starts has {len(start_list)} values, but there are {len(all_series)} series.")
    for single_series, start in zip(all_series, start_list, strict=True):
        origins = np.arange(single_series.locate_steps(start, "starts")[0], len(single_series.values), settings.horizon)
        for model in (None, *forecaster.list_models(single_series.name)):
            quantiles = forecaster.predict(single_series, origins, model)
            tables.append(
                build_backtest_table(single_series, model or "chosen", origins, quantiles, settings.quantiles)
            )
    return concatenate_tables(tables, series)


def build_backtest_table(
    series: Series, model: str, origins: Indexes, quantiles: Floats, levels: Sequence[float] = QUANTILES
) -> pd.DataFrame:
    """Build the `backtest` rows of one model, up to the end of the series.

    Args:
        series: The observed demand.
        model: The value of the `model` column.
        origins: The first step of each forecast.
        quantiles: The forecasts, of shape (origins, horizon, levels).
        levels: The quantile levels.
    """
    horizon, table = quantiles.shape[1], build_forecast_table(series, model, origins, quantiles, levels)
    table.insert(4, "actual", get_actuals(series.values, origins, horizon).ravel())
    return table[(origins[:, None] + np.arange(horizon)).ravel() < len(series.values)]


def scores(table: pd.DataFrame) -> pd.DataFrame:
    """Score each series and model over the steps whose demand is known.

    `p90_coverage` counts demand at or below P90, and `p90_strict_coverage` only demand below it. They differ if
    demand often equals P90, as zeros do. For a correct P90, 0.9 lies between the two.

    Args:
        table: Forecasts with the columns `series`, `model`, `actual` and any quantiles such as `p90`, as `backtest`
            returns them. `unique_id` and `y` may replace `series` and `actual`.

    Returns:
        One row for each `series` and `model`. `pinball` is the mean loss over the quantiles, and `mae` the error of
        `p50` if there is one, both in the unit of demand. Each other quantile has its coverage as a fraction, such as
        `p10_coverage`, and each above the median also its strict coverage. `steps` is the number of scored rows.
        A score is NaN if a forecast that it needs is missing in one of those rows.

    Raises:
        ForecastError: A column is missing.
    """
    aliases = {"unique_id": "series", "y": "actual"}
    table = table.rename(columns={alias: column for alias, column in aliases.items() if column not in table})
    levels = {name: float(name[1:]) / 100 for name in table.columns if re.fullmatch(r"p\d\d?(\.\d+)?", str(name))}
    if not levels or not {"series", "model", "actual"} <= set(table.columns):
        raise ForecastError(
            f"table has the columns {list(table.columns)}, but needs series, model, actual and a quantile such as p90."
        )
    rows = table.dropna(subset="actual")
    actual = rows["actual"]
    step_scores = rows[["series", "model"]].assign(
        pinball=compute_pinball_loss(actual.to_numpy(), rows[list(levels)].to_numpy(), np.array([*levels.values()])),
        **({"mae": (actual - rows["p50"]).abs()} if "p50" in levels else {}),
        **{f"{name}_coverage": np.heaviside(rows[name] - actual, 1) for name in levels if levels[name] != 0.5},
        **{f"{name}_strict_coverage": np.heaviside(rows[name] - actual, 0) for name in levels if levels[name] > 0.5},
    )
    groups = step_scores.groupby(["series", "model"], sort=False)
    return groups.mean(skipna=False).assign(steps=groups.size()).reset_index()
