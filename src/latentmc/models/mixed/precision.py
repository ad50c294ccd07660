"""The precision H = Q + AᵀWA of the standard effects, factorised by eliminating the inner effects.

Q is the prior precision, A maps the standard effects to linear predictors, and the diagonal W holds
the rows' curvatures.
"""

import math
from collections.abc import Iterable
from functools import cached_property

import numpy as np
from scipy import linalg, sparse

from latentmc.models.mixed.block_structure import BlockStructure
from latentmc.models.mixed.covariance import CovarianceTerm
from latentmc.numerics import Array
from latentmc.numerics.kernels import kernel
from latentmc.numerics.sparse_rows import SparseRowMatrix


class EffectsPrior:
    """The prior of the effects, and their loadings, at each term's working `parameters`."""

    def __init__(self, structure: BlockStructure, parameters: dict[CovarianceTerm, Array]) -> None:
        self.structure = structure
        self.scale_matrices = {
            term: term.build_scale_matrix(parameters[term]) for term in structure.effect_indices
        }
        roots = {
            term: term.build_precision_root(parameters[term]) for term in structure.effect_indices
        }
        self.precision_roots = {term: root for term, root in roots.items() if root is not None}

    @cached_property
    def row_loadings(self) -> Array:
        """Λᵀzᵢ for each row i: the entries of A at `row_effect_indices`."""
        return np.hstack(
            [
                self.structure.z_by_term[term].dot(scale)
                for term, scale in self.scale_matrices.items()
            ]
        )

    @cached_property
    def inner_loadings(self) -> Array:
        return self.row_loadings[:, : self.structure.inner_dimension].copy()

    @cached_property
    def outer_loadings(self) -> Array:
        return self.row_loadings[:, self.structure.inner_dimension :].copy()

    @cached_property
    def loading_matrix(self) -> SparseRowMatrix:
        """A, which maps the standard effects to linear predictors."""
        return SparseRowMatrix(
            self.structure.row_effect_indices, self.row_loadings, self.structure.effect_count
        )

    @cached_property
    def block_log_normalising_constants(self) -> Array:
        """The log of the normalising factor of N(v; 0, Q⁻¹) in each block."""
        logs = np.full(self.structure.effect_count, -0.5 * math.log(2 * math.pi))
        for term, root in self.precision_roots.items():
            logs[self.structure.effect_indices[term]] += np.log(root.diagonal())
        return self.structure.latent_blocks.sum_by_group(logs)

    @cached_property
    def block_log_scale_determinants(self) -> Array:
        """log det Λ in each block."""
        logs = np.empty(self.structure.effect_count)
        for term, scale in self.scale_matrices.items():
            indices = self.structure.effect_indices[term].reshape(-1, term.dimension)
            with np.errstate(divide="ignore"):
                logs[indices] = np.log(abs(scale.diagonal()))
        return self.structure.latent_blocks.sum_by_group(logs)

    @cached_property
    def precision_column_offset_value_triples(self) -> list[tuple[Array, Array, Array]]:
        """The lower triangle of Q as arrays (j, i − j, Qᵢⱼ), for each term where Q ≠ I."""
        entries = []
        for term, root in self.precision_roots.items():
            lower = sparse.tril(sparse.coo_array(root.T @ root))
            indices = self.structure.effect_indices[term] - self.structure.inner_effect_count
            entries.append(
                (indices[lower.col], indices[lower.row] - indices[lower.col], lower.data)
            )
        return entries

    def build_outer_precision_band(self) -> Array:
        """Return Q for the outer effects in band storage: entry (j, i − j) is Qᵢⱼ for i ≥ j."""
        band = np.zeros(
            (len(self.structure.outer_blocks.group_indices), self.structure.bandwidth + 1)
        )
        band[:, 0] = 1
        for columns, offsets, values in self.precision_column_offset_value_triples:
            band[columns, offsets] = values
        return band

    def apply_precision_or_root(
        self, v: Array, first_index: int = 0, full_precision: bool = False
    ) -> Array:
        """Return R·`v`, or Q·`v` if `full_precision`. `v` has the effects from `first_index` on."""
        result = v
        for term, root in self.precision_roots.items():
            indices = self.structure.effect_indices[term] - first_index
            is_only_term = np.array_equal(indices, np.arange(len(v)))  # then skip the costly copies
            product = root @ (v if is_only_term else v[indices])
            product = root.T @ product if full_precision else product
            if is_only_term:
                return product
            result = v.copy() if result is v else result
            result[indices] = product
        return result

    def compute_log_joint_gradient_wrt_v(self, row_slopes: Array, v: Array) -> Array:
        """Return the gradient of log f(y, v) in `v`, given the rows' `row_slopes` at `v`."""
        return self.loading_matrix.multiply(
            row_slopes, transposed=True
        ) - self.apply_precision_or_root(v, full_precision=True)

    def _build_block_diagonal_over_levels(self, matrices: Iterable[Array]) -> SparseRowMatrix:
        """Return the block diagonal matrix that repeats each term's matrix for all its levels."""
        columns, entries = self.structure.scale_column_and_value_indices
        values = np.concatenate([*(matrix.ravel() for matrix in matrices), [0.0]])
        return SparseRowMatrix(columns, values[entries], len(columns))

    @cached_property
    def effect_scale_matrix(self) -> SparseRowMatrix:
        """Λ, with u = Λ·v."""
        return self._build_block_diagonal_over_levels(self.scale_matrices.values())

    @cached_property
    def outer_effect_scale_matrix(self) -> SparseRowMatrix:
        """The block of Λ for the outer effects."""
        (columns, values, size), split = self.effect_scale_matrix, self.structure.inner_effect_count
        return SparseRowMatrix(columns[split:] - split, values[split:], size - split)

    @cached_property
    def inverse_scale(self) -> SparseRowMatrix:
        return self._build_block_diagonal_over_levels(
            map(np.linalg.inv, self.scale_matrices.values())
        )


