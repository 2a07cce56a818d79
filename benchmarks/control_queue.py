"""Cycles of `joulery control` with 10,000 queued jobs on real Slurm daemons: python -m benchmarks.control_queue

The jobs are synthetic, and wait behind one that takes every node. Needs root.
"""

import argparse
import re
import statistics
import time

from benchmarks.common import UnavailableError
from benchmarks.control_dip import (
    DIP_CAP_W,
    FULL_CAP_W,
    run_controller,
    wait_for_cycle,
    write_cap,
    write_setup,
    write_site,
)
from tests.slurm_cluster import NODE_COUNT, create_directory, find_unavailable_reason, start_cluster, wait_until

JOB_COUNT, CYCLE_COUNT = 10_000, 11


def main() -> None:
    """Print the wall time and the number of updates of the first cycle, and of the later ones."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--array-size", type=int, default=1, help="submit arrays of this size instead of single jobs")
    array_size = parser.parse_args().array_size
    if reason := find_unavailable_reason():
        raise UnavailableError(reason)
    with create_directory() as directory:
        setup_directory = write_setup(write_site(directory))
        write_cap(directory, {time.time() + 7200: DIP_CAP_W, time.time() + 10_800: FULL_CAP_W})
        with start_cluster(directory, setup_directory, has_fast_scheduler=False) as cluster:
            cluster.submit_job(f"--nodes={NODE_COUNT}", "--time=60", command="sleep 3600")
            wait_until(lambda: cluster.query_jobs("State", "running"), "the start of the first job")
            array_options = [f"--array=1-{array_size}"] if array_size > 1 else []
            for index in range(JOB_COUNT // array_size):
                cluster.submit_job(f"--nodes={1 + index % 4}", f"--time={10 + index % 200}", *array_options)
            pending_count, durations_s, update_counts = len(cluster.query_jobs("State", "pending")), [], []
            with run_controller(cluster, interval="3s"):
                for _ in range(CYCLE_COUNT):
                    wait_for_cycle(directory)
                    metrics = (directory / "out/joulery-control.prom").read_text()
                    durations_s += map(float, re.findall(r"(?m)^joulery_control_cycle_duration.* (\S+)$", metrics))
                    update_counts.append(len(cluster.pop_updates()))
    print(
        f"{pending_count:,} pending jobs. First cycle: {durations_s[0]:.2f} s, {update_counts[0]} updates. "
        f"Later cycles: median {statistics.median(durations_s[1:]):.2f} s, maximum {max(durations_s[1:]):.2f} s, "
        f"updates {update_counts[1:]}"
    )


if __name__ == "__main__":
    main()
