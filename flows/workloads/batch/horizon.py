"""The coming horizon: the power of running jobs, the reservations around them, and the start of pending jobs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from flows.formatting import format_power
from flows.sections import Context
from flows.workloads.base import FlexibleLoad, LoadForecast, RunningWork, SiteContext
from flows.workloads.batch.flexible_load import forecast_flexible_load
from flows.workloads.batch.inputs import Inputs, apply_site_analyses, get_window
from flows.workloads.batch.scenario import ScenarioSetup, build_scenario, select_jobs
from optim.reservation import (
    NodeRating,
    ReservationSchedule,
    compute_node_ratings,
    evaluate_curves,
    plan_reservations,
)
from optim.reservation_replay import simulate_reservations, sum_intervals
from simcore.arrays import Floats
from simcore.batch.scenario import quantize_watts
from simcore.steps import StepPower, combine_powers, merge_step_times

_MIN_HORIZON_S = 86400.0  # without [power]
_MAX_NAMED_JOBS = 5


@dataclass(frozen=True)
class InitialState:
    """The machine now, which depends on neither the limit nor the device caps. Its power excludes `Inputs.bound`.

    Attributes:
        now_s: Now, from the log's time 0.
        horizon_s: The length of the plan, from now.
        running: The rows of `JobLog.queue` that may be running now, with the uncapped node_w and with end_s, the latest
            end from now.
        committed_power: The power from now on if no job starts.
        max_power_w: The power with every node at its uncapped rating.
    """

    now_s: float
    horizon_s: float
    running: pd.DataFrame
    committed_power: StepPower
    max_power_w: float

    def list_running_work(self) -> list[RunningWork]:
        """List the running jobs, by descending power."""
        columns = self.running["job"], self.running["name"], _count_held_nodes(self.running) * self.running["node_w"]
        work = [
            RunningWork(f"job {job} ({name})" if name else f"job {job}", power_w, end_s)
            for job, name, power_w, end_s in zip(*columns, self.running["end_s"], strict=True)
        ]
        return sorted(work, key=lambda entry: -entry.power_w)


@dataclass(frozen=True)
class HorizonPlan:
    """The horizon under the exports.

    Attributes:
        reservations: The reserved nodes from now on.
        worst_power: The most power that those allow from now on, wherever the running jobs are.
        start_s: For each row of `JobLog.queue`, the expected start from now. NaN unless it is pending and can start.
    """

    reservations: ReservationSchedule
    worst_power: StepPower
    start_s: Floats


def forecast_load(inputs: Inputs, site: SiteContext | None, context: Context) -> LoadForecast:
    """Return the bound on the power of the running jobs, and in a site the power expected from earlier days."""
    inputs = apply_site_analyses(inputs, site)
    log, settings, floor_w = inputs.log, inputs.settings, get_window(inputs).floor_w
    committed_power, flexible_load = StepPower.constant(floor_w), None
    has_running_jobs = log.queue["start_s"].notna().any()
    if site or has_running_jobs:
        setup = build_scenario(
            log.jobs, inputs.pools, StepPower.constant(), settings.applications, context.seed, log.queue
        )
        state = build_initial_state(inputs, setup, site)
        if has_running_jobs:
            committed_power = inputs.bound.compute_upper_power(state.committed_power)
        if site:
            flexible_load = _forecast_job_power(inputs, setup, state, committed_power)
    return LoadForecast(
        committed_power=committed_power,
        floor_w=floor_w if settings.calibration else None,
        flexible_load=flexible_load,
        max_delay_s=settings.max_delay,
    )


def _forecast_job_power(
    inputs: Inputs, setup: ScenarioSetup, state: InitialState, committed_power: StepPower
) -> FlexibleLoad:
    """Forecast from the log's uncapped jobs. One without a recorded start is taken to start at its submission."""
    jobs = inputs.log.jobs
    node_w = evaluate_curves(setup.scenario, [math.inf] * len(inputs.pools))[0][: len(jobs)]
    idle_w = np.array([pool.node_type.idle_w for pool in inputs.pools])[jobs["pool"].to_numpy(np.int64)]
    start_s = np.fmax(jobs["start_s"].to_numpy(float), jobs["submit_s"].to_numpy(float))
    return forecast_flexible_load(
        start_s,
        start_s + jobs["runtime_s"].to_numpy(float),
        _count_held_nodes(jobs) * (node_w - idle_w).clip(0),
        floor_w=get_window(inputs).floor_w,
        committed_power=committed_power,
        max_power_w=inputs.bound.compute_upper_w(state.max_power_w),
        now_s=state.now_s,
        horizon_s=state.horizon_s,
        is_deferrable=inputs.settings.max_delay > 0,
    )


