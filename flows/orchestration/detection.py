"""Rules out a configured Prefect server without importing Prefect, which takes over a second."""

import os
import sys
import tomllib
from contextlib import suppress
from pathlib import Path

EPHEMERAL_VARIABLE = "PREFECT_SERVER_EPHEMERAL_ENABLED"
_VARIABLES = {"PREFECT_API_URL", "PREFECT_PROFILE", "PREFECT_PROFILES_PATH", EPHEMERAL_VARIABLE}


def may_request_history() -> bool:
    """Return False if no source of Prefect's settings could name a server. Otherwise only Prefect can tell."""
    home = Path(os.environ.get("PREFECT_HOME") or "~/.prefect").expanduser()
    paths = [Path(".env"), Path("prefect.toml"), home / "profiles.toml"]
    if "prefect" in sys.modules or _VARIABLES & {*map(str.upper, os.environ)} or any(map(os.path.exists, paths)):
        return True
    with suppress(OSError, ValueError), Path("pyproject.toml").open("rb") as file:
        return "prefect" in tomllib.load(file).get("tool", ())
    return False
