"""The compiled replay of one setpoint, with the fast rule that holds the cap and the peak target."""

import numpy as np

from simcore.arrays import Floats
from simcore.jit import jit_entry_point, jit_kernel

# An input segment ends at SEGMENT_END_S, and lies within one billing window.
SEGMENT_END_S, LOAD_W, SOLAR_W, CAP_W, WINDOW_START_S, WINDOW_END_S, ENDS_MONTH = range(7)
# An output row has the end time, load, used solar, curtailed solar, battery power, grid power and final stored energy.
OUTPUT_COLUMN_COUNT = 7


class FacilityState:
    """The constants and the state of a replay."""

    capacity_j: float
    min_j: float
    power_w: float
    one_way_efficiency: float
    export_limit_w: float
    time_s: float
    stored_j: float
    window_import_j: float
    month_peak_w: float
    segment_index: np.int64
    row_count: np.int64


@jit_entry_point
def advance_facility(
    states: list[FacilityState],
    segments: Floats,
    rows: Floats,
    until_s: float,
    setpoint_w: float,
    solar_limit_w: float,
    peak_target_w: float,
    cap_reserve_j: float,
) -> bool:
    """Apply one setpoint, and return whether `until_s` was reached before `rows` was full."""
    state = states[0]
    reserve_j = max(cap_reserve_j, state.min_j)
    while state.time_s < until_s:
        if state.row_count == len(rows):
            return False
        index = state.segment_index
        load_w, available_w, cap_w = segments[index, LOAD_W], segments[index, SOLAR_W], segments[index, CAP_W]
        # The constant import for the rest of the billing window at which its mean equals the target.
        window_s = segments[index, WINDOW_END_S] - segments[index, WINDOW_START_S]
        allowance_j = max(peak_target_w, state.month_peak_w) * window_s - state.window_import_j
        limit_w = min(cap_w, max(allowance_j, 0.0) / (segments[index, WINDOW_END_S] - state.time_s))

        solar_w = min(available_w, solar_limit_w)
        battery_w = max(min(setpoint_w, limit_w - load_w + available_w), solar_w - load_w - state.export_limit_w)
        is_above_reserve = state.stored_j > reserve_j
        if not is_above_reserve:
            battery_w = max(battery_w, min(cap_w - load_w + available_w, 0.0))
        battery_w = min(battery_w, state.power_w if state.stored_j < state.capacity_j else 0.0)
        battery_w = max(battery_w, -state.power_w if state.stored_j > state.min_j else 0.0)
        solar_w = min(max(solar_w, load_w + battery_w - limit_w), available_w)
        solar_w = max(min(solar_w, load_w + battery_w + state.export_limit_w), 0.0)
        grid_w = load_w + battery_w - solar_w

        start_s = state.time_s
        floor_j = reserve_j if is_above_reserve else state.min_j
        _apply_battery_power(state, battery_w, floor_j, min(segments[index, SEGMENT_END_S], until_s))
        if state.time_s == start_s:
            continue
        row = state.row_count
        rows[row, 0], rows[row, 1], rows[row, 2], rows[row, 3] = state.time_s, load_w, solar_w, available_w - solar_w
        rows[row, 4], rows[row, 5], rows[row, 6] = battery_w, grid_w, state.stored_j
        state.row_count += 1
        state.window_import_j += max(grid_w, 0.0) * (state.time_s - start_s)
        if state.time_s == segments[index, SEGMENT_END_S]:
            state.segment_index += 1
        if state.time_s == segments[index, WINDOW_END_S]:
            peak_w = max(state.month_peak_w, state.window_import_j / window_s)
            state.month_peak_w = 0.0 if segments[index, ENDS_MONTH] else peak_w
            state.window_import_j = 0.0
    return True


@jit_kernel
def _apply_battery_power(state: FacilityState, battery_w: float, floor_j: float, end_s: float) -> None:
    """Advance the time to `end_s`, or to the earlier time at which the battery is full or reaches `floor_j`."""
    if battery_w != 0:
        rate_w = battery_w * state.one_way_efficiency if battery_w > 0 else battery_w / state.one_way_efficiency
        bound_j = state.capacity_j if battery_w > 0 else floor_j
        bound_s = state.time_s + (bound_j - state.stored_j) / rate_w
        if bound_s <= end_s:
            state.stored_j, end_s = bound_j, bound_s
        else:
            state.stored_j = min(max(state.stored_j + rate_w * (end_s - state.time_s), state.min_j), state.capacity_j)
    state.time_s = end_s
