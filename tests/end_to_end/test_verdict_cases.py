"""The sites in the shared cases/verdict, on which version 0.2.0 gave a wrong verdict, export or total."""

import re
import time

import numpy as np
import pytest

from flows import InputError
from flows.run_config import configure_site_run
from flows.runner import execute_run

POPCORNS = {"services.hardware": "popcorns"}  # the cases state their figures for the paper's hardware


@pytest.fixture
def plan_case(shared, tmp_path):
    def plan_case(name, site="site.toml", overrides=None):
        path = shared / "cases/verdict" / name / site
        return execute_run(configure_site_run(path, tmp_path / site, overrides=overrides or {}))

    return plan_case


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("unsimulated-dip-defaults", "2027-01-06 04:"),
        ("coming-cap", "coming horizon.*against 2.00 kW"),
        ("per-process-watts", "batch"),
        ("running-job", "coming horizon.*900"),
    ],
)
def test_case_fails(plan_case, name, cause):
    run = plan_case(name)
    assert re.search(cause, " ".join(run.failures))
    assert not (run.folder / "exports").exists()


def test_unsimulated_dip_fails_and_counts_services(plan_case):
    run = plan_case("unsimulated-dip", overrides=POPCORNS)
    assert not run.passed
    assert run.summary["power"]["energy_kwh"] == pytest.approx(20, rel=0.1)


def test_peak_does_not_depend_on_window(plan_case):
    long, short = (plan_case("averaged-peak", site).summary["power"] for site in ("site.toml", "site-10min.toml"))
    assert (long["passed"], short["passed"]) == (False, False)
    assert long["peak_w"] == pytest.approx(short["peak_w"], rel=0.02)


@pytest.mark.parametrize(
    ("name", "start", "end"),
    [
        ("dip-beyond-plan", "2027-01-07T16:55:00", "2027-01-07T19:00:00"),
        ("plan-starts-in-past", "2027-01-06T12:00:00", "2027-01-06T13:00:00"),
    ],
)
def test_coming_dip_is_reserved(plan_case, name, start, end):
    assert f"\nreserve {start} {end} " in (plan_case(name).folder / "exports/slurm-reservations.sh").read_text()


def test_old_trace_gives_expired_textfile(plan_case):
    text = (plan_case("stale-trace-fresh-expiry").folder / "exports/joulery.prom").read_text()
    assert time.gmtime(int(re.search(r"^joulery_plan_expiry.* (\d+)$", text, re.MULTILINE)[1])).tm_year == 2020


def test_tariff_for_other_dates_is_rejected(plan_case):
    with pytest.raises(InputError, match="2026-01-06"):
        plan_case("tariff-other-dates")


def test_dated_traces_keep_their_dates(plan_case):
    starts_s = plan_case("ddc-shifted").summary["power"]["starts_s"]
    assert starts_s["services"] - starts_s["ddc"] == 50 * 60


def test_totals_below_idle_power(plan_case):
    summary = plan_case("below-idle-totals").summary["power"]
    assert (summary["peak_w"], summary["most_over_cap_w"], summary["over_cap_s"]) == (400, 100, 3600)


def test_power_table_has_closing_row(plan_case):
    power = plan_case("no-final-row").table("power.csv")
    assert np.diff(power["time_s"]) @ power["total_w"][:-1] == 100 * 100


def test_zero_demand_keeps_one_server_per_role_awake(plan_case):
    assert set(plan_case("zero-demand", overrides=POPCORNS).table("services/plan.csv")["servers"]) == {2}
