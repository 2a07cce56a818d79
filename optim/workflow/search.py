"""Improves a schedule by simulated annealing of the task order, with forward-backward passes to close the gaps."""

import math
import time
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import numpy as np

from optim.workflow.heuristic import upward_rank_s
from optim.workflow.placing import (
    FORWARD,
    Assignment,
    PartialSchedule,
    create_partial_schedule,
    extract_schedule,
    place_tasks,
)
from optim.workflow.problem import Problem, Schedule
from simcore import events
from simcore.jit import INFINITE_TIME, NONE, allocate_record, draw_uniform, fill_fields, jit_entry_point, jit_kernel
from simcore.workflow.graph import MAX_TASKS
from simcore.workflow.layout import Layout, get_duration_s

_SLICE_COUNT = 96  # the timeout is checked between slices of the work budget
_SLICES_PER_CYCLE = 24  # slices from one restart to the next
_RESTART_SLICES = 3  # the first slices of a cycle, which draw new orders
_INITIAL_TEMPERATURE = 0.1  # of a cycle, in units of makespan / task count
_COOLING_RATIO = 0.01  # final temperature / initial temperature
_MAX_WORK_PER_TASK_PAIR = 1e6  # limits the budget of a small workflow
OPTIMALITY_FACTOR = 1 + 1e-9  # a makespan within this factor of the bound counts as optimal


class Snapshot:
    """A saved schedule."""

    makespan_s: float
    assignments: Annotated[list[Assignment], MAX_TASKS]


class SearchState:
    """The state of the annealing search."""

    seed: np.int64
    draw_count: np.int64
    iteration_count: np.int64
    bound_s: float
    current: Snapshot
    best: Snapshot
    queue: events.EventQueue
    rank_s: Annotated[list[float], MAX_TASKS]
    key: Annotated[list[float], MAX_TASKS]  # sort key, lowest first
    in_degree: Annotated[list[int], MAX_TASKS]


class SearchResult(NamedTuple):
    """The best schedule found, and whether the time limit stopped the search."""

    schedule: Schedule
    timed_out: bool


def improve_schedule(
    problem: Problem,
    initial: Schedule,
    bound_s: float,
    work_budget: float,
    time_limit_s: float,
    seed: int,
    progress: Callable[[float], None],
) -> SearchResult:
    """Search for a shorter schedule until the bound, the work budget or the time limit is reached.

    Args:
        problem: The workflow, VM types and cap.
        initial: A valid schedule. The result holds this same object if no shorter one is found.
        bound_s: A lower bound on the makespan, in seconds.
        work_budget: The budget, in the work units of `timeline.Store.work`.
        time_limit_s: The wall-clock limit in seconds, excluding compilation.
        seed: The random seed.
        progress: Called with the fraction of the budget that is used.
    """
    pooled, task_count = not problem.transfer_s.any(), len(problem.workflow)
    partials = create_partial_schedule(problem, pooled)
    searches = _create_search_state(problem, initial, pooled, bound_s, seed)
    partials[0]["cap_step_count"] = np.searchsorted(problem.effective_cap.times_s, 2 * initial.makespan_s, "right")
    search, work_budget = searches[0], min(work_budget, _MAX_WORK_PER_TASK_PAIR * task_count**2)
    partials[0]["work_limit"] = work_budget
    _run_annealing(searches, partials, problem.layout, 0.0, 0.0, False)  # compile before the timer starts
    deadline_s, timed_out = time.perf_counter() + time_limit_s, False
    for slice_index in range(_SLICE_COUNT):
        if search["best"]["makespan_s"] <= search["bound_s"] or (timed_out := time.perf_counter() >= deadline_s):
            break
        cycle, cycle_position = divmod(slice_index, _SLICES_PER_CYCLE)
        if cycle_position == 0 and cycle:
            search["current"]["makespan_s"] = INFINITE_TIME
        if cycle_position == _SLICES_PER_CYCLE // 2 and slice_index + _SLICES_PER_CYCLE > _SLICE_COUNT:
            _restore_best(search, task_count)
        is_restart = cycle_position < _RESTART_SLICES
        cooling = _COOLING_RATIO ** (cycle_position / _SLICES_PER_CYCLE)
        temperature_s = 0.0 if is_restart else _INITIAL_TEMPERATURE * initial.makespan_s / task_count * cooling
        _run_annealing(
            searches,
            partials,
            problem.layout,
            work_budget * (slice_index + 1) / _SLICE_COUNT,
            temperature_s,
            is_restart,
        )
        progress(slice_index / _SLICE_COUNT)
    if search["best"]["makespan_s"] >= initial.makespan_s:
        return SearchResult(initial, timed_out)
    return SearchResult(extract_schedule(problem, search["best"]["assignments"], pooled), timed_out)


