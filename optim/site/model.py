"""The Pyomo model of one horizon, and the values of its parameters.

Every number of a problem is a mutable parameter, so one model serves all problems of the same `Structure`. Power is in
multiples of the site's scale, time in hours, and energy in their product. Step t has the length h[t].

The variables `is_charging` and `is_importing` are relaxed to [0, 1]. The planner makes them binary only in the steps
where the LP would flow both ways, which pays at a negative price, or at an export price above the import price.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyomo.environ as pyo

from joulery_values.units import HOUR_S
from optim.site.problem import Problem
from simcore.arrays import Floats

SOFT_CONSTRAINTS = ("excess", "late", "shortfall")  # in order of precedence
_MAX_COST = 1000.0  # the largest objective coefficient after scaling
_DISCHARGE_TIE_BREAK = 1e-5  # after scaling; it stops a lossless battery from cycling at a flat price


class Structure(NamedTuple):
    """What determines the variables and constraints of a model."""

    step_count: int
    flexible_count: int
    has_battery: bool
    has_export: bool
    has_cap: bool
    has_demand_charge: bool
    has_reserve: bool

    @classmethod
    def from_problem(cls, problem: Problem) -> Structure:
        """Return the structure of `problem`."""
        has_battery = problem.battery.power_w > 0 and problem.battery.capacity_j > 0
        return cls(
            len(problem.step_s),
            len(problem.flexible),
            has_battery,
            problem.export_limit_w > 0,
            bool(problem.cap_w.min() < math.inf),
            bool(problem.demand_charge_per_w.any()),
            has_battery and bool(problem.reserve_j.any()),
        )


def build_parametric_model(structure: Structure) -> Any:
    """Return the model for problems of this structure. `compute_parameters` gives the values of its parameters."""
    model = pyo.ConcreteModel(name="site")
    model.steps = pyo.RangeSet(0, structure.step_count - 1)
    model.loads = pyo.RangeSet(0, structure.flexible_count - 1)
    _add_parameters(model, ["hours"], model.steps)
    for is_present, add_block in (
        (True, _add_supply),
        (structure.has_export, _add_export),
        (structure.has_battery, _add_battery),
        (structure.has_reserve, _add_reserve),
        (structure.flexible_count, _add_flexible_loads),
        (structure.has_cap, _add_cap),
        (structure.has_demand_charge, _add_demand_charge),
        (True, _add_balance),
        (True, _add_objective),
    ):
        if is_present:
            add_block(model)
    return model


def _add_parameters(model: Any, names: list[str], *index_sets: Any) -> None:
    for name in names:
        model.add_component(name, pyo.Param(*index_sets, mutable=True, initialize=1.0, within=pyo.Any))


def _add_bounded_variable(model: Any, name: str, *index_sets: Any) -> None:
    """Add a variable between the new parameters `{name}_min`, which is 0 unless it is set, and `{name}_max`."""
    _add_parameters(model, [f"{name}_min", f"{name}_max"], *index_sets)
    lower, upper = model.component(f"{name}_min"), model.component(f"{name}_max")
    model.add_component(name, pyo.Var(*index_sets, bounds=lambda _, *index: (lower[index], upper[index])))


def _add_rows(model: Any, name: str, build_row: Callable[[int], Any]) -> None:
    model.add_component(name, pyo.Constraint(model.steps, rule=lambda _, t: build_row(t)))


def _add_violation(model: Any, name: str, *index_sets: Any) -> None:
    """Add a slack variable, and its total over time, which the planner bounds or minimizes.

    {name}_total = sum of h[t] slack[t] <= {name}_limit
    """
    _add_parameters(model, [f"{name}_limit", f"{name}_weight"])
    slack, total = pyo.Var(*index_sets, bounds=(0, None)), pyo.Var(bounds=(0, model.component(f"{name}_limit")))
    model.add_component(name, slack)
    model.add_component(f"{name}_total", total)
    terms = (model.hours[index if len(index_sets) == 1 else index[-1]] * slack[index] for index in slack)
    model.add_component(f"{name}_sum", pyo.Constraint(expr=sum(terms) - total <= 0))


def _add_supply(model: Any) -> None:
    """imported[t] >= 0;  0 <= solar[t] <= available[t], and the rest is curtailed."""
    model.imported = pyo.Var(model.steps, bounds=(0, None))
    _add_bounded_variable(model, "solar", model.steps)


def _add_export(model: Any) -> None:
    """imported[t] <= max_import[t] is_importing[t];  exported[t] <= max_export[t] (1 - is_importing[t])."""
    m = model
    _add_parameters(m, ["max_import", "max_export"], m.steps)
    _add_bounded_variable(m, "is_importing", m.steps)
    m.exported = pyo.Var(m.steps, bounds=(0, None))
    _add_rows(m, "import_mode", lambda t: m.imported[t] - m.max_import[t] * m.is_importing[t] <= 0)
    _add_rows(m, "export_mode", lambda t: m.exported[t] + m.max_export[t] * m.is_importing[t] <= m.max_export[t])


def _add_battery(model: Any) -> None:
    """With the one-way efficiency e and the power limit P:

    stored[t] = stored[t-1] + e h[t] charge[t] - h[t] discharge[t] / e,   min <= stored[t] <= capacity
    charge[t] <= P is_charging[t],   discharge[t] <= P (1 - is_charging[t])
    min <= stored[t] - e h[t] charge[t],   stored[t] + h[t] discharge[t] / e <= capacity

    The last line holds for any step that flows one way. It stops the LP from dissipating energy in a full battery.
    """
    m = model
    _add_parameters(m, ["battery_power"])
    _add_parameters(m, ["gain", "drain", "inflow"], m.steps)
    _add_bounded_variable(m, "stored", m.steps)
    _add_bounded_variable(m, "is_charging", m.steps)
    m.charge, m.discharge = pyo.Var(m.steps, bounds=(0, None)), pyo.Var(m.steps, bounds=(0, None))

    def build_storage_row(t: int) -> Any:
        change = m.gain[t] * m.charge[t] - m.drain[t] * m.discharge[t]
        return m.stored[t] - (m.stored[t - 1] if t else 0) - change == m.inflow[t]  # inflow[0] is the initial energy

    _add_rows(m, "storage", build_storage_row)
    _add_rows(m, "charge_mode", lambda t: m.charge[t] - m.battery_power * m.is_charging[t] <= 0)
    _add_rows(m, "discharge_mode", lambda t: m.discharge[t] + m.battery_power * m.is_charging[t] <= m.battery_power)
    _add_rows(m, "charge_cut", lambda t: m.stored[t] + m.drain[t] * m.discharge[t] <= m.stored_max[t])
    _add_rows(m, "discharge_cut", lambda t: m.stored[t] - m.gain[t] * m.charge[t] >= m.stored_min[t])


def _add_reserve(model: Any) -> None:
    """stored[t] + shortfall[t] >= reserve[t]."""
    _add_parameters(model, ["reserve"], model.steps)
    _add_violation(model, "shortfall", model.steps)
    _add_rows(model, "reserve_floor", lambda t: model.stored[t] + model.shortfall[t] >= model.reserve[t])


def _add_flexible_loads(model: Any) -> None:
    """For each load w, where flexible[w,t] is its power above the minimum:

    served[w,t] = served[w,t-1] + h[t] flexible[w,t] <= arrived[w,t],   served[w,t] + late[w,t] >= due[w,t]
    """
    m, index_sets = model, (model.loads, model.steps)
    _add_parameters(m, ["due"], *index_sets)
    _add_bounded_variable(m, "flexible", *index_sets)
    _add_bounded_variable(m, "served", *index_sets)
    _add_violation(m, "late", *index_sets)
    m.service = pyo.Constraint(
        *index_sets,
        rule=lambda _, w, t: m.served[w, t] - (m.served[w, t - 1] if t else 0) - m.hours[t] * m.flexible[w, t] == 0,
    )
    m.deadline = pyo.Constraint(*index_sets, rule=lambda _, w, t: m.served[w, t] + m.late[w, t] >= m.due[w, t])


def build_grid_power(model: Any, t: int) -> Any:
    """Return the expression of the meter's power in step `t`, which is negative when exporting."""
    return model.imported[t] - model.exported[t] if hasattr(model, "exported") else model.imported[t]


