"""Combines a job log with a queue export, so that a job in both counts once, in its newer state."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from flows.errors import InputError
from flows.ingest.job_rows import JobRows, JobState, compute_latest_times_s, is_unfinished

_SUPERSEDED_REASON = "another row has the job's newer state"
_DUPLICATE_REASON = "it repeats a job of the log"
_RESOURCE_COLUMNS = ["cores", "gpus"]
_ZONE_STEP_S = 900  # UTC offsets are multiples of this
_NAME_LENGTH = 8  # squeue's default layout truncates names to this length


def merge_exports(exports: Sequence[tuple[Path, JobRows]]) -> JobRows:
    """Concatenate the rows of one or two files, and mark those that another row supersedes as dropped.

    The frame gains the columns source (the file's index), latest_s (the latest time that the row shows) and export_s
    (the latest time that its file shows). A file without timestamps takes export_s from the other one.

    Raises:
        InputError: The files have incompatible time bases.
    """
    for source, (_, rows) in enumerate(exports):
        latest_s = compute_latest_times_s(rows.frame)
        rows.frame = rows.frame.assign(source=source, latest_s=latest_s, export_s=np.fmax.reduce(latest_s))
    rows = exports[0][1] if len(exports) == 1 else _concatenate_rows(*exports)
    frame = rows.frame
    if len(related := _select_related_rows(rows)):
        related["key"] = _compute_keys(related)
        _fill_missing_times(related, frame["export_s"].max())
        _check_zones(exports[-1][0], related)
        _drop_superseded_rows(rows, related)
        related["job"] = related["key"].where(is_unfinished(related["state"]), related["job"])
        columns = ["job", "submit_s", "eligible_s", "start_s", "latest_s", "export_s", "limit_s", "energy_j"]
        columns += _RESOURCE_COLUMNS
        frame.loc[related.index, columns] = _fill_from_other_rows(related)[columns]
    if frame["export_s"].isna().any():
        now_s = frame["latest_s"].max()
        frame["export_s"] = frame["export_s"].fillna(np.fmax(frame["runtime_s"].max(), 0) if np.isnan(now_s) else now_s)
    return rows


def _concatenate_rows(first: tuple[Path, JobRows], second: tuple[Path, JobRows]) -> JobRows:
    (_, log), (_, queue) = first, second
    timed = [(path, rows.clock) for path, rows in (first, second) if rows.frame["export_s"].notna().any()]
    if len(timed) == 2:
        (path, clock), (other_path, other_clock) = sorted(
            timed, key=lambda item: (item[1].is_dated, item[1].offset_s is not None)
        )
        if clock.is_dated != other_clock.is_dated:
            raise InputError(f"The times are elapsed, but {other_path.name} has dates. Use dates in both.", file=path)
        if clock.offset_s is None and other_clock.offset_s is not None:
            raise InputError(
                f"The times have no zone, but those of {other_path.name} do. Set time_zone to the zone in which this "
                "file was exported, such as UTC.",
                file=path,
                setting="time_zone",
            )
    text_types = dict.fromkeys(("job", "name", "user", "partition"), "str")
    return replace(
        log,
        frame=pd.concat([rows.frame.astype(text_types) for rows in (log, queue)], ignore_index=True),
        drop_reasons=np.concatenate([log.drop_reasons, queue.drop_reasons]),
        clock=timed[0][1] if timed else log.clock,
        notes=log.notes + queue.notes,
        warnings=log.warnings + queue.warnings,
        row_count=log.row_count + queue.row_count,
    )


def _select_related_rows(rows: JobRows) -> pd.DataFrame:
    """Return the unfinished jobs, the rows of the queue export, and the rows that share an id with any of them."""
    frame = rows.frame
    is_usable = frame["has_id"] & ~rows.is_dropped
    is_selected = is_usable & (is_unfinished(frame["state"]) | (frame["source"] > 0))
    if is_selected.any():
        ids = pa.array((set(frame["job"][is_selected]) | set(frame["raw_id"][is_selected])) - {""}, pa.large_string())
        for column in ("job", "raw_id"):
            is_selected |= np.asarray(pc.is_in(pa.array(frame[column]), ids))
    return frame[is_selected & is_usable].copy()


def _compute_keys(related: pd.DataFrame) -> pd.Series:
    """Return one id for all rows of a job. An array task is 34_1 in squeue, but has a number of its own in JobIDRaw."""
    is_task = related["job"].str.contains("_", regex=False)
    aliased = related[is_task & (related["raw_id"] != "")]
    aliases = dict(zip(aliased["raw_id"], aliased["job"], strict=True))
    is_raw_only = ~is_task.groupby(related["source"]).transform("any")
    keys = related["job"].mask(is_raw_only, related["job"].map(aliases).fillna(related["job"]))
    # Without both ids in a file, tasks are paired by their other columns, in order of runtime.
    is_unmatched = is_unfinished(related["state"]) & (related["source"].groupby(keys).transform("nunique") == 1)
    tasks, others = (
        related[is_unmatched & mask].sort_values("runtime_s", ascending=False, kind="stable")
        for mask in (is_task & (related["raw_id"] == ""), is_raw_only & (related["raw_id"] == ""))
    )
    if tasks.empty or others.empty:
        return keys
    columns = ["state", "nodes"]
    if tasks["submit_s"].notna().all() and others["submit_s"].notna().all():
        columns.append("submit_s")
    columns += [name for name in ("name", "user") if (tasks[name] != "").all() and (others[name] != "").all()]
    pairs = _add_occurrence_numbers(tasks, columns).merge(
        _add_occurrence_numbers(others, columns), on=[*columns, "number"]
    )
    keys[pairs["index_y"]] = keys[pairs["index_x"]].to_numpy()
    return keys


def _add_occurrence_numbers(frame: pd.DataFrame, columns: list[str]) -> pd.DataFrame:
    frame = frame.assign(name=frame["name"].str[:_NAME_LENGTH], user=frame["user"].str[:_NAME_LENGTH])[columns]
    return frame.assign(number=frame.groupby(columns, dropna=False).cumcount()).reset_index()


def _fill_missing_times(related: pd.DataFrame, export_s: float) -> None:
    """Give rows without a submission time the times of the same job in the other file, which ends at `export_s`."""
    is_undated = related["submit_s"].isna() & is_unfinished(related["state"])
    dated = related[related["submit_s"].notna() & (related["state"] != JobState.CONTINUED)]
    if not is_undated.any() or dated.empty:
        return
    undated = related[is_undated]
    matches = dated.sort_values("submit_s", kind="stable").drop_duplicates("key", keep="last").set_index("key")
    matches = matches.reindex(undated["key"]).set_axis(undated.index)
    # A run that has outlasted a finished one is a later run of that job.
    is_later_run = (matches["state"] == JobState.FINISHED) & (undated["runtime_s"] > matches["runtime_s"])
    matches = matches[matches["submit_s"].notna() & ~is_later_run]
    undated = undated.loc[matches.index].assign(submit_s=matches["submit_s"])
    undated["eligible_s"] = undated["eligible_s"].fillna(matches["eligible_s"].replace(np.inf, np.nan))
    undated["start_s"] = matches["start_s"].where(undated["state"] == JobState.RUNNING)
    undated["latest_s"] = compute_latest_times_s(undated)
    related.loc[undated.index] = undated
    related["export_s"] = related["export_s"].fillna(np.fmax(export_s, undated["latest_s"].max()))


def _check_zones(path: Path, related: pd.DataFrame) -> None:
    """Reject files whose common jobs all differ by one UTC offset, as when only one was exported with TZ=UTC."""
    submit_s = related.groupby(["key", "source"])["submit_s"].max().unstack().dropna()
    offsets_s = (submit_s[1] - submit_s[0]).abs().unique() if submit_s.shape[1] == 2 else []
    if len(offsets_s) == 1 and 0 < offsets_s[0] < 86400 and offsets_s[0] % _ZONE_STEP_S == 0:
        raise InputError(
            f"Each job's submission time differs from the log's by {offsets_s[0] / 3600:g} h. Export both files in one "
            "time zone, and set time_zone to it.",
            file=path,
            setting="time_zone",
        )


def _drop_superseded_rows(rows: JobRows, related: pd.DataFrame) -> None:
    """Keep the most advanced state of each submission. A requeue is a new submission with the same id."""
    related = related.assign(is_open=is_unfinished(related["state"]))
    is_continued = related["state"] == JobState.CONTINUED
    ordered = related[~is_continued].sort_values(
        ["state", "export_s", "runtime_s", "source"], kind="stable", na_position="first"
    )
    is_superseded = ordered.duplicated(["key", "submit_s"], keep="last").reindex(related.index, fill_value=False)
    for source in related["source"].unique():
        last_submit_s = related[related["source"] != source].groupby("key")["submit_s"].max()
        is_superseded |= (related["source"] == source) & (related["submit_s"] < related["key"].map(last_submit_s))
    has_ended = is_continued.groupby([related["key"], related["submit_s"], related["start_s"]]).transform("any")
    is_superseded |= has_ended.eq(True)
    finished = related[~related["is_open"]]
    is_in_log = finished["source"].groupby([finished["key"], finished["submit_s"]]).transform("min") == 0
    all_indices = rows.frame.index
    rows.drop_rows(all_indices.isin(related.index[is_superseded & related["is_open"]]), _SUPERSEDED_REASON)
    rows.drop_rows(all_indices.isin(finished.index[is_in_log & (finished["source"] > 0)]), _DUPLICATE_REASON)


def _fill_from_other_rows(related: pd.DataFrame) -> pd.DataFrame:
    """Fill in the time limit, the start, the resources and the energy from the same submission in the other file."""
    is_paired = related.groupby(["key", "submit_s"])["source"].transform("nunique") > 1
    known = related.assign(power_w=related["energy_j"] / related["runtime_s"].where(related["runtime_s"] > 0))
    known = (
        known[is_paired]
        .groupby(["key", "submit_s"])[["limit_s", "start_s", "power_w", *_RESOURCE_COLUMNS]]
        .transform("first")
    )
    return related.fillna(
        {
            **{name: known[name] for name in ("limit_s", *_RESOURCE_COLUMNS)},
            "start_s": known["start_s"].where(related["state"] != JobState.PENDING),
            "energy_j": known["power_w"] * related["runtime_s"],
        }
    )
