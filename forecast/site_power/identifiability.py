"""What the training data cannot identify, as sentences for the user."""

import numpy as np

from forecast.site_power.features import LABEL_COLUMNS
from forecast.site_power.labels import LabelColumns
from forecast.site_power.model import Regression
from forecast.site_power.regression import TrainingData

MIN_SPAN_S = 2 * 86400.0
MIN_READING_COUNT = 500
MIN_LOAD_VARIATION = 0.02  # standard deviation of the busy nodes over their mean
MAX_CORRELATION = 0.995
MAX_LISTED_PAIRS = 3


def _list_collinear_labels(labels: LabelColumns) -> list[str]:
    """Describe the pairs among the largest labels whose node counts are collinear, and the constant ones."""
    names = [f"{LABEL_COLUMNS[group]} {label!r}" for group, label in zip(labels.groups, labels.labels, strict=True)]
    centered = labels.dense - labels.dense.mean(axis=0)
    norms = np.linalg.norm(centered, axis=0)
    is_constant = norms <= 1e-6 * np.linalg.norm(labels.dense, axis=0)
    normalized = centered / np.where(is_constant, np.inf, norms)
    pairs = np.argwhere(np.triu(np.abs(normalized.T @ normalized) > MAX_CORRELATION, 1))
    notes = []
    if len(pairs):
        listed = "; ".join(f"{names[first]} and {names[second]}" for first, second in pairs[:MAX_LISTED_PAIRS])
        remainder = f"; {len(pairs) - MAX_LISTED_PAIRS:,} more pairs" if len(pairs) > MAX_LISTED_PAIRS else ""
        notes.append(
            f"These groups have collinear node counts, so their watts cannot be separated: {listed}{remainder}."
        )
    if len(constant := np.flatnonzero(is_constant & labels.dense.any(axis=0))):
        listed = ", ".join(names[index] for index in constant[:MAX_LISTED_PAIRS])
        notes.append(f"The node count of {listed} is constant, so its watts cannot be separated from base power.")
    return notes


def list_limitations(data: TrainingData, regression: Regression, node_count: int, reading_count: int) -> list[str]:
    """Describe the parameters that `data` leaves undetermined, and its conflicts with `node_count`."""
    busy_nodes = data.intervals.sample_load(1.0, data.rows)
    low, high = np.quantile(busy_nodes, [0.01, 0.99])
    notes = []
    if busy_nodes.std() < MIN_LOAD_VARIATION * busy_nodes.mean():
        notes.append(
            f"The load is nearly constant at {busy_nodes.mean():,.0f} busy nodes, so idle and busy power cannot be "
            "separated. Predictions hold only near that load."
        )
    elif low > 0.5 * node_count:
        notes.append(f"At least {low:,.0f} of {node_count:,} nodes are nearly always busy: idle power is extrapolated.")
    if high < 0.5 * node_count:
        notes.append(f"At most {high:,.0f} of {node_count:,} nodes are busy: power at full load is extrapolated.")
    if high > 1.02 * node_count:
        notes.append(f"The log has {high:,.0f} busy nodes at once, of {node_count:,}: check the node count and shares.")
    if regression.dynamic_w <= 0 and not regression.effects_w:
        notes.append("The meter does not rise with the load: check that it measures the nodes in this log.")
    span_s = data.rows.end_s[-1] - data.rows.start_s[0]
    if span_s < MIN_SPAN_S or reading_count < MIN_READING_COUNT:
        notes.append(
            f"The fit has {reading_count:,} readings over {span_s / 3600:,.1f} h. A reliable upper bound needs "
            f"{MIN_READING_COUNT} readings over {MIN_SPAN_S / 3600:.0f} h."
        )
    return notes + _list_collinear_labels(data.labels)
