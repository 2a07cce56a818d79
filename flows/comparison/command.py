"""`joulery compare` as a function: it writes a comparison to a directory of its own."""

import os
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from urllib.parse import quote

from flows.comparison.differences import find_input_differences, find_setting_differences
from flows.comparison.page import FOOTER, TITLE, build_sections, read_runs
from flows.errors import InputError
from flows.outputs.run import REPORT, SUMMARY, Run, resolve_output_directory
from flows.outputs.run_directory import MANIFEST, convert_to_jsonable, publish_run, read_manifest, serialize_json
from flows.report.page import render_page

_COMPARED_KEY = "compared_runs"  # in the settings of run.json


def compare_runs(*runs: Run | Path | str, out: Path | str | None = None) -> Run:
    """Compare finished runs with the first of them, and write report.html and summary.json.

    Args:
        runs: 2 to 10 plans or stages, or their run directories. They are only read.
        out: The output directory. By default a new one in runs/.

    Returns:
        The comparison. Its `summary` has `runs`, each with its verdict and measures, and the `settings` and `inputs`
        that differ. It has no failures of its own, even if a compared run failed.

    Raises:
        InputError: If a directory is not a readable run, or `out` is inside one of `runs` or holds another run.
    """
    directories = [run.folder if isinstance(run, Run) else Path(run).expanduser() for run in runs]
    stored_runs = read_runs(directories, _choose_labels(directories))
    output_directory = resolve_output_directory("compare", out)
    _check_output_directory(output_directory, directories)
    report_paths = [os.path.relpath(path.resolve() / REPORT, output_directory.resolve()) for path in directories]
    sections = build_sections(stored_runs, [quote(os.fsencode(path)) for path in report_paths])
    entries = [
        {
            "directory": run.directory,
            "passed": run.passed,
            "failures": run.failures,
            "measures": {".".join(key): value for key, value in run.measures.items()},
        }
        for run in stored_runs.values()
    ]
    summary = {
        "runs": convert_to_jsonable(entries),
        "settings": find_setting_differences([*stored_runs.values()]),
        "inputs": find_input_differences([*stored_runs.values()]),
    }
    files = {REPORT: render_page(TITLE, sections, FOOTER).encode(errors="replace"), SUMMARY: serialize_json(summary)}
    manifest = {"settings": {_COMPARED_KEY: directories}, "versions": {"joulery": version("joulery")}}
    publish_run(output_directory, files, manifest)
    return Run(output_directory, summary, sections)


def _choose_labels(directories: Sequence[Path]) -> list[str]:
    """The shortest trailing parts of the paths that distinguish them."""
    paths = [directory.resolve() for directory in directories]
    part_count = 1
    while len({path.parts[-part_count:] for path in paths}) < len(set(paths)):
        part_count += 1
    return [str(Path(*path.parts[-part_count:])) for path in paths]


def _check_output_directory(output_directory: Path, directories: Sequence[Path]) -> None:
    for directory in directories:
        if output_directory.resolve().is_relative_to(directory.resolve()):
            problem = (
                f"the comparison would be written into the run {directory}. Choose an output directory outside it."
            )
            raise InputError(problem, file=output_directory)
    has_run = os.path.lexists(output_directory / MANIFEST)
    if has_run and _COMPARED_KEY not in read_manifest(output_directory).get("settings", ()):
        raise InputError(
            "the comparison would replace the run in this directory. Choose another output directory.",
            file=output_directory,
        )
