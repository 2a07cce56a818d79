"""Demand on a regular time grid: what a trace is read into, and what forecasts and simulations start from."""

import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from flows.formatting import format_count
from flows.ingest.tables.times import TimeBase
from forecast import Series
from simcore.arrays import Floats
from simcore.arrivals import Workload, whole_jobs

_WARM_UP_S = 60.0


@dataclass(frozen=True)
class Demand:
    """Request counts on a regular time grid.

    Attributes:
        values: The count in each step, by series, all of equal length. NaN means unknown, not zero.
        start_s: The start of the first step, in the time base `clock`.
        requests_s: Sorted arrival times relative to `start_s`, by series, if the rows were individual requests.
        is_gauge: Whether `values` are the signed means of a gauge, such as watts or a price, and not counts.
        known: The covariates that are known in advance, by name, for each step and for the horizon after the last.
        observed: The covariates that are known only at the end of their step, by name.
    """

    values: dict[str, Floats]
    start_s: float
    step_s: float
    clock: TimeBase
    notes: list[str]
    requests_s: dict[str, Floats] = field(default_factory=dict)
    is_gauge: bool = False
    known: dict[str, Floats] = field(default_factory=dict)
    observed: dict[str, Floats] = field(default_factory=dict)

    @property
    def step_count(self) -> int:
        """The number of steps."""
        return len(next(iter(self.values.values())))

    def build_series(self, scale: float = 1.0) -> list[Series]:
        """Return the series for forecasting, with values multiplied by `scale`."""
        local_s = self.start_s + (self.clock.offset_s or 0) if self.clock.is_dated else None
        return [
            Series(name, values * scale, self.step_s, local_s, self.known, self.observed)
            for name, values in self.values.items()
        ]

    @cached_property
    def filled(self) -> Floats:
        """The counts as series x steps, with gaps forward-filled, because a simulation needs every step."""
        return pd.DataFrame(self.values).ffill().fillna(0).to_numpy().T

    def build_workload(self, start: int, scale: float = 1.0, warm_up_s: float = 0.0) -> Workload:
        """Return the arrivals from step `start` on, multiplied by `scale`.

        A warm-up of at least `warm_up_s` precedes them, so that no policy is scored on a cold start.
        """
        first = max(start - math.ceil(max(warm_up_s, _WARM_UP_S) / self.step_s), 0)
        recorded_s = (self.requests_s.get(name) if scale == 1 else None for name in self.values)
        times_s = [
            None if arrivals_s is None else arrivals_s[arrivals_s // self.step_s >= first] - start * self.step_s
            for arrivals_s in recorded_s
        ]
        return Workload(whole_jobs(self.filled[:, first:] * scale), self.step_s, start - first, times_s)

    def build_replay_notes(self, start: int) -> list[str]:
        """Return a note on the gaps from step `start` on, if there are any."""
        gap_count = sum(int(np.isnan(values[start:]).sum()) for values in self.values.values())
        return (
            [f"In the replay, {format_count(gap_count, 'step')} of unknown demand repeat the step before."]
            if gap_count
            else []
        )

    def format_step_times(self, steps: NDArray | pd.Series | int) -> NDArray:
        """Format the start times of `steps` for output tables."""
        return self.clock.format_times(self.start_s + np.asarray(steps) * self.step_s)
