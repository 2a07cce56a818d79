"""Reads a catalogue: `program,watts`, the mean dynamic watts of one running process of each program.

The optional column `node_watts` has the dynamic watts of all of a program's processes on one node.
"""

import re
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from flows.ingest.tables.cells import NumberFormat
from flows.ingest.tables.containers import read_table
from flows.ingest.tables.option_check import check_file_options, reject_unit
from flows.ingest.tables.table import Table
from flows.input_file import convert_to_path

PROGRAM_NAMES = ("program", "application", "app", "command", "comm", "exe", "jobname", "job_name", "name")
WATT_NAMES = ("watts", "power", "mean_power")
_FORMULA_ESCAPE = re.compile(r"^'(?=[=+\-@])")


def read_catalogue(path: Path | str, format_options: NumberFormat | None = None) -> tuple[dict[str, float], list[str]]:
    """Return the dynamic watts of one process by program, and notes on the file."""
    return _read_watts(convert_to_path(path), WATT_NAMES, format_options)


def read_node_catalogue(
    path: Path | str, format_options: NumberFormat | None = None
) -> tuple[dict[str, float], list[str]]:
    """Return the dynamic watts of one node by program, and notes on the file. `watts` replaces a missing column."""
    return _read_watts(convert_to_path(path), ("node_watts", *WATT_NAMES), format_options)


@check_file_options
def _read_watts(
    path: Path, watt_names: tuple[str, ...], format_options: NumberFormat | None
) -> tuple[dict[str, float], list[str]]:
    reject_unit(path)
    table = read_table(path, PROGRAM_NAMES + watt_names, format_options)
    program_column, watt_column = table.require_column(*PROGRAM_NAMES), table.require_column(*watt_names)
    programs, watts = read_names(table, program_column), table.read_numbers(watt_column, "W")
    table.raise_if_invalid(programs == "", program_column, "names no program. Fill it in, or remove the row")
    table.raise_if_invalid(watts < 0, watt_column, "is below zero. Correct it")
    if re.fullmatch("totals?|sum", programs[-1], re.IGNORECASE) and np.isclose(watts[-1], watts[:-1].sum(), 1e-3):
        raise table.make_cell_error(len(table) - 1, program_column, "is the sum of the rows above. Remove the row")
    first_w = pd.Series(watts).groupby(programs).transform("first").to_numpy()
    table.raise_if_invalid(watts != first_w, program_column, "is duplicated with different watts. Keep one row")
    table.record_duplicate_rows(len(programs) - len(set(programs)))
    return dict(zip(programs, watts.tolist(), strict=True)), table.notes


def read_names(table: Table, column: str) -> NDArray[np.object_]:
    """Read names, removing the apostrophe with which Joulery escapes a name like -bash against formula injection."""
    codes, names = pd.factorize(table.read_text(column))
    return np.array([_FORMULA_ESCAPE.sub("", name) for name in names], object)[codes]
