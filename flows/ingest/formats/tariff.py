"""Reads `time,price`, `time,carbon` and `time,pue` as piecewise-constant series."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationInfo, field_validator

from flows.errors import InputError, wrap_input_errors
from flows.ingest.formats.schedule import Schedule, build_schedule
from flows.ingest.formats.schedule_times import TIME_NAMES, find_time_column, read_starts
from flows.ingest.tables import units
from flows.ingest.tables.containers import read_table
from flows.ingest.tables.option_check import check_file_options
from flows.ingest.tables.table import ASSUMED, Table
from flows.ingest.tables.times import TimeFormat, UniformDayFormat

PRICE_WORDS = ("price", "tariff", "cost")
CARBON_WORDS = ("carbon", "co2", "intensity", "emission", "moer")
PUE_WORDS = ("pue", "effectiveness")
MIN_PUE, MAX_PUE = 1.0, 10.0

_KWH = {"wh": 1e-3, "kwh": 1.0, "mwh": 1e3, "gwh": 1e6}
_GRAMS = {"g": 1.0, "gram": 1.0, "kg": 1e3, "t": 1e6, "tonne": 1e6, "lb": 453.59237}
_GRAMS |= {"mg": 1e-3, "kilogram": 1e3, "pound": _GRAMS["lb"]}
_CENTS = re.compile(r"¢|\b(c|ct|(euro?)?cents?|p|pence|öre|øre|rp)\b")
_PER_ENERGY = re.compile(r"\b([kmg]?wh)(?:e|rs?|s)?\b")
_LONG_ENERGY_UNIT = re.compile(r"(?:(k)ilo|(m)ega|(g)iga)watt[ -]?hour")
_MASS = re.compile(rf"\b({'|'.join(_GRAMS)})s?(?:\b|co2)")
_DEFAULT_UNITS = {"price": "money/kWh", "carbon": "g/kWh"}
_EXAMPLES = {"price": "EUR/MWh or ct/kWh", "carbon": "g/kWh or lb/MWh"}
# Without a unit, these headers are per kWh by definition, unless the values are implausible in that unit.
_PLAIN_HEADER = re.compile(r"2|((electricity|energy|grid)_)?(price|tariff|cost)s?|(carbon|co2)(_intensity)?")
_MAX_MEDIAN_PRICE = 10.0  # per kWh, under a plain header
_MAX_PRICE = 2.0  # per kWh, under any other header
_MEDIAN_CARBON_RANGE = (2.0, 1300.0)  # g/kWh, from below hydropower to above lignite
_MIN_STEP_S = 60.0


class _Export(NamedTuple):
    """A market's price export, whose `headers` identify it and state no unit."""

    headers: set[str]
    unit: str
    column: str | None = None
    marks_end: bool = False


_PRICE_EXPORTS = (
    _Export({"INTERVALSTARTTIME_GMT", "LMP_TYPE", "MW"}, "USD/MWh", "MW"),  # CAISO OASIS
    _Export({"SETTLEMENTDATE", "RRP"}, "AUD/MWh", "RRP", marks_end=True),  # AEMO
    _Export({"Delivery Start (CET)", "Delivery End (CET)"}, "money/MWh"),  # Nord Pool
    _Export({"HourUTC", "HourDK", "PriceArea"}, "money/MWh"),  # Energinet
)


class TariffFormat(TimeFormat):
    """Options for price, carbon intensity and PUE files. A unit applies only if the file states none."""

    price_column: str | None = None
    price_unit: str | None = None
    carbon_column: str | None = None
    carbon_unit: str | None = None
    pue_column: str | None = None

    @field_validator("price_unit", "carbon_unit")
    @classmethod
    def _check_unit(cls, unit: str | None, info: ValidationInfo) -> str | None:
        if unit is not None:
            _validate_unit(unit, str(info.field_name).removesuffix("_unit"))
        return unit


