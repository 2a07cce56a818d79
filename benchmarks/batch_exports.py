"""What the exports achieve on real logs, against `easy` under the same limit: python -m benchmarks.batch_exports

The limit is the peak of `easy` with no limit, with a daily dip to 50%, or 70% of that peak.
"""

import tempfile
from pathlib import Path

import pandas as pd

from benchmarks.batch_scenarios import LOGS, get_log_path, get_zeus_sweep_path, load_scenario
from benchmarks.common import format_table_header, format_table_row
from benchmarks.synthetic import build_daily_dip_cap, write_cap
from flows import run_stage
from optim.caps import replay
from simcore.steps import StepPower


def run_exports(log: str, limit: StepPower, directory: Path, compare: bool | None = None) -> pd.DataFrame:
    """Run the batch stage with GPU and Slurm exports, and return policies.csv indexed by policy."""
    nodes = LOGS[log][1]
    run = run_stage(
        "batch",
        out=directory / "out",
        jobs=get_log_path(log),
        nodes=nodes,
        node_names=f"n[1-{nodes}]",
        device="gpu",
        sweep=get_zeus_sweep_path("V100"),
        cap=directory / write_cap(directory / "cap.csv", limit),
        shed=False,
        compare=compare,
    )
    return run.table("policies.csv").set_index("policy")


def compare_exports(log: str, limit: StepPower, directory: Path) -> list[str]:
    """Return the cells of a table row."""
    policies = run_exports(log, limit, directory).to_dict("index")
    easy, exported = policies["easy"], policies["reservations"]
    return [
        f"{easy['mean_turnaround_s'] / 3600:.2f} / {exported['mean_turnaround_s'] / 3600:.2f}",
        f"{1 - exported['energy_j'] / easy['energy_j']:.1%}",
        f"{easy['jobs']:,} / {exported['jobs']:,}",
    ]


def main() -> None:
    """Print a row for each log and limit."""
    print(format_table_header("Log", "Limit", "Turnaround (h)", "Energy saved", "Jobs that ran"))
    for log in list(LOGS)[:3]:
        unlimited = replay(load_scenario(log, "V100"), "easy").outcome
        peak_w = unlimited.power.watts.max()
        limits = {
            "70%": StepPower.constant(0.7 * peak_w),
            "dip": build_daily_dip_cap(peak_w, peak_w / 2, 2 * unlimited.makespan_s),
        }
        for name, limit in limits.items():
            with tempfile.TemporaryDirectory() as directory:
                print(format_table_row([log, name, *compare_exports(log, limit, Path(directory))]), flush=True)


if __name__ == "__main__":
    main()
