"""`[power.forecast]`, on synthetic data."""

import numpy as np
import pandas as pd
import pytest

from flows.errors import InputError
from flows.run_config import configure_site_run
from flows.runner import compute_results

SITE = """[power]
load = "load.csv"
price = 0.1
validate_last = "3h"
[power.forecast]
model = "linear"
known = "heat.csv"
"""
BATTERY = "[power.battery]\ncapacity_kwh = 10\npower_w = 5000\n"


def test_battery_plan_follows_known_covariate(tmp_path):
    time = pd.date_range("2027-03-01", periods=30 * 24, freq="h", tz="UTC")
    heat = np.random.default_rng(0).normal(size=len(time))
    pd.DataFrame({"time": time, "watts": 10_000 + 1000 * heat})[:-48].to_csv(tmp_path / "load.csv", index=False)
    pd.DataFrame({"time": time, "heat": heat}).to_csv(tmp_path / "heat.csv", index=False)
    (tmp_path / "site.toml").write_text(SITE + BATTERY)
    verdict = compute_results(configure_site_run(tmp_path / "site.toml", tmp_path / "out")).verdict
    assert np.corrcoef(verdict.battery_plan["load_w"], heat[-48:-24])[0, 1] > 0.8


def test_forecast_requires_battery(tmp_path):
    (tmp_path / "site.toml").write_text(SITE)
    with pytest.raises(InputError, match=r"there is no \[power.battery\]"):
        configure_site_run(tmp_path / "site.toml", tmp_path / "out")
