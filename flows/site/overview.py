"""The first screen of a report: the verdict, the next action, the saving and its cost, and the plan's validity."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, tzinfo
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np

from flows.formatting import format_duration, format_money, format_number, format_percent
from flows.report.page import Metric, Overview, Section
from flows.report.time_axis import format_time_label
from flows.sections import SectionResult
from flows.site.battery_report import describe_next_action
from flows.site.cost_report import HALF_CENT
from flows.site.exports import EXPORTS, build_export_advice
from flows.site.report import NO_CHANGE, format_change
from flows.site.verdict import Verdict, collect_failures
from flows.workloads.advice import Advice, ServiceLevel
from flows.workloads.base import WorkloadResult
from flows.workloads.exports import Exports, parse_instant_s
from flows.workloads.registry import load_workload_type

_ROUNDING_TOLERANCE = 1e-9  # relative
_FAILED = "This plan failed its validation. Do not act on it; no exports were written."


@dataclass(frozen=True)
class RunOverview:
    """What the report's first screen and the key `overview` of summary.json say.

    Attributes:
        passed: None if the run has only analyses, which have no verdict.
        verdict: The outcome in one or two sentences.
        created_s: The start of the run, in seconds since 1970.
        failures: Why the plan must not be acted on.
        next_action: What to do first, and when.
        savings: What the plan saves against business as usual. The first is the headline.
        costs: What it changes in waiting and latency.
        uncertainty: How far the savings can be trusted.
        expires_s: When the plan expires, in seconds since 1970. None if that is unknown, or if the plan failed.
        zone: The time zone of `created_s` and `expires_s` in the report.
    """

    passed: bool | None
    verdict: str
    created_s: float
    failures: Sequence[str] = ()
    next_action: str = ""
    savings: Sequence[Metric] = ()
    costs: Sequence[Metric] = ()
    uncertainty: str = ""
    expires_s: float | None = None
    zone: tzinfo = UTC

    def build_summary(self) -> dict[str, Any]:
        """Build the entries under `overview` in summary.json."""
        return {
            "passed": self.passed,
            "verdict": self.verdict,
            "failures": list(self.failures),
            "next_action": self.next_action or None,
            "savings": [metric._asdict() for metric in self.savings],
            "costs": [metric._asdict() for metric in self.costs],
            "uncertainty": self.uncertainty,
            "created": _format_iso_time(self.created_s),
            "expires": None if self.expires_s is None else _format_iso_time(self.expires_s),
        }

    def attach_to_section(self, section: Section) -> Section:
        """Return `section` with this overview. An analysis gets none, because its own answer leads its report."""
        if self.passed is None:
            return section
        overview = Overview(
            verdict=self.verdict,
            passed=self.passed,
            next_action=self.next_action,
            metrics=[*self.savings, *self.costs],
            valid_until_s=self.expires_s,
            validity=self._describe_validity(),
            uncertainty=self.uncertainty,
        )
        return replace(section, overview=overview)

    def _describe_validity(self) -> str:
        created = f"Planned at {self._format_time(self.created_s)}."
        if self.expires_s is None:
            return f"{created} It has no expiry time, because it exports nothing." if self.passed else created
        if self.expires_s <= self.created_s:
            return f"{created} Its data is old, so it had already expired at {self._format_time(self.expires_s)}."
        return f"{created} Valid until {self._format_time(self.expires_s)}."

    def _format_time(self, instant_s: float) -> str:
        return format_time_label(datetime.fromtimestamp(instant_s, self.zone).isoformat(timespec="minutes"))


def build_overview(
    results: Mapping[str, SectionResult],
    verdict: Verdict | None,
    exports: Exports,
    sections: Sequence[Section],
    created_s: float,
) -> RunOverview:
    """Summarize a run.

    Args:
        results: The results of the sections.
        verdict: The site's verdict, if it has `[power]`.
        exports: The run's exports.
        sections: The sections of its report.
        created_s: The start of the run, in seconds since 1970.

    Returns:
        The overview. That of a failed plan has no savings, no costs and no expiry.
    """
    workloads = {name: result for name, result in results.items() if isinstance(result, WorkloadResult)}
    if failures := collect_failures(results, verdict):
        action = f"Correct this, and plan again. {failures[0]}"
        return RunOverview(False, _FAILED, created_s, failures, action, zone=_select_zone(verdict, {}))
    if not (verdict or workloads):
        return RunOverview(None, sections[0].answer, created_s)
    advice = {name: load_workload_type(name).build_advice(result) for name, result in workloads.items()}
    costs = [_build_cost_metric(level) for item in advice.values() for level in item.service_levels]
    if verdict:
        text, action = _describe_site_verdict(verdict), _select_site_action(verdict, advice, exports)
        savings, uncertainty = [*_build_site_savings(verdict)], [*_describe_site_uncertainty(verdict)]
    else:
        text = "The plan passed its validation. Without [power], it was checked against no site cap."
        action, savings = _select_workload_action(advice, exports), [*_build_workload_savings(workloads, advice)]
        uncertainty = [*_describe_workload_uncertainty(workloads)]
    if exports.files and f"{EXPORTS}/" not in action:
        action = f"{action} To carry the plan out, review and apply the files in {EXPORTS}/.".strip()
    expires_s, zone = _find_expiry_s(exports, verdict), _select_zone(verdict, advice)
    return RunOverview(True, text, created_s, (), action, savings, costs, " ".join(uncertainty), expires_s, zone)


def _describe_site_verdict(verdict: Verdict) -> str:
    duration = format_duration(verdict.plan.end_s)
    if not np.isfinite(verdict.inputs.cap.watts).any():
        return f"The plan passed its validation in {duration} of simulation. The site has no cap."
    excess_s = verdict.baseline.totals.over_cap_s
    excess = f" Business as usual exceeded it for {format_duration(excess_s)}." if excess_s else ""
    return (
        f"The plan passed its validation. The cap held in {duration} of simulation, and holds for the coming "
        f"{format_duration(verdict.inputs.horizon_s)} at the upper forecast.{excess}"
    )


def _select_site_action(verdict: Verdict, advice: Mapping[str, Advice], exports: Exports) -> str:
    if battery_action := next(describe_next_action(verdict), None):
        return battery_action
    timeline = verdict.inputs.timeline
    actions = [action for item in (*advice.values(), build_export_advice(exports)) for action in item.actions]
    if not actions:
        return "None. The site has no battery and no workload to control."
    return f"From {timeline.format_time(timeline.now_s)}. {actions[0]}"


def _select_workload_action(advice: Mapping[str, Advice], exports: Exports) -> str:
    for item in advice.values():
        for action in item.actions or build_export_advice(exports).actions:
            return f"From {format_time_label(item.start)}. {action}" if isinstance(item.start, str) else action
    return ""


def _select_zone(verdict: Verdict | None, advice: Mapping[str, Advice]) -> tzinfo:
    """The zone in which the next action gives its time, or UTC."""
    labels = [item.start for item in advice.values()]
    if verdict:
        if zone := verdict.inputs.timeline.zone:
            return ZoneInfo(zone)
        labels = [verdict.inputs.timeline.label_times(np.array(0.0)).item()]
    zones = (datetime.fromisoformat(label).tzinfo for label in labels if isinstance(label, str))
    return next(zones, None) or UTC


def _find_expiry_s(exports: Exports, verdict: Verdict | None) -> float | None:
    """The first expiry of an export or, if there is none, the end of the site's horizon."""
    if (expiry_s := exports.find_expiry_s()) is not None or not verdict:
        return expiry_s
    timeline = verdict.inputs.timeline
    return parse_instant_s(timeline.label_times(np.array(timeline.now_s + verdict.inputs.horizon_s)).item())


