"""The record representation of a `Setup`, for compiled code."""

from typing import Annotated, Any

import numpy as np

from simcore.arrays import Floats, Ints
from simcore.jit import allocate_record, fill_fields, jit_kernel
from simcore.workflow.graph import MAX_EDGES, MAX_TASKS
from simcore.workflow.setup import MAX_CAP_STEPS, MAX_DURATIONS, MAX_VM_TYPES, MAX_VMS, Setup


class Link:
    """An edge to `task`, with its transfer time between different VMs."""

    task: int
    transfer_s: float


class Links:
    """Adjacency lists in compressed sparse row form. The links of task t are link[first[t] : first[t + 1]]."""

    first: Annotated[list[int], MAX_TASKS + 1]
    link: Annotated[list[Link], MAX_EDGES]


class VmTypeSpec:
    """The power of one VM type, and its range of VM indices."""

    watts: float
    first_vm: int
    stop_vm: int


class CapStep:
    """One step of the power cap."""

    time_s: float
    watts: float


class Layout:
    """The read-only inputs of the workflow engine."""

    tasks: int
    vm_type_count: int  # number of VM types
    vms: int
    steps: int
    transfers: bool  # whether any transfer time is nonzero
    parents: Links
    children: Links
    order: Annotated[list[int], MAX_TASKS]
    durations_s: Annotated[list[float], MAX_DURATIONS]  # tasks x VM types, row-major
    vm_types: Annotated[list[VmTypeSpec], MAX_VM_TYPES]  # by VM type
    vm_type_indices: Annotated[list[int], MAX_VMS]  # type index by VM
    cap: Annotated[list[CapStep], MAX_CAP_STEPS]


@jit_kernel
def get_duration_s(layout: Layout, task: int, type_index: int) -> float:
    """Return the planned seconds of `task` on the VM type `type_index`, or infinity if it cannot run there."""
    return layout.durations_s[task * layout.vm_type_count + type_index]


def build_layout(setup: Setup) -> Any:
    """Return the `Layout` record of `setup`, in an array of length one."""
    layouts = allocate_record(Layout)
    layout, workflow, cap = layouts[0], setup.workflow, setup.effective_cap
    layout["tasks"], layout["vm_type_count"], layout["vms"] = (
        len(workflow),
        len(setup.vm_counts),
        len(setup.vm_type_indices),
    )
    layout["steps"], layout["transfers"] = len(cap.watts), setup.transfer_s.any()
    _fill_links(layout["parents"], len(workflow), workflow.child, workflow.parent, setup.transfer_s)
    _fill_links(layout["children"], len(workflow), workflow.parent, workflow.child, setup.transfer_s)
    fill_fields(
        layout, order=workflow.order, durations_s=setup.duration_s.ravel(), vm_type_indices=setup.vm_type_indices
    )
    fill_fields(layout["vm_types"], watts=setup.watts, first_vm=setup.first_vm[:-1], stop_vm=setup.first_vm[1:])
    fill_fields(layout["cap"], time_s=cap.times_s, watts=cap.watts)
    return layouts


def _fill_links(links: Any, task_count: int, owner: Ints, other: Ints, transfer_s: Floats) -> None:
    edges = np.argsort(owner, kind="stable")
    fill_fields(links, first=np.searchsorted(owner[edges], np.arange(task_count + 1)))
    fill_fields(links["link"], task=other[edges], transfer_s=transfer_s[edges])
