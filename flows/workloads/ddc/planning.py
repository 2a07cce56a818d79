"""Forecasts the DDC's demand, and allocates workers for the coming horizon."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from flows import progress
from flows.sections import Context
from flows.workloads.base import PowerBudget, SiteContext
from flows.workloads.ddc.inputs import Inputs
from flows.workloads.upper_demand import UpperDemand
from flows.workloads.validation_window import DemandForecast, build_forecast_fields
from optim.ddc import Outlook, Planner, Replay
from simcore.arrays import Floats
from simcore.arrivals import Workload, whole_jobs

_MAX_BATCH_STEPS = 200_000  # origins times horizon in one prediction, which bounds memory
_WARM_UP_S = 600.0  # the end of the trace is replayed, so that the horizon starts from the allocation of `plan`
_PROGRESS_STEP = "Forecasting the validation window"


class DdcForecast(DemandForecast):
    """The forecast of the requests, after `scale`.

    Attributes:
        outlook: The rates that the policies are given in the validation window.
        horizon_requests: The requests in the coming horizon, as series x steps x (P10, P50, P90).
    """

    outlook: Outlook
    horizon_requests: Floats


class DdcPlan(NamedTuple):
    """The allocation for the coming horizon, and what the validation needs.

    Attributes:
        planner: The planner, with the run's seed.
        outlook: The rates that the policies are given in the validation window.
        horizon: The simulation of `plan` in the coming horizon, with demand at P90.
        budget: The site's budget, if any.
        upper: The upper forecast of demand, before `scale`, if there is a budget.
    """

    planner: Planner
    outlook: Outlook
    horizon: Replay
    budget: PowerBudget | None
    upper: UpperDemand | None


def forecast_load(inputs: Inputs, site: SiteContext | None, context: Context) -> DdcForecast:
    """Forecast the validation window and the coming horizon, and the upper demand if `site` is given.

    The model is trained on the demand before the window, and each forecast uses only the demand before its origin.
    """
    settings, demand, start_step = inputs.settings, inputs.demand, inputs.start_step
    all_series, trained = demand.build_series(), inputs.load_or_train_model(context)

    def predict_requests(origins: Any) -> Floats:
        return settings.scale * np.array([trained.forecaster.predict(series, origins) for series in all_series])

    interval_steps = min(max(round(settings.forecast_every / demand.step_s), 1), settings.horizon)
    origins, rates = np.arange(start_step, demand.step_count, interval_steps), []
    for batch in np.array_split(origins, min(len(origins), 1 + len(origins) * settings.horizon // _MAX_BATCH_STEPS)):
        progress.report_progress(_PROGRESS_STEP, batch[0] - start_step, demand.step_count - start_step)
        quantiles = predict_requests(batch)
        maxima = quantiles[..., 1].max(axis=2), quantiles[:, :, : interval_steps + inputs.startup_steps, 2].max(axis=2)
        rates.append([by_series.T @ inputs.mix / demand.step_s for by_series in maxima])
    progress.report_progress(_PROGRESS_STEP, 1)
    outlook = Outlook((origins - start_step).astype(float) * demand.step_s, *np.concatenate(rates, axis=1))
    horizon_requests = predict_requests([demand.step_count])[:, 0]
    fields = build_forecast_fields(inputs, trained, site)
    return DdcForecast(outlook=outlook, horizon_requests=horizon_requests, **fields)


def optimize_plan(inputs: Inputs, forecast: DdcForecast, budget: PowerBudget | None, seed: int) -> DdcPlan:
    """Run the policy `plan` from the end of the trace, with demand at the forecast's P90."""
    planner, step_s, quantiles = replace(inputs.planner, seed=seed), inputs.demand.step_s, forecast.horizon_requests
    recent, upper = inputs.requests[:, -math.ceil(_WARM_UP_S / step_s) :], quantiles[..., 2]
    upper_per_s = np.pad(upper.T @ inputs.mix / step_s, [(0, inputs.startup_steps), (0, 0)], "edge")
    upper_per_s = sliding_window_view(upper_per_s, inputs.startup_steps + 1, axis=0).max(axis=2)
    peak_per_s = np.broadcast_to(quantiles[..., 1].max(axis=1) @ inputs.mix / step_s, upper_per_s.shape)
    workload = Workload(whole_jobs(np.hstack([recent, upper])), step_s, recent.shape[1])
    outlook = Outlook(np.arange(len(upper_per_s), dtype=float) * step_s, peak_per_s, upper_per_s)
    horizon = planner.replay("plan", workload, outlook, inputs.mix, meter_window_s=0.0)
    return DdcPlan(planner, forecast.outlook, horizon, budget, forecast.upper)
