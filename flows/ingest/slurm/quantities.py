"""Reads the durations, node counts and energy of a job table in SI units."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flows.errors import InputError, wrap_input_errors
from flows.ingest.slurm.columns import MINUTE_COLUMNS, make_missing_column_error, read_arrow_text
from flows.ingest.tables import cells, units
from flows.ingest.tables.table import Table
from flows.ingest.tables.units import normalize_name
from simcore.arrays import Bools, Floats

_NO_LIMIT = r"(?i)^(unlimited|infinite|invalid|not_set|partition_?\w*\+?)$"
_DURATION = r"^(?:(?P<days>\d{1,20})(?:-| days?,? ))?(?P<first>\d{1,20}):(?P<second>\d\d)"
_DURATION += r"(?::(?P<third>\d\d))?(?P<fraction>\.\d+)?$"
_SUFFIXED = r"^(?P<number>\d+\.?\d*)(?P<suffix>[KMGTPE])$"
_SLURM_FIELDS = ("elapsed", "timelimit", "consumedenergy")  # whose units Slurm defines, also with the suffix Raw
_TIME_UNITS = {"ms": 1e-3, "s": 1.0, "min": 60.0, "h": 3600.0}


def read_node_counts(table: Table, column: str | None, is_unallocated: Bools) -> Floats:
    """Read the allocated nodes, or the requested ones for the rows in `is_unallocated` that have none."""
    if (column := column or table.find_column("AllocTRES", "ReqTRES")) is None:
        raise make_missing_column_error(table, "nodes")
    nodes = _parse_node_counts(table, column)
    is_unknown = is_unallocated & ~(nodes > 0)
    if is_unknown.any() and (request_column := table.find_column("ReqNodes", "req_nodes", "ReqTRES")):
        return np.where(is_unknown, _parse_node_counts(table, request_column), nodes)
    return nodes


def read_energy_j(table: Table, column: str | None) -> Floats:
    """Read the energy in `column`, or where that has none, in the TRES columns. It is NaN where unknown."""
    energy_j = np.full(len(table), np.nan)
    for name in filter(None, [column, table.find_column("AllocTRES"), table.find_column("TRESUsageInTot")]):
        values = _read_suffixed_numbers(table, name, "energy", 1000.0, "J")
        if not _has_unit(table, name, "J") and (values > 0).any():
            if (factor := _get_option_factor(table, "J")) is None:
                problem = f"The column '{name}' has no unit. Specify it, such as J, Wh or kWh."
                raise InputError(problem, file=table.path, fix={"unit": "J"})
            values, table.readings[name] = values * factor, f"numbers, in {table.options.unit}"
        energy_j = np.where(np.isnan(energy_j) & (values > 0), values, energy_j)
    return energy_j


def read_runtimes_and_limits_s(
    table: Table, runtime_column: str | None, limit_column: str | None, recorded_s: Floats
) -> tuple[Floats, Floats]:
    """Read the runtimes and the time limits, which are NaN where unknown.

    Runtimes without a unit have the one in which they equal `recorded_s`, the time from each start to its end.
    Failing that they are, like limits without a unit, in the file's `unit` or in seconds.
    """
    runtime_s, limit_s = read_durations_s(table, runtime_column), read_durations_s(table, limit_column)
    option_factor = _get_option_factor(table, "s")
    if runtime_column and not _has_unit(table, runtime_column, "s"):
        ratios = (recorded_s / np.where(runtime_s > 0, runtime_s, np.nan))[(recorded_s > 0) & (runtime_s > 0)]
        ratio = np.median(ratios) if len(ratios) else np.nan
        if unit := next((name for name, factor in _TIME_UNITS.items() if abs(ratio / factor - 1) < 0.05), None):
            runtime_s, table.readings[runtime_column] = runtime_s * _TIME_UNITS[unit], f"numbers, in {unit}"
        elif option_factor:
            runtime_s, table.readings[runtime_column] = runtime_s * option_factor, f"numbers, in {table.options.unit}"
        else:
            return runtime_s, limit_s  # both are in seconds, so comparing them gives no unit
    if limit_column and not _has_unit(table, limit_column, "s"):
        if option_factor:
            limit_s, table.readings[limit_column] = limit_s * option_factor, f"numbers, in {table.options.unit}"
        elif 2 * (runtime_s > 2 * limit_s)[limit_s > 0].sum() > (limit_s > 0).sum():
            problem = f"The column '{limit_column}' has no unit, and most jobs exceed it in seconds. Specify its unit."
            raise InputError(problem, file=table.path, fix={"unit": "min"})
    return runtime_s, limit_s


def read_durations_s(table: Table, column: str | None) -> Floats:
    """Read [D-]HH:MM:SS, MM:SS.mmm, or a number: minutes for Slurm's time limit, and otherwise seconds."""
    if column is None:
        return np.full(len(table), np.nan)
    text = read_arrow_text(table, column)
    parts = pc.extract_regex(text, _DURATION)
    is_formatted = pc.is_valid(parts)
    numeric_text = pc.if_else(pc.or_kleene(is_formatted, pc.match_substring_regex(text, _NO_LIMIT)), None, text)
    layout = table.get_header_unit(column).lower()
    numeric_s = _parse_numbers(
        table, column, numeric_text, None if ":" in layout and numeric_text.null_count == len(numeric_text) else "s"
    )
    if column.lower().endswith("raw"):
        table.raise_if_invalid(
            numeric_s % 1 > 0, column, "is not a whole number, as sacct prints it. Remove any thousands separator"
        )
    if normalize_name(column) in map(normalize_name, MINUTE_COLUMNS):
        numeric_s *= 60
        table.readings[column] = "numbers, in min"
    if pc.any(is_formatted).as_py():
        table.readings[column] = "lengths of time, as [d-]h:mm:ss"
    days, first, second, third, fraction = cells.parse_numeric_groups(parts)
    unit_s = np.where(np.isnan(days) & np.isnan(third) & (layout not in ("h:mm", "hh:mm")), 1, 60)
    formatted_s = (60 * first + second) * unit_s + np.nansum([86400 * days, third, fraction], axis=0)
    return np.where(is_formatted.to_numpy(), formatted_s, numeric_s)


