"""The online policies for the workflow engine: first come, first served (FCFS), and following a planned schedule."""

from typing import Annotated, Literal

import numpy as np

from optim.result import ImpossibleCapError
from optim.workflow.problem import Problem, Schedule
from simcore import events
from simcore.arrays import Floats
from simcore.jit import INFINITE_TIME, NONE, allocate_record, fill_fields, jit_entry_point, jit_kernel
from simcore.workflow import engine as running
from simcore.workflow.engine import MAX_KILLS, Engine
from simcore.workflow.graph import MAX_TASKS
from simcore.workflow.layout import Layout, get_duration_s

Victim = Literal["youngest", "oldest"]

_MAX_SKIPPED_TASKS = 16  # ready tasks that cannot start, after which a pass over the plan stops


class PlannedTask:
    """A task's planned VM and start, and whether it has ever started in this simulation."""

    vm: int
    start_s: float
    started: bool


class PolicyState:
    """The settings and state of a policy."""

    follows_plan: bool  # otherwise FCFS
    kills_oldest: bool
    next_position: int  # the index in `order` of the first task that has never started
    ready: events.EventQueue
    order: Annotated[list[int], MAX_TASKS]
    priority: Annotated[list[float], MAX_TASKS]  # lowest value first
    planned: Annotated[list[PlannedTask], MAX_TASKS]
    skipped: Annotated[list[int], _MAX_SKIPPED_TASKS]


class Dispatcher:
    """Simulates one policy repeatedly, reusing the engine's memory.

    Args:
        problem: The workflow, VM types and cap.
        plan: The schedule to follow, or None for FCFS.
        victim: Which running task is killed first when the cap decreases.
    """

    def __init__(self, problem: Problem, plan: Schedule | None = None, victim: Victim = "youngest") -> None:
        self._problem, self._engines, self._policies = problem, allocate_record(Engine), allocate_record(PolicyState)
        policy = self._policies[0]
        policy["follows_plan"], policy["kills_oldest"] = plan is not None, victim == "oldest"
        if plan is not None:
            order = problem.sort_tasks(plan.start_s)
            fill_fields(policy, order=order, priority=np.argsort(order))
            fill_fields(policy["planned"], vm=plan.vm, start_s=plan.start_s)

    def simulate_schedule(self, runtime_factors: Floats | float = 1.0) -> Schedule:
        """Run one simulation and return the resulting schedule.

        Args:
            runtime_factors: The ratio of actual to planned runtime, for each task or for all.

        Raises:
            ImpossibleCapError: If the cap kills too many tasks, or falls permanently before the workflow ends.
        """
        engine, task_count = self._engines[0], len(self._problem.workflow)
        fill_fields(engine, runtime_factor=np.broadcast_to(runtime_factors, task_count))
        blocked_task = _simulate_policy(self._policies, self._engines, self._problem.layout)
        if engine["finished"] < task_count:
            if engine["queue"]["size"]:
                raise ImpossibleCapError(
                    f"the cap killed about {MAX_KILLS:,} tasks, which is the limit. Smooth the cap"
                )
            raise self._problem.build_cap_closed_error(blocked_task)
        _, vm, start_s, end_s = running.extract_runs(engine["run"][:task_count])
        return Schedule(vm, start_s, end_s, running.extract_runs(engine["killed"][: engine["kills"]]))


def fcfs(problem: Problem, victim: Victim = "youngest") -> Schedule:
    """Return the schedule of first come, first served, in which a decrease of the cap kills running tasks.

    Args:
        problem: The workflow, VM types and cap.
        victim: Which running task is killed first.

    Raises:
        ImpossibleCapError: If the cap kills too many tasks, or falls permanently before the workflow ends.
    """
    return Dispatcher(problem, victim=victim).simulate_schedule()


@jit_entry_point
def _simulate_policy(policies: list[PolicyState], engines: list[Engine], layouts: list[Layout]) -> int:
    """Run the simulation, and return the head of the ready queue, which is meaningful only if tasks are unfinished."""
    policy, engine, layout = policies[0], engines[0], layouts[0]
    policy.next_position, instant = 0, 0
    for task in range(layout.tasks):
        policy.planned[task].started = False
    running.reset_engine(engine, layout)
    while instant == 0 or running.advance_time(engine, layout):
        _enforce_cap(policy, engine, layout, instant)
        _enqueue_ready_tasks(policy, engine, layout, instant)
        if policy.follows_plan:
            _dispatch_planned(policy, engine, layout)
        else:
            _dispatch_fcfs(policy, engine, layout)
        instant += 1
    blocked_task = policy.ready.heap[1].event
    while policy.ready.size:
        events.pop_event(policy.ready)
    return blocked_task


