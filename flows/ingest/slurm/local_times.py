"""Converts the naive local times of jobs to epoch seconds, also in the repeated hour of a DST transition."""

from itertools import pairwise, product

import numpy as np
import pandas as pd

from simcore.arrays import Bools, Floats

EVENT_COLUMNS = ("submit_s", "eligible_s", "start_s", "end_s")
_TOLERANCE_S = 60.0


def localize_times_s(naive_s: Floats, zone: str) -> Floats:
    """Return the first and the last occurrence of each time, with shape (2, n). A nonexistent time is NaN."""
    naive = pd.DatetimeIndex((naive_s * 1e6).round().astype("datetime64[us]"))

    def convert_to_epoch_s(times: pd.DatetimeIndex, ambiguous: Bools | str) -> Floats:
        localized = times.tz_localize(zone, ambiguous=ambiguous, nonexistent="NaT")
        return (localized.tz_convert(None).to_numpy() - np.datetime64(0, "s")) / np.timedelta64(1, "s")

    bounds_s = np.tile(convert_to_epoch_s(naive, "NaT"), (2, 1))
    if len(repeated := naive[is_repeated := np.isnan(bounds_s[0]) & ~np.isnan(naive_s)]):
        occurrences_s = [convert_to_epoch_s(repeated, np.full(len(repeated), is_dst)) for is_dst in (True, False)]
        bounds_s[:, is_repeated] = np.sort(occurrences_s, axis=0)
    return bounds_s


def resolve_occurrences(bounds_s: Floats, duration_s: Floats, is_job: Bools) -> tuple[Floats, Bools]:
    """Select an occurrence of each time, by the order of a job's events, its duration, and the order of the rows.

    Args:
        bounds_s: The result of `localize_times_s` for each of `EVENT_COLUMNS`, with shape (4, 2, n).
        duration_s: The time from each start to its end, or NaN.
        is_job: The rows that are in submission order, which steps are not.

    Returns:
        The times, with shape (4, n), and the mask of the jobs that remain ambiguous and get the earliest valid times.
    """
    times_s = bounds_s[:, 0].copy()
    is_ambiguous = (bounds_s[:, 0] < bounds_s[:, 1]).any(axis=0) & is_job
    if not len(indices := np.flatnonzero(is_ambiguous)):
        return times_s, is_ambiguous
    selections = np.array(list(product((0, 1), repeat=len(EVENT_COLUMNS))))
    candidates_s = bounds_s[:, :, indices][np.arange(len(EVENT_COLUMNS)), selections]  # candidate, event, row
    latest_s = np.fmax.accumulate(candidates_s, axis=1)
    penalties = 2 * (candidates_s < latest_s).sum(axis=1)
    penalties += 2 * (abs(candidates_s[:, 3] - candidates_s[:, 2] - duration_s[indices]) > _TOLERANCE_S)
    ordered_submit_s = _infer_submit_times_s(bounds_s[0], is_job)[indices]
    penalties += abs(candidates_s[:, 0] - ordered_submit_s) > 0
    times_s[:, indices] = candidates_s[penalties.argmin(axis=0), :, np.arange(len(indices))].T
    is_different = (abs(candidates_s - times_s[:, indices]) > 0).any(axis=1)
    is_ambiguous[indices] = (is_different & (penalties == penalties.min(axis=0))).any(axis=0)
    return times_s, is_ambiguous


def _infer_submit_times_s(bounds_s: Floats, is_job: Bools) -> Floats:
    """Resolve each repeated hour in which the submissions jump backwards exactly once. Other times are NaN."""
    submit_s = np.full(len(is_job), np.nan)
    first_s, known_s = bounds_s[0], bounds_s[0][is_job & ~np.isnan(bounds_s[0])]
    if not len(indices := np.flatnonzero(is_job & (first_s < bounds_s[1]))):
        return submit_s
    if known_s[-1] < known_s[0] - 3600:  # the newest row is first
        indices = indices[::-1]
    boundaries = 1 + np.flatnonzero(abs(np.diff(first_s[indices])) > 86400)
    for start, end in pairwise([0, *boundaries, len(indices)]):
        rows = indices[start:end]
        if len(jumps := np.flatnonzero(np.diff(first_s[rows]) < -_TOLERANCE_S)) == 1:
            submit_s[rows] = bounds_s[(np.arange(len(rows)) > jumps[0]).astype(int), rows]
    return submit_s
