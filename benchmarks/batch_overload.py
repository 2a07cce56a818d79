"""`joulery batch` with its defaults on overloaded synthetic queues: python -m benchmarks.batch_overload [SEED]"""

import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.batch_scenarios import get_zeus_sweep_path
from benchmarks.common import JOULERY, format_table_header, format_table_row
from benchmarks.measure import Usage, measure_command
from benchmarks.synthetic import build_daily_dip_cap, write_cap, write_job_log
from simcore.steps import StepPower

JOB_COUNTS = (10_000, 100_000)
BUSY_NODE_W = 170.0


class Overload(NamedTuple):
    """A machine, its offered load, and its limit outside and inside a daily dip, as fractions of its busy power."""

    node_count: int
    width_count: int
    load: float
    limit: float
    dip_limit: float | None = None


CASES = {
    "128 nodes, load 1.5, 70% limit": Overload(128, 7, 1.5, 0.7),
    "1,000 nodes, load 2, daily dip": Overload(1000, 9, 2.0, 0.95, 0.7),
    "1,000 nodes, load 0.9, 50% limit, daily dip": Overload(1000, 9, 0.9, 0.5, 0.375),
    "10,000 nodes, jobs of 1 or 2, load 2, 70% limit": Overload(10_000, 2, 2.0, 0.7),
}


def write_inputs(directory: Path, case: Overload, job_count: int, seed: int) -> list[str]:
    """Write a synthetic log and its limit to `directory`, and return the arguments of `joulery`."""
    last_submit_s = write_job_log(
        directory / "synthetic.swf",
        np.random.default_rng(seed),
        job_count,
        case.node_count,
        case.load,
        case.width_count,
    )
    busy_w = case.node_count * BUSY_NODE_W
    limit = StepPower.constant(case.limit * busy_w)
    if case.dip_limit:
        limit = build_daily_dip_cap(case.limit * busy_w, case.dip_limit * busy_w, 8 * last_submit_s)
    cap = f"--cap={write_cap(directory / 'cap.csv', limit)}" if case.dip_limit else f"--cap-w={limit.watts[0]}"
    return ["batch", "synthetic.swf", f"--nodes={case.node_count}", cap, f"--sweep={get_zeus_sweep_path('V100')}"]


def measure_case(directory: Path, case: Overload, job_count: int, seed: int) -> Usage:
    """Measure the whole command on one case."""
    return measure_command([JOULERY, *write_inputs(directory, case, job_count, seed), "--out=out"], directory)


def main() -> None:
    """Print wall seconds, CPU seconds and peak MB for each case and job count."""
    seed = int(sys.argv[1]) if len(sys.argv) > 1 else 0
    print(format_table_header("Overload", *(f"{count:,} jobs (wall s / CPU s / MB)" for count in JOB_COUNTS)))
    with tempfile.TemporaryDirectory() as temporary_path:
        directory = Path(temporary_path)
        measure_case(directory, next(iter(CASES.values())), 2000, seed)  # compiles
        for label, case in CASES.items():
            usages = [measure_case(directory, case, count, seed) for count in JOB_COUNTS]
            cells = [f"{usage.wall_s:.1f} / {usage.cpu_s:.1f} / {usage.peak_mb:,.0f}" for usage in usages]
            print(format_table_row([label, *cells]), flush=True)


if __name__ == "__main__":
    main()
