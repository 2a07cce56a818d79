"""`joulery serve`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from flows.cli.common import Cache, Seed, Site


def serve(
    site: Site,
    cron: Annotated[str, typer.Option(help='When to plan, such as "*/15 * * * *".', metavar="EXPR")],
    out: Annotated[
        Path | None, typer.Option(help="Directory for the last good run.  [default: one in runs/]", metavar="DIR")
    ] = None,
    time_zone: Annotated[str, typer.Option(help="Zone of the schedule, such as Europe/Berlin.")] = "UTC",
    port: Annotated[
        int | None, typer.Option(help="Of the server on 127.0.0.1.  [default: 4200, or a free one]", min=0, max=65535)
    ] = None,
    now: Annotated[bool, typer.Option("--now/--wait", help="Plan once at the start, or wait for the schedule.")] = True,
    seed: Seed = 0,
    cache: Cache = True,
) -> None:
    """Plan a site on a schedule, and serve its reports and Prefect's UI."""
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    out = (out or Path("runs", f"{site.absolute().parent.name}-{site.stem}")).expanduser()
    _check_inputs(site, out, seed)
    from flows.orchestration import serving
    from flows.orchestration.deployments import DeploymentConfig

    config = DeploymentConfig(site.absolute(), out.absolute(), seed, cache)
    serving.serve_site(config, serving.parse_schedule(cron, time_zone), port, now)


def _check_inputs(site: Path, out: Path, seed: int) -> None:
    """A server that is unavailable only causes a warning, because it may recover before the first run."""
    from flows.errors import TransientError
    from flows.formatting import escape_control_characters
    from flows.run_config import configure_scheduled_run
    from flows.runner import ingest_inputs

    config = configure_scheduled_run(site, out, seed)
    config.check_output_directories()
    try:
        ingest_inputs(config)
    except TransientError as error:
        typer.echo(f"Warning: {escape_control_characters(str(error))}", err=True)
