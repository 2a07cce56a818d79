"""The types of settings, and the messages for invalid ones. Site files, commands and flows share them."""

import re
import reprlib
import tomllib
from collections.abc import Collection, Mapping, Sequence
from datetime import timedelta
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    BaseModel,
    BeforeValidator,
    Field,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WithJsonSchema,
    WrapSerializer,
    WrapValidator,
)

from flows.errors import InputError, format_option, suggest_name
from flows.input_file import FileOptions, InputFrame, attach_options, get_file_options
from flows.python_values import convert_values

_SECONDS_BY_UNIT = {"ms": 1e-3, "s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60, "h": 3600, "hr": 3600}
_SECONDS_BY_UNIT |= {"hour": 3600, "d": 86400, "day": 86400, "w": 604800, "week": 604800, "": 1}
# A misspelt key also makes the right one missing, and a union reports a type error for each member that does not apply.
_ERROR_RANKS = {"extra_forbidden": 0, "value_error": 1}
_UNION_MEMBER = re.compile(r"\[|^constrained-")  # Pydantic adds the member's type to the location of an error
_VALUE_FORMAT = reprlib.Repr(maxlist=10, maxtuple=10, maxdict=10, maxstring=200, maxother=200)
_DURATION_PART = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]*)\s*")


def parse_duration(duration: object) -> object:
    """Convert "90s", "1min" or "1h30m" to seconds. A bare number is in seconds, and other types pass through."""
    if isinstance(duration, timedelta):
        return duration.total_seconds()
    if not isinstance(duration, str):
        return duration
    parts = [
        (number, unit if unit in _SECONDS_BY_UNIT else unit.removesuffix("s"))
        for number, unit in _DURATION_PART.findall(duration.lower())
    ]
    units = [unit for _, unit in parts]
    if (
        not parts
        or _DURATION_PART.sub("", duration.lower())
        or not _SECONDS_BY_UNIT.keys() >= set(units)
        or ("" in units and len(parts) > 1)
    ):
        raise ValueError(f'{duration!r} is not a duration; write it like "30s", "5min" or "4h"')
    return sum(float(number) * _SECONDS_BY_UNIT[unit] for number, unit in parts)


def _parse_signed_duration(duration: object) -> object:
    if isinstance(duration, str) and duration.startswith("-"):
        return -float(str(parse_duration(duration[1:])))
    return parse_duration(duration)


SignedDuration = Annotated[float, BeforeValidator(_parse_signed_duration), Field(ge=-1e10, le=1e10)]


def parse_pairs(value: object) -> object:
    """Convert "key=value,key=value", the form of a table on the command line, to a dictionary."""
    if not isinstance(value, str):
        return value
    if not all("=" in pair for pair in value.split(",")):
        raise ValueError(f"{value!r} is not a list of settings; write it like key=value,key=value")
    return {key.strip(): text.strip() for key, _, text in (pair.partition("=") for pair in value.split(","))}


def ensure_list(value: object) -> object:
    """Wrap a single value in a list."""
    return value if isinstance(value, list | tuple) else [value]


def select_policies(
    names: Sequence[str], known: Collection[str], always: Sequence[str], hint: str = ""
) -> tuple[str, ...]:
    """Return the policies in `names` or `always`, in the order of `known`. Raise `ValueError` for an unknown name."""
    for name in names:
        if name not in known:
            raise ValueError(f"there is no policy '{name}'. {suggest_name(name, known)}{hint}")
    return tuple(name for name in known if name in (*names, *always))


class _FileTable(FileOptions):
    path: Annotated[Path, WrapValidator(lambda value, parse: value if isinstance(value, Path) else parse(value))]


def _parse_file(value: object, parse_path: ValidatorFunctionWrapHandler, info: ValidationInfo) -> Path:
    """A file is a path or a data frame, or a table of `path` and the keys of `FileOptions`."""
    value = convert_values(value, info.field_name or "table")
    if isinstance(value, Mapping):
        keys = dict(parse_settings(_FileTable, value, "in the file's table"))
        value = attach_options(keys.pop("path"), FileOptions(**keys))
    if isinstance(value, InputFrame):
        return value
    path = value if isinstance(value, Path) else parse_path(value)
    base_directory = (info.context or {}).get("base_directory", Path())
    return attach_options(base_directory / Path(path).expanduser(), get_file_options(path))


def _serialize_file(path: Path) -> str | dict[str, Any]:
    options = get_file_options(path).model_dump(exclude_defaults=True)
    return {"path": str(path), **options} if options else str(path)


Duration = Annotated[float, BeforeValidator(parse_duration), Field(ge=0, le=1e10, allow_inf_nan=False)]
PositiveDuration = Annotated[float, BeforeValidator(parse_duration), Field(gt=0, le=1e10, allow_inf_nan=False)]
# In a site file, a path is relative to that file.
InputPath = Annotated[
    Path,
    WrapValidator(_parse_file),
    WithJsonSchema({"anyOf": [{"type": "string", "format": "path"}, {"type": "object"}]}),
    WrapSerializer(lambda value, default: _serialize_file(value) if isinstance(value, Path) else default(value)),
]


def profile(name: str) -> dict[str, Any]:
    """Read the packaged hardware profile `name`, such as "edge-torus", as a dictionary."""
    return tomllib.loads((files("joulery_data") / "profiles" / f"{name}.toml").read_text("utf-8"))


def parse_settings[Model: BaseModel](
    model: type[Model],
    values: Mapping[str, Any],
    location: str = "",
    base_directory: Path = Path(),
    error: type[InputError] = InputError,
) -> Model:
    """Validate `values` against `model`.

    Args:
        model: The type of the settings.
        values: Keys from a site file, a command's options, or Python values, which `convert_values` converts.
        location: The file and table of the keys. If it is empty, a command's messages name them as options.
        base_directory: The directory that relative paths start from.
        error: The type of the error to raise for an invalid key.
    """
    try:
        return model.model_validate(convert_values(values), context={"base_directory": base_directory})
    except ValidationError as validation_error:
        first = min(validation_error.errors(), key=lambda detail: _ERROR_RANKS.get(detail["type"], 2))
        raise error(_format_problem(model, first, bool(location)), location=location) from None


def _format_problem(model: type[BaseModel], error: Mapping[str, Any], is_in_file: bool) -> str:
    parts = [part for part in error["loc"] if not _UNION_MEMBER.search(str(part))]
    key = ".".join(str(part + 1 if isinstance(part, int) else part) for part in parts)
    if key and not is_in_file:
        key = format_option(key)
    if error["type"] == "extra_forbidden":
        return f"unknown key '{key}'. {suggest_name(str(error['loc'][-1]), _list_keys(model, error['loc'][:-1]))}"
    if error["type"] == "missing":
        return f"'{key}' is missing. Add it."
    if error["type"] == "value_error":
        return f"{key}: {error['ctx']['error']}" if key else str(error["ctx"]["error"])
    problem = "It should be the path of a file" if error["type"] == "path_type" else error["msg"]
    return f"{key} is {_VALUE_FORMAT.repr(error['input'])}. {problem.replace('Input should', 'It should')}."


def _list_keys(model: type[BaseModel], location: tuple[str | int, ...]) -> list[str]:
    """The keys of the nested table at a location."""
    for part in location:
        if part in model.model_fields:
            model = _find_model(model.model_fields[str(part)].annotation) or model
    return list(model.model_fields)


def _find_model(hint: Any) -> type[BaseModel] | None:
    if isinstance(hint, type) and issubclass(hint, BaseModel):
        return hint
    return next(filter(None, map(_find_model, getattr(hint, "__args__", ()))), None)
