"""The keys of `[services]`."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_serializer, field_validator, model_validator
from pydantic.json_schema import SkipJsonSchema

from flows.errors import suggest_name
from flows.ingest.formats.demand_columns import TraceFormat
from flows.ingest.prometheus.promql import check_selector
from flows.ingest.prometheus.query import Address, Query, SeriesPath
from flows.plugins import UserPlugins
from flows.settings import Duration, InputPath, PositiveDuration, parse_duration, profile, select_policies
from flows.training import TrainingSettings
from optim.placement.policies.catalogue import BUILT_IN_POLICIES
from simcore.cluster import MAX_SERVERS, MAX_SWITCHES
from simcore.frozen import Frozen, NonNegative, Positive
from simcore.hardware import SleepState, Timers
from simcore.jobs import Job
from simcore.system import MAX_SERVICES

MAX_FAT_TREE_K = 48  # the largest fat tree within the cluster's limits
FLEET_POLICIES = ("plan", "autoscaler", "autoscaler-tuned", "always-on")
_MIN_BOOT_S = 30.0  # a sleep state with at least this wake time describes a commodity server

Hardware = Literal["commodity", "popcorns"]
Racks = tuple[int | str, ...]  # indices from 0, ranges such as "0-7", or the names of their switches


def _resolve_job(value: object) -> object:
    """Replace the name of a built-in job with its definition."""
    jobs = profile("jobs")
    if isinstance(value, str) and value not in jobs:
        raise ValueError(
            f"there is no job '{value}'. {suggest_name(value, jobs)} A custom job is a table with `roles`."
        )
    return jobs[value] if isinstance(value, str) else value


def _parse_timers(value: object) -> object:
    """Parse the durations. `port_s` defaults to 0, because a card's timers start only when its ports are idle."""
    if not isinstance(value, dict):
        return value
    lists = {key: [*map(parse_duration, times)] for key, times in value.items() if isinstance(times, list | tuple)}
    return {"port_s": 0.0} | {key: parse_duration(duration) for key, duration in value.items()} | lists


def _check_deployment(name: str) -> str:
    if len(name) > 253 or not all(re.fullmatch(r"[a-z0-9]([-a-z0-9]*[a-z0-9])?", part) for part in name.split(".")):
        raise ValueError(f"{name!r} is not a Kubernetes name. Use lower-case letters, digits, '-' and '.'.")
    return name


class Arrivals(Frozen):
    """Synthetic demand: Poisson or, with a `burst_factor`, Markov-modulated."""

    rate_per_s: Positive
    length: PositiveDuration = 3600.0
    burst_factor: Positive = 1.0
    burst: Annotated[PositiveDuration, Field(ge=0.01)] = 10.0
    calm: Annotated[PositiveDuration, Field(ge=0.01)] = 20.0


class Pin(Frozen):
    """Restricts a role to the servers in `racks` that have the server type `type`."""

    racks: Racks = ()
    type: str | None = None


class AutoscalerKeys(Frozen):
    """The settings of the reactive autoscaler that the site runs today. The defaults are the Kubernetes HPA's."""

    target_utilization: float = Field(default=0.7, gt=0, le=1)
    scale_down_delay: Annotated[Duration, Field(le=3600)] = 300.0


class ServiceSettings(TraceFormat):
    """The keys of one `[[services.service]]`."""

    name: str | None = None
    demand: SeriesPath | None = None
    series: str | None = None  # selects one series of the trace
    arrivals: Arrivals | None = None
    scale: Positive = 1.0
    job: Annotated[Job, BeforeValidator(_resolve_job), Field(validate_default=True)] = "web-service"  # type: ignore[assignment]
    pins: dict[str, Pin] = {}
    p99_latency: PositiveDuration | None = None
    min_servers: int = Field(default=1, ge=1, le=MAX_SERVERS)
    autoscaler: AutoscalerKeys = AutoscalerKeys()
    deployment: Annotated[str, AfterValidator(_check_deployment)] | None = None
    prometheus: Address | None = None
    request_counter: Annotated[str, AfterValidator(check_selector)] | None = None
    demand_query: SkipJsonSchema[Query | None] = Field(default=None, exclude=True)  # set by `flows.sources`


class LeafSpine(Frozen):
    """A two-tier network in which every leaf switch is linked to every spine switch."""

    leaves: int = Field(ge=1, le=MAX_SWITCHES)
    spines: int = Field(ge=1, le=64)
    servers_per_leaf: int = Field(ge=1)
    uplink_gbps: Positive | None = None

    @model_validator(mode="after")
    def _check_server_count(self) -> Self:
        if (server_count := self.leaves * self.servers_per_leaf) > MAX_SERVERS:
            raise ValueError(f"leaves * servers_per_leaf is {server_count:,} servers; the limit is {MAX_SERVERS:,}")
        return self


