"""The power meter, which turns an engine's changes of power into exact steps within bounded memory.

The ledger reports a sleep transition only when it next updates the device, so changes are buffered and then applied in
order of time. The meter keeps up to MAX_STEPS steps, and also the maximum, minimum and energy of each time bin, which
replace the steps if there are more.
"""

import math
from typing import Annotated, Any

import numpy as np

from simcore.arrays import Floats
from simcore.jit import INFINITE_TIME, jit_inline_kernel, jit_kernel
from simcore.steps import StepPower, merge_equal_steps

MAX_STEPS = 200_000
MAX_BINS = 1 << 18
BINS_PER_WINDOW = 100  # the minimum number of bins in a meter's averaging interval, within MAX_BINS
# Exceeds what all devices and tasks can report between two checks of `is_flush_due`.
_MAX_CHANGES = 1 << 24
_MAX_HEAP_DEPTH = _MAX_CHANGES.bit_length()
_MIN_FLUSH_COUNT = 4096
# Each divides or is a multiple of a second and of a minute, so that a cap changes at the edge of a bin.
_BIN_LENGTHS_S = np.r_[2.0 ** np.arange(-20, 2), 5, 10, 15, 30, 60, 300, 900, 3600 * 2.0 ** np.arange(20)]
_WATT_DECIMALS = 6  # removes the rounding error of the running sum


class PowerChange:
    """A change of the total power."""

    time_s: float
    delta_w: float


class PowerStep:
    """A step of the total power."""

    start_s: float
    power_w: float


class PowerBin:
    """The statistics of the total power in one time bin."""

    is_used: bool
    max_w: float
    min_w: float
    peak_s: float  # the start of the first step at max_w
    energy_j: float


