"""The inputs of a forecast."""

from dataclasses import dataclass

from flows.analyses.forecast.config import ForecastSettings
from flows.ingest.formats.demand_grid import Demand
from flows.records import Record

TEST_FRACTION = 0.2


class ForecastTraces(Record):
    """The parsed demand trace."""

    demand: Demand


@dataclass(frozen=True)
class ForecastInputs:
    """A demand trace and its settings."""

    settings: ForecastSettings
    demand: Demand

    @property
    def test_start(self) -> int:
        """The index of the first step of the test window, which no model is trained on."""
        return int(self.demand.step_count * (1 - TEST_FRACTION))
