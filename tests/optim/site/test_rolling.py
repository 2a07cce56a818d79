"""Causal operation on synthetic sites: causality, the cap, the bills and the scenario kernels."""

from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
import pytest

from forecast.day_ahead import forecast_day_ahead
from joulery_values.units import J_PER_KWH
from optim.site import Problem, solve
from optim.site.rolling import RollingSettings, SiteHistory, iter_outlooks, operate_battery
from optim.site.rolling_peak import limit_price_spreads
from optim.site.rolling_scenarios import Storage, compute_energy_costs, compute_lowest_peaks, compute_reserves
from simcore.facility import NO_BATTERY, Battery, Site, Tariff, check_replay, replay_setpoints
from simcore.steps import StepPower

HOUR_S = 3600.0
SETTINGS = RollingSettings(horizon_s=24 * HOUR_S)
LOAD_W = 1e5 + np.random.default_rng(1).normal(0, 1e3, 96)
PRICE_PER_KWH = np.tile(np.repeat([0.1, 0.3], 12), 6)


def build_hourly(values):
    return StepPower(HOUR_S * np.arange(len(values)), values)


def build_history(load_w=LOAD_W, price_per_kwh=PRICE_PER_KWH, demand_charge_per_w=0.0, **fields):
    """Return a site with two days of history and a window of two days."""
    tariff = Tariff(build_hourly(price_per_kwh / J_PER_KWH), demand_charge_per_w=demand_charge_per_w)
    fields = {"battery": Battery(100 * J_PER_KWH, 5e4, efficiency=0.81, initial_charge=0), **fields}
    return SiteHistory(Site(build_hourly(load_w), 96 * HOUR_S, tariff=tariff, **fields), start_s=48 * HOUR_S)


def operate_site(**fields):
    return operate_battery(build_history(**fields), forecast_day_ahead, SETTINGS)


def stack_setpoints(operation):
    return np.column_stack(list(vars(operation.setpoints).values()))


def test_arbitrage_saving_equals_hand_calculation():
    operation = operate_site()
    expected_saving = 2 * (100 * 0.9 * 0.3 - 100 / 0.9 * 0.1)
    for bill in (operation.bill, operation.bill_with_foresight):
        assert operation.bill_without_battery.total_cost - bill.total_cost == pytest.approx(expected_saving, rel=1e-4)


def test_setpoints_reproduce_replay_across_month_boundary():
    history = build_history(demand_charge_per_w=0.01, solar=build_hourly(np.tile(np.repeat([0, 2e5, 0], 8), 4)))
    tariff = replace(history.site.tariff, start_epoch_s=28 * 24 * HOUR_S)
    history = replace(history, site=replace(history.site, tariff=tariff))
    operation = operate_battery(history, forecast_day_ahead, SETTINGS)
    check_replay(history.window, operation.replay)
    assert replay_setpoints(history.window, operation.setpoints).grid_w.tolist() == operation.replay.grid_w.tolist()
    assert operation.bill.months == ("1970-01", "1970-02")
    assert operation.bill_with_foresight.total_cost <= operation.bill.total_cost
    assert operation.bill.total_cost < operation.bill_without_battery.total_cost


@pytest.mark.parametrize(
    ("change", "unchanged_count"),
    [
        ({"load_w": np.r_[LOAD_W[:70], 1.3 * LOAD_W[70:]]}, 23),  # hour 70 is measured at hour 71
        ({"price_per_kwh": np.r_[PRICE_PER_KWH[:72], 9 * PRICE_PER_KWH[72:]]}, 13),  # published at 13:00
    ],
)
def test_future_values_change_no_earlier_setpoint(change, unchanged_count):
    original, changed = (stack_setpoints(operate_site(demand_charge_per_w=0.002, **fields)) for fields in ({}, change))
    assert unchanged_count <= np.flatnonzero((original != changed).any(axis=1))[0] <= unchanged_count + 1


