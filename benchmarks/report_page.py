"""The size of a report and its time to be ready in Chromium: python -m benchmarks.report_page [RUN ...] [--repeats N]

Without run directories it plans the demo, and a backtest of a synthetic year of load, solar power, prices and a cap.
Times are medians from the navigation's start, each in a new browser context with a window of 1280 by 800 pixels.
"Ready" is when the page responds and the charts in the window are drawn; the others are then drawn in the background.
"""

import argparse
import statistics
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from benchmarks.browser import launch_browser
from benchmarks.common import format_table_header, format_table_row
from flows.example import write_example_site
from flows.outputs.run import REPORT
from flows.run_config import configure_site_run
from flows.runner import execute_run

if TYPE_CHECKING:
    from playwright.sync_api import Browser

_YEAR_SITE = (
    '[power]\nload = "load.csv"\nsolar = "solar.csv"\nprice = "price.csv"\ncap_w = 1500000\ndemand_charge = 12\n'
)
_RECORD_TIMES = """new MutationObserver(() => {
  if ("ready" in document.documentElement.dataset) window.readyMs ??= performance.now();
  if (window.readyMs && !document.querySelector("figure.chart:not([data-drawn])")) window.drawnMs ??= performance.now();
}).observe(document, { subtree: true, attributeFilter: ["data-ready", "data-drawn"] })"""


def write_year_site(directory: Path) -> Path:
    """Write a site with a synthetic year of noisy series in steps of 5 minutes, and return its site file."""
    rng, times = np.random.default_rng(0), pd.date_range("2026-01-01", periods=367 * 288, freq="5min", tz="UTC")
    daylight = -np.cos(2 * np.pi * np.arange(len(times)) / 288)
    noise = rng.uniform(0.8, 1.2, (3, len(times)))
    tables = {
        "load.csv": pd.DataFrame({"time": times, "watts": (8e5 + 1e5 * daylight) * noise[0]}).head(365 * 288),
        "solar.csv": pd.DataFrame({"time": times, "watts": 2e5 * daylight.clip(0) * noise[1]}).head(365 * 288),
        "price.csv": pd.DataFrame({"time": times, "price_per_kwh": (0.15 + 0.05 * daylight) * noise[2]}),
    }
    directory.mkdir()
    for name, table in tables.items():
        table.to_csv(directory / name, index=False)
    (directory / "site.toml").write_text(_YEAR_SITE)
    return directory / "site.toml"


def measure_load_times(browser: Browser, report: Path) -> tuple[float, float, float]:
    """Return the wall and the main thread's CPU seconds until `report` is ready, and the wall seconds until drawn."""
    with browser.new_context(viewport={"width": 1280, "height": 800}) as context:
        page = context.new_page()
        page.add_init_script(_RECORD_TIMES)
        session = context.new_cdp_session(page)
        session.send("Performance.enable", {"timeDomain": "threadTicks"})
        page.goto(report.resolve().as_uri())
        page.wait_for_function("() => window.readyMs", polling=20, timeout=120_000)
        metrics = {metric["name"]: metric["value"] for metric in session.send("Performance.getMetrics")["metrics"]}
        page.wait_for_function("() => window.drawnMs", polling=100, timeout=120_000)
        return page.evaluate("readyMs") / 1000, metrics["TaskDuration"], page.evaluate("drawnMs") / 1000


def main() -> None:
    """Print a table row for each report."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", type=Path, help="existing run directories to measure")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch_directory:
        directories = {str(directory): directory for directory in options.runs}
        for name, write_site in () if options.runs else (("demo", write_example_site), ("year", write_year_site)):
            site = write_site(Path(scratch_directory, name))
            directories[name] = execute_run(configure_site_run(site, site.with_name("run"))).folder
        print(format_table_header("Report", "MB", "Ready (s)", "Ready (CPU s)", "All charts drawn (s)"))
        with launch_browser() as browser:
            for name, directory in directories.items():
                times_s = [measure_load_times(browser, directory / REPORT) for _ in range(options.repeats)]
                values = (directory / REPORT).stat().st_size / 1e6, *map(statistics.median, zip(*times_s, strict=True))
                print(format_table_row([name, *(f"{value:.2f}" for value in values)]), flush=True)


if __name__ == "__main__":
    main()
