"""Registers a site's flows with Prefect, and runs them, one at a time, until it is told to stop."""

import asyncio
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from multiprocessing import resource_tracker
from pathlib import Path
from typing import Any, Self
from uuid import UUID

import typer
from prefect import get_client
from prefect.client.schemas.actions import DeploymentUpdate
from prefect.client.schemas.objects import FlowRun
from prefect.runner import Runner
from prefect.schedules import Cron, Schedule
from prefect.server.schemas.schedules import CronSchedule
from prefect.settings import get_current_settings
from prefect.types.entrypoint import EntrypointType

from flows.errors import InputError
from flows.formatting import escape_control_characters
from flows.input_file import list_time_zones
from flows.orchestration import credentials
from flows.orchestration.connection import check_user_server
from flows.orchestration.deployments import DeploymentConfig
from flows.orchestration.pages import PREFIX
from flows.orchestration.served_flows import ServedFlow
from flows.orchestration.server import Server, launch_dedicated_server
from flows.outputs.served_directory import acquire_serve_lock

_POLL_INTERVAL_S = 3.0
_GRACE_S = 10.0  # for a cancelled run to end
_RETAINED_RUN_COUNT = 500
_RETENTION_RANGE_S = (2 * 3600.0, 30 * 86400.0)


class _ServingRunner(Runner):
    """Starts each run without arguments, because a served flow reads its parameters from the API.

    Prefect binds parameters before its engine starts, so an unknown name would end as Crashed, with no cause. It has no
    public hook for this. If the private one changes, only that case is lost.
    """

    async def __aenter__(self) -> Self:
        await super().__aenter__()
        with suppress(AttributeError):
            poller: Any = self._scheduled_run_poller
            resolve_starter = poller._resolve_starter

            def resolve_without_parameters(flow_run: FlowRun) -> Any:
                flow_run.parameters = {}
                return resolve_starter(flow_run)

            poller._resolve_starter = resolve_without_parameters
        return self


def parse_schedule(cron: str, time_zone: str) -> Schedule:
    """Build a schedule from the options --cron and --time-zone, or raise `InputError`."""
    if time_zone not in list_time_zones():
        raise InputError(f"--time-zone: there is no zone '{time_zone}'. Write it like Europe/Berlin.")
    try:
        _compute_retention_s(schedule := Cron(cron, timezone=time_zone))
    except ValueError:
        hint = 'Give minute, hour, day, month and weekday, in quotes: "*/15 * * * *".'
        raise InputError(f"--cron: '{cron}' is not a schedule that ever comes due. {hint}") from None
    return schedule


def serve_site(config: DeploymentConfig, schedule: Schedule, port: int | None, run_now: bool) -> None:
    """Serve the flows of `config` until SIGINT or SIGTERM, on the user's server or on a dedicated one at `port`."""
    with acquire_serve_lock(config.output_directory), ExitStack() as stack:
        server, login_hint = None, None
        if get_current_settings().api.url:
            if port is not None:
                raise InputError("--port is for Joulery's own server. Leave it out, or unset PREFECT_API_URL.")
            check_user_server()
        else:
            auth_string, login_hint = _resolve_password(config.output_directory)
            typer.echo("Starting Prefect's server", err=True)
            server = stack.enter_context(
                launch_dedicated_server(config.output_directory, port, auth_string, _compute_retention_s(schedule))
            )
            # A run's process must have them before it imports Prefect, or its threads start a temporary server.
            os.environ.update({"PREFECT_API_URL": server.api_url, credentials.CLIENT_AUTH_VARIABLE: auth_string})
            stack.enter_context(server.configure_clients())
        asyncio.run(_run_runner(config, schedule, run_now, server, login_hint))


def _resolve_password(output_directory: Path) -> tuple[str, str]:
    """Return the dedicated server's password, and a sentence that tells the user where to find it."""
    if auth_string := credentials.get_configured_auth_string():
        return auth_string, f"Log in with the value of {credentials.SERVER_AUTH_VARIABLE}."
    path = credentials.find_password_file(output_directory)
    return credentials.load_or_create_password(path), f"Log in with the whole line in the password file {path}"


