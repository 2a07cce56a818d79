"""A finished run or sweep: its manifest, report and summary."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cache, cached_property
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from flows import progress
from flows.errors import suggest_name
from flows.outputs.input_files import list_paths
from flows.outputs.result_tables import list_text_columns, read_result_table
from flows.outputs.run_directory import convert_to_jsonable, publish_run, serialize_json, unlist_inputs
from flows.outputs.served_directory import find_paired_directory
from flows.report.notebook import build_altair_charts, render_summary_html
from flows.report.page import Section, render_page
from joulery_values.memory import release_free_memory

if TYPE_CHECKING:
    import altair as alt

REPORT, SUMMARY = "report.html", "summary.json"
PACKAGES = ("joulery", "numpy", "numba", "pandas", "pyomo", "highspy", "scikit-learn", "torch", "pytorch-forecasting")
_read_version = cache(version)


@dataclass(frozen=True)
class Run:
    """A finished run.

    Attributes:
        folder: Its run directory.
        summary: The content of summary.json.
        sections: The sections of its report.
        failures: Why its plan must not be acted on.
        text_columns: The indices of the columns that hold text, for each of its `tables`.
    """

    folder: Path
    summary: dict[str, Any]
    sections: Sequence[Section]
    failures: Sequence[str] = ()
    text_columns: Mapping[str, Sequence[int]] = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"Run(folder={str(self.folder)!r}, passed={self.passed}, {len(self.tables)} tables)"

    def _repr_html_(self) -> str:
        details = [f"Report: {self.folder / REPORT}", f"Tables: {', '.join(self.tables) or 'none'}"]
        return render_summary_html(self.sections, details)

    @property
    def passed(self) -> bool:
        """False if the site's plan failed its validation."""
        return not self.failures

    @property
    def tables(self) -> list[str]:
        """The names that `table` accepts."""
        return list(self.text_columns)

    @cached_property
    def charts(self) -> dict[str, alt.LayerChart | alt.VConcatChart]:
        """The charts of its report by title, as Altair charts that hold their data."""
        return build_altair_charts(self.sections)

    def table(self, name: str) -> pd.DataFrame:
        """Read one of its CSV files.

        Args:
            name: The path within the run directory, such as "services/policies.csv".

        Returns:
            The table. Dates are timestamps, with a UTC offset if the run's have one, and names and ids are text.

        Raises:
            FileNotFoundError: If the run has no such table.
        """
        if not ((path := self.folder / name).suffix == ".csv" and path.is_file()):
            hint = suggest_name(name, self.tables) if self.tables and name not in self.tables else ""
            raise FileNotFoundError(f"{self.folder} has no table '{name}'. {hint}".rstrip())
        return read_result_table(path, self.text_columns.get(name, ()))


class FailedPlanError(Exception):
    """A flow's plan failed its validation. The run directory is written nevertheless.

    Attributes:
        run: The failed run.
    """

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.run = run

    def __str__(self) -> str:
        return f"The plan failed its validation. {' '.join(self.run.failures)} See {self.run.folder / REPORT}."


@dataclass(frozen=True)
class Provenance:
    """What run.json records about a run.

    Attributes:
        started_s: The start of the run, in seconds since 1970.
        seed: Its seed.
        settings: Its resolved settings.
        input_hashes: The SHA-256 of each input file that could be hashed.
        other_input_paths: Input files that are neither in `input_hashes` nor a `Path` in `settings`.
    """

    started_s: float
    seed: int
    settings: Mapping[str, Any]
    input_hashes: Mapping[Path, str]
    other_input_paths: Sequence[Path] = ()

    @property
    def input_paths(self) -> list[Path]:
        """Every input file."""
        return [*self.input_hashes, *list_paths(self.settings), *self.other_input_paths]


def resolve_output_directory(name: str, out: Path | str | None) -> Path:
    """Return `out`, or without one a new directory in runs/ whose name starts with `name`."""
    if out is not None:
        return Path(out).expanduser()
    now = datetime.now()
    return Path("runs") / f"{name}-{now:%Y%m%d-%H%M%S}-{now.microsecond // 1000:03}"


def write_run(run: Run, title: str, files: Mapping[str, pd.DataFrame | bytes], provenance: Provenance) -> Run:
    """Publish `files` with the report and the summary of `run`, and return `run` with the summary as written."""
    progress.report_progress("Writing the report")
    manifest = {
        "started": datetime.fromtimestamp(provenance.started_s).astimezone().isoformat(timespec="seconds"),
        "seed": provenance.seed,
        "settings": provenance.settings,
        "inputs": provenance.input_hashes,
        "versions": {name: _read_version(name) for name in PACKAGES},
    }
    footer = f"Joulery {_read_version('joulery')}, seed {provenance.seed}. Settings and input hashes are in run.json."
    report = render_page(title, run.sections, footer).encode(errors="replace")
    summary = convert_to_jsonable(
        {**run.summary, "seed": provenance.seed, "wall_s": time.time() - provenance.started_s}
    )
    files = {**files, REPORT: report, SUMMARY: serialize_json(summary)}
    if paired_directory := find_paired_directory(run.folder):  # first, because the later run.json marks the latest run
        unlist_inputs(paired_directory, provenance.input_paths, files)
    release_free_memory()
    publish_run(run.folder, files, manifest, provenance.input_paths)
    progress.report_progress("Writing the report", 1)
    progress.report_run_progress(1, 1)
    varied_keys = list(provenance.settings.get("vary", ()))  # a sweep holds their values as text, also numbers
    text_columns = {
        name: list_text_columns(content, varied_keys) if isinstance(content, pd.DataFrame) else []
        for name, content in files.items()
        if name.endswith(".csv")
    }
    return replace(run, summary=summary, text_columns=text_columns)
