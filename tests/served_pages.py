"""Uses the pages of `joulery serve` in Chromium. The site is `whole_site`, and it has a what-if run that failed."""

from contextlib import contextmanager
from datetime import timedelta

import pandas as pd
import whole_site
from playwright.sync_api import expect

MARKUP = "<img src=x onerror=alert(1)><b>low cap"  # the name of the what-if run
WIDTHS_PX = (1280, 390)
_NOW = whole_site.START.to_pydatetime() + timedelta(minutes=10)  # the end of the traces
_WINDOW_START_S = _NOW.timestamp() - 60  # the validation covers their last minute
_TIMEOUT_MS = 30_000
_MIN_TEXT_PX = 10
_MEASURE_CHART_TEXT = """elements => elements.filter(element => element.textContent.trim()).map(element =>
    parseFloat(getComputedStyle(element).fontSize) * (element.getScreenCTM ? element.getScreenCTM().a : 1))"""
_MEASURE_BRIGHTNESS = """(element, property) => {
    const channels = getComputedStyle(element)[property].match(/[\\d.]+/g).slice(0, 3);
    return channels.reduce((sum, value) => sum + Number(value), 0) / 765;
}"""


def check_served_pages(browser, site, width_px):
    """Follow the history to a report and a comparison, and use their charts and tables."""
    expect.set_options(timeout=_TIMEOUT_MS)
    with _open_page(browser, site, width_px) as page:
        page.goto(f"{site.address}/joulery/")
        _check_history(page, site)
        _follow_link(page, f'a[href="runs/{site.scheduled_id}/report.html"]')
        _check_expiry_notice(page)
        _check_layout(page)
        _check_report_tooltip(page)
        _check_csv_link(page)
        _check_dark_mode(page)
        page.go_back()
        _follow_link(page, f'a[href^="compare"][href$="{site.what_if_id}"]')
        _check_layout(page)
        _check_comparison(page)
        _check_linked_zoom(page)
        _check_keyboard(page)


def check_login_is_required(browser, site):
    with browser.new_context(http_credentials={"username": site.user, "password": "wrong"}) as context:
        response = context.new_page().goto(f"{site.address}/joulery/runs/{site.scheduled_id}/report.html")
        assert response.status == 401


@contextmanager
def _open_page(browser, site, width_px):
    """Yield a page that is logged in. On exit, assert that it had no error and sent no request to another origin."""
    errors, urls = [], []
    options = {"viewport": {"width": width_px, "height": 800}, "has_touch": width_px < 600, "reduced_motion": "reduce"}
    with browser.new_context(http_credentials={"username": site.user, "password": site.password}, **options) as context:
        context.set_default_timeout(_TIMEOUT_MS)
        context.on("request", lambda request: urls.append(request.url))
        page = context.new_page()
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(str(error)))
        yield page
    assert errors == []
    assert urls and [url for url in urls if not url.removeprefix("blob:").startswith(f"{site.address}/")] == []


def _follow_link(page, selector):
    with page.expect_navigation():
        page.locator(selector).click()
    page.wait_for_selector("html[data-ready]")


def _check_layout(page):
    """Every chart is drawn with legible text, and nothing but a table's own scroll area is wider than the window."""
    for figure in page.locator("figure.chart").all():
        figure.scroll_into_view_if_needed()
        expect(figure).to_have_attribute("data-drawn", "")
        sizes_px = figure.locator("svg text, .legend span, .axis-title").evaluate_all(_MEASURE_CHART_TEXT)
        assert min(sizes_px) >= _MIN_TEXT_PX
    assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]
    expect(page.locator("img, main b:text('low cap')")).to_have_count(0)


def _check_history(page, site):
    page.wait_for_selector("html[data-ready]")
    _check_layout(page)
    what_if_row = page.locator("tr", has=page.locator(f'a[href="runs/{site.what_if_id}/report.html"]'))
    assert {"what-if", "FAILED", MARKUP} <= set(what_if_row.locator("td").all_inner_texts())
    times, header = page.locator("td:first-child"), page.locator("th").first
    newest_first = times.all_inner_texts()
    assert newest_first == sorted(newest_first, reverse=True) != sorted(newest_first)
    header.get_by_role("button").click()
    expect(header).to_have_attribute("aria-sort", "ascending")
    assert times.all_inner_texts() == sorted(newest_first)
    page.keyboard.press("Enter")
    expect(header).to_have_attribute("aria-sort", "descending")
    assert times.all_inner_texts() == newest_first


