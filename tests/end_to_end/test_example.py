"""The example site as `make run` plans it, and its report in a real browser."""

import json
import re
import subprocess
import sys
import time
from datetime import date
from pathlib import Path

import pandas as pd
import pytest

from benchmarks.browser import CHROMIUM, MISSING_CHROMIUM, launch_browser
from flows.example import write_example_site
from flows.site.site_file import list_site_sections

# For each chart: its size on the page, and how many of its data marks take up room.
CHARTS = """[...document.querySelectorAll("figure")].map(figure => ({
    title: figure.ariaLabel,
    width: figure.querySelector("svg").getBoundingClientRect().width,
    marks: [...figure.querySelectorAll(".role-mark > *")].map(mark => mark.getBBox())
        .filter(box => box.width + box.height > 0).length,
}))"""
needs_chromium = pytest.mark.skipif(not CHROMIUM, reason=MISSING_CHROMIUM)


@pytest.fixture(scope="module")
def demo_process(tmp_path_factory):
    directory = tmp_path_factory.mktemp("demo")
    command = [Path(sys.executable).with_name("joulery"), "demo", "--out", directory]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process


@pytest.fixture(scope="module")
def demo(demo_process):
    return demo_process.args[-1]


def test_demo_prints_only_progress_to_stderr(demo_process):
    assert "Training the TFT: 100%" in demo_process.stderr
    assert [line for line in demo_process.stderr.splitlines() if not re.fullmatch(r".+: \d+%", line)] == []
    assert demo_process.stdout.splitlines()[-1].startswith("Report: ")


def test_demo_exports_have_not_expired(demo):
    expiries_s = re.findall(r"^joulery_plan_expiry.* (\d+)$", (demo / "exports/joulery.prom").read_text(), re.M)
    assert len(expiries_s) == 3 and min(map(int, expiries_s)) > time.time()
    assert json.loads((demo / "summary.json").read_text())["exports"]["warnings"] == []


def test_example_dates_follow_start_date(tmp_path):
    write_example_site(tmp_path, date(2028, 2, 28))
    assert pd.read_csv(tmp_path / "synthetic-demand.csv")["time"].iloc[[0, -1]].tolist() == [
        "2028-02-28T00:00:00Z",
        "2028-02-29T18:59:50Z",
    ]
    assert pd.read_csv(tmp_path / "synthetic-cap.csv")["time"].iloc[-1] == "2028-03-01T18:00:00Z"
    assert [path.name for path in tmp_path.iterdir() if "2026-" in path.read_text()] == []


def test_demo_holds_dip_that_baseline_exceeds(demo):
    power = pd.read_csv(demo / "power.csv")
    dip = power[power["cap_w"] < power["cap_w"].max()]
    assert (power["total_w"] <= power["cap_w"]).all()
    assert (dip["usual_total_w"] > dip["cap_w"]).any()
    assert (dip[["services_w", "ddc_w", "workflows_w", "batch_w"]].max() > 0).all()
    assert power["battery_w"].min() < 0
    bills = pd.read_csv(demo / "power/bill.csv").groupby("policy")[["peak_w", "total_cost"]].sum()
    assert (bills.loc["plan"] < bills.loc["usual"]).all()


def test_demo_has_every_section_and_exports(demo):
    sections = {"power", *list_site_sections()} - {"calibration"}  # the example has no meter of its batch machine
    assert json.loads((demo / "summary.json").read_text()).keys() >= sections
    assert {"joulery.prom", "battery.csv", "slurm-reservations.sh", "gpu-limits.sh"} <= {
        path.name for path in demo.glob("exports/*")
    }


@needs_chromium
def test_report_renders_charts_without_requests(demo):
    requests, errors = [], []
    with launch_browser() as browser:
        page = browser.new_page()
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: errors.append(message.text))
        page.on("pageerror", errors.append)
        page.goto((demo / "report.html").as_uri())
        page.wait_for_selector("html[data-ready]")
        page.evaluate("dispatchEvent(new Event('beforeprint'))")
        charts, headings = page.evaluate(CHARTS), page.locator("h3").all_inner_texts()
    assert [url for url in requests if not url.startswith("blob:")] == [(demo / "report.html").as_uri()]
    assert errors == []
    assert (demo / "report.html").stat().st_size < 3e6
    assert len(charts) > 2 * len(list_site_sections())
    assert [chart for chart in charts if chart["width"] < 300 or not chart["marks"]] == []
    assert headings[0] == "What to do" and "What it risks" in headings
