"""Idle nodes, which are allocated in LIFO order and suspended in FIFO order."""

import math

from simcore.batch.state import MAX_NODES, Pool
from simcore.jit import INFINITE_TIME, jit_kernel


@jit_kernel
def acquire_nodes(pool: Pool, node_count: int) -> None:
    """Allocate `node_count` free nodes, starting with the awake nodes that became idle most recently."""
    pool.free -= node_count
    while node_count and pool.idle_group_count:
        group = pool.idle_groups[(pool.oldest_group + pool.idle_group_count - 1) % MAX_NODES]
        acquired_count = min(node_count, group.nodes)
        group.nodes -= acquired_count
        pool.awake -= acquired_count
        node_count -= acquired_count
        if group.nodes == 0:
            pool.idle_group_count -= 1


@jit_kernel
def release_nodes(pool: Pool, node_count: int, now_s: float) -> None:
    """Return `node_count` nodes to the pool, as an awake group that is idle from `now_s`."""
    pool.free += node_count
    pool.awake += node_count
    group = pool.idle_groups[(pool.oldest_group + pool.idle_group_count) % MAX_NODES]
    group.nodes, group.since_s = node_count, now_s
    pool.idle_group_count += 1


@jit_kernel
def get_next_sleep_s(pool: Pool) -> float:
    """Return the time at which the oldest idle group's sleep timer expires, or INFINITE_TIME if there is none."""
    return pool.idle_groups[pool.oldest_group].since_s + pool.sleep_after_s if pool.idle_group_count else INFINITE_TIME


@jit_kernel
def compute_idle_w(pool: Pool) -> float:
    """Return the power above the floor of the pool's awake idle nodes, in watts."""
    return pool.awake * (pool.idle_w - pool.base_w)


@jit_kernel
def suspend_idle_nodes(pool: Pool, now_s: float, headroom_w: float) -> None:
    """Suspend the nodes whose sleep timer has expired, and then more until the rest fit within `headroom_w`."""
    while get_next_sleep_s(pool) <= now_s:
        _suspend_oldest_nodes(pool, pool.idle_groups[pool.oldest_group].nodes)
    while compute_idle_w(pool) > headroom_w:
        _suspend_oldest_nodes(pool, math.ceil((compute_idle_w(pool) - headroom_w) / (pool.idle_w - pool.base_w)))


@jit_kernel
def _suspend_oldest_nodes(pool: Pool, max_count: int) -> None:
    group = pool.idle_groups[pool.oldest_group]
    node_count = min(max_count, group.nodes)
    group.nodes -= node_count
    pool.awake -= node_count
    if group.nodes == 0:
        pool.oldest_group = (pool.oldest_group + 1) % MAX_NODES
        pool.idle_group_count -= 1
