"""The flows for a whole site. `flows.runner.compute_results` orders their tasks."""

from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from prefect import get_client
from prefect.client.schemas.filters import FlowRunFilter
from prefect.runtime import deployment
from prefect.states import Cancelled

from flows.orchestration.cache import is_cache_enabled
from flows.orchestration.flow_run import KeepRun, define_flow, run_steps
from flows.outputs.run import Run
from flows.outputs.served_directory import create_run_lock
from flows.run_config import configure_scheduled_run, configure_site_run
from flows.runner import execute_run


def _check_site(site: Path, out: Path | None, seed: int, cache: bool, **options: Any) -> None:
    configure_site_run(site, out, seed, **options)


@define_flow(_check_site)
def plan_site(
    site: Path | str,
    out: Path | str | None = None,
    seed: int = 0,
    policies: Mapping[str, Any] | None = None,
    cache: bool = True,
    overrides: Mapping[str, Any] | None = None,
) -> Run:
    """Plan every section of a site file, validate the plans in simulation, and write the run directory.

    Args:
        site: The site's TOML file.
        out: The run directory. By default a new one in runs/.
        seed: The seed of every random choice.
        policies: Placement functions by name, to run beside the built-in ones. From Python only.
        cache: Take the steps whose inputs have not changed from the cache.
        overrides: Values that replace those in the site file, such as {"services.scale": 2}. A DataFrame or a
            Series may stand for any table's path.

    Raises:
        InputError: If a file or a setting is invalid.
        FailedPlanError: If the plan failed its validation.
    """
    config = configure_site_run(site, out, seed, policies, is_cache_enabled(cache), overrides)
    return run_steps(execute_run, config, config.use_cache)


@define_flow(_check_site, is_always_recorded=True)
def replan_site(site: Path | str, out: Path | str, seed: int = 0, cache: bool = True) -> Run:
    """Plan a site again: reread its inputs, reuse its models, and score the previous run's forecast.

    Args:
        site: The site's TOML file.
        out: The directory of the last good run. A plan that fails its validation goes to its subdirectory "failed".
        seed: The seed of every random choice.
        cache: Take the steps whose inputs have not changed from the cache.

    Raises:
        InputError: If a file or a setting is invalid.
        FailedPlanError: If the plan failed its validation.
    """
    return run_scheduled_plan(Path(site), Path(out), seed, cache)


def run_scheduled_plan(site: Path, out: Path, seed: int, cache: bool, keep_run: KeepRun | None = None) -> Run:
    """Run the tasks of `replan_site` in the current flow run. For `keep_run`, see `run_steps`."""
    with create_run_lock(out):
        _skip_overdue_runs()
        config = configure_scheduled_run(site, out, seed, is_cache_enabled(cache))
        return run_steps(execute_run, config, config.use_cache, keep_run)


def _skip_overdue_runs() -> None:
    """Runs that are slower than their schedule would queue up without bound, and this one reads the latest inputs."""
    if not deployment.id:
        return
    overdue = {
        "deployment_id": {"any_": [deployment.id]},
        "state": {"type": {"any_": ["SCHEDULED"]}},
        "next_scheduled_start_time": {"before_": datetime.now(UTC)},
    }
    with get_client(sync_client=True) as client:
        for run in client.read_flow_runs(flow_run_filter=FlowRunFilter.model_validate(overdue)):
            if run.auto_scheduled:
                client.set_flow_run_state(run.id, Cancelled(name="Skipped", message="Another run took its place."))