async def _run_runner(
    config: DeploymentConfig, schedule: Schedule, run_now: bool, server: Server | None, login_hint: str | None
) -> None:
    runner = _ServingRunner(name="joulery", limit=1, query_seconds=_POLL_INTERVAL_S, prefetch_seconds=_POLL_INTERVAL_S)
    await _register_flows(runner, config, schedule, run_now, server)
    _redirect_interrupts(runner.handle_sigterm)
    runner_task = asyncio.create_task(runner.start())
    typer.echo(f"Prefect's UI: {server.address if server else get_current_settings().ui_url}")
    if login_hint:
        typer.echo(escape_control_characters(login_hint))
    if server:
        typer.echo(f"Reports: {server.address}{PREFIX}/ (the user name is the part before the password's colon)")
    description = f"'{schedule.cron}' ({schedule.timezone})"
    typer.echo(
        escape_control_characters(
            f"Planning {config.site} at {description}, into {config.output_directory}. Ctrl-C stops."
        )
    )
    while not (runner_task.done() or runner.stopping or (server and server.has_stopped)):
        await asyncio.wait([runner_task], timeout=0.5)
    if server and server.has_stopped:
        runner.pause_on_shutdown = False
        runner_task.cancel()
    else:
        await asyncio.wait([runner_task], timeout=_GRACE_S)
    for run in multiprocessing.active_children():
        run.kill()  # compiled code handles no signal, and a run directory is never half written
    await asyncio.wait([runner_task])
    if server:
        server.check_running()
    runner_task.result()


async def _register_flows(
    runner: Runner, config: DeploymentConfig, schedule: Schedule, run_now: bool, server: Server | None
) -> None:
    async with get_client() as client:
        deployment_ids: list[UUID] = []
        for deployment in config.list_deployments():
            description = deployment.description
            if server:
                description += f"\n\n[Current plan]({PREFIX}/current), [history of runs]({PREFIX}/)"
            deployment_id = await runner.aadd_flow(
                ServedFlow(config, deployment, server.address if server else None).build_flow(),
                name=deployment.name,
                description=description,
                schedule=None if deployment_ids else schedule,
                parameters=deployment.parameters,
                enforce_parameter_schema=False,  # a run validates its parameters, and its messages name the cause
                entrypoint_type=EntrypointType.MODULE_PATH,
            )
            update = DeploymentUpdate(parameter_openapi_schema=deployment.form_schema)
            await client.update_deployment(deployment_id, update)
            deployment_ids.append(deployment_id)
        for stored in await client.read_deployments() if server else ():
            if stored.name.endswith(config.name) and stored.id not in deployment_ids:  # nothing would start its runs
                await client.delete_deployment(stored.id)
        if run_now:
            await client.create_flow_run_from_deployment(deployment_ids[0])


def _redirect_interrupts(handler: Callable[..., None]) -> None:
    """A terminal's Ctrl-C would also reach the run's process, which can hang if it is cancelled while it crashes.

    That process inherits this thread's mask, so the signal is blocked here and an idle thread receives it.
    """
    signal.signal(signal.SIGINT, handler)
    threading.Thread(target=threading.Event().wait, daemon=True).start()
    resource_tracker.ensure_running()  # starting it later would lift the mask
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])


def _compute_retention_s(schedule: Schedule) -> float:
    """How long the dedicated server keeps a run, so that its database has the same size on any schedule."""
    dates = asyncio.run(
        CronSchedule(cron=schedule.cron or "", timezone=schedule.timezone).get_dates(_RETAINED_RUN_COUNT)
    )
    shortest_s, longest_s = _RETENTION_RANGE_S
    return min(max((dates[-1] - dates[0]).total_seconds(), shortest_s), longest_s)
