"""The workflow scheduling problem and its solution type."""

import heapq
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from joulery_values.arguments import convert_arguments, convert_fields
from joulery_values.display import format_record
from optim.result import ImpossibleCapError, ImpossibleError
from simcore.arrays import Floats, Ints
from simcore.workflow.layout import build_layout
from simcore.workflow.setup import NO_RUNS, Runs, Setup


@dataclass(frozen=True, eq=False)
class Schedule:
    """The VM and times of each task, as arrays indexed by task.

    Attributes:
        vm: The VM index.
        start_s: The start time, in seconds.
        end_s: The end time, in seconds.
        killed: The attempts that were killed, whose work was lost.
    """

    vm: Ints
    start_s: Floats
    end_s: Floats
    killed: Runs = NO_RUNS

    __repr__ = format_record

    def __post_init__(self) -> None:
        convert_fields(self)

    @property
    def makespan_s(self) -> float:
        """The end of the last task, in seconds."""
        return float(self.end_s.max())

    @property
    def runs(self) -> Runs:
        """The successful run of each task."""
        return Runs(np.arange(len(self.vm)), self.vm, self.start_s, self.end_s)

    @property
    def attempts(self) -> Runs:
        """The successful runs, followed by the killed ones."""
        return self.runs.concatenate_runs(self.killed)


@dataclass(frozen=True, eq=False)
class Problem(Setup):
    """Minimize the makespan within the cap, running each task once, without preemption, after its inputs arrive.

    Attributes:
        workflow: The tasks and their dependencies.
        vm_types: The available VM types.
        cap: The limit on the total power of the running VMs. It must not be negative.
        bytes_per_s: The bandwidth between any two VMs. With the default, infinity, transfers take no time.
        runtimes_s: Optional runtimes in seconds or as durations, as tasks x VM types. They replace runtime / speed.

    Raises:
        ValueError: If an argument is invalid; for the cap, this is a `CapError`.
        ImpossibleError: If no VM type has enough cores for a task.
        ImpossibleCapError: If the cap never allows a VM that can run a task.
    """

    __repr__ = format_record

    def __post_init__(self) -> None:
        super().__post_init__()
        if (is_infeasible := np.isinf(self.duration_s).all(axis=1)).any():
            task = int(is_infeasible.argmax())
            name, cores = self.workflow.names[task], self.workflow.cores[task]
            if not any(vm_type.cores >= cores for vm_type in self.vm_types):
                raise ImpossibleError(f"task {name!r} needs {cores} cores, but no VM type has that many. Add one")
            raise ImpossibleCapError(
                f"the cap never allows a VM for task {name!r}: it peaks at {self.cap.watts.max():,.10g} W, and the VM "
                f"draws {self._find_min_vm_power_w(task):,.10g} W. Raise the cap, or use smaller VMs"
            )

    @cached_property
    def layout(self) -> Any:
        """The problem as a `Layout` record for compiled code."""
        return build_layout(self)

    @property
    def distinguishes_vms(self) -> bool:
        """Whether transfers or VM counts make the choice among VMs of one type significant."""
        return bool(self.transfer_s.any()) or any(vm_type.count is not None for vm_type in self.vm_types)

    def build_cap_closed_error(self, task: int) -> ImpossibleError:
        """Return the error for a task that a method could not place before the cap fell permanently."""
        required_w, cap = self._find_min_vm_power_w(task), self.effective_cap
        closes_s = cap.times_s[min(np.flatnonzero(cap.watts >= required_w)[-1] + 1, len(cap.watts) - 1)]
        return ImpossibleCapError(
            f"from {closes_s:,.10g} s on, the cap never again allows a VM of {required_w:,.10g} W, and task "
            f"{self.workflow.names[task]!r} could not be scheduled before then. Add a later row that raises the cap"
        )

    def sort_tasks(self, keys: Floats) -> Ints:
        """Return the task indices by ascending `keys`, with ties in topological order."""
        return np.lexsort((self.workflow.position, keys))

    @convert_arguments
    def assign_free_vms(self, type_indices: Ints, start_s: Floats, end_s: Floats) -> Schedule:
        """Assign each task the lowest free VM of its type. This is valid only without transfers."""
        vms = np.zeros(len(type_indices), np.int64)
        for type_index in np.unique(type_indices):
            free, busy = (
                list(range(self.first_vm[type_index], self.first_vm[type_index + 1])),
                list[tuple[float, int]](),
            )
            tasks = np.flatnonzero(type_indices == type_index)
            for task in tasks[np.lexsort((end_s[tasks], start_s[tasks]))].tolist():
                while busy and busy[0][0] <= start_s[task]:
                    heapq.heappush(free, heapq.heappop(busy)[1])
                vms[task] = free[0] if free else busy[0][1]
                if end_s[task] > start_s[task]:
                    heapq.heappush(busy, (end_s[task], heapq.heappop(free)))
        return Schedule(vms, start_s, end_s)

    def _find_min_vm_power_w(self, task: int) -> float:
        return min(vm_type.watts for vm_type in self.vm_types if vm_type.cores >= self.workflow.cores[task])
