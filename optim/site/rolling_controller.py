"""Turns one outlook into setpoints: the reserve for the cap, the peak target, and one solve of the reused model."""

import math

import numpy as np

from optim.site.planner import Planner
from optim.site.problem import Problem
from optim.site.rolling_outlook import Outlook, reduce_steps, split_cap
from optim.site.rolling_peak import PeakPlanner
from optim.site.rolling_scenarios import Storage, compute_reserves
from simcore.arrays import Floats
from simcore.facility import Setpoints, Site
from simcore.steps import StepPower

CAP_MARGIN_FACTOR = 2.0  # times the margin of the 95% quantile: 3.3 standard deviations of a normal error
RESERVE_TOLERANCE = 1e-12  # relative
BINDING_TOLERANCE = 1e-4  # as a fraction of the battery's power


def compute_mean_caps(cap: StepPower, edges_s: Floats, highest_w: Floats) -> Floats:
    """Return the limit on each step's mean import, if the import never exceeds the step's `highest_w`.

    A dip that is shorter than a step thereby costs only its own energy. A step whose cap cannot bind has no limit.
    """
    cap_w, lengths, indices = split_cap(cap, edges_s)
    deficit_w = np.bincount(indices, lengths * np.maximum(highest_w[indices] - cap_w, 0.0))
    return np.where(deficit_w > 0, highest_w - deficit_w, math.inf)


