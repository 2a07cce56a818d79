"""The covariate keys of a section, and the alignment of their series to the grid that is forecast."""

from collections.abc import Iterator
from datetime import date
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
import pandas as pd
from pydantic import BeforeValidator, Discriminator, Field, Tag

from flows.errors import InputError, SettingError
from flows.formatting import format_count
from flows.ingest.formats.covariates import MAX_COVARIATES, read_covariates, read_events, read_holidays
from flows.ingest.formats.schedule import Schedule
from flows.ingest.prometheus.query import SeriesPath
from flows.ingest.tables.limits import MAX_STEPS
from flows.ingest.tables.times import TimeBase, TimeFormat
from flows.settings import InputPath, ensure_list
from joulery_values.units import DAY_S
from simcore.arrays import Floats
from simcore.frozen import Frozen

_MAX_HOLD_INTERVALS = 3  # an observed value is stale after this many row intervals
_TOLERANCE = 1e-6  # in steps

_Sources = Annotated[tuple[SeriesPath, ...], BeforeValidator(ensure_list), Field(max_length=MAX_COVARIATES)]
_Holidays = Annotated[
    Annotated[tuple[date, ...], BeforeValidator(ensure_list), Tag("[dates]")] | Annotated[InputPath, Tag("[file]")],
    Discriminator(lambda value: "[dates]" if isinstance(value, list | tuple | date) else "[file]"),
]


class CovariateSettings(Frozen):
    """The keys that name covariates. docs/covariates.md describes each."""

    known: _Sources = ()
    observed: _Sources = ()
    events: InputPath | None = None
    holidays: _Holidays = ()


class Grid(NamedTuple):
    """The steps to which covariates are aligned.

    Attributes:
        clock: The time base of `start_s`.
        start_s: The start of the first step.
        step_s: The length of a step.
        history_steps: The number of past steps.
        horizon_steps: The number of future steps, which known covariates must cover.
    """

    clock: TimeBase
    start_s: float
    step_s: float
    history_steps: int
    horizon_steps: int

    @property
    def edges_s(self) -> Floats:
        """The boundaries of the past and future steps."""
        return self.start_s + self.step_s * np.arange(self.history_steps + self.horizon_steps + 1)


class Covariates(NamedTuple):
    """Covariates on a `Grid`, by name. NaN is unknown.

    Attributes:
        known: A value for each past and future step.
        observed: A value for each past step, which was available at that step's end.
        notes: What the readers assumed, and the steps that have no value.
    """

    known: dict[str, Floats]
    observed: dict[str, Floats]
    notes: list[str]


def load_covariates(settings: CovariateSettings, grid: Grid, time_format: TimeFormat) -> Covariates:
    """Read the covariates of `settings`, and align them to `grid`.

    Args:
        settings: The files and dates.
        grid: The steps of the series that is forecast.
        time_format: That series' format, which is the default for each file. Holidays are days in its `time_zone`.

    Raises:
        InputError: If a file is invalid, has another time base, or does not overlap `grid`; if a known covariate does
            not cover the horizon; or if two covariates have one name.
    """
    keys = {key: getattr(time_format, key) for key in TimeFormat.model_fields}
    if grid.clock.is_dated and time_format.time_unit != "serial":
        keys["time_unit"] = None  # each file's epoch unit is inferred
    time_format = TimeFormat(**keys)
    covariates = Covariates({}, {}, [])
    for key, name, values in _iter_covariates(settings, grid, time_format, covariates.notes):
        if name in covariates.known or name in covariates.observed:
            raise SettingError(f"two covariates are named '{name}'. Rename a column or an event.", setting=key)
        (covariates.observed if key == "observed" else covariates.known)[name] = values
        count = len(covariates.known) + len(covariates.observed)
        if count > MAX_COVARIATES or count * len(values) > MAX_STEPS:
            raise SettingError(
                f"there are at least {count} covariates of {len(values):,} steps; the limits are {MAX_COVARIATES} "
                f"covariates and {MAX_STEPS:,} values in all. Remove some, or set a longer step.",
                setting=key,
            )
        if gap_count := int(np.isnan(values).sum()):
            covariates.notes.append(f"The covariate '{name}' is unknown in {format_count(gap_count, 'step')}.")
    return covariates._replace(notes=list(dict.fromkeys(covariates.notes)))


def _iter_covariates(
    settings: CovariateSettings, grid: Grid, time_format: TimeFormat, notes: list[str]
) -> Iterator[tuple[str, str, Floats]]:
    """Yield the key, the name and the aligned values of each covariate, and extend `notes`."""
    for key, align_values in (("known", _align_known), ("observed", _align_observed)):
        for path in getattr(settings, key):
            for name, schedule in read_covariates(path, time_format).items():
                _check_time_base(schedule, grid)
                notes += schedule.notes
                values = align_values(schedule, grid)
                _check_coverage(name, schedule, values, grid)
                yield key, name, values
    indicators = []
    if settings.events:
        schedule, names = read_events(settings.events, time_format)
        _check_time_base(schedule, grid)
        notes += schedule.notes
        indicators += [
            ("events", name, _compute_coverage(schedule.times_s[names == name], schedule.values[names == name], grid))
            for name in dict.fromkeys(names)
        ]
    if settings.holidays:
        indicators.append(("holidays", "holiday", _align_holidays(settings.holidays, grid, time_format)))
    for key, name, values in indicators:
        if not values[: grid.history_steps].any():
            notes.append(f"'{name}' never occurs in the history, so no model can learn its effect.")
        yield key, name, values


