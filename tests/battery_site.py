"""A synthetic site with no sections: a flat load of 10 kW, a price with an evening peak, and a battery."""

import pandas as pd

START, END = pd.Timestamp("2026-03-30T00:00:00Z"), pd.Timestamp("2026-04-02T00:00:00Z")
PEAK_HOURS = range(18, 20)
# 22 h at 0.10 and 2 h at 0.50 per kWh; 10 kW at 0.01; 240 kWh at 0.1 kg and 50 per tonne.
DAILY_BILL = f"{22 + 10 + 0.1 + 1.2:.2f}"
SITE = """[power]
load = "load.csv"
price = "price.csv"
currency = "EUR"
demand_charge = 0.01
carbon = 100
carbon_price = 50

[power.battery]
capacity_kwh = 10
power_w = 10000
efficiency = 1
initial_charge = 0
wear_cost = 0.01
"""


def write_site(directory):
    time = pd.date_range(START, END + pd.Timedelta("2D"), freq="h", inclusive="left")
    prices = [0.5 if hour in PEAK_HOURS else 0.1 for hour in time.hour]
    pd.DataFrame({"time": time, "price_per_kwh": prices}).to_csv(directory / "price.csv", index=False)
    pd.DataFrame({"time": time[time < END], "watts": 10_000}).to_csv(directory / "load.csv", index=False)
    (directory / "site.toml").write_text(SITE)
    return directory / "site.toml"
