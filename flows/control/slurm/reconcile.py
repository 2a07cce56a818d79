"""Turns the difference between Slurm's state and the policy's decisions into ordered actions."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import batched
from typing import Literal, NamedTuple

from flows.control.slurm.actions import Action
from flows.control.slurm.job_updates import (
    MAX_IDS_PER_CALL,
    JobFields,
    JobUpdate,
    build_batched_updates,
    format_changes,
    format_job_ids,
    get_job_fields,
    set_time_limit,
)
from flows.control.slurm.marker import Marker
from flows.control.slurm.reservations import build_deletion, format_time, plan_reservations
from flows.control.slurm.setup_files import render_node_script
from flows.control.slurm.state import PRIORITY_BASE, ClusterState, Device, SlurmJob
from flows.ingest.slurm.hostlist import compress_hostlist
from optim.control.problem import Decisions, JobDecision, Snapshot

_SUSPEND_PREFIX = "joulery_suspend_"


class _Change(NamedTuple):
    """The target of one started job."""

    job: SlurmJob
    target: JobFields
    reason: str

    @property
    def needs_node_script(self) -> bool:
        return self.target.marker.cap != self.job.marker.cap or bool(self.job.marker.unconfirmed)

    @property
    def raises_power(self) -> bool:
        old_cap_w, new_cap_w = self.job.cap_w or math.inf, self.target.marker.cap or math.inf
        # An unconfirmed cap with unchanged licences may be an increase that was skipped.
        is_retry = new_cap_w == old_cap_w and self.target.license_w >= self.job.license_w
        return self.needs_node_script and (new_cap_w > old_cap_w or is_retry)


def plan_actions(state: ClusterState, snapshot: Snapshot, decisions: Decisions, device: Device) -> list[Action]:
    """Plan the commands that make Slurm match `decisions`.

    The order keeps every intermediate state within the cap: reservations grow, running jobs slow down or are suspended,
    pending jobs are updated, jobs resume or speed up, and reservations shrink.

    Args:
        state: The state that `snapshot` was built from.
        snapshot: The policy's input, whose curves give each job's highest cap.
        decisions: The policy's output.
        device: What a device cap applies to.

    Returns:
        The actions, in order. There are none if nothing differs.
    """
    highest_caps_w = {job.id: job.curve.cap_w[-1] for job in snapshot.jobs if job.id in decisions.jobs}
    suspended_ids = _select_suspended_ids(state, decisions.jobs)
    pending, changes, suspended, resumed = [], [], [], []
    for job in state.jobs:
        decision = decisions.jobs.get(job.id)
        if job.id in decisions.begin_times_s:
            pending.append(_set_begin_time(job, decisions.begin_times_s[job.id], state.time_s))
            continue
        if job.state == "pending" and "MaxWall" in job.reason and job.requested_limit_s < job.time_limit_s:
            pending.append(_revert_extension(job))
        if job.state == "running" and job.id in suspended_ids:
            # A failure of the node script must not prevent the suspension, so the cap stays as it is.
            target = get_job_fields(job)._replace(marker=job.marker._replace(suspended=1))
            suspended.append(_Change(job, target, decision.reason if decision else "another component is suspended"))
            continue
        if decision is None:
            continue
        cap_w = round(decision.cap_w, 3) if decision.cap_w < highest_caps_w[job.id] else 0
        marker = job.marker._replace(cap=cap_w, unconfirmed=0, suspended=0)
        target = JobFields(min(decision.licence_w, state.license_total_w or 0), job.time_limit_s, marker)
        # job_submit.lua detects a concurrent start only in an update that also sets the controller's priority.
        if job.is_eligible and not job.has_priority_override:
            pending.append(_update_pending_job(job, target, decision, state.partition_limits_s))
        elif job.state == "running":
            changes.append(_Change(job, _set_running_time_limit(job, target, decision.time_limit_s), decision.reason))
        elif job.is_suspended_by_controller and job.id not in suspended_ids:
            target = _set_running_time_limit(job, target, decision.time_limit_s)
            if 0 < cap_w < (job.cap_w or math.inf) or job.marker.unconfirmed:
                # The cap must hold before the job runs, so it resumes in the next cycle.
                target = JobFields(job.license_w, target.time_limit_s, target.marker._replace(suspended=1))
                changes.append(_Change(job, target, decision.reason))
            else:
                resumed.append(_Change(job, target, decision.reason))
    waiting_het_ids = {change.job.het_id for change in changes if change.job.state == "suspended"} - {None}
    resumed = [change for change in resumed if change.job.het_id not in waiting_het_ids]

    growth, shrinkage = plan_reservations(state, decisions.reservations)
    reserved_w = sum(entry.watts for entry in decisions.reservations if entry.start_s <= state.time_s < entry.end_s)
    suspended_w = sum(job.license_w for job in state.jobs if job.state == "suspended" or job.id in suspended_ids)
    max_used_w = (state.license_total_w or 0) - reserved_w + suspended_w
    return [
        *growth,
        *_plan_changes([change for change in changes if not change.raises_power], device),
        *_plan_suspensions(state, suspended),
        *build_batched_updates(pending, is_loosening=True),
        *_plan_resumptions(resumed),
        *_plan_changes([*resumed, *(change for change in changes if change.raises_power)], device, max_used_w),
        *_delete_suspension_reservations(state, suspended_ids, resumed),
        *shrinkage,
    ]


def plan_removal(state: ClusterState, device: Device) -> list[Action]:
    """Plan the commands that remove every licence request, cap, priority, begin time, suspension and reservation.

    A started job keeps its extended time limit, which it needs for the time that it ran slowly.

    Args:
        state: The current state.
        device: What a device cap applies to.

    Returns:
        The actions, in order.
    """
    reason = "the controller is being removed"
    pending, changes = [], []
    for job in state.jobs:
        if job.state == "pending":
            target = JobFields(0, job.requested_limit_s, Marker())
            arguments = format_changes(job, get_job_fields(job), target)
            if job.has_own_begin_time(state.time_s) and job.eligible_s > state.time_s:
                arguments += ("StartTime=now",)
            pending.append(JobUpdate(job.id, arguments, reason))
        elif job.state != "completing":
            # Slurm rejects a change to the licences of a suspended job.
            license_w = 0 if job.state == "running" or job.is_suspended_by_controller else job.license_w
            changes.append(_Change(job, JobFields(license_w, job.time_limit_s, Marker()), reason))
    # On a job that is not held, `release` makes Slurm calculate the priority again.
    prioritized_ids = [job.id for job in state.jobs if job.state == "pending" and job.priority]
    resumed = [change for change in changes if change.job.is_suspended_by_controller]
    other_reservations = [
        entry for entry in state.reservations if entry.is_own and not entry.name.startswith(_SUSPEND_PREFIX)
    ]
    return [
        *_plan_resumptions(resumed),
        *(replace(action, is_critical=False) for action in _plan_changes(changes, device)),
        *(
            Action("job", ("scontrol", "release", format_job_ids(job_ids)), reason, job_ids)
            for job_ids in batched(prioritized_ids, MAX_IDS_PER_CALL, strict=False)
        ),
        *build_batched_updates(pending),
        *_delete_suspension_reservations(state, set(), resumed),
        *(build_deletion(entry.name, reason) for entry in other_reservations),
    ]


def _update_pending_job(
    job: SlurmJob, target: JobFields, decision: JobDecision, partition_limits_s: Mapping[str, float]
) -> JobUpdate:
    # A job above MaxTime would never start. The rest of the extension follows when it runs.
    max_limit_s = min(partition_limits_s.get(name, math.inf) for name in job.partition.split(","))
    target = set_time_limit(job, target, 0 if job.marker.fixed else min(decision.time_limit_s, max_limit_s))
    arguments = format_changes(job, get_job_fields(job), target)
    if decision.priority and (arguments or decision.priority != job.priority):
        # job_submit.lua rejects the whole update if it has such a priority and the job has since started or been held.
        arguments += (f"Priority={PRIORITY_BASE + decision.priority}",)
    return JobUpdate(job.id, arguments, decision.reason)


def _set_begin_time(job: SlurmJob, begin_s: float, now_s: float) -> JobUpdate:
    fields = get_job_fields(job)
    target = fields._replace(marker=job.marker._replace(begin=math.floor(begin_s), new=0))
    reason = "energy costs less then" if begin_s > now_s else "no later start is worth its delay"
    return JobUpdate(job.id, (*format_changes(job, fields, target), f"StartTime={format_time(begin_s, now_s)}"), reason)


def _revert_extension(job: SlurmJob) -> JobUpdate:
    target = set_time_limit(job, JobFields(job.license_w, job.time_limit_s, job.marker._replace(fixed=1)), 0)
    reason = "the extended time limit exceeds MaxWall, so it is extended once the job runs"
    return JobUpdate(job.id, format_changes(job, get_job_fields(job), target), reason)


def _set_running_time_limit(job: SlurmJob, target: JobFields, time_limit_s: float) -> JobFields:
    """Never shorten the limit to less than a minute after the time that has elapsed."""
    return set_time_limit(job, target, max(time_limit_s, min(job.time_limit_s, job.elapsed_s + 60)))


def _plan_changes(changes: Sequence[_Change], device: Device, max_used_w: int | None = None) -> list[Action]:
    """Update started jobs. `max_used_w` is given for changes that raise power.

    While a device cap changes, the job has the larger of its old and new licences and time limits, and its marker is
    unconfirmed. After a crash or a failure at any step, the next cycle therefore runs the node script again.
    """
    is_loosening = max_used_w is not None
    increases: list[JobUpdate] = []
    decreases: list[JobUpdate] = []
    confirmations = []
    for change in changes:
        job, target, reason = change
        current = get_job_fields(job)
        if not change.needs_node_script:
            update = JobUpdate(job.id, format_changes(job, current, target), reason)
            (decreases if target.license_w < job.license_w else increases).append(update)
            continue
        interim = JobFields(max(job.license_w, target.license_w), 0, target.marker._replace(unconfirmed=1))
        interim = set_time_limit(job, interim, max(job.time_limit_s, target.time_limit_s))
        increases.append(JobUpdate(job.id, format_changes(job, current, interim), reason))
        confirmations.append(JobUpdate(job.id, format_changes(job, interim, target), reason))

    actions = build_batched_updates(increases, is_loosening=is_loosening, requires_previous=is_loosening)
    if capped_jobs := [change.job for change in changes if change.needs_node_script]:
        reason = "; ".join(dict.fromkeys(change.reason for change in changes if change.needs_node_script))
        arguments, job_ids = _format_node_command(capped_jobs, device), tuple(job.id for job in capped_jobs)
        actions.append(
            Action("device", arguments, reason, job_ids, is_loosening, False, is_loosening, max_used_w=max_used_w)
        )
    actions = [replace(action, is_critical=not is_loosening) for action in actions]
    return actions + build_batched_updates([*confirmations, *decreases], is_loosening=True, requires_previous=True)


def _format_node_command(jobs: Sequence[SlurmJob], device: Device) -> tuple[str, ...]:
    """Use `--no-allocate`, because Slurm denies even root a step in another user's job."""
    node_names = sorted({name for job in jobs for name in job.node_names})
    options = (f"--nodelist={compress_hostlist(node_names)}", f"--nodes={len(node_names)}", "--ntasks-per-node=1")
    script = render_node_script(device, is_hook=False)
    return ("srun", "--no-allocate", "--quiet", "--chdir=/", "--mpi=none", *options, "/bin/sh", "-c", script)


