"""The files of a recording. They are valid after every sample, so killing the recorder loses no data."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

import pandas as pd

from flows.errors import InputError
from flows.outputs.csv_encoding import serialize_csv
from flows.recording.processes import ProcessLifetime

METER_FILE, PROCESSES_FILE, CPU_FILE, GPU_FILE = "meter.csv", "processes.csv", "cpu.csv", "gpu.csv"
_HEADERS = {
    METER_FILE: "time,watts,interval_s",
    PROCESSES_FILE: "process,program,start,end",
    CPU_FILE: "time,process,cpu_seconds,interval_s",
    GPU_FILE: "time,process,gpu_seconds,interval_s",
}


def check_files_absent(directory: Path) -> None:
    """Raise `InputError` if one of a recording's files exists in `directory`."""
    for name in _HEADERS:
        if os.path.lexists(directory / name):
            raise InputError(
                "the file exists, and a recording does not overwrite files. Choose another --out.",
                file=directory / name,
            )


class RecordingWriter(ExitStack):
    """Creates and writes the files of a recording. As a context manager, it closes them."""

    def __init__(self, directory: Path, has_meter: bool, has_gpu: bool = False) -> None:
        super().__init__()
        directory.mkdir(parents=True, exist_ok=True)
        self._files: dict[str, BinaryIO] = {}
        for name in [PROCESSES_FILE, CPU_FILE, *([METER_FILE] if has_meter else []), *([GPU_FILE] if has_gpu else [])]:
            self._files[name] = self.enter_context((directory / name).open("xb"))
            self._write_bytes(name, f"{_HEADERS[name]}\n".encode())
        self._running_rows_offset = self._files[PROCESSES_FILE].tell()

    def append_power(self, start_s: float, interval_s: float, power_w: float) -> None:
        """Append the mean power of one interval."""
        self._write_bytes(METER_FILE, f"{start_s:.3f},{power_w:.3f},{interval_s:.3f}\n".encode())

    def append_usage(self, name: str, start_s: float, interval_s: float, usage_s: Mapping[str, float]) -> None:
        """Append the seconds that each process used in one interval to the file `name`: `CPU_FILE` or `GPU_FILE`."""
        rows = (f"{start_s:.3f},{process},{used_s:.3f},{interval_s:.3f}\n" for process, used_s in usage_s.items())
        self._write_bytes(name, "".join(rows).encode())

    def write_lifetimes(self, ended: Sequence[ProcessLifetime], running: Sequence[ProcessLifetime]) -> None:
        """Append the rows of `ended`, followed by those of `running`, which the next call overwrites."""
        file, ended_rows = self._files[PROCESSES_FILE], _serialize_lifetimes(ended)
        file.seek(self._running_rows_offset)
        self._write_bytes(PROCESSES_FILE, ended_rows + _serialize_lifetimes(running))
        file.truncate()
        self._running_rows_offset += len(ended_rows)

    def _write_bytes(self, name: str, data: bytes) -> None:
        self._files[name].write(data)
        self._files[name].flush()


def _serialize_lifetimes(lifetimes: Sequence[ProcessLifetime]) -> bytes:
    rows = [(lifetime.id, lifetime.program, lifetime.start_s, lifetime.end_s) for lifetime in lifetimes]
    return serialize_csv(pd.DataFrame(rows, columns=_HEADERS[PROCESSES_FILE].split(","))).partition(b"\n")[2]