@jit_kernel
def _enforce_cap(policy: PolicyState, engine: Engine, layout: Layout, instant: int) -> None:
    """Kill tasks until the power is within the cap. Under FCFS, a killed task moves to the tail of the queue."""
    sign = -1.0 if policy.kills_oldest else 1.0
    while running.compute_headroom_w(engine, layout) < 0:
        victim, latest_s = NONE, -INFINITE_TIME
        for vm in range(layout.vms):
            task = engine.running[vm]
            if task != NONE and sign * engine.run[task].start_s >= latest_s:
                victim, latest_s = task, sign * engine.run[task].start_s
        running.kill_task(engine, layout, victim)
        if not policy.follows_plan:
            policy.priority[victim] = instant * layout.tasks + victim
        events.schedule_event(policy.ready, victim, policy.priority[victim])


@jit_kernel
def _enqueue_ready_tasks(policy: PolicyState, engine: Engine, layout: Layout, instant: int) -> None:
    """Enqueue the tasks that became ready. Tasks of zero duration start immediately."""
    for index in range(engine.released):
        task, vm = engine.release[index], 0
        if policy.follows_plan:
            vm = policy.planned[task].vm
        else:
            policy.priority[task] = instant * layout.tasks + task
            if layout.parents.first[task + 1] > layout.parents.first[task]:
                vm = engine.run[layout.parents.link[layout.parents.first[task]].task].vm
        if get_duration_s(layout, task, layout.vm_type_indices[vm]) == 0:
            _start_ready_task(policy, engine, layout, task, vm)
        else:
            events.schedule_event(policy.ready, task, policy.priority[task])


@jit_kernel
def _dispatch_fcfs(policy: PolicyState, engine: Engine, layout: Layout) -> None:
    """Start ready tasks in FIFO order, each on the first free VM that the current cap allows."""
    while policy.ready.size:
        task, vm = policy.ready.heap[1].event, NONE
        for type_index in range(layout.vm_type_count):
            fits = layout.vm_types[type_index].watts <= running.compute_headroom_w(engine, layout)
            if vm == NONE and fits and get_duration_s(layout, task, type_index) < INFINITE_TIME:
                vm = running.find_free_vm(engine, layout, type_index)
        if vm == NONE:
            return
        _start_ready_task(policy, engine, layout, events.pop_event(policy.ready), vm)


@jit_kernel
def _dispatch_planned(policy: PolicyState, engine: Engine, layout: Layout) -> None:
    """Start tasks in planned order. A task whose planned start is due may overtake others and change its VM."""
    skipped_count = 0
    while policy.ready.size and skipped_count < _MAX_SKIPPED_TASKS:
        task = policy.ready.heap[1].event
        planned = policy.planned[task]
        is_due = planned.started or planned.start_s <= engine.now_s
        if not is_due and task != policy.order[policy.next_position]:
            break
        events.pop_event(policy.ready)
        vm = planned.vm
        if engine.running[vm] != NONE:
            vm = running.find_free_vm(engine, layout, layout.vm_type_indices[vm]) if is_due else NONE
        if vm != NONE and _is_expected_to_fit(engine, layout, task, vm):
            _start_ready_task(policy, engine, layout, task, vm)
        else:
            policy.skipped[skipped_count] = task
            skipped_count += 1
    for index in range(skipped_count):
        events.schedule_event(policy.ready, policy.skipped[index], policy.priority[policy.skipped[index]])


@jit_kernel
def _is_expected_to_fit(engine: Engine, layout: Layout, task: int, vm: int) -> bool:
    """Return whether the cap holds until the task ends, if it and all running tasks take their planned time."""
    type_index = layout.vm_type_indices[vm]
    end_s = running.compute_ready_s(engine, layout, task, vm) + get_duration_s(layout, task, type_index)
    watts, power_w = layout.vm_types[type_index].watts, engine.power_w
    for step in range(engine.step, layout.steps):
        cap = layout.cap[step]
        if step > engine.step and cap.time_s >= end_s:
            break
        if step > engine.step and power_w + watts > cap.watts:
            power_w = _predict_power_w(engine, layout, cap.time_s)
        if power_w + watts > cap.watts:
            return False
    return True


@jit_kernel
def _predict_power_w(engine: Engine, layout: Layout, time_s: float) -> float:
    watts = 0.0
    for vm in range(layout.vms):
        task, type_index = engine.running[vm], layout.vm_type_indices[vm]
        if task != NONE and engine.run[task].start_s + get_duration_s(layout, task, type_index) > time_s:
            watts += layout.vm_types[type_index].watts
    return watts


@jit_kernel
def _start_ready_task(policy: PolicyState, engine: Engine, layout: Layout, task: int, vm: int) -> None:
    running.start_task(engine, layout, task, vm)
    policy.planned[task].started = True
    while (
        policy.follows_plan
        and policy.next_position + 1 < layout.tasks
        and policy.planned[policy.order[policy.next_position]].started
    ):
        policy.next_position += 1
