"""An on-disk cache of machine code.

Numba's own cache tracks only a function's own source file, and raises if a cache file is corrupt or unwritable. Here a
file starts with a checksum of its code and of all source that the code can depend on. A mismatch is a cache miss.
"""

import hashlib
import os
import pickle
import stat
import sys
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core import serialize
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.dispatcher import Dispatcher
from numba.misc.appdirs import user_cache_dir

_CHECKSUM_BYTES = hashlib.sha256().digest_size


class CodeCache(NullCache):
    """A replacement for Numba's cache of one compiled function."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._name, self._file = f"{function.__module__}.{function.__qualname__}", Path(function.__code__.co_filename)
        kernels = [value.py_func for value in function.__globals__.values() if isinstance(value, Dispatcher)]
        self._sources = frozenset(map(_find_source_root, [_find_source_root, function, *kernels]))
        self._source_hash = _hash_sources_at_import(self._sources)

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Return the cached compile result for `signature`, or None on a cache miss."""
        for path in self._iter_paths(signature, context, create=False):
            with suppress(OSError):
                content = path.read_bytes()
                if content[:_CHECKSUM_BYTES] == self._compute_checksum(path, code := content[_CHECKSUM_BYTES:]):
                    return CompileResult._rebuild(context, *pickle.loads(code))
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        """Save `result` in the first writable cache directory. If there is none, the next run compiles again."""
        if result.library.has_dynamic_globals:  # the code contains addresses that are valid only in this process
            return
        code = serialize.dumps(result._reduce())
        for path in self._iter_paths(signature, result.target_context, create=True):
            with suppress(OSError):
                if _hash_sources(self._sources) == self._source_hash:  # otherwise it may mix two source versions
                    _write_atomically(path, self._compute_checksum(path, code) + code)
                return

    def _compute_checksum(self, path: Path, code: bytes) -> bytes:
        return hashlib.sha256(self._source_hash + path.name.encode() + code).digest()

    def _iter_paths(self, signature: Any, context: Any, create: bool) -> Iterator[Path]:
        config = vars(numba.config)
        toolchain = sys.version, numba.__version__, llvmlite.__version__, context.codegen().magic_tuple()
        options = [config[name] for name in ("BOUNDSCHECK", "OPT", "DEBUGINFO_DEFAULT")]
        key = hashlib.sha256(repr((self._file, list(map(str, signature)), toolchain, options)).encode()).hexdigest()[
            :16
        ]
        name = f"{self._name}.{key}.jit"
        yield Path(config["CACHE_DIR"] or self._file.parent / "__pycache__", name)
        yield Path(user_cache_dir("joulery", False), name)
        if directory := _find_temporary_directory(create):
            yield directory / name


def _find_temporary_directory(create: bool) -> Path | None:
    """Return the cache of a user with no writable home, unless others can write it: its files are unpickled."""
    with suppress(OSError):
        directory = Path(tempfile.gettempdir(), f"joulery-code-{os.geteuid()}")
        if create:
            directory.mkdir(0o700, exist_ok=True)
        status = directory.lstat()
        if stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and not status.st_mode & 0o022:
            return directory
    return None


def _find_source_root(function: Callable[..., Any]) -> Path:
    """Return the directory of the function's top-level package, or its file if it is not in a package.

    Together with `simcore`, this contains all records and constants that the function can use.
    """
    file, depth = Path(function.__code__.co_filename), function.__module__.count(".")
    return file.parents[depth - 1] if depth else file


def _hash_sources(sources: frozenset[Path]) -> bytes:
    files = {file for source in sources for file in ([source] if source.is_file() else source.rglob("[!.]*.py"))}
    return hashlib.sha256(b"\0".join(file.read_bytes() for file in sorted(files))).digest()


_hash_sources_at_import = cache(_hash_sources)


def _write_atomically(path: Path, content: bytes) -> None:
    """Write `content` through a temporary file and a rename, because other processes may be reading `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_suffix(f".{uuid.uuid4().hex}")
    try:
        temporary_path.write_bytes(content)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
