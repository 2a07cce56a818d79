"""The flows that run one section alone.

Each takes the keys of its section as `settings`, the run directory as `out`, and a `seed`. Each raises `InputError` if
a file or a setting is invalid. A DataFrame or a Series may stand for any table's path.
"""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from flows.analyses.attribution.config import AttributionSettings
from flows.analyses.calibration.config import CalibrationSettings
from flows.analyses.caps.config import CapsSettings
from flows.analyses.forecast.config import ForecastSettings
from flows.orchestration.cache import is_cache_enabled
from flows.orchestration.flow_run import define_flow, run_steps
from flows.outputs.run import Run
from flows.run_config import configure_section_run
from flows.runner import execute_run
from flows.workloads.batch.config import BatchSettings
from flows.workloads.ddc.config import DdcSettings
from flows.workloads.services.config import ServicesSettings
from flows.workloads.workflows.config import WorkflowSettings


@define_flow(partial(configure_section_run, "services"))
def plan_services(settings: ServicesSettings | Mapping[str, Any], out: Path | str | None = None, seed: int = 0) -> Run:
    """Plan servers and network for a demand trace, and simulate the plan beside the published policies."""
    return _run_section("services", settings, out, seed)


@define_flow(partial(configure_section_run, "ddc"))
def allocate_ddc(settings: DdcSettings | Mapping[str, Any], out: Path | str | None = None, seed: int = 0) -> Run:
    """Allocate a disaggregated data center for a demand trace, and simulate the plan beside the published policies."""
    return _run_section("ddc", settings, out, seed)


@define_flow(partial(configure_section_run, "workflows"))
def schedule_workflows(
    settings: WorkflowSettings | Mapping[str, Any], out: Path | str | None = None, seed: int = 0
) -> Run:
    """Schedule workflows under a power cap, and replay the schedule with noisy runtimes."""
    return _run_section("workflows", settings, out, seed)


@define_flow(partial(configure_section_run, "batch"))
def run_batch(settings: BatchSettings | Mapping[str, Any], out: Path | str | None = None, seed: int = 0) -> Run:
    """Replay a job log under a power limit, beside the baseline policies."""
    return _run_section("batch", settings, out, seed)


@define_flow(partial(configure_section_run, "attribution"))
def attribute_power(
    settings: AttributionSettings | Mapping[str, Any], out: Path | str | None = None, seed: int = 0
) -> Run:
    """Split one meter's energy between processes and programs."""
    return _run_section("attribution", settings, out, seed)


@define_flow(partial(configure_section_run, "calibration"))
def calibrate_power(
    settings: CalibrationSettings | Mapping[str, Any], out: Path | str | None = None, seed: int = 0
) -> Run:
    """Fit a power model to a job log and the site's meter, and measure its error."""
    return _run_section("calibration", settings, out, seed)


@define_flow(partial(configure_section_run, "caps"))
def fit_caps(settings: CapsSettings | Mapping[str, Any], out: Path | str | None = None, seed: int = 0) -> Run:
    """Fit power and runtime curves to a cap sweep, and find each application's best caps."""
    return _run_section("caps", settings, out, seed)


@define_flow(partial(configure_section_run, "forecast"))
def forecast_demand(
    settings: ForecastSettings | Mapping[str, Any], out: Path | str | None = None, seed: int = 0
) -> Run:
    """Forecast a demand trace, and backtest every model on its last fifth."""
    return _run_section("forecast", settings, out, seed)


def _run_section(name: str, settings: BaseModel | Mapping[str, Any], out: Path | str | None, seed: int) -> Run:
    config = configure_section_run(name, settings, out, seed, is_cache_enabled(True))
    return run_steps(execute_run, config, config.use_cache)
