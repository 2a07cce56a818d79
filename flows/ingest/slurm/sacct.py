"""Reads the columns of sacct and squeue, and any other table with a row for each job."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from flows.ingest.job_rows import JobRows, JobState, check_job_count, is_pending, is_unfinished, select_job_rows
from flows.ingest.slurm.columns import Columns, find_columns, make_missing_column_error, read_strings
from flows.ingest.slurm.job_times import localize_job_times, read_event_times, read_naive_times, resolve_estimates
from flows.ingest.slurm.quantities import read_durations_s, read_energy_j, read_node_counts, read_runtimes_and_limits_s
from flows.ingest.slurm.resources import read_resources
from flows.ingest.slurm.states import SUSPENDED_STATE, classify_state
from flows.ingest.slurm.steps import compute_step_energy_j, find_job_indices, find_steps
from flows.ingest.tables.table import Table
from flows.ingest.tables.times import TimeBase, TimeFormat, Times


def select_jobs(table: Table) -> Table:
    """Apply `where` to a table that `read_table` did not open, and return it. A step is selected with its job."""
    if table.options.where:
        columns = find_columns(table)
        ids = read_strings(table, columns["job"])
        select_job_rows(table, find_job_indices(ids, find_steps(table, columns, ids)))
    return table


def read_sacct(table: Table, format_options: TimeFormat, is_squeue: bool = False) -> JobRows:
    """Read the jobs of a table, marking steps and duplicates as dropped. `is_squeue` marks a table of squeue's."""
    columns = find_columns(table)
    ids = read_strings(table, columns["job"]) if columns["job"] else pd.Series(range(1, len(table) + 1)).astype("str")
    is_header, is_step = (ids == columns["job"]).to_numpy(), find_steps(table, columns, ids)
    check_job_count(table.path, int((~is_step & ~is_header).sum()))
    text = {
        role: read_strings(table, columns[role])
        for role in ("name", "user", "partition", "node_list", "state", "reason")
    }
    if is_header.any():  # concatenated exports
        blanked = [pc.if_else(pa.array(is_header), None, values) for values in table.data.columns]
        table.data = pa.table(blanked, names=table.columns)
    warnings: list[str] = []
    states = _classify_states(text["state"], str(columns["state"]), is_squeue)
    submit = _read_submit_times(table, columns, format_options, states[~is_step], warnings)
    events = {
        role: read_event_times(table, columns[role], format_options, submit) for role in ("eligible", "start", "end")
    }
    frame = pd.DataFrame(
        {
            "job": ids,
            "raw_id": read_strings(table, columns["raw_id"]),
            "has_id": (ids != "") & ~ids.str.endswith("+") & bool(columns["job"]),  # sacct marks truncation with +
            "state": states,
            "submit_s": submit.seconds.copy(),
            **{f"{role}_s": times.seconds for role, times in events.items()},
            "suspended_s": np.nan_to_num(read_durations_s(table, columns["suspended"])),
            "nodes": read_node_counts(table, columns["nodes"], is_pending(states)),
            **{role: text[role] for role in ("name", "user", "partition", "node_list")},
        }
    )
    if not (columns["runtime"] or (columns["start"] and columns["end"]) or is_squeue or is_unfinished(states).all()):
        raise make_missing_column_error(table, "runtime")
    frame["runtime_s"], frame["limit_s"] = read_runtimes_and_limits_s(
        table, columns["runtime"], columns["limit"], _compute_recorded_runtimes_s(frame).to_numpy()
    )
    sources = [(columns["submit"] or columns["start"], submit.clock)]
    sources += [(columns[role], times.clock) for role, times in events.items()]
    clock = localize_job_times(table, frame, sources, ~is_step, format_options, warnings)
    if is_squeue or not columns["runtime"]:
        frame["runtime_s"] = frame["runtime_s"].fillna(_compute_recorded_runtimes_s(frame))
    if not columns["runtime"]:  # a suspended job may have all of its time limit left
        frame.loc[text["state"].str.match(SUSPENDED_STATE) & (states == JobState.RUNNING), "runtime_s"] = 0.0
    if columns["end"] and not columns["state"]:  # Elapsed is then the time so far
        is_open = read_strings(table, columns["end"]) == "Unknown"
        has_started = frame["start_s"].notna() | (frame["runtime_s"] > 0)
        frame.loc[is_open, "state"] = np.where(has_started[is_open], JobState.RUNNING, JobState.PENDING)
    if not columns["submit"]:  # the start of a pending job is an estimate
        frame.loc[is_pending(frame["state"]), "submit_s"] = np.nan
    resolve_estimates(frame, text["reason"], columns["eligible"] is not None, is_squeue)
    frame["energy_j"] = energy_j = read_energy_j(table, columns["energy"])
    if (energy_j[is_step] > 0).any():
        # The finished steps of a running job cover only a part of its runtime.
        step_energy_j = np.where(is_unfinished(frame["state"]), np.nan, compute_step_energy_j(frame, is_step, energy_j))
        frame["energy_j"] = np.where(np.isnan(energy_j), step_energy_j, energy_j)
    frame["is_node_energy"] = bool(columns["node_list"]) or "consumed" in (columns["energy"] or "consumed").lower()
    frame = frame.assign(**read_resources(table, columns, frame["runtime_s"].to_numpy()))
    rows = JobRows.from_frame(frame, clock, notes=table.notes, warnings=warnings)
    rows.drop_rows(is_header, "it repeats the header")
    rows.drop_rows(is_step, "it is a step of a job")
    if columns["job"] and (is_repeated_id := ids.duplicated(keep=False) & ~ids.str.endswith("+")).any():
        is_duplicate = table.data.filter(is_repeated_id.to_numpy()).to_pandas().astype("str").duplicated().to_numpy()
        rows.drop_rows(
            np.isin(np.arange(len(ids)), np.flatnonzero(is_repeated_id)[is_duplicate]), "it repeats an earlier row"
        )
    return rows


def _classify_states(text: pd.Series, column: str, is_squeue: bool) -> NDArray[np.int64]:
    codes, names = pd.factorize(text)
    allows_codes = column.upper() in ("ST", "STATE")
    return np.array([classify_state(name, is_squeue, allows_codes) for name in names], np.int64)[codes]


def _read_submit_times(
    table: Table, columns: Columns, format_options: TimeFormat, states: NDArray[np.int64], warnings: list[str]
) -> Times:
    if column := columns["submit"] or columns["start"]:
        if not columns["submit"]:
            warnings.append(f"{table.path.name} has no Submit column, so jobs arrive when they started.")
        return read_naive_times(table, column, format_options)
    if is_unfinished(states).any() and (is_unfinished(states).all() or str(columns["runtime"]).upper() == "TIME"):
        return Times(np.full(len(table), np.nan), TimeBase())  # squeue's default columns
    if len(states) > 1:
        raise make_missing_column_error(table, "submit")
    return Times(np.zeros(len(table)), TimeBase())


def _compute_recorded_runtimes_s(frame: pd.DataFrame) -> pd.Series:
    """Return the time from the start to the end of each finished job, less its time in suspension."""
    return (frame["end_s"] - frame["start_s"] - frame["suspended_s"]).mask(is_unfinished(frame["state"]))
