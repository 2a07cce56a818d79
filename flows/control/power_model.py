"""The node types, and the power curve of each job in Slurm, derived by the same code as in `joulery plan`."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from flows.control.slurm.state import Device
from flows.errors import SettingError
from flows.ingest.files import read_prefix
from flows.ingest.formats.catalogue import read_node_catalogue
from flows.ingest.formats.job_log import QUEUE_COLUMNS, JobLog
from flows.ingest.job_rows import EmptyExportError
from flows.ingest.tables.times import TimeBase
from flows.workloads.batch.config import BatchSettings
from flows.workloads.batch.inputs import Inputs, Traces, load_inputs, read_traces
from flows.workloads.batch.scenario import Pool, ScenarioSetup, build_scenario
from optim.caps.meter_bound import MeterBound
from optim.control.problem import JobCurve
from simcore.batch.scenario import Levels
from simcore.steps import StepPower

MAX_HISTORY_JOBS = 20_000  # the newest measured jobs of the log, on which predictions are trained
_HEADER_BYTES = 1 << 16
_MAX_LIMIT_S = 366 * 86400.0
_UNUSED_KEYS = ("cap", "cap_w", "queue", "policy", "user_policy", "shed_from")


class JobFeatures(NamedTuple):
    """What determines a job's power. `cores` and `gpus` are totals, or 0 if unknown."""

    name: str = ""
    user: str = ""
    partition: str = ""
    nodes: int = 1
    cores: float = 0.0
    gpus: float = 0.0
    limit_s: float = 3600.0


