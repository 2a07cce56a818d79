"""Holds a power limit although jobs are admitted on predicted power, which some of them exceed."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from optim.caps.policies import Policy, Progress, Replay, Tuning, replay
from simcore.batch.scenario import Scenario
from simcore.steps import StepPower, merge_step_times

_MARGINS = (0.0, 0.03, 0.1, 0.3, math.inf)
_TOLERANCE = 1e-9  # relative


def replay_within_limit(
    scenario: Scenario,
    policy: Policy = "plan",
    tuning: Tuning | None = None,
    seed: int = 0,
    progress: Progress = lambda fraction: None,
) -> tuple[Replay, float]:
    """Replay with successively larger margins on every job's admission power, until the draw holds the limit.

    The margin is the same for all jobs, so it reveals no single job's draw. It raises no job above the highest draw on
    its node type. The last margin, infinity, admits every job at that draw, which always holds the limit.

    Args:
        scenario: As for `replay`. Jobs are admitted at `jobs.scale`, and draw `jobs.mean_scale`.
        policy: As for `replay`.
        tuning: As for `replay`.
        seed: As for `replay`.
        progress: As for `replay`.

    Returns:
        The replay, and its margin as a fraction.
    """
    return search_margin(scenario, lambda admitted: replay(admitted, policy, tuning, seed, progress))


def search_margin(scenario: Scenario, simulate: Callable[[Scenario], Replay]) -> tuple[Replay, float]:
    """Return the first replay by `simulate` that holds the limit, and its margin, as `replay_within_limit` does."""
    for margin in _MARGINS:
        result = simulate(_add_margin(scenario, margin) if margin else scenario)
        if find_first_excess_s(result.outcome.power, scenario.limit) is None:
            break
    return result, margin


def find_first_excess_s(power: StepPower, limit: StepPower) -> float | None:
    """Return the first time in seconds at which `power` exceeds `limit`, or None."""
    times_s = merge_step_times([power, limit])
    is_exceeded = power.sample_watts(times_s) > limit.sample_watts(times_s) * (1 + _TOLERANCE)
    return float(times_s[is_exceeded.argmax()]) if is_exceeded.any() else None


def _add_margin(scenario: Scenario, margin: float) -> Scenario:
    jobs, max_draw_w = scenario.jobs, np.zeros(len(scenario.node_types))
    top_level_w = np.array([curve.power_w[-1] for curve in scenario.curves])[jobs.curve]
    np.fmax.at(max_draw_w, jobs.pool, jobs.mean_scale * top_level_w)
    scale = np.maximum(jobs.scale, np.minimum(jobs.scale * (1 + margin), max_draw_w[jobs.pool] / top_level_w))
    return replace(scenario, jobs=jobs.replace_columns(scale=scale))
