"""Replays the start times that a job log recorded, with no scheduler, device cap or power limit."""

from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from joulery_values.times import Times, convert_times, merge_calendars
from simcore.arrays import Floats
from simcore.batch.intervals import sum_intervals
from simcore.batch.mean_power import apply_mean_power
from simcore.batch.scenario import MAX_TIME_S, NodeType, Scenario, quantize_watts
from simcore.batch.simulation import Outcome
from simcore.steps import StepPower, combine_powers

_NODE_DECIMALS = 5  # removes the rounding error of summed shares


class RecordedReplay(NamedTuple):
    """The result of `replay_recorded`.

    Attributes:
        outcome: The times and energy of each job, and the cluster's power. Every job runs.
        excess_nodes: The peak number of nodes in use beyond the counts of their types.
        excess_s: The total time with such an excess, in seconds.
    """

    outcome: Outcome
    excess_nodes: int
    excess_s: float


def replay_recorded(scenario: Scenario, start_s: Times) -> RecordedReplay:
    """Run each job from its recorded start at the highest cap.

    Nodes sleep as in the engine, which reuses the most recently idle ones, and boot just before the start that needs
    them. Nodes in use beyond a type's count draw their full power.

    Args:
        scenario: The node types, curves and jobs. Its power limit is not used.
        start_s: Each job's start: seconds or durations since time 0, or dates if the jobs have them. NaN, NaT or a time
            before the job's submission means its submission.

    Raises:
        ValueError: If `start_s` does not have one value for each job, or a value exceeds `MAX_TIME_S`.
    """
    jobs, (starts_s, calendar) = scenario.jobs, convert_times(start_s, "start_s", allows_missing=True)
    if calendar:
        merge_calendars({"start_s": calendar, "jobs.submit_s": jobs.calendar})
        starts_s = starts_s - jobs.origin_s
    if starts_s.shape != jobs.submit_s.shape or (starts_s > MAX_TIME_S).any():
        raise ValueError(
            f"start_s must have {len(jobs):,} values of at most {MAX_TIME_S:g} s, but is "
            f"{np.array2string(starts_s, threshold=8)}"
        )
    starts_s = np.fmax(starts_s, jobs.submit_s)
    end_s, job_nodes = starts_s + jobs.runtime_s, jobs.nodes * jobs.share
    idle_w = quantize_watts([node_type.idle_w for node_type in scenario.node_types])[jobs.pool]
    top_w, cap_w = np.array([(curve.power_w[-1], curve.cap_w[-1]) for curve in scenario.curves])[jobs.curve].T
    node_w = np.maximum(quantize_watts(jobs.scale * top_w), idle_w)
    powers, excesses = [sum_intervals(starts_s, end_s, quantize_watts(job_nodes * (node_w - idle_w)))], []
    for pool, node_type in enumerate(scenario.node_types):
        in_pool = jobs.pool == pool
        busy = count_busy_nodes(starts_s[in_pool], end_s[in_pool], job_nodes[in_pool])
        powers.append(compute_base_power(node_type, busy))
        excesses.append(StepPower(busy.times_s, (busy.watts - node_type.count).clip(0)))
    power, excess = (reduce(partial(combine_powers, np.add), parts) for parts in (powers, excesses))
    outcome = Outcome(
        submit_s=jobs.submit_s,
        start_s=starts_s,
        end_s=end_s,
        cap_w=cap_w,
        job_energy_j=job_nodes * node_w * jobs.runtime_s,
        refused=np.zeros(len(jobs), bool),
        power=power.truncate_at(end_s.max()),
    )
    excess_s = float(np.diff(excess.times_s)[excess.watts[:-1] > 0].sum())
    return RecordedReplay(apply_mean_power(scenario, outcome), int(excess.watts.max()), excess_s)


def count_busy_nodes(start_s: Floats, end_s: Floats, job_nodes: Floats) -> StepPower:
    """Return the whole nodes in use over time, with jobs that share nodes packed onto the fewest."""
    busy = sum_intervals(start_s, end_s, job_nodes)
    return StepPower(busy.times_s, np.ceil(busy.watts.round(_NODE_DECIMALS)))


def compute_base_power(node_type: NodeType, busy: StepPower) -> StepPower:
    """Return the power of the nodes, with busy ones counted as idle, from the number that are `busy`."""
    idle_w, boot_w = quantize_watts([node_type.idle_w, max(node_type.idle_w, node_type.boot_w)])
    if not node_type.can_sleep:
        return StepPower(busy.times_s, np.maximum(busy.watts, node_type.count) * idle_w)
    awake = _count_awake_nodes(node_type, busy)
    woken = np.diff(awake.watts, prepend=awake.watts[0]).clip(0)
    booting = sum_intervals((awake.times_s - node_type.boot_s).clip(0), awake.times_s, woken)

    def compute_power_w(awake_count: Floats, booting_count: Floats) -> Floats:
        unused_count = (node_type.count - awake_count).clip(0)
        booting_count = np.minimum(booting_count, unused_count)
        return np.asarray(
            awake_count * idle_w + booting_count * boot_w + (unused_count - booting_count) * node_type.base_w
        )

    return combine_powers(compute_power_w, awake, booting)


def _count_awake_nodes(node_type: NodeType, busy: StepPower) -> StepPower:
    """Return the maximum of `busy` over the trailing `sleep_after_s`. Before time 0, all nodes count as busy."""
    counts = np.r_[node_type.count, busy.watts]
    expiry_s = busy.times_s + node_type.sleep_after_s  # of each of `counts` but the last
    times_s = np.union1d(busy.times_s, expiry_s)
    first, last = (np.searchsorted(edges_s, times_s, side="right") for edges_s in (expiry_s, busy.times_s))
    levels = np.log2(last - first + 1).astype(int)
    maxima = np.empty(len(times_s))
    for level in range(levels.max() + 1):  # a sparse table, of which only the current level is stored
        width, is_selected = 1 << level, levels == level
        maxima[is_selected] = np.maximum(counts[first[is_selected]], counts[last[is_selected] - width + 1])
        counts = np.maximum(counts[:-width], counts[width:])
    return StepPower(times_s, maxima)
