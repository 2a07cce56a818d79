"""The result of `[batch]`."""

from typing import Any

from pydantic import Field

from flows.records import Frame, Record
from flows.workloads.base import WorkloadResult
from flows.workloads.deferral import DeferralMetrics
from optim.caps import Window
from optim.reservation import ReservationSchedule
from simcore.arrays import Floats
from simcore.batch.scenario import NodeType
from simcore.steps import StepPower

RESERVATIONS = "reservations"  # the name of the policy that the exports enforce
CONTROLLER = "controller"  # the name of the policy that `joulery control` enforces
ENFORCED_POLICIES = (RESERVATIONS, CONTROLLER)
RECORDED = "recorded"  # the name of the policy that replays the log's start times
USER = "user"  # the name of the policy that the key `user_policy` gives
ENERGY_SCOPE = "idle nodes included, PUE excluded"
TIME_BIN_COUNT = 360  # of the charts, from time 0 to the headline policy's makespan


class SolverMetrics(Record):
    """How often the model was solved and improved on the heuristic. `fallbacks` counts decisions by reason."""

    solves: int
    improved: int
    mean_improvement: float | None
    fallbacks: dict[str, int]


class NodeTypeControls(Record):
    """The exported settings of one node type.

    Attributes:
        cap_w: The exported power limit of a device. Infinite if there is none.
        policy_cap_w: The mean cap at which the selected policy ran the devices.
        nodes: The node count.
        busy_w: The maximum power of a node that may run jobs.
        reserved_w: The power of a reserved node.
        sleeps: Whether reserved nodes are powered down.
    """

    device: str | None
    device_cap_w: int | None
    node_names: str | None
    name: str
    cap_w: float
    policy_cap_w: float
    nodes: int
    busy_w: float
    reserved_w: float
    sleeps: bool


class ControlMetrics(Record):
    """The log replayed as Slurm would run it under the exports: one device cap per node type, and reservations.

    Attributes:
        log_end_s: The end of the log, from its time 0.
        log_end: The same, as the tables label times.
        mean_wait_s: The section's `mean_wait_s`.
        never_ran: The section's `never_ran`.
        timed_out: The jobs that the device caps slow past their time limits.
        job_energy_j: The sum of energy_j in jobs.csv, which excludes idle nodes and PUE.
        policy_job_energy_j: The same sum under the selected policy.
    """

    node_types: list[NodeTypeControls]
    log_end_s: float
    log_end: str | int | float
    mean_wait_s: float
    never_ran: int
    timed_out: int
    job_energy_j: float
    policy_job_energy_j: float


class BaselineMetrics(Record):
    """The recorded schedule beside its simulation: EASY with no limit and no cap. They differ by the simulator's error.

    Attributes:
        energy_saving: The fraction of the recorded energy that the headline policy saves, over a common time span.
        simulator_energy_saving: The same for the simulation. It is part of `energy_saving`, and no effect of the plan.
    """

    recorded_wait_s: float
    simulated_wait_s: float
    energy_saving: float
    simulator_energy_saving: float


class BatchMetrics(Record):
    """The section's entries in summary.json.

    Attributes:
        policy: The headline policy, which the waits, the energy and the peak describe.
        selected_policy: The policy that `model` and the shed curve describe.
        energy_j: From time 0 to `makespan_s`. It includes idle nodes, and excludes PUE.
        running_jobs: The jobs that may be running now.
        pending_jobs: The jobs that are waiting now, including held ones.
        baseline: None unless the log has start times.
        model_error: The calibration's mean absolute error against the meter, as a fraction. None without one.
        admission_margin: The fraction that the controller, or else the selected policy, added to predicted job power to
            hold the limit. None if it had to admit every job at the highest measured power.
        controls: Absent unless `policy` is `RESERVATIONS`.
        deferral: Absent unless the log's jobs were replayed with `max_delay` and a cost signal.
    """

    policy: str
    selected_policy: str
    jobs: int
    mean_wait_s: float
    p95_wait_s: float
    max_wait_s: float
    mean_turnaround_s: float
    makespan_s: float
    energy_j: float
    peak_w: float
    rows: int
    left_out: dict[str, int]
    never_ran: int
    running_jobs: int
    pending_jobs: int
    time_limits: dict[str, Any]
    job_power: dict[str, int]
    time_0: str | int | float
    node_types: list[NodeType]
    model: SolverMetrics
    shed_window: Window | None
    baseline: BaselineMetrics | None
    model_error: float | None
    admission_margin: float | None
    controls: ControlMetrics | None = Field(exclude_if=lambda controls: controls is None, default=None)
    deferral: DeferralMetrics | None = Field(exclude_if=lambda deferral: deferral is None, default=None)


class PolicyProfile(Record):
    """The distributions of a policy that ran at least one job.

    Attributes:
        queue_lengths: The mean number of waiting jobs in each of `TIME_BIN_COUNT` bins.
        wait_percentiles_s: The percentiles 0 to 100 of the wait.
        job_energy_j: The energy of all jobs.
        other_energy_j: The energy of idle, sleeping and booting nodes.
    """

    queue_lengths: Floats
    wait_percentiles_s: Floats
    job_energy_j: float
    other_energy_j: float


class BudgetComparison(Record):
    """The mean times under business as usual, which are NaN if no job ran."""

    baseline_wait_s: float
    baseline_turnaround_s: float


class HorizonSetpoints(Record):
    """What the exports enforce from now on.

    Attributes:
        horizon_s: The time from now until the exports expire.
        max_duration_s: The longest time limit. A job that starts in the horizon may run this far past it.
        reservations: The reserved nodes, from now. They are exported up to `horizon_s` + `max_duration_s`.
    """

    horizon_s: float
    max_duration_s: float
    reservations: ReservationSchedule


class BatchResult(WorkloadResult):
    """The replays of the job log. In left_out.csv, the last `metrics.never_ran` rows are valid jobs that never ran.

    Attributes:
        profiles: By policy.
        savings: By policy, the fraction of energy saved against recorded, or else easy. Empty if neither ran.
        upper_power: The calibration's upper bound of `power`. None without one.
        recapped_counts: By policy, the jobs whose cap was changed because it did not fit the limit.
        truncated_pass_counts: By policy, the passes over the queue that stopped at `backfill_depth`.
        curve_points: Samples of a few cap curves. None without a sweep.
        curve_count: The number of fitted cap curves.
        time_of_day_s: The local time of day at time 0. None if the log has no dates.
        horizon: The reservations to export.
        needs_node_names: Whether there is a finite limit, and no `node_names` to export the reservations for.
        comparison: Set if there was a budget.
    """

    metrics: BatchMetrics
    cap: StepPower
    profiles: dict[str, PolicyProfile]
    savings: dict[str, float]
    upper_power: StepPower | None
    recapped_counts: dict[str, int]
    truncated_pass_counts: dict[str, int]
    curve_points: Frame | None
    curve_count: int
    time_of_day_s: float | None
    horizon: HorizonSetpoints
    needs_node_names: bool
    comparison: BudgetComparison | None

    def compute_net_saving(self, policy: str) -> float:
        """Return the fraction of the baseline's energy that `policy` saves, without the simulator's error."""
        return self.savings[policy] - (self.simulator_saving or 0.0)
