"""The first section of a site's report: what to do, what it risks, and then the evidence."""

import math
from collections.abc import Callable, Iterator, Sequence

import pandas as pd

from flows.formatting import format_duration, format_energy, format_money, format_number, format_percent, format_power
from flows.report.measures import Measure, build_duration_measure, build_energy_measure, build_power_measure
from flows.report.page import Chart, Metric, Section, Table
from flows.site.battery_report import build_battery_charts, describe_next_action
from flows.site.charts import build_horizon_chart, build_validation_charts
from flows.site.cost_report import build_bill_tables, describe_saving
from flows.site.metering import measure_power
from flows.site.policy_comparison import format_policy_tables
from flows.site.tables import POWER_FILE
from flows.site.timeline import select_inflexible
from flows.site.verdict import Verdict
from flows.workloads.advice import Advice
from flows.workloads.registry import load_workload_type
from joulery_values.units import J_PER_KWH

MEASURES = {
    "total_cost": Measure("Total cost"),
    "energy_kwh": build_energy_measure("Energy", J_PER_KWH),
    "peak_w": build_power_measure("Peak power"),
    "over_cap_s": build_duration_measure("Over the cap"),
    "cost": Measure("Energy cost"),
    "demand_cost": Measure("Demand charge"),
    "co2_kg": Measure("CO2 (kg)"),
    "cost_saving": Measure("Saving"),
    "perfect_foresight_saving": Measure("With foresight"),
}
NO_CHANGE = "the same"


def build_site_section(
    verdict: Verdict, allocation: pd.DataFrame, advice: Sequence[Advice], export_advice: Advice
) -> Section:
    """Build the section "Site power".

    Args:
        verdict: The result of the validation.
        allocation: The table power/plan.csv.
        advice: What each workload says to do, and what it risks.
        export_advice: The same for the exports.
    """
    blocks: list[Chart | Table] = [_build_totals_table(verdict), *format_policy_tables(verdict)]
    blocks += [*build_validation_charts(verdict), *build_battery_charts(verdict), *build_bill_tables(verdict)]
    if verdict.plan.workloads:
        blocks += [build_horizon_chart(verdict, allocation), _build_workload_table(verdict)]
    actions = [*describe_next_action(verdict), *(action for item in advice for action in item.actions)]
    actions += _describe_lowest_cap(verdict, allocation)
    return Section(
        "Site power",
        _compare_with_baseline(verdict),
        [],
        blocks,
        [*_warn_of_outdated_traces(verdict), *verdict.inputs.warnings],
        [*_collect_notes(verdict)],
        actions=[] if verdict.failures else [*actions, *export_advice.actions],
        risks=[*_collect_risks(verdict), *(risk for item in (*advice, export_advice) for risk in item.risks)],
        failures=verdict.failures,
    )


def build_metered_energy_metric(verdict: Verdict, name: str) -> Metric:
    """Build the energy of the workload `name` at the meter, which its section shows beside its IT energy."""
    energy = format_energy(verdict.plan.compute_energy_kwh(name) * J_PER_KWH)
    detail = f"with idle hardware and PUE, over the site's {format_duration(verdict.plan.end_s)}"
    return Metric("Energy at the meter", energy, detail)


def format_change(plan: float, baseline: float) -> str:
    """Format `plan` relative to `baseline` as "12.0% less", "12.0% more" or `NO_CHANGE`."""
    change = plan / baseline - 1 if baseline else 0.0
    return f"{format_percent(abs(change))} {'more' if change > 0 else 'less'}" if abs(change) >= 5e-4 else NO_CHANGE


def _compare_with_baseline(verdict: Verdict) -> str:
    if verdict.failures:
        return "The figures below are those of the plan that failed."
    plan, baseline = verdict.plan.totals, verdict.baseline.totals
    excess = f", which exceeded the cap for {format_duration(baseline.over_cap_s)}" if baseline.over_cap_s else ""
    change = format_change(plan.energy_kwh + verdict.plan.recharge_kwh, baseline.energy_kwh)
    subject = "Net of the battery's change in charge, the plan" if verdict.plan.recharge_kwh else "The plan"
    energy = f"{subject} used {change} energy {'as' if change == NO_CHANGE else 'than'} business as usual{excess}."
    return " ".join([energy, *describe_saving(verdict)])


def _list_totals(verdict: Verdict) -> list[tuple[str, str, Callable[[float], str]]]:
    """The label, field and formatter of each physical total that the site has."""
    totals: list[tuple[str, str, Callable[[float], str]]] = [
        ("Energy", "energy_kwh", lambda energy_kwh: f"{format_number(energy_kwh)} kWh"),
        ("CO\N{SUBSCRIPT TWO}", "co2_kg", lambda co2_kg: f"{format_number(co2_kg)} kg"),
        ("Peak power", "peak_w", format_power),
    ]
    return [total for total in totals if getattr(verdict.plan.totals, total[1]) is not None]


