"""What a workload's result contributes to the report's overview and to the site's section."""

from collections.abc import Sequence
from typing import NamedTuple


class ServiceLevel(NamedTuple):
    """A wait or a latency under the plan and under business as usual, which the report shows beside the saving."""

    label: str
    plan_s: float
    baseline_s: float
    detail: str = ""


class EnergySaving(NamedTuple):
    """The fraction of a workload's IT energy that its plan saves against the policy `baseline`."""

    fraction: float
    baseline: str


class Advice(NamedTuple):
    """What a workload contributes to the report's overview and to the site's section.

    Attributes:
        actions: Its lines in "What to do".
        risks: Its lines in "What it risks".
        service_levels: What its plan costs in waiting and latency.
        energy_saving: Its own saving, which the overview shows without `[power]`.
        start: When `actions` start without `[power]`, as the tables label times.
    """

    actions: Sequence[str] = ()
    risks: Sequence[str] = ()
    service_levels: Sequence[ServiceLevel] = ()
    energy_saving: EnergySaving | None = None
    start: str | float | None = None
