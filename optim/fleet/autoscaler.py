"""The reactive baseline: the Kubernetes Horizontal Pod Autoscaler (HPA) on CPU utilization, with one pod per server.

Metrics are the mean of the last control interval and have no collection delay, which favours this baseline.
"""

import math
from collections import deque

import numpy as np
from pydantic import Field

from joulery_values.arguments import convert_arguments
from simcore.arrivals import Workload
from simcore.fleet.control import Observation
from simcore.fleet.outcome import PoolOutcome
from simcore.fleet.pool import Pool
from simcore.fleet.simulation import simulate_pool
from simcore.frozen import Frozen

MAX_SCALE_DOWN_DELAY_S = 3600  # the HPA's limit for stabilizationWindowSeconds
# The default scale-up policies allow the greater of these two increases in each period.
_SCALE_UP_SERVERS = 4
_SCALE_UP_FACTOR = 2
_SCALE_UP_PERIOD_S = 15
_INITIAL_RATE_WINDOW_S = 60
_ROUNDING_TOLERANCE = 1e-9


class AutoscalerSettings(Frozen):
    """The settings of an HPA. The defaults are those of Kubernetes, which has no default target.

    Attributes:
        target_utilization: The target of the ready servers' mean CPU utilization.
        scale_down_delay_s: The scale-down stabilization window, over which the highest recommendation applies.
        interval_s: The sync period.
        tolerance: The relative deviation from the target within which the count does not change.
    """

    target_utilization: float = Field(default=0.7, ge=0.01, le=1)
    scale_down_delay_s: float = Field(default=300.0, ge=0, le=MAX_SCALE_DOWN_DELAY_S)
    interval_s: float = Field(default=15.0, ge=1, le=3600)
    tolerance: float = Field(default=0.1, ge=0, lt=1)


class Autoscaler:
    """The HPA as a closed-loop `Controller`. It has state, so each simulation needs a new one.

    Args:
        settings: The HPA's settings.
        initial_servers: The number of ready servers at the start.
    """

    def __init__(self, settings: AutoscalerSettings, initial_servers: int) -> None:
        self.settings, self.initial_servers, self.interval_s = settings, initial_servers, settings.interval_s
        self._recommendations: deque[tuple[float, int]] = deque()  # decreasing counts: a sliding-window maximum
        self._previous_counts: deque[tuple[float, int]] = deque()  # the count before each decision

    def decide(self, now_s: float, observation: Observation) -> int:
        """Return the number of servers to command at `now_s`, before the pool's bounds apply."""
        current_count = observation.commanded_servers
        if not self._recommendations:
            self._recommendations.append((now_s, current_count))
        recommended_count = recommend_servers(self.settings, observation)
        stabilized_count = self._stabilize_recommendation(now_s, recommended_count)
        max_count = self._compute_scale_up_limit(now_s, current_count)
        if recommended_count > current_count:
            return max(min(recommended_count, max_count), current_count)
        return min(stabilized_count, current_count)

    def _stabilize_recommendation(self, now_s: float, count: int) -> int:
        history = self._recommendations
        while history and history[0][0] <= now_s - self.settings.scale_down_delay_s:
            history.popleft()
        while history and history[-1][1] <= count:
            history.pop()
        history.append((now_s, count))
        return history[0][1]

    def _compute_scale_up_limit(self, now_s: float, current_count: int) -> int:
        self._previous_counts.append((now_s, current_count))
        while self._previous_counts[0][0] <= now_s - _SCALE_UP_PERIOD_S:
            self._previous_counts.popleft()
        period_start_count = self._previous_counts[0][1]
        return max(period_start_count + _SCALE_UP_SERVERS, period_start_count * _SCALE_UP_FACTOR)


def recommend_servers(settings: AutoscalerSettings, observation: Observation) -> int:
    """Return the HPA's replica count for `observation`, before stabilization and rate limits.

    For a scale-up, servers that are not ready count as idle, which can cancel the scale-up but not reverse it.
    """
    current_count, ready_count, utilization = observation
    if not ready_count:
        return current_count
    ratio = utilization / settings.target_utilization
    count = math.ceil(ratio * ready_count - _ROUNDING_TOLERANCE)
    if ratio > 1:
        ratio = max(ratio * ready_count / current_count, 1.0)
    return current_count if abs(ratio - 1) <= settings.tolerance + _ROUNDING_TOLERANCE else count


@convert_arguments
def simulate_autoscaler(
    pool: Pool, workload: Workload, settings: AutoscalerSettings, seed: int, meter: bool = False, window_s: float = 0.0
) -> PoolOutcome:
    """Simulate `pool` under an HPA that starts at its equilibrium for the initial demand.

    Args:
        pool: The servers and the job.
        workload: The arrivals of one service, with its warm-up.
        settings: The HPA's settings.
        seed: The seed of the arrival times and run times.
        meter: Whether to record `PoolOutcome.power`.
        window_s: The interval in seconds over which the power will be averaged, or 0.

    Returns:
        The results from time 0.
    """
    autoscaler = Autoscaler(settings, count_initial_servers(pool, workload, settings))
    return simulate_pool(pool, workload, autoscaler, seed, meter, window_s)


def count_initial_servers(pool: Pool, workload: Workload, settings: AutoscalerSettings) -> int:
    """Return the server count at which the initial demand of `workload` gives the target utilization."""
    rate_per_s = workload.counts[0, : math.ceil(_INITIAL_RATE_WINDOW_S / workload.step_s)].mean() / workload.step_s
    capacities_per_s = pool.capacity_per_s(np.arange(len(pool.servers) + 1))
    return int(np.searchsorted(capacities_per_s, rate_per_s / settings.target_utilization))
