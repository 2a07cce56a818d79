"""Forecasts each horizon from the demand that precedes it, and plans its placements."""

import math
from typing import NamedTuple

import numpy as np

from flows import progress
from flows.sections import Context
from flows.workloads.base import PowerBudget, SiteContext
from flows.workloads.services.popcorns.inputs import Inputs
from flows.workloads.upper_demand import UpperDemand
from flows.workloads.validation_window import DemandForecast, build_forecast_fields
from optim.placement.planner import Period, Planner
from simcore.arrays import Floats


class ServicesForecast(DemandForecast):
    """Jobs per second, as services x steps x (P10, P50, P90).

    Attributes:
        validation_per_s: In the validation window.
        horizon_per_s: In the coming horizon.
    """

    validation_per_s: Floats
    horizon_per_s: Floats


class ServicesPlan(NamedTuple):
    """The placement of each period. Times count from the start of the validation window.

    Attributes:
        validation: The periods of the validation window.
        horizon: The periods of the coming horizon.
        budget: The site's budget, if any.
        upper: The upper forecast of demand, if there is a budget.
    """

    validation: list[Period]
    horizon: list[Period]
    budget: PowerBudget | None
    upper: UpperDemand | None


def forecast_load(inputs: Inputs, site: SiteContext | None, context: Context) -> ServicesForecast:
    """Forecast the validation window and the coming horizon, and the upper demand if `site` is given."""
    demand, start_step, all_series = inputs.demand, inputs.start_step, inputs.demand.build_series()
    trained = inputs.load_or_train_model(context)
    origins = [*range(start_step, demand.step_count, inputs.settings.horizon), demand.step_count]
    per_s = np.array([trained.forecaster.predict(series, origins) for series in all_series]) / demand.step_s
    validation_per_s = per_s[:, :-1].reshape(len(all_series), -1, per_s.shape[-1])[:, : demand.step_count - start_step]
    job_steps = np.array([int(duration_s / demand.step_s) for duration_s in inputs.job_durations_s])
    fields = build_forecast_fields(inputs, trained, site, job_steps)
    return ServicesForecast(validation_per_s=validation_per_s, horizon_per_s=per_s[:, -1], **fields)


def optimize_plan(inputs: Inputs, forecast: ServicesForecast, budget: PowerBudget | None, seed: int) -> ServicesPlan:
    """Provision for P90, one horizon at a time, so that no period depends on a later forecast than its own."""
    planner = Planner(inputs.resources, inputs.settings.solver_time_limit, seed=seed)
    step_s, horizon, step_count = inputs.demand.step_s, inputs.settings.horizon, forecast.validation_per_s.shape[1]
    quantiles_by_offset = {
        offset: forecast.validation_per_s[:, offset : offset + horizon] for offset in range(0, step_count, horizon)
    } | {step_count: forecast.horizon_per_s}
    period_count = sum(math.ceil(values.shape[1] / inputs.period_steps) for values in quantiles_by_offset.values())
    periods: list[Period] = []
    for offset, quantiles in quantiles_by_offset.items():
        earlier_count, previous = len(periods), periods[-1].result.solution if periods else None
        upper_per_s = _compute_sustained_rate(inputs, inputs.start_step + offset, quantiles)
        for period in planner.plan_periods(upper_per_s, step_s, inputs.period_steps, offset * step_s, previous):
            periods.append(period)
            progress.report_progress("Planning", len(periods), period_count)
    return ServicesPlan(periods[:earlier_count], periods[earlier_count:], budget, forecast.upper)


def _compute_sustained_rate(inputs: Inputs, origin: int, quantiles: Floats) -> Floats:
    """Return the jobs per second to provision for from the step `origin`, as services x steps.

    A job that lasts n steps averages their noise, so the margin of P90 over the mean is divided by sqrt(n). The median
    of small counts can be zero, so the recent mean replaces it where that is higher.
    """
    upper_per_s, step_s = quantiles[..., -1].copy(), inputs.demand.step_s
    for service, history in enumerate(inputs.demand.filled[:, :origin]):
        if (job_steps := int(inputs.job_durations_s[service] / step_s)) > 1:
            recent_per_s = history[-max(job_steps, inputs.settings.context) :].mean() / step_s
            mean_per_s = max(quantiles[service, :, 1].mean(), recent_per_s)
            upper_per_s[service] = mean_per_s + np.maximum(upper_per_s[service] - mean_per_s, 0) / math.sqrt(job_steps)
    return upper_per_s
