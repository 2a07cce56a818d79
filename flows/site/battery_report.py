"""The battery in the site's report: its next action, its state of charge and its coming power."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from flows.formatting import format_number, format_power
from flows.report import charts
from flows.report.page import Chart
from flows.report.time_axis import TimeAxis
from flows.site.charts import DETAIL_SPAN_S
from flows.site.config import BatterySettings
from flows.site.tables import POWER_FILE
from flows.site.verdict import Verdict
from flows.workloads.exports import convert_to_seconds
from joulery_values.units import J_PER_KWH
from simcore.steps import StepPower

_IDLE_FRACTION = 0.005  # of the battery's power; a smaller setpoint is not worth a sentence
_SMALL_CHART_HEIGHT = 130
_PLAN_FILE = "power/battery.csv"


def describe_next_action(verdict: Verdict) -> Iterator[str]:
    """Describe the first run of steps in which the battery charges, or discharges, and the current grid limit."""
    plan, battery, timeline = verdict.battery_plan, verdict.inputs.settings.active_battery, verdict.inputs.timeline
    if plan is None or battery is None:
        return
    edges_s, battery_w = _compute_step_edges_s(plan), _compute_expected_power_w(plan, battery)
    directions = np.sign(battery_w) * (np.abs(battery_w) > _IDLE_FRACTION * battery.power_w)
    if directions.any():
        first = int(np.flatnonzero(directions)[0])
        stop = first + int(np.argmax(np.append(directions[first:], 0) != directions[first]))
        energy_kwh = abs(battery_w[first:stop] @ np.diff(edges_s)[first:stop]) / J_PER_KWH
        start, end = (timeline.format_time(timeline.now_s + edges_s[index]) for index in (first, stop))
        action = (
            f"Battery: {'charge' if directions[first] > 0 else 'discharge'} {format_number(energy_kwh)} kWh at up to "
            f"{format_power(np.abs(battery_w[first:stop]).max())}, from {start} to {end}."
        )
    else:
        action = f"Battery: stay idle until {timeline.format_time(timeline.now_s + edges_s[-1])}."
    if np.isfinite(limit_w := plan["grid_limit_w"].iloc[0]):
        action += f" For now, discharge whenever the meter would exceed {format_power(limit_w)}."
    yield action


def build_battery_charts(verdict: Verdict) -> Iterator[Chart]:
    """Chart the state of charge and the price around now, and the coming power. Without a battery, nothing."""
    plan, battery = verdict.battery_plan, verdict.inputs.settings.active_battery
    if plan is None or battery is None:
        return
    timeline, table, edges_s = verdict.inputs.timeline, verdict.plan.table, _compute_step_edges_s(plan)
    start_s = max(timeline.now_s - DETAIL_SPAN_S, 0.0)
    span_s = timeline.now_s + edges_s[-1] - start_s
    axis, table_s = timeline.build_axis(start_s, span_s), table["time_s"]
    past_s = np.r_[start_s, table_s[table_s.between(start_s, timeline.now_s, "neither")], timeline.now_s]
    past_x, coming_x = axis.convert_times(past_s - start_s), axis.convert_times(timeline.now_s + edges_s - start_s)

    charge_series = {
        "Simulated": (past_x, np.interp(past_s, table["time_s"], table["battery_kwh"])),
        "Planned": (coming_x[:-1], plan["battery_kwh"]),
        "Reserve": (coming_x[:-1], plan["reserve_kwh"]),
    }
    x = axis.encode_x()
    spec = charts.build_chart(
        charts.build_line_layer(charge_series, "", "stored energy (kWh)", x=x), height=_SMALL_CHART_HEIGHT
    )
    yield Chart(
        "The battery's state of charge", "Simulated until now, and then planned at the expected load.", spec, POWER_FILE
    )

    if "price" in table and table["price"].nunique() > 1:
        price_series = {
            "Past": (past_x, StepPower(table["time_s"], table["price"]).sample_watts(past_s)),
            "Coming": (coming_x, _repeat_last_value(plan["price"])),
        }
        y_title = f"{verdict.inputs.settings.currency or 'price'} per kWh"
        layer = charts.build_line_layer(price_series, "", y_title, steps=True, x=x)
        spec = charts.build_chart(layer, height=_SMALL_CHART_HEIGHT)
        yield Chart("The price", "Coming prices that are not published yet are forecasts.", spec, POWER_FILE)
    expected = plan.assign(battery_w=_compute_expected_power_w(plan, battery))
    yield _build_coming_power_chart(expected, edges_s, timeline.build_axis(timeline.now_s, edges_s[-1]))


def _build_coming_power_chart(plan: pd.DataFrame, edges_s: np.ndarray, axis: TimeAxis) -> Chart:
    labels = {
        "battery_w": "Battery",
        "load_w": "Expected load",
        "solar_w": "Expected solar",
        "grid_limit_w": "Grid limit",
    }
    series = {
        label: (edges_s, _repeat_last_value(plan[column].replace(np.inf, np.nan)) / 1e3)
        for column, label in labels.items()
        if column == "battery_w" or (column in plan and plan[column].replace(np.inf, 0).any())
    }
    spec = charts.build_chart(axis.build_line_layer(series, "power (kW)", steps=True))
    return Chart("The battery's coming power", "At the expected load, and positive when charging.", spec, _PLAN_FILE)


def _compute_expected_power_w(plan: pd.DataFrame, battery: BatterySettings) -> np.ndarray:
    """The mean power of each step at the expected load, which the fast rule may hold below its setpoint.

    It follows from the stored energy. The table does not have that at its end, so the last step counts as idle.
    """
    storing_w = np.append(np.diff(plan["battery_kwh"]) * J_PER_KWH / np.diff(plan["time_s"]), 0.0)
    return np.asarray(storing_w * np.sqrt(battery.efficiency) ** -np.sign(storing_w))


def _compute_step_edges_s(plan: pd.DataFrame) -> np.ndarray:
    """The start of each step and the end of the last, in seconds from now."""
    last_step = plan.tail(1)
    last_step_s = convert_to_seconds(last_step["end"]) - convert_to_seconds(last_step["start"])
    return np.append(plan["time_s"], last_step["time_s"] + last_step_s)


def _repeat_last_value(values: pd.Series) -> np.ndarray:
    return np.append(values.to_numpy(float), values.iloc[-1])
