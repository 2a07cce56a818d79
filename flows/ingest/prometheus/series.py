"""Converts the series of a query to the table that the demand reader or the meter reader parses."""

import time
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from flows.errors import SettingError
from flows.formatting import format_duration
from flows.ingest.prometheus import probes
from flows.ingest.prometheus.client import Labels, Matrix, open_client
from flows.ingest.prometheus.devices import GAP_FACTOR, Device, Series, group_by_device
from flows.ingest.prometheus.query import Query
from flows.ingest.prometheus.semantics import LOOKBACK_S, MetricSemantics, infer_semantics
from simcore.arrays import Floats, Ints


class DownloadedSeries(NamedTuple):
    """The table of a query's series, with the notes and warnings for the report."""

    table: pd.DataFrame
    notes: list[str]
    warnings: list[str]


def download_series(query: Query, is_power: bool) -> DownloadedSeries:
    """Download the series of `query`, as a meter log if `is_power` and as a demand trace otherwise.

    Raises:
        TransientError: If the server is unavailable.
        SettingError: If the query is invalid, its unit is unknown, or its values are unusable.
    """
    semantics = infer_semantics(query, is_power)
    times_s = _list_step_edges(query)
    end_s = int(times_s[-1])
    with open_client(query) as client:
        grid_s = probes.choose_counter_grid(client, times_s) if is_power and semantics.is_counter else times_s
        matrix = client.query_range(query.query, grid_s)
        _validate_values(matrix, grid_s, client.warnings)
        if not is_power:
            probes.reject_summed_buckets(client, matrix, grid_s)
        elif not semantics.is_selector:
            matrix = probes.deduplicate_gpus(client, matrix, grid_s)
            _validate_values(matrix, grid_s, client.warnings)
        timestamps = client.query_range(f"timestamp({query.query}\n)", grid_s) if semantics.is_selector else {}
    if semantics.has_zero_default:
        matrix = _apply_zero_default(matrix)
    default_times_s = grid_s.astype(np.float64)
    series = {labels: Series(matrix[labels], timestamps.get(labels, default_times_s)) for labels in sorted(matrix)}
    devices = group_by_device(series, grid_s, semantics) if is_power else []
    device_warnings = _check_device_coverage(devices, grid_s)
    table = (
        _build_meter_table(devices, query.step, semantics)
        if is_power
        else _build_demand_table(series, times_s, semantics)
    )
    first_s, last_s = grid_s[np.any([np.isfinite(values) for values in matrix.values()], axis=0)][[0, -1]]
    notes = _build_notes(query, semantics, matrix, np.array([first_s, end_s]), is_power)
    if len(grid_s) > len(times_s):
        notes.append(f"The counter wraps or restarts, so it was read every {grid_s[1] - grid_s[0]} s.")
    if successor_count := sum(len(device.parts) - 1 for device in devices):
        notes.append(f"Series that continue an earlier series under other labels: {successor_count:,}.")
    notes += [f"Prometheus remarked: {text}" for text in client.infos]
    warnings = _format_warnings(client.warnings) + device_warnings
    if end_s - last_s > query.step:
        warnings.append(f"Prometheus has no data for the last {format_duration(float(end_s - last_s))}.")
    return DownloadedSeries(table.assign(time=_format_dates(table["time"].to_numpy())), notes, warnings)


def download_gauges(query: Query) -> DownloadedSeries:
    """Download each series of `query` unconverted. A row has the sample at the end of the step that it starts.

    Raises:
        TransientError: If the server is unavailable.
        SettingError: If the query is invalid, has a `unit`, or gives fewer than two values.
    """
    if query.unit:
        raise SettingError("a gauge or covariate is read unconverted. Remove unit.", setting="unit")
    times_s = _list_step_edges(query)[1:]
    with open_client(query) as client:
        matrix = client.query_range(query.query, times_s)
    _check_value_count(matrix, times_s, client.warnings)
    label_sets = sorted(labels for labels, values in matrix.items() if np.isfinite(values).sum() > 1)
    suffixes = _derive_series_names(label_sets) if len(label_sets) > 1 else [""]
    dates = _format_dates(times_s - query.step + query.lead)
    table = pd.concat(
        pd.DataFrame({"time": dates, "series": f"{query.query} {suffix}".strip(), "value": matrix[labels]})
        for labels, suffix in zip(label_sets, suffixes, strict=True)
    )
    return DownloadedSeries(
        table[np.isfinite(table["value"])],
        [f"{query.prometheus} gave {len(label_sets):,} series for {query.query}, read as a gauge."],
        _format_warnings(client.warnings),
    )


