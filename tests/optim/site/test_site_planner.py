"""One horizon of the site optimizer, against hand calculations, enumeration, the replay and PyPSA."""

import itertools
import json
import math
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.site_pypsa import REFERENCE_FILE, build_cases, build_problem
from optim.result import ViolationError
from optim.site import FlexibleLoad, Planner, Problem, solve
from optim.site.checker import check
from optim.site.heuristic import plan_greedily
from simcore.facility import Battery, Setpoints, Site, Tariff, check_replay, compute_bill, replay_setpoints
from simcore.steps import StepPower

HOUR_S = 3600.0


def build_hourly_problem(load_w, price_per_wh=0.0, **fields):
    return Problem(np.full(len(load_w), HOUR_S), load_w, np.divide(price_per_wh, HOUR_S), **fields)


def build_battery(capacity_wh, power_w, efficiency=1.0, initial_charge=0.0, **fields):
    return Battery(capacity_wh * HOUR_S, power_w, efficiency, initial_charge=initial_charge, **fields)


def generate_problem(rng, step_count=8):
    scale_w = 10 ** rng.uniform(1, 8)
    step_s, load_w = rng.choice([300, 900, 3600, 7200], step_count), rng.random(step_count) * scale_w
    solar_w = rng.random(step_count) * scale_w * rng.choice([0, 2])
    flexible = FlexibleLoad(
        rng.random(step_count) * step_s * scale_w / 3,
        rng.uniform(0, 2e4),
        scale_w / 10,
        scale_w,
        [scale_w * 900],
        [2e3],
    )
    return Problem(
        step_s,
        load_w,
        rng.normal(0.05, 0.1, step_count) / 3.6e6,
        solar_w,
        cap_w=rng.uniform(0.3, 3, step_count) * scale_w,
        upper_load_w=1.1 * load_w,
        lower_solar_w=0.7 * solar_w,
        carbon_kg_per_j=rng.random(step_count) / 3.6e6,
        carbon_price_per_kg=0.05,
        export_price_per_j=0.03 / 3.6e6,
        export_limit_w=rng.choice([0, scale_w / 3, math.inf]),
        demand_charge_per_w=rng.choice([0, 1e-4]),
        battery=build_battery(scale_w, scale_w / 2, rng.choice([0.7, 1]), 0.5, min_charge=0.1, wear_price_per_j=1e-9),
        reserve_j=rng.random(step_count) * scale_w * HOUR_S,
        flexible=(flexible,) * rng.choice([0, 2]),
    )


def test_arbitrage_accounts_for_losses_and_wear():
    battery = build_battery(100, 10, 0.81, wear_price_per_j=1 / HOUR_S)
    result = solve(build_hourly_problem([20, 20], [1, 5], battery=battery))
    assert result.solution.battery_w == pytest.approx([10, -8.1])
    assert result.objective == pytest.approx(30 + 5 * 11.9 + 8.1)
    assert result.solution.marginal_price_per_j * HOUR_S == pytest.approx([1, 5])


def test_demand_charge_applies_to_each_month_above_the_peak_so_far():
    fields = {"demand_charge_per_w": 2, "month_index": [3, 3, 4, 4], "peak_so_far_w": 28}
    result = solve(build_hourly_problem([10, 40, 10, 30], battery=build_battery(5, 50), **fields))
    assert result.solution.peak_w == pytest.approx([35, 35, 25, 25])
    assert (result.objective, result.bound) == pytest.approx((64, 64))


def test_terminal_price_keeps_energy_that_is_worth_more_later():
    battery = build_battery(10, 10, initial_charge=1)
    result = solve(build_hourly_problem([10], 2, battery=battery, terminal_price_per_j=3 / HOUR_S))
    assert (result.solution.battery_w[0], result.objective) == pytest.approx((0, -10))


def test_flexible_energy_waits_no_longer_than_max_delay():
    load = FlexibleLoad([10 * HOUR_S, 0, 0, 0], 2 * HOUR_S, min_w=1, max_w=8, backlog_j=[HOUR_S], backlog_due_s=[0])
    result = solve(build_hourly_problem([0] * 4, [9, 5, 3, 1], flexible=(load,)))
    assert result.solution.budget_w[0] == pytest.approx([2, 4, 8, 1])


