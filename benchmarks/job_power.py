"""Error and coverage of job power prediction on CRESCO6, and its speed: python -m benchmarks.job_power [--scale]"""

import argparse
import resource

import numpy as np
import pandas as pd

from benchmarks.common import format_table_header, format_table_row, get_shared_path, measure_cpu_time
from flows.ingest.formats.job_log import read_job_log
from forecast.job_power import predict_job_power

QUANTILES = (0.1, 0.5, 0.9, 0.99)
FOLD_COUNT = 4


def predict_held_out_names(jobs: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Predict the mean and the quantiles of each fold of names, with all measurements of those names removed."""
    codes, names = pd.factorize(jobs["name"])
    folds = np.random.default_rng(0).permutation(len(names))[codes] % FOLD_COUNT
    mean_w, quantile_w = np.empty(len(jobs)), np.empty((len(jobs), len(QUANTILES)))
    for fold in range(FOLD_COUNT):
        is_held_out = folds == fold
        power = predict_job_power(jobs.assign(node_w=jobs["node_w"].mask(is_held_out)), QUANTILES)
        mean_w[is_held_out], quantile_w[is_held_out] = power.mean_w[is_held_out], power.quantile_w[is_held_out]
    return mean_w, quantile_w


def print_accuracy() -> None:
    """Print the errors on the later half, beside those of means over the earlier half."""
    jobs = read_job_log(get_shared_path("data", "jobs", "cresco6_jobs_energy.csv.gz")).jobs
    jobs = jobs.assign(end_s=jobs["submit_s"] + jobs["runtime_s"]).dropna(subset="node_w").reset_index(drop=True)
    node_w, is_test = jobs["node_w"].to_numpy(), np.arange(len(jobs)) >= len(jobs) // 2
    earlier, power = jobs[~is_test], predict_job_power(jobs, QUANTILES)
    frozen = predict_job_power(jobs.assign(node_w=jobs["node_w"].mask(is_test)), QUANTILES)
    name_means_w = jobs["name"].astype(str).map(earlier.groupby("name")["node_w"].mean()).astype(float)
    is_first = power.is_new_name & np.isfinite(power.mean_w)
    cases = {
        "Mean of the earlier half": (is_test, np.full(len(jobs), earlier["node_w"].mean()), None),
        "Mean by name of the earlier half": (is_test, name_means_w.fillna(earlier["node_w"].mean()).to_numpy(), None),
        "Joulery": (is_test, power.mean_w, power.quantile_w),
        "Joulery, with no measurement of the later half": (is_test, frozen.mean_w, frozen.quantile_w),
        "Joulery, first job of a name, in both halves": (is_first, power.mean_w, power.quantile_w),
        "Joulery, names held out": (is_test, *predict_held_out_names(jobs)),
    }
    print(format_table_header("Predictor", "Jobs", "Error", *(f"Below P{100 * level:.0f}" for level in QUANTILES)))
    for label, (rows, mean_w, quantile_w) in cases.items():
        if rows.any():
            coverage = [""] * len(QUANTILES)
            if quantile_w is not None:
                coverage = [f"{share:.1%}" for share in (node_w[:, None] <= quantile_w)[rows].mean(axis=0)]
            print(format_table_row([label, rows.sum(), f"{abs(mean_w / node_w - 1)[rows].mean():.2%}", *coverage]))


def print_speed(job_count: int = 1_000_000) -> None:
    """Print the CPU time and the peak memory for a synthetic year of jobs."""
    rng = np.random.default_rng(0)
    user, size = rng.integers(500, size=job_count), rng.integers(200, size=job_count)
    jobs = pd.DataFrame({"submit_s": np.sort(rng.uniform(0, 365 * 86400, job_count)), "user": user.astype(str)})
    jobs["name"] = "run" + jobs["user"] + "-" + size.astype(str)
    jobs["end_s"] = jobs["submit_s"] + rng.exponential(7200, job_count)
    jobs["nodes"] = rng.integers(1, 9, job_count)
    jobs["node_w"] = (rng.uniform(200, 500, 500)[user] + size / 2) * rng.lognormal(0, 0.03, job_count)
    cpu_s, _ = measure_cpu_time(predict_job_power, jobs)
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"{job_count:,} synthetic jobs: {cpu_s:.1f} s of CPU, {peak_mb:,.0f} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", action="store_true", help="time a million jobs instead")
    print_speed() if parser.parse_args().scale else print_accuracy()
