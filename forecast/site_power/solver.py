"""Weighted ridge regression with a few dense columns and any number of label columns."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from forecast.site_power.readings import Floats

if TYPE_CHECKING:
    from scipy.sparse import csc_array

PROBE_COUNT = 12
MAX_ITERATIONS = 60
TOLERANCE = 1e-3
HUBER_THRESHOLD = 1.345  # in standard deviations


def estimate_noise(residuals: Floats, target: Floats) -> float:
    """Return a robust standard deviation of `residuals`, which is positive even for an exact fit to `target`."""
    return max(1.4826 * float(np.median(np.abs(residuals))), 1e-4 * float(np.abs(target).mean()), 1e-9)


def compute_huber_weights(residuals: Floats, target: Floats) -> Floats:
    """Return the row weights of one reweighting step towards the Huber loss."""
    threshold = HUBER_THRESHOLD * estimate_noise(residuals, target)
    return threshold / np.maximum(np.abs(residuals), threshold)


@dataclass(frozen=True)
class Design:
    """A design matrix: the `dense` columns, then the cumulative sums of the columns of `differences`.

    A label's column changes only when one of its jobs starts or ends, so `differences` grows with the jobs alone.
    """

    dense: Floats
    differences: csc_array | None = None

    def multiply(self, coefficients: Floats) -> Floats:
        """Return the product of the matrix and `coefficients`."""
        dense_count = self.dense.shape[1]
        product = self.dense @ coefficients[:dense_count]
        if self.differences is not None:
            product += (self.differences @ coefficients[dense_count:]).cumsum()
        return product

    def solve(self, target: Floats, weights: Floats, penalties: Floats, initial: Floats | None = None) -> Floats:
        """Minimize sum(weights * residuals**2) + sum(penalties * coefficients**2).

        The dense columns are eliminated exactly. Preconditioned conjugate gradients, started at `initial`, solve the
        Schur complement for the others.
        """
        dense_count = self.dense.shape[1]
        scaled = self.dense * np.sqrt(weights)[:, None]
        gram = scaled.T @ scaled + np.diag(penalties[:dense_count])
        norms = np.sqrt(np.where(np.diag(gram) > 0, np.diag(gram), 1.0))
        inverse = np.linalg.inv(gram / np.outer(norms, norms) + 1e-12 * np.eye(dense_count)) / np.outer(norms, norms)

        def solve_dense(values: Floats) -> Floats:
            return inverse @ ((weights * values) @ self.dense)

        if (differences := self.differences) is None:
            return solve_dense(target)
        from scipy.sparse.linalg import LinearOperator, cg

        def correlate_residuals(values: Floats) -> Floats:
            residuals = weights * (values - self.dense @ solve_dense(values))
            return differences.T @ residuals[::-1].cumsum()[::-1]

        sparse_penalties, shape = penalties[dense_count:], (differences.shape[1],) * 2
        # Random probes estimate the diagonal, without the columns being formed.
        generator, probe_scale = np.random.default_rng(0), 1 / np.sqrt(np.where(weights > 0, weights, np.inf))
        probes = [correlate_residuals(probe_scale * generator.normal(size=len(target))) for _ in range(PROBE_COUNT)]
        diagonal = np.mean(np.square(probes), axis=0) + sparse_penalties
        solution, _ = cg(
            LinearOperator(
                shape, lambda x: correlate_residuals((differences @ x).cumsum()) + sparse_penalties * x, dtype=float
            ),
            correlate_residuals(target),
            x0=None if initial is None else initial[dense_count:],
            rtol=TOLERANCE,
            maxiter=MAX_ITERATIONS,
            M=LinearOperator(shape, lambda x: x / diagonal, dtype=float),
        )
        return np.concatenate([solve_dense(target - (differences @ solution).cumsum()), solution])

    def solve_robustly(
        self, target: Floats, weights: Floats, penalties: Floats, step_count: int
    ) -> tuple[Floats, Floats]:
        """Minimize the Huber loss in `step_count` reweighting steps. Rows whose initial weight is 0 are excluded.

        Returns:
            The coefficients and the final row weights.
        """
        included, weights, coefficients = weights > 0, weights.copy(), None
        for _ in range(step_count):
            coefficients = self.solve(target, weights, penalties, coefficients)
            residuals = target - self.multiply(coefficients)
            weights[included] = compute_huber_weights(residuals[included], target[included])
        return self.solve(target, weights, penalties, coefficients), weights
