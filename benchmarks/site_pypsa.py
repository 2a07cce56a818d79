"""The site optimizer beside PyPSA: python -m benchmarks.site_pypsa PYTHON_WITH_PYPSA [--write-reference] [--year]

The sites are synthetic combinations of measured loads and published prices from different places and years.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.common import ROOT, format_table_header, format_table_row, get_shared_path, measure_cpu_time
from joulery_values.units import J_PER_KWH
from optim.site import FlexibleLoad, Planner, Problem, solve
from simcore.facility import Battery

REFERENCE_FILE = ROOT / "tests" / "optim" / "site" / "pypsa_reference.json"
type Case = dict[str, Any]  # in kW, hours, and money per kWh, per kW or per kg


def read_column(file_name: str, column: int | str) -> np.ndarray:
    """Read one column, by index or name, of a file in the shared data."""
    table = pd.read_csv(get_shared_path("data", file_name))
    return (table.iloc[:, column] if isinstance(column, int) else table[column]).ffill().to_numpy(float)


def build_cases() -> tuple[dict[str, Case], dict[str, Case], dict[str, Case]]:
    """Return the cases of up to a month, those of a year, and 48-hour windows spread over a year."""
    google_kw = 1000 * read_column("meter/google_power2019_cella_pdu6.csv.gz", 3).reshape(-1, 12).mean(axis=1)
    surf_kw = read_column("meter/surf_2022_power.csv.gz", 1)[: 671 * 30].reshape(-1, 30).mean(axis=1) / 1000
    german_price = read_column("grid/DE-LU_electricity_prices_2023.csv.gz", 1) / 1000
    texan_price = read_column("grid/US-TEX-ERCO_electricity_prices_2023.csv.gz", 1) / 1000
    carbon = read_column("grid/DE-LU_carbon_2023.csv.gz", 5) / 1000
    solar = read_column("grid/gb_production.csv.gz", "Solar")[12 * 48 :: 2]
    months = pd.date_range("2023-01-01", periods=8760, freq="h").month.to_numpy()

    def build_case(load_kw: np.ndarray, step_h: float, day: int, prices: np.ndarray, **options: float) -> Case:
        hours, mean_kw = 24 * day + (np.arange(len(load_kw)) * step_h).astype(int), load_kw.mean()
        flexible_kw = options.pop("flexible_share", 0) * load_kw
        return (
            {
                "step_h": step_h,
                "month": months[hours],
                "load_kw": load_kw - flexible_kw,
                "flexible_kw": flexible_kw,
                "flexible_max_kw": 2 * flexible_kw.max(),
                "delay_h": 12,
                "solar_kw": options.pop("solar_share", 0) * mean_kw * solar[hours] / solar.max(),
                "cap_kw": options.pop("cap_share", 10) * mean_kw,
                "export_kw": options.pop("export_share", 0) * mean_kw,
                "price": prices[hours],
                "export_price": prices[hours] - 0.02,
                "carbon": carbon[hours],
                "battery_kw": mean_kw / 2,
                "battery_kwh": 2 * mean_kw,
                "efficiency": 0.9,
            }
            | {"demand_charge": 0, "carbon_price": 0, "wear": 0, "is_timing_only": False}
            | options
        )

    everything = {"demand_charge": 12, "solar_share": 2.5, "export_share": 0.2, "flexible_share": 0.3}
    everything |= {"carbon_price": 0.1, "wear": 0.01}
    cases = {
        "Google, DE-LU February": build_case(google_kw, 1, 31, german_price),
        "Google, DE-LU February, demand charge": build_case(google_kw, 1, 40, german_price, demand_charge=12),
        "Google, DE-LU July, negative prices": build_case(google_kw, 1, 181, german_price),
        "Google, ERCOT August, deferral, cap": build_case(
            google_kw, 1, 212, texan_price, flexible_share=0.3, cap_share=1.15
        ),
        "Google, DE-LU May, all features": build_case(google_kw, 1, 130, german_price, **everything),
        "SURF, DE-LU October": build_case(surf_kw, 0.25, 279, german_price),
        "SURF, DE-LU October, demand charge": build_case(surf_kw, 0.25, 279, german_price, demand_charge=12),
        "SURF, ERCOT June, solar": build_case(surf_kw, 0.25, 160, texan_price, solar_share=3),
        "SURF, DE-LU July, all features": build_case(surf_kw, 0.25, 178, german_price, **everything),
    }
    year_kw = np.resize(google_kw, 8760)
    years = {
        "Google repeated, ERCOT year, demand charge": build_case(year_kw, 1, 0, texan_price, demand_charge=12),
        "Google repeated, DE-LU year": build_case(year_kw, 1, 0, german_price, is_timing_only=True),
    }
    windows = {
        f"day {day}": build_case(year_kw[24 * day :][:48], 1, day, german_price, demand_charge=1, is_timing_only=True)
        for day in range(1, 360, 30)
    }
    return cases, years, windows


def build_problem(case: Case) -> Problem:
    """Convert a case to SI units."""
    step_s = 3600 * case["step_h"]
    flexible = FlexibleLoad(
        1000 * case["flexible_kw"] * step_s, 3600 * case["delay_h"], 0, 1000 * case["flexible_max_kw"]
    )
    capacity_j, power_w = case["battery_kwh"] * J_PER_KWH, 1000 * case["battery_kw"]
    return Problem(
        step_s=np.full(len(case["load_kw"]), step_s),
        load_w=1000 * case["load_kw"],
        price_per_j=case["price"] / J_PER_KWH,
        solar_w=1000 * case["solar_kw"],
        cap_w=1000 * case["cap_kw"],
        carbon_kg_per_j=case["carbon"] / J_PER_KWH,
        carbon_price_per_kg=case["carbon_price"],
        export_price_per_j=case["export_price"] / J_PER_KWH,
        export_limit_w=1000 * case["export_kw"],
        demand_charge_per_w=case["demand_charge"] / 1000,
        month_index=case["month"],
        battery=Battery(capacity_j, power_w, case["efficiency"], wear_price_per_j=case["wear"] / J_PER_KWH),
        flexible=(flexible,) if case["flexible_kw"].any() else (),
    )


def run_peer(python: str, cases: dict[str, Case]) -> dict[str, Any]:
    """Solve `cases` with the PyPSA of the interpreter `python`."""
    with tempfile.TemporaryDirectory() as name:
        case_file, result_file = Path(name, "cases.json"), Path(name, "results.json")
        case_file.write_text(json.dumps(cases, default=np.ndarray.tolist))
        command = [python, "-W", "ignore", Path(__file__).with_name("site_pypsa_peer.py"), case_file, result_file]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return json.loads(result_file.read_text())


def main() -> None:
    """Print both optima of each case, and the CPU time of a 48-hour step."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.site_pypsa", description=__doc__)
    parser.add_argument("python", help="an interpreter that has PyPSA")
    parser.add_argument("--write-reference", action="store_true", help="update the values that the tests compare with")
    parser.add_argument("--year", action="store_true", help="also solve whole years")
    options = parser.parse_args()
    cases, years, windows = build_cases()
    compared = cases | years if options.year else cases
    peer = run_peer(options.python, compared | windows)
    if options.write_reference:
        costs = {name: round(peer["cases"][name]["cost"], 5) for name in cases}
        REFERENCE_FILE.write_text(json.dumps({"pypsa_version": peer["version"], "costs": costs}, indent=2) + "\n")

    print(format_table_header("Site", "PyPSA's LP", "Steps both ways", "PyPSA", "Joulery", "Difference", "CPU s"))
    for name, case in compared.items():
        cpu_s, result = measure_cpu_time(solve, build_problem(case))
        reference = peer["cases"][name]
        costs = (
            f"{reference['cost']:,.2f}",
            f"{result.objective:,.2f}",
            f"{result.objective / reference['cost'] - 1:.1e}",
        )
        times = f"{reference['cpu_s']:.2f} / {cpu_s:.2f}"
        print(format_table_row([name, f"{reference['lp_cost']:,.2f}", reference["simultaneous_steps"], *costs, times]))
    planner = Planner()
    times_s = [measure_cpu_time(lambda c: planner.solve(build_problem(c)), case)[0] for case in windows.values()]
    step_s, peer_step_s = np.mean(times_s[1:]), np.mean([peer["cases"][name]["cpu_s"] for name in windows][1:])
    print(f"\nA 48-hour step after the first: PyPSA {peer_step_s:.3f} s, Joulery {1000 * step_s:.2f} ms", end=", ")
    print(f"ratio {peer_step_s / step_s:.0f}")


if __name__ == "__main__":
    main()
