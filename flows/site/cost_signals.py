"""Builds what a workload defers its work by: the marginal cost of energy, as it was known at each hour.

The simulation and the Slurm controller both use `forecast_cost_signal` and `add_soft_limit`.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from flows.ingest.formats.schedule import Schedule
from flows.sections import SectionResult
from flows.site.config import PowerSettings
from flows.site.facility import convert_rate
from flows.site.inputs import PowerInputs, build_constant_schedule, compute_tariff_end_s
from flows.site.peak_budgets import compute_soft_limits
from flows.site.site_calendar import SiteCalendar
from flows.workloads.base import LoadForecast
from joulery_values.units import DAY_S
from optim.cost_signal import CostSignal, forecast_costs
from simcore.arrays import Floats

STEP_S = 3600.0
_TONNES_PER_GRAM = 1e-6


def build_cost_signal(
    name: str, inputs: PowerInputs, forecasts: Mapping[str, LoadForecast], results: Mapping[str, SectionResult]
) -> CostSignal:
    """Return the signal of the workload `name` on its own time axis. It is issued on each local hour up to now."""
    start_s, max_delay_s = inputs.timeline.starts_s[name], inputs.windows[name].max_delay_s
    first_s = start_s - (inputs.calendar.origin_s + start_s) % STEP_S
    issued_s = first_s + STEP_S * np.arange(max(inputs.timeline.now_s - first_s, 0) // STEP_S + 1)
    signal = forecast_cost_signal(inputs.settings, inputs.calendar, inputs.rate_histories, issued_s, max_delay_s)
    if inputs.settings.demand_charge and forecasts[name].flexible_load:
        signal = add_soft_limit(signal, compute_soft_limits(name, signal, inputs, forecasts, results), inputs.settings)
    return signal.shift_origin(start_s)


def forecast_cost_signal(
    settings: PowerSettings,
    calendar: SiteCalendar,
    schedules: Mapping[str, Schedule],
    issued_s: Floats,
    max_delay_s: float,
) -> CostSignal:
    """Return the cost per kWh at the meter: published prices and measured carbon, continued by their latest known day.

    Args:
        settings: The keys of `[power]`.
        calendar: The local dates of the time axis of `schedules` and `issued_s`.
        schedules: The content of `price` and `carbon`, by key, if they are files.
        issued_s: The issue time of each row.
        max_delay_s: The workload's `max_delay`. A row covers that and one more day.
    """
    step_count = math.ceil((max_delay_s + DAY_S) / STEP_S) + 1
    costs = np.zeros((len(issued_s), step_count))
    for key, factor, known_until_s in (
        ("price", 1.0, calendar.compute_known_until_s(issued_s, settings.price_publication)),
        ("carbon", settings.carbon_price * _TONNES_PER_GRAM, issued_s),
    ):
        value = getattr(settings, key)
        if factor and (rate := build_constant_schedule(value) if isinstance(value, float) else schedules.get(key)):
            origin_s = float(rate.times_s[0])
            known_until_s = np.minimum(known_until_s, compute_tariff_end_s(rate)) - origin_s
            steps = convert_rate(rate, origin_s, factor)
            costs += forecast_costs(steps, issued_s - origin_s, known_until_s, STEP_S, step_count)
    return CostSignal(issued_s, STEP_S, costs)


def add_soft_limit(signal: CostSignal, soft_limit_w: Floats, settings: PowerSettings) -> CostSignal:
    """Return `signal` with `soft_limit_w`. A kWh above it costs the `demand_charge` of 1 kW."""
    return replace(signal, soft_limit_w=soft_limit_w, excess_cost=settings.demand_charge)
