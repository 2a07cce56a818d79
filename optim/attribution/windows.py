"""The alignment of processes with the meter's readings, in windows of bounded size."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np
from scipy import sparse

from optim.attribution.problem import CpuTime, Problem
from simcore.arrays import Bools, Floats, Ints

MAX_ALIVE_PROCESSES = 3000  # in one reading; the time of a window's fit is cubic in its number of processes
_CORES_PER_GPU = 30.0  # the prior ratio of their power, 300 W to 10 W; the fit estimates both for each program
_WINDOW_CELLS = 1_000_000
_WINDOW_PROCESSES = 500
_MIN_CALIBRATION_READINGS = 100
_MAX_JOINED_SIZE = 6.5  # in `_WINDOW_CELLS`; `coarsen_problem` leaves `MAX_ALIVE_PROCESSES` processes at most 6


def sum_by_group(group: Ints, values: Floats, group_count: int) -> Floats:
    """Sum `values` by their index in `group`. Unlike `np.bincount`, it returns floats for empty input too."""
    return np.asarray(np.bincount(group, values, group_count), float)


@dataclass(frozen=True)
class Window:
    """Consecutive readings, and the processes that are alive in them.

    A cell is one process in one reading. Cells are sorted by reading and then by process. Indexes are local to the
    window, except for the values of `processes` and `programs`.

    Attributes:
        duration_s: The duration of each reading, in seconds.
        dynamic_w: The measured minus the static power of each reading, in watts. Noise can make it negative.
        processes: The index in the problem of each process.
        programs: The index in the problem of each program.
        program_by_process: The program of each process.
        is_transient: Whether each process starts or ends within the window.
        reading: The reading of each cell.
        process: The process of each cell.
        alive: For each cell, the fraction of the reading in which the process is alive.
        busy_cores: The CPU time per second of each cell, or None if CPU time is unknown.
        busy_gpus: The GPU time per second of each cell, or None if GPU time is unknown.
        is_permanent: Whether each process is alive in every reading of the problem.
        age: The position of each cell in the process's lifetime, from 0 at its start to 1 at its end.
    """

    duration_s: Floats
    dynamic_w: Floats
    processes: Ints
    programs: Ints
    program_by_process: Ints
    is_transient: Bools
    reading: Ints
    process: Ints
    alive: Floats
    busy_cores: Floats | None
    age: Floats
    busy_gpus: Floats | None
    is_permanent: Bools

    @cached_property
    def program(self) -> Ints:
        """The program of each cell."""
        return self.program_by_process[self.process]

    @cached_property
    def host_load(self) -> Floats:
        """The regressor of each cell's power outside the GPUs: `busy_cores` if it is known, and otherwise `alive`.

        The constant power of a permanent process with GPU time is collinear with static power, and counts as static.
        """
        if self.busy_cores is not None:
            return self.busy_cores
        if self.busy_gpus is None:
            return self.alive
        return self.alive * ~(self.is_permanent & (self.sum_by_process(self.busy_gpus) > 0))[self.process]

    @cached_property
    def load(self) -> Floats:
        """The regressor of each cell's power: `host_load`, plus any `busy_gpus` in equivalent cores."""
        return self.host_load if self.busy_gpus is None else self.host_load + _CORES_PER_GPU * self.busy_gpus

    @cached_property
    def usable_w(self) -> Floats:
        """The dynamic power of each reading, clipped at zero."""
        return np.maximum(self.dynamic_w, 0)

    @cached_property
    def scale_w(self) -> float:
        """The mean absolute dynamic power. It is always positive."""
        return max(float(np.abs(self.dynamic_w).mean()), 1e-6)

    @cached_property
    def _cell_starts(self) -> Ints:
        """The index of each reading's first cell, followed by the number of cells."""
        return np.searchsorted(self.reading, np.arange(len(self.duration_s) + 1))

    def drop_idle_cells(self) -> tuple[Window, Bools]:
        """Drop the cells without load of non-transient processes. Return the new window and the mask of kept cells."""
        is_kept = (self.load > 0) | self.is_transient[self.process]
        if is_kept.all():
            return self, is_kept
        names = "reading", "process", "alive", "age", "busy_cores", "busy_gpus"
        columns = {name: values[is_kept] for name in names if (values := getattr(self, name)) is not None}
        return replace(self, **columns), is_kept

    def sum_by_reading(self, cell_values: Floats) -> Floats:
        """Sum the values of the cells of each reading."""
        sums, has_cells = np.zeros(len(self.duration_s)), np.diff(self._cell_starts) > 0
        sums[has_cells] = np.add.reduceat(cell_values, self._cell_starts[:-1][has_cells])
        return sums

    def repeat_by_cell(self, reading_values: Floats) -> Floats:
        """Return the value of each cell's reading. It is a faster `reading_values[self.reading]`."""
        return np.repeat(reading_values, np.diff(self._cell_starts))

    def build_reading_matrix(self, column: Ints, column_count: int, cell_values: Floats) -> sparse.csr_array:
        """Build the (readings, columns) matrix of `cell_values`. Cells with the same `column` are duplicate entries."""
        return sparse.csr_array((cell_values, column, self._cell_starts), (len(self.duration_s), column_count))

    def sum_by_process(self, cell_values: Floats) -> Floats:
        """Sum the values of the cells of each process."""
        return sum_by_group(self.process, cell_values, len(self.processes))

    def sum_by_program(self, cell_values: Floats) -> Floats:
        """Sum the values of the cells of each program."""
        return sum_by_group(self.program, cell_values, len(self.programs))

    def compute_energy_j(self, cell_w: Floats) -> Floats:
        """Compute the energy of each process in joules, from the power of each cell in watts."""
        return self.sum_by_process(cell_w * self.duration_s[self.reading])

    def normalize_weights(self, weights: Floats, fallback: Floats | None = None) -> Floats:
        """Scale the cells' weights to sum to 1 in each reading.

        A reading whose weights are all zero uses the normalized `fallback`, or zeros if that is None.
        """
        total = self.sum_by_reading(weights)[self.reading]
        default = np.zeros(len(weights)) if fallback is None else self.normalize_weights(fallback)
        return np.divide(weights, total, out=default, where=total > 0)

    def scale_to_readings(self, estimate_w: Floats) -> Floats:
        """Scale the cells' estimated power so that it sums to `usable_w` in each reading."""
        return self.normalize_weights(estimate_w, self.alive) * self.usable_w[self.reading]


