"""The noise model of the regression: the meter's measurement noise, plus the variance of each process's power."""

import math

import numpy as np

from optim.attribution.linear import BLOCK_ROWS, DesignMatrix
from optim.attribution.posterior import Posterior
from optim.attribution.windows import Window
from simcore.arrays import Floats

_PROCESS_SD = 0.1  # the hyperprior: the standard deviation of a process's power, as a fraction of that power
_POOLED_PRIOR_WEIGHT = 2.0  # of the pooled variance, as a number of observations
_HYPERPRIOR_WEIGHT = 0.2  # of the hyperprior, as a number of programs
_AGE_BIN_COUNT = 24  # each part of a run has its own variance, because a ramp or a burst varies more than a plateau
_STUDENT_T_DOFS = (2, 4, 8, 100)  # the candidate degrees of freedom
_MIN_METER_SD = 1e-4  # as a fraction of the mean dynamic power


def compute_pooled_variances(squares: Floats, counts: Floats, prior_sd: float) -> Floats:
    """Estimate each program's variance, shrunk toward the pooled variance, which is shrunk toward `prior_sd ** 2`.

    Args:
        squares: The sum of squares of each program.
        counts: The effective number of observations of each program.
        prior_sd: The standard deviation of the hyperprior.
    """
    weights = 1 / (counts + _POOLED_PRIOR_WEIGHT)  # so that a program with many observations does not dominate
    pooled = (squares @ weights + prior_sd**2 * _HYPERPRIOR_WEIGHT) / (counts @ weights + _HYPERPRIOR_WEIGHT)
    return (squares + _POOLED_PRIOR_WEIGHT * pooled) * weights


def estimate_noise_sd_w(window: Window) -> float:
    """Estimate the standard deviation of white noise in watts, from the lower quartile of the first differences."""
    differences_w = np.abs(np.diff(window.dynamic_w))
    return max(float(np.quantile(differences_w, 0.25)) / 0.45 if len(differences_w) else 0.0, 0.01 * window.scale_w)


