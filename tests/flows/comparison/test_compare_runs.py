"""`joulery compare`, on synthetic sites whose figures are calculated by hand, and on the runs of earlier releases."""

import json
import re
import shutil
import tarfile
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from flows import InputError, compare_runs
from flows.comparison.differences import find_setting_differences
from flows.comparison.history import render_history
from flows.comparison.page import render_comparison
from flows.comparison.stored_run import read_stored_run
from flows.outputs.history import KeptRun
from flows.report.page import Chart, Table
from flows.run_config import configure_site_run
from flows.runner import execute_run, run_stage

START = pd.Timestamp("2026-03-30T00:00:00Z")
SITE = '[power]\nload = "load.csv"\nprice = 0.25\ncurrency = "EUR"\ncap_w = 20000\n'


def plan_load(directory, watts=10_000, start=START, overrides=None):
    """Plan two days of a constant load."""
    directory.mkdir()
    times = pd.date_range(start, periods=48, freq="h")
    pd.DataFrame({"time": times, "watts": watts}).to_csv(directory / "load.csv", index=False)
    (directory / "site.toml").write_text(SITE)
    return execute_run(configure_site_run(directory / "site.toml", directory / "run", overrides=overrides)).folder


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    for release in ("0.1.0", "0.2.0"):
        with tarfile.open(Path(__file__).parents[2] / f"end_to_end/release-{release}.tar.xz") as archive:
            archive.extractall(root / release, filter="data")
    return {
        "base": plan_load(root / "base"),
        "larger": plan_load(root / "larger", 12_000),
        "failed": plan_load(root / "failed", overrides={"power.cap_w": 8000}),
        "later": plan_load(root / "later", start=START + pd.Timedelta("7D"), overrides={"power.currency": "USD"}),
        "0.1.0": root / "0.1.0/run",
        "0.2.0": root / "0.2.0/run",
    }


def get_section(comparison, title):
    return next(section for section in comparison.sections if section.title == title)


def get_rows(comparison, title):
    table = next(block for block in get_section(comparison, title).blocks if isinstance(block, Table))
    return {row[0]: list(row[1:]) for row in table.rows}


def get_lines(comparison, chart_index):
    chart = get_section(comparison, "Power").blocks[chart_index]
    assert isinstance(chart, Chart)
    frame = pd.DataFrame(chart.spec["layer"][0]["data"]["values"])
    return {name: rows[["x", "y"]].to_numpy(float).tolist() for name, rows in frame.groupby("name")}


def snapshot_files(directory):
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in directory.rglob("*")}


def test_measures_and_differences_match_hand_calculation(runs, tmp_path):
    comparison = compare_runs(runs["base"], runs["larger"], out=tmp_path)
    rows = get_rows(comparison, "The whole site")
    assert rows["Energy"] == ["480 kWh", "576 kWh", "+96.0 kWh (+20.0%)"]
    assert rows["Total cost"] == ["120.00 EUR", "144.00 EUR", "+24.00 EUR (+20.0%)"]
    assert rows["Over the cap"][2] == "0"
    assert comparison.summary == json.loads((tmp_path / "summary.json").read_text())
    assert (comparison.summary["settings"], [*comparison.summary["inputs"]]) == ({}, ["load.csv"])
    assert not get_section(comparison, "Verdicts").warnings
    start_s, end_s = START.timestamp(), START.timestamp() + 48 * 3600
    expected_kw = {"1: base/run": 10, "2: larger/run": 12, "Cap": 20}
    assert get_lines(comparison, 0) == {name: [[start_s, kw], [end_s, kw]] for name, kw in expected_kw.items()}
    assert get_lines(comparison, 1) == {"2: larger/run": [[start_s, 2], [end_s, 2]]}


def test_command_shows_failed_run_and_its_setting(runs, tmp_path, joulery):
    before = snapshot_files(runs["base"]), snapshot_files(runs["failed"])
    result = joulery("compare", runs["base"], runs["failed"], "--out", tmp_path / "out")
    assert result.status == 0
    assert re.search(r"2: failed/run +FAILED", result.out) and re.search(r"power.cap_w +20000 +8000", result.out)
    assert "Run 2: failed/run failed its validation" in result.out
    assert before == (snapshot_files(runs["base"]), snapshot_files(runs["failed"]))
    links = re.findall(r'href="([^"]*report\.html)"', (tmp_path / "out/report.html").read_text())
    assert [(tmp_path / "out" / link).resolve().parent for link in links] == [runs["base"], runs["failed"]]


