"""The site's one budget, end to end."""

import numpy as np
import pandas as pd
import pytest
import whole_site
from whole_site import CAP, COUNTS

from flows import InputError
from flows.run_config import configure_site_run
from flows.runner import compute_results, execute_run, ingest_inputs

WORKLOAD_COLUMNS = ["services_w", "ddc_w", "workflows_w", "batch_w"]
FLEXIBLE_ONLY = {"services": None, "ddc": None}
BATCH_ONLY = FLEXIBLE_ONLY | {"workflows": None}


def plan_test_site(directory, **changes):
    return execute_run(configure_site_run(whole_site.write_site(directory, **changes), directory / "out", 0))


@pytest.fixture(scope="module")
def site_run(tmp_path_factory):
    return plan_test_site(tmp_path_factory.mktemp("whole"))


def test_plan_holds_cap_that_baseline_exceeds(site_run):
    power = site_run.table("power.csv")
    assert site_run.passed
    assert set(power["cap_w"]) == set(CAP.values())
    assert (power["total_w"] <= power["cap_w"]).all()
    assert (power["usual_total_w"] > power["cap_w"]).any()
    assert power["total_w"].tolist() == pytest.approx((1.25 * power[WORKLOAD_COLUMNS].sum(axis=1)).tolist())


def test_workload_energy_matches_its_simulation(site_run):
    power = site_run.table("power.csv")
    energy_j = power[WORKLOAD_COLUMNS][:-1].T @ np.diff(power["time_s"])
    assert site_run.summary["power"]["end_s"] == 600
    assert energy_j["services_w"] == pytest.approx(site_run.summary["services"]["energy_j"])
    assert energy_j["ddc_w"] == pytest.approx(site_run.summary["ddc"]["policies"]["plan"]["energy_j"])
    # The meter shows 200 W for mosaic and 400 W for train, above the 100 W at which a node idles.
    assert energy_j["workflows_w"] == pytest.approx(60 * 50 * 200, rel=1e-3)
    assert energy_j["batch_w"] == pytest.approx(30 * 50 * 4 * 400 + 24 * 100 * 600, rel=1e-3)


@pytest.mark.parametrize("name", ["allotted", "plan"])
def test_allocations_sum_to_cap(site_run, name):
    table = site_run.table(f"power/{name}.csv")
    assert set(table["cap_w"]) == set(CAP.values())
    assert table[WORKLOAD_COLUMNS].sum(axis=1).tolist() == pytest.approx((table["cap_w"] / 1.25).tolist())
    assert table["workflows_w"].max() == pytest.approx(10 * 200, rel=1e-3)  # only ten tasks can run at once


def test_lower_cap_delays_only_flexible_workloads(site_run, tmp_path):
    tight = plan_test_site(tmp_path, cap=CAP | {0: 14_000, 200: 12_000})
    assert tight.passed
    assert tight.summary["workflows"]["makespan_s"] > site_run.summary["workflows"]["makespan_s"]
    assert tight.table("batch/jobs.csv")["start_s"].mean() > site_run.table("batch/jobs.csv")["start_s"].mean()
    for name in ("services/services.csv", "services/power_by_policy.csv", "services/awake.csv", "ddc/held.csv"):
        pd.testing.assert_frame_equal(tight.table(name), site_run.table(name))


def test_reserve_uses_only_past_demand(site_run, tmp_path):
    surged = plan_test_site(tmp_path, counts=np.r_[COUNTS[:-60], 4 * COUNTS[-60:]], workflows=None, batch=None)
    (before, horizon), (after, raised) = (
        [run.table(f"power/{name}.csv")[WORKLOAD_COLUMNS[:2]].iloc[0] for name in ("allotted", "plan")]
        for run in (site_run, surged)
    )
    assert after.tolist() == before.tolist()
    assert (raised > horizon).all()


def test_demand_surge_over_cap_fails_validation(tmp_path):
    """The workflows fill the headroom, which the usual demand leaves them."""
    site = {"power": {"margin": 0}, "cap": {0: 10_550}, "batch": None}
    assert plan_test_site(tmp_path / "calm", **site).passed
    run = plan_test_site(tmp_path, counts=np.r_[COUNTS[:-45], 4 * COUNTS[-45:-35], COUNTS[-35:]], **site)
    power = run.table("power.csv")
    assert not run.passed
    assert (power["total_w"] > power["cap_w"]).any()
    assert "Raise margin" in run.summary["power"]["failures"][0]


