"""The nodes, curves, jobs and power limit of a batch simulation, with all validation that compiled code relies on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from joulery_values.arguments import convert_fields
from joulery_values.display import format_record
from joulery_values.frames import find_index
from joulery_values.times import (
    Date,
    Durations,
    Times,
    convert_durations,
    convert_numbers,
    convert_times,
    merge_calendars,
)
from simcore.arrays import Floats
from simcore.batch.headroom import MAX_STEPS
from simcore.batch.state import MAX_CURVES, MAX_JOBS, MAX_LEVELS, MAX_NODES, MAX_POOLS, MAX_WATTS, POWER_QUANTUM_W
from simcore.steps import StepPower

MAX_TIME_S = 1e10


def quantize_watts(watts: ArrayLike) -> Any:
    """Round `watts` down to a multiple of POWER_QUANTUM_W."""
    return np.floor(np.divide(watts, POWER_QUANTUM_W)) * POWER_QUANTUM_W


@dataclass(frozen=True)
class NodeType:
    """A set of identical nodes.

    Attributes:
        count: The number of nodes.
        idle_w: The power of an awake idle node, in watts.
        sleep_w: The power of a sleeping node, in watts.
        sleep_after_s: The idle seconds after which a node sleeps; it sleeps earlier if the limit requires it. The
            default, infinity, disables sleep.
        boot_s: The time to boot a sleeping node, in seconds.
        boot_w: The power of a booting node, in watts. The simulation uses at least `idle_w`.
        name: The name of the type.

    Raises:
        ValueError: If an attribute is out of range.
    """

    count: int
    idle_w: float
    sleep_w: float = 0.0
    sleep_after_s: float = math.inf
    boot_s: float = 0.0
    boot_w: float = 0.0
    name: str = "node"

    def __post_init__(self) -> None:
        convert_fields(self)
        if not 1 <= self.count <= MAX_NODES:
            raise ValueError(f"count of a node type must be from 1 to {MAX_NODES:,}, but is {self.count:,}")
        if not (0 <= self.sleep_w <= self.idle_w < math.inf and 0 <= self.boot_w < math.inf):
            raise ValueError(
                f"sleep_w is {self.sleep_w:g} W, and must be from 0 to idle_w, {self.idle_w:g} W; idle_w and boot_w "
                f"({self.boot_w:g} W) must be finite and non-negative"
            )
        if not (self.sleep_after_s >= 0 and 0 <= self.boot_s <= MAX_TIME_S):
            raise ValueError(
                f"sleep_after_s must be non-negative, and boot_s must be from 0 to {MAX_TIME_S:g}; got "
                f"sleep_after_s={self.sleep_after_s:g} and boot_s={self.boot_s:g}"
            )

    @property
    def can_sleep(self) -> bool:
        """Whether sleep is enabled."""
        return self.sleep_after_s < math.inf

    @property
    def base_w(self) -> float:
        """One node's contribution to the power floor: `sleep_w` if sleep is enabled, and otherwise `idle_w`."""
        return float(quantize_watts(self.sleep_w if self.can_sleep else self.idle_w))


class Levels(NamedTuple):
    """The power and runtime of an application on one node, at each power cap.

    Attributes:
        cap_w: The caps in watts, in increasing order. A job log's runtimes apply at the last cap.
        power_w: The node's power at each cap, in watts.
        runtime_s: The runtime at each cap, in seconds or as durations. Only the ratios are used.
    """

    cap_w: Sequence[float]
    power_w: Sequence[float]
    runtime_s: Sequence[float]

    @classmethod
    def create_uncapped(cls, power_w: float) -> Levels:
        """Return a curve with a single level, which has no cap and uses `power_w` watts."""
        return cls([math.inf], [power_w], [1.0])


