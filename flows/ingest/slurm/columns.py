"""Finds the column for each role of a job table, and reads it as text."""

from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from flows.errors import InputError
from flows.ingest.tables.table import Table

Columns = dict[str, str | None]  # the header by role

MINUTE_COLUMNS = ("TimelimitRaw", "timelimit_raw", "time_limit_raw", "Timelimit")  # applies to plain numbers
_NODE_COUNT_NAMES = ("nodes", "num_nodes", "node_num", "node_count", "n_nodes")
_NAMES = {
    "job": ("JobID", "JobIDRaw", "job_id_raw", "job_id", "jobid", "job", "id"),
    "submit": ("Submit", "submit_time", "submission_time", "submitted", "arrival"),
    "eligible": ("Eligible", "eligible_time"),
    "start": ("Start", "start_time"),
    "end": ("End", "end_time"),
    "runtime": ("ElapsedRaw", "elapsed_raw", "Elapsed", "runtime", "run_time", "duration"),
    "suspended": ("Suspended",),
    "limit": (*MINUTE_COLUMNS, "limit", "time_limit", "wallclock_req", "requested_time", "walltime"),
    "nodes": ("NNodes", "AllocNodes", "alloc_nodes", *_NODE_COUNT_NAMES, "nodes_req", "ReqNodes", "req_nodes"),
    "node_list": ("NodeList", "node_list"),
    "cores": (
        *("AllocCPUS", "alloc_cpus", "NCPUS", "CPUS", "cores", "num_cores", "num_cpus", "processors"),
        *("ReqCPUS", "req_cpus", "processors_req", "cores_req"),
    ),
    "gpus": ("gpus", "num_gpus", "gpu_num", "gpu_count", "AllocGRES", "gpus_req"),
    "utilization": ("cpu_util", "cpu_utilization", "utilization"),
    "cpu_time": ("TotalCPU", "total_cpu"),
    "energy": ("ConsumedEnergyRaw", "consumed_energy_raw", "ConsumedEnergy", "consumed_energy", "energy"),
    "name": ("application", "JobName", "job_name", "name"),
    "user": ("User", "UID", "user_id", "Account"),
    "partition": ("Partition", "queue"),
    "state": ("State", "ST", "job_state", "status"),
    "reason": ("Reason", "state_reason", "NODELIST(REASON)"),
}
COLUMNS = [name for names in _NAMES.values() for name in names]


def find_columns(table: Table) -> Columns:
    """Return the column of each role, and under raw_id that of JobIDRaw if another one has the ids."""
    columns = {
        role: table.find_column(role) if table.get_role_columns(role) else table.find_column(*names)
        for role, names in _NAMES.items()
    }
    if columns["state"] and not columns["runtime"]:
        columns["runtime"] = next((name for name in table.columns if name.upper() == "TIME"), None)
    partition = columns["partition"]
    if (
        partition
        and "queue" in partition.lower()
        and table.is_numeric(partition)
        and not table.get_role_columns("partition")
    ):
        columns["partition"] = None  # a numeric queue may be the time in the queue
        table.roles.pop(partition, None)
    table.roles.update({name: role for role, name in columns.items() if name})
    raw_id_column = table.find_column("JobIDRaw")
    return columns | {"raw_id": None if raw_id_column == columns["job"] else raw_id_column}


def read_strings(table: Table, column: str | None) -> pd.Series:
    """Read a column as trimmed strings, which are empty where missing or if `column` is None."""
    return pd.Series(read_arrow_text(table, column) if column else pa.repeat("", len(table)), dtype="str")


def read_arrow_text(table: Table, column: str) -> Any:
    """Read a column like `Table.read_text`, without creating a Python object for each cell."""
    if not pa.types.is_string(table.data[column].type):
        return pa.chunked_array([pa.array(table.read_text(column), pa.string())])
    table.readings.setdefault(column, "text")
    return pc.utf8_trim_whitespace(table.data[column]).fill_null("")


def make_missing_column_error(table: Table, role: str) -> InputError:
    """Build the error for a required `role` that no column has."""
    unused = [name for name in table.columns if name not in table.roles]
    return InputError(
        f"There is no column '{_NAMES[role][0]}' among {table.format_columns()}. Specify its name, or export the jobs "
        "as `sacct -a -X -P -o JobIDRaw,JobName,State,Submit,ElapsedRaw,TimelimitRaw,NNodes` does.",
        file=table.path,
        fix={"columns": {role: unused[0] if len(unused) == 1 else "NAME"}},
    )
