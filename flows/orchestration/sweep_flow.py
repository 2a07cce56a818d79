"""The flow for a sweep."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from flows.orchestration.cache import call_cached, is_cache_enabled
from flows.orchestration.connection import is_server_temporary
from flows.orchestration.flow_run import define_flow, is_flow_run_active, run_steps
from flows.outputs.run import FailedPlanError, Run, resolve_output_directory
from flows.sweep.inputs import check_scenario_settings
from flows.sweep.sweep import SweepConfig, execute_sweep


def _check_sweep(
    site: Path, vary: Any, out: Path | None, seeds: int, seed: int, cache: bool, overrides: Any, **options: Any
) -> None:
    directory, seed_range = resolve_output_directory("sweep", out), range(seed, seed + seeds)
    config = SweepConfig(site, vary or {}, directory, seed_range, overrides=overrides or {}, **options)
    config.check_options()
    check_scenario_settings(site, config.scenarios)


@define_flow(_check_sweep)
def sweep_site(
    site: Path | str,
    vary: Mapping[str, Sequence[Any]] | None = None,
    out: Path | str | None = None,
    seeds: int = 3,
    seed: int = 0,
    workers: int | None = None,
    dask: str | None = None,
    cache: bool = True,
    overrides: Mapping[str, Any] | None = None,
) -> Run:
    """Run a site with every combination of some values and with several seeds, and compare the results.

    Args:
        site: The site's TOML file.
        vary: The values to try for each key, such as {"services.scale": [1, 2]}. By default there is one scenario.
        out: The run directory. By default a new one in runs/.
        seeds: How many seeds each scenario runs with.
        seed: The first of them.
        workers: How many local processes to use. By default one for each core, as memory allows.
        dask: The address of a Dask scheduler, whose workers then do the runs.
        cache: Take the steps that a scenario does not change from the cache.
        overrides: Values that replace those in the site file in every scenario, such as
            {"batch.user_policies.mine": function}. Here and in `vary`, a DataFrame or a Series may stand for a table.

    Returns:
        The run. Its table "comparison.csv" compares the scenarios and "policies.csv" the policies, with 95% confidence
        intervals over the seeds.

    Raises:
        InputError: If an option is invalid, or no scenario can run.
    """
    directory, seed_range = resolve_output_directory("sweep", out), range(seed, seed + seeds)
    config = SweepConfig(Path(site), vary or {}, directory, seed_range, workers, dask, overrides or {})
    config.check_options()
    execute = partial(execute_sweep, call_cached=call_cached if is_cache_enabled(cache) else None)
    if dask:
        from flows.orchestration.dask_pool import open_dask_pool

        # Other machines cannot reach a temporary server.
        workers_report = is_flow_run_active() and not is_server_temporary()
        open_pool = partial(open_dask_pool, dask, workers_report)
        execute = partial(execute, open_pool=open_pool, workers_report=workers_report)
    try:
        return run_steps(execute, config, use_cache=False)
    except FailedPlanError as error:  # some runs gave no result: their tasks have failed, and the others stand
        return error.run
