"""What to run, and where its results go."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from flows.errors import InputError, format_option
from flows.outputs.input_files import list_paths
from flows.outputs.run import REPORT, SUMMARY, resolve_output_directory
from flows.outputs.run_directory import check_output_directory
from flows.outputs.served_directory import FAILED_SUBDIRECTORY, find_latest_run
from flows.python_values import convert_values
from flows.settings import parse_settings
from flows.site import tables
from flows.site.exports import list_export_paths
from flows.site.site_file import POWER, SectionConfig, Site, load_section_type, read_site
from flows.sources import list_fetched_names

MAX_SEED = (1 << 32) - 1
_SCORING_FILES = ("previous_forecast/scores.csv", "previous_forecast/steps.csv")


@dataclass(frozen=True)
class RunConfig:
    """One run of a site, or of one section alone.

    Attributes:
        sections: The sections, in the order in which they run.
        output_directory: A site's sections each write a subdirectory of it; a lone section writes in it directly.
        seed: The seed of every random choice.
        site: The site file, if there is one.
        use_cache: Whether steps are called through the result cache.
        previous_directory: The run that this one follows. Its models are reused, and its forecasts scored.
        failed_directory: Where a plan that fails its validation goes, if not to `output_directory`.
        overrides: The values that replaced those of the site file, by dotted key.
    """

    sections: Sequence[SectionConfig]
    output_directory: Path
    seed: int = 0
    site: Site | None = None
    use_cache: bool = False
    previous_directory: Path | None = None
    failed_directory: Path | None = None
    overrides: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not (isinstance(self.seed, int) and 0 <= self.seed <= MAX_SEED):
            raise InputError(f"{format_option('seed')} is {self.seed!r}. Use an integer from 0 to {MAX_SEED}.")

    @property
    def title(self) -> str:
        """The title of the report."""
        return self.site.title if self.site else f"Joulery: {self.sections[0].name}"

    @property
    def settings(self) -> dict[str, BaseModel]:
        """The keys of every section, including `[power]`."""
        power = {POWER: self.site.power} if self.site and self.site.power else {}
        return power | {section.name: section.settings for section in self.sections}

    def get_output_path(self, section_name: str, file_name: str) -> str:
        """Return the path of a section's file, relative to the run directory."""
        return f"{section_name}/{file_name}" if self.site else file_name

    def get_model_path(self, section_name: str) -> str:
        """Return the path of a section's trained model, relative to the run directory."""
        return self.get_output_path(section_name, load_section_type(section_name).model_file_name)

    def check_output_directories(self) -> None:
        """Raise `InputError` if the run could not write its files, or would replace an input or a foreign file."""
        names = [section.name for section in self.sections]
        paths = [self.get_output_path(name, file) for name in names for file in load_section_type(name).output_files]
        for name, settings, _ in self.sections:
            paths += [self.get_output_path(name, file) for file in list_fetched_names(settings)]
        if self.site:
            paths += tables.OUTPUT_FILES if self.site.power else [tables.POWER_FILE]
        has_battery = self.site and self.site.power and self.site.power.active_battery
        paths += list_export_paths([*names, POWER] if has_battery else names)
        paths += [SUMMARY, REPORT, *(_SCORING_FILES if self.previous_directory else ())]
        input_paths = list_paths([self.settings, self.site.path if self.site else None])
        model_paths = [self.get_model_path(name) for name in names]
        for directory in filter(None, [self.output_directory, self.failed_directory]):
            check_output_directory(directory, paths, input_paths, model_paths)


def configure_section_run(
    name: str, settings: BaseModel | Mapping[str, Any], out: Path | str | None, seed: int, use_cache: bool = False
) -> RunConfig:
    """Configure a run of the section `name` alone, validating `settings` if they are a mapping."""
    keys = (
        settings if isinstance(settings, BaseModel) else parse_settings(load_section_type(name).config_type, settings)
    )
    return RunConfig(
        [SectionConfig(name, keys)], resolve_output_directory(name, out), convert_values(seed), use_cache=use_cache
    )


def configure_site_run(
    path: Path | str,
    out: Path | str | None,
    seed: int = 0,
    policies: Mapping[str, Any] | None = None,
    use_cache: bool = False,
    overrides: Mapping[str, Any] | None = None,
) -> RunConfig:
    """Configure a run of the site file at `path`. For `policies` and `overrides`, see `read_site`."""
    overrides = convert_values(overrides)
    site, directory = read_site(Path(path), policies, overrides), resolve_output_directory("plan", out)
    return RunConfig(site.sections, directory, convert_values(seed), site, use_cache, overrides=overrides or {})


def configure_scheduled_run(path: Path, out: Path, seed: int = 0, use_cache: bool = False) -> RunConfig:
    """Configure a run that follows the latest one in `out`, and replaces the last good one only if it passes."""
    config = configure_site_run(path, out, seed, use_cache=use_cache)
    directory = config.output_directory
    return replace(
        config, previous_directory=find_latest_run(directory), failed_directory=directory / FAILED_SUBDIRECTORY
    )
