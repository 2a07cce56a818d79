"""Finds the sizing with the fewest servers that would have met the objective on past arrivals, in a fluid model."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from optim.fleet.predictor import SIGNALS, Predictor, fit_predictor
from optim.fleet.queueing import FluidQueue, QueueModel
from optim.fleet.rule import build_tiers, compute_trailing_max, compute_trailing_mean, count_intervals, count_servers
from optim.fleet.sizing import SURGE_WINDOWS_S, Sizing, select_signal
from simcore.arrays import Floats, Ints
from simcore.fleet.pool import Pool

_MIN_HOLD_S, _MAX_HOLD_S = 60.0, 3600.0  # the HPA rejects a longer stabilization window
# The past must meet the objective under two exponential weightings. Late jobs come in rare episodes, so a window can
# have several times the long-run fraction.
_HALF_LIVES_S = np.array([86_400.0, 5000.0])
_BUDGET_FRACTIONS = np.array([0.3, 1.0])
# Lower bounds of the spare fraction, in units of the predictor's error, without and with a constant floor.
_MIN_DEVIATIONS, _MIN_DEVIATIONS_WITH_FLOOR = 2.3, 3.0
_CONSTANT_FLOOR_FACTOR = 1.15  # a burst slightly above the floor makes all of its jobs late
_SHORT_HISTORY_S = 300.0  # fitted spare capacity grows by this duration divided by that of the history
_MAX_SURGE_GAIN = 3.0
_SURGE_NOISE_MULTIPLE = 1.5  # the least spare capacity, as a multiple of the surge term's median deviation
_MAX_SPARE_FRACTION = 100.0
_MAX_UTILIZATION = 0.95
_BISECTION_RATIO = 1.02


def count_hold_intervals(pool: Pool, interval_s: float) -> int:
    """Return the stabilization window in control intervals. It is one boot time, which is what a restart costs."""
    return max(min(count_intervals(max(pool.boot_s, _MIN_HOLD_S), interval_s), int(_MAX_HOLD_S / interval_s)), 1)


def fit_sizing(
    pool: Pool, model: QueueModel, counts: Floats, signal_values: Floats, changes_per_s: Floats, interval_s: float
) -> Sizing:
    """Fit the predictor and the spare capacity. If the history is too short, every server stays on.

    Args:
        pool: The servers.
        model: Their queue and its objective.
        counts: The past arrivals, with shape (control intervals, bins per interval).
        signal_values: The values of `SIGNALS` at the start of each interval.
        changes_per_s: The forecast's change over the boot time, at the start of each interval.
        interval_s: The control interval in seconds.

    Returns:
        The sizing.
    """
    lead_s = pool.boot_s + interval_s
    mean_intervals = count_intervals(model.service_s, interval_s)
    lead_intervals = count_intervals(lead_s, interval_s) + 1 + mean_intervals // 2
    if len(counts) < 2 * (lead_intervals + len(SIGNALS)):
        predictor = Predictor(select_signal(SIGNALS[0].window_s), 0.0, 0.0)
        return Sizing(model, predictor, lead_s, floor_per_s=pool.capacity_per_s(len(pool.servers)))
    ages_s = np.arange(len(counts))[::-1] * interval_s
    recencies = 0.5 ** (ages_s / _HALF_LIVES_S[:, None])
    short_per_s, long_per_s = (signal_values @ select_signal(window_s) for window_s in SURGE_WINDOWS_S)
    scales_per_s = np.maximum(short_per_s, long_per_s) + 1 / model.service_s
    sample_weights = recencies[0] * (long_per_s + 1 / model.service_s)
    predictor = fit_predictor(
        signal_values, changes_per_s, scales_per_s, sample_weights, lead_intervals, mean_intervals
    )
    predicted_per_s = predictor.predict_rates(signal_values, changes_per_s)
    backtest = _Backtest(pool, model, counts, signal_values, predicted_per_s, recencies, interval_s)

    # A relative shortfall x that lasts for lead_s causes a wait of x * lead_s, which a loose objective tolerates.
    tolerated_error = min(model.max_wait_s / lead_s, predictor.relative_error)
    min_spare_fraction = _MIN_DEVIATIONS * predictor.relative_error - tolerated_error
    spare_fraction = min_spare_fraction + np.average(backtest.headroom_per_s / scales_per_s, weights=sample_weights)
    deviations = np.abs(short_per_s - long_per_s) / scales_per_s
    noise = np.quantile(deviations, 0.5, weights=sample_weights, method="inverted_cdf")
    surge_gain = float(np.clip(spare_fraction / (_SURGE_NOISE_MULTIPLE * noise + 1e-9) - 1, 0, _MAX_SURGE_GAIN))
    return _select_sizing(backtest, Sizing(model, predictor, lead_s, min_spare_fraction, surge_gain))


class _Backtest:
    """Replays the past under a sizing."""

    def __init__(
        self,
        pool: Pool,
        model: QueueModel,
        counts: Floats,
        signal_values: Floats,
        predicted_per_s: Floats,
        recencies: Floats,
        interval_s: float,
    ) -> None:
        self.duration_s = len(counts) * interval_s
        self.capacities_per_s = pool.capacity_per_s(np.arange(len(pool.servers) + 1))
        self.headroom_per_s = model.compute_headroom_per_s(predicted_per_s)
        self._signal_values, self._predicted_per_s = signal_values, predicted_per_s
        self._tiers, self._min_servers = build_tiers(pool), pool.min_servers
        self._boot_intervals = count_intervals(pool.boot_s, interval_s)
        self._hold_intervals = count_hold_intervals(pool, interval_s)
        # A past overload of the whole pool would leave a backlog that dominates the fit, and no sizing can prevent it.
        max_jobs = _MAX_UTILIZATION * self.capacities_per_s[-1] * interval_s
        mean_jobs = compute_trailing_mean(counts.sum(axis=1), count_intervals(model.service_s, interval_s))
        counts = counts * (max_jobs / np.maximum(mean_jobs, max_jobs))[:, None]
        self._queue = FluidQueue(model, counts, interval_s)
        # The replay starts with every server on, so its first intervals say nothing about the sizing.
        unscored_count = min(self._hold_intervals + self._boot_intervals, len(counts) // 2)
        self._recencies = recencies * (np.arange(len(counts)) >= unscored_count)
        unavoidable_jobs = self._queue.count_late_jobs(np.full(len(counts), self.capacities_per_s[-1]))
        budgets = _BUDGET_FRACTIONS * model.late_budget * (self._recencies @ counts.sum(axis=1))
        self._late_limits = self._recencies @ unavoidable_jobs + budgets + 1e-9
        self._costs: dict[bytes, float] = {}

    def compute_commands(self, sizing: Sizing) -> Ints:
        required_per_s = sizing.compute_required_per_s(self._signal_values, self._predicted_per_s, self.headroom_per_s)
        required_per_s[0] = self.capacities_per_s[-1]
        return compute_trailing_max(count_servers(required_per_s, self._tiers, self._min_servers), self._hold_intervals)

    def compute_cost(self, sizing: Sizing) -> float:
        """Return the weighted server time, or infinity if `sizing` misses the objective."""
        commands = self.compute_commands(sizing)
        if (key := commands.tobytes()) not in self._costs:  # many sizings give the same commands
            self._costs[key] = self._replay_commands(commands)
        return self._costs[key]

    def _replay_commands(self, commands: Ints) -> float:
        ready_servers = -compute_trailing_max(-commands, self._boot_intervals + 1)
        late_jobs = self._queue.count_late_jobs(self.capacities_per_s[ready_servers])
        is_feasible = (self._recencies @ late_jobs <= self._late_limits).all()
        return float(self._recencies[0] @ commands) if is_feasible else math.inf

    def bisect_parameter(self, build_sizing: Callable[[float], Sizing], low: float, high: float) -> tuple[float, float]:
        """Return the least feasible parameter from `low` to `high`, and its cost (infinite if there is none)."""
        if (cost := self.compute_cost(build_sizing(low))) < math.inf:
            return low, cost
        cost = self.compute_cost(build_sizing(high))
        while cost < math.inf and high > _BISECTION_RATIO * low:
            middle = math.sqrt(low * high)
            if (middle_cost := self.compute_cost(build_sizing(middle))) < math.inf:
                high, cost = middle, middle_cost
            else:
                low = middle
        return high, cost


def _select_sizing(backtest: _Backtest, base: Sizing) -> Sizing:
    """Return the cheapest feasible variant of `base`: with no floor, a trailing floor or a constant floor."""
    safety_factor = 1 + _SHORT_HISTORY_S / backtest.duration_s

    def fit_spare_fraction(sizing: Sizing) -> tuple[float, Sizing]:
        fraction, cost = backtest.bisect_parameter(
            lambda value: replace(sizing, spare_fraction=value), base.spare_fraction, _MAX_SPARE_FRACTION
        )
        return cost, replace(sizing, spare_fraction=safety_factor * fraction)

    candidates = [fit_spare_fraction(base), fit_spare_fraction(replace(base, floor_weight=1.0))]
    floored = replace(base, spare_fraction=_MIN_DEVIATIONS_WITH_FLOOR * base.predictor.relative_error)
    cost, sizing = min(candidates, key=lambda candidate: candidate[0])
    if sizing.spare_fraction < 2 * floored.spare_fraction and cost < math.inf:
        return sizing
    # This bisection always succeeds, because the late jobs with every server on do not count against the budget.
    floor_per_s, floor_cost = backtest.bisect_parameter(
        lambda value: replace(floored, floor_per_s=value), backtest.capacities_per_s[1], backtest.capacities_per_s[-1]
    )
    if cost < _CONSTANT_FLOOR_FACTOR * floor_cost:
        return sizing
    return replace(floored, floor_per_s=float(_CONSTANT_FLOOR_FACTOR * safety_factor * floor_per_s))
