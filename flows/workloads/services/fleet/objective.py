"""Judges a policy against the latency objective, and searches by simulation for settings that meet it."""

import math
from bisect import bisect_left
from collections.abc import Callable
from typing import NamedTuple

from flows.formatting import format_duration
from optim.fleet.autoscaler_tuning import SweepPoint
from simcore.fleet.outcome import PoolOutcome
from simcore.fleet.pool import Pool

DEFAULT_LATENCY_FACTOR = 1.2  # times the P99 latency of always-on
_RELAXATION_FACTORS = (1.05, 1.5, 3.0)  # times the P99 latency that missed the objective

type PlanSimulator = Callable[[Pool, float | None], PoolOutcome]  # replans for a pool and a `p99_latency`


class Objective(NamedTuple):
    """What a policy must achieve for one service.

    Attributes:
        p99_latency: The key `p99_latency`, or None for the default.
        always_on: The outcome with every server of the pool ready.
    """

    p99_latency: float | None
    always_on: PoolOutcome

    @property
    def p99_s(self) -> float:
        """The maximum P99 latency."""
        return self.p99_latency or DEFAULT_LATENCY_FACTOR * self.always_on.p99_s

    def is_met_by(self, outcome: PoolOutcome | SweepPoint) -> bool:
        """Return whether `outcome` is within `p99_s`, and misses no more deadlines than always-on."""
        return not (outcome.p99_s > self.p99_s or outcome.missed > self.always_on.missed)


def describe_violation(
    service: str, pool: Pool, objective: Objective, outcome: PoolOutcome, simulate_plan: PlanSimulator
) -> str:
    """Describe how the plan's `outcome` misses `objective`, and which settings pass in simulation."""
    causes = []
    if outcome.p99_s > objective.p99_s:
        causes.append(
            f"has a P99 latency of {format_duration(outcome.p99_s)}, above the objective of "
            f"{format_duration(objective.p99_s)}"
        )
    if outcome.missed > objective.always_on.missed:
        causes.append(
            f"misses {outcome.missed:,} of {outcome.jobs:,} deadlines, against {objective.always_on.missed:,} with "
            "all servers on"
        )
    remedies = []
    if min_servers := _find_min_servers(pool, objective, simulate_plan):
        remedies.append(f"min_servers = {min_servers}")
    if p99_latency_s := _find_p99_latency_s(pool, objective, outcome, simulate_plan):
        remedies.append(f'p99_latency = "{p99_latency_s:g}s"')
    advice = [f"In simulation it passes with {' or with '.join(remedies)}."] if remedies else []
    if not min_servers:
        advice.append(
            f"With all {len(pool.servers):,} servers on, P99 latency is {format_duration(objective.always_on.p99_s)}, "
            "so the objective must be at least that, or the pool needs more or faster servers."
        )
    return " ".join([f"The plan for {service} {', and '.join(causes)}.", *advice])


def _find_min_servers(pool: Pool, objective: Objective, simulate_plan: PlanSimulator) -> int | None:
    """Bisect for the lowest `min_servers` that passes. The pool's size is always-on."""
    if not objective.is_met_by(objective.always_on):
        return None

    def is_sufficient(count: int) -> bool:
        candidate = Pool(servers=pool.servers, job=pool.job, min_servers=count)
        return objective.is_met_by(simulate_plan(candidate, objective.p99_latency))

    counts = range(pool.min_servers + 1, len(pool.servers))
    return min(counts.start + bisect_left(counts, True, key=is_sufficient), len(pool.servers))


def _find_p99_latency_s(
    pool: Pool, objective: Objective, outcome: PoolOutcome, simulate_plan: PlanSimulator
) -> float | None:
    """Return a higher objective that passes. Each candidate is replanned, because the plan depends on it."""
    if outcome.missed > objective.always_on.missed:
        return None
    for factor in _RELAXATION_FACTORS:
        resolution_s = 10.0 ** (math.floor(math.log10(factor * outcome.p99_s)) - 1)
        candidate_s = float(f"{math.ceil(factor * outcome.p99_s / resolution_s) * resolution_s:g}")
        if Objective(candidate_s, objective.always_on).is_met_by(simulate_plan(pool, candidate_s)):
            return candidate_s
    return None
