"""Reads a cap sweep: the power or energy, and the runtime, of each application at each cap."""

import unicodedata
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pydantic import BeforeValidator

from flows.errors import InputError, wrap_input_errors
from flows.formatting import format_count
from flows.ingest.tables import units
from flows.ingest.tables.cells import NumberFormat
from flows.ingest.tables.containers import read_table
from flows.ingest.tables.option_check import check_file_options
from flows.ingest.tables.table import ASSUMED, Table
from forecast.curves import Sweep
from forecast.curves.fitting import check_sweeps
from simcore.frozen import Positive

_NAMES = {
    "cap": ("cap", "power_cap", "power_limit", "powercap", "powerlimit", "limit"),
    "power": ("power", "average_power", "avg_power", "mean_power", "power_draw", "watts"),
    "energy": ("energy", "joules"),
    "runtime": ("runtime", "run_time", "time_per_epoch", "elapsed", "duration", "execution_time", "time", "seconds"),
}
_SI_UNITS = {"cap": "W", "power": "W", "energy": "J", "runtime": "s"}
_APPLICATION = ("benchmark", "workload", "app", "program", "name", "dataset", "network", "batch_size", "optimizer")
_REMARKS = ("note", "notes", "comment", "comments", "remark", "remarks", "status", "date", "timestamp")
_DEVICES = ("device", "gpu", "cpu", "gpu_model", "cpu_model", "hardware", "machine", "platform")
_TOTALS = ("Total", "TOTAL", "Grand Total")
_POWER_RATIO_RANGE = (0.02, 50)  # power / cap; a median outside this range indicates a wrong unit
_WARNING_POWER_RATIO = 2
_MAX_REPEAT_SPREAD = 0.25  # relative runtime spread above which rows may not be repeats


class SweepFormat(NumberFormat):
    """Options that resolve ambiguities in a sweep's header."""

    application_column: Annotated[
        tuple[str, ...], BeforeValidator(lambda names: [names] if isinstance(names, str) else names)
    ] = ()
    cap_column: str | None = None
    power_column: str | None = None
    energy_column: str | None = None
    runtime_column: str | None = None
    power_unit: Literal["mW", "W", "kW"] = "W"  # for caps and powers without a unit
    runtime_unit: Literal["us", "ms", "s", "min", "h"] = "s"
    uncapped_w: Positive | None = None  # the cap assigned to uncapped rows


class Sweeps(NamedTuple):
    """One sweep per application, with the reader's warnings and notes."""

    sweeps: list[Sweep]
    warnings: list[str]
    notes: list[str]


@check_file_options
def read_sweep(path: Path, format_options: SweepFormat | None = None) -> Sweeps:
    """Read a cap sweep, in watts and seconds.

    Raises:
        InputError: The file is invalid. The error's `setting` is a field of `SweepFormat`. Its `problem` names no
            command-line option, so that a caller can nest the setting.
    """
    format_options = format_options or SweepFormat()
    configured_names = [
        format_options.cap_column,
        format_options.power_column,
        format_options.energy_column,
        format_options.runtime_column,
        *format_options.application_column,
    ]
    table = read_table(
        path,
        ["application", *(name for names in _NAMES.values() for name in names), *filter(None, configured_names)],
        format_options,
    )
    cap, runtime = (
        _require_role_column(table, format_options, "cap"),
        _require_role_column(table, format_options, "runtime"),
    )
    format_options, energy_unit = _apply_file_unit(table, format_options)
    by_energy = _should_derive_power(table, format_options)
    consumption = _require_role_column(table, format_options, "energy" if by_energy else "power")
    rows = pd.DataFrame(
        {
            "application": _read_applications(table, format_options, {cap, runtime, consumption}),
            "cap_w": _read_quantity(table, cap, "W", format_options.power_unit, allow_missing=False),
            "runtime_s": _read_quantity(table, runtime, "s", format_options.runtime_unit),
        }
    )
    rows["power_w"] = (
        _read_quantity(table, consumption, "J", energy_unit) / rows["runtime_s"]
        if by_energy
        else _read_quantity(table, consumption, "W", format_options.power_unit)
    )
    rows, warnings = _drop_invalid_rows(table, rows)
    _check_units(table, rows, runtime if by_energy else None)
    rows = _fill_uncapped_rows(table, rows, format_options.uncapped_w)
    warnings += (
        _check_repeats(table, rows)
        + _check_similar_names(table, rows)
        + _check_mixed_devices(table, rows)
        + _check_power_above_cap(table, rows)
    )
    with wrap_input_errors(path):
        sweeps = [
            Sweep(str(name), points["cap_w"], points["power_w"], points["runtime_s"])
            for name, points in rows.groupby("application", sort=False)
        ]
        check_sweeps(sweeps)
    return Sweeps(sweeps, warnings, table.notes)


