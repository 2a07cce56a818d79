"""The fitted model, which serializes to JSON, and its predictions."""

from typing import Any, Literal

import numpy as np
import pandas as pd
from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator

from forecast.site_power.features import MEASURED_COLUMNS, JobIntervals, compute_feature, convert_jobs, factorize_labels
from forecast.site_power.readings import Floats, MeterReadings
from joulery_values.arguments import convert_argument


class _FrozenModel(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Term(_FrozenModel):
    """Watts per node that are linear in a column's value, clipped to [low, high], and 0 at `center` or if unknown."""

    column: Literal["node_share", "cores", "gpus", "utilization", "energy_j"]
    low: float
    high: float
    center: float
    slope_w: float = 0.0

    def compute_deviation(self, jobs: pd.DataFrame) -> Floats:
        """Return each job's clipped value minus `center`."""
        return np.nan_to_num(np.clip(compute_feature(jobs, self.column), self.low, self.high) - self.center)


class Startup(_FrozenModel):
    """In its first `duration_s`, a job longer than `min_runtime_s` changes its watts above idle by `extra_fraction`."""

    duration_s: float = Field(gt=0)
    min_runtime_s: float = Field(ge=0)
    extra_fraction: float = 0.0

    def sample_extra_watts(self, intervals: JobIntervals, dynamic_w: Floats, readings: MeterReadings) -> Floats:
        """Return each reading's change in site watts, given each job's steady watts per node above idle."""
        return self.extra_fraction * intervals.sample_startups(dynamic_w, self.duration_s, self.min_runtime_s, readings)


class Regression(_FrozenModel):
    """Watts per busy node above idle, and the upper bound of the site's power that they predict."""

    dynamic_w: float
    terms: tuple[Term, ...] = ()
    effects_w: dict[str, dict[str, float]] = {}
    startup: Startup | None = None
    bound_scale: float = Field(default=1.0, ge=1)
    bound_margin_w: float = Field(default=0.0, ge=0)
    validation_error: float = Field(default=0.0, ge=0)

    def predict_dynamic_watts(self, jobs: pd.DataFrame) -> Floats:
        """Return each job's watts per node above idle, after start-up. An unseen label has no effect."""
        watts = np.full(len(jobs), self.dynamic_w)
        for term in self.terms:
            watts += term.slope_w * term.compute_deviation(jobs)
        for column, effects_w in self.effects_w.items():
            codes, labels = factorize_labels(jobs, column)
            watts += np.array([*(effects_w.get(label, 0.0) for label in labels), 0.0])[codes]
        return watts


class SitePowerModel(_FrozenModel):
    """Site watts = base_w + node_count * idle_w + the sum over running jobs of nodes * (job watts - idle_w).

    Attributes:
        node_count: Nodes behind the meter.
        base_w: Power that belongs to no node.
        idle_w: Power of an idle node.
        busy_w: Power of a node under the average job, idle power included.
        clock_offset_s: Meter time minus log time.
        coverage: Target fraction of readings at or below the upper bound.
        reading_count: Readings in the fit.
        dropout_count: Readings excluded as dropouts.
        notes: What the data cannot identify, as sentences.
        submission: The regression on what is known when a job is submitted.
        completion: The regression that also uses utilization, energy and runtime, if they were available or helped.
    """

    node_count: int = Field(gt=0)
    base_w: float = Field(ge=0)
    idle_w: float = Field(ge=0)
    busy_w: float = Field(ge=0)
    clock_offset_s: float = 0.0
    coverage: float = Field(default=0.99, gt=0, lt=1)
    reading_count: int = 0
    dropout_count: int = 0
    notes: tuple[str, ...] = ()
    submission: Regression
    completion: Regression | None = None

    @field_validator("*", mode="before")
    @classmethod
    def _convert_duration(cls, value: Any, info: ValidationInfo) -> Any:
        return convert_argument(value, str(info.field_name))

    def get_regression(self, at_submission: bool = False) -> Regression:
        """Return the regression for submitted or for completed jobs."""
        return self.submission if at_submission or self.completion is None else self.completion

    @property
    def idle_site_w(self) -> float:
        """Power of the site with no job running."""
        return self.base_w + self.node_count * self.idle_w

    @property
    def bound_scale(self) -> float:
        """Slope of the upper bound in the mean, for completed jobs."""
        return self.get_regression().bound_scale

    @property
    def bound_margin_w(self) -> float:
        """Intercept of that bound."""
        return self.get_regression().bound_margin_w

    @property
    def validation_error(self) -> float:
        """Mean absolute relative error in blocked cross-validation."""
        return self.get_regression().validation_error

    @property
    def effects_w(self) -> dict[str, dict[str, float]]:
        """Watts per node that each partition, user and name adds to a submitted job."""
        return self.submission.effects_w

    @property
    def features(self) -> tuple[str, ...]:
        """The optional job columns that the model uses."""
        regressions = self.submission, self.get_regression()
        columns = [term.column for term in regressions[1].terms]
        return tuple(dict.fromkeys([*columns, *regressions[0].effects_w, *regressions[1].effects_w]))

    def _predict_steady_watts(self, jobs: pd.DataFrame, at_submission: bool) -> Floats:
        """Return watts per node above idle, after start-up. Jobs without measurements use `submission`."""
        watts = np.maximum(self.submission.predict_dynamic_watts(jobs), 0.0)
        if at_submission or self.completion is None:
            return watts
        columns = {term.column for term in self.completion.terms}.intersection(MEASURED_COLUMNS)
        is_measured = np.full(len(jobs), not columns)
        for column in columns:
            is_measured |= np.isfinite(compute_feature(jobs, column))
        return np.where(is_measured, np.maximum(self.completion.predict_dynamic_watts(jobs), -self.idle_w), watts)

    def predict_job_watts(self, jobs: pd.DataFrame, at_submission: bool = False) -> Floats:
        """Predict each job's mean watts per whole node, idle power included.

        Args:
            jobs: A frame as for `fit_site_power`.
            at_submission: Ignore utilization, energy and times, which `jobs` may then lack.
        """
        jobs = convert_jobs(jobs)
        watts = self._predict_steady_watts(jobs, at_submission)
        if (startup := self.get_regression(at_submission).startup) and {"start_s", "end_s"} <= set(jobs.columns):
            intervals = JobIntervals.from_frame(jobs)
            selected = intervals.find_startups(startup.duration_s, startup.min_runtime_s)
            runtime_s = (intervals.end_s - intervals.start_s)[selected]
            watts[selected] *= 1 + startup.extra_fraction * startup.duration_s / runtime_s
        return np.maximum(self.idle_w + watts, 0.0)

    def predict_power(self, jobs: pd.DataFrame, readings: MeterReadings, at_submission: bool = False) -> Floats:
        """Predict the site's mean watts for each reading, from the readings' times alone.

        Args:
            jobs: A frame as for `fit_site_power`, on the log's clock.
            readings: The intervals to predict, on the meter's clock.
            at_submission: Give each job the watts that were predictable at its submission.
        """
        jobs = convert_jobs(jobs, readings)
        intervals, readings = JobIntervals.from_frame(jobs), readings.shift_times(-self.clock_offset_s)
        dynamic_w = self._predict_steady_watts(jobs, at_submission)
        watts = self.idle_site_w + intervals.sample_load(dynamic_w, readings)
        if startup := self.get_regression(at_submission).startup:
            watts += startup.sample_extra_watts(intervals, dynamic_w, readings)
        return np.maximum(watts, 0.0)

    def get_bound(self, at_submission: bool = False) -> tuple[float, float]:
        """Return (scale, margin_w) of the upper bound, scale * mean + margin_w."""
        regression = self.get_regression(at_submission)
        return regression.bound_scale, regression.bound_margin_w

    def compute_upper_bound[Watts: (float, Floats)](self, mean_w: Watts, at_submission: bool = False) -> Watts:
        """Return the watts that the meter stays under, with probability `coverage`, at a predicted `mean_w`."""
        scale, margin_w = self.get_bound(at_submission)
        return scale * mean_w + margin_w
