"""`joulery plan`, `demo` and `init`."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated

import typer

from flows.cli.common import Cache, Out, Seed, Site, run_in_terminal, start_prefect
from flows.example import write_example_site

if TYPE_CHECKING:
    from flows.outputs.run import Run


def plan(
    site: Site,
    out: Out = None,
    seed: Seed = 0,
    cache: Cache = True,
    assignments: Annotated[
        list[str] | None,
        typer.Option("--set", help="Override a key, such as services.scale=2. Repeatable.", metavar="KEY=VALUE"),
    ] = None,
) -> None:
    """Plan a site, and validate the plan in simulation."""

    def start_run() -> Run:
        from flows.orchestration.cache import is_cache_enabled
        from flows.orchestration.detection import may_request_history
        from flows.orchestration.direct_calls import DirectCaller
        from flows.outputs.run import FailedPlanError
        from flows.run_config import configure_site_run
        from flows.runner import execute_run
        from flows.site.overrides import parse_overrides
        from flows.sources import check_input_files

        overrides = parse_overrides(assignments or [])
        # Report what needs no parsing before Prefect's slow import.
        config = configure_site_run(site, out, seed, use_cache=is_cache_enabled(cache), overrides=overrides)
        config.check_output_directories()
        check_input_files(config.settings)
        if not may_request_history():
            return execute_run(config, DirectCaller(config.use_cache))
        start_prefect()
        from flows.orchestration.site_flows import plan_site

        try:
            return plan_site(site, config.output_directory, seed, cache=cache, overrides=overrides)
        except FailedPlanError as error:
            return error.run

    run_in_terminal(start_run)


def demo(out: Out = None, seed: Seed = 0, cache: Cache = True) -> None:
    """Plan the example site, whose traces are synthetic."""
    with TemporaryDirectory(prefix="joulery-example-") as directory:
        plan(write_example_site(Path(directory)), out, seed, cache)


def init(directory: Annotated[Path, typer.Argument(metavar="DIR")]) -> None:
    """Write a copy of the example site to edit."""
    typer.echo(f"Wrote the example site. Edit it, then run: joulery plan {write_example_site(directory)}")