def _apply_file_unit(table: Table, format_options: SweepFormat) -> tuple[SweepFormat, str]:
    """Return `format_options` and the energy unit, with the `unit` option as the default unit of its quantity."""
    if not (unit := table.options.unit):
        return format_options, "J"
    si_unit = "s" if unit == "min" else units.get_si_unit(unit)
    if si_unit is None:
        raise InputError(
            f"unit='{unit}' is not a unit of time, power or energy. Use one like ms, kW or Wh.", file=table.path
        )
    with wrap_input_errors(table.path):
        units.get_si_factor(unit, si_unit)
    if si_unit == "J":
        return format_options, unit
    return format_options.model_copy(update={"runtime_unit" if si_unit == "s" else "power_unit": unit}), "J"


def _should_derive_power(table: Table, format_options: SweepFormat) -> bool:
    """Return whether to derive power from energy. Configured columns take precedence over inferred ones."""
    has_power_role, has_energy_role = (bool(table.get_role_columns(*_NAMES[role])) for role in ("power", "energy"))
    if has_power_role or has_energy_role:
        return not has_power_role
    if format_options.power_column or format_options.energy_column:
        return not format_options.power_column
    return not table.find_column(*_NAMES["power"]) and bool(table.find_column(*_NAMES["energy"]))


def _require_role_column(table: Table, format_options: SweepFormat, role: str) -> str:
    configured = None if table.get_role_columns(*_NAMES[role]) else getattr(format_options, f"{role}_column")
    column = (
        table.require_column(configured, setting=f"{role}_column") if configured else table.find_column(*_NAMES[role])
    )
    if column is None:
        alternative = ". For energy per run, use energy_column or the role 'energy'" if role == "power" else ""
        raise InputError(
            f"There is no column '{role}' among {table.format_columns()}. Specify it as {role}_column or the role "
            f"'{role}'{alternative}.",
            file=table.path,
            setting=f"{role}_column",
            fix={"columns": _suggest_column(table, role)},
        )
    table.roles[column] = role
    return column


def _suggest_column(table: Table, role: str) -> dict[str, str]:
    """Suggest the unused, varying column in the unit of `role` whose header is most like the cap column's."""
    cap_column = next((column for column, assigned in table.roles.items() if assigned == "cap"), "")
    cap_words = _split_words(cap_column)
    for name in ("power", "energy") if role == "power" else (role,):
        candidates = [
            column
            for column in table.columns
            if column not in table.roles
            and units.get_si_unit(table.get_header_unit(column)) == _SI_UNITS[name]
            and len(set(table.peek_text(column))) > 1
        ]
        if candidates:
            return {name: max(candidates, key=lambda column: len(cap_words & _split_words(column)))}
    return {role: "NAME"}


def _split_words(header: str) -> set[str]:
    return set(units.normalize_name(header).split("_"))


def _read_quantity(
    table: Table, column: str, unit: str, default_unit: str, allow_missing: bool = True
) -> NDArray[np.float64]:
    values = table.read_numbers(column, unit, allow_missing)
    if not table.readings[column].endswith(ASSUMED):
        return values
    table.readings[column] = f"numbers, in {default_unit}" + (ASSUMED if default_unit == unit else "")
    return values * units.get_si_factor(default_unit, unit)


def _read_applications(table: Table, format_options: SweepFormat, used: set[str]) -> NDArray[np.object_]:
    """Return each row's application, joining several columns with slashes. The default is the file name."""
    columns = table.get_role_columns("application") or [
        table.require_column(name) for name in format_options.application_column
    ]
    if not columns and (column := table.find_column("application")):
        columns = [column]
    if not columns:
        known = set(map(table.find_column, _APPLICATION))
        others = [column for column in table.columns if column not in used]
        columns = [column for column in others if column in known] or [
            column for column in others if _is_label(table, column) and units.normalize_name(column) not in _REMARKS
        ]
        source = ", ".join(map(repr, columns)) or "the file's name"
        table.notes.append(f"{table.path.name}: applications are named by {source}; application_column changes that.")
    if not columns:
        return np.full(len(table), table.path.name.split(".")[0], object)
    table.roles.update(dict.fromkeys(columns, "application"))
    names = np.array(["/".join(parts) for parts in zip(*map(table.read_text, columns), strict=True)], object)
    table.raise_if_invalid(np.isin(names, _TOTALS), columns[0], "is a total, not a measurement. Remove the row")
    table.raise_if_invalid(
        names == "/" * (len(columns) - 1), columns[0], "names no application. Fill it in, or remove the row"
    )
    return names


def _is_label(table: Table, column: str) -> bool:
    """Return whether `column` has repeated text. A timestamp or run id would make each row an application."""
    text = table.peek_text(column)
    return not table.is_numeric(column) and bool(text.any()) and len(set(text)) < max(len(text), 2)


