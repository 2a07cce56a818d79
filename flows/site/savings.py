"""Splits what a plan saves against business as usual into its parts."""

from typing import NamedTuple

from flows.site.power_profile import Totals


class Savings(NamedTuple):
    """The cost under business as usual less that under the plan, in the site's currency.

    Attributes:
        energy: In the energy cost, after paying for the charge that the battery lost during the window.
        demand_charge: In the demand charge.
        carbon: In the cost of emissions.
        wear: In the battery's wear. It is never positive.
        total: The sum of these four.
        perfect_foresight: `total` if the battery had known the future, with the same workload schedules. None without a
            battery.
    """

    energy: float
    demand_charge: float
    carbon: float
    wear: float
    total: float
    perfect_foresight: float | None


def compute_savings(plan: Totals, baseline: Totals, foresight_cost: float | None) -> Savings | None:
    """Compare `plan` with `baseline`. Return None if nothing has a price.

    Args:
        plan: The totals of the plan.
        baseline: The totals of business as usual.
        foresight_cost: The bill of the optimal operation that ends with the same charge as `plan`.
    """
    if plan.total_cost is None or baseline.total_cost is None:
        return None
    return Savings(
        energy=(baseline.cost or 0.0) - (plan.cost or 0.0) - plan.storage_cost,
        demand_charge=baseline.demand_cost - plan.demand_cost,
        carbon=baseline.carbon_cost - plan.carbon_cost,
        wear=baseline.wear_cost - plan.wear_cost,
        total=baseline.total_cost - plan.total_cost,
        perfect_foresight=None if foresight_cost is None else baseline.total_cost - foresight_cost - plan.storage_cost,
    )
