"""Starts and stops a Prefect server on 127.0.0.1."""

import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import httpx
from prefect.settings import PREFECT_API_AUTH_STRING, PREFECT_API_URL, temporary_settings
from tenacity import RetryError, Retrying, retry_if_exception_type, stop_after_delay, wait_fixed

from flows.errors import InputError, wrap_input_errors, wrap_setting_errors
from flows.orchestration.credentials import SERVER_AUTH_VARIABLE
from flows.outputs.served_directory import create_state_directory

HOST, DEFAULT_PORT = "127.0.0.1", 4200
_START_TIMEOUT_S, _STOP_TIMEOUT_S = 300.0, 10.0
_MIN_FREE_BYTES = 8 << 20  # for a new database and its write-ahead log


@dataclass(frozen=True)
class Server:
    """A server process, with its password, and the file beside its database that receives its output."""

    port: int
    process: subprocess.Popen[bytes]
    log_path: Path
    auth_string: str = field(repr=False)
    is_temporary: bool

    @property
    def address(self) -> str:
        """The URL of its UI."""
        return f"http://{HOST}:{self.port}"

    @property
    def api_url(self) -> str:
        """The URL of its API."""
        return f"{self.address}/api"

    @property
    def has_stopped(self) -> bool:
        """Whether the process has exited."""
        return self.process.poll() is not None

    def configure_clients(self) -> AbstractContextManager[object]:
        """Give Prefect's clients its URL and password within the block."""
        return temporary_settings({PREFECT_API_URL: self.api_url, PREFECT_API_AUTH_STRING: self.auth_string})

    def check_free_space(self) -> None:
        """Raise `InputError` if the directory of its database is full."""
        _check_free_space(self.log_path.parent, self.is_temporary)

    def check_running(self) -> None:
        """Raise `InputError` if the process has exited."""
        if self.has_stopped:
            self._raise_failure(f"has stopped, with status {self.process.returncode}")

    def wait_until_healthy(self) -> None:
        """Poll the server until it responds. Raise `InputError` if it exits or does not start in time."""
        is_starting = retry_if_exception_type(httpx.TransportError)
        try:
            for attempt in Retrying(retry=is_starting, wait=wait_fixed(0.2), stop=stop_after_delay(_START_TIMEOUT_S)):
                with attempt:
                    self.check_running()
                    httpx.get(f"{self.api_url}/health", trust_env=False)
        except RetryError:
            self._raise_failure(f"did not start in {_START_TIMEOUT_S:.0f} s")

    def _raise_failure(self, problem: str) -> None:
        self.check_free_space()
        has_log = self.log_path.is_file() and self.log_path.stat().st_size
        hint = f"See {self.log_path}." if has_log else "It logged nothing, as when it is killed for lack of memory."
        raise InputError(f"Prefect's server {problem}. {hint}") from None


@contextmanager
def launch_server(
    environment: Mapping[str, str],
    port: int | None,
    auth_string: str,
    log_path: Path,
    output_directory: Path | None = None,
) -> Iterator[Server]:
    """Run a server within the block.

    Args:
        environment: The environment of its process.
        port: Its port: 0 for a free one, or None for `DEFAULT_PORT` if that is free.
        auth_string: The "user:password" that it requires.
        log_path: The file for its output, in its home directory.
        output_directory: That of the site whose reports it serves. Without one it is temporary: it runs without the
            UI and the scheduler.
    """
    is_temporary = output_directory is None
    _check_free_space(log_path.parent, is_temporary)
    with _open_listener(port) as listener, log_path.open("wb") as log:
        port = listener.getsockname()[1]
        origins = {"PREFECT_SERVER_CORS_ALLOWED_ORIGINS": f"http://{HOST}:{port}"}  # Prefect would allow any web page
        arguments = [str(listener.fileno()), *([str(output_directory)] if output_directory else [])]
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "flows.orchestration.server_process", *arguments],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            pass_fds=[listener.fileno()],
            cwd=None if is_temporary else log_path.parent,  # away from the .env or prefect.toml of the user's server
            env={
                **origins,
                **environment,
                "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "WARNING",
                SERVER_AUTH_VARIABLE: auth_string,
            },
            start_new_session=True,  # so that it outlives a terminal's Ctrl-C, and records how the last run ended
        )
    with process:
        try:
            (server := Server(port, process, log_path, auth_string, is_temporary)).wait_until_healthy()
            yield server
        finally:
            process.terminate()
            try:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_STOP_TIMEOUT_S)
            finally:
                process.kill()


def launch_dedicated_server(
    output_directory: Path, port: int | None, auth_string: str, retention_s: float
) -> AbstractContextManager[Server]:
    """Run the server of `joulery serve`. Its database is its own, so that pruning it loses no other runs."""
    home = create_state_directory(output_directory := output_directory.absolute()) / "prefect"
    with wrap_input_errors(home, OSError, hint="Free some space, or choose another --out."):
        home.mkdir(exist_ok=True)
    defaults = {
        "PREFECT_SERVER_UI_API_URL": "/api",  # which also holds at the other end of a tunnel
        "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(home / "ui"),  # Prefect would write into its installation
        "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
        "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL": "1",  # so that the graph follows a live run
        "PREFECT_SERVER_SERVICES_DB_VACUUM_ENABLED": "events,flow_runs",
        "PREFECT_SERVER_SERVICES_DB_VACUUM_RETENTION_PERIOD": f"{retention_s:.0f}",
        "PREFECT_SERVER_SERVICES_DB_VACUUM_ORPHAN_CLEANUP_LOOP_SECONDS": "3600",
        "PREFECT_SERVER_EVENTS_RETENTION_PERIOD": f"PT{retention_s:.0f}S",
    }
    database_prefixes = ("PREFECT_PROFILE", "PREFECT_API_DATABASE", "PREFECT_SERVER_DATABASE")
    inherited = {name: value for name, value in os.environ.items() if not name.upper().startswith(database_prefixes)}
    environment = defaults | inherited | {"PREFECT_HOME": str(home)}
    return launch_server(environment, port, auth_string, home / "server.log", output_directory)


def _check_free_space(home: Path, is_temporary: bool) -> None:
    """Only a write detects a quota. A server on a full disk cannot log why it fails."""
    problem = f"Prefect's server cannot write {_MIN_FREE_BYTES >> 20} MiB for its database here"
    hint = f"Free some space, or {'set PREFECT_HOME to another directory' if is_temporary else 'choose another --out'}."
    with wrap_input_errors(home, OSError, problem=problem, hint=hint), tempfile.TemporaryFile(dir=home) as file:
        file.write(bytes(_MIN_FREE_BYTES))


def _open_listener(port: int | None) -> socket.socket:
    if port is None:
        with suppress(OSError):
            return socket.create_server((HOST, DEFAULT_PORT))
    with wrap_setting_errors(f"--port {port}", OSError, hint="Choose another port, or leave it out."):
        return socket.create_server((HOST, port or 0))
