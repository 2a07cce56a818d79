"""Jobs, which are directed acyclic graphs of tasks with data transfers on their edges."""

from functools import cached_property
from typing import NamedTuple, Self

import networkx as nx
from pydantic import Field, model_validator

from simcore.frozen import Frozen, NonNegative, Positive

MAX_TASKS = 256
MAX_TRANSFERS = 1024


class Role(Frozen):
    """One or more identical tasks of a job.

    Attributes:
        run_s: The nominal run time of one task at speed 1, in seconds.
        copies: The number of tasks.
        input_bytes: The transfer size by parent role. Each copy waits for every copy of these roles.
    """

    run_s: Positive
    copies: int = Field(default=1, ge=1, le=MAX_TASKS)
    input_bytes: dict[str, NonNegative] = {}


class Edge(NamedTuple):
    """A dependency between two roles."""

    source: str
    target: str
    size_bytes: float  # of one transfer, from one source task to one target task
    transfer_count: int


class Job(Frozen):
    """The task graph that each request to a service executes.

    Attributes:
        roles: The roles by name.
        spread: Whether tasks that share an edge must run on different servers.
        jitter: The half-width of the uniform distribution of run times, as a fraction of `run_s`.
        exponential: Whether run times are instead exponential, with mean `run_s`.
        deadline_factor: The deadline as a multiple of the job's minimum latency.
    """

    roles: dict[str, Role] = Field(min_length=1)
    spread: bool = True
    jitter: float = Field(default=0.0, ge=0, lt=1)
    exponential: bool = False
    deadline_factor: float = Field(default=10.0, gt=1, le=1e6)

    @model_validator(mode="after")
    def _check_graph(self) -> Self:
        for name, role in self.roles.items():
            for parent in role.input_bytes:
                if parent not in self.roles:
                    raise ValueError(
                        f"input_bytes of role {name!r} names {parent!r}, which is not one of the job's roles"
                    )
        if not nx.is_directed_acyclic_graph(self.graph):
            raise ValueError(f"roles form a cycle: {' -> '.join(role for role, _ in nx.find_cycle(self.graph))}")
        if len(self.tasks) > MAX_TASKS or sum(edge.transfer_count for edge in self.edges) > MAX_TRANSFERS:
            raise ValueError(
                f"a job may have at most {MAX_TASKS} tasks and {MAX_TRANSFERS} transfers, but has {len(self.tasks):,} "
                f"tasks and {sum(edge.transfer_count for edge in self.edges):,} transfers"
            )
        return self

    @cached_property
    def edges(self) -> list[Edge]:
        """The dependencies between roles."""
        return [
            Edge(parent, name, size_bytes, role.copies * self.roles[parent].copies)
            for name, role in self.roles.items()
            for parent, size_bytes in role.input_bytes.items()
        ]

    @property
    def graph(self) -> nx.DiGraph:
        """The dependency graph, with a node for each role."""
        graph = nx.DiGraph()
        graph.add_nodes_from(self.roles)
        graph.add_edges_from((edge.source, edge.target) for edge in self.edges)
        return graph

    @cached_property
    def order(self) -> list[str]:
        """The role names in topological order, with ties in declaration order."""
        return list(nx.lexicographical_topological_sort(self.graph, key=list(self.roles).index))

    @cached_property
    def tasks(self) -> list[str]:
        """The role of each task."""
        return [name for name in self.order for _ in range(self.roles[name].copies)]

    @cached_property
    def stage_count(self) -> int:
        """The number of queues on the longest path: one for each task and one for each transfer."""
        return 2 * int(nx.dag_longest_path_length(self.graph)) + 1

    def compute_work_s(self, role: str) -> float:
        """Return the total nominal run time of all copies of `role`, in seconds."""
        return self.roles[role].run_s * self.roles[role].copies
