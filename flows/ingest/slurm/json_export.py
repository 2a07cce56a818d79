"""Converts `sacct --json` and `squeue --json` to a table with the columns of their text output."""

import re
from pathlib import Path
from typing import Annotated, Any

import pyarrow as pa
from pydantic import AliasPath, BaseModel, BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError
from pydantic_core import from_json

from flows.errors import InputError, wrap_input_errors
from flows.ingest.job_rows import EmptyExportError, check_job_count
from flows.ingest.tables.table import Table

_NO_VAL, _NO_VAL64 = 2**32 - 2, 2**63 - 2  # from here on, Slurm's integers mean unset or infinite
_TIME_COLUMNS = ("Submit", "Eligible", "Start", "End")
_SIGNATURE = re.compile(rb'^[^{]*\{\s*"jobs"\s*:|"(job_state|allocation_nodes|last_backfill)"\s*:|"[Ss]lurm"\s*:\s*\{')


def _unwrap_number(value: Any, no_value: int = _NO_VAL) -> Any:
    """Return None for an unset or infinite number. Since Slurm 23.02, many are {set, infinite, number}."""
    if isinstance(value, dict):
        value = value.get("number") if value.get("set") and not value.get("infinite") else None
    return None if isinstance(value, int | float) and not 0 <= value < no_value else value


def _join_flags(value: Any) -> Any:
    return ",".join(map(str, value)) if isinstance(value, list) else value or ""


_Number = Annotated[Annotated[int, Field(ge=0, lt=_NO_VAL)] | None, BeforeValidator(_unwrap_number)]
_Text = Annotated[str, BeforeValidator(_join_flags)]


def _make_field(*path: str, default: Any = None) -> Any:
    return Field(default, validation_alias=AliasPath(*path))


class _Resource(BaseModel):
    type: str
    name: _Text = ""
    count: Annotated[int | None, BeforeValidator(lambda value: _unwrap_number(value, _NO_VAL64))] = None


class _Job(BaseModel):
    """The fields that both commands print. Times are epoch seconds, or 0 if unset."""

    model_config = ConfigDict(defer_build=True)

    job_id: int
    name: _Text = ""
    partition: _Text = ""

    def format_id(self, array_id: int | None, task_id: int | None, tasks: str) -> str:
        """Format the job's id as squeue does."""
        if array_id and tasks:
            return f"{array_id}_[{tasks}]"
        return f"{array_id}_{task_id}" if array_id and task_id is not None else str(self.job_id)


class _SacctJob(_Job):
    user: _Text = ""
    state: _Text = _make_field("state", "current", default=...)
    reason: _Text = _make_field("state", "reason", default="")
    array_id: _Number = _make_field("array", "job_id")
    task_id: _Number = _make_field("array", "task_id")
    tasks: _Text = _make_field("array", "task", default="")
    submit_s: _Number = _make_field("time", "submission", default=...)
    eligible_s: _Number = _make_field("time", "eligible")
    start_s: _Number = _make_field("time", "start")
    end_s: _Number = _make_field("time", "end")
    elapsed_s: _Number = _make_field("time", "elapsed")
    suspended_s: _Number = _make_field("time", "suspended")
    cpu_s: _Number = _make_field("time", "total", "seconds")
    limit_min: _Number = _make_field("time", "limit")
    allocation_nodes: _Number = None
    nodes: _Text = ""
    allocated: list[_Resource] = _make_field("tres", "allocated", default=[])
    requested: list[_Resource] = _make_field("tres", "requested", default=[])

    def build_row(self) -> dict[str, Any]:
        """Return the job's cells by column."""
        allocated, requested = ({item.type: item.count for item in tres} for tres in (self.allocated, self.requested))
        resources = self.allocated or self.requested
        gpu_counts = [item.count or 0 for item in resources if item.type == "gres" and item.name.split(":")[0] == "gpu"]
        return {
            "JobID": self.format_id(self.array_id, self.task_id, self.tasks),
            "JobIDRaw": str(self.job_id),
            "JobName": self.name,
            "User": self.user,
            "Partition": self.partition,
            "State": self.state,
            "Reason": self.reason,
            "Submit": self.submit_s,
            "Eligible": self.eligible_s,
            "Start": self.start_s,
            "End": self.end_s,
            "ElapsedRaw": self.elapsed_s,
            "Suspended": self.suspended_s,
            "TimelimitRaw": self.limit_min,
            "NNodes": self.allocation_nodes or allocated.get("node") or requested.get("node"),
            "NodeList": self.nodes,
            "NCPUS": allocated.get("cpu") or requested.get("cpu"),
            "gpus": max(gpu_counts, default=0 if resources else None),
            "TotalCPU": self.cpu_s,
            "ConsumedEnergyRaw": allocated.get("energy"),
        }