def _add_cap(model: Any) -> None:
    """The cap holds at the upper load, both with the planned solar and with its lower forecast:

    grid[t] - excess[t] <= headroom[t] = cap[t] - (upper_load[t] - load[t])
    grid[t] + solar[t] - excess[t] <= headroom[t] + lower_solar[t]
    """
    m = model
    _add_parameters(m, ["headroom", "lower_solar"], m.steps)
    _add_violation(m, "excess", m.steps)
    _add_rows(m, "cap", lambda t: build_grid_power(m, t) - m.excess[t] <= m.headroom[t])
    _add_rows(
        m, "solar_cap", lambda t: build_grid_power(m, t) + m.solar[t] - m.excess[t] <= m.headroom[t] + m.lower_solar[t]
    )


def _add_demand_charge(model: Any) -> None:
    """peak[t] >= imported[t] + margin[t];  peak[t] >= the peak so far;  peak[t] = peak[t+1] within a month.

    A peak for each step, and not for each month, keeps the structure constant as a month's end crosses the horizon.
    """
    m, last_step = model, model.steps.last()
    _add_parameters(m, ["margin", "month_gap"], m.steps)  # month_gap is infinite at a month's last step, else 0
    _add_bounded_variable(m, "peak", m.steps)
    _add_rows(m, "peak_floor", lambda t: m.peak[t] - m.imported[t] >= m.margin[t])
    _add_rows(
        m,
        "same_month",
        lambda t: (
            (-m.month_gap[t], m.peak[t] - m.peak[t + 1], m.month_gap[t]) if t < last_step else pyo.Constraint.Skip
        ),
    )


