"""Reads and validates the inputs of `[batch]`."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, time
from pathlib import Path

import numpy as np
import pandas as pd

from flows import plugins
from flows.calibration_file import Calibration, read_calibration
from flows.errors import InputError, SettingError, format_setting, suggest_name, wrap_input_errors, wrap_setting_errors
from flows.formatting import format_power
from flows.ingest.formats.cap import read_cap_schedule
from flows.ingest.formats.catalogue import read_node_catalogue
from flows.ingest.formats.job_log import JobLog, read_job_log
from flows.ingest.formats.sweep import Sweeps, read_sweep
from flows.ingest.slurm import hostlist
from flows.ingest.slurm.shared_nodes import compute_full_node_w
from flows.records import Record
from flows.workloads.base import ATTRIBUTED, CALIBRATED, SimulationWindow, SiteContext, get_site_catalogue
from flows.workloads.batch.config import BatchSettings, NodeTypeSettings
from flows.workloads.batch.result import USER
from flows.workloads.batch.scenario import Pool, assign_pools, build_pool, mask_fitting_jobs
from joulery_values.units import DAY_S
from optim.caps import Window
from optim.caps.meter_bound import MeterBound
from optim.caps.policies import Policy
from simcore.batch.scenario import check_limit, compute_floor_w
from simcore.steps import StepPower

_MAX_HORIZON_S = 366 * DAY_S
_MIN_RECORDED_FRACTION = 0.9  # of the jobs must have a start time for the policy `recorded`
_MIN_NODE_W = 1e-3
_QUEUE_DTYPES = {"nodes": np.int64} | dict.fromkeys(["submit_s", "start_s", "limit_s", "node_w"], float)


class Traces(Record):
    """The parsed job log."""

    log: JobLog


@dataclass(frozen=True)
class Inputs:
    """The validated inputs.

    Attributes:
        settings: The section's keys.
        traces: The parsed job log, unchanged.
        log: The job log, whose notes and warnings cover all inputs. Its jobs and queue have the columns pool, node_w
            (the draw of a node filled with the job, or NaN) and is_measured (whether that is known only after the run).
        pools: The nodes of each type.
        limit: The section's own power limit.
        user_policies: The policies of `user_policies` by name, and that of `user_policy` as `USER`.
        shed_window: None selects the hours of highest power.
        calibration: The calibration that is applied, if any.
        bound: The meter's upper bound as a function of the nodes' power.
    """

    settings: BatchSettings
    traces: Traces
    log: JobLog
    pools: Sequence[Pool]
    limit: StepPower
    user_policies: Mapping[str, Policy]
    shed_window: Window | None
    calibration: Calibration | None
    bound: MeterBound

    @property
    def floor_w(self) -> float:
        """The power of the nodes with no job, without the calibration's base power."""
        return compute_floor_w([pool.node_type for pool in self.pools])

    @property
    def model_error(self) -> float | None:
        """The calibration's test error, as a fraction. With no measured job, it is that of submission-time watts."""
        if not self.calibration:
            return None
        error = self.calibration.error
        return error if self.log.jobs["is_measured"].any() else max(error, self.calibration.submission_error)

    @property
    def has_recorded_starts(self) -> bool:
        """Whether the log has the start times of nearly all its jobs, and one of them fits the machine."""
        jobs = self.log.jobs
        return bool(
            mask_fitting_jobs(jobs, self.pools).any() and jobs["start_s"].notna().mean() >= _MIN_RECORDED_FRACTION
        )

    @property
    def has_exports(self) -> bool:
        """Whether a node type sets `node_names` or `device`."""
        return any(pool.settings.node_names or pool.settings.device for pool in self.pools)


def read_traces(config: BatchSettings) -> Traces:
    """Parse the job log and the queue."""
    return Traces(log=read_job_log(config.jobs, config, _count_nodes(config), config.queue))


