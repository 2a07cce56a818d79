"""Tiny synthetic inputs for every stage. `names` stand wherever a user's file may name something."""

import json

import numpy as np
import pandas as pd

QUICK = {"model": "moving-average", "context": 20, "horizon": 10}


def write_inputs(directory, names=("ant", "bee", "cod", "doe")):
    """Returns each stage's settings."""
    rng, count = np.random.default_rng(0), len(names)

    def write_table(file, **columns):
        pd.DataFrame(columns).to_csv(directory / file, index=False)
        return str(directory / file)

    def repeat_names(length):
        return np.resize(np.array(names, object), length)

    demand = write_table(
        "demand.csv",
        time=np.arange(200).repeat(count),
        series=repeat_names(200 * count),
        count=rng.poisson(2, 200 * count),
    )
    caps_w = np.repeat([100, 150, 200, 250], count)
    runtime_s = (100 + rng.uniform(5e3, 9e3, count)[np.arange(4 * count) % count] / caps_w).round(1)
    sweep = write_table(
        "sweep.csv", application=repeat_names(4 * count), cap_w=caps_w, power_w=0.9 * caps_w, runtime_s=runtime_s
    )
    jobs = {
        "job": repeat_names(24),
        "name": repeat_names(24),
        "user": repeat_names(24),
        "partition": repeat_names(24),
        "limit_s": 900,
    }
    jobs |= {"submit_s": np.arange(24) * 60, "runtime_s": np.r_[0, rng.integers(60, 600, 23)]}
    starts_s, watts = np.arange(3 * count) * 10 + 5, np.full(30 * count + 30, 50.0)
    for index, start_s in enumerate(starts_s):
        watts[start_s : start_s + 14] += 10 + 7 * (index % count)
    tasks = [
        {"name": name, "runtime": 5 + index, "parents": [names[0]] if index else []} for index, name in enumerate(names)
    ]
    (directory / "workflow.json").write_text(json.dumps({"workflow": {"tasks": tasks}}))
    chain = '{ chain = ["step"], limit_s = 0.1, standard_per_s = 2, standard_packets_per_s = 1e5 }'
    services = "".join(f"{json.dumps(name, ensure_ascii=False)} = {chain}\n" for name in names)
    (directory / "ddc.toml").write_text(
        f'base = "edge-torus"\n[micro_services]\nstep = {{ clocks = 2e7 }}\n[services]\n{services}', "utf-8"
    )
    return {
        "forecast": {"demand": demand, **QUICK, "model": "linear"},
        "caps": {"sweep": sweep},
        "attribution": {
            "meter": write_table(
                "meter.csv", time=range(len(watts)), watts=watts + rng.normal(0, 1, len(watts)).round(2)
            ),
            "processes": write_table(
                "processes.csv",
                process=[f"{name}{index}" for index, name in enumerate(repeat_names(3 * count))],
                program=repeat_names(3 * count),
                start=starts_s,
                end=starts_s + 14,
            ),
        },
        "services": {
            "demand": demand,
            **QUICK,
            "hardware": "popcorns",
            "fat_tree_k": 4,
            "validate_last": "20s",
            "policies": ["random-et"],
            "timers": {"server_s": [0, 0, 3], "card_s": [0, 0, 0, 3], "port_s": 0},
        },
        "ddc": {"demand": demand, **QUICK, "profile": str(directory / "ddc.toml"), "validate_last": "20s"},
        "workflows": {
            "workflow": str(directory / "workflow.json"),
            "cap_w": 250,
            "vm_type": [{"name": names[0], "watts": 100}, {"name": names[1], "watts": 150, "speed": 2}],
            "replays": 3,
        },
        "batch": {
            "jobs": write_table("jobs.csv", **jobs, nodes=rng.integers(1, 4, 24)),
            "node_type": [{"name": names[0], "count": 4, "partitions": list(names)}],
            "sweep": sweep,
            "cap_w": 700,
        },
    }
