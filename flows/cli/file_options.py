"""The options --column, --where and --unit, which every command that reads a table has."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from flows.errors import InputError

_PREFIX_HELP = "Repeatable. For another file than the first, start with its option's name and a dot."
Columns = Annotated[list[str] | None, Option(help=f"The column for a role. {_PREFIX_HELP}", metavar="ROLE=NAME")]
Where = Annotated[list[str] | None, Option(help=f"Read only these rows. {_PREFIX_HELP}", metavar="COLUMN=VALUE")]
Unit = Annotated[list[str] | None, Option("--unit", help=f"The unit of the values. {_PREFIX_HELP}", metavar="UNIT")]
_FIELDS = {"column": "columns", "where": "where", "unit": "unit"}


@contextmanager
def apply_file_options(options: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield a command's `options` with --column, --where and --unit attached to the files that they are for.

    The advice of an `InputError` in the block gets the prefix that addresses its file.
    """
    from flows.input_file import FileOptions, attach_options  # imports Pydantic, which --help does without

    settings = {key: value for key, value in options.items() if key not in _FIELDS}
    files = {key: paths for key, value in settings.items() if key != "out" and (paths := _list_paths(value))}
    first_key, fields = next(iter(files)), {key: dict[str, Any]() for key in files}
    for option, field in _FIELDS.items():
        for text in options.get(option) or ():
            prefix, dot, rest = text.partition(".")
            key, text = (prefix, rest) if dot and prefix in files else (first_key, text)
            name, equals, value = text.partition("=")
            if field == "unit":
                fields[key][field] = text
            elif not (name and equals) or name in fields[key].setdefault(field, {}):
                raise InputError(f"'{text}' must be NAME=VALUE, with each name once.", setting=f"--{option}")
            else:
                fields[key][field][name] = value
    for key, paths in files.items():
        paths = [attach_options(path, FileOptions(**fields[key])) for path in paths]
        settings[key] = paths[0] if isinstance(settings[key], Path) else paths
    try:
        yield settings
    except InputError as error:
        key = next((key for key, paths in files.items() if str(error.file) in map(str, paths)), first_key)
        error.option_prefix = "" if key == first_key else f"{key}."
        raise


def _list_paths(value: object) -> list[Path]:
    values = value if isinstance(value, Sequence) and not isinstance(value, str) else [value]
    return [item for item in values if isinstance(item, Path)]
