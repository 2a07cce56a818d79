"""The design columns of partitions, users and names: the nodes that each label keeps busy at each reading."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from forecast.site_power.features import LABEL_COLUMNS, JobIntervals, factorize_labels
from forecast.site_power.readings import Floats, Indices, MeterReadings, locate_steps

if TYPE_CHECKING:
    from scipy.sparse import csc_array

MAX_LABELS = 20_000  # per job column, by node time; the others have no effect
MAX_DENSE_CELLS = 2_000_000
MAX_DENSE_LABELS = 200


@dataclass(frozen=True)
class LabelColumns:
    """One design column for each label, in descending order of node time.

    Attributes:
        groups: Each label's index into `LABEL_COLUMNS`.
        labels: The labels.
        dense: The columns of the first labels.
        differences: The first differences of the other columns, or None if there are none.
    """

    groups: Indices
    labels: list[str]
    dense: Floats
    differences: csc_array | None

    def build_effects(self, coefficients: Floats, is_used: list[bool]) -> dict[str, dict[str, float]]:
        """Key `coefficients` by job column and label, for the job columns marked in `is_used`."""
        return {
            LABEL_COLUMNS[group]: {self.labels[i]: float(coefficients[i]) for i in np.flatnonzero(self.groups == group)}
            for group in np.unique(self.groups)
            if is_used[group]
        }


def build_label_columns(
    jobs: pd.DataFrame, intervals: JobIntervals, node_time: Floats, readings: MeterReadings
) -> LabelColumns:
    """Build the columns of the labels with positive `node_time`. A job column with one value is skipped."""
    from scipy.sparse import csc_array, hstack

    (start_index, start_fraction), (end_index, end_fraction) = (
        locate_steps(time_s, readings) for time_s in (intervals.start_s, intervals.end_s)
    )
    rows = np.column_stack([start_index, start_index + 1, end_index, end_index + 1]).astype(np.int32)
    steps = np.column_stack([start_fraction, 1 - start_fraction, -end_fraction, end_fraction - 1])
    steps *= intervals.nodes[:, None]
    blocks, groups, labels, label_times = [csc_array((len(readings), 0))], [], [], []
    for group, column in enumerate(LABEL_COLUMNS):
        codes, distinct_labels = factorize_labels(jobs, column)
        times = np.bincount(codes + 1, node_time, len(distinct_labels) + 1)
        if np.count_nonzero(times) < 2:
            continue
        kept = np.argsort(-times[1:], kind="stable")[: min(np.count_nonzero(times[1:]), MAX_LABELS)]
        entries = (steps.ravel(), (rows.ravel(), np.repeat(codes.astype(np.int32) + 1, 4)))
        blocks.append(csc_array(entries, shape=(len(readings) + 2, len(times)))[:, kept + 1][:-2])
        groups += [group] * len(kept)
        labels += [distinct_labels[index] for index in kept]
        label_times += times[kept + 1].tolist()
    order = np.argsort(-np.array(label_times), kind="stable")
    differences = hstack(blocks, format="csc")[:, order]
    differences.eliminate_zeros()
    dense_count = min(MAX_DENSE_LABELS, MAX_DENSE_CELLS // len(readings))
    return LabelColumns(
        np.array(groups, dtype=np.intp)[order],
        [labels[index] for index in order],
        differences[:, :dense_count].toarray().cumsum(axis=0),
        differences[:, dense_count:] if len(labels) > dense_count else None,
    )
