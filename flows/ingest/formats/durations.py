"""Applies a file's `unit` option to durations and elapsed times."""

import math

import numpy as np

from flows.errors import InputError
from flows.formatting import format_duration
from flows.ingest.tables import units
from flows.ingest.tables.table import ASSUMED, Table
from flows.ingest.tables.times import TimeFormat
from simcore.arrays import Floats

_TIME_UNITS = ("ns", "us", "ms", "s", "min", "h")


def parse_time_unit(table: Table, unit: str) -> str:
    """Return the symbol of `unit`, such as "ms" for "milliseconds". Raise `InputError` if it is no unit of time."""
    try:
        unit_s = units.get_si_factor(unit, "s")
        return next(name for name in _TIME_UNITS if math.isclose(units.get_si_factor(name, "s"), unit_s))
    except ValueError, StopIteration:
        problem = f"unit='{unit}' is not a unit of time. Use one of: {', '.join(_TIME_UNITS)}."
        raise InputError(problem, file=table.path) from None


def has_unitless_numbers(table: Table, column: str) -> bool:
    """Return whether `column` has numbers for which neither the header nor the cells give a unit."""
    return table.is_numeric(column) and not table.get_header_unit(column) and not table.get_cell_unit(column)


def apply_time_unit[Format: TimeFormat](table: Table, column: str, format_options: Format, unit: str) -> Format:
    """Return `format_options` with `unit` as the `time_unit` of `column`, which must state no other unit."""
    symbol = parse_time_unit(table, unit)
    if not has_unitless_numbers(table, column):
        stated_unit = table.get_cell_unit(column) or table.get_header_unit(column)
        if units.get_si_unit(stated_unit) != "s" or parse_time_unit(table, stated_unit) != symbol:
            problem = f"unit='{unit}' conflicts with '{column}', which has dates or another unit. Remove unit."
            raise InputError(problem, file=table.path)
    return format_options.model_copy(update={"time_unit": symbol})


def read_durations_s(table: Table, column: str, allow_missing: bool = False) -> tuple[Floats, bool]:
    """Read `column` in the unit of its cells, its header or the `unit` option.

    Returns:
        The durations in seconds, and whether their unit is known. If it is not, the numbers are unconverted.
    """
    values = table.read_numbers(column, "s", allow_missing)
    has_unit = not table.readings[column].endswith(ASSUMED)
    if not table.options.unit:
        return values, has_unit
    symbol = parse_time_unit(table, table.options.unit)
    if has_unit:
        table.add_note(f"'{column}' states its unit, so unit='{table.options.unit}' does not apply to it")
        return values, True
    table.readings[column] = f"numbers, in {symbol}"
    return values * units.get_si_factor(symbol, "s"), True


def make_unit_error(table: Table, column: str, statistic: str, value: float, suggested_unit: str) -> InputError:
    """Build the error for a `column` without a unit. It shows `value`, the column's `statistic`, in two units."""
    other_unit = "ms" if suggested_unit == "s" else "s"
    suggested, other = (
        format_duration(value * units.get_si_factor(name, "s")) for name in (suggested_unit, other_unit)
    )
    return InputError(
        f"'{column}' has no unit: its {statistic} is {suggested} if the unit is {suggested_unit}, and {other} if it is "
        f"{other_unit}. Specify one of: {', '.join(_TIME_UNITS)}.",
        file=table.path,
        fix={"unit": suggested_unit},
    )


def is_integral(values: Floats) -> bool:
    """Return whether all `values` are integers or NaN."""
    return not (np.nan_to_num(values) % 1).any()
