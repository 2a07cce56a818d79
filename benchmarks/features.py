"""Each feature's input at any size, and how its command, its flow and its Python call are given that input."""

import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from numpy.random import Generator

from benchmarks import synthetic
from benchmarks.attribution_cases import generate_case
from benchmarks.calibration_sites import generate_site
from benchmarks.worker import Call, run_site_without_prefect

Keys = dict[str, Any]  # as in a section of a site file, with paths relative to the input directory

NODES = 256
VMS, VM_W = 16, 100.0
_FAST_FORECAST = {"model": "moving-average"}  # the forecast has rows of its own


class Invocations(NamedTuple):
    """How each interface runs a feature; None if the feature lacks that interface."""

    command: list[str] | None
    flow: Call | None
    python: Call | None


class Feature(NamedTuple):
    """A benchmarked feature: its default input size, the unit of that size, and the writer of its inputs."""

    default_size: int  # the small input is a tenth of this, and the large one ten times it
    unit: str
    write_inputs: Callable[[Path, Generator, int], Invocations]


def write_forecast_inputs(directory: Path, rng: Generator, steps: int, series: int = 1) -> Keys:
    """Write a demand trace, and return the forecast's keys."""
    return {"demand": synthetic.write_demand(directory / "demand.csv", rng, steps, 10, 20, series), "train_steps": 30}


def write_services_inputs(directory: Path, rng: Generator, minutes: int, k: int = 8) -> Keys:
    """Write a trace of which `minutes` are replayed at about 10% load, and return the keys of `[services]`."""
    trace = synthetic.write_demand(directory / "services.csv", rng, 5 * 6 * minutes, 10, k**3 / 20)
    keys = {"hardware": "popcorns", "fat_tree_k": k, "validate_last": f"{minutes}min", "period": "5min"}
    return {"demand": trace, **keys, **_FAST_FORECAST}


def write_fleet_inputs(directory: Path, rng: Generator, hours: int) -> Keys:
    """Write a trace of which `hours` are replayed on 128 commodity servers, and return the keys of `[services]`."""
    trace = synthetic.write_demand(directory / "fleet.csv", rng, 3 * 360 * hours, 10, 5)
    keys = {"hardware": "commodity", "fat_tree_k": 8, "validate_last": f"{hours}h", "period": "5min"}
    return {"demand": trace, "job": {"roles": {"web": {"run_s": 20}}}, **keys, **_FAST_FORECAST}


def write_calibration_inputs(directory: Path, rng: Generator, job_count: int) -> Keys:
    """Write 1,000 jobs a day and their five-minute readings, and return the keys of `[calibration]`."""
    jobs, readings, node_count = generate_site(
        int(rng.integers(1 << 31)), days=max(job_count / 1000, 3), job_count=job_count, step_s=300
    )
    log = synthetic.write_csv(
        directory / "calibration-jobs.csv",
        job=jobs.index,
        submit_s=jobs["start_s"],
        runtime_s=jobs["end_s"] - jobs["start_s"],
        nodes=jobs["nodes"],
        user=jobs["user"],
    )
    meter = synthetic.write_csv(directory / "calibration-meter.csv", time=readings.start_s, watts=readings.watts)
    return {"jobs": log, "meter": meter, "nodes": node_count}


def write_ddc_inputs(directory: Path, rng: Generator, minutes: int) -> Keys:
    """Write a trace of which `minutes` are replayed, and return the keys of `[ddc]`."""
    trace = synthetic.write_demand(directory / "ddc.csv", rng, 5 * 60 * minutes, 1, 100)
    return {"demand": trace, "validate_last": f"{minutes}min", **_FAST_FORECAST}


def write_caps_inputs(directory: Path, rng: Generator, applications: int) -> Keys:
    """Write a cap sweep, and return the key that names it."""
    return {"sweep": synthetic.write_sweep(directory / "sweep.csv", rng, applications)}


def write_batch_inputs(directory: Path, rng: Generator, jobs: int, nodes: int = NODES) -> Keys:
    """Write a job log, a cap and a cap sweep, and return the keys of `[batch]`."""
    last_s = synthetic.write_job_log(directory / "jobs.swf", rng, jobs, nodes, 0.7, 7)
    cap = synthetic.write_cap(
        directory / "batch-cap.csv", synthetic.build_daily_dip_cap(220 * nodes, 150 * nodes, 2 * last_s)
    )
    return {"jobs": "jobs.swf", "nodes": nodes, "cap": cap, **write_caps_inputs(directory, rng, 10)}


