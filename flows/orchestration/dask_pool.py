"""Runs a sweep's jobs on a Dask cluster."""

import pickle
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from uuid import uuid4

from prefect import task
from prefect.cache_policies import NO_CACHE
from prefect_dask.client import PrefectDaskClient

from flows import progress
from flows.errors import format_option, wrap_setting_errors
from flows.sweep.inputs import SweepInputs
from flows.sweep.measures import RunMeasures
from flows.sweep.remote import end_sweep, run_job
from flows.sweep.worker import Job

_run_job_task = task(cache_policy=NO_CACHE, persist_result=False)(run_job)


@contextmanager
def open_dask_pool(
    address: str, workers_report: bool, jobs: Sequence[Job], inputs: SweepInputs
) -> Iterator[list[Future[RunMeasures]]]:
    """Submit `jobs` to the scheduler at `address`: as Prefect tasks if `workers_report`, and else as plain calls."""
    with wrap_setting_errors(
        format_option("dask"), OSError, ValueError, hint="Start a scheduler, and give it as tcp://HOST:PORT."
    ):
        client = PrefectDaskClient(address, set_as_default=False)
    with client:
        if not client.nthreads():
            progress.logger.info("The Dask cluster has no workers yet; waiting for one")
        # As a task, the files survive the loss of a worker, which scattered data would not. Dask warns of a large task.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            files = client.submit(bytes, pickle.dumps(inputs.files), pure=False)
        sweep_id, pool = uuid4().hex, client.get_executor(pure=False)

        def submit_job(job: Job) -> Future[RunMeasures]:
            function = _run_job_task.with_options(task_run_name=job.name) if workers_report else run_job
            return pool.submit(function, sweep_id, files, pickle.dumps(job))

        try:
            yield [*map(submit_job, jobs)]
        finally:
            with suppress(OSError):  # the scheduler may be gone
                pool.shutdown(wait=False)
                client.run(end_sweep, sweep_id, on_error="ignore")
