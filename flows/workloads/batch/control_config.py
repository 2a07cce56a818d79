"""The keys of `[batch.control]`, which configure `joulery control` and its simulation in `joulery plan`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, ClassVar, Self

from pydantic import BeforeValidator, Field, model_validator

from flows.ingest.prometheus.query import Query, SeriesPath
from flows.settings import InputPath, PositiveDuration
from simcore.frozen import Frozen, NonNegative

Interval = Annotated[PositiveDuration, Field(ge=1, le=3600)]

# A cycle needs only the newest samples, and the next cycle is its retry.
_QUERY_DEFAULTS = {"last": "10min", "step": "10s", "timeout": "2s", "retries": 0}


def _apply_query_defaults(value: object) -> object:
    return _QUERY_DEFAULTS | dict(value) if isinstance(value, Mapping) and "path" not in value else value


if TYPE_CHECKING:
    MeterSource = InputPath | Query
else:
    MeterSource = Annotated[SeriesPath, BeforeValidator(_apply_query_defaults)]


class ControlConfig(Frozen):
    """The controller's keys. docs/control.md describes each.

    Attributes:
        interval: The seconds between the starts of two cycles.
        suspend: Whether running jobs may be suspended if the lowest device caps still exceed the limit.
        backfill_interval: Slurm's `bf_interval` in seconds, which only the simulation uses.
        meter: A growing meter log or a Prometheus query, which measures the power that the batch limit applies to.
        meter_max_age: The seconds after which a reading is stale, as is one that has not changed for as long.
        max_headroom: The most that a meter below the model adds to the budget, as a fraction of the limit.
        cap_max_age: The seconds after its last modification at which a cap file is stale. None means never.
        plan: The run directory of `joulery plan` or `joulery serve`, which has the power of the other workloads.
        other_w: The IT power of the other workloads at times that no plan covers. None assumes the whole cap.
    """

    controller_only_keys: ClassVar[tuple[str, ...]] = ("meter", "plan")  # see `flows.sources.select_run_fields`

    interval: Interval = 10.0
    suspend: bool = False
    backfill_interval: Interval = 30.0
    meter: MeterSource | None = None
    meter_max_age: PositiveDuration = 300.0
    max_headroom: float = Field(default=0.1, ge=0, le=0.5)
    cap_max_age: PositiveDuration | None = None
    plan: InputPath | None = None
    other_w: NonNegative | None = None

    @model_validator(mode="after")
    def _check_query(self) -> Self:
        if isinstance(self.meter, Query) and self.meter.end:
            raise ValueError(f"meter.end is {self.meter.end}, but the controller reads up to now. Remove it")
        return self
