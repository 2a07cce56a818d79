"""Collects the files that act on a plan. Joulery writes them for review, and never runs them.

They are never cached, because their content depends on the wall-clock time.
"""

from collections.abc import Iterable, Mapping

import numpy as np

from flows.report.page import Section
from flows.sections import SectionResult
from flows.site.battery_exports import BATTERY_FILE, build_battery_exports
from flows.site.site_file import POWER
from flows.site.textfile import render_textfile
from flows.site.verdict import Verdict, collect_failures
from flows.workloads.advice import Advice
from flows.workloads.base import WorkloadResult
from flows.workloads.exports import (
    EXPIRY_METRIC,
    TEXTFILE,
    ExportContext,
    ExportFile,
    Exports,
    format_instant,
    parse_instant_s,
)
from flows.workloads.registry import WORKLOADS, load_workload_type

EXPORTS = "exports"


def list_export_paths(section_names: Iterable[str]) -> list[str]:
    """Return every export that these sections may write, relative to the run directory."""
    file_names: list[str] = []
    for name in section_names:
        if name == POWER:
            file_names += [BATTERY_FILE, TEXTFILE]
        elif name in WORKLOADS:
            file_names += load_workload_type(name).export_files
    return [f"{EXPORTS}/{name}" for name in file_names]


def build_exports(
    results: Mapping[str, SectionResult],
    verdict: Verdict | None,
    title: str,
    now_s: float,
    modified_s: Mapping[str, float],
) -> Exports:
    """Build the exports of the battery and of all workloads. A plan that failed has none.

    Args:
        results: The results of the sections.
        verdict: The site's verdict, if it has `[power]`.
        title: The site's title, which labels its metrics.
        now_s: The wall-clock time, in seconds since 1970.
        modified_s: When the newest input file of each section was written, likewise.
    """
    exports, horizon_start_s, horizon_s = Exports(), None, None
    if collect_failures(results, verdict):
        return exports
    if verdict:
        timeline, horizon_s = verdict.inputs.timeline, verdict.inputs.horizon_s
        horizon_start_s = parse_instant_s(timeline.label_times(np.array(timeline.now_s)).item())
        if verdict.battery_plan is not None:
            context = ExportContext(now_s, modified_s.get(POWER, now_s))
            settings = verdict.inputs.settings
            is_measured = settings.battery is not None and settings.battery.current_charge is not None
            exports.extend(build_battery_exports(verdict.battery_plan, settings.replan_every, context, is_measured))
    for name, result in results.items():
        if isinstance(result, WorkloadResult):
            context = ExportContext(now_s, modified_s.get(name, now_s), horizon_start_s, horizon_s, title)
            exports.extend(load_workload_type(name).build_exports(result, context))
    if exports.samples:
        expiry_s = min(sample.value for sample in exports.samples if sample.metric == EXPIRY_METRIC)
        instruction = (
            "copy it to node_exporter's textfile directory, for a controller to follow until it expires at "
            f"{format_instant(expiry_s)}."
        )
        exports.files.append(ExportFile(TEXTFILE, render_textfile(exports.samples, title), instruction))
        if expiry_s <= now_s:
            hint = "For a current one, give traces that end now, and set time_zone if their times have no zone."
            exports.warnings.append(f"{TEXTFILE} expired at {format_instant(expiry_s)}. {hint}")
    return exports


def build_export_advice(exports: Exports) -> Advice:
    """List how to apply each file, and what that risks."""
    actions = [f"{EXPORTS}/{file.name}: {file.instruction}" for file in exports.files]
    return Advice(actions, exports.risks) if exports.files or exports.warnings else Advice()


def build_export_section(exports: Exports, advice: Advice) -> Section:
    """Build the section "Exports". `advice` is empty if the site's own section lists it."""
    answer = "Joulery runs none of these files. Review each, then apply it." if exports.files else "None was written."
    return Section("Exports", answer, [], exports.tables, exports.warnings, exports.notes, advice.actions, advice.risks)
