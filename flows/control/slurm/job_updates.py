"""Builds the `scontrol update` calls for jobs: only the fields that change, and one call for equal changes."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import batched
from typing import NamedTuple

from flows.control.slurm.actions import Action
from flows.control.slurm.marker import Marker, format_admin_comment
from flows.control.slurm.state import LICENSE_NAME, SlurmJob
from flows.ingest.slurm.hostlist import compress_hostlist

MAX_IDS_PER_CALL = 1000


class JobFields(NamedTuple):
    """The fields of a job that are updated together."""

    license_w: int
    time_limit_s: float
    marker: Marker


class JobUpdate(NamedTuple):
    """The `Key=value` arguments for one job. With none, no call is made."""

    job_id: str
    arguments: tuple[str, ...]
    reason: str


def get_job_fields(job: SlurmJob) -> JobFields:
    """Return the current values."""
    return JobFields(job.license_w, job.time_limit_s, job.marker)


def set_time_limit(job: SlurmJob, fields: JobFields, time_limit_s: float) -> JobFields:
    """Return `fields` with a time limit in whole minutes, and with the owner's limit in the marker if it differs."""
    requested_s = job.requested_limit_s
    if requested_s < time_limit_s < math.inf:
        time_limit_s = 60 * math.ceil(time_limit_s / 60)
        marker = fields.marker._replace(limit=requested_s, extended=time_limit_s)
        return JobFields(fields.license_w, time_limit_s, marker)
    return JobFields(fields.license_w, requested_s, fields.marker._replace(limit=0, extended=0))


def format_changes(job: SlurmJob, old: JobFields, new: JobFields) -> tuple[str, ...]:
    """Return the arguments that change `old` to `new`, keeping the other licences and the administrator's text."""
    arguments = []
    if new.time_limit_s != old.time_limit_s:
        arguments.append(f"TimeLimit={math.ceil(new.time_limit_s / 60)}")
    if new.license_w != old.license_w:
        watts = [f"{LICENSE_NAME}:{new.license_w}"] if new.license_w else []
        arguments.append(f"Licenses={','.join([*job.other_licenses, *watts])}")
    if new.marker != old.marker:
        arguments.append(f"AdminComment={format_admin_comment(job.admin_text, new.marker)}")
    return tuple(arguments)


def build_batched_updates(
    updates: Iterable[JobUpdate], *, is_loosening: bool = False, requires_previous: bool = False
) -> list[Action]:
    """Merge the updates that have equal arguments, in the order of their first occurrence."""
    groups = defaultdict[tuple[str, ...], list[JobUpdate]](list)
    for update in updates:
        if update.arguments:
            groups[update.arguments].append(update)
    actions = []
    for arguments, group in groups.items():
        for batch in batched(group, MAX_IDS_PER_CALL, strict=False):
            job_ids = tuple(update.job_id for update in batch)
            command = ("scontrol", "update", f"JobId={format_job_ids(job_ids)}", *arguments)
            reason = "; ".join(dict.fromkeys(update.reason for update in batch))
            actions.append(Action("job", command, reason, job_ids, is_loosening, requires_previous=requires_previous))
    return actions


def format_job_ids(job_ids: Sequence[str]) -> str:
    """Join IDs with commas, with the tasks of an array as ranges, such as "7,8_[1-4,6]"."""
    tasks = sorted((job_id for job_id in job_ids if "_" in job_id), key=lambda task: list(map(int, task.split("_"))))
    return ",".join(filter(None, [*(job_id for job_id in job_ids if "_" not in job_id), compress_hostlist(tasks)]))
