"""The scaling rule: a closed form over observed request rates, which PromQL and the HPA can evaluate."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from simcore.arrays import Floats, Ints
from simcore.fleet.pool import Pool

_ROUNDING_TOLERANCE = 1e-9


@dataclass(frozen=True)
class Signal:
    """The mean request rate over the trailing `window_s` seconds, in requests per second."""

    window_s: float
    peak_s: float = 0.0  # if positive, the signal is the maximum of that mean over this many trailing seconds


@dataclass(frozen=True)
class Tier:
    """Consecutive servers of equal capacity.

    Attributes:
        start_per_s: The total capacity of all earlier tiers, in requests per second.
        server_per_s: The capacity of one server, in requests per second.
        count: The number of servers.
    """

    start_per_s: float
    server_per_s: float
    count: int


@dataclass(frozen=True)
class ScalingRule:
    """A map from observed request rates to a server count.

    The required capacity is the maximum over terms of `weights @ signals + offsets_per_s[slot]`. The desired count is
    the smallest that has this capacity. The command is the maximum desired count in the trailing `hold_s`.

    Attributes:
        signals: The observed rates.
        weights: The coefficients, with shape (terms, signals).
        offsets_per_s: The intercepts in requests per second, with shape (slots, terms).
        start_s: The start time of the first slot.
        slot_s: The duration of a slot. The last slot also applies after `end_s`.
        tiers: The servers' capacities, in the order in which they are switched on.
        min_servers: The lower bound of the count.
        max_servers: The upper bound of the count.
        interval_s: The control interval.
        hold_s: The scale-down stabilization window, a multiple of `interval_s`.
    """

    signals: tuple[Signal, ...]
    weights: Floats
    offsets_per_s: Floats
    start_s: float
    slot_s: float
    tiers: tuple[Tier, ...]
    min_servers: int
    max_servers: int
    interval_s: float
    hold_s: float

    @property
    def end_s(self) -> float:
        """The end time of the last slot."""
        return self.start_s + len(self.offsets_per_s) * self.slot_s

    def compute_desired(self, signal_values: Floats, times_s: Floats) -> Ints:
        """Return the desired count at each of `times_s`, from `signal_values` of shape (times, signals)."""
        slots = np.floor((times_s - self.start_s) / self.slot_s + _ROUNDING_TOLERANCE).astype(np.int64)
        offsets_per_s = self.offsets_per_s[slots.clip(0, len(self.offsets_per_s) - 1)]
        required_per_s = (signal_values @ self.weights.T + offsets_per_s).max(axis=1)
        return count_servers(required_per_s, self.tiers, self.min_servers)


def build_tiers(pool: Pool) -> tuple[Tier, ...]:
    """Group the consecutive servers of `pool` that have equal capacity."""
    tiers, server_count = [], 0
    for _, servers in groupby(pool.servers, lambda server: server.cores * server.speed):
        count = len(list(servers))
        start_per_s, end_per_s = pool.capacity_per_s(np.array([server_count, server_count + count])).tolist()
        tiers.append(Tier(start_per_s, (end_per_s - start_per_s) / count, count))
        server_count += count
    return tuple(tiers)


def count_servers(required_per_s: Floats, tiers: Sequence[Tier], min_servers: int) -> Ints:
    """Return the smallest counts with a capacity of `required_per_s`, clipped to `min_servers` and the tiers' total."""
    servers = np.zeros(len(required_per_s))
    for tier in tiers:
        servers += ((required_per_s - tier.start_per_s) / tier.server_per_s).clip(0, tier.count)
    return np.maximum(np.ceil(servers - _ROUNDING_TOLERANCE), min_servers).astype(np.int64)


def count_intervals(duration_s: float, interval_s: float) -> int:
    """Return `duration_s / interval_s`, rounded up."""
    return math.ceil(duration_s / interval_s - _ROUNDING_TOLERANCE)


def compute_trailing_max[Values: (Floats, Ints)](values: Values, length: int) -> Values:
    """Return the maximum of each element and the `length - 1` elements before it."""
    from scipy.ndimage import maximum_filter1d  # slow to import, and a run from the cache does not need it

    length = max(length, 1)
    maxima: Values = maximum_filter1d(values, length, origin=(length - 1) // 2, mode="nearest")
    return maxima


def compute_trailing_mean(values: Floats, length: int) -> Floats:
    """Return the mean of each element and the `length - 1` elements before it, or of as many as exist."""
    totals = np.r_[0.0, np.cumsum(values)]
    stops = np.arange(1, len(totals))
    starts = np.maximum(stops - max(length, 1), 0)
    means: Floats = (totals[stops] - totals[starts]) / (stops - starts)
    return means


def compute_signals(signals: Sequence[Signal], counts_per_interval: Floats, interval_s: float) -> Floats:
    """Evaluate `signals` at each control instant.

    Args:
        signals: The signals.
        counts_per_interval: The number of requests in each control interval.
        interval_s: The control interval in seconds.

    Returns:
        Requests per second, with shape (intervals + 1, signals). Row n depends only on the first n intervals.
    """
    columns = []
    for signal in signals:
        mean_counts = compute_trailing_mean(counts_per_interval, count_intervals(signal.window_s, interval_s))
        rates_per_s = np.r_[0.0, mean_counts / interval_s]
        columns.append(compute_trailing_max(rates_per_s, count_intervals(signal.peak_s, interval_s)))
    return np.stack(columns, axis=1)
