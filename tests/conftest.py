import gc
import os
import shutil
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import pytest
from filelock import FileLock

# Set before Numba and Prefect are imported. Tests keep out of the user's own Prefect server, history and cache.
os.environ.setdefault("NUMBA_BOUNDSCHECK", "1")
for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
    os.environ.setdefault(name, "1")  # the workers occupy every core, so a thread pool would only spin-wait
os.environ.setdefault("NUMPY_MADVISE_HUGEPAGE", "0")  # a small run would zero 2 MB for each array that it touches
os.environ["PREFECT_HOME"] = PREFECT_HOME = tempfile.mkdtemp(prefix="joulery-tests-")
os.environ["JOULERY_CACHE"] = "off"  # so that no test is served another's results
os.environ["PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL"] = "CRITICAL"
for name in ("PREFECT_API_URL", "PREFECT_PROFILE", "PREFECT_PROFILES_PATH", "PREFECT_SERVER_EPHEMERAL_ENABLED"):
    os.environ.pop(name, None)

from flows.cli import main  # noqa: E402

MIGRATION_SCRIPT = """
import asyncio, gc, sqlite3, sys
gc.disable()
from prefect.server.database import provide_database_interface
asyncio.run(provide_database_interface().create_db())
sqlite3.connect("prefect.db").execute("vacuum into ?", [sys.argv[1]])
"""

pytest_plugins = ["background_dip", "worker_scheduling"]


def pytest_configure():
    gc.set_threshold(50_000)  # as `flows.cli.main` does


def pytest_unconfigure():
    shutil.rmtree(PREFECT_HOME, ignore_errors=True)


@pytest.fixture
def shorten_training(monkeypatch):
    """Limit the iterations of boosting and of the linear model, in tests that do not assert forecast accuracy."""
    monkeypatch.setattr("forecast.models.boosting.MAX_TREES", 10)
    monkeypatch.setattr("forecast.models.linear.ITERATION_COUNT", 3)


@pytest.fixture(scope="session")
def cache_directory(pytestconfig, tmp_path_factory):
    """A directory that persists between sessions, unless pytest's cache is disabled."""
    return pytestconfig.cache.mkdir("joulery") if hasattr(pytestconfig, "cache") else tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="session")
def migrated_database(cache_directory, tmp_path_factory):
    """An empty database of Prefect's server, to copy. It is cached, since migration takes most of a first start."""
    home = tmp_path_factory.mktemp("migration")
    path = cache_directory / f"prefect-{version('prefect')}.db"
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            command, environment = [sys.executable, "-c", MIGRATION_SCRIPT, "copy.db"], {"PREFECT_HOME": str(home)}
            subprocess.run(command, cwd=home, env=os.environ | environment, check=True)
            Path(shutil.move(home / "copy.db", path.with_suffix(".tmp"))).replace(path)
    return path


@pytest.fixture(scope="session")
def migrated_prefect_home(migrated_database):
    """Spare this process's temporary server the migration."""
    if not (path := Path(PREFECT_HOME, "prefect.db")).exists():
        shutil.copy(migrated_database, path)


@pytest.fixture
def record_history(monkeypatch, migrated_prefect_home):
    """Run flows and commands through Prefect's engine, on a temporary server."""
    monkeypatch.setenv("PREFECT_SERVER_EPHEMERAL_ENABLED", "true")


@pytest.fixture(scope="session")
def shared():
    """The directory of public traces and reference answers, which is not part of the project."""
    directory = os.environ.get("JOULERY_SHARED")
    if not directory or not Path(directory).is_dir():
        pytest.skip("JOULERY_SHARED does not name the directory of traces and reference answers")
    return Path(directory).resolve()


class CommandResult(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def joulery(capsys):
    """Runs the command in this process."""

    def run_command(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        return CommandResult(exit_info.value.code, *capsys.readouterr())

    return run_command
