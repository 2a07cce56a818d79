"""The default method: a hierarchical Bayesian regression whose prior variances are estimated from the trace.

Every term of `terms.py` has a Gaussian prior. The prior variances, and the variances of `noise.py`, maximize the
marginal likelihood by MacKay's fixed-point iteration.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from optim.attribution.linear import DesignMatrix, build_sum_matrix
from optim.attribution.noise import NoiseModel, compute_pooled_variances
from optim.attribution.posterior import Observations, Posterior, compute_posterior
from optim.attribution.terms import COMMON_COLUMN, OFFSET_COLUMN, TermGroup, Terms, build_terms
from optim.attribution.windows import Window, sum_by_group
from simcore.arrays import Floats

ITERATION_COUNT = 10
_LARGE_TERM_COUNT = 1200  # from this many terms on, an iteration is so expensive that only half as many are run
# The hyperpriors: standard deviations, as fractions of the power that each term modifies.
_LEVEL_SD, _PRESENCE_SD, _RUN_SD, _SHAPE_SD = 1.0, 0.1, 0.1, 0.6


@dataclass(frozen=True)
class WindowFit:
    """The fitted regression of one window."""

    window: Window
    terms: Terms
    design: DesignMatrix
    posterior: Posterior
    noise: NoiseModel

    @cached_property
    def residual_w(self) -> Floats:
        """The measured minus the predicted dynamic power of each reading."""
        return self.window.dynamic_w - self.design.matrix @ self.posterior.mean

    @cached_property
    def predicted_w(self) -> Floats:
        """The posterior mean power of each cell."""
        return self.terms.matrix @ self.posterior.mean

    @cached_property
    def residual_fraction(self) -> Floats:
        """The fraction of its reading's residual that each cell receives.

        It approaches zero where the predicted power is below the meter's noise, so that noise is not attributed.
        """
        window, squared_w = self.window, self.window.sum_by_reading(self.predicted_w) ** 2
        signal_fraction = squared_w / (squared_w + self.noise.meter_variance)
        return window.normalize_weights(self.noise.process_variance) * signal_fraction[window.reading]

    @cached_property
    def attributed_w(self) -> Floats:
        """The power of each cell. It is non-negative, and its total energy is at most the measured dynamic energy."""
        window = self.window
        cell_w = self.predicted_w + self.residual_fraction * self.residual_w[window.reading]
        reading_w = np.maximum(window.sum_by_reading(cell_w), 0)
        cell_w = window.normalize_weights(np.maximum(cell_w, 0)) * reading_w[window.reading]
        attributed_j, usable_j = window.compute_energy_j(cell_w).sum(), window.usable_w @ window.duration_s
        return cell_w * (usable_j / attributed_j if attributed_j > usable_j else 1)


def fit_window(
    window: Window, offset_sd_w: float = 0.0, iteration_count: int = ITERATION_COUNT, previous: WindowFit | None = None
) -> WindowFit:
    """Fit the regression, alternating between the posterior and the variances.

    Args:
        window: The readings and processes.
        offset_sd_w: The prior standard deviation of the error in the window's static power, in watts.
        iteration_count: The number of times that the posterior is computed. It is halved for a large window.
        previous: The fit of the preceding window, which constrains the processes that continue in this one.
    """
    terms = build_terms(window)
    design, carried_over = _build_design_matrix(window, terms), _build_pseudo_observations(window, terms, previous)
    priors = _Priors(window, terms, offset_sd_w)
    noise = NoiseModel(window, (priors.per_load_w * window.load) ** 2)
    posterior = compute_posterior(design, window.dynamic_w, noise.compute_variances(), priors.variances, carried_over)
    for _ in range((iteration_count if terms.count < _LARGE_TERM_COUNT else iteration_count // 2) - 1):
        priors.update_variances(posterior)
        noise.update_parameters(design, posterior, priors.compute_squared_power(posterior))
        posterior = compute_posterior(
            design, window.dynamic_w, noise.compute_variances(), priors.variances, carried_over
        )
    return WindowFit(window, terms, design, posterior, noise)


def _build_pseudo_observations(window: Window, terms: Terms, previous: WindowFit | None) -> Observations:
    """Observe each continuing process's previous power per unit of load, with its posterior and process variance."""
    if previous is None:
        return Observations(sparse.csr_array((0, terms.count)), np.empty(0), np.empty(0))
    old = previous.window
    _, new_indexes, old_indexes = np.intersect1d(window.processes, old.processes, return_indices=True)
    has_load = (window.sum_by_process(window.load)[new_indexes] > 0) & (old.sum_by_process(old.load)[old_indexes] > 0)
    new_indexes, old_indexes = new_indexes[has_load], old_indexes[has_load]
    rows = _build_per_load_matrix(old, previous.terms)[old_indexes]
    posterior_variance = np.maximum(previous.posterior.compute_row_variances(rows.toarray()), 0)
    process_variance = (
        old.sum_by_process(previous.noise.process_variance)[old_indexes] / old.sum_by_process(old.load**2)[old_indexes]
    )
    return Observations(
        _build_per_load_matrix(window, terms)[new_indexes],
        rows @ previous.posterior.mean,
        posterior_variance + process_variance + 1e-12,
    )


