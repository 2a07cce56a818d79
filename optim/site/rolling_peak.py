"""The month's peak target and the reserve that protects it, from scenarios of the load.

A horizon of two days cannot weigh a month's demand charge against its own savings. So each scenario of the rest of the
month is optimized in hindsight, and import is free of the demand charge up to a peak that most scenarios reach anyway.
"""

import math
from functools import lru_cache

import numpy as np

from joulery_values.units import DAY_S
from optim.site.rolling_outlook import UPPER_Z_SCORE, Outlook
from optim.site.rolling_scenarios import (
    Storage,
    compute_best_peaks,
    compute_energy_costs,
    compute_highest_charges,
    compute_lowest_peaks,
    compute_reserves,
)
from simcore.arrays import Floats

SCENARIO_COUNT = 32
MONTH_SCENARIO_COUNT = 16
MONTH_UPDATE_INTERVAL_S = 6 * 3600.0
MAX_MONTH_S = 32 * DAY_S
NEAR_TERM_S = 12 * 3600.0
ERROR_TIME_CONSTANTS_S = (3 * 3600.0, 48 * 3600.0)
COMMITMENT_S = 6 * DAY_S  # how long a target is assumed to hold before the rest of the month is known
CANDIDATE_COUNT = 24
MONTH_DEVIATION_FACTOR = 0.7  # wider scenarios, held for weeks, overstate the month's peak
NEAR_TERM_QUANTILE = 0.3  # of the lowest peaks that the present charge can hold
RESERVE_DURATION_S = DAY_S  # converts the price's standard deviation into the cost of protecting one more watt
MAX_PRICE_SPREAD_RATIO = 1.25  # limits a repeated day's standard deviation, relative to that of the median day


