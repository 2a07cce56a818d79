"""Error in each process's energy, on the reference cases and fresh seeds, and on measured solo runs."""

import argparse
import tempfile
from dataclasses import replace

import numpy as np
import pandas as pd

from benchmarks.attribution_cases import FAMILIES, SOLO_RUNS_PATH, Case, generate_case, load_reference_case
from benchmarks.common import get_shared_path
from flows import run_stage
from optim.attribution import Meter, attribute


def score_methods(case: Case) -> dict[str, float]:
    """Return each method's error in percent. `bayes` estimates static power and lag; the others receive both."""
    problem, meter = case.problem, case.problem.meter
    lagged = replace(problem, meter=Meter(meter.start_s + 2, meter.end_s + 2, meter.watts))
    calibrated = replace(problem, static_w=case.static_w, lag_s=0.0)
    runs = {
        "CPU time: bayes": (problem, "bayes"),
        "  meter 2 s late": (lagged, "bayes"),
        "  regression": (calibrated, "regression"),
        "  frontier": (calibrated, "frontier"),
        "  cpu-share": (calibrated, "cpu-share"),
        "Lifetimes: bayes": (replace(problem, cpu=None), "bayes"),
        "  meter 2 s late ": (replace(lagged, cpu=None), "bayes"),
        "  regression ": (replace(calibrated, cpu=None), "regression"),
        "  equal-share": (calibrated, "equal-share"),
    }
    results = {name: attribute(*run).processes for name, run in runs.items()}
    errors = {name: case.compute_error_percent(result.energy_j) for name, result in results.items()}
    for name in ("CPU time", "Lifetimes"):
        result = results[f"{name}: bayes"]
        errors[f"In range: {name}"] = 100 * np.mean((result.low_j <= case.truth_j) & (case.truth_j <= result.high_j))
    return errors


def compute_noise_floor(case: Case) -> float:
    """Return the best linear estimate's expected error on synth-oneoff, given static power and both variances."""
    processes, times_s = case.problem.processes, case.problem.meter.start_s[:, None]
    alive = ((processes.start_s <= times_s) & (times_s < processes.end_s)).astype(float)
    life_s = alive.sum(axis=0)
    covariance = np.linalg.inv(alive.T @ alive + np.eye(len(life_s)) / np.var(case.truth_j / life_s))  # 1 W of noise
    return 100 * np.sqrt(2 / np.pi * covariance.diagonal()) @ life_s / case.truth_j.sum()


def print_solo_run_errors() -> None:
    """Print each program's attributed energy beside the meter's integral above idle power."""
    files = {
        "meter": get_shared_path(SOLO_RUNS_PATH, "g5k_metrics.csv"),
        "processes": get_shared_path(SOLO_RUNS_PATH, "processes.csv"),
    }
    meter = pd.read_csv(files["meter"]).dropna(subset="wattmetre_power_watt")
    times, watts, runs = meter["timestamp_sec"], meter["wattmetre_power_watt"], pd.read_csv(files["processes"])
    run_readings_w = [watts[times.between(run.start - 1, run.end, inclusive="neither")] for run in runs.itertuples()]
    idle_w = pd.concat(run_readings_w[index] for index in np.flatnonzero(runs["program"] == "cpu-idle.sh")).mean()
    integrals_j = (
        pd.Series([(readings_w - idle_w).sum() for readings_w in run_readings_w]).groupby(runs["program"]).sum()
    )
    with tempfile.TemporaryDirectory() as output_directory:
        run = run_stage("attribution", output_directory, **files)
        attributed_j = run.table("programs.csv").set_index("program")["energy_j"]
    print(f"\nGrid'5000 solo runs, against the meter's integral above {idle_w:.1f} W")
    for program, joules in attributed_j.items():
        relative_error = f"{joules / integrals_j[program] - 1:+.1%}" if abs(integrals_j[program]) > 1 else ""
        print(f"{program:12} {joules:9,.0f} J  {integrals_j[program]:9,.0f} J  {relative_error}")


def main() -> None:
    """Print the errors on each family of cases and on the solo runs."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    seeds = range(1000, 1000 + parser.parse_args().seeds)
    table = {}
    for family in FAMILIES:
        reference_scores, seed_scores = (
            score_methods(load_reference_case(family)),
            pd.DataFrame([score_methods(generate_case(family, seed)) for seed in seeds]),
        )
        table[family] = {
            name: f"{reference_scores[name]:.1f} / {seed_scores[name].mean():.1f} ({seed_scores[name].max():.1f})"
            for name in reference_scores
        }
    print(f"Percent: the reference case / the mean of {len(seeds)} fresh seeds (the highest)")
    print(pd.DataFrame(table).to_string())
    floors = [
        compute_noise_floor(case)
        for case in [load_reference_case(FAMILIES[-1]), *(generate_case(FAMILIES[-1], seed) for seed in seeds)]
    ]
    print(f"The meter's noise alone leaves {floors[0]:.1f} / {np.mean(floors[1:]):.1f} on {FAMILIES[-1]}")
    print_solo_run_errors()


if __name__ == "__main__":
    main()
