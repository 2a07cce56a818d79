"""Sweeps of a battery's capacity."""

import battery_site
import numpy as np
import pytest

from flows.sweep.battery_sizing import CAPACITY_KEY, build_sizing_section, build_sizing_table
from flows.sweep.comparison import Comparison
from flows.sweep.measures import RunMeasures
from flows.sweep.scenarios import Scenario
from flows.sweep.sweep import SweepConfig, execute_sweep


def build_comparison(rows):
    """Each row has a capacity, a power, a saving and whether the scenario passed."""
    scenarios, results = [], {}
    for number, (capacity_kwh, power_w, saving, has_passed) in enumerate(rows, 1):
        values = {CAPACITY_KEY: str(capacity_kwh), "power.battery.power_w": str(power_w)}
        scenarios.append(Scenario(number, values, {"power": {"currency": "EUR"}}))
        measures = {("power", "cost_saving"): saving, ("power", "total_cost"): 100 - saving}
        results[number, 0] = RunMeasures(measures, failures=() if has_passed else ("over the cap",), window_s=86400)
    return Comparison(scenarios, [0], results)


def test_marginal_saving_compares_passing_capacities_of_equal_power():
    comparison = build_comparison(
        [(40, 1, 16, True), (10, 1, 10, True), (5, 1, 99, False), (10, 2, 3, True), (20, 2, 8, True)]
    )
    table = build_sizing_table(comparison)
    assert table["scenario"].tolist() == [3, 2, 1, 4, 5]
    assert table["marginal_saving_per_kwh"].tolist() == pytest.approx([np.nan, np.nan, 0.2, np.nan, 0.5], nan_ok=True)
    answer = build_sizing_section(comparison, table).answer
    assert "largest saving is 16.00 EUR in 1 d, at 40 kWh" in answer
    assert "smallest capacity that passes is 10 kWh" in answer


def test_no_capacity_is_recommended_if_all_fail():
    comparison = build_comparison([(5, 1, 1, False), (10, 1, 2, False)])
    assert build_sizing_section(comparison, build_sizing_table(comparison)).answer.startswith("No capacity passed")


def test_saving_stops_growing_at_peak_energy(tmp_path):
    """Each of three days has 20 kWh at a price that is 0.40 higher."""
    vary = {CAPACITY_KEY: [0, 10, 20, 40], "power.demand_charge": [0], "power.battery.wear_cost": [0]}
    run = execute_sweep(SweepConfig(battery_site.write_site(tmp_path), vary, tmp_path / "out", range(2), workers=1))
    table = run.table("battery.csv")
    assert table["cost_saving"].tolist() == pytest.approx([0, 12, 24, 24], abs=0.3)
    assert table["marginal_saving_per_kwh"][1:].tolist() == pytest.approx([1.2, 1.2, 0], abs=0.03)
    assert run.table("runs.csv")["status"].tolist() == ["ok"] * 8
