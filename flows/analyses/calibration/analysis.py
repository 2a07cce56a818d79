"""The calibration analysis: fit on the earlier half, test on the later half, and refit on both."""

import numpy as np
import pandas as pd

from flows import progress
from flows.analyses.base import AnalysisType
from flows.analyses.calibration.config import CalibrationSettings
from flows.analyses.calibration.drift import check_drift
from flows.analyses.calibration.inputs import CalibrationInputs, CalibrationTraces, load_inputs, read_traces
from flows.analyses.calibration.report import average_periods, build_section
from flows.analyses.calibration.result import FIT_FILE, CalibrationMetrics, CalibrationResult, JobPowerMetrics
from flows.calibration_file import CALIBRATION_FILE, Calibration
from flows.errors import InputError, wrap_input_errors
from flows.formatting import format_percent
from flows.report.measures import Measure
from flows.sections import Context
from forecast.site_power import SitePowerModel, evaluate_model, fit_site_power

_MAX_BACKTEST_JOBS = 100_000  # the newest with measured energy
_PROGRESS_LABEL = "Fitting the power model"


class CalibrationAnalysis(AnalysisType[CalibrationSettings, CalibrationTraces, CalibrationInputs, CalibrationResult]):
    """`[calibration]` and `joulery calibrate`."""

    config_type = CalibrationSettings
    title = "Calibration"
    output_files = (FIT_FILE, CALIBRATION_FILE)
    model_file_name = CALIBRATION_FILE
    measures = {"error": Measure("Error against the meter", format_percent, lambda _: (0.01, "%"))}
    flow_name = "calibrate_power"

    read_traces = staticmethod(read_traces)
    load_inputs = staticmethod(load_inputs)
    build_section = staticmethod(build_section)

    def run_analysis(self, inputs: CalibrationInputs, context: Context) -> CalibrationResult:
        """Fit and test the model, and compare the previous run's with the meter."""
        progress.report_progress(_PROGRESS_LABEL)
        readings, jobs = inputs.readings, inputs.jobs
        training_model = _fit_model(
            inputs, slice(inputs.first_index, inputs.test_index), "earlier half of the readings"
        )
        progress.report_progress(_PROGRESS_LABEL, 0.4)
        calibration = _build_calibration(inputs, training_model)
        evaluation = evaluate_model(training_model, jobs, readings).table
        fit = pd.DataFrame(
            {
                "time_s": readings.start_s.astype(np.int64) if (readings.start_s % 1 == 0).all() else readings.start_s,
                "measured_w": readings.watts,
                "predicted_w": evaluation["model_w"].to_numpy().round(3),
                "upper_w": evaluation["upper_w"].to_numpy().round(3),
                "is_test": np.arange(len(evaluation)) >= inputs.test_index,
            }
        )
        is_gap, model = evaluation["is_gap"].to_numpy(), calibration.model
        log_times = readings.shift_times(-training_model.clock_offset_s)
        is_outside = is_gap & ((log_times.start_s < jobs["start_s"].min()) | (log_times.end_s > jobs["end_s"].max()))
        is_dropout = is_gap & ~is_outside
        drift = check_drift(inputs, context.saved_model_path)
        metrics = CalibrationMetrics(
            **calibration.model_dump(exclude={"format", "end_s", "model"}),
            **model.model_dump(include={"base_w", "idle_w", "busy_w", "clock_offset_s"}),
            clock_offset_source="estimated" if inputs.settings.clock_offset is None else "given",
            jobs=len(jobs),
            readings=len(fit),
            dropouts=int(is_dropout.sum()),
            gap_s=(readings.start_s[1:] - readings.end_s[:-1]).clip(0).sum()
            + (readings.end_s - readings.start_s)[is_dropout].sum(),
            unidentified=list(model.notes),
            drifted=drift.drifted,
            job_power=_score_job_power(jobs, context.seed),
        )
        progress.report_progress(_PROGRESS_LABEL, 1)
        notes, warnings = [*inputs.notes], [*inputs.warnings]
        if is_outside.any():
            notes.append(f"Readings outside the log's time span were neither fitted nor scored: {is_outside.sum():,}.")
        if drift.message:
            (warnings if drift.drifted else notes).append(drift.message)
        return CalibrationResult(
            metrics=metrics,
            tables={FIT_FILE: fit},
            model=calibration.serialize_json(),
            notes=notes,
            warnings=warnings,
            calibration=calibration,
            chart_periods=average_periods(fit, is_gap),
            first_reading=inputs.clock.format_times(readings.start_s[0]).item(),
        )


def _fit_model(inputs: CalibrationInputs, rows: slice, description: str) -> SitePowerModel:
    settings = inputs.settings
    with wrap_input_errors(settings.meter, problem=f"the {description} cannot be fitted"):
        return fit_site_power(
            inputs.jobs,
            inputs.readings.select(rows),
            inputs.node_count,
            coverage=settings.coverage,
            clock_offset_s=settings.clock_offset,
        )


def _build_calibration(inputs: CalibrationInputs, training_model: SitePowerModel) -> Calibration:
    """Score `training_model` on the test half, and refit on every reading."""
    test_readings = inputs.readings.select(slice(inputs.test_index, None))
    if not (test_readings.watts > 0).any():
        raise InputError(
            "the later half of the readings is all 0 W, so the model cannot be tested. Remove those rows.",
            file=inputs.settings.meter,
        )
    with wrap_input_errors(inputs.settings.meter, problem="the later half of the readings cannot be scored"):
        test = evaluate_model(training_model, inputs.jobs, test_readings)
        at_submission = evaluate_model(training_model, inputs.jobs, test_readings, at_submission=True)
    return Calibration(
        nodes=inputs.node_count,
        error=test.mean_absolute_error,
        submission_error=at_submission.mean_absolute_error,
        bias=test.energy_error,
        exceedance=test.exceedance_rate,
        submission_exceedance=at_submission.exceedance_rate,
        headroom=test.mean_headroom,
        end_s=test_readings.end_s[test_readings.watts > 0][-1],
        model=_fit_model(inputs, slice(inputs.first_index, None), "readings"),
    )


def _score_job_power(jobs: pd.DataFrame, seed: int) -> JobPowerMetrics | None:
    measured = jobs[jobs["node_w"] > 0].tail(_MAX_BACKTEST_JOBS)
    if measured.empty:
        return None
    from forecast.job_power import score_job_power  # imports scikit-learn

    score = score_job_power(measured, seed)
    return JobPowerMetrics(**score._asdict()) if score else None