class _SqueueJob(_Job):
    user_name: _Text = ""
    job_state: _Text
    state_reason: _Text = ""
    array_job_id: _Number = None
    array_task_id: _Number = None
    array_task_string: _Text = ""
    submit_time: _Number
    eligible_time: _Number = None
    start_time: _Number = None
    end_time: _Number = None
    suspend_time: _Number = None  # of the last suspension or resumption
    pre_sus_time: _Number = None  # the runtime before suspend_time
    time_limit: _Number = None
    node_count: _Number
    cpus: _Number = None
    tres_alloc_str: _Text = ""
    tres_req_str: _Text = ""

    def build_row(self) -> dict[str, Any]:
        """Return the job's cells by column."""
        suspended_s = 0
        if self.suspend_time and self.start_time:
            suspended_s = max(0, self.suspend_time - self.start_time - (self.pre_sus_time or 0))
        return {
            "JobID": self.format_id(self.array_job_id, self.array_task_id, self.array_task_string),
            "JobIDRaw": str(self.job_id),
            "JobName": self.name,
            "User": self.user_name,
            "Partition": self.partition,
            "State": self.job_state,
            "Reason": self.state_reason,
            "Submit": self.submit_time,
            "Eligible": self.eligible_time,
            "Start": self.start_time,
            "End": self.end_time,
            "ElapsedRaw": self.pre_sus_time if "SUSPENDED" in self.job_state else None,
            "Suspended": suspended_s,
            "TimelimitRaw": self.time_limit,
            "NNodes": self.node_count,
            "NCPUS": self.cpus,
            "gpus": self.tres_alloc_str or self.tres_req_str,
        }


def is_json_object(head: bytes) -> bool:
    """Return whether the first bytes `head` open a JSON object."""
    return bool(re.match(rb'(\xef\xbb\xbf)?\s*\{\s*"', head))


def is_slurm_json(head: bytes) -> bool:
    """Return whether the first bytes `head` are those of Slurm's JSON output."""
    return is_json_object(head) and b'"workflow"' not in head[:4096] and bool(_SIGNATURE.search(head))


def parse_slurm_json(path: Path, data: bytes) -> tuple[Table, bool]:
    """Return the jobs in `data` as a table, and whether they are from squeue.

    Raises:
        InputError: The JSON is invalid, reports an error, or is not a list of jobs.
        EmptyExportError: The list of jobs is empty.
    """
    with wrap_input_errors(path, ValueError, problem="The file is not valid JSON"):
        document = from_json(data if data.isascii() else data.decode("utf-8-sig", "replace"))
    if errors := document.get("errors"):
        raise InputError(f"Slurm reported errors: {str(errors)[:200]}. Export it again.", file=path)
    if not isinstance(records := document.get("jobs"), list):
        raise InputError("The JSON has no list 'jobs'. Export it with `sacct --json` or `squeue --json`.", file=path)
    if not records:
        raise EmptyExportError(path)
    check_job_count(path, len(records))
    is_squeue = isinstance(records[0], dict) and "job_state" in records[0]
    adapter: TypeAdapter[Any] = TypeAdapter(list[_SqueueJob]) if is_squeue else TypeAdapter(list[_SacctJob])
    try:
        rows = [job.build_row() for job in adapter.validate_python(records)]
    except ValidationError as error:
        detail = error.errors()[0]
        index, *keys = detail["loc"]
        location = ".".join([f"jobs[{index}]", *map(str, keys)])
        problem = f"{detail['msg']}. Export it again with `sacct --json` or `squeue --json`."
        raise InputError(problem, file=path, location=location) from None
    columns = {
        name: pa.array([row[name] or None for row in rows], pa.timestamp("s", "UTC"))
        if name in _TIME_COLUMNS
        else pa.array([None if row[name] is None else str(row[name]) for row in rows], pa.string())
        for name in rows[0]
    }
    container = f"Slurm's {'squeue' if is_squeue else 'sacct'} --json"
    return Table(path, pa.table(columns), lambda row: f"jobs[{row}]", container=container), is_squeue
