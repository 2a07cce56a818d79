"""A path together with the settings that say how to read that one file, and a data frame that acts as a file."""

import os
import re
import stat
import time
import zoneinfo
from functools import cache
from io import BytesIO
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator

from simcore.frozen import Frozen


@cache
def list_time_zones() -> frozenset[str]:
    """Return the IANA names of the installed time zones."""
    return frozenset(zoneinfo.available_timezones())


def _check_zone(name: str) -> str:
    if name not in list_time_zones():
        raise ValueError(f"there is no time zone {name!r}; use a name like Europe/Berlin or UTC")
    return name


def _format_cell(value: object) -> object:
    """TOML has numbers and booleans where a table has text."""
    return str(value).lower() if isinstance(value, int | float) else value


TimeZone = Annotated[str, AfterValidator(_check_zone)]
_Text = Annotated[str, BeforeValidator(_format_cell)]


class FileOptions(Frozen):
    """How to read one file. docs/files.md lists the roles of each format.

    Attributes:
        columns: The header of the column for each role. Several headers joined by "+" are added.
        where: Only the rows with these values, by header, are read.
        unit: The unit of the file's values.
        time_zone: The zone of its times that have none. It overrides the section's.
    """

    columns: dict[str, _Text] = {}
    where: dict[str, _Text] = {}
    unit: str | None = None
    time_zone: TimeZone | None = None


class InputFile(Path):
    """A path with `FileOptions`, so that they reach the table layer through every reader."""

    def __init__(self, *segments: Any, options: FileOptions | None = None) -> None:
        super().__init__(*segments)
        self.options = options or FileOptions()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Path) and super().__eq__(other) and self.options == get_file_options(other)

    __hash__ = Path.__hash__

    def __reduce__(self) -> tuple[Any, ...]:
        return attach_options, (Path(self), self.options)


class InputFrame(InputFile):
    """A data frame as a read-only Parquet file in memory, so that readers, hashes and workers need no other case.

    Attributes:
        setting: The dotted key that the frame was given for, which names it in messages and in run.json.
        content: Its Parquet bytes.
        modified_s: When it was serialized, in seconds since 1970.
    """

    def __init__(
        self, setting: str, content: bytes, options: FileOptions | None = None, modified_s: float | None = None
    ) -> None:
        super().__init__(f"data frame '{setting}'", options=options)
        self.setting, self.content, self.modified_s = setting, content, modified_s or time.time()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, InputFrame) and super().__eq__(other) and self.content == other.content

    __hash__ = Path.__hash__

    def __reduce__(self) -> tuple[Any, ...]:
        return InputFrame, (self.setting, self.content, self.options, self.modified_s)

    def __repr__(self) -> str:
        return f"<{self}>"

    @property
    def name(self) -> str:
        """The last key of `setting`, such as "demand" or "workflow-2". Readers name unnamed data by it."""
        return re.sub(r"\.(\d+)$", r"-\1", self.setting).rpartition(".")[2]

    def with_segments(self, *segments: Any) -> Any:
        """Return a plain path, as one that is derived from a frame has no content."""
        return Path(*segments)

    def open(self, *args: Any, **kwargs: Any) -> Any:
        """Return a binary stream of `content`."""
        return BytesIO(self.content)

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        """Return the status of a regular file that has the size of `content`."""
        return os.stat_result((stat.S_IFREG, 0, 0, 1, 0, 0, len(self.content), *[self.modified_s] * 3))

    def exists(self, *, follow_symlinks: bool = True) -> bool:
        """Return True."""
        return True

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        """Return True."""
        return True


def get_file_options(path: Path) -> FileOptions:
    """Return the options of `path`, which are empty for a plain path."""
    return path.options if isinstance(path, InputFile) else FileOptions()


def attach_options(path: Path, options: FileOptions) -> Path:
    """Return `path` with `options`, or as a plain path if they are empty."""
    if isinstance(path, InputFrame):
        return InputFrame(path.setting, path.content, options, path.modified_s)
    return Path(path) if options == FileOptions() else InputFile(path, options=options)


def convert_to_path(path: Path | str) -> Path:
    """Return `path` as a `Path`. Unlike `Path(path)`, this keeps the options of an `InputFile`."""
    return path if isinstance(path, Path) else Path(path)
