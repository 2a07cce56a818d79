"""The steps of a fit: align the clocks, remove dropouts, regress, bound, and split base from idle power."""

import numpy as np
import pandas as pd

from forecast.site_power.bound import calibrate_bound
from forecast.site_power.clock import estimate_clock_offset
from forecast.site_power.features import (
    MEASURED_COLUMNS,
    SUBMISSION_COLUMNS,
    JobIntervals,
    compute_feature,
    convert_jobs,
    get_numbers,
)
from forecast.site_power.identifiability import list_limitations
from forecast.site_power.labels import build_label_columns
from forecast.site_power.model import Regression, SitePowerModel
from forecast.site_power.readings import MeterReadings, downsample_readings, find_dropouts
from forecast.site_power.regression import TrainingData, fit_regression
from forecast.site_power.solver import Design
from joulery_values.times import Duration, convert_duration

MIN_READING_COUNT = 12
MAX_ROW_COUNT = 65_536
ENERGY_SLOPE_RANGE = (0.8, 2.0)  # meter watts per measured node watt that conversion and cooling losses can explain


def _require_readings(readings: MeterReadings, description: str) -> None:
    if len(readings) < MIN_READING_COUNT:
        raise ValueError(f"the meter has {len(readings)} readings {description}; a fit needs {MIN_READING_COUNT}")


def _estimate_idle_site_watts(intervals: JobIntervals, readings: MeterReadings) -> float:
    """Return the intercept of a robust line in the busy nodes, limited to the lower quartile of the readings."""
    design = Design(np.column_stack([np.ones(len(readings)), intervals.sample_load(1.0, readings)]))
    coefficients, _ = design.solve_robustly(readings.watts, np.ones(len(readings)), np.zeros(2), 5)
    return min(float(coefficients[0]), float(np.quantile(readings.watts, 0.25)))


def _identify_idle_watts(data: TrainingData, regression: Regression) -> float | None:
    """Return a node's idle watts as its measured watts minus its watts above idle, or None without measurements.

    The slope between the two is that of the whole regression, because labels may absorb the energy term. Jobs on
    shared nodes are excluded: their energy includes an unknown fraction of the idle power.
    """
    measured_w = compute_feature(data.jobs, "energy_j")
    term = next((term for term in regression.terms if term.column == "energy_j"), None)
    if term is None:
        return None
    is_used = (measured_w >= term.low) & (measured_w <= term.high) & (data.node_time > 0)
    is_used &= ~(get_numbers(data.jobs, "node_share") < 1)
    if not is_used.any() or np.ptp(measured_w[is_used]) <= 1e-6 * term.high:
        return None
    dynamic_w, weights = regression.predict_dynamic_watts(data.jobs)[is_used], np.sqrt(data.node_time[is_used])
    design = np.column_stack([measured_w[is_used] * weights, -weights])
    slope, idle_w = np.linalg.lstsq(design, dynamic_w * weights)[0].tolist()
    return float(idle_w) if ENERGY_SLOPE_RANGE[0] <= slope <= ENERGY_SLOPE_RANGE[1] else None


def fit_site_power(
    jobs: pd.DataFrame,
    readings: MeterReadings,
    node_count: int,
    *,
    coverage: float = 0.99,
    clock_offset_s: Duration | None = None,
) -> SitePowerModel:
    """Fit a site's base, idle and busy power to its meter.

    Args:
        jobs: `start_s`, `end_s` and `nodes`, and optionally `node_share`, `cores`, `gpus`, `utilization` (0 to 1),
            `energy_j`, `partition`, `user` and `name`. NaN or "" is unknown. `cores`, `gpus` and `energy_j` are totals.
            The times have the form of those of `readings`: seconds, durations or dates.
        readings: The training readings. Those outside the log's span are ignored.
        node_count: Nodes behind the meter.
        coverage: Target fraction of readings at or below the upper bound.
        clock_offset_s: Meter time minus log time, in seconds or as a duration. None searches within 15 hours.

    Returns:
        The model, whose `notes` say what the data cannot identify.

    Raises:
        ValueError: An argument is out of range, no job ran, or too few readings overlap the log.
    """
    jobs = convert_jobs(jobs, readings)
    clock_offset_s = None if clock_offset_s is None else convert_duration(clock_offset_s, "clock_offset_s")
    if node_count < 1:
        raise ValueError(f"node_count must be at least 1, not {node_count}")
    if not 0.5 <= coverage < 1:
        raise ValueError(f"coverage must be at least 0.5 and below 1, not {coverage}")
    intervals, notes = JobIntervals.from_frame(jobs), []
    if not intervals.nodes.any():
        raise ValueError("no job has a positive runtime and node count")
    positive = readings.select(readings.watts > 0)
    _require_readings(positive, "above 0 W")
    if clock_offset_s is None and (clock_offset_s := estimate_clock_offset(intervals, positive)) is None:
        clock_offset_s = 0.0
        notes.append("The meter's changes match the log's at no clock offset, so the clocks are assumed to agree.")
    readings = readings.shift_times(-clock_offset_s)
    readings = readings.select(intervals.find_covered(readings))
    positive = readings.select(readings.watts > 0)
    _require_readings(positive, "above 0 W between the log's first start and last end")
    is_dropout = find_dropouts(readings, _estimate_idle_site_watts(intervals, positive))
    readings = readings.select(np.isfinite(readings.watts) & ~is_dropout)
    _require_readings(readings, "that are not dropouts")

    rows = downsample_readings(readings, MAX_ROW_COUNT)
    overlap_s = np.minimum(intervals.end_s, rows.end_s[-1]) - np.maximum(intervals.start_s, rows.start_s[0])
    node_time = intervals.nodes * np.maximum(overlap_s, 0)
    if not node_time.any() or intervals.sample_load(1.0, rows).max() < 1e-9:
        raise ValueError("no job runs during the meter's readings")
    data = TrainingData(jobs, intervals, node_time, rows, build_label_columns(jobs, intervals, node_time, rows))
    fit = fit_regression(data, SUBMISSION_COLUMNS + MEASURED_COLUMNS, select_shape=True)
    submission, completion = calibrate_bound(fit, data, readings, coverage), None
    if submission.startup or any(term.column in MEASURED_COLUMNS for term in submission.terms):
        submission_fit = fit_regression(data, SUBMISSION_COLUMNS, select_shape=False, idle_site_w=fit.idle_site_w)
        submission, completion = calibrate_bound(submission_fit, data, readings, coverage), submission

    max_idle_w = fit.idle_site_w / node_count
    if (idle_w := _identify_idle_watts(data, fit.regression)) is None:
        idle_w = max_idle_w
        notes.append(
            "Base power cannot be separated from idle power, because the data shows no node asleep and no usable node "
            f"energy. All {fit.idle_site_w:,.0f} W count as idle power, which may overstate the saving from sleep."
        )
    idle_w = min(max(idle_w, 0.0), max_idle_w)
    dynamic_w = float(np.average(submission.predict_dynamic_watts(jobs), weights=node_time))
    return SitePowerModel(
        node_count=node_count,
        base_w=(max_idle_w - idle_w) * node_count,
        idle_w=idle_w,
        busy_w=idle_w + max(dynamic_w, 0.0),
        clock_offset_s=clock_offset_s,
        coverage=coverage,
        reading_count=len(readings),
        dropout_count=int(is_dropout.sum()),
        notes=(*notes, *list_limitations(data, submission, node_count, len(readings))),
        submission=submission,
        completion=completion,
    )
