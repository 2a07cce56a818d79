"""The pool engine's state."""

from typing import Annotated

import numpy as np

from simcore.events import MAX_EVENTS, EventQueue
from simcore.jobs import MAX_TASKS, MAX_TRANSFERS
from simcore.meter import PowerMeter
from simcore.services.state import LatencyStats

LATENCY_BUFFER_SIZE = 256


class Server:
    """One server's cores and their accumulated work."""

    first_core: int
    cores: int
    slowdown: float  # the reciprocal of its speed
    core_w: float
    assigned_s: float  # the total duration of all tasks that have started on it
    busy_s: float  # the part of assigned_s that had elapsed at the last measurement
    observed_busy_s: float  # busy_s at the controller's last observation
    observed_serving_s: float  # the time for which it had been ready or draining by then


class Core:
    """One core."""

    busy_until_s: float
    key: np.int64  # orders the cores by the time from which they are available
    server: int
    location: int  # the part of the priority queue that holds it


class BatchEntry:
    """An entry of the sorted batch of cores. It is stale once the core's `location` has changed."""

    key: np.int64
    core: int
    bucket_offset: int  # scratch space for the bucket with this index, while the batch is built


class TreeNode:
    """A node of the tournament tree over all cores, which holds the minimum of its subtree."""

    key: np.int64
    core: np.int64


class RoleSpec:
    """One role of the job."""

    run_s: float
    copies: int
    first_task: int
    parent_count: int
    first_output: int
    output_count: int


class OutputSpec:
    """A dependency of the role `target` on another role."""

    target: int
    transfer_s: float


class Stage:
    """The tasks of one role of a job in flight. The `min_` times are relative to the arrival, without queueing."""

    ready_s: float
    end_s: float
    min_ready_s: float
    min_end_s: float
    pending_parents: int
    started_copies: int


class LiveJob:
    """A job that is admitted and has tasks that have not started."""

    index: np.int64  # in the sequence of arrivals
    arrival_s: float
    end_s: float
    min_latency_s: float
    pending_roles: int
    next_free: int


class Engine:
    """The state of a pool simulation, except for the arrays whose size depends on the pool."""

    now_s: float
    origin_s: float  # the start of the warm-up
    seed: np.int64
    admitted_count: np.int64
    core_limit: int  # no core from this index is available
    batch_start: int
    batch_stop: int
    max_batch_key: np.int64
    batch_window_s: float
    exponential: bool
    jitter: float
    deadline_factor: float
    min_slowdown: float
    task_count: int
    role_count: int
    roles: Annotated[list[RoleSpec], MAX_TASKS]  # in topological order
    outputs: Annotated[list[OutputSpec], MAX_TRANSFERS]  # sorted by source
    stats: LatencyStats
    buffered_count: int
    latency_buffer: Annotated[list[float], LATENCY_BUFFER_SIZE]  # the latencies that are not yet in `stats.bins`
    free_slot: int  # the head of the free list of `jobs`, or NONE
    used_slot_count: int
    jobs: Annotated[list[LiveJob], MAX_EVENTS]
    stages: Annotated[list[Stage], MAX_EVENTS]  # indexed by slot * role_count + role
    ready_stages: EventQueue  # the stages whose parents have started, by ready_s
    is_metered: bool
    device_count: int
    meter: PowerMeter