def load_inputs(config: BatchSettings, traces: Traces, calibration: Calibration | None = None) -> Inputs:
    """Assign the jobs to node types and give them their watts, and read the other files that `config` names.

    `calibration` is the site's own, which is available only after its analyses have run.
    """
    log = traces.log
    if config.calibration and config.calibration != CALIBRATED:
        calibration = read_calibration(config.calibration)
    if not (node_count := _count_nodes(config) or log.nodes or (calibration.nodes if calibration else 0)):
        raise SettingError(
            f"{format_setting('nodes')} is missing, and {config.jobs.name} does not give the node count. Add it."
        )
    with wrap_setting_errors("nodes"):
        node_types = config.resolve_node_types(node_count)
    _check_export_settings(node_types)
    jobs, queue = (
        frame.assign(pool=assign_pools(frame, node_types))
        for frame in (log.jobs, log.queue.astype(_QUEUE_DTYPES).reset_index(drop=True))
    )
    log = replace(log, jobs=jobs, queue=queue, notes=[*log.notes], warnings=[*log.warnings])
    pools = [_load_pool(config, node_type, log, index, calibration) for index, node_type in enumerate(node_types)]
    log = replace(log, jobs=_mark_measured(jobs, pools), queue=_mark_measured(queue, pools))
    if config.catalogue and config.catalogue != ATTRIBUTED:
        watts, notes = read_node_catalogue(config.catalogue, config)
        log.notes.extend(notes)
        if not any(frame["name"].astype(str).isin(watts).any() for frame in (jobs, queue)):
            raise InputError("no program matches a job name. Use the job names of the log.", file=config.catalogue)
        log = _apply_catalogue(log, [pool.node_type.idle_w for pool in pools], watts, config.catalogue.name)
    applications = [sweep.application for pool in pools for sweep in pool.sweeps]
    if unknown := sorted(set(config.applications.values()) - set(applications)):
        hint = suggest_name(unknown[0], applications[:200]) if applications else "Add a sweep."
        raise SettingError(f"no sweep has the application '{unknown[0]}'. {hint}", setting="applications")
    policies = plugins.load_plugins(config.user_policies)
    if config.user_policy:
        policies[USER] = plugins.load_plugin(config.user_policy, "user_policy")
    bound = MeterBound()
    if calibration:
        log, bound = _apply_calibration(log, pools, calibration)
    limit, window = _read_limit(config, log), _build_shed_window(config, log)
    inputs = Inputs(config, traces, log, pools, limit, policies, window, calibration, bound)
    if calibration or not config.calibration:  # otherwise the floor is not known yet
        _check_limit(inputs)
    if config.policy == "recorded" and not inputs.has_recorded_starts:
        problem = f"recorded needs start times, and {config.jobs.name} has {jobs['start_s'].count():,} for"
        raise SettingError(f"{problem} {len(jobs):,} jobs. Export the column Start.", setting="policy")
    return inputs


def apply_site_analyses(inputs: Inputs, site: SiteContext | None) -> Inputs:
    """Apply the site's own calibration and catalogue, if selected. The catalogue never overrides `busy_w`.

    Raises:
        SettingError: If the site lacks a selected analysis.
    """
    if inputs.settings.calibration == CALIBRATED:
        if not (site and site.calibration):
            problem = "only a site with [power] and [calibration] has its own. Name a file."
            raise SettingError(problem, setting="calibration")
        inputs = load_inputs(inputs.settings, inputs.traces, site.calibration)
    if inputs.settings.catalogue != ATTRIBUTED:
        return inputs
    watts = {name: power.node_w for name, power in get_site_catalogue(site).items()}
    idle_w = [math.nan if pool.settings.busy_w and not pool.sweeps else pool.node_type.idle_w for pool in inputs.pools]
    return replace(inputs, log=_apply_catalogue(inputs.log, idle_w, watts, "the attribution"))


def get_window(inputs: Inputs) -> SimulationWindow:
    """Return the time span of the log, the bound on the power with no jobs, and the longest time limit."""
    log, floor_w = inputs.log, inputs.bound.compute_upper_w(inputs.floor_w)
    max_limit_s = max(frame["limit_s"].to_numpy(float).max(initial=0.0) for frame in (log.jobs, log.queue))
    max_duration_s = min(float(max_limit_s), _MAX_HORIZON_S)
    return SimulationWindow(log.clock, log.origin_s, log.end_s, floor_w, max_duration_s, inputs.settings.max_delay)


