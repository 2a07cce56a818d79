"""Sites with a load file, solar power and a battery, against hand calculations. All data is synthetic."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from flows.control.limit import LimitSource
from flows.control.site import read_controlled_site
from flows.control.state import ControlState
from flows.errors import InputError
from flows.run_config import configure_site_run
from flows.runner import compute_results, execute_run, ingest_inputs
from flows.site.load_bounds import bound_load, bound_solar
from flows.site.peak_budgets import compute_soft_limits
from flows.site.tables import PLAN_FILE, build_site_tables
from flows.workloads.base import BudgetPair, FlexibleLoad, LoadForecast
from optim.cost_signal import CostSignal
from simcore.steps import StepPower

START = "2023-04-03"
BATTERY = "capacity_kwh = 20\npower_w = 10000\nefficiency = 1\ninitial_charge = 0"
LOSSY_BATTERY = BATTERY.replace("efficiency = 1", "efficiency = 0.81")


def configure_site(directory, keys="", battery=None, start=START, **series):
    """Write each of `series` as an hourly file without its NaN rows, and configure a site that names them."""
    directory.mkdir(exist_ok=True)
    for key, values in series.items():
        times = pd.date_range(start, periods=len(values), freq="h", tz="UTC")
        header = {"price": "price (EUR/kWh)", "carbon": "carbon (g/kWh)"}.get(key, "watts")
        pd.DataFrame({"time": times, header: values}).dropna().to_csv(directory / f"{key}.csv", index=False)
    files = "".join(f'{key} = "{key}.csv"\n' for key in series)
    (directory / "site.toml").write_text(
        f"[power]\n{files}{keys}\n" + (f"[power.battery]\n{battery}" if battery else "")
    )
    return configure_site_run(directory / "site.toml", directory / "out")


def compute_verdict(*args, **kwargs):
    return compute_results(configure_site(*args, **kwargs)).verdict


def build_days(day_count, default, **ranges):
    """Return hourly values that are `default`, except in the hours named like `h2_4`."""
    day = np.full(24, float(default))
    for name, value in ranges.items():
        day[slice(*map(int, name[1:].split("_")))] = value
    return np.tile(day, day_count)


def test_arbitrage_saves_price_spread(tmp_path):
    price = build_days(2, 0.2, h2_4=0.1, h18_20=0.5)
    run = execute_run(configure_site(tmp_path, "pue = 2", BATTERY, load=[10_000] * 48, price=price))
    summary, table = run.summary["power"], pd.read_csv(tmp_path / "out/power.csv")
    assert summary["passed"]
    assert summary["usual_cost"] == pytest.approx(10 * price.sum())  # PUE does not apply to the load
    assert summary["savings"]["total"] == pytest.approx(2 * 20 * (0.5 - 0.1), rel=1e-3)
    assert summary["savings"]["perfect_foresight"] == pytest.approx(16, rel=1e-3)
    assert table["total_w"].to_numpy() == pytest.approx(table["load_w"] + table["battery_w"])
    hours = np.diff(table["time_s"]) / 3600
    assert np.diff(table["battery_kwh"]) == pytest.approx(table["battery_w"][:-1] * hours / 1e3, abs=1e-4)
    assert (table["total_w"] * table["price"])[:-1] @ hours / 1e3 == pytest.approx(summary["cost"])
    assert len(pd.read_csv(tmp_path / "out/power/battery.csv")) == 24


def test_negative_price_charges_once_with_losses(tmp_path):
    battery = "capacity_kwh = 9\npower_w = 10000\nefficiency = 0.81\ninitial_charge = 0"
    verdict = compute_verdict(tmp_path, "", battery, load=[10_000] * 24, price=build_days(1, 0, h5_6=-0.1, h6_7=0.3))
    assert verdict.baseline.totals.cost - verdict.plan.totals.cost == pytest.approx(10 * 0.1 + 8.1 * 0.3, rel=1e-3)


def test_emptied_battery_is_no_saving(tmp_path):
    battery = BATTERY.replace("initial_charge = 0", "initial_charge = 1")
    cap = np.r_[np.full(22, 10_000), 0, 0, 20_000]
    verdict = compute_verdict(tmp_path, "price = 0.2", battery, load=[10_000] * 24, cap=cap)
    assert verdict.baseline.totals.cost - verdict.plan.totals.cost == pytest.approx(4)
    assert verdict.savings.total == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize(("time_zone", "expected_peaks_w"), [("UTC", [8000, 5000]), ("Europe/Berlin", [1000, 8000])])
def test_bill_splits_at_local_month_boundary(tmp_path, time_zone, expected_peaks_w):
    keys = f'demand_charge = 10\nbilling_peak_w = 5000\ntime_zone = "{time_zone}"\ncarbon = 500\ncarbon_price = 100'
    verdict = compute_verdict(tmp_path, keys, start="2023-04-30 20:00", load=[1000, 1000, 1000, 8000, 3000, 1000])
    assert verdict.plan.bill["month"].tolist() == ["2023-04", "2023-05"]
    assert verdict.plan.bill["peak_w"].tolist() == pytest.approx(expected_peaks_w)
    assert verdict.plan.totals.total_cost == pytest.approx(sum(expected_peaks_w) / 100 + 15 * 0.5 * 0.1)


@pytest.mark.parametrize(
    ("keys", "battery", "expected_cost"),
    [
        ("", None, 20 * 2),
        ("export_limit_w = 3000\nexport_price = 0.5", None, 40 - 12 * 0.5),
        ("", LOSSY_BATTERY, 40 - 18),
    ],
)
def test_solar_surplus_is_stored_exported_or_curtailed(tmp_path, keys, battery, expected_cost):
    solar = build_days(1, np.nan, h9_10=0, h10_14=10_000, h14_15=0)  # the file omits the night
    verdict = compute_verdict(tmp_path, f"price = 1\n{keys}", battery, load=[2000] * 24, solar=solar)
    assert verdict.plan.totals.total_cost == pytest.approx(expected_cost, rel=1e-3)
    table = verdict.plan.table
    balance_w = table["load_w"] - table["solar_w"] + table["curtailed_w"] + table.get("battery_w", 0)
    assert table["total_w"].to_numpy() == pytest.approx(balance_w, abs=1e-6)


@pytest.mark.parametrize(("dip_start", "subject"), [(12, "The site exceeds"), (36, "In the coming horizon")])
@pytest.mark.parametrize(("dip_hours", "expected_over_cap_s"), [(3, 0), (5, 3600)])
def test_battery_covers_only_short_cap_dip(tmp_path, dip_start, subject, dip_hours, expected_over_cap_s):
    cap = np.full(48, 20_000)
    cap[dip_start : dip_start + dip_hours] = 5000
    price = build_days(1, 0.1, h9_12=0.9)  # rewards a discharge just before the dip
    verdict = compute_verdict(tmp_path, "", BATTERY, load=[10_000] * 24, cap=cap, price=price)
    over_cap_s = verdict.plan.reading.over_cap_s + verdict.horizon.reading.over_cap_s
    assert over_cap_s == pytest.approx(expected_over_cap_s, abs=1)
    assert [failure[: len(subject)] for failure in verdict.failures] == ([subject] if expected_over_cap_s else [])


@pytest.mark.parametrize(("keys", "expects_hint"), [("", True), ('validate_last = "24h"', False)])
def test_cap_failure_without_history_suggests_validate_last(tmp_path, keys, expects_hint):
    load = np.r_[build_days(1, 10_000, h12_13=50_000), build_days(1, 10_000, h12_13=40_000)]
    verdict = compute_verdict(tmp_path, f"cap_w = 15000\n{keys}", BATTERY, load=load)
    assert verdict.failures[0].startswith("The site exceeds")
    assert ("set validate_last" in verdict.failures[0]) == expects_hint


def test_future_load_and_unpublished_prices_change_no_earlier_power(tmp_path):
    generator = np.random.default_rng(0)
    series = {"load": generator.uniform(5e3, 15e3, 72), "price": generator.uniform(-0.1, 0.5, 72)}
    changed = {key: values.copy() for key, values in series.items()}
    changed["load"][36:] *= 2
    changed["price"][48:] += 1  # published at hour 37
    times_s, keys = 900.0 * np.arange(4 * 48), 'demand_charge = 0.5\nvalidate_last = "48h"'
    first_w, second_w = (
        compute_verdict(tmp_path / name, keys, BATTERY, **files).plan.build_table(times_s)["battery_w"].to_numpy()
        for name, files in (("first", series), ("second", changed))
    )
    assert first_w[:48].any()
    assert first_w[:48] == pytest.approx(second_w[:48], abs=1e-3)
    assert first_w[48:] != pytest.approx(second_w[48:], abs=1)


def test_bounds_use_only_readings_older_than_horizon(tmp_path):
    load = build_days(4, 1000, h12_13=3000)
    load[54] = 9000
    config = configure_site(tmp_path, 'validate_last = "48h"', load=load, solar=build_days(4, 0, h10_15=500))
    inputs = ingest_inputs(config)[1]
    validation, horizon = bound_load(inputs)
    assert validation.sample_watts(3600.0 * np.array([6, 11, 14, 30])).tolist() == [1000, 3000, 1000, 1000]
    assert horizon.sample_watts(3600.0 * np.array([4, 5, 7, 8, 12])).tolist() == [1000, 9000, 9000, 1000, 3000]
    assert bound_solar(inputs).horizon.sample_watts(3600.0 * np.array([10, 11, 13, 14])).tolist() == [0, 500, 500, 0]


def test_load_gap_holds_last_reading(tmp_path):
    verdict = compute_verdict(tmp_path, load=[1000] * 20 + [2000] + [np.nan] * 30 + [1000] * 20)
    assert verdict.plan.totals.energy_kwh == pytest.approx(20 + 2 * 31 + 20)
    assert "hold the last reading" in " ".join(verdict.inputs.warnings)


@pytest.mark.parametrize(
    ("keys", "battery", "solar", "message"),
    [
        ("carbon_price = 80", None, [0] * 72, "carbon is not set"),
        ('price_publication = "noon"', None, [0] * 72, "not a local time"),
        ("", f"{BATTERY}\nmin_charge = 0.2", [0] * 72, "below min_charge"),
        ("", "capacity = 5", [0] * 72, "capacity_kwh"),
        ("", None, [-500] * 72, "positive watts"),
        ("", None, [500] * 24, "Add readings for the window"),
    ],
)
def test_invalid_input_names_cause(tmp_path, keys, battery, solar, message):
    with pytest.raises(InputError, match=message):
        ingest_inputs(configure_site(tmp_path, keys, battery, load=[1000] * 72, solar=solar))


def test_battery_site_imports_no_torch_and_no_workload(tmp_path):
    config = configure_site(tmp_path, "price = 0.2", BATTERY, load=[1000] * 3)
    code = (
        "import sys; from flows.run_config import configure_site_run; from flows.runner import compute_results; "
        "compute_results(configure_site_run(*sys.argv[1:])); print(*sys.modules)"
    )
    arguments = [sys.executable, "-c", code, config.site.path, config.output_directory]
    modules = subprocess.run(arguments, capture_output=True, text=True, check=True).stdout.split()
    assert "optim.site.rolling" in modules
    assert not [name for name in modules if name == "torch" or name.endswith(".workload")]


def test_soft_limit_levels_deferrable_energy_under_billed_peak(tmp_path):
    """Each day, 24 kWh arrive in the first hour and may wait a day, beside a constant 10 kW."""
    arrivals = StepPower(3600.0 * np.arange(96), build_days(4, 0, h0_1=24_000))
    zero, pair = BudgetPair(*[StepPower.constant(0)] * 2), BudgetPair(arrivals, arrivals)
    forecasts = {"batch": LoadForecast(flexible_load=FlexibleLoad(zero, pair, pair, pair), max_delay_s=86400)}
    signal, limits_w = CostSignal(np.zeros(1), 3600.0, np.full((1, 42), 0.1)), []
    for peak_w in (0, 15_000):
        keys = f'demand_charge = 10\nvalidate_last = "24h"\nbilling_peak_w = {peak_w}'
        inputs = ingest_inputs(configure_site(tmp_path, keys, load=[10_000] * 48))[1]
        inputs = replace(inputs, timeline=replace(inputs.timeline, starts_s={"batch": 0.0}))
        limits_w.append(compute_soft_limits("batch", signal, inputs, forecasts, {}))
    assert limits_w[0] == pytest.approx(np.full((1, 42), 1000), rel=1e-3)
    assert limits_w[1] == pytest.approx(np.full((1, 42), 5000), rel=1e-3)


def test_soft_limit_accepts_other_workload_with_delay_beyond_horizon(tmp_path):
    zero, constant = (BudgetPair(*[StepPower.constant(watts)] * 2) for watts in (0, 1000))
    forecasts = {
        "batch": LoadForecast(flexible_load=FlexibleLoad(zero, constant, constant, constant), max_delay_s=3600),
        "workflows": LoadForecast(flexible_load=FlexibleLoad(zero, zero, zero, zero), max_delay_s=7 * 86400),
    }
    keys = 'demand_charge = 10\nvalidate_last = "24h"'
    inputs = ingest_inputs(configure_site(tmp_path, keys, load=[10_000] * 48))[1]
    inputs = replace(inputs, timeline=replace(inputs.timeline, starts_s=dict.fromkeys(forecasts, 0.0)))
    signal = CostSignal(np.zeros(1), 3600.0, np.full((1, 26), 0.1))
    assert compute_soft_limits("batch", signal, inputs, forecasts, {}) == pytest.approx(
        np.full((1, 26), 1000), rel=1e-3
    )


def test_batch_shares_cap_with_load_and_defers_to_low_price(tmp_path):
    """Two jobs of 1 kW are submitted at 00:00 and 20:00. The cap leaves 1.2 kW, and the price falls from 02:00.

    One higher price, at 10:00, makes the discharge time unique. Among equal prices it may lie after the window.
    With four weeks of readings, the forecast error needs no reserve for the cap.
    """
    (tmp_path / "jobs.csv").write_text(
        "job,submit,runtime_s,limit_s,nodes\n1,2023-04-04T00:00:00Z,3600,3600,2\n2,2023-04-04T20:00:00Z,3600,3600,2\n"
    )
    batch = '[batch]\njobs = "jobs.csv"\nnodes = 2\nidle_w = 100\nbusy_w = 500\nmax_delay = "4h"'
    price = build_days(30, 0.5, h2_3=0.1)
    price[28 * 24 + 10] = 0.6
    keys = f"cap_w = 11700\ndemand_charge = 0.01\nbilling_peak_w = 11700\n{batch}"
    run = compute_results(
        configure_site(
            tmp_path,
            keys,
            LOSSY_BATTERY,
            start="2023-03-07",
            load=[10_000] * 30 * 24,
            price=price,
        )
    )
    verdict = run.verdict
    assert not verdict.failures
    assert verdict.plan.workloads["batch"].sample_watts([1800, 9000]).tolist() == [200, 1000]
    assert verdict.baseline.workloads["batch"].sample_watts([1800, 9000]).tolist() == [1000, 200]
    assert verdict.plan.totals.peak_w == pytest.approx(11_700)
    # The job moves 0.8 kWh from 0.5 to 0.1. The battery buys the 0.7 kWh that the cap leaves, and returns 81% at 0.6.
    assert verdict.savings.total == pytest.approx(0.8 * (0.5 - 0.1) + 0.7 * (0.81 * 0.6 - 0.1), rel=1e-4)


def test_load_query_is_fetched_as_meter(tmp_path, monkeypatch):
    def download_series(query, is_meter):
        assert is_meter
        times = pd.date_range(START, periods=4, freq="h", tz="UTC")
        return pd.DataFrame({"time": times, "watts": 2000.0}), [], ["a warning of the query"]

    monkeypatch.setattr("flows.ingest.prometheus.series.download_series", download_series)
    verdict = compute_verdict(
        tmp_path, 'load = { prometheus = "http://127.0.0.1:9090", query = "site_watts", last = "4h" }'
    )
    assert verdict.plan.totals.energy_kwh == pytest.approx(8)
    assert "a warning of the query" in verdict.inputs.warnings


def compute_dip_verdict(directory, dip_hours, batch_keys="", power_keys=""):
    """A job of 1 kW and 6 h is submitted at 00:00. In `dip_hours` the cap is 400 W, so it lacks 600 W.

    The battery delivers 0.9 x 2 kWh when full. It starts empty, and the cap leaves 2 kW to charge it outside the dips.
    """
    directory.mkdir(exist_ok=True)
    (directory / "jobs.csv").write_text(f"job,submit,runtime_s,limit_s,nodes\n1,{START}T00:00:00Z,21600,21600,2\n")
    cap = np.full(48, 3000)
    cap[dip_hours] = 400
    keys = f'{power_keys}\n[batch]\njobs = "jobs.csv"\nnodes = 2\nidle_w = 100\nbusy_w = 500\n{batch_keys}'
    battery = "capacity_kwh = 2\npower_w = 2000\nefficiency = 0.81\ninitial_charge = 0"
    return compute_verdict(directory, keys, battery, cap=cap, price=build_days(2, 0.1, h0_2=0.9))


@pytest.mark.parametrize(
    ("dip_hours", "expected_start_h"),
    [
        ([2, 3], 0),  # 1.2 kWh are needed
        ([2, 3, 4, 5], 6),  # 2.4 kWh are needed
        ([0, 1], 2),  # there is no time to charge
    ],
)
def test_job_runs_through_dip_that_battery_covers(tmp_path, dip_hours, expected_start_h):
    verdict = compute_dip_verdict(tmp_path, dip_hours)
    batch = verdict.plan.workloads["batch"]
    assert not verdict.failures
    assert batch.times_s[batch.watts == 1000].tolist() == [3600 * expected_start_h]
    assert batch.sample_watts(3600 * (expected_start_h + 5.5)) == 1000


def test_credit_needs_no_recharge_under_demand_charge(tmp_path):
    verdict = compute_dip_verdict(tmp_path, [2, 3], power_keys="demand_charge = 12")
    assert not verdict.failures
    assert verdict.inputs.battery_credit is None  # the battery starts empty


def test_controller_enforces_battery_credit_of_plan(tmp_path):
    verdict = compute_dip_verdict(tmp_path, [10, 11, 12, 13], '[batch.control]\nplan = "out"')
    (tmp_path / "out/power").mkdir(parents=True)
    build_site_tables(verdict)[PLAN_FILE].to_csv(tmp_path / "out" / PLAN_FILE, index=False)
    source = LimitSource(read_controlled_site(tmp_path / "site.toml"), ControlState())
    limit = source.read_limit(pd.Timestamp(f"{START}T06:00Z").timestamp())
    assert not verdict.failures
    assert limit.power.sample_watts(3600.0 * np.array([3, 5, 9])) == pytest.approx([3000, 400 + 1800 / 4, 3000])
    assert verdict.reserves["batch"].horizon.sample_watts(5 * 3600) == pytest.approx(850)


def test_controller_without_plan_gets_no_battery_credit(tmp_path):
    assert compute_dip_verdict(tmp_path, [2, 3], "[batch.control]").inputs.battery_credit is None


def test_coming_plan_starts_from_backtest_charge_when_work_outlasts_now(tmp_path):
    verdict = compute_dip_verdict(tmp_path, [2, 3, 4, 5])
    now_s = verdict.inputs.timeline.now_s
    stored_kwh = verdict.plan.sample_stored_j(np.array([now_s]))[0] / 3.6e6
    assert verdict.plan.end_s > now_s
    assert verdict.battery_plan["battery_kwh"][0] == pytest.approx(stored_kwh)


def test_steps_follow_price_hours_in_window_that_starts_off_the_hour(tmp_path):
    price = build_days(3, 0.2, h2_4=0.1, h18_20=0.5)
    verdict = compute_verdict(tmp_path, 'validate_last = "1420min"', BATTERY, load=[10_000] * 48, price=price)
    assert verdict.savings.total == pytest.approx(20 * (0.5 - 0.1), rel=1e-3)
    assert verdict.savings.perfect_foresight == pytest.approx(8, rel=1e-3)


def test_coming_plan_starts_from_current_state_within_step(tmp_path):
    """Now is 01:30. The battery holds 5 kWh, and adds 5 kWh until 02:00 and 10 kWh until 03:00, at a price of 0.1."""
    config = configure_site(
        tmp_path,
        "demand_charge = 10\nbilling_peak_w = 25000",
        f"{BATTERY}\ncurrent_charge = 0.25",
        price=build_days(3, 0.2, h1_3=0.1, h3_5=0.5),
        load=[10_000],
    )
    times = pd.date_range(START, periods=51, freq="30min", tz="UTC")
    pd.DataFrame({"time": times, "watts": 10_000}).to_csv(tmp_path / "load.csv", index=False)
    coming = compute_results(config).verdict.battery_plan
    assert coming["time_s"][:4].tolist() == [0, 1800, 5400, 9000]
    assert coming["battery_kwh"][:5].tolist() == pytest.approx([5, 10, 20, 10, 0], abs=1e-3)
    assert coming["grid_limit_w"][0] == pytest.approx(25_000)


def test_billing_peak_applies_to_month_that_contains_now(tmp_path):
    """The peak of 20 kW is May's, so the battery charges at full power only in May."""
    keys, price = "demand_charge = 1000\nbilling_peak_w = 20000", build_days(3, 0.2, h2_4=0.1, h18_20=0.5)
    verdict = compute_verdict(tmp_path, keys, BATTERY, start="2023-04-30", load=[10_000] * 48, price=price)
    april_peak_w, may_peak_w = verdict.plan.bill["peak_w"]
    assert april_peak_w < 11_000  # the load, and a margin for the error of a forecast from under a day of readings
    assert may_peak_w == pytest.approx(20_000)
    assert verdict.plan.build_table(3600.0 * np.array([26, 27]))["battery_w"].max() == pytest.approx(10_000)


def test_lossless_battery_does_not_discharge_at_flat_price(tmp_path):
    verdict = compute_verdict(tmp_path, "price = 0.2", BATTERY, load=[10_000] * 12)
    assert verdict.plan.table["battery_w"].min() >= -1e-3
