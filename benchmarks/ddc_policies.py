"""Violated seconds and resource-seconds of the four DDC policies, over 15 hours of real traces.

With --variants it changes one assumption at a time instead.
"""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.common import format_table_header, get_shared_path
from flows.sections import Context
from flows.settings import parse_settings
from flows.workloads.ddc.config import DdcSettings
from flows.workloads.ddc.inputs import Inputs, load_inputs, read_traces
from flows.workloads.ddc.planning import forecast_load
from optim.ddc import POLICIES, Outlook

TWITTER = {"demand": "twitter_2021_per_second.csv", "scale": 2}
# At this scale the match's peak is about that of the Twitter bursts at scale 2.
WORLD_CUP = {"demand": "worldcup98_per_minute.csv", "scale": 0.15, "until": "1998-06-30T23:00:00"}
CASES = {
    "Twitter x2": TWITTER,
    "Twitter x2.5": TWITTER | {"scale": 2.5},
    "Twitter x3": TWITTER | {"scale": 3},
    "World Cup x0.15": WORLD_CUP,
}
VARIANTS = {
    "Never release": TWITTER | {"release_after": "never"},
    "Constant run times": TWITTER | {"profile": "variation = 0"},
    "Start-up of 2 s": TWITTER | {"profile": "start_s = 2"},
}


def load_case(keys: dict[str, Any], model: str = "moving-average") -> Inputs:
    """Load the `[ddc]` settings `keys`, in which "profile" is TOML text that overrides the built-in profile."""
    with tempfile.TemporaryDirectory() as directory:
        profile = Path(directory) / "profile.toml"
        profile.write_text(f'base = "edge-torus"\n{keys.get("profile", "")}')
        keys = keys | {"profile": profile, "validate_last": "15h", "model": model}
        settings = parse_settings(DdcSettings, keys, base_directory=get_shared_path("data", "demand"))
        return load_inputs(settings, read_traces(settings))


def compute_min_violation_s(keys: dict[str, Any]) -> int:
    """Return the violated seconds with enough of the fastest workers that no request waits."""
    inputs = load_case(keys | {"profile": "pool_types = { cpu.size = 120, memory.size = 100 }"})
    replay = inputs.planner.replay("plan", inputs.workload, Outlook.steady([400.0] * 3), inputs.mix)
    return int(replay.outcome.violated.sum())


def compare_policies(name: str, keys: dict[str, Any], model: str) -> None:
    """Simulate every policy on the case `name`, and print its table row."""
    inputs = load_case(keys, model)
    outlook = forecast_load(inputs, None, Context()).outlook
    started_s = time.process_time()
    outcomes = {
        policy: inputs.planner.replay(policy, inputs.workload, outlook, inputs.mix).outcome
        for policy in inputs.settings.policies
    }
    violated = " | ".join(f"{outcome.violated.sum():,}" for outcome in outcomes.values())
    ratio = outcomes["plan"].resources.sum() / outcomes["dra-cwc"].resources.sum()
    dropped = " / ".join(f"{outcome.dropped.sum() / outcome.requests.sum():.1%}" for outcome in outcomes.values())
    print(f"| {name} | {violated} | {ratio:.3f} | {dropped} | {time.process_time() - started_s:.0f} |", flush=True)


def main() -> None:
    """Print the table of the cases, or of the variants."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--variants", action="store_true")
    parser.add_argument("--model", default="moving-average", help="the forecast model")
    arguments = parser.parse_args()
    policies = (f"`{policy}`" for policy in POLICIES)
    print(format_table_header("Case", *policies, "Resource-s, `plan` / `dra-cwc`", "Dropped", "CPU s"))
    for name, keys in (VARIANTS if arguments.variants else CASES).items():
        compare_policies(name, keys, arguments.model)
    if arguments.variants:
        print(f"World Cup with no waiting: {compute_min_violation_s(WORLD_CUP)} s")


if __name__ == "__main__":
    main()