class ServerSettings(Frozen):
    """A server type, as overrides of the server in the profile of `hardware`."""

    racks: Racks = ()
    cores: int | None = None
    idle_w: NonNegative | None = None
    peak_w: NonNegative | None = None
    load_watts: dict[float, NonNegative] | None = None
    speed: Positive | None = None
    gbps: Positive | None = None
    sleep: tuple[SleepState, ...] | None = None


class ServicesSettings(ServiceSettings, TrainingSettings):
    """The keys of `[services]`. Those of `ServiceSettings` are the defaults for each entry of `service`."""

    hardware: Hardware | None = None
    service: tuple[ServiceSettings, ...] = Field(default=(), max_length=MAX_SERVICES)
    validate_last: PositiveDuration | None = None
    period: PositiveDuration | None = None
    solver_time_limit: Duration = 5.0
    fat_tree_k: int | None = Field(default=None, ge=2, le=MAX_FAT_TREE_K, multiple_of=2)
    leaf_spine: LeafSpine | None = None
    topology: InputPath | None = None
    server_types: dict[str, ServerSettings] = {}
    switch_types: dict[str, dict[str, Any]] = {}  # overrides of the profile's type of that name, or of "edge"
    policies: tuple[str, ...] | None = None
    user_policies: UserPlugins = {}
    timers: Annotated[Timers, BeforeValidator(_parse_timers)] | None = None

    @field_validator("policies")
    @classmethod
    def _check_policies(cls, names: tuple[str, ...] | None) -> tuple[str, ...] | None:
        known = dict.fromkeys([*BUILT_IN_POLICIES, *FLEET_POLICIES])
        return names and select_policies(names, known, (), " Custom policies go in user_policies.")

    @field_serializer("policies")
    def _serialize_policies(self, _: object) -> tuple[str, ...]:
        """Record the policies that run, because they also depend on the hardware."""
        return self.placement_policies if self.selected_hardware == "popcorns" else FLEET_POLICIES

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if [self.fat_tree_k, self.leaf_spine, self.topology].count(None) != 2:
            raise ValueError("describe the network with one of fat_tree_k, leaf_spine and topology.")
        reserved_names = FLEET_POLICIES if self.hardware == "commodity" else BUILT_IN_POLICIES
        for name in self.user_policies.keys() & set(reserved_names):
            raise ValueError(f"user_policies: '{name}' is a built-in policy. Choose another name.")
        for entry in self.list_services():
            if (entry.demand is None) == (entry.arrivals is None):
                raise ValueError("give each service either demand, the path of a trace, or arrivals.")
        return self

    @property
    def selected_hardware(self) -> Hardware:
        """The key `hardware` or, if it is unset, the hardware that the other keys imply.

        Keys that only the paper's hardware has select it, unless `server_types` describes servers that boot slowly.
        """
        if self.hardware:
            return self.hardware
        states = [state for overrides in self.server_types.values() for state in overrides.sleep or ()]
        boots_slowly = any(state.wake_s >= _MIN_BOOT_S for state in states)
        return (
            "popcorns"
            if self.user_policies or (self.list_exclusive_keys("popcorns") and not boots_slowly)
            else "commodity"
        )

    @property
    def placement_policies(self) -> tuple[str, ...]:
        """The built-in policies to simulate on the paper's hardware. Commodity hardware runs all of its own."""
        names = BUILT_IN_POLICIES if self.policies is None else (*self.policies, "plan", "always-on")
        return tuple(name for name in BUILT_IN_POLICIES if name in names)

    def list_exclusive_keys(self, hardware: Hardware) -> list[str]:
        """Return the keys and policies that are set, and that apply only to `hardware`."""
        entries, defaults = self.list_services(), ServiceSettings()
        if hardware == "popcorns":
            keys = ["timers"] if self.timers else []
            keys += ["user_policies"] if self.user_policies and self.hardware != "commodity" else []
            other_policies: tuple[str, ...] = FLEET_POLICIES
        else:
            keys = [
                key
                for key in ("min_servers", "autoscaler")
                if any(getattr(entry, key) != getattr(defaults, key) for entry in entries)
            ]
            other_policies = tuple(BUILT_IN_POLICIES)
        return [*keys, *(f"the policy {name}" for name in self.policies or () if name not in other_policies)]

    def list_services(self) -> list[ServiceSettings]:
        """Return each `[[services.service]]` with the section's keys as defaults, or the section if it has none."""
        defaults = {key: getattr(self, key) for key in ServiceSettings.model_fields}
        entries = []
        for entry in self.service or [ServiceSettings()]:
            overrides = {key: getattr(entry, key) for key in entry.model_fields_set}
            has_source = overrides.keys() & {"demand", "arrivals"}
            source = dict.fromkeys(["demand", "demand_query", "arrivals"]) if has_source else {}
            entries.append(ServiceSettings.model_validate(defaults | source | overrides))
        return entries
