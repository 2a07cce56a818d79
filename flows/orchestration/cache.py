"""The result cache, with integrity checks and a size limit.

An entry is one of Prefect's result records. Its engine reads and writes those of a task. `call_cached` reads and writes
the same files, so that a run without the engine does not import Prefect.
"""

import base64
import json
import os
from collections.abc import Callable, Sequence
from compression import zstd
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import Any
from uuid import uuid4

from flows.orchestration.cache_keys import compute_cache_key
from flows.outputs.run_directory import convert_to_jsonable
from flows.records import Record

MAX_BYTES = 1 << 30
SERIALIZER_TYPE = "joulery-record"
_HEADER_BYTES = 1 << 13  # Prefect writes a record's metadata first, including its path


def serialize_record(record: Record) -> bytes:
    """Return `record` as Pydantic's JSON in a Zstandard frame with a checksum, in Base64."""
    name = f"{type(record).__module__}:{type(record).__qualname__}"
    content = f"{name}\n{record.model_dump_json(fallback=convert_to_jsonable, warnings=False)}".encode()
    options: dict[int, int] = {
        zstd.CompressionParameter.compression_level: 1,
        zstd.CompressionParameter.checksum_flag: 1,
    }
    return base64.b64encode(zstd.compress(content, options=options))


def deserialize_record(blob: bytes | str) -> Record:
    """Invert `serialize_record`."""
    name, _, content = zstd.decompress(base64.b64decode(blob, validate=True)).partition(b"\n")
    return resolve_name(name.decode()).model_validate_json(content)


@dataclass(frozen=True)
class CacheEntry:
    """Where the result of one call of a step is cached."""

    directory: Path
    key: str
    step: Callable[..., Any]
    args: Sequence[object]

    def finalize(self, result: Any) -> None:
        """Maintain the cache once `result` has been stored or read."""
        with suppress(OSError):
            if compute_cache_key(self.step, self.args) is None:  # an input file changed while it was read
                (self.directory / self.key).unlink()
            elif model := getattr(result, "model", None):
                # The next run finds this model in the run directory, and may use this result as well.
                next_key = str(compute_cache_key(self.step, self.args, saved_model=model))
                if not (self.directory / next_key).exists():
                    _write_entry(self.directory / next_key, result)
            evict_entries(self.directory)


def find_cache_directory() -> Path | None:
    """Return the cache's directory, or None if JOULERY_CACHE is "off" or it is read-only or not private.

    Whoever can write an entry decides what a plan says.
    """
    root = os.environ.get("JOULERY_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "joulery")
    if root == "off":
        return None
    with suppress(OSError):
        (directory := Path(root).expanduser().resolve() / "results").mkdir(0o700, parents=True, exist_ok=True)
        is_private = directory.stat().st_uid == os.geteuid() and not directory.stat().st_mode & 0o022
        if is_private and os.access(directory, os.W_OK):
            return directory
    return None


def is_cache_enabled(requested: bool) -> bool:
    """Return whether a run that has `requested` the result cache can use it."""
    return requested and find_cache_directory() is not None


def prepare_entry(step: Callable[..., Any], args: Sequence[object]) -> CacheEntry | None:
    """Return the entry for a call of `step`, or None if it is not cached.

    An existing record is marked as used. It is deleted if it belongs to another key or serializer, because Prefect
    would accept it, and would even unpickle it.
    """
    if not ((key := compute_cache_key(step, args)) and (directory := find_cache_directory())):
        return None
    with suppress(OSError), (path := directory / key).open("rb") as file:
        header = file.read(_HEADER_BYTES)
        if key.encode() in header and f'"type":"{SERIALIZER_TYPE}"'.encode() in header:
            path.touch()
        else:
            path.unlink()
    return CacheEntry(directory, key, step, args)


def call_cached(step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `step` through the cache, without Prefect's engine or a server."""
    if not (entry := prepare_entry(step, [*args, *kwargs.values()])):
        return step(*args, **kwargs)
    with suppress(Exception):  # a record that is missing or damaged in any way is a cache miss
        return deserialize_record(json.loads((entry.directory / entry.key).read_bytes())["result"])
    result = step(*args, **kwargs)
    _write_entry(entry.directory / entry.key, result)
    entry.finalize(result)
    return result


def evict_entries(directory: Path, max_bytes: int = MAX_BYTES) -> None:
    """Delete the least recently used entries beyond `max_bytes`, and any that takes over a quarter of it."""
    entries, total_bytes = [], 0
    for path in directory.iterdir():
        with suppress(FileNotFoundError):
            entries.append((path.stat().st_mtime_ns, path.stat().st_size, path))
    for _, size_bytes, path in sorted(entries, reverse=True):
        if size_bytes > max_bytes // 4 or (total_bytes := total_bytes + size_bytes) > max_bytes:
            path.unlink(missing_ok=True)


def _write_entry(path: Path, result: Record) -> None:
    """Write `result` atomically. If it cannot be serialized or written, the next run computes it again."""
    temporary_path = path.with_name(uuid4().hex)
    with suppress(Exception):
        try:
            metadata = {"storage_key": str(path), "serializer": {"type": SERIALIZER_TYPE}}
            record = {"metadata": metadata, "result": serialize_record(result).decode()}
            temporary_path.write_text(json.dumps(record, separators=(",", ":")))
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)
