"""Reduces an attribution to tables and chart data."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse

from flows.analyses.attribution.result import StackedPower
from flows.ingest.formats.processes import ProcessList
from flows.ingest.tables.times import TimeBase
from optim.attribution import Attribution, Energies, Meter
from optim.attribution.linear import build_sum_matrix
from simcore.arrays import Floats, Ints

OUTPUT_FILES = ("processes.csv", "programs.csv", "catalogue.csv", "power.csv", "timeline.csv", "gaps.csv")
_MAX_TIMELINE_ROWS = 200_000  # unless `step` is set
_MAX_STACKED_PROGRAMS = 8
_MAX_CHART_PERIODS = 360


def build_tables(
    attribution: Attribution, process_list: ProcessList, clock: TimeBase, step_s: float | None
) -> dict[str, pd.DataFrame]:
    """Build the tables in `OUTPUT_FILES`. `step_s` is the period of power.csv and timeline.csv."""
    lifetimes, meter = process_list.processes, attribution.meter
    # A running process is counted only up to the meter's last reading.
    end_s = np.where(process_list.running, meter.end_s[-1] - attribution.lag_s, lifetimes.end_s)
    processes = pd.DataFrame(
        {
            "process": process_list.ids,
            "program": lifetimes.program,
            **_build_energy_columns(attribution.processes, process_list.ids),
            "start": clock.format_times(lifetimes.start_s),
            "end": pd.Series(pd.array(clock.format_times(lifetimes.end_s))).mask(process_list.running),
            "unmetered_s": np.maximum(end_s - lifetimes.start_s - attribution.processes.metered_s, 0).round(3),
        }
    )
    programs = pd.DataFrame(
        {
            "program": lifetimes.programs,
            **_build_energy_columns(attribution.programs, lifetimes.programs),
            "processes": np.bincount(lifetimes.program_index),
        }
    ).sort_values("energy_j", ascending=False, kind="stable")
    metered = programs[(programs["metered_s"] > 0) & ~programs["program"].isin(attribution.uncatalogued)]
    catalogue = metered[["program", "watts"]].assign(
        low_w=metered["low_j"] / metered["metered_s"],
        high_w=metered["high_j"] / metered["metered_s"],
        metered_s=metered["metered_s"],
        # A cap must hold at the peak. A reading that is longer than the processes can average it to below their mean.
        node_watts=np.maximum(attribution.program_w.max(axis=0).toarray().ravel()[metered.index], metered["watts"]),
    )
    start_s, end_s = meter.end_s[meter.before_gap], meter.start_s[np.roll(meter.before_gap, 1)]
    gaps = pd.DataFrame(
        {"start": clock.format_times(start_s), "end": clock.format_times(end_s), "seconds": end_s - start_s}
    )
    power, timeline = _build_time_series(attribution, lifetimes.programs, clock, step_s)
    return dict(zip(OUTPUT_FILES, (processes, programs, catalogue, power, timeline, gaps), strict=True))


def build_stacked_power(attribution: Attribution, programs: list[str]) -> StackedPower:
    """Downsample the power of the largest of `programs` for the report's chart."""
    meter = attribution.meter
    period_s = max((meter.end_s[-1] - meter.start_s[0]) / _MAX_CHART_PERIODS, meter.step_s)
    first_indices, _, mean_matrix = _group_readings(meter, (meter.start_s - meter.start_s[0]) // period_s)
    largest = np.argsort(-attribution.programs.energy_j, kind="stable")[:_MAX_STACKED_PROGRAMS]
    program_w = mean_matrix @ attribution.program_w
    return StackedPower(
        programs=[programs[index] for index in largest],
        period_s=period_s,
        start_s=meter.start_s[first_indices],
        end_s=meter.end_s[np.r_[first_indices[1:], len(meter)] - 1],
        cumulative_w=np.c_[np.cumsum(program_w[:, largest].toarray(), axis=1), program_w.sum(axis=1)],
        measured_w=mean_matrix @ meter.watts,
        peak_w=np.maximum.reduceat(meter.watts, first_indices),
    )


def _group_readings(meter: Meter, period_keys: ArrayLike) -> tuple[Ints, Floats, sparse.csr_array]:
    """Return each period's first reading and metered seconds, and the matrix that averages readings by period."""
    _, first_indices, period_indices = np.unique(period_keys, return_index=True, return_inverse=True)
    metered_s = np.bincount(period_indices, meter.seconds).astype(float)
    mean_matrix = build_sum_matrix(period_indices, len(first_indices), meter.seconds / metered_s[period_indices])
    return first_indices, metered_s, mean_matrix


def _build_energy_columns(energies: Energies, names: ArrayLike) -> dict[str, np.ndarray]:
    tie_names = np.append(np.asarray(names, object), ["(static power)", ""])  # the sentinels are indices -2 and -1
    return {
        "energy_j": energies.energy_j,
        "low_j": energies.low_j,
        "high_j": energies.high_j,
        "watts": energies.watts,
        "metered_s": energies.metered_s,
        "tied_with": tie_names[energies.tied_with],
    }


def _build_time_series(
    attribution: Attribution, programs: list[str], clock: TimeBase, step_s: float | None
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Average over the metered part of each period. By default a period is one reading, up to the row limit."""
    meter, static_w = attribution.meter, attribution.static.watts
    if step_s is None:
        period_keys = np.arange(len(meter)) // -(-max(attribution.program_w.nnz, len(meter)) // _MAX_TIMELINE_ROWS)
    else:
        period_keys = np.floor((meter.start_s - meter.start_s[0]) / step_s + 1e-9)
    first_indices, metered_s, mean_matrix = _group_readings(meter, period_keys)
    times = clock.format_times(meter.start_s[first_indices])
    power = pd.DataFrame({"time": times, "metered_s": metered_s, "measured_w": mean_matrix @ meter.watts})
    power["static_w"] = mean_matrix @ np.minimum(meter.watts, static_w)
    power["attributed_w"] = mean_matrix @ attribution.program_w.sum(axis=1)
    power["unattributed_w"] = power["measured_w"] - power["static_w"] - power["attributed_w"]
    power["clipped_w"] = mean_matrix @ np.maximum(static_w - meter.watts, 0)
    program_w = (mean_matrix @ attribution.program_w).sorted_indices().tocoo()
    timeline = pd.DataFrame(
        {
            "time": times[program_w.row],
            "program": np.array(programs, object)[program_w.col],
            "watts": program_w.data,
            "energy_j": program_w.data * metered_s[program_w.row],
        }
    )
    return power, timeline
