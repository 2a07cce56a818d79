"""The priority queue of a pool's cores against a linear search."""

import numpy as np
import pytest

from simcore.arrivals import Workload
from simcore.fleet.pool import Pool
from simcore.fleet.queue import PoolQueue
from simcore.hardware import ServerType
from simcore.jit import INFINITE_TIME
from simcore.jobs import Job, Role

RUN_S = 4.0


@pytest.mark.parametrize("seed", range(6))
def test_each_task_starts_on_the_core_that_has_been_available_longest(seed):
    """Bursts between idle periods cluster the keys, fast servers end tasks within a batch, and odd seeds have ties."""
    rng = np.random.default_rng(seed)
    core_counts, speeds = rng.integers(1, 80, 6), rng.choice([0.25, 1, 8], 6)
    servers = tuple(
        ServerType(cores=int(cores), speed=speed, idle_w=1, peak_w=2)
        for cores, speed in zip(core_counts, speeds, strict=True)
    )
    counts = rng.choice([0, 5, 300], 60, p=[0.7, 0.2, 0.1])
    offsets_s = np.zeros(counts.sum()) if seed % 2 else rng.uniform(0, 0.1, counts.sum())
    arrivals_s = np.sort(np.repeat(10.0 * np.arange(60), counts) + offsets_s)
    pool = Pool(servers=servers, job=Job(roles={"web": Role(run_s=RUN_S)}))
    queue = PoolQueue(pool, Workload(counts[None], 10.0, times_s=[arrivals_s]), 0)

    core_servers = np.repeat(np.arange(6), core_counts)
    busy_until_s, keys_s = np.zeros(len(core_servers)), np.full(len(core_servers), INFINITE_TIME)
    expected_busy_s, expected_latency_s, job = np.zeros(6), 0.0, 0
    for now_s in np.arange(0.0, 3000.0, 25.0):
        server, is_available = int(rng.integers(6)), bool(rng.random() < 0.7)
        queue.set_availability(server, is_available)
        queue.advance_time(now_s + 25)
        is_changed = core_servers == server
        keys_s[is_changed] = np.maximum(busy_until_s[is_changed], now_s) if is_available else INFINITE_TIME
        while job < len(arrivals_s) and (start_s := max(arrivals_s[job], keys_s.min(), now_s)) < now_s + 25:
            core = keys_s.argmin()
            duration_s = RUN_S / speeds[core_servers[core]]
            keys_s[core] = busy_until_s[core] = start_s + duration_s
            expected_busy_s[core_servers[core]] += duration_s
            expected_latency_s += keys_s[core] - arrivals_s[job]
            job += 1

    latencies = queue.read_latencies()
    assert latencies.jobs == latencies.bins.sum() == job == len(arrivals_s)
    assert latencies.total_s == expected_latency_s
    np.testing.assert_array_equal(queue.measure_busy_s(), expected_busy_s)