def write_workflow_inputs(directory: Path, rng: Generator, tasks: int, vms: int = VMS) -> Keys:
    """Write a workflow and a cap, and return the keys of `[workflows]`."""
    workflow = synthetic.generate_layered_workflow(rng, tasks, 3 * vms, 3)
    cap = synthetic.build_middle_dip_cap(vms * VM_W, workflow.runtime_s.sum() / vms)
    return {
        "workflow": synthetic.write_workflow(directory / "workflow.csv", workflow),
        "cap": synthetic.write_cap(directory / "workflow-cap.csv", cap),
        "vm_watts": VM_W,
        "time_limit": 0.5,
    }


def write_attribution_inputs(directory: Path, rng: Generator, seconds: int, processes: int | None = None) -> Keys:
    """Write a meter log, a process list and CPU times, and return the keys of `[attribution]`."""
    case = generate_case("synth-phases", int(rng.integers(1 << 31)), seconds, processes or seconds // 15, 120)
    return synthetic.write_attribution(directory, case)


def _format_toml_value(value: object) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {_format_toml_value(item)}" for key, item in value.items()) + " }"
    return json.dumps(value)


def write_site(directory: Path, sections: Mapping[str, Keys]) -> str:
    """Write a site file with `sections`, and return its name."""
    lines = [
        line
        for name, keys in sections.items()
        for line in [f"[{name}]", *(f"{key} = {_format_toml_value(value)}" for key, value in keys.items())]
    ]
    (directory / "site.toml").write_text("\n".join(lines) + "\n")
    return "site.toml"


def _make_section_writer(
    name: str, flow: str, write_section: Callable[..., Keys], command: str | None = None, positional_count: int = 1
) -> Callable[[Path, Generator, int], Invocations]:
    """The first `positional_count` keys are positional arguments. Without `command`, `joulery plan` is used."""

    def write_inputs(directory: Path, rng: Generator, input_size: int) -> Invocations:
        keys = write_section(directory, rng, input_size)
        options = [f"--{key.replace('_', '-')}={value}" for key, value in keys.items()]
        command_line = [command, *list(keys.values())[:positional_count], *options[positional_count:]]
        return Invocations(
            command_line if command else ["plan", write_site(directory, {name: keys})],
            Call(f"flows:{flow}", [keys]),
            Call("flows:run_stage", [name], keys),
        )

    return write_inputs


def _make_python_only_writer(
    name: str, write_section: Callable[..., Keys]
) -> Callable[[Path, Generator, int], Invocations]:
    return lambda *arguments: Invocations(None, None, Call("flows:run_stage", [name], write_section(*arguments)))


def _write_site_inputs(directory: Path, rng: Generator, minutes: int) -> Invocations:
    sections = {
        "attribution": write_attribution_inputs(directory, rng, 60 * minutes),
        "services": write_services_inputs(directory, rng, minutes) | {"policies": []},
        "ddc": write_ddc_inputs(directory, rng, minutes) | {"policies": []},
        "workflows": write_workflow_inputs(directory, rng, 10 * minutes),
        "batch": write_batch_inputs(directory, rng, 50 * minutes),
    }
    # High enough for the services, with a dip that the flexible workloads must absorb.
    cap = synthetic.write_cap(directory / "cap.csv", synthetic.build_middle_dip_cap(130e3, 60 * minutes))
    return _build_site_invocations(write_site(directory, {"power": {"cap": cap, "price": 0.2}, **sections}))


def _build_site_invocations(site: str) -> Invocations:
    return Invocations(
        ["plan", site], Call("flows:plan_site", [site]), Call("benchmarks.worker:run_site_without_prefect", [site])
    )


def _write_battery_inputs(directory: Path, rng: Generator, days: int) -> Invocations:
    """A metered load and a battery, with hourly prices and a demand charge. A week of history precedes `days`."""
    power = synthetic.write_load_and_price(directory, rng, days + 7, 900)
    power |= {"validate_last": f"{days}d", "demand_charge": 12, "cap_w": 2e6}
    return _build_site_invocations(
        write_site(directory, {"power": power, "power.battery": {"capacity_kwh": 400, "power_w": 2e5}})
    )


