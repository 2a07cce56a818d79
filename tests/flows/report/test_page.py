"""Tests a synthetic report in Chromium, whose time zone differs from the report's."""

from datetime import UTC, datetime

import numpy as np
import pandas as pd
import pytest

from benchmarks.browser import CHROMIUM, MISSING_CHROMIUM, launch_browser
from flows.report import charts
from flows.report.page import Chart, Overview, Section, Table, render_page

pytestmark = pytest.mark.skipif(not CHROMIUM, reason=MISSING_CHROMIUM)

NAMES = ["</script><img src=x onerror=alert(1)>", "a'\"]\\", "constructor", "__proto__"]
START_S = datetime(2026, 3, 28, 23, tzinfo=UTC).timestamp()  # midnight in Berlin, whose clocks skip 02:00
ROWS = [["1.20 MW", "2 h"], ["n/a", "90 min"], ["950 kW", "1 d"], ["-3 W", "1,000 s"]]


def build_time_chart(start_s):
    series = {name: (start_s + 3600 * np.arange(7), 10 * index + np.arange(7)) for index, name in enumerate(NAMES)}
    layer = charts.build_line_layer(series, "", "kW", steps=True, x=charts.encode_time("x", "Europe/Berlin"))
    return Chart("Power", "", charts.build_chart(layer))


@pytest.fixture(scope="module")
def report_url(tmp_path_factory):
    frame = pd.DataFrame({"name": NAMES, "energy": [1.5, 2, 3, 4]})
    bars = charts.build_layer(frame, "bar", x=charts.encode_number("energy", "kWh"), y=charts.encode_category("name"))
    blocks = [
        *(build_time_chart(START_S + offset_s) for offset_s in (0, 0, 86400)),
        Chart("Energy", "", charts.build_chart(bars)),
        Table("Policies", "", ["Power", "Wait"], ROWS, "a b#/policies.csv"),
    ]
    overview = Overview("The cap holds.", valid_until_s=START_S)
    path = tmp_path_factory.mktemp("report") / "report.html"
    path.write_text(render_page(NAMES[0], [Section(NAMES[0], "", [], blocks, overview=overview)], ""), "utf-8")
    return path.as_uri()


@pytest.fixture(scope="module")
def browser():
    with launch_browser() as browser:
        yield browser


@pytest.fixture(scope="module")
def page(browser, report_url):
    page, errors = browser.new_page(timezone_id="Asia/Tokyo", viewport={"width": 700, "height": 800}), []
    page.on("console", lambda message: errors.append(message.text))
    page.on("pageerror", errors.append)
    page.goto(report_url)
    page.wait_for_selector("html[data-ready]")
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    assert page.locator("figure[data-drawn]").count() == 4
    yield page
    assert errors == []


def press_keys(page, figure_index, *keys):
    page.locator("figure").nth(figure_index).focus()
    for key in keys:
        page.keyboard.press(key)
    return " ".join(page.inner_text("#tooltip").split())


def read_domains(page):
    return [figure.get_attribute("data-domain") for figure in page.locator("figure").all()]


def test_axis_and_tooltip_use_report_zone_across_daylight_saving(page):
    figure = page.locator("figure").first
    labels = figure.locator(".role-axis-label").first.locator("text").all_text_contents()
    assert labels == ["00:0029 Mar", "01:00", "03:00", "04:00", "05:00", "06:00", "07:00"]
    assert figure.locator(".x-title").inner_text() == "time (Europe/Berlin)"
    values = " ".join(f"{name} {10 * index + 2} kW" for index, name in enumerate(NAMES))
    assert press_keys(page, 0, "Home", "ArrowRight", "ArrowRight") == f"2026-03-29 03:00 UTC+02:00 {values}"


def test_bar_tooltips_show_names_as_text(page):
    assert press_keys(page, 3, "Home") == f"{NAMES[0]} 1.5 kWh"
    assert press_keys(page, 3, "End") == "__proto__ 4 kWh"
    assert page.locator("img").count() == 0


def test_zoom_and_pan_apply_to_overlapping_charts(page):
    press_keys(page, 0, "+", "Shift+ArrowRight")
    expected = f"{START_S + 2.25 * 3600:.0f},{START_S + 5.25 * 3600:.0f}"
    assert read_domains(page) == [expected, expected, None, None]
    assert "03:3029 Mar" in page.locator("figure").nth(1).locator(".role-axis-label text").all_text_contents()
    press_keys(page, 1, "Escape")
    assert read_domains(page) == [None] * 4


def test_table_sorts_by_value_with_missing_last(page):
    power, wait = page.locator("th button").all()
    wait.press("Enter")
    assert page.locator("td:last-child").all_inner_texts() == ["1,000 s", "90 min", "2 h", "1 d"]
    power.dblclick()
    assert page.locator("td:first-child").all_inner_texts() == ["1.20 MW", "950 kW", "-3 W", "n/a"]
    assert page.get_attribute("a.csv", "href") == "a%20b%23/policies.csv"


def test_expiry_follows_viewer_clock(browser, report_url):
    with browser.new_page() as page:
        page.clock.install(time=START_S - 600)
        page.goto(report_url)
        page.wait_for_selector("html[data-ready]")
        assert page.is_hidden("#expired")
        page.clock.fast_forward("11:00")
        assert page.is_visible("#expired")


def test_tables_are_readable_without_javascript(browser, report_url):
    with browser.new_page(java_script_enabled=False) as page:
        page.goto(report_url)
        assert page.locator("td").all_inner_texts() == [cell for row in ROWS for cell in row]
