"""Reads the state of Slurm through `--Format` fields, whose names are stable where the JSON schema is not."""

import math
import re
import secrets
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache

from flows.control.slurm.commands import CommandRunner, SlurmError, read_output, run_command
from flows.control.slurm.marker import parse_admin_comment
from flows.control.slurm.node_bound import PartitionSize, compute_max_node_count, summarize_partition
from flows.control.slurm.state import LICENSE_NAME, ClusterState, JobState, SlurmJob, SlurmReservation
from flows.ingest.slurm.hostlist import expand_hostlist

JOB_FIELDS = (
    *("JobID", "ArrayJobID", "ArrayTaskID", "HetJobID", "HetJobOffset", "State", "Reason", "Dependency"),
    *("Name", "UserName", "Account", "Partition", "QOS", "NumNodes", "MaxNodes", "NumCPUs", "tres-alloc", "NodeList"),
    *("SubmitTime", "EligibleTime", "StartTime", "TimeUsed", "TimeLimit", "PriorityLong", "Licenses", "admin_comment"),
    "cpus-per-task",
)
_NULL_VALUES = ("(null)", "N/A")
_STATES: dict[str, JobState] = {
    "PENDING": "pending",
    "SUSPENDED": "suspended",
    "COMPLETING": "completing",
    "STAGE_OUT": "completing",
    **dict.fromkeys(("RUNNING", "CONFIGURING", "STOPPED", "SIGNALING", "RESIZING"), "running"),
}
_BLOCKING_REASONS = (
    *("JobHeld", "JobHold", "Dependency", "JobArrayTaskLimit", "Assoc", "QOS", "Max", "Partition"),
    *("BadConstraints", "Invalid", "AccountNotAllowed"),
)
_UNUSABLE_NODE_STATE = re.compile(r"down(?<!_down)|drain|fail|future|inval|not_responding|unknown")
_DURATION = re.compile(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)")
_WATTS = re.compile(rf"{LICENSE_NAME}(?:[:*=](\d+))?")


def read_cluster_state(run: CommandRunner = run_command) -> ClusterState:
    """Read the jobs, nodes, reservations and licence with four commands, and more if arrays are pending.

    Raises:
        SlurmError: A command fails, or its output cannot be parsed.
    """
    try:
        reservations = _read_reservations(run)
        nodes, partition_limits_s, partitions = _read_nodes(run, reservations)
        license_total_w = read_license_count(run, "Total")
        rows = _read_job_rows(run, JOB_FIELDS, "--array")
        time_s = time.time()
        jobs = [_parse_job(row, time_s, partitions) for row in rows if row["State"] in _STATES]
        jobs.sort(
            key=lambda job: (job.submit_s, *map(int, re.split("[_+]", job.id)))
        )  # Slurm's order of equal priorities
        _apply_array_throttles(run, jobs)
    except SlurmError:
        raise
    except ValueError as error:
        raise SlurmError(f"Cannot parse the output of Slurm: {error}.") from error
    blocked_het_ids = {job.het_id for job in jobs if job.het_id and not job.is_eligible}
    for job in jobs:
        job.is_eligible &= job.het_id not in blocked_het_ids
    return ClusterState(time_s, jobs, nodes, reservations, license_total_w, partition_limits_s)


def read_configuration(run: CommandRunner = run_command) -> dict[str, str]:
    """Read the parameters of slurm.conf by name, such as ClusterName.

    Raises:
        SlurmError: scontrol fails.
    """
    return dict(re.findall(r"^(\S+) *= (.*)$", read_output(run, ["scontrol", "show", "config"]), re.MULTILINE))


def read_license_count(run: CommandRunner, key: str) -> int | None:
    """Read the "Total" or "Used" count of the licence, or None if it is not configured."""
    output = read_output(run, ["scontrol", "--oneliner", "show", "licenses"])
    match = re.search(rf"^LicenseName={LICENSE_NAME}\s[^\n]*?\b{key}=(\d+)", output, re.MULTILINE)
    return int(match[1]) if match else None