def _add_balance(model: Any) -> None:
    """grid[t] + solar[t] + discharge[t] - charge[t] - sum of flexible[w,t] = the inflexible load in step t."""
    m, has_battery = model, hasattr(model, "charge")
    _add_parameters(m, ["inflexible"], m.steps)

    def build_balance_row(t: int) -> Any:
        supply = build_grid_power(m, t) + m.solar[t] + (m.discharge[t] - m.charge[t] if has_battery else 0)
        return supply - sum(m.flexible[w, t] for w in m.loads) == m.inflexible[t]

    _add_rows(m, "balance", build_balance_row)


def _add_objective(model: Any) -> None:
    """Minimize the sum over t of

    h[t] ((price[t] + carbon_price carbon[t]) imported[t] - export_price[t] exported[t] + wear discharge[t])

    plus demand_charge peak[t] at each month's last step, less terminal_price stored[t] at the last step. The weights of
    the soft constraints are zero, except while the planner minimizes one of them.
    """
    terms: list[Any] = []
    for name in ("imported", "exported", "discharge", "peak", "stored"):
        if hasattr(model, name):
            _add_parameters(model, [f"{name}_cost"], model.steps)
            costs, variable = model.component(f"{name}_cost"), model.component(name)
            terms.extend(costs[t] * variable[t] for t in model.steps)
    for name in SOFT_CONSTRAINTS:
        if hasattr(model, name):
            terms.append(model.component(f"{name}_weight") * model.component(f"{name}_total"))
    model.cost = pyo.Objective(expr=sum(terms))


