"""The base class of all settings, and their shared numeric types."""

from typing import Annotated

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator

from joulery_values.arguments import convert_argument, is_in_seconds

NonNegative = Annotated[float, Field(ge=0, le=1e15, allow_inf_nan=False)]
Positive = Annotated[float, Field(ge=1e-9, le=1e15, allow_inf_nan=False)]


class Frozen(BaseModel):
    """Validated, immutable settings that reject unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    @field_validator("*", mode="before")
    @classmethod
    def _reject_boolean(cls, value: object, info: ValidationInfo) -> object:
        if isinstance(value, bool) and cls.model_fields[str(info.field_name)].annotation not in (bool, bool | None):
            raise ValueError(f"{info.field_name} does not accept a boolean, but is {str(value).lower()}")
        return value

    @field_validator("*", mode="before")
    @classmethod
    def _convert_duration(cls, value: object, info: ValidationInfo) -> object:
        name = str(info.field_name)
        # Pydantic reads a NumPy time as a count of its unit, and rejects the other temporal types in numeric fields.
        if is_in_seconds(name) or isinstance(value, np.datetime64 | np.timedelta64):
            return convert_argument(value, name)
        return value