def _mark_measured(jobs: pd.DataFrame, pools: Sequence[Pool]) -> pd.DataFrame:
    """Add is_measured, and convert the measured node_w of a job on shared nodes to that of a filled node."""
    node_w = jobs["node_w"].copy()
    for index, pool in enumerate(pools):
        is_shared = (jobs["pool"] == index) & (jobs["node_share"] < 1)
        if is_shared.any():
            node_w[is_shared] = compute_full_node_w(jobs[is_shared], pool.node_type.idle_w).clip(lower=_MIN_NODE_W)
    return jobs.assign(node_w=node_w, is_measured=node_w.notna())


def _apply_calibration(log: JobLog, pools: Sequence[Pool], calibration: Calibration) -> tuple[JobLog, MeterBound]:
    """Give the jobs the model's watts, except those with a catalogue entry or a node type with explicit busy power."""
    model, is_explicit = calibration.model, np.array([pool.settings.has_explicit_busy_power for pool in pools])

    def fill_power(jobs: pd.DataFrame, *, has_run: bool) -> pd.DataFrame:
        if jobs.empty:
            return jobs
        node_w = submission_w = model.predict_job_watts(jobs, at_submission=True)
        if has_run:
            node_w = model.predict_job_watts(jobs.assign(start_s=0.0, end_s=jobs["runtime_s"]))
        is_kept = is_explicit[jobs["pool"]] | (jobs["node_w"].notna() & ~jobs["is_measured"])
        return jobs.assign(
            node_w=jobs["node_w"].where(is_kept, np.maximum(node_w, _MIN_NODE_W)),
            is_measured=jobs["is_measured"].where(is_kept, ~np.isclose(node_w, submission_w)),
        )

    log = replace(log, jobs=fill_power(log.jobs, has_run=True), queue=fill_power(log.queue, has_run=False))
    scale, margin_w = model.get_bound(at_submission=not log.jobs["is_measured"].any())
    log.notes.append(
        f"The calibration gives {format_power(model.base_w)} of base power, {format_power(model.idle_w)} for an idle "
        f"node and each job's watts, unless a key overrides them. The limit applies to its upper bound, {scale:.3f} "
        f"times the mean power plus {format_power(margin_w)}."
    )
    if (node_count := sum(pool.node_type.count for pool in pools)) != calibration.nodes:
        log.warnings.append(
            f"The calibration is for {calibration.nodes:,} nodes, but nodes is {node_count:,}. Its error and its "
            "bound may not apply."
        )
    return log, MeterBound(model.base_w, scale, margin_w)


def _apply_catalogue(log: JobLog, idle_w: Sequence[float], watts: Mapping[str, float], source: str) -> JobLog:
    """Give each unmeasured job the `watts` of its name above the `idle_w` of its pool. NaN excludes a pool."""

    def fill_power(jobs: pd.DataFrame) -> pd.DataFrame:
        catalogue_w = np.array(idle_w)[jobs["pool"]] + jobs["name"].astype(str).map(watts).astype(float)
        return jobs.assign(node_w=jobs["node_w"].fillna(catalogue_w))

    jobs = fill_power(log.jobs)
    count = jobs["node_w"].count() - log.jobs["node_w"].count()
    note = f"{count:,} of the jobs with measured power have it from {source}."
    return replace(log, jobs=jobs, queue=fill_power(log.queue), notes=[*log.notes, note])


def _count_nodes(settings: BatchSettings) -> int:
    """Return the node count that `settings` give, or 0."""
    named_count = len(hostlist.expand_hostlist(settings.node_names)) if settings.node_names else 0
    return settings.nodes or sum(node_type.count for node_type in settings.node_type) or named_count


def _check_export_settings(node_types: Sequence[NodeTypeSettings]) -> None:
    name_counts: Counter[str] = Counter()
    for node_type in node_types:
        name_counts.update(names := hostlist.expand_hostlist(node_type.node_names) if node_type.node_names else [])
        if names and len(names) != node_type.count:
            problem = f"{node_type.node_names} is {len(names):,} nodes, but there are {node_type.count:,}."
            raise SettingError(f"{problem} List every node.", setting="node_names")
    if duplicates := [name for name, count in name_counts.items() if count > 1]:
        raise SettingError(f"{duplicates[0]} is named twice. List each node once.", setting="node_names")
    device_sweeps = [node_type.sweep for node_type in node_types if node_type.device]
    if device_sweeps and not any(device_sweeps):
        problem = "without sweep there is no power limit to export. Set sweep, or remove device."
        raise SettingError(problem, setting="device")