@check_file_options
def read_price(path: Path, format_options: TariffFormat | None = None) -> Schedule:
    """Read prices in the currency's main unit per kWh. A price may be negative."""
    format_options = format_options or TariffFormat()
    table = _open_table(path, format_options, PRICE_WORDS, format_options.price_column)
    time, export = find_time_column(table), _find_export(table)
    configured = format_options.price_column or export.column
    column = _find_value_column(table, time, "price", PRICE_WORDS, configured)
    unit = format_options.price_unit or export.unit
    values = _read_values(table, column, "price", PRICE_WORDS, unit, _get_price_factor)
    return _build_tariff_schedule(table, time, column, values, "prices", format_options, export.marks_end)


@check_file_options
def read_carbon(path: Path, format_options: TariffFormat | None = None) -> Schedule:
    """Read carbon intensities in grams per kWh."""
    format_options = format_options or TariffFormat()
    table = _open_table(path, format_options, CARBON_WORDS, format_options.carbon_column)
    time = find_time_column(table)
    column = _find_value_column(table, time, "carbon", CARBON_WORDS, format_options.carbon_column)
    values = _read_values(table, column, "carbon", CARBON_WORDS, format_options.carbon_unit, _get_carbon_factor)
    table.raise_if_invalid(values < 0, column, "is below zero. Correct it")
    return _build_tariff_schedule(table, time, column, values, "intensities", format_options)


@check_file_options
def read_pue(path: Path, format_options: TariffFormat | None = None) -> Schedule:
    """Read the ratio of metered power to IT power, from `MIN_PUE` to `MAX_PUE`."""
    format_options = format_options or TariffFormat()
    table = _open_table(path, format_options, PUE_WORDS, format_options.pue_column)
    time = find_time_column(table)
    column = _find_value_column(table, time, "pue", PUE_WORDS, format_options.pue_column)
    values = table.read_numbers(column, allow_missing=True)
    problem = f"is not a PUE from {MIN_PUE:g} to {MAX_PUE:g}. Correct it, or remove the row"
    table.raise_if_invalid((values < MIN_PUE) | (values > MAX_PUE), column, problem)
    return _build_tariff_schedule(table, time, column, values, "PUE values", format_options)


def detect_tariff(table: Table) -> str | None:
    """Return "price" or "carbon" if the user's roles, a known export or the headers' units show it; else None."""
    if roles := table.options.columns.keys() & _DEFAULT_UNITS.keys():
        return min(roles)
    if _find_export(table).headers:
        return "price"
    headers = [_normalize_unit(column) for column in table.columns if _is_per_energy(column)]
    if headers and len(headers) == sum(map(table.is_numeric, table.columns)):
        quantities = {"carbon" if _MASS.search(header) else "price" for header in headers}
        return quantities.pop() if len(quantities) == 1 else None
    return None


def _validate_unit(unit: str, quantity: str) -> None:
    patterns = [_PER_ENERGY, _MASS] if quantity == "carbon" else [_PER_ENERGY]
    if not all(pattern.search(_normalize_unit(unit)) for pattern in patterns):
        raise ValueError(f"{unit!r} is not a {quantity} unit; write it like {_EXAMPLES[quantity]}")


def _open_table(path: Path, format_options: TariffFormat, words: tuple[str, ...], configured: str | None) -> Table:
    return read_table(path, (*TIME_NAMES, *words, *filter(None, [configured])), format_options)


def _find_export(table: Table) -> _Export:
    return next((export for export in _PRICE_EXPORTS if export.headers <= set(table.columns)), _Export(set(), ""))


