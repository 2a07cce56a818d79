"""The state of a Slurm cluster. Times are epoch seconds."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from flows.control.slurm.marker import Marker
from optim.control.problem import MAX_PRIORITY

LICENSE_NAME = "watts"
PRIORITY_BASE = 4_294_910_000  # above the first priority of priority/basic, 0xFFFEFFFF, and below 2**32 - MAX_PRIORITY
_MAX_RELEASE_LAG_S = 5.0  # Slurm raises a past begin time to the time of the update
_OWN_RESERVATION = re.compile(r"joulery_([0-9]+|barrier|suspend_[0-9]+)")

type JobState = Literal["pending", "running", "suspended", "completing"]
type Device = Literal["gpu", "cpu"]


@dataclass(slots=True)
class SlurmJob:
    """A job, an array task or a component of a heterogeneous job.

    Attributes:
        id: The ID that scontrol accepts, such as "12", "12_3" or "12+0".
        raw_id: The numeric ID. Pending tasks of an array may share it.
        het_id: The ID of the heterogeneous job that this is a component of.
        node_count: For a pending job, the upper end of its range, or if it gave none, the smallest nodes that it
            would fill.
        eligible_s: The time since which the job may start, or `submit_s` if there is none.
        start_s: NaN for a pending job.
        elapsed_s: The runtime so far, without suspensions.
        time_limit_s: The current time limit, which may be infinite.
        slurm_priority: Slurm's priority, which is 0 for a held job.
        license_w: The count of the licence `watts`.
        other_licenses: The job's other licences, as Slurm lists them.
        admin_text: AdminComment without the marker.
        is_eligible: Whether the job is pending, and no hold, begin time, dependency, throttle or limit blocks it.
    """

    id: str
    state: JobState
    raw_id: str = ""
    het_id: str | None = None
    name: str = ""
    user: str = ""
    account: str = ""
    partition: str = ""
    qos: str = ""
    reason: str = ""
    node_count: int = 1
    cpu_count: int = 1
    gpu_count: int = 0
    node_names: Sequence[str] = ()
    submit_s: float = 0.0
    eligible_s: float = 0.0
    start_s: float = math.nan
    elapsed_s: float = 0.0
    time_limit_s: float = math.inf
    slurm_priority: int = 1
    license_w: int = 0
    other_licenses: Sequence[str] = ()
    admin_text: str = ""
    marker: Marker = field(default_factory=Marker)
    is_eligible: bool = False

    @property
    def requested_limit_s(self) -> float:
        """The last time limit that the owner or an administrator set."""
        return self.marker.limit if self.marker.extended == self.time_limit_s > 0 else self.time_limit_s

    @property
    def cap_w(self) -> float | None:
        """The device cap that the controller set."""
        return self.marker.cap or None

    @property
    def priority(self) -> int:
        """The `JobDecision.priority` that is in effect, or 0."""
        priority = self.slurm_priority - PRIORITY_BASE
        return priority if 0 < priority <= MAX_PRIORITY else 0

    @property
    def has_priority_override(self) -> bool:
        """Whether an administrator set a priority above the controller's range."""
        return self.slurm_priority > PRIORITY_BASE + MAX_PRIORITY

    def has_own_begin_time(self, now_s: float) -> bool:
        """Return whether the job is pending, and nobody has changed the begin time that the controller set."""
        begin_s = self.marker.begin
        max_begin_s = max(begin_s, min(begin_s + _MAX_RELEASE_LAG_S, now_s))
        return self.state == "pending" and 0 < begin_s <= self.eligible_s <= max_begin_s

    @property
    def is_suspended_by_controller(self) -> bool:
        """Whether the controller may resume the job."""
        return self.state == "suspended" and bool(self.marker.suspended)


@dataclass(frozen=True)
class SlurmReservation:
    """A reservation of `watts` licences, of nodes, or of both."""

    name: str
    start_s: float
    end_s: float
    watts: int = 0
    node_names: Sequence[str] = ()

    @property
    def is_own(self) -> bool:
        """Whether the controller created it."""
        return bool(_OWN_RESERVATION.fullmatch(self.name))


@dataclass(frozen=True)
class ClusterState:
    """What the controller reads in one cycle.

    Attributes:
        time_s: The time at which the jobs were read.
        jobs: The jobs that have not finished.
        nodes: By name, whether the node is usable: not drained, down or in somebody else's maintenance.
        reservations: The controller's and everybody else's.
        license_total_w: The count of the licence in slurm.conf, or None if it is not configured.
        partition_limits_s: The MaxTime of each partition.
    """

    time_s: float
    jobs: Sequence[SlurmJob]
    nodes: Mapping[str, bool]
    reservations: Sequence[SlurmReservation]
    license_total_w: int | None
    partition_limits_s: Mapping[str, float] = field(default_factory=dict)
