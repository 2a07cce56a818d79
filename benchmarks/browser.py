"""Starts the installed Chromium through Playwright, for the browser tests and the report benchmark."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from benchmarks.common import UnavailableError

if TYPE_CHECKING:
    from playwright.sync_api import Browser

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
MISSING_CHROMIUM = "Chromium is not on PATH. On Debian: apt-get install chromium."
_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextmanager
def launch_browser() -> Iterator[Browser]:
    """Yield a headless Chromium that resolves no host but 127.0.0.1. Raise `UnavailableError` if there is none."""
    from playwright.sync_api import sync_playwright

    if not CHROMIUM:
        raise UnavailableError(MISSING_CHROMIUM)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=CHROMIUM, args=_FLAGS) as browser:
        yield browser
