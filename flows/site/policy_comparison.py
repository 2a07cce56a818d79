"""Compares users' battery policies with the plan, business as usual and perfect foresight."""

from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from flows.formatting import format_duration, format_money, format_number, format_power
from flows.report.page import Table
from flows.site.config import FORESIGHT_POLICY
from flows.site.savings import compute_savings
from flows.site.verdict import Verdict

POLICIES_FILE = "power/policies.csv"


def measure_policies(verdict: Verdict) -> dict[str, dict[str, Any]]:
    """Return the totals and the saving of each policy, by name. Without a user's policy, return none."""
    if not verdict.policy_totals:
        return {}
    baseline = verdict.baseline.totals
    rows = {}
    for name, totals in {"plan": verdict.plan.totals, "usual": baseline, **verdict.policy_totals}.items():
        savings = compute_savings(totals, baseline, None)
        rows[name] = {**totals._asdict(), "cost_saving": savings.total if savings else None}
    return rows


def build_policy_table(verdict: Verdict) -> pd.DataFrame | None:
    """Build `POLICIES_FILE`, if the site has a user's policy."""
    rows = [{"policy": name, **row} for name, row in measure_policies(verdict).items()]
    return pd.DataFrame(rows) if rows else None


def format_policy_tables(verdict: Verdict) -> Iterator[Table]:
    """Format the same rows for the report."""
    if not (rows := measure_policies(verdict)):
        return
    currency = verdict.inputs.settings.currency
    money_labels = {"total_cost": "Cost", "cost_saving": "Saving"} if verdict.savings else {}

    def format_cells(row: Mapping[str, Any]) -> list[str]:
        return [
            *(format_money(row[key], currency) for key in money_labels),
            f"{format_number(row['energy_kwh'])} kWh",
            format_power(row["peak_w"]),
            format_duration(row["over_cap_s"]) if row["over_cap_s"] else "none",
        ]

    caption = (
        "Each policy operates the battery against the plan's load, and only the plan is exported. usual is business as "
        "usual, with no battery. Cost includes the change in stored energy."
    )
    if FORESIGHT_POLICY in rows:
        caption += f" {FORESIGHT_POLICY} knows the future, and ends with the plan's charge."
    header = ["Policy", *money_labels.values(), "Imported", "Peak power", "Time over the cap"]
    yield Table(
        "Battery policies", caption, header, [[name, *format_cells(row)] for name, row in rows.items()], POLICIES_FILE
    )
