"""Wall time, CPU time and peak memory of a process and its descendants.

As a program, it measures the command in its arguments. It imports little, because a child's peak memory starts from
that of its parent.
"""

import json
import os
import resource
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.common import ROOT

_POLL_INTERVAL_S = 0.1
_SHELL_WRAPPER = ["sh", "-c", '"$@"; exit', "sh"]  # a small parent, so that the peak does not start from this process's
_MAXRSS_BYTES = 1 if sys.platform == "darwin" else 1024


class Usage(NamedTuple):
    """The wall time, CPU time and peak memory of one measurement."""

    wall_s: float
    cpu_s: float
    peak_mb: float


class MeasurementError(Exception):
    """The measured program failed. The message is the tail of its stderr."""


def measure_usage(function: Callable[[], object], include_self: bool = True) -> Usage:
    """Measure a call of `function`, including its child processes.

    The peak is the larger of the tree's summed RSS and the maximum RSS of any one process. It counts this process's
    memory only if `include_self` is set.
    """
    sampler = _MemorySampler(include_self)
    started_s, cpu_s = time.perf_counter(), _get_tree_cpu_s()
    sampler.start()
    try:
        function()
        wall_s = time.perf_counter() - started_s
    finally:
        sampler.done.set()
        sampler.join()
    targets = [resource.RUSAGE_CHILDREN, resource.RUSAGE_SELF] if include_self else [resource.RUSAGE_CHILDREN]
    max_process_bytes = max(resource.getrusage(target).ru_maxrss for target in targets) * _MAXRSS_BYTES
    return Usage(wall_s, _get_tree_cpu_s() - cpu_s - sampler.cpu_s, max(sampler.peak_bytes, max_process_bytes) / 1e6)


def measure_command(command: Sequence[object], directory: Path, **environment: str) -> Usage:
    """Measure `command` in `directory`, with the additional variables in `environment`."""
    return run_measurement_module("measure", command, directory, **environment)[0]


def run_measurement_module(
    module: str, arguments: Sequence[object], directory: Path, **environment: str
) -> list[Usage]:
    """Run a module of this package in a new process, and return what it passed to `print_usages`."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    completed = subprocess.run(
        [*_SHELL_WRAPPER, sys.executable, "-m", f"benchmarks.{module}", *map(str, arguments)],
        cwd=directory,
        env=os.environ | environment | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    if completed.returncode:
        raise MeasurementError(
            completed.stderr.strip()[-2000:] or f"{module} exited with status {completed.returncode}"
        )
    return [Usage(*fields) for fields in json.loads(completed.stdout.splitlines()[-1])]


def print_usages(usages: Sequence[Usage]) -> None:
    """Print `usages` as JSON on the last line of stdout."""
    print(f"\n{json.dumps(usages)}")


def _list_process_tree(include_self: bool) -> list[psutil.Process]:
    descendants = psutil.Process().children(recursive=True)
    return [psutil.Process(), *descendants] if include_self else descendants


def _get_tree_cpu_s() -> float:
    """Return the CPU seconds of the live processes, and of the children that they have reaped."""
    total_s = 0.0
    for process in _list_process_tree(include_self=True):
        with suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            total_s += times.user + times.system + times.children_user + times.children_system
    return total_s


class _MemorySampler(threading.Thread):
    def __init__(self, include_self: bool) -> None:
        super().__init__()
        self.done, self.peak_bytes, self.cpu_s = threading.Event(), 0, 0.0
        self._include_self = include_self

    def run(self) -> None:
        while not self.done.wait(_POLL_INTERVAL_S):
            with suppress(psutil.NoSuchProcess):
                total = sum(process.memory_info().rss for process in _list_process_tree(self._include_self))
                self.peak_bytes = max(self.peak_bytes, total)
        self.cpu_s = time.thread_time()


if __name__ == "__main__":
    try:
        print_usages(
            [
                measure_usage(
                    partial(subprocess.run, sys.argv[1:], stdout=subprocess.DEVNULL, check=True), include_self=False
                )
            ]
        )
    except subprocess.CalledProcessError as error:
        sys.exit(error.returncode)
