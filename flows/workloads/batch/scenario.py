"""Builds a scenario from a job log, node types and sweeps, by assigning each job a pool and a cap curve."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from flows.calibration_file import Calibration
from flows.errors import wrap_setting_errors
from flows.formatting import format_count, format_number, format_power
from flows.settings import profile
from flows.workloads.batch.config import NodeTypeSettings
from flows.workloads.batch.job_power import predict_job_watts
from forecast.curves import Curve, Sweep, best_cap, fit_curves
from simcore.arrays import Bools, Floats, Ints
from simcore.batch.scenario import Jobs, Levels, NodeType, Scenario
from simcore.steps import StepPower

_LEVEL_COUNT = 13  # evenly spaced caps, to which the cap of minimum energy is added
_IDLE_QUANTILE = 0.05  # an assumed idle power is at most this quantile of the jobs' measured power
_JOB_POWER_NOTES = {
    "curve_dealt": "matched no application, and were dealt a curve at random by name; `applications` maps them.",
    "measured_energy": "draw the mean power that the log, a catalogue or a calibration gives them, at the highest cap.",
    "predicted": "were admitted on a prediction from earlier jobs, as their own power is unknown until they have run.",
    "raised_to_idle": "would draw less than an idle node, and were raised to that.",
}


class Pool(NamedTuple):
    """The nodes of one type and their power. `busy_w` applies if there are no `sweeps`."""

    settings: NodeTypeSettings
    node_type: NodeType
    sweeps: Sequence[Sweep]
    busy_w: float


@dataclass(frozen=True)
class ScenarioSetup:
    """A scenario and how it was derived.

    Attributes:
        scenario: The nodes, curves and limit, with the jobs of the log and then those of the queue.
        pool_curves: The indices of each pool's curves in `scenario`.
        applications: The application of each curve in `scenario`; empty for a pool without a sweep.
        fitted_curves: The curves that were fitted to the sweeps.
        job_counts: The number of the log's jobs by the source of their power.
        notes: What was assumed.
    """

    scenario: Scenario
    pool_curves: Sequence[range]
    applications: Sequence[str]
    fitted_curves: Sequence[Curve]
    job_counts: dict[str, int]
    notes: Sequence[str]


def assign_pools(jobs: pd.DataFrame, node_types: Sequence[NodeTypeSettings]) -> Ints:
    """Return the index of each job's node type.

    A job gets the first type that lists its partition. Other jobs are distributed over the types that list no
    partition, in proportion to their node counts.
    """
    candidates = [index for index, entry in enumerate(node_types) if not entry.partitions] or range(len(node_types))
    sizes = np.array([entry.count if index in candidates else 0 for index, entry in enumerate(node_types)])
    cumulative = np.where(jobs["nodes"].to_numpy()[:, None] <= sizes, sizes, 0).cumsum(axis=1)
    quantiles = np.arange(len(jobs)) * (math.sqrt(5) - 1) / 2 % 1  # the golden ratio gives the lowest discrepancy
    pools = (cumulative > quantiles[:, None] * cumulative[:, -1:]).argmax(axis=1)
    pools[cumulative[:, -1] == 0] = sizes.argmax()
    for index, entry in reversed(list(enumerate(node_types))):
        pools[jobs["partition"].isin(entry.partitions)] = index
    return pools


def build_pool(
    settings: NodeTypeSettings,
    sweeps: Sequence[Sweep],
    jobs: pd.DataFrame,
    queue: pd.DataFrame,
    notes: list[str],
    calibration: Calibration | None = None,
) -> Pool:
    """Derive the unset power keys from `calibration`, `sweeps`, the pool's `jobs` and the defaults.

    The assumed values are appended to `notes`.
    """
    defaults, measured = profile("batch"), jobs.dropna(subset="node_w")
    node_s = measured["runtime_s"] * measured["nodes"] * measured["attributed_share"]
    mean_w = measured["energy_j"].sum() / node_s.sum() if len(measured) else None
    busy_w, idle_w, assumptions = settings.busy_w or mean_w or defaults["busy_w"], settings.idle_w, []
    if calibration:
        busy_w = settings.busy_w or calibration.model.busy_w or busy_w
        idle_w = calibration.model.idle_w if idle_w is None else idle_w
    elif not (sweeps or settings.busy_w) and (len(measured) < len(jobs) or queue["node_w"].isna().any()):
        assumptions.append(f"busy_w {format_power(busy_w)}")
    if idle_w is None:
        known_w = np.concatenate(
            [settings.base_w + settings.devices * sweep.power_w for sweep in sweeps] or [np.array([busy_w])]
        )
        low_w = np.fmin(known_w.min(), measured["node_w"].quantile(_IDLE_QUANTILE, interpolation="lower"))
        idle_w = min(defaults["idle_share"] * known_w.max(), low_w)
        assumptions.append(f"idle_w {format_power(idle_w)}")
    sleep: dict[str, Any] = {}
    if settings.sleep_after is not None:
        for key, value, default in [
            ("sleep_w", settings.sleep_w, defaults["sleep_share"] * idle_w),
            ("boot_w", settings.boot_w, defaults["boot_share"] * idle_w),
            ("boot_s", settings.boot, defaults["boot_s"]),
        ]:
            sleep[key] = default if value is None else value
            assumptions += [f"{key} {format_number(default)}"] if value is None else []
        sleep["sleep_after_s"] = settings.sleep_after
    if assumptions:
        notes.append(f"Assumed for each {settings.name}: {', '.join(assumptions)}. Set them to your own.")
    with wrap_setting_errors(f"node type '{settings.name}'"):
        return Pool(settings, NodeType(settings.count, float(idle_w), name=settings.name, **sleep), sweeps, busy_w)


def build_scenario(
    jobs: pd.DataFrame,
    pools: Sequence[Pool],
    limit: StepPower,
    patterns: Mapping[str, str],
    seed: int,
    queue: pd.DataFrame | None = None,
) -> ScenarioSetup:
    """Fit the cap curves, and assign one to each job.

    Args:
        jobs: The jobs of the log, as in `Inputs.log`.
        pools: The nodes.
        limit: The power limit.
        patterns: The application for each pattern of job names.
        seed: The seed of the power prediction, and for jobs that match no application and get a random curve.
        queue: The running and pending jobs, likewise. Their time limits stand for their runtimes.
    """
    log_count, history = len(jobs), _build_history(jobs)
    if queue is not None and len(queue):
        queue = queue.assign(submit_s=jobs["submit_s"].max() if log_count else 0.0, runtime_s=queue["limit_s"])
        jobs = pd.concat([jobs, queue], join="inner", ignore_index=True) if log_count else queue
    pool_curves: list[range] = []
    levels: list[Levels] = []
    fitted_curves: list[Curve] = []
    applications: list[str] = []
    curve_indices, is_random = np.zeros(len(jobs), int), np.zeros(len(jobs), bool)
    for index, pool in enumerate(pools):
        in_pool, curves = (jobs["pool"] == index).to_numpy(), fit_curves(pool.sweeps).curves if pool.sweeps else []
        names = [sweep.application for sweep in pool.sweeps]
        curve_indices[in_pool] = len(levels)
        if names:
            matches = _match_applications(jobs["name"][in_pool], names, patterns)
            random_indices = _assign_random_curves(jobs["name"][in_pool], len(names), seed)
            curve_indices[in_pool] += np.where(matches >= 0, matches, random_indices)
            is_random[in_pool] = matches < 0
        fitted_curves += curves
        pool_curves.append(range(len(levels), len(levels) + max(len(curves), 1)))
        levels += [_build_levels(curve, pool.settings) for curve in curves] or [Levels.create_uncapped(pool.busy_w)]
        applications += names or [""]
    top_level_w = np.array([curve.power_w[-1] for curve in levels])[curve_indices]
    draw_w, admission_w, is_predicted = _assign_job_watts(jobs, history, log_count, pools, top_level_w, seed)
    scale = admission_w / top_level_w
    columns = {name: jobs[name].to_numpy() for name in ("submit_s", "runtime_s", "limit_s", "nodes", "pool")}
    columns |= {name: pd.factorize(jobs[name])[0] for name in ("user", "name")}
    columns |= {"share": jobs["node_share"].to_numpy(), "mean_scale": draw_w / top_level_w}
    with wrap_setting_errors("nodes"):
        node_types = [pool.node_type for pool in pools]
        scenario = Scenario(node_types, levels, Jobs(**columns, curve=curve_indices, scale=scale), limit)
    is_swept = np.array([bool(pool.sweeps) for pool in pools])[jobs["pool"]]
    idle_w = np.array([pool.node_type.idle_w for pool in pools])[jobs["pool"]]
    masks = {
        "curve_by_name": is_swept & ~is_random,
        "curve_dealt": is_random,
        "measured_energy": jobs["node_w"].notna().to_numpy(),
        "predicted": is_predicted,
        "raised_to_idle": draw_w < idle_w * (1 - 1e-9),
    }
    counts = {key: int(mask[:log_count].sum()) for key, mask in masks.items()}
    notes = [f"{format_count(counts[key], 'job')} {text}" for key, text in _JOB_POWER_NOTES.items() if counts[key]]
    notes += [] if is_swept.any() else ["With no sweep, no job can be capped."]
    return ScenarioSetup(scenario, pool_curves, applications, fitted_curves, counts, notes)


def select_jobs(scenario: Scenario, indices: Ints | slice, submit_s: Floats | None = None) -> Scenario:
    """Return `scenario` with only the jobs at `indices`, and with `submit_s` as their submission times if it is set."""
    columns = {name: column[indices] for name, column in vars(scenario.jobs).items()}
    if submit_s is not None:
        columns["submit_s"] = submit_s
    return replace(scenario, jobs=Jobs(**columns))


def mask_fitting_jobs(jobs: pd.DataFrame, pools: Sequence[Pool]) -> Bools:
    """Return a mask of the `jobs` that need no more nodes than their pool has."""
    return jobs["nodes"].to_numpy() <= np.array([pool.node_type.count for pool in pools])[jobs["pool"]]


def _build_history(jobs: pd.DataFrame) -> pd.DataFrame:
    """Return the measured jobs with end_s. One without a recorded start is taken to start at its submission."""
    measured = jobs[jobs["is_measured"]]
    return measured.assign(end_s=np.fmax(measured["start_s"], measured["submit_s"]) + measured["runtime_s"])


def _assign_job_watts(
    jobs: pd.DataFrame, history: pd.DataFrame, log_count: int, pools: Sequence[Pool], default_w: Floats, seed: int
) -> tuple[Floats, Floats, Bools]:
    """Return each job's uncapped draw, the watts at which it is admitted, and whether those are predicted.

    The first `log_count` jobs are replayed, so their measurements never affect their own admission. The others are the
    queue, which is predicted from all of `history`, unless a running job has a measurement already.
    """
    node_w, pool_indices = jobs["node_w"].to_numpy(float), jobs["pool"].to_numpy()
    is_queued, is_missing = np.arange(len(jobs)) >= log_count, np.isnan(node_w)
    has_busy_w = np.array([bool(pool.settings.busy_w) and not pool.sweeps for pool in pools])[pool_indices]
    is_unknown = (jobs["is_measured"].to_numpy(bool) & ~is_queued) | (is_missing & ~has_busy_w)
    mean_w, upper_w = np.full((2, len(jobs)), np.nan)
    for index, pool_history in history.groupby("pool"):
        mask = is_unknown & (pool_indices == index)
        submit_s = np.where(is_queued, history["end_s"].max(), jobs["submit_s"])
        mean_w[mask], upper_w[mask] = predict_job_watts(pool_history, jobs.assign(submit_s=submit_s)[mask], seed)
    draw_w = np.where(is_missing, np.where(mean_w > 0, mean_w, default_w), node_w)
    is_predicted = upper_w > 0
    admission_w = np.where(is_unknown, np.where(is_predicted, upper_w, default_w), draw_w)
    return draw_w, np.where(is_missing, np.maximum(admission_w, draw_w), admission_w), is_predicted


def _build_levels(curve: Curve, settings: NodeTypeSettings) -> Levels:
    caps_w = np.union1d(np.linspace(curve.sweep.cap_w[0], curve.sweep.cap_w[-1], _LEVEL_COUNT), best_cap(curve))
    node_w = settings.base_w + settings.devices * curve.power_w(caps_w)
    return Levels(caps_w.tolist(), node_w.tolist(), curve.runtime_s(caps_w).tolist())


def _match_applications(job_names: pd.Series, applications: Sequence[str], patterns: Mapping[str, str]) -> Ints:
    """Return each job's application: by exact name, by case-insensitive name, by the first matching pattern, or -1."""
    indices = {name.casefold(): index for index, name in enumerate(applications)}
    indices |= {name: index for index, name in enumerate(applications)}

    def find_index(name: str) -> int:
        targets = (target for pattern, target in patterns.items() if fnmatchcase(name, pattern))
        return next((indices[key] for key in (name, name.casefold(), *targets) if key in indices), -1)

    codes, unique_names = pd.factorize(job_names)
    return np.array([find_index(name) for name in unique_names], int)[codes]


def _assign_random_curves(job_names: pd.Series, curve_count: int, seed: int) -> Ints:
    """Draw one curve for each distinct name, and one for each job without a name."""
    codes, unique_names = pd.factorize(job_names)
    rng = np.random.default_rng(seed)
    by_name = rng.integers(curve_count, size=len(unique_names))[codes]
    return np.where(job_names == "", rng.integers(curve_count, size=len(job_names)), by_name)
