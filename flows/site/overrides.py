"""Sets dotted keys in a site file's tables, for `joulery plan --set` and `joulery sweep --vary`."""

import re
import tomllib
from collections.abc import Collection, Mapping, Sequence
from itertools import combinations
from typing import Any

from flows.errors import InputError

SET_OPTION = "--set"
_EXAMPLE = "services.scale=2"


def parse_overrides(options: Sequence[str]) -> dict[str, Any]:
    """Parse each KEY=VALUE of --set.

    Raises:
        InputError: If a value is missing, or a key is repeated.
    """
    overrides: dict[str, Any] = {}
    for option in options:
        key, _, text = (part.strip() for part in option.partition("="))
        if not text:
            raise InputError(f"{SET_OPTION} {key}: the value is missing. Write it like {SET_OPTION} {_EXAMPLE}.")
        if key in overrides:
            raise InputError(f"{SET_OPTION} {key}: the key is given twice. Remove one.")
        overrides[key] = parse_value(text)
    return overrides


def parse_value(text: str) -> Any:
    """Parse `text` as a TOML value. Text that is not valid TOML is returned as it is."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError, RecursionError:
        return text


def check_keys(keys: Collection[str], option: str) -> None:
    """Raise `InputError`, which names `option`, unless each key has a section and none is nested in another."""
    for key in keys:
        if not re.fullmatch(r"[^.]+(\.[^.]+)+", key):
            raise InputError(f"{option} {key}: name a section and its key. Write it like {option} {_EXAMPLE}.")
    for outer, inner in combinations(sorted(keys), 2):
        if inner.startswith(f"{outer}."):
            raise InputError(f"{option} {inner}: it lies within {outer}, which is given too. Remove one of them.")


def apply_overrides(tables: Mapping[str, Any], overrides: Mapping[str, Any], option: str) -> dict[str, Any]:
    """Return a copy of `tables` with `overrides` set. Missing tables are created.

    Args:
        tables: The content of a site file.
        overrides: The value of each dotted key. An entry of a list is addressed by its name, or its number from 1.
        option: The command-line option that error messages name.

    Raises:
        InputError: If a key is malformed, or passes through a scalar or a list entry that does not exist.
    """
    check_keys(overrides, option)
    edited = _copy_containers(dict(tables))
    for key, value in overrides.items():
        *outer, last = key.split(".")
        container: Any = edited
        for part in outer:
            index = _resolve_index(container, part, f"{option} {key}")
            container = container.setdefault(index, {}) if isinstance(container, dict) else container[index]
        container[_resolve_index(container, last, f"{option} {key}")] = _copy_containers(value)
    return edited


def _copy_containers(value: Any) -> Any:
    """Unlike `deepcopy`, keep the other values, which may be large frames or a user's callables."""
    if isinstance(value, dict):
        return {key: _copy_containers(item) for key, item in value.items()}
    return [*map(_copy_containers, value)] if isinstance(value, list) else value


def _resolve_index(container: object, part: str, location: str) -> str | int:
    if isinstance(container, dict):
        return part
    if not isinstance(container, list):
        raise InputError(f"{location}: the key before '{part}' holds one value, not a table. Use that key itself.")
    indices = {str(index + 1): index for index in range(len(container))}
    indices |= {
        str(item["name"]): index for index, item in enumerate(container) if isinstance(item, dict) and "name" in item
    }
    if part not in indices:
        raise InputError(f"{location}: the list has no entry '{part}'. Use one of: {', '.join(indices)}.")
    return indices[part]
