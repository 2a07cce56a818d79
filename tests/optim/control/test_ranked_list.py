"""The ranked list, against a sorted Python list."""

import numpy as np

from optim.control.ranked_list import END, RankedList, get_first_job, insert_job, remove_job
from simcore.jit import allocate_record, jit_entry_point


@jit_entry_point
def toggle_job(memory, index, priority, key, max_priority):
    """Remove the job if it is listed, and otherwise insert it. Return the first job with at most `max_priority`."""
    if not remove_job(memory[0], index):
        insert_job(memory[0], index, priority, key)
    return get_first_job(memory[0], max_priority)


def test_order_matches_stable_sort_after_random_updates():
    rng, memory, ranks = np.random.default_rng(0), allocate_record(RankedList), {}
    next_indices = memory[0]["entries"]["next"]
    for index, priority, key, max_priority in rng.integers(0, [12, 5, 3, 5], (400, 4)).tolist():
        first = toggle_job(memory, index, priority, float(key), max_priority)
        if not ranks.pop(index, None):
            ranks[index] = (-priority, key)
        expected = sorted(ranks, key=ranks.get)
        assert next_indices[[END, *expected]].tolist() == [*expected, END]
        assert first == next((job for job in expected if -ranks[job][0] <= max_priority), END)
