"""The interface of a user's scheduler, which returns a task order, VM assignments or a whole schedule."""

import heapq
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, fields
from random import Random

import numpy as np
from numpy.typing import ArrayLike

from joulery_values.display import format_record
from optim.result import ImpossibleError, PolicyError, ViolationError
from optim.workflow.checker import check
from optim.workflow.heuristic import upward_rank_s
from optim.workflow.placing import create_partial_schedule, place_in_order
from optim.workflow.problem import Problem, Schedule
from simcore.arrays import Floats, Ints
from simcore.workflow.setup import Runs


@dataclass(frozen=True, eq=False)
class WorkflowView(Problem):
    """A scheduler's own copy of the `Problem`, which it may pass to `solve` or `build_model`.

    Attributes:
        random: A seeded random number generator.
    """

    random: Random = field(kw_only=True)


@dataclass(frozen=True, eq=False)
class ListDecision:
    """A list scheduler's choices. Each task then gets the earliest finish that its inputs and the cap allow.

    Attributes:
        order: Every task once, by index or by name, with the highest priority first. A task that precedes one of its
            parents is placed after that parent. None is the order of HEFT.
        vm: The VM of each task, as an index into `problem.list_vm_names()`. None selects the earliest finish.
        vm_type: The type of each task's VM, as an index into `problem.vm_types`. It excludes `vm`.
    """

    order: ArrayLike | Sequence[str] | None = None
    vm: ArrayLike | None = None
    vm_type: ArrayLike | None = None

    __repr__ = format_record


type WorkflowPolicy = Callable[[WorkflowView], Schedule | ListDecision | ArrayLike | Sequence[str]]
"""Called once. A sequence is short for `ListDecision(order=sequence)`."""


def run_policy(problem: Problem, policy: WorkflowPolicy, seed: int = 0) -> Schedule:
    """Call a user's scheduler, complete its decision, and check the schedule.

    Args:
        problem: The workflow, VM types and cap.
        policy: The scheduler. It receives a copy of `problem`.
        seed: The seed of `WorkflowView.random`.

    Returns:
        A schedule that has passed the same checker as those of the built-in methods.

    Raises:
        PolicyError: If the decision is malformed, violates a constraint, or cannot finish under the cap.
    """
    copies = {entry.name: deepcopy(getattr(problem, entry.name)) for entry in fields(Problem)}
    decision = policy(WorkflowView(**copies, random=Random(seed)))
    if decision is None:
        raise PolicyError("the policy returned None. Return an order, a ListDecision or a Schedule")
    try:
        if isinstance(decision, Schedule):
            schedule = _validate_schedule(problem, decision)
        else:
            schedule = _place_tasks(problem, decision if isinstance(decision, ListDecision) else ListDecision(decision))
        check(problem, schedule)
    except (ImpossibleError, ViolationError) as error:
        raise PolicyError(f"the schedule is infeasible: {error}") from None
    return schedule


def _place_tasks(problem: Problem, decision: ListDecision) -> Schedule:
    pins = _build_pins(problem, decision)
    partials = create_partial_schedule(problem, pooled=False, dummy_jobs=len(problem.vm_types) == 1 and pins is None)
    return place_in_order(problem, partials, _build_order(problem, decision.order), pins)


def _build_order(problem: Problem, order: object) -> Ints:
    """Return the topological order that always takes the first task of `order` whose parents have been taken."""
    workflow, task_count = problem.workflow, len(problem.workflow)
    if order is None:
        return problem.sort_tasks(-upward_rank_s(problem))
    if (names := np.array(order, object)).shape == (task_count,) and all(isinstance(name, str) for name in names):
        index_by_name = {name: index for index, name in enumerate(workflow.names)}
        if unknown := [name for name in names if name not in index_by_name]:
            raise PolicyError(f"order has {unknown[0]!r}, which is not in problem.workflow.names")
        order = [index_by_name[name] for name in names]
    tasks = _validate_indices(order, "order", task_count, task_count)
    if len(missing := np.setdiff1d(np.arange(task_count), tasks)):
        raise PolicyError(f"order must have every task once, but lacks {workflow.names[missing[0]]!r}")
    ranks, children = np.argsort(tasks).tolist(), workflow.build_adjacency(workflow.size_bytes)
    parent_counts = np.bincount(workflow.child, minlength=task_count).tolist()
    ready = sorted((ranks[task], task) for task in range(task_count) if not parent_counts[task])
    sorted_tasks = []
    while ready:
        sorted_tasks.append(task := heapq.heappop(ready)[1])
        for child, _ in children[task]:
            parent_counts[child] -= 1
            if not parent_counts[child]:
                heapq.heappush(ready, (ranks[child], child))
    return np.array(sorted_tasks, np.int64)


def _build_pins(problem: Problem, decision: ListDecision) -> Ints | None:
    """Return each task's `Assignment.pin`, or None if `decision` assigns no VMs."""
    task_count, type_count = len(problem.workflow), len(problem.vm_types)
    if decision.vm is not None and decision.vm_type is not None:
        raise PolicyError("vm and vm_type are both set. Keep one")
    if decision.vm is not None:
        vms = _validate_indices(decision.vm, "vm", task_count, len(problem.vm_type_indices))
        pins, type_indices = type_count + vms, problem.vm_type_indices[vms]
    elif decision.vm_type is not None:
        pins = type_indices = _validate_indices(decision.vm_type, "vm_type", task_count, type_count)
    else:
        return None
    if len(tasks := np.flatnonzero(np.isinf(problem.duration_s[np.arange(task_count), type_indices]))):
        raise PolicyError(
            f"task {problem.workflow.names[tasks[0]]!r} is assigned to the VM type "
            f"{problem.vm_types[type_indices[tasks[0]]].name!r}, which has too few cores or never fits under the cap"
        )
    return pins


def _validate_schedule(problem: Problem, schedule: Schedule) -> Schedule:
    """Return a copy of `schedule` whose arrays have the types, shapes and index ranges that the checker assumes."""
    task_count, vm_count, killed = len(problem.workflow), len(problem.vm_type_indices), schedule.killed
    killed_count = np.size(killed.task)
    killed = Runs(
        _validate_indices(killed.task, "killed.task", killed_count, task_count),
        _validate_indices(killed.vm, "killed.vm", killed_count, vm_count),
        _validate_numbers(killed.start_s, "killed.start_s", killed_count),
        _validate_numbers(killed.end_s, "killed.end_s", killed_count),
    )
    if (killed.end_s < killed.start_s).any():
        raise PolicyError("killed.end_s must not be before killed.start_s")
    return Schedule(
        _validate_indices(schedule.vm, "vm", task_count, vm_count),
        _validate_numbers(schedule.start_s, "start_s", task_count),
        _validate_numbers(schedule.end_s, "end_s", task_count),
        killed,
    )


def _validate_numbers(values: object, name: str, size: int) -> Floats:
    try:
        array = np.array(values, float)
    except TypeError, ValueError:
        array = np.array(np.nan)
    if array.shape != (size,) or not ((array >= 0) & (array < np.inf)).all():
        raise PolicyError(f"{name} must have {size:,} finite, non-negative numbers, got {values!r:.200}")
    return array


def _validate_indices(values: object, name: str, size: int, stop: int) -> Ints:
    array = _validate_numbers(values, name, size)
    if len(invalid := array[(array % 1 != 0) | (array >= stop)]):
        raise PolicyError(f"{name} must have integers from 0 to {stop - 1}, got {invalid[0]:g}")
    return array.astype(np.int64)
