"""Fetches and loads what the scenarios need, so that every run sees the same data and no worker needs the disk."""

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from flows import progress
from flows.errors import InputError, TransientError, locate_setting_errors, wrap_input_errors
from flows.ingest.files import MAX_BYTES, check_byte_count
from flows.input_file import InputFrame
from flows.plugins import PluginSource
from flows.run_config import RunConfig
from flows.runner import ingest_inputs
from flows.site.site_file import SectionConfig, Site, parse_site
from flows.sources import QueryResults, fetch_queries, iter_nested_values
from flows.sweep.pickling import map_values, pickle_callables
from flows.sweep.scenarios import Scenario


@dataclass
class SweepInputs:
    """The validated scenarios and the content of their files.

    Attributes:
        scenarios: All scenarios.
        sites: The site of each valid scenario by number, with a file in place of each query, and its callables pickled.
        rejections: The error of each other scenario.
        files: The content of every file and data frame that the sites name.
        plugin_paths: Those of `files` that are users' code.
        fetched_names: Those that came from Prometheus, with their paths in the run directory.
        notes: The notes on the queries.
        warnings: The warnings on the queries.
    """

    scenarios: Sequence[Scenario]
    sites: dict[int, Site] = field(default_factory=dict)
    rejections: dict[int, str] = field(default_factory=dict)
    files: dict[Path, bytes] = field(default_factory=dict)
    plugin_paths: set[Path] = field(default_factory=set)
    fetched_names: dict[Path, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def check_scenario_settings(site_path: Path, scenarios: Sequence[Scenario]) -> None:
    """Raise `InputError` unless the settings of one of `scenarios` are valid. No input file is read."""
    messages = []
    for scenario in scenarios:
        try:
            parse_site(scenario.tables, site_path)
        except InputError as error:
            messages.append(str(error))
        else:
            return
    raise _make_sweep_error(scenarios[0], messages[0])


def ingest_scenarios(site_path: Path, scenarios: Sequence[Scenario]) -> SweepInputs:
    """Validate the settings of all `scenarios`, and the files of the first valid one.

    Raises:
        InputError: If no scenario is valid.
    """
    inputs = SweepInputs(scenarios)
    memo: QueryResults = {}
    with tempfile.TemporaryDirectory(prefix="joulery-") as directory:
        for number, _, tables in scenarios:
            progress.report_progress("Checking the scenarios", number - 1, len(scenarios))
            try:
                site = parse_site(tables, site_path)
                site = site._replace(sections=[*_fetch_sections(site, Path(directory, str(number)), memo)])
                config = RunConfig(site.sections, Path(directory), site=site)
                if not inputs.sites:
                    ingest_inputs(config)
                _load_files(config.settings, inputs)
                inputs.sites[number] = map_values(pickle_callables(site), _strip_frame)
            except TransientError:
                raise
            except InputError as error:
                inputs.rejections[number] = str(error)
    if not inputs.sites:
        raise _make_sweep_error(scenarios[0], inputs.rejections[1])
    progress.report_progress("Checking the scenarios", 1)
    for query in (query for query in memo.values() if query.path in inputs.files):
        inputs.fetched_names[query.path] = f"fetched/{query.path.relative_to(directory)}"
        inputs.notes += query.notes
        inputs.warnings += query.warnings
    return inputs


def _make_sweep_error(first: Scenario, message: str) -> InputError:
    return InputError(f"No scenario can run. In the first ({first.label}): {message}")


def _strip_frame(value: Any) -> Any:
    """Remove the content of a frame, which then travels to a host once with the files, and not with each job."""
    return InputFrame(value.setting, b"", value.options) if isinstance(value, InputFrame) else value


def _fetch_sections(site: Site, directory: Path, memo: QueryResults) -> Iterator[SectionConfig]:
    for section in site.sections:
        with locate_setting_errors(section.config_location):
            fetched = fetch_queries(section.settings, directory / section.name, memo)
        yield section._replace(settings=fetched.settings)


def _load_files(settings: object, inputs: SweepInputs) -> None:
    for value in iter_nested_values(settings):
        if isinstance(value, PluginSource):
            inputs.plugin_paths.add(value.file)
        elif isinstance(value, Path) and value not in inputs.files:
            with wrap_input_errors(value, OSError):
                check_byte_count(value, value.stat().st_size, MAX_BYTES)
                inputs.files[_strip_frame(value)] = value.read_bytes()