class Jobs:
    """A table of jobs in submission order. A scalar argument is broadcast to all jobs.

    Args:
        submit_s: The submission times, non-decreasing: dates, or non-negative seconds or durations since time 0.
        runtime_s: The runtimes at the highest cap, in seconds or as durations.
        limit_s: The time limits, in seconds or as durations. No job is killed: each limit is raised to at least
            `runtime_s + 1`.
        nodes: The node counts.
        pool: The indices in `Scenario.node_types`.
        curve: The indices in `Scenario.curves`.
        scale: The factors that multiply the curve's power.
        user: Integer user IDs, used only to group similar jobs.
        name: Integer job name IDs, used only to group similar jobs.
        share: The fractions of each of their nodes that the jobs hold, above 0 and at most 1. A job adds that fraction
            of its curve's power above idle.
        mean_scale: The factors that replace `scale` in the outcome's power and energy, while the limit is still held
            at `scale`. NaN means `scale`.
        origin: The date of time 0, from which `Scenario.limit` and all results count their seconds. If `submit_s`
            has dates, the default is the first of them, and a limit that changes over time requires an explicit value.

    Attributes:
        index: The pandas index of the arguments that were a `pd.Series`, or None. `Replay.to_frame` has this index.
        calendar: The time zone of the dates, or None if neither `submit_s` nor `origin` was a date.
        origin_s: The Unix time of time 0, or 0 without a calendar.
        has_default_origin: Whether time 0 is the first date of `submit_s` because `origin` was None.

    Raises:
        ValueError: If the job count or a value is out of range, `submit_s` is not sorted, a time is NaT, a date is
            given for another quantity, only one of `submit_s` and `origin` has a time zone, or two indexes differ.
    """

    # Slots are not in `vars(jobs)`, which therefore has exactly the columns.
    __slots__ = ("__dict__", "calendar", "has_default_origin", "index", "origin_s")

    def __init__(
        self,
        submit_s: Times,
        runtime_s: Durations,
        limit_s: Durations,
        nodes: ArrayLike,
        pool: ArrayLike = 0,
        curve: ArrayLike = 0,
        scale: ArrayLike = 1.0,
        user: ArrayLike = 0,
        name: ArrayLike = 0,
        share: ArrayLike = 1.0,
        mean_scale: ArrayLike = math.nan,
        origin: Date | None = None,
    ) -> None:
        floats = {"scale": scale, "share": share, "mean_scale": mean_scale}
        integers = {"nodes": nodes, "pool": pool, "curve": curve, "user": user, "name": name}
        self.index = find_index(submit_s=submit_s, runtime_s=runtime_s, limit_s=limit_s, **floats, **integers)
        self.submit_s = self._convert_submit_times(submit_s, origin)
        self.runtime_s = self._broadcast_column(convert_durations(runtime_s, "runtime_s"))
        self.limit_s = np.maximum(self._broadcast_column(convert_durations(limit_s, "limit_s")), self.runtime_s + 1)
        self.scale, self.share, self.mean_scale = (
            self._broadcast_column(convert_numbers(values, key)) for key, values in floats.items()
        )
        self.nodes, self.pool, self.curve, self.user, self.name = (
            self._broadcast_column(convert_numbers(values, key, np.int64)) for key, values in integers.items()
        )
        if not 1 <= len(self) <= MAX_JOBS:
            raise ValueError(f"submit_s must have from 1 to {MAX_JOBS:,} jobs, but has {len(self):,}")
        if not ((np.diff(self.submit_s, prepend=0.0) >= 0).all() and self.submit_s[-1] <= MAX_TIME_S):
            raise ValueError(
                f"submit_s must be from 0 to {MAX_TIME_S:g} s and never fall below the previous value; got "
                f"{np.array2string(self.submit_s, threshold=8)}"
            )
        is_valid = (self.runtime_s > 0) & (self.limit_s <= MAX_TIME_S) & (self.nodes > 0) & (self.scale > 0)
        if not is_valid[index := is_valid.argmin()]:
            raise ValueError(
                f"runtime_s, nodes and scale must be above zero, and limit_s at most {MAX_TIME_S:g}; job {index} has "
                f"runtime_s={self.runtime_s[index]:g}, nodes={self.nodes[index]}, scale={self.scale[index]:g} and "
                f"limit_s={self.limit_s[index]:g}"
            )
        is_valid = (self.share > 0) & (self.share <= 1) & ~(self.mean_scale <= 0) & ~np.isinf(self.mean_scale)
        if not is_valid[index := is_valid.argmin()]:
            raise ValueError(
                f"share must be above 0 and at most 1, and mean_scale must be NaN or finite and above 0; job {index} "
                f"has share={self.share[index]:g} and mean_scale={self.mean_scale[index]:g}"
            )

    def replace_columns(self, **columns: Any) -> Jobs:
        """Return a copy with `columns` in place of its own. It has no index and no dates."""
        return Jobs(**vars(self) | columns)

    def __len__(self) -> int:
        return len(self.submit_s)

    def __repr__(self) -> str:
        return f"Jobs(<{len(self):,} jobs, submitted from {self.submit_s[0]:,.0f} s to {self.submit_s[-1]:,.0f} s>)"

    def _broadcast_column(self, values: NDArray[Any]) -> NDArray[Any]:
        return np.broadcast_to(values, self.submit_s.shape)

    def _convert_submit_times(self, submit_s: Times, origin: Date | None) -> Floats:
        """Set the calendar and the origin, and return the seconds since time 0."""
        seconds, calendar = convert_times(submit_s, "submit_s")
        seconds = np.array(seconds, ndmin=1)
        self.calendar, self.origin_s = calendar, 0.0
        self.has_default_origin = calendar is not None and origin is None
        if origin is not None:
            origin_s, origin_calendar = convert_times(origin, "origin")
            if origin_calendar is None:
                raise ValueError(f"origin must be a date, but is {origin!r}")
            self.calendar = merge_calendars({"submit_s": calendar or origin_calendar, "origin": origin_calendar})
            self.origin_s = float(origin_s)
        elif calendar and seconds.size:
            self.origin_s = float(seconds[0])
        # A Unix time in a float has an error of up to 0.12 microseconds.
        return np.round(seconds - self.origin_s, 6) if calendar else seconds


