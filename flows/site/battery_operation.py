"""Operates the site's battery against the power that its plan draws, in the backtest and from now on."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from flows.errors import wrap_setting_errors
from flows.records import Frame, Record
from flows.site.config import FORESIGHT_POLICY
from flows.site.facility import build_tariff
from flows.site.power_profile import SitePowerProfile, Totals
from flows.site.trained_forecast import build_trained_forecasts
from forecast.day_ahead import MAX_HISTORY_DAYS, forecast_day_ahead
from joulery_values.units import DAY_S, J_PER_KWH
from optim.result import PolicyError
from simcore.facility import Battery, Replay, Setpoints, Site, replay_setpoints
from simcore.steps import StepPower, combine_powers

if TYPE_CHECKING:
    from optim.site.rolling import RollingSettings, SiteHistory

_MIN_WINDOW_S = 1.0


class BatteryOperation(Record):
    """The battery's part of a plan.

    Attributes:
        backtest_setpoints: The setpoints that were decided at each time of the backtest.
        horizon_setpoints: The setpoints of the coming horizon.
        stored_j: The stored energy at the start of the horizon.
        coming: The setpoints of the horizon, as the table power/battery.csv.
        foresight_cost: The lowest bill of the backtest with perfect foresight, for the same final charge.
        policy_totals: The totals of perfect foresight and of each user's policy. Empty if there is no such policy.
    """

    backtest_setpoints: Setpoints
    horizon_setpoints: Setpoints
    stored_j: float
    coming: Frame
    foresight_cost: float
    policy_totals: dict[str, Totals]


def operate_site_battery(plan: SitePowerProfile, horizon: SitePowerProfile, seed: int = 0) -> BatteryOperation:
    """Decide the setpoints from the past alone, and replay them. The battery is idle in `plan` and `horizon`.

    Only users' policies use `seed`.

    Raises:
        ReplayError: If the independent checker rejects a replay.
    """
    # A site without a battery, or with this result in the cache, imports no solver.
    from optim.site.rolling import Controller, RollingSettings, operate_battery, plan_coming_horizon

    idle, inputs, credit = plan, plan.inputs, plan.inputs.battery_credit
    settings = RollingSettings(step_s=inputs.settings.replan_every)
    history = _build_history(plan, settings.step_count)
    controller = Controller(history.site)
    backtest = operate_battery(history, forecast_day_ahead, settings, controller=controller)
    plan = plan.apply_setpoints(backtest.setpoints)

    now_s = history.start_s + max(inputs.timeline.now_s, _MIN_WINDOW_S)
    reserve = credit.reserve.horizon.shift_origin(-now_s, 0.0) if credit else None
    until_now = replace(history, site=replace(history.site, end_s=now_s), reserve=reserve)
    stored_j, peak_w = _get_current_state(plan)
    coming_load = _forecast_coming_load(until_now, horizon.consumption, settings)
    coming_plan = plan_coming_horizon(
        until_now, controller, forecast_day_ahead, settings, stored_j, peak_w, coming_load
    )
    setpoints, battery = coming_plan.setpoints, plan.site.battery
    setpoints = _hold_reserve(setpoints, battery, settings.horizon_s, math.inf)  # beyond the optimized steps
    operated = horizon.apply_setpoints(setpoints, stored_j)
    if operated.reading.over_cap_s:  # the cap takes precedence over the cost, until the last excess
        table = operated.table
        last_excess_s = table["time_s"][table["total_w"] > table["cap_w"]].max()
        setpoints = _hold_reserve(setpoints, battery, 0.0, np.nextafter(last_excess_s, math.inf))
        operated = horizon.apply_setpoints(setpoints, stored_j)
    coming = _build_setpoint_table(operated, setpoints, coming_plan.site)
    policy_totals = {}
    if inputs.user_policies:
        policy_totals[FORESIGHT_POLICY] = _compute_foresight_totals(plan, backtest.foresight)
        policy_totals |= {name: _run_user_policy(idle, name, settings, seed).totals for name in inputs.user_policies}
    return BatteryOperation(
        backtest_setpoints=backtest.setpoints,
        horizon_setpoints=setpoints,
        stored_j=stored_j,
        coming=coming,
        foresight_cost=backtest.bill_with_foresight.total_cost,
        policy_totals=policy_totals,
    )


def reserve_battery_for_cap(profile: SitePowerProfile) -> SitePowerProfile:
    """Return `profile` with a battery that charges whenever the cap allows, and discharges only to hold the cap."""
    battery = profile.site.battery
    return profile.apply_setpoints(Setpoints([0.0], battery.power_w, cap_reserve_j=battery.capacity_j))


def _run_user_policy(idle: SitePowerProfile, name: str, settings: RollingSettings, seed: int) -> SitePowerProfile:
    """Return `idle` with the battery under the user's policy `name`. A new history resets the trained forecasts."""
    from optim.site import run_policy

    history = _build_history(idle, settings.step_count)
    with wrap_setting_errors(f"power.user_policies.{name}", PolicyError):
        setpoints = run_policy(history, idle.inputs.user_policies[name], forecast_day_ahead, settings, seed)
    return idle.apply_setpoints(setpoints)


