"""A segment tree of waiting jobs, in which a backfill pass finds the oldest job that fits without scanning the queue.

The leaves are ordered by node type, node count and time limit, so the jobs below one tree node have similar requests.
A search skips every subtree whose minimum request does not fit.
"""

from typing import Annotated, Any

import numpy as np

from simcore.batch.scenario import Jobs
from simcore.batch.state import MAX_JOBS
from simcore.jit import NONE, jit_kernel

ROOT = 1


class Request:
    """The minimum of each resource over the jobs in a subtree. A zeroed record is an empty subtree."""

    seniority: int  # MAX_JOBS minus the index of the oldest job
    pool: int  # NONE if the jobs are of several node types
    nodes: int
    watts: float
    duration_s: float


class BackfillTree:
    """The tree. The children of tree node k are 2k and 2k + 1."""

    leaf_count: int  # a power of two
    leaves: Annotated[list[int], MAX_JOBS]  # the tree node of each job
    requests: Annotated[list[Request], 2 << MAX_JOBS.bit_length()]


def assign_leaves(tree: Any, jobs: Jobs) -> None:
    """Assign a leaf of an empty `BackfillTree` to each job. The order affects only the speed of a search."""
    tree["leaf_count"] = leaf_count = 1 << len(jobs).bit_length()
    keys = jobs.pool + (jobs.nodes + jobs.limit_s / (jobs.limit_s.max() + 1)) / (jobs.nodes.max() + 1)
    tree["leaves"][np.argsort(keys)] = leaf_count + np.arange(len(jobs))


@jit_kernel
def insert_request(tree: BackfillTree, index: int, pool: int, nodes: int, watts: float, duration_s: float) -> None:
    """Add the request of job `index`."""
    position, seniority = tree.leaves[index], MAX_JOBS - index
    while position >= ROOT:
        request = tree.requests[position]
        if request.seniority == 0:
            request.pool, request.nodes, request.watts, request.duration_s = pool, nodes, watts, duration_s
        _merge_request(request, seniority, pool, nodes, watts, duration_s)
        position >>= 1


@jit_kernel
def remove_request(tree: BackfillTree, index: int) -> bool:
    """Remove the request of job `index`, and return whether it was in the tree."""
    position = tree.leaves[index]
    if tree.requests[position].seniority == 0:
        return False
    tree.requests[position].seniority = 0
    while position > ROOT:
        older = position ^ (tree.requests[position ^ 1].seniority > tree.requests[position].seniority)
        position >>= 1
        tree.requests[position], other = tree.requests[older], tree.requests[older ^ 1]
        if other.seniority:
            _merge_request(tree.requests[position], 0, other.pool, other.nodes, other.watts, other.duration_s)
    return True


@jit_kernel
def _merge_request(request: Request, seniority: int, pool: int, nodes: int, watts: float, duration_s: float) -> None:
    request.seniority = max(request.seniority, seniority)
    request.pool = pool if request.pool == pool else NONE
    request.nodes = min(request.nodes, nodes)
    request.watts = min(request.watts, watts)
    request.duration_s = min(request.duration_s, duration_s)
