"""Precomputed bounds and symmetries that prune CNS's searches without changing their results."""

from typing import Any

import numpy as np

from simcore.cluster import Cluster
from simcore.jit import fill_fields


def prepare_cns(dispatcher: Any, engine: Any, cluster: Cluster) -> None:
    """Initialize the dispatcher's candidate servers and lower bounds."""
    active_w = engine["cards"]["active_w"]
    _group_identical_servers(dispatcher, engine["servers"][: len(cluster.servers)], cluster)
    rack_starts = np.r_[0, np.bincount(cluster.rack_of).cumsum()]
    fill_fields(dispatcher, rack_servers=np.argsort(cluster.rack_of, kind="stable"), rack_starts=rack_starts)
    _bound_servers(dispatcher, active_w, cluster)
    if len(cluster.fabric_links):
        _bound_paths(dispatcher, active_w, cluster)


def _group_identical_servers(dispatcher: Any, servers: np.ndarray, cluster: Cluster) -> None:
    attributes = np.c_[cluster.server_card, servers["type_index"], servers["pools"], servers["nic_rate"]]
    group_ids = np.r_[0, np.diff(attributes, axis=0).any(axis=1).cumsum()]
    candidates = np.flatnonzero(np.arange(len(group_ids)) - np.searchsorted(group_ids, group_ids) < 2)
    dispatcher["identical_end"][: len(group_ids)] = np.searchsorted(group_ids, group_ids, side="right")
    dispatcher["candidates"][: len(candidates)], dispatcher["candidate_count"] = candidates, len(candidates)
    dispatcher["is_candidate"][candidates] = True


def _bound_servers(dispatcher: Any, active_w: np.ndarray, cluster: Cluster) -> None:
    busy_w = np.array([server_type.peak_w - server_type.idle_w for server_type in cluster.server_types])
    dispatcher["min_run_w"] = (busy_w / [server_type.speed for server_type in cluster.server_types]).min()
    dispatcher["min_rack_w"] = active_w[cluster.server_card].min()
    dispatcher["min_endpoint_byte_j"] = ((busy_w + active_w[cluster.server_card]) / cluster.nic_rate).min()


def _bound_paths(dispatcher: Any, active_w: np.ndarray, cluster: Cluster) -> None:
    """Bound the weight of a path, which has an egress and an ingress link unless racks are directly connected."""
    links = cluster.fabric_links
    byte_j = active_w[cluster.cable_cards.ravel()[links ^ 1]] / cluster.cable_rate[links // 2] * (1 - 1e-9)
    leaves, enters = cluster.link_tail[links] < cluster.rack_count, cluster.link_tail[links ^ 1] < cluster.rack_count
    dispatcher["min_ingress_byte_j"] = byte_j[enters].min()
    dispatcher["min_path_byte_j"] = byte_j[enters].min() + (0.0 if (leaves & enters).any() else byte_j[leaves].min())
