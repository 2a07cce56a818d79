"""Demand forecasts, reduced to the time slots of a scaling rule."""

import math
from dataclasses import dataclass

import numpy as np

from joulery_values.arguments import convert_fields
from joulery_values.display import format_record
from optim.fleet.rule import count_intervals
from simcore.arrays import Floats

MIN_SLOT_S = 60.0
MAX_SLOTS = 120


@dataclass(frozen=True)
class Forecasts:
    """The forecasts of one service at each replanning.

    Attributes:
        origins_s: The replanning times in seconds, in strictly ascending order.
        quantiles: P10, P50 and P90 in jobs per step, with shape (origins, horizon, 3).

    Raises:
        ValueError: If `origins_s` is empty or unsorted, or `quantiles` has another shape or a non-finite value.
    """

    origins_s: Floats
    quantiles: Floats

    __repr__ = format_record

    def __post_init__(self) -> None:
        convert_fields(self)
        shape = self.quantiles.shape
        if len(shape) != 3 or shape[::2] != (len(self.origins_s), 3) or not self.quantiles.size:
            raise ValueError(
                f"quantiles must have the non-empty shape ({len(self.origins_s)}, horizon, 3); got {shape}"
            )
        if not (np.isfinite(self.quantiles).all() and (np.diff(self.origins_s) > 0).all()):
            raise ValueError("quantiles must be finite, and origins_s must be strictly ascending")


@dataclass(frozen=True)
class SlotForecasts:
    """Forecast rates in jobs per second. Each array has the shape (origins, slots).

    Attributes:
        slot_s: The slot duration in seconds.
        median_per_s: The mean P50 in the slot.
        upper_per_s: The mean P90 in the slot.
        change_per_s: The change from the slot's mean quantile to the highest mean quantile one lead time later.
    """

    slot_s: float
    median_per_s: Floats
    upper_per_s: Floats
    change_per_s: Floats


def reduce_forecasts(forecasts: Forecasts, step_s: float, lead_s: float) -> SlotForecasts:
    """Average `forecasts` over slots of whole steps of `step_s`, and compute their change over `lead_s` seconds."""
    horizon = forecasts.quantiles.shape[1]
    steps_per_slot = max(count_intervals(MIN_SLOT_S, step_s), math.ceil(horizon / MAX_SLOTS))
    starts = np.arange(0, horizon, steps_per_slot)
    totals = np.add.reduceat(np.maximum(forecasts.quantiles, 0), starts, axis=1)
    rates_per_s = totals / (np.diff(starts, append=horizon)[:, None] * step_s)
    slot_s = steps_per_slot * step_s
    # The mean of the three quantiles is near the expected value, and also rises before a surge that only P90 predicts.
    mean_per_s = rates_per_s.mean(axis=2)
    slots = np.arange(len(starts))
    earlier_per_s, later_per_s = (
        mean_per_s[:, np.minimum(slots + shift, slots[-1])]
        for shift in (math.floor(lead_s / slot_s), math.floor(lead_s / slot_s) + 1)
    )
    change_per_s = np.maximum(earlier_per_s, later_per_s) - mean_per_s
    return SlotForecasts(slot_s, rates_per_s[..., 1], rates_per_s[..., 2], change_per_s)
