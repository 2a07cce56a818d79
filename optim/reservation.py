"""Enforces a power limit on a batch cluster with Slurm's controls: a static device power cap and node reservations.

Slurm does not know a job's power. Every unreserved node is therefore assumed to run the job with the highest power,
so that the limit holds whichever jobs Slurm starts. That also bounds a node that several jobs share.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from joulery_values.arguments import convert_arguments
from optim.caps import Jobs, Levels, Scenario
from simcore.arrays import Bools, Floats, Ints
from simcore.batch.simulation import Outcome
from simcore.steps import StepPower

SLOT_S = 300.0  # reservations are aligned to wall-clock multiples of this, which bounds their number
_CANDIDATE_CAP_COUNT = 2000


class NodeRating(NamedTuple):
    """The power of the nodes of one type. The field names are keys of summary.json.

    Attributes:
        nodes: The node count.
        busy_w: The maximum power of one unreserved node, in watts.
        reserved_w: The power of one reserved node, in watts.
        sleeps: Whether a reserved node is powered down, for which its reservation starts one slot earlier.
    """

    nodes: int
    busy_w: float
    reserved_w: float
    sleeps: bool


class ReservationSchedule(NamedTuple):
    """The number of reserved nodes over time.

    Attributes:
        times_s: The start of each row, in seconds from 0. A row holds until the next.
        nodes: The reserved node counts, indexed by [row, node type].
    """

    times_s: Floats
    nodes: Ints

    def get_reserved_nodes(self, pool: int) -> StepPower:
        """Return the reserved node count of node type `pool`, as a step function."""
        return StepPower(self.times_s, self.nodes[:, pool])


def compute_mean_cap_w(scenario: Scenario, outcome: Outcome, pool: int) -> float:
    """Return the mean cap of the jobs that ran on node type `pool`, weighted by node-seconds, in whole watts.

    The result is infinite if the policy set no cap or no job ran there.
    """
    job_mask = outcome.ran & (scenario.jobs.pool == pool)
    if not job_mask.any():
        return math.inf
    node_s = (outcome.end_s - outcome.start_s) * scenario.jobs.nodes * scenario.jobs.share
    return float(np.round(np.average(outcome.cap_w[job_mask], weights=node_s[job_mask])))


def find_min_feasible_cap_w(scenario: Scenario, pool: int, min_cap_w: float) -> float:
    """Return the lowest cap from `min_cap_w` up, in watts, at which no job of node type `pool` times out.

    Slurm kills a job at its time limit. Jobs that already reached theirs in the log are ignored.
    """
    jobs, job_mask = scenario.jobs, (scenario.jobs.pool == pool) & _mask_within_time_limit(scenario.jobs)
    if math.isinf(min_cap_w) or not job_mask.any():
        return min_cap_w
    curves = {int(index): scenario.curves[index] for index in np.unique(jobs.curve[job_mask])}
    max_cap_w = math.ceil(max(min_cap_w, *(curve.cap_w[-1] for curve in curves.values())))
    caps_w = np.unique(np.linspace(min_cap_w, max_cap_w, _CANDIDATE_CAP_COUNT).round())
    for index, curve in curves.items():
        max_slowdown = (jobs.limit_s / jobs.runtime_s)[job_mask & (jobs.curve == index)].min()
        caps_w = caps_w[_compute_slowdown(curve, caps_w) <= max_slowdown]
    return float(caps_w[0])


def mask_timed_out(scenario: Scenario, caps_w: Sequence[float]) -> Bools:
    """Return a mask of the jobs that `caps_w` slows past their time limits, which Slurm does not extend."""
    jobs, (_, slowdown) = scenario.jobs, evaluate_curves(scenario, caps_w)
    return _mask_within_time_limit(jobs) & (jobs.runtime_s * slowdown > jobs.limit_s)


def compute_node_ratings(
    scenario: Scenario, caps_w: Sequence[float], pool_curves: Sequence[Sequence[int]] = ()
) -> list[NodeRating]:
    """Return the power rating of each node type.

    A node type with no jobs is rated by the highest power of its own curves and of the jobs on the other types.

    Args:
        scenario: The node types, curves and jobs.
        caps_w: The device power cap of each node type, in watts.
        pool_curves: The indices in `scenario.curves` of each node type's own curves, if known.
    """
    node_w, _ = evaluate_curves(scenario, caps_w, np.fmax(scenario.jobs.scale, scenario.jobs.mean_scale))
    ratings = []
    for pool, node_type in enumerate(scenario.node_types):
        pool_node_w = node_w[scenario.jobs.pool == pool]
        if not len(pool_node_w):
            curves = [scenario.curves[index] for index in pool_curves[pool]] if pool_curves else []
            pool_node_w = np.r_[node_w, [np.interp(caps_w[pool], curve.cap_w, curve.power_w) for curve in curves]]
        busy_w = max(pool_node_w.max(), node_type.idle_w, node_type.boot_w if node_type.can_sleep else 0.0)
        ratings.append(
            NodeRating(
                node_type.count,
                float(busy_w),
                node_type.sleep_w if node_type.can_sleep else node_type.idle_w,
                node_type.can_sleep,
            )
        )
    return ratings


@convert_arguments
def plan_reservations(limit: StepPower, ratings: Sequence[NodeRating], clock_s: float = 0.0) -> ReservationSchedule:
    """Return the reservations that enforce a power limit, with the same fraction of each node type reserved.

    Args:
        limit: The power limit of the cluster.
        ratings: The rating of each node type.
        clock_s: The wall-clock time at time 0 of `limit`, in seconds, to which the slots are aligned.
    """
    counts = np.array([rating.nodes for rating in ratings])
    busy_w, reserved_w = counts @ np.array([(rating.busy_w, rating.reserved_w) for rating in ratings])
    lead_s = SLOT_S if any(rating.sleeps for rating in ratings) else 0.0
    times_s, min_limit_w = _compute_slot_minima(limit, clock_s % SLOT_S, lead_s)
    reserved_fraction = np.clip((busy_w - min_limit_w) / max(busy_w - reserved_w, 1e-9), 0, 1)
    nodes = np.ceil(np.outer(reserved_fraction, counts).round(9)).astype(np.int64)
    is_change = np.r_[True, np.diff(nodes, axis=0).any(axis=1)]
    return ReservationSchedule(times_s[is_change], nodes[is_change])


def evaluate_curves(scenario: Scenario, caps_w: Sequence[float], scale: Floats | None = None) -> tuple[Floats, Floats]:
    """Return each job's watts per whole node and its runtime factor, at the cap of its node type.

    `scale`, if set, replaces `Jobs.scale`.
    """
    jobs, values = scenario.jobs, np.zeros((2, len(caps_w), len(scenario.curves)))
    for pool, cap_w in enumerate(caps_w):
        for index, curve in enumerate(scenario.curves):
            values[:, pool, index] = np.interp(cap_w, curve.cap_w, curve.power_w), _compute_slowdown(curve, cap_w)
    power_w, slowdown = values[:, jobs.pool, jobs.curve]
    idle_w = np.array([node_type.idle_w for node_type in scenario.node_types])[jobs.pool]
    return np.maximum((jobs.scale if scale is None else scale) * power_w, idle_w), slowdown


def _mask_within_time_limit(jobs: Jobs) -> Bools:
    """Return a mask of the jobs that ended before their time limit in the log."""
    return jobs.limit_s > jobs.runtime_s + 1


def _compute_slowdown(curve: Levels, cap_w: ArrayLike) -> Floats:
    return np.interp(np.asarray(cap_w, float), curve.cap_w, curve.runtime_s) / curve.runtime_s[-1]


def _compute_slot_minima(limit: StepPower, phase_s: float, lead_s: float) -> tuple[Floats, Floats]:
    """Return the slot boundaries near the limit's steps, and its minimum from each to `lead_s` past the slot's end."""
    boundaries_s = (limit.times_s + phase_s) // SLOT_S * SLOT_S
    boundaries_s = np.unique((boundaries_s[:, None] + [-lead_s, 0, SLOT_S]).clip(0)) - phase_s
    first = np.searchsorted(limit.times_s, boundaries_s.clip(0), side="right") - 1
    stop = np.searchsorted(limit.times_s, boundaries_s + SLOT_S + lead_s)
    min_limit_w = np.minimum.reduceat(np.r_[limit.watts, np.inf], np.c_[first, stop].ravel())[::2]
    return boundaries_s.clip(0), min_limit_w
