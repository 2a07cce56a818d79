"""The marginal cost of energy as it was known at each time, which decides how long flexible work is deferred."""

from dataclasses import dataclass, replace

import numpy as np

from joulery_values.arguments import convert_arguments, convert_fields
from joulery_values.display import format_record
from joulery_values.units import DAY_S
from simcore.arrays import Floats
from simcore.steps import StepPower

MAX_DELAY_S = 7 * DAY_S


@dataclass(frozen=True)
class CostSignal:
    """A series of forecasts. Row i is known from `issued_s[i]`, and its column k starts at `issued_s[i] + k * step_s`.

    Attributes:
        issued_s: The issue time of each row, increasing.
        step_s: The length of a column.
        cost: The marginal cost of a kWh of IT energy: price + carbon_price x carbon intensity.
        soft_limit_w: The workload's IT power above which it would raise the billed peak, in the shape of `cost`. None
            means no limit.
        excess_cost: What a kWh above `soft_limit_w` costs in addition.
    """

    issued_s: Floats
    step_s: float
    cost: Floats
    soft_limit_w: Floats | None = None
    excess_cost: float = 0.0

    __repr__ = format_record

    def __post_init__(self) -> None:
        convert_fields(self)

    @convert_arguments
    def shift_origin(self, start_s: float) -> CostSignal:
        """Return this signal with `start_s` as its time 0."""
        return replace(self, issued_s=self.issued_s - start_s)

    def subtract_base_power(self, base_w: float) -> CostSignal:
        """Return this signal with a soft limit on the power above `base_w`."""
        return self if self.soft_limit_w is None else replace(self, soft_limit_w=self.soft_limit_w - base_w)


@convert_arguments
def forecast_costs(cost: StepPower, issued_s: Floats, known_until_s: Floats, step_s: float, step_count: int) -> Floats:
    """Return `CostSignal.cost` for one series. A step that is not known yet repeats the latest known day.

    Args:
        cost: The true series, per kWh.
        issued_s: The issue time of each row.
        known_until_s: For each row, the time up to which `cost` is published or measured.
        step_s: The length of a column, over which `cost` is averaged.
        step_count: The number of columns.
    """
    start_s, known_until_s = issued_s[:, None] + step_s * np.arange(step_count), known_until_s[:, None]
    start_s -= DAY_S * np.ceil((start_s + step_s - known_until_s) / DAY_S).clip(0)
    is_known = start_s >= 0
    start_s = start_s.clip(0)
    mean = (cost.integrate_energy_j(start_s + step_s) - cost.integrate_energy_j(start_s)) / step_s
    return np.where(is_known, mean, cost.sample_watts(known_until_s - 1e-3))
