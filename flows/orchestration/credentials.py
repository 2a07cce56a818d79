"""The passwords of the Prefect servers that Joulery starts, in Prefect's form "user:password"."""

import os
import secrets
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

from prefect.settings import get_current_settings

from flows.errors import InputError, wrap_input_errors

SERVER_AUTH_VARIABLE, CLIENT_AUTH_VARIABLE = "PREFECT_SERVER_API_AUTH_STRING", "PREFECT_API_AUTH_STRING"
_HINT = f"Set XDG_STATE_HOME to a writable directory outside --out, or set {SERVER_AUTH_VARIABLE} to user:password."


def generate_auth_string() -> str:
    """Return a new random password."""
    return f"joulery:{secrets.token_urlsafe(24)}"


def get_configured_auth_string() -> str | None:
    """Return the server password in the user's environment or Prefect profile, unless it is unset or empty."""
    secret = get_current_settings().server.api.auth_string
    return secret.get_secret_value() if secret else None


def find_password_file(output_directory: Path) -> Path:
    """Return the path of the user's password file.

    Raises:
        InputError: If it is within `output_directory`, which users copy and publish.
    """
    path = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state", "joulery", "password").expanduser().absolute()
    if Path(os.path.realpath(path)).is_relative_to(os.path.realpath(output_directory)):
        raise InputError(f"the server's password would be within --out {output_directory}. {_HINT}", file=path)
    return path


def load_or_create_password(path: Path) -> str:
    """Return the password in the file at `path`, which is created with mode 600 if it does not exist.

    Raises:
        InputError: If the file cannot be created or read, is accessible to other users, or is malformed.
    """
    with wrap_input_errors(path, OSError, problem="the server's password file cannot be used", hint=_HINT):
        if not os.path.lexists(path):
            _create_password_file(path)
        status, content = path.stat(), path.read_bytes().strip()
    if status.st_uid != os.geteuid() or status.st_mode & 0o077:
        access = f"mode {stat.S_IMODE(status.st_mode):o}, owner {status.st_uid}"
        hint = "Delete it to get a new password, or make it yours with mode 600."
        raise InputError(f"other users can access the server's password ({access}). {hint}", file=path)
    user, _, password = (auth_string := content.decode("latin-1")).partition(":")
    if not (user and password and auth_string.isascii() and auth_string.isprintable()):
        raise InputError("this is not one ASCII line of user:password. Delete it to get a new password.", file=path)
    return auth_string


def _create_password_file(path: Path) -> None:
    """The file appears with its content and its mode. Of two concurrent first starts, both use the earlier file."""
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as file:
        file.write(f"{generate_auth_string()}\n")
        file.flush()
        os.fsync(file.fileno())
        with suppress(FileExistsError):
            path.hardlink_to(file.name)
