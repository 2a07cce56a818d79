"""A segment tree of the free watts at the start of each limit step, with logarithmic-time updates and searches."""

from typing import Annotated

from simcore.jit import NONE, jit_kernel

MAX_STEPS = 1 << 20


class TreeNode:
    """The aggregate of a range of limit steps."""

    reserved_w: float  # sum of the reservations whose last step is in this range
    min_free_w: float  # minimum free watts in this range, counting only those reservations


class HeadroomTree:
    """A segment tree with a leaf for each limit step."""

    leaf_count: int  # a power of two above the step count; padding leaves have infinite watts
    nodes: Annotated[list[TreeNode], 2 * MAX_STEPS]  # the root is 1, and step k is leaf_count + k


@jit_kernel
def reserve_watts(tree: HeadroomTree, last_step: int, watts: float) -> None:
    """Reserve `watts` in every step up to and including `last_step`. Negative `watts` release a reservation."""
    nodes = tree.nodes
    index = tree.leaf_count + last_step
    nodes[index].reserved_w += watts
    nodes[index].min_free_w -= watts
    while index > 1:
        index >>= 1
        left, right = nodes[2 * index], nodes[2 * index + 1]
        nodes[index].reserved_w = left.reserved_w + right.reserved_w
        nodes[index].min_free_w = min(left.min_free_w - right.reserved_w, right.min_free_w)


@jit_kernel
def find_first_shortfall(tree: HeadroomTree, step: int, watts: float) -> int:
    """Return the first step from `step` with less than `watts` free, or the last padding leaf if there is none."""
    nodes = tree.nodes
    index = tree.leaf_count + step
    required_w = watts + _sum_later_reservations_w(tree, index)
    while nodes[index].min_free_w >= required_w:
        while index & 1:
            index >>= 1
        if index == 0:
            return tree.leaf_count - 1
        index += 1
        required_w -= nodes[index].reserved_w
    while index < tree.leaf_count:
        index = 2 * index + 1
        if nodes[index - 1].min_free_w < required_w + nodes[index].reserved_w:
            required_w += nodes[index].reserved_w
            index -= 1
    return index - tree.leaf_count


@jit_kernel
def find_last_shortfall(tree: HeadroomTree, step: int, watts: float) -> int:
    """Return the last step up to `step` with less than `watts` free, or NONE. The tree must have no reservations."""
    index = tree.leaf_count + step
    while tree.nodes[index].min_free_w >= watts:
        while not index & 1:
            index >>= 1
        if index == 1:
            return NONE
        index -= 1
    while index < tree.leaf_count:
        index = 2 * index + (tree.nodes[2 * index + 1].min_free_w < watts)
    return index - tree.leaf_count


@jit_kernel
def find_min_headroom_w(tree: HeadroomTree, first_step: int, last_step: int) -> float:
    """Return the minimum free watts from `first_step` to `last_step` inclusive."""
    step, min_w = first_step, 0.0
    while step <= last_step:
        index = tree.leaf_count + step
        min_w = tree.nodes[index].min_free_w - _sum_later_reservations_w(tree, index)
        step = find_first_shortfall(tree, step + 1, min_w)
    return min_w


@jit_kernel
def _sum_later_reservations_w(tree: HeadroomTree, index: int) -> float:
    watts = 0.0
    while index > 1:
        if not index & 1:
            watts += tree.nodes[index + 1].reserved_w
        index >>= 1
    return watts