def test_totals_match_hand_calculation(tmp_path):
    """One job of 2 nodes at 500 W for an hour. The cap holds it back for half an hour, out of the dearest power."""
    site = whole_site.write_site(
        tmp_path,
        cap={0: 1000, 1800: 4000},
        power={"pue": 2, "price": "price.csv", "carbon": 500},
        batch={"jobs": "jobs.csv", "nodes": 2, "busy_w": 500},
        attribution=None,
        **BATCH_ONLY,
    )
    (tmp_path / "jobs.csv").write_text("job,submit,runtime_s,limit_s,nodes\n1,2026-03-03 16:00,3600,4000,2\n")
    pd.DataFrame({"time": whole_site.convert_to_timestamps([0, 1800]), "price": [0.5, 0.1]}).to_csv(
        tmp_path / "price.csv", index=False
    )
    summary = execute_run(configure_site_run(site, tmp_path / "out", 0)).summary["power"]
    idle_kwh, busy_kwh = 0.2, 1.0  # at the meter, in half an hour
    assert summary["energy_kwh"] == pytest.approx(idle_kwh + 2 * busy_kwh)
    assert summary["usual_energy_kwh"] == pytest.approx(summary["energy_kwh"])  # work put off is no saving
    assert summary["cost"] == pytest.approx(0.5 * idle_kwh + 0.1 * 2 * busy_kwh)
    assert summary["usual_cost"] == pytest.approx(0.5 * busy_kwh + 0.1 * (busy_kwh + idle_kwh))
    assert summary["co2_kg"] == pytest.approx(0.5 * 2.2)
    assert (summary["over_cap_s"], summary["usual_over_cap_s"], summary["usual_most_over_cap_w"]) == (0, 1800, 1000)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"cap": CAP | {200: 5000}}, "With all flexible work stopped"),
        ({"cap": CAP | {3600: 1000}, **BATCH_ONLY}, "with no work at all"),
        ({"cap": {0: 3500}, **BATCH_ONLY}, "no job could start"),
        ({"cap": {0: 40_000, 100: 3500}, **BATCH_ONLY}, "could never start"),
        ({"cap": {0: 3100}, **FLEXIBLE_ONLY}, "The workflows cannot run"),
    ],
)
def test_failure_is_reported_first(tmp_path, changes, cause):
    run = plan_test_site(tmp_path, **changes)
    assert not run.passed
    assert any(cause in failure for failure in run.summary["power"]["failures"])
    assert not (run.folder / "exports").exists()
    page = (run.folder / "report.html").read_text()
    assert page.index("failed its validation") < page.index(cause) < page.index("<table")
    assert "What to do" not in page


def test_infeasible_workload_draws_floor_power(tmp_path):
    run = plan_test_site(tmp_path, cap={0: 5000}, workflows=None)
    assert "batch" not in run.summary
    assert set(run.table("power.csv")["batch_w"][:-1]) == {24 * 100}


def test_failed_plan_exits_with_status_3(tmp_path, joulery):
    site = whole_site.write_site(tmp_path, cap=CAP | {3600: 1000}, attribution=None, **BATCH_ONLY)
    status, out, _ = joulery("plan", site, "--out", tmp_path / "out")
    assert status == 3
    assert out.lstrip().startswith("This plan failed its validation")


def test_site_without_cap_has_totals(tmp_path):
    run = plan_test_site(tmp_path, power={"cap": None})
    assert run.passed
    assert np.isinf(run.table("power.csv")["cap_w"]).all()
    assert run.summary["workflows"]["makespan_s"] == pytest.approx(6 * 50)


def test_log_with_other_dates_keeps_them_and_is_at_rest(tmp_path):
    site = whole_site.write_site(tmp_path, ddc=None, workflows=None)
    (tmp_path / "jobs.txt").write_text((tmp_path / "jobs.txt").read_text().replace("2026-03-03", "2026-02-01"))
    run = execute_run(configure_site_run(site, tmp_path / "out"))
    summary = run.summary["power"]
    assert (summary["starts_s"], summary["end_s"]) == ({"services": 0, "batch": -30 * 86400}, 600)
    assert set(run.table("power.csv")["batch_w"]) == {24 * 100}
    assert any("[batch] ends long before" in warning for warning in summary["warnings"])


def test_own_caps_keep_their_dates(tmp_path):
    own_cap = {"cap": "own.csv"}
    site = whole_site.write_site(tmp_path, {-86_400: 40_000}, batch=own_cap, workflows=own_cap, ddc=None)
    (tmp_path / "jobs.txt").write_text((tmp_path / "jobs.txt").read_text().replace("T16:", "T12:"))
    times = whole_site.convert_to_timestamps([-86_400, 1200, 1800])
    pd.DataFrame({"time": times, "watts": [30_000, 5000, 30_000]}).to_csv(tmp_path / "own.csv", index=False)
    results = compute_results(configure_site_run(site, tmp_path / "out")).results
    limit, cap = results["batch"].reservation.reserve.horizon, results["workflows"].cap
    assert limit.times_s[limit.watts == 5000].tolist() == [600]
    assert cap.times_s[cap.watts == 5000].tolist() == [1200]