class NoiseModel:
    """Heteroscedastic, autocorrelated Student's t noise. Variances are in square watts.

    Args:
        window: The readings and processes.
        squared_power: The initial estimate of the square of each cell's power.

    Attributes:
        process_variance: The variance of each cell's power.
        meter_variance: The variance of the measurement noise.
        outlier_factor: The factor by which each reading's variance is inflated, under the heavy-tailed likelihood.
        autocorrelation_factor: The number of readings that carry the information of one independent reading.
    """

    def __init__(self, window: Window, squared_power: Floats) -> None:
        self._window = window
        age_bin = np.minimum((window.age * _AGE_BIN_COUNT).astype(int), _AGE_BIN_COUNT - 1)
        self._group = window.program * _AGE_BIN_COUNT + age_bin
        self._program_factor = np.full((len(window.programs), 1), _PROCESS_SD**2)
        self._age_factor = np.ones((len(window.programs), _AGE_BIN_COUNT))
        self.process_variance = _PROCESS_SD**2 * squared_power
        self.meter_variance = estimate_noise_sd_w(window) ** 2
        self.outlier_factor = np.ones(len(window.duration_s))
        self.autocorrelation_factor = 1.0

    def compute_variances(self) -> Floats:
        """Compute the effective variance of each reading, whose inverse is its weight in the regression."""
        return self._sum_variances() * self.outlier_factor * self.autocorrelation_factor

    def compute_deviance(self, residual_w: Floats) -> float:
        """Compute -2 * log-likelihood, up to a constant, under Student's t noise with 4 degrees of freedom."""
        variance = self._sum_variances()
        return float(np.sum(np.log(variance) + 5 * np.log1p(residual_w**2 / (4 * variance))))

    def update_parameters(self, design: DesignMatrix, posterior: Posterior, squared_power: Floats) -> None:
        """Run one fixed-point iteration on all attributes, given the posterior and each cell's squared power."""
        window, variance = self._window, self._sum_variances()
        residual_w = window.dynamic_w - design.matrix @ posterior.mean
        block_covariances = posterior.compute_block_covariances()
        prediction_variance = np.maximum(block_covariances.diagonal(axis1=1, axis2=2).ravel()[: len(variance)], 0)
        leverage = prediction_variance / (variance * self.autocorrelation_factor)
        residual_dof = np.clip(1 - leverage / self.outlier_factor, 0, 1)  # of each reading
        squares = residual_w**2 / variance
        student_t_dof = _select_student_t_dof(squares / np.maximum(residual_dof, 0.1))
        self.outlier_factor = (student_t_dof + squares + leverage) / (student_t_dof + 1)
        squares /= self.outlier_factor
        self._fit_autocorrelation(
            block_covariances, residual_w, variance * self.outlier_factor, squares.sum(), residual_dof.sum()
        )
        self._fit_process_variance(squares / variance, residual_dof / variance, squared_power)
        meter_fraction = self.meter_variance / variance
        self.meter_variance = max(
            self.meter_variance * (meter_fraction @ squares + 1) / (meter_fraction @ residual_dof + 1),
            (_MIN_METER_SD * window.scale_w) ** 2,
        )

    def _sum_variances(self) -> Floats:
        """Sum the meter's and the processes' variances in each reading."""
        return self.meter_variance + self._window.sum_by_reading(self.process_variance)

    def _fit_process_variance(self, squares: Floats, residual_dof: Floats, squared_power: Floats) -> None:
        """Update the variance factors by program and by age bin. Both per-reading arguments are divided by variance."""
        group_squares, group_dof = (
            np.bincount(
                self._group, self.process_variance * self._window.repeat_by_cell(values), self._age_factor.size
            ).reshape(-1, _AGE_BIN_COUNT)
            for values in (squares, residual_dof)
        )
        group_squares = group_squares * self._program_factor
        self._program_factor = compute_pooled_variances(group_squares.sum(axis=1), group_dof.sum(axis=1), _PROCESS_SD)[
            :, None
        ]
        self._age_factor = (group_squares * self._age_factor / self._program_factor + _POOLED_PRIOR_WEIGHT) / (
            group_dof + _POOLED_PRIOR_WEIGHT
        )
        self.process_variance = (self._program_factor * self._age_factor).ravel()[self._group] * squared_power

    def _fit_autocorrelation(
        self,
        block_covariances: Floats,
        residual_w: Floats,
        variances: Floats,
        sum_of_squares: float,
        residual_dof: float,
    ) -> None:
        """Compare the variance of the residuals' block sums with the one that independent residuals would give."""
        block_count = len(residual_w) // BLOCK_ROWS
        if block_count < 4 or sum_of_squares <= 0 or residual_dof < 1:
            return
        weights, block_residual_w = (
            values[: block_count * BLOCK_ROWS].reshape(block_count, BLOCK_ROWS)
            for values in ((variances * BLOCK_ROWS) ** -0.5, residual_w)
        )
        model_dof = np.vdot(weights, np.matvec(block_covariances[:block_count], weights)) / self.autocorrelation_factor
        block_variance = np.sum(np.vecdot(weights, block_residual_w) ** 2) / max(block_count - model_dof, 1)
        self.autocorrelation_factor = float(np.clip(block_variance / (sum_of_squares / residual_dof), 1, BLOCK_ROWS))


def _select_student_t_dof(squares: Floats) -> int:
    """Select the degrees of freedom of Student's t that maximize the likelihood of these squared residuals."""
    squares = squares[:: len(squares) // 4000 + 1] + 1e-12

    def compute_log_likelihood(dof: int) -> float:
        scale = 1.0
        for _ in range(4):
            scale = float(np.mean(squares * (dof + 1) / (dof + squares / scale)))
        log_normalizer = math.lgamma((dof + 1) / 2) - math.lgamma(dof / 2) - math.log(dof * scale) / 2
        return log_normalizer - (dof + 1) / 2 * np.mean(np.log1p(squares / (scale * dof)))

    return max(_STUDENT_T_DOFS, key=compute_log_likelihood)
