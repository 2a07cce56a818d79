"""Computes a lower bound on the makespan.

Cut tasks, which every other task precedes or follows, split the workflow into sequential stages. Each stage starts at
the bound of the previous one. Its own bound is the maximum of four: the critical path, the work that must fall in an
interval, the number of long tasks that fit, and the optimal schedule of its longest tasks alone.
"""

import math
from bisect import bisect_right
from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from optim.workflow.problem import Problem
from optim.workflow.relaxations import MAX_BRANCHING_TASKS, SlotRelaxation, TaskWindows
from simcore.arrays import Floats, Ints
from simcore.steps import StepPower
from simcore.workflow.graph import MAX_TASKS, Workflow

_REFINED_STAGE_COUNT = 8  # the stages with the most work, for which all four bounds are computed
_MAX_INTERVAL_CELLS = 2_000_000  # intervals x tasks
_MAX_PIECES = 100_000  # summed over all piece lengths
_MAX_BRANCHING_STAGE_SIZE = 3_000  # tasks in a stage
_ROUNDING_FACTOR = 1 + 1e-10  # delays each decrease of the cap, so that rounding excludes no task that fits exactly


class Resource(NamedTuple):
    """A cumulative resource, of which the running VMs use at most `supply` at any time."""

    supply: StepPower
    cumulative_supply: Floats  # the integral of `supply` up to each of its steps
    demand: Floats  # each task's minimum of rate x duration over the VM types
    min_rate: float

    def find_supply_time_s(self, from_s: float, amounts: Floats | float) -> Floats:
        """Return the time at which the integral of the supply from `from_s` reaches each of `amounts`."""
        times_s, rates = self.supply.times_s, self.supply.watts
        first_step = np.searchsorted(times_s, from_s, "right") - 1
        target_supply = (
            self.cumulative_supply[first_step] + rates[first_step] * (from_s - times_s[first_step]) + amounts
        )
        step = np.maximum(np.searchsorted(self.cumulative_supply, target_supply / _ROUNDING_FACTOR) - 1, 0)
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.where(
                amounts > 0, times_s[step] + (target_supply - self.cumulative_supply[step]) / rates[step], 0.0
            )


def compute_lower_bound_s(problem: Problem, work_budget: float = 1e8) -> float:
    """Return a lower bound on the makespan in seconds. An infinite bound proves that no schedule exists.

    Args:
        problem: The workflow, VM types and cap.
        work_budget: The limit on branch and bound, in the work units of `timeline.Store.work`.
    """
    return _BoundCalculator(problem).compute_bound_s(work_budget)


