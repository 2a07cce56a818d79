"""Replays a scenario under Slurm and the controller."""

from dataclasses import replace
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from optim.caps.policies import Progress
from optim.caps.recorded import compute_base_power, count_busy_nodes
from optim.control.closed_loop import run_closed_loop
from optim.control.deferral import load_cost_signal
from optim.control.problem import ControlSettings
from optim.control.slurm_model import SlurmJob, SlurmState
from optim.control.state import create_job_records, create_state
from optim.cost_signal import CostSignal
from simcore.arrays import Floats
from simcore.batch.mean_power import apply_mean_power
from simcore.batch.scenario import Scenario, quantize_watts
from simcore.batch.simulation import Outcome
from simcore.jit import allocate_record, build_dtype
from simcore.steps import StepPower, combine_powers, merge_equal_steps


class DeferredOutcome(NamedTuple):
    """An outcome, and the time at which each job's deferral ended."""

    outcome: Outcome
    begin_s: Floats


def simulate_controller(
    scenario: Scenario,
    settings: ControlSettings | None = None,
    progress: Progress = lambda fraction: None,
    running_count: int = 0,
) -> Outcome:
    """Simulate Slurm with a cycle of the controller at each multiple of `settings.interval_s`.

    A job is submitted uncapped, with the licences of the highest node power of its type, and Slurm may start it before
    a cycle sees it. Every node counts as awake in the budget. Idle nodes sleep in the power, and boot instantly.

    Args:
        scenario: The node types, curves, jobs and power limit.
        settings: None selects the defaults.
        progress: Called with the fraction of the jobs that have started.
        running_count: The number of leading jobs that are already running at time 0, whatever the limit.
    """
    return simulate_deferral(scenario, None, settings, progress, running_count).outcome


def simulate_deferral(
    scenario: Scenario,
    signal: CostSignal | None,
    settings: ControlSettings | None = None,
    progress: Progress = lambda fraction: None,
    running_count: int = 0,
) -> DeferredOutcome:
    """Run `simulate_controller`, with jobs deferred by `signal` for up to `settings.max_delay_s`.

    If that is positive, each job is held from its submission until the next cycle, which selects its begin time. The
    soft limit of `signal` includes the idle nodes.
    """
    settings, columns = settings or ControlSettings(), scenario.jobs
    node_counts = np.array([node_type.count for node_type in scenario.node_types])
    idle_w = quantize_watts([node_type.idle_w for node_type in scenario.node_types])
    cap_w, curve_w, runtime_s = _tabulate_curves(scenario)
    node_w = (quantize_watts(columns.scale[:, None] * curve_w) - idle_w[columns.pool, None]).clip(0)
    max_node_w = np.zeros(len(node_counts))
    np.maximum.at(max_node_w, columns.pool, np.ceil(node_w.max(axis=1)).clip(1))
    job_nodes = columns.nodes * columns.share
    slowdown = (runtime_s / runtime_s[:, -1:]).clip(1)
    jobs = create_job_records(quantize_watts(job_nodes[:, None] * node_w), slowdown, settings.energy_weight)
    slurm_jobs = np.zeros(len(jobs), build_dtype(SlurmJob))
    keys = pd.DataFrame({field: getattr(columns, field) for field in ("user", "name", "nodes", "limit_s")})
    jobs["runtime_group"], jobs["user"] = keys.groupby(list(keys), sort=False).ngroup(), pd.factorize(columns.user)[0]
    jobs["pool"], jobs["nodes"], jobs["submit_s"] = columns.pool, job_nodes, columns.submit_s
    jobs["limit_s"] = jobs["time_limit_s"] = np.ceil(columns.limit_s / 60) * 60
    jobs["level"] = slurm_jobs["level"] = cap_w.shape[1] - 1
    slurm_jobs["runtime_s"], slurm_jobs["licence_w"] = columns.runtime_s, np.ceil(job_nodes * max_node_w[columns.pool])

    limit_w = scenario.limit.watts - node_counts @ idle_w
    memory = create_state(settings, node_counts.tolist(), node_counts @ max_node_w, scenario.limit.times_s, limit_w)
    fits = columns.nodes <= node_counts[columns.pool]  # Slurm rejects the other jobs at submission
    fits[:running_count] = slurm_jobs["is_started"][:running_count] = True
    accepted = slurm_jobs[fits]
    accepted_jobs, costs = (
        jobs[fits],
        load_cost_signal(memory[0], signal and signal.subtract_base_power(node_counts @ idle_w)),
    )
    job_power = _run_jobs(memory, accepted_jobs, accepted, costs, settings, progress)
    jobs[fits], slurm_jobs[fits] = accepted_jobs, accepted

    ran = slurm_jobs["is_started"].astype(bool)
    start_s, end_s = np.where(ran, jobs["start_s"], np.nan), np.where(ran, slurm_jobs["end_s"], np.nan)
    powers = [job_power]
    for pool, node_type in enumerate(scenario.node_types):
        in_pool = ran & (columns.pool == pool)
        busy = count_busy_nodes(start_s[in_pool], end_s[in_pool], job_nodes[in_pool])
        powers.append(compute_base_power(replace(node_type, boot_s=0.0), busy))
    level_s = slurm_jobs["level_s"][:, : cap_w.shape[1]]
    outcome = Outcome(
        submit_s=columns.submit_s,
        start_s=start_s,
        end_s=end_s,
        cap_w=(np.where(level_s > 0, cap_w, 0.0) * level_s).sum(axis=1) / (end_s - start_s),
        job_energy_j=slurm_jobs["energy_j"] + job_nodes * idle_w[columns.pool] * (end_s - start_s),
        refused=~ran,
        power=reduce(partial(combine_powers, np.add), powers).truncate_at(end_s.max(initial=0.0, where=ran)),
    )
    return DeferredOutcome(apply_mean_power(scenario, outcome), jobs["submit_s"].copy())


