"""A new workload needs one directory, here tests/toy_workload, and one line in the registry."""

import pytest

from flows.run_config import configure_site_run
from flows.runner import execute_run
from flows.workloads.registry import WORKLOADS


@pytest.fixture
def plan_heater(tmp_path, monkeypatch):
    monkeypatch.setitem(WORKLOADS, "heater", "toy_workload.workload:HeaterWorkload")

    def plan_heater(keys=""):
        (tmp_path / "site.toml").write_text(f"[power]\ncap_w = 1000\npue = 2\n[heater]\nenergy_j = 1.8e6\n{keys}")
        return execute_run(configure_site_run(tmp_path / "site.toml", tmp_path / "out"))

    return plan_heater


def test_new_workload_appears_in_budget_and_report(plan_heater):
    run = plan_heater()
    assert run.passed and run.summary["heater"]["power_w"] == 500
    assert run.summary["power"]["energy_kwh"] == pytest.approx(1)
    assert run.table("power/plan.csv")["heater_w"][0] == run.table("heater/plan.csv")["power_w"][0] == 500
    report = (run.folder / "report.html").read_text()
    assert all(text in report for text in ("Heater: switch it on.", "always 1 kW", "It draws 500 W."))


def test_new_workload_counts_in_verdict(plan_heater):
    run = plan_heater("min_power_w = 600")
    assert not run.passed and run.summary["power"]["most_over_cap_w"] == 200
