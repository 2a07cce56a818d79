"""Group means, corrected by gradient boosting and a ridge regression, with conformal quantiles of their errors."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import ndtri
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import Ridge
from threadpoolctl import threadpool_limits

from forecast.job_power.features import REQUEST_COLUMNS, Grouping, JobFeatures, build_features, compute_group_features
from forecast.job_power.history import Bools, Floats, History
from joulery_values.display import format_record
from joulery_values.frames import convert_columns

_MIN_TRAINING_JOBS, _MAX_TRAINING_JOBS, _REFIT_GROWTH = 200, 10_000, 1.4
_MIN_RESIDUALS, _MAX_RESIDUALS, _QUANTILE_GROWTH = 20, 1000, 1.02
_MAX_LOG_RATIO = 1.5  # a training target farther from its baseline is clipped, as after a counter's glitch
_PRIOR_SCALE, _MIN_SCALE = 0.2, 1e-3  # mean absolute errors of log watts
_SCALE_WINDOW, _MAX_RELATIVE_ERROR = 50, 10.0
_BOOSTING_ITERATIONS, _BOOSTING_WEIGHT = 50, 0.7
_RIDGE_JOBS = 20  # the penalty, in jobs with a typical error
_PREDICTION_BATCH = 100_000


class JobPower(NamedTuple):
    """Watts per node for each job, in the order of the input. They are NaN until a measured job has ended.

    Attributes:
        mean_w: The expected watts.
        quantile_w: Jobs x quantiles.
        is_new_name: Whether no measured job of the same name had ended at the job's submission.
    """

    mean_w: Floats
    quantile_w: Floats
    is_new_name: Bools

    def __repr__(self) -> str:
        return format_record(self)


def predict_job_power(jobs: pd.DataFrame, quantiles: Sequence[float] = (0.1, 0.5, 0.9), seed: int = 0) -> JobPower:
    """Predict each job's watts per node from the jobs whose `end_s` is at most its `submit_s`.

    Args:
        jobs: submit_s, end_s and node_w (measured watts per node), and any of name, user, partition, nodes, cores,
            gpus, limit_s and node_share. A pending, running or unmeasured job has NaN as node_w. Both times are
            seconds, durations or dates, with NaN or NaT for no end. limit_s is in seconds or a duration.
        quantiles: The probabilities of the quantiles, between 0 and 1.
        seed: The seed of the boosting.

    Returns:
        The mean and the quantiles. Each is out of sample, so comparing them with node_w is a backtest.

    Raises:
        ValueError: If a required column is missing, the times differ in their form, another numeric column has
            dates, or a quantile is out of range.
    """
    if missing := [column for column in ("submit_s", "end_s", "node_w") if column not in jobs]:
        raise ValueError(f"jobs has no column {', '.join(missing)}")
    jobs, _ = convert_columns(jobs, "jobs", ("submit_s", "end_s"), ("node_w", *REQUEST_COLUMNS))
    if not all(0 < quantile < 1 for quantile in quantiles):
        raise ValueError(f"quantiles is {list(quantiles)}; each must be between 0 and 1")
    submit_s, end_s, node_w = (jobs[column].to_numpy(float) for column in ("submit_s", "end_s", "node_w"))
    is_measured = np.isfinite(node_w) & (node_w > 0)
    history = History.from_times(submit_s, end_s, is_measured)
    if not history.ended_counts.any():
        missing_w = np.full(len(jobs), np.nan)
        return JobPower(missing_w, np.tile(missing_w[:, None], len(quantiles)), np.ones(len(jobs), bool))
    log_w = np.log(np.where(is_measured, node_w, 1.0))
    features = build_features(jobs, log_w, history)
    is_new_name = features.name_history.counts == 0
    predicted = np.full(len(jobs), np.nan)  # the median of log watts
    with threadpool_limits(1):  # OpenMP's spin waits cost more than they gain on a shared machine
        for grouping, is_target in ((features.new_name, is_new_name), (features.known_name, ~is_new_name)):
            is_target = is_target & (history.ended_counts > 0)
            predicted[is_target] = _predict_median(features, grouping, log_w, history, is_target, seed)[is_target]
    residuals = log_w - predicted
    offsets = _compute_quantile_offsets(residuals, history, features, np.array(quantiles, float))
    # Duan's smearing estimate turns a median into a mean, so that the predicted energy is unbiased.
    ratios = np.exp(np.nan_to_num(residuals).clip(-_MAX_LOG_RATIO, _MAX_LOG_RATIO))
    smearing = features.peer_history.compute_mean(ratios, _MAX_RESIDUALS, 1.0, _SCALE_WINDOW)
    return JobPower(np.exp(predicted) * smearing, np.exp(predicted[:, None] + offsets), is_new_name)


def _predict_median(
    features: JobFeatures, grouping: Grouping, log_w: Floats, history: History, is_target: Bools, seed: int
) -> Floats:
    """Return the baseline of `grouping`, corrected where `is_target` by models of its errors on ended jobs."""
    predicted, has_baseline = grouping.baseline.copy(), history.ended_counts > 0
    residuals = np.where(has_baseline, log_w - predicted, 0).clip(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)
    epochs = [
        (training[has_baseline[training]], submitted[is_target[submitted]])
        for training, submitted in history.iter_epochs(_MIN_TRAINING_JOBS, _REFIT_GROWTH, _MAX_TRAINING_JOBS)
    ]
    epochs = [epoch for epoch in epochs if len(epoch[0]) >= _MIN_TRAINING_JOBS // 2 and len(epoch[1])]
    if not epochs:
        return predicted
    is_used = np.zeros(len(predicted), bool)
    for training, targets in epochs:
        is_used[training] = is_used[targets] = True
    inputs = compute_group_features(features, grouping, log_w, residuals, np.flatnonzero(is_used))
    input_rows = np.cumsum(is_used) - 1
    for training, targets in epochs:
        matrix = inputs.matrix[input_rows[training]]
        is_varying = np.ptp(matrix, axis=0) > 0
        if not is_varying.any():
            continue
        linear = _fit_linear(inputs.residuals[input_rows[training]].astype(float), residuals[training])
        boosting = _fit_boosting(matrix[:, is_varying], residuals[training], seed)
        for batch in np.array_split(targets, -(-len(targets) // _PREDICTION_BATCH)):
            rows = input_rows[batch]
            predicted[batch] += _BOOSTING_WEIGHT * boosting.predict(inputs.matrix[rows][:, is_varying])
            predicted[batch] += (1 - _BOOSTING_WEIGHT) * linear.predict(inputs.residuals[rows].astype(float))
    return predicted


def _fit_boosting(matrix: NDArray[np.float32], residuals: Floats, seed: int) -> HistGradientBoostingRegressor:
    model = HistGradientBoostingRegressor(
        loss="absolute_error",
        max_iter=_BOOSTING_ITERATIONS,
        max_leaf_nodes=16,
        max_bins=63,
        max_features=0.3,
        early_stopping=False,
        random_state=seed,
    )
    return model.fit(matrix, residuals)


def _fit_linear(recent_residuals: Floats, residuals: Floats) -> Ridge:
    """Fit a ridge regression with Huber's weights, so that a counter's glitch has little influence."""
    model = Ridge(max(_RIDGE_JOBS * float(np.mean(residuals**2)), 1e-9), fit_intercept=False)
    weights = np.ones(len(residuals))
    for _ in range(3):
        errors = abs(residuals - model.fit(recent_residuals, residuals, weights).predict(recent_residuals))
        weights = 1 / np.maximum(errors, errors.mean() / 2 + 1e-9)
        weights /= weights.mean()
    return model


def _compute_quantile_offsets(residuals: Floats, history: History, features: JobFeatures, quantiles: Floats) -> Floats:
    """Return the quantiles of each job's error in log watts: those of recent errors, scaled by its name's errors."""
    has_residual = np.isfinite(residuals)
    errors = np.where(has_residual, abs(residuals), _PRIOR_SCALE)
    peer_scale = np.maximum(features.peer_history.compute_mean(errors, _SCALE_WINDOW, _PRIOR_SCALE, 0.2), _MIN_SCALE)
    relative_errors = np.minimum(errors / peer_scale, _MAX_RELATIVE_ERROR)
    scale = peer_scale * features.name_history.compute_mean(relative_errors, _SCALE_WINDOW, 1.0, 8)
    scores = np.tile(ndtri(quantiles) * np.sqrt(np.pi / 2), (len(scale), 1))  # normal, until there are residuals
    for ended, submitted in history.iter_epochs(_MIN_RESIDUALS, _QUANTILE_GROWTH, 2 * _MAX_RESIDUALS):
        ended = ended[len(ended) // 2 :]  # the earliest errors are from a model with little history
        if len(ended := ended[has_residual[ended]]) >= _MIN_RESIDUALS:
            scores[submitted] = np.quantile(residuals[ended] / scale[ended], quantiles, method="weibull")
    return scores * scale[:, None]
