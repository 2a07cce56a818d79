"""Reads a run directory of this or an earlier release, without writing to it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import pandas as pd

from flows.analyses.registry import ANALYSES
from flows.errors import InputError, wrap_input_errors
from flows.outputs.run import SUMMARY
from flows.outputs.run_directory import MANIFEST, read_manifest
from flows.site.site_file import POWER
from flows.sweep.measures import POLICIES_FILE, select_measures
from flows.workloads.registry import WORKLOADS

_HINT = "Give the run directory of a plan or of a stage."
_FETCHED_PATTERN = "prometheus-*.csv"


@dataclass(frozen=True)
class StoredRun:
    """What a comparison needs from a run directory.

    Attributes:
        directory: The run directory.
        started: The start of the run.
        seed: Its seed.
        version: The release that wrote it.
        settings: The resolved settings of each section, including `[power]`.
        input_hashes: The SHA-256 of each input file and of each fetched query result, by path.
        summaries: The entries of summary.json for each section that has a result.
        measures: The values that a sweep compares, by section and key.
        passed: The verdict, or None if the run has none.
        failures: Why it failed its validation.
    """

    directory: Path
    started: datetime
    seed: int
    version: str
    settings: Mapping[str, Mapping[str, Any]]
    input_hashes: Mapping[str, str]
    summaries: Mapping[str, Mapping[str, Any]]
    measures: Mapping[tuple[str, str], float]
    passed: bool | None
    failures: tuple[str, ...]

    @property
    def currency(self) -> str:
        """The currency of its costs, or "" if the site names none."""
        return str(self.settings.get(POWER, {}).get("currency") or "")


def read_stored_run(directory: Path) -> StoredRun:
    """Read the plan or stage in `directory`.

    Raises:
        InputError: If `directory` has no such run, or the run is damaged or of a newer format.
    """
    with wrap_input_errors(directory, OSError):
        if not directory.is_dir():
            raise InputError(f"this is not a directory. {_HINT}", file=directory)
        if not (directory / MANIFEST).is_file():
            raise InputError(f"this is not a run directory: it has no {MANIFEST}. {_HINT}", file=directory)
    manifest = read_manifest(directory, _HINT)
    summary = read_summary(directory)
    errors = KeyError, TypeError, ValueError, AttributeError
    with wrap_input_errors(directory, *errors, problem=f"{MANIFEST} or {SUMMARY} is damaged"):
        return _build_stored_run(directory, manifest, summary)


def read_summary(directory: Path) -> dict[str, Any]:
    """Read the summary.json of `directory`. Raise `InputError` if it is missing or damaged."""
    with wrap_input_errors(directory / SUMMARY, OSError, ValueError, TypeError, RecursionError):
        return dict(json.loads((directory / SUMMARY).read_bytes()))


def read_run_table(path: Path, columns: set[str] | None = None) -> pd.DataFrame | None:
    """Read those of `columns` that a run's CSV file has, by default all. Return None if there is no such file."""
    if not path.is_file():
        return None
    with wrap_input_errors(path, OSError, ValueError):
        return pd.read_csv(path, usecols=columns.__contains__ if columns else None)


def _build_stored_run(directory: Path, manifest: Mapping[str, Any], summary: Mapping[str, Any]) -> StoredRun:
    settings = manifest["settings"]
    if not settings or not settings.keys() <= {POWER, *WORKLOADS, *ANALYSES}:
        raise InputError(f"this is a sweep, a comparison or a recording, not a single run. {_HINT}", file=directory)
    is_stage = "warnings" in summary  # a site's summary has them in each section
    summaries = {name: dict(summary if is_stage else summary[name]) for name in settings if is_stage or name in summary}
    measures: dict[tuple[str, str], float] = {}
    for name, values in summaries.items():
        policies = read_run_table(directory / ("" if is_stage else name) / POLICIES_FILE)
        measures |= {(name, key): value for key, value in select_measures(name, values, policies).items()}
    verdict = summary.get("overview") or summaries.get(POWER, {})
    fetched = {name: hashes[0] for name, hashes in manifest["files"].items() if Path(name).match(_FETCHED_PATTERN)}
    return StoredRun(
        directory=directory,
        started=datetime.fromisoformat(manifest["started"]),
        seed=manifest["seed"],
        version=manifest["versions"]["joulery"],
        settings={name: dict(keys) for name, keys in settings.items()},
        input_hashes={path: str(digest) for path, digest in (manifest["inputs"] | fetched).items()},
        summaries=summaries,
        measures=measures,
        passed=verdict.get("passed"),
        failures=tuple(map(str, verdict.get("failures", ()))),
    )