class Controller:
    """Plans the battery of `site`, of which it reads only the equipment, the cap schedule and the fixed charges."""

    def __init__(self, site: Site) -> None:
        self._battery, self._cap, self._export_limit_w = site.battery, site.cap, site.export_limit_w
        self._demand_charge_per_w = site.tariff.demand_charge_per_w
        self._carbon_price_per_kg = site.tariff.carbon_price_per_kg
        self._planner, self._peak_planner = Planner(), PeakPlanner(self._demand_charge_per_w)

    def plan_setpoints(
        self, outlook: Outlook, stored_j: float, peak_w: float, month_end_s: float, reserve: StepPower | None = None
    ) -> Setpoints:
        """Return a setpoint for each step of the horizon, with `outlook.time_s` as time 0.

        Args:
            outlook: The knowledge at the replanning time.
            stored_j: The stored energy.
            peak_w: The month's billed peak so far.
            month_end_s: The end of the billing period, on the clock of `outlook`.
            reserve: The joules above the battery's minimum that must be stored, on the same clock.
        """
        if reserve is None:
            return self._optimize_setpoints(outlook, stored_j, peak_w, month_end_s, 0.0)
        battery, edges_s = self._battery, outlook.time_s + outlook.step_s * np.arange(len(outlook.load_w) + 1)
        reserve_j = reduce_steps(np.maximum, reserve, edges_s)
        plan = self._optimize_setpoints(outlook, stored_j, peak_w, month_end_s, np.r_[reserve_j, 0.0])
        # `reserve` assumes a recharge at every opportunity. That overrides a first step that starts below it, or in
        # which it rises again after a discharge.
        changes_j = np.diff(split_cap(reserve, edges_s[:2])[0])
        rises_again = ((changes_j > 0) & np.logical_or.accumulate(changes_j < 0)).any()
        is_below = reserve_j[0] > 0 and stored_j < (battery.min_j + reserve_j[0]) * (1 - RESERVE_TOLERANCE)
        must_charge = (np.arange(len(reserve_j)) == 0) & (is_below or rises_again)
        return Setpoints(
            plan.times_s,
            np.where(must_charge, battery.power_w, plan.battery_w),
            np.where(must_charge, math.inf, plan.solar_limit_w),
            np.where(must_charge, math.inf, plan.peak_target_w),
            np.maximum(plan.cap_reserve_j, battery.min_j + reserve_j),
        )

    def _optimize_setpoints(
        self, outlook: Outlook, stored_j: float, peak_w: float, month_end_s: float, min_reserve_j: Floats | float
    ) -> Setpoints:
        battery, step_s, count = self._battery, outlook.step_s, len(outlook.load_w)
        offsets_s = step_s * np.arange(count + 1)
        if not (outlook.has_history and battery.power_w and battery.capacity_j > battery.min_j):
            return Setpoints(offsets_s[:-1], 0.0)
        storage = Storage(
            capacity=(battery.capacity_j - battery.min_j) / step_s,
            charge=max(stored_j - battery.min_j, 0.0) / step_s,
            power_w=float(battery.power_w),
            efficiency=battery.one_way_efficiency,
            wear_cost=float(battery.wear_price_per_j * step_s),
        )
        cap_w, cap_reserve = self._plan_cap(outlook, storage, outlook.time_s + offsets_s)
        target_w, peak_reserve = 0.0, np.zeros(count)
        if self._demand_charge_per_w:
            target_w, peak_reserve = self._peak_planner.plan_peak(outlook, storage, peak_w, month_end_s)
        cap_reserve_j = battery.min_j + np.maximum(cap_reserve * step_s, min_reserve_j)
        reserve_j = np.maximum(cap_reserve_j[1:], battery.min_j + peak_reserve * step_s)
        solution = self._planner.solve(self._build_problem(outlook, stored_j, cap_w, target_w, reserve_j)).solution
        peak_target_w = solution.peak_w if self._demand_charge_per_w else np.full(count, math.inf)
        # Where a limit binds, the plan wants all the energy that fits under it, and the fast rule meters that exactly.
        is_limited = solution.grid_w >= np.minimum(cap_w, peak_target_w) - BINDING_TOLERANCE * battery.power_w
        battery_w = np.where(is_limited, battery.power_w, solution.battery_w)
        # The cap outranks the peak: a step that must charge for the cap does so whatever the load turns out to be.
        missing_j = cap_reserve_j[1:] - np.r_[stored_j, solution.stored_j[:-1]]
        is_urgent = (missing_j > BINDING_TOLERANCE * battery.capacity_j) & (peak_target_w < cap_w)
        # A limit derived from the forecast would curtail an unexpected surplus, so only a negative price sets one.
        is_curtailed = (outlook.marginal_cost_per_j < 0) | (outlook.export_price_per_j < 0)
        return Setpoints(
            offsets_s[:-1],
            np.where(is_urgent, solution.battery_w, battery_w),
            np.where(is_curtailed, solution.solar_limit_w, math.inf),
            np.where(is_urgent, math.inf, peak_target_w),
            np.maximum(cap_reserve_j[:-1], cap_reserve_j[1:]),
        )

    def _plan_cap(self, outlook: Outlook, storage: Storage, edges_s: Floats) -> tuple[Floats, Floats]:
        """Return the limit on each step's mean import, and the reserve for the cap at each edge, in watt-steps."""
        net_load_w = outlook.load_w - outlook.solar_w
        margin_w = CAP_MARGIN_FACTOR * (outlook.upper_load_w - outlook.load_w) + outlook.spread_w
        solar_margin_w = np.minimum(CAP_MARGIN_FACTOR * (outlook.solar_w - outlook.lower_solar_w), outlook.solar_w)
        upper_w = net_load_w + margin_w + solar_margin_w
        if (outlook.cap_w >= upper_w + storage.power_w).all():
            return np.full(len(upper_w), math.inf), np.zeros(len(edges_s))
        cap_w, lengths, indices = split_cap(self._cap, edges_s)
        reserves = compute_reserves(storage, (cap_w - upper_w[indices])[None], lengths)[0]
        # A step starts with the largest reserve that it needs, because its one setpoint cannot time a charge.
        step_reserves = np.maximum.reduceat(reserves[:-1], np.searchsorted(indices, np.arange(len(upper_w))))
        return compute_mean_caps(self._cap, edges_s, net_load_w + storage.power_w), np.r_[step_reserves, 0.0]

    def _build_problem(
        self, outlook: Outlook, stored_j: float, cap_w: Floats, target_w: float, reserve_j: Floats
    ) -> Problem:
        return Problem(
            step_s=np.full(len(cap_w), outlook.step_s),
            load_w=outlook.load_w,
            price_per_j=outlook.price_per_j,
            solar_w=outlook.solar_w,
            cap_w=cap_w,
            carbon_kg_per_j=outlook.carbon_kg_per_j,
            carbon_price_per_kg=self._carbon_price_per_kg,
            export_price_per_j=outlook.export_price_per_j,
            export_limit_w=self._export_limit_w,
            demand_charge_per_w=self._demand_charge_per_w,
            peak_so_far_w=max(target_w, 0.0),
            battery=self._battery,
            stored_j=stored_j,
            reserve_j=reserve_j,
            terminal_price_per_j=max(float(outlook.marginal_cost_per_j.mean()), 0.0) * self._battery.efficiency,
        )