def _compute_foresight_totals(plan: SitePowerProfile, foresight: Replay) -> Totals:
    """The replay `foresight` ends with the charge of `plan`, so it has the same `storage_cost`, as in `Savings`."""
    totals, storage_cost = replace(plan, replay=foresight).totals, plan.totals.storage_cost
    total_cost = None if totals.total_cost is None else totals.total_cost - totals.storage_cost + storage_cost
    return totals._replace(storage_cost=storage_cost, total_cost=total_cost)


def _hold_reserve(setpoints: Setpoints, battery: Battery, start_s: float, end_s: float) -> Setpoints:
    """Make the rows that start in [`start_s`, `end_s`) charge the battery, and discharge it only to hold the cap."""
    times_s = np.union1d(setpoints.times_s, [start_s])
    rows = np.searchsorted(setpoints.times_s, times_s, side="right") - 1
    is_reserved = (times_s >= start_s) & (times_s < end_s)
    peak_target_w = setpoints.peak_target_w[rows]
    return Setpoints(
        times_s,
        np.where(is_reserved, battery.power_w, setpoints.battery_w[rows]),
        np.where(is_reserved, math.inf, setpoints.solar_limit_w[rows]),
        np.where(is_reserved & (start_s == 0), math.inf, peak_target_w),  # only an excess justifies a higher peak
        np.where(is_reserved, battery.capacity_j, setpoints.cap_reserve_j[rows]),
    )


def _get_current_state(plan: SitePowerProfile) -> tuple[float, float]:
    """Return the stored energy and the month's billed peak now: from the settings, or else from the backtest `plan`."""
    settings, now_s, battery = plan.inputs.settings, plan.inputs.timeline.now_s, plan.site.battery
    stored_j, peak_w = float(plan.sample_stored_j(np.array([now_s]))[0]), settings.billing_peak_w
    if settings.battery and settings.battery.current_charge is not None:
        stored_j = max(settings.battery.current_charge * battery.capacity_j, battery.min_j)
    tariff = plan.site.tariff
    if not peak_w and (month_start_s := tariff.find_peak_month_start_s()) < now_s:
        edges_s = tariff.list_window_edges(now_s)
        edges_s = edges_s[edges_s >= month_start_s]
        imported = combine_powers(lambda watts: watts.clip(0), plan.total)
        peak_w = float((np.diff(imported.integrate_energy_j(edges_s)) / np.diff(edges_s)).max())
    return stored_j, peak_w


