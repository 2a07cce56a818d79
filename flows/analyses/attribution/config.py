"""The keys of `[attribution]`."""

from typing import Annotated, Self

from pydantic import BeforeValidator, Field, model_validator

from flows.errors import format_setting
from flows.ingest.formats.meter import MeterLog
from flows.ingest.formats.processes_cpu import CpuRows
from flows.settings import InputPath, PositiveDuration, SignedDuration
from optim.attribution import Method
from optim.attribution.problem import MAX_WATTS

_METHOD_ALIASES = {"equal": "equal-share", "cpu": "cpu-share", "catalog": "catalogue"}


def _normalize_method(name: object) -> object:
    return _METHOD_ALIASES.get(name, name.replace("_", "-")) if isinstance(name, str) else name


class AttributionSettings(MeterLog):
    """The keys of `[attribution]`, and the options of `joulery attribute`.

    Attributes:
        processes: The file of process lifetimes.
        cpu: The file of CPU time by process.
        cpu_rows: Whether the rows of `cpu` are intervals or running totals. Inferred by default.
        gpu: The file of GPU time by process.
        gpu_rows: The same as `cpu_rows`, for `gpu`.
        static_watts: The power with no process running. Estimated by default.
        lag: The delay of the meter, in seconds. Estimated by default.
        method: The attribution method.
        catalogue: The file of watts by program, for the method "catalogue".
        step: The period of power.csv and timeline.csv, in seconds.
        time_limit: The time limit of the LP solver, in seconds.
    """

    processes: InputPath
    cpu: InputPath | None = None
    cpu_rows: CpuRows | None = None
    gpu: InputPath | None = None
    gpu_rows: CpuRows | None = None
    static_watts: Annotated[float, Field(ge=0, le=MAX_WATTS, allow_inf_nan=False)] | None = None
    lag: SignedDuration | None = None
    method: Annotated[Method, BeforeValidator(_normalize_method)] = "bayes"
    catalogue: InputPath | None = None
    step: PositiveDuration | None = None
    time_limit: PositiveDuration = 60.0

    @model_validator(mode="after")
    def _check_method(self) -> Self:
        if self.method == "cpu-share" and self.cpu is None:
            raise ValueError(f"method is 'cpu-share', which requires CPU time. Set {format_setting('cpu')}.")
        if self.catalogue and self.method != "catalogue":
            raise ValueError(
                f"method is '{self.method}', and only the method 'catalogue' reads a catalogue. "
                f"Set {format_setting('method')}, or remove catalogue."
            )
        return self
