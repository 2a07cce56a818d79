"""What `[batch] max_delay = "12h"` saves on public logs and prices: python -m benchmarks.batch_deferral

Each case is a site file with 56 days of a log, whose first day is moved to the first day of the prices. Jobs keep their
time of day. The saving is that of the jobs' energy cost, against the controller with no deferral. Waits are means.
"""

import tempfile
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from benchmarks.batch_scenarios import LOGS, get_log_path
from benchmarks.common import format_table_header, format_table_row, get_shared_path
from flows.run_config import configure_site_run
from flows.runner import compute_results
from flows.workloads.batch.config import BatchSettings
from flows.workloads.batch.inputs import load_inputs, read_traces
from flows.workloads.batch.result import BatchResult
from joulery_values.units import DAY_S

_DAY_COUNT = 56


class Case(NamedTuple):
    """A log from `first_day` on, under the prices of `zone` from `date` on."""

    log: str
    first_day: int
    zone: str
    date: str


CASES = (
    Case("NASA", 0, "DE-LU", "2023-04-01"),
    Case("KTH", 0, "DE-LU", "2023-04-01"),
    # Held out when the constants were tuned.
    Case("NASA", 56, "US-TEX-ERCO", "2023-07-01"),
    Case("KTH", 112, "US-TEX-ERCO", "2023-07-01"),
    Case("NASA", 56, "DE-LU", "2024-09-01"),
)


def write_site(case: Case, directory: Path) -> Path:
    """Write the jobs, the prices and the site file of `case` in local time, and return the site file's path."""
    settings = BatchSettings(jobs=get_log_path(case.log), nodes=LOGS[case.log][1])
    log, start = load_inputs(settings, read_traces(settings)).log, pd.Timestamp(case.date)
    submit_s = log.jobs["submit_s"] + log.time_of_day_s - case.first_day * DAY_S
    jobs = log.jobs[["job", "nodes", "runtime_s", "limit_s", "user", "name"]].assign(
        submit=start + pd.to_timedelta(submit_s, "s")
    )
    jobs[submit_s.between(0, _DAY_COUNT * DAY_S)].to_csv(directory / "jobs.csv", index=False)
    prices = pd.read_csv(get_shared_path("data", "grid", f"{case.zone}_electricity_prices_{start.year}.csv.gz"))
    table = pd.DataFrame({"time": prices.iloc[:, 0].str[:19], "price (EUR/MWh)": prices.iloc[:, -1]})
    table.drop_duplicates("time").to_csv(directory / "prices.csv", index=False)
    (path := directory / "site.toml").write_text(
        f'[power]\nprice = "prices.csv"\n\n[batch]\njobs = "jobs.csv"\nnodes = {settings.nodes}\nmax_delay = "12h"\n'
        "compare = false\nshed = false\nsolves = 0\n"
    )
    return path


def measure_case(case: Case) -> list[str]:
    """Return the cells of a case's row."""
    with tempfile.TemporaryDirectory() as name:
        result = compute_results(configure_site_run(write_site(case, Path(name)), Path(name) / "out")).results["batch"]
    assert isinstance(result, BatchResult)
    metrics, deferral = result.metrics, result.deferral
    assert deferral and deferral.energy_cost and deferral.undeferred_energy_cost
    return [
        f"{case.log}, from day {case.first_day}",
        f"{case.zone}, {case.date}",
        f"{metrics.jobs:,}",
        f"{deferral.deferred_count / metrics.jobs:.0%}",
        f"{1 - deferral.energy_cost / deferral.undeferred_energy_cost:.1%}",
        f"{metrics.mean_wait_s / 3600:.2f}",
        f"{deferral.added_wait_s / 3600:.2f}",
    ]


if __name__ == "__main__":
    print(format_table_header("Log", "Prices", "Jobs", "Deferred", "Saving", "Wait (h)", "Added wait (h)"))
    for entry in CASES:
        print(format_table_row(measure_case(entry)), flush=True)
