"""The keys of `[calibration]`."""

from pydantic import Field

from flows.ingest.formats.job_log import LogFormat
from flows.ingest.formats.meter import MeterLog
from flows.settings import InputPath, SignedDuration
from simcore.batch.limits import MAX_NODES


class CalibrationSettings(MeterLog, LogFormat):
    """The keys of `[calibration]`, and the options of `joulery calibrate`.

    Attributes:
        jobs: The job log.
        nodes: The number of nodes behind the meter. By default, the one that the log declares.
        coverage: The fraction of readings that the upper bound is fitted to cover.
        clock_offset: The meter's time less the log's, in seconds. Estimated by default.
    """

    jobs: InputPath
    nodes: int | None = Field(default=None, ge=1, le=MAX_NODES)
    coverage: float = Field(default=0.99, ge=0.5, lt=1)
    clock_offset: SignedDuration | None = None
