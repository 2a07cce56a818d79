"""The report's first screen, and the times and links of its evidence, on nodes of 100 W idle and 500 W busy."""

from datetime import UTC, datetime

import pytest

from flows.report.time_axis import build_time_axis
from flows.run_config import configure_site_run
from flows.runner import execute_run, run_stage

JOBS = """JobIDRaw|Submit|Start|ElapsedRaw|TimelimitRaw|NNodes
1|2020-01-01T00:00:00|2020-01-01T00:00:00|3600|90|1
2|2020-01-01T00:00:00|2020-01-01T02:00:00|3600|90|1
"""
BATCH = """[batch]
jobs = "jobs.txt"
time_zone = "UTC"
nodes = 2
node_names = "n[1-2]"
idle_w = 100
busy_w = 500
compare = false
shed = false
"""


def plan_site(directory, power_table):
    (directory / "jobs.txt").write_text(JOBS)
    (directory / "site.toml").write_text(power_table + BATCH)
    return execute_run(configure_site_run(directory / "site.toml", directory / "out"))


@pytest.fixture(scope="module")
def site_run(tmp_path_factory):
    power_table = '[power]\ncap_w = 5000\npue = 1.5\nprice = 0.2\ntime_zone = "Europe/Berlin"\n'
    return plan_site(tmp_path_factory.mktemp("site"), power_table)


def test_site_overview_has_action_saving_cost_and_expiry(site_run):
    overview = site_run.summary["overview"]
    assert overview["passed"] is True
    assert overview["next_action"].startswith("From 2020-01-01 04:00+01:00. Batch: hold")
    assert [metric["label"] for metric in overview["savings"]] == ["Cost saved", "Energy saved"]
    assert [(metric["label"], metric["value"]) for metric in overview["costs"]] == [("Batch: mean wait", "1 h less")]
    assert "simulator's error -1 h" in overview["costs"][0]["detail"]
    assert overview["uncertainty"].startswith("Uncalibrated")
    expiry = datetime.fromisoformat(overview["expires"])
    assert f"{expiry:%Y-%m-%dT%H:%M:%S}" in (site_run.folder / "exports/slurm-reservations.sh").read_text()
    assert site_run.sections[0].overview.valid_until_s == expiry.timestamp()
    assert "had already expired" in site_run.sections[0].overview.validity


def test_batch_energies_are_labelled_by_scope(site_run):
    """Both jobs run in the first hour. At the meter, both nodes then idle until the recorded end at 3 h."""
    energies = {metric.label: metric.value for metric in site_run.sections[-1].metrics if "Energy" in metric.label}
    assert energies == {
        "Energy of the jobs": "1.00 kWh",
        "Energy with idle nodes": "1.00 kWh",
        "Energy at the meter": "2.10 kWh",
    }


def test_csv_links_resolve_in_run_directory(site_run):
    paths = {block.csv_path for section in site_run.sections for block in section.blocks} - {""}
    assert paths >= {"power/totals.csv", "batch/policies.csv", "batch/power.csv"}
    assert all((site_run.folder / path).is_file() for path in paths)


def test_failed_overview_has_cause_and_no_saving(tmp_path):
    run = plan_site(tmp_path, "[power]\ncap_w = 100\n")
    overview = run.summary["overview"]
    assert (overview["passed"], overview["savings"], overview["expires"]) == (False, [], None)
    assert run.failures[0] in overview["next_action"]


def test_overview_without_power_uses_workload_baseline(tmp_path):
    overview = plan_site(tmp_path, "").summary["overview"]
    assert "no site cap" in overview["verdict"]
    assert overview["next_action"].startswith("From 2020-01-01 03:00 UTC. exports/slurm-reservations.sh")
    assert overview["savings"][0]["detail"] == "of IT energy, against the recorded schedule"


def test_analysis_has_no_verdict(tmp_path):
    (tmp_path / "sweep.csv").write_text(
        "application,cap_w,power_w,runtime_s\na,100,100,20\na,150,140,12\na,200,180,10\n"
    )
    run = run_stage("caps", tmp_path / "out", sweep=tmp_path / "sweep.csv")
    assert (run.summary["overview"]["passed"], run.summary["overview"]["verdict"]) == (None, run.sections[0].answer)
    assert run.sections[0].overview is None


@pytest.mark.parametrize(
    ("start", "site_zone", "utc_hour", "expected_zone"),
    [
        ("2020-01-01T12:00:00+02:00", None, 10, "+02:00"),
        ("2020-01-01T12:00:00+02:00", "Europe/Athens", 10, "Europe/Athens"),
        ("2020-01-01T12:00:00+00:00", None, 12, "UTC"),
        ("2020-01-01T12:00:00", "Europe/Athens", 12, None),
    ],
)
def test_dated_axis_has_epoch_times_and_zone(start, site_zone, utc_hour, expected_zone):
    axis = build_time_axis(start, 3600, "the start", site_zone)
    assert axis.convert_times([60]).tolist() == [datetime(2020, 1, 1, utc_hour, 1, tzinfo=UTC).timestamp()]
    assert axis.zone == expected_zone


def test_undated_axis_has_elapsed_times():
    axis = build_time_axis(500, 36_000, "the start")
    assert (axis.convert_times([7200]).tolist(), axis.encode_x()["title"]) == ([2], "hours from the start")
