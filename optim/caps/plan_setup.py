"""Initializes the state of the `plan` policy."""

from typing import Any

import numpy as np
import pandas as pd

from optim.caps.plan_state import PlanState
from simcore.batch.scenario import Levels, Scenario
from simcore.batch.state import MAX_WATTS
from simcore.jit import NONE, allocate_record
from simcore.linked_list import EMPTY_LIST


def create_plan_state(scenario: Scenario, energy_weight: float) -> Any:
    """Return a `PlanState` record for a scenario, in an array of length one."""
    policy = allocate_record(PlanState)
    plan, jobs = policy[0], scenario.jobs
    plan["energy_weight"], plan["reservation"]["job"] = energy_weight, NONE
    plan["node_count"] = sum(node_type.count for node_type in scenario.node_types)
    plan["pools"]["size_classes"]["queues"] = EMPTY_LIST
    plan["pools"]["min_node_w"] = MAX_WATTS
    # Until there is history, the time price is derived from the first job's power.
    plan["time_price_w"] = jobs.nodes[0] * jobs.scale[0] * scenario.curves[jobs.curve[0]].power_w[-1] / energy_weight
    pools = np.zeros(len(scenario.curves), int)
    pools[jobs.curve] = jobs.pool
    for frontier, curve, pool in zip(plan["frontiers"], scenario.curves, pools, strict=False):
        _fill_frontier(frontier, curve, scenario.node_types[pool].base_w)
    group_keys = pd.DataFrame({"user": jobs.user, "name": jobs.name, "nodes": jobs.nodes, "limit_s": jobs.limit_s})
    job_states = plan["job_states"][: len(jobs)]
    job_states["runtime_group"] = group_keys.groupby(list(group_keys), sort=False).ngroup()
    job_states["user"] = pd.factorize(jobs.user)[0]
    return policy


def _fill_frontier(frontier: Any, curve: Levels, rest_w: float) -> None:
    power_w, speed = np.array(curve.power_w, float), 1 / np.array(curve.runtime_s, float)
    pareto_levels: list[int] = []
    for level in np.lexsort((-np.arange(len(speed)), -speed, power_w)):  # ties: highest cap first
        if not pareto_levels or speed[level] > speed[pareto_levels[-1]]:
            pareto_levels.append(level)
    frontier["min_power_level"] = pareto_levels[0]
    frontier["min_energy_level"] = min(pareto_levels, key=lambda level: (power_w[level] - rest_w) / speed[level])
    frontier["next_faster"] = frontier["next_on_hull"] = NONE
    for position, level in enumerate(pareto_levels[:-1], 1):
        faster = pareto_levels[position:]
        frontier["next_faster"][level] = faster[0]
        frontier["next_on_hull"][level] = faster[
            np.argmax((speed[faster] - speed[level]) / (power_w[faster] - power_w[level]))
        ]
