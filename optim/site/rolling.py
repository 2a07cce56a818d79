"""Causal operation of a battery on a rolling horizon: plan from the past, apply the first step, and plan again."""

import math
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from joulery_values.units import DAY_S
from optim.site.rolling_controller import Controller
from optim.site.rolling_foresight import replay_with_foresight
from optim.site.rolling_inputs import RollingSettings, SiteHistory, shift_site
from optim.site.rolling_outlook import (
    Forecaster,
    Outlook,
    OutlookSource,
    compute_step_means,
    iter_outlooks,
    reduce_steps,
)
from optim.site.rolling_replay import SetpointRow, replay_causally
from simcore.facility import NO_BATTERY, Bill, Facility, Replay, Setpoints, Site, compute_bill, replay_setpoints
from simcore.steps import StepPower

__all__ = [
    "ComingPlan",
    "Controller",
    "Forecaster",
    "Operation",
    "Outlook",
    "RollingSettings",
    "SiteHistory",
    "iter_outlooks",
    "operate_battery",
    "plan_coming_horizon",
]

CAP_TOLERANCE_W = 1e-3


@dataclass(frozen=True)
class ComingPlan:
    """The plan for the horizon after the window, whose end is time 0.

    Attributes:
        site: The expected series. Its prices are the published ones, followed by their forecast.
        setpoints: One row for each step.
        expected: The replay of `setpoints` against `site`.
        upper: Their replay at the upper forecast of the load and the lower forecast of solar power.
    """

    site: Site
    setpoints: Setpoints
    expected: Replay
    upper: Replay


@dataclass(frozen=True)
class Operation:
    """The outcome of causal operation. Time 0 is the start of the window.

    Attributes:
        replay: The true power flows.
        setpoints: The first row of each plan. Replaying them reproduces `replay`.
        bill: The bill of `replay`.
        bill_without_battery: The bill of the same site without its battery.
        bill_with_foresight: The bill of a battery that knows the future, and ends with the same stored energy.
        coming: The plan for the coming horizon.
        foresight: The power flows behind `bill_with_foresight`.
    """

    replay: Replay
    setpoints: Setpoints
    bill: Bill
    bill_without_battery: Bill
    bill_with_foresight: Bill
    coming: ComingPlan
    foresight: Replay


def operate_battery(
    history: SiteHistory,
    forecaster: Forecaster,
    settings: RollingSettings | None = None,
    coming_load: tuple[StepPower, StepPower] | None = None,
    controller: Controller | None = None,
) -> Operation:
    """Operate the site's battery over its window, and plan the coming horizon.

    Args:
        history: The site's true series.
        forecaster: Forecasts load, solar power, carbon intensity and unpublished prices from their past.
        settings: The step and the horizon. The default is hourly replanning over 48 hours.
        coming_load: The expected and the upper load from the window's end, which replace the forecast of the load.
        controller: The site's controller, if the caller reuses its compiled model afterwards.

    Returns:
        The replay, its setpoints, the three bills and the coming plan.
    """
    settings, site, controller = settings or RollingSettings(), history.window, controller or Controller(history.site)

    def decide_step(outlook: Outlook, facility: Facility, month_end_s: float) -> SetpointRow:
        plan = controller.plan_setpoints(
            outlook, facility.stored_j, facility.month_peak_w, month_end_s, history.reserve
        )
        return plan.battery_w[0], plan.solar_limit_w[0], plan.peak_target_w[0], plan.cap_reserve_j[0]

    facility, setpoints = replay_causally(history, decide_step, forecaster, settings)
    replay, bare_site = facility.build_replay(), replace(site, battery=NO_BATTERY)
    has_battery = site.battery.capacity_j > 0
    foresight = (
        replay_with_foresight(site, facility.stored_j, settings.step_s, history.step_offset_s)
        if has_battery
        else replay
    )
    is_month_start = site.end_s in site.tariff.list_months(site.end_s + DAY_S)[1]
    peak_w = 0.0 if is_month_start else facility.month_peak_w
    return Operation(
        replay=replay,
        setpoints=setpoints,
        bill=compute_bill(site, replay),
        bill_without_battery=compute_bill(bare_site, replay_setpoints(bare_site)),
        bill_with_foresight=compute_bill(site, foresight),
        coming=plan_coming_horizon(history, controller, forecaster, settings, facility.stored_j, peak_w, coming_load),
        foresight=foresight,
    )


