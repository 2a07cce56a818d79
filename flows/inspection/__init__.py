"""Reports how Joulery parses a file, by reading it with the reader that a run would use."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flows.errors import InputError, format_option, suggest_name
from flows.ingest.tables.option_check import check_file_options
from flows.ingest.tables.table import Table, collect_tables
from flows.input_file import FileOptions, attach_options, convert_to_path
from flows.inspection.detection import detect_format
from flows.inspection.formats import INSPECTORS
from flows.inspection.result import Column, Inspection
from flows.python_values import convert_values
from flows.settings import parse_settings

if TYPE_CHECKING:
    import pandas as pd

__all__ = ["Column", "Inspection", "inspect_file"]


def inspect_file(path: Path | str | pd.DataFrame | pd.Series, format: str | None = None, **options: Any) -> Inspection:
    """Read a file, and describe its format, columns, time range and dropped rows.

    Args:
        path: The file, or a DataFrame or a Series.
        format: The name of its format, such as "demand" or "meter". Detected by default.
        options: The keys that configure its reader in a site file or a command, such as `time_zone`, and
            the file's own `columns`, `where` and `unit`.

    Raises:
        InputError: If the file is invalid, the format is unknown, or an option does not apply to it.
    """
    path, options = convert_to_path(convert_values(path, "table")), convert_values(options)
    file_keys: dict[str, Any] = {key: options.pop(key) for key in ("columns", "where", "unit") if key in options}
    path = attach_options(path, parse_settings(FileOptions, file_keys)) if file_keys else path
    options = {key: value for key, value in options.items() if value not in (None, [], ())}
    if format is not None and format not in INSPECTORS:
        raise InputError(
            f"unknown format '{format}'. {suggest_name(format, INSPECTORS)}", setting=format_option("format")
        )
    format_name = format or detect_format(path, options)
    try:
        with collect_tables() as tables:
            inspection = check_file_options(INSPECTORS[format_name])(path, options)
    except InputError as error:
        if format is None:
            error.problem += f" The format was detected as '{format_name}'; {format_option('format')} overrides that."
        raise
    inspection = replace(inspection, path=str(path), format=format_name, guessed=format is None)
    return _add_table_details(inspection, tables[0]) if tables else inspection


def _add_table_details(inspection: Inspection, table: Table) -> Inspection:
    columns = [
        Column(name, table.roles.get(name, name), table.readings[name]) if name in table.readings else Column(name)
        for name in table.columns
    ]
    return replace(
        inspection,
        layout=inspection.layout or table.container,
        rows=inspection.rows or len(table),
        columns=columns,
        left_out=inspection.left_out or dict(table.dropped_rows),
        notes=list(dict.fromkeys([*table.notes, *inspection.notes])),
    )
