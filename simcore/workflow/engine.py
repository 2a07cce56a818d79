"""The workflow engine. After each `advance_time`, a policy kills tasks to satisfy the cap and starts ready tasks."""

from typing import Annotated, Any

import numpy as np

from simcore import events
from simcore.jit import NONE, jit_kernel
from simcore.workflow.graph import MAX_TASKS
from simcore.workflow.layout import Layout, get_duration_s
from simcore.workflow.setup import MAX_VM_TYPES, MAX_VMS, Runs

MAX_KILLS = 4_000_000


class Run:
    """One execution of a task on a VM."""

    task: int
    vm: int
    start_s: float
    end_s: float


class Engine:
    """The complete state of a workflow simulation."""

    now_s: float
    step: int  # index of the current cap step
    power_w: float
    finished: int
    released: int  # number of tasks that became ready at the current time
    kills: int
    queue: events.EventQueue  # event t is the end of task t, and event layout.tasks is the next cap step
    runtime_factor: Annotated[list[float], MAX_TASKS]  # actual / planned runtime; hidden from policies
    waiting: Annotated[list[int], MAX_TASKS]  # number of unfinished parents
    release: Annotated[list[int], MAX_TASKS]  # the tasks that became ready at the current time
    run: Annotated[list[Run], MAX_TASKS]  # each task's latest run
    killed: Annotated[list[Run], MAX_KILLS]
    running: Annotated[list[int], MAX_VMS]  # task by VM, or NONE
    busy: Annotated[list[int], MAX_VM_TYPES]  # busy VM count by type
    free_search_start: Annotated[list[int], MAX_VM_TYPES]  # by type: no VM with a lower index is free


@jit_kernel
def reset_engine(engine: Engine, layout: Layout) -> None:
    """Reset the engine to time 0, with all VMs free and the tasks without parents ready."""
    while engine.queue.size:
        events.pop_event(engine.queue)
    engine.now_s = engine.power_w = 0.0
    engine.finished = engine.released = engine.kills = 0
    for vm in range(layout.vms):
        engine.running[vm] = NONE
    for type_index in range(layout.vm_type_count):
        engine.busy[type_index], engine.free_search_start[type_index] = 0, layout.vm_types[type_index].first_vm
    for task in range(layout.tasks):
        _set_pending_parents(engine, task, layout.parents.first[task + 1] - layout.parents.first[task])
    _enter_step(engine, layout, 0)


@jit_kernel
def advance_time(engine: Engine, layout: Layout) -> bool:
    """Apply all events at the next event time. Return False if the workflow is complete or cannot continue."""
    if not engine.queue.size or engine.kills + layout.vms > MAX_KILLS:
        return False
    engine.now_s, engine.released = events.peek_time_s(engine.queue), 0
    while events.peek_time_s(engine.queue) == engine.now_s:
        event = events.pop_event(engine.queue)
        if event == layout.tasks:
            _enter_step(engine, layout, engine.step + 1)
        else:
            _finish_task(engine, layout, event)
    return engine.finished < layout.tasks


@jit_kernel
def compute_headroom_w(engine: Engine, layout: Layout) -> float:
    """Return the current cap minus the current power, in watts."""
    return layout.cap[engine.step].watts - engine.power_w


@jit_kernel
def find_free_vm(engine: Engine, layout: Layout, type_index: int) -> int:
    """Return the first free VM of the type `type_index`, or NONE."""
    for vm in range(engine.free_search_start[type_index], layout.vm_types[type_index].stop_vm):
        if engine.running[vm] == NONE:
            return vm
        engine.free_search_start[type_index] = vm + 1
    return NONE


@jit_kernel
def compute_ready_s(engine: Engine, layout: Layout, task: int, vm: int) -> float:
    """Return the earliest time at which all inputs of a ready `task` are available on `vm`."""
    time_s = engine.now_s
    for edge_index in range(layout.parents.first[task], layout.parents.first[task + 1]):
        link = layout.parents.link[edge_index]
        if engine.run[link.task].vm != vm:
            time_s = max(time_s, engine.run[link.task].end_s + link.transfer_s)
    return time_s


@jit_kernel
def start_task(engine: Engine, layout: Layout, task: int, vm: int) -> None:
    """Start a ready `task` on a free `vm`, whose power counts from now.

    A task with zero duration does not occupy the VM; only its output is located there.
    """
    planned_s, run = get_duration_s(layout, task, layout.vm_type_indices[vm]), engine.run[task]
    run.task, run.vm, run.start_s = task, vm, compute_ready_s(engine, layout, task, vm)
    run.end_s = run.start_s + planned_s * engine.runtime_factor[task]
    events.schedule_event(engine.queue, task, run.end_s)
    if planned_s > 0:
        _set_vm_task(engine, layout, vm, task)


@jit_kernel
def kill_task(engine: Engine, layout: Layout, task: int) -> None:
    """Kill a running `task`. Its work is lost, and it becomes ready again."""
    run, killed_run = engine.run[task], engine.killed[engine.kills]
    if run.start_s < engine.now_s:
        killed_run.task, killed_run.vm, killed_run.start_s, killed_run.end_s = task, run.vm, run.start_s, engine.now_s
        engine.kills += 1
    events.cancel_event(engine.queue, task)
    _set_vm_task(engine, layout, run.vm, NONE)


def extract_runs(records: Any) -> Runs:
    """Copy an array of `Run` records to a `Runs` tuple."""
    task, vm = (records[name].astype(np.int64) for name in ("task", "vm"))
    return Runs(task, vm, records["start_s"].copy(), records["end_s"].copy())


@jit_kernel
def _finish_task(engine: Engine, layout: Layout, task: int) -> None:
    engine.finished += 1
    if engine.running[engine.run[task].vm] == task:
        _set_vm_task(engine, layout, engine.run[task].vm, NONE)
    for edge_index in range(layout.children.first[task], layout.children.first[task + 1]):
        child = layout.children.link[edge_index].task
        _set_pending_parents(engine, child, engine.waiting[child] - 1)


@jit_kernel
def _set_pending_parents(engine: Engine, task: int, parent_count: int) -> None:
    engine.waiting[task] = parent_count
    if parent_count == 0:
        engine.release[engine.released] = task
        engine.released += 1


@jit_kernel
def _set_vm_task(engine: Engine, layout: Layout, vm: int, task: int) -> None:
    type_index = layout.vm_type_indices[vm]
    engine.running[vm] = task
    engine.busy[type_index] += -1 if task == NONE else 1
    engine.free_search_start[type_index] = min(engine.free_search_start[type_index], vm)
    engine.power_w = 0.0  # recomputed, so that rounding errors do not accumulate
    for other_type in range(layout.vm_type_count):
        engine.power_w += engine.busy[other_type] * layout.vm_types[other_type].watts


@jit_kernel
def _enter_step(engine: Engine, layout: Layout, step: int) -> None:
    engine.step = step
    if step + 1 < layout.steps:
        events.schedule_event(engine.queue, layout.tasks, layout.cap[step + 1].time_s)
