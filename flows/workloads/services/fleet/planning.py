"""Forecasts from each replanning instant, and computes the server counts of each pool."""

from typing import NamedTuple

import numpy as np

from flows import progress
from flows.sections import Context
from flows.workloads.base import PowerBudget, SiteContext
from flows.workloads.services.fleet.inputs import FleetInputs
from flows.workloads.upper_demand import UpperDemand
from flows.workloads.validation_window import DemandForecast, build_forecast_fields
from optim.fleet.scaler import Forecasts, PredictiveScaler, ScalingPlan
from simcore.arrays import Floats, Ints
from simcore.fleet.pool import Pool
from simcore.system import MAX_SERVICES

_CALIBRATION_S = 86_400.0
_MAX_CALIBRATION_ORIGINS = 300


class FleetForecast(DemandForecast):
    """The forecast from each replanning instant.

    Attributes:
        origins: The first step of each forecast, in ascending order. Those before the warm-up calibrate the scaler, and
            the last is the end of the trace.
        quantiles: The jobs per step, as services x origins x horizon x (P10, P50, P90).
    """

    origins: Ints
    quantiles: Floats


class FleetPlan(NamedTuple):
    """The commands and the scaling rule of each service.

    Attributes:
        forecast: The forecast that they are based on.
        scalers: The fitted scaler of each service.
        pools: The plan of each service.
        budget: The site's budget, if any.
    """

    forecast: FleetForecast
    scalers: list[PredictiveScaler]
    pools: list[ScalingPlan]
    budget: PowerBudget | None

    @property
    def upper(self) -> UpperDemand | None:
        """The upper forecast of demand, if there is a budget."""
        return self.forecast.upper


def forecast_load(inputs: FleetInputs, site: SiteContext | None, context: Context) -> FleetForecast:
    """Forecast one horizon every `period` and from the end of the trace, and the upper demand if `site` is given."""
    demand, period_steps = inputs.demand, inputs.period_steps
    trained = inputs.load_or_train_model(context)
    calibration_count = min(int(_CALIBRATION_S / (period_steps * demand.step_s)), _MAX_CALIBRATION_ORIGINS)
    warm_up_count = -(-inputs.workloads[0].warm_up // period_steps)
    grid = np.arange(
        inputs.start_step - (calibration_count + warm_up_count) * period_steps, demand.step_count, period_steps
    )
    # An origin needs a context, unless the warm-up itself starts earlier.
    first_step = min(inputs.settings.context, inputs.start_step - inputs.workloads[0].warm_up)
    origins = np.unique(np.r_[grid.clip(first_step), demand.step_count])
    quantiles = np.array([trained.forecaster.predict(series, origins) for series in demand.build_series()])
    job_steps = np.array([int(duration_s / demand.step_s) for duration_s in inputs.job_durations_s])
    return FleetForecast(
        origins=origins, quantiles=quantiles, **build_forecast_fields(inputs, trained, site, job_steps)
    )


def optimize_plan(inputs: FleetInputs, forecast: FleetForecast, budget: PowerBudget | None, seed: int) -> FleetPlan:
    """Fit a scaler to each pool, and compute its commands. Each command depends only on earlier demand."""
    scalers = []
    for service, (pool, entry) in enumerate(zip(inputs.pools, inputs.entries, strict=True)):
        progress.report_progress("Planning", service, len(inputs.pools))
        scalers.append(fit_scaler(inputs, forecast, service, pool, entry.p99_latency, seed))
    progress.report_progress("Planning", 1)
    return FleetPlan(forecast, scalers, [scaler.plan() for scaler in scalers], budget)


def derive_seed(seed: int, service: int) -> int:
    """Return the seed of the service with index `service`, so that the arrivals of two pools are independent."""
    return seed * MAX_SERVICES + service


def fit_scaler(
    inputs: FleetInputs, forecast: FleetForecast, service: int, pool: Pool, p99_latency_s: float | None, seed: int
) -> PredictiveScaler:
    """Fit the scaler of the service with index `service` to `pool`. `p99_latency_s` is None for the default."""
    history, forecasts = select_scaler_inputs(inputs, forecast, service)
    workload = inputs.workloads[service]
    return PredictiveScaler(pool, workload, derive_seed(seed, service), history, forecasts, p99_latency_s)


def select_scaler_inputs(inputs: FleetInputs, forecast: FleetForecast, service: int) -> tuple[Floats, Forecasts]:
    """Return the jobs in each step before the warm-up, and the forecasts, of the service with index `service`."""
    workload = inputs.workloads[service]
    history = inputs.demand.filled[service, : inputs.start_step - workload.warm_up]
    origins_s = (forecast.origins - inputs.start_step).astype(np.float64) * workload.step_s
    return history, Forecasts(origins_s, forecast.quantiles[service])
