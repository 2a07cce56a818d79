"""The baseline methods. Each `split_` function returns the power of a window's cells, in watts."""

from collections.abc import Iterable

import numpy as np
from scipy import sparse

from optim.attribution.linear import DesignMatrix
from optim.attribution.windows import Window
from simcore.arrays import Floats


def split_equally(window: Window) -> Floats:
    """Split each reading in proportion to the time for which each process was alive in it."""
    return window.normalize_weights(window.alive) * window.usable_w[window.reading]


def split_by_cpu_time(window: Window) -> Floats:
    """Split each reading in proportion to CPU time, as Kepler and Scaphandre do."""
    return window.normalize_weights(window.host_load) * window.usable_w[window.reading]


def split_by_regression(window: Window) -> Floats:
    """Split by non-negative least squares on load, with one coefficient for each program, and another for its GPU time.

    The result, in watts for each cell, is also the target of the Frontier LP.
    """
    from sklearn.linear_model import LinearRegression

    shape = len(window.duration_s), len(window.programs)
    loads = [window.host_load] if window.busy_gpus is None else [window.host_load, window.busy_gpus]
    blocks = [sparse.csr_array((load, (window.reading, window.program)), shape) for load in loads]
    design = DesignMatrix(sparse.hstack(blocks, format="csr"))
    # A square root of the normal equations has the same solution, with one row per program instead of per reading.
    eigenvalues, eigenvectors = np.linalg.eigh(design.compute_gram(np.ones(shape[0])))
    if not (is_nonzero := eigenvalues > 1e-12 * eigenvalues.max(initial=0)).any():
        return np.zeros(len(window.load))
    singular_values, basis = np.sqrt(eigenvalues[is_nonzero]), eigenvectors[:, is_nonzero].T
    target = basis @ (design.matrix.T @ window.usable_w) / singular_values
    model = LinearRegression(fit_intercept=False, positive=True).fit(basis * singular_values[:, None], target)
    return (model.coef_.reshape(len(loads), -1)[:, window.program] * loads).sum(axis=0)


def split_by_catalogue(catalogue_w: Floats, window: Window) -> Floats:
    """Apply the poster's simple catalogue. `catalogue_w` is each program's power in watts, or NaN if it is missing."""
    return np.nan_to_num(catalogue_w)[window.programs][window.program] * window.alive


def estimate_catalogue_w(windows: Iterable[Window], program_count: int) -> Floats:
    """Estimate each program's mean power per process from the readings without other programs, or NaN if none."""
    energy_j, alive_s = np.zeros(program_count), np.zeros(program_count)
    for window in windows:
        program = window.program.astype(float)
        mean_program = window.sum_by_reading(program) / np.maximum(window.sum_by_reading(np.ones(len(program))), 1)
        is_only_program = (window.sum_by_reading(abs(program - mean_program[window.reading])) == 0)[window.reading]
        duration_s = np.where(is_only_program, window.duration_s[window.reading], 0.0)
        energy_j[window.programs] += window.sum_by_program(split_equally(window) * duration_s)
        alive_s[window.programs] += window.sum_by_program(window.alive * duration_s)
    return np.divide(energy_j, alive_s, out=np.full(program_count, np.nan), where=alive_s > 0)