def _select_suspended_ids(state: ClusterState, decisions: Mapping[str, JobDecision]) -> set[str]:
    """Return the jobs that should be suspended. Slurm suspends a heterogeneous job only as a whole."""
    jobs = [job for job in state.jobs if job.state == "running" or job.is_suspended_by_controller]
    whole_ids = {job.het_id or job.id for job in jobs if job.id in decisions and decisions[job.id].is_suspended}
    return {job.id for job in jobs if (job.het_id or job.id) in whole_ids}


def _plan_suspensions(state: ClusterState, changes: Sequence[_Change]) -> list[Action]:
    """Reserve each job's nodes first, because Slurm would give those of a suspended job to another."""
    names = {entry.name for entry in state.reservations}
    actions = build_batched_updates(
        JobUpdate(job.id, format_changes(job, get_job_fields(job), target), reason) for job, target, reason in changes
    )
    for job, _, reason in changes:
        if (name := _SUSPEND_PREFIX + job.raw_id) not in names:
            fields = ("StartTime=now", "Duration=UNLIMITED", f"Nodes={compress_hostlist(job.node_names)}", "Users=root")
            arguments = ("scontrol", "create", f"ReservationName={name}", *fields, "Flags=MAINT,IGNORE_JOBS")
            actions.append(Action("reservation", arguments, reason, (job.id,), is_critical=True))
    return actions + [replace(action, is_critical=True) for action in _build_whole_job_actions("suspend", changes)]