def _has_unit(table: Table, column: str, si_unit: str) -> bool:
    """Return whether Slurm, the header or the cells define the unit of `column`."""
    name = normalize_name(column).replace("_", "")
    is_slurm_field = name.removesuffix("raw") in _SLURM_FIELDS or name.endswith("raw") or "tres" in name
    if (is_slurm_field and name != "timelimit") or normalize_name(column) == "timelimit":
        return True
    has_cell_unit = not table.is_numeric(column) or table.get_cell_unit(column) or "h:mm" in table.readings[column]
    return bool(has_cell_unit or table.get_header_unit(column) or table.infer_unit(column, si_unit))


def _get_option_factor(table: Table, si_unit: str) -> float | None:
    """Return the factor from the file's `unit` to `si_unit`, or None if it is unset or of the other quantity."""
    if not (unit := table.options.unit):
        return None
    quantity = "J" if units.get_si_unit(unit) == "J" else "s"
    with wrap_input_errors(table.path, problem="The unit of a job table is one of energy or of time"):
        factor = units.get_si_factor(unit, quantity)
    return factor if quantity == si_unit else None


def _parse_node_counts(table: Table, column: str) -> Floats:
    nodes = _read_suffixed_numbers(table, column, "node", 1024.0)
    if "tres" in column.lower():
        is_truncated = np.isnan(nodes) & pc.ends_with(read_arrow_text(table, column), "+").to_numpy()
        table.raise_if_invalid(is_truncated, column, "is truncated. Export NNodes, or use `sacct -P`")
    # Slurm prints 1,500 nodes as 1.46K.
    table.raise_if_invalid((nodes % 1 > 0) & (nodes < 1024), column, "is not a whole number of nodes. Correct it")
    return nodes.round()


def _read_suffixed_numbers(table: Table, column: str, resource: str, base: float, unit: str | None = None) -> Floats:
    """Read numbers with an optional suffix from K to E, each a power of `base`. Of a TRES list, read `resource`."""
    text = read_arrow_text(table, column)
    if "tres" in column.lower():
        if not pc.any(pc.match_substring(text, f"{resource}=")).as_py():
            return np.full(len(table), np.nan)
        text = pc.struct_field(pc.extract_regex(text, rf"(?:^|,){resource}=(?P<value>[^,+]+)(?:,|$)"), "value")
        table = table.derive_table({column: table.data[column]})
        table.readings = {}  # the column remains text
    parts = pc.extract_regex(text, _SUFFIXED)
    powers = pc.index_in(pc.struct_field(parts, "suffix"), pa.array(list("KMGTPE"))).fill_null(-1).to_numpy() + 1
    return _parse_numbers(table, column, pc.coalesce(pc.struct_field(parts, "number"), text), unit) * base**powers


def _parse_numbers(table: Table, column: str, text: Any, unit: str | None) -> Floats:
    """Parse `text` as the values of `column`, so that errors locate the original cells."""
    return table.derive_table({column: text}).read_numbers(column, unit, allow_missing=True)
