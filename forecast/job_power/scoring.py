"""The backtest of job power prediction."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from forecast.job_power.prediction import predict_job_power


class JobPowerScore(NamedTuple):
    """The errors on the later half of the measured jobs, as fractions.

    Attributes:
        job_count: The number of scored jobs.
        error: The mean of |predicted - measured| / measured.
        new_name_count: The number of scored jobs whose name no ended job had.
        new_name_error: The error of those, if there are any.
        p90_coverage: The fraction of jobs at or below their predicted P90.
    """

    job_count: int
    error: float
    new_name_count: int
    new_name_error: float | None
    p90_coverage: float


def score_job_power(jobs: pd.DataFrame, seed: int = 0) -> JobPowerScore | None:
    """Backtest `predict_job_power` on the later half of the measured jobs, in order of submission.

    Args:
        jobs: The jobs, with the columns that `predict_job_power` takes.
        seed: The seed of the boosting.

    Returns:
        The errors and the coverage, or None if no job can be scored.
    """
    measured = jobs[jobs["node_w"] > 0].sort_values("submit_s", kind="stable")
    power, node_w = predict_job_power(measured, [0.9], seed), measured["node_w"].to_numpy(float)
    is_scored = (np.arange(len(measured)) >= len(measured) // 2) & np.isfinite(power.mean_w)
    if not is_scored.any():
        return None
    errors, is_new = abs(power.mean_w / node_w - 1)[is_scored], power.is_new_name[is_scored]
    new_name_error = float(errors[is_new].mean()) if is_new.any() else None
    coverage = float((node_w <= power.quantile_w[:, 0])[is_scored].mean())
    return JobPowerScore(len(errors), float(errors.mean()), int(is_new.sum()), new_name_error, coverage)
