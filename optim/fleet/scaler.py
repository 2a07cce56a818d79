"""The predictive scaler: refits a scaling rule at each replanning, and evaluates it on the observed arrivals."""

import math
from dataclasses import dataclass

import numpy as np

from joulery_values.arguments import convert_arguments
from optim.fleet.calibration import count_hold_intervals, fit_sizing
from optim.fleet.forecasts import Forecasts, reduce_forecasts
from optim.fleet.observations import bin_arrivals
from optim.fleet.predictor import SIGNALS
from optim.fleet.queueing import QueueModel
from optim.fleet.rule import ScalingRule, build_tiers, compute_signals, compute_trailing_max, count_intervals
from optim.fleet.sizing import Sizing
from simcore.arrays import Floats, Ints
from simcore.arrivals import Workload
from simcore.fleet.control import Commands
from simcore.fleet.pool import Pool

__all__ = ["CURVE_MARGINS", "Forecasts", "PredictiveScaler", "ScalingPlan"]

CURVE_MARGINS = (0.0, 0.25, 0.5, 1.0, 1.5, 2.5)
_MIN_HISTORY_S, _MAX_HISTORY_S = 86_400.0, 4 * 86_400.0
_HISTORY_STEPS = 4000
_MIN_REFIT_INTERVAL_S = 300.0


@dataclass(frozen=True)
class ScalingPlan:
    """The result of the predictive scaler for one margin.

    Attributes:
        commands: The changes of the server count, from the start of the warm-up.
        rule: The rule of the last replanning.
        expected_servers: The desired count in each slot of `rule`, if demand follows the forecast's P50.
        expected_peak_servers: The same for P90.
    """

    commands: Commands
    rule: ScalingRule
    expected_servers: Ints
    expected_peak_servers: Ints


