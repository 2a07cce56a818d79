"""List scheduling with insertion: each task in a given order is placed where it finishes earliest.

Tasks are placed on hosts. The first hosts are the VM types, each with its VMs pooled. The others are single VMs.
"""

from typing import Annotated, Any

import numpy as np

from optim.workflow import timeline
from optim.workflow.problem import Problem, Schedule
from simcore.arrays import Ints
from simcore.jit import INFINITE_TIME, NONE, allocate_record, fill_fields, jit_entry_point, jit_kernel
from simcore.workflow.graph import MAX_TASKS
from simcore.workflow.layout import Layout, Links, get_duration_s

_POWER_TIMELINE = timeline.MAX_TIMELINES - 1  # the lower indices are the hosts' timelines
_INITIAL_CAP_STEPS = 512
FORWARD = -1.0  # the value of `mirror_s` that selects forward scheduling


class Host:
    """A single VM, or the pooled VMs of one type."""

    type_index: int
    capacity: float  # concurrent tasks
    required_w: float  # the headroom that a task needs under the cap
    power_w: float  # the power that a task then reserves
    # Cache of the last search: no gap in this interval exceeds `max_gap_s`. New reservations keep it valid.
    full_from_s: float
    full_until_s: float
    max_gap_s: float


class Assignment:
    """The host and times of one task."""

    host: int
    pin: int  # the required host, or the VM type to choose a VM from, or NONE
    start_s: float
    end_s: float


class PartialSchedule:
    """The state of one list-scheduling pass."""

    pooled: bool
    cap_step_count: int  # the cap steps in use; the cap is 0 W in any later ones
    blocked_task: int  # the task that could not be placed
    work_limit: float  # a pass fails when `store.work` exceeds this
    store: timeline.Store
    hosts: Annotated[list[Host], timeline.MAX_TIMELINES]
    order: Annotated[list[int], MAX_TASKS]
    assignments: Annotated[list[Assignment], MAX_TASKS]


def create_partial_schedule(problem: Problem, pooled: bool, dummy_jobs: bool = False) -> Any:
    """Return an empty `PartialSchedule` record, in an array of length one.

    Args:
        problem: The workflow, VM types and cap.
        pooled: Whether tasks are placed on VM types instead of single VMs.
        dummy_jobs: Whether to block the k-th VM whenever the cap allows fewer than k, busy or not, as in the paper.
    """
    partials, type_count = allocate_record(PartialSchedule), len(problem.vm_counts)
    partial, host_types = partials[0], np.r_[np.arange(type_count), problem.vm_type_indices]
    partial["pooled"], partial["work_limit"] = pooled, np.inf
    has_count_limit = np.array([pooled and vm_type.count is not None for vm_type in problem.vm_types])
    watts, vm_number = (
        problem.watts[host_types],
        np.r_[np.ones(type_count), 1 + np.arange(len(problem.vm_type_indices))],
    )
    capacity = np.r_[np.where(has_count_limit, problem.vm_counts, np.inf), np.ones(len(problem.vm_type_indices))]
    required_w, power_w = (watts * vm_number, 0 * watts) if dummy_jobs else (watts, watts)
    fill_fields(partial["hosts"], type_index=host_types, capacity=capacity, required_w=required_w, power_w=power_w)
    return partials


def place_in_order(problem: Problem, partials: Any, order: Ints, pins: Ints | None = None) -> Schedule:
    """Place all tasks and return the schedule.

    Args:
        problem: The workflow, VM types and cap.
        partials: The result of `create_partial_schedule`, which is overwritten.
        order: The tasks in a topological order.
        pins: Each task's `Assignment.pin`, or None for no pins.

    Raises:
        ImpossibleCapError: If the cap falls permanently before a task can be placed.
    """
    fill_fields(partials[0], order=order)
    fill_fields(partials[0]["assignments"], pin=np.full(len(order), NONE) if pins is None else pins)
    # Cap steps long after the makespan would slow every reservation, so more are loaded only after a failure.
    partials[0]["cap_step_count"] = min(_INITIAL_CAP_STEPS, total_step_count := len(problem.effective_cap.watts))
    while _place_forward(partials, problem.layout) == INFINITE_TIME:
        if partials[0]["cap_step_count"] == total_step_count:
            raise problem.build_cap_closed_error(partials[0]["blocked_task"])
        partials[0]["cap_step_count"] = min(4 * partials[0]["cap_step_count"], total_step_count)
    return extract_schedule(problem, partials[0]["assignments"], partials[0]["pooled"])


