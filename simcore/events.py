"""The event queue of every engine: an indexed binary min-heap that supports decrease-key."""

from typing import Annotated

from simcore.jit import INFINITE_TIME, jit_kernel

MAX_EVENTS = 1 << 22


class HeapEntry:
    """An event ID and its scheduled time."""

    time_s: float
    event: int


class EventQueue:
    """A priority queue of event IDs below MAX_EVENTS, ordered by time. A zeroed record is an empty queue."""

    size: int
    heap: Annotated[list[HeapEntry], MAX_EVENTS]  # 1-based
    position: Annotated[list[int], MAX_EVENTS]  # heap index by event; 0 if it is not queued


@jit_kernel
def peek_time_s(queue: EventQueue) -> float:
    """Return the time of the earliest event, or INFINITE_TIME if the queue is empty."""
    return queue.heap[1].time_s if queue.size else INFINITE_TIME


@jit_kernel
def schedule_event(queue: EventQueue, event: int, time_s: float) -> None:
    """Insert `event` at `time_s`. If it is already queued, `time_s` must not be later than its current time."""
    index = queue.position[event]
    if index == 0:
        queue.size += 1
        index = queue.size
    while index > 1 and queue.heap[index >> 1].time_s > time_s:
        _store_entry(queue, index, queue.heap[index >> 1].event, queue.heap[index >> 1].time_s)
        index >>= 1
    _store_entry(queue, index, event, time_s)


@jit_kernel
def pop_event(queue: EventQueue) -> int:
    """Remove and return the earliest event of a non-empty queue."""
    heap = queue.heap
    earliest_event = heap[1].event
    event, time_s = heap[queue.size].event, heap[queue.size].time_s
    queue.size -= 1
    index = 1
    while 2 * index <= queue.size:
        # The slot after the last one still contains the entry being sifted down, so it is safe to read.
        child = 2 * index + (heap[2 * index + 1].time_s < heap[2 * index].time_s)
        if heap[child].time_s >= time_s:
            break
        _store_entry(queue, index, heap[child].event, heap[child].time_s)
        index = child
    _store_entry(queue, index, event, time_s)
    queue.position[earliest_event] = 0
    return earliest_event


@jit_kernel
def cancel_event(queue: EventQueue, event: int) -> None:
    """Remove `event` if it is queued."""
    if queue.position[event]:
        schedule_event(queue, event, -INFINITE_TIME)
        pop_event(queue)


@jit_kernel
def _store_entry(queue: EventQueue, index: int, event: int, time_s: float) -> None:
    queue.heap[index].time_s = time_s
    queue.heap[index].event = event
    queue.position[event] = index
