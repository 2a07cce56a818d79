"""Reads each format and summarizes the result. Readers that are slow to import are imported on first use."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from flows.errors import InputError, format_option
from flows.ingest.files import get_format_suffix, read_prefix
from flows.ingest.formats.cap import CapFormat, read_cap_schedule
from flows.ingest.formats.schedule import Schedule
from flows.ingest.formats.tariff import TariffFormat, read_carbon, read_price, read_pue
from flows.ingest.tables.cells import NumberFormat
from flows.ingest.tables.containers import read_table
from flows.ingest.tables.table import collect_tables
from flows.ingest.tables.times import TimeFormat
from flows.inspection.result import Gaps, Inspection, TimeRange
from flows.settings import parse_settings, profile

Options = Mapping[str, Any]


def _inspect_demand(path: Path, options: Options) -> Inspection:
    from flows.ingest.formats.demand import read_demand
    from flows.ingest.formats.demand_columns import Trace

    demand = read_demand(_parse_options(Trace, {**options, "demand": path}))
    is_unknown = np.logical_or.reduce([np.isnan(values) for values in demand.values.values()])
    edges_s = demand.start_s + demand.step_s * np.flatnonzero(np.diff(is_unknown, prepend=False, append=False))
    total = sum(np.nan_to_num(values) for values in demand.values.values())
    return Inspection(
        span=TimeRange.from_seconds(demand.clock, demand.start_s, demand.start_s + demand.step_count * demand.step_s),
        step_s=demand.step_s,
        gaps=Gaps.from_intervals(demand.clock, edges_s[::2], edges_s[1::2]),
        figures={
            "series": list(demand.values),
            "steps": demand.step_count,
            "total": float(np.sum(total)),
            "most_in_a_step": float(np.max(total)),
        },
    )


def _inspect_cap(path: Path, options: Options) -> Inspection:
    return _summarize_schedule(read_cap_schedule(path, _parse_options(CapFormat, options)), "w")


def _inspect_price(path: Path, options: Options) -> Inspection:
    return _summarize_schedule(read_price(path, _parse_options(TariffFormat, options)), "per_kwh")


def _inspect_carbon(path: Path, options: Options) -> Inspection:
    return _summarize_schedule(read_carbon(path, _parse_options(TariffFormat, options)), "g_per_kwh")


def _inspect_pue(path: Path, options: Options) -> Inspection:
    return _summarize_schedule(read_pue(path, _parse_options(TariffFormat, options)), "pue")


def _summarize_schedule(schedule: Schedule, unit: str) -> Inspection:
    """Each value holds until the next row, so a schedule has no gaps."""
    intervals_s = np.diff(schedule.times_s)
    figures = _compute_range(schedule.values, unit) | (
        {"longest_hold_s": float(intervals_s.max())} if len(intervals_s) else {}
    )
    span = TimeRange.from_seconds(schedule.clock, schedule.times_s[0], schedule.times_s[-1])
    return Inspection(span=span, step_s=_compute_median_s(intervals_s), figures=figures)


def _inspect_sweep(path: Path, options: Options) -> Inspection:
    from flows.ingest.formats.sweep import SweepFormat, read_sweep

    sweeps, warnings, _ = read_sweep(path, _parse_options(SweepFormat, options))
    figures: dict[str, Any] = {"applications": [sweep.application for sweep in sweeps]}
    for name in ("cap_w", "power_w", "runtime_s"):
        figures |= _compute_range(np.concatenate([getattr(sweep, name) for sweep in sweeps]), name)
    return Inspection(figures=figures, warnings=warnings)


def _inspect_meter(path: Path, options: Options) -> Inspection:
    from flows.ingest.formats.meter import MeterLog, read_power_intervals

    meter, clock, _ = read_power_intervals(_parse_options(MeterLog, {**options, "meter": path}))
    has_gap = meter.start_s[1:] > meter.end_s[:-1]
    energy_j = float(meter.watts @ meter.seconds)
    return Inspection(
        span=TimeRange.from_seconds(clock, meter.start_s[0], meter.end_s[-1]),
        step_s=_compute_median_s(meter.seconds),
        gaps=Gaps.from_intervals(clock, meter.end_s[:-1][has_gap], meter.start_s[1:][has_gap]),
        figures={
            **_compute_range(meter.watts, "w"),
            "mean_w": float(energy_j / meter.seconds.sum()),
            "energy_j": energy_j,
        },
    )


def _inspect_processes(path: Path, options: Options) -> Inspection:
    from flows.ingest.formats.processes import read_processes

    process_list = read_processes(path, _parse_options(TimeFormat, options), None, -np.inf)
    lifetimes = process_list.processes
    return Inspection(
        span=TimeRange.from_seconds(process_list.clock, lifetimes.start_s.min(), lifetimes.end_s.max()),
        figures={"processes": len(process_list.ids), "programs": sorted(set(lifetimes.program))},
    )


def _inspect_usage(path: Path, options: Options, *, is_gpu: bool) -> Inspection:
    from flows.ingest.formats.processes_cpu import CpuFormat, infer_process_list, read_cpu, read_gpu

    format_options = _parse_options(CpuFormat, options)
    with collect_tables():  # keeps the table of this first pass out of the inspection
        process_list = infer_process_list(path, format_options, is_gpu=is_gpu)
    cpu_time, _ = (read_gpu if is_gpu else read_cpu)(path, format_options, process_list, format_options.cpu_rows)
    return Inspection(
        span=TimeRange.from_seconds(process_list.clock, cpu_time.start_s.min(), cpu_time.end_s.max()),
        step_s=_compute_median_s(cpu_time.end_s - cpu_time.start_s),
        figures={
            "processes": len(process_list.ids),
            "gpu_time_s" if is_gpu else "cpu_time_s": float(cpu_time.cpu_s.sum()),
        },
    )


def _inspect_catalogue(path: Path, options: Options) -> Inspection:
    from flows.ingest.formats.catalogue import read_catalogue

    watts, _ = read_catalogue(path, _parse_options(NumberFormat, options))
    return Inspection(figures={"programs": list(watts), **_compute_range(np.array([*watts.values()]), "w")})


def _inspect_jobs(path: Path, options: Options) -> Inspection:
    from flows.ingest.formats.job_log import LogFormat, read_job_log

    log = read_job_log(path, _parse_options(LogFormat, options, ignored_keys=["nodes"]), options.get("nodes"))
    jobs, queue = log.jobs, log.queue
    figures = {
        "jobs": len(jobs),
        "running_jobs": int(queue["start_s"].notna().sum()),
        "pending_jobs": int(queue["start_s"].isna().sum()),
        "now": log.clock.format_times([log.origin_s + log.end_s]).tolist()[0],
        "nodes_of_the_machine": log.nodes,
        "most_nodes_of_a_job": int(np.r_[jobs["nodes"], queue["nodes"]].max()),
        "median_runtime_s": float(jobs["runtime_s"].median()) if len(jobs) else None,
        "longest_lull_s": float(np.diff(jobs["submit_s"]).max(initial=0)),
        "jobs_with_energy": int(jobs["node_w"].notna().sum()),
    }
    return Inspection(
        rows=log.row_count,
        span=TimeRange.from_seconds(log.clock, log.origin_s, log.origin_s + jobs["submit_s"].to_numpy().max(initial=0)),
        left_out=dict(Counter(log.dropped_rows["reason"])),
        figures={name: value for name, value in figures.items() if value is not None},
        notes=log.notes,
        warnings=log.warnings,
    )


def _inspect_workflow(path: Path, options: Options) -> Inspection:
    from flows.ingest.formats.workflow import read_workflow

    workflow, notes = read_workflow(path, _parse_options(NumberFormat, options))
    first_byte = read_prefix(path).removeprefix(b"\xef\xbb\xbf").lstrip()[:1]
    layout = (
        ""
        if get_format_suffix(path) in (".jsonl", ".ndjson")
        else {b"<": "Pegasus DAX", b"{": "WfFormat"}.get(first_byte, "")
    )
    figures = {
        "tasks": len(workflow),
        "edges": len(workflow.parent),
        "total_runtime_s": float(workflow.runtime_s.sum()),
        "most_cores": int(workflow.cores.max()),
        "transferred_bytes": float(workflow.size_bytes.sum()),
    }
    return Inspection(layout=layout, figures=figures, notes=notes)


def _inspect_topology(path: Path, options: Options) -> Inspection:
    from flows.ingest.formats.topology import read_topology

    format_options = _parse_options(NumberFormat, options)
    defaults = profile("popcorns")
    built_in = [*defaults["server_types"], *defaults["switch_types"]]
    with collect_tables():  # a site file may define any type, so every type in the file is accepted
        table = read_table(path, ["from_type", "to_type"])
        type_names = {
            name for column in ("from_type", "to_type") for name in table.read_text(table.require_column(column))
        }
    custom_types = sorted(name for name in type_names if name and name.casefold() not in built_in)
    graph, notes = read_topology(path, [*built_in, *custom_types], format_options)
    counts = Counter(node_type for _, node_type in graph.nodes(data="type"))
    figures = {"cables": graph.number_of_edges(), "devices": [f"{count:,} {name}" for name, count in counts.items()]}
    note = f"{path.name}: the site file must define these types: {', '.join(custom_types[:12])}."
    return Inspection(figures=figures, notes=[*notes, note] if custom_types else notes)


def _parse_options[Model: BaseModel](model: type[Model], options: Options, ignored_keys: Collection[str] = ()) -> Model:
    values = {key: value for key, value in options.items() if key not in ignored_keys}
    if key := min(values.keys() - model.model_fields.keys(), default=None):
        raise InputError(f"{format_option(key)} does not apply to this format. Remove it.")
    return parse_settings(model, values)


def _compute_range(values: NDArray[np.float64], unit: str) -> dict[str, float]:
    return {f"least_{unit}": float(values.min()), f"most_{unit}": float(values.max())}


def _compute_median_s(lengths_s: NDArray[np.float64]) -> float | None:
    return round(float(np.median(lengths_s)), 6) if len(lengths_s) else None


INSPECTORS: dict[str, Callable[[Path, Options], Inspection]] = {
    "demand": _inspect_demand,
    "cap": _inspect_cap,
    "price": _inspect_price,
    "carbon": _inspect_carbon,
    "pue": _inspect_pue,
    "sweep": _inspect_sweep,
    "meter": _inspect_meter,
    "processes": _inspect_processes,
    "cpu": partial(_inspect_usage, is_gpu=False),
    "gpu": partial(_inspect_usage, is_gpu=True),
    "catalogue": _inspect_catalogue,
    "jobs": _inspect_jobs,
    "workflow": _inspect_workflow,
    "topology": _inspect_topology,
}
