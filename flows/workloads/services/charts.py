"""The charts of `[services]` that do not depend on `hardware`."""

from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd

from flows.formatting import format_percent, format_power
from flows.report import charts
from flows.report.page import Chart
from flows.report.time_axis import TimeAxis, build_time_axis

MAX_CHARTED_SERVICES = 4
_MAX_POWER_POINTS = 720


def build_validation_axis(start: str | float, validation_s: float) -> TimeAxis:
    """Build the axis of a validation window of `validation_s`, whose `start` is labelled as in the tables."""
    return build_time_axis(start, validation_s, "the start of the validation")


def build_forecast_charts(
    forecast: pd.DataFrame, models: Mapping[str, str], step_s: float, axis: TimeAxis
) -> Iterator[Chart]:
    """Chart the table forecast.csv for each of the first services, whose forecast models are `models`."""
    for name, rows in list(forecast.groupby("service", sort=False))[:MAX_CHARTED_SERVICES]:
        observed = rows.dropna(subset="actual")
        coverage = format_percent((observed["actual"] <= observed["p90"]).mean())
        yield Chart(
            f"Forecast and demand of {name}" if len(models) > 1 else "Forecast and demand",
            f"By {models[str(name)]}, each horizon from its own past. "
            f"The band is P10 to P90, and P90 covered {coverage} of the steps.",
            charts.build_fan_chart(
                rows.assign(x=axis.convert_times(np.arange(len(rows)) * step_s)), "", "jobs a second", axis.encode_x()
            ),
            "forecast.csv",
        )


def build_power_chart(power: pd.DataFrame, floor_w: float, axis: TimeAxis) -> Chart:
    """Chart the table power_by_policy.csv. `floor_w` is the minimum power of the hardware."""
    series = {
        str(name): charts.downsample_peaks(
            rows["time_s"], (rows["server_w"] + rows["network_w"]) / 1e3, _MAX_POWER_POINTS
        )
        for name, rows in power.groupby("policy", sort=False)
    }
    caption = f"On a logarithmic scale. With no work the cluster draws at least {format_power(floor_w)}."
    scale = {"type": "log", "nice": False, "padding": 8} if floor_w else {}
    layer = axis.build_line_layer(series, charts.encode_number("y", "IT power (kW)", **scale))
    return Chart("Power over time", caption, charts.build_chart(layer, height=300), "power_by_policy.csv")
