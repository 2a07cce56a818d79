"""Verifies a site's plan and computes its cost. It shares no code with the model or the heuristic."""

import numpy as np

from optim.result import ViolationError
from optim.site.problem import Problem, Solution

_RELATIVE_TOLERANCE = 1e-5


def check(problem: Problem, solution: Solution) -> float:
    """Return the cost of `solution`, with the demand charge above `peak_so_far_w` and less the terminal value.

    Raises:
        ViolationError: If a hard constraint is violated, or the violation of a soft constraint is understated.
    """
    battery, step_s, solar_w, grid_w = problem.battery, problem.step_s, solution.solar_w, solution.grid_w
    charge_w, discharge_w = np.maximum(solution.battery_w, 0), np.maximum(-solution.battery_w, 0)
    controlled_w = solution.battery_w + solution.budget_w.sum(axis=0)
    magnitude_w = (problem.load_w + solution.budget_w.sum(axis=0) + problem.solar_w).max() + battery.power_w
    tolerance_w = _RELATIVE_TOLERANCE * magnitude_w + 1e-5
    tolerance_j = tolerance_w * max(step_s.max(), 3600)
    efficiency = battery.efficiency**0.5
    stored_j = problem.stored_j + ((charge_w * efficiency - discharge_w / efficiency) * step_s).cumsum()
    upper_grid_w = problem.upper_load_w + controlled_w - np.minimum(problem.lower_solar_w, solar_w)
    power_errors_w = {
        "the power balance": abs(problem.load_w + controlled_w - solar_w - grid_w),
        "the range of solar_w": np.maximum(-solar_w, solar_w - problem.solar_w),
        "export_limit_w": -grid_w - problem.export_limit_w,
        "the battery's power_w": charge_w + discharge_w - battery.power_w,
        "cap_w plus excess_w": upper_grid_w - solution.excess_w - problem.cap_w,
    }
    energy_errors_j = {
        "the battery's energy balance": abs(stored_j - solution.stored_j),
        "the range of stored_j": np.maximum(battery.min_j - stored_j, stored_j - battery.capacity_j),
        "reserve_j less shortfall_j": problem.reserve_j - solution.shortfall_j - stored_j,
    }
    for index, (load, budget_w) in enumerate(zip(problem.flexible, solution.budget_w, strict=True)):
        served_j = ((budget_w - load.min_w) * step_s).cumsum()
        power_errors_w[f"the range of budget {index}"] = np.maximum(load.min_w - budget_w, budget_w - load.max_w)
        energy_errors_j[f"the arrivals of load {index}"] = served_j - load.arrival_j.cumsum() - load.backlog_j.sum()
        energy_errors_j[f"the deadlines of load {index}"] = problem.due_j[index] - solution.late_j[index] - served_j
    for errors, tolerance, unit in ((power_errors_w, tolerance_w, "W"), (energy_errors_j, tolerance_j, "J")):
        for name, error in errors.items():
            if not error.max() <= tolerance:
                raise ViolationError(f"step {error.argmax()} violates {name} by {error.max():g} {unit}")

    import_w, export_w = np.maximum(grid_w, 0), np.maximum(-grid_w, 0)
    cost_per_s = import_w * (problem.price_per_j + problem.carbon_price_per_kg * problem.carbon_kg_per_j)
    cost_per_s += discharge_w * battery.wear_price_per_j - export_w * problem.export_price_per_j
    last_steps = np.flatnonzero(problem.ends_month)
    peaks_w = np.maximum.reduceat(import_w + problem.peak_margin_w, np.append(0, last_steps[:-1] + 1))
    demand_cost = np.maximum(peaks_w - problem.peak_so_far_w, 0) @ problem.demand_charge_per_w[last_steps]
    return float(cost_per_s @ step_s + demand_cost - problem.terminal_price_per_j * stored_j[-1])
