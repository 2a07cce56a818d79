"""Opens input files, with gzip decompression and size limits."""

import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from io import TextIOWrapper
from pathlib import Path
from typing import Any, TextIO

from flows.errors import InputError
from flows.input_file import InputFrame

MAX_BYTES = 2 << 30


def get_format_suffix(path: Path) -> str:
    """Return the lowercase suffix that identifies the format, such as ".csv" for "trace.CSV.gz"."""
    return ".parquet" if isinstance(path, InputFrame) else Path(path.name.lower().removesuffix(".gz")).suffix


def is_gzipped(path: Path) -> bool:
    """Return whether the file name ends in .gz."""
    return path.suffix.lower() == ".gz"


@contextmanager
def open_binary(path: Path, max_bytes: int = MAX_BYTES) -> Iterator[Any]:
    """Open a file as a binary stream, decompressing it if its name ends in .gz.

    Raises:
        InputError: The file is missing, unreadable, corrupt, or larger than `max_bytes` on disk.
    """
    try:
        check_byte_count(path, path.stat().st_size, max_bytes)
        with gzip.open(path) if is_gzipped(path) else path.open("rb") as file:
            yield file
    except FileNotFoundError:
        raise InputError("there is no such file. Check the path.", file=path) from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"The gzip data is invalid or truncated ({error}). Export it again.", file=path) from None
    except OSError as error:
        cause = error.strerror or error
        raise InputError(
            f"The file cannot be read ({cause}). Specify a file with read permission.", file=path
        ) from None


@contextmanager
def open_text(path: Path, encoding: str = "utf-8-sig") -> Iterator[TextIO]:
    """Open a file as a text stream without newline translation, as `csv` requires."""
    with open_binary(path) as file, TextIOWrapper(file, encoding, newline="") as text:
        yield text


def read_bytes(path: Path, max_bytes: int = MAX_BYTES) -> bytes:
    """Read a whole file, decompressing it if its name ends in .gz.

    Raises:
        InputError: The file is unreadable, empty, or larger than `max_bytes` after decompression.
    """
    with open_binary(path, max_bytes) as file:
        if is_gzipped(path):  # seeking discards the data, so a decompression bomb cannot exhaust memory
            check_byte_count(path, file.seek(max_bytes + 1), max_bytes)
            file.seek(0)
        data = file.read() if path.is_file() else file.read(max_bytes + 1)  # a pipe has no size
    check_byte_count(path, len(data), max_bytes)
    if not data or data.isspace():
        raise InputError("The file is empty. Export it again.", file=path)
    return data


def read_prefix(path: Path, byte_count: int = 1 << 16) -> bytes:
    """Read at most the first `byte_count` decompressed bytes of a file."""
    with open_binary(path) as file:
        return file.read(byte_count)


def read_text(path: Path, max_bytes: int = MAX_BYTES) -> str:
    """Read a whole file like `read_bytes`, and decode it as UTF-8."""
    return decode_utf8(path, read_bytes(path, max_bytes))


def decode_utf8(path: Path, data: bytes) -> str:
    """Decode the content of `path` as UTF-8, without any byte order mark."""
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise make_encoding_error(path, error) from None


def make_encoding_error(path: Path, error: UnicodeDecodeError, line_offset: int = 0) -> InputError:
    """Build the error for invalid UTF-8 in a block that starts after `line_offset` lines."""
    line = line_offset + error.object.count(b"\n", 0, error.start) + 1
    return InputError("The text is not valid UTF-8. Save the file as UTF-8.", file=path, location=f"line {line}")


def check_byte_count(path: Path, byte_count: int, max_bytes: int) -> None:
    """Raise `InputError` if `byte_count` exceeds `max_bytes`."""
    if byte_count > max_bytes:
        raise InputError(
            f"The size exceeds the limit of {max_bytes >> 20:,} MiB. Export only the required part.", file=path
        )
