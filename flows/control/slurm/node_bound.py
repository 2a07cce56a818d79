"""Bounds the node count of a pending job that requests only tasks or GPUs.

Slurm's own estimate assumes the largest nodes, so the job could get more nodes than it is charged for.
"""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple


class PartitionSize(NamedTuple):
    """A partition's node count, and the fewest CPUs and GPUs of a node. `min_gpus` ignores nodes without GPUs."""

    node_count: int
    min_cpus: int
    min_gpus: int


def summarize_partition(nodes: Sequence[tuple[int, str]]) -> PartitionSize:
    """Return the size of a partition from each node's CPU count and GRES string, such as "gpu:a100:4(S:0-1)"."""
    gpu_counts = (sum(map(int, re.findall(r"(?:^|,)gpu:(?:[^:,(]+:)*(\d+)", gres))) for _, gres in nodes)
    return PartitionSize(len(nodes), min(cpus for cpus, _ in nodes), min(filter(None, gpu_counts), default=0))


def compute_max_node_count(partition: PartitionSize, cpu_count: int, cpus_per_task: int, gpu_count: int) -> int:
    """Return the number of the partition's smallest nodes that a job with these totals fills."""
    tasks_per_node = max(partition.min_cpus // cpus_per_task, 1)
    node_count = math.ceil(cpu_count / (tasks_per_node * cpus_per_task))
    if partition.min_gpus:
        node_count = max(node_count, math.ceil(gpu_count / partition.min_gpus))
    return min(node_count, partition.node_count)
