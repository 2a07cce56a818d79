"""Reconciles the controller's reservations, so that the watts withheld never fall below both the old and new values."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from itertools import count

from flows.control.slurm.actions import Action
from flows.control.slurm.state import LICENSE_NAME, ClusterState, SlurmReservation
from optim.control.problem import Reservation

BARRIER_NAME = "joulery_barrier"
_BARRIER_DURATION_S = 600

type _Pair = tuple[SlurmReservation, Reservation]


def plan_reservations(state: ClusterState, targets: Sequence[Reservation]) -> tuple[list[Action], list[Action]]:
    """Plan the changes to the licence reservations.

    Each reservation first grows to the union of its old and new extent, and shrinks after the jobs are updated. Slurm
    rejects overlapping reservations whose sum exceeds the licence's total. If the unions would, a barrier (a short
    reservation of all nodes) prevents starts while the reservations shrink first.

    Returns:
        The actions that precede the updates of jobs, and those that follow them.
    """
    now_s = state.time_s
    own = [entry for entry in state.reservations if entry.is_own and entry.name.removeprefix("joulery_").isdecimal()]
    targets, available_w = _fit_targets(state, targets)
    pairs, surplus, missing = _match_reservations(own, targets, now_s)
    used_names = {entry.name for entry in own}
    names = (name for index in count() if (name := f"joulery_{index}") not in used_names)
    creations = [_build_creation(name, target, now_s) for target, name in zip(missing, names, strict=False)]
    deletions = [build_deletion(entry.name, "the reservation is no longer needed") for entry in surplus]
    has_barrier = any(entry.name == BARRIER_NAME for entry in state.reservations)
    barrier_deletion = build_deletion(BARRIER_NAME, "the reservations are up to date")

    peak_w = sum(max(entry.watts, target.watts) for entry, target in pairs)
    if peak_w + sum(entry.watts for entry in surplus) + sum(target.watts for target in missing) > available_w:
        pairs.sort(key=lambda pair: pair[1].watts - pair[0].watts)
        updates = [action for entry, target in pairs for action in _build_update(entry, target, now_s)]
        changes = [replace(action, is_loosening=True, is_critical=True) for action in (*deletions, *updates)]
        # After a failure, a creation can only withhold more, so it is never skipped.
        return [_build_barrier(has_barrier, now_s), *changes, *creations], [barrier_deletion]

    growth, shrinkage = creations, []
    for entry, target in pairs:
        start_s, end_s = min(entry.start_s, target.start_s), max(entry.end_s, target.end_s)
        union = Reservation(start_s, end_s, max(entry.watts, target.watts), target.reason)
        growth += [replace(action, is_critical=True) for action in _build_update(entry, union, now_s)]
        grown = SlurmReservation(entry.name, *union[:3])
        shrinkage += [replace(action, is_loosening=True) for action in _build_update(grown, target, now_s)]
    return growth, [*shrinkage, *deletions, *([barrier_deletion] if has_barrier else [])]


def build_deletion(name: str, reason: str) -> Action:
    """Return the action that deletes a reservation."""
    return Action("reservation", ("scontrol", "delete", f"ReservationName={name}"), reason, is_loosening=True)


def _fit_targets(state: ClusterState, targets: Sequence[Reservation]) -> tuple[list[Reservation], int]:
    """Round targets outwards to seconds, and reduce them to the licences that others have not reserved."""
    targets = [target for target in targets if target.end_s > state.time_s]
    foreign_w = sum(
        entry.watts
        for entry in state.reservations
        if not entry.is_own and any(target.start_s < entry.end_s and entry.start_s < target.end_s for target in targets)
    )
    remaining_w = available_w = max((state.license_total_w or 0) - foreign_w, 0)
    fitted = []
    for start_s, end_s, watts, reason in targets:
        if watts > remaining_w:
            watts, reason = remaining_w, f"{reason} (only {remaining_w} of {watts} W can be reserved)"
        if watts > 0:
            fitted.append(Reservation(math.floor(start_s), math.ceil(end_s), watts, reason))
            remaining_w -= watts
    return fitted, available_w


def _match_reservations(
    existing: Sequence[SlurmReservation], targets: Sequence[Reservation], now_s: float
) -> tuple[list[_Pair], list[SlurmReservation], list[Reservation]]:
    """Pair each target with the most similar reservation. Return the pairs, and the unpaired entries of each list."""
    candidates = sorted(
        (len(list(_list_changed_fields(entry, target, now_s))), abs(entry.watts - target.watts), index, target_index)
        for index, entry in enumerate(existing)
        for target_index, target in enumerate(targets)
        # Slurm cannot postpone a reservation that has started, or update one that has ended.
        if entry.end_s > now_s and not entry.start_s <= now_s < target.start_s
    )
    pairs, surplus, missing = [], dict(enumerate(existing)), dict(enumerate(targets))
    for *_, index, target_index in candidates:
        if index in surplus and target_index in missing:
            pairs.append((surplus.pop(index), missing.pop(target_index)))
    return pairs, list(surplus.values()), list(missing.values())


def _list_changed_fields(entry: SlurmReservation, target: Reservation, now_s: float) -> Iterator[str]:
    is_moved = max(entry.start_s, now_s) != max(target.start_s, now_s)
    if is_moved:
        yield f"StartTime={format_time(target.start_s, now_s)}"
    if is_moved or entry.end_s != target.end_s:  # a new StartTime alone would keep the duration
        yield f"EndTime={format_time(target.end_s, now_s)}"
    if entry.watts != target.watts:
        yield f"Licenses={LICENSE_NAME}:{target.watts}"


def _build_update(entry: SlurmReservation, target: Reservation, now_s: float) -> list[Action]:
    fields = tuple(_list_changed_fields(entry, target, now_s))
    arguments = ("scontrol", "update", f"ReservationName={entry.name}", *fields)
    return [Action("reservation", arguments, target.reason)] if fields else []


def _build_creation(name: str, target: Reservation, now_s: float) -> Action:
    fields = _list_changed_fields(SlurmReservation(name, math.inf, math.inf), target, now_s)
    arguments = ("scontrol", "create", f"ReservationName={name}", *fields, "Users=root", "Flags=ANY_NODES")
    return Action("reservation", arguments, target.reason, is_critical=True)


def _build_barrier(exists: bool, now_s: float) -> Action:
    fields = [f"ReservationName={BARRIER_NAME}", f"EndTime={format_time(now_s + _BARRIER_DURATION_S, now_s)}"]
    if not exists:
        fields += ["StartTime=now", "Nodes=ALL", "Users=root", "Flags=OVERLAP,IGNORE_JOBS"]
    arguments = ("scontrol", "update" if exists else "create", *fields)
    return Action("reservation", arguments, "no job may start while watts move between reservations", is_critical=True)


def format_time(time_s: float, now_s: float) -> str:
    """Format a time for scontrol, which runs in UTC. A past time is "now"."""
    return "now" if time_s <= now_s else f"{datetime.fromtimestamp(time_s, UTC):%Y-%m-%dT%H:%M:%S}"
