"""The flow of a served deployment: it validates its parameters, runs, and adds its report to the history."""

import shlex
from dataclasses import dataclass
from datetime import datetime
from typing import Any
from uuid import UUID

import typer
from prefect import Flow, get_client, get_run_logger, task
from prefect.artifacts import create_markdown_artifact
from prefect.client.schemas.objects import FlowRun, State
from prefect.runtime import flow_run
from prefect.states import Completed, Running

from flows.comparison.page import build_comparison_sections
from flows.errors import InputError
from flows.formatting import escape_control_characters
from flows.orchestration import pages
from flows.orchestration.deployments import Deployment, DeploymentConfig
from flows.orchestration.flow_run import run_steps
from flows.orchestration.site_flows import run_scheduled_plan
from flows.outputs import history
from flows.outputs.run import REPORT, Run
from flows.outputs.served_directory import create_run_lock
from flows.report.digest import render_markdown
from flows.runner import execute_run


@dataclass(frozen=True)
class ServedFlow:
    """The runs of one deployment.

    Attributes:
        config: The arguments of `joulery serve`.
        deployment: The deployment.
        address: The URL of the dedicated server. None on the user's server, which cannot serve reports.
    """

    config: DeploymentConfig
    deployment: Deployment
    address: str | None

    def build_flow(self) -> Flow:
        """Return the Prefect flow. It reads its parameters from the API, and validates them itself."""

        def run_served_flow(
            seed: Any = None, cache: Any = None, cap_w: Any = None, overrides: Any = None, settings: Any = None
        ) -> Run:
            return self._run_flow(_read_parameters())

        hooks: Any = [_print_final_state]
        return Flow(
            run_served_flow,
            name=self.deployment.flow_name,
            validate_parameters=False,
            persist_result=False,
            on_completion=hooks,
            on_failure=hooks,
            on_crashed=hooks,
        )

    def _run_flow(self, parameters: dict[str, Any]) -> Run:
        config = self.config
        if self.address:  # the top of the log is the first thing that a run's page shows
            get_run_logger().info("Report, once written: %s%s/flow-runs/%s", self.address, pages.PREFIX, flow_run.id)
        if self.deployment.kind == history.SCHEDULED:
            parsed = config.parse_scheduled_parameters(parameters)
            return run_scheduled_plan(config.site, config.output_directory, parsed.seed, parsed.cache, self._keep_run)
        if self.deployment.kind == history.WHAT_IF:
            run_config = config.configure_what_if_run(parameters)
        else:
            run_config = config.configure_section_run(self.deployment.section_name, parameters)
        with create_run_lock(config.output_directory):  # it reads the published run, and writes the history
            return run_steps(execute_run, run_config, run_config.use_cache, self._keep_run)

    def _keep_run(self, run: Run) -> str | None:
        """Add `run` to the history, link the flow run to it, and return the URL of its report if it is served."""
        directory, kind, logger = self.config.output_directory, self.deployment.kind, get_run_logger()
        try:
            baseline = history.keep_published_run(directory) if kind == history.WHAT_IF else None
            kept = history.keep_run(
                directory,
                run.folder,
                kind=kind,
                name=flow_run.name,
                flow_run_id=flow_run.id,
                passed=run.passed,
                baseline_id=baseline.id if baseline else None,
            )
            if baseline:
                _publish_comparison(baseline, kept)
        except InputError as error:  # the plan is already published
            logger.warning("%s", error)
            return None
        if not self.address:
            logger.info("Report: %s", kept.directory / REPORT)
            if baseline:
                logger.info(
                    "Comparison: joulery compare %s", shlex.join([str(baseline.directory), str(kept.directory)])
                )
            return None
        paths = {"Report": pages.format_report_path(kept.id)}
        if baseline:
            paths["Comparison with the current plan"] = pages.format_comparison_path(baseline.id, kept.id)
        paths["History of runs"] = f"{pages.PREFIX}/"
        # A link without a host also holds at the other end of a tunnel.
        links = "\n".join(f"- [{label}]({path})" for label, path in paths.items())
        create_markdown_artifact(links, key="report", description=links)
        for label, path in paths.items():
            logger.info("%s: %s%s", label, self.address, path)
        return f"{self.address}{paths['Report']}"


def _read_parameters() -> dict[str, Any]:
    """Read the flow run's parameters, as a task run that is recorded at once, and not seconds later through events.

    Prefect's UI counts a run's task runs only once, when it first sees the run in progress. If there are none, it
    covers the graph until the page is reloaded.
    """
    with get_client(sync_client=True) as client:
        run_id = UUID(flow_run.id)
        task_run = client.create_task_run(task(_read_parameters), run_id, "0", name="read parameters", state=Running())
        parameters = client.read_flow_run(run_id).parameters
        client.set_task_run_state(task_run.id, Completed())
    return parameters


def _publish_comparison(*runs: history.KeptRun) -> None:
    """Publish the verdicts, the first measures and the settings that differ, which the user's server can show too."""
    urls = [pages.format_report_path(run.id) for run in runs]
    sections = build_comparison_sections([run.directory for run in runs], [*map(pages.format_label, runs)], urls)
    create_markdown_artifact("\n\n".join(map(render_markdown, sections[:3])), key="comparison")


def _print_final_state(flow: Flow, flow_run: FlowRun, state: State) -> None:
    cause = (state.message or "").partition("encountered an exception: ")[2] or state.message
    line = f"{datetime.now():%Y-%m-%d %H:%M:%S} {flow.name} '{flow_run.name}': {state.name}"
    typer.echo(escape_control_characters(f"{line}. {cause}" if cause else line))
