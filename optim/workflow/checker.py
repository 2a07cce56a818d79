"""Validates a schedule against the problem's original inputs. It shares no code with any scheduling method."""

import numpy as np
from numpy.typing import NDArray

from optim.result import ViolationError
from optim.workflow.problem import Problem, Schedule

_TOLERANCE = 1e-9


def check(problem: Problem, schedule: Schedule) -> float:
    """Return the makespan of a valid schedule, in seconds.

    Raises:
        ViolationError: If the schedule violates a task, edge, VM or cap constraint.
    """
    if any(np.shape(column) != (len(problem.workflow),) for column in (schedule.vm, schedule.start_s, schedule.end_s)):
        raise ViolationError(f"vm, start_s and end_s must have one entry for each task ({len(problem.workflow)})")
    _raise_if_invalid(
        problem, (schedule.vm < 0) | (schedule.vm >= len(problem.vm_type_indices)), "is on a VM that does not exist"
    )
    _raise_if_invalid(
        problem, ~((schedule.start_s >= 0) & np.isfinite(schedule.end_s)), "needs start_s >= 0 and a finite end_s"
    )
    _check_tasks(problem, schedule)
    _check_edges(problem, schedule)
    vm, start_s, end_s = (
        np.r_[getattr(schedule, name), getattr(schedule.killed, name)] for name in ("vm", "start_s", "end_s")
    )
    has_duration = end_s > start_s
    _check_vms(problem, vm[has_duration], start_s[has_duration], end_s[has_duration])
    _check_cap(problem, vm[has_duration], start_s[has_duration], end_s[has_duration])
    return float(schedule.end_s.max())


def _check_tasks(problem: Problem, schedule: Schedule) -> None:
    workflow, type_indices = problem.workflow, problem.vm_type_indices[schedule.vm]
    if problem.runtimes_s is None:
        expected_runtime_s = (
            workflow.runtime_s / np.array([vm_type.speed for vm_type in problem.vm_types])[type_indices]
        )
    else:
        expected_runtime_s = np.asarray(problem.runtimes_s)[np.arange(len(workflow)), type_indices]
    is_invalid = ~np.isclose(schedule.start_s + expected_runtime_s, schedule.end_s, rtol=1e-12, atol=0)
    _raise_if_invalid(problem, is_invalid, "has an end_s - start_s that differs from its runtime")
    cores = np.array([vm_type.cores for vm_type in problem.vm_types])[type_indices]
    _raise_if_invalid(problem, (workflow.cores > cores) & (expected_runtime_s > 0), "is on a VM with too few cores")


def _check_edges(problem: Problem, schedule: Schedule) -> None:
    workflow = problem.workflow
    is_remote = schedule.vm[workflow.parent] != schedule.vm[workflow.child]
    arrival_s = schedule.end_s[workflow.parent] + np.where(is_remote, workflow.size_bytes / problem.bytes_per_s, 0.0)
    is_early = np.isin(np.arange(len(workflow)), workflow.child[schedule.start_s[workflow.child] < arrival_s])
    _raise_if_invalid(problem, is_early, "starts before its inputs arrive")


def _check_vms(problem: Problem, vm: NDArray, start_s: NDArray, end_s: NDArray) -> None:
    order = np.lexsort((start_s, vm))
    earlier, later = order[:-1], order[1:]
    if (overlaps := (vm[earlier] == vm[later]) & (start_s[later] < end_s[earlier])).any():
        raise ViolationError(f"VM {vm[later][overlaps][0]} runs two tasks at {start_s[later][overlaps][0]:g} s")
    used_counts = np.bincount(problem.vm_type_indices[np.unique(vm)], minlength=len(problem.vm_types))
    for vm_type, count in zip(problem.vm_types, used_counts, strict=True):
        if vm_type.count is not None and count > vm_type.count:
            raise ViolationError(f"{count} VMs of the type {vm_type.name!r} are used, but its count is {vm_type.count}")


def _check_cap(problem: Problem, vm: NDArray, start_s: NDArray, end_s: NDArray) -> None:
    times_s, time_indices = np.unique(np.r_[start_s, end_s, problem.cap.times_s], return_inverse=True)
    power_w = np.zeros(len(times_s))
    for type_index, vm_type in enumerate(problem.vm_types):
        has_type = problem.vm_type_indices[vm] == type_index
        power_w += vm_type.watts * np.cumsum(
            np.bincount(time_indices[: 2 * len(vm)], np.r_[1 * has_type, -1 * has_type], len(times_s))
        )
    if (exceeds_cap := power_w > problem.cap.sample_watts(times_s) * (1 + _TOLERANCE)).any():
        raise ViolationError(
            f"the VMs draw {power_w[exceeds_cap][0]:g} W at {times_s[exceeds_cap][0]:g} s, which exceeds the cap"
        )


def _raise_if_invalid(problem: Problem, is_invalid: NDArray[np.bool_], description: str) -> None:
    if is_invalid.any():
        raise ViolationError(f"task {problem.workflow.names[is_invalid.argmax()]!r} {description}")
