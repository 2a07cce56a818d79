"""A complete run on 8,192 servers with 50 million jobs: python -m benchmarks.services_scale"""

import resource
import tempfile

from flows import run_stage

SETTINGS = {
    "hardware": "popcorns",
    "arrivals": {"rate_per_s": 1750, "length": "24h"},
    "step": "1min",
    "validate_last": "8h",
    "period": "30min",
    "model": "moving-average",
    "fat_tree_k": 32,
    "policies": [],
}


def main():
    """Print the policies, the solver's statistics, the wall time and the peak memory."""
    with tempfile.TemporaryDirectory() as output_directory:
        run = run_stage("services", output_directory, **SETTINGS)
        print(run.table("policies.csv").to_string(index=False))
        print(run.table("validation.csv")[["gap", "solve_s"]].describe())
    peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"{run.summary['jobs']:,} jobs in {run.summary['wall_s']:.0f} s, with at most {peak_gb:.2f} GB")


if __name__ == "__main__":
    main()
