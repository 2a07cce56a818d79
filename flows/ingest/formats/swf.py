"""Reads the Standard Workload Format of the Parallel Workloads Archive."""

import re
import zoneinfo
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from flows.errors import InputError
from flows.formatting import format_count
from flows.ingest.job_rows import TRUNCATED_ROW_REASON, JobRows, check_job_count, select_job_rows
from flows.ingest.tables.option_check import reject_unit
from flows.ingest.tables.table import Table
from flows.ingest.tables.times import TimeBase
from flows.input_file import get_file_options, list_time_zones

_FIELD_COUNT = 18
_FIELDS = {"job number": 1, "submit time": 2, "wait time": 3, "run time": 4, "allocated processors": 5}
_FIELDS |= {"requested processors": 8, "requested time": 9, "status": 11, "user": 12, "executable": 14, "partition": 16}
_FIELDS |= {"average CPU time": 6}
_OTHER_FIELDS = {"group": 13, "queue": 15}  # read only if `where` or `columns` may refer to them
_ROLES = {"nodes": "allocated processors", "name": "executable", "user": "user", "partition": "partition"}
_PARTIAL_STATUSES = (2, 3, 4)  # partial executions of a job that was swapped out
_ROW = re.compile(r"\s*(-?[\d.]+\s+){17}")


def is_swf(head: list[str]) -> bool:
    """Return whether the first lines `head` contain an SWF record or header comment."""
    return any(_ROW.match(line) or re.match(r";\s*(Version|MaxJobs|MaxProcs):", line) for line in head)


def read_swf(path: Path, lines: Any, nodes: int | None, cores_per_node: int | None) -> JobRows:
    """Parse SWF `lines`, converting processors to nodes by `cores_per_node`, or else by the header and `nodes`."""
    reject_unit(path)
    lines = pc.ascii_ltrim_whitespace(lines)
    comment = pc.starts_with(lines, ";")
    header = dict(re.findall(r"^;\s*(\w+):[ \t]*(\S+)", "\n".join(lines.filter(comment).to_pylist()), re.MULTILINE))
    line_indices = np.flatnonzero(pc.and_not(pc.not_equal(lines, ""), comment))
    check_job_count(path, len(line_indices))
    fields = pc.ascii_split_whitespace(lines.take(line_indices))
    is_complete = pc.list_value_length(fields).to_numpy() >= _FIELD_COUNT
    if not is_complete.any():
        raise InputError(
            f"No line has the {_FIELD_COUNT} fields of an SWF job. Check the format, or export it again.", file=path
        )
    fields, kept = fields.filter(is_complete), line_indices[is_complete]
    options = get_file_options(path)
    field_numbers = _FIELDS | (_OTHER_FIELDS if options.where or options.columns else {})
    cells = pa.table({name: pc.list_element(fields, number - 1) for name, number in field_numbers.items()})
    table = Table(path, cells, lambda row: f"line {kept[row] + 1}", container="Standard Workload Format")
    if options.where:
        line_indices = kept[select_job_rows(table, np.arange(len(kept)))]
        is_complete = np.ones(len(line_indices), bool)
    raw = pd.DataFrame({name: table.read_numbers(name) for name in field_numbers}, np.flatnonzero(is_complete))
    raw = raw.where(raw >= 0).reindex(range(len(line_indices)))
    columns = {role: table.find_column(role) if table.get_role_columns(role) else name for role, name in _ROLES.items()}
    processors = raw[columns["nodes"]].replace(0, np.nan)
    processors = processors.fillna(raw["requested processors"].replace(0, np.nan)).fillna(raw["allocated processors"])
    sizes = [_parse_header_integer(header, key) for key in ("MaxNodes", "MaxProcs")]
    cores = cores_per_node or _infer_cores_per_node(nodes, *sizes)
    zone = header.get("TimeZoneString") if header.get("TimeZoneString") in list_time_zones() else None
    start_s = _parse_header_integer(header, "UnixStartTime")
    frame = pd.DataFrame(
        {
            "job": raw["job number"].round().clip(upper=2**62).astype("Int64"),
            "submit_s": raw["submit time"] + (start_s or 0),
            "start_s": raw["submit time"] + raw["wait time"] + (start_s or 0),
            "runtime_s": raw["run time"],
            "limit_s": raw["requested time"],
            "nodes": np.ceil(processors / cores),
            "energy_j": np.nan,
            "cores": processors.where(processors > 0),
            "utilization": (raw["average CPU time"] / raw["run time"].where(raw["run time"] > 0)).clip(upper=1),
            **{role: _format_labels(raw[columns[role]]) for role in ("name", "user", "partition")},
        }
    )
    notes = [f"{path.name}: a node is taken to hold {format_count(cores, 'processor')}; cores_per_node changes that."]
    node_count = sizes[1] // cores if sizes[1] else sizes[0]
    rows = JobRows.from_frame(
        frame, _make_time_base(start_s, zone), notes=notes, zone=zone, nodes=node_count, cores_per_node=cores
    )
    rows.drop_rows(~is_complete, TRUNCATED_ROW_REASON)
    if not is_complete.all():
        rows.warnings.append(
            f"{path.name}, line {line_indices[is_complete.argmin()] + 1}: it has fewer than {_FIELD_COUNT} fields."
        )
    partial = raw["status"].isin(_PARTIAL_STATUSES)
    rows.drop_rows(partial & frame["job"].isin(frame["job"][~partial]), "it is a piece of another row's job")
    return rows


def _parse_header_integer(header: dict[str, str], key: str) -> int | None:
    match = re.fullmatch(r"[0-9]{1,10}", header.get(key, ""))
    return int(match[0]) or None if match else None


def _infer_cores_per_node(nodes: int | None, max_nodes: int | None, max_procs: int | None) -> int:
    """Return 1, unless the header has both sizes and `nodes` is unset or nearer MaxNodes than MaxProcs."""
    if not max_nodes or not max_procs or (nodes and nodes**2 > max_nodes * max_procs):
        return 1
    return max(1, round(max_procs / max_nodes))


def _make_time_base(start_s: int | None, zone: str | None) -> TimeBase:
    if start_s is None:
        return TimeBase()
    offset = datetime.fromtimestamp(start_s, zoneinfo.ZoneInfo(zone or "UTC")).utcoffset()
    return TimeBase(True, offset.total_seconds() if offset else 0.0)


def _format_labels(numbers: pd.Series) -> pd.Categorical:
    codes, values = pd.factorize(numbers, use_na_sentinel=False)
    return pd.Categorical.from_codes(codes, ["" if np.isnan(value) else f"{value:.17g}" for value in values])