class _BoundCalculator:
    def __init__(self, problem: Problem) -> None:
        self.workflow, self.length_s = problem.workflow, problem.duration_s.min(axis=1)
        self.lengths_s: list[float] = self.length_s.tolist()
        self.parents = self.workflow.build_adjacency(problem.transfer_s, backward=True)
        self.children = self.workflow.build_adjacency(problem.transfer_s)
        speeds = np.array([vm_type.speed for vm_type in problem.vm_types])
        rates = [np.ones(len(speeds)), problem.watts, speeds] if len(speeds) > 1 else [np.ones(1)]
        self.resources = [_build_resource(problem, rate) for rate in rates]
        slots = self.resources[0].supply
        edges = np.diff(np.r_[0, slots.watts >= 1, 0])
        self.opens_s, self.closes_s = (np.r_[slots.times_s, np.inf][edges == sign].tolist() for sign in (1, -1))
        self.slots = SlotRelaxation(slots)
        self.head_s: dict[int, float] = {}

    def compute_bound_s(self, work_budget: float) -> float:
        """Bound the stages in order, and split `work_budget` among the refined ones in proportion to their work."""
        stages = _split_stages(self.workflow)
        parallel_work_s = {index: self.length_s[stage].sum() for index, stage in enumerate(stages) if len(stage) > 1}
        refined_stages = sorted(parallel_work_s, key=parallel_work_s.__getitem__)[-_REFINED_STAGE_COUNT:]
        bound_s = 0.0
        for index, stage in enumerate(stages):
            start_s, bound_s = bound_s, self._path_bound_s(stage.tolist(), bound_s)
            if parallel_work_s.get(index) and bound_s < np.inf:
                for resource in self.resources:
                    bound_s = max(bound_s, float(resource.find_supply_time_s(start_s, resource.demand[stage].sum())))
                if index in refined_stages and bound_s < np.inf:
                    fraction = parallel_work_s[index] / sum(parallel_work_s[refined] for refined in refined_stages)
                    bound_s = self._refine_bound_s(stage, bound_s, work_budget * fraction)
        return float(bound_s)

    def _path_bound_s(self, stage: list[int], start_s: float) -> float:
        """Return the stage's critical-path bound, and store each task's earliest start in `head_s`."""
        end_s = start_s
        for task in stage:
            ready_s = max(start_s, self._compute_ready_time_s(self.parents[task], self.head_s))
            self.head_s[task] = self._find_earliest_fit_s(ready_s, self.lengths_s[task])
            end_s = max(end_s, self.head_s[task] + self.lengths_s[task])
        return end_s

    def _compute_ready_time_s(self, links: Iterable[tuple[int, float]], head_s: Mapping[int, float]) -> float:
        """Return a lower bound on the time at which the data of all linked tasks is available.

        A linked task either transfers its data or runs on the same VM, where such tasks run sequentially.
        """
        lengths_s = self.lengths_s
        arrivals = [(head_s[task] + lengths_s[task] + transfer_s, task) for task, transfer_s in links if task in head_s]
        min_ready_s, local_s, first_s, serial_s = math.inf, 0.0, math.inf, 0.0
        for arrival_s, task in sorted(arrivals, reverse=True):
            min_ready_s = min(min_ready_s, max(local_s, arrival_s))
            first_s, serial_s = min(first_s, head_s[task]), serial_s + lengths_s[task]
            local_s = max(local_s, head_s[task] + lengths_s[task], first_s + serial_s)
            if local_s >= min_ready_s:
                break
        return min(min_ready_s, local_s)

    def _find_earliest_fit_s(self, from_s: float, length_s: float) -> float:
        if length_s == 0:
            return from_s
        for window in range(bisect_right(self.closes_s, from_s), len(self.closes_s)):
            if max(from_s, self.opens_s[window]) + length_s <= self.closes_s[window]:
                return max(from_s, self.opens_s[window])
        return math.inf

    def _refine_bound_s(self, stage: Ints, bound_s: float, work_budget: float) -> float:
        tail_s: dict[int, float] = {}
        for task in reversed(stage.tolist()):
            tail_s[task] = self._compute_ready_time_s(self.children[task], tail_s)
        heads_s, tails_s = (np.array([times_s[task] for task in stage.tolist()]) for times_s in (self.head_s, tail_s))
        windows = TaskWindows(heads_s, self.length_s[stage], tails_s)
        bound_s = max(bound_s, (heads_s + windows.length_s + tails_s).max())
        for resource in self.resources:
            bound_s = _interval_bound_s(resource, resource.demand[stage], windows, bound_s)
        bound_s = max(
            [bound_s, *(self.slots.counting_bound_s(windows, piece_s) for piece_s in _choose_piece_lengths_s(windows))]
        )
        if len(stage) <= _MAX_BRANCHING_STAGE_SIZE and bound_s < np.inf:
            bound_s = self._branch_on_longest_tasks(stage, windows, bound_s, self.slots.work + work_budget)
        return bound_s

    def _branch_on_longest_tasks(self, stage: Ints, windows: TaskWindows, bound_s: float, work_limit: float) -> float:
        """Solve growing subsets of the longest tasks exactly, until `work_limit` is reached."""
        max_count = min(MAX_BRANCHING_TASKS, np.count_nonzero(windows.length_s))
        longest = np.argsort(-windows.length_s, kind="stable")[:max_count]
        lag_s = self._compute_lags_s(stage.tolist(), longest)
        for count in range(2, len(longest) + 1):
            if self.slots.work > work_limit:
                break
            columns = np.argsort(longest[:count])
            selected, lags_s = longest[columns], lag_s[:, columns]
            descendants = np.setdiff1d(np.flatnonzero((lags_s >= 0).any(axis=1)), selected)
            last_ancestor = count - 1 - (lags_s[descendants, ::-1] >= 0).argmax(axis=1)
            trailing_s = np.bincount(last_ancestor, windows.length_s[descendants], count).astype(float)
            selected_windows = TaskWindows(*(column[selected] for column in windows))
            bound_s = self.slots.branching_bound_s(selected_windows, lags_s[selected], trailing_s, bound_s, work_limit)
        return bound_s

    def _compute_lags_s(self, stage: list[int], sources: Ints) -> Floats:
        """Return the longest path from each source's start to each task's start, as tasks x sources; -inf if none."""
        row_by_task = {task: row for row, task in enumerate(stage)}
        to_start_s, to_end_s = np.full((2, len(stage), len(sources)), -np.inf)
        for row, task in enumerate(stage):
            parent_rows = [row_by_task[parent] for parent, _ in self.parents[task] if parent in row_by_task]
            to_start_s[row] = to_end_s[parent_rows].max(axis=0, initial=-np.inf)
            to_end_s[row] = np.where(sources == row, 0, to_start_s[row]) + self.lengths_s[task]
        return to_start_s


