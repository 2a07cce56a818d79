"""The waits under `plan`, `easy` and `paper` with a limit at 70% of the peak: python -m benchmarks.batch_waits

The constants of `plan` were chosen on KTH, NASA, Atlas and other synthetic seeds. The remaining logs were held out.
"""

import math
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.batch_scenarios import build_scenario_from_settings, get_zeus_sweep_path, load_scenario
from benchmarks.common import format_table_header, format_table_row, get_shared_path
from benchmarks.synthetic import write_job_log
from flows.workloads.batch.config import BatchSettings
from optim.caps import Scenario, Tuning, replay
from optim.caps.admission_margin import replay_within_limit
from simcore.steps import StepPower

# seed -> (node count, offered load, number of job widths)
SYNTHETIC_LOGS = {9001: (256, 0.8, 8), 9002: (1000, 0.95, 9), 9003: (64, 1.1, 5), 9004: (500, 1.0, 3)}
SYNTHETIC_JOB_COUNT = 20_000
ASSUMED_LOAD = 0.8


def load_log(path: Path, node_count: int) -> Scenario:
    """Load a log with the V100 curves."""
    return build_scenario_from_settings(BatchSettings(jobs=path, nodes=node_count, sweep=get_zeus_sweep_path("V100")))


def load_sample(path: Path) -> Scenario:
    """Load part of a machine's jobs, on as many nodes as give `ASSUMED_LOAD` and fit the widest job."""
    jobs = load_log(path, 10_000).jobs
    node_count = math.ceil((jobs.nodes * jobs.share) @ jobs.runtime_s / jobs.submit_s[-1] / ASSUMED_LOAD)
    return load_log(path, max(node_count, int(jobs.nodes.max())))


def iter_scenarios(directory: Path) -> Iterator[tuple[str, Scenario]]:
    """Yield the label and the scenario of each log. Synthetic logs are written to `directory`."""
    for log in ("KTH", "NASA", "Atlas", "LCG"):
        yield log, load_scenario(log, "V100")
    yield "SURF", load_log(get_shared_path("data", "jobs", "surf_2022_jobs.csv.gz"), 277)
    yield "CRESCO6", load_sample(get_shared_path("data", "jobs", "cresco6_jobs_energy.csv.gz"))
    yield "Eagle", load_sample(get_shared_path("data", "jobs", "nrel_eagle_sample.csv"))
    for seed, (node_count, load, width_count) in SYNTHETIC_LOGS.items():
        path = directory / f"synthetic{seed}.swf"
        write_job_log(path, np.random.default_rng(seed), SYNTHETIC_JOB_COUNT, node_count, load, width_count)
        yield f"synthetic, {node_count:,} nodes, load {load:g}", load_log(path, node_count)


def compare_waits(scenario: Scenario) -> list[str]:
    """Replay the three policies under the limit, and return the cells of a table row."""
    limit_w = 0.7 * replay(scenario, "easy").outcome.power.watts.max()
    scenario, tuning = replace(scenario, limit=StepPower.constant(limit_w)), Tuning(backfill_depth=1 << 30)
    outcomes = easy, paper, plan = [
        replay_within_limit(scenario, name, tuning)[0].outcome for name in ("easy", "paper", "plan")
    ]
    assert plan.power.watts.max() <= limit_w and (plan.ran == easy.ran).all()
    return [
        " / ".join(f"{outcome.wait_s.mean() / 3600:.2f}" for outcome in outcomes),
        f"{plan.wait_s.mean() / min(easy.wait_s.mean(), paper.wait_s.mean()):.2f}",
        f"{1 - np.nansum(plan.job_energy_j) / np.nansum(easy.job_energy_j):.1%}",
        " / ".join(f"{outcome.wait_s.max() / 3600:.0f}" for outcome in outcomes),
    ]


def main() -> None:
    """Print a row for each log."""
    print(format_table_header("Log", "Mean wait (h)", "Ratio", "Job energy saved", "Longest wait (h)"))
    with tempfile.TemporaryDirectory() as temporary_path:
        for label, scenario in iter_scenarios(Path(temporary_path)):
            print(format_table_row([label, *compare_waits(scenario)]), flush=True)


if __name__ == "__main__":
    main()
