"""Detects shared nodes, and computes each job's share of its nodes and of their energy.

Slurm's ConsumedEnergy is that of the whole node for each job on it, so it is apportioned among them.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from flows.formatting import format_count
from flows.ingest.job_rows import MAX_NODE_W, MAX_SPAN_S, JobRows, is_pending, is_unfinished
from flows.ingest.slurm.node_timeline import NodeTimeline, expand_node_lists
from simcore.arrays import Bools, Floats, Ints

_TOLERANCE_S = 60.0  # between the recorded end of a job and the start of the next one on its nodes
_SMALL_CORE_SHARE = 0.25  # a larger allocation may be a whole node of a smaller type in the same partition
_RESOURCES = ("cores", "gpus")


class SharingOptions(NamedTuple):
    """The user's node size, and whether nodes are shared. None means that the log determines it."""

    cores_per_node: int | None
    gpus_per_node: int | None
    shared_nodes: bool | None


def assign_node_shares(rows: JobRows, options: SharingOptions) -> None:
    """Add node_share and attributed_share to `rows.frame`, and reduce energy_j to each job's own part."""
    frame = rows.frame
    frame["node_share"] = frame["attributed_share"] = 1.0
    if options.shared_nodes is False or (frame["cores"].isna() & (frame["node_list"] == "")).all():
        return
    jobs = frame[~rows.is_dropped & (frame["nodes"] > 0)]
    partitions = pd.factorize(jobs["partition"])[0]
    demands = {name: (jobs[name] / jobs["nodes"]).to_numpy() for name in _RESOURCES}
    given_sizes = {"cores": options.cores_per_node or rows.cores_per_node, "gpus": options.gpus_per_node}
    sizes = {name: given_sizes[name] or _compute_group_maxima(demands[name], partitions) for name in _RESOURCES}
    is_small = (jobs["are_cores_allocated"] & ~is_pending(jobs["state"])).to_numpy() & (
        demands["cores"] < options.cores_per_node
        if options.cores_per_node
        else demands["cores"] <= _SMALL_CORE_SHARE * sizes["cores"]
    )
    start_s, runtime_s = jobs["start_s"].to_numpy(), jobs["runtime_s"].to_numpy()
    is_finished, is_timed = ~is_unfinished(jobs["state"]).to_numpy(), _mask_timed_jobs(jobs)
    late_start_s, end_s = start_s + np.minimum(_TOLERANCE_S, runtime_s / 2), start_s + runtime_s
    # Expanding the node lists of a large whole-node log is slow, so it needs an indication of sharing.
    should_expand = options.shared_nodes or is_small.any() or _has_same_list_overlap(jobs[is_timed])
    timed_indices = np.flatnonzero(is_timed & bool(should_expand))
    positions, node_ids = expand_node_lists(jobs.iloc[timed_indices])
    job_indices = timed_indices[positions]
    is_located = np.bincount(job_indices, minlength=len(jobs)) > 0
    timeline = NodeTimeline(job_indices, node_ids, late_start_s, end_s)
    # A running job is no evidence: Slurm's database can list a job as running long after it has ended.
    is_evidence = np.where(
        _compute_group_maxima(is_located, partitions), timeline.compute_peaks(is_finished.astype(float)) > 1, is_small
    )
    is_shared = _compute_group_maxima(is_evidence, partitions).astype(bool) | bool(options.shared_nodes)
    for name in _RESOURCES:
        if not given_sizes[name]:
            peaks = timeline.compute_peaks(np.nan_to_num(demands[name]))
            sizes[name] = _compute_group_maxima(np.fmax(demands[name], peaks), partitions)
    with np.errstate(invalid="ignore"):
        shares = np.fmax(demands["cores"] / sizes["cores"], demands["gpus"] / sizes["gpus"])
    shares = np.where(shares > 0, np.minimum(shares, 1.0), 1.0)
    if rows.nodes and _fits_only_if_shared(jobs, shares, rows.nodes):
        is_shared[:] = True
    if not is_shared.any():
        return
    shares = np.where(is_shared, shares / np.maximum(timeline.compute_peaks(shares), 1), 1.0)
    is_overlapping = is_shared & (timeline.compute_peaks(np.ones(len(jobs))) > 1)
    is_node_energy = jobs["is_node_energy"].to_numpy(bool)
    attributed = np.where(is_located & is_node_energy, 1.0, shares)
    energy_j = jobs["energy_j"].to_numpy() * np.where(is_node_energy, attributed, 1.0)
    if (is_apportioned := is_overlapping & is_node_energy).any():
        is_selected = is_overlapping[job_indices]
        timeline = NodeTimeline(job_indices[is_selected], node_ids[is_selected], start_s, end_s)
        node_s = runtime_s * jobs["nodes"].to_numpy()
        attributed[is_apportioned] = timeline.apportion_integral(shares)[is_apportioned] / node_s[is_apportioned]
        is_measured = is_apportioned & (energy_j > 0) & (energy_j <= MAX_NODE_W * node_s)
        power_w = timeline.fit_power_w(np.where(is_measured, energy_j, np.nan), shares)
        energy_j = np.where(is_apportioned, energy_j * attributed, energy_j)
        energy_j[is_measured] = timeline.apportion_integral(shares, power_w)[is_measured]
    frame.loc[jobs.index, ["node_share", "attributed_share", "energy_j"]] = np.c_[shares, attributed, energy_j]
    if (is_partial := shares < 1).any():
        inferred_sizes = {name: np.asarray(sizes[name])[is_partial] for name in _RESOURCES if not given_sizes[name]}
        rows.notes.append(_format_note(int(is_partial.sum()), inferred_sizes))


