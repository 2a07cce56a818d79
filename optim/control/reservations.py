"""Expresses the coming limit as nested licence reservations.

Slurm sums all reservations that overlap a job's time limit. So each new minimum of the limit gets a reservation of only
its decrement, and their sum is the lowest limit before the job's end.
"""

import math

from joulery_values.units import DAY_S
from optim.control.problem import MAX_RESERVATIONS
from optim.control.state import ControlState
from simcore.jit import jit_kernel

_LIFETIME_DAYS = 8  # bounds how long a dead controller blocks the jobs that are too wide for a dip


@jit_kernel
def plan_reservations(state: ControlState) -> None:
    """Fill `minima` and `reservations`. Surplus minima are merged in bands of equal depth, at the earliest start."""
    while state.step_s[state.step + 1] <= state.now_s:
        state.step += 1
    step, state.minimum_count = state.step, 0
    while step < state.step_count:
        minimum = state.minima[state.minimum_count]
        minimum.start_s, minimum.limit_w = max(state.now_s, state.step_s[step]), state.limit_w[step]
        minimum.used_w = 0.0
        state.minimum_count += 1
        step = state.next_lower_step[step]
    current_w, previous_w, previous_band = state.limit_w[state.step], state.total_w, -1
    band_w = (current_w - state.future_min_w[state.step]) / (MAX_RESERVATIONS - 1)
    state.reservation_count = 0
    for index in range(state.minimum_count):
        minimum, band = state.minima[index], index
        if state.minimum_count > MAX_RESERVATIONS:
            band = min(math.ceil((current_w - minimum.limit_w) / band_w), MAX_RESERVATIONS - 1)
        if minimum.limit_w < previous_w:
            if band != previous_band:
                reservation = state.reservations[state.reservation_count]
                reservation.start_s, reservation.watts = minimum.start_s, 0.0
                expiry_s = (minimum.start_s // DAY_S + _LIFETIME_DAYS) * DAY_S
                reservation.end_s = min(expiry_s, _find_recovery_s(state, previous_w))
                state.reservation_count += 1
            state.reservations[state.reservation_count - 1].watts += previous_w - minimum.limit_w
            previous_w, previous_band = minimum.limit_w, band


@jit_kernel
def compute_allowed_w(state: ControlState, time_limit_s: float) -> float:
    """Return the licences that all jobs may hold for Slurm to start one with `time_limit_s` now."""
    allowed_w = state.total_w
    for index in range(state.reservation_count):
        reservation = state.reservations[index]
        if reservation.start_s < state.now_s + time_limit_s and reservation.end_s > state.now_s:
            allowed_w -= reservation.watts
    return allowed_w


@jit_kernel
def _find_recovery_s(state: ControlState, watts: float) -> float:
    """Return the time from which the limit is never below `watts`. It may be infinite."""
    low, high = state.step, state.step_count
    while low < high:
        middle = (low + high) // 2
        if state.future_min_w[middle] < watts:
            low = middle + 1
        else:
            high = middle
    return state.step_s[low]
