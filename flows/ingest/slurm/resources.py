"""Reads the optional cores, GPUs and CPU utilization of a job table. An invalid cell is NaN, never an error."""

from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flows.errors import InputError
from flows.ingest.slurm.columns import Columns, read_arrow_text
from flows.ingest.slurm.quantities import read_durations_s
from flows.ingest.tables.table import Table
from simcore.arrays import Floats

_NUMBER = r"(?P<value>\d{1,12}(?:\.\d*)?(?:e-\d+)?)"
_COUNT = rf"{_NUMBER}(?P<suffix>K?)"
_GPUS = rf"(?:^|,)(?:gres[/:])?gpu(?::[^=,]+)?[=:]{_COUNT}(?:[,(]|$)"  # the untyped total precedes the typed entries
_MAX_UTILIZATION_FRACTION = 1.5  # a column with over 5% of its values above this is in percent


def read_resources(table: Table, columns: Columns, runtime_s: Floats) -> dict[str, Any]:
    """Return cores, gpus, utilization and are_cores_allocated, which is false where the cores are only requested."""
    cores, gpus = (_read_number_column(table, columns[role], rf"^{_COUNT}$") for role in ("cores", "gpus"))
    gpus = np.fmax(gpus, _extract_numbers(table, columns["gpus"], _GPUS))
    are_cores_allocated = (cores > 0) & ("req" not in str(columns["cores"]).lower())
    for name in ("AllocTRES", "ReqTRES"):
        if column := table.find_column(name):
            tres_cores = _extract_numbers(table, column, rf"(?:^|,)cpu={_COUNT}(?:,|$)")
            is_used = (tres_cores > 0) & ~(are_cores_allocated if name == "AllocTRES" else cores > 0)
            cores = np.where(is_used, tres_cores, cores)
            are_cores_allocated |= is_used & (name == "AllocTRES")
            is_complete = (tres_cores > 0) & ~pc.ends_with(read_arrow_text(table, column), "+").to_numpy()
            tres_gpus = np.fmax(_extract_numbers(table, column, _GPUS), np.where(is_complete, 0, np.nan))
            gpus = np.where(np.isnan(gpus), tres_gpus, gpus)
    cores = np.where(cores > 0, cores.round(), np.nan)
    utilization = _read_number_column(table, columns["utilization"], rf"^{_NUMBER}(?P<suffix>) ?%?$")
    if (utilization > _MAX_UTILIZATION_FRACTION).sum() > 0.05 * (utilization > 0).sum():
        utilization = utilization / 100
    if columns["cpu_time"]:
        core_s = cores * np.where(runtime_s > 0, runtime_s, np.nan)
        utilization = np.where(
            np.isnan(utilization), _read_cpu_time_s(table, columns["cpu_time"]) / core_s, utilization
        )
    return {
        "cores": cores,
        "gpus": gpus,
        "utilization": utilization.clip(0, 1),
        "are_cores_allocated": are_cores_allocated,
    }


def _read_cpu_time_s(table: Table, column: str) -> Floats:
    """Read CPU seconds. `sacct -X` prints 0 for every job, which is NaN."""
    try:
        cpu_s = read_durations_s(table, column)
    except InputError:
        table.notes.append(f"{table.path.name}: the column '{column}' has an invalid duration, and was not used.")
        return np.full(len(table), np.nan)
    return np.where(cpu_s > 0, cpu_s, np.nan)


def _read_number_column(table: Table, column: str | None, pattern: str) -> Floats:
    """Like `_extract_numbers`, but also read a spreadsheet's decimal commas, thousands separators and exponents."""
    values = _extract_numbers(table, column, pattern)
    if column is not None and np.isnan(values).any():
        with suppress(InputError):
            numbers = table.read_numbers(column, allow_missing=True)
            values = np.where(numbers >= 0, numbers, values)
    return values


def _extract_numbers(table: Table, column: str | None, pattern: str) -> Floats:
    """Return the group `value` of `pattern` in each cell, times 1024 if the group `suffix` is K."""
    if column is None:
        return np.full(len(table), np.nan)
    parts = pc.extract_regex(read_arrow_text(table, column), pattern)
    values = pc.cast(pc.struct_field(parts, "value"), pa.float64()).fill_null(np.nan).to_numpy()
    return np.where(pc.equal(pc.struct_field(parts, "suffix"), "K").fill_null(False).to_numpy(), 1024 * values, values)
