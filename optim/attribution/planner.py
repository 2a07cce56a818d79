"""The entry points, which calibrate the meter and run an attribution method over the windows of the trace."""

import time
from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Literal, NamedTuple, get_args

import numpy as np
from scipy import sparse
from threadpoolctl import threadpool_limits

from joulery_values.arguments import convert_arguments
from joulery_values.display import format_record
from optim.attribution import bayes, heuristic
from optim.attribution.accumulator import Energies, EnergyAccumulator
from optim.attribution.calibration import StaticPower, estimate_lag_s, estimate_static_power
from optim.attribution.checker import check
from optim.attribution.problem import Meter, Problem, Processes
from optim.attribution.windows import Window, build_window, coarsen_problem, partition_for_regression
from optim.formulation import Formulation
from optim.result import Result
from simcore.arrays import Floats

if TYPE_CHECKING:
    import pandas as pd


Method = Literal["bayes", "frontier", "regression", "cpu-share", "equal-share", "catalogue"]
_SPLIT_FUNCTIONS = {
    "frontier": heuristic.split_by_regression,  # the LP's target
    "regression": heuristic.split_by_regression,
    "cpu-share": heuristic.split_by_cpu_time,
    "equal-share": heuristic.split_equally,
}


class Balance(NamedTuple):
    """The energy balance, measured_j = static_j + attributed_j + unattributed_j. The field names are summary keys.

    Attributes:
        measured_j: The energy of all readings.
        static_j: Static power times the metered time, minus `clipped_j`.
        attributed_j: The energy of all processes.
        unattributed_j: The remainder, which was drawn while no process was alive or which the method did not explain.
        clipped_j: The energy by which readings were below static power.
        gap_s: The total duration of the gaps between readings.
    """

    measured_j: float
    static_j: float
    attributed_j: float
    unattributed_j: float
    clipped_j: float
    gap_s: float


@dataclass(frozen=True)
class Attribution:
    """The result of `attribute`.

    Attributes:
        method: The method that was used.
        meter: The readings, after any merging.
        static: The given or estimated static power.
        lag_s: The given or estimated delay of the meter, in seconds.
        processes: The energy of each process.
        programs: The energy of each program, in the order of `Processes.programs`.
        program_w: The (readings, programs) matrix of attributed power, in watts.
        merge_factor: The number of readings that were merged into one. Above 1, the result is an approximation.
        window_count: The number of windows that were fitted in sequence. Above 1, the result is an approximation.
        lp_results: The result of each LP of the method "frontier". It is empty for the other methods.
        uncatalogued: The metered programs for which the method "catalogue" has no power.
        lifetimes: The processes of the problem.
        process_w: For a solution of `build_model`, the (readings, processes) matrix of power, in watts. Else None.
    """

    method: Method
    meter: Meter
    static: StaticPower
    lag_s: float
    processes: Energies
    programs: Energies
    program_w: sparse.csr_array
    merge_factor: int
    window_count: int
    lp_results: list[Result[Floats]]
    uncatalogued: list[str]
    lifetimes: Processes
    process_w: sparse.csr_array | None = None

    __repr__ = format_record

    @property
    def balance(self) -> Balance:
        """The energy balance of the whole trace."""
        meter = self.meter
        measured_j = float(meter.watts @ meter.seconds)
        static_j = float(np.minimum(meter.watts, self.static.watts) @ meter.seconds)
        clipped_j = float(np.maximum(self.static.watts - meter.watts, 0) @ meter.seconds)
        attributed_j = float(self.processes.energy_j.sum())
        gap_s = float((meter.start_s[1:] - meter.end_s[:-1]).sum())
        return Balance(measured_j, static_j, attributed_j, measured_j - static_j - attributed_j, clipped_j, gap_s)

    def to_frame(self, by: Literal["process", "program", "reading"] = "process") -> pd.DataFrame:
        """Return the attribution as a data frame.

        Args:
            by: What a row is. A process has its program, its times, its energy with the 90% interval, and its mean
                `watts`. A program has the same measures. A reading has the watts of each program, in a column each.

        Returns:
            A frame with the pandas index of the processes or of the readings, if they had one. Otherwise processes are
            numbered, and readings are indexed by their start. Times that were given as dates are dates.

        Raises:
            ValueError: `by` is unknown.
        """
        import pandas as pd

        meter, lifetimes = self.meter, self.lifetimes
        if by == "reading":
            [(name, starts)] = meter.restore_times(start_s=meter.start_s).items()
            index = pd.Index(starts, name=name) if meter.index is None else meter.index
            return pd.DataFrame(self.program_w.toarray(), index, pd.Index(lifetimes.programs, name="program"))
        if by not in ("process", "program"):
            raise ValueError(f"by must be 'process', 'program' or 'reading', but is {by!r}")
        energies = self.processes if by == "process" else self.programs
        measures = {name: getattr(energies, name) for name in ("energy_j", "low_j", "high_j", "metered_s", "watts")}
        if by == "program":
            return pd.DataFrame(measures, pd.Index(lifetimes.programs, name="program"))
        times = lifetimes.restore_times(start_s=lifetimes.start_s, end_s=lifetimes.end_s)
        return pd.DataFrame({"program": lifetimes.program, **times, **measures}, lifetimes.index)


