"""Answers "how large a battery?" from a sweep that varies its capacity."""

import pandas as pd

from flows.formatting import format_duration, format_money, format_number, format_power
from flows.report import charts
from flows.report.page import Chart, Section, Table
from flows.site.site_file import POWER
from flows.sweep.comparison import Comparison

CAPACITY_KEY = "power.battery.capacity_kwh"
SIZING_FILE = "battery.csv"
_MEASURES = ["total_cost", "cost_saving", "perfect_foresight_saving", "peak_w"]
_MAX_CHARTED_GROUPS = len(charts.PALETTE)


def build_sizing_table(comparison: Comparison) -> pd.DataFrame | None:
    """Tabulate the bill and the saving by capacity, as means over the seeds.

    Scenarios whose other varied values are equal form a `group`. `marginal_saving_per_kwh` is the gain in `cost_saving`
    over the group's next smaller capacity that passed, divided by the added capacity. A scenario that failed may have
    saved by leaving work undone, so it has none.

    Returns:
        None if `CAPACITY_KEY` is not varied, or no scenario has a cost.
    """
    measures = comparison.measures[comparison.measures["section"] == POWER]
    if CAPACITY_KEY not in comparison.scenarios[0].values or "cost_saving" not in set(measures["measure"]):
        return None
    means = measures.pivot_table(index="scenario", columns="measure", values="mean").reindex(columns=_MEASURES)
    means = means.dropna(subset="cost_saving")
    scenarios = [comparison.scenarios[number - 1] for number in means.index]
    table = pd.DataFrame(
        {
            "scenario": scenario.number,
            "group": ", ".join(f"{key}={value}" for key, value in scenario.values.items() if key != CAPACITY_KEY),
            "capacity_kwh": float(scenario.values[CAPACITY_KEY]),
            "passed": comparison.has_passed(scenario),
        }
        for scenario in scenarios
    ).join(means, on="scenario")
    table = table.sort_values(["group", "capacity_kwh"], ignore_index=True)
    gains = table[table["passed"]].groupby("group")[["cost_saving", "capacity_kwh"]].diff()
    return table.assign(marginal_saving_per_kwh=gains["cost_saving"] / gains["capacity_kwh"])


def build_sizing_section(comparison: Comparison, table: pd.DataFrame) -> Section:
    """Build the section "Battery size" from the result of `build_sizing_table`."""
    currency = str(comparison.scenarios[0].tables[POWER].get("currency", ""))
    window = format_duration(max(result.window_s for result in comparison.results.values()))
    rows = [
        [
            f"{row['capacity_kwh']:,g} kWh"
            + (f", {row['group']}" if row["group"] else "")
            + ("" if row["passed"] else " (FAILED)"),
            *(format_money(row[column]) for column in ("total_cost", "cost_saving", "perfect_foresight_saving")),
            format_power(row["peak_w"]),
            format_number(row["marginal_saving_per_kwh"]),
        ]
        for row in table.to_dict("records")
    ]
    header = ["Capacity", "Total cost", "Saving", "With foresight", "Peak power", "Saving per added kWh"]
    caption = f"Over the {window} that were simulated{f', in {currency}' if currency else ''}."
    blocks: list[Chart | Table] = [Table("Bill and saving by capacity", caption, header, rows, SIZING_FILE)]
    passed = table[table["passed"]]
    if 0 < passed["group"].nunique() <= _MAX_CHARTED_GROUPS:
        series = {
            str(group) or "Saving": (sizes["capacity_kwh"], sizes["cost_saving"])
            for group, sizes in passed.groupby("group")
        }
        layer = charts.build_line_layer(series, "capacity (kWh)", f"saving ({currency})" if currency else "saving")
        blocks.append(Chart("Saving by capacity", "Against business as usual.", charts.build_chart(layer), SIZING_FILE))
    return Section("Battery size", _describe_sizes(table, currency, window), [], blocks)


def _describe_sizes(table: pd.DataFrame, currency: str, window: str) -> str:
    passed = table[table["passed"]]
    if passed.empty:
        return "No capacity passed its validation with every seed."
    best = passed.sort_values("capacity_kwh").sort_values("cost_saving", ascending=False, kind="stable").iloc[0]
    group = f" with {best['group']}" if best["group"] else ""
    sentences = [
        f"The largest saving is {format_money(best['cost_saving'], currency)} in {window}, at "
        f"{best['capacity_kwh']:,g} kWh{group}."
    ]
    sizes = table[table["group"] == best["group"]]
    if not sizes["passed"].iloc[0]:
        sentences.append(f"The smallest capacity that passes is {sizes['capacity_kwh'][sizes['passed']].min():,g} kWh.")
    if len(steps := sizes.dropna(subset="marginal_saving_per_kwh")):
        marginals = dict.fromkeys(
            f"{format_number(row['marginal_saving_per_kwh'])} {currency}".strip() + f" at {row['capacity_kwh']:,g} kWh"
            for row in steps.iloc[[0, -1]].to_dict("records")
        )
        sentences.append(
            f"An added kWh saves {' and '.join(marginals)}. Capacity pays while that exceeds what a kWh of battery "
            f"costs you for {window}; its purchase is not counted here."
        )
    return " ".join(sentences)
