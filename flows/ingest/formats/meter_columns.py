"""Finds the power or energy columns of a meter's log, and their unit."""

import re
from typing import Literal, NamedTuple

import numpy as np

from flows.errors import InputError, format_option, suggest_name
from flows.ingest.tables import units
from flows.ingest.tables.table import Table
from simcore.arrays import Bools, Floats

type Role = Literal["power", "energy", "counter", "interval_energy"]

TIME_NAMES = ("time", "timestamp", "datetime", "date_time", "ts", "t", "date", "elapsed", "start")
INTERVAL_NAMES = ("interval", "duration")
_READING_NAMES = ("watts", "power", "power_draw", "power_draw_instant", "power_draw_average", "energy", "joules")
_METRIC_NAMES = ("metric", "metric_id", "entity_id")
NAMES = (*TIME_NAMES, *_READING_NAMES, *_METRIC_NAMES, "pwr")

_ROLE_NAMES: dict[Role, tuple[str, ...]] = {
    "power": ("power", "watts"),
    "energy": ("energy",),
    "counter": ("counter",),
    "interval_energy": ("interval_energy",),
}
# The units that producers define for their normalized headers: nvidia-smi, OpenDC and DCGM.
_PRODUCER_UNITS = {
    **dict.fromkeys(("power_draw", "power_draw_instant", "power_draw_average", "pwr"), "W"),
    **dict.fromkeys(("dcgm_fi_dev_power_usage", "dcgm_fi_dev_power_usage_instant"), "W"),
    "dcgm_fi_dev_total_energy_consumption": "mJ",
}
_ENERGY = re.compile("energy|joule", re.IGNORECASE)
_POWER = re.compile("power|watt", re.IGNORECASE)
_NOT_CONSUMPTION = re.compile(
    "limit|cap|max|min(?![a-z])|factor|state|management|return|export|reactive|apparent", re.IGNORECASE
)
_ORDINAL = re.compile(r"\d+|(?<![a-z])[abc](?![a-z])")
_FRACTION = re.compile("util|fraction|ratio", re.IGNORECASE)
_CAPACITY = re.compile(r"(\d+(?:\.\d+)?) ?([^\d\s]+)")  # a `unit` such as "500kW", for fractions of that capacity
_SETTING = "meter_column"


class Readings(NamedTuple):
    """One power or energy column of a meter's log."""

    column: str
    role: Role  # "energy" is a counter or the energy of each interval
    values: Floats  # in W or J; NaN where there is none
    rows: Bools  # mask of the rows of the selected metrics


def find_readings(table: Table, meter_column: str | None) -> list[Readings]:
    """Read the columns to add: those of a role, `meter_column`, or else the only power or energy column."""
    assigned = {role: columns for role, names in _ROLE_NAMES.items() if (columns := table.get_role_columns(*names))}
    if assigned.keys() & {"counter", "interval_energy"}:  # either one refines "energy"
        assigned.pop("energy", None)
    if len(assigned) > 1:
        raise InputError(f"The roles {' and '.join(assigned)} exclude each other. Give one.", file=table.path)
    role, columns = next(iter(assigned.items()), (None, []))
    if len(set(columns)) < len(columns):
        raise InputError(f"The role '{role}' lists a column twice: {'+'.join(columns)}.", file=table.path)
    metric_column, value_column = table.find_column(*_METRIC_NAMES), table.find_column("value", "state")
    if metric_column and len(columns) < 2 and (column := columns[0] if columns else value_column):
        return [_read_long_format(table, metric_column, column, role, meter_column)]
    if not columns:
        columns = [table.require_column(meter_column, setting=_SETTING) if meter_column else _infer_column(table)]
    readings = [_read_column(table, column, role) for column in columns]
    if len({item.role for item in readings}) > 1:
        raise InputError(f"The columns {'+'.join(columns)} mix power and energy.", file=table.path)
    return readings


