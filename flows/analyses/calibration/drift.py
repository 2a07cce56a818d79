"""Tests the previous run's calibration on the newest readings."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from flows.analyses.calibration.inputs import MIN_READINGS, CalibrationInputs
from flows.calibration_file import read_calibration
from flows.errors import InputError
from flows.formatting import format_percent
from forecast.site_power import detect_drift

_MIN_WINDOW_S = 86400.0  # frequent runs add too few readings to tell drift from noise


class DriftCheck(NamedTuple):
    """Whether the model has drifted (None if it was not tested), and the message for the report, if any."""

    drifted: bool | None
    message: str = ""


def check_drift(inputs: CalibrationInputs, previous_path: Path | None) -> DriftCheck:
    """Test the calibration at `previous_path` on the test half's readings since then, and at least its last day."""
    if not (previous_path and previous_path.is_file()):
        return DriftCheck(None)
    try:
        previous = read_calibration(previous_path)
    except InputError:
        return DriftCheck(None, f"The previous {previous_path.name} is unreadable, so drift was not tested.")
    if previous.nodes != inputs.node_count:
        return DriftCheck(True, f"Drift: nodes has changed from {previous.nodes:,} to {inputs.node_count:,}.")
    readings = inputs.readings
    log_end_s = inputs.jobs["end_s"].max() + previous.model.clock_offset_s
    usable = np.flatnonzero((readings.watts > 0) & (readings.end_s <= log_end_s))
    if len(usable := usable[usable >= inputs.test_index]) == 0:
        return DriftCheck(True, "Drift: at the previous clock offset, no test reading overlaps the log.")
    since_s = min(previous.end_s, readings.end_s[usable[-1]] - _MIN_WINDOW_S)
    usable = usable[-max(MIN_READINGS, int((readings.start_s[usable] >= since_s).sum())) :]
    try:
        drift = detect_drift(previous.model, inputs.jobs, readings.select(slice(usable[0], usable[-1] + 1)))
    except ValueError as problem:
        return DriftCheck(None, f"Drift was not tested: {problem}.")
    if drift.drifted:
        return DriftCheck(True, f"Drift from the previous calibration. {drift.reason}")
    error = format_percent(drift.evaluation.mean_absolute_error)
    return DriftCheck(False, f"No drift: the previous calibration's error on the newest readings is {error}.")
