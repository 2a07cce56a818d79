"""The state records of the `plan` policy."""

from typing import Annotated

import numpy as np

from simcore.batch.state import MAX_CURVES, MAX_JOBS, MAX_LEVELS, MAX_NODES, MAX_POOLS
from simcore.events import EventQueue
from simcore.linked_list import LinkedList

WIDTH_CLASS_COUNT = MAX_NODES.bit_length()  # one for each power of two of the node count
SIZE_CLASS_COUNT = 62  # one for each power of two of the expected runtime x a power of the node count
BUCKET_COUNT = 128  # four for each power of two of the remaining seconds
MAX_BLOCKED = 4  # step-ups that exceed the headroom, after which a balancing pass stops


class Frontier:
    """The levels of a curve that are Pareto-optimal in power and speed."""

    min_power_level: int
    min_energy_level: int  # the most work per joule above the floor
    next_faster: Annotated[list[int], MAX_LEVELS]  # the next Pareto-optimal level, or NONE
    next_on_hull: Annotated[list[int], MAX_LEVELS]  # the level that adds the most speed per watt, or NONE


class RuntimeStats:
    """An exponentially weighted sum of sqrt(runtime / time limit) over the finished jobs of one group."""

    weight: float
    total: float


class JobState:
    """The policy's state for one job."""

    runtime_group: int  # shared by jobs with the same user, name, node count and time limit
    user: int
    size_index: int
    width_index: int
    before: int  # the links of its wait queue, named as `simcore.linked_list` requires
    after: int
    earliest_start_s: float  # under the power limit, on an otherwise empty cluster
    expected_runtime_s: float
    padded_runtime_s: float  # between the expected runtime and the time limit
    width_share: float  # a sublinear function of the node count, which is 1 for the whole machine
    value_w: float  # the value of running at full speed


class SizeClass:
    """The wait queues of one size class, by width class."""

    nonempty_mask: np.int64  # bit k is set if queue k has a job
    queues: Annotated[list[LinkedList], WIDTH_CLASS_COUNT]


class PoolQueues:
    """The wait queues of one node type."""

    nonempty_mask: np.int64  # bit k is set if size class k has a job
    min_node_w: float  # the least power above the floor that a node of any job so far has needed
    size_classes: Annotated[list[SizeClass], SIZE_CLASS_COUNT]


class EndTimeBucket:
    """The nodes and power that running jobs are expected to release by `until_s`."""

    nodes: int
    watts: float
    until_s: float


class SoftReservation:
    """The capacity that is kept for the most urgent job. Other jobs may overtake it, subject to `weight`."""

    job: int
    is_estimated: bool  # whether the fields below `weight` are up to date
    weight: float  # the cost of its wait, relative to that of an overtaking job
    start_s: float
    end_s: float
    spare_nodes: int
    spare_w: float


class PlanState:
    """The complete state of the policy."""

    energy_weight: float
    node_count: int  # of all node types
    instant_count: np.int64
    next_reservation_update: np.int64  # this and the next are the `instant_count` at which an update is due
    next_price_update: np.int64
    integrated_until_s: float  # `job_seconds` and `extra_j` are integrated up to this time
    job_seconds: float  # the integral of `active_job_count`
    extra_j: float  # energy above the floor
    finished_j: float  # the energy of the finished jobs
    reference_j: float  # their energy at the highest caps that fit the limit
    active_job_count: int  # queued or running
    time_price_w: float  # the price of one job's time
    queue_price_w: float  # the price of one node's time to the waiting jobs
    next_solve: int  # the arrival count at which the next solve is due
    reservation: SoftReservation
    global_stats: RuntimeStats
    buckets: Annotated[list[EndTimeBucket], BUCKET_COUNT]
    blocked: Annotated[list[int], MAX_BLOCKED]
    pools: Annotated[list[PoolQueues], MAX_POOLS]
    frontiers: Annotated[list[Frontier], MAX_CURVES]
    job_states: Annotated[list[JobState], MAX_JOBS]
    group_stats: Annotated[list[RuntimeStats], MAX_JOBS]
    user_stats: Annotated[list[RuntimeStats], MAX_JOBS]
    deferred: EventQueue  # waiting jobs that the power limit alone delays, keyed by requeue time
    step_ups: EventQueue  # running jobs, the highest gain per watt first
    step_downs: EventQueue  # running jobs, the lowest loss per watt first
