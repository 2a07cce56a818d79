"""Converts an outcome from the watts at which jobs were admitted to their mean watts."""

from dataclasses import replace

import numpy as np

from simcore.batch.intervals import sum_intervals
from simcore.batch.scenario import Scenario, quantize_watts
from simcore.batch.simulation import Outcome
from simcore.steps import combine_powers


def apply_mean_power(scenario: Scenario, outcome: Outcome) -> Outcome:
    """Return `outcome` with its power and energy at `Jobs.mean_scale`, and the original power as `upper_power`.

    The difference for each job is spread evenly over its runtime. For a job whose cap changed while it ran, the energy
    is therefore exact, and the power series approximate.
    """
    jobs = scenario.jobs
    is_changed = outcome.ran & ~np.isnan(jobs.mean_scale) & (jobs.mean_scale != jobs.scale)
    if not is_changed.any():
        return outcome
    start_s, end_s, upper_j = outcome.start_s[is_changed], outcome.end_s[is_changed], outcome.job_energy_j[is_changed]
    idle_w = np.array([node_type.idle_w for node_type in scenario.node_types])[jobs.pool]
    idle_j = (idle_w * jobs.nodes * jobs.share)[is_changed] * (end_s - start_s)
    # The engine raises a job to idle power, so its energy can exceed what its curve implies.
    top_w = np.array([max(curve.power_w) for curve in scenario.curves])[jobs.curve]
    ratios = (jobs.mean_scale / np.maximum(jobs.scale, idle_w / top_w))[is_changed]
    job_energy_j = outcome.job_energy_j.copy()
    job_energy_j[is_changed] = mean_j = np.maximum(upper_j * ratios, idle_j)
    difference = sum_intervals(start_s, end_s, quantize_watts((mean_j - upper_j) / (end_s - start_s)))
    power = combine_powers(np.add, outcome.power, difference).truncate_at(outcome.makespan_s)
    return replace(outcome, job_energy_j=job_energy_j, power=power, admitted_power=outcome.power)
