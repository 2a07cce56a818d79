"""Compare a new batch policy with the published ones over several seeds, on synthetic job logs."""

from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from flows import run_stage
from optim.caps import Queue

CURVE = pd.DataFrame({"cap_w": [150, 225, 300], "power_w": [150, 220, 280], "runtime_s": [150, 108, 100]})


def start_smallest_first(queue: Queue) -> None:
    """Start the jobs with the fewest node seconds first, and give them the highest cap that fits."""
    for job in sorted(queue.waiting, key=lambda job: job.nodes * job.limit_s):
        if queue.start(job, job.curve.cap_w[0]):
            queue.set_cap(job, job.curve.cap_w[-1])


def compare_policies(seed: int) -> pd.DataFrame:
    """Replay one synthetic log of 200 jobs under every policy, on 32 nodes and 6 kW."""
    random = np.random.default_rng(seed)
    jobs = pd.DataFrame({"submit_s": random.exponential(400, 200).cumsum(), "nodes": random.integers(1, 9, 200)})
    jobs = jobs.assign(runtime_s=random.uniform(60, 3600, 200), limit_s=lambda table: 2 * table["runtime_s"])
    settings = {"jobs": jobs, "sweep": CURVE, "nodes": 32, "idle_w": 50, "cap_w": 6000, "solves": 0, "shed": False}
    with TemporaryDirectory() as directory:
        run = run_stage("batch", directory, seed, user_policies={"smallest-first": start_smallest_first}, **settings)
        return run.table("policies.csv")


results = pd.concat(compare_policies(seed) for seed in range(3))
results = results.assign(turnaround_min=results["mean_turnaround_s"] / 60, energy_kwh=results["energy_j"] / 3.6e6)
print(results.groupby("policy")[["turnaround_min", "energy_kwh"]].agg(["mean", "sem"]).round(1))