def _build_per_load_matrix(window: Window, terms: Terms) -> sparse.csr_array:
    """Build the (processes, terms) matrix that maps coefficients to each process's mean power per unit of load."""
    weights = 1 / np.maximum(window.sum_by_process(window.load), 1e-12)[window.process]
    return build_sum_matrix(window.process, len(window.processes), weights) @ terms.matrix


def _build_design_matrix(window: Window, terms: Terms) -> DesignMatrix:
    reading_count = len(window.duration_s)
    offset = sparse.csr_array(
        (np.ones(reading_count), (np.arange(reading_count), np.full(reading_count, OFFSET_COLUMN))),
        (reading_count, terms.count),
    )
    return DesignMatrix(
        build_sum_matrix(window.reading, reading_count, np.ones(len(window.reading))) @ terms.matrix + offset
    )


class _Priors:
    """The prior variance of each term."""

    def __init__(self, window: Window, terms: Terms, offset_sd_w: float) -> None:
        self.window, self.terms = window, terms
        total_w = window.scale_w * len(window.duration_s)
        self.per_load_w = total_w / max(window.load.sum(), 1e-3)
        self.per_process_w = total_w / max(window.alive.sum(), 1.0)
        self.variances = np.full(terms.count, self.per_load_w**2)
        self.variances[[OFFSET_COLUMN, COMMON_COLUMN]] = offset_sd_w**2, (3 * self.per_load_w) ** 2
        self.variances[terms.presence.columns] = (_PRESENCE_SD * self.per_process_w) ** 2
        self.variances[terms.run.columns] *= (_RUN_SD / 4) ** 2  # so that the programs' levels converge first
        self.variances[terms.shape.columns] *= _SHAPE_SD**2

    def update_variances(self, posterior: Posterior) -> None:
        """Run one fixed-point iteration, with one variance for each program in each group of terms."""
        terms, squared_levels = self.terms, self._compute_squared_levels(posterior)
        program_count = len(squared_levels)
        for (columns, program), scale, prior_sd in [
            (terms.level, np.full(program_count, self.per_load_w**2), _LEVEL_SD),
            (terms.host, np.full(program_count, self.per_load_w**2), _LEVEL_SD),
            (terms.presence, np.full(program_count, self.per_process_w**2), _PRESENCE_SD),
            (terms.run, squared_levels, _RUN_SD),
            (terms.shape, squared_levels, _SHAPE_SD),
        ]:
            # MacKay's gamma: the effective degrees of freedom of each term.
            term_dof = np.clip(1 - posterior.variances[columns] / self.variances[columns], 0, 1)
            squares, dof = (
                sum_by_group(program, values, program_count) for values in (posterior.mean[columns] ** 2, term_dof)
            )
            self.variances[columns] = (scale * compute_pooled_variances(squares / scale, dof, prior_sd))[program]

    def compute_squared_power(self, posterior: Posterior) -> Floats:
        """Compute the squared magnitude of each cell's power, to which its process variance is proportional."""
        constant_w = np.sqrt(self._compute_squared_levels(posterior))[self.window.program] * self.window.load
        constant_w += abs(self._compute_group_power_w(posterior, self.terms.presence))
        return constant_w**2 + self._compute_group_power_w(posterior, self.terms.shape) ** 2

    def _compute_group_power_w(self, posterior: Posterior, group: TermGroup) -> Floats:
        if not len(group.program):
            return np.zeros(len(self.window.load))
        coefficients = np.zeros(self.terms.count)
        coefficients[group.columns] = posterior.mean[group.columns]
        return self.terms.matrix @ coefficients

    def _compute_squared_levels(self, posterior: Posterior) -> Floats:
        """Compute the expected square of each program's power per unit of load."""
        (columns, program), mean = self.terms.level, posterior.mean
        common_covariances = posterior.multiply_covariance(np.eye(1, len(mean), COMMON_COLUMN)[0])
        variance = common_covariances[COMMON_COLUMN] + 2 * common_covariances[columns] + posterior.variances[columns]
        squared_levels = np.full(len(self.window.programs), (0.01 * self.per_load_w) ** 2)
        squared_levels[program] += np.maximum(mean[COMMON_COLUMN] + mean[columns], 0) ** 2 + np.maximum(variance, 0)
        return squared_levels
