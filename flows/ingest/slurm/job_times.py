"""Reads when jobs became eligible, started and ended, and separates recorded times from Slurm's estimates."""

from datetime import datetime
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd

from flows.formatting import format_count
from flows.ingest.job_rows import JobState, is_pending, is_unfinished
from flows.ingest.slurm.local_times import EVENT_COLUMNS, localize_times_s, resolve_occurrences
from flows.ingest.slurm.states import ARRAY_LIMIT_REASON, BEGIN_TIME_REASON, HELD_REASON
from flows.ingest.tables.table import Table
from flows.ingest.tables.times import TimeBase, TimeFormat, Times, is_utc_header
from simcore.arrays import Bools

_MIN_EPOCH_S = 3e8  # a dated table writes an unset time as 0 or as a date in 1970
_MAX_EPOCH_S = 2**32 - 86400  # or as the largest 32-bit time, in any zone


def read_naive_times(table: Table, column: str, format_options: TimeFormat) -> Times:
    """Read a column of times without applying time_zone, which `localize_job_times` does for all columns together."""
    options, table.options = table.options, table.options.model_copy(update={"time_zone": None})
    try:
        return table.read_times(column, format_options.model_copy(update={"time_zone": None}), allow_missing=True)
    finally:
        table.options = options


def read_event_times(table: Table, column: str | None, format_options: TimeFormat, submit: Times) -> Times:
    """Read a column of times that follow `submit`, with NaN where unset or in another time base."""
    unset = Times(np.full(len(submit.seconds), np.nan), TimeBase())
    if column is None:
        return unset
    seconds, clock = read_naive_times(table, column, format_options)
    if not submit.clock.is_dated:
        return unset if clock.is_dated else Times(seconds, clock)
    seconds = np.where((seconds > min(_MIN_EPOCH_S, np.fmin.reduce(submit.seconds) - 1)), seconds, np.nan)
    seconds[(seconds > _MAX_EPOCH_S) & (submit.seconds < _MAX_EPOCH_S)] = np.nan
    return Times(seconds, clock)


def localize_job_times(
    table: Table,
    frame: pd.DataFrame,
    sources: list[tuple[str | None, TimeBase]],
    is_job: Bools,
    format_options: TimeFormat,
    warnings: list[str],
) -> TimeBase:
    """Convert the naive times in `frame` from time_zone to epoch seconds, and return the log's time base.

    Args:
        table: The source of `frame`.
        frame: `EVENT_COLUMNS`, runtime_s and suspended_s.
        sources: The header and the time base of each of `EVENT_COLUMNS`.
        is_job: The mask of the rows that are not steps.
        format_options: The time_zone, unless the file has its own.
        warnings: The list to which warnings are appended.
    """
    zone, (submit_column, clock) = table.options.time_zone or format_options.time_zone, sources[0]
    duration_s = (frame["runtime_s"] + frame["suspended_s"]).to_numpy()
    if not clock.is_dated or frame["submit_s"].isna().all():
        return clock
    if zone is None:
        if clock.offset_s is None and (abs(frame["end_s"] - frame["start_s"] - duration_s) == 3600).any():
            warnings.append(
                f"{table.path.name}: a job's start and end differ from its runtime by 1 h, as across a DST transition. "
                "Set time_zone to the zone of the export."
            )
        return clock
    if zone != "UTC":
        bounds_s = np.stack([np.tile(frame[name].to_numpy(), (2, 1)) for name in EVENT_COLUMNS])
        for bounds, (column, source_clock) in zip(bounds_s, sources, strict=True):
            if column and source_clock.offset_s is None and not is_utc_header(column):
                naive_s = bounds[0].copy()
                bounds[:] = localize_times_s(naive_s, zone)
                # Slurm's estimates are also converted from epoch times, so no export has a nonexistent time.
                problem = f"is nonexistent at a DST transition in {zone}. Set time_zone to the zone of the export"
                table.raise_if_invalid(np.isnan(bounds[0]) & ~np.isnan(naive_s), column, problem, "time_zone")
        times_s, is_ambiguous = resolve_occurrences(bounds_s, duration_s, is_job)
        frame[list(EVENT_COLUMNS)] = times_s.T
        if is_ambiguous.any():
            warnings.append(
                f"{table.path.name}: {format_count(int(is_ambiguous.sum()), 'job')} had a time in the repeated hour of "
                f"a DST transition in {zone}, and got its first occurrence. Export with TZ=UTC for exact times."
            )
    submit_zone = ZoneInfo("UTC" if is_utc_header(str(submit_column)) else zone)
    offset = datetime.fromtimestamp(frame["submit_s"].min(), submit_zone).utcoffset()
    return TimeBase(True, offset.total_seconds() if offset else 0.0)


def resolve_estimates(frame: pd.DataFrame, reasons: pd.Series, has_eligible: bool, is_squeue: bool) -> None:
    """Set the eligible time of pending jobs in `frame`, and clear the estimated starts and ends.

    Args:
        frame: The columns of `JobRows.frame`.
        reasons: Why each job is pending.
        has_eligible: Whether the export has eligible times, so that a missing one means not eligible.
        is_squeue: Whether `reasons` are current. Accounting keeps a reason after it has ceased to apply.
    """
    pending = frame[is_pending(frame["state"])]
    reasons, eligible_s = reasons[pending.index], pending["eligible_s"]
    eligible_s = eligible_s.fillna(pending["start_s"].where(reasons.str.match(BEGIN_TIME_REASON)))
    is_held = pending["state"] == JobState.HELD
    if is_squeue or not has_eligible:
        is_held |= reasons.str.match(HELD_REASON)
    if has_eligible:
        is_held |= eligible_s.isna() & ~reasons.str.match(ARRAY_LIMIT_REASON)
    frame.loc[pending.index, "eligible_s"] = eligible_s.mask(is_held, np.inf)
    frame.loc[pending.index, "state"] = JobState.PENDING
    frame.loc[pending.index, ["start_s", "runtime_s"]] = np.nan
    frame.loc[is_unfinished(frame["state"]), "end_s"] = np.nan
