"""Estimates the watts of jobs from what is known at their submission."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from simcore.arrays import Floats

UPPER_QUANTILE = 0.95
MIN_TRAINING_JOBS = 1000  # with fewer measured jobs, the running maximum replaces the learned quantile
_FEATURES = ("name", "user", "partition", "nodes", "cores", "gpus", "limit_s", "node_share")


class JobWatts(NamedTuple):
    """The watts of a node that is filled with each job, uncapped and including its idle power.

    Attributes:
        mean_w: The expected power. NaN if there is too little history.
        upper_w: The power at which to admit the job. NaN if no measured job had ended.
    """

    mean_w: Floats
    upper_w: Floats


def predict_job_watts(history: pd.DataFrame, jobs: pd.DataFrame, seed: int = 0) -> JobWatts:
    """Predict the watts of each job from the jobs of `history` that had ended by its submission.

    With `MIN_TRAINING_JOBS` measured jobs, a learned model gives the mean and the `UPPER_QUANTILE`, both at most the
    maximum among earlier jobs. With fewer, there is no mean, and the upper value is the maximum among earlier jobs of
    the same name, or else among all earlier jobs.

    Args:
        history: Finished jobs, with submit_s, end_s, node_w (NaN if unmeasured), name, and any of user, partition,
            nodes, cores, gpus, limit_s and node_share.
        jobs: The jobs to predict, with submit_s and the same features. Their node_w is never read. For pending or
            running jobs, set submit_s to the current time to use the whole history.
        seed: The seed of the learned model.
    """
    history, unknown = history.dropna(subset="node_w"), np.full(len(jobs), np.nan)
    if history.empty or jobs.empty:
        return JobWatts(unknown, unknown)
    max_w = _compute_running_max_w(history, jobs, by_name=False)
    if len(history) < MIN_TRAINING_JOBS:
        return JobWatts(unknown, _compute_running_max_w(history, jobs, by_name=True).fillna(max_w).to_numpy())
    from forecast.job_power import predict_job_power  # imports scikit-learn

    columns = ["submit_s", *(name for name in _FEATURES if name in history and name in jobs)]
    frame = pd.concat([history[[*columns, "end_s", "node_w"]], jobs[columns].assign(end_s=np.inf)], ignore_index=True)
    prediction = predict_job_power(frame, (UPPER_QUANTILE,), seed)
    mean_w, quantile_w = prediction.mean_w[len(history) :], prediction.quantile_w[len(history) :, 0]
    # The highest upper value rates every node under the reservations, so one wide quantile would idle the machine.
    return JobWatts(*np.minimum([mean_w, np.fmax(quantile_w, mean_w)], max_w.to_numpy()))


def _compute_running_max_w(history: pd.DataFrame, jobs: pd.DataFrame, *, by_name: bool) -> pd.Series:
    """Return, in the order of `jobs`, the highest node_w in `history` that had ended by each submit_s."""
    ended, submitted = (
        pd.DataFrame(
            {"time_s": frame[time].to_numpy(float), "group": frame["name"].astype(str).array if by_name else 0}
        )
        for frame, time in ((history, "end_s"), (jobs, "submit_s"))
    )
    ended = ended.assign(max_w=history["node_w"].to_numpy()).sort_values("time_s")
    ended["max_w"] = ended.groupby("group")["max_w"].cummax()
    submitted = submitted.sort_values("time_s")
    return pd.merge_asof(submitted, ended, on="time_s", by="group")["max_w"].set_axis(submitted.index).sort_index()
