"""The steps of a run. `flows.runner` orders them, and `flows.orchestration.tasks` makes each a Prefect task."""

import math
import shutil
import tempfile
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from flows.analyses.registry import load_analysis_type
from flows.errors import locate_setting_errors
from flows.records import Record
from flows.sections import Call, Context, SectionResult
from flows.site.forecast_scoring import ForecastScores, score_forecasts
from flows.site.inputs import PowerInputs, read_power_inputs
from flows.site.site_file import SectionConfig, load_section_type
from flows.sources import QueryResult, fetch_queries, hash_input_files
from flows.workloads.base import LoadForecast, PowerBudget, SiteContext, WorkloadResult
from flows.workloads.registry import WORKLOADS, load_workload_type


@dataclass
class SectionSource:
    """A section whose inputs are all files.

    Attributes:
        name: The section's name.
        settings: Its keys, with a file in place of each query.
        config_location: Its site file and table, for messages.
        query_results: The files that were fetched, which last as long as this object.
        input_hashes: The SHA-256 of each input file.
        is_stale: Whether a file changed after it was hashed, so that nothing may be cached under these hashes.
    """

    name: str
    settings: Any
    config_location: str
    query_results: list[QueryResult]
    input_hashes: dict[Path, str]
    is_stale: bool = False

    @property
    def modified_s(self) -> float:
        """When its newest input file was written, in seconds since 1970. Infinite if it reads no file."""
        return max((path.stat().st_mtime for path in self.input_hashes if path.exists()), default=math.inf)


@dataclass(frozen=True)
class LoadedSection:
    """A section with its validated inputs."""

    source: SectionSource
    inputs: Any

    @property
    def name(self) -> str:
        """The section's name."""
        return self.source.name


def fetch_sources(section: SectionConfig) -> SectionSource:
    """Fetch the section's queries, and hash its input files."""
    directory = Path(tempfile.mkdtemp(prefix="joulery-"))
    try:
        with locate_setting_errors(section.config_location):
            fetched = fetch_queries(section.settings, directory)
    except BaseException:
        shutil.rmtree(directory)
        raise
    input_hashes = hash_input_files(fetched.settings)
    source = SectionSource(section.name, fetched.settings, section.config_location, fetched.results, input_hashes)
    weakref.finalize(source, shutil.rmtree, directory, ignore_errors=True)
    return source


def read_traces(section: SectionSource, check_hashes: bool) -> Record:
    """Parse the section's traces. With `check_hashes`, mark it as stale if one of them has changed meanwhile."""
    with locate_setting_errors(section.config_location):
        traces = load_section_type(section.name).read_traces(section.settings)
    section.is_stale = check_hashes and hash_input_files(section.settings) != section.input_hashes
    return traces


def load_inputs(section: SectionSource, traces: Record) -> LoadedSection:
    """Build and validate the section's problem."""
    with locate_setting_errors(section.config_location):
        return LoadedSection(section, load_section_type(section.name).load_inputs(section.settings, traces))


def load_power_inputs(source: SectionSource, workloads: Mapping[str, LoadedSection]) -> PowerInputs:
    """Read the files of `[power]`, and align them with `workloads`."""
    windows = {name: load_workload_type(name).get_window(section.inputs) for name, section in workloads.items()}
    with locate_setting_errors(source.config_location):
        inputs = read_power_inputs(source.settings, windows)
    query_warnings = [text for query in source.query_results for text in (*query.warnings, *query.notes)]
    return replace(inputs, warnings=[*query_warnings, *inputs.warnings], modified_s=source.modified_s)


def run_analysis(section: LoadedSection, context: Context) -> SectionResult:
    """Run a section that draws no power."""
    with locate_setting_errors(section.source.config_location):
        return load_analysis_type(section.name).run_analysis(section.inputs, context)


def forecast_load(section: LoadedSection, context: Context, site: SiteContext | None) -> LoadForecast:
    """Forecast a workload. This does not depend on the cap."""
    with locate_setting_errors(section.source.config_location):
        return load_workload_type(section.name).forecast_load(section.inputs, site, context)


def run_workload(
    section: LoadedSection, forecast: LoadForecast, budget: PowerBudget | None, seed: int, call: Call
) -> WorkloadResult:
    """Optimize and simulate a workload. Plans and simulations are not data, so the three steps are cached as one."""
    with locate_setting_errors(section.source.config_location):
        plan = call(optimize_plan, section, forecast, budget, seed)
        simulations = call(simulate_policies, section, plan, seed)
        return call(build_result, section, forecast, plan, simulations)


def optimize_plan(section: LoadedSection, forecast: LoadForecast, budget: PowerBudget | None, seed: int) -> Any:
    """Decide a workload's setpoints."""
    return load_workload_type(section.name).optimize_plan(section.inputs, forecast, budget, seed)


def simulate_policies(section: LoadedSection, plan: Any, seed: int) -> Any:
    """Simulate a workload's plan and its baselines."""
    return load_workload_type(section.name).simulate_policies(section.inputs, plan, seed)


def build_result(section: LoadedSection, forecast: LoadForecast, plan: Any, simulations: Any) -> WorkloadResult:
    """Reduce a workload's plan and simulations to data."""
    return load_workload_type(section.name).build_result(section.inputs, forecast, plan, simulations)


def score_previous_forecast(sections: Mapping[str, LoadedSection], previous_directory: Path) -> ForecastScores | None:
    """Score the forecasts in `previous_directory`. Return None if no workload forecasts demand."""
    demands = {
        name: demand
        for name, section in sections.items()
        if name in WORKLOADS and (demand := load_workload_type(name).get_demand(section.inputs))
    }
    return score_forecasts(demands, previous_directory) if demands else None