def _find_value_column(table: Table, time: str, quantity: str, words: tuple[str, ...], configured: str | None) -> str:
    """Return the column of values. Headers vary, so any that contains one of `words` matches."""
    if table.get_role_columns(quantity, "value"):
        return table.require_column(quantity, "value")
    times = table.find_date_time_pair(time) or (time,)
    numeric = [name for name in table.columns if name not in (*times, *table.roles) and table.is_numeric(name)]
    candidates = (
        [table.require_column(configured)]
        if configured
        else [name for name in table.columns if _contains_keyword(name, words)]
    )
    # "Marginal Cost Losses ($/MWh)" may accompany a price that has none of the words.
    if not configured and (any(map(_is_per_energy, candidates)) or not candidates):
        candidates += [
            name
            for name in numeric
            if name not in candidates and _is_per_energy(name) and not _is_other_quantity(name, quantity)
        ]
    candidates = (
        [name for name in candidates if name in numeric]
        or candidates
        or [*filter(None, [table.find_column("value")])]
        or numeric
    )
    if len(candidates) != 1:
        names = ", ".join(map(repr, candidates[:12])) or table.format_columns()
        raise InputError(
            f"The {quantity} column is ambiguous among {names}. Set {quantity}_column, or give one the role.",
            file=table.path,
            fix={"columns": {quantity: next((name for name in table.columns if name in candidates), "NAME")}},
        )
    table.roles[candidates[0]] = quantity
    return candidates[0]


def _is_per_energy(text: str) -> bool:
    return bool(re.search(rf"(/|per) ?{_PER_ENERGY.pattern}", _normalize_unit(text)))


def _is_other_quantity(column: str, quantity: str) -> bool:
    """Return whether `column` is named like carbon when `quantity` is price, or the reverse."""
    return _contains_keyword(column, CARBON_WORDS if quantity == "price" else PRICE_WORDS)


def _build_tariff_schedule(
    table: Table,
    time: str,
    column: str,
    values: NDArray[np.float64],
    quantity: str,
    format_options: TariffFormat,
    marks_end: bool = False,
) -> Schedule:
    time_format = UniformDayFormat(**{key: getattr(format_options, key) for key in TimeFormat.model_fields})
    starts = read_starts(table, time, time_format, marks_end)
    is_skipped, is_missing = np.isnan(starts.seconds), np.isnan(values)
    known_s = starts.seconds[~(is_skipped | is_missing)]
    # An export lists the intervals whose values are not yet published. Any other missing value would be replaced.
    is_unpublished = starts.seconds > known_s.max(initial=-np.inf)
    is_invalid = is_missing & ~is_unpublished & ~is_skipped if len(known_s) else np.ones_like(is_missing)
    table.raise_if_invalid(is_invalid, column, "is not a number. Fill it in, or remove the row")
    for mask, reason in [(is_skipped, "DST skips its local time"), (is_unpublished, "it follows the last value")]:
        if row_count := int(mask.sum()):
            table.record_dropped_rows(row_count, reason)
            table.add_note(f"{row_count:,} row(s) were left out, each because {reason}")
    schedule = build_schedule(table, time, starts, values, quantity)
    has_unit = format_options.time_unit or table.get_header_unit(time) or table.get_cell_unit(time)
    steps_s = np.diff(schedule.times_s)
    if not (starts.clock.is_dated or has_unit) and len(steps_s) > 1 and steps_s.max() < _MIN_STEP_S:
        problem = f"starts {quantity} that would change within a minute if the times were seconds. Specify h, min or s"
        raise table.make_cell_error(0, time, problem, "time_unit")
    return schedule


