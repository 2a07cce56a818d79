"""The upper forecast of inflexible demand, from which its reserve is computed."""

import math

import numpy as np
import pandas as pd

from flows.ingest.formats.demand_grid import Demand
from flows.records import Record
from flows.workloads.base import SiteContext
from forecast import Forecaster
from forecast.ceiling import compute_upper_forecast
from joulery_values.units import DAY_S
from simcore.arrays import Floats, Ints

_MIN_SLOT_S = 900.0
_MAX_SLOTS = 200


class UpperRates(Record):
    """The highest sustained demand to expect in consecutive time slots.

    Attributes:
        times_s: The start of each slot, from 0.
        end_s: The end of the last slot.
        rates_per_s: The demand, as slots x series.
    """

    times_s: Floats
    end_s: float
    rates_per_s: Floats


class UpperDemand(Record):
    """The upper forecast in both parts of a plan.

    Attributes:
        validation: From the start of the validation window to the end of the horizon, from earlier demand only.
        horizon: From now to the end of the horizon.
        averaging_steps: The number of steps over which each series is averaged.
    """

    validation: UpperRates
    horizon: UpperRates
    averaging_steps: list[int]


def forecast_upper_demand(
    demand: Demand, forecaster: Forecaster, start_step: int, site: SiteContext, job_steps: Ints | None = None
) -> UpperDemand:
    """Forecast from `start_step` and from the end of `demand`, each from earlier demand only.

    A running batch job cannot be preempted, so the forecast is fixed in advance and never revised.

    Args:
        demand: The observed demand.
        forecaster: The model of `demand`.
        start_step: The first step of the validation window.
        site: The site's horizon, now and `cap_window_s`, over which demand is averaged.
        job_steps: The duration of a job of each series, over which its demand is averaged if that is longer.
    """
    step_s, origins = demand.step_s, [start_step, demand.step_count]
    job_steps = np.ones(len(demand.values), int) if job_steps is None else job_steps
    averaging_steps = job_steps.clip(max(int(site.cap_window_s / step_s), 1)).tolist()
    forecasts = np.array([forecaster.predict(series, origins) for series in demand.build_series()])
    length_s = (demand.step_count - start_step) * step_s
    gap_s = max(site.now_s - length_s, 0.0)
    # Beyond the model's horizon the upper forecast repeats daily, so whole days before now need no slots.
    skipped_s = gap_s % DAY_S
    spans_s = [(0.0, length_s + gap_s + site.horizon_s), (skipped_s, skipped_s + site.horizon_s)]
    validation, horizon = (
        _forecast_slots(demand.filled[:, :origin], step_s, forecasts[:, index], averaging_steps, *spans_s[index])
        for index, origin in enumerate(origins)
    )
    return UpperDemand(validation=validation, horizon=horizon, averaging_steps=averaging_steps)


def compute_trailing_mean(counts: Floats, step_count: int) -> Floats:
    """Return the mean of the `step_count` values up to each of `counts`. The first full mean also precedes itself."""
    return pd.Series(counts).rolling(min(step_count, len(counts))).mean().bfill().clip(0).to_numpy()


def _forecast_slots(
    history: Floats, step_s: float, quantiles: Floats, averaging_steps: list[int], start_s: float, end_s: float
) -> UpperRates:
    """Forecast from `start_s` to `end_s` after the end of `history`. Times in the result count from `start_s`."""
    slot_steps = math.ceil(max(_MIN_SLOT_S, end_s / _MAX_SLOTS) / step_s)
    slot_s = slot_steps * step_s
    first_slot = int(start_s // slot_s)
    slot_count = max(math.ceil(end_s / slot_s), first_slot + 1)
    upper = [
        compute_upper_forecast(
            compute_trailing_mean(counts, steps),
            step_s,
            _average_quantiles(counts, predicted, steps),
            slot_steps,
            slot_count,
        )[first_slot:]
        for counts, predicted, steps in zip(history, quantiles, averaging_steps, strict=True)
    ]
    times_s = (np.arange(first_slot, slot_count) * slot_s - start_s).clip(0)
    return UpperRates(times_s=times_s, end_s=slot_count * slot_s - start_s, rates_per_s=np.transpose(upper) / step_s)


def _average_quantiles(history: Floats, quantiles: Floats, step_count: int) -> Floats:
    """Convert the quantiles of single steps to those of a trailing mean, whose noise is smaller by sqrt(step_count)."""
    median = quantiles[:, 1]
    mean = compute_trailing_mean(np.r_[history, median], step_count)[len(history) :]
    return mean[:, None] + (quantiles - median[:, None]) / math.sqrt(step_count)
