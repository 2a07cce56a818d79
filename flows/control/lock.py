"""The lock that allows one controller for each cluster."""

import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from flows.errors import InputError, wrap_input_errors


def get_cluster_name(configuration: Mapping[str, str]) -> str:
    """Return the ClusterName in Slurm's `configuration`, as a valid file name."""
    return re.sub(r"[^\w-]", "_", configuration.get("ClusterName", "")) or "cluster"


def get_lock_path(configuration: Mapping[str, str]) -> Path:
    """Return the path of the cluster's lock, which does not depend on the site file or the output directory.

    It is in StateSaveLocation, which the primary and backup slurmctld hosts share and which users cannot write to.
    A host without that directory has a lock of its own.
    """
    candidates = [configuration.get("StateSaveLocation", ""), "/run/lock"]
    directory = next((path for path in candidates if os.path.isdir(path)), tempfile.gettempdir())  # noqa: PTH112
    return Path(directory) / f"joulery-control-{get_cluster_name(configuration)}.lock"


@contextmanager
def acquire_cluster_lock(configuration: Mapping[str, str]) -> Iterator[None]:
    """Hold the cluster's lock, which the kernel releases if the process dies.

    Raises:
        InputError: If another process holds it, or this user cannot create it.
    """
    path = get_lock_path(configuration)
    with wrap_input_errors(path, OSError, hint="Run the controller as root or as SlurmUser."):
        try:
            lock = FileLock(path).acquire(blocking=False)
        except Timeout:
            problem = f"another `joulery control` is running for the cluster {get_cluster_name(configuration)}."
            raise InputError(f"{problem} Stop it first.", file=path) from None
    with lock:
        yield
