"""Groups a meter's series by device. A change of any label, such as `pod`, starts a new series of the same device."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from flows.ingest.prometheus.client import Labels
from flows.ingest.prometheus.semantics import LOOKBACK_S, MetricSemantics
from simcore.arrays import Bools, Floats, Ints

GAP_FACTOR = 2.5  # a spacing between samples of this many times the median is a gap


@dataclass(frozen=True)
class Series:
    """The value at each time of the grid, and the time of its sample. Prometheus repeats a sample for five minutes."""

    values: Floats
    sample_times_s: Floats

    def deduplicate_samples(self) -> tuple[Floats, Floats]:
        """Return the times and values of the distinct finite samples."""
        is_known = np.isfinite(self.values + self.sample_times_s)
        sample_times_s, first_indices = np.unique(self.sample_times_s[is_known], return_index=True)
        return sample_times_s, self.values[is_known][first_indices]

    def compute_active_mask(self) -> Bools:
        """Return where the series has a sample, except for the repetitions of its last sample before a gap."""
        indices = np.flatnonzero(~np.isnan(self.values + self.sample_times_s))
        times_s, first_indices, inverse = np.unique(
            self.sample_times_s[indices], return_index=True, return_inverse=True
        )
        is_active = np.zeros(len(self.values), bool)
        if len(times_s) > 1:
            spacing_s = np.diff(times_s)
            is_active[indices] = np.r_[spacing_s < GAP_FACTOR * np.median(spacing_s), False][inverse]
        is_active[indices[first_indices]] = True
        return is_active


@dataclass
class Device:
    """The series that one device has had in succession.

    Attributes:
        labels: The labels of its first series.
        parts: The series.
        is_active: Whether any of them is active at each time of the grid.
    """

    labels: Labels
    parts: list[Series]
    is_active: Bools

    def merge_parts(self, is_selector: bool) -> Series:
        """Return one series. Only a selector has the sample times that resolve an overlap; otherwise it is unknown."""
        merged = _merge_series(self.parts)
        if is_selector:
            return merged
        part_counts = np.sum([~np.isnan(part.values) for part in self.parts], axis=0)
        return Series(np.where(part_counts > 1, np.nan, merged.values), merged.sample_times_s)


def get_device_labels(labels: Labels) -> Labels:
    """DCGM repeats a GPU's reading for each of its MIG slices, and for each pod that has used it."""
    return tuple(pair for pair in labels if pair[0] == "UUID") or labels


def group_by_device(series: dict[Labels, Series], grid_s: Ints, semantics: MetricSemantics) -> list[Device]:
    """Assign each series to the device with the most labels in common, among those that are not concurrent with it."""
    groups = defaultdict(list)
    for labels, item in series.items():
        groups[get_device_labels(labels)].append(item)
    merged = {labels: _merge_series(group) for labels, group in groups.items()}
    masks = {labels: item.compute_active_mask() for labels, item in merged.items()}
    max_overlap_s = 0 if semantics.is_selector else semantics.window_s or LOOKBACK_S
    max_overlap_count = int(max_overlap_s // (grid_s[1] - grid_s[0])) + 1
    devices: list[Device] = []
    for labels in sorted(merged, key=lambda labels: masks[labels].argmax()):
        mask = masks[labels]
        if not mask.any():
            continue
        candidates = [item for item in devices if _is_successive(item.is_active, mask, max_overlap_count)]
        if device := max(candidates, key=lambda item: len(set(item.labels) & set(labels)), default=None):
            device.parts.append(merged[labels])
            device.is_active = device.is_active | mask
        else:
            devices.append(Device(labels, [merged[labels]], mask))
    return devices


def _is_successive(first: Bools, second: Bools, max_overlap_count: int) -> bool:
    """Whether neither mask contains the other, and no overlap is longer than `max_overlap_count` grid points."""
    if not ((second > first).any() and (first > second).any()):
        return False
    edges = np.flatnonzero(np.diff(np.r_[False, first & second, False]))
    return bool((edges[1::2] - edges[::2] <= max_overlap_count).all())


def _merge_series(group: list[Series]) -> Series:
    """Take the most recent finite sample at each time."""
    sample_times_s = np.array([np.where(np.isfinite(item.values), item.sample_times_s, np.nan) for item in group])
    latest_s = np.fmax.reduce(sample_times_s)
    values = np.where(sample_times_s == latest_s, [item.values for item in group], np.nan)
    return Series(np.fmax.reduce(values), latest_s)
