"""Compiled evaluation of load scenarios: the lowest feasible peak, and the peak that minimizes the bill.

Energy is in watt-steps (1 W for one planning step) above the battery's minimum charge, and a price is per watt-step.
A scenario is a path of net load: load less solar power, in watts.
"""

from typing import NamedTuple

import numpy as np

from simcore.arrays import Floats
from simcore.jit import jit_entry_point, jit_kernel

BISECTION_COUNT = 14
GOLDEN_SECTION_COUNT = 11
GOLDEN_RATIO = (5**0.5 - 1) / 2
SEGMENTS_PER_STEP = 3


class Storage(NamedTuple):
    """A battery in the units of this module. `efficiency` is one-way, and `wear_cost` is per watt-step discharged."""

    capacity: float
    charge: float
    power_w: float
    efficiency: float
    wear_cost: float


@jit_kernel
def _compute_charge_change(storage: Storage, headroom_w: float) -> float:
    """Return the largest change of the charge in one step, given the limit at the meter less the net load."""
    if headroom_w < 0:
        return max(headroom_w, -storage.power_w) / storage.efficiency
    return min(headroom_w, storage.power_w) * storage.efficiency


@jit_kernel
def _bisect_lowest_peak(storage: Storage, load_w: Floats) -> float:
    """Return the lowest limit that the battery holds if it recharges as early as possible."""
    high_w = -np.inf
    for step_w in load_w:
        high_w = max(high_w, step_w)
    low_w = high_w - storage.power_w
    for _ in range(BISECTION_COUNT):
        limit_w, charge = (low_w + high_w) / 2, storage.charge
        for step_w in load_w:
            charge = min(charge + _compute_charge_change(storage, limit_w - step_w), storage.capacity)
            if charge < 0:
                break
        low_w, high_w = (limit_w, high_w) if charge < 0 else (low_w, limit_w)
    return high_w


@jit_kernel
def _insert_segment(slopes: Floats, widths: Floats, start: int, end: int, slope: float, width: float) -> int:
    """Insert a segment into `slopes[start:end]`, which is ascending, and return the new end."""
    if width <= 0:
        return end
    index = end
    while index > start and slopes[index - 1] > slope:
        slopes[index], widths[index] = slopes[index - 1], widths[index - 1]
        index -= 1
    slopes[index], widths[index] = slope, width
    return end + 1


@jit_kernel
def _compute_energy_cost(
    storage: Storage, load_w: Floats, price: Floats, limit_w: float, slopes: Floats, widths: Floats
) -> float:
    """Return the lowest cost of the battery's energy under a feasible `limit_w`.

    The cost of reaching each charge is convex and piecewise linear: `cost` at the charge `low`, followed by sorted
    segments up to `high`. A step merges its own segments into them, and the capacity trims both ends.
    """
    cost, low, high, start, end = 0.0, storage.charge, storage.charge, 0, 0
    for step in range(len(load_w)):
        largest = _compute_charge_change(storage, limit_w - load_w[step])
        smallest = min(_compute_charge_change(storage, -max(load_w[step], 0.0)), largest)
        surplus = min(_compute_charge_change(storage, max(-load_w[step], 0.0)), max(largest, 0.0))
        discharge_slope = price[step] * storage.efficiency - storage.wear_cost * storage.efficiency
        end = _insert_segment(slopes, widths, start, end, discharge_slope, min(largest, 0.0) - smallest)
        end = _insert_segment(slopes, widths, start, end, 0.0, surplus)
        end = _insert_segment(slopes, widths, start, end, price[step] / storage.efficiency, largest - surplus)
        cost, low, high = cost + discharge_slope * smallest, low + smallest, high + largest
        while low < 0 and start < end:
            width = min(widths[start], -low)
            cost, low, widths[start] = cost + slopes[start] * width, low + width, widths[start] - width
            start += widths[start] <= 0
        while high > storage.capacity and start < end:
            width = min(widths[end - 1], high - storage.capacity)
            high, widths[end - 1] = high - width, widths[end - 1] - width
            end -= widths[end - 1] <= 0
    for index in range(start, end):
        cost += min(slopes[index], 0.0) * widths[index]
    return cost


