"""A sparse matrix with the same number of entries in each row.

A fit builds thousands with one sparsity pattern, and SciPy takes longer to construct one than to
multiply by it.
"""

from typing import NamedTuple

import numpy as np

from latentmc.numerics import Array
from latentmc.numerics.kernels import kernel


class SparseRowMatrix(NamedTuple):
    """Row i has `values[i, t]` in column `column_indices[i, t]`. Both arrays are contiguous."""

    column_indices: Array
    values: Array
    column_count: int

    def multiply(self, other: Array, transposed: bool = False) -> Array:
        """Return this matrix, or its transpose, times the vector or matrix `other`."""
        operand = np.ascontiguousarray(other if other.ndim == 2 else other[:, None])
        product = np.zeros(
            (self.column_count if transposed else len(self.column_indices), operand.shape[1])
        )
        _accumulate_sparse_product(self.column_indices, self.values, operand, product, transposed)
        return product if other.ndim == 2 else product[:, 0]


@kernel
def _accumulate_sparse_product(
    indices: Array, values: Array, other: Array, out_product: Array, transposed: bool
) -> None:
    for i in range(len(indices)):
        for t in range(indices.shape[1]):
            row, column = np.uint64(i), np.uint64(indices[i, t])
            target, source = (column, row) if transposed else (row, column)
            if other.shape[1] == 1:  # the loop overhead would exceed the multiplication
                out_product[target, 0] += values[i, t] * other[source, 0]
                continue
            for k in range(other.shape[1]):
                out_product[target, k] += values[i, t] * other[source, k]