def _write_compare_inputs(directory: Path, rng: Generator, readings: int) -> Invocations:
    """Three finished plans of a metered load with one reading a minute."""
    runs = [f"run{index}" for index in range(3)]
    for run in runs:
        power = synthetic.write_load_and_price(directory, rng, math.ceil(readings / 1440), 60)
        run_site_without_prefect(str(directory / write_site(directory, {"power": power})), directory / run)
    return Invocations(["compare", *runs], None, Call("flows:compare_runs", runs))


def _write_frame_inputs(directory: Path, rng: Generator, rows: int) -> Invocations:
    log = synthetic.write_requests(directory / "requests.csv", rng, rows)
    keys = {"step": "1s", **_FAST_FORECAST}
    return Invocations(None, None, Call("benchmarks.worker:run_forecast_on_frame", [log], keys))


def _write_inspect_inputs(directory: Path, rng: Generator, rows: int) -> Invocations:
    log = synthetic.write_requests(directory / "requests.csv", rng, rows)
    return Invocations(["inspect", log], None, Call("benchmarks.worker:run_inspection", [log]))


def _write_sweep_inputs(directory: Path, rng: Generator, seeds: int) -> Invocations:
    """Two policies for a small batch queue."""
    site = write_site(
        directory, {"batch": write_batch_inputs(directory, rng, 300, 64) | {"compare": False, "shed": False}}
    )
    vary = {"batch.policy": ["easy", "paper"]}
    return Invocations(
        ["sweep", site, "--vary=batch.policy=easy,paper", f"--seeds={seeds}"],
        Call("flows:sweep_site", [site, vary], {"seeds": seeds}),
        Call("benchmarks.worker:run_sweep_without_prefect", [site, vary, seeds]),
    )


FEATURES = {
    "inspect": Feature(1_000_000, "requests", _write_inspect_inputs),
    "forecast": Feature(
        8640, "steps", _make_section_writer("forecast", "forecast_demand", write_forecast_inputs, "forecast")
    ),
    "services": Feature(
        30, "minutes replayed", _make_section_writer("services", "plan_services", write_services_inputs)
    ),
    "fleet": Feature(2, "hours replayed", _make_section_writer("services", "plan_services", write_fleet_inputs)),
    "ddc": Feature(30, "minutes replayed", _make_section_writer("ddc", "allocate_ddc", write_ddc_inputs)),
    "caps": Feature(100, "applications", _make_section_writer("caps", "fit_caps", write_caps_inputs, "caps")),
    "batch": Feature(10_000, "jobs", _make_section_writer("batch", "run_batch", write_batch_inputs, "batch")),
    "schedule": Feature(
        1000, "tasks", _make_section_writer("workflows", "schedule_workflows", write_workflow_inputs, "schedule")
    ),
    "attribute": Feature(
        7200,
        "readings",
        _make_section_writer("attribution", "attribute_power", write_attribution_inputs, "attribute", 2),
    ),
    "calibrate": Feature(
        10_000, "jobs", _make_section_writer("calibration", "calibrate_power", write_calibration_inputs, "calibrate", 2)
    ),
    "site": Feature(20, "minutes replayed", _write_site_inputs),
    "battery": Feature(7, "days replayed", _write_battery_inputs),
    "compare": Feature(14_400, "readings in each of three runs", _write_compare_inputs),
    "frame": Feature(1_000_000, "requests in a data frame", _write_frame_inputs),
    "sweep": Feature(5, "seeds of two scenarios", _write_sweep_inputs),
}

# These scale an input's width instead of its length. They run only if named on the command line.
WIDTH_FEATURES = {
    "forecast-series": Feature(
        10, "series", _make_python_only_writer("forecast", lambda f, r, n: write_forecast_inputs(f, r, 2000, n))
    ),
    "services-servers": Feature(
        200,
        "servers, roughly",
        _make_python_only_writer(
            "services", lambda f, r, n: write_services_inputs(f, r, 10, 2 * round((n / 2) ** (1 / 3)))
        ),
    ),
    "batch-nodes": Feature(
        1000, "nodes", _make_python_only_writer("batch", lambda f, r, n: write_batch_inputs(f, r, 10 * n, n))
    ),
    "schedule-vms": Feature(
        100, "VMs", _make_python_only_writer("workflows", lambda f, r, n: write_workflow_inputs(f, r, 20 * n, n))
    ),
    "attribute-processes": Feature(
        500,
        "processes",
        _make_python_only_writer("attribution", lambda f, r, n: write_attribution_inputs(f, r, 3600, n)),
    ),
}