def _load_pool(
    settings: BatchSettings, node_type: NodeTypeSettings, log: JobLog, index: int, calibration: Calibration | None
) -> Pool:
    """Read and validate one node type, appending to the notes and warnings of `log`."""
    sweeps, warnings, notes = _read_sweeps(node_type.sweep, settings) if node_type.sweep else ([], [], [])
    name = node_type.name
    if empty_partitions := set(node_type.partitions) - {*log.jobs["partition"].unique(), *log.queue["partition"]}:
        warnings.append(f"No job is in the partition '{min(empty_partitions)}', which the node type '{name}' lists.")
    if node_type.sleep_after is None and (node_type.sleep_w, node_type.boot, node_type.boot_w) != (None, None, None):
        warnings.append(f"Nodes of the type '{name}' never sleep or boot, as sleep_after is not set.")
    if node_type.sweep and node_type.busy_w:
        warnings.append(f"busy_w is not used for the type '{name}', whose sweep gives its power.")
    if not node_type.sweep and (node_type.base_w or node_type.devices > 1):
        warnings.append(f"base_w and devices are not used for the type '{name}', which has no sweep.")
    if (cap_w := node_type.device_cap_w) and sweeps:
        min_w, max_w = min(sweep.cap_w[0] for sweep in sweeps), max(sweep.cap_w[-1] for sweep in sweeps)
        if not (node_type.device and min_w <= cap_w <= max_w):
            problem = f"{cap_w} W requires device, and must be within the sweep's {min_w:g} to {max_w:g} W."
            raise SettingError(problem, setting="device_cap_w")
    log.notes.extend(notes)
    log.warnings.extend(warnings)
    jobs, queue = (frame[frame["pool"] == index] for frame in (log.jobs, log.queue))
    is_provisional = settings.calibration and not calibration
    return build_pool(node_type, sweeps, jobs, queue, [] if is_provisional else log.notes, calibration)


def _read_sweeps(path: Path, settings: BatchSettings) -> Sweeps:
    decimal_mark = settings.sweep_format.decimal_mark or settings.decimal_mark
    try:
        return read_sweep(path, settings.sweep_format.model_copy(update={"decimal_mark": decimal_mark}))
    except InputError as error:
        if error.setting:
            error.nest_setting("sweep_format")
        raise


def _read_limit(settings: BatchSettings, log: JobLog) -> StepPower:
    limit = StepPower.constant(math.inf if settings.cap_w is None else settings.cap_w)
    if settings.cap:
        format_options = settings.model_copy(update={"time_zone": settings.time_zone or log.zone})
        schedule = read_cap_schedule(settings.cap, format_options)
        schedule.check_zone(log.clock, settings.jobs.name, assume_utc=True)
        schedule = schedule.shift_origin(log.origin_s if log.clock.is_dated else None)
        limit = StepPower(schedule.times_s, schedule.values)
        log.warnings.extend(schedule.notes)
    return limit


def _check_limit(inputs: Inputs) -> None:
    settings, min_limit_w, floor_w = inputs.settings, inputs.limit.watts.min(), get_window(inputs).floor_w
    with wrap_input_errors(settings.cap) if settings.cap else wrap_setting_errors("cap_w"):
        if inputs.calibration and min_limit_w < floor_w:
            raise ValueError(
                f"the limit falls to {min_limit_w:,.0f} W, below the {floor_w:,.0f} W that is the calibration's upper "
                "bound with no job. Raise it, or set sleep_after"
            )
        check_limit(inputs.limit, [pool.node_type for pool in inputs.pools])


def _build_shed_window(settings: BatchSettings, log: JobLog) -> Window | None:
    start, every_s = settings.shed_from, settings.shed_every or math.inf
    if start is None or settings.shed_for is None:
        return None
    with wrap_setting_errors("shed_from"):
        if isinstance(start, time):
            start = (3600 * start.hour + 60 * start.minute - log.time_of_day_s) % DAY_S
            every_s = settings.shed_every or DAY_S
        elif isinstance(start, datetime):
            start = log.clock.convert_to_seconds(start) - log.origin_s
        window = Window(start, settings.shed_for, every_s)
        window.list_starts_s(log.end_s)  # validates the start and the repeat count
    return window
