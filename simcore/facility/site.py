"""The inputs and the output of a replay."""

import math
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from joulery_values.arguments import convert_arguments, convert_fields
from joulery_values.display import format_record
from simcore.arrays import Floats
from simcore.facility.tariff import ZERO, Tariff
from simcore.steps import StepPower, merge_equal_steps


@dataclass(frozen=True)
class Battery:
    """A battery with constant efficiency and no self-discharge.

    Attributes:
        capacity_j: The stored energy when full.
        power_w: The limit on charging and on discharging, at the AC side.
        efficiency: The round-trip efficiency. Each direction has its square root.
        min_charge: The fraction of the capacity that is never used.
        initial_charge: The fraction of the capacity that is stored at time 0.
        wear_price_per_j: The cost of each joule discharged, at the AC side.

    Raises:
        ValueError: If a value is out of range.
    """

    capacity_j: float
    power_w: float
    efficiency: float = 0.9
    min_charge: float = 0.0
    initial_charge: float = 0.5
    wear_price_per_j: float = 0.0

    def __post_init__(self) -> None:
        convert_fields(self)
        for name in ("capacity_j", "power_w", "wear_price_per_j"):
            if not 0 <= getattr(self, name) < math.inf:
                raise ValueError(f"{name} must be finite and non-negative, but is {getattr(self, name):g}")
        if not 0 < self.efficiency <= 1:
            raise ValueError(f"efficiency must be above 0 and at most 1, but is {self.efficiency:g}")
        if not 0 <= self.min_charge <= self.initial_charge <= 1:
            raise ValueError(
                f"0 <= min_charge <= initial_charge <= 1 must hold; got {self.min_charge:g} and {self.initial_charge:g}"
            )

    @property
    def min_j(self) -> float:
        """The lowest stored energy."""
        return self.min_charge * self.capacity_j

    @property
    def initial_j(self) -> float:
        """The stored energy at time 0."""
        return self.initial_charge * self.capacity_j

    @property
    def one_way_efficiency(self) -> float:
        """The efficiency of charging, and of discharging."""
        return math.sqrt(self.efficiency)


NO_BATTERY = Battery(0.0, 0.0)


@dataclass(frozen=True)
class Site:
    """What really happens behind the meter from time 0 to `end_s`.

    Attributes:
        load: The consumption of everything but the battery.
        end_s: The end of the replay, in seconds or as a duration.
        solar: The available generation, as positive watts.
        cap: The limit on the import.
        battery: The battery.
        export_limit_w: The limit on the export.
        tariff: The prices and the billing calendar.

    Raises:
        ValueError: If `load`, `solar` or `export_limit_w` is negative, or `end_s` is not positive.
    """

    load: StepPower
    end_s: float
    solar: StepPower = ZERO
    cap: StepPower = field(default_factory=StepPower.constant)
    battery: Battery = NO_BATTERY
    export_limit_w: float = 0.0
    tariff: Tariff = field(default_factory=Tariff)

    __repr__ = format_record

    def __post_init__(self) -> None:
        convert_fields(self)
        for name, watts in (("load", self.load.watts), ("solar", self.solar.watts)):
            # Sums of step functions leave rounding errors around zero.
            if not -1e-6 <= watts.min() <= watts.max() < math.inf:
                raise ValueError(f"{name} must be finite and non-negative; got {watts.min():g} to {watts.max():g} W")
        if not 0 < self.end_s < math.inf:
            raise ValueError(f"end_s must be finite and positive, but is {self.end_s:g}")
        if not self.export_limit_w >= 0:
            raise ValueError(f"export_limit_w must be non-negative, but is {self.export_limit_w:g}")


@dataclass(frozen=True, init=False)
class Setpoints:
    """The arguments of `Facility.advance` over time. Each row holds until the next, and scalars are broadcast.

    Args:
        times_s: The start of each row, in seconds or as durations.
        battery_w: The battery's power, positive to charge.
        solar_limit_w: The limit on the solar generation.
        peak_target_w: The mean import of a billing window above which the battery discharges.
        cap_reserve_j: The stored energy below which the battery discharges only to hold the cap.

    Raises:
        ValueError: If `times_s` does not start at 0 and increase strictly.
    """

    times_s: Floats
    battery_w: Floats
    solar_limit_w: Floats
    peak_target_w: Floats
    cap_reserve_j: Floats

    __repr__ = format_record

    @convert_arguments
    def __init__(
        self,
        times_s: ArrayLike,
        battery_w: ArrayLike,
        solar_limit_w: ArrayLike = math.inf,
        peak_target_w: ArrayLike = math.inf,
        cap_reserve_j: ArrayLike = 0.0,
    ) -> None:
        times_s = np.array(times_s, float, ndmin=1)
        if times_s[:1].tolist() != [0] or not (np.diff(times_s) > 0).all():
            raise ValueError(f"times_s must start at 0 and increase strictly: {np.array2string(times_s, threshold=8)}")
        columns = (times_s, battery_w, solar_limit_w, peak_target_w, cap_reserve_j)
        for name, column in zip(self.__dataclass_fields__, columns, strict=True):
            object.__setattr__(self, name, np.full(times_s.shape, column, float))


@dataclass(frozen=True)
class Replay:
    """The exact power flows of a site, which are constant in each interval.

    Attributes:
        times_s: The edges of the intervals.
        load_w: The consumption in each interval.
        solar_w: The generation that is used or exported.
        curtailed_w: The generation that is curtailed.
        battery_w: The battery's power, positive when charging.
        grid_w: The meter's power, negative when exporting.
        stored_j: The stored energy at each edge.
    """

    times_s: Floats
    load_w: Floats
    solar_w: Floats
    curtailed_w: Floats
    battery_w: Floats
    grid_w: Floats
    stored_j: Floats

    __repr__ = format_record

    def to_power(self, name: str) -> StepPower:
        """Return the column `name`, such as `grid_w`, as a step function whose last value applies indefinitely."""
        return merge_equal_steps(self.times_s[:-1], getattr(self, name))
