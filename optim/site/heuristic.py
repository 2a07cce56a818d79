"""A greedy plan that ignores prices. It is the fallback if the solver fails."""

import numpy as np

from optim.site.problem import Problem, Solution
from optim.site.solution import build_solution


def plan_greedily(problem: Problem) -> Solution:
    """Serve flexible energy as early as the cap allows, and use the battery only for the cap and the reserve.

    The battery charges up to the highest later reserve, or fully if the inflexible load exceeds the cap later.
    """
    battery, efficiency = problem.battery, problem.battery.one_way_efficiency
    budget_w, battery_w = problem.min_budget_w.copy(), np.zeros(len(problem.step_s))
    base_w = problem.load_w + budget_w.sum(axis=0)
    headroom_w = problem.cap_w - problem.upper_load_w - budget_w.sum(axis=0) + problem.lower_solar_w
    required_j = np.where(headroom_w < 0, battery.capacity_j, np.minimum(problem.reserve_j, battery.capacity_j))
    target_j = np.maximum.accumulate(required_j[::-1])[::-1]
    stored_j, served_j = problem.stored_j, np.zeros(len(budget_w))
    for step, step_s in enumerate(problem.step_s):
        if headroom_w[step] < 0:
            available_w = max(stored_j - battery.min_j, 0) * efficiency / step_s
            battery_w[step] = -min(
                -headroom_w[step], battery.power_w, available_w, base_w[step] + problem.export_limit_w
            )
            stored_j += battery_w[step] * step_s / efficiency
            continue
        battery_w[step] = min(
            headroom_w[step], battery.power_w, max(target_j[step] - stored_j, 0) / efficiency / step_s
        )
        stored_j += battery_w[step] * step_s * efficiency
        free_w = headroom_w[step] - battery_w[step]
        for index in range(len(budget_w)):
            waiting_w = max(problem.arrived_j[index, step] - served_j[index], 0) / step_s
            served_w = min(free_w, waiting_w, problem.max_budget_w[index, step] - budget_w[index, step])
            budget_w[index, step] += served_w
            served_j[index] += served_w * step_s
            free_w -= served_w
    solar_w = np.clip(problem.load_w + budget_w.sum(axis=0) + battery_w + problem.export_limit_w, 0, problem.solar_w)
    price_per_j = problem.price_per_j + problem.carbon_price_per_kg * problem.carbon_kg_per_j
    return build_solution(problem, battery_w, solar_w, budget_w, price_per_j)
