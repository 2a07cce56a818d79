"""The inputs of causal operation: a site with its history, the publication of its prices, and the planning grid."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime, time, timedelta
from functools import cached_property
from zoneinfo import ZoneInfo

import numpy as np

from joulery_values.arguments import convert_fields
from joulery_values.display import format_record
from joulery_values.units import DAY_S
from simcore.arrays import Floats
from simcore.facility import Site
from simcore.steps import StepPower

MAX_HORIZON_STEPS = 2016  # a week of five-minute steps


@dataclass(frozen=True)
class RollingSettings:
    """The planning grid.

    Attributes:
        step_s: The length of a step, which is also the interval between plans.
        horizon_s: How far each plan looks ahead. It is rounded up to whole steps.

    Raises:
        ValueError: If `step_s` is not between 1 s and a day, or the horizon has no step or over `MAX_HORIZON_STEPS`.
    """

    step_s: float = 3600.0
    horizon_s: float = 2 * DAY_S

    def __post_init__(self) -> None:
        convert_fields(self)
        if not 1 <= self.step_s <= DAY_S:
            raise ValueError(f"step_s must be between 1 and {DAY_S:g} s, but is {self.step_s:g}")
        if not 0 < self.horizon_s <= MAX_HORIZON_STEPS * self.step_s:
            raise ValueError(
                f"horizon_s must be positive and at most {MAX_HORIZON_STEPS:,} steps of {self.step_s:g} s, "
                f"but is {self.horizon_s:g}"
            )

    @property
    def step_count(self) -> int:
        """The number of steps in the horizon."""
        return math.ceil(self.horizon_s / self.step_s)


@dataclass(frozen=True)
class SiteHistory:
    """A site whose battery is operated from `start_s` to `site.end_s`. Earlier values only train the forecasts.

    Attributes:
        site: The true series. Its cap and price continue after `site.end_s`. Its initial charge and its peak so far
            apply at `start_s`.
        start_s: The start of the operated window.
        price_end_s: The time from which no price is ever published.
        publication_time_s: The local clock time at which the next day's prices are published, in seconds.
        forecasters: Replacements of the common forecaster for "load", "solar" or "carbon". Each maps the means of the
            past steps and the time of their end to the expected value and the 95% quantile of each horizon step.
        step_offset_s: The time from the start of the planning step that contains `start_s` to `start_s`.
        reserve: The energy above the battery's minimum that must be stored at each time. Its `watts` are joules.

    Raises:
        ValueError: If `start_s` is outside [0, `site.end_s`), `step_offset_s` is outside [0, `start_s`], or
            `publication_time_s` is outside a day.
    """

    site: Site
    start_s: float = 0.0
    price_end_s: float = math.inf
    publication_time_s: float = 13 * 3600.0
    forecasters: Mapping[str, Callable[[Floats, float], tuple[Floats, Floats]]] = field(default_factory=dict)
    step_offset_s: float = 0.0
    reserve: StepPower | None = None

    __repr__ = format_record

    def __post_init__(self) -> None:
        convert_fields(self)
        if not 0 <= self.start_s < self.site.end_s:
            raise ValueError(f"start_s must be at least 0 and below {self.site.end_s:g}, but is {self.start_s:g}")
        if not 0 <= self.step_offset_s <= self.start_s:
            raise ValueError(
                f"step_offset_s must be from 0 to start_s ({self.start_s:g}), but is {self.step_offset_s:g}"
            )
        if not 0 <= self.publication_time_s < DAY_S:
            raise ValueError(f"publication_time_s must be within a day, but is {self.publication_time_s:g}")

    @cached_property
    def window(self) -> Site:
        """The site with `start_s` as its time 0."""
        return shift_site(self.site, self.start_s, self.site.end_s)

    def list_published_ends(self, times_s: Floats) -> Floats:
        """Return the time up to which prices are published at each of `times_s`."""
        epoch_s, zone = self.site.tariff.start_epoch_s, ZoneInfo(self.site.tariff.time_zone)
        first = datetime.combine(datetime.fromtimestamp(epoch_s + times_s.min(), zone).date(), time(), zone)
        midnights = [first + timedelta(days=day) for day in range(int(np.ptp(times_s) // DAY_S) + 5)]
        delay = timedelta(seconds=self.publication_time_s)  # aware arithmetic follows the local clock
        publications_s = np.array([(midnight + delay).timestamp() for midnight in midnights]) - epoch_s
        midnights_s = np.array([midnight.timestamp() for midnight in midnights]) - epoch_s
        return np.minimum(midnights_s[np.searchsorted(publications_s, times_s, side="right") + 1], self.price_end_s)


def shift_site(site: Site, start_s: float, end_s: float) -> Site:
    """Return `site` from `start_s` to `end_s`, with `start_s` as its time 0."""
    tariff = replace(
        site.tariff,
        price_per_j=site.tariff.price_per_j.shift_origin(start_s),
        export_price_per_j=site.tariff.export_price_per_j.shift_origin(start_s),
        carbon_kg_per_j=site.tariff.carbon_kg_per_j.shift_origin(start_s),
        start_epoch_s=site.tariff.start_epoch_s + start_s,
        peak_time_s=site.tariff.peak_time_s - start_s,
    )
    load, solar, cap = (series.shift_origin(start_s) for series in (site.load, site.solar, site.cap))
    return replace(site, load=load, solar=solar, cap=cap, end_s=end_s - start_s, tariff=tariff)
