"""Time `frontier` against the LP as published in the poster. Both use Pyomo and HiGHS, on a synthetic trace."""

import argparse
from dataclasses import replace

import pyomo.environ as pyo

from benchmarks.attribution_cases import generate_case
from benchmarks.common import measure_cpu_time
from optim.attribution import frontier, heuristic
from optim.attribution.open_model import build_published_lp
from optim.attribution.windows import Window, build_window
from optim.solver import Solver


def solve_published_lp(window: Window) -> float:
    """Solve the poster's LP, with one variable for each process and reading, and return its objective."""
    model = build_published_lp(window)
    return Solver(model).solve(lambda: pyo.value(model.variation), 3600, 0, 0).solution


def generate_window(sample_count: int, life_s: float) -> Window:
    """Generate a window in which about 15 processes are alive at a time."""
    case = generate_case("synth-phases", 0, sample_count, round(15 * sample_count / life_s), life_s)
    return build_window(replace(case.problem, static_w=case.static_w), slice(0, sample_count))


def main() -> None:
    """Print the CPU time and objective of both formulations."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=20_000)
    parser.add_argument("--life", type=float, default=300, help="mean seconds that a process lives")
    options = parser.parse_args()
    warm_up_window = generate_window(1000, 100)
    frontier.solve_window(warm_up_window, heuristic.split_by_regression(warm_up_window))  # imports and compilation
    timed_window = generate_window(options.samples, options.life)
    frontier_s, result = measure_cpu_time(
        lambda: frontier.solve_window(timed_window, heuristic.split_by_regression(timed_window))
    )
    published_s, objective = measure_cpu_time(solve_published_lp, timed_window)
    mean_alive = len(timed_window.reading) / options.samples
    print(f"{options.samples:,} samples, {len(timed_window.processes):,} processes, {mean_alive:.0f} alive")
    print(f"as printed: {published_s:6.1f} CPU s, objective {objective:,.3f}")
    print(f"frontier:   {frontier_s:6.1f} CPU s, objective {result.objective:,.3f} {result.fallback or ''}")
    print(f"{published_s / frontier_s:.0f} times as fast")


if __name__ == "__main__":
    main()
