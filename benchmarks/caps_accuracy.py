"""Leave-one-out error of each cap model on the Zeus sweeps: python -m benchmarks.caps_accuracy"""

import pandas as pd

from benchmarks.batch_scenarios import get_zeus_sweep_path
from benchmarks.common import format_table_header, format_table_row
from flows.ingest.formats.sweep import read_sweep
from forecast.curves import MODELS, QUANTITIES, fit_curves


def main() -> None:
    """Print the mean error of each model, by quantity and GPU."""
    fits = {gpu: fit_curves(read_sweep(get_zeus_sweep_path(gpu)).sweeps) for gpu in ("V100", "A40")}
    errors = {gpu: fit.errors for gpu, fit in fits.items()}
    errors["both"] = pd.concat(errors.values())
    print(format_table_header("Quantity", "Sweep", *MODELS, "shape / cubic", "peers / cubic"))
    for quantity in QUANTITIES:
        for gpu, table in errors.items():
            mean = table[table["quantity"] == quantity].groupby("model")["error"].mean()
            cells = [f"{mean[model]:.2%}" for model in MODELS]
            cells += [f"{mean[model] / mean['cubic']:.0%}" for model in ("shape", "peers")]
            print(format_table_row([quantity, gpu, *cells]))
    sweeps = [curve.sweep for curve in fits["V100"].curves]
    unbound_applications = [sweep.application for sweep in sweeps if sweep.power_w.max() < sweep.cap_w[0]]
    noise = errors["V100"].query(
        "quantity == 'runtime_s' and model == 'peers' and application in @unbound_applications"
    )["error"]
    print(
        f"\nNo cap binds for {len(unbound_applications)} of {len(sweeps)} V100 applications. "
        f"Their runtime error: {noise.mean():.1%}."
    )


if __name__ == "__main__":
    main()
