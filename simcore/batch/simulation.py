"""Initializes the batch engine from a scenario, and extracts its results."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from joulery_values.display import format_record
from joulery_values.times import restore_dates
from simcore.arrays import Bools, Floats
from simcore.batch.scenario import Jobs, NodeType, Scenario, quantize_watts
from simcore.batch.state import DONE, MAX_NODES, REJECTED, WAITING, Engine
from simcore.jit import INFINITE_TIME, NONE, allocate_record
from simcore.linked_list import EMPTY_LIST
from simcore.steps import StepPower

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class Outcome:
    """The results of a batch simulation. Arrays have a value for each job; results are NaN for a job that never ran.

    Attributes:
        submit_s: The submission time in seconds.
        start_s: The start time in seconds, after any boot.
        end_s: The completion time in seconds.
        cap_w: The time-averaged power cap in watts.
        job_energy_j: The energy in joules.
        refused: Whether the job was rejected because it could never start.
        power: The total power of all nodes, which is 0 W after the last job ends.
        admitted_power: The power at `Jobs.scale`, if `power` is at a different `Jobs.mean_scale`. See `upper_power`.
    """

    submit_s: Floats
    start_s: Floats
    end_s: Floats
    cap_w: Floats
    job_energy_j: Floats
    refused: Bools
    power: StepPower
    admitted_power: StepPower | None = None

    __repr__ = format_record

    @property
    def upper_power(self) -> StepPower:
        """The total power at the watts at which the jobs were admitted. The limit applies to this series."""
        return self.power if self.admitted_power is None else self.admitted_power

    @property
    def ran(self) -> Bools:
        """The mask of the jobs that completed."""
        return ~np.isnan(self.end_s)

    @property
    def wait_s(self) -> Floats:
        """The time from submission to start, for each completed job."""
        return (self.start_s - self.submit_s)[self.ran]

    @property
    def turnaround_s(self) -> Floats:
        """The time from submission to completion, for each completed job."""
        return (self.end_s - self.submit_s)[self.ran]

    @property
    def makespan_s(self) -> float:
        """The completion time of the last job."""
        return float(self.power.times_s[-1])

    @property
    def energy_j(self) -> float:
        """The energy of all nodes from time 0 to `makespan_s`."""
        return float(self.power.integrate_energy_j(self.makespan_s))

    def to_frame(self, jobs: Jobs | None = None) -> pd.DataFrame:
        """Return one row for each job.

        Args:
            jobs: The simulated jobs, whose pandas index and dates the frame then has.

        Returns:
            The columns `submit_s`, `start_s`, `end_s`, `wait_s`, `cap_w`, `energy_j` and `refused`. If `jobs` has
            dates, the first three are the dates `submit`, `start` and `end`.
        """
        import pandas as pd

        times = {"submit_s": self.submit_s, "start_s": self.start_s, "end_s": self.end_s}
        if jobs and jobs.calendar:
            times = {
                name.removesuffix("_s"): restore_dates(seconds + jobs.origin_s, jobs.calendar)
                for name, seconds in times.items()
            }
        results = {"wait_s": self.start_s - self.submit_s, "cap_w": self.cap_w, "energy_j": self.job_energy_j}
        return pd.DataFrame({**times, **results, "refused": self.refused}, index=jobs.index if jobs else None)


def create_engine(scenario: Scenario) -> Any:
    """Return an `Engine` record for `scenario` at time 0, with every node idle and awake, in an array of length one."""
    memory = allocate_record(Engine)
    engine = memory[0]
    engine["queue"] = EMPTY_LIST
    engine["pool_count"], engine["floor_w"] = len(scenario.node_types), scenario.floor_w
    for pool, node_type in zip(engine["pools"], scenario.node_types, strict=False):
        _fill_pool(pool, node_type)
    for curve, curve_levels in zip(engine["curves"], scenario.curves, strict=False):
        curve["count"] = len(curve_levels.cap_w)
        levels = curve["levels"][: curve["count"]]
        levels["cap_w"], levels["power_w"] = curve_levels.cap_w, curve_levels.power_w
        levels["speed"] = np.divide(curve_levels.runtime_s[-1], curve_levels.runtime_s)
    _fill_jobs(engine, scenario.jobs)
    _fill_limit(engine, scenario.limit.times_s, quantize_watts(scenario.limit.watts) - scenario.floor_w)
    return memory


def iter_waiting_jobs(engine: Any) -> Iterator[int]:
    """Yield the indices of the waiting jobs in arrival order, skipping jobs that start during the iteration."""
    index, jobs = int(engine["queue"]["first"]), engine["jobs"]
    while index != NONE:
        if jobs[index]["phase"] == WAITING:
            yield index
        index = int(jobs[index]["after"])


def build_outcome(memory: Any) -> Outcome:
    """Return the results of the finished engine in `memory`, the array from `create_engine`."""
    engine = memory[0]
    jobs, samples = engine["jobs"][: engine["job_count"]], engine["samples"][: engine["sample_count"]]
    ran = jobs["phase"] == DONE
    start_s, end_s, cap_ws, energy_j = (
        np.where(ran, jobs[field], np.nan) for field in ("start_s", "since_s", "cap_ws", "energy_j")
    )
    makespan_s = end_s.max(initial=0.0, where=ran)
    sample_count = np.searchsorted(samples["time_s"], makespan_s)
    power = StepPower(
        np.r_[samples["time_s"][:sample_count], makespan_s], np.r_[samples["total_w"][:sample_count], 0.0]
    )
    cap_w = cap_ws / (end_s - start_s)
    return Outcome(jobs["submit_s"].copy(), start_s, end_s, cap_w, energy_j, jobs["phase"] == REJECTED, power)


def _fill_pool(pool: Any, node_type: NodeType) -> None:
    pool["nodes"] = pool["free"] = pool["awake"] = pool["idle_groups"][0]["nodes"] = node_type.count
    pool["idle_group_count"], pool["sleep_after_s"] = 1, node_type.sleep_after_s
    pool["idle_w"], pool["base_w"] = quantize_watts(node_type.idle_w), node_type.base_w
    pool["boot_w"] = quantize_watts(
        max(node_type.idle_w, node_type.boot_w) if node_type.can_sleep else node_type.idle_w
    )
    pool["boot_s"] = node_type.boot_s if node_type.can_sleep else 0.0


def _fill_jobs(engine: Any, columns: Jobs) -> None:
    engine["job_count"] = len(columns)
    jobs = engine["jobs"][: len(columns)]
    for field in ("submit_s", "limit_s", "pool", "curve", "scale"):
        jobs[field] = getattr(columns, field)
    jobs["nodes"] = np.minimum(columns.nodes, MAX_NODES + 1)
    engine["runtime_s"][: len(columns)] = columns.runtime_s


def _fill_limit(engine: Any, times_s: Floats, headroom_w: Floats) -> None:
    step_count = len(times_s)
    leaf_count = 1 << step_count.bit_length()
    engine["step_count"], engine["capacity_w"] = step_count, headroom_w[0]
    engine["step_s"][:leaf_count] = np.pad(times_s, (0, leaf_count - step_count), constant_values=INFINITE_TIME)
    min_free_w = np.r_[np.zeros(leaf_count), headroom_w, np.full(leaf_count - step_count, np.inf)]
    for width in (leaf_count >> depth for depth in range(1, leaf_count.bit_length())):
        min_free_w[width : 2 * width] = min_free_w[2 * width : 4 * width].reshape(-1, 2).min(axis=1)
    for tree in (engine["limit_tree"], engine["headroom_tree"]):
        tree["leaf_count"] = leaf_count
        tree["nodes"]["min_free_w"][: 2 * leaf_count] = min_free_w