def _drop_invalid_rows(table: Table, rows: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
    valid = (rows["power_w"] > 0) & (rows["runtime_s"] > 0)
    if not valid.any():
        raise InputError("No row has a power and a runtime above zero. Check those columns.", file=table.path)
    if valid.all():
        return rows, []
    table.record_dropped_rows((~valid).sum(), "its power, energy or runtime is missing or not above zero")
    return rows[valid], [
        f"{table.path.name}: left out {format_count(int((~valid).sum()), 'row')} whose power, energy or "
        "runtime is missing or not above zero, as after a counter wraps. "
        f"The first is {table.format_row_location(int(valid.argmin()))}."
    ]


def _check_units(table: Table, rows: pd.DataFrame, divisor_column: str | None) -> None:
    """Reject an implausible ratio of power to cap. `divisor_column` is the runtime, if power is derived from it."""
    ratio = (rows["power_w"] / rows["cap_w"])[rows["cap_w"] > 0].median()
    if ratio < _POWER_RATIO_RANGE[0] or ratio > _POWER_RATIO_RANGE[1]:
        fits_milliseconds = (
            divisor_column and table.readings[divisor_column].endswith(ASSUMED) and 0.1 < ratio * 1000 < 2
        )
        raise InputError(
            f"The median power is {ratio:.2g} times the cap, so a unit seems wrong. Put the units in the header, like "
            "'time (ms)', or set runtime_unit or power_unit.",
            file=table.path,
            setting="runtime_unit",
            fix={"unit": "ms"} if fits_milliseconds and not table.options.unit else None,
        )


def _fill_uncapped_rows(table: Table, rows: pd.DataFrame, uncapped_w: float | None) -> pd.DataFrame:
    uncapped, highest_w = rows["cap_w"] <= 0, rows["cap_w"].max()
    if not uncapped.any():
        return rows
    if uncapped_w is not None and uncapped_w < highest_w:
        raise InputError(
            f"uncapped_w={uncapped_w:g} is below the highest cap, {highest_w:g} W. Increase it.",
            file=table.path,
            setting="uncapped_w",
        )
    needed_w = rows["power_w"].where(uncapped, rows["cap_w"]).groupby(rows["application"]).transform("max")
    description = f"{uncapped_w:g} W" if uncapped_w else "10% above their application's highest cap or uncapped power"
    table.notes.append(
        f"{table.path.name}: {format_count(int(uncapped.sum()), 'row')} with no cap stand at {description}; "
        "uncapped_w changes that."
    )
    return rows.assign(cap_w=rows["cap_w"].mask(uncapped, uncapped_w or (1.1 * needed_w).round(6)))


def _check_repeats(table: Table, rows: pd.DataFrame) -> list[str]:
    runs = rows.groupby(["application", "cap_w"])["runtime_s"].agg(["size", "min", "max"]).query("size > 1")
    if len(runs):
        table.notes.append(f"{table.path.name}: {format_count(len(runs), 'point')} with repeats took their median.")
    if not (runs["max"] / runs["min"]).median() > 1 + _MAX_REPEAT_SPREAD:
        return []
    return [
        f"{table.path.name}: runtimes at one cap mostly differ by over {_MAX_REPEAT_SPREAD:.0%}. If those rows are "
        "different "
        "applications or devices, name every column that tells them apart with application_column."
    ]


def _check_mixed_devices(table: Table, rows: pd.DataFrame) -> list[str]:
    """Warn if an application has several device types, which `_check_repeats` misses if their caps differ."""
    for column in filter(None, map(table.find_column, _DEVICES)):
        device_types = pd.Series(table.peek_text(column))[rows.index]
        if not table.is_numeric(column) and (device_types.groupby(rows["application"]).nunique() > 1).any():
            return [
                f"{table.path.name}: rows that differ in '{column}' were fitted as one curve. If they are different "
                "kinds of device, name that column too with application_column."
            ]
    return []


def _check_power_above_cap(table: Table, rows: pd.DataFrame) -> list[str]:
    over = rows["power_w"] > _WARNING_POWER_RATIO * rows["cap_w"]
    if not over.any():
        return []
    return [
        f"{table.path.name}: power is over {_WARNING_POWER_RATIO} times the cap in "
        f"{format_count(int(over.sum()), 'row')}, "
        f"first at {table.format_row_location(int(over.idxmax()))}. Check that it is right, and of the capped device "
        "alone."
    ]


def _check_similar_names(table: Table, rows: pd.DataFrame) -> list[str]:
    first_spellings: dict[str, str] = {}
    for name in rows["application"].unique():
        if (
            other := first_spellings.setdefault(units.normalize_name(unicodedata.normalize("NFKC", name)), name)
        ) != name:
            return [f"{table.path.name}: {other!r} and {name!r} are fitted apart. If they are one, spell them alike."]
    return []
