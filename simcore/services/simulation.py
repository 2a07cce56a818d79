"""Runs a workload through the services engine under a policy, and samples its power."""

import math
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from joulery_values.arguments import convert_arguments
from simcore.arrays import Floats
from simcore.arrivals import Workload
from simcore.hardware import Timers
from simcore.jit import bind_signature, jit_entry_point
from simcore.meter import build_metered_power, start_meter
from simcore.services.engine import read_ledger
from simcore.services.layout import classify_devices, create_engine
from simcore.services.outcome import Latencies, Outcome
from simcore.services.state import MAX_ARRIVALS, MAX_LIVE_TASKS, Engine
from simcore.sharing import MAX_FLOWS
from simcore.sleep_sequences import EnergyItem, itemize_energy
from simcore.system import System

# A policy receives the engine's memory, and returns a function that runs the engine up to a time in seconds.
Driver = Callable[[float], None]
Policy = Callable[[Any], Driver]

MAX_SAMPLES = 720


class OverloadError(ValueError):
    """The tasks or transfers in flight exceeded the engine's capacity."""


class Reading(NamedTuple):
    """The cumulative totals of the ledger at one time."""

    spent_s: Floats  # by sleep sequence and state
    core_s: Floats  # busy core time by server type


class InterimResult(NamedTuple):
    """Lower bounds on the results of a simulation that has not finished."""

    above_floor_j: float
    missed: int
    max_deadline_ratio: float


