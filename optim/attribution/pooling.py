"""The pooling of similar processes, which bounds the size of the fits that estimate the lag and static power."""

from dataclasses import replace

import numpy as np

from optim.attribution.windows import Window, sum_by_group
from simcore.arrays import Floats, Ints


def pool_processes(window: Window, target_count: int) -> Window:
    """Replace processes that have the same first and last reading by their sum, to leave about `target_count`.

    The total load of each reading is preserved. A window of fewer than `2 * target_count` processes is unchanged. A
    pool has the program of its first process, and processes are pooled in the order of their programs.
    """
    pool_size = len(window.processes) // target_count
    if pool_size < 2:
        return window
    pool, first_process = _assign_pools(window, pool_size)
    keys = window.reading * len(first_process) + pool[window.process]
    is_used = np.bincount(keys) > 0
    reading, process = np.divmod(np.flatnonzero(is_used), len(first_process))

    def sum_by_pool_cell(cell_values: Floats) -> Floats:
        return sum_by_group(keys, cell_values, len(is_used))[is_used]

    programs, program_by_process = np.unique(window.program_by_process[first_process], return_inverse=True)
    return replace(
        window,
        processes=window.processes[first_process],
        programs=window.programs[programs],
        program_by_process=program_by_process,
        is_transient=window.is_transient[first_process],
        is_permanent=window.is_permanent[first_process],
        reading=reading,
        process=process,
        alive=sum_by_pool_cell(window.alive),
        busy_cores=None if window.busy_cores is None else sum_by_pool_cell(window.busy_cores),
        busy_gpus=None if window.busy_gpus is None else sum_by_pool_cell(window.busy_gpus),
        age=sum_by_pool_cell(window.age) / sum_by_pool_cell(np.ones(len(keys))),
    )


def _assign_pools(window: Window, pool_size: int) -> tuple[Ints, Ints]:
    """Return the pool of each process, and the first process of each pool of at most `pool_size`."""
    first_reading = np.full(len(window.processes), len(window.duration_s))
    np.minimum.at(first_reading, window.process, window.reading)
    span = first_reading * (len(window.duration_s) + 1) + np.bincount(window.process)
    order = np.lexsort((window.program_by_process, span))
    is_first = (np.arange(len(order)) - np.searchsorted(span[order], span[order])) % pool_size == 0
    pool = np.empty(len(order), np.int64)
    pool[order] = np.cumsum(is_first) - 1
    return pool, order[is_first]
