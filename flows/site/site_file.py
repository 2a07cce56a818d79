"""The site file: one TOML table for each section to run."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel

from flows.analyses.registry import ANALYSES, load_analysis_type
from flows.errors import InputError, format_option, suggest_name
from flows.ingest.toml import read_toml
from flows.sections import SectionType
from flows.settings import parse_settings
from flows.site.config import PowerSettings
from flows.site.overrides import SET_OPTION, apply_overrides
from flows.workloads.base import ATTRIBUTED, CALIBRATED
from flows.workloads.registry import WORKLOADS, load_workload_type

FORMAT = 1
POWER, ATTRIBUTION, CALIBRATION = "power", "attribution", "calibration"


class SectionConfig(NamedTuple):
    """One section to run.

    Attributes:
        name: The name of its table, and of its directory in a site's run.
        settings: Its validated keys.
        config_location: The site file and table, for messages. Empty for a section that runs alone.
    """

    name: str
    settings: BaseModel
    config_location: str = ""


class Site(NamedTuple):
    """A validated site file, with its sections in the order in which they run."""

    path: Path
    title: str
    sections: list[SectionConfig]
    power: PowerSettings | None = None


def list_site_sections() -> list[str]:
    """Return the names of the sections that a site file may have besides `[power]`, in the order in which they run."""
    return [ATTRIBUTION, CALIBRATION, *WORKLOADS]


def load_section_type(name: str) -> SectionType:
    """Import the workload or analysis `name`.

    Raises:
        InputError: If there is none of that name.
    """
    if name not in WORKLOADS and name not in ANALYSES:
        raise InputError(f"there is no stage '{name}'. {suggest_name(name, [*WORKLOADS, *ANALYSES])}")
    return load_workload_type(name) if name in WORKLOADS else load_analysis_type(name)


def read_site(
    path: Path, policies: Mapping[str, Callable[..., Any]] | None = None, overrides: Mapping[str, Any] | None = None
) -> Site:
    """Read and validate a site file.

    Args:
        path: The site file.
        policies: Functions to add to the `user_policies` of `[services]`.
        overrides: Values by dotted key, which replace those in the file.

    Raises:
        InputError: If the file or an override is invalid.
    """
    tables = apply_overrides(read_toml(path), overrides or {}, option := format_option("override", SET_OPTION))
    if policies:
        if not isinstance(services := tables.get("services"), dict):
            raise InputError("it has no [services] for the given policies to place. Add that section.", file=path)
        services["user_policies"] = {**services.get("user_policies", {}), **policies}
    try:
        return parse_site(tables, path)
    except InputError as error:
        if overrides:  # the invalid key may be absent from the file
            error.config_location = "With " + " ".join(f"{option} {key}" for key in overrides)
        raise


def parse_site(tables: Mapping[str, Any], path: Path) -> Site:
    """Validate `tables` as the content of a site file at `path`.

    Raises:
        InputError: If a section or a key is unknown or invalid.
    """
    tables, names = dict(tables), list_site_sections()
    if tables.pop("format", FORMAT) != FORMAT:
        raise InputError(f"this release reads site files of format {FORMAT}. Upgrade Joulery.", file=path)
    title = str(tables.pop("title", f"Power plan for {path.name}"))
    for name, table in tables.items():
        if not isinstance(table, dict):
            raise InputError(f"'{name}' is not a section. Put keys below a heading such as [services].", file=path)
        if name not in (POWER, *names):
            raise InputError(f"unknown section [{name}]. {suggest_name(name, (POWER, *names))}", file=path)
    power = None
    if POWER in tables:
        power = parse_settings(PowerSettings, tables[POWER], f"{path}, [{POWER}]", path.parent)
        if not (power.load or tables.keys() & WORKLOADS):
            headings = ", ".join(f"[{name}]" for name in WORKLOADS)
            raise InputError(f"nothing draws from [power]. Add one of {headings}, or a load file.", file=path)
    if not tables:
        raise InputError("there is nothing to plan. Add a section; `joulery init DIR` writes an example.", file=path)
    sections = [_parse_section(name, tables, path, power) for name in names if name in tables]
    return Site(path, title, sections, power)


def _parse_section(name: str, tables: Mapping[str, Any], path: Path, power: PowerSettings | None) -> SectionConfig:
    """A section inherits `validate_last` from `[power]`, the site's calibration and, with no watts, its catalogue."""
    table, config_type = tables[name], load_section_type(name).config_type
    if power and CALIBRATION in tables and CALIBRATION in config_type.model_fields:
        table = {CALIBRATION: CALIBRATED} | table
    if power and power.validate_last and "validate_last" in config_type.model_fields:
        table = {"validate_last": power.validate_last} | table
    own_power_keys = load_workload_type(name).own_power_keys if name in WORKLOADS else frozenset()
    if power and ATTRIBUTION in tables and own_power_keys and own_power_keys.isdisjoint(table):
        table = table | {"catalogue": ATTRIBUTED}
    location = f"{path}, [{name}]"
    settings = parse_settings(config_type, table, location, path.parent)
    return SectionConfig(name, settings, location)
