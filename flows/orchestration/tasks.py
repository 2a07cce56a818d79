"""The steps of a run as Prefect tasks. Prefect derives the graph from the states that pass between them."""

from collections.abc import Callable
from typing import Any

from prefect import Task, task
from prefect.cache_policies import NO_CACHE
from prefect.serializers import Serializer
from prefect.states import State
from prefect.utilities.annotations import opaque, quote

from flows import steps
from flows.errors import TransientError
from flows.orchestration.artifacts import publish_artifacts
from flows.orchestration.cache import SERIALIZER_TYPE, deserialize_record, prepare_entry, serialize_record
from flows.orchestration.direct_calls import RETRY_DELAYS_S
from flows.publishing import write_results
from flows.site.allocation import allocate_power
from flows.site.battery_operation import operate_site_battery
from flows.site.exports import build_exports
from flows.site.verdict import validate_site
from flows.sweep.inputs import ingest_scenarios
from flows.sweep.sweep import confirm_run, write_comparison
from flows.training import train_model


class RecordSerializer(Serializer):
    """Serializes the `Record` of a cached task.

    Prefect's JSON serializer accepts an altered record, and imports the class named by any "__class__" key, which a
    user's data may contain.
    """

    type: str = SERIALIZER_TYPE

    def dumps(self, obj: Any) -> bytes:
        return serialize_record(obj)

    def loads(self, blob: bytes) -> Any:
        return deserialize_record(blob)


def _is_transient(task: object, task_run: object, state: State) -> bool:
    return isinstance(state.data, TransientError)


_RETRIES: dict[str, Any] = {
    "retries": len(RETRY_DELAYS_S),
    "retry_delay_seconds": RETRY_DELAYS_S,
    "retry_condition_fn": _is_transient,
}


def _define_task(step: Callable[..., Any], run_name: str, **options: Any) -> Task:
    return task(task_run_name=run_name, cache_policy=NO_CACHE, persist_result=False, **options)(step)


TASKS = {
    step_task.fn: step_task
    for step_task in (
        _define_task(steps.fetch_sources, "fetch {section.name}", **_RETRIES),
        _define_task(steps.read_traces, "ingest {section.name}"),
        _define_task(steps.load_inputs, "check {section.name}"),
        _define_task(steps.load_power_inputs, "ingest power"),
        _define_task(steps.run_analysis, "analyze {section.name}"),
        _define_task(steps.forecast_load, "forecast {section.name}"),
        _define_task(train_model, "train model"),
        _define_task(allocate_power, "allocate power to {name}"),
        _define_task(steps.run_workload, "plan {section.name}"),
        _define_task(steps.optimize_plan, "optimize {section.name}"),
        _define_task(steps.simulate_policies, "simulate {section.name}"),
        _define_task(steps.build_result, "tabulate {section.name}"),
        _define_task(operate_site_battery, "operate battery"),
        _define_task(validate_site, "validate site"),
        _define_task(steps.score_previous_forecast, "score previous forecast"),
        _define_task(build_exports, "export"),
        _define_task(write_results, "write run directory"),
        _define_task(publish_artifacts, "publish artifacts"),
        _define_task(ingest_scenarios, "ingest scenarios", **_RETRIES),
        _define_task(confirm_run, "{name}"),
        _define_task(write_comparison, "write comparison"),
    )
}


class TaskCaller:
    """Calls each step as its task, in the flow's thread.

    A task runner's threads would not stop on Ctrl-C, and concurrent steps would change what a solver finds within its
    time limit.

    Attributes:
        use_cache: Whether the tasks in `CACHED_STEPS` use the result cache.
        task_run_count: How many task runs it has started.
    """

    def __init__(self, use_cache: bool) -> None:
        self.use_cache, self.task_run_count = use_cache, 0
        self._results: dict[int, tuple[object, State]] = {}  # by id; the reference prevents reuse of an id

    def __call__(self, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.task_run_count += 1
        step_task, entry = TASKS[step], prepare_entry(step, [*args, *kwargs.values()]) if self.use_cache else None
        if entry:
            step_task = step_task.with_options(
                cache_key_fn=lambda *_: entry.key,
                persist_result=True,
                result_storage=entry.directory,
                result_serializer=RecordSerializer(),
            )
        members = [item for arg in args if isinstance(arg, dict) for item in arg.values() if id(item) in self._results]
        upstream = [*map(self._wrap_argument, members)]
        state = step_task(*map(self._wrap_argument, args), **kwargs, wait_for=upstream, return_state=True)
        if (result := state.result()) is not None:
            self._results[id(result)] = result, state
        if entry:
            entry.finalize(result)
        return result

    def _wrap_argument(self, value: object) -> object:
        """Pass a task's result as its state. Prefect would search a plain argument for results, which takes seconds."""
        return opaque(self._results[id(value)][1]) if id(value) in self._results else quote(value)
