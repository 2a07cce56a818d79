"""The 90% intervals of the attributed energy, and the detection of processes with indistinguishable loads."""

import numpy as np
from scipy import sparse

from optim.attribution.bayes import WindowFit
from optim.attribution.linear import DesignMatrix, build_sum_matrix
from optim.attribution.windows import Window
from simcore.arrays import Floats, Ints

_Z_SCORE = 1.645  # of a two-sided 90% interval
_COLLINEAR_COSINE = 1 - 1e-5  # above it, the difference between two loads is not measurable
_SIMILAR_COSINE = 0.95
_MAX_RELATIVE_HALF_WIDTH = 0.25  # a group with a wider interval is tied with a group that has a similar load
NOT_TIED = -1


def compute_ranges(fit: WindowFit, group: Ints, group_count: int, static_sd_w: float) -> tuple[Floats, Floats, Ints]:
    """Compute the 90% interval of each group's energy in one window.

    Args:
        fit: The window's regression.
        group: The index of each cell's process, or of each cell's program.
        group_count: The number of processes or programs.
        static_sd_w: The standard error of static power, in watts.

    Returns:
        For each group, the lower and upper bounds in joules, and the index of an indistinguishable group or `NOT_TIED`.
    """
    window = fit.window
    energy_j = np.bincount(group, fit.attributed_w * window.duration_s[window.reading], group_count)
    half_width_j = _Z_SCORE * _compute_sd_j(fit, group, group_count, static_sd_w)
    similarity = _compute_cosine_similarity(window.build_reading_matrix(group, group_count, window.load))
    is_collinear = similarity > _COLLINEAR_COSINE
    has_collinear = is_collinear.any(axis=1)
    is_ambiguous = (similarity.max(axis=1) > _SIMILAR_COSINE) & (half_width_j > _MAX_RELATIVE_HALF_WIDTH * energy_j)
    # Only the prior determines the split between collinear groups, so each ranges from zero to their total energy.
    low_j = np.where(has_collinear, 0, np.maximum(energy_j - half_width_j, 0))
    high_j = energy_j + half_width_j + is_collinear @ energy_j
    is_alive = _sum_by_reading_and_group(window, group, group_count, window.alive)
    is_alive.data = np.ones(is_alive.nnz)
    max_j = ((window.usable_w + _Z_SCORE * static_sd_w) * window.duration_s) @ is_alive
    return low_j, np.minimum(high_j, max_j), np.where(has_collinear | is_ambiguous, similarity.argmax(axis=1), NOT_TIED)


def _sum_by_reading_and_group(window: Window, group: Ints, group_count: int, cell_values: Floats) -> sparse.csr_array:
    """Build the (readings, groups) matrix of sums. The product sums duplicate entries without sorting them."""
    matrix = window.build_reading_matrix(group, group_count, cell_values)
    return matrix if matrix.has_canonical_format else matrix @ sparse.eye_array(group_count, format="csr")


def _compute_sd_j(fit: WindowFit, group: Ints, group_count: int, static_sd_w: float) -> Floats:
    """Propagate the variances of the coefficients, of the noise and of static power to each group's energy."""
    window, noise, posterior = fit.window, fit.noise, fit.posterior
    duration_s = window.repeat_by_cell(window.duration_s)
    residual_weight_s = window.build_reading_matrix(group, group_count, fit.residual_fraction * duration_s)
    # The derivative of each group's energy with respect to the coefficients.
    jacobian = (build_sum_matrix(group, group_count, duration_s) @ fit.terms.matrix).toarray()
    jacobian -= fit.design.compute_cross_product(residual_weight_s)
    fraction = _sum_by_reading_and_group(window, group, group_count, fit.residual_fraction)
    process_variance = _sum_by_reading_and_group(window, group, group_count, noise.process_variance)
    noise_variance = (window.duration_s**2 * noise.outlier_factor) @ (
        process_variance + fraction * (fraction * noise.meter_variance - process_variance)
    )
    static_sensitivity_s = jacobian @ posterior.multiply_covariance(
        fit.design.matrix.T @ (1 / noise.compute_variances())
    )
    static_sensitivity_s += np.ones(len(window.duration_s)) @ residual_weight_s
    variance = (
        posterior.compute_row_variances(jacobian)
        + noise.autocorrelation_factor * noise_variance
        + (static_sensitivity_s * static_sd_w) ** 2
    )
    return np.sqrt(np.maximum(variance, 0))


def _compute_cosine_similarity(loads: sparse.csr_array) -> Floats:
    """Compute the cosine similarity of each pair of columns, with zeros on the diagonal."""
    gram = DesignMatrix(loads).compute_gram(np.ones(loads.shape[0]))
    norms = np.sqrt(np.maximum(gram.diagonal(), 1e-100))
    np.fill_diagonal(gram, 0)
    gram /= norms
    gram /= norms[:, None]
    return gram
