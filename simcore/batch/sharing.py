"""Converts a scenario with shared nodes to one whose unit of allocation is a slot, an equal part of a node.

The slots of a node type form one pool, so placement is not modelled: a job starts whenever enough slots are free in
total, and idle slots sleep as if the running jobs were packed onto the fewest nodes.
"""

from dataclasses import dataclass, replace

import numpy as np

from simcore.arrays import Floats, Ints
from simcore.batch.scenario import Levels, NodeType, Scenario, quantize_watts
from simcore.batch.simulation import Outcome
from simcore.batch.state import MAX_NODES
from simcore.steps import StepPower

MAX_SLOTS_PER_NODE = 1024
_SLOT_TOLERANCE = 1e-4


@dataclass(frozen=True)
class SlotScenario:
    """A scenario in slots.

    Attributes:
        scenario: The scenario for the engine. Without shared nodes, it is the original.
        slots_per_node: The number of slots in a node.
        margin_w: The power of the idle slots of one partly used node of each type that can sleep. The engine lets
            those slots sleep, so this is subtracted from its limit and added to its power.
        padding_w: For each job, the idle power of the slots that rounding added to its share.
    """

    scenario: Scenario
    slots_per_node: int = 1
    margin_w: float = 0.0
    padding_w: Floats | float = 0.0

    def restore_outcome(self, outcome: Outcome) -> Outcome:
        """Return the engine's `outcome` with `margin_w` added wherever any slot is awake, and without `padding_w`."""
        if self.slots_per_node == 1:
            return outcome
        times_s, watts = outcome.power.times_s, outcome.power.watts
        return replace(
            outcome,
            job_energy_j=outcome.job_energy_j - self.padding_w * (outcome.end_s - outcome.start_s),
            power=StepPower(times_s, watts + self.margin_w * (watts > self.scenario.floor_w)),
        )


def build_slot_scenario(scenario: Scenario) -> SlotScenario:
    """Return `scenario` in slots, with the same power for each job and for the idle machine."""
    jobs, slots_per_node = scenario.jobs, find_slots_per_node(scenario)
    if slots_per_node == 1:
        return SlotScenario(scenario)
    slots = count_job_slots(scenario, slots_per_node)
    idle_w = np.array([node_type.idle_w for node_type in scenario.node_types])[jobs.pool]
    top_w = np.array([curve.power_w[-1] for curve in scenario.curves])[jobs.curve]
    # The slots that rounding adds to a job draw idle power.
    unused_fraction = (1 - jobs.nodes * jobs.share * slots_per_node / slots).clip(0)
    scale = jobs.scale - unused_fraction * (jobs.scale - idle_w / top_w).clip(0)
    slot_jobs = jobs.replace_columns(nodes=slots, scale=scale, share=1.0, mean_scale=np.nan)
    curves = [
        Levels(curve.cap_w, np.divide(curve.power_w, slots_per_node).tolist(), curve.runtime_s)
        for curve in scenario.curves
    ]
    node_types = [split_node_type(node_type, slots_per_node) for node_type in scenario.node_types]
    awake_w = sum(node_type.idle_w - node_type.sleep_w for node_type in scenario.node_types if node_type.can_sleep)
    margin_w = float(quantize_watts(awake_w * (1 - 1 / slots_per_node)))
    slot_scenario = Scenario(node_types, curves, slot_jobs)
    limit = StepPower(scenario.limit.times_s, np.maximum(scenario.limit.watts - margin_w, slot_scenario.floor_w))
    padding_w = unused_fraction * slots / slots_per_node * idle_w
    return SlotScenario(replace(slot_scenario, limit=limit), slots_per_node, margin_w, padding_w)


def find_slots_per_node(scenario: Scenario) -> int:
    """Return the fewest slots in which every share is a whole number, or else the most that the engine can hold."""
    shares: Floats = np.unique(scenario.jobs.share[scenario.jobs.share < 1])
    max_count = min(MAX_SLOTS_PER_NODE, MAX_NODES // scenario.node_count)
    for count in range(1, max_count if len(shares) <= max_count else 0):
        if (np.abs(shares * count - (shares * count).round().clip(1)) < _SLOT_TOLERANCE).all():
            return count
    return max_count


def count_job_slots(scenario: Scenario, slots_per_node: int) -> Ints:
    """Return each job's slots. A job that spans more nodes than its type has counts them whole, and is rejected."""
    jobs, node_counts = scenario.jobs, np.array([node_type.count for node_type in scenario.node_types])
    shares = np.where(jobs.nodes > node_counts[jobs.pool], 1.0, jobs.share)
    return jobs.nodes * np.ceil(shares * slots_per_node - _SLOT_TOLERANCE).clip(1).astype(np.int64)


def split_node_type(node_type: NodeType, slots_per_node: int) -> NodeType:
    """Return the node type whose nodes are the slots of `node_type`."""
    idle_w, sleep_w, boot_w = (
        float(quantize_watts(watts)) / slots_per_node
        for watts in (node_type.idle_w, node_type.sleep_w, node_type.boot_w)
    )
    return replace(node_type, count=node_type.count * slots_per_node, idle_w=idle_w, sleep_w=sleep_w, boot_w=boot_w)
