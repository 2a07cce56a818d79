"""A site's prices, and the calendar months and billing windows of its demand charge."""

import math
from dataclasses import dataclass
from datetime import datetime
from zoneinfo import ZoneInfo

import numpy as np

from joulery_values.arguments import convert_arguments, convert_fields
from joulery_values.display import format_record
from joulery_values.times import convert_times, is_temporal
from simcore.arrays import Floats
from simcore.steps import StepPower

MAX_WINDOWS = 5_000_000
ZERO = StepPower.constant(0.0)


@dataclass(frozen=True)
class Tariff:
    """What a site pays, in one currency.

    Attributes:
        price_per_j: The price of imported energy over time.
        export_price_per_j: The revenue for exported energy over time.
        carbon_kg_per_j: The emissions of imported energy over time. Export earns no credit.
        carbon_price_per_kg: The price of emissions.
        demand_charge_per_w: The price of a calendar month's highest mean import over a billing window.
        window_s: The length of a billing window, in seconds or as a duration. Windows start with each month.
        peak_so_far_w: The peak that is already billed in the month that contains `peak_time_s`.
        start_epoch_s: The Unix time of time 0, or its date, which needs a time zone unless `time_zone` is UTC.
        time_zone: The IANA time zone of the calendar.
        peak_time_s: A time in the month of `peak_so_far_w`. A negative time stands for the first month.

    Raises:
        ValueError: If a value is not finite, or is negative where only prices may be.
    """

    price_per_j: StepPower = ZERO
    export_price_per_j: StepPower = ZERO
    carbon_kg_per_j: StepPower = ZERO
    carbon_price_per_kg: float = 0.0
    demand_charge_per_w: float = 0.0
    window_s: float = 900.0
    peak_so_far_w: float = 0.0
    start_epoch_s: float = 0.0
    time_zone: str = "UTC"
    peak_time_s: float = 0.0

    __repr__ = format_record

    def __post_init__(self) -> None:
        if is_temporal(self.start_epoch_s):
            epoch_s, calendar = convert_times(self.start_epoch_s, "start_epoch_s")
            if calendar and not calendar.time_zone and self.time_zone != "UTC":
                raise ValueError(f"start_epoch_s is a naive date, but time_zone is {self.time_zone!r}. Localize it")
            object.__setattr__(self, "start_epoch_s", float(epoch_s))
        convert_fields(self)
        for name in ("price_per_j", "export_price_per_j", "carbon_kg_per_j"):
            if not np.isfinite(getattr(self, name).watts).all():
                raise ValueError(f"{name} must be finite")
        for name in ("carbon_price_per_kg", "demand_charge_per_w", "peak_so_far_w"):
            if not 0 <= getattr(self, name) < math.inf:
                raise ValueError(f"{name} must be finite and non-negative, but is {getattr(self, name):g}")
        if not 0 < self.window_s < math.inf:
            raise ValueError(f"window_s must be finite and positive, but is {self.window_s:g}")

    @convert_arguments
    def list_months(self, end_s: float) -> tuple[list[str], Floats]:
        """Return the label (`2023-04`) and start time of each month that overlaps [0, `end_s`). The first is at 0."""
        labels, starts_s = self._list_calendar_months(end_s)
        return labels, np.maximum(starts_s, 0.0)

    def find_peak_month_start_s(self) -> float:
        """Return the start time of the month to which `peak_so_far_w` applies, as in `list_months`."""
        return float(self.list_months(math.nextafter(self.peak_time_s, math.inf))[1][-1])

    @convert_arguments
    def list_window_edges(self, end_s: float) -> Floats:
        """Return the edges of the billing windows from 0 to `end_s`. The first and last window may be partial.

        Raises:
            ValueError: If there are more than MAX_WINDOWS windows.
        """
        if end_s / self.window_s > MAX_WINDOWS:
            raise ValueError(f"{end_s:g} s has more than {MAX_WINDOWS:,} billing windows of {self.window_s:g} s")
        starts_s = self._list_calendar_months(end_s)[1]
        edges_s = [np.array([0.0, end_s])]
        for start_s, stop_s in zip(starts_s, np.r_[starts_s[1:], end_s], strict=True):
            indices = np.arange(max(-start_s // self.window_s, 0), math.ceil((stop_s - start_s) / self.window_s))
            edges_s.append(np.clip(start_s + indices * self.window_s, 0, stop_s))
        return np.unique(np.concatenate(edges_s))

    def _list_calendar_months(self, end_s: float) -> tuple[list[str], Floats]:
        zone = ZoneInfo(self.time_zone)
        first = datetime.fromtimestamp(self.start_epoch_s, zone)
        labels: list[str] = []
        starts_s: list[float] = []
        while True:
            year, month = divmod(first.year * 12 + first.month - 1 + len(labels), 12)
            start_s = datetime(year, month + 1, 1, tzinfo=zone).timestamp() - self.start_epoch_s
            if labels and start_s >= end_s:
                return labels, np.array(starts_s)
            labels.append(f"{year}-{month + 1:02}")
            starts_s.append(start_s)
