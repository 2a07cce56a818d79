"""Reads a job log in any format, and accounts for every row of it."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pydantic import Field

from flows.errors import InputError
from flows.formatting import format_count, format_duration
from flows.ingest.files import get_format_suffix, read_bytes, read_prefix
from flows.ingest.formats.swf import is_swf, read_swf
from flows.ingest.job_rows import (
    JOB_COLUMNS,
    MAX_NODE_W,
    MAX_SPAN_S,
    EmptyExportError,
    JobRows,
    check_job_count,
    compute_eligible_times_s,
    is_unfinished,
    split_lines,
)
from flows.ingest.slurm.arrays import expand_pending_arrays
from flows.ingest.slurm.columns import COLUMNS
from flows.ingest.slurm.json_export import is_json_object, parse_slurm_json
from flows.ingest.slurm.merging import merge_exports
from flows.ingest.slurm.sacct import read_sacct, select_jobs
from flows.ingest.slurm.sacct_layout import is_squeue_columns, parse_sacct_layout
from flows.ingest.slurm.shared_nodes import SharingOptions, assign_node_shares
from flows.ingest.slurm.squeue_layout import parse_squeue_layout
from flows.ingest.slurm.unfinished_jobs import advance_unfinished_jobs
from flows.ingest.tables.containers import read_table
from flows.ingest.tables.option_check import check_file_options
from flows.ingest.tables.times import TimeBase, TimeFormat
from flows.records import Frame
from flows.settings import PositiveDuration
from simcore.batch.limits import MAX_NODES

_QUEUE_DTYPES = dict.fromkeys(("job", "name", "user", "partition"), "str") | {"nodes": "int64"}
_QUEUE_DTYPES |= dict.fromkeys(("submit_s", "start_s", "limit_s", "node_w"), "float64") | {"is_limit_assumed": "bool"}
_RESOURCE_COLUMNS = ("cores", "gpus", "node_share", "attributed_share")
_QUEUE_DTYPES |= dict.fromkeys(_RESOURCE_COLUMNS, "float64")
QUEUE_COLUMNS = tuple(_QUEUE_DTYPES)
_HEAD_LINES = 500


class LogFormat(TimeFormat):
    """Options that resolve ambiguities in a job log."""

    cores_per_node: int | None = Field(default=None, ge=1, le=MAX_NODES)  # also converts SWF's processors to nodes
    gpus_per_node: int | None = Field(default=None, ge=1, le=1024)
    shared_nodes: bool | None = None  # None detects it for each partition
    default_limit: PositiveDuration | None = Field(default=None, le=MAX_SPAN_S)  # for jobs with no time limit


@dataclass(frozen=True)
class JobLog:
    """The jobs of a log, and its dropped rows.

    Attributes:
        jobs: The jobs in submission order, with the first at time 0. It may be empty.
            A running job is among them, with its runtime so far, unless that is 0. submit_s is when a job became
            eligible. The columns are `JOB_COLUMNS`; is_limit_assumed; the recorded start_s; total cores and gpus;
            utilization, from 0 to 1; node_share, the fraction of each of its nodes that it holds; attributed_share, the
            fraction of its nodes' time whose energy is in energy_j; and node_w, the mean power of a whole node in that
            time. Unknown numbers are NaN, but both shares default to 1.
        queue: The jobs that are running or pending at `end_s`, with `QUEUE_COLUMNS`. start_s is NaN for a pending job.
            submit_s is when it is eligible, which is infinite if it is held or has an unmet dependency, and may be
            negative. A running job's start_s + limit_s is its latest end, which is after `end_s`; if is_limit_assumed,
            Slurm does not enforce that end.
        end_s: The latest time that the log shows, from time 0.
        dropped_rows: The columns job and reason for each dropped row.
        row_count: The number of rows in the files, where a pending array is one.
        origin_s: Time 0 in the log's time base.
        zone: The time zone that the log declares, if any.
        nodes: The machine's node count that the log declares, if any.
        limits: A summary of missing and exceeded time limits.
    """

    jobs: Frame
    queue: Frame
    end_s: float
    dropped_rows: Frame
    row_count: int
    origin_s: float
    clock: TimeBase
    zone: str | None
    nodes: int | None
    limits: dict[str, Any]
    notes: list[str]
    warnings: list[str]

    @property
    def pending_jobs(self) -> pd.DataFrame:
        """The rows of `queue` that have not started and have a submission time, in order of submission."""
        is_pending = self.queue["start_s"].isna() & np.isfinite(self.queue["submit_s"])
        return self.queue[is_pending].sort_values("submit_s", kind="stable")

    @property
    def time_of_day_s(self) -> float:
        """The local time of day at time 0. A log without dates starts at midnight."""
        return (self.origin_s + (self.clock.offset_s or 0)) % 86400 if self.clock.is_dated else 0.0


@check_file_options
def read_job_log(
    path: Path,
    format_options: LogFormat | None = None,
    nodes: int | None = None,
    queue_path: Path | None = None,
) -> JobLog:
    """Read a job log in SWF, as the text or JSON output of sacct or squeue, or as a table.

    Args:
        path: The log.
        format_options: Options for ambiguous times and numbers, and for missing time limits.
        nodes: The machine's node count, which determines whether an SWF log's processors are nodes or cores.
        queue_path: A second file in any of these formats, with the running and pending jobs. It may list none.

    Raises:
        InputError: A file is invalid, the time bases of the two are incompatible, they span more than 30 years, or
            no job has run or is pending.
    """
    format_options = format_options or LogFormat()
    rows = merge_exports(_read_exports([path, queue_path] if queue_path else [path], format_options, nodes))
    frame = rows.frame
    now_s = float(frame["export_s"].max())
    queue = advance_unfinished_jobs(rows, now_s, format_options.default_limit)
    dropped_rows = _drop_unusable_rows(rows)
    assign_node_shares(
        rows, SharingOptions(format_options.cores_per_node, format_options.gpus_per_node, format_options.shared_nodes)
    )
    is_job = ~rows.is_dropped & (frame["runtime_s"] > 0)
    if not is_job.any() and queue.empty:
        reason = dropped_rows["reason"].mode()[0]
        raise InputError(f"No row is a job that ran; most common reason: {reason}. Export it again.", file=path)
    check_job_count(path, len(frame) - len(dropped_rows))
    frame["submit_s"] = compute_eligible_times_s(frame)
    _check_span(path, frame, ~rows.is_dropped, now_s)
    frame["nodes"] = frame["nodes"].fillna(0).clip(0, 2**31).astype(np.int64)
    frame["node_w"] = _compute_node_power_w(frame, is_job, rows.notes)
    columns = [*JOB_COLUMNS, "node_w", "start_s", "utilization", *_RESOURCE_COLUMNS]
    jobs = frame.loc[is_job, columns].sort_values("submit_s", kind="stable", ignore_index=True)
    queue = frame.loc[queue.index].assign(is_limit_assumed=queue["is_limit_assumed"])
    origin_s = float(jobs["submit_s"][0] if len(jobs) else min(queue["submit_s"].min(), now_s))
    jobs[["submit_s", "start_s"]] -= origin_s
    if repeated_count := int(jobs["job"].duplicated().sum()):
        rows.notes.append(
            f"{format_count(repeated_count, 'job')} repeat an id, as after a requeue, and run on their own."
        )
    limits = _fill_limits(jobs, format_options.default_limit, rows)
    return JobLog(
        jobs=jobs,
        queue=_build_queue(queue, origin_s),
        end_s=now_s - origin_s,
        dropped_rows=dropped_rows,
        row_count=rows.row_count,
        origin_s=origin_s,
        clock=rows.clock,
        zone=rows.zone,
        nodes=rows.nodes,
        limits=limits,
        notes=rows.notes,
        warnings=rows.warnings,
    )


def _read_exports(paths: list[Path], format_options: LogFormat, nodes: int | None) -> list[tuple[Path, JobRows]]:
    """Read the files that list any jobs. At least one must."""
    exports = []
    for path in paths:
        with suppress(EmptyExportError):
            exports.append((path, expand_pending_arrays(path, _read_rows(path, format_options, nodes))))
    if not exports:
        raise EmptyExportError(paths[0])
    return exports


def _read_rows(path: Path, format_options: LogFormat, nodes: int | None) -> JobRows:
    table = None
    if get_format_suffix(path) not in (".parquet", ".pq", ".jsonl", ".ndjson", ".xlsx", ".xls", ".ods"):
        if is_json_object(read_prefix(path)):
            table, is_squeue = parse_slurm_json(path, read_bytes(path))
            return read_sacct(select_jobs(table), format_options, is_squeue)
        lines = split_lines(path, read_bytes(path))
        head = lines[:_HEAD_LINES].to_pylist()
        if get_format_suffix(path) == ".swf" or is_swf(head):
            return read_swf(path, lines, nodes, format_options.cores_per_node)
        table = parse_sacct_layout(path, lines, head) or parse_squeue_layout(path, lines, head)
    table = select_jobs(table) if table else read_table(path, COLUMNS, format_options)
    return read_sacct(table, format_options, is_squeue_columns(table.columns))


def _drop_unusable_rows(rows: JobRows) -> pd.DataFrame:
    """Drop the finished jobs that cannot be simulated, and return the job and reason of every dropped row."""
    frame = rows.frame
    is_finished = ~is_unfinished(frame["state"])
    rows.drop_rows(is_finished & frame["submit_s"].isna(), "it has no submission time")
    rows.drop_rows(is_finished & ~(frame["runtime_s"] > 0), "it has no runtime")
    rows.drop_rows(is_finished & ~(frame["nodes"] > 0), "it has no nodes")
    rows.drop_rows(is_finished & (frame["runtime_s"] > MAX_SPAN_S), "its runtime is decades long")
    is_dropped = rows.is_dropped
    return pd.DataFrame({"job": frame["job"][is_dropped], "reason": rows.drop_reasons[is_dropped]})


def _check_span(path: Path, frame: pd.DataFrame, is_kept: NDArray[np.bool_], now_s: float) -> None:
    submit_s = frame["submit_s"][is_kept]
    if (span_s := now_s - submit_s.min()) > MAX_SPAN_S:
        last_index = frame["latest_s"].fillna(-np.inf).idxmax()
        first, last = (str(frame["job"][index])[:60] for index in (submit_s.idxmin(), last_index))
        raise InputError(
            f"The log spans {span_s / 86400:,.1f} days from the submission of job {first} to the last time of job "
            f"{last}; the limit is 30 years ({MAX_SPAN_S / 86400:,.1f} days). Check their times.",
            file=path,
        )


def _build_queue(queue: pd.DataFrame, origin_s: float) -> pd.DataFrame:
    """Return `QUEUE_COLUMNS` from time 0: the running jobs in order of start, then the pending ones by eligibility."""
    submit_s = queue["submit_s"] - origin_s
    queue = queue.assign(submit_s=submit_s.mask(submit_s > 2 * MAX_SPAN_S, np.inf), start_s=queue["start_s"] - origin_s)
    queue = queue[list(QUEUE_COLUMNS)].astype(_QUEUE_DTYPES)
    return queue.sort_values(["start_s", "submit_s"], kind="stable", ignore_index=True)


def _compute_node_power_w(frame: pd.DataFrame, is_job: pd.Series, notes: list[str]) -> pd.Series:
    node_w = (frame["energy_j"] / frame["runtime_s"] / frame["nodes"] / frame["attributed_share"]).where(is_job)
    if implausible_count := int((node_w > MAX_NODE_W).sum()):
        notes.append(f"The energy of {format_count(implausible_count, 'job')} is over 100 kW a node, and was not used.")
    return node_w.where((node_w > 0) & (node_w <= MAX_NODE_W))


def _fill_limits(jobs: pd.DataFrame, default_s: float | None, rows: JobRows) -> dict[str, object]:
    """Fill missing time limits with one value per partition, which leaks no individual runtime to a policy."""
    missing = ~((jobs["limit_s"] > 0) & (jobs["limit_s"] <= MAX_SPAN_S))
    jobs["is_limit_assumed"] = missing
    fallback = None
    if missing.any():
        longest_s = jobs["runtime_s"][missing].groupby(jobs["partition"][missing], observed=True).transform("max")
        jobs.loc[missing, "limit_s"] = default_s or (longest_s // 3600 + 1) * 3600
        fallback = format_duration(jobs["limit_s"][missing].max())
        if default_s is None:
            fallback = f"the longest runtime of such jobs in each partition, rounded up to an hour (at most {fallback})"
        message = f"{format_count(int(missing.sum()), 'job')} had no time limit; {fallback} stood in for it."
        (rows.warnings if missing.mean() > 0.5 else rows.notes).append(message + " default_limit changes that.")
    if overrun_count := int((jobs["runtime_s"] >= jobs["limit_s"]).sum()):
        rows.notes.append(
            f"{format_count(overrun_count, 'job')} reached their time limit, which was raised to cover them."
        )
    return {"missing": int(missing.sum()), "stand_in": fallback, "raised": overrun_count}
