"""Deferral by `joulery control` on real Slurm daemons."""

import time

import pytest
from slurm_cluster import UNPRIVILEGED_ID, create_directory, start_cluster

from benchmarks.control_dip import write_site
from flows.cli import main


def test_only_own_begin_times_are_set_and_removed(slurm_available, monkeypatch, joulery):
    low_price_s = int(time.time()) // 3600 * 3600 + 7200
    with create_directory() as directory:
        rows = [f"{low_price_s + 3600 * hour},{0.1 if 0 <= hour < 6 else 0.4}\n" for hour in range(-50, 40)]
        (directory / "price.csv").write_text("time,price\n" + "".join(rows))
        site = write_site(directory)
        site.write_text(f'{site.read_text()}max_delay = "6h"\n[power]\nprice = "price.csv"\n')
        with pytest.raises(SystemExit, match=r"^0$"):
            main(["control", str(site), "--setup", str(directory / "setup")])
        with start_cluster(directory, directory / "setup") as cluster:
            for name, value in cluster.environment.items():
                monkeypatch.setenv(name, value)

            def run_control(*options):
                result = joulery("control", site, "--out", directory / "out", "--apply", *options)
                assert result.status == 0, result.out + result.err
                return cluster.query_jobs("EligibleTime")

            run_control("--once")  # compiles the policy, which can take longer than the initial hold
            deferred_id, moved_id = (cluster.submit_job(user_id=UNPRIVILEGED_ID) for _ in range(2))
            scheduled_id = cluster.submit_job("--begin=now+600")
            cluster.run_client("scontrol", "update", f"JobId={moved_id}", "StartTime=now+900")
            initial, deferred, removed = (
                cluster.query_jobs("EligibleTime"),
                run_control("--once"),
                run_control("--remove"),
            )
            assert int(deferred[deferred_id]) == low_price_s
            assert int(removed[deferred_id]) <= time.time()
            for job_id in (moved_id, scheduled_id):
                assert initial[job_id] == deferred[job_id] == removed[job_id]
