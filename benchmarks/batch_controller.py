"""The waiting that a daily dip adds under the controller: python -m benchmarks.batch_controller

The limit is the peak of `easy` with no limit, with a daily dip to 50%. Waits are means, in hours.
"""

import tempfile
import time
from dataclasses import replace
from pathlib import Path

from benchmarks.batch_exports import run_exports
from benchmarks.batch_scenarios import LOGS, load_scenario
from benchmarks.common import format_table_header, format_table_row
from benchmarks.synthetic import build_daily_dip_cap
from optim.caps import replay
from optim.caps.admission_margin import find_first_excess_s
from optim.control import ControlSettings
from optim.control.simulation import simulate_controller
from simcore.steps import StepPower

_SETTINGS = ControlSettings(interval_s=10)


def measure_script(log: str, limit: StepPower) -> tuple[float, int]:
    """Return the mean wait in seconds and the job count under the exported reservations and GPU limits."""
    with tempfile.TemporaryDirectory() as name:
        row = run_exports(log, limit, Path(name), compare=False).loc["reservations"]
    return float(row["mean_wait_s"]), int(row["jobs"])


def compare_controller(log: str) -> list[str]:
    """Return the cells of a log's row."""
    scenario = load_scenario(log, "V100")
    easy = replay(scenario, "easy").outcome
    peak_w = easy.power.watts.max()
    limit = build_daily_dip_cap(peak_w, peak_w / 2, 2 * easy.makespan_s)
    unlimited_wait_s = simulate_controller(scenario, _SETTINGS).wait_s.mean()
    start_cpu_s = time.process_time()
    outcome = simulate_controller(replace(scenario, limit=limit), _SETTINGS)
    cpu_s = time.process_time() - start_cpu_s
    assert find_first_excess_s(outcome.power, limit) is None
    script_wait_s, script_job_count = measure_script(log, limit)
    waits_s = easy.wait_s.mean(), unlimited_wait_s, script_wait_s, outcome.wait_s.mean()
    return [
        *(f"{wait_s / 3600:.2f}" for wait_s in waits_s),
        *(f"{(waits_s[3] - base_s) / (script_wait_s - waits_s[0]):.0%}" for base_s in waits_s[:2]),
        f"{script_job_count:,} / {outcome.ran.sum():,}",
        f"{cpu_s:.1f}",
    ]


def main() -> None:
    """Print a row for each log. Both shares are of the wait that the script adds to `easy` with no limit."""
    waits = "EASY, no limit", "Controller, no limit", "Script", "Controller"
    print(format_table_header("Log", *waits, "Added to EASY", "Added to itself", "Jobs that ran", "CPU (s)"))
    for log in list(LOGS)[:3]:
        print(format_table_row([log, *compare_controller(log)]), flush=True)


if __name__ == "__main__":
    main()
