"""The step function that represents both power caps and power consumption."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from joulery_values.display import format_record
from joulery_values.times import Duration, Durations, convert_duration, convert_durations, convert_numbers
from simcore.arrays import Floats


class CapError(ValueError):
    """A problem is invalid or infeasible because of its power cap."""


@dataclass(frozen=True, init=False)
class StepPower:
    """Power as a step function of time, starting at time 0.

    Each value applies until the next time, and the last value applies indefinitely.

    Args:
        times_s: The start of each step, in seconds or as durations since time 0: finite, strictly increasing and
            starting at 0. Dates are rejected: subtract the date of time 0 from them.
        watts: The power of each step. Infinity means no cap. A negative value is generation, as from solar panels or a
            battery.

    Raises:
        ValueError: If the shapes differ, `times_s` is invalid, or `watts` contains NaN or negative infinity.
    """

    times_s: Floats
    watts: Floats

    __repr__ = format_record

    def __init__(self, times_s: Durations, watts: ArrayLike) -> None:
        times_s = np.array(convert_durations(times_s, "times_s"), ndmin=1)
        watts = np.array(convert_numbers(watts, "watts"), ndmin=1)
        if times_s.shape != watts.shape or times_s[:1].tolist() != [0] or not (np.diff(times_s) > 0).all():
            raise ValueError(
                "times_s must start at 0, increase strictly and have the same shape as watts; got "
                f"times_s={np.array2string(times_s, threshold=8)} and watts of shape {watts.shape}"
            )
        if not (watts > -np.inf).all() or np.isinf(times_s[-1]):
            raise ValueError(
                f"times_s must be finite, and watts must not be NaN or -inf; the last time is {times_s[-1]:g} s and "
                f"the minimum is {watts.min():g} W"
            )
        object.__setattr__(self, "times_s", times_s)
        object.__setattr__(self, "watts", watts)

    @classmethod
    def constant(cls, watts: float = np.inf) -> StepPower:
        """Return a constant power of `watts`. The default represents no cap."""
        return cls([0.0], [watts])

    def sample_watts(self, times_s: Durations) -> Floats:
        """Return the power in watts at each of `times_s`. Negative times get the first value."""
        times_s = convert_durations(times_s, "times_s")
        return self.watts[np.maximum(np.searchsorted(self.times_s, times_s, side="right") - 1, 0)]

    def integrate_energy_j(self, until_s: Durations) -> Floats:
        """Return the energy in joules from time 0 to each of the non-negative times `until_s`."""
        until_s = convert_durations(until_s, "until_s")
        index = np.searchsorted(self.times_s, until_s, side="right") - 1
        cumulative_j = np.r_[0.0, np.cumsum(self.watts[:-1] * np.diff(self.times_s))]
        return cumulative_j[index] + self.watts[index] * np.subtract(until_s, self.times_s[index])

    def shift_origin(self, start_s: Duration, before_w: float | None = None) -> StepPower:
        """Return this function shifted so that `start_s` becomes time 0.

        If `start_s` is negative, the interval before the original time 0 has `before_w`, or by default the first value.
        """
        start_s = convert_duration(start_s, "start_s")
        first_w = self.sample_watts(start_s) if start_s >= 0 or before_w is None else before_w
        times_s, watts = np.r_[0, self.times_s - start_s], np.r_[first_w, self.watts]
        # Rounding can merge two close times; the later value takes precedence.
        keep_mask = np.r_[True, (times_s[1:] > 0) & np.r_[np.diff(times_s[1:]) > 0, True]]
        return StepPower(times_s[keep_mask], watts[keep_mask])

    def truncate_at(self, end_s: Duration, after_w: float = 0.0) -> StepPower:
        """Return this function with the constant value `after_w` from `end_s` onwards."""
        end_s = convert_duration(end_s, "end_s")
        keep_mask = self.times_s < end_s
        return StepPower(np.r_[self.times_s[keep_mask], end_s], np.r_[self.watts[keep_mask], after_w])


def combine_powers(function: Callable[..., ArrayLike], *powers: StepPower) -> StepPower:
    """Apply `function`, such as `np.minimum`, to the watts of all `powers` at every step time."""
    times_s = merge_step_times(powers)
    return merge_equal_steps(times_s, np.asarray(function(*(power.sample_watts(times_s) for power in powers))))


def merge_equal_steps(times_s: Floats, watts: Floats) -> StepPower:
    """Return the step function of `times_s` and `watts`, without the steps that repeat the previous value."""
    is_change = np.r_[True, watts[1:] != watts[:-1]]
    return StepPower(times_s[is_change], watts[is_change])


def merge_step_times(powers: Sequence[StepPower]) -> Floats:
    """Return the sorted union of the step times of `powers`, in seconds."""
    return np.unique(np.concatenate([power.times_s for power in powers]))
