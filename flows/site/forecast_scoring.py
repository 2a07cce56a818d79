"""Scores the previous run's forecast against the demand that has been observed since."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

import forecast
from flows.ingest.formats.demand_grid import Demand

_VALUE_COLUMNS = ["actual", "p10", "p50", "p90"]
_COLUMNS = ["section", "service", "time", "ahead_s", *_VALUE_COLUMNS]


class ForecastScores(NamedTuple):
    """How the previous forecast turned out, in demand per second.

    Attributes:
        steps: The forecast and the demand of each step.
        scores: The losses and coverages of each service.
        unscored: The sections that could not be scored, with the reason.
    """

    steps: pd.DataFrame
    scores: pd.DataFrame
    unscored: dict[str, str]


class _UnscorableError(Exception):
    """A forecast cannot be scored, which does not fail this run."""


def score_forecasts(demands: Mapping[str, Demand], previous_directory: Path) -> ForecastScores:
    """Score the forecast.csv that each section of `demands` left in the run directory `previous_directory`."""
    tables, unscored = [], {}
    for name, demand in demands.items():
        try:
            table = _join_demand(_read_forecast(previous_directory / name / "forecast.csv"), demand)
            tables.append(table.assign(section=name)[_COLUMNS])
        except _UnscorableError as error:
            unscored[name] = str(error)
    steps = pd.concat(tables, ignore_index=True) if tables else pd.DataFrame(columns=_COLUMNS)
    steps = steps.astype(dict.fromkeys(_VALUE_COLUMNS, float))
    scores = forecast.scores(steps.rename(columns={"section": "series", "service": "model"}))
    return ForecastScores(steps, scores.rename(columns={"series": "section", "model": "service"}), unscored)


def _read_forecast(path: Path) -> pd.DataFrame:
    if not path.is_file():
        raise _UnscorableError("there is no earlier forecast")
    try:
        dtypes = dict.fromkeys(_VALUE_COLUMNS, float) | {"service": str, "time": str}
        return pd.read_csv(path, usecols=list(dtypes), dtype=dtypes, keep_default_na=False, na_values={"actual": ""})
    except OSError, ValueError:
        raise _UnscorableError("the earlier forecast.csv cannot be read") from None


def _join_demand(table: pd.DataFrame, demand: Demand) -> pd.DataFrame:
    """Return the rows in the previous run's horizon whose demand is now known."""
    table = table.assign(time_s=_parse_times_s(table["time"], demand))
    if not np.allclose(np.diff(table["time_s"].unique()), demand.step_s, rtol=1e-2):
        raise _UnscorableError("the step has changed")
    # A CSV file has an apostrophe before a name that a spreadsheet would evaluate.
    names = {f"'{name}": name for name in demand.values} | {name: name for name in demand.values}
    table = table.assign(service=table["service"].map(names)).dropna(subset="service")
    if table.empty:
        raise _UnscorableError("the services have other names now")
    table["observed"] = table.groupby("service")["time_s"].transform(lambda times_s: _get_rates(demand, times_s))
    overlap = table.dropna(subset=["actual", "observed"])
    if not np.isclose(overlap["actual"].sum(), overlap["observed"].sum(), rtol=0.1):
        raise _UnscorableError("the demand does not continue the earlier run's; its source or scale has changed")
    # The last step that the previous run knew. An empty `actual` before it is a gap.
    trace_end_s = table.loc[table["actual"].notna(), "time_s"].to_numpy().max(initial=-np.inf)
    horizon = table[table["time_s"] > trace_end_s].drop(columns="actual").rename(columns={"observed": "actual"})
    horizon = horizon.assign(ahead_s=horizon["time_s"] - horizon["time_s"].min()).dropna(subset="actual")
    if horizon.empty:
        raise _UnscorableError("no demand has come in for the earlier forecast's horizon")
    return horizon


def _parse_times_s(labels: pd.Series, demand: Demand) -> pd.Series:
    """Convert `labels` to seconds from the start of `demand`."""
    try:
        if not demand.clock.is_dated:
            return labels.astype(float) - demand.start_s
        timestamps = pd.to_datetime(labels, utc=True, format="ISO8601")
    except ValueError:
        raise _UnscorableError("the demand keeps time in another way now") from None
    return (timestamps - pd.Timestamp(demand.start_s, unit="s", tz="UTC")).dt.total_seconds()


def _get_rates(demand: Demand, times_s: pd.Series) -> np.ndarray:
    """Return the demand per second of the service `times_s.name` in the nearest steps; NaN outside the trace."""
    rates = pd.Series(demand.values[str(times_s.name)]) / demand.step_s
    return rates.reindex((times_s / demand.step_s).round().astype(int)).to_numpy()