def test_one_interval_at_two_offsets_is_comparable(runs, tmp_path):
    shifted = plan_load(tmp_path / "shifted", start=START.tz_convert("Asia/Tokyo"))
    assert not get_section(compare_runs(runs["base"], shifted, out=tmp_path / "out"), "Verdicts").warnings


def test_different_intervals_are_aligned_and_currencies_not_subtracted(runs, tmp_path):
    comparison = compare_runs(runs["base"], runs["later"], out=tmp_path)
    assert get_rows(comparison, "The whole site")["Total cost"] == ["120.00 EUR", "120.00 USD", "n/a"]
    assert "different intervals" in get_section(comparison, "Verdicts").warnings[0]
    assert get_lines(comparison, 0)["2: later/run"] == [[0, 10], [48, 10]]


def test_overlapping_intervals_share_one_clock(runs, tmp_path):
    shifted = plan_load(tmp_path / "shifted", 13_000, START + pd.Timedelta("1D"))
    lines = get_lines(compare_runs(runs["base"], shifted, out=tmp_path / "out"), 1)
    assert lines == {"2: shifted/run": [[START.timestamp() + hours * 3600, 3] for hours in (24, 48)]}


def test_runs_of_earlier_releases_with_other_sections_are_compared(runs, tmp_path):
    comparison = compare_runs(runs["0.2.0"], runs["0.1.0"], runs["base"], out=tmp_path)
    entries = comparison.summary["runs"]
    assert [entry["passed"] for entry in entries] == [True, None, True]
    assert entries[0]["measures"]["batch.mean_wait_s"] == pytest.approx(69.41372)
    assert entries[0]["measures"]["ddc.violation_s"] == 97  # from policies.csv
    assert get_rows(comparison, "The whole site")["Peak power"][:3] == ["21.1 kW", "n/a", "n/a"]
    settings = comparison.summary["settings"]
    assert settings["[power]"] == ["present", "absent", "present"]
    assert settings["power.pue"][:2] == ["1.25", "absent"]
    assert settings["power.load"] == ["not recorded", "absent", "load.csv"]


def test_stages_are_compared_with_each_other_and_with_a_site(runs, tmp_path):
    inputs = {"meter": runs["0.2.0"].with_name("meter.csv"), "processes": runs["0.2.0"].with_name("processes.csv")}
    stages = [run_stage("attribution", tmp_path / str(watts), static_watts=watts, **inputs) for watts in (100, 80)]
    comparison = compare_runs(*stages, runs["0.2.0"], out=tmp_path / "out")
    assert [entry["measures"]["attribution.static_w"] for entry in comparison.summary["runs"]] == [100, 80, 100]
    assert comparison.summary["settings"]["attribution.static_watts"] == ["100", "80", "100"]


def test_downsampled_overlay_keeps_peak_and_gap_in_cap(runs, tmp_path):
    directory = shutil.copytree(runs["base"], tmp_path / "long")
    times_s = np.arange(50_000.0)
    total_w = np.random.default_rng(0).uniform(1000, 2000, len(times_s))
    total_w[31_234] = 9000
    table = pd.DataFrame({"time_s": times_s, "cap_w": np.where(times_s < 100, 5000, np.inf), "total_w": total_w})
    table.to_csv(directory / "power.csv", index=False)
    lines = get_lines(compare_runs(runs["base"], directory, out=tmp_path / "out"), 0)
    assert [START.timestamp() + 31_234, 9] in lines["2: long"] and len(lines["2: long"]) < 5000
    assert lines["Cap of 2: long"][:2] == [[START.timestamp(), 5], [START.timestamp() + 100, 5]]
    assert np.isnan(lines["Cap of 2: long"][2][1])


