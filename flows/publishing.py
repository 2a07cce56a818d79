"""Turns the results of a run into its files, summary and report."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime
from typing import Any, NamedTuple

import pandas as pd

from flows.outputs.run import Provenance, Run, write_run
from flows.report.page import Section
from flows.run_config import RunConfig
from flows.sections import SectionResult
from flows.site import tables
from flows.site.exports import EXPORTS, build_export_advice, build_export_section
from flows.site.forecast_scoring import ForecastScores
from flows.site.forecast_scoring_report import build_scoring_section
from flows.site.overview import build_overview
from flows.site.report import build_metered_energy_metric, build_site_section
from flows.site.site_file import POWER, load_section_type
from flows.site.verdict import Verdict, collect_failures
from flows.sources import hash_input_files
from flows.steps import LoadedSection
from flows.workloads.advice import Advice
from flows.workloads.exports import Exports
from flows.workloads.registry import WORKLOADS, load_workload_type

_PREVIOUS_FORECAST = "previous_forecast"


class RunResults(NamedTuple):
    """Everything that a run computed.

    Attributes:
        started_s: The start of the run, in seconds since 1970. Older results came from the cache.
        sections: The inputs of each section.
        results: The result of each section, except workloads that could do no work within their budget.
        verdict: The site's verdict, if it has `[power]`.
    """

    started_s: float
    sections: Mapping[str, LoadedSection]
    results: Mapping[str, SectionResult]
    verdict: Verdict | None


class Output(NamedTuple):
    """One entry of summary.json, with its files (by path in the run directory) and its section of the report."""

    summary: Mapping[str, Any]
    files: Mapping[str, pd.DataFrame | bytes]
    section: Section


def build_outputs(config: RunConfig, run: RunResults, exports: Exports) -> dict[str, Output]:
    """Build the outputs of the site, its exports and its sections, in the order of the report."""
    outputs = {name: _build_section_output(config, run, name) for name in run.results}
    advice, export_outputs = build_export_advice(exports), {}
    if exports.files or exports.warnings:
        files = {f"{EXPORTS}/{file.name}": file.text.encode(errors="replace") for file in exports.files}
        section = build_export_section(exports, Advice() if run.verdict else advice)
        export_outputs[EXPORTS] = Output({"files": list(files)}, files, section)
    if not run.verdict:
        return outputs | export_outputs
    site_tables = tables.build_site_tables(run.verdict)
    workload_advice = [
        load_workload_type(name).build_advice(result) for name, result in run.results.items() if name in WORKLOADS
    ]
    section = build_site_section(run.verdict, site_tables[tables.PLAN_FILE], workload_advice, advice)
    return {POWER: Output(tables.build_site_summary(run.verdict), site_tables, section)} | export_outputs | outputs


def write_results(config: RunConfig, run: RunResults, exports: Exports, scores: ForecastScores | None) -> Run:
    """Write the run directory."""
    outputs = build_outputs(config, run, exports)
    if scores:
        outputs[_PREVIOUS_FORECAST] = _build_scoring_output(scores)
    files = {path: content for output in outputs.values() for path, content in output.files.items()}
    if config.site and not run.verdict:
        files[tables.POWER_FILE] = tables.build_unshared_power_table(run.results)
    summaries = {
        name: {**output.summary, "warnings": output.section.warnings, "notes": output.section.notes}
        for name, output in outputs.items()
    }
    failures = collect_failures(run.results, run.verdict)
    directory = config.failed_directory if failures and config.failed_directory else config.output_directory
    summary = summaries if config.site else summaries[config.sections[0].name]
    if config.overrides:
        summary = {**summary, "overrides": dict(config.overrides)}
    sections = [output.section for output in outputs.values()]
    overview = build_overview(run.results, run.verdict, exports, sections, run.started_s)
    sections[0] = overview.attach_to_section(sections[0])
    summary = {"overview": overview.build_summary(), **summary}
    return write_run(Run(directory, summary, sections, failures), config.title, files, _build_provenance(config, run))


def _build_section_output(config: RunConfig, run: RunResults, name: str) -> Output:
    result, query_results = run.results[name], run.sections[name].source.query_results
    summary, section = result.metrics.model_dump(), load_section_type(name).build_section(result)
    files: dict[str, pd.DataFrame | bytes] = {**result.tables}
    if result.model:
        files[load_section_type(name).model_file_name] = result.model
    files |= {query.path.name: query.path.read_bytes() for query in query_results}
    notes = [note for query in query_results for note in query.notes]
    warnings = [warning for query in query_results for warning in query.warnings]
    if config.use_cache:
        summary["cached"] = result.computed_at_s < run.started_s
    if summary.get("cached"):
        summary |= {"model_reused": True} if result.model else {}
        computed_at = f"{datetime.fromtimestamp(result.computed_at_s).astimezone():%Y-%m-%d %H:%M %Z}"
        notes.append(
            f"The inputs and settings are as they were at {computed_at}, so these results come from the cache."
        )
    if not run.verdict:
        section = replace(section, failures=collect_failures({name: result}, None))
    elif name in run.verdict.plan.workloads:
        section = replace(section, metrics=[*section.metrics, build_metered_energy_metric(run.verdict, name)])
    section = _prefix_csv_paths(section, config.get_output_path(name, ""))
    section = replace(section, warnings=[*warnings, *section.warnings], notes=[*notes, *section.notes])
    return Output(summary, {config.get_output_path(name, file): content for file, content in files.items()}, section)


def _build_scoring_output(scores: ForecastScores) -> Output:
    summary = {"steps": len(scores.steps), "scores": scores.scores.to_dict("records"), "unscored": scores.unscored}
    files = {f"{_PREVIOUS_FORECAST}/scores.csv": scores.scores, f"{_PREVIOUS_FORECAST}/steps.csv": scores.steps}
    return Output(summary, files, _prefix_csv_paths(build_scoring_section(scores), f"{_PREVIOUS_FORECAST}/"))


def _prefix_csv_paths(section: Section, prefix: str) -> Section:
    """Make the `csv_path` of each block relative to the run directory, in which the section's files have `prefix`."""
    blocks = [
        copy.replace(block, csv_path=prefix + block.csv_path) if block.csv_path else block  # type: ignore[arg-type]
        for block in section.blocks
    ]
    return replace(section, blocks=blocks)


def _build_provenance(config: RunConfig, run: RunResults) -> Provenance:
    input_hashes = hash_input_files([config.site.path, config.site.power] if config.site else [])
    for source in (section.source for section in run.sections.values()):
        fetched_paths = {query.path for query in source.query_results}
        input_hashes |= {path: digest for path, digest in source.input_hashes.items() if path not in fetched_paths}
    settings = {name: settings.model_dump() for name, settings in config.settings.items()}
    return Provenance(run.started_s, config.seed, settings, input_hashes)
