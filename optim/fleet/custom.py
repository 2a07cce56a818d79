"""The interface for user scaling policies: a function that returns a server count at every control instant."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from joulery_values.display import format_record
from joulery_values.units import DAY_S
from optim.fleet.forecasts import Forecasts
from optim.fleet.observations import bin_arrivals
from optim.result import PolicyError
from simcore.arrays import Floats
from simcore.arrivals import Workload
from simcore.fleet.control import Observation
from simcore.fleet.pool import Pool

_INTERVAL_S = 15.0  # that of the built-in policies
_MAX_HISTORY_S = 4 * DAY_S
_TOLERANCE_S = 1e-6


@dataclass(frozen=True)
class PoolView:
    """What a scaling policy knows of one service's pool at a control instant. The arrays are read-only.

    Attributes:
        service: The service's name.
        now_s: The time in seconds from the start of the validation window. It is negative during the warm-up.
        interval_s: The time between two calls, in seconds.
        commanded_servers: The current server count, including the servers that are booting.
        ready_servers: The commanded servers that have booted.
        utilization: Their mean busy fraction in the last interval, from 0 to 1.
        rates_per_s: The jobs per second that arrived in each past interval, the latest last. It starts up to four days
            before the warm-up.
        forecast_per_s: The latest forecast in jobs per second, with a row for each step from the current one, and the
            columns P10, P50 and P90. It gets shorter until it is renewed, and has at least one row.
        forecast_step_s: The duration of one row of `forecast_per_s`, in seconds.
        capacity_per_s: By server count from 0, the jobs per second that they complete at full utilization.
        min_servers: The lower bound that is applied to the returned count.
        max_servers: The upper bound, which is the size of the pool.
        boot_s: The time from a command until the server is ready, in seconds.
        random: A seeded random number generator.
        state: A dictionary for the policy's own use, empty at the start of each simulation.
    """

    service: str
    now_s: float
    interval_s: float
    commanded_servers: int
    ready_servers: int
    utilization: float
    rates_per_s: Floats
    forecast_per_s: Floats
    forecast_step_s: float
    capacity_per_s: Floats
    min_servers: int
    max_servers: int
    boot_s: float
    random: random.Random
    state: dict[Any, Any]

    __repr__ = format_record


type ScalingPolicy = Callable[[PoolView], int]
"""A function that returns the number of servers to command."""


class UserScaler:
    """A `ScalingPolicy` as a closed-loop `Controller`. It has state, so each simulation needs a new one.

    Args:
        policy: The user's function.
        service: The service's name.
        pool: The servers and their job.
        workload: The arrivals of one service, as passed to `simulate_pool`.
        seed: The seed, as passed to `simulate_pool`.
        history: The number of jobs in each step before `workload.start_s`. May be empty.
        forecasts: The forecasts. The first origin must be at or before `workload.start_s`.
        initial_servers: The number of ready servers at the start.
    """

    interval_s = _INTERVAL_S

    def __init__(
        self,
        policy: ScalingPolicy,
        service: str,
        pool: Pool,
        workload: Workload,
        seed: int,
        history: Floats,
        forecasts: Forecasts,
        initial_servers: int,
    ) -> None:
        self.initial_servers = initial_servers
        self._policy, self._service, self._pool, self._boot_s = policy, service, pool, pool.boot_s
        self._forecasts, self._step_s = forecasts, workload.step_s
        recent_history = history[-math.ceil(_MAX_HISTORY_S / workload.step_s) :]
        self._observations = bin_arrivals(workload, seed, recent_history, self.interval_s)
        # This is filled as time advances, so that the base of a slice holds no future rate either.
        self._rates_per_s, self._observed_count = np.zeros(len(self._observations.counts)), 0
        self._capacity_per_s = _set_read_only(pool.capacity_per_s(np.arange(len(pool.servers) + 1)))
        self._random = random.Random(seed)
        self._state: dict[Any, Any] = {}

    def decide(self, now_s: float, observation: Observation) -> int:
        """Return the policy's server count at `now_s`. Raise `PolicyError` unless it is a non-negative integer."""
        view = PoolView(
            service=self._service,
            now_s=now_s,
            interval_s=self.interval_s,
            commanded_servers=observation.commanded_servers,
            ready_servers=observation.ready_servers,
            utilization=observation.utilization,
            rates_per_s=self._observe_rates(now_s),
            forecast_per_s=self._select_forecast(now_s),
            forecast_step_s=self._step_s,
            capacity_per_s=self._capacity_per_s,
            min_servers=self._pool.min_servers,
            max_servers=len(self._pool.servers),
            boot_s=self._boot_s,
            random=self._random,
            state=self._state,
        )
        count: Any = self._policy(view)
        if isinstance(count, bool) or not isinstance(count, Real) or count < 0 or not float(count).is_integer():
            raise PolicyError(
                f"the policy returned {count!r} for {self._service} at {now_s:,.0f} s. Return the server count as a "
                "non-negative integer"
            )
        return int(float(count))

    def _observe_rates(self, now_s: float) -> Floats:
        new_intervals = slice(self._observed_count, self._observations.find_index(now_s))
        self._rates_per_s[new_intervals] = self._observations.counts[new_intervals].sum(axis=1) / self.interval_s
        self._observed_count = new_intervals.stop
        return _set_read_only(self._rates_per_s[: self._observed_count])

    def _select_forecast(self, now_s: float) -> Floats:
        origins_s, quantiles = self._forecasts.origins_s, self._forecasts.quantiles
        origin = int(np.searchsorted(origins_s, now_s + _TOLERANCE_S)) - 1
        step = min(int((now_s + _TOLERANCE_S - origins_s[origin]) / self._step_s), quantiles.shape[1] - 1)
        return _set_read_only(quantiles[origin, step:] / self._step_s)


def _set_read_only(values: Floats) -> Floats:
    values.flags.writeable = False
    return values
