"""The columns of a job frame as regression features."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from forecast.site_power.readings import Bools, Floats, Indices, MeterReadings, sample_load
from joulery_values.frames import convert_columns
from joulery_values.times import merge_calendars

LABEL_COLUMNS = ("partition", "user", "name")
SUBMISSION_COLUMNS = ("node_share", "cores", "gpus")
MEASURED_COLUMNS = ("utilization", "energy_j")  # known only after a job has run


def convert_jobs(jobs: pd.DataFrame, readings: MeterReadings | None = None) -> pd.DataFrame:
    """Return `jobs` with its times in seconds.

    Raises:
        ValueError: The times of `jobs` and `readings` differ in their form, or another numeric column has dates.
    """
    jobs, calendar = convert_columns(
        jobs, "jobs", ("start_s", "end_s"), ("nodes", *SUBMISSION_COLUMNS, *MEASURED_COLUMNS)
    )
    if readings is not None and "start_s" in jobs and jobs["start_s"].notna().any():
        merge_calendars({"jobs.start_s": calendar, "readings": readings.calendar})
    return jobs


def get_numbers(jobs: pd.DataFrame, column: str) -> Floats:
    """Return `column` as floats, with NaN for missing and infinite values."""
    if column not in jobs:
        return np.full(len(jobs), np.nan)
    values = jobs[column].to_numpy(dtype=float, na_value=np.nan)
    return np.where(np.isfinite(values), values, np.nan)


def compute_node_equivalents(jobs: pd.DataFrame) -> Floats:
    """Return each job's `nodes` times its `node_share`."""
    share = get_numbers(jobs, "node_share")
    return get_numbers(jobs, "nodes") * np.where(share > 0, np.minimum(share, 1), 1)


def compute_feature(jobs: pd.DataFrame, column: str) -> Floats:
    """Return `column` per whole node, NaN where unknown. The feature of `energy_j` is watts per node."""
    values = get_numbers(jobs, column)
    with np.errstate(divide="ignore", invalid="ignore"):
        if column == "energy_j":
            runtime_s = get_numbers(jobs, "end_s") - get_numbers(jobs, "start_s")
            values = np.where(values > 0, values, np.nan) / runtime_s
        if column in ("cores", "gpus", "energy_j"):
            values = values / compute_node_equivalents(jobs)
    return np.where(np.isfinite(values) & (values >= 0), values, np.nan)


def factorize_labels(jobs: pd.DataFrame, column: str) -> tuple[Indices, list[str]]:
    """Return each job's index into the distinct labels of `column`, -1 where unknown, and those labels."""
    if column not in jobs:
        return np.full(len(jobs), -1), []
    codes, labels = pd.factorize(jobs[column].mask(jobs[column] == ""))
    return codes, [str(label) for label in labels]


@dataclass(frozen=True)
class JobIntervals:
    """When each job ran, on the log's clock, and its node equivalents. A job that did not run has 0 nodes."""

    start_s: Floats
    end_s: Floats
    nodes: Floats

    @classmethod
    def from_frame(cls, jobs: pd.DataFrame) -> JobIntervals:
        """Read the intervals of `jobs`, and raise ValueError if a required column is missing."""
        if missing := [column for column in ("start_s", "end_s", "nodes") if column not in jobs]:
            raise ValueError(f"jobs has no column {missing[0]!r}")
        start_s, end_s, nodes = get_numbers(jobs, "start_s"), get_numbers(jobs, "end_s"), compute_node_equivalents(jobs)
        has_run = (end_s > start_s) & (nodes > 0)
        return cls(*(np.where(has_run, values, 0.0) for values in (start_s, end_s, nodes)))

    def get_span(self) -> tuple[float, float]:
        """Return the first start and the last end; (inf, -inf) if no job ran."""
        has_run = self.nodes > 0
        return float(self.start_s[has_run].min(initial=np.inf)), float(self.end_s[has_run].max(initial=-np.inf))

    def find_covered(self, readings: MeterReadings) -> Bools:
        """Mark the readings that overlap the log's span. Outside it, the load is unknown."""
        first_s, last_s = self.get_span()
        return (readings.end_s >= first_s) & (readings.start_s <= last_s)

    def sample_load(self, per_node: Floats | float, readings: MeterReadings) -> Floats:
        """Return each reading's sum of `per_node` over the busy nodes."""
        return sample_load(self.start_s, self.end_s, self.nodes * per_node, readings)

    def find_startups(self, duration_s: float, min_runtime_s: float) -> Bools:
        """Mark the jobs that have a start-up phase.

        Jobs at the log's first start are excluded: a clipped log gives that time to jobs that were already running.
        """
        runtime_s = self.end_s - self.start_s
        return (runtime_s > max(min_runtime_s, duration_s)) & (self.start_s > self.get_span()[0])

    def sample_startups(
        self, per_node: Floats, duration_s: float, min_runtime_s: float, readings: MeterReadings
    ) -> Floats:
        """Return each reading's sum of `per_node` over the nodes in the start-up phase of their job."""
        selected = self.find_startups(duration_s, min_runtime_s)
        start_s = self.start_s[selected]
        return sample_load(start_s, start_s + duration_s, (self.nodes * per_node)[selected], readings)
