"""The report's section on a commodity fleet, and its advice in the site's section."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from flows.formatting import format_duration, format_energy, format_number
from flows.report.page import Metric, Section, Table
from flows.report.time_axis import format_time_label
from flows.workloads.advice import Advice, EnergySaving
from flows.workloads.services.fleet.charts import build_charts
from flows.workloads.services.fleet.result import FleetResult
from flows.workloads.services.report import TITLE, build_latency_level, format_count_range, format_saving
from flows.workloads.validation_window import ENERGY_BASIS
from joulery_values.units import J_PER_KWH

_MAX_PLAN_ROWS = 12


def build_section(result: FleetResult) -> Section:
    """Build the section: the answer, the tables, then the charts."""
    return Section(
        TITLE,
        _format_answer(result),
        list(_build_headline_metrics(result)),
        [_format_policy_table(result), _format_plan_table(result), *build_charts(result)],
        [*result.warnings, *_collect_warnings(result)],
        [*result.notes, *_collect_notes(result)],
    )


def build_advice(result: FleetResult) -> Advice:
    """State what to run, and compare its latency with the autoscaler's."""
    metrics, baseline = result.metrics, _get_policy_row(result, "autoscaler")
    return Advice(
        [f"Services: {_format_action(result)}."],
        service_levels=[
            build_latency_level(metrics.p99_latency_s, baseline.p99_latency_s, metrics.missed, baseline.missed)
        ],
        energy_saving=EnergySaving(metrics.saving, "the autoscaler"),
        start=result.horizon_start,
    )


def _get_policy_row(result: FleetResult, policy: str) -> Any:
    return next(row for row in result.tables["policies.csv"].itertuples() if row.policy == policy)


def _format_answer(result: FleetResult) -> str:
    plan, baseline = _get_policy_row(result, "plan"), _get_policy_row(result, "autoscaler")
    saving = 1 - plan.energy_j / baseline.energy_j if baseline.energy_j else 0.0
    comparison = (
        f"Simulated over the last {format_duration(result.metrics.validation_s)} of the trace, the plan used "
        f"{format_energy(plan.energy_j)} ({ENERGY_BASIS}), {format_saving(saving)} than the autoscaler. Its P99 "
        f"latency was {format_duration(plan.p99_latency_s)}, against {format_duration(baseline.p99_latency_s)}, and it "
        f"missed {plan.missed:,} of {plan.jobs:,} deadlines, against {baseline.missed:,}."
    )
    if result.violations:
        return f"{comparison} It does not meet the objective."
    action = _format_action(result)
    return f"{comparison} {action[0].upper()}{action[1:]}."


def _format_action(result: FleetResult) -> str:
    if result.metrics.exported_policy == "autoscaler":
        cause = "uses more energy" if _get_policy_row(result, "plan").meets_objective else "misses the objective"
        return f"the plan does not beat the autoscaler, because it {cause}, so keep the autoscaler's settings"
    counts = format_count_range(_sum_over_services(result)["servers"])
    return f"for the next {format_duration(result.horizon_s)}, expect {counts} of {result.server_count:,} servers on"


def _sum_over_services(result: FleetResult) -> pd.DataFrame:
    columns = ["jobs_per_s", "servers", "upper_servers"]
    return result.tables["plan.csv"].groupby("start", sort=False)[columns].sum().reset_index()


def _format_objective(result: FleetResult) -> str:
    objectives_s = result.metrics.p99_objective_s.values()
    return " to ".join(dict.fromkeys(map(format_duration, (min(objectives_s), max(objectives_s)))))


def _build_headline_metrics(result: FleetResult) -> Iterator[Metric]:
    metrics, baseline = result.metrics, _get_policy_row(result, "autoscaler")
    yield Metric(
        "P99 latency",
        format_duration(metrics.p99_latency_s),
        f"objective: {_format_objective(result)}; autoscaler: {format_duration(baseline.p99_latency_s)}",
    )
    yield Metric(
        "Spare servers", format_number(metrics.spare_servers), f"autoscaler: {format_number(baseline.spare_servers)}"
    )
    yield Metric("IT energy", format_energy(metrics.energy_j), f"of the {metrics.exported_policy}; {ENERGY_BASIS}")


def _collect_warnings(result: FleetResult) -> Iterator[str]:
    metrics, tuned = result.metrics, _get_policy_row(result, "autoscaler-tuned")
    if metrics.exported_policy == "autoscaler":
        yield "The plan does not beat the autoscaler. The exports and the headline figures are the autoscaler's."
    if tuned.meets_objective and (result.violations or tuned.energy_j < 0.995 * metrics.energy_j):
        settings = "; ".join(
            f"{name}: target_utilization = {keys['target_utilization']:g}, "
            f'scale_down_delay = "{keys["scale_down_delay_s"]:g}s"'
            for name, keys in metrics.tuned.items()
        )
        yield f"autoscaler-tuned met the objective with {format_energy(tuned.energy_j)}. Its settings are {settings}."


def _collect_notes(result: FleetResult) -> Iterator[str]:
    if not _get_policy_row(result, "autoscaler").meets_objective:
        yield "The autoscaler does not meet the objective, so the saving compares unequal service levels."
    yield "autoscaler-tuned was tuned on the validation window itself, which favours it. summary.json has its settings."
    yield "All figures are simulated. Hardware that the site file does not describe is that of the commodity profile."


def _format_policy_table(result: FleetResult) -> Table:
    return Table(
        "Policies",
        f"{ENERGY_BASIS}. All on the same arrivals. Spare servers are the mean of powered servers minus the mean of "
        f"busy ones. A job is late above the P99 objective of {_format_objective(result)}.",
        ["Policy", "Energy, kWh", "Spare servers", "P99 latency", "Late", "Missed", "Objective"],
        [
            [
                row.policy,
                f"{row.energy_j / J_PER_KWH:,.{2 if result.metrics.energy_j > 10 * J_PER_KWH else 3}f}",
                f"{row.spare_servers:,.2f}",
                format_duration(row.p99_latency_s),
                f"{row.late_fraction:.2%}",
                f"{row.missed:,}",
                "met" if row.meets_objective else "missed",
            ]
            for row in result.tables["policies.csv"].itertuples()
        ],
        "policies.csv",
    )


def _format_plan_table(result: FleetResult) -> Table:
    slots = _sum_over_services(result)
    return Table(
        "The plan for the coming horizon",
        "The counts that the scaling rule commands if demand follows the forecast's P50 or P90.",
        ["From", "Jobs a second", "Servers", "Servers at P90"],
        [
            [format_time_label(row.start), format_number(row.jobs_per_s), f"{row.servers:,}", f"{row.upper_servers:,}"]
            for row in slots.iloc[:: -(-len(slots) // _MAX_PLAN_ROWS)].itertuples()
        ],
        "plan.csv",
    )
