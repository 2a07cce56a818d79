"""Identifies the input files of a run that lie in its output directory."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from pydantic import BaseModel


def list_paths(value: object) -> list[Path]:
    """Return every path in `value`, and in the models, mappings and sequences nested in it."""
    if isinstance(value, BaseModel | Mapping):
        return list_paths(list(dict(value).values()))
    if isinstance(value, list | tuple):
        return [path for item in value for path in list_paths(item)]
    return [value] if isinstance(value, Path) else []


def find_input_names(directory: Path, names: Iterable[str], input_paths: Iterable[Path]) -> set[str]:
    """Return those of `names`, relative to `directory`, that one of `input_paths` refers to by any path or symlink."""
    input_ids = set(map(_identify_file, input_paths)) - {None}
    return {name for name in names if _identify_file(directory / name) in input_ids}


def _identify_file(path: Path) -> tuple[int, int, int] | None:
    """The parent's inode distinguishes a hard link in another directory, which a replacement does not affect."""
    try:
        status = path.stat()
        return status.st_dev, status.st_ino, Path(os.path.realpath(path)).parent.stat().st_ino
    except OSError, ValueError:
        return None
