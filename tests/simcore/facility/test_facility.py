"""The replay of setpoints, the fast rule and the bill."""

import math
from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
import pytest

from simcore.facility import (
    Battery,
    Facility,
    ReplayError,
    Setpoints,
    Site,
    Tariff,
    check_replay,
    compute_bill,
    replay_setpoints,
)
from simcore.steps import StepPower


def generate_power(rng, low_w, high_w):
    return StepPower(np.r_[0, np.sort(rng.uniform(0, 1000, 40))], rng.uniform(low_w, high_w, 41))


def test_battery_stops_when_full_and_at_min_charge():
    site = Site(StepPower.constant(50), 40, battery=Battery(100, 10, 0.64, min_charge=0.2, initial_charge=0.6))
    replay = replay_setpoints(site, Setpoints([0, 20], [99, -8]))
    assert replay.times_s == pytest.approx([0, 5, 20, 28, 40])
    assert replay.grid_w == pytest.approx([60, 50, 42, 50])
    assert replay.stored_j == pytest.approx([60, 100, 100, 20, 20])


def test_surplus_solar_is_exported_then_stored_then_curtailed():
    site = Site(StepPower.constant(10), 10, StepPower.constant(30), battery=Battery(1000, 8, 1), export_limit_w=5)
    replay = replay_setpoints(site)
    assert (replay.grid_w[0], replay.battery_w[0], replay.curtailed_w[0]) == (-5, 8, 7)


def test_only_the_cap_uses_the_reserve():
    site = Site(StepPower.constant(10), 20, cap=StepPower([0, 10], [math.inf, 7]), battery=Battery(100, 10, 1))
    replay = replay_setpoints(site, Setpoints([0], -5, cap_reserve_j=40))
    assert replay.times_s == pytest.approx([0, 2, 10, 20])
    assert replay.battery_w == pytest.approx([-5, 0, -3])


@pytest.mark.parametrize(("peak_so_far_w", "expected_grid_w"), [(0, [4, 16]), (11, [4, 18]), (15, [4, 20])])
def test_fast_rule_holds_the_window_mean(peak_so_far_w, expected_grid_w):
    tariff = Tariff(window_s=10, peak_so_far_w=peak_so_far_w)
    site = Site(StepPower([0, 5], [4, 20]), 10, battery=Battery(1000, 50), tariff=tariff)
    assert replay_setpoints(site, Setpoints([0], 0, peak_target_w=10)).grid_w == pytest.approx(expected_grid_w)


def test_months_follow_the_time_zone():
    # April starts in Berlin one hour after time 0.
    start_epoch_s = datetime(2023, 3, 31, 21, tzinfo=UTC).timestamp()
    rates = StepPower([0, 5400], [1, -2]), StepPower.constant(0), StepPower.constant(3)
    tariff = Tariff(*rates, 0.5, 7, 900, 5, start_epoch_s, "Europe/Berlin")
    site = Site(StepPower([0, 450, 3600], [30, 10, 4]), 7200, tariff=tariff)
    facility = Facility(site)
    peaks_w = [facility.advance(until_s) or facility.month_peak_w for until_s in (800, 3000, 3600, 7200)]
    bill = compute_bill(site, facility.build_replay())
    assert peaks_w == [5, 20, 0, 4]
    assert bill.months == ("2023-03", "2023-04")
    assert bill.energy_cost == pytest.approx([45_000, -7200])
    assert bill.demand_cost == pytest.approx([140, 28])
    assert bill.carbon_cost == pytest.approx([67_500, 21_600])


@pytest.mark.parametrize("seed", range(30))
def test_random_replay_is_valid_and_causal(seed):
    rng = np.random.default_rng(seed)
    powers = {"solar": generate_power(rng, 0, 12), "cap": generate_power(rng, 0, 20)}
    fields = {"battery": Battery(150, 5, 0.8, 0.1), "export_limit_w": seed % 3, "tariff": Tariff(window_s=70)}
    site = Site(generate_power(rng, 0, 15), 1000, **powers, **fields)
    setpoints = Setpoints(np.arange(2000) / 2, *rng.uniform([-8, 0, 0, 0], [8, 20, 9, 100], (2000, 4)).T)
    replay = replay_setpoints(site, setpoints)
    check_replay(site, replay)
    changed = replay_setpoints(replace(site, load=site.load.truncate_at(500.2, 99)), setpoints)
    times_s = np.arange(0, 500.2, 0.1)
    assert (replay.to_power("grid_w").sample_watts(times_s) == changed.to_power("grid_w").sample_watts(times_s)).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"load": StepPower([0, 3], [10, 11])}, "site's load, at 3 s"),
        ({"battery": Battery(100, 1, 1)}, "power_w"),
        ({"battery": Battery(100, 5, 0.9)}, "integrates"),
        ({"battery": Battery(100, 5, 1, min_charge=0.4)}, "min_charge"),
        ({"cap": StepPower.constant(7)}, "cap holds"),
    ],
)
def test_checker_rejects_the_replay_of_another_site(changes, message):
    site = Site(StepPower.constant(10), 10, battery=Battery(100, 5, 1))
    with pytest.raises(ReplayError, match=message):
        check_replay(replace(site, **changes), replay_setpoints(site, Setpoints([0], -2)))


@pytest.mark.parametrize("arguments", [(-1,), (1, math.nan), (1, 0, -1)])
def test_invalid_setpoint_is_rejected(arguments):
    with pytest.raises(ValueError, match=r"until_s|setpoint"):
        Facility(Site(StepPower.constant(1), 10)).advance(*arguments)