def _create_search_state(problem: Problem, initial: Schedule, pooled: bool, bound_s: float, seed: int) -> Any:
    searches = allocate_record(SearchState)
    search = searches[0]
    search["seed"], search["bound_s"] = seed % (1 << 63), bound_s * OPTIMALITY_FACTOR
    fill_fields(search, rank_s=upward_rank_s(problem))
    hosts = problem.vm_type_indices[initial.vm] if pooled else len(problem.vm_counts) + initial.vm
    search["best"]["makespan_s"] = initial.makespan_s
    fill_fields(
        search["best"]["assignments"],
        host=hosts,
        pin=np.full(len(hosts), NONE),
        start_s=initial.start_s,
        end_s=initial.end_s,
    )
    _restore_best(search, len(hosts))
    return searches


def _restore_best(search: Any, task_count: int) -> None:
    search["current"]["makespan_s"] = search["best"]["makespan_s"]
    search["current"]["assignments"][:task_count] = search["best"]["assignments"][:task_count]


@jit_entry_point
def _run_annealing(
    searches: list[SearchState],
    partials: list[PartialSchedule],
    layouts: list[Layout],
    work_limit: float,
    temperature_s: float,
    is_restart: bool,
) -> None:
    search, partial, layout = searches[0], partials[0], layouts[0]
    while partial.store.work < work_limit and search.best.makespan_s > search.bound_s:
        search.iteration_count += 1
        if is_restart and search.iteration_count > 1:
            _draw_order(search, partial, layout)
        else:
            _perturb_order(search, partial, layout)
        _run_passes(
            search, partial, layout, search.current.makespan_s - temperature_s * math.log(1 - _draw_uniform(search))
        )


@jit_kernel
def _run_passes(search: SearchState, partial: PartialSchedule, layout: Layout, threshold_s: float) -> None:
    """Place the tasks forward by key, backward by descending end time, and forward again in the resulting order."""
    mirror_s = FORWARD
    for pass_index in range(3):
        _sort_topologically(search, partial, layout, pass_index == 1)
        makespan_s = place_tasks(partial, layout, mirror_s if pass_index == 1 else FORWARD)
        if makespan_s == INFINITE_TIME:
            return
        if pass_index != 1 and makespan_s <= threshold_s:
            threshold_s = makespan_s
            _save_snapshot(search.current, partial, layout, makespan_s)
            if makespan_s < search.best.makespan_s:
                _save_snapshot(search.best, partial, layout, makespan_s)
        for task in range(layout.tasks):
            search.key[task] = -partial.assignments[task].end_s
        # A mirror time slightly below the makespan aligns the tasks with the cap's steps as in a shorter schedule.
        mirror_s = min(makespan_s, search.current.makespan_s) if pass_index == 0 else mirror_s
        mirror_s -= max(0.0, mirror_s - search.bound_s) * _draw_uniform(search) ** 3


@jit_kernel
def _draw_order(search: SearchState, partial: PartialSchedule, layout: Layout) -> None:
    """Set the keys to HEFT's order with noise, and pin a random fraction of the tasks to one VM type."""
    noise, type_index = _draw_uniform(search) ** 3, _draw_index(search, layout.vm_type_count)
    pin_probability = 3 * _draw_uniform(search) - 1
    for task in range(layout.tasks):
        search.key[task] = -search.rank_s[task] * (1 + noise * _draw_uniform(search))
        partial.assignments[task].pin = (
            type_index
            if _draw_uniform(search) < pin_probability and get_duration_s(layout, task, type_index) < INFINITE_TIME
            else NONE
        )
    _propagate_keys(search, layout)


