"""The directory of a site that is planned on a schedule: the last run that passed, and the last one that failed."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from flows.errors import InputError, wrap_input_errors
from flows.outputs.run_directory import MANIFEST

FAILED_SUBDIRECTORY = "failed"
_STATE_SUBDIRECTORY = ".joulery"


def find_latest_run(output_directory: Path) -> Path:
    """Return the directory of the latest run, whether or not it passed."""
    return max(output_directory, output_directory / FAILED_SUBDIRECTORY, key=_get_written_ns)


def find_paired_directory(directory: Path) -> Path | None:
    """Return the other run directory of a served site: `failed` for the last good run, and the reverse."""
    if directory.name == FAILED_SUBDIRECTORY and (directory.parent / _STATE_SUBDIRECTORY).is_dir():
        return directory.parent
    return directory / FAILED_SUBDIRECTORY if (directory / _STATE_SUBDIRECTORY).is_dir() else None


def create_state_directory(output_directory: Path) -> Path:
    """Create the directory for locks, the history and Prefect's database, which only its owner may read."""
    with wrap_input_errors(output_directory, OSError, hint="Choose another output directory."):
        (directory := output_directory.expanduser() / _STATE_SUBDIRECTORY).mkdir(0o700, parents=True, exist_ok=True)
    return directory


def get_history_directory(output_directory: Path) -> Path:
    """Return the directory of the kept runs, which may not exist yet."""
    return output_directory.expanduser() / _STATE_SUBDIRECTORY / "history"


def create_run_lock(output_directory: Path) -> FileLock:
    """Return the lock that serializes the runs of all processes in `output_directory`."""
    return FileLock(create_state_directory(output_directory) / "run.lock")


@contextmanager
def acquire_serve_lock(output_directory: Path) -> Iterator[None]:
    """Hold the lock of `joulery serve`, or raise `InputError` if another process holds it."""
    try:
        lock = FileLock(create_state_directory(output_directory) / "serve.lock").acquire(blocking=False)
    except Timeout:
        problem = "another `joulery serve` writes here. Stop it, or choose another --out."
        raise InputError(problem, file=output_directory) from None
    with lock:
        yield


def _get_written_ns(directory: Path) -> int:
    return (directory / MANIFEST).stat().st_mtime_ns if (directory / MANIFEST).is_file() else 0
