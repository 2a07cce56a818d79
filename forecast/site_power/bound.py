"""The upper bound of a regression, from its errors on folds that it was not fitted to."""

import numpy as np

from forecast.site_power.model import Regression
from forecast.site_power.readings import MeterReadings
from forecast.site_power.regression import RegressionFit, TrainingData, assign_folds


def calibrate_bound(fit: RegressionFit, data: TrainingData, readings: MeterReadings, coverage: float) -> Regression:
    """Return the regression of `fit` with its bound and validation error.

    The errors are those of single `readings`, because averaging hides peaks. Half of the bound's allowance is
    proportional to the prediction and half is constant, since both jobs and other loads cause errors. It is the
    `coverage` quantile of the out-of-fold errors, plus the standard deviation of the folds' biases: errors are
    autocorrelated, so a later period has a bias of its own.
    """
    folds, predicted_w = assign_folds(readings.end_s, data.rows), np.zeros(len(readings))
    for fold, (regression, idle_site_w) in enumerate(fit.folds):
        held_out = readings.select(folds == fold)
        if not len(held_out):
            continue
        dynamic_w = regression.predict_dynamic_watts(data.jobs)
        watts = idle_site_w + data.intervals.sample_load(dynamic_w, held_out)
        if regression.startup:
            watts += regression.startup.sample_extra_watts(data.intervals, dynamic_w, held_out)
        predicted_w[folds == fold] = np.maximum(watts, 0.0)
    mean_w = float(readings.watts.mean())
    errors = (readings.watts - predicted_w) / (predicted_w + mean_w)
    biases = [np.median(errors[folds == fold]) for fold in np.unique(folds)]
    allowance = max(float(np.quantile(errors, coverage, method="higher") + np.std(biases)), 0.0) + 1e-9
    return fit.regression.model_copy(
        update={
            "bound_scale": 1 + allowance,
            "bound_margin_w": allowance * mean_w,
            "validation_error": float(np.mean(np.abs(predicted_w / readings.watts - 1))),
        }
    )
