"""The deployments that `joulery serve` registers for a site, and how their parameters configure a run."""

import hashlib
import re
import socket
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel

from flows.calibration_file import CALIBRATION_FILE
from flows.orchestration.cache import is_cache_enabled
from flows.orchestration.forms import build_form_schema
from flows.orchestration.served_parameters import (
    AllowedSources,
    ScheduledParameters,
    SectionParameters,
    WhatIfParameters,
    quote_parameters,
    remove_fixed_parameters,
)
from flows.outputs.history import SCHEDULED, WHAT_IF
from flows.run_config import RunConfig, configure_section_run, configure_site_run
from flows.settings import parse_settings
from flows.site.site_file import ATTRIBUTION, CALIBRATION, Site, load_section_type, read_site
from flows.workloads.base import ATTRIBUTED, CALIBRATED

_PARAMETERS_LOCATION = "parameters"


class Deployment(NamedTuple):
    """One deployment of a site.

    Attributes:
        kind: `SCHEDULED`, `WHAT_IF`, or for a section `flow_name`.
        flow_name: The name of its flow in Prefect.
        name: Its own name, which is unique on the server.
        description: Markdown for its page.
        parameters: Its default parameters.
        form_schema: The JSON schema of its parameters.
        section_name: The section that it runs alone, if any.
    """

    kind: str
    flow_name: str
    name: str
    description: str
    parameters: dict[str, Any]
    form_schema: dict[str, Any]
    section_name: str = ""


@dataclass(frozen=True)
class DeploymentConfig:
    """The arguments of `joulery serve` that its runs get. Both paths are absolute."""

    site: Path
    output_directory: Path
    seed: int = 0
    cache: bool = True

    @property
    def name(self) -> str:
        """The end of each deployment's name. One server may hold many sites, and a restart finds the same names."""
        digest = hashlib.sha256(repr((socket.gethostname(), str(self.output_directory))).encode()).hexdigest()[:6]
        return "-".join(re.findall(r"\w+", f"{self.site.parent.name} {self.site.stem} {digest}"))

    def list_deployments(self) -> Iterator[Deployment]:
        """Yield the site's deployments. The first is the scheduled one."""
        parameters = {"seed": self.seed, "cache": self.cache}
        description = "Plans the site on its schedule. A plan that passes replaces the published plan and its exports."
        schema = build_form_schema(ScheduledParameters)
        yield Deployment(SCHEDULED, "replan-site", self.name, description, parameters, schema)
        description = "Plans the site with other settings, and compares that with the current plan. Publishes nothing."
        schema = build_form_schema(WhatIfParameters)
        yield Deployment(WHAT_IF, "plan-site", f"{WHAT_IF}-{self.name}", description, parameters, schema)
        for name, settings, _ in read_site(self.site).sections:
            if flow_name := (load_section_type(name).flow_name or "").replace("_", "-"):
                yield Deployment(
                    flow_name,
                    flow_name,
                    f"{name}-only-{self.name}",
                    f"Runs the section `[{name}]` alone, outside its power budget. Publishes nothing.",
                    {"settings": self._dump_settings(settings), "seed": self.seed},
                    build_form_schema(SectionParameters, type(settings)),
                    name,
                )

    def parse_scheduled_parameters(self, parameters: Mapping[str, Any]) -> ScheduledParameters:
        """Validate the parameters of a scheduled run, or raise `InputError`."""
        return self._parse_parameters(ScheduledParameters, parameters, self.output_directory)

    def configure_what_if_run(self, parameters: Mapping[str, Any]) -> RunConfig:
        """Configure a run of the site into a new directory, or raise `InputError` for invalid `parameters`."""
        parsed, allowed = self._parse_parameters(WhatIfParameters, parameters), self._read_sources(read_site(self.site))
        with quote_parameters(overrides := parsed.merge_overrides()):
            use_cache, overrides = is_cache_enabled(parsed.cache), allowed.anchor_paths(overrides)
            config = configure_site_run(self.site, None, parsed.seed, use_cache=use_cache, overrides=overrides)
            allowed.check_settings(config.settings.values())
        # With the current plan's forecast models, a difference is not due to training.
        return replace(config, previous_directory=self.output_directory if parsed.seed == self.seed else None)

    def configure_section_run(self, name: str, parameters: Mapping[str, Any]) -> RunConfig:
        """Configure a run of the section `name` alone, or raise `InputError` for invalid `parameters`."""
        parsed, site = self._parse_parameters(SectionParameters, parameters), read_site(self.site)
        allowed = self._read_sources(site)
        site_keys = next(
            (self._dump_settings(section.settings) for section in site.sections if section.name == name), {}
        )
        config_type = load_section_type(name).config_type
        # The form submits every default, but a key that is set has another effect than one that is not.
        fields = config_type.model_json_schema()["properties"]
        defaults = {
            key: field["default"] for key, field in fields.items() if "default" in field and key not in site_keys
        }
        keys = {key: value for key, value in parsed.settings.items() if key not in defaults or value != defaults[key]}
        with quote_parameters({key: value for key, value in keys.items() if (key, value) not in site_keys.items()}):
            settings = parse_settings(config_type, allowed.anchor_paths(keys), "settings", self.site.parent)
            allowed.check_settings([settings])
        return configure_section_run(name, settings, None, parsed.seed, is_cache_enabled(self.cache))

    @property
    def _result_paths(self) -> dict[str, Path]:
        """The published file that each placeholder in a section's settings stands for."""
        return {
            ATTRIBUTED: self.output_directory / ATTRIBUTION / "catalogue.csv",
            CALIBRATED: self.output_directory / CALIBRATION / CALIBRATION_FILE,
        }

    def _dump_settings(self, settings: BaseModel) -> dict[str, Any]:
        keys = settings.model_dump(mode="json", exclude_unset=True)
        for key, placeholder in ("catalogue", ATTRIBUTED), (CALIBRATION, CALIBRATED):
            keys |= {key: str(self._result_paths[placeholder])} if keys.get(key) == placeholder else {}
        return keys

    def _read_sources(self, site: Site) -> AllowedSources:
        names = {section.name for section in site.sections}
        result_paths = [path for path in self._result_paths.values() if path.parent.name in names]
        return AllowedSources(self.site, [site.power, *(section.settings for section in site.sections)], result_paths)

    def _parse_parameters[Model: BaseModel](
        self, model: type[Model], parameters: Mapping[str, Any], out: Path | None = None
    ) -> Model:
        defaults = {"seed": self.seed, "cache": self.cache}
        changed = {key: value for key, value in parameters.items() if key != "settings" and value != defaults.get(key)}
        with quote_parameters(changed):
            keys = {key: value for key, value in defaults.items() if key in model.model_fields}
            return parse_settings(
                model, keys | remove_fixed_parameters(parameters, self.site, out), _PARAMETERS_LOCATION
            )
