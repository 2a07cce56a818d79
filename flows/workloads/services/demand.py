"""Aligns the demand of all services on one time grid, in jobs per step."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from flows.errors import SettingError, suggest_name
from flows.formatting import format_duration, format_number
from flows.ingest.formats.demand import read_demand
from flows.ingest.formats.demand_columns import Trace, TraceFormat
from flows.ingest.formats.demand_grid import Demand
from flows.ingest.tables.limits import MAX_STEPS
from flows.ingest.tables.times import TimeBase
from flows.workloads.services.config import Arrivals, ServiceSettings
from simcore.arrivals import synthetic_counts

_SYNTHETIC_SEED = 20  # like a trace, synthetic demand does not depend on the run's seed


def gather_demand(entries: Sequence[ServiceSettings]) -> tuple[Demand, dict[str, int]]:
    """Read or generate the demand of `entries`. Each series of a trace becomes a service.

    Returns:
        The jobs in each step, and the index in `entries`, both by service name.

    Raises:
        InputError: If a trace is invalid, or the traces cannot be aligned.
    """
    read_cached = cache(read_demand)
    traces = {
        index: _select_series(
            read_cached(Trace(demand=entry.demand, **{key: getattr(entry, key) for key in TraceFormat.model_fields})),
            entry.series,
        )
        for index, entry in enumerate(entries)
        if entry.demand
    }
    grid = _intersect_grids(list(traces.values())) if traces else _build_synthetic_grid(entries)
    joined, entry_indices = replace(grid, values={}, requests_s={}), {}
    for index, entry in enumerate(entries):
        demand = _generate_demand(entry.arrivals, grid, index) if entry.arrivals else _trim_trace(traces[index], grid)
        for series, values in demand.values.items():
            name = entry.name or entry.series or ("service" if len(entries) == 1 else f"service {index + 1}")
            name = name if len(demand.values) == 1 else f"{entry.name or ''} {series}".strip()
            if name in entry_indices:
                raise SettingError(f"two services are named '{name}'. Give each a unique name.", setting="name")
            entry_indices[name], joined.values[name] = index, values * entry.scale
            if series in demand.requests_s and entry.scale == 1:
                joined.requests_s[name] = demand.requests_s[series]
        joined.notes.extend(note for note in demand.notes if note not in joined.notes)
    return joined, entry_indices


def _select_series(demand: Demand, series: str | None) -> Demand:
    if series is not None and series not in demand.values:
        hint = suggest_name(series, demand.values)
        raise SettingError(f"the service's trace has no series '{series}'. {hint}", setting="series")
    return demand if series is None else replace(demand, values={series: demand.values[series]})


def _intersect_grids(traces: list[Demand]) -> Demand:
    """Return zero demand over the steps that all `traces` cover."""
    step_s, clock = traces[0].step_s, traces[0].clock
    if any(trace.step_s != step_s for trace in traces):
        steps = ", ".join(format_duration(trace.step_s) for trace in traces)
        raise SettingError(f"the services' traces have different steps ({steps}). Set one for all.", setting="step")
    if len({(trace.clock.is_dated, trace.clock.offset_s is None) for trace in traces}) > 1:
        raise SettingError(
            "the services' traces have different time bases. Give all of them dates with a time zone, dates without "
            "one, or elapsed times.",
            setting="demand",
        )
    start_s = max(trace.start_s for trace in traces)
    step_count = min(trace.step_count - round((start_s - trace.start_s) / step_s) for trace in traces)
    if step_count < 2:
        raise SettingError(
            "the services' traces do not overlap in time. Export the same time range of each.", setting="demand"
        )
    is_trimmed = any(trace.step_count > step_count for trace in traces)
    notes = ["Only the stretch that all the services' traces cover was used."] if is_trimmed else []
    return Demand({"": np.zeros(step_count)}, start_s, step_s, clock, notes)


def _trim_trace(trace: Demand, grid: Demand) -> Demand:
    offset = round((grid.start_s - trace.start_s) / grid.step_s)
    values = {name: values[offset : offset + grid.step_count] for name, values in trace.values.items()}
    shifted_s = {name: times_s - offset * grid.step_s for name, times_s in trace.requests_s.items()}
    requests_s = {
        name: times_s[(times_s >= 0) & (times_s // grid.step_s < grid.step_count)]
        for name, times_s in shifted_s.items()
    }
    return replace(trace, values=values, requests_s=requests_s)


def _build_synthetic_grid(entries: Sequence[ServiceSettings]) -> Demand:
    step_s = entries[0].step or 1.0
    step_count = int(min(entry.arrivals.length for entry in entries if entry.arrivals) / step_s)
    if not 2 <= step_count <= (max_steps := MAX_STEPS // len(entries)):
        raise SettingError(f"it spans {step_count:,} steps. Use 2 to {max_steps:,}.", setting="arrivals.length")
    return Demand({"": np.zeros(step_count)}, 0.0, step_s, TimeBase(), [])


def _generate_demand(arrivals: Arrivals, grid: Demand, entry_index: int) -> Demand:
    peak_per_s = arrivals.rate_per_s * max(arrivals.burst_factor, 1)
    burst_count = grid.step_count * grid.step_s / (arrivals.burst + arrivals.calm)
    if peak_per_s > 1e7 or burst_count > MAX_STEPS:
        raise SettingError(
            f"the peak rate is {format_number(peak_per_s)} jobs a second, with {burst_count:,.0f} bursts; the limits "
            f"are ten million jobs a second and {MAX_STEPS:,} bursts. Lower them.",
            setting="arrivals",
        )
    counts = synthetic_counts(
        arrivals.rate_per_s,
        grid.step_count,
        grid.step_s,
        [_SYNTHETIC_SEED, entry_index],
        arrivals.burst_factor,
        arrivals.burst,
        arrivals.calm,
    )
    process = "Poisson" if arrivals.burst_factor == 1 else "bursty (MMPP)"
    note = f"Demand is synthetic: {process} arrivals at {format_number(arrivals.rate_per_s)} a second."
    return replace(grid, values={"": counts.astype(float)}, notes=[note])
