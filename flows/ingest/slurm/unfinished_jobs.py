"""Advances running and pending jobs to now, and bounds how long each can still run."""

import numpy as np
import pandas as pd

from flows.formatting import format_count, format_duration
from flows.ingest.job_rows import MAX_SPAN_S, JobRows, JobState, is_unfinished

_MIN_ASSUMED_LIMIT_S = 86400.0
_OVERRUN_S = 300.0  # Slurm kills a job within this time of its limit, unless the limit is not enforced
_MAX_EXPORT_GAP_S = 300.0


def advance_unfinished_jobs(rows: JobRows, now_s: float, default_limit_s: float | None) -> pd.DataFrame:
    """Return the jobs that are running or pending at `now_s`, and update their rows in `rows`.

    A running job's start_s + limit_s is its latest end, which is after `now_s`. The result also has the column
    is_limit_assumed.
    """
    frame = rows.frame
    jobs = frame[is_unfinished(frame["state"]) & ~rows.is_dropped].copy()
    is_running = jobs["state"] == JobState.RUNNING
    elapsed_s = jobs["runtime_s"].where(jobs["runtime_s"] <= MAX_SPAN_S)
    elapsed_s = elapsed_s.fillna(jobs["export_s"] - jobs["start_s"] - jobs["suspended_s"]).fillna(0).clip(lower=0)
    jobs["start_s"] = jobs["start_s"].fillna(jobs["export_s"] - elapsed_s).where(is_running)
    jobs["submit_s"] = jobs["submit_s"].fillna(jobs["start_s"]).fillna(jobs["export_s"])
    # Time in suspension does not count towards the limit.
    suspended_s = (jobs["export_s"] - jobs["start_s"] - elapsed_s).clip(lower=0).fillna(0)
    jobs["limit_s"] = jobs["limit_s"].where((jobs["limit_s"] > 0) & (jobs["limit_s"] <= MAX_SPAN_S)) + suspended_s
    is_overdue = jobs["start_s"] + jobs["limit_s"] + _OVERRUN_S <= now_s
    has_ended = is_overdue & (jobs["start_s"] + jobs["limit_s"] + _OVERRUN_S > jobs["export_s"])
    jobs["runtime_s"] = (elapsed_s + (now_s - jobs["export_s"]).mask(has_ended, 0)).where(is_running)
    jobs["energy_j"] *= jobs["runtime_s"] / elapsed_s.where(elapsed_s > 0)
    jobs.loc[has_ended, "state"] = JobState.FINISHED
    jobs.loc[is_overdue & ~has_ended, "limit_s"] = np.nan
    jobs.loc[(jobs["start_s"] + jobs["limit_s"] <= now_s) & ~has_ended, "limit_s"] += _OVERRUN_S
    jobs["is_limit_assumed"] = jobs["limit_s"].isna()
    if jobs["is_limit_assumed"].any():
        _assume_limits(rows, jobs, now_s, default_limit_s)
    if unknown_count := int((~(jobs["nodes"] > 0)).sum()):
        jobs["nodes"] = jobs["nodes"].where(jobs["nodes"] > 0, 1)
        rows.warnings.append(
            f"{format_count(unknown_count, 'running or pending job')} had no node count, and got 1. Export NNodes."
        )
    if stale_count := int((is_running & ~has_ended & (jobs["export_s"] < now_s - _MAX_EXPORT_GAP_S)).sum()):
        rows.warnings.append(
            f"The newer file omits {format_count(stale_count, 'running job')} of the older one, which still count as "
            "running until their time limit. Export both files at the same time."
        )
    columns = ["state", "submit_s", "start_s", "runtime_s", "limit_s", "nodes", "energy_j"]
    frame.loc[jobs.index, columns] = jobs[columns]
    return jobs[~has_ended]


def _assume_limits(rows: JobRows, jobs: pd.DataFrame, now_s: float, default_limit_s: float | None) -> None:
    """Give each job with no usable limit the whole assumed limit from `now_s`, however long it has run."""
    durations_s = rows.frame[["limit_s", "runtime_s"]]
    longest_limit_s, longest_runtime_s = durations_s.where((durations_s > 0) & (durations_s <= MAX_SPAN_S)).max()
    remaining_s = default_limit_s or np.fmax.reduce([longest_limit_s, longest_runtime_s, _MIN_ASSUMED_LIMIT_S])
    pending_limit_s = default_limit_s or (remaining_s if np.isnan(longest_limit_s) else longest_limit_s)
    is_running = jobs["start_s"].notna()
    jobs["limit_s"] = jobs["limit_s"].fillna((now_s - jobs["start_s"] + remaining_s).where(is_running, pending_limit_s))
    for mask, noun, assumption in [
        (is_running, "running job", f"each may run for another {format_duration(remaining_s)}"),
        (~is_running, "pending job", f"each may run for {format_duration(pending_limit_s)}"),
    ]:
        if job_count := int((mask & jobs["is_limit_assumed"]).sum()):
            message = f"{format_count(job_count, noun)} had no time limit in force; {assumption}."
            rows.notes.append(f"{message} default_limit changes that.")
