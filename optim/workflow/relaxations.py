"""Two relaxations that keep only the long tasks, and run them on a time-varying number of identical slots."""

from typing import Annotated, NamedTuple

import numpy as np

from optim.workflow import timeline
from simcore.arrays import Floats
from simcore.jit import INFINITE_TIME, NONE, allocate_record, fill_fields, jit_entry_point, jit_kernel
from simcore.steps import StepPower

MAX_BRANCHING_TASKS = 24
_EXTRA_STEPS = 32


class TaskWindows(NamedTuple):
    """Lower bounds for each task, in seconds: the time before its start, its duration, and the time after its end."""

    head_s: Floats
    length_s: Floats
    tail_s: Floats


class BranchingTask:
    """A task in the branch-and-bound search."""

    head_s: float
    length_s: float
    tail_s: float
    start_s: float  # infinite until it is placed
    lag_s: Annotated[list[float], MAX_BRANCHING_TASKS]  # from each ancestor's start; negative if not one
    trailing_s: float  # the work of omitted tasks that must follow it


class SearchTree:
    """The state of the depth-first search."""

    store: timeline.Store
    tasks: Annotated[list[BranchingTask], MAX_BRANCHING_TASKS]
    chosen: Annotated[list[int], MAX_BRANCHING_TASKS]  # the task placed at each depth
    path_bound_s: Annotated[list[float], MAX_BRANCHING_TASKS + 1]  # the bound of the path to each depth


class SlotRelaxation:
    """Computes makespan bounds for a step function whose values are slot counts."""

    def __init__(self, slots: StepPower) -> None:
        self._steps = slots.times_s, slots.watts
        self._trees = allocate_record(SearchTree)

    @property
    def work(self) -> float:
        """The work units that branch and bound has used so far."""
        return float(self._trees[0]["store"]["work"])

    def counting_bound_s(self, windows: TaskWindows, piece_s: float) -> float:
        """Return a makespan bound from splitting the tasks into pieces of `piece_s` and dropping the remainders.

        When pieces are placed as early as possible in release order, the k-th ends no later than the k-th of any
        schedule. The longest tails are matched with the earliest pieces.
        """
        counts = np.floor(windows.length_s / piece_s).astype(int)
        task = np.repeat(np.arange(len(counts)), counts)
        piece_index = np.arange(len(task)) - np.repeat(np.cumsum(counts) - counts, counts)
        times_s = np.sort(windows.head_s[task] + piece_index * piece_s)
        tails_s = np.sort((windows.length_s + windows.tail_s)[task] - piece_index * piece_s)[::-1]
        _pack_pieces(*self._steps, times_s, piece_s)
        return float((times_s + tails_s).max())

    def branching_bound_s(
        self, windows: TaskWindows, lag_s: Floats, trailing_s: Floats, known_bound_s: float, work_limit: float
    ) -> float:
        """Return the optimal makespan of a few tasks, or `known_bound_s` if that is larger or the work limit is hit.

        Args:
            windows: The tasks, in topological order.
            lag_s: Tasks x tasks: the minimum time from each ancestor's start to the task's; negative for other tasks.
            trailing_s: For each task, the work of omitted tasks that must follow it.
            known_bound_s: The best bound so far.
            work_limit: The value of `work` at which the search stops.
        """
        tasks = self._trees[0]["tasks"]
        fill_fields(tasks, **windows._asdict(), trailing_s=trailing_s, start_s=np.full(len(lag_s), INFINITE_TIME))
        tasks["lag_s"][: len(lag_s), : len(lag_s)] = lag_s
        # A long cap would slow every move. Truncating it, with the maximum slot count after, keeps the bound valid.
        steps_s, slots = (
            column[: np.searchsorted(self._steps[0], 2 * known_bound_s) + _EXTRA_STEPS] for column in self._steps
        )
        slots = np.r_[slots[:-1], self._steps[1][len(slots) - 1 :].max()]
        return _run_branch_and_bound(self._trees, steps_s, slots, len(lag_s), known_bound_s, work_limit)


@jit_entry_point
def _pack_pieces(steps_s: Floats, slots: Floats, times_s: Floats, piece_s: float) -> None:
    """Replace each piece's release time by its start. With c slots, piece k can start once piece k - c has ended."""
    start_s, first_step = 0.0, 0
    for piece in range(len(times_s)):
        start_s, step = max(start_s, times_s[piece]), first_step
        while step < len(steps_s) and steps_s[step] < start_s + piece_s:
            next_s = steps_s[step + 1] if step + 1 < len(steps_s) else INFINITE_TIME
            blocking_piece = piece - int(slots[step])
            free_s = (
                INFINITE_TIME
                if blocking_piece == piece
                else times_s[blocking_piece] + piece_s
                if blocking_piece >= 0
                else 0.0
            )
            if next_s > start_s and free_s > max(start_s, steps_s[step]):
                start_s = min(free_s, next_s)
            if steps_s[step] <= start_s:
                first_step = step
            step += 1
        times_s[piece] = start_s


