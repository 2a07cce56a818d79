"""The process in which scenarios run, one after another.

Its arguments are the file descriptor of its connection, and the id of its parent process.
"""

import operator
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Mapping
from contextlib import suppress
from importlib.metadata import version
from multiprocessing.connection import Connection
from pathlib import Path
from threading import Thread
from typing import NamedTuple

from flows.errors import InputError
from flows.exhaustion import describe_exhaustion
from flows.run_config import RunConfig
from flows.runner import compute_results
from flows.sections import Call
from flows.site.site_file import Site
from flows.sweep.measures import RunMeasures, measure_run
from flows.sweep.pickling import unpickle_callables

_PARENT_POLL_S = 0.5


class Job(NamedTuple):
    """One scenario with one seed.

    Attributes:
        name: Its name in Prefect's UI.
        site: The scenario's site, with its callables pickled.
        seed: Its seed.
        call_cached: Calls a step through the result cache; None for no cache.
        joulery_version: The version that the worker must have.
        original_paths: The user's path for each copy of an input file, for messages.
    """

    name: str
    site: Site
    seed: int
    call_cached: Call | None
    joulery_version: str
    original_paths: Mapping[Path, Path] = {}


def exit_with_parent(parent_pid: int) -> None:
    """End this process once `parent_pid` is not its parent. After a SIGKILL, the sweep cannot end its running jobs."""
    while os.getppid() == parent_pid:
        time.sleep(_PARENT_POLL_S)
    os._exit(1)


def serve_jobs(descriptor: int) -> None:
    """Answer each job on the connection `descriptor`, until it closes."""
    with Connection(descriptor) as connection, suppress(EOFError, ConnectionError):
        while True:
            connection.send(execute_job(connection.recv()))


def execute_job(job: Job) -> RunMeasures:
    """Run `job`, and report any exception as its error."""
    if version("joulery") != job.joulery_version:
        return RunMeasures(error=f"The worker has Joulery {version('joulery')}. Install {job.joulery_version} there.")
    try:
        with tempfile.TemporaryDirectory() as directory:  # empty, so that no saved model is reused
            site = unpickle_callables(job.site)
            config = RunConfig(site.sections, Path(directory), job.seed, site, bool(job.call_cached))
            return measure_run(config, compute_results(config, job.call_cached or operator.call))
    except InputError as error:
        error.file = error.file and job.original_paths.get(Path(error.file), error.file)
        return RunMeasures(error=str(error))
    except Exception as error:
        if cause := describe_exhaustion(error):
            return RunMeasures(error=cause)
        frame = traceback.extract_tb(error.__traceback__)[-1]
        message = f"{error!r}, at {frame.filename}, line {frame.lineno}."
        return RunMeasures(error=" ".join([message, *getattr(error, "__notes__", ())]))


if __name__ == "__main__":
    Thread(target=exit_with_parent, args=(int(sys.argv[2]),), daemon=True).start()
    serve_jobs(int(sys.argv[1]))