@lru_cache(maxsize=4)
def _draw_errors(step_s: float, step_count: int) -> Floats:
    """Return antithetic paths of unit variance: sums of AR(1) processes that start at 0. The seed is fixed."""
    decay = np.exp(-step_s / np.array(ERROR_TIME_CONSTANTS_S))[:, None]
    paths = np.random.default_rng(0).standard_normal((step_count, len(decay), SCENARIO_COUNT // 2))
    paths *= np.sqrt(1 - decay**2)
    for step in range(1, step_count):
        paths[step] += decay * paths[step - 1]
    errors = paths.sum(axis=1).T
    errors /= np.sqrt(np.square(errors).mean(axis=0))
    return np.stack([errors, -errors], axis=1).reshape(SCENARIO_COUNT, step_count)


def _repeat_tail(values: Floats, tail_count: int, count: int) -> Floats:
    """Return `values` cut or extended to `count` values, by repeating the last `tail_count`."""
    return np.concatenate([values, np.resize(values[-tail_count:], max(count - len(values), 0))])[:count]


def _select_quantile(values: Floats, quantile: float) -> Floats:
    """Return an order statistic along the first axis, at a tenth of the cost of `np.quantile`."""
    return np.asarray(np.sort(values, axis=0)[round(quantile * (len(values) - 1))])


class PeakPlanner:
    """Chooses the peak target at each replanning time, for a demand charge of `demand_charge_per_w`."""

    def __init__(self, demand_charge_per_w: float) -> None:
        self._demand_charge_per_w = self._peak_price = demand_charge_per_w
        self._month_target_w, self._month_end_s, self._next_update_s = 0.0, -math.inf, -math.inf

    def plan_peak(self, outlook: Outlook, storage: Storage, peak_w: float, month_end_s: float) -> tuple[float, Floats]:
        """Return the peak target in watts, and the reserve at the end of each step in watt-steps.

        Args:
            outlook: The knowledge at the replanning time.
            storage: The battery and its present charge.
            peak_w: The month's billed peak so far.
            month_end_s: The end of the billing period, on the clock of `outlook`.
        """
        step_s, count = outlook.step_s, len(outlook.load_w)
        remaining_count = max(math.ceil((month_end_s - outlook.time_s) / step_s), 1)
        net_load_w = outlook.load_w - outlook.solar_w
        margin_w = np.hypot(outlook.upper_load_w - outlook.load_w, outlook.solar_w - outlook.lower_solar_w)
        deviation_w = margin_w / UPPER_Z_SCORE
        errors = _draw_errors(step_s, max(math.ceil(MAX_MONTH_S / step_s), count))
        if outlook.time_s >= self._next_update_s or month_end_s != self._month_end_s:
            day_count = max(round(DAY_S / step_s), 1)
            month_w, month_deviation_w = (
                _repeat_tail(w, day_count, remaining_count) for w in (net_load_w, deviation_w)
            )
            scenarios_w = (
                month_w + MONTH_DEVIATION_FACTOR * month_deviation_w * errors[:MONTH_SCENARIO_COUNT, :remaining_count]
            )
            price = _extend_costs(outlook, day_count, remaining_count) * step_s
            self._month_target_w, self._peak_price = self._optimize_target(
                storage, scenarios_w, price, peak_w, math.ceil(COMMITMENT_S / step_s), float(deviation_w.mean())
            )
            self._month_end_s, self._next_update_s = month_end_s, outlook.time_s + MONTH_UPDATE_INTERVAL_S
        # The battery holds the cap separately, so the meter never sees a load above it.
        scenarios_w = np.minimum(net_load_w + deviation_w * errors[:, :count], outlook.cap_w)
        near_count = min(math.ceil(NEAR_TERM_S / step_s), remaining_count)
        near_target_w = _select_quantile(compute_lowest_peaks(storage, scenarios_w[:, :near_count]), NEAR_TERM_QUANTILE)
        target_w = max(peak_w, self._month_target_w, float(near_target_w))
        reserves = compute_reserves(storage, target_w - scenarios_w, np.ones(count))
        # The newsvendor's quantile: a reserve forgoes the price spread, and a shortfall costs a higher peak.
        reserve_price = RESERVE_DURATION_S * float(outlook.marginal_cost_per_j.std())
        reserve = _select_quantile(reserves[:, 1:], 1 - reserve_price / max(reserve_price + self._peak_price, 1e-300))
        # The reserve takes precedence over cost in the model, so an unreachable one would raise the peak.
        return target_w, np.minimum(reserve, compute_highest_charges(storage, target_w - net_load_w))

    def _optimize_target(
        self, storage: Storage, scenarios_w: Floats, price: Floats, peak_w: float, split: int, deviation_w: float
    ) -> tuple[float, float]:
        """Solve a two-stage problem: one target holds for `split` steps, and then each scenario may raise it.

        Returns:
            The target with the lowest expected cost, and the expected price of each watt of a peak `deviation_w`
            above it. That is the demand charge, less the chance of reaching it anyway and the arbitrage it allows.
        """
        early_w, late_w = scenarios_w[:, :split], scenarios_w[:, split:]
        early_peaks_w = np.maximum(compute_lowest_peaks(storage, early_w), peak_w)[:, None]
        late_peaks_w, late_storage = early_peaks_w, storage._replace(charge=storage.capacity / 2)
        if late_w.size:
            best_peaks_w = compute_best_peaks(late_storage, late_w, price[split:], self._demand_charge_per_w, peak_w)
            late_peaks_w = np.maximum(best_peaks_w[:, None], early_peaks_w)

        def compute_late_costs(targets_w: Floats) -> Floats:
            limits_w = np.maximum(late_peaks_w, targets_w)
            costs = compute_energy_costs(late_storage, late_w, price[split:], limits_w)
            return np.asarray((costs + self._demand_charge_per_w * limits_w).mean(axis=0))

        highest_w = compute_best_peaks(storage, scenarios_w, price, self._demand_charge_per_w, peak_w).max()
        targets_w = np.linspace(early_peaks_w.min(), highest_w, CANDIDATE_COUNT)
        early_costs = compute_energy_costs(storage, early_w, price, np.maximum(early_peaks_w, targets_w)).mean(axis=0)
        target_w = float(targets_w[np.argmin(early_costs + compute_late_costs(targets_w))])
        excess_w = max(deviation_w, 1e-3 * storage.power_w)
        costs = compute_late_costs(np.array([target_w, target_w + excess_w]))
        return target_w, max(float(costs[1] - costs[0]) / excess_w, 0.0)


def limit_price_spreads(daily_prices: Floats) -> Floats:
    """Return `daily_prices` (one row per day) with outlier days scaled toward the median daily mean.

    No row's standard deviation then exceeds `MAX_PRICE_SPREAD_RATIO` times the median one. Scenarios that repeated a
    price spike would raise the peak target, and the higher peak is billed whether or not the spike recurs.
    """
    level, deviations = np.median(daily_prices.mean(axis=1)), daily_prices.std(axis=1, keepdims=True)
    limit = MAX_PRICE_SPREAD_RATIO * np.median(deviations)
    scales = np.divide(limit, deviations, out=np.ones_like(deviations), where=deviations > limit)
    return np.asarray(level + scales * (daily_prices - level))


def _extend_costs(outlook: Outlook, day_count: int, count: int) -> Floats:
    """Return the marginal cost for `count` steps. Unpublished days repeat past days, whose spread a forecast lacks."""
    recent_count = len(outlook.recent_price_per_j) // day_count * day_count
    if not recent_count or not outlook.published_count:
        return _repeat_tail(outlook.marginal_cost_per_j, day_count, count)
    published_per_j = outlook.price_per_j[: outlook.published_count]
    recent_days = limit_price_spreads(outlook.recent_price_per_j[-recent_count:].reshape(-1, day_count))
    price_per_j = np.concatenate([published_per_j, np.resize(recent_days[::-1], count)])[:count]
    return price_per_j + _repeat_tail(outlook.marginal_cost_per_j - outlook.price_per_j, day_count, count)
