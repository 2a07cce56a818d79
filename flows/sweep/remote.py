"""The functions that a Dask worker calls. They need no file that is not sent to them."""

import pickle
from threading import Lock

from flows.sweep.host import Host
from flows.sweep.measures import RunMeasures

_hosts: dict[str, Host] = {}  # by sweep id
_lock = Lock()


def run_job(sweep_id: str, files: bytes, job: bytes) -> RunMeasures:
    """Run a job. `files` and `job` are pickled by the sweep, because Dask would traverse their tuples and mappings."""
    with _lock:
        if sweep_id not in _hosts:
            _hosts[sweep_id] = Host(pickle.loads(files))
        host = _hosts[sweep_id]
    return host.run_job(pickle.loads(job)).raise_for_error()


def end_sweep(sweep_id: str) -> None:
    """Stop the processes of a sweep, and delete its files."""
    with _lock:
        if host := _hosts.pop(sweep_id, None):
            host.close()
