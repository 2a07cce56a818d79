"""The priority queue of a pool's available cores, by key and then by index, in amortized constant time.

A core's key increases with the time from which it is available. The cores with a key up to `Engine.max_batch_key` are
bucket-sorted into a batch. A task nearly always ends after that bound, so its core needs no order until the next batch
is built. The few that receive a key within the bound go into a tournament tree.
"""

from typing import Any

import numpy as np

from simcore.fleet.state import Engine
from simcore.jit import NONE, jit_inline_kernel, jit_kernel

UNAVAILABLE_KEY = 0x7FF << 52  # the bits of infinity
BUCKETS_PER_CORE = 2  # at most
_UNORDERED, _IN_BATCH, _IN_TREE = range(3)  # the values of `Core.location`
_MAX_INSERTION_SHIFTS = 16  # bounds the insertion sort if the keys cluster in a few buckets


@jit_inline_kernel
def encode_key(engine: Engine, time_s: float) -> int:
    """Return an integer that increases with `time_s`: non-negative floats have the same order as their bits."""
    return np.float64(time_s - engine.origin_s).view(np.int64)  # type: ignore[return-value]


@jit_inline_kernel
def find_first_core(engine: Engine, cores: Any, tree: Any, batch: Any) -> int:
    """Return the core with the lowest key, or NONE if every key is UNAVAILABLE_KEY. Ties go to the lower index."""
    root = tree[1]
    while True:
        if engine.batch_start < engine.batch_stop:
            entry = batch[engine.batch_start]
            if cores[entry.core].location == _IN_BATCH:
                if root.key > entry.key or (root.key == entry.key and root.core > entry.core):
                    return int(entry.core)
                return int(root.core)
            engine.batch_start += 1
        elif root.key != UNAVAILABLE_KEY:
            return int(root.core)
        elif engine.core_limit:
            _build_batch(engine, cores, tree, batch)
        else:
            return NONE


@jit_inline_kernel
def set_core_key(engine: Engine, cores: Any, tree: Any, core: int, key: int) -> None:
    """Set the key of `core`, which must be below `engine.core_limit` unless `key` is UNAVAILABLE_KEY."""
    record = cores[core]
    record.key = key
    if key <= engine.max_batch_key:
        record.location = _IN_TREE
        _update_tree(tree, core, key)
    else:
        if record.location == _IN_TREE:
            _update_tree(tree, core, UNAVAILABLE_KEY)
        record.location = _UNORDERED


@jit_kernel
def _build_batch(engine: Engine, cores: Any, tree: Any, batch: Any) -> None:
    """Sort the cores that are available within `engine.batch_window_s` of the next start. Both orders must be empty."""
    while engine.core_limit and cores[engine.core_limit - 1].key == UNAVAILABLE_KEY:
        engine.core_limit -= 1
    core_limit = engine.core_limit
    if not core_limit:
        return
    min_key = cores[0].key
    for core in range(core_limit):
        min_key = min(min_key, cores[core].key)
    start_s = max(engine.origin_s + np.int64(min_key).view(np.float64), engine.now_s)
    key_span = max(encode_key(engine, start_s + engine.batch_window_s) - min_key, 1)
    # A bucket's width is the power of two above `min_width`, which is read from its binary exponent.
    min_width = np.float64(key_span / (BUCKETS_PER_CORE * (core_limit + 1)))
    shift = max((int(min_width.view(np.int64)) >> 52) - 1022, 0)
    bucket_count = key_span >> shift
    engine.max_batch_key = min_key + (bucket_count << shift) - 1
    # A stable counting sort. One more bucket takes all higher keys, which avoids an unpredictable branch.
    for bucket in range(bucket_count + 1):
        batch[bucket].bucket_offset = 0
    for core in range(core_limit):
        batch[min((cores[core].key - min_key) >> shift, bucket_count)].bucket_offset += 1
    entry_count = core_limit - batch[bucket_count].bucket_offset
    offset = 0
    for bucket in range(bucket_count + 1):
        offset, batch[bucket].bucket_offset = offset + batch[bucket].bucket_offset, offset
    for core in range(core_limit):
        key = cores[core].key
        header = batch[min((key - min_key) >> shift, bucket_count)]
        entry = batch[header.bucket_offset]
        entry.key, entry.core = key, core
        header.bucket_offset += 1
    _sort_batch(engine, cores, tree, batch, entry_count)


@jit_inline_kernel
def _sort_batch(engine: Engine, cores: Any, tree: Any, batch: Any, entry_count: int) -> None:
    """Complete the order with a stable insertion sort. An entry that would move too far goes into `tree` instead."""
    sorted_count = 0
    for index in range(entry_count):
        key, core = batch[index].key, batch[index].core
        if sorted_count >= _MAX_INSERTION_SHIFTS and batch[sorted_count - _MAX_INSERTION_SHIFTS].key > key:
            set_core_key(engine, cores, tree, core, key)
            continue
        position = sorted_count
        while position and batch[position - 1].key > key:
            batch[position].key, batch[position].core = batch[position - 1].key, batch[position - 1].core
            position -= 1
        batch[position].key, batch[position].core, cores[core].location = key, core, _IN_BATCH
        sorted_count += 1
    engine.batch_start, engine.batch_stop = 0, sorted_count


@jit_kernel
def _update_tree(tree: Any, core: int, key: int) -> None:
    """Set the key of `core`. Ties go to the lower index. Masks replace branches, which would be unpredictable."""
    node = np.uint64((len(tree) >> 1) + core)
    one = np.uint64(1)
    tree[node].key = key
    while node > one:
        sibling = tree[node ^ one]
        mask = (sibling.key - np.int64(node & one) - key) >> 63
        key ^= (key ^ sibling.key) & mask
        core ^= (core ^ sibling.core) & mask
        node >>= one
        tree[node].key, tree[node].core = key, core