def _infer_column(table: Table) -> str:
    if table.columns == ["1", "2"]:
        table.add_note("the file has no header, so its columns were taken as time and watts")
        return "2"
    candidates = [name for name in table.columns if _is_consumption(name) and name not in table.roles]
    for name in _READING_NAMES:
        matches = [column for column in candidates if name in units.split_header(column).names]
        if len(matches) == 1:
            return matches[0]
    counts = {name: int(np.count_nonzero(table.peek_text(name) != "")) for name in candidates if table.is_numeric(name)}
    if not counts:
        return table.require_column("watts", "value", setting=_SETTING)
    if column := _select_most_sampled(table, counts):
        return column
    suggested = _suggest_series(list(counts))
    role = "energy" if _ENERGY.search(suggested[0]) or units.find_units(suggested[0], "J") else "power"
    raise InputError(
        f"The meter could be any of {_format_names(list(counts))}. Select one, as {format_option('meter_column')} "
        "also does, or join those to add with '+'.",
        file=table.path,
        fix={"columns": {role: "+".join(suggested)}},
    )


def _read_column(table: Table, column: str, role: Role | None) -> Readings:
    rows = np.ones(len(table), bool)
    header_unit, cell_unit = table.get_header_unit(column), table.get_cell_unit(column)
    if (si_unit := units.get_si_unit(cell_unit or header_unit)) in ("W", "J") and not table.options.unit:
        role = _resolve_role(table, column, role, cell_unit or header_unit)
        return Readings(column, role, table.read_numbers(column, si_unit, allow_missing=True), rows)
    unit = _resolve_unit(table, column, role, rows, "W" if table.columns == ["1", "2"] else "")
    role = _resolve_role(table, column, role, unit)
    si_unit = "W" if role == "power" else "J"
    values = table.read_numbers(column, lambda cell: units.get_si_factor(cell or unit, si_unit), allow_missing=True)
    table.readings[column] = f"numbers, in {table.options.unit or unit}"
    return Readings(column, role, values * _split_capacity(table)[0], rows)


def _read_long_format(
    table: Table, metric_column: str, column: str, role: Role | None, meter_column: str | None
) -> Readings:
    """Read a table with one row per reading and metric, as Kwollect and Home Assistant write."""
    codes, labels = table.read_labels(metric_column)
    counts = dict(zip(labels.tolist(), np.bincount(codes).tolist(), strict=True))
    is_home_assistant = (metric_column, column) == ("entity_id", "state")
    metrics = _select_metrics(table, metric_column, counts, meter_column, is_home_assistant)
    factors, roles, source_units = np.full(len(labels), np.nan), set[Role](), set[str]()
    for metric in metrics:
        code = list(counts).index(metric)
        default_unit = "W" if is_home_assistant and metric.endswith("power") else ""
        column_unit = table.get_header_unit(column)
        unit = _resolve_unit(table, metric, role, codes == code, column_unit or default_unit)
        roles.add(metric_role := _resolve_role(table, metric, role, unit))
        source_units.add(unit)
        try:
            factors[code] = units.get_si_factor(unit, "W" if metric_role == "power" else "J")
        except ValueError as error:
            raise InputError(f"'{metric}' cannot be used: {error}.", file=table.path) from None
    if len(roles) > 1:
        raise InputError(f"The metrics {_format_names(metrics)} mix power and energy. Select one.", file=table.path)
    values = table.read_numbers(column, allow_missing=True) * (factors * _split_capacity(table)[0])[codes]
    table.readings[column] = (
        f"numbers, in {' and '.join(sorted(source_units))}, from the rows of {_format_names(metrics)}"
    )
    return Readings(column, roles.pop(), values, ~np.isnan(factors)[codes])


def _select_metrics(
    table: Table, metric_column: str, counts: dict[str, int], meter_column: str | None, is_event_log: bool
) -> list[str]:
    """Select the metrics to add. In an event log, the row count of a metric says nothing about its quality."""
    if meter_column and meter_column not in counts:
        raise InputError(
            f"No row has the metric '{meter_column}'. {suggest_name(meter_column, list(counts)[:12])}", file=table.path
        )
    if meter_column:
        return [meter_column]
    counts = {name: count for name, count in counts.items() if _is_consumption(name)} or counts
    if len(counts) == 1 or metric_column in table.get_role_columns("device"):
        return list(counts)
    if not is_event_log and (metric := _select_most_sampled(table, counts)):
        return [metric]
    suggested = _suggest_series(list(counts))
    raise InputError(
        f"The meter could be any of {_format_names(list(counts))}. Select one with {format_option('where')}, "
        "or add all with the role 'device'.",
        file=table.path,
        fix={"columns": {"device": metric_column}}
        if len(suggested) == len(counts)
        else {"where": {metric_column: suggested[0]}},
    )


