"""Reads task lifetimes from a Nextflow trace file, with formatted or raw (`trace.raw`) values."""

import re
from collections.abc import Collection

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from flows.ingest.formats.catalogue import read_names
from flows.ingest.tables import cells
from flows.ingest.tables.table import Table
from flows.ingest.tables.times import TimeFormat, Times
from simcore.arrays import Floats, Strings

_DISTINCTIVE_FIELDS = {"native_id", "realtime", "complete", "peak_rss"}
_UNITS_S = {"d": 86400, "h": 3600, "m": 60, "s": 1, "ms": 1e-3}
_DURATION = "^" + "".join(rf"(?:(?P<{unit}>\d+(?:\.\d+)?){unit} ?)?" for unit in _UNITS_S) + "$"
_TAG = re.compile(r" \(.*\)$")


def is_nextflow_trace(columns: Collection[str]) -> bool:
    """Return whether `columns` are the fields of a Nextflow trace."""
    fields = set(columns)
    return "task_id" in fields and bool(fields & {"name", "process"}) and bool(fields & _DISTINCTIVE_FIELDS)


def read_programs(table: Table) -> Strings:
    """Return each task's Nextflow process: the field `process`, or else `name` without its tag."""
    column = "process" if "process" in table.columns else "name"
    table.roles[column] = "program"
    codes, names = pd.factorize(read_names(table, column))
    return np.array([_TAG.sub("", name) for name in names], object)[codes]


def read_durations_s(table: Table, column: str) -> Floats:
    """Read durations like "1h 2m 3s", or raw milliseconds, as seconds. Missing values are NaN."""
    if all(re.fullmatch(r"-|\d*", str(cell or "").strip()) for cell in table.head[column].to_pylist()):
        durations_ms = table.read_numbers(column, allow_missing=True)
        table.readings[column] = "numbers, in ms"
        return durations_ms / 1000
    text = cells.nullify_missing(pa.array(table.read_text(column), pa.string()))
    matches = pc.extract_regex(text, _DURATION)
    is_missing, is_unmatched = (pc.is_null(array).to_numpy(zero_copy_only=False) for array in (text, matches))
    table.raise_if_invalid(is_unmatched & ~is_missing, column, "is not a duration like 1m 30s. Correct it")
    table.readings[column] = "lengths of time"
    durations_s = np.nan_to_num(cells.parse_numeric_groups(matches)).T @ np.array([*_UNITS_S.values()])
    return np.where(is_missing, np.nan, durations_s)


def derive_lifetimes(table: Table, format_options: TimeFormat) -> tuple[str, Times, Floats] | None:
    """Return the time column, the starts and the ends in seconds for a trace without `start`, as the default one is.

    `duration` runs from submission to completion and includes the queue wait; `realtime` is the execution time.
    Return None if the fields do not determine the lifetimes.
    """
    fields = set(table.columns)
    if "realtime" not in fields or not ("complete" in fields or {"submit", "duration"} <= fields):
        return None
    column = "complete" if "complete" in fields else "submit"
    end_s, clock = table.read_times(column, format_options, allow_missing=True)
    if column == "submit":
        end_s = end_s + read_durations_s(table, "duration")
    table.add_note("each task was taken to run for its 'realtime' until its completion")
    return column, Times(end_s - read_durations_s(table, "realtime"), clock), end_s
