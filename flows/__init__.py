"""Joulery's Prefect flows, such as `from flows import plan_site`. Prefect is imported with the first of them."""

import os
import warnings
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from joulery_launcher import check_package_names

check_package_names()

# Prefect reads these when it is imported. The user's own values take precedence.
os.environ.setdefault("DO_NOT_TRACK", "1")
os.environ.setdefault("PREFECT_SERVER_ANALYTICS_ENABLED", "false")
os.environ.setdefault("PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY", "false")
os.environ.setdefault("PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS", "180")  # 20 s is too short under load
try:
    Path.home()
except RuntimeError:  # no HOME and no passwd entry, as in some containers: importing Prefect would raise
    os.environ["HOME"] = os.devnull
warnings.filterwarnings("ignore", "Failed to create the Prefect home directory")  # a temporary one is used instead

__all__ = [
    "FailedPlanError",
    "InputError",
    "Run",
    "allocate_ddc",
    "attribute_power",
    "calibrate_power",
    "compare_runs",
    "fit_caps",
    "forecast_demand",
    "inspect_file",
    "plan_services",
    "plan_site",
    "replan_site",
    "run_batch",
    "run_stage",
    "schedule_workflows",
    "sweep_site",
    "write_example_site",
]
_MODULES = dict.fromkeys(__all__, "orchestration.section_flows") | {
    "FailedPlanError": "outputs.run",
    "InputError": "errors",
    "Run": "outputs.run",
    "compare_runs": "comparison.command",
    "inspect_file": "inspection",
    "plan_site": "orchestration.site_flows",
    "replan_site": "orchestration.site_flows",
    "run_stage": "runner",
    "sweep_site": "orchestration.sweep_flow",
    "write_example_site": "example",
}

if TYPE_CHECKING:
    from flows.comparison.command import compare_runs
    from flows.errors import InputError
    from flows.example import write_example_site
    from flows.inspection import inspect_file
    from flows.orchestration.section_flows import (
        allocate_ddc,
        attribute_power,
        calibrate_power,
        fit_caps,
        forecast_demand,
        plan_services,
        run_batch,
        schedule_workflows,
    )
    from flows.orchestration.site_flows import plan_site, replan_site
    from flows.orchestration.sweep_flow import sweep_site
    from flows.outputs.run import FailedPlanError, Run
    from flows.runner import run_stage
else:  # a type checker would accept any name from a module with __getattr__

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'flows' has no attribute {name!r}")
        return getattr(import_module(f"flows.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return [*globals(), *__all__]