def _read_job_rows(run: CommandRunner, fields: Sequence[str], *options: str) -> list[dict[str, str]]:
    """Terminate each field with a random token, so that no text in a job can forge a field or a row.

    The token is passed in the environment, because other users can read a command line.
    """
    token = f"|{secrets.token_hex(12)}|"
    environment = {"SQUEUE_FORMAT2": ",".join(f"{field}:{token}" for field in fields)}
    output = read_output(run, ["squeue", "--all", "--local", "--noheader", *options], environment)
    *values, remainder = output.split(token)
    if len(values) % len(fields) or remainder.strip():
        raise ValueError(f"squeue printed {len(values)} fields, which is not a multiple of {len(fields)}")
    values = ["" if value in _NULL_VALUES else value for value in values]
    values[:: len(fields)] = [value.strip() for value in values[:: len(fields)]]  # the previous row's newline
    return [
        dict(zip(fields, values[start : start + len(fields)], strict=True))
        for start in range(0, len(values), len(fields))
    ]


def _parse_job(row: dict[str, str], time_s: float, partitions: Mapping[str, PartitionSize]) -> SlurmJob:
    job_id, state = str(int(row["JobID"])), _STATES[row["State"]]
    if row["HetJobID"]:
        job_id = f"{int(row['HetJobID'])}+{int(row['HetJobOffset'])}"
    elif row["ArrayTaskID"]:
        job_id = f"{int(row['ArrayJobID'])}_{int(row['ArrayTaskID'])}"
    is_pending, priority, submit_s = state == "pending", int(row["PriorityLong"]), float(row["SubmitTime"])
    eligible_s = _parse_time(row["EligibleTime"], submit_s)
    # An update resets Reason until the next scheduling pass, so holds and dependencies are read from other fields.
    is_blocked = not priority or row["Dependency"] or eligible_s > time_s or row["Reason"].startswith(_BLOCKING_REASONS)
    license_w, other_licenses = _parse_licenses(row["Licenses"])
    admin_text, marker = parse_admin_comment(row["admin_comment"])
    gpus = re.search(r"gres/gpu=(\d+)", row["tres-alloc"])
    cpu_count, gpu_count = _parse_count(row["NumCPUs"]), int(gpus[1]) if gpus else 0
    node_counts = [_parse_count(row["NumNodes"])]
    if is_pending:
        node_counts.append(_parse_count(row["MaxNodes"]))
        if "node=1" in row["tres-alloc"].split(","):  # without -N, the requested minimum is one node
            cpus_per_task = max(_parse_count(row["cpus-per-task"] or "1"), 1)
            node_counts += [
                compute_max_node_count(partitions[name], cpu_count, cpus_per_task, gpu_count)
                for name in row["Partition"].split(",")
                if name in partitions
            ]
    return SlurmJob(
        id=job_id,
        state=state,
        raw_id=row["JobID"],
        het_id=row["HetJobID"] or None,
        name=_replace_invalid_bytes(row["Name"]),
        user=_replace_invalid_bytes(row["UserName"]),
        account=_replace_invalid_bytes(row["Account"]),
        partition=_replace_invalid_bytes(row["Partition"]),
        qos=row["QOS"],
        reason=row["Reason"],
        node_count=max(node_counts),
        cpu_count=cpu_count,
        gpu_count=gpu_count,
        node_names=expand_hostlist(row["NodeList"]) if row["NodeList"] and not is_pending else (),
        submit_s=submit_s,
        eligible_s=eligible_s,
        start_s=math.nan if is_pending else _parse_time(row["StartTime"], time_s),
        elapsed_s=_parse_duration_s(row["TimeUsed"], 0.0),
        time_limit_s=_parse_duration_s(row["TimeLimit"], math.inf),
        slurm_priority=priority,
        license_w=license_w,
        other_licenses=other_licenses,
        admin_text=admin_text,
        marker=marker,
        is_eligible=is_pending and not is_blocked,
    )