@jit_kernel
def _search_best_peak(
    storage: Storage, load_w: Floats, price: Floats, peak_price: float, peak_w: float, slopes: Floats, widths: Floats
) -> float:
    """Return the limit, at least `peak_w`, that minimizes the energy cost plus `peak_price` for each watt of it."""
    low_w = max(_bisect_lowest_peak(storage, load_w), peak_w)
    high_w = low_w
    for step_w in load_w:
        high_w = max(high_w, step_w + storage.power_w)
    left_w, right_w = high_w - GOLDEN_RATIO * (high_w - low_w), low_w + GOLDEN_RATIO * (high_w - low_w)
    left_cost = peak_price * left_w + _compute_energy_cost(storage, load_w, price, left_w, slopes, widths)
    right_cost = peak_price * right_w + _compute_energy_cost(storage, load_w, price, right_w, slopes, widths)
    for _ in range(GOLDEN_SECTION_COUNT):
        if left_cost <= right_cost:
            high_w, right_w, right_cost = right_w, left_w, left_cost
            left_w = high_w - GOLDEN_RATIO * (high_w - low_w)
            left_cost = peak_price * left_w + _compute_energy_cost(storage, load_w, price, left_w, slopes, widths)
        else:
            low_w, left_w, left_cost = left_w, right_w, right_cost
            right_w = low_w + GOLDEN_RATIO * (high_w - low_w)
            right_cost = peak_price * right_w + _compute_energy_cost(storage, load_w, price, right_w, slopes, widths)
    return low_w


@jit_entry_point
def _fill_best_peaks(
    storage: Storage, scenarios_w: Floats, price: Floats, peak_price: float, peak_w: float, work: Floats, out: Floats
) -> None:
    for index in range(len(out)):
        out[index] = _search_best_peak(storage, scenarios_w[index], price, peak_price, peak_w, work[0], work[1])


@jit_entry_point
def _fill_energy_costs(
    storage: Storage, scenarios_w: Floats, price: Floats, limits_w: Floats, work: Floats, out: Floats
) -> None:
    for index in range(len(out)):
        for column in range(out.shape[1]):
            limit_w = limits_w[index, column]
            if column and limit_w == limits_w[index, column - 1]:
                out[index, column] = out[index, column - 1]
            else:
                out[index, column] = _compute_energy_cost(storage, scenarios_w[index], price, limit_w, work[0], work[1])


@jit_entry_point
def _fill_lowest_peaks(storage: Storage, scenarios_w: Floats, out: Floats) -> None:
    for index in range(len(out)):
        out[index] = _bisect_lowest_peak(storage, scenarios_w[index])


@jit_entry_point
def _fill_reserves(storage: Storage, headroom_w: Floats, lengths: Floats, out: Floats) -> None:
    for index in range(len(out)):
        for step in range(headroom_w.shape[1] - 1, -1, -1):
            reserve = out[index, step + 1] - lengths[step] * _compute_charge_change(storage, headroom_w[index, step])
            out[index, step] = min(max(reserve, 0.0), storage.capacity)


def compute_best_peaks(
    storage: Storage, scenarios_w: Floats, price: Floats, peak_price: float, peak_w: float
) -> Floats:
    """Return each scenario's optimal billed peak in watts, given `peak_price` per watt and the peak so far."""
    peaks_w, work = np.empty(len(scenarios_w)), np.empty((2, SEGMENTS_PER_STEP * scenarios_w.shape[1]))
    _fill_best_peaks(storage, np.ascontiguousarray(scenarios_w), price, float(peak_price), float(peak_w), work, peaks_w)
    return peaks_w


def compute_energy_costs(storage: Storage, scenarios_w: Floats, price: Floats, limits_w: Floats) -> Floats:
    """Return the lowest cost of the battery's energy for each scenario, at each feasible limit in its row."""
    costs, work = np.empty(limits_w.shape), np.empty((2, SEGMENTS_PER_STEP * scenarios_w.shape[1]))
    _fill_energy_costs(storage, np.ascontiguousarray(scenarios_w), price, limits_w, work, costs)
    return costs


def compute_lowest_peaks(storage: Storage, scenarios_w: Floats) -> Floats:
    """Return the lowest peak in watts that the battery can hold in each scenario."""
    peaks_w = np.empty(len(scenarios_w))
    _fill_lowest_peaks(storage, np.ascontiguousarray(scenarios_w), peaks_w)
    return peaks_w


def compute_reserves(storage: Storage, headroom_w: Floats, lengths: Floats) -> Floats:
    """Return the charge that holds a limit, at each edge of intervals of `lengths` steps.

    Each row of `headroom_w` is the limit less one scenario, and gives one row of the result.
    """
    reserves = np.zeros((len(headroom_w), headroom_w.shape[1] + 1))
    _fill_reserves(storage, np.ascontiguousarray(headroom_w), lengths, reserves)
    return reserves


def compute_highest_charges(storage: Storage, headroom_w: Floats) -> Floats:
    """Return the highest charge at the end of each step under a limit, given the limit less the net load."""
    power_w = np.clip(headroom_w, -storage.power_w, storage.power_w)
    charges = storage.charge + np.minimum(power_w * storage.efficiency, power_w / storage.efficiency).cumsum()
    return np.maximum(charges - np.maximum.accumulate(np.maximum(charges - storage.capacity, 0.0)), 0.0)
