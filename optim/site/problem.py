"""One horizon of a site's energy management, and its solution."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from joulery_values.arguments import convert_fields
from joulery_values.display import format_record
from simcore.arrays import Bools, Floats
from simcore.facility import NO_BATTERY, Battery

type PerStep = Any  # a scalar or one value for each step; `Problem` converts it to an array

_SIGNED_FIELDS = ("price_per_j", "export_price_per_j", "carbon_kg_per_j", "cap_w", "peak_margin_w", "month_index")
_NON_NEGATIVE_FIELDS = ("load_w", "solar_w", "upper_load_w", "lower_solar_w", "demand_charge_per_w", "reserve_j")


def _broadcast_values(name: str, values: PerStep, count: int, lower: float = 0.0, allows_inf: bool = False) -> Floats:
    array = np.empty(count)
    try:
        array[:] = values
    except ValueError:
        raise ValueError(f"{name} must be a scalar or have {count} values, but has shape {np.shape(values)}") from None
    if count and not (array.min() >= lower and (allows_inf or array.max() < math.inf)):
        raise ValueError(f"{name} must be finite and at least {lower:g}; got {array.min():g} to {array.max():g}")
    return array


@dataclass(frozen=True)
class FlexibleLoad:
    """A workload whose energy may be deferred. All of it is due by the end of the horizon.

    Attributes:
        arrival_j: The energy above `min_w` that arrives, at a constant rate, in each step.
        max_delay_s: The time within which arriving energy is due, in seconds or as a duration.
        min_w: The power that is always drawn, in each step.
        max_w: The highest power in each step, including `min_w`.
        backlog_j: Amounts of energy that arrived before the horizon.
        backlog_due_s: The deadline of each amount, from the start of the horizon.
    """

    arrival_j: PerStep
    max_delay_s: float
    min_w: PerStep = 0.0
    max_w: PerStep = math.inf
    backlog_j: Any = ()
    backlog_due_s: Any = ()

    __repr__ = format_record

    def __post_init__(self) -> None:
        convert_fields(self)


@dataclass(frozen=True)
class Problem:
    """Minimize energy cost + demand charge + carbon cost + wear - export revenue - terminal value.

    Three soft constraints take precedence over the cost, in this order: the cap, the deadlines of the flexible loads,
    and the reserve. Each is violated as little as those before it allow, so that every problem has a solution.

    Attributes:
        step_s: The length of each step, in seconds or as durations. A step's mean import counts as the mean of a
            billing window.
        load_w: The expected inflexible load.
        price_per_j: The price of imported energy.
        solar_w: The expected available generation.
        cap_w: The limit on the import, which must also hold at `upper_load_w` and `lower_solar_w`.
        upper_load_w: The upper forecast of the inflexible load. It is raised to `load_w`, which is also the default.
        lower_solar_w: The lower forecast of the generation. It is lowered to `solar_w`, which is also the default.
        carbon_kg_per_j: The emissions of imported energy.
        carbon_price_per_kg: The price of emissions.
        export_price_per_j: The revenue for exported energy.
        export_limit_w: The limit on the export.
        demand_charge_per_w: The price of a month's peak above `peak_so_far_w`. The value at its last step applies.
        month_index: The billing period of each step, non-decreasing.
        peak_so_far_w: The peak that is already billed: a scalar for the first month, or one value for each month.
        peak_margin_w: What is added to a step's import for the demand charge only.
        battery: The battery.
        stored_j: The stored energy at the start. The default is the battery's initial charge.
        reserve_j: The stored energy to keep at the end of each step.
        terminal_price_per_j: The value of the energy that is stored at the end of the horizon.
        flexible: The flexible loads.

    Raises:
        ValueError: If a field has the wrong length or a value out of range.
    """

    step_s: PerStep
    load_w: PerStep
    price_per_j: PerStep = 0.0
    solar_w: PerStep = 0.0
    cap_w: PerStep = math.inf
    upper_load_w: PerStep = None
    lower_solar_w: PerStep = None
    carbon_kg_per_j: PerStep = 0.0
    carbon_price_per_kg: float = 0.0
    export_price_per_j: PerStep = 0.0
    export_limit_w: float = 0.0
    demand_charge_per_w: PerStep = 0.0
    month_index: PerStep = 0
    peak_so_far_w: Any = 0.0
    peak_margin_w: PerStep = 0.0
    battery: Battery = NO_BATTERY
    stored_j: Any = None
    reserve_j: PerStep = 0.0
    terminal_price_per_j: float = 0.0
    flexible: tuple[FlexibleLoad, ...] = ()

    __repr__ = format_record

    def __post_init__(self) -> None:
        convert_fields(self)
        fields, count, battery = vars(self), np.size(self.step_s), self.battery
        if not count:
            raise ValueError("step_s must have at least one step")
        fields["step_s"] = _broadcast_values("step_s", self.step_s, count, lower=1e-6)
        defaults = {"upper_load_w": self.load_w, "lower_solar_w": self.solar_w, "stored_j": battery.initial_j}
        fields.update({name: default for name, default in defaults.items() if fields[name] is None})
        for name in _SIGNED_FIELDS:
            fields[name] = _broadcast_values(name, fields[name], count, lower=-1e15, allows_inf=name == "cap_w")
        for name in _NON_NEGATIVE_FIELDS:  # the lower limit admits rounding errors
            fields[name] = np.maximum(_broadcast_values(name, fields[name], count, lower=-1e-3), 0.0)
        fields["upper_load_w"] = np.maximum(self.upper_load_w, self.load_w)
        fields["lower_solar_w"] = np.minimum(self.lower_solar_w, self.solar_w)
        if (self.month_index[1:] < self.month_index[:-1]).any():
            raise ValueError("month_index must not decrease")
        month_count = int(self.ends_month.sum())
        peaks_w = self.peak_so_far_w if np.ndim(self.peak_so_far_w) else [self.peak_so_far_w] + [0] * (month_count - 1)
        fields["peak_so_far_w"] = _broadcast_values("peak_so_far_w", peaks_w, month_count)
        if not (self.export_limit_w >= 0 and math.isfinite(self.carbon_price_per_kg + self.terminal_price_per_j)):
            raise ValueError("export_limit_w must be non-negative, and carbon and terminal prices must be finite")
        if not battery.min_j * (1 - 1e-9) <= self.stored_j <= battery.capacity_j * (1 + 1e-9):
            raise ValueError(f"stored_j is {self.stored_j:g}, outside {battery.min_j:g} to {battery.capacity_j:g} J")
        fields["flexible"] = tuple(_normalize_load(load, count) for load in self.flexible)

    @cached_property
    def ends_month(self) -> Bools:
        """Whether each step is the last of its month in the horizon."""
        return np.append(self.month_index[1:] != self.month_index[:-1], True)

    @cached_property
    def min_budget_w(self) -> Floats:
        """The power that each flexible load always draws, by load and step."""
        return np.reshape([load.min_w for load in self.flexible], (-1, len(self.step_s)))

    @cached_property
    def max_budget_w(self) -> Floats:
        """The highest power of each flexible load, by load and step."""
        return np.reshape([load.max_w for load in self.flexible], (-1, len(self.step_s)))

    @cached_property
    def arrived_j(self) -> Floats:
        """The cumulative energy that has arrived by the end of each step, by load and step."""
        rows = [load.backlog_j.sum() + load.arrival_j.cumsum() for load in self.flexible]
        return np.reshape(rows, (-1, len(self.step_s)))

    @cached_property
    def due_j(self) -> Floats:
        """The cumulative energy that is due by the end of each step, by load and step."""
        due_j, ends_s = self.arrived_j.copy(), self.step_s.cumsum()
        for row, load in zip(due_j, self.flexible, strict=True):
            arrivals_j = np.interp(
                ends_s - load.max_delay_s, np.append(0, ends_s), np.append(0, load.arrival_j.cumsum())
            )
            due_steps = np.minimum(np.searchsorted(ends_s, load.backlog_due_s), len(ends_s) - 1)
            row[:-1] = (arrivals_j + np.bincount(due_steps, load.backlog_j, len(ends_s)).cumsum())[:-1]
        return due_j


def _normalize_load(load: FlexibleLoad, step_count: int) -> FlexibleLoad:
    min_w = _broadcast_values("min_w", load.min_w, step_count)
    max_w = _broadcast_values("max_w", load.max_w, step_count, allows_inf=True)
    if (max_w < min_w).any() or not load.max_delay_s >= 0:
        raise ValueError("a flexible load must have max_w >= min_w and max_delay_s >= 0")
    backlog_j = _broadcast_values("backlog_j", load.backlog_j, np.size(load.backlog_j))
    due_s = _broadcast_values("backlog_due_s", load.backlog_due_s, len(backlog_j), lower=-math.inf, allows_inf=True)
    arrival_j = _broadcast_values("arrival_j", load.arrival_j, step_count)
    return FlexibleLoad(arrival_j, load.max_delay_s, min_w, max_w, backlog_j, due_s)


@dataclass(frozen=True)
class Solution:
    """A plan. Each array has one value for each step, or one row of them for each flexible load.

    Attributes:
        battery_w: The battery's power, positive when charging.
        solar_w: The generation that is used or exported.
        solar_limit_w: `solar_w` where the plan curtails, and infinity elsewhere.
        grid_w: The meter's expected power, negative when exporting.
        stored_j: The stored energy at the end of the step.
        budget_w: The power of each flexible load, including its `min_w`.
        peak_w: The planned peak of the step's month, including `peak_so_far_w`.
        excess_w: The import above the cap, at the upper load and the lower generation.
        late_j: The energy of each flexible load that is overdue at the end of the step.
        shortfall_j: The stored energy that is missing from the reserve.
        marginal_price_per_j: The cost of one more joule of load in the step.
    """

    battery_w: Floats
    solar_w: Floats
    solar_limit_w: Floats
    grid_w: Floats
    stored_j: Floats
    budget_w: Floats
    peak_w: Floats
    excess_w: Floats
    late_j: Floats
    shortfall_j: Floats
    marginal_price_per_j: Floats

    __repr__ = format_record

    @property
    def holds_cap(self) -> bool:
        """Whether the cap holds in every step."""
        return not self.excess_w.any()
