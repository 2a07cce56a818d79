"""Imputation at an unmeasured cap: `shape`, corrected by its error for similar applications that were measured."""

from collections.abc import Sequence

import numpy as np

from forecast.curves.curve import QUANTITIES
from forecast.curves.models import SweepGroup, shape
from forecast.series import Floats

# The distance between two curves is the root mean square difference of their logarithms.
_DISTANCE_OFFSET = 0.005  # bounds the weight of an identical peer
_PRIOR_DISTANCE = 0.5  # a peer at this distance has the same weight as the prior, which is no correction


def impute_from_peers(
    group: SweepGroup, peers: Sequence[SweepGroup], cap_w: float, quantity: str, exclude_self: bool = False
) -> Floats:
    """Estimate `quantity` for each application of `group` at a cap at which it was not measured.

    Args:
        group: The measurements of the applications.
        peers: Groups that were measured at `cap_w` and at all caps of `group`.
        cap_w: The cap in watts.
        quantity: One of `QUANTITIES`.
        exclude_self: Whether `peers[0]` has the applications of `group`, so that each must ignore its own column.
    """
    from scipy.spatial.distance import cdist

    target_cap_w = np.array([cap_w])
    peer_inputs, peer_targets = (_concatenate_groups(peers, caps_w) for caps_w in (group.cap_w, target_cap_w))
    log_errors = np.log(getattr(peer_targets, quantity) / shape(peer_inputs, quantity)(target_cap_w))[0]
    distances = cdist(_build_features(group), _build_features(peer_inputs)) / np.sqrt(2 * len(group.cap_w))
    weights = (distances + _DISTANCE_OFFSET) ** -2
    if exclude_self:
        np.fill_diagonal(weights, 0.0)
    correction = np.exp(weights @ log_errors / (weights.sum(axis=1) + _PRIOR_DISTANCE**-2))
    return shape(group, quantity)(target_cap_w)[0] * correction


def impute_missing_caps(group: SweepGroup, peers: Sequence[SweepGroup]) -> SweepGroup:
    """Return `group` with an imputed row for each cap within its range at which only `peers` were measured."""
    all_caps_w = np.concatenate([group.cap_w, *(peer.cap_w for peer in peers)])
    caps_w = np.unique(all_caps_w[(all_caps_w >= group.cap_w[0]) & (all_caps_w <= group.cap_w[-1])])

    def get_row(cap_w: float, quantity: str) -> Floats:
        if cap_w in group.cap_w:
            return getattr(group.select_caps(np.array([cap_w])), quantity)[0]
        return impute_from_peers(group, [peer for peer in peers if cap_w in peer.cap_w], cap_w, quantity)

    return SweepGroup(caps_w, *(np.array([get_row(cap_w, quantity) for cap_w in caps_w]) for quantity in QUANTITIES))


def _concatenate_groups(groups: Sequence[SweepGroup], caps_w: Floats) -> SweepGroup:
    """Concatenate the applications of `groups`, restricted to `caps_w`."""
    subsets = [group.select_caps(caps_w) for group in groups]
    return SweepGroup(caps_w, *(np.hstack([getattr(group, quantity) for group in subsets]) for quantity in QUANTITIES))


def _build_features(group: SweepGroup) -> Floats:
    """Build one row for each application: its centered log runtimes, then its log powers."""
    log_runtime = np.log(group.runtime_s)
    return np.vstack([log_runtime - log_runtime.mean(axis=0), np.log(group.power_w)]).T
