"""Connects to the user's Prefect server, or to a temporary one whose history is kept in Prefect's home directory."""

import atexit
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from http import HTTPStatus
from pathlib import Path

import httpx
from filelock import FileLock
from prefect import get_client
from prefect.settings import get_current_settings

from flows.errors import InputError, wrap_input_errors
from flows.orchestration.credentials import CLIENT_AUTH_VARIABLE, generate_auth_string, get_configured_auth_string
from flows.orchestration.detection import EPHEMERAL_VARIABLE
from flows.orchestration.server import Server, launch_server

_HOME_HINT = "Free some space, or set PREFECT_HOME to another directory."
_TEMPORARY_SERVER_DEFAULTS = {
    # A flow waits for this flush at its end. Prefect rounds it down to whole seconds, and at 0 would keep a core busy.
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL": "1",
    # Only the UI needs the catalogue of block types. A stored memo would make a later server skip the registration too.
    "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
    "PREFECT_SERVER_MEMOIZE_BLOCK_AUTO_REGISTRATION": "false",
}
_temporary_api_urls: set[str] = set()


def is_history_requested() -> bool:
    """Return whether the user has configured a server, or has enabled the temporary one in the environment.

    Prefect's default profile enables an ephemeral server too, so its setting alone is no request.
    """
    settings = get_current_settings()
    return bool(settings.api.url) or (EPHEMERAL_VARIABLE in os.environ and settings.server.ephemeral.enabled)


@contextmanager
def connect_to_server() -> Iterator[None]:
    """Within the block, use the user's server or, if Prefect's settings allow one, the temporary server.

    Raises:
        InputError: If the server does not start or respond, or rejects the credentials.
    """
    settings = get_current_settings()
    if settings.api.url:
        check_user_server()
    if settings.api.url or not settings.server.ephemeral.enabled:
        yield
        return
    server = _start_temporary_server()
    try:
        with server.configure_clients():
            yield
    except httpx.HTTPError:
        server.check_running()
        server.check_free_space()
        raise


def check_user_server() -> None:
    """Raise `InputError` unless the server in Prefect's settings answers a request that needs credentials."""
    settings = get_current_settings().api
    server = f"Prefect's server at {re.sub('//[^/]*@', '//', settings.url or '')}"
    hint = "unset PREFECT_API_URL to run without it."
    try:
        with get_client(sync_client=True) as client:
            client.read_flows(limit=1)  # /health needs no password
    except httpx.HTTPStatusError as error:
        if (status := error.response.status_code) not in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            raise InputError(f"{server} answers with HTTP status {status}. Check the URL, or {hint}") from None
        if settings.auth_string:
            problem = f"rejects the password in {CLIENT_AUTH_VARIABLE}. Set it to the server's user:password."
        elif settings.key:
            problem = f"rejects PREFECT_API_KEY. Correct it, or set {CLIENT_AUTH_VARIABLE} to user:password."
        else:
            problem = f"requires a password. Set {CLIENT_AUTH_VARIABLE} to the server's user:password."
        raise InputError(f"{server} {problem}") from None
    except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
        raise InputError(f"{server} does not answer ({error}). Start it, or {hint}") from None


def is_server_temporary() -> bool:
    """Return whether Prefect's current settings point to the temporary server."""
    return get_current_settings().api.url in _temporary_api_urls


@cache
def _start_temporary_server() -> Server:
    """Prefect's own ephemeral server starts seconds later, and outlives a process that is killed."""
    settings, auth_string = get_current_settings(), get_configured_auth_string() or generate_auth_string()
    environment = _TEMPORARY_SERVER_DEFAULTS | dict(os.environ) | settings.to_environment_variables(exclude_unset=True)
    problem = "Prefect's server cannot start"
    with wrap_input_errors(settings.home, OSError, problem=problem, hint=_HOME_HINT), ExitStack() as stack:
        if not _create_writable_directory(home := settings.home):
            home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="joulery-prefect-")))
            environment["PREFECT_HOME"] = str(home)
        with FileLock(home / "joulery-server.lock"):  # two first starts would race in the database migration
            log_path = home / "joulery-server.log"
            server = stack.enter_context(launch_server(environment, 0, auth_string, log_path))
        atexit.register(stack.pop_all().close)
    _temporary_api_urls.add(server.api_url)
    return server


def _create_writable_directory(directory: Path) -> bool:
    """Return whether `directory` now exists and is writable."""
    with suppress(OSError):
        directory.mkdir(0o700, exist_ok=True)
    return directory.is_dir() and os.access(directory, os.W_OK | os.X_OK)