def _tabulate_curves(scenario: Scenario) -> Floats:
    """Return cap_w, power_w and runtime_s, each by job and level. A shorter curve repeats its last level."""
    width = max(len(curve.cap_w) for curve in scenario.curves)
    tables = [
        np.pad(np.array(curve, float), [(0, 0), (0, width - len(curve.cap_w))], "edge") for curve in scenario.curves
    ]
    return np.stack(tables, axis=1)[:, scenario.jobs.curve]


def _run_jobs(
    memory: Any, jobs: Any, slurm_jobs: Any, costs: Any, settings: ControlSettings, progress: Progress
) -> StepPower:
    """Run the closed loop to its end, and return the jobs' power above idle."""
    slurm_memory = allocate_record(SlurmState)
    slurm = slurm_memory[0]
    slurm["interval_s"], slurm["backfill_interval_s"] = settings.interval_s, settings.backfill_interval_s
    slurm["free_nodes"] = memory[0]["pools"]["nodes"]
    running_count = int(slurm_jobs["is_started"].sum())
    running, slurm_running = jobs[:running_count], slurm_jobs[:running_count]
    memory[0]["running_count"] = slurm["arrived_count"] = running_count
    memory[0]["running"][:running_count], slurm_running["end_s"] = np.arange(running_count), slurm_running["runtime_s"]
    slurm["free_nodes"] -= np.bincount(running["pool"], running["nodes"], len(slurm["free_nodes"]))
    slurm["used_w"] = slurm_running["licence_w"].sum()
    slurm["power_w"] = running["power_w"][np.arange(running_count), running["level"]].sum()
    chunks, has_events = [], True
    while has_events:
        has_events = run_closed_loop(memory, slurm_memory, jobs, slurm_jobs, costs)
        chunks.append(slurm["samples"][: slurm["sample_count"]].copy())
        progress(
            float(slurm["arrived_count"] - max(slurm["queue"]["count"], memory[0]["deferred_count"]))
            / max(1, len(jobs))
        )
    samples = np.concatenate(chunks)
    samples = samples[np.diff(samples["time_s"], append=np.inf) > 0]
    return merge_equal_steps(samples["time_s"], samples["power_w"])
