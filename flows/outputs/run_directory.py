"""Writes a run's files so that they appear all at once or not at all, and replace no input and no foreign file."""

import hashlib
import json
import math
import os
from collections.abc import Collection, Container, Iterable, Mapping
from contextlib import AbstractContextManager
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from flows import progress
from flows.errors import InputError, wrap_input_errors
from flows.outputs.csv_encoding import serialize_csv
from flows.outputs.input_files import find_input_names
from flows.outputs.transaction import lock_directory

FORMAT = 1
MANIFEST = "run.json"
_HINT = "Choose another output directory."


def hash_file(path: Path) -> str:
    """Return the SHA-256 of the file at `path`, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def check_output_directory(
    directory: Path, names: Collection[str], input_paths: Collection[Path] = (), reusable_names: Collection[str] = ()
) -> None:
    """Check, before the work, that a run could publish its files.

    Args:
        directory: The run directory.
        names: The relative path of every file that the run may write.
        input_paths: The run's input files.
        reusable_names: Those of `names` that may be inputs, because the run normally writes back what it read.

    Raises:
        InputError: If `directory` cannot be written, or one of `names` is an input or was not written by Joulery.
    """
    with _wrap_write_errors(directory):
        _check_writable(Path(os.path.realpath(directory)))
        if directory.is_dir():
            with lock_directory(directory):
                input_names = find_input_names(directory, [*names, MANIFEST], input_paths)
                if overwritten_names := input_names.difference(reusable_names):
                    problem = "this input would be overwritten by a result. Use a copy, or another output directory."
                    raise InputError(problem, file=directory / min(overwritten_names))
                _check_names(directory, [name for name in names if name not in input_names], _list_run_files(directory))


def publish_run(
    directory: Path,
    files: Mapping[str, pd.DataFrame | bytes],
    manifest: Mapping[str, Any],
    input_paths: Collection[Path] = (),
) -> None:
    """Atomically replace the previous run's files. One that the user has edited is kept under another name.

    Args:
        directory: The run directory.
        files: The content of each file, by relative path. A data frame is written as CSV.
        manifest: The entries of run.json besides its format and the hashes of `files`.
        input_paths: The run's input files, which are left untouched. One that is not in `files` ceases to be a result.
            If one is in `files` with other content, that content is written under another name.

    Raises:
        InputError: If the files cannot be written. The previous run then stands.
    """
    with _wrap_write_errors(directory), lock_directory(directory) as transaction:
        listed_hashes = _list_run_files(directory)
        input_names = find_input_names(directory, [*listed_hashes, *files], input_paths)
        old_hashes = {name: hashes for name, hashes in listed_hashes.items() if name not in input_names}
        new_hashes = {name: hashes for name, hashes in listed_hashes.items() if name in input_names and name in files}
        _check_names(directory, [name for name in files if name not in input_names], old_hashes)
        for name, content in files.items():
            data = content if isinstance(content, bytes) else serialize_csv(content)
            digest, written_name = hashlib.sha256(data).hexdigest(), name
            if name in input_names:
                if digest == hash_file(directory / name):
                    continue
                written_name = _choose_unused_name(directory, name, "new", old_hashes)
                progress.logger.warning("%s is an input, so the result is in %s", directory / name, written_name)
            transaction.write_file(written_name, data)
            new_hashes[written_name] = [digest]
            del data  # before the next table is serialized
        transaction.write_file(
            MANIFEST, serialize_json({"joulery_run_format": FORMAT, **manifest, "files": new_hashes})
        )
        for name, hashes in old_hashes.items():
            if (digest := hash_file(directory / name)) not in hashes:
                transaction.keep_file_as(name, _choose_unused_name(directory, name, f"edited-{digest[:8]}"))
        transaction.commit([*old_hashes, MANIFEST] if (directory / MANIFEST).exists() else old_hashes)


def unlist_inputs(directory: Path, input_paths: Collection[Path], result_names: Container[str]) -> None:
    """Remove `input_paths` from the results of the run in `directory`, except those that are among `result_names`."""
    if not (directory / MANIFEST).is_file():
        return
    with _wrap_write_errors(directory), lock_directory(directory) as transaction:
        manifest = read_manifest(directory)
        names = [name for name in manifest["files"] if name not in result_names]
        if input_names := find_input_names(directory, names, input_paths):
            files = {name: hashes for name, hashes in manifest["files"].items() if name not in input_names}
            transaction.write_file(MANIFEST, serialize_json(manifest | {"files": files}))
            transaction.commit([MANIFEST])


def read_manifest(directory: Path, hint: str = _HINT) -> dict[str, Any]:
    """Read the run.json of `directory`. Raise `InputError`, with `hint`, if it is damaged or of a newer format."""
    path = directory / MANIFEST
    try:
        manifest = json.loads(path.read_bytes())
        is_newer = manifest["joulery_run_format"] > FORMAT
        files = {} if is_newer else {name: list(hashes) for name, hashes in manifest["files"].items()}
    except OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError:
        raise InputError(f"this is not the record of a Joulery run. {hint}", file=path) from None
    if is_newer:
        raise InputError(f"a newer Joulery wrote this run. Upgrade, or {hint[0].lower()}{hint[1:]}", file=path)
    return manifest | {"files": files}


def serialize_json(value: Any) -> bytes:
    """Serialize `value` as indented, strict JSON."""
    return (
        json.dumps(convert_to_jsonable(value), indent=2, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"
    )


def convert_to_jsonable(value: Any) -> Any:
    """Convert `value` to strict JSON's types. A number that is not finite becomes None, and an unknown type text."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): convert_to_jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [convert_to_jsonable(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if isinstance(value, str | int | None) else str(value)