def write_long_log_site(directory, **power):
    """Its first job fills the machine two hours before the services' simulation. The cap's times are elapsed."""
    site = whole_site.write_site(directory, power=power or {"pue": 1.25}, attribution=None, ddc=None, workflows=None)
    with (directory / "jobs.txt").open("a") as log:
        log.write("99|train|COMPLETED|24|50|2026-03-03T14:00:00|1\n")
    (directory / "cap.csv").write_text("time,watts\n0,40000\n200,14000\n400,40000\n")
    return site


@pytest.fixture(scope="module")
def long_log(tmp_path_factory):
    directory = tmp_path_factory.mktemp("long")
    return execute_run(configure_site_run(write_long_log_site(directory), directory / "out"))


def test_elapsed_cap_times_count_from_services_simulation(long_log):
    assert long_log.table("power/allotted.csv").query("cap_w == 14_000")["start"].min() == pd.Timestamp(
        "2026-03-03T16:03:20Z"
    )


def test_services_draw_power_over_whole_window(long_log):
    power, summary = long_log.table("power.csv"), long_log.summary
    assert power["services_w"].min() >= summary["services"]["floor_w"] > 0
    mean_w = np.diff(power["time_s"]) @ power["services_w"][:-1] / summary["power"]["end_s"]
    assert mean_w == pytest.approx(summary["services"]["energy_j"] / 600, rel=0.1)
    assert summary["power"]["peak_w"] == pytest.approx(power["total_w"].max())


def test_validate_last_sets_window_of_every_workload(tmp_path):
    site = write_long_log_site(tmp_path, validate_last="5min")
    site.write_text(site.read_text().replace('validate_last = "10min"', ""))
    summary = execute_run(configure_site_run(site, tmp_path / "out")).summary
    assert (summary["power"]["time_0"], summary["power"]["now_s"]) == ("2026-03-03T16:05:00+00:00", 300)
    assert (summary["services"]["validation_s"], summary["power"]["starts_s"]["batch"]) == (300, -7500)


@pytest.mark.parametrize(
    ("key", "times_s", "message"),
    [
        ("price", [-7200, -5400], "it ends at 2026-03-03 15:30 UTC"),
        ("carbon", [-7200, -5400], "it ends at 2026-03-03 15:30 UTC"),
        ("price", [-3600, 3600], "it starts at 2026-03-03 15:00 UTC"),
        ("cap", [0, 3600], "it starts at 2026-03-03 16:00 UTC"),
        ("cap", [-400_000, -390_000], "long before the validation window"),
    ],
)
def test_file_that_does_not_cover_window_is_rejected(tmp_path, key, times_s, message):
    site = write_long_log_site(tmp_path, **{key: "short.csv"})
    column = {"price": "price_per_kwh", "carbon": "gco2_per_kwh", "cap": "watts"}[key]
    table = pd.DataFrame({"time": whole_site.convert_to_timestamps(times_s), column: [200, 300]})
    table.to_csv(tmp_path / "short.csv", index=False)
    with pytest.raises(InputError, match=rf"short\.csv: .*{message}"):
        ingest_inputs(configure_site_run(site, tmp_path / "out"))


def test_dated_files_stay_aligned_with_undated_traces(tmp_path):
    site = whole_site.write_site(tmp_path, power={"price": "price.csv"}, batch=None, **FLEXIBLE_ONLY)
    pd.DataFrame({"time": whole_site.convert_to_timestamps([-3600, 0]), "price": [9, 2]}).to_csv(
        tmp_path / "price.csv", index=False
    )
    summary = execute_run(configure_site_run(site, tmp_path / "out", 0)).summary["power"]
    assert summary["cost"] == pytest.approx(2 * summary["energy_kwh"])
    assert "starts with cap.csv, at 2026-03-03T16:00" in summary["warnings"][-1]


def test_report_uses_daylight_saving_time(tmp_path):
    dip_s = (pd.Timestamp("2026-03-30T17:00+02:00") - whole_site.START).total_seconds()
    power = {"time_zone": "Europe/Berlin", "plan_for": "30d"}
    run = plan_test_site(tmp_path, cap={0: 40_000, dip_s: 14_000}, power=power, attribution=None, **BATCH_ONLY)
    assert "from 2026-03-30 17:00+02:00 on" in run.sections[0].actions[-1]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"power": {"pue": 0.8}}, r"\[power\].*pue"),
        ({"power": {"carbon": -1}}, "below zero"),
        ({"power": {"cap": "none.csv"}}, "none.csv"),
        ({"batch": {"time_zone": None}}, r"Set time_zone in \[batch\]"),
        ({**BATCH_ONLY, "batch": None}, r"nothing draws from \[power\]"),
    ],
)
def test_invalid_settings_are_rejected_before_planning(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        ingest_inputs(configure_site_run(whole_site.write_site(tmp_path, **changes), tmp_path / "out", 0))
