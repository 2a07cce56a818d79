"""Users' battery policies in `[power]`, against hand calculations. All data is synthetic."""

import numpy as np
import pandas as pd
import pytest

from flows.errors import InputError
from flows.run_config import configure_site_run
from flows.runner import compute_results, execute_run
from forecast.day_ahead import forecast_day_ahead
from joulery_values.units import J_PER_KWH
from optim.result import PolicyError
from optim.site import BatteryDecision, run_policy
from optim.site.rolling import Controller, RollingSettings, SiteHistory, operate_battery
from simcore.facility import Battery, Site, Tariff
from simcore.steps import StepPower

POLICIES = """
def follow_clock(view):
    view.cap_w[:] = view.recent_price_per_j[:] = view.recent_load_w[:] = 0  # must not reach the simulator
    return {2: 1e4, 3: 1e4, 18: -1e4, 19: -1e4}.get(view.local_time.hour, 0)

def discharge(view):
    return -1e9

def return_nan(view):
    return float("nan")
"""
BATTERY = "[power.battery]\ncapacity_kwh = 20\npower_w = 10000\nefficiency = 1\ninitial_charge = 0"
SETTINGS = RollingSettings(horizon_s=12 * 3600)


def configure_site(directory, *names, battery=BATTERY):
    """Configure two days of 10 kW. Each has a cheap and an expensive period, and the cap dips in the last of those."""
    hours, times = np.arange(48), pd.date_range("2023-04-03", periods=48, freq="h", tz="UTC")
    price = np.select([np.isin(hours % 24, [2, 3]), np.isin(hours % 24, [18, 19])], [0.1, 0.5], 0.2)
    columns = {
        "load": {"watts": 1e4},
        "price": {"price (EUR/kWh)": price},
        "cap": {"watts": 3e4 - 25e3 * (hours == 43)},
    }
    for key, column in columns.items():
        pd.DataFrame({"time": times, **column}).to_csv(directory / f"{key}.csv", index=False)
    (directory / "policies.py").write_text(POLICIES)
    keys = [f'{key} = "{key}.csv"' for key in columns] + [
        f'user_policies.{name} = "policies.py:{name}"' for name in names
    ]
    (directory / "site.toml").write_text("\n".join(["[power]", *keys, battery]))
    return configure_site_run(directory / "site.toml", directory / "out")


def build_history(load_w, price_per_kwh):
    load, price = (StepPower(3600 * np.arange(len(values)), values) for values in (load_w, price_per_kwh / J_PER_KWH))
    site = Site(load, 48 * 3600, battery=Battery(100 * J_PER_KWH, 5e4), tariff=Tariff(price, demand_charge_per_w=0.01))
    return SiteHistory(site, start_s=24 * 3600)


def test_policies_are_billed_beside_plan_without_changing_it(tmp_path):
    run = execute_run(configure_site(tmp_path, "follow_clock", "discharge"))
    summary, table = run.summary["power"], pd.read_csv(tmp_path / "out/power/policies.csv", index_col="policy")
    rows = summary["policies"]
    assert list(rows) == list(table.index) == ["plan", "usual", "perfect_foresight", "follow_clock", "discharge"]
    assert rows["follow_clock"]["cost_saving"] == pytest.approx(2 * 20 * (0.5 - 0.1))
    assert table["over_cap_s"].tolist() == [0, 3600, 0, 0, 3600] and summary["passed"]
    assert rows["discharge"] == pytest.approx(rows["usual"])
    assert rows["plan"]["cost_saving"] == summary["cost_saving"]
    assert rows["perfect_foresight"]["cost_saving"] == pytest.approx(summary["perfect_foresight_saving"])
    assert "Battery policies" in (tmp_path / "out/report.html").read_text()
    verdict = compute_results(configure_site(tmp_path)).verdict
    assert verdict.plan.totals.total_cost == summary["total_cost"]
    assert pd.read_csv(tmp_path / "out/power/battery.csv")["battery_w"].to_numpy() == pytest.approx(
        verdict.battery_plan["battery_w"].to_numpy()
    )


def test_invalid_policy_is_named(tmp_path):
    with pytest.raises(InputError, match=r"user_policies.return_nan: at 0 s, battery_w must be one finite number"):
        compute_results(configure_site(tmp_path, "return_nan"))
    with pytest.raises(InputError, match=r"there is no \[power.battery\]"):
        configure_site(tmp_path, "discharge", battery="")


def test_view_suffices_to_reproduce_built_in_controller():
    rng = np.random.default_rng(0)
    history = build_history(rng.uniform(9e4, 11e4, 48), rng.uniform(0.1, 0.4, 72))
    controller = Controller(history.site)

    def plan_step(view):
        plan = controller.plan_setpoints(view, view.stored_j, view.month_peak_w, view.month_end_s)
        return BatteryDecision(plan.battery_w[0], plan.solar_limit_w[0], plan.peak_target_w[0], plan.cap_reserve_j[0])

    expected = operate_battery(history, forecast_day_ahead, SETTINGS).setpoints
    for name, values in vars(run_policy(history, plan_step, forecast_day_ahead, SETTINGS)).items():
        assert values == pytest.approx(getattr(expected, name))


def test_view_is_independent_of_future_load_and_unpublished_prices():
    load_w, price = np.arange(48.0) + 1e5, np.linspace(0.1, 0.4, 72)
    views = []
    for factor in (1, 2):
        history = build_history(np.r_[load_w[:30], factor * load_w[30:]], np.r_[price[:48], factor * price[48:]])
        run_policy(history, lambda view: views.append(view) or 1e3, forecast_day_ahead)
    original, changed = views[6], views[24 + 6]
    np.testing.assert_equal(vars(original) | {"random": None}, vars(changed) | {"random": None})
    assert original.random.random() == changed.random.random() and views[0].state is original.state is not changed.state
    assert all(value.base is None for value in vars(changed).values() if isinstance(value, np.ndarray))
    assert original.time_s == 6 * 3600 and original.recent_load_w == pytest.approx(load_w[:30])
    assert views[7].recent_load_w[-1] != views[24 + 7].recent_load_w[-1]


@pytest.mark.parametrize("decision", [None, "1", np.zeros(2), np.inf, BatteryDecision(0, solar_limit_w=-1)])
def test_invalid_decision_is_rejected(decision):
    with pytest.raises(PolicyError, match="must be one"):
        run_policy(build_history(np.ones(48), np.ones(72)), lambda view: decision, forecast_day_ahead)