def _wrap_write_errors(directory: Path) -> AbstractContextManager[None]:
    hint = "Free some space, or choose another output directory."
    return wrap_input_errors(directory, OSError, problem="the results could not be written", hint=hint)


def _check_names(directory: Path, names: Iterable[str], own_names: Container[str]) -> None:
    for name in names if directory.is_dir() else ():
        if os.path.lexists(path := directory / name) and name not in own_names:
            raise InputError(f"Joulery did not write this, and will not replace it. {_HINT}", file=path)
        parent = _check_writable(path.parent)
        if not _is_inside(directory, name) or parent.stat().st_dev != directory.stat().st_dev:
            problem = "this is a link or a mount point. Make it a directory, or choose another output directory."
            raise InputError(problem, file=parent)


def _check_writable(directory: Path) -> Path:
    """Check the nearest ancestor of `directory` that exists, and return it."""
    ancestor = next(path for path in (directory, *directory.parents) if os.path.lexists(path))
    if not ancestor.is_dir() or not os.access(ancestor, os.W_OK | os.X_OK):
        raise InputError(f"this is not a directory that you can write in. {_HINT}", file=ancestor)
    return ancestor


def _is_inside(directory: Path, name: str) -> bool:
    """Whether `name` is within `directory`, with no link or ".." in its path."""
    path = directory.resolve() / name
    return not Path(name).is_absolute() and Path(os.path.realpath(path)) == path


def _list_run_files(directory: Path) -> dict[str, list[str]]:
    """The remaining files of the run in `directory`, each with the hashes that it may have."""
    files = read_manifest(directory)["files"] if os.path.lexists(directory / MANIFEST) else {}
    return {
        name: hashes for name, hashes in files.items() if (directory / name).is_file() and _is_inside(directory, name)
    }


def _choose_unused_name(directory: Path, name: str, label: str, replaceable_names: Container[str] = ()) -> str:
    """`name` with `label` in it. It must not end in .prom, or node_exporter would go on serving the file."""
    path = Path(name)
    stem, suffix = (path.name, "") if path.suffix == ".prom" else (path.stem, path.suffix)
    names = (str(path.with_name(f"{stem}.{label}{f'-{n}' if n > 1 else ''}{suffix}")) for n in count(1))
    return next(name for name in names if name in replaceable_names or not os.path.lexists(directory / name))