def test_nested_settings_are_keyed_by_name_and_credentials_are_masked(runs):
    def build_run(scale, url, address):
        keys = {"service": [{"name": "web", "scale": scale}], "url": url, "policy": f"<function f at {address}>"}
        return replace(read_stored_run(runs["base"]), settings={"services": keys})

    pair = [build_run(1.0, "https://user:secret@a.invalid/", "0x1f"), build_run(2, None, "0x2e")]
    assert find_setting_differences(pair) == {
        "services.service.web.scale": ["1", "2"],
        "services.url": ["https://***@a.invalid/", "not set"],
    }


def test_page_escapes_labels_and_tolerates_missing_tables(runs, tmp_path):
    directory = shutil.copytree(runs["0.2.0"], tmp_path / "kept", ignore=shutil.ignore_patterns("*.csv"))
    page = render_comparison([runs["base"], directory], ["<b>bold</b>", "kept"], ["a.html", "b.html"])
    assert "<b>bold" not in page and "&lt;b&gt;bold" in page and "Run 2: kept has no simulated power" in page


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("run.json", None, "not a run directory"),
        ("run.json", "[]", "not the record of a Joulery run. Give the run directory"),
        ("run.json", '{"joulery_run_format": 99}', "a newer Joulery"),
        ("run.json", '{"joulery_run_format": 1, "files": {}}', "is damaged"),
        ("run.json", '{"joulery_run_format": 1, "files": {}, "settings": {"vary": {}}}', "not a single run"),
        ("summary.json", None, "summary.json"),
        ("summary.json", "{", "summary.json"),
        ("summary.json", '{"power": 3}', "is damaged"),
        ("power.csv", "time_s,cap_w,total_w\n0,1,x\n1,1,1\n", "power.csv"),
    ],
)
def test_invalid_run_is_rejected_and_nothing_is_written(runs, tmp_path, name, content, message):
    directory = shutil.copytree(runs["base"], tmp_path / "invalid")
    (directory / name).unlink() if content is None else (directory / name).write_text(content)
    with pytest.raises(InputError, match=message):
        compare_runs(runs["base"], directory, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("run_count", [1, 11])
def test_run_count_is_limited(runs, tmp_path, run_count):
    with pytest.raises(InputError, match=f"2 to 10 runs, but got {run_count}"):
        compare_runs(*[runs["base"]] * run_count, out=tmp_path)


def test_output_directory_may_replace_only_a_comparison(runs, tmp_path):
    (tmp_path / "link").symlink_to(runs["larger"])
    before = snapshot_files(runs["base"].parents[1])
    for output_directory in (runs["base"], runs["base"] / "new", tmp_path / "link", runs["failed"]):
        with pytest.raises(InputError, match="the comparison would"):
            compare_runs(runs["base"], runs["larger"], out=output_directory)
    assert before == snapshot_files(runs["base"].parents[1])
    for name in ("larger", "failed"):
        compare_runs(runs["base"], runs[name], out=tmp_path / "out")
    assert "power.cap_w" in (tmp_path / "out/summary.json").read_text()


def test_history_links_reports_and_comparisons(tmp_path):
    def build_kept_run(hour, kind, passed, is_current=False):
        (directory := tmp_path / str(hour)).mkdir()
        (directory / "summary.json").write_text(json.dumps({"overview": {"savings": [{"value": f"{hour}.50 EUR"}]}}))
        finished = datetime(2027, 1, 1, hour, tzinfo=UTC)
        return KeptRun(f"id{hour}", directory, kind, "<i>name</i>", "uuid", passed, finished, None, is_current)

    kept_runs = [build_kept_run(9, "what-if", True), build_kept_run(8, "scheduled", False)]
    page = render_history([*kept_runs, build_kept_run(7, "scheduled", True, is_current=True)])
    assert re.findall(r'href="(runs/.*?|compare.*?)"', page) == [
        "runs/id9/report.html",
        "compare?run=id7&amp;run=id9",
        "runs/id8/report.html",
        "compare?run=id7&amp;run=id8",
        "runs/id7/report.html",
    ]
    assert re.findall(r"\d\.50 EUR", page) == ["9.50 EUR", "7.50 EUR"]
    assert "at 2027-01-01 08:00:00 UTC, failed" in page and "<i>name" not in page
    assert 'href="compare' not in render_history(kept_runs) and "No run has finished" in render_history([])
