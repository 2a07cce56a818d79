"""Error of the site power model on the later half of each site: python -m benchmarks.calibration_accuracy [SEED]"""

import sys

import numpy as np

from benchmarks.calibration_sites import IDLE_W, Site, generate_site, read_surf_site, split_readings
from benchmarks.common import format_table_header, format_table_row, get_shared_path
from forecast.site_power import evaluate_model, fit_site_power


def print_rows(name: str, site: Site) -> None:
    """Fit the earlier half of `site`, and print its errors on the later half."""
    training, test = split_readings(site.readings)
    model = fit_site_power(site.jobs, training, site.node_count)
    job_error = ""
    if "true_w" in site.jobs:
        predicted_w = model.predict_job_watts(site.jobs, at_submission=True) - model.idle_w + IDLE_W
        job_error = f"{np.mean(np.abs(predicted_w / site.jobs['true_w'] - 1)):.2%}"
    for at_submission in (False, True)[: 1 + (model.completion is not None)]:
        result = evaluate_model(model, site.jobs, test, at_submission)
        figures = result.mean_absolute_error, result.energy_error, result.exceedance_rate, result.mean_headroom
        cells = [*(f"{figure:.2%}" for figure in figures), job_error, f"{model.clock_offset_s:,.0f}"]
        print(format_table_row([name + ", at submission" * at_submission, *cells]))


def main() -> None:
    """Print a table row for SURF and for each synthetic site."""
    seed = int(sys.argv[1]) if len(sys.argv) > 1 else 0
    print(format_table_header("Site", "Error", "Energy", "Above bound", "Headroom", "Job watts", "Offset s"))
    print_rows("SURF", read_surf_site(get_shared_path("data")))
    print_rows("Synthetic, 12 users", generate_site(seed))
    print_rows(
        "Synthetic, 3% noise, 5% dropouts, offset -18,037 s",
        generate_site(seed + 1, noise=0.03, dropout_rate=0.05, clock_offset_s=-18037),
    )
    print_rows(
        "Synthetic, instants every 5 min, offset 3,600 s",
        generate_site(seed + 2, step_s=300, is_instantaneous=True, clock_offset_s=3600),
    )
    print_rows(
        "Synthetic, 300 users and 500 names",
        generate_site(seed + 3, days=60, job_count=30_000, user_count=300, name_count=500, name_spread_w=20),
    )
    print_rows("Synthetic, 30 W of scatter between jobs", generate_site(seed + 4, job_spread_w=30))


if __name__ == "__main__":
    main()
