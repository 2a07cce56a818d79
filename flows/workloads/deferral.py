"""What the workloads with `max_delay` share: the key's type, and the scoring of their deferral."""

from typing import Annotated

import numpy as np
from pydantic import Field

from flows.formatting import format_duration
from flows.records import Record
from flows.settings import Duration
from joulery_values.units import J_PER_KWH
from optim.cost_signal import MAX_DELAY_S
from simcore.arrays import Floats
from simcore.steps import StepPower

MaxDelay = Annotated[Duration, Field(le=MAX_DELAY_S)]


class DeferralMetrics(Record):
    """The plan beside the same plan with `max_delay` = 0.

    Attributes:
        max_delay_s: The setting.
        deferred_count: The jobs or workflows that were deferred.
        added_wait_s: The increase of their mean wait, over all of them.
        energy_cost: The IT energy of the jobs or tasks at the true price. None without a price.
        undeferred_energy_cost: The same with no deferral.
    """

    max_delay_s: float
    deferred_count: int
    added_wait_s: float
    energy_cost: float | None
    undeferred_energy_cost: float | None

    def describe_effect(self) -> str:
        """Return one sentence on the added waiting and the change in cost."""
        change = "added" if self.added_wait_s >= 0 else "removed"
        text = (
            f"Deferral by up to {format_duration(self.max_delay_s)} {change} "
            f"{format_duration(abs(self.added_wait_s))} of mean waiting."
        )
        if self.energy_cost is None or self.undeferred_energy_cost is None:
            return text
        costs = f"{self.energy_cost:,.2f}, against {self.undeferred_energy_cost:,.2f}"
        return f"{text} The work's energy cost {costs} without deferral."


def compute_energy_cost(start_s: Floats, end_s: Floats, energy_j: Floats, price: StepPower | None) -> float | None:
    """Return the cost of each `energy_j`, spread evenly from its start to its end, at `price` per kWh."""
    if price is None:
        return None
    start_s, end_s, energy_j = (values[end_s > start_s] for values in (start_s, end_s, energy_j))
    mean_price = (price.integrate_energy_j(end_s) - price.integrate_energy_j(start_s)) / (end_s - start_s)
    return float(np.sum(energy_j * mean_price)) / J_PER_KWH