def _build_site_savings(verdict: Verdict) -> Iterator[Metric]:
    plan, baseline = verdict.plan.totals, verdict.baseline.totals
    scope = f"at the meter, in {format_duration(verdict.plan.end_s)}"
    if savings := verdict.savings:
        currency, baseline_cost = verdict.inputs.settings.currency, baseline.total_cost or 0.0
        share = f"{format_percent(abs(savings.total) / baseline_cost)} of " if baseline_cost > 0 else "against "
        charge = ", with the demand charge of whole months" if verdict.inputs.settings.demand_charge else ""
        yield Metric(
            "Cost added" if savings.total <= -HALF_CENT else "Cost saved",
            format_money(abs(savings.total), currency),
            f"{share}{format_money(baseline_cost, currency)} as usual, {scope}{charge}",
        )
    energy_kwh = plan.energy_kwh + verdict.plan.recharge_kwh  # draining the battery is no saving
    scope += ", net of the battery's change in charge" if verdict.plan.recharge_kwh else ""
    is_unchanged = math.isclose(energy_kwh, baseline.energy_kwh, rel_tol=_ROUNDING_TOLERANCE)
    saved_kwh = 0.0 if is_unchanged else baseline.energy_kwh - energy_kwh
    share = f"{format_percent(abs(saved_kwh) / baseline.energy_kwh)} of " if baseline.energy_kwh else "against "
    yield Metric(
        "Energy added" if saved_kwh < 0 else "Energy saved",
        f"{format_number(abs(saved_kwh))} kWh",
        f"{share}{format_number(baseline.energy_kwh)} kWh as usual, {scope}",
    )


