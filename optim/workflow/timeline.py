"""The free amount of a resource over time, as sorted steps. Many timelines share one store."""

from typing import Annotated

from simcore.jit import INFINITE_TIME, jit_kernel
from simcore.workflow.graph import MAX_TASKS
from simcore.workflow.setup import MAX_CAP_STEPS, MAX_VM_TYPES, MAX_VMS

MAX_TIMELINES = 1 + MAX_VM_TYPES + MAX_VMS
_INITIAL_CAPACITY = 8
# A task adds two steps to each of two timelines. A full timeline is reallocated at twice its capacity, so it uses at
# most 4 times its final size in the store.
_MAX_STEPS = 4 * (4 * MAX_TASKS + MAX_CAP_STEPS) + 2 * _INITIAL_CAPACITY * MAX_TIMELINES


class Step:
    """The amount that is free from `time_s` until the next step."""

    time_s: float
    free: float


class Timeline:
    """A growable slice of `Store.steps`."""

    first: int
    size: int
    capacity: int


class Store:
    """The timelines, and a bump allocator for their steps."""

    allocated: int
    work: float  # an operation count, used as a machine-independent measure of time
    timelines: Annotated[list[Timeline], MAX_TIMELINES]
    steps: Annotated[list[Step], _MAX_STEPS]


@jit_kernel
def initialize_timeline(store: Store, timeline: Timeline, free: float) -> None:
    """Allocate a timeline on which the amount `free` is available from time 0."""
    timeline.first, timeline.size, timeline.capacity = store.allocated, 1, _INITIAL_CAPACITY
    store.allocated += _INITIAL_CAPACITY
    store.steps[timeline.first].time_s, store.steps[timeline.first].free = 0.0, free


@jit_kernel
def append_step(store: Store, timeline: Timeline, time_s: float, free: float) -> None:
    """Set the free amount from `time_s` on. `time_s` must not be before the timeline's last step."""
    index = _split_step(store, timeline, time_s)
    store.steps[timeline.first + index].free = free


@jit_kernel
def locate_step(store: Store, timeline: Timeline, time_s: float) -> int:
    """Return the index in `store.steps` of the step that contains `time_s`."""
    low, size = timeline.first, timeline.size
    while size > 1:
        half = size >> 1
        low += half * (store.steps[low + half].time_s <= time_s)
        size -= half
    return low


@jit_kernel
def find_earliest_start(
    store: Store, timeline: Timeline, from_s: float, duration_s: float, amount: float
) -> tuple[float, float]:
    """Return the first time from which `amount` is free for `duration_s` (or infinity), and the longest gap before."""
    first, stop = locate_step(store, timeline, from_s), timeline.first + timeline.size
    start_s, max_gap_s, index = from_s, 0.0, first
    while True:
        next_s = store.steps[index + 1].time_s if index + 1 < stop else INFINITE_TIME
        if store.steps[index].free < amount:
            max_gap_s, start_s = max(max_gap_s, store.steps[index].time_s - start_s), next_s
        if next_s >= start_s + duration_s and (next_s > start_s or index + 1 == stop):
            store.work += 8 + index - first
            return start_s, max_gap_s
        index += 1


@jit_kernel
def reserve_interval(store: Store, timeline: Timeline, start_s: float, end_s: float, amount: float) -> None:
    """Subtract `amount` from the free amount between `start_s` and `end_s`. A negative amount releases it."""
    if end_s > start_s:
        first = _split_step(store, timeline, start_s)
        stop = _split_step(store, timeline, end_s)
        for index in range(timeline.first + first, timeline.first + stop):
            store.steps[index].free -= amount
        store.work += 16 + (timeline.size - first) / 2
        _merge_step(store, timeline, stop)
        _merge_step(store, timeline, first)


@jit_kernel
def _split_step(store: Store, timeline: Timeline, time_s: float) -> int:
    """Ensure that a step begins at `time_s`, and return its offset in the timeline."""
    offset = locate_step(store, timeline, time_s) - timeline.first
    if store.steps[timeline.first + offset].time_s == time_s:
        return offset
    if timeline.size == timeline.capacity:
        for index in range(timeline.size):
            _copy_step(store, timeline.first + index, store.allocated + index)
        timeline.first, timeline.capacity = store.allocated, 2 * timeline.capacity
        store.allocated += timeline.capacity
    for index in range(timeline.first + timeline.size, timeline.first + offset, -1):
        _copy_step(store, index - 1, index)
    store.steps[timeline.first + offset + 1].time_s = time_s
    timeline.size += 1
    return offset + 1


@jit_kernel
def _merge_step(store: Store, timeline: Timeline, offset: int) -> None:
    """Remove the step at `offset` if its value equals that of the previous step."""
    if offset > 0 and store.steps[timeline.first + offset].free == store.steps[timeline.first + offset - 1].free:
        timeline.size -= 1
        for index in range(timeline.first + offset, timeline.first + timeline.size):
            _copy_step(store, index + 1, index)


@jit_kernel
def _copy_step(store: Store, source: int, target: int) -> None:
    store.steps[target].time_s, store.steps[target].free = store.steps[source].time_s, store.steps[source].free
