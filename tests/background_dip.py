"""A pytest plugin that runs `benchmarks.control_dip short` beside the other tests, since it mostly sleeps.

The main pytest process starts the run once a test that needs it is collected. Those tests run last, in any worker.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from slurm_cluster import find_unavailable_reason, wait_until

TEST_MODULE = "test_control_dip.py"
_DIRECTORY_VARIABLE = "JOULERY_TEST_DIP_DIRECTORY"
_PROCESS = pytest.StashKey[subprocess.Popen | None]()


def is_worker(config):
    return hasattr(config, "workerinput")


def start_run(config, node_ids):
    if _PROCESS in config.stash or config.option.collectonly or not any(TEST_MODULE in name for name in node_ids):
        return
    script = '"$0" -m benchmarks.control_dip short >"$1/figures.json" 2>"$1/log"; touch "$1/finished"'
    config.stash[_PROCESS] = (
        None
        if find_unavailable_reason()
        else subprocess.Popen(
            ["sh", "-c", script, sys.executable, os.environ[_DIRECTORY_VARIABLE]],
            cwd=config.rootpath,
            stdin=subprocess.DEVNULL,
            process_group=0,
        )
    )


def pytest_configure(config):
    if not is_worker(config):
        os.environ[_DIRECTORY_VARIABLE] = tempfile.mkdtemp(prefix="joulery-dip-")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name == TEST_MODULE)


def pytest_collection_finish(session):
    if not is_worker(session.config):
        start_run(session.config, [item.nodeid for item in session.items])


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_node_collection_finished(node, ids):
    start_run(node.config, ids)


def pytest_unconfigure(config):
    if process := config.stash.get(_PROCESS, None):
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGINT)
        process.wait()
    if not is_worker(config):
        shutil.rmtree(os.environ[_DIRECTORY_VARIABLE], ignore_errors=True)


@pytest.fixture(scope="session")
def slurm_available():
    """Skip the test if this host cannot run Slurm's daemons."""
    if reason := find_unavailable_reason():
        pytest.skip(reason)


@pytest.fixture(scope="session")
def dip_figures(slurm_available):
    """Wait for the background run, and return its figures."""
    directory = Path(os.environ[_DIRECTORY_VARIABLE])
    wait_until((directory / "finished").exists, "benchmarks.control_dip", timeout_s=420)
    output = (directory / "figures.json").read_text()
    assert output, (directory / "log").read_text()
    return json.loads(output)