def extract_schedule(problem: Problem, assignments: Any, pooled: bool) -> Schedule:
    """Convert an array of `Assignment` records to a schedule, assigning VMs if the hosts are pooled."""
    host, start_s, end_s = (assignments[name][: len(problem.workflow)].copy() for name in ("host", "start_s", "end_s"))
    if pooled:
        return problem.assign_free_vms(host, start_s, end_s)
    return Schedule(host.astype(np.int64) - len(problem.vm_counts), start_s, end_s)


@jit_entry_point
def _place_forward(partials: list[PartialSchedule], layouts: list[Layout]) -> float:
    return place_tasks(partials[0], layouts[0], FORWARD)


@jit_kernel
def place_tasks(partial: PartialSchedule, layout: Layout, mirror_s: float) -> float:
    """Place the tasks in `partial.order`, and return the makespan, or infinity if one cannot be placed.

    Unless `mirror_s` is FORWARD, time runs backward from `mirror_s` and children are placed before their parents.
    """
    _reset_timelines(partial, layout, mirror_s)
    predecessors = layout.parents if mirror_s == FORWARD else layout.children
    makespan_s = 0.0
    for position in range(layout.tasks):
        assignment = partial.assignments[partial.order[position]]
        _choose_host(partial, layout, predecessors, partial.order[position])
        if assignment.end_s == INFINITE_TIME or partial.store.work > partial.work_limit:
            partial.blocked_task = partial.order[position]
            return INFINITE_TIME
        host, store = partial.hosts[assignment.host], partial.store
        if host.capacity < INFINITE_TIME:
            timeline.reserve_interval(
                store, store.timelines[assignment.host], assignment.start_s, assignment.end_s, 1.0
            )
        if host.power_w > 0:
            timeline.reserve_interval(
                store, store.timelines[_POWER_TIMELINE], assignment.start_s, assignment.end_s, host.power_w
            )
        makespan_s = max(makespan_s, assignment.end_s)
    return makespan_s


@jit_kernel
def _reset_timelines(partial: PartialSchedule, layout: Layout, mirror_s: float) -> None:
    store, power = partial.store, partial.store.timelines[_POWER_TIMELINE]
    store.allocated = 0
    host_count = layout.vm_type_count + (0 if partial.pooled else layout.vms)
    store.work += 2 * host_count + 8 * partial.cap_step_count
    for host in range(host_count):
        timeline.initialize_timeline(store, store.timelines[host], partial.hosts[host].capacity)
        partial.hosts[host].full_from_s = INFINITE_TIME
    timeline.initialize_timeline(store, power, 0.0)
    if mirror_s == FORWARD:
        for step in range(partial.cap_step_count):
            timeline.append_step(store, power, layout.cap[step].time_s, layout.cap[step].watts)
        if partial.cap_step_count < layout.steps:
            timeline.append_step(store, power, layout.cap[partial.cap_step_count].time_s, 0.0)
        return
    from_s = peak_w = 0.0
    for step in range(partial.cap_step_count - 1, -1, -1):
        peak_w = max(peak_w, layout.cap[step].watts)
        if layout.cap[step].time_s < mirror_s:
            timeline.append_step(store, power, from_s, layout.cap[step].watts)
            from_s = mirror_s - layout.cap[step].time_s
    timeline.append_step(store, power, from_s, peak_w)  # for tasks that extend before time 0


