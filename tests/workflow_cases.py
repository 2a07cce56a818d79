"""Seeded synthetic workflow problems, and a brute-force oracle for them."""

import math
from itertools import product

import numpy as np

from optim.workflow import Problem, StepPower, VmType, Workflow


def generate_problem(seed, task_count, type_count=None, transfers=None, max_vms=3):
    """Return a random problem. Half have integer times, for ties. The cap may be 0 W, but not in its last step."""
    rng = np.random.default_rng(seed)
    type_count, digits = type_count or rng.integers(1, 3), rng.choice([0, 3])
    transfers = rng.random() < 0.5 if transfers is None else transfers
    label, density = rng.permutation(task_count), rng.choice([0.3, 1, 2]) / task_count
    edges = [
        (label[a], label[b], rng.integers(0, 6))
        for b in range(task_count)
        for a in range(b)
        if rng.random() < 2 * density
    ]
    runtime_s = rng.uniform(0.6, 9, task_count).round(digits) * (rng.random(task_count) > 0.1)
    cores = rng.choice([1, 1, 1, type_count], task_count)
    types = [VmType(watts=10, count=rng.choice([None, None, 2]))]
    types += [
        VmType(name=f"big{n}", watts=rng.choice([10, 15, 20]), speed=rng.choice([0.5, 2]), cores=type_count, count=n)
        for n in range(1, type_count)
    ]
    times_s = np.r_[0, np.cumsum(rng.uniform(1, 8, rng.integers(0, 6)).round(digits))]
    watts = np.r_[5 * rng.integers(0, 2 * max_vms + 1, len(times_s) - 1), 10 * rng.integers(2, max_vms + 1)]
    workflow = Workflow([f"t{n}" for n in range(task_count)], runtime_s, edges, cores)
    return Problem(workflow, types, StepPower(times_s, watts), 1.0 if transfers else math.inf)


def find_optimal_makespan_s(problem):
    """Enumerate every task order and VM assignment, starting each task as early as possible."""
    workflow, tasks = problem.workflow, range(len(problem.workflow))
    parents = workflow.build_adjacency(workflow.size_bytes / problem.bytes_per_s, backward=True)
    steps = list(zip(problem.cap.times_s.tolist(), problem.cap.watts.tolist(), strict=True))
    pooled = problem.bytes_per_s == math.inf
    hosts = (
        list(problem.vm_types) if pooled else [problem.vm_types[type_index] for type_index in problem.vm_type_indices]
    )
    runtime_s, best_s = workflow.runtime_s.tolist(), math.inf

    def can_run(runs, host, start_s, end_s):
        event_times_s = [start_s, *(t for t, _ in steps), *(run[1] for run in runs.values())]
        for time_s in (t for t in event_times_s if start_s <= t < end_s):
            busy = [host, *(run[0] for run in runs.values() if run[1] <= time_s < run[2])]
            if sum(hosts[busy_host].watts for busy_host in busy) > [watts for t, watts in steps if t <= time_s][-1]:
                return False
            if busy.count(host) > ((hosts[host].count or math.inf) if pooled else 1):
                return False
        return True

    def extend_schedule(runs):
        nonlocal best_s
        if len(runs) == len(workflow):
            best_s = max(run[2] for run in runs.values())
        for task, host in product(tasks, range(len(hosts))):
            if task in runs or any(parent not in runs for parent, _ in parents[task]):
                continue
            if runtime_s[task] and hosts[host].cores < workflow.cores[task]:
                continue
            length_s = runtime_s[task] / hosts[host].speed
            ready_s = max(
                [0, *(runs[parent][2] + (cost if runs[parent][0] != host else 0) for parent, cost in parents[task])]
            )
            starts = sorted(
                t for t in [ready_s, *(t for t, _ in steps), *(run[2] for run in runs.values())] if t >= ready_s
            )
            start_s = next((t for t in starts if can_run(runs, host, t, t + length_s)), math.inf)
            in_order = all(run[1] <= start_s for run in runs.values())
            if in_order and max([start_s + length_s, *(run[2] for run in runs.values())]) < best_s:
                extend_schedule(runs | {task: (host, start_s, start_s + length_s)})

    extend_schedule({})
    return best_s


def build_independent_problem(runtime_s, times_s, vm_counts):
    """Return a problem with no edges and 1 W VMs, so that the cap is a VM count."""
    workflow = Workflow("abcdefghijklmnopqrstuvwxyz"[: len(runtime_s)], runtime_s)
    return Problem(workflow, [VmType(watts=1)], StepPower(times_s, vm_counts))
