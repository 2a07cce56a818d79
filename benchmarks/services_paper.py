"""The comparisons of the Popcorns-Pro paper: job by arrivals by load, and the flow-size sweep.

    python -m benchmarks.services_paper

The paper's NLANR trace is not available, so Twitter's replaces it, scaled to the paper's rates.
"""

import tempfile

import pandas as pd

from benchmarks.common import format_table_header, format_table_row, get_shared_path
from flows import run_stage
from flows.settings import profile
from optim.placement.policies.catalogue import PUBLISHED_POLICIES

LOADS = {"web-service": (15, 30, 60), "web-search": (8, 15, 25)}
TRACE_LOADS = {"web-service": (10, 16, 32), "web-search": (9, 15, 30)}
FLOW_MB = (1, 10, 25, 50)
SITE = {"hardware": "popcorns", "fat_tree_k": 16, "validate_last": "500s", "model": "moving-average"}


def generate_scenarios():
    """Yield the name and the `[services]` settings of each scenario."""
    trace = get_shared_path("data", "demand", "twitter_2021_per_second.csv")
    mean_per_s = pd.read_csv(trace)["count"].tail(500).mean()
    for job, rates in LOADS.items():
        for arrivals, factor in [("Poisson", 1.0), ("MMPP", 1.5)]:
            for rate in rates:
                yield (
                    f"{job}, {arrivals}, {rate}/s",
                    {"job": job, "arrivals": {"rate_per_s": rate, "burst_factor": factor}},
                )
        for rate in TRACE_LOADS[job]:
            yield f"{job}, trace, {rate}/s", {"job": job, "demand": trace, "scale": rate / mean_per_s}
    for size_mb in FLOW_MB:
        job = profile("jobs")["web-service"]
        job["roles"]["database"]["input_bytes"]["application"] = size_mb * 1e6
        yield f"web-service, {size_mb} MB, 25/s", {"job": job, "arrivals": {"rate_per_s": 25}}


def format_row(name, table):
    """Format the table row of the scenario `name` from its policies.csv."""
    baselines = table.loc[[policy for policy in PUBLISHED_POLICIES if policy != "cns"]]
    best = table.loc[table.loc[list(PUBLISHED_POLICIES), "energy_j"].idxmin()]
    savings = [1 - table[column]["cns"] / baselines[column] for column in ("energy_j", "above_floor_j")]
    excess = table["energy_j"] - table["lower_bound_j"]
    cells = [
        name,
        *(f"{saving.min():z.0%} to {saving.max():.0%}" for saving in savings),
        best.name,
        f"{excess['plan'] / excess[best.name]:.2f}",
        f"{table['missed']['plan']} / {best['missed']:.0f}",
    ]
    return format_table_row(cells)


def main():
    """Print a table row for each scenario."""
    print("The paper claims that CNS saves 25 to 80%.\n")
    savings = ["CNS saves, total", "Above the floor"]
    print(format_table_header("Scenario", *savings, "Best published", "Plan's excess / best's", "Missed"))
    for name, settings in generate_scenarios():
        with tempfile.TemporaryDirectory() as output_directory:
            table = (
                run_stage("services", output_directory, **SITE, **settings).table("policies.csv").set_index("policy")
            )
        print(format_row(name, table), flush=True)


if __name__ == "__main__":
    main()
