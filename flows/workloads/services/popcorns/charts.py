"""The charts in the report's section on the services."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from flows.report import charts
from flows.report.page import Chart
from flows.workloads.services.charts import build_forecast_charts, build_power_chart, build_validation_axis
from flows.workloads.services.popcorns.result import TAIL_FRACTIONS, ServicesResult
from flows.workloads.validation_window import ENERGY_BASIS
from joulery_values.units import J_PER_KWH
from simcore.arrays import Floats

_MAX_HEATMAP_ROWS, _MAX_HEATMAP_COLUMNS = 12, 128


def build_charts(result: ServicesResult) -> list[Chart]:
    """Build all charts, in the order of the report."""
    axis, tables = build_validation_axis(result.metrics.validation_start, result.metrics.validation_s), result.tables
    profiles = list(result.profiles.items())[:_MAX_HEATMAP_ROWS]
    return [
        *build_forecast_charts(tables["forecast.csv"], result.metrics.chosen, result.step_s, axis),
        build_power_chart(tables["power_by_policy.csv"], result.metrics.floor_w, axis),
        _build_latency_chart(result),
        Chart(
            "Sleeping servers",
            "The share of the time that each rack's servers were awake.",
            _build_heatmap({name: profile.rack_awake for name, profile in profiles}, "rack"),
        ),
        Chart(
            "Sleeping line cards",
            "The share of the time that each switch's line cards were awake. "
            "Racks' switches come first, then the tiers above.",
            _build_heatmap({name: profile.switch_awake for name, profile in profiles}, "switch"),
        ),
        _build_component_chart(result),
    ]


def _build_latency_chart(result: ServicesResult) -> Chart:
    series = {name: (profile.latencies_s, TAIL_FRACTIONS) for name, profile in result.profiles.items()}
    y = charts.encode_number("y", "share of jobs that took longer", type="log") | {
        "axis": {"format": "~%", "values": [1, 0.1, 0.01, 1e-3, 1e-4]}
    }
    layer = charts.build_line_layer(series, "", y, x=charts.encode_number("x", "latency (s)", type="log", nice=False))
    return Chart(
        "Latency",
        "Policies that save energy spend the slack between a job's run time and its deadline.",
        charts.build_chart(layer),
    )


def _build_component_chart(result: ServicesResult) -> Chart:
    table = result.tables["energy.csv"]
    is_server, is_active = table["hardware"].isin(result.server_type_names), table["state"] == "active"
    conditions = {
        "servers: busy cores": table["component"] == "busy cores",
        "servers: awake": is_server & is_active,
        "servers: asleep": is_server,
        "chassis and cooling": table["component"].isin(["chassis", "supply and cooling"]),
        "ports": table["component"] == "ports",
        "line cards: awake": is_active,
    }
    order = [*conditions, "line cards: asleep"]
    parts = table.assign(
        part=np.select(list(conditions.values()), order[:-1], order[-1]), kwh=table["energy_j"] / J_PER_KWH
    )
    totals = parts.groupby(["policy", "part"], sort=False, as_index=False)["kwh"].sum()
    bars = charts.build_layer(
        totals.assign(rank=totals["part"].map(order.index)),
        "bar",
        x=charts.encode_number("kwh", "energy (kWh)"),
        y=charts.encode_category("policy"),
        color=charts.encode_category("part", order),
        order={"field": "rank"},
    )
    caption = f"{ENERGY_BASIS}."
    return Chart(
        "Energy by component", caption, charts.build_chart(bars, height=26 * totals["policy"].nunique()), "energy.csv"
    )


def _build_heatmap(awake_fractions: Mapping[str, Floats], x_title: str) -> charts.Spec:
    count = len(next(iter(awake_fractions.values())))
    bin_width = -(-count // _MAX_HEATMAP_COLUMNS)
    bin_starts = np.arange(0, count, bin_width)
    frame = pd.concat(
        pd.DataFrame(
            {
                "policy": name,
                "x": bin_starts,
                "x2": bin_starts + bin_width,
                "awake": 100 * charts.downsample_mean(fractions, _MAX_HEATMAP_COLUMNS),
            }
        )
        for name, fractions in awake_fractions.items()
    )
    cells = charts.build_layer(
        frame,
        "rect",
        x=charts.encode_number("x", x_title, nice=False) | {"axis": {"grid": False, "tickMinStep": 1, "format": "d"}},
        x2={"field": "x2"},
        y=charts.encode_category("policy", paddingInner=0.12),
        color=charts.encode_number(
            "awake", "% awake", domain=[0, 100], range=["#eef1f5", charts.PALETTE[0]], interpolate="rgb"
        )
        | {"legend": {"gradientLength": 90}},
    )
    return charts.build_chart(cells, height=max(20 * len(awake_fractions), 60))