def build_window(problem: Problem, readings: slice) -> Window:
    """Build the window of the slice `readings` of `problem.meter`. A lag or static power of None is treated as 0."""
    meter, lag_s = problem.meter, problem.lag_s or 0.0
    start_s, end_s = problem.processes.start_s + lag_s, problem.processes.end_s + lag_s
    candidates = np.flatnonzero((start_s < meter.end_s[readings.stop - 1]) & (end_s > meter.start_s[readings.start]))
    reading, interval, alive = _find_overlaps(problem, readings, start_s[candidates], end_s[candidates])
    order = np.argsort(reading.astype(np.min_scalar_type(readings.stop - readings.start)), kind="stable")  # radix sort
    reading, interval, alive = reading[order], interval[order], alive[order]
    has_cells = np.bincount(interval, minlength=len(candidates)) > 0
    processes, process, global_process = (
        candidates[has_cells],
        (np.cumsum(has_cells) - 1)[interval],
        candidates[interval],
    )
    programs, program_by_process = np.unique(problem.processes.program_index[processes], return_inverse=True)
    duration_s = meter.seconds[readings]
    midpoint_s = (meter.start_s[readings] + duration_s / 2)[reading]
    first, stop = meter.find_overlapping_readings(
        problem.processes.start_s[processes], problem.processes.end_s[processes]
    )
    return Window(
        duration_s=duration_s,
        dynamic_w=meter.watts[readings] - (problem.static_w or 0.0),
        processes=processes,
        programs=programs,
        program_by_process=program_by_process,
        is_transient=np.bincount(process, alive) < len(duration_s) - 1,
        is_permanent=(first == 0) & (stop == len(meter)),
        reading=reading,
        process=process,
        alive=alive,
        busy_cores=_resample_usage(problem, problem.cpu, readings, reading, global_process),
        busy_gpus=_resample_usage(problem, problem.gpu, readings, reading, global_process),
        age=np.clip((midpoint_s - start_s[global_process]) / (end_s[global_process] - start_s[global_process]), 0, 1),
    )


def _resample_usage(
    problem: Problem, usage: CpuTime | None, readings: slice, reading: Ints, global_process: Ints
) -> Floats | None:
    """Resample `usage` to the cells, which are given by their local reading and their process in the problem."""
    if usage is None:
        return None
    if not len(reading):
        return np.zeros(0)
    meter, lag_s = problem.meter, problem.lag_s or 0.0
    rows = usage.find_rows(meter.start_s[readings.start] - lag_s, meter.end_s[readings.stop - 1] - lag_s)
    row_reading, row, fraction = _find_overlaps(
        problem, readings, usage.start_s[rows] + lag_s, usage.end_s[rows] + lag_s
    )
    rate = usage.cpu_s[rows] / (usage.end_s[rows] - usage.start_s[rows])
    shape = readings.stop - readings.start, len(problem.processes)
    rates = sparse.csr_array((rate[row] * fraction, (row_reading, usage.process[rows][row])), shape)
    return rates[reading, global_process]


