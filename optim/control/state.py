"""The records on which the compiled policy works. `decide` and the simulation both fill them."""

import math
from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np

from joulery_values.units import DAY_S
from optim.caps.plan_state import RuntimeStats
from optim.control.problem import MAX_RESERVATIONS, ControlSettings
from optim.control.ranked_list import RankedList
from simcore.arrays import Floats
from simcore.batch.headroom import MAX_STEPS
from simcore.batch.state import MAX_JOBS, MAX_LEVELS, MAX_POOLS
from simcore.events import EventQueue
from simcore.jit import allocate_record, build_dtype

NODE_TOLERANCE = 1e-6  # the rounding error of summed node shares
MAX_SLOTS = 512
_MIN_SLOT_S = 1800.0

# A job's tiers are levels at falling prices of time. The last two have the least energy and the least power.
TIER_COUNT = 8
MIN_ENERGY_TIER = TIER_COUNT - 2

# The reasons for a job's level.
UNCHANGED, PREFERRED, OVER_LIMIT, MAKES_ROOM, HAS_HEADROOM, FITS_NOW, FITS_LIMIT, CANNOT_FIT = range(8)


class JobRecord:
    """One job. `level`, `time_limit_s`, `priority` and `reason` are the policy's output."""

    pool: int
    nodes: float
    submit_s: float
    start_s: float
    limit_s: float  # the owner's time limit
    done_s: float  # the work done, in seconds at the highest cap
    user: int
    runtime_group: int
    level_count: int
    power_w: Annotated[list[float], MAX_LEVELS]  # above idle
    slowdown: Annotated[list[float], MAX_LEVELS]
    tier_levels: Annotated[list[int], TIER_COUNT]
    size_priority: int
    overdue_s: float
    begin_s: float
    max_begin_s: float  # 0 unless the controller may set `begin_s`
    is_new: bool  # whether `begin_s` is still to be decided
    initial_level: int  # this and the next are a running job's values at the start of the cycle
    initial_limit_s: float
    level: int
    time_limit_s: float
    priority: int
    reason: int


class LimitMinimum:
    """A time from now on at which the limit reaches a new minimum."""

    start_s: float
    limit_w: float
    used_w: float  # by the running jobs whose time limits end after `start_s`


class ReservationRecord:
    """A licence reservation."""

    start_s: float
    end_s: float
    watts: float


class PoolState:
    """The nodes of one type."""

    nodes: float
    free_nodes: float
    pending_count: int
    top_count: int  # of the pending jobs that have `MAX_PRIORITY`
    unvisited_count: int  # of the pending jobs, while the head is selected
    head_count: int
    overdue_job: int


class CostStep:
    """One column of one row of a `CostSignal`."""

    issued_s: float
    cost: float
    soft_limit_w: float


class TimeSlot:
    """The marginal cost and the expected mean use of a coming interval."""

    start_s: float
    length_s: float
    cost: float
    limit_w: float
    soft_limit_w: float
    used_w: float
    free_nodes: Annotated[list[float], MAX_POOLS]


class ControlState:
    """The settings, the limit and the job lists."""

    now_s: float
    total_w: float
    queue_depth: int
    overdue_after_s: float
    next_overdue_s: float  # the next time at which a pending job becomes overdue
    starting_w: float  # the licences of the pending jobs that can start now
    spare_w: float  # the licences that can be added without blocking one of those
    step: int
    step_count: int
    minimum_count: int
    reservation_count: int
    running_count: int
    head_count: int
    interval_s: float
    max_delay_s: float
    slot_s: float
    cost_step_s: float
    cost_step_count: int  # in each row
    cost_row: int  # the index of the first `CostStep` of the latest row
    excess_cost: float
    mean_cost: float  # over the slots
    mean_cost_magnitude: float
    slot_count: int
    deferred_count: int
    work_stats: RuntimeStats  # of the node-seconds of finished jobs
    global_stats: RuntimeStats
    slots: Annotated[list[TimeSlot], MAX_SLOTS]
    pools: Annotated[list[PoolState], MAX_POOLS]
    reservations: Annotated[list[ReservationRecord], MAX_RESERVATIONS]
    releasable_w: Annotated[list[float], TIER_COUNT]  # by lowering the running jobs to each tier
    step_s: Annotated[list[float], MAX_STEPS]
    limit_w: Annotated[list[float], MAX_STEPS]
    future_min_w: Annotated[list[float], MAX_STEPS]  # the minimum of `limit_w` from each step on
    next_lower_step: Annotated[list[int], MAX_STEPS]  # or `step_count`
    minima: Annotated[list[LimitMinimum], MAX_STEPS]
    running: Annotated[list[int], MAX_JOBS]
    pending: RankedList  # by descending `size_priority`, then by submission
    not_overdue: EventQueue  # pending jobs, by `overdue_s`
    overdue: RankedList  # the other pending jobs, by pool and then in the same order
    head: Annotated[list[int], MAX_JOBS]  # the pending jobs that have a decision
    deferred: Annotated[list[int], MAX_JOBS]  # the jobs whose begin time may be set, by submission
    group_stats: Annotated[list[RuntimeStats], MAX_JOBS]
    user_stats: Annotated[list[RuntimeStats], MAX_JOBS]


