"""Reads and validates a cap sweep."""

from dataclasses import astuple, dataclass

import numpy as np

from flows.analyses.caps.config import CapsSettings
from flows.errors import SettingError, format_option
from flows.formatting import format_count
from flows.ingest.formats.sweep import read_sweep
from flows.records import Record
from forecast.curves import Sweep
from simcore.arrays import Floats


class CapsTraces(Record):
    """The parsed sweep file. Each item of `sweeps` holds the fields of a `Sweep`, which is not serializable."""

    sweeps: list[tuple[str, Floats, Floats, Floats]]
    warnings: list[str]
    notes: list[str]


@dataclass(frozen=True)
class CapsInputs:
    """The sweep of each application, with the reader's messages."""

    settings: CapsSettings
    sweeps: list[Sweep]
    warnings: list[str]
    notes: list[str]


def read_traces(config: CapsSettings) -> CapsTraces:
    """Parse the sweep file."""
    sweeps, warnings, notes = read_sweep(config.sweep, config)
    return CapsTraces(sweeps=[astuple(sweep) for sweep in sweeps], warnings=warnings, notes=notes)


def load_inputs(config: CapsSettings, traces: CapsTraces) -> CapsInputs:
    """Compare the requested caps with the measured ranges.

    Raises:
        SettingError: If every cap in `at` is outside the measured range of every application.
    """
    sweeps = [Sweep(*fields) for fields in traces.sweeps]
    min_caps_w, max_caps_w = np.array([sweep.cap_w[[0, -1]] for sweep in sweeps]).T
    outside_counts = {cap_w: int(((cap_w < min_caps_w) | (cap_w > max_caps_w)).sum()) for cap_w in config.at}
    if outside_counts and min(outside_counts.values()) == len(sweeps):
        raise SettingError(
            f"every requested cap is outside the measured range of every application in {config.sweep.name}, and "
            f"curves are not extrapolated. Set {format_option('at')} "
            f"to caps from {min_caps_w.min():g} to {max_caps_w.max():g} W.",
            setting="at",
        )
    warnings = [
        f"{cap_w:g} W is outside the measured caps of {format_count(count, 'application')}; "
        "nothing is extrapolated there."
        for cap_w, count in outside_counts.items()
        if count
    ]
    return CapsInputs(config, sweeps, [*traces.warnings, *warnings], traces.notes)
