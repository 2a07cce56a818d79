"""Means over seeds, and differences that are paired by seed, each with Student's 95% confidence interval."""

import numpy as np
import pandas as pd
from scipy.special import stdtrit

CONFIDENCE = 0.95


def compare_groups(values: pd.DataFrame, within: list[str], between: str) -> pd.DataFrame:
    """Within each group of the columns `within`, compare each value of the column `between` with the first.

    `values` also has the columns seed and value. Runs with the same seed are correlated, so the spread of their
    differences is often far below that of the values.
    """
    values = values[np.isfinite(values["value"].astype(float))]
    values = values.assign(value=[float(f"{value:.10g}") for value in values["value"]])  # so that rounding is no change
    values = values.assign(against=values.groupby(within)[between].transform("first"))
    firsts = values.loc[values[between] == values["against"], [*within, "seed", "value"]]
    paired = values.merge(firsts, how="left", on=[*within, "seed"], suffixes=("", "_first"))
    groups = paired.assign(change=paired["value"] - paired["value_first"]).groupby([*within, between], sort=False)
    means = _compute_interval(groups["value"], ["seeds", "mean", "low", "high"])
    changes = _compute_interval(groups["change"], ["pairs", "change", "change_low", "change_high"])
    return pd.concat([means, groups["against"].first(), changes], axis=1).reset_index()


def _compute_interval(groups: pd.api.typing.SeriesGroupBy, names: list[str]) -> pd.DataFrame:
    """One value gives no interval."""
    count, mean = groups.count(), groups.mean()
    half_width = stdtrit(count - 1, (1 + CONFIDENCE) / 2) * groups.sem()
    return pd.concat([count, mean, mean - half_width, mean + half_width], axis=1, keys=names)
