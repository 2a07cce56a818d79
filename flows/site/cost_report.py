"""The parts of the site's report that are about money: the saving by cause, and the bill by month."""

from collections.abc import Iterator

from flows.formatting import format_duration, format_money, format_number, format_percent, format_power
from flows.report.page import Table
from flows.site.verdict import Verdict

HALF_CENT = 0.005


def describe_saving(verdict: Verdict) -> Iterator[str]:
    """State the saving by cause, and its perfect-foresight bound."""
    if (savings := verdict.savings) is None:
        return
    currency = verdict.inputs.settings.currency
    if len(parts := _list_savings(verdict)) > 1:
        sign, subject = (-1, "added cost") if savings.total <= -HALF_CENT else (1, "saving")
        causes = ", ".join(f"{label.lower()} {format_money(sign * saving)}" for label, saving in parts)
        yield f"By cause, the {subject} of {format_money(sign * savings.total, currency)} is {causes}."
    if (bound := savings.perfect_foresight) is not None:
        has_share = min(bound, savings.total) > HALF_CENT
        share = f"; the plan reaches {format_percent(savings.total / bound)} of that" if has_share else ""
        yield f"With perfect foresight for the battery, the saving would be {format_money(bound, currency)}{share}."


def build_bill_tables(verdict: Verdict) -> Iterator[Table]:
    """Build the bill by calendar month, if the site has a price of any kind."""
    if verdict.savings is None:
        return
    settings, plan, baseline = verdict.inputs.settings, verdict.plan.bill, verdict.baseline.bill
    labels = {"cost": "Energy cost", "demand_cost": "Demand charge", "carbon_cost": "Carbon cost", "wear_cost": "Wear"}
    columns = [column for column in labels if plan[column].any() or baseline[column].any()]
    rows = [
        [
            str(row["month"]),
            f"{format_number(row['energy_kwh'])} kWh",
            format_power(row["peak_w"]),
            format_power(usual["peak_w"]),
            *(format_money(row[column]) for column in (*columns, "total_cost")),
            format_money(usual["total_cost"]),
        ]
        for row, usual in zip(plan.to_dict("records"), baseline.to_dict("records"), strict=True)
    ]
    header = [
        "Month",
        "Imported",
        "Billed peak",
        "Billed peak as usual",
        *(labels[column] for column in columns),
        "Total",
        "Total as usual",
    ]
    caption = f"Under the plan{f', in {settings.currency}' if settings.currency else ''}."
    if settings.demand_charge:
        interval = format_duration(verdict.plan.site.tariff.window_s)
        caption += f" The billed peak is a mean over {interval}. A part of a month pays its whole demand charge."
    if settings.active_battery:
        caption += " The saving above also values the change in stored energy over the window."
    yield Table("The bill by month", caption, header, rows, "power/bill.csv")


def _list_savings(verdict: Verdict) -> list[tuple[str, float]]:
    """The label and saving of each cost that the site has."""
    savings, settings = verdict.savings, verdict.inputs.settings
    assert savings
    parts = [
        ("Energy cost", savings.energy, settings.price is not None),
        ("Demand charge", savings.demand_charge, settings.demand_charge > 0),
        ("Carbon cost", savings.carbon, settings.carbon_price > 0),
        ("Battery wear", savings.wear, False),
    ]
    return [(label, saving) for label, saving, is_priced in parts if is_priced or abs(saving) >= HALF_CENT]
