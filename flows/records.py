"""The base class of every value that can be cached: a Pydantic model whose data frames serialize as Parquet."""

import base64
import io
from typing import Annotated

import pandas as pd
from pydantic import BaseModel, ConfigDict, PlainSerializer, PlainValidator


def _serialize_frame(frame: pd.DataFrame) -> str:
    return base64.b64encode(frame.to_parquet()).decode()


def _parse_frame(value: pd.DataFrame | str) -> pd.DataFrame:
    return pd.read_parquet(io.BytesIO(base64.b64decode(value))) if isinstance(value, str) else value


Frame = Annotated[pd.DataFrame, PlainValidator(_parse_frame), PlainSerializer(_serialize_frame, when_used="json")]


class Record(BaseModel):
    """Immutable data that survives a JSON round trip exactly.

    Fields may be JSON types, `bytes`, `Frame`, the types in `simcore.arrays`, and dataclasses or named tuples of those.
    """

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        defer_build=True,
        ser_json_inf_nan="constants",
        ser_json_bytes="base64",
        val_json_bytes="base64",
    )
