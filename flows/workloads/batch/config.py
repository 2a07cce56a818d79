"""The keys of `[batch]`, which are also the options of `joulery batch`."""

import re
from datetime import date, datetime, time
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, Strict, model_validator

from flows.ingest.formats.cap import CapFormat
from flows.ingest.formats.job_log import LogFormat
from flows.ingest.formats.sweep import SweepFormat
from flows.ingest.slurm import hostlist
from flows.plugins import Plugin, UserPlugins, reserve_names
from flows.settings import Duration, InputPath, PositiveDuration, parse_duration, parse_pairs
from flows.workloads.base import Catalogue
from flows.workloads.batch.control_config import ControlConfig
from flows.workloads.batch.result import ENFORCED_POLICIES, RECORDED, USER
from flows.workloads.deferral import MaxDelay
from optim.caps import POLICIES, Tuning
from simcore.batch.state import MAX_NODES, MAX_POOLS
from simcore.frozen import Frozen, NonNegative, Positive

NodeCount = Annotated[int, Field(ge=1, le=MAX_NODES)]
CalibrationSource = Annotated[Literal["[calibration]"] | InputPath, Field(union_mode="left_to_right")]


def _split_names(value: Any) -> Any:
    """Parse a list that a command-line option gives as "a+b"."""
    return value.split("+") if isinstance(value, str) else value


def _parse_window_start(value: Any) -> Any:
    """Parse a time of day, a date or a duration."""
    if isinstance(value, str) and re.fullmatch(r"\d?\d:\d\d", value):
        return time.fromisoformat(value.zfill(5))
    if isinstance(value, date) or (isinstance(value, str) and re.match(r"\d{4}-", value)):
        return datetime.fromisoformat(str(value))
    return parse_duration(value)


def _check_hostlist(value: str) -> str:
    hostlist.expand_hostlist(value)
    return value


class NodePowerSettings(Frozen):
    """The power of a node. An unset key is derived from the sweep, the job log or the default profile."""

    sweep: InputPath | None = None
    devices: int = Field(default=1, ge=1, le=1024)  # swept devices per node
    base_w: NonNegative = 0.0  # the power of a busy node, excluding those devices
    busy_w: Positive | None = None  # used only without a sweep
    idle_w: NonNegative | None = None
    sleep_after: Duration | None = None  # nodes never sleep unless this is set
    sleep_w: NonNegative | None = None
    boot: Duration | None = None
    boot_w: NonNegative | None = None
    device: Literal["gpu", "cpu"] | None = None  # the swept device; its power limit is exported if this is set
    device_cap_w: int | None = Field(default=None, ge=1)  # overrides the exported power limit
    node_names: Annotated[str, AfterValidator(_check_hostlist)] | None = (
        None  # reservations are exported if this is set
    )

    @property
    def has_explicit_busy_power(self) -> bool:
        """Whether the keys give a busy node's power: `base_w` with a sweep, and `busy_w` without one."""
        return bool(self.base_w if self.sweep else self.busy_w)


class NodeTypeSettings(NodePowerSettings):
    """One type of node. An unset key is inherited from the section."""

    name: str
    count: NodeCount
    partitions: Annotated[tuple[str, ...], BeforeValidator(_split_names)] = ()


class BatchSettings(LogFormat, CapFormat, NodePowerSettings, Tuning):
    """The job log, the nodes, the power limit, the policy and the shed window."""

    jobs: InputPath
    queue: InputPath | None = None  # squeue output, as text or JSON
    nodes: NodeCount | None = None
    node_type: Annotated[
        tuple[Annotated[NodeTypeSettings, BeforeValidator(parse_pairs)], ...], Field(max_length=MAX_POOLS)
    ] = ()
    policy: Literal["fcfs", "easy", "paper", "plan", "recorded"] | None = None  # None selects plan
    user_policy: Plugin | None = None  # overrides `policy`
    user_policies: Annotated[UserPlugins, reserve_names((*POLICIES, *ENFORCED_POLICIES, RECORDED, USER))] = {}
    cap: InputPath | None = None
    cap_w: NonNegative | None = None
    catalogue: Catalogue | None = None  # from attribution
    calibration: CalibrationSource | None = None  # from `joulery calibrate`
    sweep_format: Annotated[SweepFormat, BeforeValidator(parse_pairs)] = SweepFormat()
    applications: Annotated[dict[str, str], BeforeValidator(parse_pairs)] = {}  # pattern of job names -> application
    compare: bool | None = None  # None enables it unless the log is large, as for `shed`
    shed: bool | None = None
    shed_from: Annotated[
        Annotated[time, Strict()] | Annotated[datetime, Strict()] | float | None, BeforeValidator(_parse_window_start)
    ] = None
    shed_for: PositiveDuration | None = None
    shed_every: PositiveDuration | None = None
    max_delay: MaxDelay = 0.0  # if positive, makes `controller` the headline
    control: Annotated[ControlConfig, BeforeValidator(parse_pairs)] | None = None  # makes `controller` the headline

    @property
    def has_controller(self) -> bool:
        """Whether `joulery control` enforces the plan. Nothing else can defer jobs."""
        return bool(self.control or self.max_delay)

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.cap and self.cap_w is not None:
            raise ValueError("cap and cap_w are both set. Keep one")
        total_count = sum(entry.count for entry in self.node_type)
        if total_count and self.nodes not in (None, total_count):
            raise ValueError(f"nodes is {self.nodes}, but the counts in node_type sum to {total_count}. Remove nodes")
        if len({entry.name for entry in self.node_type}) < len(self.node_type):
            raise ValueError("two entries of node_type have the same name. Rename one")
        if self.node_type and (self.node_names or len({entry.node_names is None for entry in self.node_type}) > 1):
            raise ValueError(
                "node_names must be set in each node type, or in none, and not in the section. Give each its own"
            )
        if self.shed_from is not None and self.shed_for is None:
            raise ValueError('shed_from needs shed_for, the length of the window, such as "4h"')
        if self.shed_every and self.shed_from is None:
            raise ValueError("shed_every needs shed_from, the start of the first window")
        return self

    def resolve_node_types(self, node_count: int | None) -> list[NodeTypeSettings]:
        """Return the node types with inherited keys filled in, or one type of `node_count` nodes if there are none."""
        inherited = {key: getattr(self, key) for key in NodePowerSettings.model_fields}
        return [
            entry.model_copy(
                update={key: value for key, value in inherited.items() if key not in entry.model_fields_set}
            )
            for entry in self.node_type or [NodeTypeSettings.model_validate({"name": "node", "count": node_count})]
        ]