def _apply_array_throttles(run: CommandRunner, jobs: Sequence[SlurmJob]) -> None:
    """Clear `is_eligible` of the tasks beyond an array's %N, which `squeue --array` does not print."""
    tasks = [(job.id.partition("_"), job) for job in jobs if "_" in job.id]
    if not any(job.is_eligible for _, job in tasks):
        return
    throttles = {
        row["ArrayJobID"]: int(match[1])
        for row in _read_job_rows(run, ("ArrayJobID", "ArrayTaskID"), "--states=PENDING")
        if (match := re.search(r"%([1-9]\d*)", row["ArrayTaskID"]))
    }
    # squeue omits %N when it merges the records that an update of some tasks has split off.
    split_ids = {array_id for (array_id, _, _), job in tasks if job.is_eligible and job.raw_id != array_id}
    for array_id in sorted(split_ids - throttles.keys()):
        output = run(["scontrol", "show", "job", array_id], None).stdout  # empty if the array has ended
        if match := re.search(r"^JobId=\d+ ArrayJobId=\d+ ArrayTaskId=\S+ ArrayTaskThrottle=([1-9]\d*)", output, re.M):
            throttles[array_id] = int(match[1])
    task_counts = Counter(array_id for (array_id, _, _), job in tasks if job.state != "pending")
    for (array_id, _, _), job in sorted(tasks, key=lambda task: int(task[0][2])):
        if job.is_eligible and array_id in throttles:
            task_counts[array_id] += 1
            job.is_eligible = task_counts[array_id] <= throttles[array_id]


def _read_nodes(
    run: CommandRunner, reservations: Sequence[SlurmReservation]
) -> tuple[dict[str, bool], dict[str, float], dict[str, PartitionSize]]:
    """Return whether each node is usable, and the time limit and the size of each partition."""
    fields = "--Format=NodeList:|,StateComplete:|,PartitionName:|,Time:|,CPUs:|,Gres:|"
    own_nodes = {name for reservation in reservations if reservation.is_own for name in reservation.node_names}
    nodes, partition_limits_s, resources = {}, {}, defaultdict(list)
    for line in read_output(run, ["sinfo", "--all", "--local", "--noheader", "--Node", fields]).splitlines():
        name, state, partition, limit, cpus, gres, _ = (value.strip() for value in line.split("|"))
        is_in_maintenance = "maint" in state.lower() and name not in own_nodes
        nodes[name] = not (_UNUSABLE_NODE_STATE.search(state.lower()) or is_in_maintenance)
        partition_limits_s[partition] = _parse_duration_s(limit, math.inf)
        resources[partition].append((_parse_count(cpus), gres))
    return nodes, partition_limits_s, {name: summarize_partition(entries) for name, entries in resources.items()}


def _read_reservations(run: CommandRunner) -> list[SlurmReservation]:
    reservations = []
    for line in read_output(run, ["scontrol", "--oneliner", "show", "reservations"]).split("\n"):
        if match := re.match(r"ReservationName=(.*?) StartTime=(\d+) EndTime=(\S+) ", line):
            # Reversed, so that the first occurrence of a key takes precedence over text in the trailing Comment.
            fields = dict(reversed(re.findall(r" (Nodes|Licenses)=(?!\(null\))(\S+)", line[match.end() - 1 :])))
            node_names = expand_hostlist(fields["Nodes"]) if "Nodes" in fields else ()
            watts, _ = _parse_licenses(fields.get("Licenses", ""))
            end_s = _parse_time(match[3], math.inf)
            reservations.append(SlurmReservation(match[1], float(match[2]), end_s, watts, node_names))
    return reservations


@lru_cache(maxsize=4096)
def _parse_licenses(text: str) -> tuple[int, tuple[str, ...]]:
    """Return the count of the licence `watts`, and the other entries."""
    entries = [(entry, _WATTS.fullmatch(entry)) for entry in re.split("[,;]", text) if entry]
    watts = sum(int(match[1] or 1) for _, match in entries if match)
    return watts, tuple(entry for entry, match in entries if not match)


@lru_cache(maxsize=4096)
def _parse_duration_s(text: str, default_s: float) -> float:
    """Parse [[days-]hours:]minutes:seconds. UNLIMITED, NOT_SET and INVALID return `default_s`."""
    match = _DURATION.fullmatch(text)
    if not match:
        return default_s
    days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
    return 86400.0 * days + 3600 * hours + 60 * minutes + seconds


def _parse_time(text: str, default_s: float) -> float:
    return float(text) if text.isdecimal() else default_s


@lru_cache(maxsize=4096)
def _parse_count(text: str) -> int:
    """Parse a count such as "8" or "2K", or the upper end of a range."""
    match = re.search(r"([\d.]+)([KM]?)$", text)
    return round(float(match[1]) * {"": 1, "K": 2**10, "M": 2**20}[match[2]]) if match else 1


def _replace_invalid_bytes(text: str) -> str:
    return text if text.isascii() else text.encode(errors="surrogateescape").decode(errors="replace")
