"""The report's section on the services, and their advice in the site's section."""

from collections.abc import Iterator

import pandas as pd

from flows.formatting import format_count, format_duration, format_energy, format_number, format_power
from flows.report.page import Metric, Section, Table
from flows.report.time_axis import format_time_label
from flows.workloads.advice import Advice, EnergySaving
from flows.workloads.services.popcorns.charts import build_charts
from flows.workloads.services.popcorns.result import ServicesResult
from flows.workloads.services.report import TITLE, build_latency_level, format_count_range, format_saving
from flows.workloads.validation_window import ENERGY_BASIS
from joulery_values.units import J_PER_KWH
from optim.placement.policies.catalogue import PUBLISHED_POLICIES


def build_section(result: ServicesResult) -> Section:
    """Build the section: the answer, the tables, then the charts."""
    metrics, tables = result.metrics, result.tables
    answer = (
        f"Simulated over the last {format_duration(metrics.validation_s)} of the trace, the plan used "
        f"{format_energy(metrics.energy_j)} ({metrics.energy_basis}), "
        f"{format_saving(metrics.saving)} than always-on, and missed "
        f"{metrics.missed:,} of {metrics.jobs:,} deadlines. For {_format_server_target(result)}."
    )
    return Section(
        TITLE,
        answer,
        list(_build_headline_metrics(result)),
        [_format_policy_table(tables["policies.csv"]), _format_plan_table(tables["plan.csv"]), *build_charts(result)],
        [*result.warnings, *_collect_warnings(result)],
        [*result.notes, *_collect_notes(result)],
    )


def build_advice(result: ServicesResult) -> Advice:
    """State how many servers to keep awake, and compare the plan's latency with that of `always-on`."""
    policies = result.tables["policies.csv"].set_index("policy").to_dict("index")
    plan, baseline = policies["plan"], policies["always-on"]
    periods, directory = result.tables["plan.csv"], "services/" if result.reservation else ""
    return Advice(
        [f"Services: for {_format_server_target(result)}. {directory}awake.csv names them."],
        [
            f"Services: the coming demand may be more than the hardware can carry: {shortfall}."
            for shortfall in periods["shortfall"].dropna().head(1)
        ],
        [build_latency_level(plan["p99_latency_s"], baseline["p99_latency_s"], plan["missed"], baseline["missed"])],
        EnergySaving(result.metrics.saving, "always-on"),
        periods["start"].iloc[0],
    )


def _format_server_target(result: ServicesResult) -> str:
    count_range = format_count_range(result.tables["plan.csv"]["servers"])
    return f"the next {format_duration(result.horizon_s)}, keep {count_range} of {result.server_count:,} servers awake"


def _build_headline_metrics(result: ServicesResult) -> Iterator[Metric]:
    metrics, policies = result.metrics, result.tables["policies.csv"]
    yield Metric("Missed deadlines", f"{metrics.missed:,}", f"of {metrics.jobs:,} jobs")
    for best in policies[policies["policy"].isin(PUBLISHED_POLICIES)].nsmallest(1, "energy_j").itertuples():
        saving = format_saving(1 - metrics.energy_j / best.energy_j if best.energy_j else 0.0)
        yield Metric("Against published policies", saving, f"than {best.policy}, which missed {best.missed:,}")
    yield Metric(
        "IT energy",
        format_energy(metrics.energy_j),
        f"{metrics.energy_basis}; lower bound: {format_energy(metrics.lower_bound_j)}",
    )


def _collect_warnings(result: ServicesResult) -> Iterator[str]:
    metrics, policies = result.metrics, result.tables["policies.csv"].set_index("policy")
    if metrics.missed > policies["missed"]["always-on"]:
        yield f"The plan missed {format_count(metrics.missed, 'deadline')}, more than always-on did."
    for name in policies.index[
        (policies["energy_j"] < 0.995 * metrics.energy_j) & (policies["missed"] <= metrics.missed)
    ]:
        yield f"On this site {name} used less energy than the plan, and missed no more deadlines."
    for reason, count in metrics.fallbacks.items():
        yield f"In {count} of {metrics.periods} periods the planner fell back on a checked answer, as {reason}."
    if shortfalls := metrics.shortfalls:
        periods = format_count(len(shortfalls), "period")
        yield f"In {periods} the forecast's P90 is more than the site can carry. In the first, {shortfalls[0]}."
    for name, reason in result.overloaded.items():
        yield f"The policy {name} has no result, because {reason}."


def _collect_notes(result: ServicesResult) -> Iterator[str]:
    if (gap := result.metrics.worst_gap) is not None:
        yield f"Every period's placement is within {gap:.2%} of the best that the model allows."
    parameters = "thresholds and sleep timers" if result.are_timers_tuned else "thresholds"
    yield f"Each policy's {parameters} were tuned on demand from before the validation. summary.json lists them."
    yield "All figures are simulated. Hardware that the site file does not describe is the Popcorns-Pro paper's."


def _format_policy_table(policies: pd.DataFrame) -> Table:
    return Table(
        "Policies",
        f"{ENERGY_BASIS}. "
        "All on the same arrivals. The floor is the whole site asleep; the bound adds the least that the jobs need.",
        ["Policy", "Energy, kWh", "Above floor", "Above bound", "Missed", "P99 latency"],
        [
            [
                row.policy,
                *(
                    f"{energy_j / J_PER_KWH:,.{2 if row.lower_bound_j > 10 * J_PER_KWH else 3}f}"
                    for energy_j in (row.energy_j, row.above_floor_j, row.energy_j - row.lower_bound_j)
                ),
                f"{row.missed:,}",
                format_duration(row.p99_latency_s),
            ]
            for row in policies.itertuples()
        ],
        "policies.csv",
    )


def _format_plan_table(plan: pd.DataFrame) -> Table:
    return Table(
        "The plan for the coming horizon",
        "Sized for the forecast's P90. plan.csv has every period, and awake.csv names the servers and line cards.",
        ["From", "Jobs a second", "Servers", "Switches", "Power", "Method"],
        [
            [
                format_time_label(row.start),
                format_number(row.jobs_per_s),
                f"{row.servers:,}",
                f"{row.switches:,}",
                format_power(row.power_w),
                row.method,
            ]
            for row in plan.head(24).itertuples()
        ],
        "plan.csv",
    )
