"""Tells an energy counter from energy per interval, and its wraps from resets, glitches and error codes."""

import re
from typing import NamedTuple

import numpy as np

from flows.ingest.tables import sampling, units
from simcore.arrays import Bools, Floats

_COUNTER_HEADER = re.compile(r"cumul|counter|register|lifetime|(^|_)energy_uj$|total_energy_consumption|joules_total")
_DEFAULT_COUNTER_HEADER = re.compile(r"energy|joule|total")
_INTEGER_LIMITS = [2.0**bits - offset for bits in (15, 16, 31, 32, 63, 64) for offset in (0, 1, 2)]
_ERROR_CODES = np.array([*_INTEGER_LIMITS, *(10.0**digits - 1 for digits in range(4, 10))])
_ERROR_CODE_RATIO = 10  # an error code exceeds the median magnitude by this factor
_MAX_JUMP_RATIO = 1e4  # of a counter's power to its median
_MAX_RECOVERY_RATIO = 20  # likewise, in a step from near zero to a new maximum
_MIN_REFERENCE_INTERVALS = 10


class CounterSteps(NamedTuple):
    """A counter's increment between each two readings."""

    energy_j: Floats  # NaN where it cannot be known
    wrap_count: int
    reset_count: int
    glitch_count: int  # of isolated drops and jumps


def find_error_codes(values: Floats) -> Bools:
    """Mask the outliers in `values` (W or J) that are -1, or an integer limit or all nines at any decimal scale."""
    magnitudes, is_code = abs(values), np.zeros(len(values), bool)
    sample = magnitudes[:: max(1, len(values) // 10_000)]
    sample = sample[sample > 0]
    if len(sample := sample[~_matches_error_code(sample)]):
        median = np.median(sample)
        outliers = np.flatnonzero(magnitudes > _ERROR_CODE_RATIO * median)
        is_code[outliers] = _matches_error_code(magnitudes[outliers])
        if median > _ERROR_CODE_RATIO and (values[(values < 0) & ~is_code] == -1).all():
            is_code |= values == -1
    return is_code


def _matches_error_code(magnitudes: Floats) -> Bools:
    mantissas = np.log10(magnitudes) % 1
    codes = np.sort(np.log10(np.r_[_ERROR_CODES, _ERROR_CODES * 3600]) % 1)  # 3600: the file was in Wh
    indices = np.searchsorted(codes, mantissas - 1e-11).clip(max=len(codes) - 1)
    return np.asarray(abs(codes[indices] - mantissas) < 1e-11)


def infer_is_counter(values: Floats, header: str, has_intervals: bool, has_durations: bool) -> bool | None:
    """Return whether energies in time order are a counter (True), per interval (False) or ambiguous (None).

    Args:
        values: The energies, without NaN.
        header: The name of their column.
        has_intervals: Whether the time column is named as the start or the end of an interval.
        has_durations: Whether the file states each row's duration.
    """
    name = units.normalize_name(header)
    if has_durations:
        return None if sampling.is_counter_like(values) else False
    levels = values[np.r_[True, np.diff(values) != 0]]
    if len(levels) < 2:
        return False if has_intervals else None
    is_named_counter = bool(_COUNTER_HEADER.search(name))
    if _is_fluctuating(levels):
        return None if is_named_counter else False
    if is_named_counter:
        return True
    levels = levels[~_find_glitches(levels, np.diff(levels) < 0)]
    is_decrease = np.diff(levels) < 0
    is_reset = is_decrease & (levels[1:] < levels[:-1] / 2)
    if (
        is_decrease.all()
        or is_decrease.sum() > max(1, 0.2 * len(is_decrease))
        or (is_decrease & ~is_reset).sum() > 0.01 * len(is_decrease)
    ):
        return None
    is_default_counter = _DEFAULT_COUNTER_HEADER.search(name) and not has_intervals
    return True if is_default_counter or sampling.is_counter_like(levels) or len(levels) > 100 else None


def _is_fluctuating(levels: Floats) -> bool:
    """Return whether `levels` often decrease, and by little, which no wrap or reset does."""
    is_decrease = np.diff(levels) < 0
    is_small = is_decrease & (levels[1:] > levels[:-1] / 2)
    return bool(is_decrease.sum() >= max(2, 0.3 * len(is_decrease)) and is_small.sum() > is_decrease.sum() / 2)


def _find_glitches(values: Floats, is_decrease: Bools) -> Bools:
    """Mask each run of equal `values` that `is_decrease` borders, and across which the counter does not decrease."""
    if not is_decrease.any():
        return np.zeros(len(values), bool)
    is_first = np.r_[True, np.diff(values) != 0]
    levels, is_entered_down = values[is_first], np.r_[False, is_decrease][is_first]
    is_glitch = np.zeros(len(levels), bool)
    is_glitch[1:-1] = (levels[2:] >= levels[:-2]) & (is_entered_down[1:-1] | is_entered_down[2:])
    # A reading between two drops to zero is valid.
    is_glitch[1:-1] &= (levels[2:] > 0) | (levels[:-2] > 0)
    return is_glitch[np.cumsum(is_first) - 1]


def compute_counter_steps(times_s: Floats, counter_j: Floats, range_j: float | None) -> CounterSteps:
    """Compute the increments of a counter that wraps at `range_j`, if given. NaN in `counter_j` is a gap.

    A decrease is a wrap only if the power that this implies is in line with the other intervals.
    """
    energy_j, seconds = np.diff(counter_j), np.diff(times_s)
    is_decrease, is_wrap = energy_j < 0, np.zeros(len(energy_j), bool)
    is_glitch = _find_glitches(counter_j, is_decrease)
    is_regular = (energy_j > 0) & ~is_glitch[1:] & ~is_glitch[:-1]
    watts = energy_j / seconds
    reference_w = watts[is_regular if is_regular.any() else energy_j > 0]
    is_jump = np.zeros(len(energy_j), bool)
    if len(reference_w):
        median_w = np.quantile(reference_w, 0.5, method="lower")
        highest_j = np.fmax.accumulate(counter_j[:-1])
        is_recovery = (counter_j[:-1] <= highest_j / 2) & (counter_j[1:] >= highest_j)
        is_jump = watts > median_w * np.where(is_recovery, _MAX_RECOVERY_RATIO, _MAX_JUMP_RATIO)
        is_jump &= watts > 2 * np.nan_to_num(np.r_[watts[1:], 0])  # a real load lasts into the next interval
        if range_j:
            peak_w = reference_w[reference_w <= median_w * _MAX_JUMP_RATIO].max()
            tolerance = 2 if len(reference_w) >= _MIN_REFERENCE_INTERVALS else 4
            wrapped_j = energy_j + range_j
            is_wrap = is_decrease & (wrapped_j >= 0) & (wrapped_j <= tolerance * peak_w * seconds)
            is_glitch = _find_glitches(counter_j, is_decrease & ~is_wrap)
            energy_j = np.where(is_wrap, wrapped_j, energy_j)
    is_near_glitch = is_glitch[1:] | is_glitch[:-1]
    is_reset = is_decrease & ~is_wrap & ~is_near_glitch
    energy_j[is_near_glitch | is_reset | is_jump] = np.nan
    glitch_count = int(is_glitch.sum() + (is_jump & ~is_near_glitch).sum())
    return CounterSteps(energy_j, int(is_wrap.sum()), int(is_reset.sum()), glitch_count)
