"""The parts of a site file that the controller uses."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from flows.calibration_file import CALIBRATION_FILE
from flows.errors import InputError, SettingError
from flows.ingest.toml import read_toml
from flows.site.config import PowerSettings
from flows.site.overrides import SET_OPTION, apply_overrides
from flows.site.site_file import ATTRIBUTION, CALIBRATION, parse_site
from flows.workloads.base import ATTRIBUTED, CALIBRATED
from flows.workloads.batch.config import BatchSettings
from flows.workloads.batch.control_config import ControlConfig
from flows.workloads.registry import WORKLOADS


class ControlledSite(NamedTuple):
    """A site with `[batch]`.

    Attributes:
        title: The label `site` of the metrics.
        batch: The keys of `[batch]`, with the latest plan's files in place of the site's own analyses.
        control: The keys of `[batch.control]`, or their defaults.
        power: The keys of `[power]`, if the site has it.
        other_workloads: The other workloads that share the cap of `[power]`, and "load" if it has that file.
    """

    title: str
    batch: BatchSettings
    control: ControlConfig
    power: PowerSettings | None = None
    other_workloads: tuple[str, ...] = ()


def read_controlled_site(path: Path, overrides: Mapping[str, Any] | None = None) -> ControlledSite:
    """Read the site file `path`, with `overrides` by dotted key.

    Raises:
        InputError: If it is invalid, has no `[batch]`, or needs the results of a plan and names none.
    """
    tables = apply_overrides(read_toml(path), overrides or {}, SET_OPTION)
    if isinstance(tables.get("batch"), dict):
        tables["batch"].setdefault("jobs", os.devnull)  # a new cluster has no log
    site = parse_site(tables, path)
    batch = next((section.settings for section in site.sections if isinstance(section.settings, BatchSettings)), None)
    if batch is None:
        raise InputError("it has no [batch], which describes the cluster to control. Add that section.", file=path)
    control = batch.control or ControlConfig()
    if batch.calibration == CALIBRATED:
        if not control.plan:
            problem = f"the controller reads the result of [{CALIBRATION}] from a plan. Set it to a plan's --out."
            raise SettingError(problem, setting="batch.control.plan")
        batch = batch.model_copy(update={"calibration": control.plan / CALIBRATION / CALIBRATION_FILE})
    if batch.catalogue == ATTRIBUTED:
        catalogue = control.plan / ATTRIBUTION / "catalogue.csv" if control.plan else None
        batch = batch.model_copy(update={"catalogue": catalogue})
    others = [section.name for section in site.sections if section.name in WORKLOADS and section.name != "batch"]
    if site.power and site.power.load:
        others.append("load")
    return ControlledSite(site.title, batch, control, site.power, tuple(others) if site.power else ())
