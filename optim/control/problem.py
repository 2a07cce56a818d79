"""The input and output of one control cycle.

Times are seconds on one clock, such as the Unix epoch. All watts are licence watts: power above that of idle nodes.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from pydantic import Field

from joulery_values.arguments import convert_fields
from joulery_values.display import format_record
from optim.cost_signal import MAX_DELAY_S, CostSignal
from simcore.frozen import Frozen
from simcore.steps import StepPower

MAX_PRIORITY = 10_000
MAX_RESERVATIONS = 4


class ControlSettings(Frozen):
    """The settings of the controller's policy, and of the Slurm scheduler that the simulation assumes.

    Attributes:
        interval_s: The time between cycles.
        suspend: Whether jobs are suspended if their lowest caps still exceed the limit.
        energy_weight: The percentage of a job's runtime that 1% of its energy is worth.
        queue_depth: The number of pending jobs that get a priority, a cap and predicted watts.
        overdue_after_s: A job is overdue after waiting this long plus twice its expected runtime.
        backfill_interval_s: Slurm's `bf_interval`. Only the simulation uses it.
        max_delay_s: How long after its submission a job may be deferred for a lower marginal cost.
    """

    interval_s: float = Field(default=30.0, ge=0.01, le=86400)
    suspend: bool = False
    energy_weight: float = Field(default=0.4, ge=1e-3, le=1e3)
    queue_depth: int = Field(default=100, ge=1, le=10_000)
    overdue_after_s: float = Field(default=43200.0, ge=0, le=1e9)
    backfill_interval_s: float = Field(default=30.0, ge=0.01, le=86400)
    max_delay_s: float = Field(default=0.0, ge=0, le=MAX_DELAY_S)


class JobCurve(NamedTuple):
    """A job's power and runtime at each device cap.

    Attributes:
        cap_w: The device caps, in increasing order. `(math.inf,)` if the job cannot be capped.
        watts: The power of the whole job above that of its idle nodes.
        slowdown: The runtime relative to that at the last cap.
    """

    cap_w: Sequence[float]
    watts: Sequence[float]
    slowdown: Sequence[float]


@dataclass(frozen=True, slots=True)
class Job:
    """A job as Slurm has it now.

    Attributes:
        id: A unique key.
        state: A suspended job is one that the controller suspended. Any other suspended job counts as running.
        node_type: A key of `Snapshot.node_counts`.
        nodes: The node count, times the share of each node.
        curve: The power and runtime at each cap.
        submit_s: The time at which the job became eligible.
        requested_limit_s: The owner's time limit, which applies at the highest cap. It may be infinite.
        time_limit_s: The current time limit. None means `requested_limit_s`.
        start_s: The start of a running or suspended job, plus the time that it has been suspended.
        licence_w: The licences that the job requests or holds.
        cap_w: The device cap that the controller set. None means the highest.
        priority: The `JobDecision.priority` that is in effect, or 0.
        is_eligible: False for a pending job that is held, or waits for a dependency, a begin time or a limit.
        user: Used with `name` to find similar finished jobs.
        name: The job's name.
        begin_s: The begin time that the controller set, which applies if `max_begin_s` is in the future.
        max_begin_s: The latest begin time that the controller may set. 0 for a job that it must not defer.
        is_new: Whether the job is held since its submission for the controller to select its begin time.
    """

    id: str
    state: Literal["pending", "running", "suspended"]
    node_type: str
    nodes: float
    curve: JobCurve
    submit_s: float
    requested_limit_s: float
    time_limit_s: float | None = None
    start_s: float = math.nan
    licence_w: int = 0
    cap_w: float | None = None
    priority: int = 0
    is_eligible: bool = True
    user: str = ""
    name: str = ""
    begin_s: float = 0.0
    max_begin_s: float = 0.0
    is_new: bool = False

    def __post_init__(self) -> None:
        convert_fields(self)


class FinishedJob(NamedTuple):
    """A job that has ended.

    Attributes:
        user: The job's owner.
        name: The job's name.
        nodes: The node count.
        requested_limit_s: The time limit that the owner requested, in seconds.
        runtime_s: The runtime at the highest cap, in seconds.
    """

    user: str
    name: str
    nodes: float
    requested_limit_s: float
    runtime_s: float


@dataclass(frozen=True)
class Snapshot:
    """The state of the cluster.

    Attributes:
        now_s: The current time in seconds, on the clock of the jobs' times. Dates are rejected: pass Unix times.
        jobs: The running, suspended and pending jobs, in the order in which Slurm starts jobs of equal priority.
        node_counts: The usable nodes of each type, busy or idle.
        limit: The watts available to jobs, with times counted from `now_s`. Negative values count as 0.
        licence_total_w: The count of the licence in slurm.conf.
        finished: Recently finished jobs, oldest first. Without them, a job's expected runtime is its time limit.
        cost_signal: The marginal cost, on the clock of `now_s`. Without it, no job is deferred.
    """

    now_s: float
    jobs: Sequence[Job]
    node_counts: Mapping[str, float]
    limit: StepPower
    licence_total_w: int
    finished: Sequence[FinishedJob] = ()
    cost_signal: CostSignal | None = None

    __repr__ = format_record

    def __post_init__(self) -> None:
        convert_fields(self)


@dataclass(frozen=True, slots=True)
class JobDecision:
    """The target state of one job.

    Attributes:
        licence_w: The licences, at least 1.
        cap_w: The device cap, one of `JobCurve.cap_w`.
        time_limit_s: The time limit: whole minutes, or infinite.
        priority: From 1 to `MAX_PRIORITY`, highest first, all above Slurm's own priorities. 0 for a started job.
        is_suspended: Whether the job should be suspended.
        reason: Why, for the log.
    """

    licence_w: int
    cap_w: float
    time_limit_s: float
    priority: int
    is_suspended: bool
    reason: str


class Reservation(NamedTuple):
    """A licence reservation.

    Attributes:
        start_s: The start, in seconds. At or before now, the reservation is active.
        end_s: The end, in seconds.
        watts: The reserved power, in watts.
        reason: Why, for the log.
    """

    start_s: float
    end_s: float
    watts: int
    reason: str


@dataclass(frozen=True)
class Decisions:
    """The target state of Slurm.

    Attributes:
        jobs: By job ID: every started job, and the pending jobs near the head of the queue. Others stay as they are.
        reservations: At most `MAX_RESERVATIONS`, by start. They overlap, and their sum is the withheld power.
        planned_w: The sum of the licences of the running jobs that are not suspended.
        excess_w: By how much `planned_w` still exceeds the present limit, or 0.
        begin_times_s: By job ID, the begin times that change. `Snapshot.now_s` releases a job.
    """

    jobs: Mapping[str, JobDecision]
    reservations: Sequence[Reservation]
    planned_w: int
    excess_w: int
    begin_times_s: Mapping[str, float] = field(default_factory=dict)

    __repr__ = format_record
