"""HEFT's speed: beside SAGA's on 1,000 tasks and 64 machines with transfers, and alone on 100,000 tasks.

python -m benchmarks.workflow_speed

SAGA (`pip install anrg-saga`) is timed if it can be imported. The large workflows are synthetic. Times are CPU
seconds, from the graph to the schedule.
"""

import time
from importlib.util import find_spec
from itertools import combinations_with_replacement

import numpy as np

from benchmarks.common import UnavailableError, get_shared_path, measure_cpu_time
from benchmarks.synthetic import build_middle_dip_cap, generate_layered_workflow
from flows.ingest.formats.workflow import read_workflow
from optim.workflow import Problem, StepPower, VmType, Workflow
from optim.workflow.checker import check
from optim.workflow.heuristic import heft

DAX_DIRECTORY = "data/workflows/dax"
BYTES_PER_S = 1.25e8
MACHINE_COUNT = 64
LARGE_TASK_COUNT = 100_000


def measure_heft(workflow, vm_types, cap):
    """Return the CPU seconds of building the problem and running HEFT, and the checked makespan."""
    started_s = time.process_time()
    problem = Problem(workflow, vm_types, cap, BYTES_PER_S)
    schedule = heft(problem)
    return time.process_time() - started_s, check(problem, schedule)


def measure_heft_on_identical_machines(workflow, machine_count=MACHINE_COUNT):
    """Return the median of nine runs of `measure_heft`."""
    return sorted(measure_heft(workflow, [VmType(watts=1)], StepPower.constant(machine_count)) for _ in range(9))[4]


def measure_saga(workflow, machine_count=MACHINE_COUNT):
    """Return the CPU seconds and the makespan of SAGA's HEFT."""
    if not find_spec("saga"):
        raise UnavailableError("Install SAGA: pip install anrg-saga")
    from saga import Network, TaskGraph
    from saga.schedulers import HeftScheduler

    machines, names = [f"m{number}" for number in range(machine_count)], workflow.names
    links = [(a, b, np.inf if a == b else BYTES_PER_S) for a, b in combinations_with_replacement(machines, 2)]
    network = Network.create([(name, 1.0) for name in machines], links)
    edges = zip(workflow.parent, workflow.child, workflow.size_bytes.tolist(), strict=True)
    graph = TaskGraph.create(
        list(zip(names, workflow.runtime_s.tolist(), strict=True)), [(names[a], names[b], size) for a, b, size in edges]
    )
    cpu_s, schedule = measure_cpu_time(HeftScheduler().schedule, network, graph)
    return cpu_s, schedule.makespan


def main():
    """Print the comparison with SAGA, and the times on large workflows."""
    for name in ("Montage_1000", "CyberShake_1000"):
        workflow, _ = read_workflow(get_shared_path(DAX_DIRECTORY, f"{name}.xml"))
        cpu_s, makespan_s = measure_heft_on_identical_machines(workflow)
        print(f"{name}, {MACHINE_COUNT} machines: {1000 * cpu_s:.1f} ms, makespan {makespan_s:.1f} s")
        try:
            peer_s, makespan_s = measure_saga(workflow)
            print(f"  SAGA: {peer_s:.1f} s, makespan {makespan_s:.1f} s; {peer_s / cpu_s:,.0f} times as long")
        except UnavailableError as error:
            print(f"  {error}")
    montage, _ = read_workflow(get_shared_path(DAX_DIRECTORY, "Montage_1000.xml"))
    shapes = {
        "100 Montages": Workflow.merge_workflows({str(number): montage for number in range(100)}),
        "layers of 1,000": generate_layered_workflow(np.random.default_rng(0), LARGE_TASK_COUNT, 1000, 3),
        "no edges": generate_layered_workflow(np.random.default_rng(0), LARGE_TASK_COUNT, LARGE_TASK_COUNT, 0),
    }
    one_type, two_types = [VmType(watts=1)], [VmType(watts=1), VmType(name="fast", watts=2.5, speed=2)]
    for name, workflow in shapes.items():
        for vm_types, vm_count in [(one_type, MACHINE_COUNT), (one_type, 1000), (one_type, 10_000), (two_types, 1000)]:
            cpu_s, _ = measure_heft(
                workflow, vm_types, build_middle_dip_cap(vm_count, workflow.runtime_s.sum() / vm_count)
            )
            print(
                f"{LARGE_TASK_COUNT:,} tasks, {name}, {vm_count:,} VMs of {len(vm_types)} type(s): {cpu_s:.2f} s",
                flush=True,
            )


if __name__ == "__main__":
    main()