class Simulation:
    """One simulation, which `run_until` advances incrementally and `run_to_completion` ends.

    Args:
        system: The cluster and its services.
        workload: The arrivals, with at most one series for each service.
        timers: The sleep timers.
        policy: The placement and routing policy.
        seed: The random seed of arrivals and run times.

    Raises:
        ValueError: If `workload` has more series than `system` has services.
    """

    def __init__(self, system: System, workload: Workload, timers: Timers, policy: Policy, seed: int = 0) -> None:
        if len(workload.counts) > len(system.services):
            raise ValueError(
                f"workload has {len(workload.counts)} series, but system has only {len(system.services)} services"
            )
        self.system, self.workload = system, workload
        self.memory = create_engine(system, timers, seed, workload.start_s)
        self.engine = self.memory[0]
        self._device_types = classify_devices(system.cluster)
        self._sequences = self._device_types.build_sequences(system.cluster, timers)
        self._power_states = self.engine["ledger"]["sequences"][: len(self._sequences)]["states"]
        self._core_w = np.array([server_type.core_w for _, server_type in self._device_types.servers])
        self._batches = (
            (times_s[first : first + MAX_ARRIVALS], services[first : first + MAX_ARRIVALS])
            for times_s, services in workload.iter_chunks(seed)
            for first in range(0, len(times_s), MAX_ARRIVALS)
        )
        self._readings: list[Reading] = []  # at the sample times that `run_to_completion` has passed
        self._last_loaded_s = -math.inf  # time of the last arrival loaded into the engine
        self._drive, self._read_ledger = policy(self.memory), bind_signature(_read_ledger, self.memory, 0.0)

    @convert_arguments
    def record_power(self, window_s: float = 0.0) -> None:
        """Record the exact power steps in `Outcome.power`. Call this before the simulation starts.

        Args:
            window_s: The interval in seconds over which the power will be averaged, or 0; see `start_meter`.
        """
        start_meter(self.engine["ledger"], self.workload.end_s, window_s)

    @convert_arguments
    def run_until(self, until_s: float) -> None:
        """Process all events up to `until_s` seconds.

        Raises:
            OverloadError: If the work in flight exceeds the engine's capacity.
        """
        while self._last_loaded_s <= until_s and self._last_loaded_s < math.inf:
            self._run_driver(self._last_loaded_s)
            self._load_arrivals()
        self._run_driver(until_s)

    @convert_arguments
    def take_reading(self, now_s: float) -> Reading:
        """Return the ledger's totals at `now_s`, a time up to which the engine has run."""
        self._read_ledger(self.memory, now_s)
        return Reading(self._power_states["spent_s"].copy(), self.engine["done_core_s"][: len(self._core_w)].copy())

    def run_to_completion(self, samples: int = MAX_SAMPLES, progress: Callable[[float], None] | None = None) -> Outcome:
        """Run until the workload has ended and its last job has completed, and return the results.

        Args:
            samples: The maximum number of power samples.
            progress: A callback that receives the completed fraction of the workload.

        Raises:
            OverloadError: If the work in flight exceeds the engine's capacity.
        """
        started_s = time.thread_time()
        end_s, step_s = self.workload.end_s, self.workload.step_s
        steps = round(end_s / step_s)
        edges_s = np.r_[0 : steps : math.ceil(steps / samples), steps] * step_s
        awake_s = self.engine["ledger"]["devices"][: len(self._device_types.sequence_indices)]["awake_s"]
        readings, is_metered = self._readings, bool(self.engine["ledger"]["is_metered"])
        for edge_s in edges_s:
            self.run_until(edge_s)
            readings.append(self.take_reading(edge_s))
            if edge_s == 0:
                awake_s[:] = 0
            if progress:
                progress(edge_s / end_s)
        awake = awake_s / end_s
        # After the window, only devices in use are charged above the floor. Their timers still control their behaviour.
        self._power_states["reached_s"] = 0.0
        self.run_until(math.inf)
        finished_s = float(self.engine["now_s"])
        items = self._itemize_energy(readings[0], self.take_reading(finished_s))
        items.append(self._build_floor_credit(finished_s - end_s))
        cards = self.engine["cards"][: len(self.system.cluster.card_switch)]
        return Outcome(
            services=[_build_latencies(stats) for stats in self.engine["latency_stats"][: len(self.system.services)]],
            energy_j=sum(item.energy_j for item in items),
            items=items,
            window_items=self._itemize_energy(readings[0], readings[-1]),
            power=build_metered_power(self.engine["ledger"]["meter"]) if is_metered else None,
            edges_s=edges_s,
            **self._compute_power_series(readings, edges_s),
            server_awake=awake[: len(self.system.cluster.servers)],
            card_awake=awake[cards["device"]],
            work_s=self._sum_work_s(),
            finished_s=finished_s,
            cpu_s=time.thread_time() - started_s,
        )

    def compute_interim_result(self) -> InterimResult:
        """Return the results so far, for the `progress` callback of `run_to_completion`.

        A job in flight that is past its deadline counts as missed.
        """
        now_s, stats = float(self.engine["now_s"]), self.engine["latency_stats"][: len(self.system.services)]
        jobs = self.engine["jobs"][: self.engine["job_slot_count"]]
        jobs = jobs[(jobs["unfinished"] > 0) & (jobs["arrival_s"] >= 0)]
        ratios = (now_s - jobs["arrival_s"]) / jobs["deadline_s"]
        energy_j = sum(item.energy_j for item in self._itemize_energy(self._readings[0], self._readings[-1]))
        return InterimResult(
            energy_j - self.system.cluster.floor_w * now_s,
            int(stats["missed"].sum() + np.count_nonzero(ratios > 1)),
            float(ratios.max(initial=stats["max_deadline_ratio"].max())),
        )

    def _run_driver(self, until_s: float) -> None:
        self._drive(until_s)
        if self.engine["overflowed"]:
            raise OverloadError(
                f"the site cannot keep up: after {self.engine['now_s']:,.0f} s, work in flight passed the limit of "
                f"{MAX_LIVE_TASKS:,} tasks or {MAX_FLOWS:,} transfers"
            )

    def _load_arrivals(self) -> None:
        times_s, services = next(self._batches, (np.empty(0), np.empty(0, np.int32)))
        arrivals = self.engine["arrivals"][: len(times_s)]
        arrivals["time_s"], arrivals["service"] = times_s, services
        self.engine["next_arrival"], self.engine["arrival_count"] = 0, len(times_s)
        self._last_loaded_s = times_s[-1] if len(times_s) else math.inf

    def _itemize_energy(self, first: Reading, last: Reading) -> list[EnergyItem]:
        busy = zip(self._device_types.servers, (last.core_s - first.core_s) * self._core_w, strict=True)
        return [
            *itemize_energy(self._sequences, last.spent_s - first.spent_s),
            *(EnergyItem(name, "busy cores", "active", energy_j) for (name, _), energy_j in busy),
        ]

    def _build_floor_credit(self, overrun_s: float) -> EnergyItem:
        """Subtract the floor after the scored window, so that its duration is the same for all policies."""
        deepest_states = [len(spec.states) - 1 for spec in self._sequences]
        spent_s = np.zeros(self._power_states.shape)
        spent_s[np.arange(len(deepest_states)), deepest_states] = (
            np.bincount(self._device_types.sequence_indices) * overrun_s
        )
        floor_j = sum(item.energy_j for item in itemize_energy(self._sequences, spent_s))
        return EnergyItem("site", "floor after the window", "credit", -floor_j)

    def _compute_power_series(self, readings: list[Reading], edges_s: Floats) -> dict[str, Floats]:
        durations_s, type_count = np.diff(edges_s), len(self._core_w)
        spent_s = np.diff([reading.spent_s for reading in readings], axis=0)
        energy_j = (spent_s * self._power_states["power_w"]).sum(axis=2)
        core_j = np.diff([reading.core_s for reading in readings], axis=0) @ self._core_w
        return {
            "server_w": (energy_j[:, :type_count].sum(axis=1) + core_j) / durations_s,
            "network_w": energy_j[:, type_count:].sum(axis=1) / durations_s,
            "awake_servers": spent_s[:, :type_count, 0].sum(axis=1) / durations_s,
        }

    def _sum_work_s(self) -> dict[tuple[int, str], float]:
        work_s: dict[tuple[int, str], float] = defaultdict(float)
        for index, service in enumerate(self.system.services):
            for role, spec in zip(service.job.tasks, self.engine["services"][index]["specs"], strict=False):
                work_s[index, role] += float(spec["total_s"])
        return dict(work_s)


def _build_latencies(stats: Any) -> Latencies:
    totals = float(stats["total_latency_s"]), float(stats["max_deadline_ratio"])
    return Latencies(int(stats["jobs"]), int(stats["missed"]), *totals, stats["bins"].copy())


@jit_entry_point
def _read_ledger(memory: list[Engine], now_s: float) -> None:
    read_ledger(memory[0], now_s)
