"""Reads a power cap: `time,watts`."""

import re
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from flows.errors import InputError, wrap_input_errors
from flows.ingest.formats.schedule import Schedule, build_schedule
from flows.ingest.formats.schedule_times import TIME_NAMES, find_time_column, read_ends, read_starts
from flows.ingest.tables import units
from flows.ingest.tables.containers import read_table
from flows.ingest.tables.option_check import check_file_options
from flows.ingest.tables.table import Table
from flows.ingest.tables.times import TimeFormat
from joulery_values.units import DAY_S, HOUR_S

WATT_NAMES = ("watts", "cap", "power_cap", "power_limit", "limit", "power", "kw", "mw")
_LIMIT = re.compile(r"(^|_)(power)?(cap|limit)$")


class CapFormat(TimeFormat):
    """Options that resolve ambiguities in a power cap schedule."""

    cap_column: str | None = None


@check_file_options
def read_cap_schedule(path: Path, format_options: CapFormat | None = None) -> Schedule:
    """Read a power cap schedule in watts, raising `InputError` if it is invalid."""
    format_options = format_options or CapFormat()
    table = read_table(path, (*TIME_NAMES, *WATT_NAMES, *filter(None, [format_options.cap_column])), format_options)
    time_column = find_time_column(table)
    watt_column = _find_cap_column(table, format_options.cap_column)
    table.roles[watt_column] = "watts"
    watts = _read_watts(table, watt_column)
    table.raise_if_invalid(watts < 0, watt_column, "is below zero. Correct it")
    starts = read_starts(table, time_column, format_options)
    schedule = build_schedule(table, time_column, starts, watts, "watts")
    if ends := read_ends(table, time_column, starts.seconds, format_options):
        _check_window_ends(table, *ends, schedule)
    return schedule


def _read_watts(table: Table, column: str) -> NDArray[np.float64]:
    """Read `column` in watts. The user's unit applies where the file states none, and must not contradict it."""
    if not (unit := table.options.unit):
        return table.read_numbers(column, "W")
    with wrap_input_errors(table.path, problem=f"The unit '{unit}' cannot be used"):
        factor = units.get_si_factor(unit, "W")
    stated_unit = table.get_cell_unit(column) or table.get_header_unit(column) or table.infer_unit(column, "W")
    if units.get_si_unit(stated_unit) and stated_unit.lower() != "mw":
        with wrap_input_errors(table.path, location=f"column '{column}'"):
            if units.get_si_factor(stated_unit, "W") != factor:
                raise InputError(f"'{column}' is in {stated_unit}, not {unit}. Remove the unit.", file=table.path)
    watts = table.read_numbers(column, lambda cell_unit: units.get_si_factor(cell_unit or unit, "W"))
    table.readings[column] = f"numbers, in {unit}"
    return watts


def _find_cap_column(table: Table, configured: str | None) -> str:
    if table.get_role_columns(*WATT_NAMES):
        return table.require_column(*WATT_NAMES)
    if configured:
        return table.require_column(configured)
    if table.columns == ["1", "2"]:
        return "2"
    candidates = [column for column in table.columns if _LIMIT.search(units.split_header(column).names[-1])]
    limits = [column for column in candidates if table.is_numeric(column) and table.get_header_unit(column) != "%"]
    # If there is a limit column, "power" is the measured consumption.
    if len(limits) == 1 and not table.find_column("watts"):
        return limits[0]
    numeric = [column for column in table.columns if column not in table.roles and table.is_numeric(column)]
    if numeric and not table.find_column(*WATT_NAMES):
        raise InputError(
            f"There is no column 'watts' among {table.format_columns()}. Specify the cap's column, or set cap_column.",
            file=table.path,
            fix={"columns": {"watts": (limits or numeric)[0]}},
        )
    return table.require_column(*WATT_NAMES, setting="cap_column")


def _check_window_ends(table: Table, column: str, ends_s: NDArray[np.float64], cap: Schedule) -> None:
    """Reject gaps between windows, where the cap is undefined. An end may be its window's last minute or day."""
    tolerance_s = DAY_S + HOUR_S if cap.clock.is_dated and ":" not in "".join(table.peek_text(column)) else 60
    next_s = np.r_[cap.times_s, np.nan][np.searchsorted(cap.times_s, ends_s)]
    problem = "ends a cap before the next one starts. Add a row for the cap that applies from then"
    table.raise_if_invalid(next_s - ends_s > tolerance_s, column, problem)
    if not np.isnan(ends_s).any():
        table.notes.append(f"{table.path.name}: the last cap also holds after its end. A further row changes that.")
