"""The example site, with its dates shifted to the present."""

import os
import re
from datetime import UTC, date, datetime
from importlib.resources import files
from pathlib import Path

from flows.errors import InputError, wrap_input_errors

PACKAGED_START_DATE = date(2026, 3, 2)  # of the traces in joulery_data/example
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d(?=T)")


def write_example_site(directory: Path | str, start_date: date | None = None) -> Path:
    """Write the example's site file and synthetic traces.

    The traces end at 19:00 UTC on the day after `start_date`, so the plan has not expired at any time of that day.
    Shifting by whole days keeps every time of day, and with it the results, except where a month ends in the plan.

    Args:
        directory: The output directory, which is created if needed.
        start_date: The date on which the traces start. By default the current date in UTC.

    Returns:
        The path of the site file.

    Raises:
        InputError: If one of the files exists already, or `directory` cannot be written.
    """
    directory = Path(directory)
    offset = (start_date or datetime.now(UTC).date()) - PACKAGED_START_DATE
    sources = [source for source in (files("joulery_data") / "example").iterdir() if source.is_file()]
    for name in sorted(source.name for source in sources):
        if os.path.lexists(directory / name):
            raise InputError("it exists already. Choose another directory.", file=directory / name)
    with wrap_input_errors(directory, OSError):
        directory.mkdir(parents=True, exist_ok=True)
        for source in sources:
            text = _ISO_DATE.sub(lambda match: str(date.fromisoformat(match[0]) + offset), source.read_text("utf-8"))
            (directory / source.name).write_text(text, "utf-8")
    return directory / "site.toml"