@pytest.mark.parametrize("demand_charge_per_w", [0.0, 0.02])
@pytest.mark.parametrize(("start_h", "duration_h"), [(73, 1.75), (71.6, 0.3), (121 - 24, 1.5)])
def test_cap_dip_is_held_after_expensive_hours(demand_charge_per_w, start_h, duration_h):
    cap = StepPower(HOUR_S * np.array([0, start_h, start_h + duration_h]), [np.inf, 6e4, np.inf])
    operation = operate_site(cap=cap, demand_charge_per_w=demand_charge_per_w)
    for replay, origin_h in ((operation.replay, 48), (operation.coming.upper, 96)):
        assert (replay.grid_w <= cap.sample_watts(replay.times_s[:-1] + origin_h * HOUR_S) + 1e-3).all()


def test_demand_charge_shaves_daily_peak():
    load_w = np.tile(np.r_[np.full(17, 1e5), 1.4e5, 1.4e5, np.full(5, 1e5)], 4)
    operation = operate_site(load_w=load_w, price_per_kwh=np.full(144, 0.1), demand_charge_per_w=0.02)
    assert operation.bill.peak_w[0] < 1.1e5


def test_price_spread_limit_scales_only_outlier_days():
    # The median daily mean is 10 and the median standard deviation is 4, so the last row's 20 is scaled to 5.
    daily_prices = np.array([[7.0, 7.0], [6.0, 14.0], [10.0, 50.0]])
    assert limit_price_spreads(daily_prices).tolist() == [[7, 7], [6, 14], [10, 20]]
    assert limit_price_spreads(np.full((2, 24), 3.0)).tolist() == np.full((2, 24), 3.0).tolist()


def test_site_without_battery_uses_coming_load():
    coming_load = StepPower.constant(5.0), StepPower.constant(8.0)
    operation = operate_battery(build_history(battery=NO_BATTERY), forecast_day_ahead, SETTINGS, coming_load)
    assert operation.bill.total_cost == operation.bill_without_battery.total_cost
    assert (set(operation.coming.expected.grid_w), set(operation.coming.upper.grid_w)) == ({5.0}, {8.0})


def test_publication_follows_local_clock_across_daylight_saving():
    tariff = Tariff(start_epoch_s=datetime(2023, 3, 25, tzinfo=UTC).timestamp(), time_zone="Europe/Berlin")
    history = SiteHistory(Site(StepPower.constant(1.0), 48 * HOUR_S, tariff=tariff))
    assert (history.list_published_ends(HOUR_S * np.array([11, 12, 34, 35])) / HOUR_S).tolist() == [23, 46, 46, 70]


def test_prices_after_price_end_are_forecast():
    history = replace(build_history(price_per_kwh=np.r_[PRICE_PER_KWH[:72], 5.0]), price_end_s=72 * HOUR_S)
    *_, outlook = iter_outlooks(history, forecast_day_ahead, SETTINGS)
    assert outlook.published_count == 0
    assert outlook.price_per_j * J_PER_KWH == pytest.approx(PRICE_PER_KWH[:24])


@pytest.mark.parametrize("fields", [{"step_s": 0}, {"horizon_s": 0}, {"step_s": 1}])
def test_invalid_settings_are_rejected(fields):
    with pytest.raises(ValueError, match="_s must be"):
        RollingSettings(**fields)


def test_lowest_peak_and_reserve_equal_hand_calculation():
    storage, load_w = Storage(10.0, 10.0, 20.0, 1.0, 0.0), np.array([[50.0, 70, 70, 50]])
    assert compute_lowest_peaks(storage, load_w) == pytest.approx([65], abs=0.01)
    assert compute_reserves(storage, 66 - load_w, np.ones(4)).tolist() == [[0, 8, 4, 0, 0]]


@pytest.mark.parametrize("seed", range(3))
def test_energy_cost_kernel_equals_linear_program(seed):
    generator = np.random.default_rng(seed)
    load_w, price = generator.uniform(10, 100, 24), generator.uniform(1, 5, 24)
    storage = Storage(60.0, 30.0, 25.0, 0.9, 0.1)
    limit_w = compute_lowest_peaks(storage, load_w[None]) + 2
    battery = Battery(60.0, 25.0, efficiency=0.81, wear_price_per_j=0.1)
    expected = solve(Problem(np.ones(24), load_w, price, cap_w=limit_w[0], battery=battery)).objective - load_w @ price
    assert compute_energy_costs(storage, load_w[None], price, limit_w[None])[0, 0] == pytest.approx(expected, rel=1e-4)