def _find_overlaps(problem: Problem, readings: slice, start_s: Floats, end_s: Floats) -> tuple[Ints, Ints, Floats]:
    """Find each overlap of an interval and a reading: the local reading, the interval, and the reading's fraction."""
    meter = problem.meter
    start, stop = np.clip(meter.find_overlapping_readings(start_s, end_s), readings.start, readings.stop)
    counts = stop - start
    interval = np.repeat(np.arange(len(counts)), counts)
    reading = np.arange(len(interval)) + (start - np.cumsum(counts) + counts)[interval]
    overlap_s = np.minimum(meter.end_s[reading], end_s[interval]) - np.maximum(
        meter.start_s[reading], start_s[interval]
    )
    return reading - readings.start, interval, overlap_s / meter.seconds[reading]


def partition_readings(costs: Floats) -> list[slice]:
    """Partition the readings into the fewest slices of equal total cost such that each costs at most about 1."""
    cumulative = np.cumsum(costs)
    slice_count = max(1, int(np.ceil(cumulative[-1] - 1e-9)))
    thresholds = cumulative[-1] * np.arange(1, slice_count) / slice_count
    edges = np.unique(np.r_[0, np.searchsorted(cumulative, thresholds), len(costs)])
    return [slice(int(start), int(stop)) for start, stop in pairwise(edges)]


def partition_for_regression(problem: Problem) -> list[slice]:
    """Partition the readings into windows that are small enough for a dense fit.

    At least as many processes start in each window as continue into it. Consecutive windows that have mostly the same
    processes are then joined.
    """
    start, stop = problem.find_reading_spans()
    start, stop, alive_counts = start[stop > start], stop[stop > start], problem.count_alive_processes()
    start_counts = np.bincount(start[start > 0], minlength=len(alive_counts))
    process_costs = start_counts / np.maximum(_WINDOW_PROCESSES, alive_counts)
    spans = partition_readings(process_costs + (alive_counts + 1) / (2 * _WINDOW_CELLS))
    return _join_spans(spans, np.sort(start), np.sort(stop), alive_counts)


def _join_spans(spans: list[slice], sorted_starts: Ints, sorted_stops: Ints, alive_counts: Ints) -> list[slice]:
    """Join consecutive `spans` to minimize the sum of the squares of their process counts, by dynamic programming."""
    edges = np.array([0, *(span.stop for span in spans)])
    started_counts, ended_counts = np.searchsorted(sorted_starts, edges), np.searchsorted(sorted_stops, edges, "right")
    cell_counts = np.r_[0, np.cumsum(alive_counts + 1)][edges]
    costs, previous = np.zeros(len(edges)), np.zeros(len(edges), int)
    for last in range(1, len(edges)):
        first = min(int(np.searchsorted(cell_counts, cell_counts[last] - _MAX_JOINED_SIZE * _WINDOW_CELLS)), last - 1)
        candidates = costs[first:last] + (started_counts[last] - ended_counts[first:last]) ** 2
        costs[last], previous[last] = candidates.min(), first + candidates.argmin()
    path = [len(spans)]
    while path[-1]:
        path.append(previous[path[-1]])
    return [slice(int(start), int(stop)) for start, stop in pairwise(edges[path[::-1]])]


def partition_for_calibration(problem: Problem, process_count: int, cell_count: int) -> list[slice]:
    """Partition the readings into windows with at most about `process_count` starts or `cell_count` cells.

    Where more than `process_count` processes are alive, their ends count as starts.
    """
    start, stop = problem.find_reading_spans()
    start, stop, alive_counts = start[stop > start], stop[stop > start], problem.count_alive_processes()
    start_counts = np.bincount(start[start > 0], minlength=len(alive_counts))
    end_counts = np.bincount(stop - 1, minlength=len(alive_counts))
    end_counts[-1] = 0
    event_counts = start_counts + np.where(alive_counts > process_count, end_counts, 0)
    costs = event_counts / process_count + (alive_counts + 1) / cell_count
    # A fit needs enough readings even where many processes start in each.
    max_costs = np.where(alive_counts > process_count, 1 / _MIN_CALIBRATION_READINGS, np.inf)
    return partition_readings(np.minimum(costs, max_costs))


def coarsen_problem(problem: Problem) -> tuple[Problem, int]:
    """Merge readings until a window can contain many complete process lifetimes.

    Returns:
        The problem with the merged readings, and the number of readings that were merged into one.

    Raises:
        ValueError: More than `MAX_ALIVE_PROCESSES` processes are alive in one merged reading.
    """
    cell_count = float((problem.count_alive_processes() + 1).sum())
    merge_factor = int(np.ceil(cell_count / (_WINDOW_CELLS * max(1, len(problem.processes) / _WINDOW_PROCESSES))))
    problem = replace(problem, meter=problem.meter.merge_readings(merge_factor)) if merge_factor > 1 else problem
    if (max_count := problem.count_alive_processes().max()) > MAX_ALIVE_PROCESSES:
        raise ValueError(
            f"{max_count:,} processes are alive within one reading, and the limit is {MAX_ALIVE_PROCESSES:,}. "
            "List jobs or containers instead of their processes"
        )
    return problem, merge_factor
