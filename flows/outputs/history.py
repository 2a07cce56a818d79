"""The bounded history of a served site: a copy of each run's report, summary, manifest and tables."""

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from uuid import uuid4

from flows.errors import InputError, wrap_input_errors
from flows.outputs.run import REPORT, SUMMARY
from flows.outputs.run_directory import MANIFEST, read_manifest, serialize_json
from flows.outputs.served_directory import create_state_directory, get_history_directory

SCHEDULED, WHAT_IF = "scheduled", "what-if"
MAX_RUN_COUNT, MAX_BYTES = 500, 1 << 30
COMPLETE_RUN_COUNT, LARGE_TABLE_BYTES = 5, 1 << 20  # only the newest runs and the current plan keep larger tables
_METADATA, _STAGING = "history.json", ".staging"
_RUN_ID = re.compile(r"\d{8}-\d{6}-[a-z-]+-[0-9a-f]{8}")


@dataclass(frozen=True)
class KeptRun:
    """One run in the history.

    Attributes:
        id: The name of its directory, which is also part of its URLs.
        directory: A run directory without exports and models. Large tables that run.json lists may be missing.
        kind: `SCHEDULED`, `WHAT_IF`, or the name of a section's flow.
        name: The name of its flow run.
        flow_run_id: The id of its flow run. Empty for a plan that `joulery serve` found in its output directory.
        passed: Whether its plan passed the validation.
        finished: When its run directory was written.
        baseline_id: For a what-if run, the id of the plan that was current.
        is_current: Whether it is the newest scheduled run that passed.
    """

    id: str
    directory: Path
    kind: str
    name: str
    flow_run_id: str
    passed: bool
    finished: datetime
    baseline_id: str | None = None
    is_current: bool = False


def list_kept_runs(output_directory: Path) -> list[KeptRun]:
    """Return the history of the site in `output_directory`, newest first. Damaged entries are omitted."""
    runs = sorted(_read_entries(get_history_directory(output_directory)), key=lambda run: run.finished, reverse=True)
    current = next((run for run in runs if run.kind == SCHEDULED and run.passed), None)
    return [replace(run, is_current=run is current) for run in runs]


def find_current_run(output_directory: Path) -> KeptRun | None:
    """Return the newest scheduled run that passed, if the history has one."""
    return next((run for run in list_kept_runs(output_directory) if run.is_current), None)


def find_kept_file(output_directory: Path, run_id: str, name: str) -> Path | None:
    """Return the path of a kept run's report or table `name`, or None for any other file or a path through a link."""
    if _RUN_ID.fullmatch(run_id) and (name == REPORT or _is_result_table(name)):
        directory = get_history_directory(output_directory).resolve() / run_id
        with suppress(InputError):
            if name in read_manifest(directory)["files"] and _is_regular_file(directory, name):
                return directory / name
    return None


def keep_run(
    output_directory: Path,
    run_directory: Path,
    *,
    kind: str,
    name: str,
    flow_run_id: str = "",
    passed: bool = True,
    baseline_id: str | None = None,
) -> KeptRun:
    """Copy the run in `run_directory` to the history of `output_directory`, and prune that history.

    The caller holds the run lock. The keyword arguments are the attributes of `KeptRun`.

    Raises:
        InputError: If the copy cannot be written.
    """
    create_state_directory(output_directory)
    history_directory, source = get_history_directory(output_directory), run_directory.resolve()
    staging, names = history_directory / _STAGING, filter(_is_result_table, read_manifest(source)["files"])
    finished = datetime.fromtimestamp((source / REPORT).stat().st_mtime, UTC)
    run_id = f"{finished:%Y%m%d-%H%M%S}-{kind}-{(flow_run_id or uuid4().hex)[-8:]}"
    metadata = {"kind": kind, "name": name, "flow_run_id": flow_run_id, "passed": passed, "baseline_id": baseline_id}
    problem = "the run could not be added to the history"
    with wrap_input_errors(history_directory, OSError, problem=problem, hint="Free some space."):
        shutil.rmtree(staging, ignore_errors=True)
        try:
            for file_name in (MANIFEST, SUMMARY, REPORT, *names):
                if _is_regular_file(source, file_name):  # a hard link would follow a user's edit of the original
                    (staging / file_name).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(source / file_name, staging / file_name)
            (staging / _METADATA).write_bytes(serialize_json(metadata | {"finished": finished.isoformat()}))
            staging.rename(history_directory / run_id)
        finally:  # a partial copy would keep the disk full, so that the next plan could not be published
            shutil.rmtree(staging, ignore_errors=True)
        prune_history(output_directory)
    return _read_entry(history_directory / run_id)


def keep_published_run(output_directory: Path) -> KeptRun | None:
    """Return the kept copy of the plan in `output_directory`, which is made if another program wrote that plan."""
    if not ((output_directory / MANIFEST).is_file() and (output_directory / REPORT).is_file()):
        return None
    current = find_current_run(output_directory)
    if current and read_manifest(current.directory)["started"] == read_manifest(output_directory)["started"]:
        return current
    return keep_run(output_directory, output_directory, kind=SCHEDULED, name="published plan")


def prune_history(output_directory: Path, max_run_count: int = MAX_RUN_COUNT, max_bytes: int = MAX_BYTES) -> None:
    """Delete older runs' large tables, then the oldest runs beyond the limits, except the newest and the current."""
    total_bytes, runs = 0, list_kept_runs(output_directory)
    # The current plan counts first, so that it never takes the history over a limit.
    for index, run in enumerate(sorted(runs, key=lambda run: not run.is_current)):
        is_complete = run.is_current or run in runs[:COMPLETE_RUN_COUNT]
        for path in [path for path in run.directory.rglob("*") if path.is_file()]:
            if (size_bytes := path.stat().st_size) > LARGE_TABLE_BYTES and path.suffix == ".csv" and not is_complete:
                path.unlink()
            else:
                total_bytes += size_bytes
        if (index >= max_run_count or total_bytes > max_bytes) and not (run.is_current or run is runs[0]):
            run.directory.rename(staging := run.directory.with_name(_STAGING))  # a reader sees all of it or nothing
            shutil.rmtree(staging)


def _read_entries(history_directory: Path) -> Iterator[KeptRun]:
    for directory in history_directory.glob("*"):
        if _RUN_ID.fullmatch(directory.name) and not directory.is_symlink():
            with suppress(OSError, ValueError, KeyError, TypeError):
                yield _read_entry(directory)


def _read_entry(directory: Path) -> KeptRun:
    metadata = json.loads((directory / _METADATA).read_bytes())
    return KeptRun(directory.name, directory, **metadata | {"finished": datetime.fromisoformat(metadata["finished"])})


def _is_result_table(name: str) -> bool:
    """A query's series is an input, although the run directory holds it."""
    return name.endswith(".csv") and not Path(name).name.startswith("prometheus-")


def _is_regular_file(directory: Path, name: str) -> bool:
    """Whether `name` is a file within the resolved `directory`, with no link or ".." in its path."""
    path = directory / name
    return not Path(name).is_absolute() and Path(os.path.realpath(path)) == path and path.is_file()
