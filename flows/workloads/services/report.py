"""The text of the report on `[services]` that does not depend on `hardware`."""

import pandas as pd

from flows.formatting import format_count, format_percent
from flows.workloads.advice import ServiceLevel

TITLE = "Services"


def format_saving(saving: float) -> str:
    """Format the fraction `saving` as "12% less" or, if it is negative, "12% more"."""
    return f"{format_percent(abs(saving))} {'less' if saving >= 0 else 'more'}"


def format_count_range(counts: pd.Series) -> str:
    """Format the minimum and the maximum of `counts`, or their single value."""
    return f"{counts.min():,} to {counts.max():,}" if counts.min() < counts.max() else f"{counts.max():,}"


def build_latency_level(
    plan_s: float, baseline_s: float, missed_count: int, baseline_missed_count: int
) -> ServiceLevel:
    """Compare the P99 latency and the missed deadlines of the plan with those of business as usual."""
    detail = f"{format_count(missed_count, 'missed deadline')}, against {baseline_missed_count:,}"
    return ServiceLevel("Services: P99 latency", plan_s, baseline_s, detail)
