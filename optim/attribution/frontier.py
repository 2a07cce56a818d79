"""The Frontier policy: among the allocations with minimal total variation, one that is close to the regression's."""

import numpy as np

from optim import solver
from optim.attribution.checker import check
from optim.attribution.model import VARIABLES_PER_SLOT, FrontierModel
from optim.attribution.problem import Problem
from optim.attribution.segments import build_segments, rebuild_allocation
from optim.attribution.windows import Window, partition_readings
from optim.result import Result, SolverOutput, solve_with_fallback
from simcore.arrays import Floats


def solve_window(window: Window, estimate_w: Floats, time_limit_s: float = 60.0, seed: int = 0) -> Result[Floats]:
    """Solve the Frontier LP of one window.

    Args:
        window: The readings and processes.
        estimate_w: The regression's power for each cell, in watts. Scaled to the readings, it is the target that
            breaks ties, and the fallback if the solver fails.
        time_limit_s: The solver's timeout, in seconds.
        seed: The solver's seed.

    Returns:
        The power of each cell in watts, with its total variation as the objective.
    """
    target_w = window.scale_to_readings(estimate_w)
    segments = build_segments(window)

    def solve_model(_warm_start: Floats | None) -> SolverOutput[Floats]:
        if not len(target_w):
            return SolverOutput(target_w, 0.0)
        if skip_reason := solver.get_skip_reason(VARIABLES_PER_SLOT * len(segments.segment), time_limit_s):
            return SolverOutput(None, termination_reason=skip_reason)
        model = FrontierModel(segments, target_w[segments.first_cell], target_w[segments.last_cell])
        solution, _, termination_reason = model.solve_lp(time_limit_s, seed)
        if solution is None or termination_reason:
            return SolverOutput(None, termination_reason=termination_reason)
        return SolverOutput(
            rebuild_allocation(window, segments, solution.start_w, solution.end_w, target_w), solution.objective_w
        )

    return solve_with_fallback("regression", lambda: target_w, solve_model, lambda cell_w: check(window, cell_w), seed)


def partition_for_lp(problem: Problem) -> list[slice]:
    """Partition the readings into the fewest windows whose LPs stay within `solver.MAX_VARIABLES`."""
    alive_counts = problem.count_alive_processes()
    is_segment_start = np.isin(np.arange(len(alive_counts)), np.concatenate(problem.find_reading_spans()))
    capacity = solver.MAX_VARIABLES - 4 * VARIABLES_PER_SLOT * int(alive_counts.max())
    return partition_readings(VARIABLES_PER_SLOT * alive_counts * is_segment_start / capacity)
