"""The options of `joulery caps`."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from flows.ingest.formats.sweep import SweepFormat
from flows.ingest.tables import units
from flows.settings import InputPath
from simcore.frozen import Positive


def _parse_caps_w(caps: object) -> object:
    """Parse "175,225" or "350mW,450mW"."""
    if not isinstance(caps, str):
        return caps
    try:
        return [_parse_cap_w(cap.strip()) for cap in caps.split(",")]
    except ValueError:
        raise ValueError(f'{caps!r} is not a list of caps; write it like "175,225" or "350mW"') from None


def _parse_cap_w(cap: str) -> float:
    number = cap.rstrip("mkwW")
    return round(float(number) * units.get_si_factor(cap[len(number) :], "W"), 12)


class CapsSettings(SweepFormat):
    """The options of `joulery caps`.

    Attributes:
        sweep: The file of measurements.
        at: The caps to predict at, in watts. By default, the measured range.
        max_slowdown: The largest relative increase in runtime for the goal "energy-within-slowdown".
        model: The curve model, or "auto" to select one by leave-one-out error.
    """

    sweep: InputPath
    at: Annotated[tuple[Positive, ...], BeforeValidator(_parse_caps_w), Field(max_length=1000)] = ()
    max_slowdown: float = Field(default=0.1, ge=0, le=1, allow_inf_nan=False)
    model: Literal["auto", "spline", "shape", "peers", "cubic"] = "auto"