def compute_parameters(problem: Problem, scale_w: float) -> dict[str, Any]:
    """Return the parameters of the constraints by name, with power in multiples of `scale_w`."""
    battery, hours, scale_j = problem.battery, problem.step_s / HOUR_S, scale_w * HOUR_S
    inflexible_w = problem.load_w + problem.min_budget_w.sum(axis=0)
    flexible_w = np.minimum(problem.max_budget_w - problem.min_budget_w, problem.arrived_j / problem.step_s)
    inflow = np.zeros(len(hours))
    inflow[0] = min(max(problem.stored_j, battery.min_j), battery.capacity_j) / scale_j
    return {
        "hours": hours,
        "inflexible": inflexible_w / scale_w,
        "solar_max": problem.solar_w / scale_w,
        "max_import": (inflexible_w + flexible_w.sum(axis=0) + battery.power_w) / scale_w,
        "max_export": np.minimum(_compute_surplus_w(problem), problem.export_limit_w) / scale_w,
        "battery_power": battery.power_w / scale_w,
        "gain": hours * battery.one_way_efficiency,
        "drain": hours / battery.one_way_efficiency,
        "inflow": inflow,
        "stored_min": battery.min_j / scale_j,
        "stored_max": battery.capacity_j / scale_j,
        "reserve": np.minimum(problem.reserve_j, battery.capacity_j) / scale_j,
        "flexible_max": flexible_w.ravel() / scale_w,
        "served_max": problem.arrived_j.ravel() / scale_j,
        "due": problem.due_j.ravel() / scale_j,
        "headroom": (problem.cap_w - problem.upper_load_w + problem.load_w) / scale_w,
        "lower_solar": problem.lower_solar_w / scale_w,
        "margin": problem.peak_margin_w / scale_w,
        "month_gap": np.where(problem.ends_month, math.inf, 0.0),
        "peak_min": problem.peak_so_far_w[problem.ends_month.cumsum() - problem.ends_month] / scale_w,
        "peak_max": math.inf,
    }


def compute_constant_cost(problem: Problem) -> float:
    """Return the part of the cost that the model's objective omits."""
    cost = -problem.peak_so_far_w @ problem.demand_charge_per_w[problem.ends_month]
    has_battery = Structure.from_problem(problem).has_battery
    return float(cost if has_battery else cost - problem.terminal_price_per_j * problem.stored_j)


def compute_costs(problem: Problem, scale_w: float) -> tuple[dict[str, Any], float]:
    """Return the scaled parameters of the objective by name, and the money that one unit of the objective is worth."""
    terminal_cost = np.zeros(len(problem.step_s))
    terminal_cost[-1] = -problem.terminal_price_per_j * HOUR_S
    costs_per_w = {
        "imported_cost": (problem.price_per_j + problem.carbon_price_per_kg * problem.carbon_kg_per_j) * problem.step_s,
        "exported_cost": -problem.export_price_per_j * problem.step_s,
        "discharge_cost": problem.battery.wear_price_per_j * problem.step_s,
        "peak_cost": problem.demand_charge_per_w * problem.ends_month,
        "stored_cost": terminal_cost,
    }
    unit_per_w = max(float(abs(costs).max()) for costs in costs_per_w.values()) / _MAX_COST or 1.0
    scaled_costs = {name: costs / unit_per_w for name, costs in costs_per_w.items()}
    scaled_costs["discharge_cost"] += _DISCHARGE_TIE_BREAK * problem.step_s / problem.step_s.max()
    return scaled_costs, unit_per_w * scale_w


def compute_marginal_prices(
    problem: Problem, duals: Mapping[str, Floats], is_importing: Floats | None, cost_per_w: float
) -> Floats:
    """Compute the cost of one more joule of load in each step, from the duals of an LP.

    `max_import` and `max_export` change with the load too, so their duals contribute wherever they bind.

    Args:
        problem: The solved problem.
        duals: The duals of each constraint component, by its name.
        is_importing: The values of that variable, or None if the model has no export.
        cost_per_w: The money that one unit of the objective is worth, divided by the model's unit of power.
    """
    total_duals = duals["balance"]
    if is_importing is not None:
        surplus_w = _compute_surplus_w(problem)
        limits_export = (surplus_w > 0) & (surplus_w <= problem.export_limit_w)
        export_duals = duals["export_mode"] * (1 - is_importing) * limits_export
        total_duals = total_duals + duals["import_mode"] * is_importing - export_duals
    return total_duals * cost_per_w / problem.step_s


def _compute_surplus_w(problem: Problem) -> Floats:
    """Compute the most that the site could export in each step, regardless of `export_limit_w`."""
    inflexible_w = problem.load_w + problem.min_budget_w.sum(axis=0)
    surplus_w: Floats = np.maximum(problem.solar_w + problem.battery.power_w - inflexible_w, 0)
    return surplus_w
