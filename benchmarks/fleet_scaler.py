"""The predictive scaler against the autoscaler on public traces: python -m benchmarks.fleet_scaler [TRACE ...]"""

import argparse

from benchmarks.common import format_table_header, format_table_row, measure_cpu_time
from benchmarks.fleet_cases import POOL, WINDOWS, Case, iter_cases
from optim.fleet.autoscaler import AutoscalerSettings, simulate_autoscaler
from optim.fleet.autoscaler_tuning import sweep_autoscaler
from optim.fleet.queueing import DEFAULT_P99_RATIO
from optim.fleet.scaler import PredictiveScaler
from simcore.fleet.control import Commands
from simcore.fleet.outcome import compute_late_fraction
from simcore.fleet.simulation import presample_arrivals, simulate_pool

SEED = 0


def measure_case(case: Case) -> list[str]:
    """Simulate the plan and both baselines on `case`, and return the cells of its table row."""
    workload = presample_arrivals(case.workload, SEED)
    objective_s = DEFAULT_P99_RATIO * simulate_pool(POOL, workload, Commands.constant(len(POOL.servers)), SEED).p99_s
    fit_s, scaler = measure_cpu_time(PredictiveScaler, POOL, workload, SEED, case.history, case.forecasts)
    plan = simulate_pool(POOL, workload, scaler.plan().commands, SEED)
    autoscaler = simulate_autoscaler(POOL, workload, AutoscalerSettings(), SEED)
    tuned = sweep_autoscaler(POOL, workload, objective_s, SEED).best
    return [
        case.name,
        f"{plan.mean_spare_servers:.2f}",
        f"{plan.mean_spare_servers / autoscaler.mean_spare_servers:.2f}",
        f"{plan.mean_spare_servers / tuned.mean_spare_servers:.2f}",
        *(f"{compute_late_fraction(outcome.latencies, objective_s):.2%}" for outcome in (plan, autoscaler)),
        "yes" if plan.p99_s <= objective_s else "**no**",
        f"{fit_s:.2f}",
    ]


def main() -> None:
    """Print a table row for each window."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="*", choices=list(WINDOWS))
    parser.add_argument("--split", choices=["development", "test"], default="test")
    options = parser.parse_args()
    names = ("Spare servers", "÷ autoscaler", "÷ tuned", "Late", "Autoscaler late", "Objective met", "Fit CPU s")
    print(format_table_header("Window", *names))
    for case in iter_cases(options.split, options.traces or list(WINDOWS)):
        print(format_table_row(measure_case(case)), flush=True)


if __name__ == "__main__":
    main()
