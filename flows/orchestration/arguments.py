"""Validates the arguments of a call of a flow, before Prefect or a server sees them."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, get_args, get_type_hints

from pydantic import BaseModel, ConfigDict, create_model

from flows.errors import InputError
from flows.python_values import convert_values
from flows.settings import parse_settings

_SETTINGS_PARAMETERS = ("settings", "overrides", "vary")  # their keys name a frame without the parameter


def bind_arguments(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments of a call of `function` by name, converted by `convert_values`.

    Raises:
        InputError: If there are too many positional arguments, or a parameter gets two values.
    """
    try:
        arguments = inspect.signature(function).bind_partial(*args).arguments
    except TypeError as error:
        raise InputError(f"{function.__name__} got {error}.") from None
    if repeated_names := arguments.keys() & kwargs.keys():
        raise InputError(f"{function.__name__} got two values for '{min(repeated_names)}'. Remove one.")
    return {
        name: convert_values(value, "" if name in _SETTINGS_PARAMETERS else name)
        for name, value in {**arguments, **kwargs}.items()
    }


def validate_arguments(function: Callable[..., Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return a validated value for every parameter of `function`, or raise `InputError`."""
    return dict(parse_settings(_build_parameters_type(function), arguments, function.__name__))


def narrow_form_fields(properties: dict[str, Any]) -> None:
    """Remove from a flow's JSON schema the members that `_narrow_union` removes, so that a form offers no choice."""
    for field in properties.values():
        first, *others = field.get("anyOf", [{}])
        if "$ref" in first or first.get("format") == "path":
            del field["anyOf"]
            field |= {"anyOf": [first, {"type": "null"}]} if {"type": "null"} in others else first


@cache
def _build_parameters_type(function: Callable[..., Any]) -> type[BaseModel]:
    hints = get_type_hints(function, include_extras=True)
    fields: dict[str, Any] = {
        name: (_narrow_union(hints[name]), ... if parameter.default is parameter.empty else parameter.default)
        for name, parameter in inspect.signature(function).parameters.items()
    }
    config = ConfigDict(extra="forbid", arbitrary_types_allowed=True)
    return create_model(function.__name__, __config__=config, **fields)


def _narrow_union(hint: Any) -> Any:
    """Reduce `Path | str` to the path, and `Settings | Mapping` to the settings, each of which validates the other."""
    members = get_args(hint)
    if members and isinstance(members[0], type) and issubclass(members[0], Path | BaseModel):
        return members[0] | None if type(None) in members else members[0]
    return hint
