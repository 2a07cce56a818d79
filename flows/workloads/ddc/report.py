"""The report's section on the disaggregated data center, and its advice in the site's section."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from flows.formatting import format_count, format_duration, format_energy, format_number, format_power
from flows.report import charts
from flows.report.page import Chart, Metric, Section, Table
from flows.report.time_axis import build_time_axis
from flows.workloads.advice import Advice, EnergySaving, ServiceLevel
from flows.workloads.ddc.config import BASELINE_POLICY
from flows.workloads.ddc.result import DdcResult
from flows.workloads.validation_window import ENERGY_BASIS
from optim.ddc.allocator import BEST_EFFORT

TITLE = "Disaggregated data center"
_MAX_SERVICES = 6
_MAX_POINTS = 360


def build_section(result: DdcResult) -> Section:
    """Build the section: the answer, the policies, the charts, then the services."""
    metrics, services = result.metrics, result.tables["services.csv"]
    plan, duration_s, planned = metrics.policies["plan"], metrics.validation_s, services[services["policy"] == "plan"]
    answer = (
        f"Over the last {format_duration(duration_s)}, the plan's services were over their limits for "
        f"{plan['violation_s']:,} s in all"
    )
    if published := metrics.policies.get("dra-cwc"):
        ratio = plan["resource_s"] / published["resource_s"]
        answer += f", against {published['violation_s']:,} s under DRA-CWC, with {ratio:.2f} times its resource-seconds"
    headline_metrics = [
        Metric("Violated seconds", f"{plan['violation_s']:,}", f"of {duration_s * len(planned):,} service-seconds"),
        Metric(
            "Resources held",
            format_number(plan["resource_s"] / duration_s),
            f"on average, of {result.resource_count:,}",
        ),
        Metric(
            "Mean power", format_power(plan["energy_j"] / duration_s), "IT power of pools and switches, without PUE"
        ),
        Metric("Peak power ahead", format_power(metrics.plan_peak_w), "with demand at the forecast's P90"),
    ]
    charted = planned.iloc[np.sort(np.argsort(-planned["violation_s"].to_numpy(), kind="stable")[:_MAX_SERVICES])]
    blocks: list[Chart | Table] = [
        _format_policy_table(result.tables["policies.csv"]),
        *(_build_latency_chart(result, row.service, row.limit_s) for row in charted.itertuples()),
        *_build_pool_charts(result),
        _format_service_table(services),
    ]
    notes = [f"Charts show the {_MAX_SERVICES} most violated services."] if len(planned) > _MAX_SERVICES else []
    warnings = [*result.warnings, *_collect_warnings(result, planned)]
    return Section(TITLE, f"{answer}.", headline_metrics, blocks, warnings, [*result.notes, *notes])


def build_advice(result: DdcResult) -> Advice:
    """State how many workers to hold, and compare the plan's latency violations with the baseline's."""
    horizon, workers = format_duration(result.metrics.plan_s), format_count(result.peak_worker_count, "worker")
    directory = "ddc/" if result.reservation else ""
    actions = [f"DDC: for the next {horizon}, hold up to {workers}, as in {directory}plan.csv."]
    plan, start = result.metrics.policies["plan"], result.tables["forecast.csv"]["time"].iloc[0]
    if not (baseline := result.metrics.policies.get(BASELINE_POLICY)):  # optional without [power]
        return Advice(actions, start=start)
    saving = 1 - plan["energy_j"] / baseline["energy_j"] if baseline["energy_j"] else 0.0
    return Advice(
        actions,
        service_levels=[ServiceLevel("DDC: time over latency limits", plan["violation_s"], baseline["violation_s"])],
        energy_saving=EnergySaving(saving, f"the policy {BASELINE_POLICY}"),
        start=start,
    )


def _collect_warnings(result: DdcResult, planned: pd.DataFrame) -> Iterator[str]:
    """Yield the warnings. `planned` has the rows of services.csv for the policy `plan`."""
    metrics = result.metrics
    if shortages := [f"{row.service} for {row.short_s:,} s" for row in planned.itertuples() if row.short_s]:
        yield f"The pools ran out. Under the plan, these went short: {', '.join(shortages)}."
    if dropped_count := int(planned["dropped"].sum()):
        yield f"The plan dropped {format_count(dropped_count, 'request')} that had waited too long."
    if metrics.plan_short_s:
        yield f"At the forecast's P90, the pools run out for {metrics.plan_short_s:,} s of the horizon."
    if unfinished_count := sum(
        count for reason, count in metrics.fallbacks.items() if "solver" in reason or "model" in reason
    ):
        yield (
            f"The MILP did not finish {format_count(unfinished_count, 'decision')}, so the best answer so far stood. "
            "Where its time limit was the cause, another run may differ. The reasons are in decisions.csv."
        )
    if relaxed_count := metrics.methods.get(BEST_EFFORT):
        yield (
            f"In {format_count(relaxed_count, 'decision')}, no placement kept every limit, and the quickest free pools "
            "were taken. They are in decisions.csv."
        )


def _format_policy_table(policies: pd.DataFrame) -> Table:
    return Table(
        "Policies",
        f"All met the same {policies['requests'][0]:,} requests. A second is violated for a service when the requests "
        "that arrived in it took longer than its limit on average, or one was dropped. "
        f"Energy is {ENERGY_BASIS}.",
        ["Policy", "Violated s", "Resource-s", "Dropped", "Short s", "IT energy"],
        [
            [
                row.policy,
                *(f"{count:,.0f}" for count in (row.violation_s, row.resource_s, row.dropped, row.short_s)),
                format_energy(row.energy_j),
            ]
            for row in policies.itertuples()
        ],
        "policies.csv",
    )


def _format_service_table(services: pd.DataFrame) -> Table:
    return Table(
        "Who went short",
        "A service is short while its policy needs more workers for it than the pools have left.",
        ["Service", "Policy", "Limit", "Mean latency", "Violated s", "Short s", "Most workers short"],
        [
            [
                row.service,
                row.policy,
                *map(format_duration, (row.limit_s, row.mean_latency_s)),
                *(f"{count:,}" for count in (row.violation_s, row.short_s, row.most_workers_short)),
            ]
            for _, rows in services.groupby("service", sort=False)
            for row in rows.itertuples()
        ],
        "services.csv",
    )


def _build_latency_chart(result: DdcResult, service: str, limit_s: float) -> Chart:
    rows = result.tables["latency.csv"].loc[lambda table: table["service"] == service]
    y = charts.encode_number("y", "latency (ms)", type="log", nice=False)
    lines = _build_time_layer(result, {policy: 1000 * rows[f"{policy}_s"] for policy in result.metrics.policies}, y)
    return Chart(
        f"Latency of {service}",
        f"The worst second's mean latency at each point. Dashes mark the limit of {format_duration(limit_s)}.",
        charts.build_chart(lines, _build_rule_layer(1000 * limit_s, y), height=190),
        "latency.csv",
    )


def _build_pool_charts(result: DdcResult) -> Iterator[Chart]:
    by_policy = {str(policy): rows for policy, rows in result.tables["held.csv"].groupby("policy", sort=False)}
    y = charts.encode_number("y", "resources")
    lines = _build_time_layer(result, {policy: rows["resources"] for policy, rows in by_policy.items()}, y)
    yield Chart(
        "Resources held",
        "Compute and memory together. Dashes mark the most that can be paired into workers, with the queues.",
        charts.build_chart(lines, _build_rule_layer(result.usable_resource_count, y)),
        "held.csv",
    )
    power_kw = {policy: (rows["compute_w"] + rows["memory_w"]) / 1000 for policy, rows in by_policy.items()}
    lines = _build_time_layer(result, power_kw, charts.encode_number("y", "IT power (kW)"))
    yield Chart(
        "Power of the pools",
        "Compute and memory, without the switches. Each point is the peak of its bin.",
        charts.build_chart(lines),
        "held.csv",
    )


def _build_time_layer(result: DdcResult, by_policy: dict[str, pd.Series], y: charts.Spec) -> charts.Spec:
    """Build a line for each policy from its value in each second, reduced to the maxima of `_MAX_POINTS` bins."""
    duration_s = len(by_policy["plan"])
    axis = build_time_axis(result.metrics.validation_start, duration_s, "the start of the validation")
    bin_s = -(-duration_s // _MAX_POINTS)
    points = {name: values.groupby(np.arange(duration_s) // bin_s * bin_s).max() for name, values in by_policy.items()}
    return axis.build_line_layer({policy: (line.index, line.to_numpy()) for policy, line in points.items()}, y)


def _build_rule_layer(value: float, y: charts.Spec) -> charts.Spec:
    return charts.build_layer(
        pd.DataFrame({"y": [value]}), {"type": "rule", "color": charts.TEXT_COLOR, "strokeDash": [4, 3]}, y=y
    )
