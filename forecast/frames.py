"""Conversion of pandas objects to series, and of forecasts to frames."""

from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from forecast.series import DEFAULT_NAME, Floats, ForecastError, Indexes, Series

type SeriesData = Series | pd.Series | pd.DataFrame | Sequence[Series | pd.Series]


def convert_to_series(data: SeriesData) -> list[Series]:
    """Convert `data` to series. Raise `ForecastError` if it has another type, no dates, or an unused column."""
    if isinstance(data, Series):
        return [data]
    if isinstance(data, pd.DataFrame):
        all_series = Series.from_frame(data)
        if unused := [column for column in data.columns if column not in ("unique_id", "ds", "y")]:
            raise ForecastError(
                f"The frame has the extra columns {unused}. Drop them, or declare them as covariates with "
                "Series.from_frame(frame, known=[...], observed=[...])."
            )
        return all_series
    if isinstance(data, pd.Series):
        return [Series(DEFAULT_NAME if data.name is None else str(data.name), data)]
    if isinstance(data, Iterable):
        items = list(data)
        if all(isinstance(item, Series | pd.Series) for item in items):
            return [series for item in items for series in convert_to_series(item)]
    raise ForecastError(
        f"series is a {type(data).__name__}. Give one or more forecast.Series, a pandas Series with a DatetimeIndex, "
        "or a frame with the columns ds and y."
    )


def convert_to_single_series(data: SeriesData) -> Series:
    """Convert `data` to one series. Raise `ForecastError` if it is invalid or has several."""
    if len(all_series := convert_to_series(data)) != 1:
        raise ForecastError(f"series has {len(all_series)} series, but this method takes one. Select one unique_id.")
    return all_series[0]


def format_quantile_column(level: float) -> str:
    """Return the column name of the quantile `level`, such as "p10" or "p97.5"."""
    return f"p{100 * level:g}"


def build_forecast_table(
    series: Series, model: str, origins: Indexes, quantiles: Floats, levels: Sequence[float]
) -> pd.DataFrame:
    """Build one row for each origin and lead of `quantiles`, which has the shape (origins, horizon, levels)."""
    horizon = quantiles.shape[1]
    return pd.DataFrame(
        {
            "series": series.name,
            "model": model,
            "origin": series.label_steps(np.repeat(origins, horizon)),
            "time": series.label_steps((origins[:, None] + np.arange(horizon)).ravel()),
            **{format_quantile_column(level): quantiles[..., index].ravel() for index, level in enumerate(levels)},
        }
    )


def concatenate_tables(tables: Sequence[pd.DataFrame], data: SeriesData) -> pd.DataFrame:
    """Concatenate the tables of the series of `data`. `series` gets the values of `unique_id`, with their type."""
    table = pd.concat(tables, ignore_index=True)
    if isinstance(data, pd.DataFrame) and "unique_id" in data:
        table["series"] = table["series"].map({str(name): name for name in data["unique_id"].unique()})
    return table
