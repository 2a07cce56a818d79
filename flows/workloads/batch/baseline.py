"""Business as usual: the recorded schedule, its simulation, and the savings against it."""

from dataclasses import replace
from typing import Any

import numpy as np

from flows.workloads.batch.inputs import Inputs
from flows.workloads.batch.scenario import mask_fitting_jobs, select_jobs
from optim.caps import Scenario, replay
from optim.caps.recorded import replay_recorded
from simcore.batch.simulation import Outcome
from simcore.steps import StepPower

_JOB_RESULTS = ("start_s", "end_s", "cap_w", "job_energy_j")


def replay_recorded_starts(inputs: Inputs, backtest: Scenario) -> tuple[Outcome, list[str]]:
    """Replay the log's own start times, and return the outcome and any warning.

    A job that is wider than its node type does not run, as under every other policy.
    """
    jobs = inputs.log.jobs
    fits = mask_fitting_jobs(jobs, inputs.pools)
    result = replay_recorded(select_jobs(backtest, np.flatnonzero(fits)), jobs["start_s"].to_numpy()[fits])
    columns: dict[str, Any] = {name: np.full(len(jobs), np.nan) for name in _JOB_RESULTS}
    for name, column in columns.items():
        column[fits] = getattr(result.outcome, name)
    outcome = replace(result.outcome, submit_s=backtest.jobs.submit_s, refused=~fits, **columns)
    warning = (
        f"The recorded schedule uses up to {result.excess_nodes:,.4g} nodes more than the machine has, for "
        f"{result.excess_s:,.0f} s in total. Check nodes and shared_nodes."
    )
    return inputs.bound.add_base_power(outcome), [warning] if result.excess_s > 0.01 * outcome.makespan_s else []


def replay_unlimited(inputs: Inputs, backtest: Scenario) -> Outcome:
    """Replay EASY with no power limit and no device cap."""
    scenario = replace(backtest, limit=StepPower.constant())
    return inputs.bound.add_base_power(replay(scenario, "easy", inputs.settings).outcome)


def estimate_uncapped_draw(inputs: Inputs, backtest: Scenario) -> Outcome:
    """Return what the site would draw: `replay_unlimited`, with runtimes in place of assumed time limits.

    That makes it independent of `default_limit`. It is a baseline and no planner, so it may know the runtimes.
    """
    jobs = backtest.jobs
    limit_s = np.where(inputs.log.jobs["is_limit_assumed"], jobs.runtime_s, jobs.limit_s)
    return replay_unlimited(inputs, replace(backtest, jobs=jobs.replace_columns(limit_s=limit_s)))


def compute_energy_saving(baseline: Outcome, outcome: Outcome, rest_w: float) -> float:
    """Return the fraction of the baseline's energy that `outcome` saves. The earlier to end then draws `rest_w`."""
    end_s = max(baseline.makespan_s, outcome.makespan_s)
    baseline_j, energy_j = (entry.energy_j + rest_w * (end_s - entry.makespan_s) for entry in (baseline, outcome))
    return 1 - energy_j / baseline_j if baseline_j else 0.0
