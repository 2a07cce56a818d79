"""Time and memory of `joulery attribute`, from files to report, on synthetic traces at 1 Hz."""

import argparse
import json
import tempfile
from pathlib import Path

import pandas as pd

from benchmarks.attribution_cases import generate_case
from benchmarks.common import JOULERY
from benchmarks.measure import measure_command
from benchmarks.synthetic import write_attribution
from joulery_values.units import DAY_S, HOUR_S


def measure_attribution(family: str, duration_s: int, process_count: int, life_s: float, with_cpu: bool) -> None:
    """Run the command on a generated case, and print its times, peak memory, error and coverage."""
    case = generate_case(family, 0, duration_s, process_count, life_s)
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        files = write_attribution(directory, case)
        cpu_options = ["--cpu", files["cpu"]] if with_cpu else []
        command = [JOULERY, "attribute", files["meter"], files["processes"], *cpu_options]
        usage = measure_command([*command, "--out", "out"], directory)
        summary = json.loads((directory / "out/summary.json").read_text())
        processes = pd.read_csv(directory / "out/processes.csv")
    error = case.compute_error_percent(processes["energy_j"].to_numpy())
    coverage = ((processes["low_j"] <= case.truth_j) & (case.truth_j <= processes["high_j"])).mean()
    print(
        f"{duration_s / HOUR_S:g} h, {family}, {process_count:,} processes, at most "
        f"{case.problem.count_alive_processes().max():,} alive, {'CPU time' if with_cpu else 'lifetimes'}: "
        f"{usage.wall_s:.1f} s, {usage.cpu_s:.1f} CPU s, {usage.peak_mb / 1000:.2f} GB, error {error:.1f}%, "
        f"{coverage:.0%} in range, {summary['windows']} windows, {summary['readings_merged']} readings in one",
        flush=True,
    )


def main() -> None:
    """Measure three cases of one day and one of `--days`, or with `--overlapping`, an hour of long-lived processes."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--days", type=int, default=10)
    parser.add_argument("--overlapping", type=int, nargs="+", metavar="PROCESSES", help="such as 250 2500")
    arguments, hour_s, day_s = parser.parse_args(), int(HOUR_S), int(DAY_S)
    if arguments.overlapping:
        for process_count in arguments.overlapping:
            measure_attribution("synth-oneoff", hour_s, process_count, 1800, with_cpu=False)
            measure_attribution("synth-phases", hour_s, process_count, 1800, with_cpu=True)
        return
    measure_attribution("synth-phases", day_s, 4000, 320, with_cpu=True)
    measure_attribution("synth-oneoff", day_s, 4000, 320, with_cpu=False)
    measure_attribution("synth-oneoff", day_s, 4000, 4320, with_cpu=False)
    measure_attribution("synth-phases", arguments.days * day_s, arguments.days * 4000, 320, with_cpu=True)


if __name__ == "__main__":
    main()
