"""Finds the settings and the input files that differ between runs."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any

from flows.comparison.stored_run import StoredRun

Differences = dict[str, list[str]]  # one text for each run, by key

_UNSET, _ABSENT, _UNRECORDED = "not set", "absent", "not recorded"
_HASH_LENGTH = 12
_URL_CREDENTIALS = re.compile(r"(?<=://)[^/\s]+@")
_OBJECT_ADDRESS = re.compile(r" at 0x[0-9a-f]+(?=>)")  # in the recorded text of a user's policy


def find_setting_differences(runs: Sequence[StoredRun]) -> Differences:
    """Return the seed, the sections and the dotted keys in which `runs` differ.

    An input file is compared by its name without the directory, so that a copy of a site equals the original. The keys
    that one run's release did not have come last.
    """
    differences = {"seed": [str(run.seed) for run in runs]} if len({run.seed for run in runs}) > 1 else {}
    for section in dict.fromkeys(name for run in runs for name in run.settings):
        if not all(section in run.settings for run in runs):
            differences[f"[{section}]"] = ["present" if section in run.settings else _ABSENT for run in runs]
        values = [dict(_flatten_settings(section, run.settings.get(section), run.input_hashes)) for run in runs]
        for key in dict.fromkeys(key for run_values in values for key in run_values):
            texts = [
                run_values.get(key) or _describe_missing_key(run, key)
                for run, run_values in zip(runs, values, strict=True)
            ]
            if len({text for text, run in zip(texts, runs, strict=True) if section in run.settings}) > 1:
                differences[key] = [_URL_CREDENTIALS.sub("***@", text) for text in texts]
    return dict(sorted(differences.items(), key=lambda item: _UNRECORDED in item[1]))


def find_input_differences(runs: Sequence[StoredRun]) -> Differences:
    """Return the start of the SHA-256 of each input file whose content differs between `runs`, by file name."""
    hashes: dict[str, list[set[str]]] = {}
    for index, run in enumerate(runs):
        for path, digest in run.input_hashes.items():
            hashes.setdefault(PurePath(path).name, [set() for _ in runs])[index].add(digest[:_HASH_LENGTH])
    return {
        name: [", ".join(sorted(digests)) or _ABSENT for digests in by_run]
        for name, by_run in hashes.items()
        if any(digests != by_run[0] for digests in by_run)
    }


def _describe_missing_key(run: StoredRun, key: str) -> str:
    section, name, *_ = key.split(".")
    if section not in run.settings:
        return _ABSENT
    return _UNSET if name in run.settings[section] else _UNRECORDED


def _flatten_settings(key: str, value: Any, input_hashes: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Yield the dotted key and the text of each value that is set. Tables in a list are keyed by name, as in --set."""
    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        names = [item.get("name") for item in value]
        has_unique_names = all(isinstance(name, str) for name in names) and len(set(names)) == len(names)
        value = dict(zip(names, value, strict=True) if has_unique_names else enumerate(value, 1))
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _flatten_settings(f"{key}.{name}", item, input_hashes)
    elif value is not None:
        yield key, _format_setting(value, input_hashes)


def _format_setting(value: Any, input_hashes: Mapping[str, str]) -> str:
    if isinstance(value, list):
        return f"[{', '.join(_format_setting(item, input_hashes) for item in value)}]"
    if isinstance(value, str) and value:
        return PurePath(value).name if value in input_hashes else _OBJECT_ADDRESS.sub("", value)
    return json.dumps(int(value) if isinstance(value, float) and value.is_integer() else value, ensure_ascii=False)