@jit_entry_point
def _run_branch_and_bound(
    trees: list[SearchTree], steps_s: Floats, slots: Floats, task_count: int, known_bound_s: float, work_limit: float
) -> float:
    """Search the active schedules depth first, placing tasks in order of start time."""
    tree, store = trees[0], trees[0].store
    store.allocated = 0
    timeline.initialize_timeline(store, store.timelines[0], 0.0)
    for step in range(len(steps_s)):
        timeline.append_step(store, store.timelines[0], steps_s[step], slots[step])
    best_s, depth = INFINITE_TIME, 0
    tree.chosen[0], tree.path_bound_s[0] = NONE, 0.0
    while depth >= 0:
        if best_s <= known_bound_s or store.work > work_limit:
            return known_bound_s
        if tree.chosen[depth] != NONE:
            task = tree.tasks[tree.chosen[depth]]
            timeline.reserve_interval(store, store.timelines[0], task.start_s, task.start_s + task.length_s, -1.0)
            task.start_s = INFINITE_TIME
        if tree.path_bound_s[depth] >= best_s or not _place_next_task(tree, task_count, depth):
            depth -= 1
            continue
        bound_s = max(
            tree.path_bound_s[depth], _bound_subtree_s(tree, task_count, tree.tasks[tree.chosen[depth]].start_s)
        )
        if bound_s < best_s and depth + 1 == task_count:
            best_s = bound_s
        elif bound_s < best_s:
            depth += 1
            tree.chosen[depth], tree.path_bound_s[depth] = NONE, bound_s
    return max(known_bound_s, best_s)


@jit_kernel
def _place_next_task(tree: SearchTree, task_count: int, depth: int) -> bool:
    """Place the next task that starts after the one at `depth` - 1, or with it and has a higher index, if any."""
    last = tree.chosen[depth - 1] if depth else NONE
    last_s = tree.tasks[last].start_s if depth else 0.0
    for index in range(tree.chosen[depth] + 1, task_count):
        task = tree.tasks[index]
        ready_s = _compute_ready_time_s(tree, index, INFINITE_TIME)
        if task.start_s == INFINITE_TIME and ready_s < INFINITE_TIME:
            start_s, _ = timeline.find_earliest_start(tree.store, tree.store.timelines[0], ready_s, task.length_s, 1.0)
            if last_s < start_s < INFINITE_TIME or (start_s == last_s and index > last):
                task.start_s, tree.chosen[depth] = start_s, index
                timeline.reserve_interval(tree.store, tree.store.timelines[0], start_s, start_s + task.length_s, 1.0)
                return True
    return False


@jit_kernel
def _compute_ready_time_s(tree: SearchTree, index: int, unplaced_s: float) -> float:
    """Return a task's earliest start, with `unplaced_s` as the start of each unplaced ancestor."""
    task = tree.tasks[index]
    ready_s = task.head_s
    tree.store.work += index
    for ancestor in range(index):
        if task.lag_s[ancestor] >= 0:
            start_s = tree.tasks[ancestor].start_s
            ready_s = max(ready_s, (unplaced_s if start_s == INFINITE_TIME else start_s) + task.lag_s[ancestor])
    return ready_s


@jit_kernel
def _bound_subtree_s(tree: SearchTree, task_count: int, now_s: float) -> float:
    """Return a lower bound on the makespan, given that no unplaced task starts before `now_s`."""
    bound_s, remaining_s, trailing_s, min_tail_s = 0.0, 0.0, 0.0, INFINITE_TIME
    for index in range(task_count):
        task = tree.tasks[index]
        start_s = task.start_s
        if start_s == INFINITE_TIME:
            ready_s = max(now_s, _compute_ready_time_s(tree, index, now_s))
            start_s, _ = timeline.find_earliest_start(tree.store, tree.store.timelines[0], ready_s, task.length_s, 1.0)
            remaining_s, min_tail_s = remaining_s + task.length_s, min(min_tail_s, task.tail_s)
        if start_s + task.length_s >= now_s:
            trailing_s += task.trailing_s
        bound_s = max(bound_s, start_s + task.length_s + task.tail_s)
    if remaining_s > 0:
        bound_s = max(bound_s, _compute_fluid_end_s(tree.store, now_s, remaining_s) + min_tail_s)
    return max(bound_s, _compute_fluid_end_s(tree.store, now_s, remaining_s + trailing_s))


@jit_kernel
def _compute_fluid_end_s(store: timeline.Store, from_s: float, work_s: float) -> float:
    """Return when the free slots would complete `work_s` of work that is preemptible and arbitrarily divisible."""
    slot_timeline = store.timelines[0]
    for index in range(timeline.locate_step(store, slot_timeline, from_s), slot_timeline.first + slot_timeline.size):
        until_s = (
            store.steps[index + 1].time_s if index + 1 < slot_timeline.first + slot_timeline.size else INFINITE_TIME
        )
        free = store.steps[index].free
        if free > 0:
            if work_s <= free * (until_s - from_s):
                return from_s + work_s / free
            work_s -= free * (until_s - from_s)
        from_s = until_s
    return INFINITE_TIME
