"""What every flow does around its tasks: it connects, logs progress, publishes artifacts and sets its final state."""

import logging
import sys
from collections.abc import Callable
from contextvars import copy_context
from typing import TYPE_CHECKING, Any, Self, cast

from prefect import Flow, get_client, get_run_logger
from prefect.client.schemas.filters import FlowRunFilter
from prefect.context import FlowRunContext, TaskRunContext
from prefect.events import emit_event
from prefect.runtime import flow_run
from tenacity import retry, retry_if_result, stop_after_delay, wait_fixed

from flows import progress
from flows.orchestration.arguments import bind_arguments, narrow_form_fields, validate_arguments
from flows.orchestration.artifacts import ProgressArtifactHandler, publish_artifacts
from flows.orchestration.connection import connect_to_server, is_history_requested, is_server_temporary
from flows.orchestration.direct_calls import DirectCaller
from flows.orchestration.tasks import TaskCaller
from flows.outputs.run import REPORT, FailedPlanError, Run
from flows.run_config import RunConfig
from flows.sections import Call
from flows.site.site_file import Site

PASSED_EVENT, FAILED_EVENT = "joulery.plan.passed", "joulery.plan.failed"

type KeepRun = Callable[[Run], str | None]  # returns the URL of the run's report, if it is served


class JouleryFlow[**Parameters](Flow[Parameters, Run]):
    """A flow that validates its arguments, and uses Prefect's engine and a server only if the call requires them.

    Attributes:
        check_arguments: Called with the validated arguments as keywords. It raises `InputError` for invalid ones.
        is_always_recorded: Whether every call is a flow run, on a temporary server if the user has none.
    """

    check_arguments: Callable[..., object]
    is_always_recorded: bool

    if not TYPE_CHECKING:  # a type checker keeps Prefect's overloads, which have the parameters of the function

        def __call__(self, *args: Any, return_state: bool = False, wait_for: Any = None, **kwargs: Any) -> Any:
            arguments = bind_arguments(self.fn, args, kwargs)
            self.check_arguments(**(validated_arguments := validate_arguments(self.fn, arguments)))
            if not (return_state or wait_for or self._requires_engine()):
                return self.fn(**validated_arguments)
            with connect_to_server():
                return super().__call__(**arguments, return_state=return_state, wait_for=wait_for)

    def with_options(self, **options: Any) -> Self:
        """Return a copy with other `options`, as Prefect does, but of this class."""
        flow = cast(Self, super().with_options(**options))
        flow.__class__, flow.parameters = type(self), self.parameters
        flow.check_arguments, flow.is_always_recorded = self.check_arguments, self.is_always_recorded
        return flow

    def _requires_engine(self) -> bool:
        """Return whether a call must be recorded, or this flow has an option that only Prefect's engine implements."""
        hooks = [*self.on_running_hooks, *self.on_completion_hooks, *self.on_failure_hooks]
        hooks += [*self.on_cancellation_hooks, *self.on_crashed_hooks]
        has_engine_options = any([hooks, self.retries, self.timeout_seconds, self.persist_result, self.log_prints])
        is_nested = bool(FlowRunContext.get() or TaskRunContext.get())
        return self.is_always_recorded or has_engine_options or is_nested or is_history_requested()


def define_flow[**Parameters](
    check_arguments: Callable[..., object], is_always_recorded: bool = False
) -> Callable[[Callable[Parameters, Run]], JouleryFlow[Parameters]]:
    """Return a decorator that makes a `JouleryFlow`. Its result is the run directory, so it is not persisted."""

    def create_flow(function: Callable[Parameters, Run]) -> JouleryFlow[Parameters]:
        flow: JouleryFlow[Parameters] = JouleryFlow(function, persist_result=False)
        flow.check_arguments, flow.is_always_recorded = check_arguments, is_always_recorded
        narrow_form_fields(flow.parameters.properties)
        return flow

    return create_flow


def is_flow_run_active() -> bool:
    """Return whether the caller is within a flow run, which a server records."""
    return FlowRunContext.get() is not None


def run_steps[Config](
    execute: Callable[[Config, Call], Run], config: Config, use_cache: bool, keep_run: KeepRun | None = None
) -> Run:
    """Call `execute` so that each of its steps is a task of the current flow run or, without one, a direct call.

    Args:
        execute: Computes and writes the run.
        config: Its configuration.
        use_cache: Whether the steps use the result cache.
        keep_run: Called in a flow run with the finished run, whether or not it passed.

    Raises:
        FailedPlanError: If the run did not pass.
    """
    if is_flow_run_active():
        run = _run_tasks(execute, config, use_cache, keep_run)
    else:
        run = execute(config, DirectCaller(use_cache))
    if not run.passed:
        raise FailedPlanError(run)
    return run


def _run_tasks[Config](
    execute: Callable[[Config, Call], Run], config: Config, use_cache: bool, keep_run: KeepRun | None
) -> Run:
    call = TaskCaller(use_cache)
    try:
        with (
            progress.attach_handler(progress.logger, _RunLogHandler()),
            progress.attach_handler(progress.run_logger, ProgressArtifactHandler()),
        ):
            call(publish_artifacts, run := execute(config, call))
        report_url = keep_run(run) if keep_run else None
        if isinstance(config, RunConfig) and config.site:
            _emit_verdict(run, config.site, report_url)
    finally:
        # A temporary server ends with this process, and would lose the task runs that it has not yet recorded.
        if is_server_temporary() and isinstance(sys.exception(), Exception | None):
            _wait_until_recorded(call.task_run_count)
    return run


def _emit_verdict(run: Run, site: Site, report_url: str | None) -> None:
    """A flow run's state does not tell an automation whether the plan failed, or its input was invalid."""
    emit_event(
        PASSED_EVENT if run.passed else FAILED_EVENT,
        resource={
            "prefect.resource.id": f"joulery.site.{site.path.absolute()}",
            "prefect.resource.name": site.title,
            "joulery.flow": flow_run.flow_name,
        },
        payload={"failures": list(run.failures), "report": report_url or str(run.folder.absolute() / REPORT)},
    )


@retry(
    retry=retry_if_result(lambda is_recorded: not is_recorded),
    wait=wait_fixed(0.2),
    stop=stop_after_delay(15),
    retry_error_callback=bool,
)
def _wait_until_recorded(task_run_count: int) -> bool:
    this_run, page_size = FlowRunFilter.model_validate({"id": {"any_": [flow_run.id]}}), 200
    with get_client(sync_client=True) as client:
        offsets = range(0, task_run_count, page_size)
        pages = (client.read_task_runs(flow_run_filter=this_run, limit=page_size, offset=offset) for offset in offsets)
        return sum(bool(run.state and run.state.is_final()) for page in pages for run in page) >= task_run_count


class _RunLogHandler(logging.Handler):
    """Forwards progress to the flow run's log, from any thread."""

    def __init__(self) -> None:
        super().__init__()
        self._logger, self._context = get_run_logger(), copy_context()
        self.addFilter(progress.RateLimitFilter())

    def emit(self, record: logging.LogRecord) -> None:
        # A worker thread's context has no API URL, so Prefect would start a second server, without a password.
        self._context.run(self._logger.info, "%s", record.getMessage())