@jit_kernel
def _choose_host(partial: PartialSchedule, layout: Layout, predecessors: Links, task: int) -> None:
    """Set the task's assignment to the host with the earliest finish. Ties go to the type with the lowest power."""
    assignment = partial.assignments[task]
    ready_s, local_host, local_ready_s = _compute_ready_times(partial, layout, predecessors, task)
    assignment.end_s, min_w = INFINITE_TIME, INFINITE_TIME
    for type_index in range(layout.vm_type_count):
        length_s, watts = get_duration_s(layout, task, type_index), layout.vm_types[type_index].watts
        if length_s == INFINITE_TIME or (
            assignment.pin != NONE and partial.hosts[assignment.pin].type_index != type_index
        ):
            continue
        host = (
            type_index if partial.pooled else assignment.pin if assignment.pin >= layout.vm_type_count else local_host
        )
        start_s = INFINITE_TIME
        if host != NONE and partial.hosts[host].type_index == type_index:
            start_s = _find_start_s(partial, host, local_ready_s if host == local_host else ready_s, length_s)
        if not partial.pooled and assignment.pin < layout.vm_type_count and start_s > ready_s:
            host, start_s = _find_earlier_vm(partial, layout, type_index, ready_s, length_s, host, start_s)
        if start_s + length_s < assignment.end_s or (start_s + length_s == assignment.end_s and watts < min_w):
            assignment.host, assignment.start_s, assignment.end_s, min_w = host, start_s, start_s + length_s, watts


@jit_kernel
def _compute_ready_times(
    partial: PartialSchedule, layout: Layout, predecessors: Links, task: int
) -> tuple[float, int, float]:
    """Return the task's ready time on any VM, the VM of its latest input, and its ready time on that VM.

    Only that VM can have an earlier ready time than the others.
    """
    ready_s, local_host, local_ready_s = 0.0, NONE, 0.0
    partial.store.work += 8 + predecessors.first[task + 1] - predecessors.first[task]
    for link in range(predecessors.first[task], predecessors.first[task + 1]):
        source = partial.assignments[predecessors.link[link].task]
        if source.end_s + predecessors.link[link].transfer_s > ready_s:
            ready_s, local_host = source.end_s + predecessors.link[link].transfer_s, source.host
    if not layout.transfers:
        return ready_s, NONE, ready_s
    for link in range(predecessors.first[task], predecessors.first[task + 1]):
        source = partial.assignments[predecessors.link[link].task]
        local_ready_s = max(
            local_ready_s, source.end_s + (0.0 if source.host == local_host else predecessors.link[link].transfer_s)
        )
    return ready_s, local_host, local_ready_s


@jit_kernel
def _find_earlier_vm(
    partial: PartialSchedule,
    layout: Layout,
    type_index: int,
    ready_s: float,
    length_s: float,
    best_host: int,
    best_s: float,
) -> tuple[int, float]:
    """Return the first VM of a type with the earliest start, and that start, or else `best_host` and `best_s`."""
    power_available_s = _find_start_s(partial, type_index, ready_s, length_s)
    for host in range(
        layout.vm_type_count + layout.vm_types[type_index].first_vm,
        layout.vm_type_count + layout.vm_types[type_index].stop_vm,
    ):
        if best_s <= power_available_s:
            break
        partial.store.work += 1
        if _skip_full_interval_s(partial.hosts[host], power_available_s, length_s) < best_s:
            start_s = _find_start_s(partial, host, power_available_s, length_s)
            if start_s < best_s:
                best_host, best_s = host, start_s
    return best_host, best_s


@jit_kernel
def _skip_full_interval_s(host: Host, from_s: float, length_s: float) -> float:
    return max(from_s, host.full_until_s) if host.full_from_s <= from_s and length_s > host.max_gap_s else from_s


@jit_kernel
def _find_start_s(partial: PartialSchedule, index: int, from_s: float, length_s: float) -> float:
    """Return the earliest time from `from_s` at which the host and its power are both free for `length_s`."""
    if length_s == 0:
        return from_s
    host, store = partial.hosts[index], partial.store
    start_s = _skip_full_interval_s(host, from_s, length_s)
    if start_s == from_s:
        host.full_from_s, host.max_gap_s = from_s, 0.0
    while start_s < INFINITE_TIME:
        free_s, gap_s = start_s, 0.0
        if host.capacity < INFINITE_TIME:
            free_s, gap_s = timeline.find_earliest_start(store, store.timelines[index], start_s, length_s, 1.0)
        start_s, power_gap_s = timeline.find_earliest_start(
            store, store.timelines[_POWER_TIMELINE], free_s, length_s, host.required_w
        )
        host.max_gap_s = max(host.max_gap_s, gap_s, power_gap_s)
        if start_s == free_s or host.capacity == INFINITE_TIME:
            break
    host.full_until_s = start_s
    return start_s
