"""The result of `[workflows]`."""

from pydantic import Field

from flows.records import Frame, Record
from flows.workloads.base import WorkloadResult
from flows.workloads.deferral import DeferralMetrics
from simcore.arrays import Strings
from simcore.steps import StepPower


class MethodMetrics(Record):
    """A row of methods.csv. The replay quantiles are NaN if there are no replays."""

    method: str
    makespan_s: float
    energy_j: float
    killed: int
    replay_p10_s: float
    replay_p50_s: float
    replay_p90_s: float


class WorkflowsMetrics(Record):
    """The section's entries in summary.json.

    `methods` starts with the selected method. `policies` has the same rows by name, as in the other sections.
    """

    makespan_s: float
    lower_bound_s: float | None
    gap: float | None
    method: str
    found_by: str
    fallback: str | None
    solve_s: float
    tasks: int
    vms: int
    energy_j: float
    peak_w: float
    finish_s_by_workflow: dict[str, float]
    methods: list[MethodMetrics]
    policies: dict[str, dict[str, int | float]]
    deferral: DeferralMetrics | None = Field(exclude_if=lambda deferral: deferral is None, default=None)


class BudgetMakespans(Record):
    """The makespans of the schedule that starts now, of business as usual, and of the plan's slowest replay."""

    horizon_s: float
    baseline_s: float
    slowest_replay_s: float


class ScheduleTimeline(Record):
    """The data of a Gantt chart.

    Attributes:
        attempts: The columns start_s, end_s and row: one run for each task, followed by the killed attempts.
        vm_names: The VM of each value of `row`.
        power: The power of all attempts.
    """

    attempts: Frame
    vm_names: Strings
    power: StepPower


class WorkflowsResult(WorkloadResult):
    """The schedule and its baselines.

    Attributes:
        timelines: The selected method, FCFS and the user's policies, by name.
        task_groups: Each task's workflow and level in the graph. None if there are too many tasks to draw as bars.
        noise: The relative spread of the replayed runtimes.
        victim: Which tasks a falling cap kills.
        transfer_bytes_per_s: The bandwidth of an edge. None if no transfer takes time.
        makespans: Set if there was a budget.
    """

    metrics: WorkflowsMetrics
    cap: StepPower
    timelines: dict[str, ScheduleTimeline]
    task_groups: Frame | None
    noise: float
    victim: str
    transfer_bytes_per_s: float | None
    makespans: BudgetMakespans | None
