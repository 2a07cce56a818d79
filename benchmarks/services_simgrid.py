"""The peer's workload on SimGrid's Python API: services_simgrid.py PLATFORM JOBS [--cfg=...]

`services_speed.py` runs this with the interpreter that has the `simgrid` module.
"""

import sys
from pathlib import Path

import simgrid


def run_job(source, target):
    """Compute on `source`, send 10 MB to `target`, and compute there."""
    simgrid.this_actor.execute(0.5e9)
    simgrid.Comm.sendto(source, target, 10_000_000)
    task = simgrid.this_actor.exec_init(0.5e9)
    task.host = target
    task.start().wait()


def submit_jobs(lines, hosts):
    """Start a job for each line, which gives its arrival time, source index and target index."""
    for line in lines:
        time_s, source, target = line.split()
        simgrid.this_actor.sleep_until(float(time_s))
        simgrid.Actor.create("job", hosts[int(source)], run_job, hosts[int(source)], hosts[int(target)])


def main():
    """Simulate the jobs on the platform."""
    engine = simgrid.Engine(sys.argv)
    engine.load_platform(sys.argv[1])
    hosts = [engine.host_by_name(f"h{index}") for index in range(1024)]
    simgrid.Actor.create("arrivals", hosts[0], submit_jobs, Path(sys.argv[2]).read_text().splitlines(), hosts)
    engine.run()


if __name__ == "__main__":
    main()
