"""A linked list of jobs by descending priority and then by ascending key, with no operation that visits every job."""

from typing import Annotated

from optim.control.problem import MAX_PRIORITY
from simcore.batch.state import MAX_JOBS
from simcore.jit import jit_kernel

END = MAX_JOBS  # the sentinel entry, which precedes the first job and follows the last


class Entry:
    """The position of one job. `previous` and `next` stay valid after its removal, so an iteration can continue."""

    is_listed: bool
    priority: int
    key: float
    previous: int
    next: int


class PriorityRun:
    """The consecutive jobs of one priority."""

    count: int
    last: int


class RankedList:
    """The list. A zeroed record is empty."""

    count: int
    runs: Annotated[list[PriorityRun], MAX_PRIORITY + 1]
    entries: Annotated[list[Entry], MAX_JOBS + 1]


@jit_kernel
def get_first_job(ranked: RankedList, max_priority: int) -> int:
    """Return the index of the first job with at most `max_priority`, or END."""
    return ranked.entries[_find_last_job(ranked, max_priority + 1)].next if ranked.count else END


@jit_kernel
def insert_job(ranked: RankedList, index: int, priority: int, key: float) -> None:
    """Insert a job that is not listed, after those with the same priority and no higher key."""
    entries, run = ranked.entries, ranked.runs[priority]
    if ranked.count == 0:
        entries[END].next = entries[END].previous = END
    previous = _find_last_job(ranked, priority)
    if run.count == 0 or entries[previous].key <= key:
        run.last = index
    while previous != END and entries[previous].priority == priority and entries[previous].key > key:
        previous = entries[previous].previous
    entry = entries[index]
    entry.is_listed, entry.priority, entry.key = True, priority, key
    entry.previous, entry.next = previous, entries[previous].next
    entries[previous].next = entries[entry.next].previous = index
    run.count += 1
    ranked.count += 1


@jit_kernel
def remove_job(ranked: RankedList, index: int) -> bool:
    """Remove a job, and return whether it was listed."""
    entry = ranked.entries[index]
    if not entry.is_listed:
        return False
    run, entry.is_listed = ranked.runs[entry.priority], False
    ranked.entries[entry.previous].next, ranked.entries[entry.next].previous = entry.next, entry.previous
    if run.last == index:
        run.last = entry.previous
    run.count -= 1
    ranked.count -= 1
    return True


@jit_kernel
def _find_last_job(ranked: RankedList, priority: int) -> int:
    """Return the last job with at least `priority`, or END."""
    last = ranked.entries[END].previous
    if last == END or ranked.entries[last].priority >= priority:
        return last
    for higher in range(priority, ranked.entries[ranked.entries[END].next].priority + 1):
        if ranked.runs[higher].count:
            return ranked.runs[higher].last
    return END
