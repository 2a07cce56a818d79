"""The share of the perfect-foresight saving that causal operation captures: python -m benchmarks.site_operation [SET]

SET is `test` (the default), `tuning` (the cases on which the planner's constants were chosen) or `year` (a timing).
"""

import sys
from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd

from benchmarks.common import format_table_header, format_table_row, get_shared_path, measure_cpu_time
from forecast.day_ahead import forecast_day_ahead
from joulery_values.units import DAY_S, J_PER_KWH
from optim.site.rolling import Operation, SiteHistory, operate_battery
from simcore.facility import Battery, Site, Tariff
from simcore.steps import StepPower

PRICE_FILES = {
    "DE-LU 2023": "DE-LU_electricity_prices_2023",
    "DE-LU 2024": "DE-LU_electricity_prices_2024",
    "GB 2020": "GB_electricity_prices_2020",
    "ERCOT 2023": "US-TEX-ERCO_electricity_prices_2023",
}


class Case(NamedTuple):
    """A meter under a month's prices, with no history. The battery's power is a fraction of the mean load."""

    meter: str
    zone: str
    month: int
    power_fraction: float
    duration_h: float
    demand_charge_per_kw: float


CASES = {
    "tuning": [
        Case("pdu6", "DE-LU 2023", 5, 0.25, 2, 12),
        Case("pdu6", "DE-LU 2023", 1, 0.1, 2, 15),
        Case("pdu6", "DE-LU 2023", 8, 0.5, 2, 8),
        Case("pdu6", "GB 2020", 3, 0.25, 1, 12),
        Case("SURF", "DE-LU 2023", 10, 0.25, 2, 3),
        Case("SURF", "DE-LU 2023", 4, 0.5, 4, 12),
    ],
    "test": [
        Case("pdu7", "DE-LU 2024", 3, 0.1, 2, 12),
        Case("pdu7", "DE-LU 2024", 7, 0.25, 2, 12),
        Case("pdu7", "DE-LU 2024", 12, 0.5, 4, 12),
        Case("pdu7", "ERCOT 2023", 8, 0.25, 2, 12),
        Case("pdu7", "GB 2020", 10, 0.25, 4, 12),
        Case("SURF", "DE-LU 2024", 6, 0.5, 2, 12),
        Case("SURF", "ERCOT 2023", 6, 0.25, 4, 12),
    ],
    "year": [Case("pdu7", "DE-LU 2023", 1, 0.25, 2, 12)],
}


@cache
def read_meter(name: str) -> tuple[np.ndarray, float]:
    """Return a meter's readings in watts, and their step in seconds. A Google PDU is scaled to a capacity of 1 MW."""
    if name == "SURF":
        return pd.read_csv(get_shared_path("data/meter/surf_2022_power.csv.gz"))["watts"].to_numpy(float), 30.0
    table = pd.read_csv(get_shared_path(f"data/meter/google_power2019_cella_{name}.csv.gz"))
    return 1e6 * table["measured_power_util"].to_numpy(), 300.0


def build_history(case: Case, duration_s: float | None = None) -> SiteHistory:
    """Return the site of `case`, with local clock times read as UTC. The meter repeats to fill `duration_s`."""
    load_w, step_s = read_meter(case.meter)
    load_w = np.resize(load_w, round(duration_s / step_s)) if duration_s else load_w
    table = pd.read_csv(get_shared_path(f"data/grid/{PRICE_FILES[case.zone]}.csv.gz"))
    prices = table.iloc[:, 1].groupby(pd.to_datetime(table["Datetime"].str[:19], utc=True)).mean().dropna()
    prices = prices[prices.index.month >= case.month]
    tariff = Tariff(
        price_per_j=StepPower((prices.index - prices.index[0]).total_seconds(), prices / 1000 / J_PER_KWH),
        demand_charge_per_w=case.demand_charge_per_kw / 1000,
        start_epoch_s=prices.index[0].timestamp(),
    )
    power_w = case.power_fraction * load_w.mean()
    load = StepPower(step_s * np.arange(len(load_w)), load_w)
    battery = Battery(power_w * case.duration_h * 3600, power_w)
    return SiteHistory(Site(load, step_s * len(load_w), battery=battery, tariff=tariff))


def compute_captured_share(operation: Operation) -> float:
    """Return the causal saving as a fraction of the saving with perfect foresight."""
    usual_cost = operation.bill_without_battery.total_cost
    return (usual_cost - operation.bill.total_cost) / (usual_cost - operation.bill_with_foresight.total_cost)


def main() -> None:
    """Print a table row for each case of the selected set."""
    name = sys.argv[1] if len(sys.argv) > 1 else "test"
    if name not in CASES:
        sys.exit(f"SET must be one of {', '.join(CASES)}, but is {name!r}")
    print(format_table_header("Meter", "Prices", "Month", "Battery", "No demand charge", "Demand charge", "CPU s"))
    for case in CASES[name]:
        shares, times_s = [], []
        for variant in (case._replace(demand_charge_per_kw=0), case):
            history = build_history(variant, 365 * DAY_S if name == "year" else None)
            cpu_s, operation = measure_cpu_time(operate_battery, history, forecast_day_ahead)
            shares.append(f"{compute_captured_share(operation):.1%}")
            times_s.append(f"{cpu_s:.1f}")
        battery = f"{case.power_fraction:.0%} of the load, {case.duration_h:g} h"
        print(format_table_row([case.meter, case.zone, case.month, battery, *shares, " / ".join(times_s)]), flush=True)


if __name__ == "__main__":
    main()
