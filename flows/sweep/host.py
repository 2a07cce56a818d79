"""One machine's part in a sweep: its copy of the input files, and the processes that run scenarios on them.

A scenario never runs in the caller's process, so that its crash, as for lack of memory, affects no other.
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path
from threading import Lock
from typing import Any

from flows.input_file import InputFrame, attach_options, get_file_options
from flows.sweep.measures import RunMeasures
from flows.sweep.pickling import map_values
from flows.sweep.worker import Job

# The runs together use all cores, so threads within a run would only contend.
_SINGLE_THREAD_ENVIRONMENT = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1")
# The resource tracker of a killed worker removes Pyomo's semaphore, and would warn about it after Ctrl-C.
_IGNORE_LEAKED_SEMAPHORE = "ignore:resource_tracker:UserWarning"
_EXIT_TIMEOUT_S = 5.0


class Host:
    """A thread-safe pool of worker processes, which are reused because they take seconds to start."""

    def __init__(self, files: Mapping[Path, bytes]) -> None:
        self._directory = tempfile.TemporaryDirectory(prefix="joulery-")
        self._copies: dict[Path, Path] = {}
        for number, (path, content) in enumerate(files.items()):
            if isinstance(path, InputFrame):
                self._copies[path] = InputFrame(path.setting, content)
                continue
            self._copies[path] = copy = Path(self._directory.name, str(number), path.name)
            copy.parent.mkdir()
            copy.write_bytes(content)
        self._lock, self._is_closed = Lock(), False
        self._processes: list[_WorkerProcess] = []
        self._idle_processes: list[_WorkerProcess] = []

    def run_job(self, job: Job) -> RunMeasures:
        """Run `job` on the copies of its files."""
        process, original_paths = self._acquire_process(), {copy: path for path, copy in self._copies.items()}
        site = map_values(job.site, self._replace_path)
        try:
            process.connection.send(job._replace(site=site, original_paths=original_paths))
            result: RunMeasures = process.connection.recv()
        except EOFError, OSError:
            return RunMeasures(error=process.describe_exit())
        self._idle_processes.append(process)
        return result

    def close(self) -> None:
        """End all processes, killing those with a running job, and delete the copies."""
        with self._lock:
            self._is_closed = True
        for process in self._processes:
            if process in self._idle_processes:  # a kill would lose its buffered output, and leak Pyomo's semaphore
                process.connection.close()
            else:
                process.popen.kill()
        deadline_s = time.monotonic() + _EXIT_TIMEOUT_S
        for process in self._processes:
            with suppress(subprocess.TimeoutExpired):
                process.popen.wait(max(deadline_s - time.monotonic(), 0))
            process.popen.kill()
            process.popen.wait()
        self._directory.cleanup()

    def _acquire_process(self) -> _WorkerProcess:
        with self._lock:
            if self._is_closed:
                raise RuntimeError("the sweep has ended")
            if self._idle_processes:
                return self._idle_processes.pop()
            self._processes.append(_WorkerProcess())
            return self._processes[-1]

    def _replace_path(self, value: Any) -> Any:
        if isinstance(value, Path):
            return attach_options(self._copies.get(value, value), get_file_options(value))
        return value


class _WorkerProcess:
    """Dask's workers may not start a `multiprocessing` process, which would also run the user's script again."""

    def __init__(self) -> None:
        self.connection, worker_connection = Pipe()
        with worker_connection:
            arguments = map(str, [worker_connection.fileno(), os.getpid()])
            self.popen = subprocess.Popen(
                [sys.executable, "-P", "-W", _IGNORE_LEAKED_SEMAPHORE, "-m", "flows.sweep.worker", *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=[worker_connection.fileno()],
                env=os.environ | _SINGLE_THREAD_ENVIRONMENT,
                process_group=0,  # Ctrl-C goes to the sweep, which then kills this process
            )

    def describe_exit(self) -> str:
        """Wait for the process, and say why it ended."""
        self.connection.close()
        status = self.popen.wait()
        if status == -signal.SIGKILL:
            return "Its process was killed, as happens when memory runs out. Run fewer at once."
        return f"Its process died ({signal.strsignal(-status) if status < 0 else f'exit status {status}'})."
