"""A small synthetic site with every section, which plans in a few seconds. Its validation is the last 10 minutes."""

import json
from copy import deepcopy

import numpy as np
import pandas as pd

START = pd.Timestamp("2026-03-03T16:00:00Z")  # of the validation
COUNTS = np.random.default_rng(0).poisson(60 + 20 * np.sin(np.arange(400) / 20))  # in steps of 10 s
CAP = {0: 40_000, 200: 14_000, 400: 40_000, 3600: 14_000, 5400: 40_000}  # watts, by seconds from START
_FORECAST = {"demand": "demand.csv", "model": "moving-average", "context": 20, "horizon": 12, "validate_last": "10min"}
_TIMERS = {"server_s": [0, 0, 3], "card_s": [0, 0, 0, 3], "port_s": 0}
TABLES = {
    "power": {"cap": "cap.csv", "pue": 1.25, "price": 0.2, "carbon": 300, "plan_for": "2h"},
    "attribution": {"meter": "meter.csv", "processes": "processes.csv", "static_watts": 100},
    "services": {
        **_FORECAST,
        "hardware": "popcorns",
        "fat_tree_k": 4,
        "policies": ["plan"],
        "solver_time_limit": 0,
        "timers": _TIMERS,
    },
    "ddc": {**_FORECAST, "policies": ["plan"], "solver_time_limit": 0},
    "workflows": {"workflow": "workflow.csv", "program": "mosaic", "method": "heft", "replays": 5},
    "batch": {"jobs": "jobs.txt", "time_zone": "UTC", "nodes": 24, "idle_w": 100, "policy": "easy", "shed": False},
}


def convert_to_timestamps(seconds):
    return START + pd.to_timedelta(np.asarray(list(seconds)), "s")


def write_site(directory, cap=CAP, counts=COUNTS, **changes):
    """Returns the site file. `changes` are keys for a section, where None removes the key or the section."""
    directory.mkdir(parents=True, exist_ok=True)
    watts = np.repeat([100, 300, 100, 500, 100, 300, 100, 500, 100], 10)
    files = {
        "demand.csv": {"time": convert_to_timestamps(600 + 10 * np.arange(-len(counts), 0)), "requests": counts},
        "cap.csv": {"time": convert_to_timestamps(cap), "watts": list(cap.values())},
        "meter.csv": {"time": np.arange(len(watts)), "watts": watts},
        "processes.csv": {"process": range(4), "program": ["mosaic", "train"] * 2, "start": [10, 30, 50, 70]},
        "workflow.csv": {"task": [f"t{number}" for number in range(60)], "runtime_s": 50},
        "jobs.txt": {"JobID": range(30), "JobName": "train", "State": "COMPLETED", "NNodes": 4, "ElapsedRaw": 50},
    }
    files["processes.csv"]["end"] = [20, 40, 60, 80]
    files["workflow.csv"]["parents"] = [f"t{number - 10}" * (number >= 10) for number in range(60)]
    files["jobs.txt"] |= {
        "Submit": convert_to_timestamps(range(0, 300, 10)).strftime("%Y-%m-%dT%H:%M:%S"),
        "TimelimitRaw": 1,
    }
    for name, columns in files.items():
        pd.DataFrame(columns).to_csv(directory / name, sep="|" if name == "jobs.txt" else ",", index=False)
    tables = deepcopy(TABLES)
    for name, keys in changes.items():
        tables[name] = keys and tables[name] | keys
    text = "".join(f"[{name}]\n{_format_toml(keys, chr(10))}\n" for name, keys in tables.items() if keys)
    (directory / "site.toml").write_text(text)
    return directory / "site.toml"


def _format_toml(keys, separator):
    values = {key: f"{{{_format_toml(v, ', ')}}}" if isinstance(v, dict) else json.dumps(v) for key, v in keys.items()}
    return separator.join(f"{key} = {value}" for key, value in values.items() if value != "null")
