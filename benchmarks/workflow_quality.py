"""Makespans and bounds on the 30 reference instances, and the paper's HEFT/FCFS ratio.

python -m benchmarks.workflow_quality [--clocked]

By default `plan` uses the deterministic work budget of a 2 s limit, which gives the same figures on any machine. With
--clocked it also stops after 2 s of wall-clock time.
"""

import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.common import get_shared_path, measure_cpu_time
from flows.ingest.formats.workflow import read_workflow
from optim.workflow import Problem, StepPower, VmType, schedule
from optim.workflow.dispatch import fcfs
from optim.workflow.heuristic import heft


def iter_instances():
    """Yield each reference case with its problem."""
    reference = json.loads(get_shared_path("reference", "workflow_makespans.json").read_text())
    for case in reference["instances"]:
        workflow, _ = read_workflow(get_shared_path("data", "workflows", case["file"]))
        yield case, Problem(workflow, [VmType(watts=1)], StepPower(*np.transpose(case["cap_steps"])))


def measure_instance(case, problem, limit_s):
    """Schedule `problem` with each method, and return the ratios to the reference makespans in `case`."""
    cpu_s, result = measure_cpu_time(lambda: schedule(problem, time_limit_s=limit_s))
    heft_s, fcfs_s = heft(problem).makespan_s, fcfs(problem).makespan_s
    return {
        "workflow": Path(case["file"]).stem.split("_")[0],
        "tasks": case["tasks"],
        "cap": case["cap_name"],
        "heft/ref": heft_s / case["heft"],
        "fcfs/ref": fcfs_s / case["fcfs_kill_youngest"],
        "heft/fcfs": heft_s / fcfs_s,
        "plan/fcfs": result.objective / fcfs_s,
        "plan/heft": result.objective / heft_s,
        "plan/best": result.objective / case["best_known"],
        "bound/ref": result.bound / case["lower_bound"],
        "gap": result.gap,
        "cpu_s": cpu_s,
    }


def main():
    """Print the ratios of each instance, and their summary."""
    cases, limit_s = list(iter_instances()), 2.0 if "--clocked" in sys.argv else None
    measure_instance(*cases[0], 0.01)  # compiles
    table = pd.DataFrame(measure_instance(*case, limit_s) for case in cases).sort_values(["cap", "workflow", "tasks"])
    print(table.to_string(index=False, float_format="{:.4f}".format), end="\n\n")
    print(table.select_dtypes(float).agg(["mean", "min", "max"]).to_string(float_format="{:.4f}".format))
    win_count, loss_count = (table["plan/best"] < 1 - 1e-6).sum(), (table["plan/best"] > 1 + 1e-6).sum()
    print(f"\nplan beats the best known makespan on {win_count} instances and loses on {loss_count}")


if __name__ == "__main__":
    main()
