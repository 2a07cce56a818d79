"""Reads the job log and the meter, puts them on one time base, and splits the readings."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from flows.analyses.calibration.config import CalibrationSettings
from flows.calibration_file import build_model_jobs
from flows.errors import InputError, SettingError, format_setting
from flows.formatting import format_count
from flows.ingest.formats.job_log import JobLog, read_job_log
from flows.ingest.formats.meter import MeterData, read_meter
from flows.ingest.tables.times import TimeBase
from flows.records import Record
from forecast.site_power import MeterReadings

MIN_READINGS = 48
_MIN_HALF_FRACTION = 0.25  # of the readings within the log's span
_MAX_LEAD_IN_S = 3600.0  # from the log's first start to its first end


class CalibrationTraces(Record):
    """The parsed job log and meter."""

    log: JobLog
    meter_data: MeterData


@dataclass(frozen=True)
class CalibrationInputs:
    """The validated inputs.

    Attributes:
        jobs: The jobs, with times in the log's own time base.
        readings: Every reading, with the dropouts.
        clock: The time base of `readings`.
        first_index: The index of the first reading that is fitted.
        test_index: The index of the first reading of the test half.
    """

    settings: CalibrationSettings
    node_count: int
    jobs: pd.DataFrame
    readings: MeterReadings
    clock: TimeBase
    first_index: int
    test_index: int
    notes: list[str]
    warnings: list[str]


def read_traces(config: CalibrationSettings) -> CalibrationTraces:
    """Parse the job log and the meter."""
    return CalibrationTraces(log=read_job_log(config.jobs, config, config.nodes), meter_data=read_meter(config))


def load_inputs(config: CalibrationSettings, traces: CalibrationTraces) -> CalibrationInputs:
    """Align the log with the meter.

    Raises:
        InputError: If the node count is missing or too small, only one file has dates, or the files barely overlap.
    """
    log, meter = traces.log, traces.meter_data.meter
    node_count, jobs = _resolve_node_count(config, log), build_model_jobs(log)
    notes = [*log.notes, *traces.meter_data.notes]
    warnings = [*log.warnings, *_check_time_bases(config, traces)]
    # Time limits are not an input of the site's model.
    notes, warnings = ([text for text in texts if "time limit" not in text] for texts in (notes, warnings))
    if unstarted_count := int(log.jobs["start_s"].isna().sum()):
        notes.append(
            f"{format_count(unstarted_count, 'job')} had no recorded start, so the submission was taken as the start. "
            "If jobs waited in the queue, export the log with its start times."
        )
    covered, test_index = _find_covered_readings(config, traces, jobs), len(meter.watts) // 2
    if first_index := _find_first_complete_reading(config, traces, jobs, covered):
        covered = covered[covered >= first_index]
        notes.append(
            f"Readings before the log's first job end were not fitted: {first_index:,}. An export such as `sacct -S` "
            "omits the jobs that ended earlier."
        )
    if not _MIN_HALF_FRACTION <= (covered < test_index).mean() <= 1 - _MIN_HALF_FRACTION:
        test_index = int(covered[len(covered) // 2])
        notes.append("The test half is the later half of the readings within the time span of the log.")
    readings = MeterReadings(meter.start_s, meter.end_s, meter.watts)
    clock = traces.meter_data.clock
    return CalibrationInputs(config, node_count, jobs, readings, clock, first_index, test_index, notes, warnings)


def _resolve_node_count(config: CalibrationSettings, log: JobLog) -> int:
    if log.jobs.empty:
        raise InputError("no job has run, so there is nothing to fit. Export the finished jobs.", file=config.jobs)
    if not (node_count := config.nodes or log.nodes):
        raise SettingError(
            f"{format_setting('nodes')} is missing, and {config.jobs.name} does not give the node count. Add it."
        )
    if (max_nodes := int(log.jobs["nodes"].max())) > node_count:
        raise SettingError(
            f"it is {node_count:,}, but a job in {config.jobs.name} has {max_nodes:,} nodes. Give the number of nodes "
            "behind the meter.",
            setting="nodes",
        )
    return node_count


def _check_time_bases(config: CalibrationSettings, traces: CalibrationTraces) -> list[str]:
    """Raise `InputError` if exactly one file has dates. Return a warning if exactly one has a time zone."""
    log_clock, meter_clock = traces.log.clock, traces.meter_data.clock
    if log_clock.is_dated != meter_clock.is_dated:
        dated, undated = (config.jobs, config.meter) if log_clock.is_dated else (config.meter, config.jobs)
        raise InputError(
            f"its times are elapsed, and those of {dated.name} are dates. Give both files dates, or both elapsed "
            "times from the same origin.",
            file=undated,
        )
    if not log_clock.is_dated or (log_clock.offset_s is None) == (meter_clock.offset_s is None):
        return []
    path = config.jobs if log_clock.offset_s is None else config.meter
    return [
        f"The times in {path.name} have no zone, and were read as UTC. "
        f"If they are local, set {format_setting('time_zone')}."
    ]


def _find_covered_readings(
    config: CalibrationSettings, traces: CalibrationTraces, jobs: pd.DataFrame
) -> NDArray[np.intp]:
    """Return the indices of the readings within the log's time span. Outside it, the jobs that ran are unknown."""
    meter, offset_s = traces.meter_data.meter, config.clock_offset or 0.0
    if len(meter.watts) < MIN_READINGS:
        problem = f"it has {len(meter.watts)} readings, and a fit and its test need {MIN_READINGS}. Give a longer log."
        raise InputError(problem, file=config.meter)
    first_s, last_s = jobs["start_s"].min(), jobs["end_s"].max()
    covered = np.flatnonzero((meter.end_s > first_s + offset_s) & (meter.start_s < last_s + offset_s))
    if (count := len(covered)) < MIN_READINGS:
        meter_span = " to ".join(map(str, traces.meter_data.clock.format_times([meter.start_s[0], meter.end_s[-1]])))
        log_span = " to ".join(map(str, traces.log.clock.format_times([first_s, last_s])))
        raise InputError(
            f"{count} of its readings overlap the jobs, and {MIN_READINGS} are needed. The readings span {meter_span}, "
            f"and {config.jobs.name} spans {log_span}. Check the files, {format_setting('time_zone')} and "
            f"{format_setting('clock_offset')}.",
            file=config.meter,
        )
    return covered


def _find_first_complete_reading(
    config: CalibrationSettings, traces: CalibrationTraces, jobs: pd.DataFrame, covered: NDArray[np.intp]
) -> int:
    """Return the index of the first reading after the earliest job end, from which an export lists every job.

    It is 0 if the `covered` readings before that span at most `_MAX_LEAD_IN_S`, or under `MIN_READINGS` follow.
    """
    start_s = traces.meter_data.meter.start_s[covered] - (config.clock_offset or 0.0)
    first_end_s = jobs["end_s"].min()
    complete = covered[start_s >= first_end_s]
    return int(complete[0]) if first_end_s - start_s[0] > _MAX_LEAD_IN_S and len(complete) >= MIN_READINGS else 0
