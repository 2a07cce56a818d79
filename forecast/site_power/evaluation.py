"""A model's error against a meter, and the test for drift."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from forecast.site_power.features import JobIntervals, convert_jobs
from forecast.site_power.model import SitePowerModel
from forecast.site_power.readings import MeterReadings, find_dropouts
from joulery_values.display import format_record
from joulery_values.times import restore_dates

MIN_DRIFT = 0.02  # a smaller bias or error is never drift
BIAS_FACTOR = 1.5  # times the validation error
ERROR_FACTOR = 2.0
EXCEEDANCE_FACTOR = 5.0  # times the target rate
MIN_EXCEEDANCE_COUNT = 10


@dataclass(frozen=True)
class Evaluation:
    """A model beside a meter. The figures are fractions, over the readings that are not gaps.

    Attributes:
        table: For each reading, `start_s`, `end_s`, `meter_w`, `model_w`, `upper_w` and `is_gap`. A gap is a missing
            reading, a dropout, or a reading outside the log's span. The table has the pandas index of the readings
            and, if they had dates, also the dates `start` and `end`.
        mean_absolute_error: Mean of |model / meter - 1|.
        bias: Mean of model / meter - 1.
        energy_error: The model's energy over the meter's, minus 1.
        exceedance_rate: Fraction of readings above the upper bound.
        mean_headroom: Mean of upper bound / meter - 1.
        reading_count: Readings that are not gaps.
    """

    table: pd.DataFrame
    mean_absolute_error: float
    bias: float
    energy_error: float
    exceedance_rate: float
    mean_headroom: float
    reading_count: int

    __repr__ = format_record


@dataclass(frozen=True)
class Drift:
    """Whether a stored model no longer matches the meter.

    Attributes:
        drifted: Whether the model should be fitted again.
        reason: The cause of that verdict, as a sentence.
        evaluation: The comparison with the meter on which it rests.
    """

    drifted: bool
    reason: str
    evaluation: Evaluation


def evaluate_model(
    model: SitePowerModel, jobs: pd.DataFrame, readings: MeterReadings, at_submission: bool = False
) -> Evaluation:
    """Compare the predictions of `model` with `readings`.

    Args:
        model: A fitted model.
        jobs: A frame as for `fit_site_power`.
        readings: The meter, which the predictions do not use.
        at_submission: Evaluate the watts and the bound that a planner has.

    Raises:
        ValueError: Every reading is a gap.
    """
    model_w = model.predict_power(jobs, readings, at_submission)
    upper_w = model.compute_upper_bound(model_w, at_submission)
    is_valid = JobIntervals.from_frame(convert_jobs(jobs)).find_covered(readings.shift_times(-model.clock_offset_s))
    is_valid &= readings.watts > 0
    is_dropout = is_valid & find_dropouts(readings, model.idle_site_w)
    if is_dropout.sum() < is_valid.sum() / 2:  # a meter that is mostly low has changed, and the error must show it
        is_valid &= ~is_dropout
    if not is_valid.any():
        raise ValueError("the meter has no reading above 0 W between the log's first start and last end")
    meter_w, duration_s = readings.watts[is_valid], (readings.end_s - readings.start_s)[is_valid]
    errors, weights = model_w[is_valid] / meter_w - 1, duration_s if duration_s.all() else np.ones(len(meter_w))
    columns = {"start_s": readings.start_s, "end_s": readings.end_s, "meter_w": readings.watts, "model_w": model_w}
    if readings.calendar:
        columns |= {name: restore_dates(columns[f"{name}_s"], readings.calendar) for name in ("start", "end")}
    return Evaluation(
        table=pd.DataFrame(columns | {"upper_w": upper_w, "is_gap": ~is_valid}, readings.index),
        mean_absolute_error=float(np.abs(errors).mean()),
        bias=float(errors.mean()),
        energy_error=float(weights @ model_w[is_valid] / (weights @ meter_w) - 1),
        exceedance_rate=float(np.mean(meter_w > upper_w[is_valid])),
        mean_headroom=float(np.mean(upper_w[is_valid] / meter_w - 1)),
        reading_count=len(meter_w),
    )


def detect_drift(model: SitePowerModel, jobs: pd.DataFrame, readings: MeterReadings) -> Drift:
    """Test a stored `model` on new `jobs` and `readings`, against the error and coverage that it had in validation.

    Raises:
        ValueError: Every reading is a gap.
    """
    evaluation = evaluate_model(model, jobs, readings)
    error, rate = evaluation.mean_absolute_error, evaluation.exceedance_rate
    comparison = f"The model's error is {error:.1%}, against {model.validation_error:.1%} when it was fitted."
    if abs(evaluation.bias) > max(BIAS_FACTOR * model.validation_error, MIN_DRIFT):
        direction = "above" if evaluation.bias > 0 else "below"
        return Drift(True, f"The model is {abs(evaluation.bias):.1%} {direction} the meter on average.", evaluation)
    if error > max(ERROR_FACTOR * model.validation_error, MIN_DRIFT):
        return Drift(True, comparison, evaluation)
    if rate > max(EXCEEDANCE_FACTOR * (1 - model.coverage), MIN_EXCEEDANCE_COUNT / evaluation.reading_count):
        reason = f"The meter exceeds the bound in {rate:.1%} of readings, against a target of {1 - model.coverage:.1%}."
        return Drift(True, reason, evaluation)
    return Drift(False, comparison, evaluation)