@convert_arguments
def attribute(
    problem: Problem,
    method: Method = "bayes",
    catalogue: Mapping[str, float] | None = None,
    time_limit_s: float = 60.0,
    seed: int = 0,
    progress: Callable[[str, float, float], None] = lambda description, completed, total: None,
) -> Attribution:
    """Attribute the meter's energy above static power to the processes.

    Args:
        problem: The readings, the processes and any CPU time. A missing lag or static power is estimated.
        method: The attribution method. With every method, the intervals come from the fit of "bayes".
        catalogue: For the method "catalogue", the power of one process in watts, by program. If it is None, it is
            estimated from the readings in which one program runs alone.
        time_limit_s: For the method "frontier", the timeout of each LP, in seconds.
        seed: For the method "frontier", the solver's seed.
        progress: Called with a description, the completed count and the total count.

    Returns:
        The energy of each process and program, with 90% intervals.

    Raises:
        ValueError: `method` is unknown, it is "cpu-share" and `problem.cpu` is None, or more than
            `windows.MAX_ALIVE_PROCESSES` processes are alive in one reading.
    """
    if method not in get_args(Method):
        raise ValueError(f"there is no method {method!r}; set method to one of {', '.join(get_args(Method))}")
    if method == "cpu-share" and problem.cpu is None:
        raise ValueError("method 'cpu-share' needs CPU time, but problem.cpu is None")
    with threadpool_limits(1, "blas"):  # on small matrices and shared cores, busy-waiting threads take 10 times as long
        return _run_method(problem, method, catalogue, time_limit_s, seed, progress)


@convert_arguments
def solve(problem: Problem, time_limit_s: float = 60.0, seed: int = 0) -> Result[Attribution]:
    """Run the method "frontier", and return it as an optimization result.

    Args:
        problem: The readings, the processes and any CPU time.
        time_limit_s: The timeout of each LP, in seconds.
        seed: The solver's seed.

    Returns:
        The attribution, with the sums of its LPs' objectives and bounds in watts, and the first fallback reason.

    Raises:
        ValueError: More than `windows.MAX_ALIVE_PROCESSES` processes are alive in one reading.
    """
    start_s = time.perf_counter()
    attribution = attribute(problem, "frontier", time_limit_s=time_limit_s, seed=seed)
    bounds = [result.bound for result in attribution.lp_results if result.bound is not None]
    worst = max(attribution.lp_results, key=lambda result: result.fallback is not None)
    objective, bound = sum(result.objective for result in attribution.lp_results), sum(bounds) if bounds else None
    return Result(attribution, objective, bound, worst.method, worst.fallback, seed, time.perf_counter() - start_s)


def build_model(problem: Problem) -> Formulation[Attribution]:
    """Build the Frontier LP of the whole trace, for the caller to change and solve.

    The LP has the optimal value of `solve`, but does not break ties between optima toward the regression.

    Args:
        problem: The readings, the processes and any CPU time. A missing lag or static power is estimated.

    Returns:
        The formulation. Its objective is the total variation of the processes' power, in watts. Its solutions have
        `process_w`, and their intervals come from the fit of "bayes", which ignores the caller's constraints.

    Raises:
        ValueError: No process is alive in any reading, or the model would have more than 200,000 variables.
    """
    from optim.attribution import open_model
    from optim.solver import MAX_VARIABLES

    cell_count = int(problem.count_alive_processes().sum())
    if not 0 < open_model.VARIABLES_PER_CELL * cell_count <= MAX_VARIABLES:
        raise ValueError(
            f"the problem has {cell_count:,} pairs of a reading and a process that is alive in it, but the model needs "
            f"1 to {MAX_VARIABLES // open_model.VARIABLES_PER_CELL:,}"
        )
    with threadpool_limits(1, "blas"):
        problem, merge_factor = coarsen_problem(problem)
        problem, static = _calibrate_problem(problem)
        ranges, spans, fit = EnergyAccumulator(problem, static), partition_for_regression(problem), None
        estimates_w = []
        for span in spans:
            span_window = build_window(problem, span)
            active_window, is_active = span_window.drop_idle_cells()
            if is_active.any():
                fit = bayes.fit_window(active_window, previous=fit)
                ranges.add_ranges(fit)
            estimates_w.append(heuristic.split_by_regression(span_window) if len(is_active) else np.empty(0))
    window = build_window(problem, slice(0, len(problem.meter)))
    model, cells = open_model.build_published_lp(window), (window.reading, window.processes[window.process])

    def build_solution(method: Method, cell_w: Floats) -> Attribution:
        accumulator = deepcopy(ranges, {id(problem): problem})
        accumulator.add_energy(window, cell_w)
        process_w = sparse.csr_array((cell_w, cells), (len(problem.meter), len(problem.processes)))
        return replace(_build_attribution(method, accumulator, merge_factor, len(spans)), process_w=process_w)

    def get_cell_w(solution: Attribution) -> Floats:
        assert solution.process_w is not None
        return np.asarray(solution.process_w[cells], float)

    return Formulation(
        model,
        read_solution=lambda: build_solution("frontier", open_model.read_power(model)),
        assign_solution=lambda solution: open_model.assign_power(model, get_cell_w(solution)),
        check=lambda solution: check(window, get_cell_w(solution)),
        heuristic_name="regression",
        heuristic=lambda: build_solution("regression", window.scale_to_readings(np.concatenate(estimates_w))),
    )