def _build_totals_table(verdict: Verdict) -> Table:
    totals = _list_totals(verdict)
    if verdict.savings:
        totals.insert(1, ("Cost", "total_cost", lambda cost: format_money(cost, verdict.inputs.settings.currency)))
    totals.append(("Time over the cap", "over_cap_s", lambda time_s: format_duration(time_s) if time_s else "none"))
    rows = [
        [name, *(format_value(getattr(profile.totals, field)) for _, field, format_value in totals)]
        for name, profile in [("Plan", verdict.plan), ("Business as usual", verdict.baseline)]
    ]
    timeline, settings = verdict.inputs.timeline, verdict.inputs.settings
    metering = f"a mean over {format_duration(settings.cap_window)}" if settings.cap_window else "instantaneous"
    pue = verdict.plan.pue.sample_watts(verdict.plan.table["time_s"][:-1] if verdict.plan.end_s else [0.0])
    pue_range = " to ".join(dict.fromkeys(f"{value:g}" for value in (pue.min(), pue.max())))
    overhead = f", with idle hardware and a PUE of {pue_range}" if verdict.plan.workloads else ""
    caption = (
        f"At the meter{overhead}, from {timeline.format_time(0)} to "
        f"{timeline.format_time(verdict.plan.end_s)}. Peak power is {metering}."
    )
    if settings.active_battery:
        caption += " Energy is the import, and business as usual has no battery."
    return Table(
        "The plan beside business as usual", caption, ["", *(label for label, _, _ in totals)], rows, "power/totals.csv"
    )


def _build_workload_table(verdict: Verdict) -> Table:
    rows = []
    for name in verdict.plan.workloads:
        workload = load_workload_type(name)
        energies_kwh = verdict.plan.compute_energy_kwh(name), verdict.baseline.compute_energy_kwh(name)
        cells = (f"{format_number(energy_kwh)} kWh" for energy_kwh in energies_kwh)
        rows.append([workload.label, *cells, format_change(*energies_kwh), verdict.baseline_labels[name]])
    header = ["Part", "Plan, at the meter", "As usual", "Change", "Business as usual is"]
    caption = (
        "Over the same window, with idle hardware and PUE. A section's own energy and saving differ from these: they "
        "are without PUE, and cover only its own simulation."
    )
    return Table("Energy by part", caption, header, rows, POWER_FILE)


def _describe_lowest_cap(verdict: Verdict, allocation: pd.DataFrame) -> Iterator[str]:
    if not (is_lowest := allocation["cap_w"] == allocation["cap_w"].min()).all():
        first_row, timeline = int(is_lowest.idxmax()), verdict.inputs.timeline
        later_s = allocation["time_s"][~is_lowest & (allocation.index > first_row)]
        end = f" to {timeline.format_time(timeline.now_s + later_s.iloc[0])}" if len(later_s) else " on"
        yield (
            f"Expect the cap to be lowest, at {format_power(allocation['cap_w'][first_row])}, from "
            f"{timeline.format_time(timeline.now_s + allocation['time_s'][first_row])}{end}."
        )


def _warn_of_outdated_traces(verdict: Verdict) -> Iterator[str]:
    timeline = verdict.inputs.timeline
    for name in timeline.outdated:
        end = timeline.format_time(timeline.starts_s[name] + verdict.inputs.windows[name].length_s)
        power = "is at rest" if load_workload_type(name).is_flexible else "draws its simulated mean"
        yield f"The trace of [{name}] ends long before the others, at {end}, so here it {power}. Give a newer one."


def _collect_risks(verdict: Verdict) -> Iterator[str]:
    reading = verdict.bound.reading
    if not verdict.failures and math.isfinite(headroom_w := reading.worst_cap_w - reading.worst_power_w):
        yield f"At its closest the site came within {format_power(max(headroom_w, 0))} of the cap."
    for name in select_inflexible(verdict.plan.workloads):
        power, reserve = verdict.plan.workloads[name], verdict.reserves[name].validation
        if excess_w := measure_power(
            power, reserve, verdict.plan.end_s, verdict.inputs.settings.cap_window
        ).max_excess_w:
            label = load_workload_type(name).label
            yield f"{label} drew up to {format_power(excess_w)} more than was set aside. Raise margin."


def _collect_notes(verdict: Verdict) -> Iterator[str]:
    timeline = verdict.inputs.timeline
    for name in select_inflexible(verdict.plan.workloads):
        start_s = timeline.starts_s[name]
        end_s = start_s + verdict.inputs.windows[name].length_s
        if start_s > 0 or end_s < verdict.plan.end_s:
            yield (
                f"[{name}] is simulated from {timeline.format_time(start_s)} to {timeline.format_time(end_s)}. In the "
                "rest of the window its power is estimated from its demand, or outside its trace from its mean."
            )
    if verdict.model_errors:
        sections = " and ".join(f"[{name}]" for name in verdict.model_errors)
        yield (
            f"Every figure is simulated. The power model of {sections} is fitted to a meter: energy, cost and carbon "
            "use its mean, and the cap is checked against its upper bound."
        )
        return
    if verdict.plan.workloads:
        yield "Every figure is simulated on the hardware that the site file describes. None is measured."
    elif verdict.inputs.settings.active_battery:
        yield "The battery is simulated against the load file. Each plan saw only earlier load and published prices."
