"""Rejects per-file settings that the file's reader did not use, which would otherwise be ignored silently."""

from collections.abc import Callable
from functools import wraps
from pathlib import Path

from flows.errors import InputError, suggest_name
from flows.ingest.tables.table import Table, collect_tables
from flows.input_file import get_file_options


def check_file_options[**Parameters, Result](reader: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Decorate a reader to check the options of each table that it opens, and of its first argument if a path."""

    @wraps(reader)
    def read_and_check(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        with collect_tables() as tables:
            result = reader(*args, **kwargs)
        paths = [*(path for path in args[:1] if isinstance(path, Path)), *(table.path for table in tables)]
        for path in dict.fromkeys(paths):
            _reject_unused_options(path, [table for table in tables if table.path == path])
        return result

    return read_and_check


def reject_unit(path: Path) -> None:
    """Raise `InputError` if `path` has the option `unit`. For a format that has no value to apply it to."""
    if get_file_options(path).unit:
        raise InputError("'unit' does not apply to this format. Remove it.", file=path)


def _reject_unused_options(path: Path, tables: list[Table]) -> None:
    options = get_file_options(path)
    if not tables and (keys := options.model_dump(exclude_defaults=True, exclude={"unit"})):
        raise InputError(f"The file is not a table, so '{next(iter(keys))}' does not apply. Remove it.", file=path)
    if options.where and not any(table.is_filtered for table in tables):
        raise InputError("'where' does not apply to this format. Remove it, and filter the export.", file=path)
    for role in options.columns:
        if not any(role in table.used_roles for table in tables):
            known_roles = dict.fromkeys(name for table in tables for name in table.requested_roles)
            hint = suggest_name(role, known_roles) if known_roles else "Remove it."
            raise InputError(f"The reader of this file has no role '{role}'. {hint}", file=path)