def compute_full_node_w(jobs: pd.DataFrame, idle_w: ArrayLike) -> pd.Series:
    """Return the watts of a node that is filled with jobs like each of `jobs`.

    Args:
        jobs: The columns node_w, node_share and attributed_share of a `JobLog`.
        idle_w: The power of an idle node in watts, for all jobs or for each.

    Returns:
        node_w with its part above `idle_w` scaled to the whole node. For a whole-node job it is node_w.
    """
    factors = jobs["attributed_share"] / jobs["node_share"]
    return jobs["node_w"] + (jobs["node_w"] - np.asarray(idle_w)).clip(lower=0) * (factors - 1)


def _mask_timed_jobs(jobs: pd.DataFrame) -> Bools:
    """Mask the jobs with a node list and a known interval. A suspended job releases its nodes at an unknown time."""
    was_suspended = (jobs["suspended_s"] > 0) | (
        ~is_unfinished(jobs["state"]) & (jobs["end_s"] - jobs["start_s"] > jobs["runtime_s"] + _TOLERANCE_S)
    )
    has_run = jobs["start_s"].notna() & jobs["runtime_s"].between(1e-3, MAX_SPAN_S)
    return np.asarray((jobs["node_list"] != "") & has_run & ~was_suspended, bool)


def _has_same_list_overlap(jobs: pd.DataFrame) -> bool:
    jobs = jobs[["node_list", "start_s", "runtime_s"]].sort_values(["start_s", "runtime_s"], ascending=[True, False])
    groups, _ = pd.factorize(jobs["node_list"])
    busy_until_s = (jobs["start_s"] + jobs["runtime_s"]).groupby(groups).cummax().groupby(groups).shift()
    return bool((busy_until_s - jobs["start_s"] > np.minimum(_TOLERANCE_S, jobs["runtime_s"] / 2)).any())


def _fits_only_if_shared(jobs: pd.DataFrame, shares: Floats, node_count: int) -> bool:
    """Return whether over 5% of the recorded starts exceed `node_count` as whole nodes, and under 1% by `shares`."""
    has_run = (jobs["start_s"].notna() & (jobs["runtime_s"] > 0)).to_numpy()
    if not (shares[has_run] < 1).any():
        return False
    start_s, runtime_s, nodes = (jobs[name].to_numpy()[has_run] for name in ("start_s", "runtime_s", "nodes"))
    order = np.argsort(np.r_[start_s + runtime_s, start_s], kind="stable")
    whole_fraction, shared_fraction = (
        (np.r_[-demand, demand][order].cumsum()[order >= len(nodes)] > node_count + 1e-6).mean()
        for demand in (nodes, nodes * shares[has_run])
    )
    return bool(whole_fraction > 0.05 and shared_fraction < 0.01)


def _compute_group_maxima(values: Floats | Bools, groups: Ints) -> Floats:
    return pd.Series(values, dtype=float).groupby(groups).transform("max").to_numpy()


def _format_note(job_count: int, inferred_sizes: dict[str, Floats]) -> str:
    note = f"{format_count(job_count, 'job')} shared nodes, whose idle power and energy count once."
    for name, sizes in inferred_sizes.items():
        if len(distinct := np.unique(sizes[sizes > 0])):
            size = f"{distinct[0]:g}" if len(distinct) == 1 else f"{distinct[0]:g} to {distinct[-1]:g}"
            note += f" The log implies {size} for {name}_per_node; set it to change that."
    return note
