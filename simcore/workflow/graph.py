"""A workflow, which is a directed acyclic graph of tasks."""

import heapq
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from joulery_values.display import format_record
from joulery_values.times import Durations, convert_durations, convert_numbers
from simcore.arrays import Floats, Ints

MAX_TASKS = 1_000_000
MAX_EDGES = 10_000_000
MAX_RUNTIME_S = 1e9
MAX_CORES = 1_000_000
_MAX_BYTES = 1e18
_MAX_CYCLE_NAMES = 12


@dataclass(frozen=True, init=False, eq=False)
class Workflow:
    """A validated, immutable task graph.

    Args:
        names: The unique task names.
        runtime_s: The runtime of each task on a VM of speed 1, in seconds or as durations. A scalar applies to all.
        edges: (parent, child, bytes) rows, with indices into `names`. A duplicate edge keeps its largest size.
        cores: The core count of each task, rounded up. A scalar applies to all tasks.

    Attributes:
        parent: The parent of each edge, in non-decreasing order.
        child: The child of each edge.
        size_bytes: The data that each edge transfers.
        order: The tasks in topological order, with ties in input order.

    Raises:
        ValueError: If a name is duplicated, a size or value is out of range, or the edges form a cycle.
    """

    names: tuple[str, ...]
    runtime_s: Floats
    cores: Ints
    parent: Ints
    child: Ints
    size_bytes: Floats
    order: Ints

    __repr__ = format_record

    def __init__(self, names: Iterable[str], runtime_s: Durations, edges: ArrayLike = (), cores: ArrayLike = 1) -> None:
        runtime_s = convert_durations(runtime_s, "runtime_s")
        fields = vars(self)
        fields["names"] = _validate_names(tuple(names))
        fields["runtime_s"] = self._validate_task_values(runtime_s, "runtime", 0, MAX_RUNTIME_S)
        cores = convert_numbers(cores, "cores")
        fields["cores"] = np.ceil(self._validate_task_values(cores, "core count", 1, MAX_CORES)).astype(np.int64)
        fields["parent"], fields["child"], fields["size_bytes"] = self._validate_edges(edges)
        fields["order"] = self._sort_topologically()

    def __len__(self) -> int:
        return len(self.names)

    @classmethod
    def from_networkx(cls, graph: Any) -> Workflow:
        """Build a workflow from a directed networkx graph.

        Args:
            graph: Its nodes must have `runtime_s` in seconds and may have `cores`. Its edges may have `size_bytes`.

        Raises:
            ValueError: If the graph is undirected, a node has no `runtime_s`, or the workflow is invalid.
        """
        if not graph.is_directed():
            raise ValueError(f"graph is an undirected {type(graph).__name__}. Use a networkx.DiGraph")
        position = {node: index for index, node in enumerate(graph)}
        for node, runtime_s in graph.nodes(data="runtime_s"):
            if runtime_s is None:
                raise ValueError(f"task {node!r} has no attribute 'runtime_s'. Set it on every node")
        return cls(
            map(str, graph),
            [runtime_s for _, runtime_s in graph.nodes(data="runtime_s")],
            [(position[a], position[b], size) for a, b, size in graph.edges(data="size_bytes", default=0)],
            [cores for _, cores in graph.nodes(data="cores", default=1)],
        )

    @classmethod
    def merge_workflows(cls, parts: Mapping[str, Workflow]) -> Workflow:
        """Return the disjoint union of the workflows in `parts`, with tasks named "label/task"."""
        offsets = np.cumsum([0, *map(len, parts.values())])
        edges = [
            np.c_[part.parent + offset, part.child + offset, part.size_bytes]
            for part, offset in zip(parts.values(), offsets, strict=False)
        ]
        return cls(
            [f"{label}/{name}" for label, part in parts.items() for name in part.names],
            np.concatenate([part.runtime_s for part in parts.values()]),
            np.concatenate(edges),
            np.concatenate([part.cores for part in parts.values()]),
        )

    def build_adjacency(self, weights: Floats, backward: bool = False) -> list[list[tuple[int, float]]]:
        """Return each task's (child, edge weight) pairs, or its (parent, edge weight) pairs if `backward` is true."""
        ends = (self.child, self.parent) if backward else (self.parent, self.child)
        links: list[list[tuple[int, float]]] = [[] for _ in self.names]
        for task, other, weight in zip(ends[0].tolist(), ends[1].tolist(), weights.tolist(), strict=True):
            links[task].append((other, weight))
        return links

    def compute_longest_paths(self, task_weights: Floats, edge_weights: Floats | None = None) -> Floats:
        """Return the weight of the longest path from the start of each task to the end of the workflow."""
        edges = np.argsort(-self.position[self.parent], kind="stable")
        costs = task_weights[self.parent] + (0 if edge_weights is None else edge_weights)
        path = task_weights.tolist()
        for parent, child, cost in zip(
            *(column[edges].tolist() for column in (self.parent, self.child, costs)), strict=True
        ):
            path[parent] = max(path[parent], cost + path[child])
        return np.array(path)

    @cached_property
    def position(self) -> Ints:
        """The index of each task in `order`."""
        return np.argsort(self.order)

    def _validate_task_values(self, raw_values: ArrayLike, label: str, minimum: float, maximum: float) -> Floats:
        values = np.array(raw_values, float)
        if values.shape not in ((), (len(self),)):
            raise ValueError(f"expected one {label} for each of the {len(self):,} tasks, but got shape {values.shape}")
        values = np.full(len(self), values)
        if (is_invalid := ~((values >= minimum) & (values <= maximum))).any():
            name, value = self.names[is_invalid.argmax()], values[is_invalid.argmax()]
            raise ValueError(
                f"task {name!r} has the {label} {value:g}. Use a number from {minimum:g} to {maximum:,.0f}"
            )
        return values

    def _validate_edges(self, raw_edges: ArrayLike) -> tuple[Ints, Ints, Floats]:
        edges = np.array(raw_edges, float)
        if edges.size and edges.shape[1:] != (3,):
            raise ValueError(f"edges must be (parent, child, bytes) rows, but has shape {edges.shape}")
        edges = edges.reshape(-1, 3)
        ends, sizes = edges[:, :2], edges[:, 2]
        if len(edges) > MAX_EDGES:
            raise ValueError(f"there are {len(edges):,} edges, over the limit of {MAX_EDGES:,}. Split the workflow")
        if not ((ends >= 0) & (ends < len(self)) & (ends == np.floor(ends))).all():
            raise ValueError(
                f"the parent and child of an edge must be integer task indices from 0 to {len(self) - 1}; got values "
                f"from {ends.min():g} to {ends.max():g}"
            )
        parent, child = ends.astype(np.int64).T
        if (is_invalid := ~((sizes >= 0) & (sizes <= _MAX_BYTES))).any():
            edge = is_invalid.argmax()
            endpoints = f"{self.names[parent[edge]]!r} to {self.names[child[edge]]!r}"
            raise ValueError(
                f"the edge from {endpoints} has {sizes[edge]:g} bytes. Use a size from 0 to {_MAX_BYTES:g}"
            )
        pairs, pair_indices = np.unique(parent * len(self) + child, return_inverse=True)
        max_sizes = np.zeros(len(pairs))
        np.maximum.at(max_sizes, pair_indices, sizes)
        return pairs // len(self), pairs % len(self), max_sizes

    def _sort_topologically(self) -> Ints:
        if (self.parent < self.child).all():
            return np.arange(len(self))
        first = np.searchsorted(self.parent, np.arange(len(self) + 1)).tolist()
        children, pending_parents = self.child.tolist(), np.bincount(self.child, minlength=len(self)).tolist()
        ready, order = [task for task, count in enumerate(pending_parents) if not count], []
        while ready:
            order.append(task := heapq.heappop(ready))
            for child in children[first[task] : first[task + 1]]:
                pending_parents[child] -= 1
                if not pending_parents[child]:
                    heapq.heappush(ready, child)
        if len(order) < len(self):
            raise ValueError(
                f"these tasks form a cycle: {self._format_cycle(pending_parents)}. Remove one of those dependencies"
            )
        return np.array(order)

    def _format_cycle(self, pending_parents: Sequence[int]) -> str:
        """Return one cycle as text. Every blocked task has a blocked parent, so following parents reaches a cycle."""
        is_blocked = np.array(pending_parents)[self.parent] > 0
        blocking_parent = dict(zip(self.child[is_blocked].tolist(), self.parent[is_blocked].tolist(), strict=True))
        task, visit_order = next(iter(blocking_parent)), dict[int, int]()
        while task not in visit_order:
            visit_order[task] = len(visit_order)
            task = blocking_parent[task]
        cycle = list(visit_order)[visit_order[task] :][::-1]
        names = [self.names[index] for index in np.roll(cycle, -np.argmin(cycle))]
        omitted = [f"({len(names) - _MAX_CYCLE_NAMES:,} more)"] if len(names) > _MAX_CYCLE_NAMES else []
        return " -> ".join([*names[:_MAX_CYCLE_NAMES], *omitted, names[0]])


def _validate_names(names: tuple[str, ...]) -> tuple[str, ...]:
    if not names:
        raise ValueError("the workflow has no tasks. Add at least one")
    if len(names) > MAX_TASKS:
        raise ValueError(f"there are {len(names):,} tasks, over the limit of {MAX_TASKS:,}. Split the workflow")
    if len(set(names)) < len(names):
        raise ValueError(f"two tasks are named {Counter(names).most_common(1)[0][0]!r}. Rename one")
    return names