def _split_capacity(table: Table) -> tuple[float, str]:
    """Return the multiplier and the symbol of the option `unit`: 500 and "kW" for "500kW"."""
    match = _CAPACITY.fullmatch(unit := table.options.unit or "")
    return (float(match[1]), match[2]) if match else (1.0, unit)


def _resolve_unit(table: Table, name: str, role: Role | None, rows: Bools, default_unit: str) -> str:
    """Return the unit of the column or metric `name` from the user, the name, the file's hints or the producer."""
    if table.options.unit:
        return _split_capacity(table)[1]
    header_unit = units.split_header(name).unit
    if units.get_si_unit(header_unit) in ("W", "J"):
        return header_unit
    if role:
        si_units = ["W" if role == "power" else "J"]
    else:
        si_units = ["J"] if _ENERGY.search(name) else ["W"] if _POWER.search(name) else ["J", "W"]
    stated_units = [*units.find_units(name, "J"), *units.find_units(name, "W")]
    if len(stated_units) == 1:
        return stated_units[0]
    for si_unit in si_units:
        if unit := table.infer_unit(name, si_unit, rows):
            return unit
    if unit := _PRODUCER_UNITS.get(units.normalize_name(name), default_unit):
        return unit
    if _FRACTION.search(name):
        raise InputError(
            f"'{name}' is a fraction of a capacity that the file does not state. Give that capacity as its unit.",
            file=table.path,
            fix={"unit": "500kW"},
        )
    raise InputError(
        f"'{name}' states no unit of power or energy. Give its unit, such as W, kW, J or kWh.",
        file=table.path,
        fix={"unit": "kWh" if si_units == ["J"] else "W"},
    )


def _resolve_role(table: Table, name: str, role: Role | None, unit: str) -> Role:
    si_unit = units.get_si_unit(unit)
    if si_unit not in ("W", "J") or (role and (role == "power") != (si_unit == "W")):
        expected = "power or energy" if not role else "power" if role == "power" else "energy"
        raise InputError(f"The unit of '{name}' is '{unit}', but a unit of {expected} is expected.", file=table.path)
    return role or ("power" if si_unit == "W" else "energy")


def _is_consumption(name: str) -> bool:
    has_unit = units.get_si_unit(units.split_header(name).unit) in ("W", "J") or units.find_units(name, "J")
    is_named = _POWER.search(name) or _ENERGY.search(name) or units.normalize_name(name) in _PRODUCER_UNITS
    return bool(has_unit or is_named) and not _NOT_CONSUMPTION.search(name)


def _select_most_sampled(table: Table, counts: dict[str, int]) -> str | None:
    """Return the alternative with at least twice as many readings as any other, or None."""
    best, *others = sorted(counts, key=lambda name: -counts[name])
    if others and (counts[best] < 2 * counts[others[0]] or len(_find_siblings(best, list(counts))) > 1):
        return None
    if others:
        table.add_note(f"'{best}' has more readings than '{others[0]}', so it is the meter")
    return best


def _find_siblings(name: str, names: list[str]) -> list[str]:
    """Return the `names` that differ from `name` only in a number or a phase letter."""
    return [other for other in names if _ORDINAL.sub("#", other.lower()) == _ORDINAL.sub("#", name.lower())]


def _suggest_series(names: list[str]) -> list[str]:
    """Return the total among `names`, or else the first name with its siblings. Power is preferred to energy."""
    names = [name for name in names if not _ENERGY.search(name)] or names
    totals = [name for name in names if "total" in name.lower()]
    return totals if len(totals) == 1 else _find_siblings(names[0], names)


def _format_names(names: list[str]) -> str:
    return ", ".join(f"'{name}'" for name in names[:8]) + (", ..." if len(names) > 8 else "")
