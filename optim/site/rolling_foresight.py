"""The operation of a battery that knows the future, against which causal operation is measured."""

import math

import numpy as np

from joulery_values.units import DAY_S
from optim.site.planner import solve
from optim.site.problem import Problem
from optim.site.rolling_controller import compute_mean_caps
from optim.site.rolling_outlook import compute_step_means
from simcore.arrays import Floats
from simcore.facility import Facility, Replay, Site

LOOKAHEAD_S = 2 * DAY_S
FINE_STEP_S = 900.0
MIN_STEP_S = 300.0


def replay_with_foresight(site: Site, final_stored_j: float, step_s: float, offset_s: float = 0.0) -> Replay:
    """Optimize the battery against the true series, and replay the result.

    Each month is one problem that extends `LOOKAHEAD_S` into the next, so time and memory grow linearly.

    Args:
        site: The true series.
        final_stored_j: The stored energy to keep at `site.end_s`.
        step_s: The longest step. Steps are shorter if the billing window is, or if a series varies within a step.
        offset_s: The time from the start of the first step to time 0.
    """
    tariff, facility = site.tariff, Facility(site)
    month_starts_s = tariff.list_months(site.end_s)[1]
    edges_s = _list_edges(site, step_s, offset_s, month_starts_s)
    for start_s, end_s in zip(month_starts_s, np.r_[month_starts_s[1:], site.end_s], strict=True):
        month_edges_s = edges_s[(edges_s >= start_s) & (edges_s <= end_s + LOOKAHEAD_S)]
        load_w, solar_w = (compute_step_means(series, month_edges_s) for series in (site.load, site.solar))
        reserve_j = np.zeros(len(load_w))
        reserve_j[-1] = final_stored_j if month_edges_s[-1] == site.end_s else 0.0
        is_next_month = month_edges_s[:-1] >= end_s
        # Unless the lookahead covers the next month, it bears only its share of that month's demand charge.
        next_share = 1.0 if month_edges_s[-1] == site.end_s else LOOKAHEAD_S / min(site.end_s - end_s, 30 * DAY_S)
        problem = Problem(
            step_s=np.diff(month_edges_s),
            load_w=load_w,
            price_per_j=compute_step_means(tariff.price_per_j, month_edges_s),
            solar_w=solar_w,
            cap_w=compute_mean_caps(site.cap, month_edges_s, load_w - solar_w + site.battery.power_w),
            carbon_kg_per_j=compute_step_means(tariff.carbon_kg_per_j, month_edges_s),
            carbon_price_per_kg=tariff.carbon_price_per_kg,
            export_price_per_j=compute_step_means(tariff.export_price_per_j, month_edges_s),
            export_limit_w=site.export_limit_w,
            demand_charge_per_w=tariff.demand_charge_per_w * np.where(is_next_month, next_share, 1.0),
            month_index=is_next_month,
            peak_so_far_w=facility.month_peak_w,
            battery=site.battery,
            stored_j=facility.stored_j,
            reserve_j=reserve_j,
        )
        solution = solve(problem).solution
        # The fast rule would only add losses: the plan already holds its peak in every billing window.
        rows = np.column_stack([month_edges_s[1:], solution.battery_w, solution.solar_limit_w])
        for row in rows[~is_next_month].tolist():
            facility.advance(*row)
    return facility.build_replay()


def _list_edges(site: Site, step_s: float, offset_s: float, month_starts_s: Floats) -> Floats:
    """Return the edges of the steps, which are the billing windows under a demand charge."""
    tariff = site.tariff
    if tariff.demand_charge_per_w and MIN_STEP_S <= tariff.window_s <= step_s:
        return tariff.list_window_edges(site.end_s)
    series = site.solar, site.cap, tariff.price_per_j, tariff.export_price_per_j, tariff.carbon_kg_per_j
    if tariff.demand_charge_per_w or any(((values.times_s[1:] + offset_s) % step_s).any() for values in series):
        step_s = min(step_s, FINE_STEP_S)
    starts_s = step_s * np.arange(math.ceil((site.end_s + offset_s) / step_s)) - offset_s
    return np.union1d(starts_s.clip(0), np.r_[month_starts_s, site.end_s])
