"""Queries the raw series behind a result, for what an aggregation or the step hides."""

from collections.abc import Callable

import numpy as np

from flows.errors import SettingError
from flows.ingest.prometheus.client import Labels, Matrix, PrometheusClient
from flows.ingest.prometheus.devices import get_device_labels
from flows.ingest.prometheus.promql import Selector, find_selectors, replace_selectors
from flows.ingest.prometheus.query import MAX_STEPS
from flows.ingest.prometheus.semantics import LOOKBACK_S, infer_metric_unit
from simcore.arrays import Floats, Ints

_RELATIVE_TOLERANCE = 1e-6
_READING_TOLERANCE = 0.05  # the relative difference between two readings of one GPU


def reject_summed_buckets(client: PrometheusClient, matrix: Matrix, times_s: Ints) -> None:
    """Raise `SettingError` if `matrix` depends on several buckets of a histogram, each of which includes the lower."""
    query = client.query.query
    histograms = [selector for selector in find_selectors(query) if _count_buckets(client, selector, times_s) > 1]
    if not histograms:
        return
    corrected_query = replace_selectors(
        query, lambda selector: (selector.add_matcher('le="+Inf"') if selector in histograms else selector).expression
    )
    corrected = client.query_range(corrected_query, times_s)
    if not np.allclose(_sum_devices(matrix, times_s), _sum_devices(corrected, times_s), _RELATIVE_TOLERANCE):
        raise SettingError(
            "the query reads several buckets of a histogram. They are cumulative, so a request is counted in more "
            f"than one. Use the _count metric, or `{corrected_query}`."
        )


def _count_buckets(client: PrometheusClient, selector: Selector, times_s: Ints) -> int:
    if selector.metric.endswith(("_total", "_count")):
        return 0
    buckets = client.query_range(f"count by (le) ({selector.add_matcher('le!=""').instant_vector})", times_s)
    return sum("le" in dict(labels) for labels in buckets)


def deduplicate_gpus(client: PrometheusClient, matrix: Matrix, times_s: Ints) -> Matrix:
    """Return `matrix` without the stale series that the server repeats after a GPU's labels have changed.

    The query is evaluated again with one series for each GPU. A query that counts each GPU once has the same total.

    Raises:
        SettingError: If the query sums concurrent series of one GPU.
    """
    selectors = find_selectors(client.query.query)
    groupings = {
        selector: grouping
        for selector in selectors
        if len(selectors) == 1 or not selector.metric or infer_metric_unit(selector.metric, is_power=True)
        if (grouping := _find_gpu_grouping(client, selector, times_s))
    }
    if not groupings:
        return matrix

    def evaluate_query(rewrite: Callable[[Selector, str], str]) -> Matrix:
        query = replace_selectors(
            client.query.query, lambda item: rewrite(item, groupings[item]) if item in groupings else item.expression
        )
        return client.query_range(query, times_s)

    latest = evaluate_query(_select_latest_series)
    single = evaluate_query(lambda *arguments: f"topk by ({arguments[1]}) (1, {_select_latest_series(*arguments)})")
    total, latest_total, single_total = (_sum_devices(item, times_s) for item in (matrix, latest, single))
    is_overcounted = latest_total > single_total * (1 + _RELATIVE_TOLERANCE)
    is_undercounted = latest_total < single_total * (1 - _READING_TOLERANCE)  # the sum is subtracted or a divisor
    # A window that spans a change of labels has a part of its samples in each series, so its value is unknown.
    has_window = any(selector.prefix for selector in groupings)
    is_unknown = has_window & ~np.isclose(total, latest_total, _READING_TOLERANCE)
    if is_overcounted.any() or is_undercounted.mean() > 0.5 or is_unknown.all():
        raise SettingError(
            "the query sums series that each repeat a whole GPU's reading, as MIG slices do. Remove the sum: each GPU "
            "is then counted once."
        )
    return {labels: np.where(is_unknown, np.nan, values) for labels, values in latest.items()}


def _find_gpu_grouping(client: PrometheusClient, selector: Selector, times_s: Ints) -> str | None:
    """Return the labels that identify a GPU, if `selector` has several series for one GPU at any time."""
    if not client.query_range(f"count({selector.add_matcher('UUID=""').instant_vector})", times_s):
        grouping = "UUID"
    elif "DCGM_" in selector.text:
        grouping = "UUID, instance, gpu"
    else:
        return None
    has_duplicates = client.query_range(f"max(count by ({grouping}) ({selector.expression})) > 1", times_s)
    return grouping if has_duplicates else None


def _select_latest_series(selector: Selector, grouping: str) -> str:
    """Return an expression for the series that have their GPU's most recent sample."""
    timestamps = f"timestamp({selector.instant_vector})"
    is_latest = f"{timestamps} == on ({grouping}) group_left () max by ({grouping}) ({timestamps})"
    return f"({selector.expression} and ({is_latest}))"


def _sum_devices(matrix: Matrix, times_s: Ints) -> Floats:
    """Return the total at each time, with each device once and zero for an unknown value."""
    devices: dict[Labels, Floats] = {}
    for labels, values in matrix.items():
        key = get_device_labels(labels)
        devices[key] = np.maximum(devices.get(key, 0.0), np.where(np.isfinite(values), values, 0.0))
    return sum(devices.values(), np.zeros(len(times_s)))


def choose_counter_grid(client: PrometheusClient, times_s: Ints) -> Ints:
    """Return the times at which to read a counter: `times_s`, or those of every scrape if the counter ever decreases.

    A counter that wraps or restarts within a step can end the step above its previous value, which hides the decrease.

    Raises:
        SettingError: If there are more than `MAX_STEPS` scrapes.
    """
    step_s = int(client.query.step)
    selector = replace_selectors(client.query.query, lambda item: item.text).strip()  # without comments
    if step_s == 1 or not client.query_range(f"max(resets({selector}[{step_s + LOOKBACK_S}s])) > 0", times_s):
        return times_s
    counts = client.query_range(f"max(count_over_time({selector}[{step_s}s]))", times_s)
    sample_count = max((np.nanmax(values, initial=1) for values in counts.values()), default=1)
    fine_step_s = next(size for size in range(max(int(step_s / sample_count), 1), 0, -1) if step_s % size == 0)
    if (times_s[-1] - times_s[0]) // fine_step_s > MAX_STEPS:
        raise SettingError(
            f"the counter wraps or restarts, so it must be read every {fine_step_s} s, which exceeds {MAX_STEPS:,} "
            f"steps. Reduce last, or use sum(rate({selector}[{step_s}s]))."
        )
    return np.arange(times_s[0], times_s[-1] + 1, fine_step_s)