def create_state(
    settings: ControlSettings, node_counts: Sequence[float], total_w: float, step_s: Floats, limit_w: Floats
) -> Any:
    """Return a `ControlState` with no jobs, in an array of length one. The limit is rounded down to whole licences.

    Raises:
        ValueError: If there are too many node types or limit steps.
    """
    step_count = len(step_s)
    if len(node_counts) > MAX_POOLS or step_count >= MAX_STEPS:
        raise ValueError(
            f"there must be at most {MAX_POOLS} node types and fewer than {MAX_STEPS:,} limit steps; got "
            f"{len(node_counts)} and {step_count:,}"
        )
    memory = allocate_record(ControlState)
    state, limit_w = memory[0], np.floor(limit_w.clip(0, total_w))
    state["total_w"], state["step_count"] = total_w, step_count
    state["queue_depth"], state["overdue_after_s"] = settings.queue_depth, settings.overdue_after_s
    state["interval_s"], state["max_delay_s"] = settings.interval_s, settings.max_delay_s
    state["slot_s"] = _MIN_SLOT_S * math.ceil((settings.max_delay_s + DAY_S) / (_MIN_SLOT_S * (MAX_SLOTS - 2)))
    state["pools"]["nodes"][: len(node_counts)] = node_counts
    state["step_s"][: step_count + 1], state["limit_w"][:step_count] = np.r_[step_s, np.inf], limit_w
    state["future_min_w"][:step_count] = np.minimum.accumulate(limit_w[::-1])[::-1]
    state["next_lower_step"][:step_count] = _find_next_lower_steps(limit_w.tolist())
    return memory


def create_job_records(power_w: Floats, slowdown: Floats, energy_weight: float) -> Any:
    """Return a `JobRecord` for each row of `power_w` and `slowdown`. A shorter curve repeats its last level.

    Each tier minimizes the cost of the job's work, (time price + watts) x slowdown, as the `plan` policy does. At the
    first, 1% of energy is worth `energy_weight` % of runtime, and the price then halves from tier to tier.
    """
    jobs, level_count = np.zeros(len(power_w), build_dtype(JobRecord)), power_w.shape[1]
    jobs["power_w"][:, :level_count], jobs["slowdown"][:, :level_count] = power_w, slowdown
    jobs["level_count"] = level_count
    prices = [*(0.5**tier / energy_weight for tier in range(MIN_ENERGY_TIER)), 0.0]
    costs = ((price * power_w[:, -1:] + power_w) * slowdown for price in prices)
    for tier, cost in enumerate(costs):
        jobs["tier_levels"][:, tier] = _find_last_minimum(cost)
    jobs["tier_levels"][:, -1] = _find_last_minimum(np.ceil(power_w) + 1e-6 * slowdown)
    return jobs


def _find_last_minimum(costs: Floats) -> Any:
    return costs.shape[1] - 1 - costs[:, ::-1].argmin(axis=1)


def _find_next_lower_steps(limit_w: Sequence[float]) -> list[int]:
    next_steps, stack = [len(limit_w)] * len(limit_w), list[int]()
    for step, watts in enumerate(limit_w):
        while stack and limit_w[stack[-1]] > watts:
            next_steps[stack.pop()] = step
        stack.append(step)
    return next_steps
