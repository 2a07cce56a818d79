"""A workflow, the VM types that may run it, and their shared power cap."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field

from joulery_values.arguments import convert_fields
from joulery_values.display import format_record
from simcore.arrays import Floats, Ints
from simcore.frozen import Frozen, Positive
from simcore.steps import CapError, StepPower, merge_equal_steps
from simcore.workflow.graph import MAX_CORES, MAX_RUNTIME_S, Workflow

MAX_VM_TYPES = 64
MAX_VMS = 50_000
MAX_DURATIONS = 16_000_000  # tasks x VM types
MAX_CAP_STEPS = 1_000_000
ROUNDING_FACTOR = 1 + 1e-12  # so that three VMs of 0.1 W fit under 0.3 W


class VmType(Frozen):
    """A type of VM. A VM runs one task at a time, and is suspended between tasks.

    Attributes:
        name: The name of the type.
        watts: The power of one VM while it runs a task.
        speed: The relative speed. A task takes its runtime divided by this.
        cores: The core count of one VM.
        count: The maximum number of VMs, or None for as many as the cap allows.
    """

    name: Annotated[str, Field(min_length=1)] = "vm"
    watts: Positive
    speed: Annotated[float, Field(ge=1e-3, le=1e6)] = 1.0
    cores: Annotated[int, Field(ge=1, le=2 * MAX_CORES)] = 1
    count: Annotated[int, Field(ge=1, le=MAX_VMS)] | None = None


class Runs(NamedTuple):
    """Executions of tasks on VMs, as parallel arrays.

    Attributes:
        task: The task's index.
        vm: The VM's index.
        start_s: The start, in seconds.
        end_s: The end, in seconds.
    """

    task: Ints
    vm: Ints
    start_s: Floats
    end_s: Floats

    def __repr__(self) -> str:
        return format_record(self)

    def concatenate_runs(self, other: Runs) -> Runs:
        """Return these runs followed by those of `other`."""
        return Runs(*(np.r_[own, others] for own, others in zip(self, other, strict=True)))


NO_RUNS = Runs(np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0), np.zeros(0))


@dataclass(frozen=True, eq=False)
class Setup:
    """The inputs of a workflow simulation. VMs are indexed from 0, grouped by type in the order of `vm_types`.

    Attributes:
        workflow: The task graph.
        vm_types: The VM types, with unique names.
        cap: The power cap of all VMs together.
        bytes_per_s: The bandwidth between any two VMs. With the default, infinity, transfers take no time.
        runtimes_s: The runtimes in seconds, with shape (tasks, types). They replace runtime / speed.

    Raises:
        CapError: If `cap` is negative, has too many steps, or allows too many VMs.
        ValueError: If another attribute is invalid.
    """

    workflow: Workflow
    vm_types: Sequence[VmType]
    cap: StepPower
    bytes_per_s: float = np.inf
    runtimes_s: Floats | None = None

    __repr__ = format_record

    def __post_init__(self) -> None:
        convert_fields(self)
        task_count, type_count = len(self.workflow), len(self.vm_types)
        max_type_count = min(MAX_VM_TYPES, MAX_DURATIONS // task_count)
        if not 1 <= type_count <= max_type_count:
            raise ValueError(f"vm_types must have from 1 to {max_type_count} VM types, but has {type_count}")
        if len({vm_type.name for vm_type in self.vm_types}) < type_count:
            raise ValueError(
                f"two VM types have the same name, among {[vm_type.name for vm_type in self.vm_types]}. Rename one"
            )
        if not self.bytes_per_s >= 1e-9:
            raise ValueError(f"bytes_per_s must be at least 1e-9, but is {self.bytes_per_s:g}")
        if self.cap.watts.min() < 0:
            raise CapError(f"cap must not be negative, but is {self.cap.watts.min():g} W")
        if len(self.cap.watts) > MAX_CAP_STEPS:
            raise CapError(
                f"cap has {len(self.cap.watts):,} steps, over the limit of {MAX_CAP_STEPS:,}. Truncate it to the "
                "duration that the workflow needs"
            )
        if self.vm_counts.sum() > MAX_VMS:
            raise CapError(
                f"the cap allows {self.vm_counts.sum():,} VMs, over the limit of {MAX_VMS:,}. Limit their count"
            )
        if self.runtimes_s is not None:
            runtimes_s = np.asarray(self.runtimes_s, float)
            is_valid = (
                runtimes_s.shape == (task_count, type_count)
                and ((runtimes_s >= 0) & (runtimes_s <= MAX_RUNTIME_S)).all()
            )
            if not is_valid or ((runtimes_s > 0) != (runtimes_s[:, :1] > 0)).any():
                raise ValueError(
                    f"runtimes_s must have shape {(task_count, type_count)}, and each row must be all zeros or all "
                    f"positive and at most {MAX_RUNTIME_S:g}; got {np.array2string(runtimes_s, threshold=8)}"
                )

    @cached_property
    def watts(self) -> Floats:
        """The power of one busy VM of each type."""
        return np.array([vm_type.watts for vm_type in self.vm_types])

    @cached_property
    def effective_cap(self) -> StepPower:
        """The cap that all methods use: finite, with equal steps merged and a tolerance for rounding errors."""
        watts = np.minimum(self.cap.watts, self.watts @ self.vm_counts) * ROUNDING_FACTOR
        if len(self.watts) == 1:  # round down to a whole number of VMs
            watts = np.floor(watts / self.watts) * self.watts * ROUNDING_FACTOR
        return merge_equal_steps(self.cap.times_s, watts)

    @cached_property
    def vm_counts(self) -> Ints:
        """The number of VMs of each type, limited by the peak cap, `count` and the number of tasks that it can run."""
        counts = np.array([vm_type.count or np.inf for vm_type in self.vm_types])
        runnable_counts = np.array(
            [np.count_nonzero(self.workflow.cores <= vm_type.cores) for vm_type in self.vm_types]
        )
        return np.min(
            [np.floor(self.cap.watts.max() * ROUNDING_FACTOR / self.watts), counts, runnable_counts], axis=0
        ).astype(np.int64)

    @cached_property
    def first_vm(self) -> Ints:
        """The first VM index of each type, followed by the total number of VMs."""
        return np.r_[0, np.cumsum(self.vm_counts)]

    @cached_property
    def vm_type_indices(self) -> Ints:
        """The type index of each VM."""
        return np.repeat(np.arange(len(self.vm_counts)), self.vm_counts)

    @cached_property
    def duration_s(self) -> Floats:
        """The duration by task and VM type; infinite where the task cannot run. A zero-length task needs no cores."""
        speeds, cores = np.array([(vm_type.speed, vm_type.cores) for vm_type in self.vm_types]).T
        runtimes_s = (
            self.workflow.runtime_s[:, None] / speeds if self.runtimes_s is None else np.asarray(self.runtimes_s)
        )
        return np.where(
            ((self.workflow.cores[:, None] <= cores) | (runtimes_s == 0)) & (self.vm_counts > 0), runtimes_s, np.inf
        )

    @cached_property
    def transfer_s(self) -> Floats:
        """The transfer time of each edge if its tasks are on different VMs."""
        return self.workflow.size_bytes / self.bytes_per_s

    def list_vm_names(self) -> list[str]:
        """Return the name of each VM, as "type-number" with numbers from 1."""
        return [
            f"{vm_type.name}-{index + 1}"
            for vm_type, size in zip(self.vm_types, self.vm_counts, strict=True)
            for index in range(size)
        ]

    def compute_power(self, runs: Runs) -> StepPower:
        """Return the total power of `runs`. Its last step is 0 W."""
        _, vm, start_s, end_s = runs
        times_s = np.unique(np.r_[0.0, start_s, end_s])
        watts, type_indices = np.zeros(len(times_s)), self.vm_type_indices[vm]
        for type_index in np.unique(type_indices):
            started, ended = (
                np.sort(edges_s[type_indices == type_index]).searchsorted(times_s, "right")
                for edges_s in (start_s, end_s)
            )
            watts += self.watts[type_index] * (started - ended)
        return merge_equal_steps(times_s, watts)