class PrecisionFactorisation:
    """A factorisation of H, from `prior` and the diagonal `curvatures` of W.

    `inner_root`, of shape (groups, dimension, dimension), is an upper triangular root of each
    group's covariance given the outer effects. `outer_cholesky` is the Cholesky factor of the outer
    effects' marginal precision, in dense or band storage.
    """

    def __init__(self, prior: EffectsPrior, curvatures: Array) -> None:
        self.prior, self.row_curvatures, self.structure = (prior, curvatures, prior.structure)
        structure, band = self.structure, prior.build_outer_precision_band()
        self.inner_root = _add_schur_and_compute_inner_roots(
            structure.group_starts, prior.inner_loadings, structure.row_outer_indices,
            prior.outer_loadings, curvatures, band, *structure.group_outer_pattern,
        )  # fmt: skip
        self.has_outer_effects = bool(len(band))
        self.outer_cholesky, self.cholesky_diagonal = band.T, np.empty(0)
        if not self.has_outer_effects:
            return
        if structure.is_dense:
            square = band.ravel()[: len(band) ** 2].reshape(len(band), -1).T
            self.outer_cholesky, info = linalg.lapack.dpotrf(
                square, lower=1, clean=0, overwrite_a=1
            )
        else:
            self.outer_cholesky, info = linalg.lapack.dpbtrf(band.T, lower=1, overwrite_ab=1)
        if info:
            raise np.linalg.LinAlgError("the precision of the effects is not positive definite")
        self.cholesky_diagonal = (
            self.outer_cholesky.diagonal() if structure.is_dense else self.outer_cholesky[0]
        )

    @cached_property
    def log_jacobian(self) -> Array:
        """−½ log det H in each block."""
        diagonal = np.append(self.inner_root.diagonal(axis1=1, axis2=2), 1 / self.cholesky_diagonal)
        return self.structure.latent_blocks.sum_by_group(np.log(diagonal))

    def apply_outer_covariance_root(self, values: Array, transposed: bool = False) -> Array:
        """Multiply `values` by a root of the outer effects' covariance, or by its transpose."""
        if not values.size:
            return values
        if self.structure.is_dense:
            return linalg.lapack.dtrtrs(
                self.outer_cholesky, values, lower=1, trans=int(not transposed)
            )[0]
        return linalg.lapack.dtbtrs(self.outer_cholesky, values, "L", "N" if transposed else "T")[0]

    def _apply_inner_covariance_root(self, values: Array, transposed: bool = False) -> Array:
        if not self.structure.inner_effect_count:
            return values
        grouped = values.reshape(*self.inner_root.shape[:2], -1)
        product = np.einsum(
            "gba,gbk->gak" if transposed else "gab,gbk->gak", self.inner_root, grouped
        )
        return product.reshape(values.shape)

    def _apply_likelihood_precision(self, effect_slice: slice, values: Array) -> Array:
        """Return AᵀWA times the effects that equal `values` in `effect_slice` and 0 elsewhere."""
        effects = np.zeros((self.structure.effect_count, values.shape[1]))
        effects[effect_slice] = values
        matrix = self.prior.loading_matrix
        return matrix.multiply(
            self.row_curvatures[:, None] * matrix.multiply(effects), transposed=True
        )

    def apply_covariance_root(self, base_values: Array) -> Array:
        """Map `base_values` of shape (effects, columns) from covariance I to covariance H⁻¹."""
        split = self.structure.inner_effect_count
        inner, outer = base_values[:split], self.apply_outer_covariance_root(base_values[split:])
        if split and self.has_outer_effects:
            coupling = self._apply_likelihood_precision(slice(split, None), outer)[:split]
            inner = inner - self._apply_inner_covariance_root(coupling, transposed=True)
        return np.concatenate([self._apply_inner_covariance_root(inner), outer])

    def solve(self, values: Array) -> Array:
        """Return H⁻¹·`values`, with shape (effects, columns)."""
        split = self.structure.inner_effect_count
        inner, outer = self._apply_inner_covariance_root(values[:split], True), values[split:]
        if split and self.has_outer_effects:
            solved = self._apply_inner_covariance_root(inner)
            outer = outer - self._apply_likelihood_precision(slice(split), solved)[split:]
        return self.apply_covariance_root(
            np.concatenate([inner, self.apply_outer_covariance_root(outer, transposed=True)])
        )


