"""The order of a run's steps. Commands, flows and sweeps differ only in how they `call` a step."""

import operator
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from flows import progress, steps
from flows.errors import InsufficientPowerError
from flows.outputs.run import Run
from flows.publishing import RunResults, write_results
from flows.run_config import RunConfig, configure_section_run
from flows.sections import Call, Context, SectionResult
from flows.site.allocation import allocate_power, apply_forecast_floors, build_site_context
from flows.site.battery_credit import compute_battery_credit
from flows.site.exports import build_exports
from flows.site.inputs import PowerInputs
from flows.site.site_file import POWER, SectionConfig
from flows.site.verdict import validate_site
from flows.steps import LoadedSection
from flows.workloads.base import LoadForecast, PowerBudget
from flows.workloads.registry import WORKLOADS, load_workload_type
from joulery_values.memory import release_free_memory


def run_stage(name: str, /, out: Path | str | None = None, seed: int = 0, **settings: Any) -> Run:
    """Run one workload or analysis, without Prefect and without the cache.

    Args:
        name: "services", "ddc", "workflows", "batch", "attribution", "calibration", "caps" or "forecast".
        out: The run directory. By default a new one in runs/.
        seed: The seed of every random choice.
        settings: The keys of its section in a site file. None leaves a key unset. A DataFrame or a Series may stand
            for any table's path.

    Raises:
        InputError: If a file or a setting is invalid.
    """
    keys = {key: value for key, value in settings.items() if value is not None}
    return execute_run(configure_section_run(name, keys, out, seed))


def execute_run(config: RunConfig, call: Call = operator.call) -> Run:
    """Compute the results, export the plan and write the run directory."""
    config.check_output_directories()
    run = compute_results(config, call)
    release_free_memory()
    scores = None
    if config.previous_directory:
        scores = call(steps.score_previous_forecast, run.sections, config.previous_directory)
    modified_s = {name: section.source.modified_s for name, section in run.sections.items()}
    if run.verdict:
        modified_s[POWER] = run.verdict.inputs.modified_s
    exports = call(build_exports, run.results, run.verdict, config.title, time.time(), modified_s)
    return call(write_results, config, run, exports, scores)


def ingest_inputs(config: RunConfig, call: Call = operator.call) -> tuple[dict[str, LoadedSection], PowerInputs | None]:
    """Read and validate every input, so that an invalid one is reported before any long work."""
    sections = {}
    for section in config.sections:
        source = call(steps.fetch_sources, section)
        sections[section.name] = call(steps.load_inputs, source, call(steps.read_traces, source, config.use_cache))
    if not (config.site and config.site.power):
        return sections, None
    workloads = {name: section for name, section in sections.items() if name in WORKLOADS}
    source = call(steps.fetch_sources, SectionConfig(POWER, config.site.power, str(config.site.path)))
    return sections, call(steps.load_power_inputs, source, workloads)


def compute_results(config: RunConfig, call: Call = operator.call) -> RunResults:
    """Ingest and analyze the inputs; forecast, allocate, optimize and simulate each workload; and validate the sum."""
    started_s = time.time()
    sections, power = ingest_inputs(config, call)
    results = _run_analyses(config, sections, call)
    forecasts = _forecast_loads(config, sections, power, results, call)
    power = apply_forecast_floors(power, forecasts) if power else None
    budgets: dict[str, PowerBudget] = {}
    infeasible: dict[str, str] = {}
    for name, forecast in forecasts.items():
        progress.report_run_progress(len(results) + 1, len(sections) + 2)
        release_free_memory()
        if power:
            if name == _find_first_credited_workload(sections):
                power = replace(power, battery_credit=compute_battery_credit(power, forecasts, results))
            budgets[name] = _build_budget(name, power, forecasts, results, call)
        try:
            results[name] = call(steps.run_workload, sections[name], forecast, budgets.get(name), config.seed, call)
        except InsufficientPowerError as error:
            infeasible[name] = error.problem
    release_free_memory()
    signals = {name: budget.cost_signal for name, budget in budgets.items() if budget.cost_signal}
    verdict = call(validate_site, power, forecasts, results, infeasible, call, signals, config.seed) if power else None
    return RunResults(started_s, sections, results, verdict)


def _run_analyses(config: RunConfig, sections: Mapping[str, LoadedSection], call: Call) -> dict[str, SectionResult]:
    return {
        name: call(steps.run_analysis, section, _build_context(config, name, call))
        for name, section in sections.items()
        if name not in WORKLOADS
    }


def _forecast_loads(
    config: RunConfig,
    sections: Mapping[str, LoadedSection],
    power: PowerInputs | None,
    results: Mapping[str, SectionResult],
    call: Call,
) -> dict[str, LoadForecast]:
    forecasts = {}
    for name, section in sections.items():
        if name in WORKLOADS:
            site = build_site_context(name, power, results) if power else None
            forecasts[name] = call(steps.forecast_load, section, _build_context(config, name, call), site)
    return forecasts


def _build_context(config: RunConfig, name: str, call: Call) -> Context:
    previous_directory = config.previous_directory or config.output_directory
    return Context(config.seed, previous_directory / config.get_model_path(name), call)


def _find_first_credited_workload(sections: Mapping[str, LoadedSection]) -> str | None:
    """Return the first flexible workload, or None if any workload cannot use the battery's credit."""
    workloads = {name: load_workload_type(name) for name in sections if name in WORKLOADS}
    if not all(workload.can_use_battery_credit(sections[name].source.settings) for name, workload in workloads.items()):
        return None
    return next((name for name, workload in workloads.items() if workload.is_flexible), None)


def _build_budget(
    name: str,
    power: PowerInputs,
    forecasts: Mapping[str, LoadForecast],
    results: Mapping[str, SectionResult],
    call: Call,
) -> PowerBudget:
    """An inflexible workload gets no limit."""
    site = build_site_context(name, power, results)
    if load_workload_type(name).is_flexible:
        return call(allocate_power, name, power, site, forecasts, results)
    return PowerBudget(site)