def _plan_resumptions(changes: Sequence[_Change]) -> list[Action]:
    return [replace(action, is_loosening=True) for action in _build_whole_job_actions("resume", changes)]


def _build_whole_job_actions(kind: Literal["suspend", "resume"], changes: Sequence[_Change]) -> list[Action]:
    groups: dict[str, list[_Change]] = {}
    for change in changes:
        groups.setdefault(change.job.het_id or change.job.id, []).append(change)
    return [
        Action(kind, ("scontrol", kind, job_id), group[0].reason, job_ids, requires_previous=True)
        for job_id, group in groups.items()
        if (job_ids := tuple(change.job.id for change in group))
    ]


def _delete_suspension_reservations(
    state: ClusterState, suspended_ids: set[str], resumed: Sequence[_Change]
) -> list[Action]:
    """Delete the reservations of jobs that have resumed or ended."""
    resumed_ids = {_SUSPEND_PREFIX + change.job.raw_id: change.job.id for change in resumed}
    jobs = (job for job in state.jobs if job.id in suspended_ids or job.is_suspended_by_controller)
    required_names = {_SUSPEND_PREFIX + job.raw_id for job in jobs} - resumed_ids.keys()
    return [
        replace(
            build_deletion(entry.name, "the job is no longer suspended"),
            job_ids=(resumed_ids[entry.name],) if entry.name in resumed_ids else (),
            requires_previous=True,
        )
        for entry in state.reservations
        if entry.is_own and entry.name.startswith(_SUSPEND_PREFIX) and entry.name not in required_names
    ]
