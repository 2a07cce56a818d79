"""The result of an attribution."""

from typing import Literal, NamedTuple

from flows.records import Record
from flows.sections import SectionResult
from simcore.arrays import Floats


class AttributionMetrics(Record):
    """The summary of an attribution, in which `measured_j` = `static_j` + `attributed_j` + `unattributed_j`."""

    method: str
    measured_j: float
    static_j: float
    attributed_j: float
    unattributed_j: float
    clipped_j: float
    gap_s: float
    static_w: float
    static_sd_w: float
    static_source: str
    lag_s: float
    lag_source: Literal["estimated", "given"]
    processes: int
    programs: int
    tied_processes: int
    readings_merged: int
    windows: int


class FrontierMetrics(AttributionMetrics):
    """The summary of the method "frontier", which solves one LP for each window."""

    objective_w: float
    lp_windows: int
    fallback: str | None


class StackedPower(NamedTuple):
    """The mean power of the largest programs over equal periods. Periods without a reading are omitted.

    Attributes:
        programs: The largest programs, by descending energy.
        period_s: The nominal length of a period.
        start_s: The start of each period's first reading.
        end_s: The end of each period's last reading.
        cumulative_w: Periods x (programs + 1): the cumulative sum over `programs`, and then the sum of all programs.
        measured_w: The meter's mean in each period.
        peak_w: The meter's highest reading in each period.
    """

    programs: list[str]
    period_s: float
    start_s: Floats
    end_s: Floats
    cumulative_w: Floats
    measured_w: Floats
    peak_w: Floats


class MeterStatistics(NamedTuple):
    """The time that the readings cover, their maximum, and the count and energy of the outliers among them."""

    metered_s: float
    max_w: float
    outlier_count: int
    outlier_energy_j: float


class AttributionResult(SectionResult):
    """The energy of each process and program.

    Attributes:
        stacked_power: The data of the report's chart.
        meter_statistics: Statistics of the readings, after any merging.
        fallbacks: The distinct reasons for which an LP was replaced by the regression.
        uncatalogued_programs: The programs for which the method "catalogue" had no watts.
    """

    metrics: FrontierMetrics | AttributionMetrics
    stacked_power: StackedPower
    meter_statistics: MeterStatistics
    fallbacks: list[str]
    uncatalogued_programs: list[str]