def _check_time_base(schedule: Schedule, grid: Grid) -> None:
    if schedule.clock.is_dated != grid.clock.is_dated:
        actual, expected = ("dates", "elapsed times")[:: 1 if schedule.clock.is_dated else -1]
        raise InputError(
            f"The file has {actual}, and the trace has {expected}. Use one time base for both.", file=schedule.path
        )
    schedule.check_zone(grid.clock, "the trace")


def _check_coverage(name: str, schedule: Schedule, values: Floats, grid: Grid) -> None:
    history, horizon = np.split(values, [grid.history_steps])
    if not np.isnan(history).all() and not np.isnan(horizon).any():
        return
    first, last, start, now, end = grid.clock.format_times(
        np.r_[schedule.times_s[[0, -1]], grid.edges_s[[0, grid.history_steps, -1]]]
    )
    problem = (
        f"the history is {start} to {now}. Add rows for it"
        if np.isnan(history).all()
        else f"a known covariate must cover the horizon, which ends at {end}. Add rows, shorten horizon, or list the "
        "file under observed"
    )
    raise InputError(f"'{name}' has rows from {first} to {last}, but {problem}.", file=schedule.path)


def _align_known(schedule: Schedule, grid: Grid) -> Floats:
    """Return the time-weighted mean of each step. A row holds until the next, and the last for the median interval."""
    times_s = np.r_[schedule.times_s, schedule.times_s[-1] + np.median(np.diff(schedule.times_s))]
    edges_s = grid.edges_s.clip(times_s[0], times_s[-1])
    # Summing within each step, unlike differencing a cumulative sum, gives the same bits wherever the file starts.
    starts_s = np.union1d(edges_s, times_s[(times_s > edges_s[0]) & (times_s < edges_s[-1])])
    rows = np.searchsorted(times_s, starts_s[:-1], side="right") - 1
    steps = np.searchsorted(edges_s, starts_s[:-1], side="right") - 1
    covered_s = np.diff(edges_s)
    means = np.bincount(steps, schedule.values[rows] * (np.diff(starts_s) / covered_s[steps]), len(covered_s))
    return np.where(covered_s > _TOLERANCE * grid.step_s, means, np.nan)


def _align_observed(schedule: Schedule, grid: Grid) -> Floats:
    """Return the mean of the rows that became available in each past step, or else the latest earlier row.

    A row may be the mean of the interval that it starts, so it is available only at that interval's end.
    """
    interval_s = float(np.median(np.diff(schedule.times_s)))
    available_s = schedule.times_s + interval_s - _TOLERANCE * grid.step_s
    edges_s = grid.edges_s[: grid.history_steps + 1]
    steps = np.searchsorted(edges_s, available_s)  # 0 is before the grid
    counts, sums = (np.bincount(steps, weights, len(edges_s) + 1)[1:-1] for weights in (None, schedule.values))
    latest = np.searchsorted(available_s, edges_s[1:], side="right") - 1
    is_fresh = (latest >= 0) & (edges_s[1:] - available_s[latest] < _MAX_HOLD_INTERVALS * interval_s)
    return np.divide(sums, counts, out=np.where(is_fresh, schedule.values[latest], np.nan), where=counts > 0)


def _align_holidays(holidays: tuple[date, ...] | Path, grid: Grid, time_format: TimeFormat) -> Floats:
    if not grid.clock.is_dated:
        raise SettingError("the trace has elapsed times. Give it dates, or use events.", setting="holidays")
    days = read_holidays(holidays, time_format) if isinstance(holidays, Path) else np.array(holidays, "datetime64[D]")
    midnights_s = DAY_S * (days.astype(np.int64) + np.array([[0], [1]])).ravel()
    if time_format.time_zone:
        midnights = pd.DatetimeIndex(midnights_s.astype("datetime64[s]")).tz_localize(
            time_format.time_zone, ambiguous=np.ones(len(midnights_s), bool), nonexistent="shift_forward"
        )
        midnights_s = midnights.tz_convert(None).to_numpy("datetime64[s]").astype(np.int64)
    else:
        midnights_s = midnights_s - (grid.clock.offset_s or 0)
    starts_s, ends_s = midnights_s.astype(float).reshape(2, -1)
    return _compute_coverage(starts_s, ends_s, grid)


def _compute_coverage(starts_s: Floats, ends_s: Floats, grid: Grid) -> Floats:
    """Return the fraction of each step that lies in at least one interval."""
    times_s = np.unique(np.r_[starts_s, ends_s])
    started, ended = (np.searchsorted(np.sort(bounds_s), times_s[:-1], "right") for bounds_s in (starts_s, ends_s))
    covered_s = np.interp(grid.edges_s, times_s, np.r_[0, np.cumsum(np.diff(times_s) * (started > ended))])
    return np.round(np.diff(covered_s) / grid.step_s, 6)
