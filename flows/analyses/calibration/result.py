"""The result of a calibration."""

from typing import Literal

from flows.calibration_file import Calibration
from flows.records import Frame, Record
from flows.sections import SectionResult

FIT_FILE = "fit.csv"


class JobPowerMetrics(Record):
    """The backtest of job power prediction. `forecast.job_power.JobPowerScore` documents the fields."""

    job_count: int
    error: float
    new_name_count: int
    new_name_error: float | None
    p90_coverage: float


class CalibrationMetrics(Record):
    """The summary. `Calibration` documents the errors, which are of the test half; the watts are of the refit.

    Attributes:
        dropouts: The readings that were taken as gaps.
        gap_s: The time between the first and the last reading that has no reading, or a dropout.
        unidentified: What the data cannot identify.
        drifted: Whether the previous run's calibration no longer matches the meter. None if there is none.
        job_power: None if the log has no measured energy.
    """

    error: float
    submission_error: float
    bias: float
    exceedance: float
    submission_exceedance: float
    headroom: float
    nodes: int
    base_w: float
    idle_w: float
    busy_w: float
    clock_offset_s: float
    clock_offset_source: Literal["estimated", "given"]
    jobs: int
    readings: int
    dropouts: int
    gap_s: float
    unidentified: list[str]
    drifted: bool | None
    job_power: JobPowerMetrics | None


class CalibrationResult(SectionResult):
    """A fitted model and its test.

    Attributes:
        calibration: The content of calibration.json, which `model` holds as bytes.
        chart_periods: The means of fit.csv's usable readings over equal periods, and the meter's peak in each.
        first_reading: The start of fit.csv's first row, as an ISO date or elapsed seconds.
    """

    metrics: CalibrationMetrics
    calibration: Calibration
    chart_periods: Frame
    first_reading: str | int | float
