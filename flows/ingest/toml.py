"""Reads site files, profiles and queries."""

import re
import tomllib
from pathlib import Path
from typing import Any

from flows.errors import InputError
from flows.ingest.files import read_text

_MAX_BYTES = 1 << 22
# tomllib's memory is quadratic in a key's depth.
_DEEP_KEY = re.compile(r"""(\.[ \t]*(?:[\w-]+|"(?:\\.|[^"\\\n])*"|'[^'\n]*')[ \t]*){100}""")


def read_toml(path: Path) -> dict[str, Any]:
    """Parse the TOML file at `path`.

    Raises:
        InputError: If it cannot be read, is over 4 MiB or is not valid TOML.
    """
    if _DEEP_KEY.search(text := read_text(path, _MAX_BYTES)):
        raise InputError("a key nests over 100 deep, as no setting does. Correct it.", file=path)
    try:
        return tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"this is not valid TOML: {error}. Correct that line; text needs quotes.", file=path) from None