def _list_step_edges(query: Query) -> Ints:
    end_s = int((query.end.timestamp() if query.end else time.time()) // query.step * query.step)
    return end_s - int(query.step) * np.arange(query.step_count, -1, -1)


def _format_warnings(server_warnings: list[str]) -> list[str]:
    return [f"Prometheus warned, so its data may be incomplete: {text}" for text in server_warnings]


def _check_value_count(matrix: Matrix, times_s: Ints, server_warnings: list[str]) -> None:
    if max((np.isfinite(values).sum() for values in matrix.values()), default=0) < 2:
        start, end = _format_dates(times_s[[0, -1]])
        raise SettingError(
            f"Prometheus has fewer than two finite values for the query from {start} to {end}. Check its metric names "
            "and labels, last and end; the window of a rate must contain two samples."
            + (f" Prometheus warned: {server_warnings[0]}" if server_warnings else "")
        )


def _validate_values(matrix: Matrix, times_s: Ints, server_warnings: list[str]) -> None:
    _check_value_count(matrix, times_s, server_warnings)
    for values in matrix.values():
        if (values < 0).any():
            date = _format_dates(times_s[values < 0])[0]
            raise SettingError(f"the value at {date} is negative: {values[values < 0][0]:g}. Correct the query.")


def _apply_zero_default(matrix: Matrix) -> Matrix:
    """`or vector(0)` adds a series without labels. Fill the other series instead, and drop it if it is all zero."""
    if len(matrix) == 1 or (default := matrix.get(())) is None:
        return matrix
    return {
        labels: np.where(np.isnan(values) & ~np.isnan(default), 0.0, values)
        for labels, values in matrix.items()
        if labels or (values > 0).any()
    }


def _check_device_coverage(devices: list[Device], grid_s: Ints) -> list[str]:
    """Return a warning if only some devices have samples for longer than `LOOKBACK_S`. The total is then unknown."""
    if len(devices) < 2:
        return []
    masks = np.array([device.is_active for device in devices])
    hint = "If an absent series draws no power, sum the series in the query, as in sum(...) or sum(rate(...))."
    if masks.all(axis=0).sum() < 2:
        raise SettingError(f"the {len(devices):,} devices of the query never all have samples for a whole step. {hint}")
    partial_s = float((masks.any(axis=0) > masks.all(axis=0)).sum() * (grid_s[1] - grid_s[0]))
    if partial_s <= LOOKBACK_S:
        return []
    return [f"The total power is unknown for {format_duration(partial_s)}, when only some devices have samples. {hint}"]


def _build_demand_table(series: dict[Labels, Series], times_s: Ints, semantics: MetricSemantics) -> pd.DataFrame:
    """A row holds the rate in the step that starts at its time."""
    rates = np.array(
        [_compute_rates(item, times_s, semantics.is_counter) * semantics.scale for item in series.values()]
    )
    names = _derive_series_names(list(series))
    if len(rates) > 1 and not semantics.is_grouped:
        weights = np.array([_compute_lifetime_weights(item, times_s, semantics) for item in series.values()])
        rates, names = _sum_rates(rates, weights)[None], ["demand"]
    known_indices = np.flatnonzero(~np.isnan(rates).all(axis=0))
    if len(known_indices) < 2:
        raise SettingError("the query gives demand for fewer than two steps. Increase last, or use sum(...).")
    start = known_indices[0]  # the server's retention may be shorter than `last`
    return pd.concat(
        pd.DataFrame({"time": times_s[start:-1], "series": name, "requests_per_second": series_rates[start:]})
        for name, series_rates in zip(names, rates, strict=True)
        if not np.isnan(series_rates).all()
    )


def _compute_rates(series: Series, times_s: Ints, is_counter: bool) -> Floats:
    """Return the rate in each step, or NaN where it is unknown."""
    sample_times_s, values = series.deduplicate_samples()
    if len(values) < 2:
        return np.where(np.isfinite(series.values) & (not is_counter), series.values, np.nan)[1:]
    spacing_s = np.diff(sample_times_s)
    max_spacing_s = GAP_FACTOR * np.median(spacing_s)
    if not is_counter:
        is_fresh = np.isfinite(series.values) & (times_s - series.sample_times_s < max_spacing_s)
        return np.where(is_fresh, series.values, np.nan)[1:]
    deltas = np.diff(values)
    if (decrease_count := (deltas < 0).sum()) > max(2, len(deltas) / 5):
        raise SettingError(
            f"the metric decreases in {decrease_count:,} of {len(deltas):,} intervals, so it is not a counter. Set "
            'unit to a rate, such as "requests/s".'
        )
    is_valid = (deltas >= 0) & (spacing_s < max_spacing_s)  # neither a counter reset nor a gap
    increase, covered_s = (
        np.diff(np.interp(times_s, sample_times_s, np.r_[0, np.cumsum(increments * is_valid)]))
        for increments in (deltas, spacing_s)
    )
    return np.divide(increase, covered_s, out=np.full(len(increase), np.nan), where=covered_s > 1e-4)


def _compute_lifetime_weights(series: Series, times_s: Ints, semantics: MetricSemantics) -> Floats:
    """Return the fraction of each step that is between the series's first sample and its last."""
    sample_times_s = np.unique(series.sample_times_s[~np.isnan(series.values + series.sample_times_s)])
    if len(sample_times_s) < 1 + semantics.is_counter:
        return np.zeros(len(times_s) - 1)
    first_s, last_s = sample_times_s[[0, -1]]
    spacing_s = np.median(np.diff(sample_times_s)) if len(sample_times_s) > 1 else times_s[1] - times_s[0]
    if times_s[-1] - last_s < GAP_FACTOR * spacing_s and semantics.is_selector:
        last_s = np.inf  # the next scrape may be pending
    if not semantics.is_counter:
        return np.asarray((times_s[1:] >= first_s) & (times_s[1:] < last_s + spacing_s), np.float64)
    # As in Prometheus's rate(), a counter extends half a scrape interval beyond its samples.
    return np.diff(np.clip(times_s, first_s - spacing_s / 2, last_s + spacing_s / 2)) / np.diff(times_s)


def _sum_rates(rates: Floats, weights: Floats) -> Floats:
    """A series adds zero before its first sample and after its last. A gap between them makes the sum unknown."""
    is_unknown = (np.isnan(rates) & (weights == 1)).any(axis=0) | (np.isnan(rates) | (weights == 0)).all(axis=0)
    return np.where(is_unknown, np.nan, np.nansum(rates * weights, axis=0))


def _build_meter_table(devices: list[Device], step_s: float, semantics: MetricSemantics) -> pd.DataFrame:
    """Each device has its own rows, which the meter reader sums."""
    tables, has_successors = [], any(len(device.parts) > 1 for device in devices)
    for name, device in zip(_derive_series_names([device.labels for device in devices]), devices, strict=True):
        if semantics.is_counter and has_successors:  # the values of two counters are not comparable
            tables += [_convert_counter_to_power(part, name, semantics.scale) for part in device.parts]
            continue
        sample_times_s, values = device.merge_parts(semantics.is_selector).deduplicate_samples()
        columns: dict[str, object] = {"energy_j" if semantics.is_counter else "watts": values * semantics.scale}
        if not semantics.is_selector:
            columns["interval_s"] = step_s
        if semantics.window_s:  # center each value on the window that ends at its time
            sample_times_s = sample_times_s - (max(semantics.window_s, step_s) + step_s) / 2
        tables.append(pd.DataFrame({"time": sample_times_s, "device": name, **columns}))
    return pd.concat(tables).sort_values(["device", "time"])


def _convert_counter_to_power(series: Series, device_name: str, scale: float) -> pd.DataFrame:
    """Return a row for each interval between samples that contains neither a decrease nor a gap."""
    times_s, values = series.deduplicate_samples()
    spacing_s, deltas = np.diff(times_s), np.diff(values)
    is_valid = (deltas >= 0) & (spacing_s < GAP_FACTOR * np.median(spacing_s if len(spacing_s) else 0))
    columns = {
        "time": times_s[:-1],
        "device": device_name,
        "watts": deltas * scale / spacing_s,
        "interval_s": spacing_s,
    }
    return pd.DataFrame(columns)[is_valid]


def _derive_series_names(label_sets: list[Labels]) -> list[str]:
    """A name is the value of the only label, or else the labels that distinguish the series."""
    if all(len(labels) == 1 for labels in label_sets) and len({labels[0][0] for labels in label_sets}) == 1:
        return [labels[0][1] for labels in label_sets]
    common = set(label_sets[0]).intersection(*label_sets)
    return [" ".join("=".join(pair) for pair in labels if pair not in common) or "all" for labels in label_sets]


def _build_notes(query: Query, semantics: MetricSemantics, matrix: Matrix, range_s: Ints, is_power: bool) -> list[str]:
    start, end = _format_dates(range_s)
    quantity = "a counter" if semantics.is_counter else "power" if is_power else "a rate"
    notes = [f"{query.prometheus} gave {len(matrix):,} series for {query.query}, {start} to {end}, read as {quantity}."]
    if len(matrix) > 1 and not is_power and not semantics.is_grouped:
        notes.append("The series were added up. To keep some apart, write sum by (LABEL) (...).")
    if non_finite_count := sum(int(np.isinf(values).sum()) for values in matrix.values()):
        notes.append(f"Samples that were NaN or infinite count as unknown: {non_finite_count:,}.")
    if semantics.window_s not in (0, query.step):
        window, step = format_duration(semantics.window_s), format_duration(query.step)
        effect = "peaks are smoothed" if semantics.window_s > query.step else "a part stands for the whole step"
        notes.append(f"The query's window is {window} and its step {step}, so {effect}.")
    return notes


def _format_dates(times_s: NDArray) -> NDArray[np.str_]:
    timestamps = np.round(times_s * 1000.0).astype("datetime64[ms]")
    return np.datetime_as_string(timestamps, unit="ms" if (times_s % 1).any() else "s", timezone="UTC")
