"""The keys of `[workflows]`, which are also the options of `joulery schedule`."""

from typing import Annotated, Self, get_args

from pydantic import BeforeValidator, Field, model_validator

from flows.errors import format_setting
from flows.ingest.formats.cap import CapFormat
from flows.plugins import UserPlugins, reserve_names
from flows.settings import Duration, InputPath, ensure_list, parse_pairs, profile
from flows.workloads.base import Catalogue
from flows.workloads.deferral import MaxDelay
from optim.workflow import Method, VmType
from optim.workflow.dispatch import Victim
from optim.workflow.replay import MAX_NOISE
from simcore.frozen import NonNegative, Positive
from simcore.workflow.graph import MAX_CORES
from simcore.workflow.setup import MAX_VMS

_DEFAULTS = profile("workflows")


class WorkflowSettings(CapFormat):
    """The workflows, the VMs that run them, their power cap and the scheduling method."""

    workflow: Annotated[list[InputPath], BeforeValidator(ensure_list), Field(min_length=1)]
    cap: InputPath | None = None
    cap_w: NonNegative | None = None
    vm_watts: Positive | None = None
    catalogue: Catalogue | None = None  # from attribution, replaces vm_watts
    program: Annotated[list[str], BeforeValidator(ensure_list)] = []
    vm_cores: Annotated[int, Field(ge=1, le=MAX_CORES)] | None = None
    vm_count: Annotated[int, Field(ge=1, le=MAX_VMS)] | None = None
    vm_type: Annotated[list[Annotated[VmType, BeforeValidator(parse_pairs)]], BeforeValidator(ensure_list)] = []
    method: Method = "plan"
    time_limit: Duration | None = None
    transfers: bool = True
    bandwidth_gbps: Positive = _DEFAULTS["bandwidth_gbps"]
    victim: Victim = "youngest"
    noise: Annotated[float, Field(ge=0, le=MAX_NOISE)] = _DEFAULTS["noise"]
    replays: Annotated[int, Field(ge=0, le=10_000)] | None = None
    max_delay: MaxDelay = 0.0
    user_policies: Annotated[UserPlugins, reserve_names(get_args(Method))] = {}

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.cap and self.cap_w is not None:
            raise ValueError("cap and cap_w are both set. Keep one.")
        if self.vm_type and (self.vm_watts or self.vm_cores or self.vm_count):
            raise ValueError("vm_type replaces vm_watts, vm_cores and vm_count. Remove those, or vm_type.")
        if (self.catalogue and (self.vm_type or self.vm_watts)) or (self.program and not self.catalogue):
            raise ValueError("catalogue replaces vm_watts and vm_type, and program requires it. Set one power source.")
        if not (self.vm_type or self.vm_watts or self.catalogue):
            raise ValueError(f"the power of a VM is missing. Give {format_setting('vm_watts')}, or vm_type.")
        return self
