"""A million synthetic jobs on 10,000 nodes under `plan`, as a whole command: python -m benchmarks.batch_scale"""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.batch_scenarios import get_zeus_sweep_path
from benchmarks.common import JOULERY, format_table_header
from benchmarks.measure import Usage, measure_command
from benchmarks.synthetic import build_daily_dip_cap, write_cap, write_job_log

NODE_COUNT = 10_000
PEAK_W = NODE_COUNT * 170.0
CASES = {"mixed widths, load 0.8": (10, 0.8), "mixed widths, load 2": (10, 2.0), "1 or 2 nodes, load 2": (2, 2.0)}


def measure_batch_command(directory: Path, job_count: int, widths: int, load: float) -> Usage:
    """Write a synthetic log and cap to `directory`, and measure `joulery batch` on them."""
    last_submit_s = write_job_log(
        directory / "synthetic.swf", np.random.default_rng(0), job_count, NODE_COUNT, load, widths
    )
    cap = write_cap(directory / "cap.csv", build_daily_dip_cap(0.7 * PEAK_W, 0.5 * PEAK_W, 5 * last_submit_s))
    options = [f"--nodes={NODE_COUNT}", f"--cap={cap}", f"--sweep={get_zeus_sweep_path('V100')}", "--out=out"]
    return measure_command([JOULERY, "batch", "synthetic.swf", *options], directory)


def main() -> None:
    """Print the queue length, CPU time and memory of each case."""
    print(format_table_header("Jobs", "Longest queue", "CPU s", "Peak GB"))
    with tempfile.TemporaryDirectory() as temporary_path:
        directory = Path(temporary_path)
        measure_batch_command(directory, 5000, 10, 2.0)  # compiles
        for label, case in CASES.items():
            usage = measure_batch_command(directory, 1_000_000, *case)
            jobs = pd.read_csv(directory / "out" / "jobs.csv", usecols=["submit_s", "start_s"])
            assert len(jobs) == 1_000_000
            queue_lengths = np.arange(1, len(jobs) + 1) - np.searchsorted(
                np.sort(jobs["start_s"]), jobs["submit_s"], "right"
            )
            print(f"| {label} | {queue_lengths.max():,} | {usage.cpu_s:.0f} | {usage.peak_mb / 1000:.2f} |", flush=True)


if __name__ == "__main__":
    main()