@kernel
def _add_schur_and_compute_inner_roots(
    starts: Array, inner: Array, outer_indices: Array, outer: Array, curvatures: Array,
    out_band: Array, pattern: Array, pattern_starts: Array, pattern_indices: Array,
) -> Array:  # fmt: skip
    """Add the Schur complement of AᵀWA to `out_band`, and return a root of each group's covariance.

    Group g has the rows `starts[g]:starts[g + 1]`. `inner` and `outer` are the rows' loadings, and
    the last three arguments are `BlockStructure.group_outer_pattern`.
    """
    dimension = inner.shape[1]
    roots = np.zeros((len(starts) - 1, dimension, dimension))
    factor, whitened = np.zeros((dimension, dimension)), np.empty(dimension)
    cross = np.empty((dimension, len(out_band)))
    for g in range(len(starts) - 1):
        for b in range(dimension):  # the Cholesky factor, and its transposed inverse
            for a in range(b, dimension):
                entry = 1.0 if a == b else 0.0
                for i in range(starts[g], starts[g + 1]):
                    entry += curvatures[i] * inner[i, a] * inner[i, b]
                for c in range(b):
                    entry -= factor[a, c] * factor[b, c]
                factor[a, b] = math.sqrt(entry) if a == b else entry / factor[b, b]
            for a in range(b + 1):
                entry = 1.0 if a == b else 0.0
                for c in range(a, b):
                    entry -= factor[b, c] * roots[g, a, c]
                roots[g, a, b] = entry / factor[b, b]
        columns = pattern[pattern_starts[g] : pattern_starts[g + 1]]
        cross[:, : len(columns)] = 0.0
        for i in range(starts[g], starts[g + 1] if outer_indices.shape[1] else 0):
            for b in range(dimension):
                whitened[b] = 0.0
                for a in range(b + 1):
                    whitened[b] += roots[g, a, b] * inner[i, a]
            for s in range(outer_indices.shape[1]):
                column, coefficient = outer_indices[i, s], curvatures[i] * outer[i, s]
                for t in range(outer_indices.shape[1]):
                    if outer_indices[i, t] >= column:
                        out_band[column, outer_indices[i, t] - column] += coefficient * outer[i, t]
                for b in range(dimension):
                    cross[b, pattern_indices[i, s]] += coefficient * whitened[b]
        for b in range(dimension):
            for low, column in enumerate(columns):
                for high in range(low, len(columns)):
                    offset = np.uint64(columns[high] - column)
                    out_band[column, offset] -= cross[b, low] * cross[b, high]
    return roots