def _run_method(
    problem: Problem,
    method: Method,
    catalogue: Mapping[str, float] | None,
    time_limit_s: float,
    seed: int,
    progress: Callable[[str, float, float], None],
) -> Attribution:
    problem, merge_factor = coarsen_problem(problem)
    problem, static = _calibrate_problem(problem)
    spans, accumulator = partition_for_regression(problem), EnergyAccumulator(problem, static)
    catalogue_w = _resolve_catalogue_w(problem, spans, catalogue) if method == "catalogue" else np.empty(0)
    split_window = (
        partial(heuristic.split_by_catalogue, catalogue_w) if method == "catalogue" else _SPLIT_FUNCTIONS.get(method)
    )
    estimates_w, lp_results, fit = [], [], None
    for window in _iter_windows(problem, spans, partial(progress, "Attributing")):
        (active_window, is_active), cell_w = window.drop_idle_cells(), np.zeros(len(window.reading))
        if is_active.any():
            fit = bayes.fit_window(active_window, previous=fit)
            accumulator.add_ranges(fit)
            cell_w[is_active] = fit.attributed_w
        if split_window and len(cell_w):
            cell_w = split_window(window)
        if method == "frontier":
            estimates_w.append(cell_w)
        else:
            accumulator.add_energy(window, cell_w)
    if method == "frontier":
        lp_results = _solve_lps(
            accumulator, np.concatenate(estimates_w), time_limit_s, seed, partial(progress, "Solving the LP")
        )
    programs = problem.processes.programs
    missing = [index for index in np.flatnonzero(np.isnan(catalogue_w)) if accumulator.programs.metered_s[index]]
    attribution = _build_attribution(method, accumulator, merge_factor, len(spans))
    return replace(attribution, lp_results=lp_results, uncatalogued=[programs[index] for index in missing])


def _build_attribution(
    method: Method, accumulator: EnergyAccumulator, merge_factor: int, window_count: int
) -> Attribution:
    accumulator.finalize_ranges()
    return Attribution(
        method=method,
        meter=accumulator.problem.meter,
        static=accumulator.static,
        lag_s=accumulator.problem.lag_s or 0.0,
        processes=accumulator.processes,
        programs=accumulator.programs,
        program_w=sparse.vstack(accumulator.program_w, format="csr"),
        merge_factor=merge_factor,
        window_count=window_count,
        lp_results=[],
        lifetimes=accumulator.problem.processes,
        uncatalogued=[],
    )


def _calibrate_problem(problem: Problem) -> tuple[Problem, StaticPower]:
    """Estimate `lag_s` and `static_w` where they are None."""
    if problem.lag_s is None:
        problem = replace(problem, lag_s=estimate_lag_s(problem))
    static = estimate_static_power(problem) if problem.static_w is None else StaticPower(problem.static_w, 0.0, "given")
    return replace(problem, static_w=static.watts), static


def _iter_windows(problem: Problem, spans: list[slice], progress: Callable[[float, float], None]) -> Iterator[Window]:
    for completed, span in enumerate(spans):
        progress(completed, len(spans))
        yield build_window(problem, span)
    progress(1, 1)


def _resolve_catalogue_w(problem: Problem, spans: list[slice], catalogue: Mapping[str, float] | None) -> Floats:
    programs = problem.processes.programs
    if catalogue is None:
        return heuristic.estimate_catalogue_w((build_window(problem, span) for span in spans), len(programs))
    return np.array([catalogue.get(program, np.nan) for program in programs], float)


def _solve_lps(
    accumulator: EnergyAccumulator,
    estimate_w: Floats,
    time_limit_s: float,
    seed: int,
    progress: Callable[[float, float], None],
) -> list[Result[Floats]]:
    """Solve the Frontier LP of each window, and add the solutions to `accumulator`.

    The LP's windows differ from the regression's, but both partitions list the cells in the order of `estimate_w`.
    """
    from optim.attribution import frontier

    results = []
    for window in _iter_windows(accumulator.problem, frontier.partition_for_lp(accumulator.problem), progress):
        window_estimate_w, estimate_w = np.split(estimate_w, [len(window.reading)])
        results.append(frontier.solve_window(window, window_estimate_w, time_limit_s, seed))
        accumulator.add_energy(window, results[-1].solution)
    return results