def _build_workload_savings(results: Mapping[str, WorkloadResult], advice: Mapping[str, Advice]) -> Iterator[Metric]:
    for name, item in advice.items():
        if saving := item.energy_saving:
            label = "Energy added" if saving.fraction <= -5e-4 else "Energy saved"
            yield Metric(
                f"{load_workload_type(name).label}: {label.lower()}" if len(results) > 1 else label,
                format_percent(abs(saving.fraction)),
                f"of IT energy, against {saving.baseline}",
            )


def _build_cost_metric(level: ServiceLevel) -> Metric:
    change_s = level.plan_s - level.baseline_s
    is_unchanged = math.isclose(level.plan_s, level.baseline_s, rel_tol=1e-3)
    value = "unchanged" if is_unchanged else f"{format_duration(abs(change_s))} {'more' if change_s > 0 else 'less'}"
    detail = f"{format_duration(level.plan_s)}, against {format_duration(level.baseline_s)} as usual"
    return Metric(level.label, value, f"{detail}; {level.detail}" if level.detail else detail)


def _describe_site_uncertainty(verdict: Verdict) -> Iterator[str]:
    if not verdict.plan.workloads:
        battery = ", with a simulated battery" if verdict.inputs.settings.active_battery else ""
        yield f"These figures are a backtest on the load file{battery}. Other days will differ."
    yield from _describe_uncalibrated([name for name in verdict.plan.workloads if name not in verdict.model_errors])
    for name, error in verdict.model_errors.items():
        plan_kwh, baseline_kwh = verdict.plan.compute_energy_kwh(name), verdict.baseline.compute_energy_kwh(name)
        relation = "exceeds" if abs(plan_kwh - baseline_kwh) > error * baseline_kwh else "is within"
        yield (
            f"The change in the energy of [{name}] ({format_change(plan_kwh, baseline_kwh)}) {relation} its model's "
            f"error against the meter, {format_percent(error)}."
        )
    for name, saving in verdict.simulator_savings.items():
        if (change := format_change(1 - saving, 1)) != NO_CHANGE:
            yield (
                f"With no plan, the simulation of [{name}] already uses {change} energy than its recorded schedule. "
                "That part of the change is the simulator's error."
            )


def _describe_workload_uncertainty(results: Mapping[str, WorkloadResult]) -> Iterator[str]:
    yield from _describe_uncalibrated([name for name, result in results.items() if result.model_error is None])
    for name, result in results.items():
        if result.model_error is not None:
            yield f"The power model of [{name}] has an error of {format_percent(result.model_error)} against the meter."
        if result.simulator_saving is not None:
            error = format_percent(abs(result.simulator_saving))
            yield f"The saving of [{name}] excludes the simulator's error, {error}."


def _describe_uncalibrated(names: Sequence[str]) -> Iterator[str]:
    if names:
        sections = ", ".join(f"[{name}]" for name in names)
        yield (
            f"Uncalibrated: the simulated power of {sections} was not compared with a meter, so the error of the "
            "saving is unknown."
        )


def _format_iso_time(instant_s: float) -> str:
    return datetime.fromtimestamp(instant_s, UTC).isoformat(timespec="seconds")
