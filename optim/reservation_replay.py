"""Replays jobs as Slurm runs them under static device caps and node reservations.

Slurm backfills, and starts no job whose time limit overlaps a reservation. That is the engine's power-limit rule with
1 W for each powered node and the unreserved node count as the limit, so the engine schedules node counts, and the watts
are summed afterwards. With shared nodes it schedules slots, and a partly used node is powered whole.
"""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from optim.caps import Jobs, Levels, NodeType, Replay, Scenario, Tuning, replay
from optim.reservation import ReservationSchedule, evaluate_curves
from simcore.arrays import Floats
from simcore.batch.intervals import sum_intervals
from simcore.batch.mean_power import apply_mean_power
from simcore.batch.scenario import MAX_TIME_S, quantize_watts
from simcore.batch.sharing import count_job_slots, find_slots_per_node, split_node_type
from simcore.batch.simulation import Outcome
from simcore.batch.state import MAX_JOBS, MAX_NODES, POWER_QUANTUM_W
from simcore.steps import StepPower, combine_powers


def simulate_reservations(
    scenario: Scenario, caps_w: Sequence[float], reservations: ReservationSchedule, tuning: Tuning
) -> Replay:
    """Replay the jobs under EASY backfilling. Reserved nodes that can sleep are powered down.

    Args:
        scenario: The node types, curves and jobs. Its power limit is not used.
        caps_w: The device power cap of each node type, in watts. Infinity means none.
        reservations: The reserved nodes over time.
        tuning: The settings of the `easy` policy.

    Returns:
        The replay, whose power includes idle, sleeping and booting nodes.
    """
    jobs, (node_w, slowdown) = scenario.jobs, evaluate_curves(scenario, caps_w)
    node_w, runtime_s = quantize_watts(node_w), jobs.runtime_s * slowdown
    start_s, end_s = np.full((2, len(jobs)), np.nan)
    slots_per_node, job_nodes = find_slots_per_node(scenario), jobs.nodes * jobs.share
    slots = count_job_slots(scenario, slots_per_node)
    powers, truncated_pass_count = [], 0
    for pool, node_type in enumerate(scenario.node_types):
        in_pool = jobs.pool == pool
        columns = np.array([column[in_pool] for column in (jobs.submit_s, runtime_s, jobs.limit_s, slots)])
        unreserved = StepPower(reservations.times_s, (node_type.count - reservations.nodes[:, pool]) * slots_per_node)
        result = _replay_node_counts(split_node_type(node_type, slots_per_node), columns, unreserved, tuning)
        first = len(result.outcome.start_s) - int(in_pool.sum())
        start_s[in_pool], end_s[in_pool] = result.outcome.start_s[first:], result.outcome.end_s[first:]
        powered = StepPower(result.outcome.power.times_s, np.ceil(result.outcome.power.watts / slots_per_node))
        powers.append(_compute_base_power(node_type, powered))
        truncated_pass_count += result.truncated_pass_count
    ran = ~np.isnan(end_s)
    idle_w = quantize_watts([node_type.idle_w for node_type in scenario.node_types])[jobs.pool]
    powers.append(sum_intervals(start_s[ran], end_s[ran], quantize_watts(job_nodes * (node_w - idle_w))[ran]))
    power = reduce(lambda total, part: combine_powers(np.add, total, part), powers)
    cap_w = np.asarray(caps_w, float)[jobs.pool]
    cap_w = np.where(np.isfinite(cap_w), cap_w, np.array([curve.cap_w[-1] for curve in scenario.curves])[jobs.curve])
    outcome = Outcome(
        submit_s=jobs.submit_s,
        start_s=start_s,
        end_s=end_s,
        cap_w=np.where(ran, cap_w, np.nan),
        job_energy_j=job_nodes * node_w * (end_s - start_s),
        refused=~ran,
        power=power.truncate_at(end_s.max(initial=0.0, where=ran)),
    )
    return Replay(apply_mean_power(scenario, outcome), truncated_pass_count=truncated_pass_count)


def _replay_node_counts(node_type: NodeType, columns: Floats, unreserved: StepPower, tuning: Tuning) -> Replay:
    """Replay one node type, whose jobs' submit_s, runtime_s, limit_s and nodes are the rows of `columns`.

    If the nodes can sleep, the outcome's power is the number that are powered. The first job is a sentinel of 0 W on a
    node of its own, which extends that record past the type's last job. A type with `MAX_JOBS` jobs or
    `MAX_NODES` nodes has the scenario's last job, and needs none.
    """
    is_sentinel, node_types = np.zeros(columns.shape[1], bool), [_build_counted_type(node_type)]
    if len(is_sentinel) < MAX_JOBS and node_type.count < MAX_NODES:
        node_types.append(NodeType(1, idle_w=0))
        columns, is_sentinel = np.c_[[0, MAX_TIME_S - 1, MAX_TIME_S, 1], columns], np.r_[True, is_sentinel]
    submit_s, runtime_s, limit_s, nodes = columns
    scale = np.where(is_sentinel, POWER_QUANTUM_W / 2, 1)
    jobs = Jobs(submit_s, runtime_s, limit_s, nodes, pool=is_sentinel, scale=scale)
    return replay(Scenario(node_types, [Levels.create_uncapped(1.0)], jobs, unreserved), "easy", tuning)


def _build_counted_type(node_type: NodeType) -> NodeType:
    """Count an idle node as 1 W if it can sleep, so that the engine suspends those that a reservation displaces."""
    idle_w = 1 if node_type.can_sleep else 0
    return NodeType(node_type.count, idle_w, sleep_after_s=node_type.sleep_after_s, boot_s=node_type.boot_s)


def _compute_base_power(node_type: NodeType, powered: StepPower) -> StepPower:
    """Return the power of the nodes, with busy ones counted as idle, from the number that are `powered`."""
    idle_w, boot_w = quantize_watts([node_type.idle_w, max(node_type.idle_w, node_type.boot_w)])
    if not node_type.can_sleep:
        return StepPower.constant(node_type.count * idle_w)
    # A job boots nodes only after it has taken every idle one, so no node is suspended at the same instant.
    woken = np.diff(powered.watts, prepend=node_type.count).clip(0)
    booting = sum_intervals(powered.times_s, powered.times_s + node_type.boot_s, woken)

    def compute_power_w(powered_count: Floats, booting_count: Floats) -> Floats:
        asleep_w = (node_type.count - powered_count) * node_type.base_w
        return asleep_w + powered_count * idle_w + booting_count * (boot_w - idle_w)

    return combine_powers(compute_power_w, powered, booting)
