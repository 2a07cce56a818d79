"""The report and the exports of a site with a load and a battery, and no sections."""

import re
import shutil
import subprocess
from dataclasses import replace

import battery_site
import numpy as np
import pandas as pd
import pytest

from flows.publishing import build_outputs
from flows.report.page import Chart, Table
from flows.run_config import configure_site_run
from flows.runner import compute_results
from flows.site.battery_exports import build_battery_exports
from flows.site.battery_report import describe_next_action
from flows.site.cost_report import describe_saving
from flows.site.exports import build_exports
from flows.site.overview import build_overview
from flows.site.textfile import render_textfile
from flows.workloads.exports import ExportContext, Exports

NOW_S = battery_site.END.timestamp()


def plan_site(directory, **overrides):
    overrides = {f"power.{key}": value for key, value in overrides.items()}
    config = configure_site_run(battery_site.write_site(directory), directory / "out", overrides=overrides)
    run = compute_results(config)
    return run.verdict, build_outputs(config, run, build_exports(run.results, run.verdict, "t", NOW_S, {}))


@pytest.fixture(scope="module")
def planned(tmp_path_factory):
    return plan_site(tmp_path_factory.mktemp("site"))


def parse_gauges(text, metric):
    return [float(value) for value in re.findall(rf"^{metric}{{.*}} (\S+)$", text, re.MULTILINE)]


def build_setpoints(labels):
    columns = {"battery_w": [1500.5, -2000, 0], "grid_limit_w": [np.inf, 9e3, 9e3], "reserve_kwh": 1, "battery_kwh": 2}
    return pd.DataFrame({"start": labels[:-1], "end": labels[1:], **columns})


def test_exports_equal_planned_setpoints(planned):
    verdict, outputs = planned
    files, plan = outputs["exports"].files, verdict.battery_plan
    rows = [line.split(",") for line in files["exports/battery.csv"].decode().splitlines()]
    assert rows[0][:4] == ["start", "end", "battery_w", "grid_limit_w"]
    assert pd.Timestamp(rows[1][0]) == battery_site.END
    assert [float(row[2]) for row in rows[1:]] == plan["battery_w"].tolist()
    text = files["exports/joulery.prom"].decode()
    step_count = (plan["time_s"] < 7200).sum()
    assert parse_gauges(text, "joulery_battery_setpoint_watts") == plan["battery_w"][:step_count].tolist()
    assert parse_gauges(text, "joulery_battery_grid_limit_watts") == plan["grid_limit_w"][:step_count].tolist()
    assert parse_gauges(text, "joulery_plan_expiry_timestamp_seconds") == [NOW_S + 7200]


def test_gauges_cover_two_replanning_intervals():
    labels = [f"2026-01-01T0{hour}:00:00+01:00" for hour in range(1, 5)]
    exports = build_battery_exports(build_setpoints(labels), 3600, ExportContext(0, 0))
    text, start_s = render_textfile(exports.samples, "t"), 1767225600
    assert parse_gauges(text, "joulery_battery_step_start_timestamp_seconds") == [start_s, start_s + 3600]
    assert parse_gauges(text, "joulery_battery_step_end_timestamp_seconds") == [start_s + 3600, start_s + 7200]
    assert parse_gauges(text, "joulery_battery_reserve_joules") == [3.6e6, 3.6e6]
    assert 'joulery_battery_grid_limit_watts{site="t",step="0"} +Inf' in text
    assert not exports.warnings
    if shutil.which("promtool"):
        checked = subprocess.run(["promtool", "check", "metrics"], input=text, capture_output=True, text=True)
        assert (checked.returncode, checked.stdout + checked.stderr) == (0, "")


def test_undated_plan_starts_at_modification_time_and_expires_with_last_step():
    exports = build_battery_exports(build_setpoints([500, 560, 620, 680]), 3600, ExportContext(9000, 7000))
    text = render_textfile(exports.samples, "t")
    assert parse_gauges(text, "joulery_battery_step_start_timestamp_seconds") == [7000, 7060, 7120]
    assert parse_gauges(text, "joulery_plan_expiry_timestamp_seconds") == [7180]
    assert "time_zone" in exports.warnings[0]


def test_failed_plan_has_no_exports_and_no_saving(tmp_path):
    _, outputs = plan_site(tmp_path, cap_w=1000)
    section = outputs["power"].section
    assert section.failures and "exports" not in outputs
    assert (section.actions, section.metrics) == ([], [])


def test_saving_causes_sum_to_total(planned):
    causes, foresight = describe_saving(planned[0])
    labels = re.findall(r"(energy cost|demand charge|carbon cost|battery wear) -?\d", causes)
    assert labels == ["energy cost", "demand charge", "carbon cost", "battery wear"]
    total, *parts, bound = (
        float(amount.replace(",", "")) for amount in re.findall(r"-?[\d,]+\.\d\d", causes + foresight)
    )
    assert sum(parts) == pytest.approx(total, abs=0.02)
    assert 0 < total <= bound


def test_overview_of_load_only_site(planned):
    verdict, outputs = planned
    overview = build_overview({}, verdict, Exports(script_expiries_s=[NOW_S + 60]), [], NOW_S)
    assert overview.next_action == outputs["power"].section.actions[0]
    assert overview.savings[0][:2] == ("Cost saved", f"{verdict.savings.total:,.2f} EUR")
    assert overview.savings[1][:2] == ("Energy saved", "0 kWh")  # the battery is lossless
    assert (overview.costs, overview.expires_s) == ([], NOW_S + 60)
    assert "backtest on the load file" in overview.uncertainty
    assert "Uncalibrated" not in overview.uncertainty


def test_next_action_has_its_energy_and_time(planned):
    verdict = planned[0]
    plan = verdict.battery_plan.assign(battery_kwh=0.0, grid_limit_w=np.inf)
    assert next(describe_next_action(replace(verdict, battery_plan=plan))).startswith("Battery: stay idle until")
    plan.loc[4:, "battery_kwh"], plan.loc[3, "battery_kwh"], plan["grid_limit_w"] = 10, 4, 12_000
    assert list(describe_next_action(replace(verdict, battery_plan=plan))) == [
        "Battery: charge 10.0 kWh at up to 6.00 kW, from 2026-04-02 02:00 UTC to 2026-04-02 04:00 UTC. "
        "For now, discharge whenever the meter would exceed 12.0 kW."
    ]


def test_report_has_monthly_bill_and_no_workload_terms(planned):
    section = planned[1]["power"].section
    bill = next(block for block in section.blocks if isinstance(block, Table) and block.title == "The bill by month")
    assert [row[0] for row in bill.rows] == ["2026-03", "2026-04"]
    assert bill.rows[1][-1] == battery_site.DAILY_BILL
    assert len([block for block in section.blocks if isinstance(block, Chart)]) == 4
    assert not re.findall(r"(?i)workload|PUE|hardware|\bjobs?\b|\bparts\b", repr(section))
