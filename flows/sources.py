"""Fetches each query in a section's settings into a file, so that readers, the cache and runs deal only with files."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel

from flows.covariates import CovariateSettings
from flows.errors import InputError, SettingError, wrap_input_errors
from flows.ingest.files import MAX_BYTES, open_binary
from flows.ingest.prometheus.query import Query
from flows.ingest.toml import read_toml
from flows.input_file import InputFrame
from flows.outputs.csv_encoding import serialize_csv
from flows.outputs.run_directory import hash_file
from flows.settings import parse_settings

# The keys that may hold a query, each with the keys that apply only if it holds a file.
_FILE_ONLY_KEYS: dict[str, tuple[str, ...]] = {
    "demand": ("rows", "time_column", "value_column", "series_column"),
    "meter": ("meter_column",),
    "load": (),
    "solar": (),
}
_COVARIATE_KEYS = ("known", "observed")  # lists of files and queries

type _KeyPath = tuple[str, ...]


class QueryResult(NamedTuple):
    """The file that holds a query's series."""

    path: Path
    notes: list[str]
    warnings: list[str]


type QueryResults = dict[tuple[Query, _KeyPath], QueryResult]


@dataclass
class FetchedSettings:
    """Settings with a file in place of each query, and the results of those queries."""

    settings: Any
    results: list[QueryResult] = field(default_factory=list)


def fetch_queries(settings: BaseModel, directory: Path, memo: QueryResults | None = None) -> FetchedSettings:
    """Fetch the queries in `settings`.

    Args:
        settings: The keys of one section.
        directory: Where to write the series. It is created only if there is a query.
        memo: Calls that share it send each query once, and so see the same data.

    Raises:
        TransientError: If a server is unavailable.
        SettingError: If a query is invalid.
    """
    fetched, memo = FetchedSettings(settings), {} if memo is None else memo

    def resolve_query(query: Query, key_path: _KeyPath, is_gauge: bool) -> Path:
        if (query, key_path) not in memo:
            memo[query, key_path] = _fetch_query(query, key_path, directory, is_gauge)
        fetched.results.append(memo[query, key_path])
        return memo[query, key_path].path

    fetched.settings = _replace_queries(settings, (), resolve_query)
    return fetched


def list_fetched_names(settings: BaseModel) -> list[str]:
    """Return the names of the files that `fetch_queries` would write for `settings`. No query is sent."""
    names: list[str] = []

    def record_name(query: Query, key_path: _KeyPath, is_gauge: bool) -> Path:
        names.append(_format_file_name(key_path))
        return Path(names[-1])

    with suppress(InputError):  # `fetch_queries` reports it, with its location in the site file
        _replace_queries(settings, (), record_name)
    return names


def select_run_fields(settings: BaseModel) -> dict[str, Any]:
    """Return the fields of `settings`, except its `controller_only_keys`, which a run neither reads nor hashes."""
    excluded_keys = getattr(type(settings), "controller_only_keys", ())
    return {key: getattr(settings, key) for key in type(settings).model_fields if key not in excluded_keys}


def iter_nested_values(value: object) -> Iterator[object]:
    """Yield `value` and every value that a run uses in the models, mappings and sequences nested in it."""
    yield value
    if isinstance(value, BaseModel | Mapping):
        fields = select_run_fields(value) if isinstance(value, BaseModel) else value
        yield from iter_nested_values(list(fields.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from iter_nested_values(item)


def check_input_files(settings: object) -> None:
    """Raise `InputError` if a file that `settings` names is missing, unreadable or too large. Nothing is read."""
    for path in _list_input_paths(settings):
        if path.is_file() or (path.suffix and not path.exists()):  # opening a pipe would drain it
            with open_binary(path):
                pass


def hash_input_files(settings: object) -> dict[Path, str]:
    """Hash the regular files that `settings` names. A reader reports those that are unreadable or too large."""
    paths = dict.fromkeys(_list_input_paths(settings))
    readable_paths = (
        path for path in paths if isinstance(path, InputFrame) or (os.access(path, os.R_OK) and path.is_file())
    )
    return {path: hash_file(path) for path in readable_paths if path.stat().st_size <= MAX_BYTES}


def _list_input_paths(settings: object) -> list[Path]:
    return [value for value in iter_nested_values(settings) if isinstance(value, Path)]


def _replace_queries(settings: BaseModel, key_path: _KeyPath, resolve_query: Callable[..., Path]) -> BaseModel:
    updates: dict[str, Any] = {}
    for key, value in settings:
        if key in _FILE_ONLY_KEYS and (query := _parse_query(value)):
            is_gauge = key == "demand" and getattr(settings, "rows", None) == "gauges"
            for name in _FILE_ONLY_KEYS[key]:
                if getattr(settings, name) and not (is_gauge and name == "rows"):
                    raise SettingError(
                        f"{'.'.join((*key_path, name))} describes a file, and {key} is a query. Remove it; the "
                        "query's own unit says what its values are."
                    )
                updates[name] = getattr(settings, name)  # once it is set, a service does not inherit its section's
            updates[key] = resolve_query(query, (*key_path, key), is_gauge)
            if (query_key := f"{key}_query") in type(settings).model_fields:  # for exports that query the live value
                updates[query_key] = query
        elif isinstance(settings, CovariateSettings) and key in _COVARIATE_KEYS and value:
            updates[key] = tuple(
                resolve_query(query, (*key_path, key, str(number)), True) if (query := _parse_query(item)) else item
                for number, item in enumerate(value, 1)
            )
        elif isinstance(value, CovariateSettings):
            updates[key] = _replace_queries(value, (*key_path, key), resolve_query)
        elif isinstance(value, tuple) and value and all(isinstance(item, BaseModel) for item in value):
            updates[key] = tuple(
                _replace_queries(item, (*key_path, key, str(number)), resolve_query)
                for number, item in enumerate(value, 1)
            )
    return settings.model_copy(update=updates) if updates else settings


def _parse_query(value: object) -> Query | None:
    """A TOML file with a query's keys stands for that query, which is how a command takes one."""
    if isinstance(value, Path) and value.suffix.lower() == ".toml":
        return parse_settings(Query, read_toml(value), str(value))
    return value if isinstance(value, Query) else None


def _format_file_name(key_path: _KeyPath) -> str:
    return f"prometheus-{'-'.join(key_path)}.csv"


def _fetch_query(query: Query, key_path: _KeyPath, directory: Path, is_gauge: bool) -> QueryResult:
    from flows.ingest.prometheus.series import download_gauges, download_series

    try:
        if query.lead and "known" not in key_path:
            raise SettingError("it applies only to a known covariate. Remove it.", setting="lead")
        table, notes, warnings = (
            download_gauges(query) if is_gauge else download_series(query, key_path[-1] != "demand")
        )
    except SettingError as error:
        error.nest_setting(".".join(key_path))
        raise
    path = directory / _format_file_name(key_path)
    with wrap_input_errors(path, OSError):
        directory.mkdir(parents=True, exist_ok=True)
        path.write_bytes(serialize_csv(table))
    return QueryResult(path, notes, warnings)
