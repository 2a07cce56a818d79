"""The interface for user policies: a function that is called with the `Queue` at every event time."""

import random
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from simcore.batch.admission import can_start, compute_allocated_w, find_earliest_start_any_level_s, get_speed
from simcore.batch.engine import advance_time, reject_job, set_job_level, start_job
from simcore.batch.scenario import Levels, Scenario
from simcore.batch.simulation import iter_waiting_jobs
from simcore.batch.state import BOOTING, RUNNING, WAITING, Engine
from simcore.jit import INFINITE_TIME, jit_entry_point


class JobView(NamedTuple):
    """The data of a job that a policy may read. It excludes the runtime.

    Attributes:
        number: The job's index in submission order.
        submit_s: The submission time, in seconds.
        limit_s: The time limit at the highest cap, in seconds.
        nodes: The node count.
        node_type: The name of the node type.
        curve: The power and runtime at each cap.
        start_s: The start time in seconds, or None while the job waits.
        cap_w: The current cap in watts, or None while the job waits.
        share: The fraction of each of its nodes that the job holds.
    """

    number: int
    submit_s: float
    limit_s: float
    nodes: int
    node_type: str
    curve: Levels
    start_s: float | None
    cap_w: float | None
    share: float = 1.0


class Queue:
    """The state of the simulated cluster, and the actions that a user policy can take.

    A `cap_w` argument between two levels of a job's curve is rounded down.

    Attributes:
        limit: The power limit over the whole simulation.
        random: A seeded random number generator.
        state: A dictionary for the policy's own use, empty at the start of each simulation.
    """

    def __init__(self, scenario: Scenario, memory: Any, slots_per_node: int = 1, seed: int = 0) -> None:
        self._columns, self._slots_per_node = scenario.jobs, slots_per_node
        self.limit, self.random = scenario.limit, random.Random(seed)
        self.state: dict[Any, Any] = {}
        self._node_types, self._curves = scenario.node_types, scenario.curves
        self._memory, self._engine = memory, memory[0]
        self._jobs = self._engine["jobs"][: len(scenario.jobs)]

    @property
    def now_s(self) -> float:
        """The simulation time, in seconds."""
        return float(self._engine["now_s"])

    @property
    def free_w(self) -> float:
        """The headroom under the power limit, in watts. It can be negative just after the limit decreases."""
        return float(self._engine["capacity_w"] - self._engine["load_w"])

    @property
    def free_nodes(self) -> dict[str, float]:
        """The number of free nodes, by node type name. It is an integer unless jobs share nodes."""
        return {
            node_type.name: int(pool["free"]) if self._slots_per_node == 1 else int(pool["free"]) / self._slots_per_node
            for node_type, pool in zip(self._node_types, self._engine["pools"], strict=False)
        }

    @property
    def waiting(self) -> Iterator[JobView]:
        """The waiting jobs in submission order. Jobs may be started during the iteration."""
        return map(self._build_job_view, iter_waiting_jobs(self._engine))

    @property
    def running(self) -> list[JobView]:
        """The jobs that hold nodes, including those whose nodes are booting."""
        return [
            self._build_job_view(index) for index in self._engine["running"][: self._engine["running_count"]].tolist()
        ]

    def start(self, job: JobView, cap_w: float = np.inf) -> bool:
        """Start a job if its nodes are free and its power at `cap_w` fits under the limit until its time limit.

        Args:
            job: A waiting job.
            cap_w: The cap whose power is reserved, in watts. `set_cap` can raise the cap later, and the engine
                restores this one when the limit requires it.

        Returns:
            Whether the job started.
        """
        return _try_start_job(self._memory, *self._resolve_job_and_level(job, cap_w))

    def set_cap(self, job: JobView, cap_w: float) -> bool:
        """Change a running job's cap, if there is headroom now and the cap is no slower than its starting cap.

        Args:
            job: A running job.
            cap_w: The new cap, in watts.

        Returns:
            Whether the cap was set.
        """
        return _try_set_level(self._memory, *self._resolve_job_and_level(job, cap_w))

    def _resolve_job_and_level(self, job: JobView, cap_w: float) -> tuple[int, int]:
        index = range(len(self._jobs))[job.number]
        caps_w = self._curves[self._jobs[index]["curve"]].cap_w
        return index, max(0, int(np.searchsorted(caps_w, cap_w, side="right")) - 1)

    def _build_job_view(self, index: int) -> JobView:
        job = self._jobs[index]
        curve, is_waiting = self._curves[job["curve"]], job["phase"] == WAITING
        return JobView(
            index,
            float(job["submit_s"]),
            float(job["limit_s"]),
            int(self._columns.nodes[index]),
            self._node_types[job["pool"]].name,
            curve,
            None if is_waiting else float(job["start_s"]),
            None if is_waiting else float(curve.cap_w[job["level"]]),
            float(self._columns.share[index]),
        )


@jit_entry_point
def advance_instant(memory: list[Engine]) -> bool:
    """Advance to the next event time and return whether there is one. New jobs that can never fit are rejected."""
    engine = memory[0]
    if not advance_time(engine):
        return False
    for index in range(engine.first_new, engine.arrived):
        if find_earliest_start_any_level_s(engine, engine.jobs[index]) == INFINITE_TIME:
            reject_job(engine, engine.jobs[index])
    return True


@jit_entry_point
def _try_start_job(memory: list[Engine], index: int, level: int) -> bool:
    engine = memory[0]
    if engine.jobs[index].phase != WAITING or not can_start(engine, engine.jobs[index], level):
        return False
    start_job(engine, index, level)
    return True


@jit_entry_point
def _try_set_level(memory: list[Engine], index: int, level: int) -> bool:
    engine = memory[0]
    job = engine.jobs[index]
    if (job.phase != RUNNING and job.phase != BOOTING) or get_speed(engine, job, level) < get_speed(
        engine, job, job.reserved_level
    ):
        return False
    added_w = compute_allocated_w(engine, job, level) - compute_allocated_w(engine, job, job.level)
    if added_w > 0 and engine.load_w + added_w > engine.capacity_w:
        return False
    set_job_level(engine, index, level)
    return True
