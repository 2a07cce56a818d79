"""Validates a served flow run's parameters. They may name only the site's own files, because a file can be code."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from flows.errors import InputError
from flows.ingest.prometheus.query import Query
from flows.plugins import PluginSource, is_plugin
from flows.run_config import MAX_SEED
from flows.sources import iter_nested_values
from flows.training import ModelSettings
from simcore.frozen import Frozen

_MAX_VALUE_LENGTH = 200
_HINT = "To run with others, call the flow from Python."


class SeedParameters(Frozen):
    """The parameter that every served flow has."""

    model_config = ConfigDict(allow_inf_nan=False)

    seed: int = Field(default=0, ge=0, le=MAX_SEED, description="The seed of every random choice.")


class ScheduledParameters(SeedParameters):
    """The parameters of the scheduled flow."""

    cache: bool = Field(default=True, description="Take the steps whose inputs have not changed from the cache.")


class WhatIfParameters(ScheduledParameters):
    """The parameters of a what-if run."""

    cap_w: float | None = Field(
        default=None,
        ge=0,
        description="A constant cap at the meter, in W. It replaces the site's cap file and cap_w. Empty keeps them.",
    )
    overrides: dict[str, Any] | None = Field(
        default=None,
        description='Values that replace those in the site file, as JSON: {"services.scale": 2, "power.margin": 0.1}. '
        'Durations are in seconds, or text such as "5min". Paths are relative to the site file, and must be among '
        "those that it names.",
    )

    def merge_overrides(self) -> dict[str, Any]:
        """Return `overrides` by dotted key, with `cap_w`. A section's table stands for each of its keys."""
        merged: dict[str, Any] = {}
        for key, value in (self.overrides or {}).items():
            is_section = "." not in key and isinstance(value, dict)
            merged |= {f"{key}.{name}": item for name, item in value.items()} if is_section else {key: value}
        if self.cap_w is None:
            return merged
        if "power.cap_w" in merged:
            raise InputError("cap_w and the override power.cap_w are both set. Keep one.")
        return {"power.cap": None, "power.cap_w": self.cap_w} | merged


class SectionParameters(SeedParameters):
    """The parameters of a section's flow."""

    settings: dict[str, Any]


@contextmanager
def quote_parameters(values: Mapping[str, Any]) -> Iterator[None]:
    """Prefix an `InputError` with `values`, because the message for an unknown key does not have its value."""
    try:
        yield
    except InputError as error:
        texts = [
            f"{key} = {json.dumps(value, ensure_ascii=False)[:_MAX_VALUE_LENGTH]}" for key, value in values.items()
        ]
        error.config_location = f"With {', '.join(texts)}" if texts else ""
        raise


def remove_fixed_parameters(parameters: Mapping[str, Any], site: Path, out: Path | None) -> dict[str, Any]:
    """Return `parameters` without `site`, `out` and `policies`, or raise `InputError` if one has another value."""
    fixed_paths = {"site": site, "out": out, "policies": None}
    for key, path in fixed_paths.items():
        value = parameters.get(key)
        if value and not (path and isinstance(value, str) and _resolve_path(value) == _resolve_path(path)):
            raise InputError(f"A served flow keeps its {key}{f', {path}' if path else ''}. {_HINT}")
    return {key: value for key, value in parameters.items() if key not in fixed_paths}


class AllowedSources:
    """The files, queries, policies and pretrained models that a site file names."""

    def __init__(self, site_path: Path, settings: Iterable[BaseModel | None], result_paths: Iterable[Path]) -> None:
        """`result_paths` are files of the published run that `settings` may name too."""
        self._site_path = site_path
        self._sources = [*_list_sources(list(settings)), *map(_resolve_path, result_paths)]

    def anchor_paths(self, value: Any) -> Any:
        """Make each string in `value` absolute that names an allowed file only from the working directory."""
        match value:
            case dict():
                return {key: self.anchor_paths(item) for key, item in value.items()}
            case list():
                return [*map(self.anchor_paths, value)]
            case str() if (path := _resolve_path(value)) in self._sources and path.is_file():
                return value if _resolve_path(value, self._site_path.parent) in self._sources else str(path)
        return value

    def check_settings(self, settings: Iterable[BaseModel | None]) -> None:
        """Raise `InputError`, which lists the allowed paths, if `settings` name any other source."""
        for source in _list_sources(list(settings)):
            if source not in self._sources:
                paths = sorted({str(path) for path in self._sources if isinstance(path, Path)})
                raise InputError(
                    f"A served flow reads only the files, queries and models that {self._site_path} names, and not "
                    f"{_format_source(source)}. The allowed paths are: {', '.join(paths) or 'none'}. {_HINT}"
                )


def _list_sources(settings: object) -> list[object]:
    sources: list[object] = []
    for value in iter_nested_values(settings):
        match value:
            case Path():
                sources.append(_resolve_path(value))
            case PluginSource():
                sources.append(f"{_resolve_path(value.file)}:{value.function}")
            case Query():
                sources.append(value)
            case ModelSettings(pretrained=str(name)):
                sources.append(name)
            case _ if is_plugin(value):
                sources.append(value)
    return sources


def _format_source(source: object) -> str:
    return f"the query {source.query!r}" if isinstance(source, Query) else str(source)


def _resolve_path(path: Path | str, base_directory: Path = Path()) -> Path:
    try:
        return Path(os.path.realpath(base_directory / Path(path).expanduser()))
    except ValueError, RuntimeError:  # a null character, or the home directory of an unknown user
        return Path(path)
