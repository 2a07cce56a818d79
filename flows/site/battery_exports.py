"""Exports the battery's coming setpoints, as a CSV file and as Prometheus gauges."""

import pandas as pd

from flows.site.site_file import POWER
from flows.workloads.exports import (
    ExportContext,
    ExportFile,
    Exports,
    MetricSample,
    build_expiry_sample,
    convert_to_seconds,
    format_instant,
    parse_instant_s,
    resolve_data_time_s,
)
from joulery_values.units import J_PER_KWH

BATTERY_FILE = "battery.csv"
_COLUMNS = ["start", "end", "battery_w", "grid_limit_w", "cap_w", "reserve_kwh", "solar_limit_w", "battery_kwh"]
_VALID_INTERVAL_COUNT = 2  # of replanning, so that a plan stays valid while its successor is computed
_HELP_TEXTS = {
    "step_start_timestamp_seconds": "When a step of the battery's plan starts.",
    "step_end_timestamp_seconds": "When a step of the battery's plan ends.",
    "setpoint_watts": "The battery power requested in a step, positive when charging.",
    "grid_limit_watts": "The power at the meter that the battery holds in a step, overriding its setpoint.",
    "cap_watts": "The lowest cap at the meter in a step.",
    "reserve_joules": "The stored energy that only holding the cap may use in a step.",
    "solar_limit_watts": "The limit on solar power in a step.",
}


def build_battery_exports(
    battery_plan: pd.DataFrame, replan_interval_s: float, context: ExportContext, is_charge_measured: bool = False
) -> Exports:
    """Build `BATTERY_FILE` with the whole horizon, and gauges for the steps that start before the plan expires.

    Args:
        battery_plan: The table power/battery.csv.
        replan_interval_s: The time between two plans in the simulation.
        context: When the exports are made.
        is_charge_measured: Whether the plan starts from `current_charge`.
    """
    first_label = battery_plan["start"].tolist()[0]
    plan_start_s = resolve_data_time_s(first_label, context)
    starts_s, ends_s = convert_to_seconds(battery_plan["start"]), convert_to_seconds(battery_plan["end"])
    offset_s = plan_start_s - starts_s.iloc[0]
    gauges = pd.DataFrame(
        {
            "step_start_timestamp_seconds": starts_s + offset_s,
            "step_end_timestamp_seconds": ends_s + offset_s,
            "setpoint_watts": battery_plan["battery_w"],
            "grid_limit_watts": battery_plan["grid_limit_w"],
            "reserve_joules": battery_plan["reserve_kwh"] * J_PER_KWH,
            **{
                f"{name}_watts": battery_plan[f"{name}_w"]
                for name in ("cap", "solar_limit")
                if f"{name}_w" in battery_plan
            },
        }
    )
    expiry_s = min(plan_start_s + _VALID_INTERVAL_COUNT * replan_interval_s, ends_s.iloc[-1] + offset_s)
    samples = [
        MetricSample(f"joulery_battery_{name}", help_text, {"step": step}, float(value))
        for name, help_text in _HELP_TEXTS.items()
        if name in gauges
        for step, value in enumerate(gauges[name][starts_s + offset_s < expiry_s])
    ]
    instruction = (
        "load it into the battery's controller, which must hold the meter under grid_limit_w whatever battery_w asks. "
        f"Replace it with a new plan by {format_instant(expiry_s)}."
    )
    text = battery_plan.filter(_COLUMNS).to_csv(index=False, lineterminator="\n")
    exports = Exports([ExportFile(BATTERY_FILE, text, instruction)], [*samples, build_expiry_sample(POWER, expiry_s)])
    if not is_charge_measured:
        exports.risks.append(
            f"Battery: the setpoints assume that it holds {battery_plan['battery_kwh'].iloc[0]:z,.1f} kWh now. "
            "That is simulated, not measured. Set current_charge in [power.battery]."
        )
    if parse_instant_s(first_label) is None:
        exports.warnings.append(
            "The site's times have no zone or no dates, so the battery's gauges start at "
            f"{format_instant(plan_start_s)}. Give dated inputs, and set time_zone in [power]."
        )
    return exports