def plan_coming_horizon(
    history: SiteHistory,
    controller: Controller,
    forecaster: Forecaster,
    settings: RollingSettings,
    stored_j: float,
    peak_w: float,
    coming_load: tuple[StepPower, StepPower] | None = None,
) -> ComingPlan:
    """Plan from the end of `history`, on its grid. If that lies within a step, the first row is the step's remainder.

    Args:
        history: The site's true series.
        controller: The site's controller.
        forecaster: Forecasts each series from its past.
        settings: The step and the horizon.
        stored_j: The stored energy at the end of `history`.
        peak_w: The billed peak so far of the month that contains the end of `history`.
        coming_load: The expected and the upper load from then on, which replace the forecast of the load.
    """
    now_s, step_s, count = history.site.end_s, settings.step_s, settings.step_count
    elapsed_s = round((now_s - history.start_s + history.step_offset_s) % step_s, 6) % step_s
    outlook = OutlookSource(history, forecaster, settings, max(now_s - elapsed_s, 0.0)).build_outlook(0)
    edges_s = (step_s * np.arange(count + 1, dtype=np.float64) - elapsed_s).clip(0)
    times_s = edges_s[:-1]
    if coming_load is None:
        coming_load = StepPower(times_s, outlook.load_w), StepPower(times_s, outlook.upper_load_w + outlook.spread_w)
    else:
        load_w = compute_step_means(coming_load[0], edges_s)
        upper_load_w = np.maximum(reduce_steps(np.maximum, coming_load[1], edges_s), load_w)
        outlook = replace(outlook, has_history=True, load_w=load_w, upper_load_w=upper_load_w, spread_w=0.0)
    site = shift_site(history.site, now_s, now_s + edges_s[-1])
    battery = site.battery
    charge = min(max(stored_j / battery.capacity_j, battery.min_charge), 1.0) if battery.capacity_j else 0.5
    tariff = replace(
        site.tariff,
        price_per_j=StepPower(times_s, outlook.price_per_j),
        export_price_per_j=StepPower(times_s, outlook.export_price_per_j),
        carbon_kg_per_j=StepPower(times_s, outlook.carbon_kg_per_j),
        peak_so_far_w=peak_w,
        peak_time_s=0.0,
    )
    battery = replace(battery, initial_charge=max(charge, battery.min_charge))
    site = replace(site, load=coming_load[0], solar=StepPower(times_s, outlook.solar_w), battery=battery, tariff=tariff)
    upper_site = replace(site, load=coming_load[1], solar=StepPower(times_s, outlook.lower_solar_w))
    month_end_s = now_s + tariff.list_months(32 * DAY_S)[1][1]
    setpoints = controller.plan_setpoints(outlook, stored_j, peak_w, month_end_s, history.reserve)
    if elapsed_s:  # the first step is shorter than the plan assumes, so plan again from its true final charge
        first_step = replay_setpoints(replace(site, end_s=edges_s[1]), setpoints)
        if now_s + edges_s[1] >= month_end_s:
            peak_w, month_end_s = 0.0, now_s + tariff.list_months(64 * DAY_S)[1][2]
        next_outlook, next_stored_j = _advance_outlook(outlook), float(first_step.stored_j[-1])
        rest = controller.plan_setpoints(next_outlook, next_stored_j, peak_w, month_end_s, history.reserve)
        names = [field.name for field in fields(Setpoints) if field.name != "times_s"]
        setpoints = Setpoints(edges_s, *(np.r_[getattr(setpoints, name)[0], getattr(rest, name)] for name in names))
    upper = replay_setpoints(upper_site, setpoints)
    if (upper.grid_w > site.cap.sample_watts(upper.times_s[:-1]) + CAP_TOLERANCE_W).any():
        # Nothing replans within this replay, so charge at full power wherever the cap needs a reserve.
        needs_reserve = setpoints.cap_reserve_j > battery.min_j
        setpoints = replace(
            setpoints,
            battery_w=np.where(needs_reserve, battery.power_w, setpoints.battery_w),
            peak_target_w=np.where(needs_reserve, math.inf, setpoints.peak_target_w),
        )
        upper = replay_setpoints(upper_site, setpoints)
    return ComingPlan(site, setpoints, replay_setpoints(site, setpoints), upper)


def _advance_outlook(outlook: Outlook) -> Outlook:
    """Return the same knowledge for a horizon that starts one step later. The last step is repeated."""
    paths: dict[str, Any] = {
        name: np.r_[values[1:], values[-1]]
        for name, values in vars(outlook).items()
        if isinstance(values, np.ndarray) and not name.startswith("recent_")
    }
    published_count = max(outlook.published_count - 1, 0)
    return replace(outlook, time_s=outlook.time_s + outlook.step_s, published_count=published_count, **paths)