@dataclass(frozen=True)
class Scenario:
    """The inputs of a batch simulation.

    Attributes:
        node_types: The node types, indexed by `jobs.pool`.
        curves: The power and runtime curves, indexed by `jobs.curve`.
        jobs: The jobs.
        limit: The power limit of all nodes together, from the jobs' time 0. The default is no limit.

    Raises:
        ValueError: If a size, index or curve is invalid, `limit` is below the power floor, or `limit` changes over
            time while `jobs` has dates and no explicit `origin`.
    """

    node_types: Sequence[NodeType]
    curves: Sequence[Levels]
    jobs: Jobs
    limit: StepPower = field(default_factory=StepPower.constant)

    __repr__ = format_record

    def __post_init__(self) -> None:
        convert_fields(self)
        if not 1 <= len(self.node_types) <= MAX_POOLS or self.node_count > MAX_NODES:
            raise ValueError(
                f"node_types must have 1 to {MAX_POOLS} types with at most {MAX_NODES:,} nodes in total, but has "
                f"{len(self.node_types)} types with {self.node_count:,} nodes"
            )
        if self.jobs.has_default_origin and len(self.limit.watts) > 1:
            raise ValueError(
                "jobs.submit_s has dates, but limit.times_s has elapsed seconds. Pass the date of the limit's time 0 "
                "as Jobs(..., origin=date)"
            )
        if len(self.curves) > MAX_CURVES:
            raise ValueError(f"curves must have at most {MAX_CURVES:,} entries, but has {len(self.curves):,}")
        for name, indices, items in [
            ("pool", self.jobs.pool, self.node_types),
            ("curve", self.jobs.curve, self.curves),
        ]:
            if not 0 <= indices.min() <= indices.max() < len(items):
                raise ValueError(
                    f"jobs.{name} refers to an entry that is not there: its indices range from {indices.min()} to "
                    f"{indices.max()}, but must be from 0 to {len(items) - 1}"
                )
        for curve in self.curves:
            _check_curve(curve)
        job_w = self.jobs.scale * np.array([max(curve.power_w) for curve in self.curves])[self.jobs.curve]
        if (
            self.node_count
            * max(job_w.max(), *(max(node_type.idle_w, node_type.boot_w) for node_type in self.node_types))
            > MAX_WATTS
        ):
            raise ValueError(
                f"the peak power of the {self.node_count:,} nodes exceeds {MAX_WATTS / 1e6:.0f} MW. "
                "Check the units of power"
            )
        check_limit(self.limit, self.node_types)

    @property
    def node_count(self) -> int:
        """The total number of nodes."""
        return sum(node_type.count for node_type in self.node_types)

    @property
    def floor_w(self) -> float:
        """The power of all nodes with no job running."""
        return compute_floor_w(self.node_types)


def compute_floor_w(node_types: Sequence[NodeType]) -> float:
    """Return the power in watts of all nodes with no job running. Nodes that can sleep count as asleep."""
    return sum(node_type.count * node_type.base_w for node_type in node_types)


def check_limit(limit: StepPower, node_types: Sequence[NodeType]) -> None:
    """Raise ValueError if `limit` has too many steps, or is ever below the power floor of `node_types`."""
    if len(limit.watts) >= MAX_STEPS:
        raise ValueError(f"the limit has {len(limit.watts):,} steps. Downsample it to fewer than {MAX_STEPS:,}")
    if (is_below_floor := limit.watts < compute_floor_w(node_types)).any():
        hint = (
            "lower sleep_w"
            if all(node_type.can_sleep for node_type in node_types)
            else "lower idle_w, or set sleep_after"
        )
        raise ValueError(
            f"the limit is {limit.watts[is_below_floor][0]:,g} W at {limit.times_s[is_below_floor][0]:,.0f} s, "
            f"below the {compute_floor_w(node_types):,g} W that the nodes draw with no job. Raise it, or {hint}"
        )


def _check_curve(curve: Levels) -> None:
    cap_w, power_w, runtime_s = (np.array(column, float, ndmin=1) for column in curve)
    if not (cap_w.shape == power_w.shape == runtime_s.shape and 1 <= len(cap_w) <= MAX_LEVELS):
        raise ValueError(
            f"cap_w, power_w and runtime_s of a curve must have the same length, from 1 to {MAX_LEVELS}; got the "
            f"shapes {cap_w.shape}, {power_w.shape} and {runtime_s.shape}"
        )
    if not ((np.diff(cap_w) > 0).all() and (np.isfinite(power_w + runtime_s) & (power_w > 0) & (runtime_s > 0)).all()):
        raise ValueError(
            "cap_w of a curve must be increasing, and power_w and runtime_s must be finite and above zero; got "
            f"cap_w={cap_w.tolist()}, power_w={power_w.tolist()} and runtime_s={runtime_s.tolist()}"
        )
