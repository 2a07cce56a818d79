"""Turns the keys to vary into one site for each combination of their values."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from flows.errors import InputError, format_option
from flows.ingest.toml import read_toml
from flows.site.overrides import apply_overrides, check_keys, parse_value

MAX_SCENARIOS = 1_000
_EXAMPLE = "services.scale=1,2,4"
_TOKEN = re.compile(r""""(?:\\.|[^"\\])*"|'[^']*'|.""", re.DOTALL)


class Scenario(NamedTuple):
    """One combination of the varied values."""

    number: int  # from 1
    values: dict[str, str]  # of each varied key, as text
    tables: dict[str, Any]  # of its site file

    @property
    def label(self) -> str:
        """Its values, with each key shortened to its last part unless that is ambiguous."""
        short = {key.rpartition(".")[2]: value for key, value in self.values.items()}
        shown = short if len(short) == len(self.values) else self.values
        return ", ".join(f"{key}={value}" for key, value in shown.items()) or "as written"


def parse_vary(options: Sequence[str]) -> dict[str, list[Any]]:
    """Parse each KEY=A,B,C of --vary. A value that is not valid TOML is text."""
    vary: dict[str, list[Any]] = {}
    for option in options:
        key, _, value_list = (part.strip() for part in option.partition("="))
        texts = _split_values(value_list)
        if not all(texts):
            raise InputError(f"--vary {key}: a value is missing. Write it like --vary {_EXAMPLE}.")
        if any(re.fullmatch(r"0\d\d(\.\d*)?", text) for text in texts[1:]):
            raise InputError(f"--vary {key}: commas part the values. Write numbers with no thousands mark.")
        if key in vary:
            raise InputError(f"--vary {key}: the key is given twice. List all its values at once.")
        vary[key] = [parse_value(text) for text in texts]
    return vary


def build_scenarios(
    path: Path, vary: Mapping[str, Sequence[Any]], overrides: Mapping[str, Any] | None = None
) -> list[Scenario]:
    """Apply `overrides`, and then every combination of `vary`, to the site file at `path`.

    The last key of `vary` changes fastest.
    """
    _check_vary(vary)
    for key in vary.keys() & (overrides or {}).keys():
        raise InputError(f"{key} is in both vary and overrides. Remove it from one of them.")
    tables, scenarios = apply_overrides(read_toml(path), overrides or {}, "overrides"), []
    choices = [[*zip(values, _format_values(values), strict=True)] for values in vary.values()]
    for number, combination in enumerate(product(*choices), 1):
        values = {key: value for key, (value, _) in zip(vary, combination, strict=True)}
        texts = {key: text for key, (_, text) in zip(vary, combination, strict=True)}
        scenarios.append(Scenario(number, texts, apply_overrides(tables, values, format_option("vary"))))
    return scenarios


def _split_values(value_list: str) -> list[str]:
    """Split at the commas that are outside quotes and brackets."""
    texts, depth = [""], 0
    for token in _TOKEN.findall(value_list):
        depth += (token in ("[", "{", "(")) - (token in ("]", "}", ")"))
        if token == "," and not depth:
            texts.append("")
        else:
            texts[-1] += token
    return [text.strip() for text in texts]


def _format_values(values: Sequence[Any]) -> list[str]:
    """A callable is shown by its name, and also by its index from 1 if another has that name, as closures do."""
    texts = [
        getattr(value, "__name__", type(value).__name__) if callable(value) else _format_value(value)
        for value in values
    ]
    return [
        f"{text} {index + 1}" if callable(values[index]) and texts.count(text) > 1 else text
        for index, text in enumerate(texts)
    ]


def _format_value(value: object) -> str:
    return json.dumps(value, default=str, ensure_ascii=False) if isinstance(value, bool | list | dict) else str(value)


def _check_vary(vary: Mapping[str, Sequence[Any]]) -> None:
    option = format_option("vary")
    for key, values in vary.items():
        if key == "seed":
            raise InputError(
                f"{option} seed: each scenario runs with several seeds. Set {format_option('seeds')}, and "
                f"{format_option('seed')} for the first."
            )
        if not values or len(set(_format_values(values))) < len(values):
            raise InputError(f"{option} {key}: list at least one value, and each only once.")
    check_keys(vary, option)
    if (count := math.prod(map(len, vary.values()))) > MAX_SCENARIOS:
        raise InputError(f"{option}: that is {count:,} scenarios; the limit is {MAX_SCENARIOS:,}. List fewer values.")