def test_cap_takes_precedence_over_deadlines_and_deadlines_over_reserve():
    fields = {"flexible": (FlexibleLoad([0, 5 * HOUR_S], 0),), "reserve_j": 8 * HOUR_S, "upper_load_w": [16, 10]}
    solution = solve(build_hourly_problem([15, 10], cap_w=10, battery=build_battery(8, 4, 1, 0.75), **fields)).solution
    assert not solution.holds_cap
    assert solution.excess_w == pytest.approx([2, 0])
    assert solution.late_j[0] / HOUR_S == pytest.approx([0, 3])
    assert solution.shortfall_j / HOUR_S == pytest.approx([6, 8])


@pytest.mark.parametrize("seed", range(12))
def test_negative_price_optimum_equals_enumeration(seed):
    # Charging 4 W stores 2 Wh, and discharging 1 W takes 2 Wh, so that an optimum has whole stored watt-hours.
    prices = np.random.default_rng(seed).integers(-9, 4, 5)
    stored_wh = np.array(list(itertools.product(range(4), repeat=5)))
    change_wh = np.diff(stored_wh, prepend=3)
    battery_w = np.maximum(2 * change_wh, change_wh / 2)
    expected_cost = ((10 + battery_w[(abs(battery_w) <= 4).all(axis=1)]) @ prices).min()
    result = solve(build_hourly_problem([10] * 5, prices, battery=build_battery(3, 4, 0.25, 1)))
    assert (result.objective, result.fallback) == (pytest.approx(expected_cost, abs=1e-4), None)


def test_random_plans_replay_exactly_with_reused_models():
    rng, planner = np.random.default_rng(0), Planner(relative_gap=1e-6)
    for index in range(60):
        problem = generate_problem(rng)
        result, greedy = planner.solve(problem), plan_greedily(problem)
        solution, cost_tolerance = result.solution, 1e-9 * problem.battery.power_w
        assert result.fallback is None
        assert result.bound == pytest.approx(result.objective, rel=1e-5, abs=cost_tolerance)
        assert math.isfinite(check(problem, greedy))
        assert (solution.excess_w - greedy.excess_w) @ problem.step_s <= problem.battery.power_w / 10
        if index % 6 == 0:
            assert solve(problem).objective == pytest.approx(result.objective, rel=1e-4, abs=cost_tolerance)

        times_s = problem.step_s.cumsum() - problem.step_s
        rates = problem.price_per_j, problem.export_price_per_j, problem.carbon_kg_per_j
        tariff = Tariff(*(StepPower(times_s, rate) for rate in rates), 0.05, problem.demand_charge_per_w[0], 300)
        site = Site(
            StepPower(times_s, problem.load_w + solution.budget_w.sum(axis=0)),
            problem.step_s.sum(),
            StepPower(times_s, problem.solar_w),
            battery=problem.battery,
            export_limit_w=problem.export_limit_w,
            tariff=tariff,
        )
        replay = replay_setpoints(site, Setpoints(times_s, solution.battery_w, solution.solar_limit_w))
        check_replay(site, replay)
        assert compute_bill(site, replay).total_cost == pytest.approx(result.objective, rel=1e-5, abs=cost_tolerance)


def test_zero_time_limit_returns_the_heuristic():
    result = solve(build_hourly_problem([5, 14], cap_w=10, battery=build_battery(4, 4)), time_limit_s=0)
    assert (result.method, result.fallback) == ("greedy", "the solver was given no time")
    assert result.solution.grid_w == pytest.approx([9, 10])


@pytest.mark.parametrize(
    ("field", "message"),
    [("grid_w", "power balance"), ("stored_j", "energy balance"), ("excess_w", "cap_w"), ("late_j", "deadlines")],
)
def test_checker_rejects_an_altered_solution(field, message):
    battery, flexible = build_battery(4, 1, 1, 1), (FlexibleLoad(HOUR_S, 0),)
    problem = build_hourly_problem([15, 15], cap_w=10, battery=battery, flexible=flexible)
    solution = solve(problem).solution
    with pytest.raises(ViolationError, match=message):
        check(problem, replace(solution, **{field: getattr(solution, field) / 2}))


@pytest.mark.parametrize(
    "fields", [{"solar_w": [1, 2, 3]}, {"cap_w": math.nan}, {"month_index": [1, 0]}, {"stored_j": 1}, {"solar_w": -1}]
)
def test_invalid_field_is_named(fields):
    with pytest.raises(ValueError, match=next(iter(fields))):
        build_hourly_problem([1, 1], **fields)


def test_optimum_equals_pypsa(shared):
    expected_costs = json.loads(REFERENCE_FILE.read_text())["costs"]
    costs = {name: solve(build_problem(case)).objective for name, case in build_cases()[0].items()}
    assert costs == pytest.approx(expected_costs, rel=1e-4)