def _check_expiry_notice(page):
    """The notice follows the viewer's clock."""
    expect(page.locator("#expired")).to_be_in_viewport()
    expect(page.locator("#expired")).to_contain_text("expired")
    page.clock.set_system_time(_NOW)
    page.reload()
    page.wait_for_selector("html[data-ready]")
    expect(page.locator("#expired")).to_be_hidden()
    expect(page.locator("#overview .verdict")).to_be_in_viewport()


def _get_figure(page, title):
    return page.locator(f'figure.chart[aria-label*="{title}"]').first


def _move_pointer(page, figure, fraction):
    """Move the pointer to `fraction` of the width of the plot area."""
    figure.scroll_into_view_if_needed()
    box = figure.locator("svg path.background").first.bounding_box()
    page.mouse.move(box["x"] + fraction * box["width"], box["y"] + box["height"] / 2)


def _check_report_tooltip(page):
    _move_pointer(page, _get_figure(page, "against the cap"), 0.5)
    expect(page.locator("#tooltip")).to_contain_text("Cap 40 kW")
    expect(page.locator("#tooltip")).to_contain_text("16:09")
    expect(page.locator("#tooltip")).to_be_in_viewport(ratio=1)


def _check_csv_link(page):
    with page.expect_download() as download:
        page.locator('a.csv[href="services/policies.csv"]').first.click()
    assert "plan" in set(pd.read_csv(download.value.path())["policy"])


def _check_dark_mode(page):
    label = page.locator("figure.chart svg text").first
    for scheme in ("dark", "light"):
        page.emulate_media(color_scheme=scheme)
        background = page.locator("body").evaluate(_MEASURE_BRIGHTNESS, "backgroundColor")
        assert (background < 0.5) == (scheme == "dark")
        assert abs(label.evaluate(_MEASURE_BRIGHTNESS, "fill") - background) > 0.5


def _check_comparison(page):
    expect(page.locator("tr", has_text="FAILED")).to_contain_text(MARKUP)
    expect(page.locator("td", has_text="power.cap").first).to_be_attached()
    _move_pointer(page, _get_figure(page, "against the cap"), 0.1)
    expect(page.locator("#tooltip")).to_contain_text(f"{MARKUP} (what-if) 0.01 kW")  # its cap
    expect(page.locator("#tooltip")).to_contain_text("40 kW")
    expect(page.locator("#tooltip img")).to_have_count(0)


def _get_domain_s(figure):
    return [float(text) - _WINDOW_START_S for text in figure.get_attribute("data-domain").split(",")]


def _check_linked_zoom(page):
    figure, linked_figure = _get_figure(page, "against the cap"), _get_figure(page, "Difference in power")
    last_tick = linked_figure.locator("svg text", has_text="16:10:00")
    expect(last_tick).to_have_count(1)
    _move_pointer(page, figure, 0.25)
    page.mouse.down()
    _move_pointer(page, figure, 0.5)
    page.mouse.up()
    start_s, end_s = _get_domain_s(linked_figure)
    assert abs(start_s - 15) < 1 and abs(end_s - 30) < 1
    expect(last_tick).to_have_count(0)
    linked_figure.locator("button.reset-zoom").click()
    expect(page.locator("figure[data-domain]")).to_have_count(0)
    expect(last_tick).to_have_count(1)


def _check_keyboard(page):
    figure = _get_figure(page, "Difference in power")
    _get_figure(page, "against the cap").focus()
    page.keyboard.press("Tab")
    expect(figure).to_be_focused()
    page.keyboard.press("ArrowRight")
    expect(page.locator("#tooltip")).to_contain_text("16:09")
    page.keyboard.press("+")
    assert _get_domain_s(figure) == [15, 45]
    page.keyboard.press("Shift+ArrowRight")
    assert _get_domain_s(figure) == [22.5, 52.5]
    page.keyboard.press("Escape")
    expect(page.locator("figure[data-domain]")).to_have_count(0)
