"""Converts Slurm's state to the policy's snapshot."""

import math
from collections import deque
from collections.abc import Iterable

import numpy as np

from flows.control.curve_cache import CurveCache
from flows.control.power_model import JobFeatures, PowerModel
from flows.control.slurm.state import ClusterState, SlurmJob
from flows.ingest.slurm import hostlist
from optim.control.problem import FinishedJob, Job, JobCurve

_MAX_FINISHED_JOBS = 2000


class JobTracker:
    """Gives Slurm's jobs their curves, and remembers the runtimes of those that end.

    Attributes:
        curves: The predicted curves.
        finished: The jobs that have ended since the controller started, oldest first.
    """

    def __init__(self, model: PowerModel, max_delay_s: float = 0.0) -> None:
        self._max_delay_s = max_delay_s
        self._model, self.curves = model, CurveCache(model.predict_curves)
        self.finished: deque[FinishedJob] = deque(maxlen=_MAX_FINISHED_JOBS)
        self._progress: dict[str, tuple[Job, float, float]] = {}  # a started job, its elapsed time and its work
        self._node_names = [
            hostlist.expand_hostlist(names) if (names := pool.settings.node_names) else [] for pool in model.pools
        ]

    def build_jobs(self, state: ClusterState, timeout_s: float | None) -> list[Job]:
        """Return the jobs of `state`, waiting for at most `timeout_s` for the curves of new ones."""
        model, slurm_jobs = self._model, [job for job in state.jobs if job.state != "completing"]
        partitions = {name: model.select_partition(name) for name in {job.partition for job in slurm_jobs}}
        node_types = {name: model.pools[model.find_pool(name)].settings.name for name in partitions.values()}
        features = [_extract_features(job, partitions[job.partition]) for job in slurm_jobs]
        curves = self.curves.fetch_curves(set(features), timeout_s)
        jobs = [
            Job(
                id=job.id,
                state="pending"
                if job.state == "pending"
                else "suspended"
                if job.is_suspended_by_controller
                else "running",
                node_type=node_types[key.partition],
                nodes=key.nodes * model.compute_node_share(key),
                curve=curves.get(key) or self._build_fallback_curve(job, key),
                submit_s=job.eligible_s,
                requested_limit_s=job.requested_limit_s,
                time_limit_s=job.time_limit_s,
                start_s=math.nan if job.state == "pending" else state.time_s - job.elapsed_s,
                licence_w=job.license_w,
                cap_w=job.cap_w,
                priority=job.priority,
                is_eligible=job.is_eligible,
                user=job.user,
                name=job.name,
                begin_s=job.eligible_s,
                max_begin_s=job.submit_s + self._max_delay_s
                if job.slurm_priority and job.has_own_begin_time(state.time_s)
                else 0.0,
                is_new=bool(job.marker.new),
            )
            for job, key in zip(slurm_jobs, features, strict=True)
        ]
        self._record_progress(jobs, state.time_s)
        return jobs

    def count_usable_nodes(self, state: ClusterState) -> dict[str, float]:
        """Return the usable nodes of each type. Without `node_names`, the unusable ones are shared out by count."""
        pools = self._model.pools
        fraction = min(sum(state.nodes.values()) / sum(pool.node_type.count for pool in pools), 1.0)
        return {
            pool.settings.name: sum(state.nodes.get(name, False) for name in names)
            if names
            else round(fraction * pool.node_type.count)
            for pool, names in zip(pools, self._node_names, strict=True)
        }

    def _build_fallback_curve(self, job: SlurmJob, features: JobFeatures) -> JobCurve:
        """Until its prediction is ready, a pending job has the highest power, and a started one its licences."""
        curve = self._model.build_max_curve(features)
        if job.state == "pending" or not job.license_w:
            return curve
        factor = job.license_w / max(_interpolate_curve(curve, curve.watts, job.cap_w), 1.0)
        return curve._replace(watts=tuple(math.floor(factor * watts + 1e-6) for watts in curve.watts))

    def _record_progress(self, jobs: Iterable[Job], now_s: float) -> None:
        previous, self._progress = self._progress, {}
        for job in jobs:
            last_job, last_elapsed_s, work_s = previous.pop(job.id, (job, 0.0, 0.0))
            if job.state != "pending":
                elapsed_s, slowdown = (
                    now_s - job.start_s,
                    _interpolate_curve(job.curve, job.curve.slowdown, last_job.cap_w),
                )
                self._progress[job.id] = job, elapsed_s, work_s + max(elapsed_s - last_elapsed_s, 0.0) / slowdown
        self.finished.extend(
            FinishedJob(job.user, job.name, job.nodes, job.requested_limit_s, max(work_s, 1.0))
            for job, _, work_s in previous.values()
        )


def sum_running_watts(jobs: Iterable[Job]) -> float:
    """Return the modelled power above idle of the running `jobs`, at their present caps."""
    return sum(_interpolate_curve(job.curve, job.curve.watts, job.cap_w) for job in jobs if job.state == "running")


def _interpolate_curve(curve: JobCurve, values: Iterable[float], cap_w: float | None) -> float:
    values = list(values)
    return values[-1] if cap_w is None or len(values) == 1 else float(np.interp(cap_w, curve.cap_w, values))


def _extract_features(job: SlurmJob, partition: str) -> JobFeatures:
    cores, gpus = job.cpu_count, job.gpu_count
    return JobFeatures(job.name, job.user, partition, max(job.node_count, 1), cores, gpus, job.requested_limit_s)
