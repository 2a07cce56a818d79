"""The public logs as scenarios, built as `joulery batch` builds them."""

from pathlib import Path

from benchmarks.common import get_shared_path
from flows.input_file import FileOptions, attach_options
from flows.workloads.batch.config import BatchSettings
from flows.workloads.batch.inputs import load_inputs, read_traces
from flows.workloads.batch.scenario import build_scenario
from optim.caps import Scenario

LOGS = {
    "KTH": ("KTH-SP2-1996-2.1-cln.swf", 100),
    "NASA": ("NASA-iPSC-1993-3.1-cln.swf.gz", 128),
    "Atlas": ("LLNL-Atlas-2006-2.1-cln.swf", 1152),
    # Held out when the constants of `plan` were tuned. Their node counts are assumed.
    "LCG": ("LCG.swf.gz", 2200),
    "Phillips": ("sacct/xdmod_phillips.log", 120),
}


def get_zeus_sweep_path(gpu: str) -> Path:
    """Return the path of the Zeus cap sweep of `gpu`."""
    return get_shared_path("data", "caps", "zeus", f"summary_power_{gpu.lower()}.csv")


def get_log_path(log: str) -> Path:
    """Return the path of one of `LOGS`. An SWF job's size is its requested processors, as in the reference."""
    path = get_shared_path("data", "jobs", LOGS[log][0])
    return attach_options(path, FileOptions(columns={"nodes": "requested processors"})) if ".swf" in path.name else path


def load_scenario(log: str, gpu: str | None = None, applications: dict[str, str] | None = None) -> Scenario:
    """Load one of `LOGS`, with the Zeus curves of `gpu` if it is set."""
    settings = BatchSettings(
        jobs=get_log_path(log), nodes=LOGS[log][1], sweep=get_zeus_sweep_path(gpu) if gpu else None
    )
    return build_scenario_from_settings(settings, applications)


def build_scenario_from_settings(settings: BatchSettings, applications: dict[str, str] | None = None) -> Scenario:
    """Build the scenario of `settings` with seed 0. `applications` maps patterns of job names to curves."""
    inputs = load_inputs(settings, read_traces(settings))
    return build_scenario(inputs.log.jobs, inputs.pools, inputs.limit, applications or {}, seed=0).scenario