class PredictiveScaler:
    """Fits a rule at each forecast origin, using only the arrivals before that origin.

    Args:
        pool: The servers and their job.
        workload: The arrivals of one service, as passed to `simulate_pool`.
        seed: The seed, as passed to `simulate_pool`.
        history: The number of jobs in each step before `workload.start_s`. May be empty.
        forecasts: The forecasts. Origins before `workload.start_s` calibrate the weight of the forecast.
        p99_latency_s: The objective in seconds, or None for 1.2 times the P99 with every server on.
        interval_s: The control interval in seconds.

    Raises:
        ValueError: If `history` has a negative or non-finite value, `interval_s` is not positive, or no origin is at or
            before `workload.start_s`.
    """

    @convert_arguments
    def __init__(
        self,
        pool: Pool,
        workload: Workload,
        seed: int,
        history: Floats,
        forecasts: Forecasts,
        p99_latency_s: float | None = None,
        interval_s: float = 15.0,
    ) -> None:
        if not 0 < interval_s < math.inf:
            raise ValueError(f"interval_s must be positive and finite; got {interval_s}")
        if not (np.isfinite(history) & (history >= 0)).all():
            raise ValueError("history must contain only finite, non-negative job counts")
        first_origin = int(np.searchsorted(forecasts.origins_s, workload.start_s + 1e-6)) - 1
        if first_origin < 0:
            raise ValueError(
                f"origins_s must start at or before workload.start_s, {workload.start_s:g} s; "
                f"got {forecasts.origins_s[0]:g} s"
            )
        self._pool, self._interval_s, self._origins_s = pool, interval_s, forecasts.origins_s
        self._start_s, self._end_s = workload.start_s, workload.end_s
        history_s = min(max(_HISTORY_STEPS * workload.step_s, _MIN_HISTORY_S), _MAX_HISTORY_S)
        self._history_intervals = count_intervals(history_s, interval_s)
        history_steps = count_intervals(history_s + workload.start_s - self._origins_s[first_origin], workload.step_s)
        self._observations = bin_arrivals(workload, seed, history[-history_steps:], interval_s)
        self._signal_values = compute_signals(SIGNALS, self._observations.counts.sum(axis=1), interval_s)
        self._slots = reduce_forecasts(forecasts, workload.step_s, pool.boot_s)
        self._tiers, self._hold_intervals = build_tiers(pool), count_hold_intervals(pool, interval_s)
        self._sizings = self._fit_sizings(QueueModel.from_pool(pool, p99_latency_s), first_origin)

    def plan(self, margin: float = 1.0) -> ScalingPlan:
        """Compute the commands and the last rule.

        Args:
            margin: The multiplier of the fitted spare capacity.

        Returns:
            The plan.

        Raises:
            ValueError: If `margin` is negative or not finite.
        """
        if not 0 <= margin < math.inf:
            raise ValueError(f"margin must be finite and non-negative; got {margin}")
        rules = self.build_rules(margin)
        rule = rules[-1]
        slot_starts_s = rule.start_s + np.arange(len(rule.offsets_per_s)) * rule.slot_s
        median_servers, upper_servers = (
            rule.compute_desired(np.repeat(rates_per_s[-1][:, None], len(SIGNALS), axis=1), slot_starts_s)
            for rates_per_s in (self._slots.median_per_s, self._slots.upper_per_s)
        )
        return ScalingPlan(
            self._compute_commands(rules), rule, median_servers, np.maximum(upper_servers, median_servers)
        )

    def build_rules(self, margin: float = 1.0) -> list[ScalingRule]:
        """Return the rule of each replanning for `margin`, from the one that applies at the warm-up's start."""
        return [self._build_rule(origin, sizing, margin) for origin, sizing in self._sizings.items()]

    def _fit_sizings(self, model: QueueModel, first_origin: int) -> dict[int, Sizing]:
        times_s = self._observations.times_s
        origins = np.searchsorted(self._origins_s, times_s, side="right") - 1
        slots = ((times_s - self._origins_s[origins]) // self._slots.slot_s).astype(np.int64)
        changes_per_s = self._slots.change_per_s
        changes_per_s = np.where(origins < 0, 0, changes_per_s[origins, slots.clip(0, changes_per_s.shape[1] - 1)])
        sizings: dict[int, Sizing] = {}
        fitted_s = -math.inf
        for origin in range(first_origin, len(self._origins_s)):
            if self._origins_s[origin] < fitted_s + _MIN_REFIT_INTERVAL_S:
                sizings[origin] = sizings[origin - 1]
                continue
            fitted_s = self._origins_s[origin]
            stop = self._observations.find_index(fitted_s)
            past = slice(max(stop - self._history_intervals, 0), stop)
            counts, signal_values = self._observations.counts[past], self._signal_values[past]
            sizings[origin] = fit_sizing(
                self._pool, model, counts, signal_values, changes_per_s[past], self._interval_s
            )
        return sizings

    def _build_rule(self, origin: int, sizing: Sizing, margin: float) -> ScalingRule:
        start_s = float(self._origins_s[origin])
        # A tangent overestimates the headroom more at rates above its tangent point than below, so take the highest.
        observed_per_s = self._signal_values[self._observations.find_index(start_s)] @ sizing.predictor.weights
        rate_per_s = max(observed_per_s, self._slots.median_per_s[origin].mean(), self._tiers[0].server_per_s / 2)
        weights, offsets_per_s = sizing.linearize_terms(rate_per_s, self._slots.change_per_s[origin], margin)
        return ScalingRule(
            signals=SIGNALS,
            weights=weights,
            offsets_per_s=offsets_per_s,
            start_s=start_s,
            slot_s=self._slots.slot_s,
            tiers=self._tiers,
            min_servers=self._pool.min_servers,
            max_servers=len(self._pool.servers),
            interval_s=self._interval_s,
            hold_s=self._hold_intervals * self._interval_s,
        )

    def _compute_commands(self, rules: list[ScalingRule]) -> Commands:
        first = self._observations.find_index(self._start_s)
        stop = max(self._observations.find_index(self._end_s - 1e-6) + 1, first + 1)
        times_s, signal_values = self._observations.times_s[first:stop], self._signal_values[first:stop]
        splits = np.searchsorted(times_s, [rule.start_s for rule in rules[1:]])
        desired = np.concatenate(
            [
                rule.compute_desired(values, rule_times_s)
                for rule, values, rule_times_s in zip(
                    rules, np.split(signal_values, splits), np.split(times_s, splits), strict=True
                )
            ]
        )
        servers = compute_trailing_max(desired, self._hold_intervals)
        is_change = np.diff(servers, prepend=0) != 0
        return Commands(np.r_[self._start_s, times_s[1:]][is_change], servers[is_change])
