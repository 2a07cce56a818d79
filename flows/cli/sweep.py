"""`joulery sweep`."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

from flows.cli.common import Cache, Out, Site, run_in_terminal, start_prefect

if TYPE_CHECKING:
    from flows.outputs.run import Run


def sweep(
    site: Site,
    vary: Annotated[
        list[str] | None,
        Option(help="Values to try, such as services.scale=1,2,4. Repeat it for more keys.", metavar="KEY=A,B,C"),
    ] = None,
    seeds: Annotated[int, Option(help="How many seeds each scenario runs with.", metavar="N")] = 3,
    seed: Annotated[int, Option(help="The first of them.", metavar="N")] = 0,
    workers: Annotated[int | None, Option(help="Local processes.  [default: one for each core]", metavar="N")] = None,
    dask: Annotated[str | None, Option(help="Run on this Dask scheduler's workers.", metavar="tcp://HOST:PORT")] = None,
    out: Out = None,
    cache: Cache = True,
) -> None:
    """Compare variants of a site, over several seeds."""

    def start_run() -> Run:
        from flows.outputs.run import resolve_output_directory
        from flows.sweep.scenarios import parse_vary
        from flows.sweep.sweep import SweepConfig

        values, directory = parse_vary(vary or []), resolve_output_directory("sweep", out)
        SweepConfig(site, values, directory, range(seed, seed + seeds), workers, dask).check_options()
        start_prefect()
        from flows.orchestration.sweep_flow import sweep_site

        return sweep_site(site, values, directory, seeds, seed, workers, dask, cache)

    run_in_terminal(start_run)
