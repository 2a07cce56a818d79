"""The charts in the report's section on a commodity fleet."""

from collections.abc import Iterator

import numpy as np

from flows.report import charts
from flows.report.page import Chart
from flows.report.time_axis import TimeAxis
from flows.workloads.services.charts import (
    MAX_CHARTED_SERVICES,
    build_forecast_charts,
    build_power_chart,
    build_validation_axis,
)
from flows.workloads.services.fleet.result import FleetResult
from joulery_values.units import J_PER_KWH

_MAX_LATENCY_FACTOR = 10  # the latency axis ends at this multiple of the objective


def build_charts(result: FleetResult) -> list[Chart]:
    """Build all charts, in the order of the report."""
    axis, tables = build_validation_axis(result.metrics.validation_start, result.metrics.validation_s), result.tables
    return [
        _build_server_chart(result, axis),
        *_build_tradeoff_charts(result),
        *build_forecast_charts(tables["forecast.csv"], result.metrics.chosen, result.step_s, axis),
        build_power_chart(tables["power_by_policy.csv"], result.metrics.floor_w, axis),
    ]


def _build_server_chart(result: FleetResult, axis: TimeAxis) -> Chart:
    targets, power = result.tables["targets.csv"], result.tables["power_by_policy.csv"].set_index("policy")
    times_s = power.loc[["plan"], "time_s"].to_numpy()
    commanded = targets["servers"].to_numpy()[np.searchsorted(targets["time_s"], times_s, side="right") - 1]
    counts = {
        "plan: commanded": commanded,
        "autoscaler: powered": power.loc[["autoscaler"], "awake_servers"].to_numpy(),
        "demand": power.loc[["always-on"], "busy_servers"].to_numpy(),
    }
    series = {name: (times_s, values) for name, values in counts.items()}
    return Chart(
        "Demand and servers",
        "Demand is the number of servers that it keeps fully busy.",
        charts.build_chart(axis.build_line_layer(series, "servers", steps=True), height=300),
        "targets.csv",
    )


def _build_tradeoff_charts(result: FleetResult) -> Iterator[Chart]:
    objectives_s = result.metrics.p99_objective_s
    for name, rows in list(result.tables["tradeoff.csv"].groupby("service", sort=False))[:MAX_CHARTED_SERVICES]:
        if not (objective_s := objectives_s[str(name)]) > 0:  # the window has no jobs
            continue
        rows = rows.assign(kwh=rows["server_energy_j"] / J_PER_KWH)
        curves = {
            str(policy): (points["kwh"], points["p99_latency_s"])
            for policy, points in rows.groupby("policy", sort=False)
        }
        latencies_s = np.r_[rows["p99_latency_s"], objective_s]
        upper_s = min(latencies_s.max(), max(_MAX_LATENCY_FACTOR * objective_s, 2 * rows["p99_latency_s"].min()))
        y = charts.encode_number(
            "y", "P99 latency (s)", type="log", domain=[0.9 * latencies_s.min(), 1.1 * upper_s], nice=False
        )
        objective = {"objective": ([rows["kwh"].min(), rows["kwh"].max()], [objective_s, objective_s])}
        layer = charts.build_line_layer(curves | objective, "energy of the servers (kWh)", y)
        layer["mark"] |= {"point": True}
        yield Chart(
            f"Energy and latency of {name}" if len(objectives_s) > 1 else "Energy and latency",
            "The plan with more or less spare capacity, and the autoscaler's Pareto-optimal settings. Lower left is "
            "better. Unlike the table's, this energy excludes the switches.",
            charts.build_chart(layer, height=300),
            "tradeoff.csv",
        )
