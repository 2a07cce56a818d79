"""PyPSA's side of `site_pypsa`, run by an interpreter that has PyPSA: site_pypsa_peer.py CASES.json RESULTS.json"""

import json
import logging
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pypsa


def build_network(case: dict) -> pypsa.Network:
    """Build a case from PyPSA's standard components, in kW and hours."""
    network = pypsa.Network()
    network.set_snapshots(range(len(case["load_kw"])))
    network.snapshot_weightings = network.snapshot_weightings * float(case["step_h"])
    network.add("Bus", "site")
    network.add("Load", "load", bus="site", p_set=case["load_kw"])
    for month in np.unique(case["month"]):
        size = {"p_nom": case["cap_kw"]}
        if case["demand_charge"]:
            size = {"p_nom_extendable": True, "p_nom_max": case["cap_kw"], "capital_cost": case["demand_charge"]}
        is_active = (case["month"] == month).astype(float)
        price = case["price"] + case["carbon_price"] * case["carbon"]
        network.add("Generator", f"grid {month}", bus="site", p_max_pu=is_active, marginal_cost=price, **size)
    if case["solar_kw"].any():
        network.add("Generator", "solar", bus="site", p_nom=1, p_max_pu=case["solar_kw"])
    if case["export_kw"]:
        limits = {"p_nom": case["export_kw"], "p_min_pu": -1, "p_max_pu": 0}
        network.add("Generator", "export", bus="site", marginal_cost=case["export_price"], **limits)
    network.add(
        "StorageUnit",
        "battery",
        bus="site",
        p_nom=case["battery_kw"],
        max_hours=case["battery_kwh"] / case["battery_kw"],
        efficiency_store=case["efficiency"] ** 0.5,
        efficiency_dispatch=case["efficiency"] ** 0.5,
        state_of_charge_initial=case["battery_kwh"] / 2,
        marginal_cost=case["wear"],
    )
    if case["flexible_kw"].any():  # a store whose negative energy is the backlog
        arrivals_kwh = pd.Series(case["flexible_kw"] * case["step_h"])
        backlog_kwh = np.array(arrivals_kwh.rolling(round(case["delay_h"] / case["step_h"]), min_periods=1).sum())
        backlog_kwh[-1] = 0
        network.add("Bus", "work")
        network.add("Load", "arrivals", bus="work", p_set=case["flexible_kw"])
        network.add("Link", "servers", bus0="site", bus1="work", p_nom=case["flexible_max_kw"])
        network.add("Store", "backlog", bus="work", e_nom=1, e_min_pu=-backlog_kwh, e_max_pu=0)
    return network


def add_exclusive_modes(network: pypsa.Network, _: object) -> None:
    """Forbid charging and discharging in the same snapshot, with a binary for each."""
    model, power_kw = network.model, float(network.storage_units.p_nom.iloc[0])
    is_charging = model.add_variables(binary=True, coords=[network.snapshots], name="is_charging")
    model.add_constraints(model["StorageUnit-p_store"] - power_kw * is_charging <= 0, name="charge_mode")
    model.add_constraints(model["StorageUnit-p_dispatch"] + power_kw * is_charging <= power_kw, name="discharge_mode")


def optimize_network(network: pypsa.Network, **options: object) -> float:
    """Solve with HiGHS through PyPSA's in-memory interface, and return the objective."""
    solver_options = {"output_flag": False, "threads": 1, "mip_rel_gap": 1e-5}
    status = network.optimize(solver_name="highs", io_api="direct", solver_options=solver_options, **options)
    if status != ("ok", "optimal"):
        raise RuntimeError(f"PyPSA stopped with the status {status}")
    return float(network.objective)


def solve_case(case: dict) -> dict:
    """Return the LP's cost and CPU time, and the cost without simultaneous charging and discharging."""
    network = build_network({key: np.array(value) if isinstance(value, list) else value for key, value in case.items()})
    started_s = time.process_time()
    lp_cost = optimize_network(network)
    cpu_s, flows = time.process_time() - started_s, network.storage_units_t
    simultaneous_steps = int((np.minimum(flows.p_store.to_numpy(), flows.p_dispatch.to_numpy()) > 1e-6).sum())
    needs_milp = simultaneous_steps and not case["is_timing_only"]
    cost = optimize_network(network, extra_functionality=add_exclusive_modes) if needs_milp else lp_cost
    return {"cost": cost, "lp_cost": lp_cost, "simultaneous_steps": simultaneous_steps, "cpu_s": cpu_s}


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    results = {name: solve_case(case) for name, case in json.loads(Path(sys.argv[1]).read_text()).items()}
    Path(sys.argv[2]).write_text(json.dumps({"version": pypsa.__version__, "cases": results}))
