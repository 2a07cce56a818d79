"""The exact reduction of the Frontier LP, and the reconstruction of a full solution from a reduced one.

A segment is a sequence of readings in which no process starts or ends. The poster's cost within a segment equals the
meter's total variation, provided that the processes' increases sum to at most the meter's increases, and likewise for
the decreases. So the LP needs variables only for each process in each segment, which is called a slot, and the power
in the individual readings is reconstructed afterwards.
"""

from dataclasses import dataclass

import numpy as np

from optim.attribution.windows import Window
from simcore.arrays import Floats, Ints
from simcore.jit import NONE, jit_entry_point, jit_kernel


@dataclass(frozen=True)
class Segments:
    """The segments and slots of a window.

    Attributes:
        first_w: The dynamic power in each segment's first reading, in watts.
        last_w: The dynamic power in each segment's last reading, in watts.
        increase_w: The sum of the meter's increases within each segment, in watts.
        decrease_w: The sum of the meter's decreases within each segment, in watts.
        slot_offsets: Segment k has the slots `slot_offsets[k]:slot_offsets[k + 1]`.
        cell_offsets: Segment k has the cells `cell_offsets[k]:cell_offsets[k + 1]`.
        segment: The segment of each slot.
        previous_slot: For each slot, the slot of the same process in the previous segment, or `NONE`.
        first_cell: The first cell of each slot.
        last_cell: The last cell of each slot.
    """

    first_w: Floats
    last_w: Floats
    increase_w: Floats
    decrease_w: Floats
    slot_offsets: Ints
    cell_offsets: Ints
    segment: Ints
    previous_slot: Ints
    first_cell: Ints
    last_cell: Ints


def build_segments(window: Window) -> Segments:
    """Split `window` at each reading in which the set of alive processes changes."""
    reading_count = len(window.duration_s)
    reading_offsets = np.searchsorted(window.reading, np.arange(reading_count + 1))  # the first cell of each reading
    process_starts = window.reading[np.unique(window.process, return_index=True)[1]]
    first_reading = np.unique(np.r_[0, process_starts, process_starts + np.bincount(window.process)])
    first_reading = first_reading[first_reading < reading_count]
    last_reading = np.r_[first_reading[1:], reading_count] - 1
    differences_w = np.r_[0, np.diff(window.usable_w)]
    differences_w[first_reading] = 0
    increase_w, decrease_w = (np.add.reduceat(np.maximum(sign * differences_w, 0), first_reading) for sign in (1, -1))
    slot_counts = np.diff(reading_offsets)[first_reading]
    slot_offsets = np.r_[0, np.cumsum(slot_counts)]
    segment = np.repeat(np.arange(len(first_reading)), slot_counts)
    index_in_segment = np.arange(len(segment)) - slot_offsets[segment]
    first_cell = reading_offsets[first_reading][segment] + index_in_segment
    process = window.process[first_cell]
    order, previous_slot = np.argsort(process, kind="stable"), np.full(len(segment), NONE)
    is_same_process = np.diff(process[order]) == 0
    previous_slot[order[1:][is_same_process]] = order[:-1][is_same_process]
    return Segments(
        first_w=window.usable_w[first_reading],
        last_w=window.usable_w[last_reading],
        increase_w=increase_w,
        decrease_w=decrease_w,
        slot_offsets=slot_offsets,
        cell_offsets=reading_offsets[np.r_[first_reading, reading_count]],
        segment=segment,
        previous_slot=previous_slot,
        first_cell=first_cell,
        last_cell=reading_offsets[last_reading][segment] + index_in_segment,
    )


def rebuild_allocation(window: Window, segments: Segments, start_w: Floats, end_w: Floats, target_w: Floats) -> Floats:
    """Reconstruct the power of every cell, on a minimum-cost path that stays close to the target.

    Args:
        window: The readings and processes.
        segments: The segments of `window`.
        start_w: The power of each slot in the first reading of its segment, in watts.
        end_w: The power of each slot in the last reading of its segment, in watts.
        target_w: The target power of each cell, in watts.
    """
    cell_w, scratch = target_w.copy(), np.empty(len(start_w))
    for segment in np.flatnonzero(np.diff(segments.slot_offsets)):
        slots = slice(*segments.slot_offsets[segment : segment + 2])
        cells = slice(*segments.cell_offsets[segment : segment + 2])
        power_w, first_reading = cell_w[cells].reshape(-1, slots.stop - slots.start), window.reading[cells.start]
        power_w[0] = start_w[slots]
        meter_w = window.usable_w[first_reading : first_reading + len(power_w)]
        _rebuild_segment(power_w, end_w[slots], meter_w, segments.increase_w[segment], scratch[slots])
    return cell_w


@jit_entry_point
def _rebuild_segment(power_w: Floats, end_w: Floats, meter_w: Floats, increase_w: float, scratch: Floats) -> None:
    """Overwrite `power_w`, of shape (readings, processes), whose row 0 is the start and whose others are targets."""
    for reading in range(1, len(power_w)):
        change_w, required_w = meter_w[reading] - meter_w[reading - 1], 0.0
        for process in range(len(end_w)):
            required_w += max(end_w[process] - power_w[reading - 1, process], 0.0)
        slack_w = max(increase_w - required_w, 0.0)
        _distribute_change(power_w[reading - 1], power_w[reading], end_w, change_w, slack_w, scratch)
        increase_w -= max(change_w, 0.0)


@jit_kernel
def _distribute_change(
    current_w: Floats, next_w: Floats, end_w: Floats, change_w: float, slack_w: float, feasible_w: Floats
) -> None:
    """Distribute one change of the meter so that no process moves in the opposite direction.

    `next_w` is the target on entry and the result on return, and `feasible_w` is a scratch buffer. Any overshoot of
    `end_w` must be reversed later, and the meter's remaining changes allow that for only `slack_w`. The result is a
    convex combination of the move toward the target and the feasible move toward `end_w`, with as much weight on the
    former as `slack_w` allows.
    """
    sign, magnitude_w = (1.0, change_w) if change_w >= 0 else (-1.0, -change_w)
    total_target_w, total_feasible_w, total_headroom_w = 1e-300, 1e-300, 1e-300
    for process in range(len(current_w)):
        next_w[process] = max(sign * (next_w[process] - current_w[process]), 0.0)
        feasible_w[process] = max(sign * (end_w[process] - current_w[process]), 0.0)
        total_target_w += next_w[process]
        total_feasible_w += feasible_w[process]
        total_headroom_w += current_w[process] - feasible_w[process] if sign < 0 else 1.0
    excess_w, overshoot_w = max(magnitude_w - total_feasible_w, 0.0), 0.0
    for process in range(len(current_w)):
        next_w[process] *= magnitude_w / total_target_w
        overshoot_w += max(next_w[process] - feasible_w[process], 0.0)
        excess_fraction = (current_w[process] - feasible_w[process] if sign < 0 else 1.0) / total_headroom_w
        feasible_w[process] = (
            feasible_w[process] / total_feasible_w * (magnitude_w - excess_w) + excess_fraction * excess_w
        )
    weight = 1.0 if overshoot_w <= slack_w else max(slack_w - excess_w, 0.0) / max(overshoot_w - excess_w, 1e-300)
    weight = min(weight, 1.0) if total_target_w >= magnitude_w / 2 else 0.0
    for process in range(len(current_w)):
        next_w[process] = max(
            current_w[process] + sign * (weight * next_w[process] + (1 - weight) * feasible_w[process]), 0.0
        )
