"""The Python interface of the compiled queue."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from simcore.arrays import Bools, Floats
from simcore.arrivals import Workload
from simcore.fleet import engine
from simcore.fleet.core_queue import BUCKETS_PER_CORE, UNAVAILABLE_KEY
from simcore.fleet.pool import Pool
from simcore.fleet.state import BatchEntry, Core, Engine, Server, TreeNode
from simcore.jit import INFINITE_TIME, NONE, allocate_record, bind_signature, build_dtype
from simcore.meter import build_metered_power, start_meter
from simcore.services.outcome import Latencies
from simcore.steps import StepPower

# Of the mean task duration. A longer window builds fewer batches, but more tasks end within it.
_BATCH_WINDOW_FRACTION = 0.5


class PoolQueue:
    """The queue and the cores of a pool, at the start of the warm-up and with no server available.

    Args:
        pool: The servers and the job.
        workload: The arrivals of one service.
        seed: The seed of the arrival times and the run times.
    """

    def __init__(self, pool: Pool, workload: Workload, seed: int) -> None:
        self._engines = allocate_record(Engine)
        self._state = self._engines[0]
        self._state["now_s"] = self._state["origin_s"] = workload.start_s
        self._state["seed"], self._state["free_slot"] = np.random.default_rng(seed).integers(1 << 62), NONE
        _fill_job(self._state, pool)
        self._servers, cores, tree = _allocate_cores(pool, workload.start_s)
        self._records = (self._engines, self._servers, cores, tree)
        self._batch = np.zeros(BUCKETS_PER_CORE * (len(cores) + 1) + 1, build_dtype(BatchEntry))
        self._fractions = np.empty(len(pool.servers))
        self._chunks = _iter_arrivals(workload, seed)
        self._arrivals_s = next(self._chunks)
        self._advance_time = bind_signature(engine.advance_time, *self._records, self._batch, np.empty(0), 0.0)
        self._set_availability = bind_signature(engine.set_availability, *self._records, 0, True)
        self._measure_busy_time = bind_signature(engine.measure_busy_time, *self._records[:3])
        self._measure_busy_fractions = bind_signature(
            engine.measure_busy_fractions, self._servers, np.empty(0), np.empty(0, bool), self._fractions
        )
        self._meter_power_change = bind_signature(engine.meter_power_change, self._engines, 0.0)
        self._is_metered = False

    def start_meter(self, end_s: float, window_s: float, base_w: float) -> None:
        """Record the power from time 0 to `end_s`; see `simcore.meter.start_meter`."""
        start_meter(self._state, end_s, window_s, base_w)
        self._is_metered = True

    def advance_time(self, until_s: float) -> None:
        """Start every task that can start before `until_s`."""
        while True:
            count = self._advance_time(*self._records, self._batch, self._arrivals_s, until_s)
            if count < len(self._arrivals_s):
                break
            self._arrivals_s = next(self._chunks)
        self._arrivals_s = self._arrivals_s[count:]

    def set_availability(self, server: int, is_available: bool) -> float:
        """Set whether `server` accepts tasks, and return the time at which its running tasks have ended."""
        return float(self._set_availability(*self._records, server, is_available))

    def measure_busy_s(self) -> Floats:
        """Return each server's busy core seconds since the start of the warm-up."""
        self._measure_busy_time(*self._records[:3])
        return np.array(self._servers["busy_s"])

    def measure_busy_fractions(self, serving_s: Floats, is_ready: Bools) -> Floats:
        """Return the ready servers' busy fractions since the last call; see `engine.measure_busy_fractions`."""
        self._measure_busy_time(*self._records[:3])
        return self._fractions[: self._measure_busy_fractions(self._servers, serving_s, is_ready, self._fractions)]

    def report_power_change(self, delta_w: float) -> None:
        """Report a change of the power that does not depend on the load, at the current time."""
        if self._is_metered:
            self._meter_power_change(self._engines, delta_w)

    def stop_meter(self) -> StepPower | None:
        """Return the recorded power, or None without a meter. The current time must be the meter's `end_s`."""
        if not self._is_metered:
            return None
        self.report_power_change(0.0)
        self._state["is_metered"] = self._is_metered = False
        return build_metered_power(self._state["meter"])

    def read_latencies(self) -> Latencies:
        """Return the statistics of the jobs that arrived from time 0 and whose tasks have all started."""
        stats = self._state["stats"]
        return Latencies(
            int(stats["jobs"]),
            int(stats["missed"]),
            float(stats["total_latency_s"]),
            float(stats["max_deadline_ratio"]),
            stats["bins"].copy(),
        )


def _iter_arrivals(workload: Workload, seed: int) -> Iterator[Floats]:
    recorded_s = workload.times_s[0] if workload.times_s else None
    if recorded_s is None or workload.phase_in:
        yield from (np.ascontiguousarray(times_s, float) for times_s, _ in workload.iter_chunks(seed))
    else:
        yield np.require(recorded_s[: workload.counts.sum()], float, ["C", "W"])
    yield np.array([INFINITE_TIME])


def _allocate_cores(pool: Pool, start_s: float) -> tuple[Any, Any, Any]:
    core_counts = np.array([server.cores for server in pool.servers])
    servers = np.zeros(len(core_counts), build_dtype(Server))
    servers["cores"], servers["first_core"] = core_counts, core_counts.cumsum() - core_counts
    servers["slowdown"] = [1 / server.speed for server in pool.servers]
    servers["core_w"] = [server.core_w for server in pool.servers]
    cores = np.zeros(core_counts.sum(), build_dtype(Core))
    cores["busy_until_s"], cores["server"] = start_s, np.repeat(np.arange(len(servers)), core_counts)
    cores["key"] = UNAVAILABLE_KEY
    leaf_count = 1 << (len(cores) - 1).bit_length()
    tree = np.zeros(2 * leaf_count, build_dtype(TreeNode))
    tree["key"], tree["core"][leaf_count:] = UNAVAILABLE_KEY, np.arange(leaf_count)
    return servers, cores, tree


def _fill_job(state: Any, pool: Pool) -> None:
    job = pool.job
    for field in ("exponential", "jitter", "deadline_factor"):
        state[field] = getattr(job, field)
    state["min_slowdown"], state["task_count"], state["role_count"] = 1 / pool.max_speed, len(job.tasks), len(job.roles)
    state["batch_window_s"] = _BATCH_WINDOW_FRACTION * pool.work_s / (len(job.tasks) * pool.max_speed)
    outputs: list[tuple[int, float]] = []
    for index, name in enumerate(job.order):
        role, edges = job.roles[name], [edge for edge in job.edges if edge.source == name]
        first_task = job.tasks.index(name)
        state["roles"][index] = (role.run_s, role.copies, first_task, len(role.input_bytes), len(outputs), len(edges))
        outputs += [(job.order.index(edge.target), pool.compute_transfer_s(edge.size_bytes)) for edge in edges]
    for index, output in enumerate(outputs):
        state["outputs"][index] = output
