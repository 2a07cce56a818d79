"""The keys of `[power]`."""

import re
from datetime import time
from typing import Annotated, Self

from pydantic import Field, Strict, field_validator, model_validator

from flows.ingest.formats.cap import CapFormat
from flows.ingest.formats.tariff import MAX_PUE, MIN_PUE, TariffFormat
from flows.ingest.prometheus.query import SeriesPath
from flows.plugins import UserPlugins, reserve_names
from flows.settings import Duration, InputPath, PositiveDuration
from flows.training import ModelSettings
from simcore.frozen import Frozen, NonNegative

FORESIGHT_POLICY = "perfect_foresight"
_DEFAULT_BILLING_WINDOW_S = 900.0
_MIN_BILLING_WINDOW_S = 60.0

Signed = Annotated[float, Field(ge=-1e15, le=1e15, allow_inf_nan=False)]
Rate = Annotated[Annotated[Signed, Strict()] | InputPath, Field(union_mode="left_to_right")]


class BatterySettings(Frozen):
    """The keys of `[power.battery]`. The battery is behind the meter, so PUE does not apply to it."""

    capacity_kwh: float = Field(ge=0, le=1e9)  # 0 is no battery
    power_w: float = Field(ge=0, le=1e12)  # at its terminals, in both directions
    efficiency: float = Field(default=0.9, ge=0.1, le=1)  # round trip
    min_charge: float = Field(default=0.0, ge=0, lt=1)  # as a fraction of capacity_kwh
    initial_charge: float = Field(default=0.5, ge=0, le=1)  # at the start of the validation window
    current_charge: float | None = Field(default=None, ge=0, le=1)  # measured now; by default, simulated
    wear_cost: NonNegative = 0.0  # per kWh discharged

    @model_validator(mode="after")
    def _check_charge(self) -> Self:
        if self.initial_charge < self.min_charge:
            raise ValueError(
                f"initial_charge is {self.initial_charge:g}, below min_charge ({self.min_charge:g}). Raise it."
            )
        return self


class PowerSettings(TariffFormat, CapFormat):
    """The site's cap, tariffs and allocation rules. docs/power.md describes each key."""

    cap: InputPath | None = None  # at the meter, like cap_w; with both, the lower one holds
    cap_w: NonNegative | None = None
    pue: Rate = 1.0
    price: Rate | None = None  # per kWh
    currency: str = Field(default="", max_length=12)
    carbon: Rate | None = None  # grams of CO2 per kWh
    margin: float = Field(default=0.05, ge=0, le=10)  # added to the reserve of inflexible workloads
    workflow_share: float = Field(default=0.5, gt=0, le=1)  # of the headroom, while the batch queue needs the rest
    plan_for: Annotated[PositiveDuration, Field(le=31 * 86400)] = 86400.0
    validate_last: PositiveDuration | None = None  # by default, from the earliest start of any workload
    cap_window: Annotated[Duration, Field(le=86400)] = 0.0  # over which the meter averages; 0 is instantaneous
    load: SeriesPath | None = None  # at the meter, so PUE does not apply
    solar: SeriesPath | None = None
    battery: BatterySettings | None = None
    forecast: ModelSettings | None = None  # trained models for the battery's planner
    demand_charge: NonNegative = 0.0  # per kW of a calendar month's peak
    billing_peak_w: NonNegative = 0.0  # the peak so far of the month that contains now
    carbon_price: NonNegative = 0.0  # per tonne of CO2
    export_price: Signed = 0.0  # per kWh
    export_limit_w: NonNegative = 0.0
    price_publication: time = time(13)  # the local time at which the next day's prices are known
    replan_every: Annotated[Duration, Field(ge=300, le=3600)] = 3600.0  # also the length of a planning step
    user_policies: Annotated[UserPlugins, reserve_names(("plan", "usual", FORESIGHT_POLICY))] = {}

    @property
    def active_battery(self) -> BatterySettings | None:
        """The battery, unless its capacity or power is 0."""
        return self.battery if self.battery and self.battery.capacity_kwh and self.battery.power_w else None

    @property
    def billing_window_s(self) -> float:
        """The interval over which the bill averages the power."""
        has_window = self.demand_charge and self.cap_window >= _MIN_BILLING_WINDOW_S
        return self.cap_window if has_window else _DEFAULT_BILLING_WINDOW_S

    @field_validator("price_publication", mode="before")
    @classmethod
    def _check_local_time(cls, value: object) -> object:
        if not re.fullmatch(r"\d\d:\d\d(:00)?", str(value)):
            raise ValueError(f'{value!r} is not a local time of day; write it like "13:00"')
        return value

    @field_validator("pue", mode="before")
    @classmethod
    def _parse_quoted_number(cls, pue: object) -> object:
        return float(pue) if isinstance(pue, str) and re.fullmatch(r"\d+(\.\d*)?", pue) else pue

    @model_validator(mode="after")
    def _check_rates(self) -> Self:
        if isinstance(self.pue, float) and not MIN_PUE <= self.pue <= MAX_PUE:
            raise ValueError(f"pue is {self.pue:g}. Give a number from {MIN_PUE:g} to {MAX_PUE:g}, or a time,pue file.")
        if isinstance(self.carbon, float) and self.carbon < 0:
            raise ValueError(f"carbon is below zero ({self.carbon:g}). Give grams of CO2 for each kWh.")
        if self.forecast and not self.battery:
            raise ValueError(
                "[power.forecast] serves the battery's planner, and there is no [power.battery]. Remove it."
            )
        if self.user_policies and not self.battery:
            raise ValueError("user_policies operate the battery, and there is no [power.battery]. Add it.")
        if self.carbon_price and self.carbon is None:
            raise ValueError(
                f"carbon_price is {self.carbon_price:g}, but carbon is not set. Give grams of CO2 per kWh."
            )
        return self
