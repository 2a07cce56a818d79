"""Derives a complete `Solution` from a plan's decisions."""

import numpy as np

from optim.site.problem import Problem, Solution
from simcore.arrays import Floats

_RELATIVE_TOLERANCE = 1e-6


def compute_power_scale_w(problem: Problem) -> float:
    """Return the order of magnitude of the site's power, which is the model's unit."""
    flexible_w = problem.arrived_j[:, -1].sum() / problem.step_s.sum() + problem.min_budget_w.sum(axis=0).max()
    return float(max(problem.load_w.max() + flexible_w, problem.solar_w.max(), problem.battery.power_w)) or 1.0


def build_solution(
    problem: Problem, battery_w: Floats, solar_w: Floats, budget_w: Floats, marginal_price_per_j: Floats
) -> Solution:
    """Return the solution with these decisions. Violations within the solver's tolerance are reported as zero."""
    tolerance_w = _RELATIVE_TOLERANCE * compute_power_scale_w(problem)
    efficiency, controlled_w = problem.battery.one_way_efficiency, battery_w + budget_w.sum(axis=0)
    grid_w = problem.load_w + controlled_w - solar_w
    stored_j = problem.stored_j + (np.minimum(battery_w * efficiency, battery_w / efficiency) * problem.step_s).cumsum()
    months = problem.ends_month.cumsum() - problem.ends_month
    peaks_w = problem.peak_so_far_w.copy()
    np.maximum.at(peaks_w, months, np.maximum(grid_w, 0) + problem.peak_margin_w)
    excess_w = problem.upper_load_w + controlled_w - np.minimum(solar_w, problem.lower_solar_w) - problem.cap_w
    late_j = problem.due_j - ((budget_w - problem.min_budget_w) * problem.step_s).cumsum(axis=1)
    shortfall_j = problem.reserve_j - stored_j
    return Solution(
        battery_w=battery_w,
        solar_w=solar_w,
        solar_limit_w=np.where(solar_w < problem.solar_w - tolerance_w, solar_w, np.inf),
        grid_w=grid_w,
        stored_j=stored_j,
        budget_w=budget_w,
        peak_w=peaks_w[months],
        excess_w=np.where(excess_w > tolerance_w, excess_w, 0.0),
        late_j=np.where(late_j > tolerance_w * 3600, late_j, 0.0),
        shortfall_j=np.where(shortfall_j > tolerance_w * 3600, shortfall_j, 0.0),
        marginal_price_per_j=marginal_price_per_j,
    )
