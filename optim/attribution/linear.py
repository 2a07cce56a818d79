"""Products of a sparse design matrix, computed on dense chunks of its rows."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import linalg, sparse

from simcore.arrays import Floats, Ints

BLOCK_ROWS = 24  # of `DesignMatrix.compute_block_covariances`
_MIN_CHUNK_BLOCKS, _MAX_CHUNK_BLOCKS = 8, 32


class _Chunk(NamedTuple):
    rows: slice
    columns: Ints
    values: Floats  # padded with zeros to a multiple of `BLOCK_ROWS` rows


def build_sum_matrix(group: Ints, group_count: int, weights: Floats) -> sparse.csr_array:
    """Build the (groups, elements) matrix that computes the weighted sum of each group.

    Args:
        group: The group index of each element.
        group_count: The number of groups.
        weights: The weight of each element.
    """
    return build_row_matrix(group[:, None], weights[:, None], group_count).T.tocsr()


def build_row_matrix(columns: NDArray[np.integer], values: Floats, column_count: int) -> sparse.csr_array:
    """Build a sparse matrix from the (rows, entries) arrays of each row's column indexes and values."""
    index_type = sparse.get_index_dtype(maxval=max(values.size, column_count))
    row_starts = np.arange(len(values) + 1, dtype=index_type) * values.shape[1]
    return sparse.csr_array(
        (values.ravel(), columns.ravel().astype(index_type, copy=False), row_starts), (len(values), column_count)
    )


def multiply_by_triangle(rows: Floats, symmetric: Floats) -> Floats:
    """Compute `rows @ T` for the triangular `T` with the quadratic form of `symmetric`, in half of the operations."""
    product = linalg.blas.dtrmm(2.0, symmetric.T, rows.T).T
    product -= rows * symmetric.diagonal()
    return product


def _add_submatrix(matrix: Floats, rows: Ints, columns: Ints, values: Floats) -> None:
    """Add `values` to `matrix[np.ix_(rows, columns)]`. Flat indexes are several times as fast."""
    np.add.at(matrix.ravel(), (rows[:, None] * matrix.shape[1] + columns).ravel(), values.ravel())


def _build_chunk(matrix: sparse.csr_array, rows: slice) -> _Chunk:
    """Convert the nonzero columns of `matrix[rows]` to a dense array. Duplicate entries are summed."""
    row_starts, row_count = matrix.indptr[rows.start : rows.stop + 1], rows.stop - rows.start
    entries = slice(row_starts[0], row_starts[-1])
    column = matrix.indices[entries].astype(np.intp)
    is_used = np.bincount(column) > 0
    values = np.zeros((row_count + -row_count % BLOCK_ROWS, is_used.sum()))
    row_offsets = np.repeat(np.arange(row_count) * values.shape[1], np.diff(row_starts))
    np.add.at(values.ravel(), row_offsets + (np.cumsum(is_used) - 1)[column], matrix.data[entries])
    return _Chunk(rows, np.flatnonzero(is_used), values)


class DesignMatrix:
    """A sparse matrix whose adjacent rows have mostly the same nonzero columns, so each chunk is stored densely."""

    def __init__(self, matrix: sparse.csr_array) -> None:
        self.matrix = matrix
        # The time to index a chunk's columns is quadratic in their number, and more rows amortize it.
        row_count = matrix.shape[0]
        block_count = min(max(matrix.nnz // (row_count * BLOCK_ROWS), _MIN_CHUNK_BLOCKS), _MAX_CHUNK_BLOCKS)
        edges = [*range(0, row_count, block_count * BLOCK_ROWS), row_count]
        self._chunks = [_build_chunk(matrix, slice(start, stop)) for start, stop in pairwise(edges)]

    def compute_gram(self, weights: Floats) -> Floats:
        """Compute the dense matrix `X.T @ diag(weights) @ X`."""
        gram = np.zeros((self.matrix.shape[1],) * 2)
        for rows, columns, values in self._chunks:
            scaled = values[: rows.stop - rows.start] * np.sqrt(weights[rows, None])
            _add_submatrix(gram, columns, columns, scaled.T @ scaled)
        return gram

    def compute_cross_product(self, left: sparse.csr_array) -> Floats:
        """Compute the dense matrix `left.T @ X`, where adjacent rows of `left` have mostly the same columns too."""
        product = np.zeros((left.shape[1], self.matrix.shape[1]))
        for rows, columns, values in self._chunks:
            _, left_columns, left_values = _build_chunk(left, rows)
            _add_submatrix(product, left_columns, columns, left_values.T @ values)
        return product

    def compute_block_covariances(self, covariance: Floats) -> Floats:
        """Compute the diagonal blocks of `X @ covariance @ X.T`, the covariance of the rows' predictions.

        Returns:
            A (blocks, `BLOCK_ROWS`, `BLOCK_ROWS`) array, whose last block is padded with zeros. A block is not
            symmetric, but has the diagonal and the quadratic form of the symmetric one.
        """
        blocks = []
        for _, columns, values in self._chunks:
            product = multiply_by_triangle(values, covariance.take(columns, axis=0).take(columns, axis=1))
            shape = len(values) // BLOCK_ROWS, BLOCK_ROWS, len(columns)
            blocks.append(product.reshape(shape) @ values.reshape(shape).mT)
        return np.concatenate(blocks)
