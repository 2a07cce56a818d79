"""Identifies job steps, also where sacct has truncated their ids, and sums their energy."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from flows.ingest.slurm.columns import Columns, read_strings
from flows.ingest.tables.table import Table
from simcore.arrays import Bools, Floats

_OVERLAPPING_STEPS = ("batch", "extern", "interactive")  # these run at the same time as the numbered steps
_JOB_ONLY_FIELDS = ("timelimit", "timelimitraw", "partition", "user")  # sacct leaves these empty for a step


def find_steps(table: Table, columns: Columns, ids: pd.Series) -> Bools:
    """Mask job steps. Other ids may contain dots, so this requires Slurm's column name or step names."""
    dotted = ids.str.contains(".", regex=False).to_numpy()
    has_slurm_header = str(columns["job"]).lower() in ("jobid", "jobidraw")
    is_slurm = has_slurm_header or ids[dotted].str.endswith((".batch", ".extern")).any()
    is_step = dotted & (is_slurm and not dotted.all())  # if all are dotted, they are integer ids saved as floats
    if has_slurm_header and (is_truncated := ids.str.endswith("+").to_numpy() & ~dotted).any():
        is_step |= _find_truncated_steps(table, columns, ids, is_truncated)
    return is_step


def _find_truncated_steps(table: Table, columns: Columns, ids: pd.Series, is_truncated: Bools) -> Bools:
    """Mask the steps among ids like 12345678_10+, which could be 12345678_100.batch or the job 12345678_1000."""
    stems = ids.str[: len(ids[is_truncated].iloc[0]) - 1]
    is_candidate = is_truncated & (stems == stems.shift()).to_numpy() & ~ids.str.contains("[", regex=False).to_numpy()
    if columns["raw_id"]:
        return is_candidate & read_strings(table, columns["raw_id"]).str.contains(".", regex=False).to_numpy()
    if fields := [name for name in table.columns if name.lower() in _JOB_ONLY_FIELDS]:
        return is_candidate & np.all([read_strings(table, name) == "" for name in fields], axis=0)
    is_named_step = read_strings(table, columns["name"]).isin(_OVERLAPPING_STEPS).to_numpy()
    if not columns["name"] or is_named_step.any():  # otherwise the export has no steps, as with sacct -X
        table.raise_if_invalid(
            is_candidate & ~is_named_step,
            str(columns["job"]),
            "is truncated, and could be a job or a step. Export JobID%40 or JobIDRaw, or use `sacct -P`",
        )
    return is_candidate & is_named_step


def find_job_indices(ids: pd.Series, is_step: Bools) -> NDArray[np.int64]:
    """Return the row index of each step's job. A job, and a step whose job does not precede it, has its own index."""
    indices = np.arange(len(ids))
    previous = np.maximum.accumulate(np.where(is_step, 0, indices))[is_step]
    step_ids = ids[is_step]
    is_owned = step_ids.str.replace(r"\..*", "", regex=True).to_numpy() == ids.iloc[previous].to_numpy()
    is_owned |= ~step_ids.str.contains(".", regex=False).to_numpy()  # truncated, and already matched by its prefix
    indices[is_step] = np.where(is_owned & ~is_step[previous], previous, indices[is_step])
    return indices


def compute_step_energy_j(frame: pd.DataFrame, is_step: Bools, energy_j: Floats) -> Floats:
    """Return the energy of each job's steps: the sum of the numbered ones, or that of a larger overlapping one.

    It is NaN if several steps have energy, and one of them has a truncated id and no name.
    """
    is_measured = is_step & (energy_j > 0)
    steps, step_j = frame[is_measured], pd.Series(energy_j, frame.index)[is_measured]
    job_indices = find_job_indices(frame["job"], is_step)[is_measured]
    suffixes = steps["raw_id"].where(steps["raw_id"] != "", steps["job"]).str.extract(r"\.(\w)")[0]
    is_numbered = suffixes.str.match(r"\d").where(suffixes.notna(), ~steps["name"].isin(_OVERLAPPING_STEPS))
    is_unknown = (suffixes.isna() & (steps["name"] == "")).groupby(job_indices).any()
    by_job = step_j.groupby(job_indices)
    total_j = np.fmax(step_j.where(is_numbered.astype(bool)).groupby(job_indices).sum(), by_job.max())
    return np.asarray(total_j.mask(is_unknown & (by_job.count() > 1)).reindex(frame.index), float)
