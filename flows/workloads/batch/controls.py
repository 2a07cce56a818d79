"""Selects the device caps to export, and replays the log and the queue under them and the node reservations."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from flows.workloads.batch.horizon import HorizonPlan, InitialState, plan_horizon
from flows.workloads.batch.inputs import Inputs
from flows.workloads.batch.scenario import ScenarioSetup, mask_fitting_jobs
from optim.caps import Replay, Scenario
from optim.reservation import (
    NodeRating,
    compute_mean_cap_w,
    compute_node_ratings,
    find_min_feasible_cap_w,
    plan_reservations,
)
from optim.reservation_replay import simulate_reservations
from simcore.arrays import Bools
from simcore.batch.simulation import Outcome
from simcore.steps import StepPower

_CAP_CANDIDATE_COUNT = 6


@dataclass(frozen=True)
class Controls:
    """The setpoints that Slurm and the devices can enforce, and their simulation.

    Attributes:
        caps_w: The device cap of each pool. Infinite if there is none.
        policy_caps_w: The mean cap of each pool under the selected policy.
        ratings: The rating of each pool at `caps_w`.
        replay: The log replayed under the controls. None if that is disabled, or the log has no jobs.
        horizon: The reservations from now on, and the queue simulated under them.
    """

    caps_w: Sequence[float]
    policy_caps_w: Sequence[float]
    ratings: Sequence[NodeRating]
    replay: Replay | None
    horizon: HorizonPlan


def plan_controls(
    inputs: Inputs,
    setup: ScenarioSetup,
    state: InitialState,
    horizon_limit: StepPower,
    backtest: Scenario | None,
    policy_outcome: Outcome,
) -> Controls:
    """Select the highest candidate caps at which the fewest jobs can never start.

    The lowest candidate does not depend on the limit, so a job that is too wide under one limit is under any lower one.

    Args:
        inputs: The inputs.
        setup: The jobs of the log and of the queue.
        state: The running jobs.
        horizon_limit: The limit on the nodes' power from now on.
        backtest: The jobs of the log, or None to skip their replay.
        policy_outcome: The outcome of `backtest` under the selected policy.
    """
    pools = range(len(inputs.pools))
    policy_caps_w = [compute_mean_cap_w(backtest, policy_outcome, pool) if backtest else math.inf for pool in pools]
    candidates: list[tuple[int, Controls]] = []
    for caps_w in _list_candidate_caps(inputs, setup, policy_caps_w):
        ratings = compute_node_ratings(setup.scenario, caps_w, setup.pool_curves)
        horizon, replay = plan_horizon(inputs, setup, state, horizon_limit, ratings), None
        lost_count = int(mask_lost_pending_jobs(inputs, horizon).sum())
        if backtest:
            reservations = plan_reservations(backtest.limit, ratings, inputs.log.origin_s)
            replay = simulate_reservations(backtest, caps_w, reservations, inputs.settings)
            replay = replace(replay, outcome=inputs.bound.add_base_power(replay.outcome))
            lost_count += int(mask_lost_jobs(inputs, replay.outcome).sum())
        candidates.append((lost_count, Controls(caps_w, policy_caps_w, ratings, replay, horizon)))
        if not lost_count:
            break
    return min(candidates, key=lambda candidate: candidate[0])[1]


def mask_unstarted_jobs(inputs: Inputs, outcome: Outcome) -> Bools:
    """Return a mask of the log's jobs that did not run in `outcome`, except those that are running now."""
    jobs, queue, is_unstarted = inputs.log.jobs, inputs.log.queue, ~outcome.ran
    running_ids = queue["job"][queue["start_s"].notna()].astype(str)
    is_unstarted[is_unstarted] = ~jobs["job"][is_unstarted].astype(str).isin(running_ids)
    return is_unstarted


def mask_lost_jobs(inputs: Inputs, outcome: Outcome) -> Bools:
    """Return a mask of the log's unstarted jobs that fit the machine."""
    return mask_unstarted_jobs(inputs, outcome) & mask_fitting_jobs(inputs.log.jobs, inputs.pools)


def mask_lost_pending_jobs(inputs: Inputs, horizon: HorizonPlan) -> Bools:
    """Return a mask of the queue's eligible jobs that fit the machine, but that the reservations never let start."""
    queue = inputs.log.queue
    is_pending = (queue["start_s"].isna() & np.isfinite(queue["submit_s"])).to_numpy()
    return is_pending & mask_fitting_jobs(queue, inputs.pools) & np.isnan(horizon.start_s)


def _list_candidate_caps(inputs: Inputs, setup: ScenarioSetup, policy_caps_w: Sequence[float]) -> list[Sequence[float]]:
    """List a cap for each pool, descending from the policy's mean to the lowest at which no job times out."""
    by_pool = [_list_pool_caps(inputs, setup, index, cap_w) for index, cap_w in enumerate(policy_caps_w)]
    return list(dict.fromkeys(zip(*by_pool, strict=True)))


def _list_pool_caps(inputs: Inputs, setup: ScenarioSetup, index: int, policy_cap_w: float) -> list[float]:
    pool = inputs.pools[index]
    if not (pool.settings.device and pool.sweeps):
        return [math.inf] * _CAP_CANDIDATE_COUNT
    if pool.settings.device_cap_w:
        return [float(pool.settings.device_cap_w)] * _CAP_CANDIDATE_COUNT
    min_cap_w = find_min_feasible_cap_w(setup.scenario, index, math.ceil(min(sweep.cap_w[0] for sweep in pool.sweeps)))
    max_cap_w = min(policy_cap_w, math.ceil(max(sweep.cap_w[-1] for sweep in pool.sweeps)))
    caps_w = np.linspace(max(max_cap_w, min_cap_w), min_cap_w, _CAP_CANDIDATE_COUNT).round()
    return [find_min_feasible_cap_w(setup.scenario, index, cap_w) for cap_w in caps_w.tolist()]