@jit_kernel
def _perturb_order(search: SearchState, partial: PartialSchedule, layout: Layout) -> None:
    """Set the keys to the current order, with a few tasks swapped, moved or pinned."""
    for task in range(layout.tasks):
        search.key[task] = search.current.assignments[task].start_s
        partial.assignments[task].pin = search.current.assignments[task].pin
    while True:
        task, other, move = _draw_long_task(search, layout), _draw_long_task(search, layout), _draw_uniform(search)
        if move < 0.4 and (layout.vm_type_count > 1 or layout.transfers):
            _perturb_pin(search, partial, layout, task)
        elif move < 0.8:
            search.key[task], search.key[other] = search.key[other], search.key[task]
        else:
            search.key[task] = _draw_uniform(search) * search.best.makespan_s
        if _draw_uniform(search) < 0.5:
            break
    _propagate_keys(search, layout)


@jit_kernel
def _perturb_pin(search: SearchState, partial: PartialSchedule, layout: Layout, task: int) -> None:
    """Unpin a task, pin it to a VM type, or pin it and a neighbor to one VM to avoid their transfer."""
    assignment, host, neighbor = partial.assignments[task], _draw_index(search, layout.vm_type_count), task
    links = layout.parents if _draw_uniform(search) < 0.5 else layout.children
    link_count = links.first[task + 1] - links.first[task]
    if layout.transfers and link_count and (layout.vm_type_count == 1 or _draw_uniform(search) < 0.5):
        neighbor = links.link[links.first[task] + _draw_index(search, link_count)].task
        host = search.current.assignments[neighbor].host
    if assignment.pin != NONE and _draw_uniform(search) < 0.5:
        assignment.pin = NONE
    elif get_duration_s(layout, task, partial.hosts[host].type_index) < INFINITE_TIME:
        assignment.pin = partial.assignments[neighbor].pin = host


@jit_kernel
def _propagate_keys(search: SearchState, layout: Layout) -> None:
    """Lower each task's key to the minimum of its descendants' keys, so that ancestors move with a task."""
    for position in range(layout.tasks - 1, -1, -1):
        task = layout.order[position]
        for link in range(layout.children.first[task], layout.children.first[task + 1]):
            search.key[task] = min(search.key[task], search.key[layout.children.link[link].task])


@jit_kernel
def _sort_topologically(search: SearchState, partial: PartialSchedule, layout: Layout, backward: bool) -> None:
    predecessors, successors = (layout.children, layout.parents) if backward else (layout.parents, layout.children)
    for task in range(layout.tasks):
        search.in_degree[task] = predecessors.first[task + 1] - predecessors.first[task]
        if search.in_degree[task] == 0:
            events.schedule_event(search.queue, task, search.key[task])
    for position in range(layout.tasks):
        task = partial.order[position] = events.pop_event(search.queue)
        for link in range(successors.first[task], successors.first[task + 1]):
            successor = successors.link[link].task
            search.in_degree[successor] -= 1
            if search.in_degree[successor] == 0:
                events.schedule_event(search.queue, successor, search.key[successor])
    partial.store.work += 2 * layout.tasks * math.log2(1 + layout.tasks) + successors.first[layout.tasks]


@jit_kernel
def _save_snapshot(snapshot: Snapshot, partial: PartialSchedule, layout: Layout, makespan_s: float) -> None:
    snapshot.makespan_s = makespan_s
    for task in range(layout.tasks):
        source, target = partial.assignments[task], snapshot.assignments[task]
        target.host, target.pin, target.start_s, target.end_s = source.host, source.pin, source.start_s, source.end_s


@jit_kernel
def _draw_long_task(search: SearchState, layout: Layout) -> int:
    """Return the longest of up to six random tasks, because long tasks affect the makespan most."""
    chosen, longest_s = 0, -1.0
    for _ in range(1 + _draw_index(search, 6)):
        task = _draw_index(search, layout.tasks)
        length_s = search.current.assignments[task].end_s - search.current.assignments[task].start_s
        if length_s > longest_s:
            chosen, longest_s = task, length_s
    return chosen


@jit_kernel
def _draw_index(search: SearchState, count: int) -> int:
    return int(_draw_uniform(search) * count)


@jit_kernel
def _draw_uniform(search: SearchState) -> float:
    search.draw_count += 1
    return draw_uniform(search.seed, search.draw_count)
