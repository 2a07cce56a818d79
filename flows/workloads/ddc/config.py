"""The keys of `[ddc]`."""

import math
from typing import Annotated, Final, Literal

from pydantic import BeforeValidator, Field, field_validator

from flows.ingest.formats.demand_columns import Trace
from flows.plugins import UserPlugins, reserve_names
from flows.settings import Duration, InputPath, PositiveDuration, ensure_list, parse_duration, select_policies
from flows.training import TrainingSettings
from optim.ddc import POLICIES, Planner
from simcore.frozen import Positive

BUILT_IN_PROFILE: Final = "edge-torus"
BASELINE_POLICY = "np"  # the published policy that selects pools without a forecast


class DdcSettings(Trace, TrainingSettings):
    """The keys of `[ddc]`."""

    profile: Annotated[Literal["edge-torus"] | InputPath, Field(union_mode="left_to_right")] = BUILT_IN_PROFILE
    scale: Positive = 1.0
    validate_last: PositiveDuration | None = None
    forecast_every: PositiveDuration = 5.0
    release_after: float = Field(default=Planner.release_after_s, ge=0)  # infinite for "never"
    allowance: float = Field(default=Planner.allowance, ge=0.1, le=100)
    solver_time_limit: Duration = Planner.time_limit_s
    policies: Annotated[tuple[str, ...], BeforeValidator(ensure_list)] = POLICIES
    user_policies: Annotated[UserPlugins, reserve_names((*POLICIES, "time"))] = {}  # latency.csv has time_s and NAME_s

    @field_validator("release_after", mode="before")
    @classmethod
    def _parse_release_after(cls, value: object) -> object:
        try:
            return math.inf if value == "never" else parse_duration(value)
        except ValueError as error:
            raise ValueError(f'{error}, or "never"') from None

    @field_validator("policies")
    @classmethod
    def _check_policies(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        return select_policies(names, POLICIES, ("plan",))