class PowerModel:
    """The power of the cluster's nodes and jobs. The job log may be missing or empty.

    Attributes:
        pools: The nodes of each type.
        bound: The meter's upper bound as a function of the nodes' power, for jobs that have not finished.
        max_node_w: For each pool, the highest power of a node under any known job.
        device: What the controller caps.
        log_zone: The time zone that the job log declares.
        warnings: What was assumed.

    Raises:
        InputError: If a file of `settings` is invalid, or the node type of a partition is ambiguous.
    """

    def __init__(self, settings: BatchSettings) -> None:
        if sum(not entry.partitions for entry in settings.node_type) > 1:
            problem = "the controller finds a job's node type by its partition. Set partitions in all types but one."
            raise SettingError(problem, setting="node_type")
        self._settings = settings.model_copy(update={**dict.fromkeys(_UNUSED_KEYS), "user_policies": {}})
        self.device = select_device(settings)
        self._log = _read_log(self._settings)
        partitions = [next(iter(entry.partitions), "") for entry in settings.node_type] or [""]
        programs = list(read_node_catalogue(settings.catalogue, settings)[0]) if settings.catalogue else []
        self._probes = [JobFeatures(name, partition=partition) for name in ["", *programs] for partition in partitions]
        self._is_shared = settings.shared_nodes or bool((self._log.jobs["node_share"] < 1).any())
        inputs = self._load_inputs(self._probes)
        self.pools: Sequence[Pool] = inputs.pools
        self.bound, self.log_zone = MeterBound(), self._log.zone
        if calibration := inputs.calibration:
            self.bound = MeterBound(calibration.model.base_w, *calibration.model.get_bound(at_submission=True))
            labels = {
                key: max(effects_w, key=effects_w.__getitem__)
                for key, effects_w in calibration.model.effects_w.items()
                if effects_w
            }
            max_power_jobs = [
                JobFeatures(labels.get("name", ""), labels.get("user", ""), partition or labels.get("partition", ""))
                for partition in partitions
            ]
            inputs = self._load_inputs([*self._probes, *max_power_jobs])
        self.warnings = [*self._log.warnings[: self._log.jobs.empty]]
        self.warnings += [note for note in inputs.log.notes if note.startswith("Assumed for each")]
        self._patterns = dict(settings.applications)
        setup = self._build_scenario(inputs, has_history=False)
        known_jobs = pd.concat([inputs.log.jobs[["pool", "node_w"]], inputs.log.queue[["pool", "node_w"]]])
        self._top_levels: list[Levels] = []
        self.max_node_w: list[float] = []
        for index, (pool, curves) in enumerate(zip(self.pools, setup.pool_curves, strict=True)):
            top = max(curves, key=lambda curve: max(setup.scenario.curves[curve].power_w))
            self._top_levels.append(setup.scenario.curves[top])
            # Each pool needs a pattern of its own. It makes the most power-intensive application the default.
            self._patterns.setdefault("*" * (index + 2), setup.applications[top])
            known_w = known_jobs["node_w"][known_jobs["pool"] == index].dropna()
            self.max_node_w.append(max(*self._top_levels[-1].power_w, *known_w.nlargest(1), pool.node_type.idle_w + 1))

    @property
    def idle_w(self) -> float:
        """The power of all nodes when they are awake and idle."""
        return sum(pool.node_type.count * pool.node_type.idle_w for pool in self.pools)

    @property
    def max_dynamic_w(self) -> list[int]:
        """For each pool, `max_node_w` above idle, rounded up."""
        return [math.ceil(w - pool.node_type.idle_w) for pool, w in zip(self.pools, self.max_node_w, strict=True)]

    @property
    def license_total_w(self) -> int:
        """The licences that let every node run the most power-intensive job."""
        return sum(pool.node_type.count * watts for pool, watts in zip(self.pools, self.max_dynamic_w, strict=True))

    def select_partition(self, partitions: str) -> str:
        """Return the one of the comma-separated `partitions` whose nodes have the highest dynamic power."""
        return max(partitions.split(","), key=lambda partition: self.max_dynamic_w[self.find_pool(partition)])

    def find_pool(self, partition: str) -> int:
        """Return the index of the pool of `partition`. For an unlisted one without a default, that of most power."""
        listed = [pool.settings.partitions for pool in self.pools]
        default = listed.index(()) if () in listed else int(np.argmax(self.max_dynamic_w))
        return next((index for index, names in enumerate(listed) if partition in names), default)

    def compute_node_share(self, job: JobFeatures) -> float:
        """Return the fraction of each of its nodes that `job` holds, which is 1 unless the node's size is set."""
        cores, gpus = self._settings.cores_per_node, self._settings.gpus_per_node
        if not (self._is_shared and cores and job.cores) or (job.gpus and not gpus):
            return 1.0
        return min(max(job.cores / cores, job.gpus / (gpus or 1)) / max(job.nodes, 1), 1.0)

    def build_max_curve(self, job: JobFeatures) -> JobCurve:
        """Return the curve of `job` at the highest power of its node type."""
        pool = self.find_pool(job.partition)
        levels = self._top_levels[pool]
        return self._build_curve(job, levels, self.max_node_w[pool] / max(levels.power_w))

    def predict_curves(self, jobs: Sequence[JobFeatures]) -> list[JobCurve]:
        """Return the curve of each of `jobs`. With a large measured log, this trains a model and takes seconds."""
        probes = self._probes[-1:]  # a catalogue must match at least one job
        inputs = self._load_inputs([*jobs, *probes])
        pools = [self.find_pool(job.partition) for job in (*jobs, *probes)]
        inputs = replace(inputs, pools=self.pools, log=replace(inputs.log, queue=inputs.log.queue.assign(pool=pools)))
        scenario = self._build_scenario(inputs, has_history=inputs.log.queue["node_w"].isna().any()).scenario
        queue = slice(-len(jobs) - len(probes), -len(probes))
        return [
            self._build_curve(job, scenario.curves[curve], scale)
            for job, curve, scale in zip(jobs, scenario.jobs.curve[queue], scenario.jobs.scale[queue], strict=True)
        ]

    def _load_inputs(self, jobs: Sequence[JobFeatures]) -> Inputs:
        queue = pd.DataFrame(jobs, columns=list(JobFeatures._fields))
        shares = [self.compute_node_share(job) for job in jobs]
        queue = queue.assign(job="", submit_s=0.0, node_share=shares, attributed_share=shares, is_limit_assumed=False)
        queue[["cores", "gpus"]] = queue[["cores", "gpus"]].astype(float).mask(queue["cores"] == 0)
        queue = queue.assign(nodes=queue["nodes"].clip(lower=1), limit_s=queue["limit_s"].clip(1, _MAX_LIMIT_S))
        log = replace(self._log, queue=queue.reindex(columns=list(QUEUE_COLUMNS)))
        return load_inputs(self._settings, Traces.model_construct(log=log))

    def _build_scenario(self, inputs: Inputs, has_history: bool) -> ScenarioSetup:
        history = inputs.log.jobs[inputs.log.jobs["is_measured"]].tail(MAX_HISTORY_JOBS if has_history else 0)
        return build_scenario(history, inputs.pools, StepPower.constant(), self._patterns, 0, inputs.log.queue)

    def _build_curve(self, job: JobFeatures, levels: Levels, scale: float) -> JobCurve:
        pool = self.pools[self.find_pool(job.partition)]
        nodes = max(job.nodes, 1) * self.compute_node_share(job)
        is_cappable = pool.settings.device == self.device  # otherwise nothing enforces a cap
        first = 0 if is_cappable else -1
        return JobCurve(
            tuple(levels.cap_w) if is_cappable else (math.inf,),
            tuple(nodes * max(float(scale) * watts - pool.node_type.idle_w, 0.0) for watts in levels.power_w[first:]),
            tuple(runtime_s / levels.runtime_s[-1] for runtime_s in levels.runtime_s[first:]),
        )


def select_device(settings: BatchSettings) -> Device:
    """Return the device of the first node type that has one. The node script caps one kind of device."""
    devices = [entry.device for entry in settings.resolve_node_types(1)]
    return next(filter(None, devices), "gpu")


def _is_header_only(path: Path) -> bool:
    """Whether `path` has only blank lines, SWF comments and at most one other line without a digit."""
    prefix = read_prefix(path, _HEADER_BYTES)
    lines = [line for line in prefix.splitlines() if line.strip() and not line.startswith(b";")]
    return len(prefix) < _HEADER_BYTES and len(lines) <= 1 and not re.search(rb"\d", b"".join(lines))


def _read_log(settings: BatchSettings) -> JobLog:
    """Read the job log. One that is missing or lists no job, as on a new cluster, is empty and has a warning."""
    try:
        if settings.jobs.is_file() and not _is_header_only(settings.jobs):
            return read_traces(settings).log
    except EmptyExportError:
        pass
    jobs = pd.DataFrame(columns=[*QUEUE_COLUMNS, "runtime_s", "energy_j", "utilization"], dtype=float)
    jobs = jobs.astype(dict.fromkeys(("job", "name", "user", "partition"), "str") | {"nodes": "int64"})
    warning = "The job log is missing or empty, so the jobs' watts come from the other keys of [batch]."
    return JobLog(jobs, jobs, 0.0, pd.DataFrame(), 0, 0.0, TimeBase(), None, None, {}, [], [warning])
