"""The intermediate result of the job log readers: every row of the file, with a reason for each dropped row."""

from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike, NDArray

from flows.errors import InputError
from flows.ingest.tables.table import Table
from flows.ingest.tables.times import TimeBase

TRUNCATED_ROW_REASON = "the row is cut short"
MAX_ROWS = 16_000_000  # including job steps
MAX_SPAN_S = 30 * 365.25 * 86400  # from the first submission to now
MAX_NODE_W = 1e5  # a higher value indicates a counter wraparound
_INDEX_COLUMN = "row index"
JOB_COLUMNS = ("job", "submit_s", "runtime_s", "limit_s", "nodes", "energy_j", "name", "user", "partition")


class JobState(IntEnum):
    """The state of a job in one row, in the order in which a job passes through them."""

    HELD = 0  # pending and not eligible
    PENDING = 1
    RUNNING = 2  # holds nodes, also while suspended, configuring or completing
    CONTINUED = 3  # this run has ended by a requeue or a resize, and the job has another row
    FINISHED = 4


class EmptyExportError(InputError):
    """An export is well-formed and lists no jobs, as that of an empty queue does."""

    def __init__(self, path: Path) -> None:
        super().__init__("The export has no jobs. Check its filters, such as sacct's -S and -E.", file=path)


@dataclass
class JobRows:
    """The rows of a job log before filtering.

    Attributes:
        frame: `JOB_COLUMNS`; state, a `JobState`; the recorded eligible_s, start_s and end_s; suspended_s, a duration;
            raw_id, Slurm's number for the job if the file has both ids; has_id, whether job can identify it in
            another file; node_list, its host list; cores, gpus and utilization; are_cores_allocated, false for a
            request; is_node_energy, whether energy_j is that of its whole nodes. Unknown numbers are NaN, and unknown
            strings are empty.
        clock: The time base of the times.
        drop_reasons: The reason for each dropped row, and an empty string for the others.
        row_count: The number of rows in the file, where a pending array is one.
        zone: The time zone that the log declares, if any.
        nodes: The machine's node count that the log declares, if any.
        cores_per_node: The node size by which the reader converted processors to nodes, if it did.
    """

    frame: pd.DataFrame
    clock: TimeBase
    drop_reasons: NDArray[np.object_]
    row_count: int
    notes: list[str]
    warnings: list[str] = field(default_factory=list)
    zone: str | None = None
    nodes: int | None = None
    cores_per_node: int | None = None

    @classmethod
    def from_frame(cls, frame: pd.DataFrame, clock: TimeBase, **fields: Any) -> JobRows:
        """Build rows of which none is dropped. Without the optional columns, they are finished jobs."""
        defaults = {"state": int(JobState.FINISHED), "raw_id": "", "node_list": "", "has_id": False, "suspended_s": 0.0}
        defaults |= dict.fromkeys(("eligible_s", "start_s", "end_s", "cores", "gpus", "utilization"), np.nan)
        defaults |= dict.fromkeys(("are_cores_allocated", "is_node_energy"), False)
        frame = frame.assign(**{name: value for name, value in defaults.items() if name not in frame})
        return cls(frame, clock, np.full(len(frame), "", object), len(frame), **fields)

    @property
    def is_dropped(self) -> NDArray[np.bool_]:
        """The mask of the dropped rows."""
        return self.drop_reasons.astype(bool)

    def drop_rows(self, mask: ArrayLike, reason: str) -> None:
        """Mark the rows in `mask` as dropped. A row keeps its first reason."""
        indices = np.flatnonzero(np.asarray(mask))
        self.drop_reasons[indices[self.drop_reasons[indices] == ""]] = reason


def is_pending(states: Any) -> Any:
    """Mask the `states` of jobs that have not started."""
    return states <= JobState.PENDING


def is_unfinished(states: Any) -> Any:
    """Mask the `states` of pending and running jobs."""
    return states <= JobState.RUNNING


def compute_eligible_times_s(frame: pd.DataFrame) -> NDArray[np.float64]:
    """Return when each job became eligible: between its submission and its start, and by default at submission."""
    eligible_s = np.minimum(frame["eligible_s"].to_numpy(), frame["start_s"].fillna(np.inf).to_numpy())
    return np.maximum(np.where(np.isnan(eligible_s), -np.inf, eligible_s), frame["submit_s"].to_numpy())


def compute_latest_times_s(frame: pd.DataFrame) -> NDArray[np.float64]:
    """Return the latest past time that each row of `frame` shows, or NaN."""
    runtime_s, start_s, end_s = (frame[name].to_numpy() for name in ("runtime_s", "start_s", "end_s"))
    has_run = (runtime_s > 0) & (runtime_s <= MAX_SPAN_S)
    run_start_s = np.where(np.isnan(start_s) & has_run, compute_eligible_times_s(frame), start_s)
    run_end_s = run_start_s + np.where(has_run, runtime_s, 0) + frame["suspended_s"].to_numpy()
    # A job that was cancelled while pending may keep an estimated start.
    run_end_s[~has_run & ~np.isnan(end_s)] = np.nan
    return np.fmax(np.fmax(run_end_s, end_s), frame["submit_s"].to_numpy())


def select_job_rows(table: Table, job_indices: NDArray[np.int64]) -> NDArray[np.int64]:
    """Keep each row of `table` for which `where` selects the row at `job_indices`. Return the kept rows' indices."""
    jobs = table.data.take(job_indices).append_column(_INDEX_COLUMN, pa.array(np.arange(len(job_indices))))
    selection = table.derive_table(dict(zip(jobs.column_names, jobs.columns, strict=True)))
    selection.select_rows()
    indices: NDArray[np.int64] = selection.data[_INDEX_COLUMN].to_numpy()
    table.data, table.format_row_location = table.data.take(indices), selection.format_row_location
    table.head = table.data[: len(table.head)]
    table.roles.update(selection.roles)
    return indices


def split_lines(path: Path, data: bytes) -> Any:
    """Split `data` into an Arrow array of lines without trailing whitespace.

    Invalid UTF-8 is replaced, because old logs have comments and job names in other encodings.
    """
    if data.startswith((b"\xff\xfe", b"\xfe\xff")):
        raise InputError("The text is UTF-16, not UTF-8. Save the file as UTF-8.", file=path)
    terminator = b"\n" if b"\n" in data else b"\r"
    if data.count(terminator) > MAX_ROWS:
        raise InputError(f"The line count exceeds the limit of {MAX_ROWS:,}. Export a shorter period.", file=path)
    if not data.isascii():
        data = data.decode("utf-8-sig", "replace").encode()
    # The array references the buffer of `data`, so trimming makes the only copy.
    offsets = np.r_[0, np.flatnonzero(np.frombuffer(data, np.uint8) == ord(terminator)) + 1, len(data)]
    lines = pa.LargeStringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(data))
    return pc.ascii_rtrim_whitespace(lines)


def check_job_count(path: Path, job_count: int) -> None:
    """Raise `InputError` if `job_count` exceeds the simulator's limit."""
    from simcore.batch.state import MAX_JOBS  # lazy: it imports Numba, which other readers do not need

    if job_count > MAX_JOBS:
        raise InputError(
            f"The log has {job_count:,} jobs; the limit is {MAX_JOBS:,}. Export a shorter period.", file=path
        )