def _read_values(
    table: Table,
    column: str,
    quantity: str,
    words: tuple[str, ...],
    default_unit: str | None,
    get_factor: Callable[[str], float],
) -> NDArray[np.float64]:
    """Read `column` in the unit that the file states, or else the user's, or else `default_unit`."""
    if user_unit := table.options.unit:
        with wrap_input_errors(table.path):
            _validate_unit(user_unit, quantity)
    header = _normalize_unit(f"{column} {table.get_header_unit(column)}")
    unit = user_unit or default_unit
    stated_unit = f"{_normalize_unit(table.get_cell_unit(column))} {header}"
    if _PER_ENERGY.search(stated_unit):
        unit = None
    elif _is_per_energy(hints := table.collect_unit_hints()):
        if len({match[1] for match in _PER_ENERGY.finditer(_normalize_unit(hints))}) > 1:
            raise InputError(f"The rows have several units: {hints[:60]}. Convert them to one.", file=table.path)
        unit, stated_unit = hints, _normalize_unit(hints)
    else:
        stated_unit = ""
    values = table.read_numbers(column, partial(_get_cell_factor, get_factor, unit or header), allow_missing=True)
    table.reject_fill_values(values, column)
    known_values = values[~np.isnan(values)]
    if stated_unit and user_unit and not np.isclose(get_factor(stated_unit), get_factor(_normalize_unit(user_unit))):
        raise InputError(f"The file states another unit than {user_unit}. Remove the unit.", file=table.path)
    if unit:
        table.readings[column] = f"numbers, in {unit}"
    elif not stated_unit and len(known_values):
        if not _has_default_unit(table, column, quantity, words, known_values):
            raise InputError(
                f"The unit of column '{column}' is unknown. Set {quantity}_unit or the file's unit, such as "
                f"{_EXAMPLES[quantity]}. Check the following one against the file's source.",
                file=table.path,
                fix={"unit": _suggest_unit(table, quantity, known_values)},
            )
        table.readings[column] = f"numbers, in {_DEFAULT_UNITS[quantity]}{ASSUMED}"
        table.notes.append(
            f"{table.path.name} states no unit, so it was read as {_DEFAULT_UNITS[quantity]}. Set {quantity}_unit."
        )
    return values


def _has_default_unit(
    table: Table, column: str, quantity: str, words: tuple[str, ...], values: NDArray[np.float64]
) -> bool:
    """Return whether both the header and the magnitude of `values` imply a price per kWh, or g/kWh."""
    is_plain, median = bool(_PLAIN_HEADER.fullmatch(units.normalize_name(column))), np.median(abs(values))
    if quantity == "carbon":
        return is_plain and bool(not values.any() or _MEDIAN_CARBON_RANGE[0] <= median <= _MEDIAN_CARBON_RANGE[1])
    if is_plain:
        return bool(median <= _MAX_MEDIAN_PRICE)
    has_denominator = "/" in table.get_header_unit(column) or re.search(r"\bper\b", _normalize_unit(column))
    return _contains_keyword(column, words) and not has_denominator and bool(abs(values).max() <= _MAX_PRICE)


def _suggest_unit(table: Table, quantity: str, values: NDArray[np.float64]) -> str:
    """Return the likeliest unit, for the user to confirm. Only the energy unit of a price matters."""
    median = np.median(abs(values))
    if quantity == "price":
        return "EUR/MWh" if median > _MAX_PRICE else "EUR/kWh"
    if re.search("moer|point_time", " ".join(table.columns).lower()):  # WattTime
        return "lb/MWh"
    return "kg/kWh" if median < _MEDIAN_CARBON_RANGE[0] else "g/kWh"


def _get_cell_factor(get_factor: Callable[[str], float], header: str, cell_unit: str) -> float:
    unit = _normalize_unit(cell_unit)
    if (
        unit
        and not re.fullmatch(r"([^\w\s%]|[a-z]{3}|kr|zł)?(/.*)?", unit)
        and not (_CENTS.match(unit) or _MASS.match(unit))
    ):
        raise ValueError(f"'{cell_unit}' is not a unit of currency or mass. Correct it")
    return get_factor(f"{unit} {_normalize_unit(header)}")


def _get_price_factor(unit: str) -> float:
    return (0.01 if _CENTS.search(unit) else 1.0) / _get_energy_kwh(unit)


def _get_carbon_factor(unit: str) -> float:
    if not (mass := _MASS.search(unit)) and _get_energy_kwh(unit) != 1:
        raise ValueError("its column has no mass unit. Write the unit like (kg/MWh) or (g/kWh)")
    return (_GRAMS[mass[1]] if mass else 1.0) / _get_energy_kwh(unit)


def _contains_keyword(column: str, words: tuple[str, ...]) -> bool:
    return any(word in _normalize_unit(column) for word in words)


def _normalize_unit(text: str) -> str:
    return _LONG_ENERGY_UNIT.sub(r"\1\2\3wh", units.separate_words(text).casefold().replace("₂", "2"))


def _get_energy_kwh(unit: str) -> float:
    return _KWH[match[1]] if (match := _PER_ENERGY.search(unit)) else 1.0
