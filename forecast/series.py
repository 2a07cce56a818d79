"""A demand series on a regular time grid."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from forecast.errors import ForecastError as ForecastError
from forecast.times import Date, Duration, Position, Positions, TimeAxis, convert_duration_s, parse_dates

Bools = NDArray[np.bool_]
Floats = NDArray[np.float64]
Indexes = NDArray[np.int64]

DEFAULT_NAME = "y"
MAX_DATED_STEPS = 100_000_000  # a wrong date in an index must not exhaust the memory
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")


@dataclass(frozen=True, init=False, repr=False)
class Series:
    """The demand in each step of a regular time grid.

    Args:
        name: Identifies the series in a `Forecaster`.
        values: The demand or another quantity, in any unit and of any sign. NaN marks a gap, which is not zero. A
            pandas Series with a `DatetimeIndex` or ISO 8601 labels is sorted, and each missing date becomes a gap.
        step_s: The duration of a step, as seconds or a timedelta. It is optional with a `DatetimeIndex`.
        clock_s: The time of `values[0]`: a date, or the local wall-clock time in seconds since 1970. None takes it
            from a `DatetimeIndex`, if there is one.
        known: Covariates whose future is known, such as holidays or a weather forecast, by name. They should extend
            one horizon past `values`. Element 0 belongs to `values[0]`, but a pandas Series with a `DatetimeIndex` is
            aligned by date. NaN or a missing step is unknown.
        observed: Covariates that are known only up to the origin, by name, aligned in the same way.
        time_axis: The dates of the steps. It is derived from a `DatetimeIndex`, or from a date in `clock_s`.

    Raises:
        ForecastError: `values` or a covariate is not a one-dimensional array of finite numbers or NaN, `step_s` is
            not positive, or an index has a duplicate date or one that is not on the grid.
    """

    name: str
    values: Floats
    step_s: float
    clock_s: float | None
    known: dict[str, Floats]
    observed: dict[str, Floats]
    time_axis: TimeAxis | None

    def __init__(
        self,
        name: str,
        values: ArrayLike | pd.Series,
        step_s: Duration | None = None,
        clock_s: float | Date | None = None,
        known: Mapping[str, ArrayLike | pd.Series] | None = None,
        observed: Mapping[str, ArrayLike | pd.Series] | None = None,
        time_axis: TimeAxis | None = None,
    ) -> None:
        subject = f"Series '{name}'"
        step_s = None if step_s is None else convert_duration_s(step_s, "step_s")
        if step_s is not None and not 0 < step_s < np.inf:
            raise ForecastError(f"{subject} has step_s {step_s}. step_s must be positive.")
        if clock_s is not None and (not isinstance(clock_s, Real) or isinstance(clock_s, np.timedelta64)):
            time_axis = TimeAxis(parse_dates([clock_s], "clock_s")[0])
            clock_s = time_axis.clock_s
        if (dates := _get_dates(values, subject)) is not None and len(dates):
            time_axis, step_s = TimeAxis.infer(dates.sort_values(), step_s, subject)
            clock_s = time_axis.clock_s if clock_s is None else clock_s
        if step_s is None:
            raise ForecastError(f"{subject} has no step_s. Give it, or values with a DatetimeIndex.")
        vars(self).update(name=str(name), step_s=step_s, clock_s=clock_s, time_axis=time_axis)
        vars(self)["values"] = self._align_values(values, subject)
        for kind, covariates in (("known", known), ("observed", observed)):
            vars(self)[kind] = {
                key: self._align_values(covariate, f"The covariate '{key}' of series '{name}'")
                for key, covariate in ({} if covariates is None else covariates).items()
            }

    @classmethod
    def from_frame(cls, frame: pd.DataFrame, known: Sequence[str] = (), observed: Sequence[str] = ()) -> list[Series]:
        """Split a long frame into series.

        Args:
            frame: The columns `ds` (dates), `y` and optionally `unique_id`, which names each row's series.
            known: The columns of known covariates. With any, the rows after a series' last `y` are their future.
            observed: The columns of observed covariates.

        Returns:
            One series for each `unique_id`, in order of first appearance. Without that column, its name is "y".

        Raises:
            ForecastError: A column is missing, `unique_id` has an empty cell, or the constructor rejects a series.
        """
        if missing := [column for column in ("ds", "y", *known, *observed) if column not in frame]:
            raise ForecastError(f"The frame has no column {missing[0]!r}. Its columns are {list(frame.columns)}.")
        if "y" in known:
            raise ForecastError("known contains y, which would reveal the values to forecast. Remove it.")
        if frame.empty:
            raise ForecastError("The frame has no rows.")
        frame = frame.set_axis(parse_dates(frame["ds"], "The column ds")).rename_axis(None)
        names = frame["unique_id"] if "unique_id" in frame else pd.Series(DEFAULT_NAME, frame.index)
        if names.isna().any():
            raise ForecastError("The column unique_id has an empty cell. Fill it, or remove the row.")
        all_series = []
        for name, rows in frame.groupby(names.to_numpy(), sort=False):
            known_columns, observed_columns = ({key: rows[key] for key in keys} for keys in (known, observed))
            series = cls(str(name), rows["y"], known=known_columns, observed=observed_columns)
            end = int(np.flatnonzero(~np.isnan(series.values)).max(initial=-1)) + 1
            all_series.append(series.before(end) if len(known) else series)
        return all_series

    def before(self, index: Position) -> Series:
        """Return what was known at the start of a step: `values` and `observed` are truncated, `known` is not.

        Args:
            index: The index or the date of the step.

        Raises:
            ForecastError: `locate_steps` rejects `index`.
        """
        stop = int(self.locate_steps(index, "index")[0])
        stop = stop if isinstance(index, Real) else max(stop, 0)  # only a negative index counts from the end
        observed = {name: values[:stop] for name, values in self.observed.items()}
        return replace(self, values=self.values[:stop], observed=observed)

    def locate_steps(self, positions: Positions, name: str = "positions") -> Indexes:
        """Convert step indexes or dates to step indexes.

        Args:
            positions: One or more integers or dates. A date without a time zone is in the zone of the series.
            name: The name of the argument in an error message.

        Raises:
            ForecastError: A position is neither an integer nor the date at which a step starts.
        """
        index = pd.Index(positions if pd.api.types.is_list_like(positions) else [positions])
        if index.empty or index.dtype.kind in "iu" or (index.dtype.kind == "f" and (index % 1 == 0).all()):
            return np.asarray(index, np.int64)
        if self.time_axis is None:
            raise ForecastError(
                f"{name} has values of type {index.dtype}, but series '{self.name}' has no dates, so they must be "
                "integer step indexes. To use dates, give the series a DatetimeIndex."
            )
        return self.time_axis.locate_dates(parse_dates(index, name), self.step_s, name)

    def label_steps(self, indexes: Indexes) -> pd.Index:
        """Return the date of each of the steps `indexes`, or the indexes themselves if the series has no dates."""
        return pd.Index(indexes) if self.time_axis is None else self.time_axis.compute_dates(indexes, self.step_s)

    def to_pandas(self) -> pd.Series:
        """Return `values`, indexed by date or by step."""
        return pd.Series(self.values, self.label_steps(np.arange(len(self.values))), name=self.name)

    def __repr__(self) -> str:
        start = f" from {self.time_axis.start}" if self.time_axis else ""
        covariates = "".join(f", {kind} {list(names)}" for kind in ("known", "observed") if (names := vars(self)[kind]))
        return (
            f"<Series {self.name!r}: {len(self.values):,} steps of {self.step_s:g} s{start}, "
            f"{np.isnan(self.values).sum():,} unknown{covariates}>"
        )

    def _align_values(self, values: ArrayLike | pd.Series, subject: str) -> Floats:
        """Validate `values`, and place dated ones on the grid. Those before step 0 are dropped."""
        array, dates = _convert_array(values, subject), _get_dates(values, subject)
        if dates is not None and len(dates):
            if self.time_axis is None:
                raise ForecastError(f"{subject} has dates, but the series has none. Give it a DatetimeIndex.")
            steps = self.time_axis.locate_dates(dates, self.step_s, subject)
            if (step_count := max(int(steps.max()) + 1, 0)) > MAX_DATED_STEPS:
                raise ForecastError(f"{subject} spans {step_count:,} steps. The limit is {MAX_DATED_STEPS:,}.")
            aligned = np.full(step_count, np.nan)
            aligned[steps[steps >= 0]] = array[steps >= 0]
            array = aligned
        if len(invalid_steps := np.flatnonzero(np.isinf(array))):
            raise ForecastError(
                f"{subject} has the value {array[invalid_steps[0]]:g} at step {invalid_steps[0]}. "
                "Values must be finite; leave an unknown value empty (NaN)."
            )
        return array


def _get_dates(values: object, subject: str) -> pd.DatetimeIndex | None:
    """Return the dates of a pandas Series, or None if `values` has no index of times."""
    if not isinstance(values, pd.Series):
        return None
    index = values.index.to_timestamp() if isinstance(values.index, pd.PeriodIndex) else values.index
    is_date_text = index.inferred_type == "string" and len(index) and _ISO_DATE.match(str(index[0]))
    if not is_date_text and index.inferred_type not in ("datetime64", "datetime", "date", "timedelta64", "timedelta"):
        return None
    dates = parse_dates(index, f"{subject}: the index")
    if dates.has_duplicates:
        raise ForecastError(f"{subject} has the date {dates[dates.duplicated()][0]} twice. Aggregate its values.")
    return dates


def _convert_array(values: ArrayLike | pd.Series, subject: str) -> Floats:
    try:
        if (dtype := (values if isinstance(values, pd.Series) else np.asarray(values)).dtype).kind in "mM":
            raise TypeError(f"its type is {dtype}")
        if isinstance(values, pd.Series):
            values = pd.Series(values).to_numpy(np.float64, na_value=np.nan)
        array = np.asarray(values, np.float64)
    except (TypeError, ValueError) as error:
        raise ForecastError(f"{subject} must have numbers as values: {error}.") from error
    if array.ndim != 1:
        raise ForecastError(f"{subject} has values of shape {array.shape}. values must be one-dimensional.")
    return array