def build_initial_state(inputs: Inputs, setup: ScenarioSetup, site: SiteContext | None) -> InitialState:
    """Find the running jobs and their power. One with no enforced end runs for at least the whole horizon."""
    log, scenario, caps_w = inputs.log, setup.scenario, [math.inf] * len(inputs.pools)
    now_s = site.now_s if site else log.end_s
    horizon_s = site.horizon_s if site else max(_MIN_HORIZON_S, get_window(inputs).max_duration_s)
    due_s = log.queue["start_s"] + log.queue["limit_s"]
    is_unbounded = due_s.notna() & ((due_s <= log.end_s) | log.queue["is_limit_assumed"])
    queue = log.queue.assign(
        node_w=quantize_watts(evaluate_curves(scenario, caps_w)[0][len(log.jobs) :]),
        end_s=(due_s - now_s).mask(is_unbounded, (due_s - now_s).clip(lower=horizon_s)),
    )
    running = queue[queue["end_s"] > 0]
    max_power_w = sum(entry.nodes * entry.busy_w for entry in compute_node_ratings(scenario, caps_w, setup.pool_curves))
    # Jobs that share nodes can add up to more nodes than there are.
    committed_power = combine_powers(
        lambda watts: np.minimum(scenario.floor_w + watts, max_power_w),
        _sum_power_above_floor(inputs, running, running["node_w"].to_numpy()),
    )
    return InitialState(now_s, horizon_s, running, committed_power, max_power_w)


def plan_horizon(
    inputs: Inputs,
    setup: ScenarioSetup,
    state: InitialState,
    limit: StepPower,
    ratings: Sequence[NodeRating],
) -> HorizonPlan:
    """Reserve nodes for `limit`, which counts from now, and simulate the pending jobs under the reservations.

    The nodes of a running job are unknown. In the worst case they are reserved ones, which leaves every unreserved node
    to other jobs, so its power is subtracted from the limit whenever a reservation is needed.
    """
    running, busy_w = state.running, np.array([rating.busy_w for rating in ratings])
    base_w = np.array([node_type.base_w for node_type in setup.scenario.node_types])
    rated_w = busy_w[running["pool"]]
    node_w = np.maximum(running["node_w"].to_numpy(), rated_w)
    full_load_w = sum(rating.nodes * rating.busy_w for rating in ratings)
    unreserved_power = combine_powers(
        lambda watts: np.minimum(full_load_w + watts, state.max_power_w),
        _sum_over_running_nodes(running, quantize_watts(node_w - rated_w)),
    )
    remaining_limit = combine_powers(
        lambda limit_w, unreserved_w, running_w: np.where(unreserved_w > limit_w, limit_w - running_w, np.inf),
        limit,
        unreserved_power,
        _sum_power_above_floor(inputs, running, quantize_watts(node_w)),
    )
    reservations = plan_reservations(remaining_limit, ratings, inputs.log.origin_s + state.now_s)
    unreserved_nodes = np.array([rating.nodes for rating in ratings]) - reservations.nodes
    worst_power = combine_powers(
        lambda committed_w, started_w, unreserved_w: np.minimum(committed_w + started_w, unreserved_w),
        state.committed_power,
        StepPower(reservations.times_s, unreserved_nodes @ (quantize_watts(busy_w) - base_w)),
        unreserved_power,
    )
    return HorizonPlan(reservations, worst_power, _simulate_pending_jobs(inputs, setup, state, reservations))


