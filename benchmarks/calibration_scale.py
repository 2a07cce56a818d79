"""Time and memory of a fit to a synthetic year of a million jobs: python -m benchmarks.calibration_scale"""

import resource

import numpy as np

from benchmarks.calibration_sites import IDLE_W, generate_site
from benchmarks.common import measure_cpu_time
from forecast.site_power import fit_site_power


def main() -> None:
    """Fit all one-minute readings, and print the CPU time, the peak memory and the errors."""
    site = generate_site(
        0, days=365, job_count=1_000_000, user_count=2000, name_count=5000, name_spread_w=20, clock_offset_s=7200
    )
    cpu_s, model = measure_cpu_time(fit_site_power, *site)
    job_error = np.abs((model.predict_job_watts(site.jobs) - model.idle_w + IDLE_W) / site.jobs["true_w"] - 1).mean()
    print(
        f"{cpu_s:.1f} CPU s, {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:,.0f} MB peak with the input; "
        f"validation error {model.validation_error:.2%}, job watts {job_error:.2%}, offset {model.clock_offset_s:g} s"
    )


if __name__ == "__main__":
    main()
