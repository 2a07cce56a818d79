"""Runs a sweep's jobs in local processes."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager

import psutil

from flows.sweep.host import Host
from flows.sweep.inputs import SweepInputs
from flows.sweep.measures import RunMeasures
from flows.sweep.worker import Job

_BYTES_PER_RUN = 2 << 30


@contextmanager
def open_local_pool(
    worker_count: int | None, jobs: Sequence[Job], inputs: SweepInputs
) -> Iterator[list[Future[RunMeasures]]]:
    """Start `jobs`, and kill those that have not finished when the block ends."""
    capacity = min(os.process_cpu_count() or 1, psutil.virtual_memory().available // _BYTES_PER_RUN)
    # A user's policy runs from its own directory, beside whatever it imports.
    files = {path: content for path, content in inputs.files.items() if path not in inputs.plugin_paths}
    with ThreadPoolExecutor(worker_count or max(capacity, 1)) as threads, closing(Host(files)) as host:
        yield [threads.submit(host.run_job, job) for job in jobs]