def _build_resource(problem: Problem, rate: Floats) -> Resource:
    """Build the resource of which a VM uses `rate[type]`. The supply fills the cap by descending rate per watt."""
    cap, type_order = problem.effective_cap, np.argsort(-rate / problem.watts)
    type_order = type_order[problem.vm_counts[type_order] > 0]
    filled_w, filled_rate = (
        np.r_[0, np.cumsum((per_vm * problem.vm_counts)[type_order])] for per_vm in (problem.watts, rate)
    )
    supply = np.where(cap.watts >= problem.watts[type_order].min(), np.interp(cap.watts, filled_w, filled_rate), 0.0)
    if (rate == 1).all():
        supply = np.floor(supply * _ROUNDING_FACTOR)
    falls = np.r_[False, np.diff(supply) < 0]
    latest_s = (cap.times_s + np.r_[cap.times_s[1:], np.inf]) / 2
    steps = StepPower(np.where(falls, np.minimum(cap.times_s * _ROUNDING_FACTOR, latest_s), cap.times_s), supply)
    return Resource(
        steps, steps.integrate_energy_j(steps.times_s), (problem.duration_s * rate).min(axis=1), rate[type_order].min()
    )


def _split_stages(workflow: Workflow) -> list[Ints]:
    """Split the topological order at the cut tasks.

    A task is a cut if every earlier task has a child at or before it, and every later task has a parent at or after it.
    """
    count, position = len(workflow), workflow.position
    first_child, last_parent = np.full(count, count), np.full(count, -1)
    np.minimum.at(first_child, position[workflow.parent], position[workflow.child])
    np.maximum.at(last_parent, position[workflow.child], position[workflow.parent])
    joined_by = np.r_[0, np.maximum.accumulate(first_child)[:-1]]
    forked_from = np.r_[np.minimum.accumulate(last_parent[::-1])[::-1][1:], count]
    cuts = np.flatnonzero((joined_by <= np.arange(count)) & (forked_from >= np.arange(count)))
    return [workflow.order[first:stop] for first, stop in pairwise(np.unique(np.r_[0, cuts, cuts + 1, count]).tolist())]


def _interval_bound_s(resource: Resource, demand: Floats, windows: TaskWindows, bound_s: float) -> float:
    """Apply energetic reasoning: the supply must cover the demand between a time and a margin before the end."""
    head_s, length_s, tail_s = (column[demand > 0] for column in windows)
    demand = demand[demand > 0]
    grid_size = int(np.clip(math.sqrt(_MAX_INTERVAL_CELLS / len(demand)), 3, 32))
    margins_s = _sample_values(tail_s, grid_size)
    before_margin = np.clip(1 - (margins_s[:, None] - tail_s) / length_s, 0, 1) * demand
    for from_s in _sample_values(head_s, grid_size):
        inside = np.minimum(before_margin, np.clip(1 - (from_s - head_s) / length_s, 0, 1) * demand)
        spanning = resource.min_rate * np.maximum(bound_s - margins_s - from_s, 0)
        needed = np.minimum(inside, spanning[:, None]).sum(axis=1)
        bound_s = max(bound_s, (resource.find_supply_time_s(from_s, needed) + margins_s)[needed > 0].max(initial=0))
    return bound_s


def _choose_piece_lengths_s(windows: TaskWindows) -> list[float]:
    """Return a sample of the task lengths that are long enough to keep the piece count bounded."""
    lengths_s = np.sort(windows.length_s[windows.length_s > 0])
    max_piece_count = min(4 * len(lengths_s), MAX_TASKS)
    lengths_s = lengths_s[lengths_s >= lengths_s.sum() / max_piece_count]
    return _sample_values(lengths_s, int(np.clip(_MAX_PIECES // len(windows.length_s), 1, 64))).tolist()


def _sample_values(values: Floats, max_count: int) -> Floats:
    """Return at most `max_count` values: the minimum, those after the largest gaps, and evenly spaced others."""
    values = np.unique(values)
    if len(values) <= max_count:
        return values
    after_gaps = 1 + np.argsort(-np.diff(values))[: max_count // 2]
    return np.unique(values[np.r_[after_gaps, np.linspace(0, len(values) - 1, max_count - max_count // 2).astype(int)]])
