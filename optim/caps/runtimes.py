"""Predicts a job's runtime from its time limit and the fraction of their limits that finished jobs used."""

import math
from typing import Protocol

from optim.caps.plan_state import JobState, RuntimeStats
from simcore.batch.state import Job
from simcore.jit import jit_kernel

_DECAY = 0.7  # the factor on a group's previous samples for each new sample
_GLOBAL_DECAY = 0.99
_PRIOR_WEIGHT = 0.3
_PADDING_EXPONENT = 0.25
_MIN_REMAINING_FACTOR = 1.5


# The fields that the records of the batch policies and of the Slurm controller have in common.
class _RuntimeHistory(Protocol):
    global_stats: RuntimeStats
    group_stats: list[RuntimeStats]
    user_stats: list[RuntimeStats]


class _JobProgress(Protocol):
    limit_s: float
    done_s: float


class _JobGroups(Protocol):
    user: int
    runtime_group: int


@jit_kernel
def record_runtime(plan: _RuntimeHistory, job: _JobProgress, job_state: _JobGroups) -> None:
    """Add a finished job to the statistics of its runtime group, its user and all jobs."""
    root_fraction = math.sqrt(job.done_s / job.limit_s)  # so that one long job does not outweigh many short ones
    _add_sample(plan.group_stats[job_state.runtime_group], root_fraction, _DECAY)
    _add_sample(plan.user_stats[job_state.user], root_fraction, _DECAY)
    _add_sample(plan.global_stats, root_fraction, _GLOBAL_DECAY)


@jit_kernel
def predict_runtime_s(plan: _RuntimeHistory, job: _JobProgress, job_state: _JobGroups) -> float:
    """Return a job's expected runtime. The global mean is the user's prior, and the user's mean is the group's."""
    root_fraction = _blend_with_prior(
        plan.group_stats[job_state.runtime_group],
        _blend_with_prior(plan.user_stats[job_state.user], _blend_with_prior(plan.global_stats, 1.0)),
    )
    return job.limit_s * root_fraction**2


@jit_kernel
def pad_runtime_s(job: Job, expected_s: float) -> float:
    """Return a cautious runtime for backfilling: a weighted geometric mean of `expected_s` and the time limit."""
    padded_s: float = expected_s ** (1 - _PADDING_EXPONENT) * job.limit_s**_PADDING_EXPONENT
    return padded_s


@jit_kernel
def estimate_remaining_work_s(job: Job, job_state: JobState, done_s: float) -> float:
    """Return a running job's remaining work in seconds: at least 1.5 x `done_s`, but within its time limit."""
    return min(job.limit_s - done_s, max(job_state.padded_runtime_s - done_s, _MIN_REMAINING_FACTOR * done_s))


@jit_kernel
def _add_sample(stats: RuntimeStats, root_fraction: float, decay: float) -> None:
    stats.weight = decay * stats.weight + 1
    stats.total = decay * stats.total + root_fraction


@jit_kernel
def _blend_with_prior(stats: RuntimeStats, prior: float) -> float:
    return (stats.total + _PRIOR_WEIGHT * prior) / (stats.weight + _PRIOR_WEIGHT)
