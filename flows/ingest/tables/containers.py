"""Opens delimited text, JSON lines, Parquet, a data frame or a web server's access log as a `Table`."""

from collections.abc import Collection
from pathlib import Path

from flows.errors import InputError
from flows.ingest.files import get_format_suffix, read_prefix
from flows.ingest.tables import units
from flows.ingest.tables.access_log import is_access_log, read_access_log
from flows.ingest.tables.cells import NumberFormat
from flows.ingest.tables.delimited import HEAD_ROWS, DelimitedFile
from flows.ingest.tables.records import read_json_lines, read_parquet
from flows.ingest.tables.table import Table, wrap_parser_errors
from flows.input_file import InputFrame, get_file_options

ACCESS_LOG = "a web server's log"
_SEPARATOR_NAMES = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars", " ": "spaces"}


def read_table(path: Path, expected_names: Collection[str] = (), format_options: NumberFormat | None = None) -> Table:
    """Open a tabular file in any supported container format.

    Args:
        path: The file, optionally gzipped.
        expected_names: Column names that distinguish the header from title rows. Without a header, the columns are
            named "1", "2" and so on.
        format_options: The number options, if the caller's settings include decimal_mark.

    Raises:
        InputError: The file is unreadable, is not a table, has no rows, or exceeds a limit.
    """
    with wrap_parser_errors(path):
        options = get_file_options(path)
        names = [*expected_names, *options.columns.values(), *options.where]
        table = _open_table(path, set(map(units.normalize_name, names)))
    if not len(table.head):
        table.head = table.data[:HEAD_ROWS]
    if not len(table.head):
        raise InputError("The table has no rows. Export it again.", file=path)
    table.format_options = format_options
    table.select_rows()
    return table


def _open_table(path: Path, expected_names: Collection[str]) -> Table:
    suffix, prefix = get_format_suffix(path), read_prefix(path, 1024)
    if suffix in (".xlsx", ".xls", ".ods"):
        raise InputError(f"Spreadsheets ({suffix}) are not supported. Save the sheet as CSV.", file=path)
    if suffix == ".json" and b'"resultType"' in prefix:
        raise InputError(
            "The file is a saved reply of Prometheus, which does not specify what its values measure. Give the query "
            "instead, or export a table of times and values.",
            file=path,
        )
    if suffix == ".json":
        raise InputError(
            "A JSON document is not a table. Export it as CSV, or as .jsonl with one record per line.", file=path
        )
    if isinstance(path, InputFrame):
        return Table(path, read_parquet(path), lambda row: f"row {row + 1} (iloc[{row}])", container="data frame")
    if suffix in (".parquet", ".pq"):
        return Table(path, read_parquet(path), container="Parquet")
    if suffix in (".jsonl", ".ndjson"):
        return Table(path, read_json_lines(path), lambda row: f"record {row + 1}", container="JSON lines")
    if is_access_log(path):
        return Table(path, *read_access_log(path), container=ACCESS_LOG)
    source = DelimitedFile(path, expected_names)
    container = f"text separated by {_SEPARATOR_NAMES[source.layout.separator]}" if len(source.names) > 1 else "text"
    return Table(path, source, source.format_row_location, source.layout.separator, source.units, container)
