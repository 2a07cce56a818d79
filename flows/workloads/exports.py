"""What a workload contributes to a run's exports."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import NamedTuple

import pandas as pd

from flows.report.page import Table

TEXTFILE = "joulery.prom"
EXPIRY_METRIC = "joulery_plan_expiry_timestamp_seconds"


class ExportContext(NamedTuple):
    """When the exports are made, and for which period.

    Attributes:
        now_s: The wall-clock time, in seconds since 1970.
        modified_s: When the section's newest input file was written, likewise. Data without dates ends then.
        horizon_start_s: The start of the site's plan, likewise. None without `[power]`, or if its times have no zone.
        horizon_s: The length of the site's plan. None without `[power]`.
        site_title: The value of the label `site` of every sample.
    """

    now_s: float
    modified_s: float
    horizon_start_s: float | None = None
    horizon_s: float | None = None
    site_title: str = ""


class ExportFile(NamedTuple):
    """A file in exports/, with the instruction for applying it."""

    name: str
    text: str
    instruction: str


class MetricSample(NamedTuple):
    """One gauge value in the Prometheus textfile."""

    metric: str
    help: str
    labels: Mapping[str, object]
    value: float


@dataclass
class Exports:
    """Files and samples, and what the report says about them. `script_expiries_s` is in seconds since 1970."""

    files: list[ExportFile] = field(default_factory=list)
    samples: list[MetricSample] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    risks: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    script_expiries_s: list[float] = field(default_factory=list)

    def find_expiry_s(self) -> float | None:
        """Return when the first sample or script expires, in seconds since 1970. None if there is none."""
        sample_expiries_s = [sample.value for sample in self.samples if sample.metric == EXPIRY_METRIC]
        return min([*sample_expiries_s, *self.script_expiries_s], default=None)

    def extend(self, other: Exports) -> None:
        """Append everything in `other`."""
        for name, values in vars(other).items():
            getattr(self, name).extend(values)


def build_expiry_sample(section: str, expiry_s: float) -> MetricSample:
    """Build the sample that says when the samples of `section` expire, in seconds since 1970."""
    return MetricSample(
        EXPIRY_METRIC, "When the values of a section stop being valid.", {"section": section}, int(expiry_s)
    )


def parse_instant_s(label: object) -> float | None:
    """Convert a time in a table to seconds since 1970. Return None for an elapsed time, or a date with no zone."""
    timestamp = datetime.fromisoformat(label) if isinstance(label, str) else None
    return timestamp.timestamp() if timestamp and timestamp.tzinfo else None


def convert_to_seconds(labels: pd.Series) -> pd.Series:
    """Convert a table's column of times to seconds. A date with no zone is read as UTC."""
    if pd.api.types.is_numeric_dtype(labels):
        return labels
    return pd.to_datetime(labels, utc=True).map(pd.Timestamp.timestamp)


def resolve_data_time_s(label: object, context: ExportContext) -> float:
    """Convert the time at which a section's data ends to seconds since 1970. Exports expire relative to it.

    A date with no zone is read as UTC, and an elapsed time as the time of the newest input file. Both are limited to
    the time of the run, so that a wrong assumption cannot extend an export's validity beyond that of current data.
    """
    if isinstance(label, str) and parse_instant_s(label) is None:
        return min(datetime.fromisoformat(label).replace(tzinfo=UTC).timestamp(), context.now_s)
    return parse_instant_s(label) or min(context.modified_s, context.now_s)


def format_instant(instant_s: float) -> str:
    """Format seconds since 1970 for a sentence, in UTC."""
    return f"{datetime.fromtimestamp(instant_s, UTC):%Y-%m-%d %H:%M} UTC"
