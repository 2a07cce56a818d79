"""Reads and validates the inputs of an attribution."""

from dataclasses import dataclass

import numpy as np

from flows.analyses.attribution.config import AttributionSettings
from flows.errors import InputError, SettingError, format_setting, wrap_input_errors
from flows.formatting import format_power
from flows.ingest.formats.catalogue import read_catalogue
from flows.ingest.formats.meter import MeterData, read_meter
from flows.ingest.formats.processes import ProcessList, read_processes
from flows.ingest.formats.processes_cpu import read_cpu, read_gpu
from flows.records import Record
from optim.attribution import CpuTime, Problem
from optim.attribution.calibration import MAX_LAG_S
from optim.attribution.windows import coarsen_problem


class AttributionTraces(Record):
    """The parsed meter log, process list, CPU time and GPU time, with the notes of their readers."""

    meter_data: MeterData
    process_list: ProcessList
    cpu_time: CpuTime | None
    gpu_time: CpuTime | None
    notes: list[str]


@dataclass(frozen=True)
class AttributionInputs:
    """A validated attribution problem. `catalogue` is in watts by program."""

    settings: AttributionSettings
    traces: AttributionTraces
    problem: Problem
    catalogue: dict[str, float] | None
    notes: list[str]
    warnings: list[str]


def read_traces(config: AttributionSettings) -> AttributionTraces:
    """Parse the meter log, the process list, the CPU time and the GPU time."""
    meter_data = read_meter(config)
    until_s = meter_data.meter.end_s[-1] + (MAX_LAG_S if config.lag is None else -config.lag)
    process_list = read_processes(config.processes, config, meter_data.clock, until_s)
    cpu_time, cpu_notes = read_cpu(config.cpu, config, process_list, config.cpu_rows) if config.cpu else (None, [])
    gpu_time, gpu_notes = read_gpu(config.gpu, config, process_list, config.gpu_rows) if config.gpu else (None, [])
    notes = [*meter_data.notes, *process_list.notes, *cpu_notes, *gpu_notes]
    return AttributionTraces(
        meter_data=meter_data, process_list=process_list, cpu_time=cpu_time, gpu_time=gpu_time, notes=notes
    )


def load_inputs(config: AttributionSettings, traces: AttributionTraces) -> AttributionInputs:
    """Build the problem and read the catalogue.

    Raises:
        InputError: If no process overlaps the meter log, `static_watts` exceeds every reading, or the problem is too
            large.
    """
    meter = traces.meter_data.meter
    _check_overlap(config, traces)
    if (config.static_watts or 0) > meter.watts.max():
        raise SettingError(
            f"{config.static_watts:g} W is above the meter's highest reading, {format_power(meter.watts.max())}. "
            f"Lower {format_setting('static_watts')}, or omit it to have it estimated.",
            setting="static_watts",
        )
    with wrap_input_errors(config.processes):
        problem = Problem(
            meter, traces.process_list.processes, traces.cpu_time, config.static_watts, config.lag, traces.gpu_time
        )
        coarsen_problem(problem)  # raises ValueError if the problem is too large
    catalogue, notes = read_catalogue(config.catalogue, config) if config.catalogue else (None, [])
    warnings = _collect_time_zone_warnings(config, traces)
    return AttributionInputs(config, traces, problem, catalogue, [*traces.notes, *notes], warnings)


def _check_overlap(config: AttributionSettings, traces: AttributionTraces) -> None:
    meter, processes, lag_s = traces.meter_data.meter, traces.process_list.processes, config.lag or 0.0
    if not np.less(*meter.find_overlapping_readings(processes.start_s + lag_s, processes.end_s + lag_s)).any():
        process_range, meter_range = (
            " to ".join(
                map(str, traces.meter_data.clock.format_times([intervals.start_s.min(), intervals.end_s.max()]))
            )
            for intervals in (processes, meter)
        )
        raise InputError(
            f"no process overlaps the meter's readings. The processes span {process_range}, and {config.meter.name} "
            f"spans {meter_range}. Check the files, {format_setting('time_zone')} and {format_setting('lag')}.",
            file=config.processes,
        )


def _collect_time_zone_warnings(config: AttributionSettings, traces: AttributionTraces) -> list[str]:
    """Warn if exactly one of the two files has a time zone."""
    is_meter_naive = traces.meter_data.clock.offset_s is None
    if is_meter_naive == (traces.process_list.clock.offset_s is None):
        return []
    path = config.meter if is_meter_naive else config.processes
    return [
        f"The times in {path.name} have no zone, and were read as UTC. "
        f"If they are local, set {format_setting('time_zone')}."
    ]
