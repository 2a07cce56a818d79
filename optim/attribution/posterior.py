"""The Gaussian posterior of a Bayesian linear regression, from the smaller of its two equivalent linear systems."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse

from optim.attribution.linear import BLOCK_ROWS, DesignMatrix, multiply_by_triangle
from simcore.arrays import Floats

_MAX_DUAL_RATIO = 0.7  # of observations to coefficients; at this ratio both forms need about as many operations
_STRIP_ROWS = 128


class Observations(NamedTuple):
    """Noisy observations of linear combinations of the coefficients."""

    matrix: sparse.csr_array  # (observations, coefficients)
    values: Floats
    variances: Floats


class Posterior(ABC):
    """The posterior of the coefficients. Its covariance matrix is accessed through the methods.

    Attributes:
        mean: The mean of each coefficient.
    """

    mean: Floats

    @property
    @abstractmethod
    def variances(self) -> Floats:
        """The variance of each coefficient."""

    @abstractmethod
    def multiply_covariance(self, vector: Floats) -> Floats:
        """Compute `covariance @ vector`."""

    @abstractmethod
    def compute_row_variances(self, rows: Floats) -> Floats:
        """Compute the diagonal of `rows @ covariance @ rows.T`."""

    @abstractmethod
    def compute_block_covariances(self) -> Floats:
        """Compute the covariances of the design matrix's predictions, as `DesignMatrix.compute_block_covariances`."""


def compute_posterior(
    design: DesignMatrix, observed: Floats, noise_variances: Floats, prior_variances: Floats, extra: Observations
) -> Posterior:
    """Compute the posterior of the coefficients.

    Args:
        design: The (rows, coefficients) matrix.
        observed: The response of each row.
        noise_variances: The variance of each row's noise.
        prior_variances: The variance of each coefficient's zero-mean prior.
        extra: Additional observations.
    """
    is_wide = len(observed) + len(extra.values) < _MAX_DUAL_RATIO * len(prior_variances)
    posterior_type = _DualPosterior if is_wide else _PrimalPosterior
    return posterior_type(design, observed, noise_variances, np.sqrt(prior_variances), extra)


class _PrimalPosterior(Posterior):
    """The inverse of the (coefficients, coefficients) precision matrix."""

    def __init__(
        self, design: DesignMatrix, observed: Floats, noise_variances: Floats, prior_sd: Floats, extra: Observations
    ) -> None:
        precision = design.compute_gram(1 / noise_variances)
        information = design.matrix.T @ (observed / noise_variances)
        if len(extra.values):
            extra_precision = (extra.matrix.T @ (extra.matrix / extra.variances[:, None])).tocoo()
            precision[extra_precision.row, extra_precision.col] += extra_precision.data
            information += extra.matrix.T @ (extra.values / extra.variances)
        _scale_matrix(precision, prior_sd, prior_sd)
        factor = _factor_with_identity(precision.T)
        self.mean = prior_sd * linalg.lapack.dpotrs(factor, prior_sd * information, lower=True)[0]
        self._design, self._covariance = design, linalg.lapack.dpotri(factor, lower=True, overwrite_c=True)[0].T
        _mirror_upper_triangle(self._covariance)
        _scale_matrix(self._covariance, prior_sd, prior_sd)

    @property
    def variances(self) -> Floats:
        return self._covariance.diagonal()

    def multiply_covariance(self, vector: Floats) -> Floats:
        return self._covariance @ vector

    def compute_row_variances(self, rows: Floats) -> Floats:
        return np.vecdot(multiply_by_triangle(rows, self._covariance), rows)

    def compute_block_covariances(self) -> Floats:
        return self._design.compute_block_covariances(self._covariance)


class _DualPosterior(Posterior):
    """The Woodbury form, which factors the (observations, observations) covariance of the responses.

    In units of the prior's and the noise's standard deviations, let A be the matrix of all observations, and
    `L @ L.T = I + A @ A.T`. The posterior covariance is `I - B.T @ B`, where `B = inv(L) @ A`.
    """

    def __init__(
        self, design: DesignMatrix, observed: Floats, noise_variances: Floats, prior_sd: Floats, extra: Observations
    ) -> None:
        self._prior_sd, self._noise_sd = prior_sd, np.sqrt(noise_variances)
        weights = 1 / np.r_[self._noise_sd, np.sqrt(extra.variances)]
        scaled = np.zeros((len(weights), len(prior_sd)))
        design.matrix.toarray(out=scaled[: len(observed)])
        extra.matrix.toarray(out=scaled[len(observed) :])
        _scale_matrix(scaled, weights, prior_sd)
        self._factor = _factor_with_identity(linalg.blas.dsyrk(1.0, scaled.T, trans=True, lower=True))
        self._whitened = linalg.blas.dtrsm(
            1.0, self._factor, scaled.T, side=True, lower=True, trans_a=True, overwrite_b=True
        ).T
        responses = linalg.blas.dtrsv(self._factor, np.r_[observed, extra.values] * weights, lower=True)
        self.mean = prior_sd * (responses @ self._whitened)

    @cached_property
    def variances(self) -> Floats:
        return self._prior_sd**2 * np.maximum(1 - np.einsum("ij,ij->j", self._whitened, self._whitened), 0)

    def multiply_covariance(self, vector: Floats) -> Floats:
        scaled = self._prior_sd * vector
        return self._prior_sd * (scaled - (self._whitened @ scaled) @ self._whitened)

    def compute_row_variances(self, rows: Floats) -> Floats:
        scaled = rows * self._prior_sd
        projected = scaled @ self._whitened.T
        return np.vecdot(scaled, scaled) - np.vecdot(projected, projected)

    def compute_block_covariances(self) -> Floats:
        row_count = len(self._noise_sd)
        padding = 0, -row_count % BLOCK_ROWS
        inverse_columns = linalg.lapack.dtrtri(self._factor, lower=True)[0].T[:row_count]
        blocks = np.pad(inverse_columns, [padding, (0, 0)]).reshape(-1, BLOCK_ROWS, len(self._factor))
        noise_sd = np.pad(self._noise_sd, padding).reshape(-1, BLOCK_ROWS, 1)
        return (np.eye(BLOCK_ROWS) - blocks @ blocks.mT) * noise_sd * noise_sd.mT


def _factor_with_identity(gram: Floats) -> Floats:
    """Replace the lower triangle of `gram`, which is in Fortran order, by the Cholesky factor of `I + gram`."""
    # The relative term keeps the matrix nonsingular if columns are collinear and the meter is noiseless.
    gram[np.diag_indices_from(gram)] += 1 + 1e-12 * gram.diagonal()
    factor, failed_minor = linalg.lapack.dpotrf(gram, lower=True, clean=False, overwrite_a=True)
    if failed_minor:
        raise linalg.LinAlgError(f"the leading minor of order {failed_minor} is not positive definite")
    return np.asarray(factor)


def _scale_matrix(matrix: Floats, row_factors: Floats, column_factors: Floats) -> None:
    """Multiply the rows and the columns of `matrix` by their factors, in place."""
    matrix *= column_factors
    matrix *= row_factors[:, None]


def _mirror_upper_triangle(matrix: Floats) -> None:
    """Copy the upper triangle of `matrix` to the lower one, in strips that fit in the CPU's cache."""
    for start in range(0, len(matrix), _STRIP_ROWS):
        strip = slice(start, start + _STRIP_ROWS)
        matrix[strip, :start] = matrix[:start, strip].T
        block = matrix[strip, strip]
        np.copyto(block, block.T, where=np.tri(len(block), dtype=bool))
