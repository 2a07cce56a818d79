"""Converts between the simulated power of the nodes and the upper bound of the meter's reading."""

from dataclasses import dataclass, replace

import numpy as np

from simcore.arrays import Floats
from simcore.batch.simulation import Outcome
from simcore.steps import StepPower

_ROUNDING_MARGIN = 1e-12  # relative; keeps the bound of a converted limit at or below the original limit


@dataclass(frozen=True)
class MeterBound:
    """The meter's mean is `base_w` + the nodes' power, and its bound is `scale` * mean + `margin_w`.

    The default is the identity, for a machine without a calibration.
    """

    base_w: float = 0.0
    scale: float = 1.0
    margin_w: float = 0.0

    def compute_upper_w[Watts: (float, Floats)](self, nodes_w: Watts) -> Watts:
        """Return the bound at the meter when the nodes draw `nodes_w`."""
        return self.scale * (nodes_w + self.base_w) + self.margin_w

    def compute_upper_power(self, nodes_power: StepPower) -> StepPower:
        """Return the bound at the meter when the nodes draw `nodes_power`."""
        return StepPower(nodes_power.times_s, self.compute_upper_w(nodes_power.watts))

    def compute_outcome_bound(self, outcome: Outcome) -> StepPower:
        """Return the bound of an outcome from `add_base_power`. It ends with 0 W."""
        power = outcome.power
        return StepPower(power.times_s, self.scale * power.watts + self.margin_w).truncate_at(outcome.makespan_s)

    def convert_limit(self, limit: StepPower, floor_w: float) -> StepPower:
        """Return the nodes' limit under which the bound stays within `limit`, but at least their `floor_w`."""
        if self == MeterBound():
            return limit
        mean_w = (limit.watts * (1 - _ROUNDING_MARGIN) - self.margin_w) / self.scale
        return StepPower(limit.times_s, np.maximum(mean_w - self.base_w, floor_w))

    def add_base_power(self, outcome: Outcome) -> Outcome:
        """Return `outcome` with `base_w` added to its power until its makespan."""
        power = StepPower(outcome.power.times_s, outcome.power.watts + self.base_w)
        return replace(outcome, power=power.truncate_at(outcome.makespan_s)) if self.base_w else outcome
