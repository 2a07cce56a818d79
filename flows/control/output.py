"""The files that the controller writes: its state, its log of actions and its metrics."""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from flows.control.state import STATE_FILE, ControlState
from flows.errors import wrap_input_errors

LOG_FILE, METRICS_FILE = "actions.jsonl", "joulery-control.prom"
MAX_LOG_BYTES = 16 << 20


class ControlOutput:
    """Writes to the output directory, which it creates.

    Args:
        directory: The output directory.
        metrics_path: The Prometheus textfile. By default it is in `directory`.

    Raises:
        InputError: If `directory` cannot be created.
    """

    def __init__(self, directory: Path, metrics_path: Path | None = None) -> None:
        with wrap_input_errors(directory, OSError, hint="Choose another --out."):
            directory.mkdir(parents=True, exist_ok=True)
        self._directory, self._metrics_path = directory, metrics_path or directory / METRICS_FILE
        self._state_text = ""

    def write_state(self, state: ControlState) -> None:
        """Replace state.json durably, if `state` has changed."""
        if (text := state.model_dump_json()) != self._state_text:
            replace_file(self._directory / STATE_FILE, text, is_durable=True)
            self._state_text = text

    def append_records(self, time_s: float, records: Sequence[Mapping[str, object]]) -> None:
        """Append one JSON line for each record. A log above `MAX_LOG_BYTES` first replaces actions.jsonl.1."""
        if not records:
            return
        path, time = self._directory / LOG_FILE, datetime.fromtimestamp(time_s, UTC).isoformat(timespec="milliseconds")
        if path.exists() and path.stat().st_size > MAX_LOG_BYTES:
            path.replace(path.with_name(f"{LOG_FILE}.1"))
        _append_text(path, "".join(json.dumps({"time": time, **record}) + "\n" for record in records))

    def write_metrics(self, text: str) -> None:
        """Replace the textfile atomically, as node_exporter may read it at any time."""
        replace_file(self._metrics_path, text)

    def remove_metrics(self) -> None:
        """Delete the textfile, if it exists."""
        self._metrics_path.unlink(missing_ok=True)


def _append_text(path: Path, text: str) -> None:
    """Append all of `text` or none of it. A partial line would also corrupt the next record."""
    size_bytes = path.stat().st_size if path.exists() else 0
    try:
        with path.open("a", encoding="utf-8") as file:
            file.write(text)
    except OSError:
        with suppress(OSError):
            os.truncate(path, size_bytes)
        raise


def replace_file(path: Path, text: str, *, is_durable: bool = False, mode: int | None = None) -> None:
    """Replace `path` atomically with `text`, and with the permission bits `mode`. `is_durable` also calls fsync."""
    temporary_path = path.with_name(f".{path.name}.tmp")
    temporary_path.unlink(missing_ok=True)
    try:
        with temporary_path.open("x", encoding="utf-8") as file:  # exclusive creation follows no symlink
            file.write(text)
            if mode is not None:
                os.fchmod(file.fileno(), mode)
            if is_durable:
                file.flush()
                os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
