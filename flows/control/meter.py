"""Reads the newest reading of a growing meter log or of a Prometheus query."""

import os
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from flows.control.limit import check_wall_clock
from flows.errors import InputError, wrap_input_errors
from flows.ingest.formats.meter import MeterLog, read_power_intervals
from flows.ingest.prometheus.query import Query
from flows.ingest.tables.times import TimeFormat
from flows.input_file import attach_options, get_file_options
from flows.sources import fetch_queries

TAIL_BYTES = 256 << 10


class Reading(NamedTuple):
    """The mean power from `start_s` to `end_s`, in seconds since 1970."""

    start_s: float
    end_s: float
    power_w: float


def read_latest_reading(source: Path | Query, time_format: TimeFormat) -> Reading:
    """Return the newest reading of `source`. Of a file, only the header and the last `TAIL_BYTES` are read.

    Raises:
        InputError: If `source` is unavailable or invalid, or its times are not on the wall clock.
    """
    with TemporaryDirectory(prefix="joulery-meter-") as directory:
        if isinstance(source, Query) or source.suffix.lower() == ".toml":
            log = fetch_queries(MeterLog.model_validate({"meter": source}), Path(directory)).settings
        else:
            tail_path = Path(directory) / source.name
            tail_path.write_bytes(_read_tail(source))
            options = {key: getattr(time_format, key) for key in TimeFormat.model_fields}
            log = MeterLog(meter=attach_options(tail_path, get_file_options(source)), **options)
        try:
            intervals, clock, _ = read_power_intervals(log)
            check_wall_clock(clock, log.meter)
        except InputError as error:
            error.file, error.location = source if isinstance(source, Path) else source.prometheus, ""
            raise
    return Reading(*(float(column[-1]) for column in intervals))


def _read_tail(path: Path) -> bytes:
    """Return the first line and the last complete lines. A line without a newline is still being written."""
    with wrap_input_errors(path, OSError):
        if path.exists() and not path.is_file():  # opening a pipe would block
            raise InputError("this is not a regular file. Name a log that the meter appends to.", file=path)
        with path.open("rb") as file:
            header = file.readline(TAIL_BYTES)
            offset = max(file.seek(0, os.SEEK_END) - TAIL_BYTES, len(header))
            file.seek(offset)
            tail = file.read(TAIL_BYTES)
    if offset > len(header):
        tail = tail.partition(b"\n")[2]
    return header + tail[: tail.rfind(b"\n") + 1]
