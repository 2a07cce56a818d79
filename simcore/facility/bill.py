"""The bill of a replay, by calendar month."""

from dataclasses import dataclass

import numpy as np

from joulery_values.display import format_record
from simcore.arrays import Floats
from simcore.facility.site import Replay, Site
from simcore.steps import merge_step_times


@dataclass(frozen=True)
class Bill:
    """A bill. Each array has one value for each month, and costs are in the tariff's currency.

    Attributes:
        months: The labels of the months, such as `2023-04`.
        import_j: The imported energy.
        export_j: The exported energy.
        peak_w: The highest mean import of a billing window, including the tariff's `peak_so_far_w`. A partial window is
            averaged over the part that was replayed.
        carbon_kg: The emissions of the imported energy.
        energy_cost: The cost of the imported energy.
        demand_cost: The demand charge on `peak_w`, in full also for a partial month.
        carbon_cost: The cost of the emissions.
        wear_cost: The cost of the battery's wear.
        export_revenue: The revenue for the exported energy.
    """

    months: tuple[str, ...]
    import_j: Floats
    export_j: Floats
    peak_w: Floats
    carbon_kg: Floats
    energy_cost: Floats
    demand_cost: Floats
    carbon_cost: Floats
    wear_cost: Floats
    export_revenue: Floats

    __repr__ = format_record

    @property
    def total_cost(self) -> float:
        """The sum of all costs less the revenue, over all months."""
        return float(
            (self.energy_cost + self.demand_cost + self.carbon_cost + self.wear_cost - self.export_revenue).sum()
        )


def compute_bill(site: Site, replay: Replay) -> Bill:
    """Return the exact bill of `replay`, which must not be empty, under the tariff of `site`."""
    tariff, end_s = site.tariff, float(replay.times_s[-1])
    months, month_starts_s = tariff.list_months(end_s)
    edges_s = tariff.list_window_edges(end_s)
    rate_times_s = merge_step_times([tariff.price_per_j, tariff.export_price_per_j, tariff.carbon_kg_per_j])
    times_s = np.unique(np.concatenate([replay.times_s, edges_s, rate_times_s[rate_times_s < end_s]]))
    starts_s, lengths_s = times_s[:-1], np.diff(times_s)
    rows = np.searchsorted(replay.times_s, starts_s, side="right") - 1
    import_j, export_j = (np.maximum(sign * replay.grid_w[rows], 0) * lengths_s for sign in (1, -1))

    def sum_by_month(values: Floats) -> Floats:
        return np.add.reduceat(values, np.searchsorted(starts_s, month_starts_s))

    window_w = np.add.reduceat(import_j, np.searchsorted(starts_s, edges_s[:-1])) / np.diff(edges_s)
    peak_w = np.maximum.reduceat(window_w, np.searchsorted(edges_s, month_starts_s))
    peak_w = np.maximum(peak_w, np.where(month_starts_s == tariff.find_peak_month_start_s(), tariff.peak_so_far_w, 0))
    carbon_kg = sum_by_month(import_j * tariff.carbon_kg_per_j.sample_watts(starts_s))
    return Bill(
        months=tuple(months),
        import_j=sum_by_month(import_j),
        export_j=sum_by_month(export_j),
        peak_w=peak_w,
        carbon_kg=carbon_kg,
        energy_cost=sum_by_month(import_j * tariff.price_per_j.sample_watts(starts_s)),
        demand_cost=peak_w * tariff.demand_charge_per_w,
        carbon_cost=carbon_kg * tariff.carbon_price_per_kg,
        wear_cost=sum_by_month(np.maximum(-replay.battery_w[rows], 0) * lengths_s) * site.battery.wear_price_per_j,
        export_revenue=sum_by_month(export_j * tariff.export_price_per_j.sample_watts(starts_s)),
    )