class PowerMeter:
    """The total power of a simulation from time 0 to `end_s`."""

    end_s: float
    bin_s: float
    power_w: float  # at metered_until_s
    metered_until_s: float
    flush_interval: int  # the number of new changes after which a flush is due
    flush_at_count: int
    ordered_count: int
    heap_count: int
    step_count: int  # MAX_STEPS + 1 once there are too many
    bin_index: int
    bin_count: int
    steps: Annotated[list[PowerStep], MAX_STEPS + 1]
    bins: Annotated[list[PowerBin], MAX_BINS]
    ordered: Annotated[list[PowerChange], _MAX_CHANGES // 4]  # changes that were reported at their own time
    heap: Annotated[list[PowerChange], _MAX_CHANGES]  # all other changes, as a binary min-heap on time_s


def start_meter(ledger: Any, end_s: float, window_s: float, base_w: float = 0.0) -> None:
    """Start recording, before the simulation's first event.

    Args:
        ledger: The simulation's filled `Ledger` record.
        end_s: The end of the recording, in seconds. It starts at time 0.
        window_s: The interval over which the power will be averaged, or 0. Bins are kept short against it.
        base_w: The constant power that no device reports.
    """
    bin_s = _BIN_LENGTHS_S[np.searchsorted(_BIN_LENGTHS_S, 3 * end_s / MAX_STEPS)]
    if window_s:
        short_index = np.searchsorted(_BIN_LENGTHS_S, window_s / BINS_PER_WINDOW, side="right") - 1
        bin_s = min(bin_s, _BIN_LENGTHS_S[max(short_index, np.searchsorted(_BIN_LENGTHS_S, end_s / MAX_BINS))])
    meter, ledger["is_metered"] = ledger["meter"], True
    meter["end_s"], meter["power_w"] = end_s, base_w
    meter["bin_s"], meter["bin_count"] = bin_s, math.ceil(end_s / bin_s)
    meter["flush_interval"] = meter["flush_at_count"] = max(_MIN_FLUSH_COUNT, 4 * ledger["device_count"])


def build_metered_power(meter: Any) -> StepPower:
    """Return the power that a `PowerMeter` recorded up to its `end_s`, followed by 0 W.

    With more than MAX_STEPS steps, each bin has its minimum, except for one step at its maximum. That step contains the
    time of the true maximum, and has the length that preserves the bin's energy.
    """
    if meter["step_count"] <= MAX_STEPS:
        steps = meter["steps"][: meter["step_count"]]
        times_s, watts = steps["start_s"], steps["power_w"]
    else:
        times_s, watts = _convert_bins_to_steps(meter)
    return merge_equal_steps(times_s, watts.round(_WATT_DECIMALS)).truncate_at(float(meter["end_s"]))


def _convert_bins_to_steps(meter: Any) -> tuple[Floats, Floats]:
    bins = meter["bins"][: meter["bin_count"]]
    starts_s = np.arange(len(bins)) * meter["bin_s"]
    ends_s = np.r_[starts_s[1:], meter["end_s"]]
    excess_j, range_w = bins["energy_j"] - bins["min_w"] * (ends_s - starts_s), bins["max_w"] - bins["min_w"]
    # The lower limit keeps a peak whose duration is lost to rounding.
    peak_length_s = np.maximum(excess_j / np.where(range_w > 0, range_w, np.inf), 4 * np.spacing(ends_s))
    peak_starts_s = np.maximum(np.minimum(bins["peak_s"], ends_s - peak_length_s), starts_s)
    times_s = np.c_[starts_s, peak_starts_s, np.minimum(peak_starts_s + peak_length_s, ends_s)].ravel()
    has_length = np.diff(times_s, append=meter["end_s"]) > 0
    return times_s[has_length], np.c_[bins["min_w"], bins["max_w"], bins["min_w"]].ravel()[has_length]


@jit_kernel
def report_power_change(meter: PowerMeter, time_s: float, delta_w: float, now_s: float) -> None:
    """Buffer a change of `delta_w` at `time_s`, which must not precede the last flush."""
    if time_s == now_s:
        change = meter.ordered[meter.ordered_count]
        meter.ordered_count += 1
    else:
        index = meter.heap_count
        meter.heap_count += 1
        while index and meter.heap[(index - 1) >> 1].time_s > time_s:
            _copy_change(meter.heap[(index - 1) >> 1], meter.heap[index])
            index = (index - 1) >> 1
        change = meter.heap[index]
    change.time_s, change.delta_w = time_s, delta_w


@jit_inline_kernel
def is_flush_due(meter: PowerMeter) -> bool:
    """Return whether the engine must flush `meter` before its next event."""
    return meter.ordered_count + meter.heap_count > meter.flush_at_count


@jit_kernel
def flush_meter(meter: PowerMeter, now_s: float) -> None:
    """Apply the buffered changes up to `now_s`. Every change before `now_s` must have been reported."""
    for index in range(meter.ordered_count):
        change = meter.ordered[index]
        _apply_heap_changes(meter, change.time_s)
        meter.power_w += change.delta_w
    _apply_heap_changes(meter, now_s)
    meter.ordered_count = 0
    meter.flush_at_count = meter.heap_count + meter.flush_interval


@jit_inline_kernel
def _apply_heap_changes(meter: PowerMeter, until_s: float) -> None:
    while meter.heap_count and meter.heap[0].time_s <= until_s:
        _hold_power(meter, meter.heap[0].time_s)
        meter.power_w += meter.heap[0].delta_w
        _pop_heap(meter)
    _hold_power(meter, until_s)


@jit_kernel
def _pop_heap(meter: PowerMeter) -> None:
    meter.heap_count -= 1
    last = meter.heap[meter.heap_count]
    index = 0
    for _ in range(_MAX_HEAP_DEPTH):
        child = 2 * index + 1
        if child + 1 < meter.heap_count and meter.heap[child + 1].time_s < meter.heap[child].time_s:
            child += 1
        if child >= meter.heap_count or meter.heap[child].time_s >= last.time_s:
            break
        _copy_change(meter.heap[child], meter.heap[index])
        index = child
    _copy_change(last, meter.heap[index])


@jit_inline_kernel
def _copy_change(source: PowerChange, target: PowerChange) -> None:
    target.time_s, target.delta_w = source.time_s, source.delta_w


@jit_kernel
def _hold_power(meter: PowerMeter, until_s: float) -> None:
    """Record that the current power lasts until `until_s`."""
    from_s, to_s, power_w = meter.metered_until_s, min(until_s, meter.end_s), meter.power_w
    if to_s <= from_s:
        return
    meter.metered_until_s = to_s
    count = meter.step_count
    if count <= MAX_STEPS and (count == 0 or abs(meter.steps[count - 1].power_w - power_w) > 1e-7):
        meter.steps[count].start_s, meter.steps[count].power_w = from_s, power_w
        meter.step_count += 1
    while from_s < to_s:
        is_last = meter.bin_index + 1 == meter.bin_count
        bin_end_s = INFINITE_TIME if is_last else (meter.bin_index + 1) * meter.bin_s
        _add_to_bin(meter.bins[meter.bin_index], from_s, min(to_s, bin_end_s), power_w)
        if to_s >= bin_end_s:
            meter.bin_index += 1
        from_s = bin_end_s


@jit_inline_kernel
def _add_to_bin(power_bin: PowerBin, from_s: float, to_s: float, power_w: float) -> None:
    if not power_bin.is_used or power_w > power_bin.max_w:
        power_bin.max_w, power_bin.peak_s = power_w, from_s
    power_bin.min_w = min(power_bin.min_w, power_w) if power_bin.is_used else power_w
    power_bin.energy_j += power_w * (to_s - from_s)
    power_bin.is_used = True