def list_violations(inputs: Inputs, state: InitialState) -> list[str]:
    """Name the running jobs, if they exceed the section's own limit within the horizon."""
    limit = inputs.limit.shift_origin(state.now_s)
    committed_power = inputs.bound.compute_upper_power(state.committed_power)
    times_s = merge_step_times([limit, committed_power])
    power_w, limit_w = committed_power.sample_watts(times_s), limit.sample_watts(times_s)
    is_exceeded = (power_w > limit_w) & (times_s < state.horizon_s)
    if not is_exceeded.any():
        return []
    index, log = is_exceeded.argmax(), inputs.log
    labels = [work.label for work in state.list_running_work() if work.end_s > times_s[index]]
    others = f" and {len(labels) - _MAX_NAMED_JOBS:,} more" if len(labels) > _MAX_NAMED_JOBS else ""
    time = log.clock.format_times(log.origin_s + state.now_s + times_s[index]).item()
    return [
        f"At {time if log.clock.is_dated else f'{time} s'} the batch limit is {format_power(limit_w[index])}, and "
        f"running jobs may hold the machine at {format_power(power_w[index])}: {', '.join(labels[:_MAX_NAMED_JOBS])}"
        f"{others}. Cancel them, shorten their time limits, or raise {'cap' if inputs.settings.cap else 'cap_w'}."
    ]


def _count_held_nodes(jobs: pd.DataFrame) -> Floats:
    return (jobs["nodes"] * jobs["node_share"]).to_numpy(float)


def _sum_over_running_nodes(running: pd.DataFrame, values: Floats) -> StepPower:
    """Sum each job's value for one whole node over its share of its nodes, from now until its latest end."""
    return sum_intervals(np.zeros(len(running)), running["end_s"].to_numpy(), _count_held_nodes(running) * values)


def _sum_power_above_floor(inputs: Inputs, running: pd.DataFrame, node_w: Floats) -> StepPower:
    """Sum the jobs' power above the floor. In the worst case, a job on shared nodes alone keeps them awake."""
    node_types = [pool.node_type for pool in inputs.pools]
    idle_w, base_w = quantize_watts([(entry.idle_w, entry.base_w) for entry in node_types])[running["pool"]].T
    return _sum_over_running_nodes(running, node_w - idle_w + (idle_w - base_w) / running["node_share"].to_numpy(float))


def _simulate_pending_jobs(
    inputs: Inputs,
    setup: ScenarioSetup,
    state: InitialState,
    reservations: ReservationSchedule,
) -> Floats:
    """Return `HorizonPlan.start_s`. Running jobs are assumed to hold unreserved nodes, which is the slower case."""
    queue, running = inputs.log.queue, state.running
    start_s = np.full(len(queue), np.nan)
    pending = inputs.log.pending_jobs
    if pending.empty:
        return start_s
    times_s = np.union1d(reservations.times_s, running["end_s"])
    unavailable_nodes = []
    for index, pool in enumerate(inputs.pools):
        occupied = _sum_over_running_nodes(running, (running["pool"] == index).to_numpy(float))
        nodes = reservations.get_reserved_nodes(index).sample_watts(times_s) + np.ceil(
            occupied.sample_watts(times_s).round(6)
        )
        unavailable_nodes.append(np.minimum(nodes, pool.node_type.count))
    schedule = ReservationSchedule(times_s, np.array(unavailable_nodes, np.int64).T)
    indices, eligible_s = pending.index.to_numpy(), (pending["submit_s"].to_numpy() - state.now_s).clip(0)
    scenario = select_jobs(setup.scenario, len(inputs.log.jobs) + indices, eligible_s)
    # A job ends at its time limit under any device cap, so no slowdown applies.
    caps_w = [math.inf] * len(inputs.pools)
    start_s[indices] = simulate_reservations(scenario, caps_w, schedule, inputs.settings).outcome.start_s
    return start_s