def _forecast_coming_load(
    history: SiteHistory, upper: StepPower, settings: RollingSettings
) -> tuple[StepPower, StepPower]:
    """Return the expected consumption after `history`, limited to `upper`, and `upper` itself."""
    site, step_s = history.site, settings.step_s
    edges_s = site.end_s - step_s * np.arange(site.end_s // step_s + 1)[::-1]
    past_w = np.diff(site.load.integrate_energy_j(edges_s.clip(0))) / step_s
    if history.forecasters:
        expected_w = history.forecasters["load"](past_w, site.end_s)[0]
    else:
        expected_w = forecast_day_ahead(past_w, step_s, settings.step_count)[0]
    expected = StepPower(step_s * np.arange(settings.step_count), expected_w) if len(past_w) else upper
    return combine_powers(np.minimum, expected, upper), upper


def _build_history(plan: SitePowerProfile, horizon_steps: int) -> SiteHistory:
    """Prepend the readings before the validation window. The workloads have their initial power there."""
    from optim.site.rolling import SiteHistory

    inputs, publication = plan.inputs, plan.inputs.settings.price_publication
    end_s, credit = max(plan.end_s, _MIN_WINDOW_S), inputs.battery_credit
    starts_s = [metered.start_s for metered in (inputs.load, inputs.solar) if metered]
    step_offset_s = inputs.calendar.compute_step_offset_s(inputs.settings.replan_every)
    origin_s = min(max([*starts_s, -MAX_HISTORY_DAYS * DAY_S]) if starts_s else 0.0, -step_offset_s)
    load = replace(plan, load=None).consumption.shift_origin(origin_s)
    if inputs.load:
        load = combine_powers(np.add, load, inputs.load.extend_power(origin_s, end_s, inputs.load.power.watts[0]))
    site = replace(
        plan.site,
        load=load,
        end_s=end_s - origin_s,
        solar=inputs.solar.extend_power(origin_s, end_s) if inputs.solar else plan.site.solar,
        cap=inputs.cap.shift_origin(origin_s),
        tariff=build_tariff(inputs, origin_s),
    )
    price_end_s = inputs.tariff_ends_s.get("price", math.inf) - origin_s
    return SiteHistory(
        site,
        -origin_s,
        price_end_s,
        3600.0 * publication.hour + 60 * publication.minute,
        build_trained_forecasts(inputs, origin_s, end_s, horizon_steps),
        step_offset_s,
        credit.reserve.validation.shift_origin(origin_s) if credit else None,
    )


def _build_setpoint_table(horizon: SitePowerProfile, setpoints: Setpoints, expected: Site) -> pd.DataFrame:
    """Tabulate the rows of `setpoints` within `horizon`, beside the `expected` series and the resulting charge."""
    expected = replace(expected, end_s=horizon.end_s)
    replay, times_s = replay_setpoints(expected, setpoints), setpoints.times_s[setpoints.times_s < horizon.end_s]
    edges = horizon.inputs.timeline.label_times(horizon.start_s + np.r_[times_s, horizon.end_s])
    cap_times_s = np.union1d(times_s, horizon.cap.times_s[horizon.cap.times_s < horizon.end_s])
    cap_w = np.minimum.reduceat(horizon.cap.sample_watts(cap_times_s), np.searchsorted(cap_times_s, times_s))
    month_end_s = np.r_[expected.tariff.list_months(horizon.end_s)[1], math.inf][1]
    peak_w = np.where(times_s < month_end_s, expected.tariff.peak_so_far_w, 0.0)
    rows = slice(len(times_s))
    return pd.DataFrame(
        {
            "time_s": times_s,
            "start": edges[:-1],
            "end": edges[1:],
            "battery_w": setpoints.battery_w[rows] + 0.0,
            "battery_kwh": np.interp(times_s, replay.times_s, replay.stored_j) / J_PER_KWH,
            "reserve_kwh": setpoints.cap_reserve_j[rows] / J_PER_KWH,
            "cap_w": cap_w,
            "grid_limit_w": np.minimum(cap_w, np.maximum(setpoints.peak_target_w[rows], peak_w)),
            "solar_limit_w": setpoints.solar_limit_w[rows],
            "load_w": expected.load.sample_watts(times_s),
            "solar_w": expected.solar.sample_watts(times_s),
            "price": expected.tariff.price_per_j.sample_watts(times_s) * J_PER_KWH,
        }
    )
